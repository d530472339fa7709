"""A finished tape as one node of torch's graph."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from difflab.runtime import buffers
from difflab.runtime.kernels.aliases import ArrayType, find_aliases
from difflab.runtime.kernels.launch import gradient_type, run_schedule
from difflab.runtime.kernels.plan import Plan, Variant
from difflab.runtime.kernels.regions import Box
from difflab.runtime.kernels.schedules import GRADIENT
from difflab.torch_ops.primitive import Call, Primitive
from difflab.torch_ops.tape_memory import Copy, Needed
from difflab.torch_ops.transforms import Tangents

NO_SECOND_DERIVATIVES = "A Tape has no second derivatives. Make each of its kernels a dl.op, or a stage."
_CHANGED = (
    "A tensor that was on a tape has been changed since, and the gradient needs it as it was. "
    "Call backward() before you run more kernels on it, or give those a clone."
)


class Place(NamedTuple):
    """What an array of some launches lay in, and where that was then."""

    number: int  # of a storage for values, and of a tensor for a gradient
    address: int
    length: int


class Reads(NamedTuple):
    """Of a float tensor, by one launch."""

    tensor: int
    per_entry: float
    share: float  # of the tensor's entries


class Cut(NamedTuple):
    """Elements that were assigned by something whose adjoint does not know it. No gradient passes them."""

    tensor: int
    box: Box
    offset: int
    mask: int | None  # the number of a kept tensor, unless it is all of them

    def apply(self, gradients: Mapping[int, Tensor], kept: Sequence[Tensor]) -> None:
        part = self.box.onto(gradients[self.tensor], self.offset)
        if self.mask is None:
            part.zero_()
        else:
            part.masked_fill_(kept[self.mask], 0)


@dataclasses.dataclass(frozen=True, eq=False)
class Adjoints:
    """Those of all launches with one plan, on the same tensors or on slices of them."""

    plan: Plan  # of the kernel, or of its hand-written adjoint
    is_generated: bool
    values: Mapping[str, Place]  # by the plan's names
    gradients: Mapping[str, Place]
    reads: Sequence[Reads]
    may_overlap: bool
    words: list[int] = dataclasses.field(default_factory=list)  # of one launch after another

    @property
    def count(self) -> int:
        return len(self.words) // len(self.plan.columns)

    def run_backwards(self, storages: Sequence[Tensor], gradients: Mapping[int, Tensor]) -> Iterator[None]:
        """One launch at each step. Memory may have moved since, and a gradient may be wider than its values."""
        plan, width = self.plan, len(self.plan.columns)
        columns = {name: self.words[column - width :: -width] for name, column in plan.columns.items()}
        prefix = GRADIENT if self.is_generated else ""
        types: dict[str, ArrayType] = {}
        for name, place in self.gradients.items():
            if place.number in gradients:
                gradient = gradients[place.number]
                columns[prefix + name] = _moved(columns[name], plan.types[name], place, gradient)
                types[prefix + name] = ArrayType(gradient.dtype, plan.types[name].shape)
        for name, place in self.values.items():
            columns[name] = _moved(columns[name], plan.types[name], place, storages[place.number])
        addresses = {name: columns[name][0] for name in types} if self.is_generated and self.may_overlap else {}
        dtypes = tuple([(name, type.dtype) for name, type in types.items()])
        schedule = plan.schedule(Variant(self.is_generated, dtypes, find_aliases(types, addresses, types)))
        for words in zip(*columns.values(), strict=True):
            run_schedule(schedule, words)
            yield


def _moved(addresses: list[int], type: ArrayType, place: Place, flat: Tensor) -> list[int]:
    """The addresses of the same elements in `flat`."""
    if flat.numel() < place.length:
        raise RuntimeError(_CHANGED)
    start, scale = flat.data_ptr(), flat.element_size() // type.dtype.itemsize
    if (start, scale) == (place.address, 1) or 0 in type.shape:
        return addresses
    offset = start - scale * place.address
    return [scale * address + offset for address in addresses]


Entry = Adjoints | Cut | Copy  # in the backward pass: run the last of those that is left; apply it; restore it


@dataclasses.dataclass(frozen=True, eq=False)
class Replay(Primitive):
    """Its launches have run already. Its inputs are the tape's tensors, their storages, and what it kept."""

    entries: Sequence[Entry]
    written: Sequence[int]  # the float tensors, by number
    tensor_count: int
    storage_count: int
    needed: Sequence[Needed]

    is_in_place = True
    needs_results = False

    @property
    def result_count(self) -> int:
        return len(self.written)

    def allocate(self, call: Call) -> list[Tensor]:
        return [call.inputs[number] for number in self.written]

    def forward(self, call: Call, outputs: Sequence[Tensor]) -> None:
        # A kernel that runs after the tape tells torch nothing of what it overwrites.
        memory = self._memory(call)
        call.notes["checksums"] = [needed.checksums(*memory) for needed in self.needed]

    def backward(
        self, call: Call, outputs: Sequence[Tensor], seeds: Sequence[Tensor | None], wanted: Sequence[bool]
    ) -> list[Tensor]:
        storages, kept = self._memory(call)
        if [needed.checksums(storages, kept) for needed in self.needed] != call.notes["checksums"]:
            raise RuntimeError(_CHANGED)
        for number in {entry.storage for entry in self.entries if type(entry) is Copy}:
            storages[number] = storages[number].clone()
        groups = dict.fromkeys([entry for entry in self.entries if type(entry) is Adjoints])
        asked = {number: tensor for number, tensor in enumerate(call.inputs) if wanted[number]}
        terms = self._count_terms([*groups])
        seeded = dict.fromkeys(asked) | dict(zip(self.written, seeds, strict=True))
        gradients = {number: _new_gradient(call.inputs[number], terms[number], seed) for number, seed in seeded.items()}
        # A hand-written adjoint adds to every gradient, wanted or not.
        required = {place.number for group in groups if not group.is_generated for place in group.gradients.values()}
        unwanted = {number: _new_gradient(call.inputs[number], 0) for number in required - gradients.keys()}
        everything = gradients | unwanted
        runs = {
            group: group.run_backwards(storages, gradients if group.is_generated else everything) for group in groups
        }
        for entry in reversed(self.entries):
            if isinstance(entry, Adjoints):
                next(runs[entry])
            elif isinstance(entry, Cut):
                entry.apply(gradients, kept)
            else:
                entry.restore(storages, kept)
        return [gradients[number].view(tensor.shape).to(tensor.dtype) for number, tensor in asked.items()]

    def tangents(self, call: Call, outputs: Sequence[Tensor], tangents: Tangents) -> Tangents:
        """The launches have changed them already, which torch must be told."""
        found = [tangents[number] for number in self.written]
        torch.autograd.graph.increment_version([own for own in found if own is not None])
        return found

    def gradient_tangents(self, *_: object) -> NoReturn:
        raise RuntimeError(NO_SECOND_DERIVATIVES)

    def _count_terms(self, groups: Sequence[Adjoints]) -> Mapping[int, float]:
        """For each tensor, roughly the most that are added to one entry of its gradient."""
        terms, written = collections.defaultdict[int, float](float), set(self.written)
        for group in groups:
            for number, per_entry, share in group.reads:
                # Launches mostly read one part of a history after another.
                terms[number] += per_entry * (max(group.count * share, 1) if number in written else group.count)
        return terms

    def _memory(self, call: Call) -> tuple[list[Tensor], Sequence[Tensor]]:
        rest = call.inputs[self.tensor_count :]
        return list(rest[: self.storage_count]), rest[self.storage_count :]


def _new_gradient(tensor: Tensor, terms: float, seed: Tensor | None = None) -> Tensor:
    """Flat."""
    dtype = gradient_type(tensor.dtype, terms)
    if seed is None:
        return buffers.zeros([tensor.numel()], dtype, tensor)
    flat = buffers.empty([tensor.numel()], dtype, tensor)
    flat.view(tensor.shape).copy_(seed)
    return flat
