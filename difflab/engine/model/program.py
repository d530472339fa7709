"""A simulator's step as plain data, and the arrays that a run of it fills."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from difflab import arguments
from difflab.engine.model.stages import Sweep

# Actions, goals and a policy's signals have one frame a step; state and scratch, one a substep.
Role = Literal["state", "scratch", "signal", "action", "parameter"]
ACTION, GOAL = "action", "goal"
# Starts the names of a policy's arrays, so that none clashes with a simulator's. They hold whole blocks of LANES.
POLICY = "policy "
PER_STEP = ("signal", "action")
LANES = 16


@dataclasses.dataclass(frozen=True)
class Scratch:
    name: str
    shape: tuple[int, ...]
    is_integer: bool
    is_wide: bool = False  # its last axis, a power of two, is one SIMD vector, and stages use it only whole
    # No adjoint reads it, so it has no history. Nothing clears it or its gradient: the first writer assigns.
    is_transient: bool = False

    @staticmethod
    def of(name: str, given: int | Sequence[int] | Tensor) -> "Scratch":
        if isinstance(given, Tensor):
            return Scratch(name, tuple(given.shape), is_integer=not given.is_floating_point())
        shape = given if isinstance(given, Sequence) else [given]
        return Scratch(name, tuple(arguments.count(f"A size of {name}", size, least=0) for size in shape), False)


def integers(*shape: int) -> Tensor:
    """Declares an integer scratch field."""
    return torch.zeros((), dtype=torch.int32, device="cpu").expand(shape)


@dataclasses.dataclass(frozen=True)
class Product:
    """Says that a stage adds `inputs @ weights` to `sums`. The gradient of the weights is then one matrix product
    after the run, which is several times faster than adding to it at every step."""

    weights: str
    inputs: str
    sums: str


class Alarm(NamedTuple):
    """An integer scratch field that a stage sets to stop the run."""

    name: str
    message: str
    field: str | None = None  # the one to blame, if not the alarm itself


@dataclasses.dataclass(frozen=True)
class Program:
    """Everything about a step but its values."""

    state: tuple[str, ...]
    scratch: tuple[Scratch, ...]
    parameters: tuple[str, ...]
    options: tuple[tuple[str, Hashable], ...]
    sweeps: tuple[Sweep, ...]
    substeps: int
    action_size: int
    alarms: tuple[Alarm, ...] = ()
    # With a policy among the stages, goals come in and actions go out.
    signals: tuple[Scratch, ...] = ()
    products: tuple[Product, ...] = ()

    def __hash__(self) -> int:
        return hash((self.state, self.parameters, self.options, self.sweeps[-1].extent))  # all would take too long

    @property
    def is_closed(self) -> bool:
        return bool(self.signals)

    @functools.cached_property
    def kept_sizes(self) -> list[int]:
        """Of one frame of each scratch field and signal that has a history."""
        return [math.prod(field.shape) for field in self.scratch + self.signals if not field.is_transient]

    @functools.cached_property
    def elements(self) -> int:
        """How many calls of stages make a substep, at most."""
        return sum(math.prod(sweep.extent) for sweep in self.sweeps)


class Slot(NamedTuple):
    """Names one array of a run."""

    role: Role
    name: str


class Workspace(NamedTuple):
    """The arrays of one run of a program, environment first.

    State is (batch, substeps + 1, ...) and scratch (batch, substeps, ...), counting all the substeps of
    the run. Actions are (batch, steps, size), and parameters (1 or batch, ...).
    """

    program: Program
    arrays: Mapping[Slot, Tensor]
    clock: int
    dt: float  # of a substep
    notes: dict[Any, Any]  # see `bridge.Call`

    @property
    def actions(self) -> Tensor:
        """Also the example of the run's batch, precision and device."""
        return self.arrays[Slot("action", ACTION)]

    def view(self, label: str, substep: int) -> Tensor:
        """What a stage means by a label such as "now.x", for all environments."""
        frame, name = label.split(".")
        slot = locate(list(self.arrays), frame, name)
        assert slot is not None
        return self.frame_of(self.arrays[slot], slot, frame, substep)

    def frame_of(self, array: Tensor, slot: Slot, frame: str, substep: int) -> Tensor:
        """The part of a slot's array, or of its gradient, that a frame sees."""
        if slot.role == "parameter":
            return array
        if array.shape[1] == 1 and slot.role == "scratch":
            return array[:, 0]
        return array[:, substep // self.program.substeps if slot.role in PER_STEP else substep + (frame == "next")]


def lanes_of(program: Program, slot: Slot) -> int:
    """The width of the vectors as which a kernel may also see this array, or 0."""
    wide = (field.shape[-1] for field in program.scratch if field.is_wide and slot == Slot("scratch", field.name))
    return LANES if is_policys(slot) else next(wide, 0)


def marks_of(label: str) -> str:
    """The scratch field that says which stage last wrote each element of a field such as "next.x"."""
    return f"marks of {label}"


def is_policys(slot: Slot) -> bool:
    return slot.name.startswith(POLICY)


def locate(slots: Sequence[Slot], frame: str, name: str) -> Slot | None:
    """The array that a stage means by `frame.name`."""
    roles = {"now": ("state", "scratch", "signal"), "next": ("state",), "p": ("parameter", "action")}[frame]
    return next((slot for slot in slots if slot.name == name and slot.role in roles), None)


def missing_field(slots: Sequence[Slot], frame: str, name: str) -> str:
    known = ", ".join(slot.name for slot in slots if locate([slot], frame, slot.name))
    return f"uses {frame}.{name}, which does not exist. The arrays of `{frame}` are: {known}."


def forbidden_write(sweep: Sweep, slot: Slot, frame: str, is_float: bool) -> str | None:
    """Why a stage may not write to this array, if it may not."""
    if frame == "p" and not (sweep.is_control and slot.name == ACTION):
        return "writes to a parameter. Write to a scratch field."
    if frame == "now" and slot.role == "state":
        return f"overwrites the current state. Write to next.{slot.name}."
    if not is_float and sweep.stage.kind == "element":
        return "writes an integer, and its adjoint would write it again. Do that in a @dl.bookkeeping stage."
    return None
