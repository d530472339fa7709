"""One launch of a plan, and its adjoint, as a node of torch's graph."""

from collections.abc import Sequence

import torch
from torch import Tensor

from difflab.runtime import buffers
from difflab.runtime.launch import Binding, Launch, Numbers
from difflab.runtime.plan import Plan
from difflab.torch_ops.bridge import Call, Primitive


class Advance(Primitive):
    """From the state, the actions (or goals) and the parameters that vary, to the kept states (and the actions).

    Its last output is the arena of the histories. Its integers are the clock and `every`, and its reals `Numbers`.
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

    def plan(self, call: Call) -> Plan:
        shape = call.inputs[self._actions].shape
        return self.binding.planner.plan(int(shape[0]) if len(shape) == 3 else 1, int(call.integers[1]))

    def launch(self, call: Call, arena: Tensor) -> Launch:
        dt, limit, largest_norm, over_median, *of_until = call.reals
        numbers = Numbers(dt, limit, largest_norm, over_median, of_until)
        return Launch(self.binding, self.plan(call), call.inputs, call.integers[0], numbers, arena, call.notes)
