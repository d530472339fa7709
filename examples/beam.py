"""Write an implicit integrator, for a finite-element cantilever, and find its stiffness from its tip's motion.

The beam is a row of corotational Euler-Bernoulli elements (Crisfield, 1991), clamped at the origin. Each node has a
pose q = (x, y, angle). A step of implicit Euler solves, for the pose at its end,

    M (q - q0 - dt v0) / dt^2 + f(q) - M g = 0,    f = sum over elements of B^T D s,

where s is an element's stretch and the bend at each of its ends, B = ds/dq, and D is its stiffness.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

import difflab as dl
from difflab import cli
from difflab.drawing import film
from difflab.experiments import experiment, fitting
from difflab.language import Value, func, ti

LENGTH, THICKNESS, DENSITY, GRAVITY, MODULUS = 1.0, 0.03, 1000.0, 9.81, 2.7e8  # SI units, for a metre of width
DT, STEPS = 0.008, 100  # an explicit step would have to be under 0.00007
TOLERANCE = 1e-6  # newtons; each node weighs about 18


@func
def element(now: dl.Frame, p: dl.Frame, k: Value) -> Value:
    """For the element that ends at node k: B for its first node and for its second, D, and s."""
    first, second = ti.select(k > 0, now.pose[ti.max(k - 1, 0)], 0), now.pose[k]
    chord = (second - first)[0:2]
    length, turn = chord.norm(), ti.atan2(chord.y, chord.x)
    along, across = chord / length, ti.Vector([chord.y, -chord.x]) / length**2
    by_first = ti.Matrix([[-along.x, -along.y, 0], [-across.x, -across.y, 1], [-across.x, -across.y, 0]])
    by_second = ti.Matrix([[along.x, along.y, 0], [across.x, across.y, 0], [across.x, across.y, 1]])
    area, moment = THICKNESS, THICKNESS**3 / 12
    stiffness = (
        p.modulus / p.spacing * ti.Matrix([[area, 0, 0], [0, 4 * moment, 2 * moment], [0, 2 * moment, 4 * moment]])
    )
    return by_first, by_second, stiffness, ti.Vector([length - p.spacing, first.z - turn, second.z - turn])


@func
def inertial_force(now: dl.Frame, p: dl.Frame, i: Value) -> Value:
    before = ti.Vector([now.x[i, 0], now.x[i, 1], now.angle[i]])
    return p.mass[i] * ((now.pose[i] - before - p.dt * now.v[i]) / p.dt**2 + ti.Vector([0, GRAVITY, 0]))


@func
def add_elastic_force(force: dl.Frame, now: dl.Frame, p: dl.Frame, k: Value) -> None:
    by_first, by_second, stiffness, strain = element(now, p, k)
    force[k] += by_second.transpose() @ (stiffness @ strain)
    if k > 0:
        force[k - 1] += by_first.transpose() @ (stiffness @ strain)


@dl.stage
def balance(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int) -> None:
    """The residual, which alone is differentiated."""
    now.imbalance[i] += inertial_force(now, p, i)
    add_elastic_force(now.imbalance, now, p, i)


@func
def factor(now: dl.Frame, p: dl.Frame) -> None:
    """Eliminate the residual's derivative, which is block tridiagonal, from the tip. `pivot` has the inverses."""
    outer = ti.Matrix.zero(float, 3, 3)  # what the nodes further out add to this one's block
    for turn in range(now.x.shape[0]):
        k = now.x.shape[0] - 1 - turn
        by_first, by_second, stiffness, strain = element(now, p, k)
        length, stress = p.spacing + strain[0], stiffness @ strain
        along, across = by_second[0, :], by_second[1, :]
        turning = along.outer_product(across) + across.outer_product(along)
        geometric = stress[0] * length * across.outer_product(across) - (stress[1] + stress[2]) / length * turning
        inertia = ti.Matrix.identity(float, 3) * p.mass[k].outer_product(ti.Vector([1, 1, 1])) / p.dt**2
        pivot = (outer + inertia + geometric + by_second.transpose() @ stiffness @ by_second).inverse()
        coupling = by_first.transpose() @ stiffness @ by_second - geometric
        outer = geometric + by_first.transpose() @ stiffness @ by_first - coupling @ pivot @ coupling.transpose()
        now.pivot[k], now.coupling[k] = pivot, coupling


@func
def substitute(now: dl.Frame, given: dl.Frame, found: dl.Frame) -> None:
    carried = ti.Vector.zero(float, 3)
    for turn in range(now.x.shape[0]):
        k = now.x.shape[0] - 1 - turn
        found[k] = now.pivot[k] @ (given[k] - carried)
        carried = now.coupling[k] @ found[k]
    for k in range(1, now.x.shape[0]):
        found[k] -= now.pivot[k] @ (now.coupling[k].transpose() @ found[k - 1])


@dl.bookkeeping
def newton(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    nodes = now.x.shape[0]
    for i in range(nodes):
        now.pose[i] = ti.Vector([now.x[i, 0], now.x[i, 1], now.angle[i]])
    for _ in range(p.iterations):
        worst = 0.0
        for i in range(nodes):
            now.excess[i] = inertial_force(now, p, i)
            add_elastic_force(now.excess, now, p, i)
        factor(now, p)
        substitute(now, now.excess, now.change)
        for i in range(nodes):
            now.pose[i] -= now.change[i]
            worst = ti.max(worst, abs(now.change[i]).max())
        if worst < 1e-14:
            break


@dl.bookkeeping
def reuse_factors(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    """The derivative is symmetric, so Newton's last factors serve the backward pass too."""
    substitute(now, now.right_side, now.solution)


@dl.stage
def advance(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int) -> None:
    pose = now.pose[i]
    next.x[i], next.angle[i] = pose[0:2], pose.z
    next.v[i] = (pose - ti.Vector([now.x[i, 0], now.x[i, 1], now.angle[i]])) / p.dt


class Beam(dl.Simulator):
    """Straight and level, and let go. Stiff forces need float64."""

    def __init__(self, nodes: int = 16, modulus: Any = MODULUS, dt: float = DT, iterations: int = 50) -> None:
        spacing = LENGTH / nodes
        mass = [[DENSITY * spacing * part for part in (THICKNESS, THICKNESS, THICKNESS**3 / 12)]] * nodes
        vectors, matrices = ("pose", "imbalance", "excess", "change"), ("pivot", "coupling")
        step = dl.Solve(
            "pose",
            "imbalance",
            find=[newton.over().bind(iterations=iterations)],
            stages=[balance.over(nodes)],
            inverse=[reuse_factors],
            tolerance=TOLERANCE,
        )
        super().__init__(
            state={
                "x": [[spacing * (i + 1), 0.0] for i in range(nodes)],
                "angle": [0.0] * nodes,
                "v": [[0.0] * 3] * nodes,
            },
            scratch=dict.fromkeys(vectors, (nodes, 3)) | dict.fromkeys(matrices, (nodes, 3, 3)),
            parameters={"modulus": modulus, "mass": [*mass[1:], [part / 2 for part in mass[0]]]},
            options={"spacing": spacing},
            stages=[step, advance.over(nodes)],
            dt=dt,
            dtype=torch.float64,
        )

    @dl.hook
    def declare(self, shapes: object) -> dict[str, dl.Allowed]:
        return {"modulus": dl.Allowed(above=0)}

    @dl.hook
    def appearance(self) -> dict[str, Any]:
        return {"box": [LENGTH / len(self.get_buffer("mass")), THICKNESS], "walls": [0.03, -0.25, math.inf, math.inf]}


class FitBeam(fitting.Fit):
    """Starts from twice the true modulus, and sees only the height of the tip."""

    frame_rate = 30

    def __init__(self, options: fitting.Options) -> None:
        super().__init__(options, Beam(), guess={"modulus": 2 * MODULUS})

    def swing(self, parameters: dict[str, Tensor], steps: int = STEPS) -> dl.Trajectory:
        return dl.rollout(self.sim, self.sim.initial_state(), steps, parameters=parameters)

    def motion(self, parameters: dict[str, Tensor]) -> Tensor:
        return self.swing(parameters).x[:, 0, -1, 1:]

    def measure(self) -> experiment.Metrics:
        """Implicit Euler damps the swing, so the beam comes to rest. Theory has its tip sag by w L^4 / (8 E I)."""
        sag = -float(self.swing(self.estimates(), 12 * STEPS).x[-1, 0, -1, 1])
        theory = 1.5 * DENSITY * GRAVITY * LENGTH**4 / (float(self.estimates()["modulus"]) * THICKNESS**2)
        return {**super().measure(), "sag": sag, "sag_in_theory": theory}

    def frames(self) -> Iterator[Image]:
        return film.frames(self.sim, self.swing(self.estimates()))


if __name__ == "__main__":
    cli.run_script(FitBeam)
