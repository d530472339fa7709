"""The sizes and inputs that every implementation of a workload shares."""

import numpy as np
from numpy.typing import NDArray

WAVE_SIZE, WAVE_STEPS, WAVE_COURANT = 256, 256, 3**-0.5
WALKER_BATCH, WALKER_STEPS, WALKER_LAYERS = 64, 682, ((32, 92), (46, 32))
SMOKE_SIZE, SMOKE_STEPS, SMOKE_SWEEPS = 110, 100, 6
SOFT_GRID, SOFT_STEPS, SOFT_DT, SOFT_LAME, SOFT_GRAVITY, SOFT_STRENGTH = 128, 1024, 1e-3, 10.0, 3.8, 4.0
CLOTH_SIDE, CLOTH_BATCH, CLOTH_STEPS, CLOTH_DT, CLOTH_SUBSTEPS = 8, 64, 150, 0.02, 4


def factors(times: int) -> NDArray[np.float32]:
    """Scale the input of each copy of a workload, so that no compiler can share their work."""
    return np.linspace(1, 0.5, times, dtype=np.float32)


def wave_start() -> NDArray[np.float32]:
    return np.random.default_rng(0).standard_normal((WAVE_SIZE, WAVE_SIZE), dtype=np.float32)


def walker_inputs(batch: int) -> tuple[list[NDArray[np.float32]], NDArray[np.float32]]:
    """The network's weights, and how far each environment's robot starts from its place in the scene."""
    random = np.random.default_rng(0)
    weights = [random.normal(0, 0.1, shape).astype(np.float32) for shape in WALKER_LAYERS]
    return weights, random.uniform(0, 0.01, (batch, 1, 2)).astype(np.float32)


def smoke_inputs() -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """The first velocity and density."""
    random, shape = np.random.default_rng(0), (SMOKE_SIZE, SMOKE_SIZE)
    return 0.3 * random.standard_normal((*shape, 2), dtype=np.float32), random.random(shape, dtype=np.float32)


def soft_body() -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """A slab on two legs of two muscles each: 2,976 particles, and each one's muscle or -1."""
    blocks = [((0.1, 0.13), (0.3, 0.1))] + [((x, 0.03), (0.05, 0.1)) for x in (0.1, 0.15, 0.3, 0.35)]
    bodies = []
    for corner, size in blocks:
        counts = 2 * (np.array(size) * SOFT_GRID).astype(int)
        bodies.append(corner + (np.indices(counts).reshape(2, -1).T + 0.5) / counts * size)
    return np.concatenate(bodies).astype(np.float32), np.repeat(np.arange(-1, 4), [len(body) for body in bodies])


def soft_actions() -> NDArray[np.float32]:
    actions: NDArray[np.float32] = np.tanh(0.3 * np.sin(0.02 * np.arange(SOFT_STEPS)[:, None] + np.arange(4)))
    return actions.astype(np.float32)


def cloth_body() -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """The tutorial's cloth: its points, and the threads between neighbours."""
    rows, columns = np.indices((CLOTH_SIDE, CLOTH_SIDE)).reshape(2, -1) / (CLOTH_SIDE - 1)
    points = np.stack([columns, 1 - rows, 0 * rows], 1).astype(np.float32)
    return points, np.argwhere(np.triu(np.linalg.norm(points[:, None] - points, axis=2) < 1.5 / (CLOTH_SIDE - 1), 1))


def cloth_actions() -> NDArray[np.float32]:
    phases = 0.1 * np.arange(CLOTH_STEPS)[:, None, None] + np.arange(CLOTH_BATCH)[:, None]
    actions: NDArray[np.float32] = 0.2 * np.sin(phases).astype(np.float32)
    return actions
