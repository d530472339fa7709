"""What the names in a stage's source stand for, in one sweep of one program.

A stage is traced under its own names, such as "now.x", so one trace serves it whatever fields it is bound to.
"""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

from difflab.compiler.constants import Constants
from difflab.program.program import OBSERVING, Program, Slot, locate
from difflab.program.stages import GRADIENT, IS_REPEATING, NOW, Sweep
from difflab.runtime.arrays import TYPE_NAMES, FrameType

COUNT = "count"  # the label of the field that ends the first index


class Field(NamedTuple):
    """One frame of one array, or its gradient."""

    frame: str
    slot: Slot
    is_gradient: bool

    @property
    def label(self) -> str:
        return f"{GRADIENT * self.is_gradient}{self.frame}.{self.slot.name}"


class Kind(NamedTuple):
    """All of a field that a trace depends on, but for the sizes of its vectors."""

    type: str
    rank: int


class Signature(NamedTuple):
    """All that a trace depends on, but for its fields and the values that it takes from Python."""

    is_adjoint: bool  # the hand-written one
    precision: str
    options: Constants  # of names and values
    integers: tuple[str, ...]
    time_steps: tuple[str, ...]  # the names for `p.dt`
    count_field: str | None
    is_control: bool
    looks_ahead: bool
    is_repeated: bool


class Names:
    def __init__(self, sweep: Sweep, program: Program, types: Mapping[Slot, FrameType], precision: str) -> None:
        self.sweep, self.types, self.precision = sweep, types, precision
        self._aliases = dict(sweep.aliases)
        options, integers = dict(program.options + sweep.constants), dict(sweep.integers)
        meanings = {name: self.meaning(name) for name in (*options, "dt", *integers, *self._aliases)}
        self.integers = {name: integers[meaning] for name, meaning in meanings.items() if meaning in integers}
        meanings = {name: meaning for name, meaning in meanings.items() if meaning not in integers}
        self._time_steps = tuple(name for name, meaning in meanings.items() if meaning == "dt")
        self._options: dict[str, Hashable] = {
            name: options[meaning] for name, meaning in meanings.items() if meaning in options and meaning != "dt"
        }

    def signature(self, is_adjoint: bool) -> Signature:
        sweep, options = self.sweep, Constants(self._options.items())
        flags = sweep.is_control, sweep.looks_ahead, sweep.is_repeated
        return Signature(
            is_adjoint, self.precision, options, tuple(self.integers), self._time_steps, sweep.count, *flags
        )

    def meaning(self, name: str) -> str:
        """As the author wrote it. Only in `now` does it stand for an observation's own field."""
        return self._aliases.get(name, name).replace(OBSERVING, "")

    def field(self, label: str) -> Field | None:
        """Of a label in the source, such as "next.x" or "grad.p.mass"."""
        frame, _, name = label.removeprefix(GRADIENT).partition(".")
        if label in (COUNT, IS_REPEATING):
            frame, meaning = "now", self.sweep.count if label == COUNT else IS_REPEATING
        elif frame == "now" or self._aliases.get(name, "").startswith(NOW):
            frame, meaning = "now", self._aliases.get(name, name).removeprefix(NOW)
        else:
            meaning = self.meaning(name)
        assert meaning is not None
        is_gradient = label.startswith(GRADIENT) or meaning.startswith(GRADIENT)
        slot = locate(self.types, frame, meaning.removeprefix(GRADIENT))
        if slot is None or (is_gradient and not self.types[slot].dtype.is_floating_point):
            return None
        return Field(frame, slot, is_gradient)

    def kind(self, label: str) -> Kind | str:
        """Or, if it is no field, what its name is bound to."""
        field = self.field(label)
        if field is None:
            return self.meaning(label.rpartition(".")[2])
        dtype, shape = self.types[field.slot]
        has_own_type = field.slot.role == "scratch" or not dtype.is_floating_point
        return Kind(TYPE_NAMES[dtype] if has_own_type else self.precision, len(shape))

    def shape(self, label: str) -> tuple[int, ...]:
        field = self.field(label)
        return () if field is None else self.types[field.slot].shape
