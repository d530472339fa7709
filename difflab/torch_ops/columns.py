"""Columns of a step's Jacobian, from one launch that is no node of torch's graph, and needs no dual tensors."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from difflab.program.program import Slot, tangent_slot
from difflab.runtime.jacobian_plan import JacobianPlanner
from difflab.runtime.launch import Binding
from difflab.torch_ops.advance import Advance
from difflab.torch_ops.bridge import Call


class Columns:
    """Is called as `bridge.run` is, for one step. That leaves the columns in `found`, (batch, n, columns).

    `tangents` has (columns, the frame's shape) for each float field of the state, the action, and any parameters.
    """

    found: Tensor

    def __init__(self, tangents: Mapping[Slot, Tensor]) -> None:
        self._tangents = tangents

    def __call__(
        self, primal: Advance, inputs: Sequence[Tensor], integers: Sequence[int], reals: Sequence[float]
    ) -> list[Tensor]:
        binding, tangents = primal.binding, self._tangents
        varied = frozenset(slot for slot in tangents if slot.role == "parameter")
        planner = binding.planner.variant(JacobianPlanner, varied, len(next(iter(tangents.values()))))
        given = dict(zip(binding.variables, inputs, strict=True))
        given |= {tangent_slot(slot): planner.packed(slot, own) for slot, own in tangents.items()}
        advance = Advance(Binding(planner, binding.constants))
        call = Call([given[slot].contiguous() for slot in advance.binding.variables], integers, reals, True)
        outputs = advance.allocate(call)
        advance.forward(call, outputs)
        results = dict(zip(advance.plan(call).layout.results, outputs, strict=False))
        self.found = planner.joined([results[tangent_slot(slot)] for slot in tangents if slot.role == "state"])
        return [results[Slot("state", name)] for name in binding.planner.program.advanced]
