"""Runs the launches of an open tape, and notes what its backward pass will need."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from difflab import torch_internals
from difflab.program.recent import Recent
from difflab.runtime.kernels.aliases import find_aliases, overlap
from difflab.runtime.kernels.kernel import Kernel
from difflab.runtime.kernels.launch import Launch
from difflab.runtime.kernels.regions import Box, Region
from difflab.torch_ops import bridge
from difflab.torch_ops.primitive import Call
from difflab.torch_ops.tape_memory import Memory, Storage
from difflab.torch_ops.tape_replay import Adjoints, Cut, Entry, Place, Reads, Replay
from difflab.torch_ops.tape_tangents import run_with_tangents

_KEPT_ROUTINES = 2**8


class _Routine(NamedTuple):
    """What to note for each launch with one plan, on the same tensors or on slices of them.

    The recorder holds each tensor that a routine refers to, so no other can get its id().
    """

    adjoints: Adjoints | None
    needed: Sequence[tuple[Storage, Region]]  # what its adjoint will read
    written: Sequence[tuple[Storage, Region]]
    replayed: Sequence[tuple[Storage, Region]]  # written too, and needed by its adjoint as it was before
    marked: Sequence[str]  # the arrays in which no adjoint stops the gradient of what it assigns over


class _Shadows:
    """A flat buffer for each owner, which is made when it is first asked for."""

    def __init__(self, make: Callable[..., Tensor]) -> None:
        self._make, self._buffers = make, dict[Hashable, Tensor]()

    def whole(self, owner: Tensor) -> Tensor:
        key = id(owner), owner.numel(), owner.dtype
        if key not in self._buffers:
            self._buffers[key] = self._make(owner.numel(), dtype=owner.dtype, device=owner.device)
        return self._buffers[key]

    def part(self, tensor: Tensor) -> Tensor:
        owner = _owner(tensor)
        offset = tensor.storage_offset() - owner.storage_offset() if tensor.numel() else 0
        return self.whole(owner).as_strided(tensor.shape, tensor.stride(), offset)


class Recorder:
    def __init__(self) -> None:
        self._memory, self._entries = Memory(), list[Entry]()
        self._tensors: list[Tensor] = []  # each is the `_owner` of some argument
        self._numbers: dict[int, int] = {}  # id() of each to its place in the list
        self._written: set[int] = set()  # by number
        self._awaiting: set[int] = set()  # by id(): written from values with a gradient
        self._routines = Recent[Hashable, _Routine](_KEPT_ROUTINES)
        self._marks = _Shadows(torch.zeros)  # which are zeros between launches
        self._stand_ins = _Shadows(torch.empty)  # for gradients: only their addresses are used

    def has_seen(self, tensor: Tensor) -> bool:
        if id(_owner(tensor)) in self._numbers:
            return True
        storage = self._memory.find(tensor)
        return storage is not None and storage.is_needed

    def awaits_gradient(self, tensor: Tensor) -> bool:
        """Whether it depends on something with a gradient in a way that torch does not know yet."""
        return id(_owner(tensor)) in self._awaiting

    def finish(self) -> None:
        floats = sorted(number for number in self._written if self._tensors[number].is_floating_point())
        # So that whatever saved them earlier notices.
        torch.autograd.graph.increment_version([self._tensors[number] for number in self._written])
        if any(self._has_gradient(self._tensors[number]) for number in floats) and self._entries:
            storages, needed = [storage.flat.data for storage in self._memory.storages], self._memory.needed()
            replay = Replay(self._entries, floats, len(self._tensors), len(storages), needed)
            bridge.run_eagerly(replay, Call([*self._tensors, *storages, *self._memory.kept]))

    def launch(self, kernel: Kernel, adjoint: Kernel | None, given: Sequence[Any]) -> None:
        arguments, identities = given, self._identify(given)
        if identities is None:
            arguments = [self._packed(value) if isinstance(value, Tensor) else value for value in given]
            identities = self._identify(arguments) or []
        launch = reader = kernel.bind(*arguments)
        if adjoint is not None and self._is_differentiated(launch, adjoint):
            launch.draw_random_key()
            floats = filter(Tensor.is_floating_point, launch.tensors.values())
            reader = adjoint.bind_as_adjoint(launch, [self._stand_ins.part(own) for own in floats])
            reader.draw_random_key()
        overlaps = _overlaps(launch) if launch.may_overlap else None
        key = launch.plan, reader.plan, overlaps, torch.is_grad_enabled(), *identities
        routine = self._routines.get(key)
        if routine is None or arguments is not given:
            _admit_writes(launch, given)
            routine = self._routines.put(key, self._make_routine(launch, adjoint, reader))
        if torch_internals.is_in_forward_mode():
            run_with_tangents(launch, lambda: self._follow(routine, launch, reader), self._has_gradient)
        else:
            self._follow(routine, launch, reader)

    def edit(self, apply: Callable[[], Any], targets: Sequence[Tensor], index: Any, is_assignment: bool) -> Any:
        """Let a torch function write values without a gradient to `index` of each target."""
        is_view = all(not isinstance(part, Tensor | list) for part in (index if isinstance(index, tuple) else [index]))
        parts = [target[index] if is_view and index is not ... else target for target in targets]
        boxes = [Box.of(part.dtype, part.shape, part.stride()) for part in parts]
        copies = []
        for part, box in zip(parts, boxes, strict=True):
            storage = self._memory.find(part)
            if storage is not None and storage.needs_any(box, part.data_ptr()):
                copies.append(self._memory.copy(storage, box, part.data_ptr()))
        result = apply()
        for copy in copies:
            self._memory.shrink(copy)
        self._entries += copies
        for part, box in zip(parts, boxes, strict=True) if is_assignment else ():
            owner = self._holder(part)
            if owner is not None and self._has_gradient(owner) and not (owner.is_leaf and owner.requires_grad):
                mask = None if is_view else torch.zeros_like(part, dtype=torch.bool)
                if mask is not None:
                    mask[index] = True
                number, offset = self._number(owner), int(part.storage_offset() - owner.storage_offset())
                self._written.add(number)
                self._entries.append(Cut(number, box, offset, None if mask is None else self._memory.keep(mask)))
        return result

    def _identify(self, arguments: Sequence[object]) -> list[object] | None:
        """All that a routine depends on in the tensors, besides their types. None if one must be `_packed`."""
        found: list[object] = []
        for tensor in arguments:
            if isinstance(tensor, Tensor):
                owner = _owner(tensor)
                if not tensor.is_contiguous() or not (owner is tensor or _is_slice(tensor, owner)):
                    return None
                identity = id(owner)
                found += identity, owner.data_ptr(), owner.numel(), owner.requires_grad, identity in self._awaiting
        return found

    def _follow(self, routine: _Routine, launch: Launch, reader: Launch) -> None:
        """`reader` is the launch of its hand-written adjoint, or itself."""
        adjoints, needed, written, replayed, marked = routine
        memory, entries, words = self._memory, self._entries, launch.words
        copies = []
        for storage, region in written:
            box, address = region.locate(words)
            if storage.needs_any(box, address):
                copies.append(memory.copy(storage, box, address))
        before = replayed and self._copy_replayed(replayed, words)
        if marked:
            self._run_with_marks(launch, marked)
        else:
            launch.run()
        for copy in copies:
            memory.shrink(copy)
        entries += copies
        if adjoints is not None:
            adjoints.words.extend(reader.words)
            # A replay changes its arrays as the launch did, so they are restored both before it and after.
            entries += *before, adjoints, *before
            for storage, region in needed:
                box, address = region.locate(reader.words)
                storage.need(box, address)

    def _copy_replayed(self, replayed: Sequence[tuple[Storage, Region]], words: Sequence[int]) -> list[Entry]:
        located = ((storage, *region.locate(words)) for storage, region in replayed)
        return [self._memory.copy(storage, box, address) for storage, box, address in located if box.span]

    def _run_with_marks(self, launch: Launch, marked: Sequence[str]) -> None:
        tensors = launch.tensors
        launch.run({name: self._marks.part(tensors[name]) for name in marked})
        parts = []
        for name in marked:
            owner, (box, address) = _owner(tensors[name]), launch.plan.written_regions[name].locate(launch.words)
            if box.span:
                offset = (address - owner.data_ptr()) // owner.element_size()
                parts.append(box.onto(self._marks.whole(owner), offset))
                self._entries.append(Cut(self._number(owner), box, offset, self._memory.keep(parts[-1] != 0)))
        for part in parts:
            part.zero_()

    def _is_differentiated(self, launch: Launch, adjoint: Kernel | None) -> bool:
        tensors, footprint = launch.tensors, launch.plan.footprint
        writes_floats = any(tensors[name].is_floating_point() for name in footprint.writes)
        sources = (tensors[name] for name in (footprint.reads if adjoint is None else tensors))
        return writes_floats and torch.is_grad_enabled() and any(map(self._has_gradient, sources))

    def _make_routine(self, launch: Launch, adjoint: Kernel | None, reader: Launch) -> _Routine:
        plan, tensors = launch.plan, launch.tensors
        is_differentiated = self._is_differentiated(launch, adjoint)
        floats = [name for name in plan.written_regions if tensors[name].is_floating_point()]
        marked = [name for name in floats if name in plan.footprint.assigns and self._has_gradient(tensors[name])]
        # The generated adjoint of a kernel that reads nothing only stops gradients, at less cost than marks.
        has_adjoint = is_differentiated or (bool(marked) and not plan.footprint.reads)
        if has_adjoint:
            marked = [name for name in marked if reader is not launch and not _is_left_to(reader, launch, name)]
        replays = plan.replayed if has_adjoint and reader is launch else frozenset()
        storages = {
            name: self._memory.storage_of(tensors[name]) for name in (tensors if has_adjoint else plan.written_regions)
        }
        written = [(storages[name], region) for name, region in plan.written_regions.items() if name not in replays]
        replayed = [(storages[name], region) for name, region in plan.written_regions.items() if name in replays]
        self._written.update(self._number(tensors[name]) for name in plan.written_regions)
        if not has_adjoint:
            return _Routine(None, (), written, (), marked)
        if is_differentiated:
            self._awaiting.update(id(_owner(tensors[name])) for name in floats)
        read = dict(zip(reader.plan.types, storages.values(), strict=False))  # by the reader's names
        needed = [(read[name], region) for name, region in reader.plan.read_regions.items() if name in read]
        return _Routine(self._make_adjoints(launch, reader, read), needed, written, replayed, marked)

    def _make_adjoints(self, launch: Launch, reader: Launch, storages: Mapping[str, Storage]) -> Adjoints:
        plan, owners = launch.plan, {name: _owner(tensor) for name, tensor in launch.tensors.items()}
        numbers = {name: self._number(owner) for name, owner in owners.items()}
        floats = {name: owner for name, owner in owners.items() if owner.is_floating_point()}
        gradients, reads = {}, []
        names = floats if reader is launch else list(reader.plan.types)[len(owners) :]
        for (name, owner), gradient_name in zip(floats.items(), names, strict=True):
            origin = owner if reader is launch else self._stand_ins.whole(owner)
            gradients[gradient_name] = Place(numbers[name], origin.data_ptr(), owner.numel())
            if name in plan.read_regions:
                share = min(plan.read_regions[name].size / max(owner.numel(), 1), 1)
                reads.append(Reads(numbers[name], plan.analysis.reads_per_entry[name], share))
        values = {name: Place(own.number, own.address, own.flat.numel()) for name, own in storages.items()}
        return Adjoints(reader.plan, reader is launch, values, gradients, reads, launch.may_overlap)

    def _has_gradient(self, tensor: Tensor) -> bool:
        return tensor.requires_grad or self.awaits_gradient(tensor)

    def _packed(self, tensor: Tensor) -> Tensor:
        if self._identify([tensor]) is not None:
            return tensor
        if self.awaits_gradient(tensor):
            raise ValueError("A tensor written on this tape must be passed whole or as a contiguous slice.")
        return tensor.clone(memory_format=torch.contiguous_format)

    def _number(self, tensor: Tensor) -> int:
        owner = _owner(tensor)
        if id(owner) not in self._numbers:
            self._numbers[id(owner)] = len(self._tensors)
            self._tensors.append(owner)
        return self._numbers[id(owner)]

    def _holder(self, tensor: Tensor) -> Tensor | None:
        """The recorded tensor whose values these are, even if they were reached through `.data` or `detach()`."""
        if id(_owner(tensor)) in self._numbers:
            return _owner(tensor)
        holders = (other for other in self._tensors if self._has_gradient(other) and overlap(other, tensor))
        return next(holders, None)


def _admit_writes(launch: Launch, given: Sequence[Any]) -> None:
    for name in launch.plan.written_regions:
        place = launch.dispatcher.array_places[name]
        tensor = launch.arguments[place]
        if tensor is not given[place]:
            problem = "which is not contiguous. Pass a whole tensor, or a slice of its first axis"
        elif tensor.requires_grad and _owner(tensor).is_leaf and torch.is_grad_enabled():
            problem = "a leaf that requires a gradient. Pass a clone, or write to another tensor"
        else:
            continue
        raise ValueError(f"{launch.plan.footprint.first_write(name).position} writes to '{name}', {problem}.")


def _overlaps(launch: Launch) -> Hashable:
    """How its float arrays lie in each other, and so how their gradients may."""
    types, columns = launch.plan.types, launch.plan.columns
    addresses = {name: launch.words[columns[name]] for name, type in types.items() if type.dtype.is_floating_point}
    return find_aliases(types, addresses, types)


def _is_left_to(adjoint: Launch, launch: Launch, name: str) -> bool:
    """Whether a written adjoint must see to the gradient of what it assigns over: it does, or it works in place."""
    floats = [other for other, type in launch.plan.types.items() if type.dtype.is_floating_point]
    gradient = list(adjoint.plan.types)[len(launch.plan.types) + floats.index(name)]
    return gradient in adjoint.plan.footprint.assigns or name in launch.plan.analysis.overwritten


def _is_slice(tensor: Tensor, owner: Tensor) -> bool:
    """Whether a contiguous tensor is one run of its owner's elements."""
    size = tensor.nbytes
    return owner.is_contiguous() and (0 <= tensor.data_ptr() - owner.data_ptr() <= owner.nbytes - size or not size)


def _owner(tensor: Tensor) -> Tensor:
    """The tensor that `tensor` is a slice of, so that all its slices share one gradient."""
    base = torch_internals.base_of(tensor)
    if base is None or base.dtype != tensor.dtype or base.requires_grad != tensor.requires_grad:
        return tensor
    return base
