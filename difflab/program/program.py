"""A simulator's step as plain data, and the arrays that a run of it fills."""

import dataclasses
import functools
import math
from collections.abc import Container, Hashable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from torch import Tensor

from difflab.program.capacity import Size, checked_size
from difflab.program.memo import Memo
from difflab.program.stages import Function, Sweep
from difflab.program.state import STARTED

# State and scratch have one frame a substep; actions, goals and a policy's signals, one a step.
# Parameters have no time, and nor has a state that is only observed.
Role = Literal["state", "scratch", "signal", "action", "parameter", "observed"]
ACTION, GOAL = "action", "goal"
# Starts the names of a policy's arrays, so that none clashes with a simulator's.
POLICY = "policy "
OBSERVATION = f"{POLICY}observation"
OBSERVING = "observation's "  # starts the names of an observation's other fields, for the same reason
PER_STEP, TIMELESS = ("signal", "action"), ("parameter", "observed")
TANGENT = "tangent of "  # starts the name of the array with another's tangents
_ROLES: dict[str, tuple[Role, ...]] = {
    "now": ("state", "observed", "scratch", "signal"),
    "next": ("state",),
    "p": ("parameter", "action"),
}


@dataclasses.dataclass(frozen=True)
class Scratch:
    name: str
    shape: tuple[int, ...]
    is_integer: bool
    is_transient: bool = False
    is_double: bool = False  # float64, whatever the state's precision

    @staticmethod
    def of(name: str, given: "Size | Sequence[Size] | Tensor | Scratch") -> "Scratch":
        if isinstance(given, Scratch):
            return dataclasses.replace(given, name=name)
        if isinstance(given, Tensor):
            return Scratch(name, tuple(given.shape), is_integer=not given.is_floating_point())
        shape: Any = given if isinstance(given, Sequence) else [given]
        sizes: Any = tuple(checked_size(f"A size of {name or 'a scratch field'}", size) for size in shape)
        return Scratch(name, sizes, is_integer=False)


def integers(*shape: Size) -> Scratch:
    """Declares a scratch field of 32-bit integers."""
    return dataclasses.replace(Scratch.of("", shape), is_integer=True)


def doubles(*shape: Size) -> Scratch:
    """Declares a scratch field that holds float64, as does its gradient, also in a float32 simulator."""
    return dataclasses.replace(Scratch.of("", shape), is_double=True)


def transient(field: Size | Sequence[Size] | Scratch) -> Scratch:
    """Declares a scratch field, from a shape, `integers` or `doubles`, without history, as no adjoint reads it.

    It and its gradient are cleared only when a launch starts. You vouch that each substep assigns any element that it
    ever writes before reading it, and that the hand-written adjoint of its last reader assigns that one's gradient.
    """
    return dataclasses.replace(Scratch.of("", field), is_transient=True)


class Alarm(NamedTuple):
    """An integer scratch field that a stage sets to stop the run."""

    name: str
    message: str
    field: str | None = None  # the one to blame, if not the alarm itself
    capacity: int | None = None  # if it is a count, which may reach this
    asks_for_float64: bool = False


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
    signals: tuple[Scratch, ...] = ()
    varying: tuple[Scratch, ...] = ()  # parameters that a control stage sets at each step, as it does the action
    without_gradient: tuple[str, ...] = ()  # of those
    is_closed: bool = False  # with a policy among the stages, goals come in and actions go out
    is_observation: bool = False  # it takes no step, and its one action is the observation
    has_tangents: bool = False  # among its state, scratch, parameters and signals, and also of its actions

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.state, self.parameters, self.options, self.sweeps[-1].extent))  # all would take too long

    @functools.cached_property
    def memo(self) -> Memo:
        """What has been made from this program: its variants, tracings and plans. They go when it does."""
        return Memo()

    @property
    def reported(self) -> tuple["Slot", ...]:
        """What comes out at every step, besides the state."""
        own = (_ACTIONS,) if self.is_closed else (Slot("signal", OBSERVATION),) if self.signals else ()
        return (*own, *map(tangent_slot, own * self.has_tangents))

    @property
    def advanced(self) -> tuple[str, ...]:
        """The state fields that have a history, and come out."""
        return () if self.is_observation else self.state

    @functools.cached_property
    def has_substitution(self) -> bool:
        """Whether bookkeeping runs in the backward pass, where it may set an alarm."""
        return any(sweep.role == "substitute" for sweep in self.sweeps)

    @functools.cached_property
    def has_torch_stages(self) -> bool:
        return any(sweep.stage.kind == "array" for sweep in self.sweeps)

    @functools.cached_property
    def is_seen_by_torch(self) -> bool:
        """Whether torch code works on its arrays, in a stage or in a solve's adjoint."""
        return self.has_torch_stages or any(sweep.is_iterated for sweep in self.sweeps)

    @functools.cached_property
    def is_judged_by_runs(self) -> bool:
        """Whether only a run shows that no stage assigns over a value without stopping its derivative."""
        return self.has_torch_stages or any(sweep.marked for sweep in self.sweeps)

    @functools.cached_property
    def may_grow(self) -> bool:
        return any(alarm.capacity is not None for alarm in self.alarms)

    @functools.cached_property
    def input_slots(self) -> tuple["Slot", ...]:
        given = Slot("action", GOAL if self.is_closed else ACTION)
        return (
            *(Slot("observed" if self.is_observation else "state", name) for name in self.state),
            given,
            *(Slot("parameter", name) for name in self.parameters),
            *[tangent_slot(given)] * self.has_tangents,
        )

    @functools.cached_property
    def history_slots(self) -> tuple["Slot", ...]:
        return (
            *(Slot("state", name) for name in self.advanced),
            *(Slot("scratch", field.name) for field in self.scratch),
            *(Slot("signal", signal.name) for signal in self.signals),
            *(self.reported if self.is_closed else ()),
            *(Slot("action", parameter.name) for parameter in self.varying),
        )

    @functools.cached_property
    def finishes(self) -> list[tuple["Slot", Sweep, Function]]:
        """Each parameter whose gradient a stage's finishing step gives."""
        found = ((sweep, *entry) for sweep in self.sweeps for entry in sweep.stage.finish.items())
        return [(Slot("parameter", sweep.meaning(name)), sweep, finish) for sweep, name, finish in found]

    @functools.cached_property
    def kept_sizes(self) -> list[int]:
        """Of one frame of each scratch field and signal that has a history."""
        return [math.prod(field.shape) for field in self.scratch + self.signals if not field.is_transient]

    @functools.cached_property
    def exact_by(self) -> str | None:
        """If its derivatives are a surrogate: what a user passes for the exact ones."""
        return " and ".join(sorted({sweep.exact_by for sweep in self.sweeps if sweep.exact_by})) or None

    @functools.cached_property
    def elements(self) -> int:
        """How many calls of stages make a substep, at most."""
        return sum(math.prod(sweep.extent) for sweep in self.sweeps)


class Slot(NamedTuple):
    """Names one array of a run."""

    role: Role
    name: str


_ACTIONS = Slot("action", ACTION)


START = Slot("parameter", STARTED)
RANDOM_KEY = Slot("parameter", "_random_key")  # a 64-bit integer for each environment, drawn once a rollout


class Workspace(NamedTuple):
    """The arrays of one run of a program, environment first.

    State is (batch, substeps + 1, ...) and scratch (batch, substeps, ...), counting all the substeps of
    the run. Actions are (batch, steps, size), and parameters (1 or batch, ...).
    """

    program: Program
    arrays: Mapping[Slot, Tensor]
    clock: int
    dt: float  # of a substep
    notes: dict[Any, Any]  # see `primitive.Call`

    @property
    def actions(self) -> Tensor:
        """Also the example of the run's batch, precision and device."""
        return self.arrays[_ACTIONS]

    def slot(self, label: str) -> Slot:
        slot = locate(self.arrays, *label.split("."))
        assert slot is not None
        return slot

    def view(self, label: str, substep: int) -> Tensor:
        """What a stage means by a label such as "now.x", for all environments."""
        return self.frame_of(self.arrays[slot := self.slot(label)], slot, label.partition(".")[0], substep)

    def frame_of(self, array: Tensor, slot: Slot, frame: str, substep: int) -> Tensor:
        """The part of a slot's array, or of its gradient, that a frame sees."""
        if slot.role in TIMELESS:
            return array
        if array.shape[1] == 1 and slot.role == "scratch":
            return array[:, 0]
        return array[:, substep // self.program.substeps if slot.role in PER_STEP else substep + (frame == "next")]


def marks_of(label: str) -> str:
    """The scratch field that says which stage last wrote each element of a field such as "next.x"."""
    return f"marks of {label}"


def tangent_slot(slot: Slot) -> Slot:
    return slot._replace(name=TANGENT + slot.name)


def is_tangent(slot: Slot) -> bool:
    return slot.name.startswith(TANGENT)


def is_policys(slot: Slot) -> bool:
    return slot.name.startswith(POLICY)


def locate(slots: Container[Slot], frame: str, name: str) -> Slot | None:
    """The array that a stage means by `frame.name`."""
    return next((Slot(role, name) for role in _ROLES[frame] if (role, name) in slots), None)


def missing_field(slots: Sequence[Slot], frame: str, name: str) -> str:
    known = ", ".join(slot.name for slot in slots if locate([slot], frame, slot.name) and slot != START)
    return f"uses {frame}.{name}, which does not exist. The arrays of `{frame}` are: {known}."


def forbidden_write(sweep: Sweep, slot: Slot, frame: str) -> str | None:
    """Why a stage may not write to this array, if it may not."""
    if frame == "p" and not (sweep.is_control and slot.role == "action" and slot.name != GOAL):
        return "writes to a parameter. Write to a scratch field."
    if frame == "now" and slot.role in ("state", "observed"):
        return f"overwrites the current state. Write to next.{slot.name}."
    return None
