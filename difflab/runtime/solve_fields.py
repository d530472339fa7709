"""The further fields that a `Solve` needs when a launch with tangents passes through it more than once."""

from collections.abc import Iterable, Iterator, Mapping

from difflab.compiler.analysis.footprint import Footprint
from difflab.compiler.tasks import Memory
from difflab.program.program import Slot
from difflab.program.stages import GRADIENT, Solving
from difflab.runtime.arrays import Shaped
from difflab.runtime.layout import Layout
from difflab.runtime.stages.traced_step import TracedStep


def reused_labels(traced: TracedStep, names: Solving) -> list[str]:
    """Of the fields, but for the unknown, whose tangents or gradients a pass through the residual may replace."""
    labels = {f"now.{names.residual}"}
    for number, sweep in enumerate(traced.program.sweeps):
        if (sweep.solve, sweep.role) == (names, "residual"):
            adjoint = adjoint_footprint(traced, number)
            labels |= traced.touched_by(number).writes | gradients_among(adjoint.reads | adjoint.assigns)
    return sorted(label for label in labels - {f"now.{names.unknown}"} if not label.startswith("p."))


def aside_slot(label: str) -> Slot:
    """Where such a tangent or gradient waits."""
    return Slot("scratch", f"set aside of {label}")


def frames_and_asides(
    traced: TracedStep, layout: Layout, labels: Iterable[str], arrays: Mapping[Slot, Shaped]
) -> dict[str, tuple[Memory, Memory]]:
    """For those of the fields that are among the `arrays`."""
    return {
        label: (arrays[slot].memory(label.partition(".")[0]), layout.arrays[aside_slot(label)].memory("now"))
        for label in labels
        if (slot := traced.slot_of(label)) in arrays
    }


def work_slots(traced: TracedStep, names: Solving) -> Iterator[tuple[Slot, Slot]]:
    """The transient fields that an inverse writes, each with its stand-in: a forward pass may still need them."""
    written = {label for number in traced.transposed_inverse(names) for label in traced.touched_by(number).writes}
    for field in traced.program.scratch:
        if field.is_transient and f"now.{field.name}" in written:
            yield Slot("scratch", field.name), Slot("scratch", f"work in place of {field.name}")


def adjoint_footprint(traced: TracedStep, number: int) -> Footprint:
    """Of a hand-written one in Taichi."""
    stage = traced.stage(number)
    return Footprint([]) if stage is None or stage.sweep.stage.adjoint is None else stage.adjoint.footprint


def gradients_among(labels: Iterable[str]) -> set[str]:
    """By the labels of their fields."""
    return {label.removeprefix(GRADIENT) for label in labels if label.startswith(GRADIENT)}
