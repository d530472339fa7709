"""All that only a real GPU can run: loading kernels, launching them, and building and replaying graphs.

Memory, copies and streams are torch's. Each call makes the device's primary context current, which is torch's too, so
it works on any thread, whichever device torch has selected there.
"""

import contextlib
import ctypes
import dataclasses
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from difflab.compiler.cuda import nvrtc

_BLOCKS_PER_MULTIPROCESSOR = 16
_PARAMETER_TYPES = (ctypes.c_void_p, ctypes.c_int, ctypes.c_int, ctypes.c_int)


class Properties(NamedTuple):
    warp: int  # threads
    block: int  # the most threads that difflab gives one
    multiprocessors: int
    useful_blocks: int  # in one launch. More would only add to the atomic sums that each makes.


class Resource:
    """Something of the driver's, which is released with this object."""

    def __init__(self, handle: Any, release: Callable[[Any], object]) -> None:
        self.handle = handle
        weakref.finalize(self, release, handle).atexit = False


@dataclasses.dataclass(frozen=True)
class Kernel:
    module: object  # which it keeps loaded
    function: Any


class Launch(NamedTuple):
    kernel: Kernel
    grid: tuple[int, int]
    block: int
    parameters: tuple[int, int, int, int]  # see `KERNEL` in `kernel.cuh`
    is_cooperative: bool = False  # all its blocks run at once, so that they may wait for each other
    may_start_early: bool = False  # in a graph, since it calls `wait_for_last_kernel`


class Driver:
    def __init__(self, device: torch.device) -> None:
        try:
            from cuda.bindings import driver
        except ModuleNotFoundError:
            major = str(torch.version.cuda).partition(".")[0]
            raise ValueError(f"A GPU needs one more package: pip install 'cuda-bindings=={major}.*'") from None

        found = torch.cuda.get_device_properties(device)
        self.device, self._api = device, driver
        # This also loads NVRTC, which older bindings cannot do on several threads at once.
        self._architecture = nvrtc.architecture_for(found.major, found.minor)
        count = found.multi_processor_count
        self.properties = Properties(nvrtc.WARP, nvrtc.BLOCK, count, _BLOCKS_PER_MULTIPROCESSOR * count)
        self._can_start_early = found.major >= 9
        self._call("cuInit", 0)
        self._context = self._call("cuDevicePrimaryCtxRetain", self._call("cuDeviceGet", device.index))

    def load(self, text: str, name: str) -> Kernel:
        """The kernel of this name in some CUDA C. Several threads may load at once."""
        image = nvrtc.compile_text(text, self._architecture).image
        with self._current():
            module = Resource(self._call("cuModuleLoadData", image), self._releaser("cuModuleUnload"))
            return Kernel(module, self._call("cuModuleGetFunction", module.handle, name.encode()))

    def resident_blocks(self, kernel: Kernel, block: int) -> int:
        """How many blocks of so many threads the device can run at once."""
        with self._current():
            each: int = self._call("cuOccupancyMaxActiveBlocksPerMultiprocessor", kernel.function, block, 0)
        return each * self.properties.multiprocessors

    def launch(self, launches: Sequence[Launch]) -> None:
        with self._current():
            stream = self._torch_stream()
            for kernel, grid, block, parameters, is_cooperative, _ in launches:
                arguments = kernel.function, *grid, 1, block, 1, 1, 0, stream, (parameters, _PARAMETER_TYPES)
                if is_cooperative:
                    self._call("cuLaunchCooperativeKernel", *arguments)
                else:
                    self._call("cuLaunchKernel", *arguments, 0)

    def graph_of(self, launches: Sequence[Launch]) -> Resource:
        """One after another. It is built by nodes, since any thread that waited for the device would void a capture."""
        with self._current():
            graph = self._call("cuGraphCreate", 0)
            try:
                nodes = [self._add_node(graph, launch) for launch in launches]
                self._chain(graph, nodes, launches)
                return Resource(self._call("cuGraphInstantiate", graph, 0), self._releaser("cuGraphExecDestroy"))
            finally:
                self._api.cuGraphDestroy(graph)

    def replay(self, graph: Resource, times: int) -> None:
        with self._current():
            stream = self._torch_stream()
            for _ in range(times):
                self._call("cuGraphLaunch", graph.handle, stream)

    def read(self, words: torch.Tensor) -> list[int]:
        """Waits for all that is on torch's stream."""
        return words.tolist()

    def _add_node(self, graph: Any, launch: Launch) -> Any:
        described = self._api.CUDA_KERNEL_NODE_PARAMS()
        described.func = launch.kernel.function
        described.gridDimX, described.gridDimY, described.gridDimZ = *launch.grid, 1
        described.blockDimX, described.blockDimY, described.blockDimZ = launch.block, 1, 1
        described.kernelParams = launch.parameters, _PARAMETER_TYPES
        node = self._call("cuGraphAddKernelNode", graph, [], 0, described)
        if launch.is_cooperative:
            name, value = (
                self._api.CUkernelNodeAttrID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE,
                self._api.CUkernelNodeAttrValue(),
            )
            value.cooperative = 1
            self._call("cuGraphKernelNodeSetAttribute", node, name, value)
        return node

    def _chain(self, graph: Any, nodes: Sequence[Any], launches: Sequence[Launch]) -> None:
        """Before CUDA 13, this call of the driver's takes no kinds of edge."""
        kinds = [[self._edge(*pair) for pair in itertools.pairwise(launches)]] if nvrtc.version() >= (13,) else []
        if len(nodes) > 1:
            self._call("cuGraphAddDependencies", graph, nodes[:-1], nodes[1:], *kinds, len(nodes) - 1)

    def _edge(self, before: Launch, after: Launch) -> Any:
        edge = self._api.CUgraphEdgeData()
        if self._can_start_early and after.may_start_early and not (before.is_cooperative or after.is_cooperative):
            edge.from_port = self._api.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
            edge.type = int(self._api.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
        return edge

    def _torch_stream(self) -> Any:
        return self._api.CUstream(torch.cuda.current_stream(self.device).cuda_stream)

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        self._call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self._api.cuCtxPopCurrent()

    def _releaser(self, name: str) -> Callable[[Any], None]:
        def release(handle: Any) -> None:
            with contextlib.suppress(RuntimeError), self._current():  # as after a fork, or an error of the device
                self._call(name, handle)

        return release

    def _call(self, name: str, *arguments: object) -> Any:
        status, *results = getattr(self._api, name)(*arguments)
        if status != self._api.CUresult.CUDA_SUCCESS:
            raise RuntimeError(f"CUDA's {name} failed on {self.device} with {status.name}.")
        return results[0] if results else None
