"""Holds what a step declares, such as transient fields and finishing steps, to what its stages are seen to do."""

from collections.abc import Iterator, Sequence

from difflab.engine.backend.analysis.footprint import Footprint
from difflab.engine.codegen.frames import GRADIENT
from difflab.engine.model.program import Program
from difflab.engine.model.stages import Sweep

# A stage, what it touches, and what its own adjoint touches, once that has run.
Seen = Sequence[tuple[Sweep, Footprint, Footprint | None]]


def broken_declarations(program: Program, seen: Seen, floats: frozenset[str]) -> Iterator[str]:
    """Each reason why a gradient would be wrong."""
    for label in (f"now.{field.name}" for field in program.scratch if field.is_transient):
        yield from _of_transient(label, seen, label in floats)
    for slot, sweep, _ in program.finishes:
        yield from _of_finish(f"p.{slot.name}", sweep, seen)
    for sweep, footprint, _ in seen:
        if sweep.solve is not None and sweep.role in ("find", "inverse"):
            for label in sorted(footprint.writes & floats - {f"now.{sweep.solve.unknown}"}):
                for other in (other for other, own, _ in seen if other.is_differentiated and label in own.reads):
                    yield (
                        f"Stage {other.stage.name} reads {label}, which has no gradient: {sweep.stage.name} writes it "
                        f"while solving for {sweep.solve.unknown}. Compute it in a stage before the Solve."
                    )


def _of_transient(label: str, seen: Seen, is_float: bool) -> Iterator[str]:
    cure = "Declare it without dl.transient."
    accesses = [access for _, footprint, _ in seen for access in footprint.accesses if access.array == label]
    if any(access.kind != "read" for access in accesses) and accesses[0].kind != "assign":
        yield f"{accesses[0].place} uses {label}, which nothing clears, before it is assigned. {cure}"
    differentiated = [entry for entry in seen if entry[0].is_differentiated]
    for sweep, footprint, adjoint in differentiated:
        needed = footprint if sweep.stage.adjoint is None else adjoint
        if (needed is not None and label in needed.reads) or label == f"now.{sweep.count}":
            yield f"The adjoint of stage {sweep.stage.name} needs {label}, which has no history. {cure}"
    for sweep, _, adjoint in [entry for entry in differentiated if is_float and label in entry[1].reads][-1:]:
        if adjoint is not None and sweep.stage.kind == "element" and GRADIENT + label not in adjoint.assigns:
            yield f"Nothing clears {GRADIENT}{label}, so the adjoint of {sweep.stage.name} must assign it. Or: {cure}"


def _of_finish(label: str, finishing: Sweep, seen: Seen) -> Iterator[str]:
    written = {array for sweep, footprint, _ in seen if sweep.stage is finishing.stage for array in footprint.writes}
    read = {array for sweep, footprint, _ in seen if sweep.stage is finishing.stage for array in footprint.reads}
    for sweep, footprint, _ in (entry for entry in seen if entry[0].is_differentiated):
        if label in footprint.reads and label.removeprefix("p.") not in map(sweep.meaning, sweep.stage.finish):
            yield f"Stage {sweep.stage.name} reads {label}, whose gradient comes only from finish=. Give it one too."
        if spoilt := footprint.assigns & written or (sweep.stage is finishing.stage and read & sweep.journaled):
            yield (
                f"finish= of stage {finishing.stage.name} needs {min(spoilt)} and its gradient as they were, and stage "
                f"{sweep.stage.name} changes them. Only add to what that stage writes, and keep what it reads."
            )
