"""The sizes and inputs that every implementation of a workload shares."""

import numpy as np
from numpy.typing import NDArray

WAVE_SIZE, WAVE_STEPS, WAVE_COURANT = 256, 256, 3**-0.5


def wave_start() -> NDArray[np.float32]:
    return np.random.default_rng(0).standard_normal((WAVE_SIZE, WAVE_SIZE), dtype=np.float32)
