"""The order in which the stages of one substep read and write, and where that stands in a gradient's way."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from difflab.compiler.analysis.dependence import Prover, by_memory, distinct
from difflab.compiler.analysis.footprint import Access, Footprint
from difflab.compiler.analysis.linear_forms import Valuation
from difflab.program.program import Program
from difflab.program.stages import GRADIENT, Sweep


class Accesses(NamedTuple):
    """What one sweep touches, and the values of the names in its indices."""

    footprint: Footprint
    valuation: Valuation


class Overwrite(NamedTuple):
    """A read that an adjoint needs again, and a write that may change it."""

    sweep: int
    read: Access
    write: Access


class Replacement(NamedTuple):
    """An assignment, by a stage without a generated adjoint, that may replace a value which has a gradient."""

    sweep: int
    store: Access
    earlier_sweep: int


def overwrites(
    program: Program, sweeps: Sequence[Accesses | None], adjoints: Sequence[Footprint | None] = ()
) -> Iterator[Overwrite]:
    """One for each sweep and field that has any. A hand-written adjoint needs what it reads as its stage left it."""
    writers = _writers(program, sweeps)
    for number, (sweep, own, adjoint) in enumerate(itertools.zip_longest(program.sweeps, sweeps, adjoints)):
        if own is None or not sweep.stage.check_order or not (sweep.is_differentiated or sweep.role == "substitute"):
            continue
        prover, found = Prover(own.valuation), set[str]()
        if sweep.role != "substitute":
            for read, write in prover.overwritten_reads(own.footprint.accesses):
                found.add(read.memory)
                yield Overwrite(number, read, write)
        for memory, reads in by_memory(_reads(program, sweep, own.footprint, adjoint)).items():
            later = [(other, writes) for place, other, writes in writers.get(memory, ()) if place > number]
            pairs = ((r, w, other) for other, writes in later for r in distinct(reads) for w in writes)
            meeting = next(((r, w) for r, w, other in pairs if prover.may_meet(r, w, other)), None)
            if meeting and memory not in found:
                yield Overwrite(number, *meeting)


def replacements(program: Program, sweeps: Sequence[Accesses | None], floats: Collection[str]) -> Iterator[Replacement]:
    for memory, writers in _writers(program, sweeps).items():
        for (earlier, other, writes), (number, valuation, own) in itertools.combinations(writers, 2):
            stage = program.sweeps[number].stage
            if (
                memory in floats
                and program.sweeps[earlier].is_differentiated
                and stage.check_order
                and not stage.is_generated
            ):
                prover, stores = Prover(valuation), (access for access in own if access.kind == "store")
                store = next((store for store in stores if any(prover.may_meet(store, w, other) for w in writes)), None)
                if store is not None:
                    yield Replacement(number, store, earlier)


def runs_in_order(own: Accesses) -> bool:
    """Whether one element may use what another stores."""
    prover, loops = Prover(own.valuation), list(own.footprint.loops.values())
    written = (
        accesses for memory, accesses in by_memory(own.footprint.accesses).items() if memory in own.footprint.writes
    )
    unsummed = (accesses for accesses in written if any(access.kind != "accumulate" for access in accesses))
    return bool(loops) and not all(prover.are_independent(accesses, loops[0]) for accesses in unsummed)


def _reads(program: Program, sweep: Sweep, footprint: Footprint, adjoint: Footprint | None) -> list[Access]:
    reads = [access for access in footprint.accesses if access.kind == "load"]
    if sweep.role == "substitute":  # it runs in the backward pass, on what the step has left
        work = {f"now.{field.name}" for field in program.scratch if field.is_transient}
        return [read for read in reads if read.memory not in work]
    # Within a hand-written adjoint, an index has no known range.
    more = (access for access in (adjoint.accesses if adjoint else ()) if access.kind == "load")
    return reads + [read for read in more if not read.memory.startswith(GRADIENT)]


def _writers(
    program: Program, sweeps: Sequence[Accesses | None]
) -> dict[str, list[tuple[int, Valuation, list[Access]]]]:
    """For each field, the sweeps that write it in the forward pass."""
    found: dict[str, list[tuple[int, Valuation, list[Access]]]] = {}
    for number, (sweep, own) in enumerate(zip(program.sweeps, sweeps, strict=True)):
        if own is not None and sweep.role != "substitute" and not sweep.voids_substep:
            for memory, writes in own.footprint.distinct_writes.items():
                found.setdefault(memory, []).append((number, own.valuation, writes))
    return found
