"""How each of Gymnasium's robots is trained: on which physics, for what cost, and with which settings."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

import difflab as dl
from difflab.controllers import Task
from difflab.examples._gymnasium_robots import Name, Problem
from difflab.simulators import Articulated


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    target: float  # the return that counts as learned
    steps: int = 1_000_000  # of all environments together, at most
    learning_rate: float = 0.002
    betas: tuple[float, float] = (0.9, 0.999)  # Adam's
    trainer: dict[str, Any]  # for `ActorCritic`
    # The physics:
    substeps: int | None = None  # of Euler's method, if not as many as Gymnasium takes
    softness: float | None = None  # the depth over which a contact or a limit sets in, if not the model's
    # The episodes:
    length: int = 500
    scatter: float  # of each position and velocity at the start
    launch: float = 0.0  # the fastest start
    # The cost:
    effort: float  # times the squared action
    tilt: float  # times the torso's squared angle
    height: float = 0.0  # of the torso,
    sag: float = 0.0  # times its squared distance below that,
    leap: float = 0.0  # and above
    pace: float = math.inf  # the squared excess over this speed is charged, or it would speed up until it trips
    survival: float = 0.0  # paid for each step, on top of Gymnasium's bonus


RECIPES: dict[Name, Recipe] = {
    "HalfCheetah-v5": Recipe(
        target=5000,
        trainer={"batch": 64, "horizon": 4, "discount": 0.97, "trace": 0.7, "noise": (0.6, 0.15)}
        | {"clip_to_median": 10, "critic_updates": 4},
        length=300,
        scatter=0.1,
        launch=6,
        effort=0.1,
        tilt=1,
    ),
    "Hopper-v5": Recipe(
        target=2400,
        learning_rate=0.0015,
        betas=(0.7, 0.95),
        trainer={"batch": 32, "horizon": 32, "discount": 0.99, "trace": 0.95, "noise": (0.2, 0.12)}
        | {"clip_to_median": 2, "critic_updates": 12},
        length=1000,
        scatter=0.08,
        launch=2.5,
        effort=0.001,
        tilt=30,
        sag=10,
        height=1.3,
        pace=2.3,
        survival=2,
    ),
    "Walker2d-v5": Recipe(
        target=3000,
        learning_rate=0.0007,
        trainer={"batch": 32, "horizon": 16, "discount": 0.985, "noise": (0.2, 0.15)}
        | {"clip_to_median": 4, "critic_updates": 8},
        scatter=0.02,
        launch=3.5,
        effort=0.05,
        tilt=10,
        sag=30,
        height=1.2,
        pace=3.8,
        survival=1,
    ),
    "Ant-v5": Recipe(
        target=3000,
        trainer={"batch": 64, "horizon": 4, "discount": 0.97, "trace": 0.7, "noise": (0.25, 0.05)}
        | {"clip_to_median": 4, "critic_updates": 4},
        softness=0.02,
        scatter=0.1,
        launch=4,
        effort=0.3,
        tilt=4,
        sag=10,
        leap=10,
        height=0.6,
        survival=2,
    ),
    "Humanoid-v5": Recipe(
        target=6200,
        trainer={"batch": 32, "horizon": 8, "discount": 0.98, "noise": (0.3, 0.15)}
        | {"clip_to_median": 10, "critic_updates": 4},
        substeps=3,
        softness=0.02,
        scatter=0.01,
        effort=0.1,
        tilt=5,
        sag=30,
        height=1.3,
    ),
}


def robot_for(model: Any, dt: float, recipe: Recipe) -> Articulated:
    """From Gymnasium's `MjModel`, whose steps last `dt`.

    The recipes are tuned for the exact gradient, which sees no jump in force. So a contact starts gradually.
    """
    substeps, softer = recipe.substeps or round(dt / model.opt.timestep), {}
    for name in ("geom_solimp", "jnt_solimp") if recipe.softness else ():
        softer[name] = impedance = getattr(model, name).copy()
        impedance[:, 0], impedance[:, 2] = 0, recipe.softness
    return Articulated(model, substeps=substeps, timestep=dt / substeps, integrator="Euler", impacts="exact", **softer)


class Running(Task):
    """Gymnasium's reward, shaped. A fall has no gradient, so the cost also grows smoothly on the way to one."""

    def __init__(self, problem: Problem, recipe: Recipe) -> None:
        super().__init__(recipe.length)
        self.problem, self.recipe = problem, recipe

    def start(self, sim: dl.Simulator, batch: int, generator: torch.Generator) -> dl.State:
        """A running start shows the policy speeds that its first gait would never reach."""
        state = sim.initial_state(batch)

        def uniform(like: Tensor) -> Tensor:
            return 2 * torch.rand(like.shape, generator=generator, device="cpu").to(like) - 1

        qpos, qvel = (field + self.recipe.scatter * uniform(field) for field in (state.qpos, state.qvel))
        qvel[:, 0] += self.recipe.launch * (0.5 + uniform(qvel[:, 0])).clamp(0, 1)
        return state.replace(qpos=qpos, qvel=qvel)

    def cost(self, sim: dl.Simulator, path: dl.Trajectory, goal: Tensor | None) -> Tensor:
        problem, recipe, qpos = self.problem, self.recipe, path.qpos[1:]
        speed = path.qpos[..., 0].diff(dim=0) / sim.dt
        speed = speed - (speed - recipe.pace).relu() ** 2
        if problem.is_planar:
            tilt = qpos[..., 2] ** 2
        else:  # near upright, twice a quaternion's x, y and z are the roll, pitch and yaw
            tilt = 4 * qpos[..., 4] ** 2 + 4 * qpos[..., 5] ** 2 + qpos[..., 6] ** 2
        above = qpos[..., problem.height_index] - recipe.height
        posture = recipe.tilt * tilt + torch.where(above > 0, recipe.leap, recipe.sag) * above**2
        effort = recipe.effort * path.actions.square().sum(-1)
        return effort + posture - problem.speed_reward * speed - problem.alive_reward - recipe.survival

    def ends_episode(self, sim: dl.Simulator, state: dl.State) -> Tensor:
        """As Gymnasium's does, and also once the torso has turned by a right angle: nothing is learned on its back."""
        problem, qpos = self.problem, state.qpos
        height, (lowest, highest) = qpos[:, problem.height_index], problem.heights
        if problem.is_planar:
            has_toppled = qpos[:, 2].abs() > min(problem.steepest, math.pi / 2)
        else:
            has_toppled = qpos[:, 4:6].square().sum(1) > 0.5
        return has_toppled | (height < lowest) | (height > highest)
