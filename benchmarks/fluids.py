"""`python -m benchmarks.fluids`: `Fluid` beside PhiFlow, and how its time grows with the cells.

A stream carries a buoyant puff past a ball, and leaves by an open side. The job is a loss on the last state, and its
gradient to the first density, in float32. PhiFlow takes its usual step: one projection, where `Fluid` takes three.
"""

import importlib
import math
import statistics
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

import difflab as dl
from benchmarks import measure
from difflab.simulators import Fluid

_STEPS, _PAIRS = 10, 5
_SPEED, _VISCOSITY, _BUOYANCY, _TOLERANCE = 0.3, 0.02, 0.005, 1e-5
_OUR_TOLERANCE = 1e-6  # which is of another measure, and leaves about as little divergence
_RACES = (128, 128), (48, 48, 48)
_GROWTHS = ((40, 40), (128, 128), (405, 405), (1280, 1280)), ((22, 22, 22), (48, 48, 48), (104, 104, 104))
_BALL, _PUFF, _RADIUS = 0.5, 0.25, 0.125  # along the stream and as a size, over the side

Shape = tuple[int, ...]


def _within(shape: Shape, along: float, radius: float = _RADIUS) -> Tensor:
    places = torch.cartesian_prod(*((torch.arange(side) + 0.5) / side for side in shape)).view(*shape, -1)
    return (places - torch.tensor([0.5] * (len(shape) - 1) + [along])).square().sum(-1) < radius**2


def _ours(shape: Shape, checkpoint: int | Literal["auto"] = "auto") -> tuple[measure.Job, Callable[[], Tensor]]:
    """The job, and the last state's divergence."""
    stream, names = (
        [0.0] * (len(shape) - 1) + [_SPEED],
        ["left", "top", "bottom", "front", "back"][: 2 * len(shape) - 1],
    )
    fluid = Fluid(
        shape,
        viscosity=_VISCOSITY,
        buoyancy=_BUOYANCY,
        boundary={**dict.fromkeys(names, "no-slip"), "left": "inflow", "right": "open"},
        wall_velocity=dict.fromkeys(names, stream),
        solid=_within(shape, _BALL),
        tolerance=_OUR_TOLERANCE,
        substeps=1,
    )
    density, velocity = _within(shape, _PUFF).float().requires_grad_(), torch.tensor(stream).expand(*shape, -1)

    def last() -> dl.State:
        start = fluid.initial_state(velocity=velocity, density=density)
        return dl.rollout(fluid, start, _STEPS, every=_STEPS, checkpoint=checkpoint)[-1]

    def loss() -> Tensor:
        state = last()
        return torch.as_tensor(state.velocity.square().sum() + state.density.square().sum()) / 2

    def divergence() -> Tensor:
        faces = last().velocity[0].detach()
        return torch.stack([faces[..., a].roll(-1, a) - faces[..., a] for a in range(len(shape))]).sum(0)

    return measure.GradientJob(loss, [density]), divergence


def gradient_job(shape: Shape) -> measure.Job:
    return _ours(shape)[0]


def _phiflow(shape: Shape, backend: str) -> tuple[measure.Job, Callable[[], Tensor]]:
    phi: Any = importlib.import_module(f"phi.{backend}.flow")
    phi.backend.set_global_default_backend(backend)
    side, axes = shape[0], "zyx"[-len(shape) :]
    sizes, stream = dict.fromkeys(axes, side), phi.vec(**{axis: _SPEED * (axis == "x") for axis in axes})
    ball = phi.Obstacle(phi.Sphere(**dict.fromkeys(axes, side / 2), radius=_RADIUS * side))
    sides = {**dict.fromkeys(axes[:-1], stream), "x-": stream, "x+": phi.ZERO_GRADIENT}
    up = phi.vec(**{axis: -_BUOYANCY * (axis == "y") for axis in axes})

    def loss(density: Any) -> Any:
        velocity, pressure = phi.StaggeredGrid(stream, sides, phi.Box(**sizes), **sizes), None
        for _ in range(_STEPS):
            density = phi.advect.mac_cormack(density, velocity, 1.0)
            velocity = phi.diffuse.explicit(phi.advect.semi_lagrangian(velocity, velocity, 1.0), _VISCOSITY, 1.0)
            velocity = velocity.with_values(velocity.values + phi.resample(density * up, to=velocity).values)
            solve = phi.Solve("CG", _TOLERANCE, 0, x0=pressure, max_iterations=2000)
            velocity, pressure = phi.fluid.make_incompressible(velocity, ball, solve)
        return phi.field.l2_loss(velocity) + phi.field.l2_loss(density), phi.field.divergence(velocity).values

    values = phi.tensor(_within(shape, _PUFF).float().numpy(), phi.spatial(*axes))
    puff, gradient = (
        phi.CenteredGrid(values, 0, phi.Box(**sizes)),
        phi.field.functional_gradient(loss, wrt="density", get_output=True),
    )
    gradient = phi.jit_compile(gradient) if backend == "jax" else gradient  # with torch, it cannot trace a gradient

    def job() -> measure.Result:
        (value, _), found = gradient(puff)
        return [value.numpy(), found.values.numpy(tuple(axes))]

    return job, lambda: torch.tensor(gradient(puff)[0][1].numpy(tuple(axes)))


def _widen_indices() -> None:
    """PhiML 1.16 numbers a sparse matrix's entries in 32 bits, which overflow past 46,000 cells."""
    backend: Any = importlib.import_module("phiml.backend").NUMPY
    narrow = backend.ravel_multi_index

    def wide(index: Any, shape: Shape, *rest: Any, **more: Any) -> Any:
        return narrow(index.astype(np.int64) if math.prod(map(int, shape)) >= 2**31 else index, shape, *rest, **more)

    backend.ravel_multi_index = wide


def _race(shape: Shape, backend: str) -> str:
    jobs = _ours(shape), _phiflow(shape, backend)
    is_counted = ~_within(shape, _BALL, _RADIUS + 2 / shape[0])[(slice(-1),) * len(shape)]
    try:
        left = [float(found()[(slice(-1),) * len(shape)][is_counted].square().mean().sqrt()) for _, found in jobs]
    except importlib.import_module("phiml.math").ConvergenceException:
        return "its solve does not converge."
    losses = [job()[0] for job, _ in jobs]
    ours, theirs, ratio = measure.race(jobs[0][0], jobs[1][0], _PAIRS)
    return (
        f"{1e3 * ours / _STEPS:.1f} ms a step against {1e3 * theirs / _STEPS:.0f}, so {ratio:.1f} times as fast. "
        f"Divergence left: {left[0]:.0e} against {left[1]:.0e}. Losses: {losses[0]:.1f} and {losses[1]:.1f}."
    )


def _growth(shapes: Sequence[Shape], checkpoint: int | Literal["auto"]) -> None:
    """By default only the large grids are computed twice, for want of memory. With a checkpoint each step, all are."""
    last = None
    for shape in shapes:
        (job := _ours(shape, checkpoint)[0])()
        seconds = statistics.median(measure.seconds(job) for _ in range(_PAIRS))
        growth = f", {seconds / last:.1f} times the last" if last else ""
        print(f"{shape}, checkpoint={checkpoint}: {1e3 * seconds / _STEPS:.2f} ms a step{growth}.", flush=True)
        last = seconds


def main() -> None:
    for shapes in _GROWTHS:
        _growth(shapes, "auto")
        _growth(shapes, 1)
    warnings.simplefilter("ignore")
    _widen_indices()
    for backend in ("jax", "torch"):
        for shape in _RACES:
            print(f"{shape}, PhiFlow on {backend}: {_race(shape, backend)}", flush=True)


if __name__ == "__main__":
    main()
