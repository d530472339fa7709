"""The workloads in JAX: float32, `jit` around `scan`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import problems
from benchmarks.measure import Job


def _job(loss: Callable[[Any], Any], argument: Any) -> Job:
    compiled = jax.jit(jax.value_and_grad(loss))
    return lambda: [np.asarray(leaf) for leaf in jax.tree.leaves(compiled(argument))]


def wave() -> Job:
    def pull(now: Any) -> Any:
        p = jnp.pad(now, 1)
        return problems.WAVE_COURANT**2 * (p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2] - 4 * now)

    def step(heights: Any, _: None) -> Any:
        before, now = heights
        return (now, 2 * now - before + pull(now)), None

    def loss(height: Any) -> Any:
        (_, last), _ = jax.lax.scan(step, (height + pull(height) / 2, height), length=problems.WAVE_STEPS)
        return (last**2).mean()

    return _job(loss, jnp.asarray(problems.wave_start()))


JAX: dict[str, Callable[[], Job]] = {"wave": wave}
