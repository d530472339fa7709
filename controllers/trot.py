"""`Trot`: the task of a `Legged` robot, to follow commands of velocity and rate of turn."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import difflab as dl
from difflab.controllers.tasks import Task, uniform
from difflab.quantities import number

_SURVIVAL = 3  # paid for each step, or a fall would be a gain
_STRIDE, _LIFT = 0.8, 0.25  # a stride's seconds for a robot 1 m high, and a foot's lift as a share of the height
_JOINT_NOISE, _VELOCITY_NOISE = 0.05, 0.3  # in the first state


class Trot(Task):
    """Follow a command, which changes halfway. A foot swings while its neighbours stand. A fall ends the episode.

    The goal is the command, and the sine and cosine of the stride's phase. The cost asks where each foot should be,
    since no gradient lifts a foot that stands.

    Args:
        least, most: The range of the commands: m/s forward and to the left, and rad/s about the vertical.
    """

    goal_size = 5

    def __init__(
        self, steps: int = 300, *, least: Sequence[float] = (-0.2, -0.3, -1.0), most: Sequence[float] = (1.15, 0.3, 1.0)
    ) -> None:
        super().__init__(steps)
        self.least, self.most = _command("least", least), _command("most", most)
        if any(low > high for low, high in zip(self.least, self.most, strict=True)):
            raise ValueError(f"No part of least may be above that of most, as in {self.least} and {self.most}.")

    def start(self, sim: dl.Simulator, batch: int, generator: torch.Generator) -> dl.State:
        if not hasattr(sim, "gait"):
            raise TypeError(f"{type(self).__name__} is for a Legged robot, not {type(sim).__name__}. Use Legged(file).")
        state = sim.initial_state(batch)
        qpos, qvel = (uniform(field.shape, generator, field) for field in (state.qpos, state.qvel))
        qpos[:, :7] = 0
        return state.replace(qpos=state.qpos + _JOINT_NOISE * qpos, qvel=_VELOCITY_NOISE * qvel)

    def goal(self, sim: dl.Simulator, start: dl.State, generator: torch.Generator) -> Tensor:
        shares = (uniform((2, len(start.qpos), 3), generator, start.qpos) + 1) / 2
        commands = torch.lerp(shares.new_tensor(self.least), shares.new_tensor(self.most), shares)
        halves = torch.arange(self.steps, device=shares.device) >= self.steps // 2
        return self.goal_for(sim, commands[halves.long()])

    def goal_for(self, sim: dl.Simulator, commands: Tensor) -> Tensor:
        """From your own commands, (steps, batch, 3), to the goals of those steps."""
        phase = 2 * math.pi * sim.dt / _period(sim) * torch.arange(1, len(commands) + 1).to(commands)
        waves = torch.stack([phase.sin(), phase.cos()], 1)[:, None].expand(-1, commands.shape[1], -1)
        return torch.cat([commands, waves], 2)

    def cost(self, sim: Any, path: dl.Trajectory, goal: Tensor | None) -> Tensor:
        assert goal is not None
        whole = sim.gait(path)
        gait = whole._make(reading[1:] for reading in whole)
        following = 3 * _squared(gait.velocity[..., :2] - goal[..., :2]) + (gait.spin[..., 2] - goal[..., 2]) ** 2
        posture = 10 * _squared(gait.up[..., :2]) + 3 * (gait.rise / sim.height) ** 2
        rocking = 0.3 * gait.velocity[..., 2] ** 2 + 0.03 * _squared(gait.spin[..., :2])
        least, most = sim.action_range()
        jerks = 0.4 * _squared((path.actions - path.previous_actions) / (most - least))
        cost: Tensor = following + posture + rocking + jerks + _feet_cost(sim, gait, goal) - _SURVIVAL
        return cost

    def ends_episode(self, sim: Any, state: dl.State) -> Tensor:
        has_fallen: Tensor = sim.has_fallen(state.qpos)
        return has_fallen


def _command(name: str, given: Sequence[float]) -> tuple[float, ...]:
    parts = tuple(number(name, part) for part in given) if hasattr(given, "__len__") else ()
    if len(parts) != 3 or not all(map(math.isfinite, parts)):
        raise ValueError(f"{name} is three finite numbers, forward, to the left and the rate of turn, not {given}.")
    return parts


def _period(sim: Any) -> float:
    return _STRIDE * math.sqrt(sim.height)


def _feet_cost(sim: Any, gait: Any, goal: Tensor) -> Tensor:
    """A foot swings through an arc with no contact, lands where it will stand evenly about its hip, and sticks."""
    home, side = gait.foot_offset.new_tensor(sim.footholds)[:, :2], len(sim.footholds) // 2
    signs = home.new_tensor([(-1) ** (left + rank) for left in range(2) for rank in range(side)])
    sine, cosine = (goal[..., k, None] * signs for k in (3, 4))
    hip_velocities = goal[..., None, :2] + goal[..., 2, None, None] * torch.stack([-home[:, 1], home[:, 0]], 1)
    strides = (gait.foot_offset[..., :2] - home + hip_velocities * cosine[..., None] * _period(sim) / 4) / sim.height
    lifts = gait.foot_lift / sim.height - _LIFT * sine.relu()
    contacts = torch.tanh(len(home) * gait.foot_load)
    scuffs = contacts * (sine.relu() + _squared(gait.foot_velocity[..., :2]))
    return torch.sum(25 * lifts**2 + _squared(strides) + 0.1 * scuffs, 2)


def _squared(vectors: Tensor) -> Tensor:
    return vectors.square().sum(-1)
