"""The workloads in JAX: float32, `jit` around `scan`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from benchmarks import problems
from benchmarks.measure import Job
from difflab.simulators import MassSpring
from difflab.simulators.mpm import packing


def device_of(platform: str, index: int) -> Any:
    """None, if JAX has no such platform."""
    try:
        return jax.devices(platform)[index]
    except RuntimeError:
        return None


def _job(loss: Callable[[Any], Any], argument: Any, times: int = 1) -> Job:
    def of_copies(given: Any) -> Any:
        return jax.vmap(lambda factor: loss(factor * given))(problems.factors(times)).mean()

    compiled = jax.jit(jax.value_and_grad(loss if times == 1 else of_copies))
    return lambda: [np.asarray(leaf) for leaf in jax.tree.leaves(compiled(argument))]


def wave(times: int = 1) -> Job:
    def pull(now: Any) -> Any:
        p = jnp.pad(now, 1)
        return problems.WAVE_COURANT**2 * (p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2] - 4 * now)

    def step(heights: Any, _: None) -> Any:
        before, now = heights
        return (now, 2 * now - before + pull(now)), None

    def loss(height: Any) -> Any:
        (_, last), _ = jax.lax.scan(step, (height + pull(height) / 2, height), length=problems.WAVE_STEPS)
        return (last**2).mean()

    return _job(loss, jnp.asarray(problems.wave_start()), times)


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


def smoke(sweeps: int | None = problems.SMOKE_SWEEPS, times: int = 1) -> Job:
    """The same scheme. Recomputing each step in the backward pass is JAX's faster choice.

    This smoke moves less than a cell in a step. The peer relies on that, to carry it in one pass with no scatter.
    """
    size, (velocity, density) = problems.SMOKE_SIZE, problems.smoke_inputs()
    rows, columns = jnp.indices((size, size))
    eigenvalues = 4 * (jnp.sin(jnp.pi * jnp.indices((size, size // 2 + 1)) / size) ** 2).sum(0)
    response = jnp.where(eigenvalues > 0, -1 / eigenvalues, 0)

    def advect(field: Any, u: Any, v: Any) -> Any:
        x, y = rows - u, columns - v
        s, t = x - jnp.floor(x), y - jnp.floor(y)
        i, j = jnp.floor(x).astype(int) % size, jnp.floor(y).astype(int) % size
        k, m = (i + 1) % size, (j + 1) % size
        return (1 - s) * ((1 - t) * field[i, j] + t * field[i, m]) + s * ((1 - t) * field[k, j] + t * field[k, m])

    def on_other_faces(component: Any, axis: int) -> Any:
        pairs = component + jnp.roll(component, -1, axis)
        return (pairs + jnp.roll(pairs, 1, 1 - axis)) / 4

    def solve(divergence: Any) -> Any:
        def sweep(_: int, p: Any) -> Any:
            return (sum(jnp.roll(p, shift, axis) for shift in (1, -1) for axis in (0, 1)) - divergence) / 4

        if sweeps is None:
            return jnp.fft.irfft2(jnp.fft.rfft2(divergence) * response, divergence.shape)
        return jax.lax.fori_loop(0, sweeps, sweep, 0 * divergence)

    def overlaps(lower: Any, axis: int) -> dict[int, Any]:
        upper = jnp.roll(lower, -1, axis)
        return {-1: jax.nn.relu(-lower), 0: 1 - jax.nn.relu(lower) - jax.nn.relu(-upper), 1: jax.nn.relu(upper)}

    def carry(smoke: Any, u: Any, v: Any) -> Any:
        origin, destination = overlaps(-v, 1), overlaps(u, 0)
        mass = sum(length * jnp.roll(smoke, -offset, 1) for offset, length in origin.items())
        spread = mass / sum(destination.values())
        return sum(jnp.roll(length * spread, offset, 0) for offset, length in destination.items())

    def step(state: Any, _: None) -> Any:
        u, v, smoke = state
        u, v = advect(u, u, on_other_faces(v, 1)), advect(v, on_other_faces(u, 0), v)
        pressure = solve(jnp.roll(u, -1, 0) - u + jnp.roll(v, -1, 1) - v)
        u, v = u - pressure + jnp.roll(pressure, 1, 0), v - pressure + jnp.roll(pressure, 1, 1)
        return (u, v, carry(smoke, u, v)), None

    def loss(first: Any) -> Any:
        start = first[..., 0], first[..., 1], density
        (*_, last), _ = jax.lax.scan(jax.checkpoint(step), start, length=problems.SMOKE_STEPS)
        return ((last - density) ** 2).mean()

    return _job(loss, jnp.asarray(velocity), times)


def soft(times: int = 1) -> Job:
    """The same scheme on a dense grid. Recomputing each step in the backward pass is JAX's faster choice."""
    (particles, muscle), grid, dt = problems.soft_body(), problems.SOFT_GRID, problems.SOFT_DT
    n, eye, offsets = len(particles), jnp.eye(2), np.indices((3, 3)).reshape(2, -1).T
    size = packing.volumes(torch.from_numpy(particles), grid).numpy()[:, None, None] * (2 * grid) ** 2
    is_floor = np.arange(grid * grid) % grid < 3

    def product(a: Any, b: Any) -> Any:  # faster than matmul for 2 x 2
        return (a[..., None] * b[:, None]).sum(2)

    def step(state: Any, action: Any) -> Any:
        x, v, C, F = state
        base = (x * grid - 0.5).astype(int)
        f = x * grid - base
        w = jnp.stack([(1.5 - f) ** 2 / 2, 0.75 - (f - 1) ** 2, (f - 0.5) ** 2 / 2], 1)
        weight, arm = (w[:, :, None, 0] * w[:, None, :, 1]).reshape(n, 9, 1), offsets - f[:, None]
        node = (base[:, 0] * grid + base[:, 1])[:, None] + offsets @ [grid, 1]

        F = product(eye + dt * C, F)
        J = F[:, 0, 0] * F[:, 1, 1] - F[:, 0, 1] * F[:, 1, 0]
        c, s = F[:, 0, 0] + F[:, 1, 1], F[:, 1, 0] - F[:, 0, 1]
        R = (jnp.stack([c, -s, s, c], 1) * jax.lax.rsqrt(c * c + s * s)[:, None]).reshape(n, 2, 2)
        stress = problems.SOFT_LAME * (2 * product(F - R, F.mT) + eye * ((J - 1) * J)[:, None, None])
        tension = problems.SOFT_STRENGTH * jnp.append(action, 0)[muscle]
        stress += tension[:, None, None] * F[:, :, None, 1] * F[:, None, :, 1]
        affine = (C - 4 * dt * grid**2 * stress) / grid

        momentum = v[:, None] + affine[:, None, :, 0] * arm[..., :1] + affine[:, None, :, 1] * arm[..., 1:]
        held = size * jnp.concatenate([momentum, jnp.ones((n, 9, 1))], 2)
        nodes = jnp.zeros((grid * grid, 3)).at[node].add(weight * held)
        u = nodes[:, :2] / (nodes[:, 2:] + 1e-10) + jnp.array([0, -problems.SOFT_GRAVITY * dt])
        share = weight * jnp.where((is_floor & (u[:, 1] < 0))[:, None], 0, u)[node]
        v = share.sum(1)
        return (x + dt * v, v, 4 * grid * (share[..., None] * arm[:, :, None]).sum(1), F), None

    def loss(actions: Any) -> Any:
        start = jnp.asarray(particles), jnp.zeros((n, 2)), jnp.zeros((n, 2, 2)), jnp.tile(eye, (n, 1, 1))
        (x, *_), _ = jax.lax.scan(jax.checkpoint(step), start, actions)
        return (particles - x)[:, 0].mean()

    return _job(loss, jnp.asarray(problems.soft_actions()), times)


def cloth(times: int = 1) -> Job:
    """The tutorial's cloth in a wind of 0.5, four substeps a step; gradient to the actions."""
    (points, threads), n, dt = problems.cloth_body(), problems.CLOTH_SIDE, problems.CLOTH_DT / problems.CLOTH_SUBSTEPS
    a, b = threads.T
    length = np.linalg.norm(points[a] - points[b], axis=1)[:, None]

    def substep(state: Any, given: Any) -> Any:
        (x, v), (action, time) = state, given
        span = x[b] - x[a]
        pull = 2000 * (1 - length / jnp.linalg.norm(span, axis=1, keepdims=True)) * span
        grid, speed = x.reshape(n, n, 3), v.reshape(n, n, 3)
        normal = jnp.cross(grid[1:, 1:] - grid[:-1, :-1], grid[1:, :-1] - grid[:-1, 1:])
        normal /= jnp.linalg.norm(normal, axis=2, keepdims=True)
        air = jnp.array([0, 0, 0.5]) * (1 + jnp.sin(2 * time) / 2) - speed[1:, :-1]
        press = 3 / 4 * (air * normal).sum(2, keepdims=True) * normal
        corners = [jnp.pad(press, [(i, 1 - i), (j, 1 - j), (0, 0)]) for i in (0, 1) for j in (0, 1)]
        force = sum(corners[1:], corners[0]).reshape(-1, 3)
        v = np.exp(-dt) * v + dt * (force.at[a].add(pull).at[b].add(-pull) + jnp.array([0, -9.8, 0]))
        v = v.at[:n].set(jnp.array([0, 0, 2]) * action)
        return (x + dt * v, v), None

    def sway(actions: Any) -> Any:
        given = jnp.repeat(actions, 4, 0), dt * jnp.arange(4 * len(actions))
        (x, _), _ = jax.lax.scan(substep, (jnp.asarray(points), jnp.zeros_like(points)), given)
        return (x[-n:, 2] ** 2).mean()

    return _job(lambda actions: jax.vmap(sway, 1)(actions).mean(), jnp.asarray(problems.cloth_actions()), times)


JAX: dict[str, Callable[..., Job]] = {
    "wave": wave,
    "walker": walker,
    "walker-64": functools.partial(walker, batch=problems.WALKER_BATCH),
    "smoke": smoke,
    "smoke-exact": functools.partial(smoke, sweeps=None),
    "soft": soft,
    "cloth-64": cloth,
}
# Peers that give other numbers.
OTHER_SCHEME = {
    **dict.fromkeys(("walker", "walker-64"), "its contact is simpler"),
    "walker-untraceable": "it has no physics",
    **dict.fromkeys(("tools", "tools-3d"), "nothing presses it"),
}
