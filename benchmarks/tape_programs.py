"""Three programs after the DiffTaichi paper's billiards, wave and volume renderer, written for `dl.Tape`.

Their `ti.func`s take tensors or fields, so `taichi_peers.py` runs the same equations on Taichi's own tape.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

import difflab as dl
from difflab.language import Array, Lanes, Static, Value, func, kernel, ti

BALLS, BILLIARD_STEPS, RADIUS, ELASTICITY, DT, GOAL = 11, 1024, 0.03, 0.8, 0.003, (0.9, 0.75)
CELLS, WAVE_STEPS, COURANT_SQUARED, DAMPING = 256, 256, 0.3, 0.002
VOXELS, PIXELS, VIEWS, SAMPLES, SAMPLE_SPACING = 128, 256, 7, 100, 0.02


@func
def add_impact(t: Value, i: Value, j: Value, x: Static, v: Static, impulse: Static, shift: Static) -> None:
    """What ball `j` does to ball `i` in step `t`. The shift takes back the impulse's effect before the impact."""
    approach = v[t, i] - v[t, j]
    offset = x[t, i] - x[t, j] + DT * approach
    if i != j and offset.norm_sqr() < (2 * RADIUS) ** 2:
        distance = offset.norm()
        normal = offset / distance
        speed = normal.dot(approach)
        if speed < 0:
            kick = -0.5 * (1 + ELASTICITY) * speed * normal
            time_in_contact = (distance - 2 * RADIUS) / ti.min(speed, -1e-3)
            impulse[t, i] += kick
            shift[t, i] += ti.min(time_in_contact - DT, 0) * kick


@func
def move_ball(t: Value, i: Value, x: Static, v: Static, impulse: Static, shift: Static) -> None:
    v[t + 1, i] = v[t, i] + impulse[t, i]
    x[t + 1, i] = x[t, i] + DT * v[t + 1, i] + shift[t, i]


@kernel
def collide(t: int, x: Lanes, v: Lanes, impulse: Lanes, shift: Lanes) -> None:
    for i in range(BALLS):
        for j in range(BALLS):
            add_impact(t, i, j, x, v, impulse, shift)


@kernel
def advance(t: int, x: Lanes, v: Lanes, impulse: Lanes, shift: Lanes) -> None:
    for i in range(BALLS):
        move_ball(t, i, x, v, impulse, shift)


def rack() -> Tensor:
    """The positions of all balls but the first."""
    rows = [(row, place) for row in range(4) for place in range(row + 1)]
    return torch.tensor([[0.5 + 2.1 * RADIUS * row, 0.5 + 2.1 * RADIUS * (place - 0.35 * row)] for row, place in rows])


def billiards(cue: Tensor, steps: int = BILLIARD_STEPS) -> Tensor:
    """The last ball's squared distance from its goal. `cue` has the first ball's position and velocity."""
    x, v, impulse, shift = (cue.new_zeros(steps + 1, BALLS, 2) for _ in range(4))
    x[0, 1:] = rack()
    x[0, 0], v[0, 0] = cue
    with dl.Tape():
        for t in range(steps):
            collide(t, x, v, impulse, shift)
            advance(t, x, v, impulse, shift)
    return (x[-1, -1] - cue.new_tensor(GOAL)).square().sum()


@func
def laplacian(height: Static, t: Value, i: Value, j: Value) -> Value:
    around = height[t, i - 1, j] + height[t, i + 1, j] + height[t, i, j - 1] + height[t, i, j + 1]
    return around - 4 * height[t, i, j]


@func
def propagate_cell(t: Value, i: Value, j: Value, height: Static) -> None:
    now, before = laplacian(height, t - 1, i, j), laplacian(height, t - 2, i, j)
    coasting = 2 * height[t - 1, i, j] - height[t - 2, i, j]
    height[t, i, j] = coasting + COURANT_SQUARED * now + DAMPING * (now - before)


@kernel
def propagate(t: int, height: Array) -> None:
    for i in range(1, height.shape[1] - 1):
        for j in range(1, height.shape[2] - 1):
            propagate_cell(t, i, j, height)


@kernel
def add_height_error(t: int, height: Array, target: Array, loss: Array) -> None:
    for i, j in target:
        loss[None] += (height[t, i, j] - target[i, j]) ** 2 / (target.shape[0] * target.shape[1])


def ripples(cells: int, frequency: float) -> Tensor:
    axis = torch.linspace(0, math.pi, cells)
    return torch.outer((frequency * axis).sin(), ((frequency + 1) * axis).sin())


def wave(start: Tensor, steps: int = WAVE_STEPS) -> Tensor:
    """The mean squared difference of the last surface from a pattern."""
    height, loss = start.new_zeros(steps, *start.shape), start.new_zeros(())
    height[:2] = start
    with dl.Tape():
        for t in range(2, steps):
            propagate(t, height)
        add_height_error(steps - 1, height, ripples(len(start), 3).to(start.dtype), loss)
    return loss


@func
def add_sample(
    view: Value, angle: Value, row: Value, column: Value, sample: Value, density: Static, images: Static
) -> None:
    """The camera circles the unit cube, which the grid fills, and looks at its centre."""
    pixels, voxels = images.shape[1], density.shape[0]
    ray = ti.Vector([(2 * column + 1) / pixels - 1, (2 * row + 1) / pixels - 1, -1]).normalized()
    local = ti.Vector([0, 0, 1]) + (sample + 1) * SAMPLE_SPACING * ray
    cos, sin = ti.cos(angle), ti.sin(angle)
    point = ti.Vector([cos * local.x + sin * local.z, local.y, cos * local.z - sin * local.x]) + 0.5
    if point.min() >= 0 and point.max() < 1:
        voxel = ti.min(int(point * voxels), voxels - 1)
        images[view, row, column] += SAMPLE_SPACING * density[voxel.z, voxel.y, voxel.x]


@kernel
def march(view: int, angle: float, samples: int, density: Array, images: Array) -> None:
    for row, column in ti.ndrange(images.shape[1], images.shape[2]):
        for sample in range(samples):
            add_sample(view, angle, row, column, sample, density, images)


@kernel
def add_image_error(view: int, images: Array, target: Array, loss: Array) -> None:
    for i, j in target:
        loss[None] += (images[view, i, j] - target[i, j]) ** 2 / (target.shape[0] * target.shape[1])


def view_angle(view: int) -> float:
    return math.pi * (view / VIEWS - 0.5) + 0.01


def volume(density: Tensor, pixels: int = PIXELS) -> Tensor:
    """The mean squared difference of each view from a pattern, summed."""
    images, loss = density.new_zeros(VIEWS, pixels, pixels), density.new_zeros(())
    target = ripples(pixels, 1).to(density.dtype)
    with dl.Tape():
        for view in range(VIEWS):
            march(view, view_angle(view), SAMPLES, density, images)
            add_image_error(view, images, target, loss)
    return loss


def cloud(voxels: int) -> Tensor:
    return ripples(voxels, 1).square() * torch.linspace(0.5, 1.5, voxels)[:, None, None]


class Program(NamedTuple):
    loss: Callable[[Tensor], Tensor]
    start: Callable[[], Tensor]


PROGRAMS = {
    "billiards": Program(billiards, lambda: torch.tensor([[0.1, 0.5], [0.3, 0.004]])),
    "wave": Program(wave, lambda: ripples(CELLS, 5)),
    "volume": Program(volume, lambda: cloud(VOXELS)),
}
