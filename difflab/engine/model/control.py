"""Policies that are stages, so that observing, deciding and moving fuse into one kernel."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from difflab.engine.model.program import POLICY, Product, Program, Scratch
from difflab.engine.model.stages import Frame, Sweep, stage
from difflab.engine.model.state import State, fields_of


class Sensors(NamedTuple):
    """Stages that write the first `size` numbers of `now.observation`."""

    sweeps: tuple[Sweep, ...]
    size: int


class Controlled(Protocol):
    """What a policy needs of a simulator."""

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def device(self) -> torch.device: ...

    def observe(self, state: State) -> Tensor: ...

    def _sensors(self, state: State) -> Sensors: ...

    def _program_for(self, state: State) -> Program: ...


@dataclasses.dataclass(frozen=True, eq=False)
class Wiring:
    """Stages from a state and a goal to `p.action`, and the signals that they use, named after `POLICY`."""

    sweeps: Sequence[Sweep]
    signals: Sequence[Scratch]
    products: Sequence[Product]


class Control(NamedTuple):
    wiring: Wiring
    parameters: Mapping[str, Tensor]

    def joined_to(self, program: Program) -> Program:
        return _joined(program, self.wiring, tuple(self.parameters))


@functools.lru_cache(maxsize=1024)
def _joined(program: Program, wiring: Wiring, parameters: tuple[str, ...]) -> Program:
    return dataclasses.replace(
        program,
        sweeps=(*map(_as_control, wiring.sweeps), *program.sweeps),
        parameters=(*program.parameters, *parameters),
        signals=tuple(wiring.signals),
        products=tuple(wiring.products),
    )


def _as_control(sweep: Sweep) -> Sweep:
    return dataclasses.replace(sweep, is_control=True, twin=sweep.twin and _as_control(sweep.twin))


class StagedPolicy(nn.Module):
    """A policy that `rollout` may run as stages instead of calling it."""

    def _observe(self, sim: Controlled, state: State) -> Tensor:
        """What the policy is called with, when it is called."""
        return sim.observe(state)

    def _is_plain(self) -> bool:
        """Whether calling it does no more than its stages would."""
        raise NotImplementedError

    def _control(self, sim: Controlled, state: State, goal_size: int) -> Control | None:
        """None if the simulator has no stages for what it sees."""
        raise NotImplementedError


OBSERVATION = f"{POLICY}observation"


@stage(check_indices=False)
def sense_field(now: Frame, next: Frame, p: Frame, i: int) -> None:
    now.observation[p.offset + i] = now.field.flat[i]


@stage(check_indices=False)
def sense_goal(now: Frame, next: Frame, p: Frame, i: int) -> None:
    now.observation[p.offset + i] = p.goal[i]


def flat_sensors(state: State) -> Sensors:
    sweeps, offset = [], 0
    for name, field in fields_of(state).items():
        if field.is_floating_point():
            size = math.prod(field.shape[1:])
            sweeps.append(sense_field.over(size)._bound(field=name, offset=offset))
            offset += size
    return Sensors(tuple(sweeps), offset)


def sensors_of(sim: Controlled, state: State) -> Sensors | None:
    """The simulator's observation as stages, unless `observe` was replaced without them."""
    owner = next(holder for holder in (sim, *type(sim).__mro__) if "observe" in vars(holder))
    observe, sensors = (vars(owner).get(name) for name in ("observe", "_sensors"))
    # One that was patched into the class, even with `functools.wraps`, is from another module.
    is_own = sensors is not None and getattr(observe, "__globals__", None) is sensors.__globals__
    return sim._sensors(state) if is_own else None


def with_goal(sensors: Sensors, goal_size: int) -> Sensors:
    sweeps = [*sensors.sweeps, sense_goal.over(goal_size)._bound(offset=sensors.size)]
    return Sensors(tuple(sweep._bound(observation=OBSERVATION) for sweep in sweeps), sensors.size + goal_size)
