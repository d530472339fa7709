"""The programs of `tape_programs.py` on Taichi's own tape, with global fields, which it launches fastest.

Starting Taichi changes the floating-point mode, so `serve` needs a process of its own.
"""

# Taichi fails on a kernel that is annotated `-> None`.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch

from benchmarks import tape_programs as ours
from benchmarks.measure import Job, Result, seconds
from difflab.language import ti


def serve(name: str, connection: Connection) -> None:
    """Send the result of one run, and then the seconds of another for each true value that arrives."""
    ti.init(arch=ti.cpu, cpu_max_num_threads=torch.get_num_threads(), log_level=ti.ERROR)
    job = {"billiards": _billiards, "wave": _wave, "volume": _volume}[name]()
    connection.send(job())
    while connection.recv():
        connection.send(seconds(job))


def _field(*shape: int) -> Any:
    return ti.field(float, shape, needs_grad=True)


def _job(name: str, start: Any, loss: Any, summed: list[Any], forward: Callable[[], None]) -> Job:
    """`summed` are the fields that the kernels add to."""
    start.from_numpy(ours.PROGRAMS[name].start().numpy())

    def run() -> Result:
        for field in summed:
            field.fill(0)
        with ti.ad.Tape(loss):
            forward()
        return [np.array(loss[None]), start.grad.to_numpy()]

    return run


def _billiards() -> Job:
    shape = ours.BILLIARD_STEPS + 1, ours.BALLS
    x, v, impulse, shift = (ti.Vector.field(2, float, shape, needs_grad=True) for _ in range(4))
    cue, loss = ti.Vector.field(2, float, 2, needs_grad=True), _field()
    for ball, position in enumerate(ours.rack().tolist(), 1):
        x[0, ball] = position

    @ti.kernel
    def strike():
        x[0, 0] = cue[0]
        v[0, 0] = cue[1]

    @ti.kernel
    def collide(t: int):
        for i in range(ours.BALLS):
            for j in range(ours.BALLS):
                ours.add_impact(t, i, j, x, v, impulse, shift)

    @ti.kernel
    def advance(t: int):
        for i in range(ours.BALLS):
            ours.move_ball(t, i, x, v, impulse, shift)

    @ti.kernel
    def measure():
        loss[None] = (x[ours.BILLIARD_STEPS, ours.BALLS - 1] - ti.Vector(ours.GOAL)).norm_sqr()

    def forward() -> None:
        strike()
        for t in range(ours.BILLIARD_STEPS):
            collide(t)
            advance(t)
        measure()

    return _job("billiards", cue, loss, [impulse, shift], forward)


def _wave() -> Job:
    cells = ours.CELLS
    height, start, loss = _field(ours.WAVE_STEPS, cells, cells), _field(cells, cells), _field()
    target = ti.field(float, (cells, cells))
    target.from_numpy(ours.ripples(cells, 3).numpy())

    @ti.kernel
    def begin():
        for i, j in start:
            height[0, i, j] = start[i, j]
            height[1, i, j] = start[i, j]

    @ti.kernel
    def propagate(t: int):
        for i in range(1, cells - 1):
            for j in range(1, cells - 1):
                ours.propagate_cell(t, i, j, height)

    @ti.kernel
    def add_error(t: int):
        for i, j in target:
            loss[None] += (height[t, i, j] - target[i, j]) ** 2 / cells**2

    def forward() -> None:
        begin()
        for t in range(2, ours.WAVE_STEPS):
            propagate(t)
        add_error(ours.WAVE_STEPS - 1)

    return _job("wave", start, loss, [], forward)


def _volume() -> Job:
    pixels = ours.PIXELS
    density, images, loss = _field(*[ours.VOXELS] * 3), _field(ours.VIEWS, pixels, pixels), _field()
    target = ti.field(float, (pixels, pixels))
    target.from_numpy(ours.ripples(pixels, 1).numpy())

    @ti.kernel
    def march(view: int, angle: float, samples: int):
        for row, column in ti.ndrange(pixels, pixels):
            for sample in range(samples):
                ours.add_sample(view, angle, row, column, sample, density, images)

    @ti.kernel
    def add_error(view: int):
        for i, j in target:
            loss[None] += (images[view, i, j] - target[i, j]) ** 2 / pixels**2

    def forward() -> None:
        for view in range(ours.VIEWS):
            march(view, ours.view_angle(view), ours.SAMPLES)
            add_error(view)

    return _job("volume", density, loss, [images], forward)
