"""`dl.op`: one Taichi kernel as a differentiable torch function."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from difflab import arguments, torch_internals
from difflab.compiler.constants import Constants
from difflab.runtime.kernels.kernel import Faults, Kernel, Launch, common_type
from difflab.runtime.kernels.launch_order import forward_order, remedy_for, run_written_adjoint
from difflab.torch_modes import recordable, widened
from difflab.torch_ops import bridge
from difflab.torch_ops.bridge import Call, Primitive

OutputShape = str | Callable[..., Sequence[int]]


def op(
    *,
    outputs: Mapping[str, OutputShape],
    adjoint: Callable[..., Any] | None = None,
    check_indices: bool = True,
    check_order: bool = True,
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorate a kernel to make it a function from its inputs to its outputs.

    Args:
        outputs: The arrays that the kernel writes, which start as zeros and are returned in this order.
            Each maps to the name of an input of the same shape, or to a function from the inputs to a shape.
        adjoint: A kernel to use instead of the generated adjoint. It takes the same arguments, then the
            gradient of each float array in the same order, and adds to the gradients of the inputs.
        check_indices: Raise for an index out of range or an integer division by zero. Unchecked, they can crash Python.
        check_order: Keep the gradient right whatever is overwritten. Without it, you vouch that nothing which the
            kernel reads changes afterwards, and that no two iterations of a loop write one place, sums aside.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        kernel = Kernel(function, check_indices=check_indices)
        arrays = [name for name, kind in kernel.kinds.items() if kind == "array"]
        if not outputs:
            raise ValueError(f"Name at least one of the arrays of kernel {kernel.name} in outputs.")
        for name, shape in outputs.items():
            arguments.one_of("output array", name, arrays)
            if isinstance(shape, str):
                arguments.one_of("input array", shape, [array for array in arrays if array not in outputs])
        backward = None if adjoint is None else Kernel(adjoint, check_indices=check_indices)
        declared = inspect.signature(kernel.function).parameters
        signature = inspect.Signature([declared[name] for name in declared if name not in outputs])

        def operation(*constants: Hashable) -> Primitive:
            return KernelOperation(kernel, backward, tuple(outputs), Constants(constants), check_order)

        @torch_internals.constant_when_compiled
        def handle(*constants: Hashable) -> int:
            return bridge.handle(operation(*constants), owners=[call])

        @functools.wraps(kernel.function)
        def call(*positional: object, **keywords: object) -> Any:
            given = signature.bind(*positional, **keywords).arguments
            by_kind: dict[str, list[Any]] = {"array": [], "int": [], "float": [], "static": []}
            for name, value in given.items():
                kernel.check(name, value)
                by_kind[kernel.kinds[name]].append(value)
            by_kind["array"] = [recordable(widened(array, torch.float32)) for array in by_kind["array"]]
            common_type(by_kind["array"], f"kernel {kernel.name}")
            for shape in outputs.values():
                sizes = given[shape].shape if isinstance(shape, str) else shape(*given.values())
                by_kind["int"] += [len(sizes), *sizes]
            which = (handle if torch.compiler.is_compiling() else operation)(*by_kind["static"])
            results = bridge.run(which, by_kind["array"], by_kind["int"], by_kind["float"])
            return results[0] if len(results) == 1 else tuple(results)

        call.__signature__ = signature  # type: ignore[attr-defined]
        return call

    return decorate


@dataclasses.dataclass(frozen=True)
class KernelOperation(Primitive):
    """Its integers are the kernel's, and then each output's rank and sizes."""

    kernel: Kernel
    adjoint: Kernel | None
    outputs: tuple[str, ...]
    constants: tuple[Hashable, ...]
    check_order: bool

    @property
    def name(self) -> str:
        return f"kernel '{self.kernel.name}'"

    @property
    def input_names(self) -> Sequence[str]:
        arrays = (name for name, kind in self.kernel.kinds.items() if kind == "array")
        return [name for name in arrays if name not in self.outputs]

    @property
    def result_count(self) -> int:
        return len(self.outputs)

    def allocate(self, call: Call) -> list[Tensor]:
        rest = iter(call.integers[list(self.kernel.kinds.values()).count("int") :])
        dtype, device = common_type(call.inputs, self.name)
        return [torch.zeros([next(rest) for _ in range(rank)], dtype=dtype, device=device) for rank in rest]

    def forward(self, call: Call, outputs: Sequence[Tensor]) -> None:
        launch = self.launch(call, outputs)
        # One thread is too slow on a GPU for a run that needs no gradient.
        is_plain = self.adjoint is not None or (call.wants_gradient is False and launch.device.type != "cpu")
        remedy = (forward_order if is_plain else remedy_for)(launch, self.check_order)
        if remedy.refusal and call.wants_gradient:
            raise ValueError(remedy.refusal)
        faults = Faults(launch.device)
        remedy.run(launch, faults, keeps_journal=False)
        faults.check()

    def backward(
        self, call: Call, outputs: Sequence[Tensor], seeds: Sequence[Tensor], wanted: Sequence[bool]
    ) -> list[Tensor]:
        slots, written = list(self.kernel.kinds), self.outputs
        found = {
            slots.index(name): torch.zeros_like(tensor)
            for name, tensor, want in zip(self.input_names, call.inputs, wanted, strict=True)
            if want
        }
        # Adjoints overwrite their seeds, which torch shares with other branches of the graph.
        copies = {
            slots.index(name): seed.clone(memory_format=torch.contiguous_format)
            for name, seed in zip(written, seeds, strict=True)
        }
        launch = self.launch(call, outputs)
        faults = Faults(launch.device)
        if self.adjoint is not None:
            run_written_adjoint(launch, self.adjoint, found | copies, faults, self.check_order)
        elif (remedy := remedy_for(launch, self.check_order)).refusal:
            raise ValueError(remedy.refusal)
        else:
            journal = None
            if remedy.treatment.journaled:
                journal = remedy.run(self.launch(call, self.allocate(call)), faults, keeps_journal=True)
            remedy.run_adjoint(launch, found | copies, journal)
        faults.check()
        return list(found.values())

    def _inputs(self, call: Call) -> dict[str, Any]:
        sources: dict[str, Any] = {
            "array": iter(call.inputs),
            "int": iter(call.integers),
            "float": iter(call.reals),
            "static": iter(self.constants),
        }
        return {name: next(sources[kind]) for name, kind in self.kernel.kinds.items() if name not in self.outputs}

    def launch(self, call: Call, outputs: Sequence[Tensor]) -> Launch:
        values = self._inputs(call) | dict(zip(self.outputs, outputs, strict=True))
        launch = self.kernel.bind(*(values[name] for name in self.kernel.kinds))
        if stray := launch.footprint.writes - set(self.outputs):
            raise ValueError(
                f"{launch.footprint.first_write(min(stray)).place} writes to its input '{min(stray)}'. "
                "Write to another array, and name that one in outputs."
            )
        return launch
