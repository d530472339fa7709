"""Refuses the second derivatives of a step in which they might be wrong."""

from collections.abc import Container, Iterator, Sequence

import torch
from torch import Tensor

from difflab.compiler.autodiff.forward import is_linear_in
from difflab.compiler.pipeline import FIRST_ORDER
from difflab.program.blocks.solve import is_substitution
from difflab.program.program import Program, Slot
from difflab.program.stages import GRADIENT
from difflab.runtime.stages.bound_stage import BoundStage
from difflab.runtime.stages.traced_step import TracedStep

_AGREEMENT = 0.05  # between two sums, over the norm of their terms
_NOISE = 1e-3  # a Jacobian below this may be all rounding, or a solver's tolerance


def check_second_order(traced: TracedStep, varied: Container[Slot]) -> None:
    """`varied` has the arrays with tangents."""
    cure = traced.program.exact_by
    if cure is not None:
        raise RuntimeError(f"This step's gradient is a surrogate, which has no second derivative. Pass {cure}.")
    stages = [stage for number in range(len(traced.program.sweeps)) if (stage := traced.stage(number))]
    frozen = _frozen_floats(stages, varied)
    for stage in stages:
        if stage.sweep.is_differentiated and not is_substitution(stage.sweep):
            for problem in _problems(stage, frozen):
                raise RuntimeError(f"Stage {stage.sweep.stage.name} has no exact second derivative: {problem}")


def believed_adjoints(program: Program) -> list[str]:
    """The names of the Taichi stages whose adjoints are written by hand, and whose tangents come from their code."""
    stages = (sweep.stage for sweep in program.sweeps if sweep.stage.kind != "array")
    return list(dict.fromkeys(own.name for own in stages if own.adjoint and not own.tangent_from_adjoint))


def check_transposes(
    pushed: Sequence[tuple[Tensor, Tensor]], pulled: Sequence[tuple[Tensor, Tensor]], suspects: Sequence[str]
) -> None:
    """⟨u, J v⟩ must equal ⟨Jᵀ u, v⟩, whose factors are in `pushed` and `pulled`. A surrogate gradient fails that."""
    if not pushed:
        return
    terms = [seed.reshape(tangent.shape) * tangent for seed, tangent in pushed]
    terms += [-gradient * tangent for gradient, tangent in pulled]
    gap, size = sum(float(own.sum()) for own in terms), _norm(terms)
    if abs(gap) <= _AGREEMENT * size:
        return
    seeds, tangents = [seed for seed, _ in pushed], [tangent for _, tangent in pulled]
    noise = _NOISE * _norm(seeds) * _norm(tangents) / sum(own.numel() for own in seeds) ** 0.5
    if abs(gap) > _AGREEMENT * size + noise:
        raise RuntimeError(
            f"There is no exact second derivative here: the hand-written adjoint of {' or '.join(suspects)} disagrees "
            "with the stage's code. It is a surrogate or wrong, or this point is a kink. dl.gradcheck tells which."
        )


def _norm(tensors: Sequence[Tensor]) -> float:
    return float(torch.stack([own.norm() for own in tensors]).norm())


def _frozen_floats(stages: list[BoundStage], varied: Container[Slot]) -> dict[Slot, str]:
    """The floats that bookkeeping finds from varied ones, which have no tangents. Each has the name of its stage."""
    frozen: dict[Slot, str] = {}
    count = -1
    while count < len(frozen):  # one may reach an earlier stage by way of the state
        count = len(frozen)
        for stage in (stage for stage in stages if stage.sweep.stage.kind == "bookkeeping"):
            sweep = stage.sweep
            if sweep.stage.second_order or sweep.role in ("inverse", "substitute"):
                continue
            if any(slot in varied or slot in frozen for slot in _floats(stage, stage.footprint.reads)):
                unknown = sweep.solve and Slot("scratch", sweep.solve.unknown)
                found = (slot for slot in _floats(stage, stage.footprint.writes) if slot != unknown)
                frozen = dict.fromkeys(found, sweep.stage.name) | frozen
    return frozen


def _problems(stage: BoundStage, frozen: dict[Slot, str]) -> Iterator[str]:
    codes = [stage] if stage.sweep.stage.is_generated else [stage, stage.adjoint]
    for code in codes:
        for slot in (slot for slot in _floats(code, code.footprint.reads) if slot in frozen):
            yield (
                f"it reads {slot.name} from the bookkeeping stage {frozen[slot]}, so that counts as a constant. If it "
                f"may to second order, declare {frozen[slot]} with second_order=True. Or else use a dl.Solve."
            )
        if position := code.stage.traced.first_order_decomposition:
            yield f"{position} {FIRST_ORDER}"
    if stage.sweep.stage.is_generated:
        return
    gradients = {label for label in stage.adjoint.fields if label.startswith(GRADIENT)}
    if not is_linear_in(stage.adjoint.stage.traced.code, gradients):
        yield "its adjoint does more than add and scale gradients. Take out any test or bound on them."
    if stage.sweep.role == "residual" and stage.sweep.solve:
        unknown = f"now.{stage.sweep.solve.unknown}"
        if unknown in stage.footprint.reads and GRADIENT + unknown not in stage.adjoint.footprint.writes:
            yield f"its adjoint leaves out the gradient of {unknown}, which only a first derivative does not need."


def _floats(stage: BoundStage, labels: Container[str]) -> list[Slot]:
    fields = (field for field in stage.fields.values() if field.label in labels and not field.is_gradient)
    return [field.slot for field in fields if stage.names.types[field.slot].dtype.is_floating_point]
