import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import difflab as dl
from difflab.optimisation import Optimisation
from difflab.simulators import Billiards
from tests.contract import SimulatorContract
from tests.helpers import close, leaf

DOUBLE = {"dtype": torch.float64}


def first_root(coefficients, limit):
    """The first time up to `limit` at which a polynomial falls through zero, with its implicit derivative."""
    plain = np.polynomial.Polynomial(coefficients.detach().cpu().numpy())
    roots = [root.real for root in plain.roots() if abs(root.imag) < 1e-12 and 0 < root.real <= limit]
    t = min((root for root in roots if plain.deriv()(root) < 0), default=None)
    if t is not None:
        for _ in range(2):
            t = t - sum(c * t**n for n, c in enumerate(coefficients)) / plain.deriv()(
                torch.as_tensor(t, **DOUBLE).item()
            )
    return t


class TestTable(SimulatorContract):
    steps = 60
    single_tolerance = 2e-2
    reference_tolerance = 1e-6

    def make(self, **placement):
        balls = {"balls": 4, "radius": [0.08, 0.1, 0.09, 0.07], "mass": [1, 2, 1.5, 0.7]}
        return Billiards(**balls, restitution=0.9, gravity=(0.1, -0.3), walls=(0, 0, 1, 0.8), dt=0.02, **placement)

    def start(self, sim, batch):
        return {"x": sim.default_x.cpu() + 0.003 * torch.randn(batch, 4, 2), "v": torch.randn(batch, 4, 2)}

    def reference(self, sim, state, action, p):
        """Event by event, with times of impact as roots of polynomials."""
        x, v, a, left = state.x, state.v, p.gravity + action.view(4, 2) / p.mass[:, None], sim.dt
        while True:
            events = []
            for i, j in itertools.combinations(range(4), 2):
                d, u, w, reach = x[i] - x[j], v[i] - v[j], (a[i] - a[j]) / 2, p.radius[i] + p.radius[j]
                if d.norm() < reach + 2 * left * (u.norm() + 1):
                    squared = [d @ d - reach**2, 2 * d @ u, u @ u + 2 * d @ w, 2 * u @ w, w @ w]
                    events.append((first_root(torch.stack(squared), left), i, j, None))
            for i, wall in itertools.product(range(4), range(4)):
                axis, side = wall % 2, 1 if wall < 2 else -1
                if (gap := side * (x[i, axis] - p.walls[wall]) - p.radius[i]) < 0.2:
                    parabola = torch.stack([gap, side * v[i, axis], side * a[i, axis] / 2])
                    events.append((first_root(parabola, left), i, None, axis))
            due = [event for event in events if event[0] is not None]
            t, i, j, axis = min(due, key=lambda event: event[0].item(), default=(left, None, None, None))
            x, v, left = x + t * v + t**2 / 2 * a, v + t * a, left - t
            if i is None:
                return {"x": x, "v": v}
            change = torch.zeros_like(v)
            if j is None:
                change[i, axis] = -(1 + p.restitution) * v[i, axis]
            else:
                normal = (x[i] - x[j]) / (x[i] - x[j]).norm()
                impulse = -(1 + p.restitution) * ((v[i] - v[j]) @ normal) / (1 / p.mass[i] + 1 / p.mass[j]) * normal
                change[i], change[j] = impulse / p.mass[i], -impulse / p.mass[j]
            v = v + change


def pushed_balls(x, v, forces, weight):
    """The set-ups of Zhong et al., github.com/DesmondZhong/diff_sim_grads."""
    table = Billiards(radius=0.2, **DOUBLE)
    actions = torch.nn.functional.pad(forces, (0, 2))[:, None]
    end = dl.rollout(table, table.initial_state(x=x, v=v), 480, actions=actions, every=480).x[-1, 0, 1]
    return end.square().sum() + weight * forces.square().sum() / 480


def test_pushed_balls_have_the_analytic_gradient():
    x, v = leaf([[-2, -2], [-1, -1]]), leaf(torch.zeros(2, 2))
    loss = pushed_balls(x, v, torch.full((480, 2), 3.0, **DOUBLE), 0.1)
    loss.backward()
    close(loss, 2.0591, 1e-4)
    close(x.grad, [[-0.39867] * 2, [-0.32125] * 2], 1e-4)
    close(v.grad, [[-0.49779] * 2, [-0.22213] * 2], 1e-4)


@pytest.mark.parametrize(
    ("first", "force", "weight", "optimum"), [((-2, -2), (3, 3), 0.1, 1.3965), ((-1, -2), (0, 3), 0.01, 0.3114)]
)
def test_optimised_forces_reach_the_analytic_optimum(first, force, weight, optimum):
    forces = torch.nn.ParameterList([torch.tensor(force, **DOUBLE).repeat(480, 1)])
    optimisation = Optimisation(
        forces,
        lambda _: pushed_balls([first, (-1, -1)], torch.zeros(2, 2), forces[0], weight),
        torch.optim.SGD(forces.parameters(), 30, momentum=0.9),
        iterations=300,
    )
    optimisation.run(progress=False)
    assert optimisation.best_loss == pytest.approx(optimum, rel=0.01)


@given(seed=st.integers(0, 1000), count=st.integers(2, 30))
def test_elastic_balls_conserve_momentum_and_energy(seed, count):
    torch.manual_seed(seed)
    mass = 0.5 + torch.rand(count, **DOUBLE)
    table = Billiards(balls=count, mass=mass, dt=0.01)
    x = table.default_x
    path = dl.rollout(table, table.initial_state(v=5 * (x.mean(0) - x) + 0.05 * torch.randn(count, 2) + 0.3), 100)
    assert not torch.allclose(path.v[0], path.v[-1])
    for total in ((mass[:, None] * path.v[:, 0]).sum(1), (mass[:, None] * path.v[:, 0] ** 2).sum((1, 2))):
        close(total, total[0].expand_as(total), 1e-11)


def test_several_impacts_in_one_step_equal_many_short_steps():
    ends = []
    for steps in (1, 1000):
        table = Billiards(restitution=0.9, walls=(0, 0, 0.6, 0.3), dt=1 / steps, **DOUBLE)
        x, v = leaf([[0.1, 0.15], [0.2, 0.16], [0.3, 0.14]]), [[2, 0], [0, 0], [0, 0]]
        end = dl.rollout(table, table.initial_state(x=x, v=v), steps).x[-1, 0]
        ends.append(torch.cat([end, *torch.autograd.grad(end.square().sum(), x)]))
    close(*ends, 1e-7)


def test_a_fast_ball_does_not_tunnel():
    table = Billiards(radius=0.01, dt=0.01, **DOUBLE)
    end = table(table.initial_state(x=[[0, 0], [5, 0]], v=[[1000, 0], [0, 0]]))
    close(end.x[0, :, 0], [4.98, 10.02])


def test_more_impacts_than_rounds_are_all_taken():
    """The ball has 0.04 to travel between the walls, so it has 25 impacts."""
    table, v = Billiards(balls=1, walls=(0, 0, 0.1, 0.1), dt=1, rounds=4, **DOUBLE), leaf([[1.01, 0]])
    end = table(table.initial_state(v=v)).x[0, 0]
    close(end, [0.04, 0.05])
    close(torch.autograd.grad(end[0], v)[0], [[-1, 0]])


def test_too_many_impacts_raise_instead_of_tunnelling():
    table = Billiards(balls=1, walls=(0, 0, 0.1, 0.1), dt=1, rounds=4)
    with pytest.raises(dl.SimulationError, match="more substeps, or more rounds"):
        table(table.initial_state(v=[[1e4, 0]]))


def test_a_pile_comes_to_rest():
    table = Billiards(restitution=0.5, gravity=(0, -9.8), walls=(-1, 0, 1, math.inf), **DOUBLE)
    end = dl.rollout(table, table.initial_state(x=[[0, 0.05], [0, 0.15], [0, 0.3]]), 1500)[-1]
    close(end.x[0, :, 1], [0.03, 0.09, 0.15], 1e-3)
    assert end.v.abs().max() < 1e-4


@pytest.mark.parametrize("gap", [0, 1e-9, -1e-9])
def test_one_step_from_rest_forgets_the_height_and_the_speed(gap):
    table = Billiards(balls=1, radius=0.125, gravity=(0, -9.8), walls=(0, 0, 1, 1), dtype=torch.float64)

    def step(x, v):
        after = table(table.initial_state(x=x[None], v=v[None]))
        return after.x[0, 0, 1] + after.v[0, 0, 1]

    start = torch.tensor([[0.5, 0.125 + gap], [0, 0]], dtype=torch.float64)
    assert torch.stack(torch.autograd.functional.jacobian(step, tuple(start))).abs().max() < 1e-6


def test_coincident_balls_part_with_finite_gradients():
    table, x = Billiards(**DOUBLE), leaf([[0, 0], [0, 0]])
    end = dl.rollout(table, table.initial_state(x=x), 480).x[-1, 0]
    end.sum().backward()
    close((end[0] - end[1]).norm(), 0.06, 1e-3)
    close(x.grad, torch.ones(2, 2))  # the centre of mass stays


def test_a_thousand_balls_keep_their_energy_and_their_distance(device):
    table = Billiards(balls=1000, radius=0.01, walls=(0, 0, 1, 1), device=device, **DOUBLE)
    v = leaf(torch.randn(1000, 2), device)
    end = dl.rollout(table, table.initial_state(v=v), 40, every=40)[-1]
    (end.v.square().sum() / 2).backward()
    assert (end.v[0] != v).any(1).float().mean() > 0.9
    assert torch.pdist(end.x[0]).min() > 0.02 * (1 - 1e-6)
    close(v.grad, v, 1e-6)  # the energy is conserved, so this is its gradient through every impact


def test_the_number_of_balls_must_come_from_somewhere():
    with pytest.raises(ValueError, match=r"Billiards\(balls=n\), or initial_state"):
        Billiards().initial_state()
    table = Billiards(radius=[0.1, 0.2])
    with pytest.raises(ValueError, match=r"radius must be one number, or have shape \(3,\)"):
        table(table.initial_state(x=torch.rand(3, 2)))


def test_a_force_has_no_bounds():
    assert Billiards(balls=2).action_range() == (-math.inf, math.inf)
