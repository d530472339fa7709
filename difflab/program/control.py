"""Policies that are stages, so that observing, deciding and moving fuse into one kernel."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from difflab.program.capacity import Expected
from difflab.program.memo import Memo
from difflab.program.program import OBSERVATION, Alarm, Program, Scratch
from difflab.program.stages import Frame, Sweep, stage
from difflab.program.state import State


class Sensors(NamedTuple):
    """Stages that write the `size` numbers of the signal `OBSERVATION`."""

    sweeps: tuple[Sweep, ...]
    size: int
    own_signals: tuple[Scratch, ...] = ()
    scratch: tuple[Scratch, ...] = ()  # the fields that a launch looks for among the scratch, such as alarms
    alarms: tuple[Alarm, ...] = ()
    capacities: tuple[tuple[str, Expected], ...] = ()
    float64_if: tuple[str, ...] = ()

    @staticmethod
    def of(sweeps: Iterable[Sweep], size: int) -> "Sensors":
        """From stages that write `now.observation`."""
        return Sensors(tuple(sweep.bind(observation=OBSERVATION) for sweep in sweeps), size)

    def with_fields(self, program: Program) -> Program:
        """The program, with room for what these stages write."""
        return dataclasses.replace(
            program,
            signals=(Scratch(OBSERVATION, (self.size,), is_integer=False), *self.own_signals),
            scratch=(*program.scratch, *self.scratch),
            alarms=(*self.alarms, *program.alarms),
        )


class Plant(NamedTuple):
    """What a policy needs of a simulator."""

    example: Tensor  # of its precision and device
    batch: int
    action_size: int
    sensors: Sensors | None  # None if its observation is not stages
    memo: Memo  # for what should last as long as the simulator
    offer_range: Callable[["StagedPolicy"], None]  # of its actions


@dataclasses.dataclass(frozen=True, eq=False)
class Wiring:
    """Stages from a state and a goal to `p.action`, and the signals that they use, named after `POLICY`."""

    sweeps: Sequence[Sweep]
    signals: Sequence[Scratch]
    sensors: Sensors  # whose stages are among those


class Control(NamedTuple):
    wiring: Wiring
    parameters: Mapping[str, Tensor]

    @property
    def sensors(self) -> Sensors:
        return self.wiring.sensors

    def joined_to(self, program: Program) -> Program:
        return program.memo.call(_joined, program, self.wiring, tuple(self.parameters))


def _joined(program: Program, wiring: Wiring, parameters: tuple[str, ...]) -> Program:
    program = wiring.sensors.with_fields(program)
    return dataclasses.replace(
        program,
        sweeps=(*map(_as_control, wiring.sweeps), *program.sweeps),
        parameters=(*program.parameters, *parameters),
        signals=(*program.signals, *wiring.signals),
        is_closed=True,
    )


class Lookahead(NamedTuple):
    """For a policy that is called: each step ends by observing its result, which saves a launch and its adjoint."""

    sensors: Sensors
    parameters: Mapping[str, Tensor] = {}

    def joined_to(self, program: Program) -> Program:
        return program.memo.call(_looking_ahead, program, self.sensors)


def _looking_ahead(program: Program, sensors: Sensors) -> Program:
    return dataclasses.replace(
        sensors.with_fields(program),
        sweeps=(
            *program.sweeps,
            *(dataclasses.replace(sweep, looks_ahead=True) for sweep in map(_as_control, sensors.sweeps)),
        ),
    )


def _as_control(sweep: Sweep) -> Sweep:
    return dataclasses.replace(sweep, is_control=True)


class StagedPolicy(nn.Module):
    """A built-in policy. It may see something else than the observation, and says what is wrong with its layers."""

    _awaits_range = False  # of its actions, from the first simulator that takes its output as an action

    def _adopt_range(self, bounds: Tensor) -> None:
        """Take a simulator's least and greatest actions, (2, action_size), if they suit it."""
        raise NotImplementedError

    def _set_range(self, bounds: Tensor | None) -> None:
        """None is -1..1. Any other becomes the buffer `action_range`."""
        raise NotImplementedError

    def _bounded(self, drive: Tensor) -> Tensor:
        """Its last operation, which maps onto its range."""
        raise NotImplementedError

    def _has_built_in_forward(self) -> bool:
        """Whose result is that of `_bounded`."""
        raise NotImplementedError

    def _observer(self) -> Callable[[State], Tensor] | None:
        """What the policy is called with, when it is called, if not the simulator's observation."""
        return None

    def _sensors(self, plant: Plant) -> Sensors | None:
        """The same as stages."""
        return plant.sensors

    def _plain_layers(self) -> Sequence[nn.Linear] | None:
        """If calling it does no more than pass through these, so that `torch.compile` need not look inside."""
        raise NotImplementedError


@stage(check_indices=False)
def sense_field(now: Frame, next: Frame, p: Frame, i: int) -> None:
    now.observation[p.offset + i] = now.field.flat[i]


@stage(check_indices=False)
def sense_number(now: Frame, next: Frame, p: Frame, i: int) -> None:
    now.observation[p.offset] = now.field


@stage(check_indices=False)
def sense_goal(now: Frame, next: Frame, p: Frame, i: int) -> None:
    now.observation[p.offset + i] = p.goal[i]


@stage(check_indices=False)
def act(now: Frame, next: Frame, p: Frame, i: int) -> None:
    p.action[i] = now.outputs[i]


def flat_sensors(shapes: Mapping[str, Sequence[int]]) -> Sensors:
    """These fields, side by side."""
    sweeps, offset = [], 0
    for name, shape in shapes.items():
        sweep = (sense_field if shape else sense_number).over(size := math.prod(shape))
        sweeps.append(sweep.bind(field=name, observation=OBSERVATION, offset=offset))
        offset += size
    return Sensors(tuple(sweeps), offset)


def with_goal(sensors: Sensors, goal_size: int, target: str) -> list[Sweep]:
    """The observation and the goal, side by side in the signal `target`, whose length the sensors must not see."""
    copy = sense_field.over(sensors.size).bind(field=OBSERVATION, observation=target, offset=0)
    return [*sensors.sweeps, copy, sense_goal.over(goal_size).bind(observation=target, offset=sensors.size)]


def observing(program: Program, sensors: Sensors) -> Program:
    """The sensors alone, for the state and parameters of `program`."""
    sweeps = *sensors.sweeps, act.over(sensors.size).bind(outputs=OBSERVATION)
    return dataclasses.replace(
        sensors.with_fields(dataclasses.replace(program, scratch=(), alarms=())),
        sweeps=tuple(map(_as_control, sweeps)),
        action_size=sensors.size,
        substeps=1,
        is_closed=True,
        is_observation=True,
    )
