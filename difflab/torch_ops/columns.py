"""Columns of a step's Jacobian, from one launch that is no node of torch's graph, and needs no dual tensors."""

from collections.abc import Sequence

from torch import Tensor

from difflab.program.program import Slot, tangent_slot
from difflab.runtime.jacobian_plan import Inputs, JacobianPlanner
from difflab.torch_ops.advance import Advance
from difflab.torch_ops.primitive import Call


class Columns:
    """Is called as `bridge.run` is, for one step. That leaves those `columns` in `found`, (batch, n, columns)."""

    found: Tensor

    def __init__(self, inputs: Inputs, columns: range) -> None:
        self._inputs, self._columns = inputs, columns

    def __call__(
        self, primal: Advance, values: Sequence[Tensor], integers: Sequence[int], reals: Sequence[float]
    ) -> list[Tensor]:
        planner = primal.binding.planner.variant(JacobianPlanner, self._inputs, len(self._columns))
        advance = Advance(primal.binding.variant(planner))
        given = dict(zip(primal.binding.variables, values, strict=True))
        given |= planner.units(self._columns.start, values[0].device)
        call = Call([given[slot].contiguous() for slot in advance.binding.variables], integers, reals, True)
        outputs = advance.allocate(call)
        advance.forward(call, outputs)
        results = dict(zip(advance.plan(call).layout.results, outputs, strict=False))
        self.found = planner.joined([results[tangent_slot(slot)] for slot, _ in self._inputs if slot.role == "state"])
        return [results[Slot("state", name)] for name in primal.binding.planner.program.advanced]
