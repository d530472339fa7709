"""Judges the order in which the stages of a step read and write, and adds what keeps its gradient right.

- A stage whose elements may touch what another of them writes runs in order.
- One whose reads may be overwritten gets a journal.
- A stage without a generated adjoint cannot stop the gradient of a value that it assigns over. Where it might do so,
  every writer of that field marks each element with its number, or for good with minus that. Backward looks.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from difflab.compiler.analysis.footprint import Access, Footprint, Loop
from difflab.compiler.analysis.order import Meeting, Prover
from difflab.compiler.analysis.symbols import Valuation
from difflab.program.program import Program, Scratch, Slot, Workspace, locate, marks_of
from difflab.program.stages import GRADIENT, Sweep
from difflab.runtime.stages.declared import broken_declarations


class Trace(NamedTuple):
    """What a stage touches, and the values of the names in its indices."""

    footprint: Footprint
    numbers: Mapping[str, int] = {}


class _Cover(NamedTuple):
    """An assignment, by a stage without a generated adjoint, that may hide an earlier stage's value."""

    stage: int
    access: Access
    earlier: int


class _Findings(NamedTuple):
    refusal: str | None
    covers: Sequence[_Cover]


class _Step:
    """All the accesses of one substep, in order."""

    def __init__(self, program: Program, floats: frozenset[str], traces: Sequence[Trace | None]) -> None:
        self.sweeps, self.floats = program.sweeps, floats
        self.by_stage: list[list[Access]] = []
        self.stage_of: dict[Access, int] = {}
        valuations = [Valuation(trace.numbers if trace else {}) for trace in traces]
        for number, (sweep, trace) in enumerate(zip(program.sweeps, traces, strict=True)):
            found = trace.footprint.accesses if trace and sweep.role != "substitute" else []
            # A stage may be in a step twice, with one footprint.
            loops = {access.loop: access.loop and Loop(access.loop.counters) for access in found}
            own = [dataclasses.replace(access, loop=loops[access.loop]) for access in found]
            own = [access for access in own if access.kind != "read" or sweep.is_differentiated]
            if trace and sweep.role == "substitute":  # it runs in the backward pass, on what the step has left
                work = {f"now.{field.name}" for field in program.scratch if field.is_transient}
                reads = (a for a in trace.footprint.accesses if a.kind == "read" and a.array not in work)
                own = [dataclasses.replace(read, loop=None) for read in reads]
            if sweep.count and (sweep.stage.kind == "element" or sweep.role == "substitute"):
                own.insert(0, Access(f"now.{sweep.count}", "read", f"its count='{sweep.count}'"))
            self.by_stage.append(own)
            self.stage_of |= dict.fromkeys(own, number)
        self.prover = Prover(lambda access: valuations[self.stage_of[access]])

    def overwrites(self) -> Iterator[tuple[int, Access, Access]]:
        """Each stage with a read that it may need again, and a write that may change it."""
        checked = [a for a, n in self.stage_of.items() if a.kind != "read" or self.sweeps[n].stage.check_order]
        return ((self.stage_of[read], read, write) for read, write in self.prover.overwrites(checked))

    def covers(self) -> Iterator[_Cover]:
        written: dict[str, list[Access]] = {}
        for number, (sweep, accesses) in enumerate(zip(self.sweeps, self.by_stage, strict=True)):
            if not sweep.stage.is_generated and sweep.stage.check_order:
                for access in (access for access in accesses if access.kind == "assign"):
                    hidden = (
                        a for a in written.get(access.array, ()) if self.prover.meeting(a, access) != Meeting.NEVER
                    )
                    yield from (
                        _Cover(number, access, stage) for stage in sorted(set(map(self.stage_of.__getitem__, hidden)))
                    )
            for access in accesses if sweep.is_differentiated else ():
                if access.kind != "read" and access.array in self.floats:
                    written.setdefault(access.array, []).append(access)

    def name(self, access: Access) -> str:
        return self.sweeps[self.stage_of[access]].stage.name


class Survey:
    """For a program and the shapes of its arrays. `traces` has None for each torch stage, which only a run can show."""

    def __init__(self, example: Workspace, program: Program, traces: Sequence[Trace | None]) -> None:
        self._plain, self._traces = program, traces
        slots = {
            f"{frame}.{slot.name}": slot
            for slot in example.arrays
            for frame in ("now", "next", "p")
            if locate([slot], frame, slot.name)
        }
        self._floats = frozenset(label for label, slot in slots.items() if example.arrays[slot].is_floating_point())
        self._findings: dict[tuple[Footprint | None, ...], _Findings] = {}
        self.frozen = tuple(trace and trace.footprint.frozen for trace in traces)
        self.written_by_kernels = frozenset(label for trace in traces if trace for label in trace.footprint.writes)
        self.read_by_kernels = frozenset(label for trace in traces if trace for label in trace.footprint.reads)
        self._hazard = next((trace.footprint.hazard for trace in traces if trace and trace.footprint.hazard), None)
        for trace in filter(None, traces):
            trace.footprint.check_counts(Valuation(trace.numbers))
        for sweep, seen in zip(program.sweeps, traces, strict=True):
            for access in seen.footprint.accesses if seen and sweep.is_control else ():
                if access.array.startswith("next.") or slots[access.array].role == "scratch":
                    raise ValueError(f"{access.place} uses {access.array}, but an observation comes before the step.")
                if (access.array, access.kind) == ("p.action", "read"):
                    raise ValueError(
                        f"{access.place} reads p.action, but an observation comes before the action. "
                        "To show the last one, keep it in a field of the state."
                    )
        for count in (alarm.name for alarm in program.alarms if alarm.capacity is not None):
            writers = [n for n, seen in enumerate(traces) if seen is None or f"now.{count}" in seen.footprint.writes]
            for sweep in (s for s in program.sweeps[: min(writers, default=None)] if s.count == count):
                raise ValueError(
                    f"Stage {sweep.stage.name} runs over {count} before any stage counts it. Reorder them."
                )
        self.program = self._revised({label: example.arrays[slot].shape[2:] for label, slot in slots.items()})
        self.is_revised = self.program != program

    def _revised(self, shapes: Mapping[str, Sequence[int]]) -> Program:
        step, sweeps = _Step(self._plain, self._floats, self._traces), list(self._plain.sweeps)
        spoilt: dict[int, set[str]] = {}
        for number, read, _ in step.overwrites():
            if sweeps[number].stage.is_generated and read.array in self._floats:
                spoilt.setdefault(number, set()).add(read.array)
        marked = {cover.access.array for cover in step.covers()}
        scratch = [Scratch(marks_of(label), tuple(shapes[label]), is_integer=True) for label in sorted(marked)]
        for number, (sweep, trace) in enumerate(zip(self._plain.sweeps, self._traces, strict=True)):
            if trace is None:
                continue
            sweep = dataclasses.replace(sweep, marked=trace.footprint.writes & marked)
            if sweep.stage.is_generated and not trace.footprint.hazard:
                if sweep.stage.check_order and step.prover.shared_write(step.by_stage[number]):
                    sweep = dataclasses.replace(sweep, in_order=True)
                if journaled := frozenset(spoilt.get(number, ())):
                    shape = math.prod(sweep.extent), trace.footprint.values_read(journaled)
                    scratch.append(Scratch(f"journal of stage {number}", shape, is_integer=False))
                    sweep = dataclasses.replace(sweep, journaled=journaled, journal=scratch[-1].name)
            sweeps[number] = sweep
        return dataclasses.replace(self._plain, sweeps=tuple(sweeps), scratch=(*self._plain.scratch, *scratch))

    def written_by(self, sweep: Sweep) -> frozenset[str]:
        trace = self._traces[self.program.sweeps.index(sweep)]
        return trace.footprint.writes if trace else frozenset()

    def written_for(self, solve: object, torch_stages: Sequence[Trace]) -> dict[str, bool]:
        """The float fields that the stages of a solve's residual write, and whether each may get a gradient besides."""
        written, read = set[str](), set[str]()
        for sweep, (footprint, _) in zip(self.program.sweeps, self._completed(torch_stages), strict=True):
            if (sweep.solve, sweep.role) == (solve, "residual"):
                written |= footprint.writes & self._floats | ({f"now.{sweep.journal}"} if sweep.journal else set())
            elif sweep.is_differentiated:
                read |= footprint.reads
        return {label: label in read or label.startswith("next.") for label in sorted(written)}

    def _completed(self, torch_stages: Sequence[Trace]) -> list[Trace]:
        shown = iter(torch_stages)
        return [trace or next(shown) for trace in self._traces]

    def check_forward(self, torch_stages: Sequence[Trace], wants_gradient: bool) -> None:
        """After a run, which has shown what the torch stages touch."""
        if (refusal := self._judged(torch_stages, ()).refusal) and wants_gradient:
            raise ValueError(refusal)

    def check_adjoints(self) -> None:
        """Before a backward pass. Compiling some refused constructs would abort the process."""
        if self._hazard:
            raise ValueError(self._hazard)

    def check_backward(
        self, arrays: Mapping[Slot, Tensor], torch_stages: Sequence[Trace], adjoints: Sequence[Trace | None]
    ) -> None:
        """After a backward pass, which has shown what the stages' own `adjoints` touch."""
        refusal, covers = self._judged(torch_stages, adjoints)
        if refusal:
            raise ValueError(refusal)
        for number, access, earlier in covers:
            stage, before = (self._plain.sweeps[place].stage for place in (number, earlier))
            marks = arrays.get(Slot("scratch", marks_of(access.array)))
            if before.kind == "array" or marks is None or (marks < 0).any():
                cure = (
                    "Make it a @dl.stage" if stage.kind == "bookkeeping" else f"Set {GRADIENT}{access.array} to 0 there"
                )
                raise ValueError(
                    f"{access.place} assigns over a value of {access.array} that stage {before.name} wrote, and stage "
                    f"{stage.name} does not stop its gradient. {cure}, or write to another field."
                )

    def _judged(self, torch_stages: Sequence[Trace], adjoints: Sequence[Trace | None]) -> _Findings:
        key = tuple([trace and trace.footprint for trace in (*torch_stages, *adjoints)])
        if key not in self._findings:
            traces = self._completed(torch_stages)
            written = {label for trace in traces for label in trace.footprint.writes}
            for name in self._plain.advanced:
                if f"next.{name}" not in written:
                    raise ValueError(
                        f"No stage writes next.{name}, so it would be zero after one step. Write it, or copy it."
                    )
            self._findings[key] = self._judge(traces, adjoints or [None] * len(traces))
        return self._findings[key]

    def _judge(self, traces: Sequence[Trace], adjoints: Sequence[Trace | None]) -> _Findings:
        step = _Step(self._plain, self._floats, [_with_reads(*pair) for pair in zip(traces, adjoints, strict=True)])
        found = zip(self.program.sweeps, traces, adjoints, strict=True)
        seen = [(sweep, trace.footprint, adjoint and adjoint.footprint) for sweep, trace, adjoint in found]
        problems = [self._hazard, *broken_declarations(self.program, seen, self._floats)]
        for number, read, write in step.overwrites():
            if read.array not in self.program.sweeps[number].journaled:
                problems.append(
                    f"{write.place} writes {write.array}, which stage {step.name(read)} has read ({read.place}) and "
                    "its adjoint still needs. Finish writing a field before it is read: add a scratch field."
                )
        covers = []
        for cover in step.covers():
            adjoint = adjoints[cover.stage]
            if self._plain.sweeps[cover.stage].stage.kind == "array":
                problems.append(
                    f"{cover.access.place} replaces {cover.access.array}, which an earlier stage wrote. "
                    "Assign to another field."
                )
            elif adjoint is None or GRADIENT + cover.access.array not in adjoint.footprint.assigns:
                covers.append(cover)
        return _Findings(next(filter(None, problems), None), covers)


def _with_reads(trace: Trace, adjoint: Trace | None) -> Trace:
    """A stage's own adjoint needs what it reads, as the stage left it."""
    if adjoint is None:
        return trace
    # Its indices have other names, so only their constants are kept.
    reads = [
        Access(read.array, "read", read.place, tuple(i if isinstance(i, int) else None for i in read.indices))
        for read in adjoint.footprint.accesses
        if read.kind == "read" and not read.array.startswith(GRADIENT)
    ]
    return trace._replace(footprint=Footprint([*trace.footprint.accesses, *reads]))
