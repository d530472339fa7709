"""Runs single stages of a launch, and their adjoints, on a copy of its arrays."""

from collections.abc import Hashable

import torch

from difflab.compiler.tasks import address
from difflab.program.program import TIMELESS, Workspace
from difflab.runtime import segments
from difflab.runtime.host_work import HostWork
from difflab.runtime.launch import Binding
from difflab.runtime.layout import GRADIENTS, HISTORIES, GradientLayout, Views
from difflab.runtime.plan import Options, Planner
from difflab.runtime.segments import Pass
from difflab.runtime.stages.traced_step import Touched
from difflab.runtime.torch_stage import touched_in
from difflab.torch_ops.advance import Advance
from difflab.torch_ops.primitive import Call


class StageProbes:
    """`workspace` has what the launch computed. Stages run on `scratch`, where each environment has its own inputs."""

    def __init__(self, operation: Advance, call: Call) -> None:
        binding, old = operation.binding, operation.binding.planner
        given = {**binding.constants, **dict(zip(binding.variables, call.inputs, strict=True))}
        inputs = [
            given[slot].expand(old.batch, *given[slot].shape[1:]) if slot.role in TIMELESS else given[slot]
            for slot in old.program.input_slots
        ]
        stepped = Advance(
            Binding(Planner(old.traced, old.inputs, old.batch, frozenset(), Options(is_stepped=True), old.backend), {})
        )

        def computed() -> tuple[Call, torch.Tensor]:
            copies = [tensor.clone(memory_format=torch.contiguous_format) for tensor in inputs]
            own = Call(copies, call.integers, call.reals[:4])
            outputs = stepped.allocate(own)
            stepped.forward(own, outputs)
            return own, outputs[-1]

        self.workspace = stepped.launch(*computed()).workspace()
        own, arena = computed()
        self._plan, launch = stepped.plan(own), stepped.launch(own, arena)
        self.scratch, layout = launch.workspace(), self._plan.layout
        self._layout = GradientLayout(self._plan.traced, layout, layout.arrays, whole=layout.arrays)
        self._arena = arena.new_zeros(self._layout.arena.words)
        self._gradients = Views(layout, self._layout.arrays, {GRADIENTS: self._arena}, layout.steps)
        self._words = [*launch.words, address(arena), address(self._arena)]
        self._hosts = HostWork(self._plan, self.scratch, launch.words, arena)
        self._passes: dict[tuple[int, bool], Pass] = {}

    def touched_by(self, number: int) -> Touched:
        return touched_in(self.scratch).get(number) or self._plan.traced.touched_by(number)

    def forward(self, number: int, substep: int) -> None:
        self._run(number, substep, is_adjoint=False)

    def backward(self, number: int, substep: int) -> None:
        self._run(number, substep, is_adjoint=True)

    def cleared_gradients(self) -> Workspace:
        self._arena.zero_()
        return self.scratch._replace(arrays={**self.scratch.arrays, **self._gradients})

    def restore(self) -> None:
        for slot, array in self.workspace.arrays.items():
            self.scratch.arrays[slot].copy_(array)

    def _run(self, number: int, substep: int, is_adjoint: bool) -> None:
        plan = self._plan
        if (number, is_adjoint) not in self._passes:
            arrays = plan.arrays_with(self._layout.arrays if is_adjoint else {})
            keys: list[Hashable] = [*plan.keys, HISTORIES, GRADIENTS]
            items = segments.items_of(plan.traced, [number], arrays, is_adjoint)
            self._passes[number, is_adjoint] = Pass(items, keys, plan.layout, plan.threads, is_adjoint)
        own = self._passes[number, is_adjoint]
        own.run(self._words, substep, substep + 1, self._hosts.of(own, self._gradients))
