"""Judges the order in which one launch of a kernel reads and writes, and runs it so that its gradient is right."""

import dataclasses
import functools
from collections.abc import Mapping

import torch
from torch import Tensor

from difflab.compiler.analysis.footprint import Footprint
from difflab.compiler.analysis.order import Prover
from difflab.compiler.analysis.symbols import MAX_VALUES, Valuation
from difflab.compiler.frontend.journal import ZERO
from difflab.compiler.frontend.kernel_audit import JOURNAL, ROW_STEP, Treatment, marks_of
from difflab.runtime.kernels.kernel import Faults, Kernel, Launch

_NONE: Mapping[str, Tensor] = {}


@dataclasses.dataclass(frozen=True)
class Remedy:
    """What a kernel's generated adjoint needs. Nothing, by default."""

    treatment: Treatment = dataclasses.field(default_factory=Treatment)
    refusal: str | None = None  # if nothing will do

    def run(
        self, launch: Launch, faults: Faults, keeps_journal: bool, marks: Mapping[str, Tensor] = _NONE
    ) -> Tensor | None:
        """Launch, and return the journal if one is needed and kept. `marks` get a 1 where their array is assigned."""
        journal = self._journal(launch, keeps_journal) if self.treatment.journaled else None
        extras = self._extras(journal, int(keeps_journal)) | {marks_of(name): marks[name] for name in sorted(marks)}
        launch.run(faults, dataclasses.replace(self.treatment, marked=frozenset(marks)), extras)
        return journal if keeps_journal else None

    def run_adjoint(self, launch: Launch, gradients: Mapping[int, Tensor], journal: Tensor | None) -> None:
        if journal is not None:
            gradients = {**gradients, len(launch.arguments): torch.zeros_like(journal)}
        launch.run_generated_adjoint(gradients, self.treatment, self._extras(journal, 1))

    def _extras(self, journal: Tensor | None, row_step: int) -> dict[str, object]:
        """The hidden arguments that the treatment needs, the journal first."""
        kept: dict[str, object] = {} if journal is None else {JOURNAL: journal, ROW_STEP: row_step}
        return kept | ({ZERO: 0} if self.treatment.in_order else {})

    def _journal(self, launch: Launch, is_kept: bool) -> Tensor:
        footprint, arrays = launch.footprint, self.treatment.journaled
        reads = [access for access in footprint.accesses if access.kind == "read" and access.array in arrays]
        longest = max(reads, key=lambda read: read.loop.iterations(launch.valuation, 1) if read.loop else 1)
        rows = max(longest.loop.iterations(launch.valuation, 1), 1) if longest.loop and is_kept else 1
        if rows * (columns := footprint.values_read(arrays)) > MAX_VALUES:
            raise ValueError(
                f"{longest.place} reads values of '{longest.array}' that may be overwritten, in a loop that may be too "
                "long to keep them all. Write to another array, or pass the loop's length as an argument."
            )
        return torch.empty(int(rows), columns, dtype=launch.dtype, device=launch.device)


def remedy_for(launch: Launch, check_order: bool = True) -> Remedy:
    if refusal := launch.footprint.hazard or _mixed_writes(launch):
        return dataclasses.replace(forward_order(launch, check_order), refusal=refusal)
    if not check_order or _is_always_safe(launch.footprint):
        return Remedy()
    return _remedy(launch.footprint, launch.valuation)


def forward_order(launch: Launch, check_order: bool) -> Remedy:
    """For a kernel that gets no generated adjoint, so that it gives the same values. On a GPU, that is too slow."""
    if not check_order or launch.device.type != "cpu" or _is_always_safe(launch.footprint):
        return Remedy()
    shared = Prover(lambda _: launch.valuation).shared_write(launch.footprint.accesses)
    return Remedy(Treatment(in_order=shared is not None))


def run_written_adjoint(
    launch: Launch, adjoint: Kernel, gradients: Mapping[int, Tensor], faults: Faults, check_order: bool
) -> None:
    back = launch.with_adjoint(
        adjoint, lambda slot, like: gradients[slot] if slot in gradients else torch.zeros_like(like)
    )
    forward_order(back, check_order).run(back, faults, keeps_journal=False)


def _mixed_writes(launch: Launch) -> str | None:
    integers = [name for name in launch.footprint.writes if not launch.tensors[name].is_floating_point()]
    if not integers:
        return None
    return (
        f"{launch.footprint.first_write(min(integers)).place} writes the integer array '{min(integers)}' as well as "
        "floats, and the adjoint would write it again. Write integers in a kernel of their own."
    )


@functools.lru_cache(maxsize=1024)
def _is_always_safe(footprint: Footprint) -> bool:
    """Whatever the arguments and sizes, which spares a proof at every launch."""
    return _remedy(footprint, Valuation({})) == Remedy()


def _remedy(footprint: Footprint, valuation: Valuation) -> Remedy:
    prover, journaled = Prover(lambda _: valuation), set()
    for read, write in prover.overwrites(footprint.accesses):
        if read.loop is None and footprint.loops:
            return Remedy(
                Treatment(in_order=prover.shared_write(footprint.accesses) is not None),
                refusal=f"{read.place} reads '{read.array}' outside a loop, and the kernel then overwrites it "
                f"({write.place}). Read it inside the loop, or write to another array.",
            )
        journaled.add(read.array)
    shared = prover.shared_write(footprint.accesses)
    return Remedy(Treatment(in_order=bool(journaled or shared), journaled=frozenset(journaled)))
