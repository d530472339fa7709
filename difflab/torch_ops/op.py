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
from difflab.compiler.pipeline import FIRST_ORDER
from difflab.runtime import buffers
from difflab.runtime.kernels.kernel import Kernel, common_type
from difflab.runtime.kernels.kernel_tracing import RANDOM_KEY
from difflab.runtime.kernels.launch import Launch, gradient_type
from difflab.torch_modes import check_tracer, recordable, widened
from difflab.torch_ops import bridge, library
from difflab.torch_ops.primitive import Call, Primitive
from difflab.torch_ops.transforms import Direction, Tangents

OutputShape = str | Callable[..., Sequence[int]]
_AGREEMENT = 1e-3  # between a hand-written adjoint and the generated one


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
            Forward mode differentiates the kernel itself.
        check_indices: Raise for an index out of range, or for integers that overflow or are divided by zero.
            Unchecked, a wrong index can crash Python.
        check_order: Keep the gradient right whatever is overwritten. Without it, you vouch that nothing which the
            kernel reads changes afterwards, and that no two iterations of a loop write one place, sums aside.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        kernel = Kernel(function, check_indices=check_indices, check_order=check_order)
        arrays = [name for name, kind in kernel.kinds.items() if kind == "array"]
        if not outputs:
            raise ValueError(f"Name at least one of the arrays of kernel {kernel.name} in outputs.")
        for name, shape in outputs.items():
            arguments.one_of("output array", name, arrays)
            if isinstance(shape, str):
                arguments.one_of("input array", shape, [array for array in arrays if array not in outputs])
        backward = None if adjoint is None else Kernel(adjoint, check_indices=check_indices, check_order=check_order)
        declared = inspect.signature(kernel.function).parameters
        signature = inspect.Signature([declared[name] for name in declared if name not in outputs])

        names = list(signature.parameters)
        plain = KernelOperation(kernel, backward, tuple(outputs), Constants())
        shapes = [plain.input_names.index(shape) if isinstance(shape, str) else shape for shape in outputs.values()]

        def operation(*constants: Hashable) -> Primitive:
            return KernelOperation(kernel, backward, tuple(outputs), Constants(constants)) if constants else plain

        @torch_internals.constant_when_compiled
        def handle(*constants: Hashable) -> int:
            return library.handle(operation(*constants), owners=[call])

        @functools.wraps(kernel.function)
        def call(*positional: object, **keywords: object) -> Any:
            check_tracer()
            if keywords or len(positional) != len(names):
                bound = signature.bind(*positional, **keywords)
                bound.apply_defaults()
                positional = bound.args
            by_kind: dict[str, list[Any]] = {"array": [], "int": [], "float": [], "static": []}
            for place, value in enumerate(positional):
                kernel.check(names[place], value)
                by_kind[kernel.kinds[names[place]]].append(value)
            tensors = [recordable(widened(array, torch.float32)) for array in by_kind["array"]]
            for shape in shapes:
                sizes = tensors[shape].shape if isinstance(shape, int) else shape(*positional)
                by_kind["int"] += [len(sizes), *sizes]
            if torch.compiler.is_compiling():
                common_type(tensors, f"kernel {kernel.name}")
                which: Primitive | int = handle(*by_kind["static"])
            else:
                which = operation(*by_kind["static"])
            results = bridge.run(which, tensors, by_kind["int"], by_kind["float"])[: len(outputs)]
            return results[0] if len(results) == 1 else tuple(results)

        call.__signature__ = signature  # type: ignore[attr-defined]
        return call

    return decorate


@dataclasses.dataclass(frozen=True)
class KernelOperation(Primitive):
    """Its integers are the kernel's, and then each output's rank and sizes. It keeps its random key for its adjoint."""

    kernel: Kernel
    adjoint: Kernel | None
    outputs: tuple[str, ...]
    constants: tuple[Hashable, ...]

    runs_torch_code = False

    @property
    def name(self) -> str:
        return f"kernel '{self.kernel.name}'"

    @property
    def input_names(self) -> Sequence[str]:
        return [name for name in self.kernel.names_by_kind["array"] if name not in self.outputs]

    @property
    def result_count(self) -> int:
        return len(self.outputs)

    def allocate(self, call: Call) -> list[Tensor]:
        rest = iter(call.integers[len(self.kernel.names_by_kind["int"]) :])
        dtype, _ = common_type(call.inputs, f"kernel {self.kernel.name}")
        results = [buffers.zeros([next(rest) for _ in range(rank)], dtype, call.inputs[0]) for rank in rest]
        return [*results, torch.zeros((), dtype=torch.int64, device="cpu")]

    def forward(self, call: Call, outputs: Sequence[Tensor]) -> None:
        launch = self.launch(call, outputs)
        launch.run()
        call.notes["plan"] = launch.dispatcher, launch.plan  # a global may change before the backward pass
        if launch.random_key:
            outputs[-1].fill_(launch.random_key)

    def backward(
        self, call: Call, outputs: Sequence[Tensor], seeds: Sequence[Tensor], wanted: Sequence[bool]
    ) -> list[Tensor]:
        launch = self._launch_again(call, outputs, may_replay=self.adjoint is None)
        asked = {name: own for name, own, want in zip(self.input_names, call.inputs, wanted, strict=True) if want}
        if self.adjoint is None:
            gradients = self._first_gradients(launch, seeds, asked)
            launch.run_adjoint(gradients)
        else:
            gradients = self._first_gradients(launch, seeds, {})
            floats = {name: own for name, own in launch.tensors.items() if own.is_floating_point()}
            gradients |= {name: torch.zeros_like(own) for name, own in floats.items() if name not in gradients}
            self.adjoint.bind_as_adjoint(launch, [gradients[name] for name in floats]).run()
        return [gradients[name].to(dtype=own.dtype) for name, own in asked.items()]

    def tangents(self, call: Call, outputs: Sequence[Tensor], tangents: Tangents) -> list[Tensor]:
        found = {name: torch.zeros_like(own) for name, own in zip(self.outputs, outputs, strict=False)}
        given = {name: own for name, own in zip(self.input_names, tangents, strict=True) if own is not None}
        self._launch_again(call, outputs, may_replay=True).run_tangent(given | found)
        return list(found.values())

    def gradient_tangents(
        self, call: Call, outputs: Sequence[Tensor], seeds: Sequence[Tensor], wanted: Sequence[bool], along: Direction
    ) -> tuple[Tangents, list[Tensor]]:
        """Of the generated adjoint. A hand-written one must agree with that."""
        pushed, launch = self.tangents(call, outputs, along.inputs), self._launch_again(call, outputs, may_replay=True)
        if position := launch.plan.traced.code.first_order_decomposition:
            raise RuntimeError(f"Kernel {self.kernel.name} has no exact second derivative: {position} {FIRST_ORDER}")
        tangents = {name: own for name, own in zip(self.input_names, along.inputs, strict=True) if own is not None}
        for name, own in zip(self.outputs, pushed, strict=True):
            tangents[name] = torch.zeros_like(own) if name in launch.plan.replayed else own
        asked = {name: own for name, own, want in zip(self.input_names, call.inputs, wanted, strict=True) if want}
        gradients, found = (self._first_gradients(launch, own, asked) for own in (seeds, along.seeds))
        launch.run_adjoint_with_tangents(tangents, gradients, found)
        if self.adjoint is not None:
            for name, written in zip(asked, self.backward(call, outputs, seeds, wanted), strict=True):
                if (gradients[name] - written).norm() > _AGREEMENT * written.norm():
                    raise RuntimeError(
                        f"Kernel {self.kernel.name} has no exact second derivative: its adjoint gives '{name}' another "
                        "gradient than its own code has. Check it with dl.gradcheck."
                    )
        return pushed, [found[name].to(dtype=own.dtype) for name, own in asked.items()]

    def _first_gradients(self, launch: Launch, seeds: Tangents, asked: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Adjoints overwrite their seeds, which torch shares with other branches of the graph."""
        tensors, terms, gradients = launch.tensors, launch.plan.analysis.reads_per_entry, {}
        for name, seed in zip(self.outputs, seeds, strict=True):
            gradients[name] = (
                torch.zeros_like(tensors[name]) if seed is None else torch.empty_like(tensors[name]).copy_(seed)
            )
        for name, own in asked.items():
            gradients[name] = torch.zeros_like(own, dtype=gradient_type(own.dtype, terms.get(name, 0)))
        return gradients

    def _launch_again(self, call: Call, outputs: Sequence[Tensor], may_replay: bool) -> Launch:
        """For a derivative, which may repeat writes to outputs, and so gets new ones."""
        launch = self.launch(call, outputs)
        if may_replay and launch.plan.replayed:
            named = zip(self.outputs, outputs, strict=False)
            fresh = [torch.zeros_like(own) if name in launch.plan.replayed else own for name, own in named]
            launch = self.launch(call, [*fresh, outputs[-1]])
        if launch.plan.traced.draws_random_numbers:
            launch.random_key = int(outputs[-1])
        return launch

    @functools.cached_property
    def _order(self) -> list[int]:
        """For each of the kernel's arguments, its place among the values that `launch` lists."""
        by_kind = self.kernel.names_by_kind
        listed = [*self.input_names, *self.outputs, RANDOM_KEY, *by_kind["static"], *by_kind["float"], *by_kind["int"]]
        return [listed.index(name) for name in self.kernel.kinds]

    def launch(self, call: Call, outputs: Sequence[Tensor]) -> Launch:
        values = *call.inputs, *outputs, *self.constants, *call.reals, *call.integers
        arguments = [values[place] for place in self._order]
        if "plan" in call.notes:
            dispatcher, plan = call.notes["plan"]
            return dispatcher.bind(arguments, plan)  # type: ignore[no-any-return]
        launch = self.kernel.bind(*arguments)
        footprint = launch.plan.footprint
        stray = footprint.writes.difference(self.outputs)
        if stray:
            raise ValueError(
                f"{footprint.first_write(min(stray)).position} writes to its input '{min(stray)}'. "
                "Write to another array, and name that one in outputs."
            )
        return launch
