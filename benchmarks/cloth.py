"""The tutorial's cloth, as a user writes it: with every check on, and no thought for speed."""

import numpy as np
import torch

import difflab as dl
from benchmarks import problems
from difflab.language import ti

N = problems.CLOTH_SIDE


@dl.stage
def pull(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:  # Hooke's law, for thread k
    a, b = p.threads[k, 0], p.threads[k, 1]
    span = now.x[b] - now.x[a]
    force = p.stiffness * (1 - p.length[k] / dl.norm(span)) * span
    now.force[a] += force
    now.force[b] -= force


@dl.stage
def blow(
    now: dl.Frame, next: dl.Frame, p: dl.Frame, row: int, column: int
) -> None:  # the air presses on a square of cloth, along its normal
    i = row * N + column
    normal = (now.x[i + N + 1] - now.x[i]).cross(now.x[i + N] - now.x[i + 1]).normalized()
    air = now.wind[:] * (1 + ti.sin(2 * p.time) / 2) - now.v[i + N]
    for corner in ti.static((0, 1, N, N + 1)):
        now.force[i + corner] += p.drag / 4 * air.dot(normal) * normal


@dl.stage
def move(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int) -> None:
    v = ti.exp(-p.dt) * now.v[i] + p.dt * (now.force[i] + ti.Vector([0, -9.8, 0]))
    if i < N:
        v = ti.Vector([0, 0, 2 * p.action[0]])  # the action slides the rail
    next.v[i], next.x[i] = v, now.x[i] + p.dt * v


@dl.stage
def keep_wind(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    next.wind[:] = now.wind[:]


def simulator() -> dl.Simulator:
    points, threads = problems.cloth_body()
    length = np.linalg.norm(points[threads[:, 0]] - points[threads[:, 1]], axis=1)
    return dl.Simulator(
        state={"x": points, "v": 0 * points, "wind": [0.0, 0.0, 0.5]},
        scratch={"force": (N * N, 3)},
        parameters={"threads": torch.tensor(threads), "length": length, "stiffness": 2000.0, "drag": 3.0},
        stages=[pull.over(len(threads)), blow.over(N - 1, N - 1), move.over(N * N), keep_wind],
        action_size=1,
        dt=problems.CLOTH_DT,
        substeps=problems.CLOTH_SUBSTEPS,
    )
