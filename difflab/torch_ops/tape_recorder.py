"""Runs the launches of an open tape, and notes what its backward pass will need."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from difflab import torch_internals
from difflab.compiler.analysis.footprint import Box
from difflab.runtime.kernels.aliases import overlap
from difflab.runtime.kernels.kernel import Kernel
from difflab.runtime.kernels.launch import Launch
from difflab.torch_ops import bridge
from difflab.torch_ops.tape_memory import Memory, Window
from difflab.torch_ops.tape_replay import Adjoint, Cut, Entry, Part, Replay


class Recorder:
    def __init__(self) -> None:
        self._memory, self._entries = Memory(), list[Entry]()
        self._tensors: list[Tensor] = []  # each is the `_owner` of some argument
        self._numbers: dict[int, int] = {}  # id() of each to its place in the list
        self._written: set[int] = set()
        self._awaiting: set[int] = set()  # written from values with a gradient
        self._marks: dict[int, Tensor] = {}  # zeros between launches

    def has_seen(self, tensor: Tensor) -> bool:
        return id(_owner(tensor)) in self._numbers or self._memory.is_needed(tensor)

    def awaits_gradient(self, tensor: Tensor) -> bool:
        """Whether it depends on something with a gradient in a way that torch does not know yet."""
        return self._numbers.get(id(_owner(tensor))) in self._awaiting

    def finish(self) -> None:
        floats = sorted(number for number in self._written if self._tensors[number].is_floating_point())
        # So that whatever saved them earlier notices.
        torch.autograd.graph.increment_version([self._tensors[number] for number in self._written])
        if any(self._has_gradient(self._tensors[number]) for number in floats) and self._entries:
            blocks, needed = [block.data for block in self._memory.blocks], self._memory.needed()
            replay = Replay(self._entries, floats, len(self._tensors), len(blocks), needed)
            bridge.run_eagerly(replay, bridge.Call([*self._tensors, *blocks, *self._memory.kept]))

    def launch(self, kernel: Kernel, adjoint: Kernel | None, given: Sequence[Any]) -> None:
        for name, value in zip(kernel.kinds, given, strict=False):
            kernel.check(name, value)
        launch = kernel.bind(*(self._packed(value) if isinstance(value, Tensor) else value for value in given))
        tensors, footprint = launch.tensors, launch.footprint
        floats = [name for name in footprint.writes if tensors[name].is_floating_point()]
        sources = [tensors[name] for name in (footprint.reads if adjoint is None else tensors)]
        is_differentiated = bool(floats) and torch.is_grad_enabled() and any(map(self._has_gradient, sources))
        for name, value in zip(kernel.kinds, given, strict=True):
            if name in footprint.writes:
                _admit_write(launch, name, value)
        boxes = launch.analysis.written_boxes
        assigned = [name for name in floats if name in footprint.assigns and self._has_gradient(tensors[name])]
        needed = _needed(launch, adjoint) if is_differentiated else []
        if is_differentiated:
            assigned = [] if adjoint is None else [name for name in assigned if not _is_left_to(adjoint, launch, name)]
        replayed = launch.replayed & boxes.keys() if is_differentiated and adjoint is None else frozenset()

        before = [self._memory.copy(tensors[name], boxes[name]) for name in replayed]
        others = (
            self._memory.copy_if_needed(tensors[name], box) for name, box in boxes.items() if name not in replayed
        )
        copies = [copy for copy in others if copy]
        marks = {name: self._marks_for(tensors[name]) for name in assigned}
        launch.run(marks)

        for copy in copies:
            self._memory.shrink(copy)
        for tensor, box in needed:
            self._memory.need(tensor, box)
        self._written.update(self._number(tensors[name]) for name in boxes)
        cuts = [self._cut(tensors[name][boxes[name]], marks[name][boxes[name]]) for name in assigned]
        for name in assigned:
            marks[name][boxes[name]].zero_()
        step = None
        if is_differentiated:
            self._awaiting.update(self._number(tensors[name]) for name in floats)
            parts = tuple(self._part(value) if isinstance(value, Tensor) else value for value in launch.arguments)
            step = Adjoint(launch.traced, adjoint, parts, launch.check_order, launch.random_key, before)
        if step or cuts or copies:
            self._entries.append(Entry(step, cuts, [*before, *copies]))

    def edit(self, apply: Callable[[], Any], targets: Sequence[Tensor], index: Any, is_assignment: bool) -> Any:
        """Let a torch function write values without a gradient to `index` of each target."""
        is_view = all(not isinstance(part, Tensor | list) for part in (index if isinstance(index, tuple) else [index]))
        parts = [target[index] if is_view else target for target in targets]
        copies = [copy for part in parts if (copy := self._memory.copy_if_needed(part))]
        result, cuts = apply(), []
        for copy in copies:
            self._memory.shrink(copy)
        for part in parts if is_assignment else ():
            owner = self._holder(part)
            if owner is not None and self._has_gradient(owner) and not (owner.is_leaf and owner.requires_grad):
                mask = None if is_view else torch.zeros_like(part, dtype=torch.bool)
                if mask is not None:
                    mask[index] = True
                self._written.add(number := self._number(owner))
                window = Window.of(part, int(owner.storage_offset()))
                cuts.append(Cut(number, window, None if mask is None else self._memory.keep(mask)))
        if cuts or copies:
            self._entries.append(Entry(None, cuts, copies))
        return result

    def _has_gradient(self, tensor: Tensor) -> bool:
        return tensor.requires_grad or self.awaits_gradient(tensor)

    def _marks_for(self, tensor: Tensor) -> Tensor:
        if (number := self._number(tensor)) not in self._marks:
            self._marks[number] = tensor.new_zeros(_owner(tensor).numel())
        return self._part(tensor).gradient.onto(self._marks[number])

    def _cut(self, part: Tensor, marks: Tensor) -> Cut:
        mask = self._memory.keep(marks != 0)
        return Cut(self._number(part), Window.of(part, int(_owner(part).storage_offset())), mask)

    def _packed(self, tensor: Tensor) -> Tensor:
        if _owner(tensor).is_contiguous() and tensor.is_contiguous():
            return tensor
        if self.awaits_gradient(tensor):
            raise ValueError("A tensor written on this tape must be passed whole or as a contiguous slice.")
        return tensor.clone(memory_format=torch.contiguous_format)

    def _number(self, tensor: Tensor) -> int:
        if id(owner := _owner(tensor)) not in self._numbers:
            self._numbers[id(owner)] = len(self._tensors)
            self._tensors.append(owner)
        return self._numbers[id(owner)]

    def _holder(self, tensor: Tensor) -> Tensor | None:
        """The recorded tensor whose values these are, even if they were reached through `.data` or `detach()`."""
        if id(_owner(tensor)) in self._numbers:
            return _owner(tensor)
        holders = (other for other in self._tensors if self._has_gradient(other) and overlap(other, tensor))
        return next(holders, None)

    def _part(self, tensor: Tensor) -> Part:
        within_owner = Window.of(tensor, int(_owner(tensor).storage_offset()))
        return Part(self._memory.block_of(tensor), Window.of(tensor), self._number(tensor), within_owner)


def _admit_write(launch: Launch, name: str, given: Tensor) -> None:
    tensor, problem = launch.tensors[name], None
    if tensor is not given:
        problem = "which is not contiguous. Pass a whole tensor, or a slice of its first axis"
    elif _owner(tensor).is_leaf and tensor.requires_grad and torch.is_grad_enabled():
        problem = "a leaf that requires a gradient. Pass a clone, or write to another tensor"
    if problem:
        raise ValueError(f"{launch.footprint.first_write(name).position} writes to '{name}', {problem}.")


def _needed(launch: Launch, adjoint: Kernel | None) -> list[tuple[Tensor, Box]]:
    """What the adjoint will read."""
    reader = launch if adjoint is None else adjoint.bind_as_adjoint(launch, lambda name, like: torch.empty_like(like))
    values = list(reader.tensors)[: len(launch.tensors)]
    return [(reader.tensors[name], box) for name, box in reader.analysis.read_boxes.items() if name in values]


def _is_left_to(adjoint: Kernel, launch: Launch, name: str) -> bool:
    """Whether a written adjoint must see to the gradient of what it assigns over: it does, or it works in place."""
    floats = [other for other, value in launch.tensors.items() if value.is_floating_point()]
    gradient = list(adjoint.kinds)[len(launch.arguments) + floats.index(name)]
    assigned = adjoint.bind_as_adjoint(launch, lambda name, like: like).footprint.assigns
    return gradient in assigned or name in launch.analysis.overwritten


def _owner(tensor: Tensor) -> Tensor:
    """The tensor that `tensor` is a slice of, so that all its slices share one gradient."""
    base = torch_internals.base_of(tensor)
    is_slice = base is not None and base.dtype == tensor.dtype and base.requires_grad == tensor.requires_grad
    return base if base is not None and is_slice else tensor
