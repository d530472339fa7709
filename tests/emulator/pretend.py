"""A device whose memory is the host's, but whose tensors keep the rules of CUDA's. Torch cannot take it back.

They refuse to meet CPU tensors, CPU generators and numpy. `waits` notes each place where a host would wait for a GPU.
"""

import functools
import sys
import types
import weakref
from pathlib import Path

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from difflab.compiler.cpu.backend import CpuBackend
from difflab.compiler.cuda.backend import CudaBackend
from difflab.compiler.tasks import Memory
from difflab.runtime import devices
from difflab.torch_ops import compiling
from tests.emulator.driver import EmulatedDriver

NAME = "pretend"
waits = []  # of (operation, place)

_allocations = weakref.WeakValueDictionary()  # storages, by their addresses
_CPU = torch.device("cpu")
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_ROOT = str(Path(__file__).parents[2])
_ONLY_ON_METADATA = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to"}
_INDEXING = {"index", "index_put_", "_index_put_impl_"}  # whose indices may be on the CPU
_WAITING = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "repeat_interleave"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive", "_linalg_check_errors", "_linalg_eigh", "_linalg_svd"),
}


def install(patch, is_emulated=True):
    """Its kernels are the CUDA code in the emulator, or else the CPU's, which compile sooner."""
    _register()
    device = torch.device(NAME, 0)
    backends = {"cpu": CpuBackend(), NAME: _Backend(CudaBackend(_Driver(device)) if is_emulated else CpuBackend())}
    patch.setattr(devices, "_KINDS", tuple(backends))
    patch.setattr(devices, "_backend", lambda device: backends[device.type])
    compiling.INEXACT.append(NAME)
    patch.setattr(Tensor, "is_cuda", property(_is_pretend))
    for name in ("clone", "to"):
        patch.setattr(torch.UntypedStorage, name, _with_allocator(getattr(torch.UntypedStorage, name)))
    patch.setattr(torch.cuda, "get_rng_state", lambda device: torch.get_rng_state())


def _with_allocator(copy):
    """For copies and pickles. Torch has no allocator for a device that Python defines."""

    def copied(storage, **keywords):
        if keywords.get("device", storage.device).type != NAME:
            return copy(storage, **keywords)
        memory = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), _CPU, storage.nbytes())
        return _on_device(torch.empty(0, dtype=torch.uint8, device=_CPU).set_(memory).clone()).untyped_storage()

    return copied


class _Driver(EmulatedDriver):
    def __init__(self, device):
        super().__init__()
        self.device = device

    def read(self, words):
        return _on_host(words).tolist()


class _Backend:
    """Refuses to give a kernel an address of the host's, and counts the wait that ends each run of a schedule."""

    def __init__(self, backend):
        self._backend = backend

    def __getattr__(self, name):
        return getattr(self._backend, name)

    def schedule(self, tasks, keys, *others):
        schedule, places = self._backend.schedule(tasks, keys, *others), {key: k for k, key in enumerate(keys)}
        memories = {own.key: own for task in tasks for own in task.arguments.values() if isinstance(own, Memory)}

        def run(words, start, stop):
            for key in memories:
                if not _is_allocated(words[places[key]]):
                    raise RuntimeError(f"A kernel on {NAME} was given {key}, which is not in that device's memory")
            waits.append(("launch", ""))
            return schedule.run(words, start, stop)

        return types.SimpleNamespace(run=run, describe=schedule.describe)


def _is_allocated(address):
    return address in _allocations or any(0 < address - base <= own.nbytes() for base, own in _allocations.items())


@functools.cache
def _register():
    """Returns what must stay alive."""
    _setup_privateuseone_for_python_backend(NAME)
    torch.pretend.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    torch.pretend.get_rng_state = lambda device=None: torch.get_rng_state()
    torch.pretend.set_rng_state = lambda state, device=None: torch.set_rng_state(state)
    library = torch.library.Library("aten", "IMPL")
    special = {"empty.memory_format": _empty, "empty_strided": _empty_strided, "_copy_from": _copy, "resize_": _resize}
    special["_efficientzerotensor"] = _zeros
    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, full = name.partition("::")
        if namespace == "aten" and full not in special and torch._C._dispatch_has_kernel_for_dispatch_key(name, "CPU"):
            library.impl(full, functools.partial(_run, *full.partition(".")[::2]), "PrivateUse1")
    special["convolution_overrideable"] = functools.partial(_run, "convolution", "")
    special["convolution_backward_overrideable"] = _convolution_backward
    for name, kernel in special.items():
        library.impl(name, kernel, "PrivateUse1")
    for key in ("Conjugate", "Negative"):
        library.impl("_copy_from", torch.library.fallthrough_kernel, key)
    fallbacks = torch.library.Library("_", "IMPL")
    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    return library, fallbacks


def _is_pretend(tensor):
    return tensor.device.type == NAME


def _wait(operation):
    frame = sys._getframe()
    while frame.f_back and (frame.f_code.co_filename == __file__ or "site-packages" in frame.f_code.co_filename):
        frame = frame.f_back
    waits.append((operation, f"{frame.f_code.co_filename.removeprefix(_ROOT + '/')}:{frame.f_lineno}"))


def _alias(tensor, blank):
    """Points `blank` at the memory of `tensor`."""
    owner = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(owner.data_ptr(), blank.device, owner.nbytes())
    storage.owner = owner
    set_storage = torch.ops.aten.set_.source_Storage_storage_offset
    set_storage.redispatch(_CPU_KERNEL, blank, storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(blank, tensor.is_conj())
    torch._C._set_neg(blank, tensor.is_neg())
    return blank


def _on_host(tensor):
    return _alias(tensor, torch.empty(0, dtype=tensor.dtype, device="cpu")) if _is_pretend(tensor) else tensor


def _on_device(tensor):
    _allocations[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
    return _alias(tensor, torch._C._acc.create_empty_tensor((0,), tensor.dtype))


def _empty(size, dtype=None, memory_format=None, **_):
    return _on_device(torch.empty(size, dtype=dtype, device="cpu", memory_format=memory_format))


def _zeros(size, dtype=None, **_):
    """Forward mode asks for zeros that have no memory, and so no address to note."""
    return _on_device(torch.zeros(size, dtype=dtype, device="cpu"))


def _empty_strided(size, stride, dtype=None, **_):
    return _on_device(torch.empty_strided(size, stride, dtype=dtype, device="cpu"))


def _resize(tensor, size, memory_format=None):
    return tensor if list(tensor.shape) == list(size) else _alias(_on_host(tensor).new_empty(size), tensor)


def _copy(source, target, non_blocking=False):
    """Torch waits after any copy that is not `non_blocking`, and CUDA for one to memory that is not pinned."""
    if source.numel() and (target.is_cpu or (source.is_cpu and not non_blocking)):
        _wait("copy to the host" if target.is_cpu else "copy to the device")
    _on_host(target).copy_(_on_host(source))
    return target


def _convolution_backward(gradient, given, weight, *options):
    return _run("convolution_backward", "", gradient, given, weight, [len(gradient[0])], *options)


def _run(name, overload, *arguments, **keywords):
    operation = getattr(getattr(torch.ops.aten, name), overload or "default")
    if name in _ONLY_ON_METADATA or name == "set_":
        return operation.redispatch(_CPU_KERNEL, *arguments, **keywords)
    _check(operation, name, arguments, keywords)
    declared = zip(arguments, operation._schema.arguments, strict=False)
    if any(isinstance(value, int | float) and own.type == torch.TensorType.get() for value, own in declared):
        operation = operation.overloadpacket  # Python gets a wrapped number as a plain one
    originals = {}

    def moved(value):
        if isinstance(value, Tensor):
            alias = _on_host(value)
            originals[id(alias)] = value, alias
            return alias
        if isinstance(value, list | tuple):
            return [moved(part) for part in value]
        return torch.device("cpu") if isinstance(value, torch.device) else value

    def returned(result):
        if id(result) not in originals:
            return _on_device(result)
        return originals[id(result)][0]

    if "out" in keywords and not keywords["out"].untyped_storage().nbytes():  # an alias could not grow
        fresh = keywords | {"out": torch.empty(0, dtype=keywords["out"].dtype, device="cpu")}
        return _alias(operation(*moved(arguments), **{key: moved(own) for key, own in fresh.items()}), keywords["out"])
    results = operation(*moved(arguments), **{key: moved(own) for key, own in keywords.items()})
    return pytree.tree_map_only(Tensor, returned, results)


def _check(operation, name, arguments, keywords):
    if keywords.get("generator") is not None:
        raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu', in {operation}")
    if name in _WAITING:
        _wait(name)
    if name in _INDEXING:
        if any(index is not None and (index.is_cpu or index.dtype == torch.bool) for index in arguments[1]):
            _wait("indexing by a mask or from the host")
        if _is_pretend(arguments[0]):
            arguments = arguments[:1] + arguments[2:]
    takes_numbers = torch.Tag.pointwise in operation.tags or name in _INDEXING or name.endswith("fill_")
    written = arguments[0] if name.endswith("_") else keywords.get("out")
    for tensor in pytree.tree_leaves((arguments, keywords)):
        if isinstance(tensor, Tensor) and tensor.is_cpu and (tensor.dim() or tensor is written or not takes_numbers):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {operation} got {NAME} and cpu")
