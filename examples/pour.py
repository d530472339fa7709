"""Tilt a cup so that a chosen share of its liquid lands in another.

A count of particles has no gradient. So the loss has the value of the true miss, and the gradient of a smooth count.
"""

import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import torch
from PIL.Image import Image
from torch import Tensor, nn
from torch.nn.functional import interpolate, pad, softplus

import difflab as dl
from difflab import cli
from difflab.drawing import film, panels
from difflab.experiments import experiment, run_folder
from difflab.simulators import MPM, Box, Tool

_STEPS, _SETTLING, _KNOTS, _EVERY = 200, 40, 3, 4
_CUP, _GLASS = ((0.2, 0.38, 0.4), (0.44, 0.62, 0.6)), ((0.44, 0.1, 0.3), (0.9, 0.27, 0.7))  # their insides
_GRID = {2: 48, 3: 36}
_WALL, _DEPTH = 0.05, 0.16
_REACH = 0.05  # how far a weight of 1 moves the cup, where it tilts it by a radian
_TOLERANCE = 0.03


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(experiment.Options):
    iterations: int = 100
    learning_rate: float = 0.07
    share: float = 0.5
    """How much of the liquid to pour, from 0 to 1."""
    dimension: Literal[2, 3] = 2
    """Of the cups and the liquid."""

    def check(self) -> None:
        super().check()
        if not 0 <= self.share <= 1:
            raise ValueError(f"--share must be from 0 to 1, such as 0.25 for a quarter, not {self.share:g}.")


def vessel(inside: tuple[tuple[float, ...], ...], dimension: int) -> list[Box]:
    """A bottom and sides."""
    low, high = torch.tensor(inside)[:, :dimension]
    walls = []
    for axis in range(dimension):
        for face, outward in ((low, -_WALL), (high, _WALL))[: 1 if axis == 1 else 2]:
            first, second = low - _WALL, high + _WALL
            second[1] = high[1]
            first[axis], second[axis] = sorted([face[axis], face[axis] + outward])
            walls.append(Box(first.tolist(), second.tolist()))
    return walls


class Pour(experiment.Experiment):
    outputs, clip, decay = (run_folder.TRAJECTORY,), 0.01, 0.05

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.share, self.dimension, self.miss = options.share, options.dimension, math.inf
        (left, bottom, back), (right, top, front), grid = *_CUP, _GRID[self.dimension]
        liquid = Box((left, bottom, back)[: self.dimension], (right, bottom + _DEPTH, front)[: self.dimension])
        self.sim = MPM(
            liquid.fill(0.5 / grid),
            grid=grid,
            material="liquid",
            youngs_modulus=100,
            viscosity=0.03,
            tools=[Tool(vessel(_CUP, self.dimension), friction=0, pivot=(right, top - 0.1, 0.5)[: self.dimension])],
            obstacles=vessel(_GLASS, self.dimension),
            dt=0.012,
            substeps=math.ceil(grid / 4.5),
        )
        # The cup's shift along x and y, and its tilt, at each knot. It starts and ends upright.
        self.knots = nn.Parameter(torch.tensor([0, 0, 0.4]).repeat(_KNOTS, 1))

    def optimiser(self) -> torch.optim.Optimizer:
        """With little momentum, which would carry it past the share."""
        return torch.optim.Adam(self.parameters(), self.learning_rate, betas=(0.5, 0.99))

    def pour(self) -> dl.Trajectory:
        knots = pad(self.knots.T, (1, 1))[None, None]
        poses = interpolate(knots, (3, _STEPS + 1), mode="bicubic", align_corners=True)[0, 0]
        rates = pad(poses.diff().T, (0, 0, 0, _SETTLING)) * poses.new_tensor([_REACH, _REACH, -1]) / self.sim.dt
        actions = torch.cat([rates[:, :2], rates.new_zeros(len(rates), self.sim.action_size - 3), rates[:, 2:]], 1)
        return dl.rollout(self.sim, self.sim.initial_state(), len(actions), actions=actions[:, None], every=_EVERY)

    def shares(self, path: dl.Trajectory) -> tuple[float, float]:
        """What is in the glass at the end, and what is in neither it nor the cup."""
        x = path.x[-1, 0]
        glass, cup = (Box(*(corner[: self.dimension] for corner in inside)).contains(x) for inside in (_GLASS, _CUP))
        return float(glass.float().mean()), float((~glass & ~cup).float().mean())

    def loss(self, generator: torch.Generator) -> Tensor:
        path = self.pour()
        poured, spilled = self.shares(path)
        self.miss = abs(poured - self.share) + spilled
        along = path.x[:, 0, :, 0]
        is_falling = (path.x[:, 0, :, 1] > _GLASS[1][1]).cummin(0).values  # what it does in the glass is chaos
        beyond_lip = torch.sigmoid((along - path.tool_x[:, 0, :, 0] - 0.08) / 0.04)
        smooth = torch.where(is_falling, beyond_lip, 0).mean()
        astray = softplus((along - (_GLASS[0][0] + _GLASS[1][0]) / 2).abs() - 0.17, beta=50)
        at_rim = is_falling[:-1] & ~is_falling[1:]
        guide = (poured + spilled - self.share) * smooth + spilled * (astray[:-1] * at_rim).sum(0).mean()
        return guide - guide.detach() + self.miss

    def is_solved(self) -> bool:
        return self.miss < _TOLERANCE / 6

    def measure(self) -> experiment.Metrics:
        poured, spilled = self.shares(self.pour())
        return {"poured": poured, "spilled": spilled, "particles": len(self.sim.part)}

    def verdict(self, before: experiment.Metrics, after: experiment.Metrics) -> tuple[bool, str]:
        return abs(after["poured"] - self.share) <= _TOLERANCE, (
            f"Poured {after['poured']:.1%} (target: {self.share:.1%}, within {100 * _TOLERANCE:g} points), "
            f"and spilled {after['spilled']:.1%}."
        )

    def save(self, folder: Path) -> None:
        run_folder.write_trajectory(folder, self.sim.dt * _EVERY, x=self.pour().x[:, 0])

    def picture(self) -> Image:
        return panels.in_a_row(*list(film.frames(self.sim, self.pour(), most=4))[1:])

    def frames(self) -> Iterator[Image]:
        return film.frames(self.sim, self.pour())


if __name__ == "__main__":
    cli.run_script(Pour)
