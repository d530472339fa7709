"""The task of a four-legged robot: to trot at a commanded velocity and rate of turn."""

import math
from typing import Any

import torch
from torch import Tensor

import difflab as dl
from difflab.controllers import Task
from difflab.examples._legged import FEET, STEP, TRUNK, Legged

# The least and the greatest command: m/s forward and to the left, and rad/s about the vertical.
COMMANDS = (-0.2, -0.3, -1.0), (1.15, 0.3, 1.0)
_SURVIVAL = 3  # paid for each step, or a fall would be a gain
_STRIDE, _LIFT = 0.8, 0.25  # a stride's seconds for a robot 1 m high, and a foot's lift as a share of the height


def _uniform(generator: torch.Generator, low: Any, high: Any, *shape: int) -> Tensor:
    return torch.lerp(torch.tensor(low), torch.tensor(high), torch.rand(shape, generator=generator, device="cpu"))


class Trotting(Task):
    """The goal is the command, and the sine and cosine of the stride's phase.

    Diagonal feet swing together. The cost asks where each should be, since no gradient lifts a foot that stands.
    """

    goal_size = 5

    def __init__(self, robot: Legged, steps: int = 300) -> None:
        super().__init__(steps)
        self.height, self.period = robot.height, _STRIDE * math.sqrt(robot.height)
        self.qpos = torch.tensor(robot.standing.qpos)
        self.places, self.reaches, _ = robot.rest(*FEET).view(3, 4, 3)

    def start(self, sim: dl.Simulator, batch: int, generator: torch.Generator) -> dl.State:
        state = sim.initial_state(batch, qpos=self.qpos)
        qpos, qvel = (_uniform(generator, -1.0, 1.0, *field.shape).to(field) for field in (state.qpos, state.qvel))
        qpos[:, :7] = 0
        return state.replace(qpos=state.qpos + 0.05 * qpos, qvel=0.3 * qvel)

    def goal(self, sim: dl.Simulator, start: dl.State, generator: torch.Generator) -> Tensor:
        """The command changes halfway."""
        commands = _uniform(generator, *COMMANDS, 2, len(start.qpos), 3)
        halves = (torch.arange(self.steps, device="cpu") >= self.steps // 2).long()
        return self.with_phase(commands[halves]).to(start.qpos)

    def with_phase(self, commands: Tensor) -> Tensor:
        """From (steps, batch, 3) to goals."""
        phase = 2 * math.pi * STEP / self.period * torch.arange(1, len(commands) + 1).to(commands)
        waves = torch.stack([phase.sin(), phase.cos()], 1)[:, None].expand(-1, commands.shape[1], -1)
        return torch.cat([commands, waves], 2)

    def cost(self, sim: Any, path: dl.Trajectory, goal: Tensor | None) -> Tensor:
        assert goal is not None
        trunk, feet = sim.measure(path).sensor(*TRUNK, *FEET)[1:].split([9, 36], 2)
        velocity, spin, up = trunk.split(3, 2)
        following = 3 * _squared(velocity[..., :2] - goal[..., :2]) + (spin[..., 2] - goal[..., 2]) ** 2
        sagging = path.qpos[1:, :, 2] / self.height - 1
        posture = (
            10 * _squared(up[..., :2]) + 3 * sagging**2 + 0.3 * velocity[..., 2] ** 2 + 0.03 * _squared(spin[..., :2])
        )
        jerks = 0.2 * _squared(path.actions - path.previous_actions)
        cost: Tensor = following + posture + jerks + self._gait_cost(feet, goal) - _SURVIVAL
        return cost

    def _gait_cost(self, feet: Tensor, goal: Tensor) -> Tensor:
        """A foot swings through an arc, lands where it will stand evenly about its hip, and does not slip."""
        places, reaches, velocities = torch.unflatten(feet, 2, (3, 4, 3)).unbind(2)
        floor, home = self.places[:, 2].to(feet), self.reaches[:, :2].to(feet)
        sine, cosine = (goal[..., k, None] * home.prod(1).sign() for k in (3, 4))
        hips = goal[..., None, :2] + goal[..., 2, None, None] * torch.stack([-home[:, 1], home[:, 0]], 1)
        strides = (reaches[..., :2] - home + hips * cosine[..., None] * self.period / 4) / self.height
        lifts = (places[..., 2] - floor) / self.height - _LIFT * sine.relu()
        slips = (-sine).relu() * _squared(velocities[..., :2])
        return torch.sum(25 * lifts**2 + _squared(strides) + 0.1 * slips, 2)

    def ends_episode(self, sim: dl.Simulator, state: dl.State) -> Tensor:
        return self.has_fallen(state.qpos)

    def has_fallen(self, qpos: Tensor) -> Tensor:
        """Below half its height, or tilted by 60°."""
        return (qpos[..., 2] < self.height / 2) | (qpos[..., 4] ** 2 + qpos[..., 5] ** 2 > 0.25)


def _squared(vectors: Tensor) -> Tensor:
    return vectors.square().sum(-1)


class DrawnPhysics:
    """Each episode's friction, masses and damping."""

    def __init__(self, sim: dl.Simulator) -> None:
        self.usual = {name: getattr(sim, name).clone() for name in ("geom_friction", "body_mass", "dof_damping")}

    def __call__(self, batch: int, generator: torch.Generator) -> dict[str, Tensor]:
        scales = {
            "geom_friction": _uniform(generator, 0.7, 1.25, batch, 1, 1),
            "body_mass": _uniform(generator, 0.85, 1.15, batch, len(self.usual["body_mass"])),
            "dof_damping": _uniform(generator, 0.8, 1.2, batch, 1),
        }
        return {name: usual * scales[name].to(usual) for name, usual in self.usual.items()}
