"""Holds what a step declares, such as transient fields and finishing steps, to what its stages are seen to do."""

from collections.abc import Collection, Container, Iterator, Mapping, Sequence

from difflab.compiler.analysis.footprint import Footprint
from difflab.program.program import OBSERVING, Program, Slot
from difflab.program.stages import GRADIENT, Solving, Sweep

# A stage, what it touches, and what its own adjoint touches, once that has run.
Seen = Sequence[tuple[Sweep, Footprint, Footprint | None]]
_KEEP_IT = "Declare it without dl.transient."


def check_roles(program: Program, footprints: Sequence[Footprint | None], slots: Mapping[str, Slot]) -> None:
    """Refuse what is wrong with or without a gradient. A torch stage has no footprint."""
    for sweep, footprint in zip(program.sweeps, footprints, strict=True):
        for access in footprint.accesses if footprint and sweep.is_control else ():
            slot = slots[access.memory]
            if access.memory.startswith("next.") or (slot.role == "scratch" and not slot.name.startswith(OBSERVING)):
                raise ValueError(f"{access.position} uses {access.memory}, but an observation comes before the step.")
            if (access.memory, access.kind) == ("p.action", "load"):
                raise ValueError(
                    f"{access.position} reads p.action, but an observation comes before the action. "
                    "To show the last one, keep it in a field of the state: .bind(action='now.field')."
                )
    for count in (alarm.name for alarm in program.alarms if alarm.capacity is not None):
        writers = [number for number, own in enumerate(footprints) if own is None or f"now.{count}" in own.writes]
        for sweep in program.sweeps[: min(writers, default=None)]:
            if sweep.count == count:
                raise ValueError(
                    f"Stage {sweep.stage.name} runs over {count} before any stage counts it. Reorder them."
                )


def check_advanced(program: Program, written: Collection[str]) -> None:
    for name in program.advanced:
        if f"next.{name}" not in written:
            raise ValueError(f"No stage writes next.{name}, so it would be zero after one step. Write it, or copy it.")


def broken_declarations(
    program: Program, seen: Seen, floats: frozenset[str], with_snapshots: Container[int]
) -> Iterator[str]:
    """Each reason why a gradient would be wrong. `with_snapshots` numbers the sweeps that need any."""
    for label in (f"now.{field.name}" for field in program.scratch if field.is_transient):
        yield from _of_transient(label, seen, label in floats)
    for slot, sweep, _ in program.finishes:
        yield from _of_finish(f"p.{slot.name}", sweep, seen, with_snapshots)
    for solve in dict.fromkeys(sweep.solve for sweep, _, _ in seen if sweep.solve):
        yield from _of_solve(solve, seen, floats)
        kept = solve if solve.solution else [solve.unknown]  # a substitution only assigns the residual's gradient
        for field in (field for field in program.scratch if field.is_transient and field.name in kept):
            yield f"A Solve needs the history of {field.name}. {_KEEP_IT}"
        yield from _of_substitute(solve, seen, program)


def _of_substitute(solve: Solving, seen: Seen, program: Program) -> Iterator[str]:
    """Its stages run in the backward pass, when a transient field holds whatever a later substep left."""
    work = {f"now.{field.name}" for field in program.scratch if field.is_transient}
    free = work | {f"now.{alarm.name}" for alarm in program.alarms} | {f"{GRADIENT}now.{name}" for name in solve}
    for sweep, footprint, _ in (entry for entry in seen if (entry[0].solve, entry[0].role) == (solve, "substitute")):
        for label in sorted(footprint.writes - free):
            yield (
                f"Stage {sweep.stage.name} writes {label} in the backward pass, which may still need it. "
                "A substitute writes now.solution, now.right_side, and work fields that are declared with dl.transient."
            )
        for access in footprint.accesses:
            if access.memory in work and access.kind != "store":
                yield f"{access.position} uses {access.memory} in the backward pass, with no history. {_KEEP_IT}"
            work.discard(access.memory)


def _of_solve(solve: Solving, seen: Seen, floats: frozenset[str]) -> Iterator[str]:
    unknown, read = f"now.{solve.unknown}", {a for sweep, own, _ in seen if sweep.is_differentiated for a in own.reads}
    if not {unknown, f"now.{solve.residual}"} <= floats:
        yield f"A Solve needs {solve.unknown} and {solve.residual} to be floats. Declare each by its shape."
    inner = [entry for entry in seen if (entry[0].solve, entry[0].role) == (solve, "residual")]
    later = (
        own.reads for sweep, own, _ in seen if sweep.is_differentiated and not any(sweep is s for s, _, _ in inner)
    )
    written = {label for sweep, own, _ in inner if not sweep.is_iterated for label in own.writes & floats}
    for label in sorted(written & set().union(*later, (a for a in written if a.startswith("next.")))):
        yield (
            f"The residual of {solve.unknown} writes {label}, which is used outside it. With substitute=, only "
            "the unknown may be: compute that field again after the Solve."
        )
    by_exact = {a for sweep, own, _ in seen if sweep.is_differentiated and not sweep.exact_by for a in own.reads}
    for sweep, footprint, _ in seen:
        role = sweep.role if sweep.solve == solve else None
        if unknown in footprint.writes and role != "find" and not sweep.stage.is_generated:
            yield f"Stage {sweep.stage.name} changes {unknown}, which its Solve's find must write. Use another field."
        for label in sorted(footprint.writes & floats - {unknown}) if role in ("find", "inverse") else ():
            if label in (by_exact if sweep.exact_by else read) or label.startswith("next."):
                yield (
                    f"{label} needs a gradient, and has none: {sweep.stage.name} writes it while solving for "
                    f"{solve.unknown}. Compute it in a stage outside find."
                )


def _of_transient(label: str, seen: Seen, is_float: bool) -> Iterator[str]:
    accesses = [access for _, footprint, _ in seen for access in footprint.accesses if access.memory == label]
    if any(access.is_write for access in accesses) and accesses[0].kind != "store":
        yield f"{accesses[0].position} uses {label}, which nothing clears, before it is assigned. {_KEEP_IT}"
    differentiated = [entry for entry in seen if entry[0].is_differentiated]
    for sweep, footprint, adjoint in differentiated:
        needed = footprint if sweep.stage.adjoint is None else adjoint
        if (needed is not None and label in needed.reads) or label == f"now.{sweep.count}":
            yield f"The adjoint of stage {sweep.stage.name} needs {label}, which has no history. {_KEEP_IT}"
    for sweep, _, adjoint in [entry for entry in differentiated if is_float and label in entry[1].reads][-1:]:
        if adjoint is not None and sweep.stage.kind == "element" and GRADIENT + label not in adjoint.assigns:
            problem = f"Nothing clears {GRADIENT}{label}, so the adjoint of {sweep.stage.name} must assign it."
            yield f"{problem} Or: {_KEEP_IT}"


def _of_finish(label: str, finishing: Sweep, seen: Seen, with_snapshots: Container[int]) -> Iterator[str]:
    place, own = next((place, entry[1]) for place, entry in enumerate(seen) if entry[0] is finishing)
    for number, (sweep, footprint, _) in enumerate(seen):
        if not sweep.is_differentiated:
            continue
        if label in footprint.reads and label.removeprefix("p.") not in map(sweep.meaning, sweep.stage.finish):
            yield f"Stage {sweep.stage.name} reads {label}, whose gradient comes only from finish=. Give it one too."
        changed = footprint.assigns | (footprint.reads if number <= place else frozenset())
        spoilt = changed & own.writes or (own.reads if number == place and place in with_snapshots else None)
        if spoilt:
            yield (
                f"finish= of stage {finishing.stage.name} needs {min(spoilt)} and its gradient as they were, and stage "
                f"{sweep.stage.name} changes that. Let it add to a field of its own, and keep what it reads."
            )
