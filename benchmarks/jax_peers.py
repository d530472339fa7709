"""The workloads in JAX: float32, `jit` around `scan`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import problems
from benchmarks.measure import Job
from difflab.simulators import MassSpring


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


def walker(batch: int = 1) -> Job:
    """The same body, network and steps. It has the cheapest contact: semi-implicit Euler, stopped at the ground."""
    robot, (weights, shifts) = MassSpring.from_scene("walker"), problems.walker_inputs(batch)
    p = {name: value[0].numpy() for name, value in robot.parameter_values().items()}
    (a, b), dt = robot.springs.numpy().T, robot.dt

    def distance(weights: Any, start: Any) -> Any:
        def step(state: Any, t: Any) -> Any:
            x, v = state
            centre = x.mean(0)
            clock = jnp.sin(10 * dt * t + 0.2 * np.pi * jnp.arange(10))
            body = 0.05 * jnp.concatenate([x - centre, v], 1).ravel()
            seen = jnp.concatenate([clock, body, jnp.array([0.9, 0.2]) - centre])
            rest_length = p["rest_length"] * (1 + p["actuation"] * jnp.tanh(weights[1] @ jnp.tanh(weights[0] @ seen)))
            span = x[a] - x[b]
            pull = (dt * p["stiffness"] * (1 - rest_length / jnp.linalg.norm(span, axis=1)))[:, None] * span
            v = (np.exp(-p["damping"] * dt) * v + p["gravity"] * dt).at[a].add(-pull).at[b].add(pull)
            hit = (x[:, 1] + dt * v[:, 1] < p["ground"]) & (v[:, 1] < -1e-4)
            flight = jnp.where(hit, (p["ground"] - x[:, 1]) / jnp.where(hit, v[:, 1], 1), dt)
            return (x + flight[:, None] * v, jnp.where(hit[:, None], 0, v)), None

        (x, _), _ = jax.lax.scan(step, (start, 0 * start), jnp.arange(problems.WALKER_STEPS))
        return (x - start)[:, 0].mean()

    starts = jnp.asarray(robot.default_x.numpy() + shifts)
    return _job(lambda given: -jax.vmap(functools.partial(distance, given))(starts).mean(), jax.device_put(weights))


JAX: dict[str, Callable[[], Job]] = {"wave": wave, "walker": walker, "walker-64": functools.partial(walker, 64)}
OTHER_SCHEME = ("walker", "walker-64")  # as much work, but not the same numbers
