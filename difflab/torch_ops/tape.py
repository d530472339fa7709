"""`dl.Tape`: records plain kernel calls, and joins them to torch's graph as one node."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from types import TracebackType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from difflab import torch_internals
from difflab.compiler.frontend import internals
from difflab.once import once
from difflab.runtime.kernels.kernel import kernel_of
from difflab.runtime.purity import edits_in_place
from difflab.torch_ops import bridge
from difflab.torch_ops.op import KernelOperation
from difflab.torch_ops.primitive import Call, Primitive
from difflab.torch_ops.tape_recorder import Recorder
from difflab.torch_ops.tape_tangents import run_transformed

_AFTERWARDS = "Do it after the `with` block (another tape may follow), or call .detach() first."
_ASSIGNMENTS = ("zero_", "fill_", "copy_", "__setitem__", "normal_", "uniform_")


class Tape:
    """Records every `ti.kernel` called in its `with` block.

    Kernels take torch tensors, or contiguous slices of them, as ndarrays and write in place. When the block
    ends, each float tensor that was written is part of torch's graph, as after any in-place operation:

        with dl.Tape():
            for t in range(steps):
                advance(t, x, stiffness)
        x[-1].square().sum().backward()

    A buffer may be used again: the tape keeps a copy of what is overwritten while an adjoint still needs it.
    """

    def __init__(self) -> None:
        self._guard: _TorchGuard | None = None

    def __enter__(self) -> "Tape":
        if bridge.open_tape.get() is not None:
            raise RuntimeError("Tapes do not nest. End the first `with dl.Tape()` block before the next.")
        if torch_internals.is_transforming() and not torch_internals.is_only_pushing_forward():
            raise RuntimeError(
                "A Tape writes in place, so of torch.func it takes only jvp and jacfwd. Use dl.op, or backward()."
            )
        _divert_kernel_calls()
        self._guard = _TangentsAlone() if torch_internals.is_transforming() else _TorchGuard()
        self._token = bridge.open_tape.set(self._guard)
        self._guard.__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        guard, self._guard = self._guard, None
        assert guard is not None
        guard.__exit__(kind, error, traceback)  # type: ignore[no-untyped-call]
        bridge.open_tape.reset(self._token)
        if error is None:
            guard.recorder.finish()

    def launch(self, kernel: Callable[..., Any], *arguments: object, adjoint: Callable[..., Any] | None = None) -> None:
        """Call `kernel(*arguments)`, optionally with a hand-written adjoint (see `dl.op`)."""
        if self._guard is None:
            raise RuntimeError("This tape is not recording. Launch inside `with dl.Tape() as tape:`.")
        self._guard.launch(kernel, *arguments, adjoint=adjoint)


@dataclasses.dataclass(frozen=True)
class LoneLaunch(Primitive):
    """One launch of a tape, on a tape of its own, so that `gradcheck` can try it alone."""

    kernel: Callable[..., Any]
    adjoint: Callable[..., Any] | None
    arguments: tuple[object, ...] = dataclasses.field(compare=False)  # with None for each tensor

    @staticmethod
    def of(kernel: Callable[..., Any], adjoint: Any, given: Sequence[object]) -> tuple["LoneLaunch", Call]:
        others = tuple(None if isinstance(value, Tensor) else value for value in given)
        tensors = [value.detach().clone() for value in given if isinstance(value, Tensor)]
        return LoneLaunch(kernel, adjoint, others), Call(tensors)

    @property
    def name(self) -> str:
        return f"kernel '{kernel_of(self.kernel).name}'"

    @property
    def input_names(self) -> Sequence[str]:
        return [name for name, kind in kernel_of(self.kernel).kinds.items() if kind == "array"]

    def run_on_copies(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        copies, kinds = [tensor.clone() for tensor in inputs], kernel_of(self.kernel).kinds.values()
        rest = iter(copies)
        with Tape() as tape:
            given = (
                next(rest) if kind == "array" else value for kind, value in zip(kinds, self.arguments, strict=False)
            )
            tape.launch(self.kernel, *given, adjoint=self.adjoint)
        return [tensor for tensor in copies if tensor.is_floating_point()]


@once
def _divert_kernel_calls() -> None:
    internals.divert_kernel_calls(_kernel_runner)


def _kernel_runner() -> Callable[..., None] | None:
    """Outside a tape, a kernel is Taichi's to run if the user has started Taichi. A program needs no `ti.init`."""
    tape = bridge.open_tape.get()
    if isinstance(tape, _TorchGuard):
        return tape.launch
    return None if internals.has_taichi_started() else _run_untaped


def _run_untaped(function: Callable[..., Any], *arguments: object) -> None:
    kernel = kernel_of(function)
    for name, value in zip(kernel.kinds, arguments, strict=True):
        if isinstance(value, Tensor) and not value.is_contiguous():
            raise ValueError(f"'{name}' of kernel {kernel.name} is not contiguous. Call .contiguous() on it first.")
    kernel.run(*arguments)


class _TorchGuard(TorchFunctionMode):
    """Sees all that runs between launches. It records what it can, and refuses what would lose a gradient."""

    def __init__(self) -> None:
        self.recorder, self._launches = Recorder(), collections.Counter[Callable[..., Any]]()

    def launch(self, kernel: Callable[..., Any], *arguments: object, adjoint: Callable[..., Any] | None = None) -> None:
        with torch_internals.without_torch_function():
            log = bridge.call_log.get()
            if log is not None:
                self._launches[kernel] += 1
                if self._launches[kernel].bit_count() == 1:  # the 1st, 2nd, 4th...: copies of all would be quadratic
                    log.append(LoneLaunch.of(kernel, adjoint, arguments))
            self.recorder.launch(kernel_of(kernel), None if adjoint is None else kernel_of(adjoint), arguments)

    def take_over(self, operation: Primitive, call: Call) -> list[Tensor]:
        with torch_internals.without_torch_function():
            if not torch.is_grad_enabled() or not any(map(self.recorder.awaits_gradient, call.inputs)):
                return bridge.run_eagerly(operation, call)
            if not isinstance(operation, KernelOperation):
                raise RuntimeError(
                    f"A rollout or a render ({operation.name}) uses a tensor that a kernel wrote, which has no "
                    f"gradient until the tape ends. {_AFTERWARDS}"
                )
            outputs = operation.allocate(call)
            launch = operation.launch(call, outputs)
            self.recorder.launch(operation.kernel, operation.adjoint, launch.arguments)
            return outputs

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder, name, kwargs = self.recorder, getattr(function, "__name__", ""), kwargs or {}
        given = _tensors_in([*args, *kwargs.values()])
        first = [*args, kwargs.get("tensor")][0] if edits_in_place(name) or kwargs.get("inplace") else kwargs.get("out")
        edited = [] if first is None else [tensor for tensor in _tensors_in([first]) if recorder.has_seen(tensor)]
        if edited:
            return self._edit(name, functools.partial(function, *args, **kwargs), edited, given, args)
        result = function(*args, **kwargs)
        is_in_function = torch_internals.is_in_autograd_function()
        if (torch.is_grad_enabled() or is_in_function) and any(map(recorder.awaits_gradient, given)):
            keeps_no_values = name.endswith("_like") or name.startswith(("new_", "detach"))
            produced = _tensors_in([args[0] if name == "__setitem__" else result])
            floats = filter(Tensor.is_floating_point, produced)
            if not keeps_no_values and not all(map(recorder.has_seen, floats)):
                raise RuntimeError(
                    f"`{name}` uses a tensor that a kernel wrote, which has no gradient until the tape ends. "
                    + _AFTERWARDS
                )
        return result

    def _edit(
        self, name: str, apply: Callable[[], Any], edited: Sequence[Tensor], given: Sequence[Tensor], args: Any
    ) -> Any:
        sources = [tensor for tensor in given if not any(tensor is target for target in edited)]
        is_assignment = name in _ASSIGNMENTS or not edits_in_place(name)
        if torch.is_grad_enabled():
            sources += [] if is_assignment and len(sources) + len(edited) == len(given) else edited
            if any(tensor.requires_grad or self.recorder.awaits_gradient(tensor) for tensor in sources):
                raise RuntimeError(
                    f"`{name}` edits a tensor that is on the tape, with values that have a gradient. "
                    "Do it in a kernel, or before or after the `with` block."
                )
        with torch.no_grad():
            index = args[1] if name == "__setitem__" else ...
            return self.recorder.edit(apply, edited, index, is_assignment)


class _TangentsAlone(_TorchGuard):
    """Under `torch.func.jvp`, a launch sees to its tangents at once. So torch may do anything between launches."""

    def launch(self, kernel: Callable[..., Any], *arguments: object, adjoint: Callable[..., Any] | None = None) -> None:
        run_transformed(kernel_of(kernel), arguments)

    def take_over(self, operation: Primitive, call: Call) -> list[Tensor]:
        """Of a launch inside a rollout or a render."""
        return bridge.run_untaped(operation, call)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*args, **(kwargs or {}))


def _tensors_in(values: Iterable[object]) -> list[Tensor]:
    """At any depth."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (tuple, list, dict)):
            found += _tensors_in(value.values() if isinstance(value, dict) else value)
    return found
