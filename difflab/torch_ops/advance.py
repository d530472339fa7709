"""One launch of a plan, and its derivatives, as a node of torch's graph."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from difflab.errors import SimulationError
from difflab.program.program import Slot, tangent_slot
from difflab.runtime import buffers
from difflab.runtime.launch import Binding, Launch, Numbers
from difflab.runtime.plan import Plan
from difflab.runtime.tangent_plan import TangentPlanner
from difflab.torch_ops.bridge import Call, Primitive
from difflab.torch_ops.transforms import Tangents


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
        self.launch(call, outputs[-1]).forward(outputs[:-1], bool(call.wants_gradient))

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
        given = {**self.binding.constants, **dict(zip(variables, call.inputs, strict=True))}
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
        ordered = [inputs[slot].contiguous() for slot in planner.program.input_slots]
        advance, own = Advance(Binding(planner, {})), Call(ordered, call.integers, call.reals, wants_gradient=True)
        *results, arena = advance.allocate(own)
        advance.forward(own, [*results, arena])
        found = dict(zip(advance.plan(own).layout.results, results, strict=True))
        slots = self.plan(call).layout.results
        outputs = [found[slot].repeat_interleave(sharing, time_axes) if sharing > 1 else found[slot] for slot in slots]
        of_results = (found.get(tangent_slot(slot)) for slot in slots)
        return [*outputs, arena], [
            own if own is None else own.flatten(time_axes, time_axes + 1)[None] for own in of_results
        ]

    def plan(self, call: Call) -> Plan:
        shape = call.inputs[self._actions].shape
        return self.binding.planner.plan(int(shape[0]) if len(shape) == 3 else 1, int(call.integers[1]))

    def launch(self, call: Call, arena: Tensor) -> Launch:
        dt, limit, largest_norm, over_median, *of_until = call.reals
        numbers = Numbers(dt, limit, largest_norm, over_median, of_until)
        return Launch(self.binding, self.plan(call), call.inputs, call.integers[0], numbers, arena, call.notes)


def _best_sharing(batch: int, copies: int, lanes: int) -> int:
    """How many copies should share a run of the stages, which costs about a tangent. Too many leave lanes idle."""
    divisors = (count for count in range(copies, 0, -1) if copies % count == 0)
    return min(divisors, key=lambda count: math.ceil(batch / count / (lanes or 1)) * (1 + count))
