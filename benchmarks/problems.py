"""The sizes and inputs that every implementation of a workload shares."""

import numpy as np
from numpy.typing import NDArray

WAVE_SIZE, WAVE_STEPS, WAVE_COURANT = 256, 256, 3**-0.5
WALKER_STEPS, WALKER_LAYERS = 682, ((32, 92), (46, 32))


def wave_start() -> NDArray[np.float32]:
    return np.random.default_rng(0).standard_normal((WAVE_SIZE, WAVE_SIZE), dtype=np.float32)


def walker_inputs(batch: int) -> tuple[list[NDArray[np.float32]], NDArray[np.float32]]:
    """The network's weights, and how far each environment's robot starts from its place in the scene."""
    random = np.random.default_rng(0)
    weights = [random.normal(0, 0.1, shape).astype(np.float32) for shape in WALKER_LAYERS]
    return weights, random.uniform(0, 0.01, (batch, 1, 2)).astype(np.float32)
