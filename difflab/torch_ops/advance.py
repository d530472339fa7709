"""One launch of a plan, and its derivatives, as a node of torch's graph."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from difflab.errors import SimulationError
from difflab.program.program import Slot, is_tangent, tangent_slot
from difflab.runtime import buffers
from difflab.runtime.launch import Binding, Launch, Numbers
from difflab.runtime.layout import STEPS_TAKEN
from difflab.runtime.plan import Plan
from difflab.runtime.second_order_plan import SecondOrderPlanner
from difflab.runtime.stages.second_order import believed_adjoints, check_transposes
from difflab.runtime.tangent_plan import TangentPlanner
from difflab.torch_ops.primitive import Call, Primitive
from difflab.torch_ops.transforms import Direction, Tangents


class Advance(Primitive):
    """From the state, the actions (or goals) and the parameters that vary, to the kept states (and the actions).

    Its last output is the arena of the histories. Its reals are `Numbers`. Its integers are the clock, `every`, and how
    many environments in a row are copies of one, that differ only in their tangents.
    Actions without an axis of time are for one step, whose results have none either.
    """

    name, needs_results, result_count = "the step", False, 0

    def __init__(self, binding: Binding) -> None:
        self.binding, program = binding, binding.planner.program
        self.result_count, self._actions = len(program.advanced) + len(program.reported), len(program.state)
        self.runs_torch_code = program.has_torch_stages

    def allocate(self, call: Call) -> list[Tensor]:
        plan, actions = self.plan(call), call.inputs[self._actions]
        shapes = plan.results if actions.dim() == 3 else plan.frames
        results = [buffers.empty(shape, dtype, actions) for shape, dtype in shapes]
        allocate = buffers.zeros if call.wants_gradient is None else buffers.empty  # a graph's outputs must repeat
        return [*results, allocate([plan.layout.words], torch.int32, actions)]

    def forward(self, call: Call, outputs: Sequence[Tensor]) -> None:
        self.launch(call, outputs[-1]).forward(outputs[:-1], call.wants_gradient)

    def backward(
        self, call: Call, outputs: Sequence[Tensor], seeds: Sequence[Tensor | None], wanted: Sequence[bool]
    ) -> list[Tensor]:
        if call.inputs[self._actions].dim() == 2:
            seeds = [seed if seed is None or seed.is_contiguous() else seed[None] for seed in seeds]
        asked = tuple([slot for slot, want in zip(self.binding.variables, wanted, strict=True) if want])
        return self.launch(call, outputs[-1]).backward(seeds, asked)

    def tangents(self, call: Call, outputs: Sequence[Tensor], tangents: Tangents) -> Tangents:
        found = self.push_forward(call, [None if own is None else own[None] for own in tangents])[1]
        return [None if own is None else own[0] for own in found]

    def push_forward(self, call: Call, tangents: Tangents) -> tuple[list[Tensor], Tangents]:
        """Its arena serves no backward pass."""
        plan, copies = self.plan(call), call.integers[2]
        sharing = _best_sharing(plan.layout.batch, copies, plan.layout.lanes)
        try:
            return self._push_forward(call, tangents, sharing)
        except SimulationError:
            if sharing == copies:
                raise
        return self._push_forward(call, tangents, copies)  # whose error has the right environment

    def _push_forward(self, call: Call, tangents: Tangents, sharing: int) -> tuple[list[Tensor], Tangents]:
        """So many copies in a row become one environment with several tangents."""
        primal, variables = self.binding.planner, self.binding.variables
        time_axes, batch = call.inputs[self._actions].dim() - 2, primal.batch // sharing
        given = dict(zip(variables, call.inputs, strict=True))
        constants = {slot: own for slot, own in self.binding.constants.items() if slot in primal.shared or sharing == 1}
        given |= {slot: own for slot, own in self.binding.constants.items() if slot not in constants}
        pushed = {slot: own[0] for slot, own in zip(variables, tangents, strict=True) if own is not None}
        varied = frozenset(slot for slot in pushed if slot.role == "parameter")
        planner = primal.variant(TangentPlanner, varied, batch, sharing)

        def grouped(slot: Slot, tensor: Tensor) -> Tensor:
            if slot in primal.shared:
                return tensor[:, None].expand(1, sharing, *tensor.shape[1:])
            return torch.unflatten(tensor, time_axes * (slot.role == "action"), (batch, sharing))

        inputs = {}
        for slot, tensor in given.items():
            inputs[slot] = grouped(slot, tensor).select(1 + time_axes * (slot.role == "action"), 0)
            if slot in planner.tangents:
                inputs[planner.tangents[slot]] = grouped(
                    slot, pushed[slot] if slot in pushed else torch.zeros_like(tensor)
                )
        advance = Advance(Binding(planner, constants))
        ordered = [inputs[slot].contiguous() for slot in advance.binding.variables]
        own = Call(ordered, call.integers, call.reals, wants_gradient=True)
        *results, arena = advance.allocate(own)
        advance.forward(own, [*results, arena])
        found = dict(zip(advance.plan(own).layout.results, results, strict=True))
        slots = self.plan(call).layout.results
        outputs = [found[slot].repeat_interleave(sharing, time_axes) if sharing > 1 else found[slot] for slot in slots]
        of_results = (found.get(tangent_slot(slot)) for slot in slots)
        return [*outputs, arena], [
            own if own is None else own.flatten(time_axes, time_axes + 1)[None] for own in of_results
        ]

    def gradient_tangents(
        self, call: Call, outputs: Sequence[Tensor], seeds: Tangents, wanted: Sequence[bool], along: Direction
    ) -> tuple[Tangents, list[Tensor]]:
        dual, call = self.with_tangents(along.inputs, wanted), Call(call.inputs, call.integers, call.reals)
        _, tangents, kept = dual.push_forward(call)
        return tangents, dual.pull_back(call, kept, seeds, along.seeds, wants_values=False)[1] if any(wanted) else []

    def with_tangents(self, tangents: Tangents, wanted: Sequence[bool]) -> "_DualAdvance":
        return _DualAdvance(self, tangents, wanted)

    def plan(self, call: Call) -> Plan:
        shape = call.inputs[self._actions].shape
        return self.binding.planner.plan(int(shape[0]) if len(shape) == 3 else 1, int(call.integers[1]))

    def launch(self, call: Call, arena: Tensor) -> Launch:
        dt, limit, largest_norm, over_median, *of_until = call.reals
        numbers = Numbers(dt, limit, largest_norm, over_median, of_until)
        return Launch(self.binding, self.plan(call), call.inputs, call.integers[0], numbers, arena, call.notes)


class _DualAdvance:
    """A launch of the second-order plan. Its arrays for tangents have an axis of length 1 for them."""

    def __init__(self, primal: Advance, tangents: Tangents, wanted: Sequence[bool]) -> None:
        self._primal, self._slots = primal, primal.binding.variables
        self._asked = [slot for slot, want in zip(self._slots, wanted, strict=True) if want]
        self._tangents = {slot: own for slot, own in zip(self._slots, tangents, strict=True) if own is not None}
        self._believed = believed_adjoints(primal.binding.planner.program)
        self._checked = list(self._tangents) if self._believed else []

    @functools.cached_property
    def _advance(self) -> Advance:
        binding = self._primal.binding
        varied = frozenset(slot for slot in (*self._asked, *self._tangents) if slot.role == "parameter")
        return Advance(Binding(binding.planner.variant(SecondOrderPlanner, varied), binding.constants))

    def push_forward(self, call: Call) -> tuple[list[Tensor], Tangents, list[Tensor]]:
        advance, given = self._advance, dict(zip(self._slots, call.inputs, strict=True))
        time_axes = call.inputs[len(self._primal.binding.planner.program.state)].dim() - 2
        for slot in (slot for slot in self._slots if tangent_slot(slot) in advance.binding.variables):
            tangent = self._tangents[slot] if slot in self._tangents else torch.zeros_like(given[slot])
            axis = 1 + time_axes * (slot.role == "action")
            given[tangent_slot(slot)] = tangent.detach().to(given[slot].dtype).unsqueeze(axis).contiguous()
        self._tangents = {}
        own = Call([given[slot] for slot in advance.binding.variables], call.integers, call.reals, True, call.notes)
        outputs = advance.allocate(own)
        advance.forward(own, outputs)
        found = dict(zip(advance.plan(own).layout.results, outputs, strict=False))
        slots = self._primal.plan(call).layout.results
        tangents = [found[own].squeeze(1 + time_axes) if own in found else None for own in map(tangent_slot, slots)]
        steps_taken = outputs[-1][: STEPS_TAKEN + 1].clone()
        kept = [given[slot] for slot in advance.binding.variables if is_tangent(slot)]
        if self._checked:
            kept += [found[own] for own in map(tangent_slot, slots) if own in found]
        return [*(found[slot] for slot in slots), steps_taken], tangents, [*kept, outputs[-1]]

    def pull_back(
        self, call: Call, kept: Sequence[Tensor], seeds: Tangents, seed_tangents: Tangents, wants_values: bool
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The seeds are those of the results' tangents, and the gradients come out as those of the inputs' tangents."""
        advance, slots = self._advance, self._primal.plan(call).layout.results
        variables, given = advance.binding.variables, dict(zip(self._slots, call.inputs, strict=True))
        of_inputs = list(filter(is_tangent, variables))
        given |= zip(of_inputs, kept, strict=False)
        own = Call([given[slot].contiguous() for slot in variables], call.integers, call.reals, True, call.notes)
        seeded = dict(zip(slots, seed_tangents, strict=True)) | dict(zip(map(tangent_slot, slots), seeds, strict=True))
        precision, results = advance.plan(own).layout.precision, advance.plan(own).layout.results
        ordered = [None if seed is None else seed.to(precision) for seed in map(seeded.get, results)]
        of_tangents = list(map(tangent_slot, self._asked)) * wants_values
        checked = [slot for slot in map(tangent_slot, self._checked) if slot in variables]
        asked = [slot for slot in variables if slot in (*self._asked, *of_tangents, *checked)]
        pulled = advance.backward(own, kept[-1:], ordered, [slot in asked for slot in variables])
        found = dict(zip(asked, pulled, strict=True))
        if checked:
            of_results = zip(
                (own for own in map(tangent_slot, slots) if own in results), kept[len(of_inputs) : -1], strict=True
            )
            pushed = [(seed, tangent) for slot, tangent in of_results if (seed := seeded[slot]) is not None]
            check_transposes(pushed, [(found[slot], given[slot]) for slot in checked], self._believed)
        values = [found[own].reshape(found[slot].shape) for own, slot in zip(of_tangents, self._asked, strict=False)]
        return values, [found[slot] for slot in self._asked]


def _best_sharing(batch: int, copies: int, lanes: int) -> int:
    """How many copies should share a run of the stages, which costs about a tangent. Too many leave lanes idle."""
    divisors = (count for count in range(copies, 0, -1) if copies % count == 0)
    return min(divisors, key=lambda count: math.ceil(batch / count / (lanes or 1)) * (1 + count))
