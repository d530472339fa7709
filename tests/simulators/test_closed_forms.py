"""Each simulator against motion that is solved on paper. Autograd differentiates the formula."""

import math

import pytest
import torch

import difflab as dl
from difflab.simulators import Billiards, MassSpring, RigidBodies
from tests.helpers import close, leaf

EXACT = {"dt": 1 / 480, "dtype": torch.float64}
FLOOR = (-math.inf, 0, math.inf, math.inf)


def assert_same_with_gradients(actual, expected, leaves, tolerance=1e-7):
    close(actual, expected, tolerance)
    for one, other in zip(actual.flatten(), expected.flatten(), strict=True):
        found, wanted = (
            torch.cat([g.flatten() for g in torch.autograd.grad(y, leaves, retain_graph=True, materialize_grads=True)])
            for y in (one, other)
        )
        torch.testing.assert_close(found, wanted, rtol=tolerance, atol=tolerance)


def ball_over_a_floor(kind, x, v, **parameters):
    """The state after one second. A point mass has no radius, so its floor is raised instead."""
    if kind is MassSpring:
        sim, parameters["ground"] = MassSpring([[0, 1]], ground=0, **EXACT), parameters.pop("radius")
    elif kind is Billiards:
        sim = Billiards(walls=FLOOR, **EXACT)
    else:
        sim = RigidBodies([[0, 1]], shape="disc", ground=0, **EXACT)
    return dl.rollout(sim, sim.initial_state(x=x[None], v=v[None]), 480, parameters=parameters, every=480)[-1]


@pytest.mark.parametrize("kind", [MassSpring, Billiards, RigidBodies])
@pytest.mark.parametrize(("height", "final"), [(1, 1.2), (1.001, 1.199)])
def test_a_bounce_reverses_the_gradient_even_on_a_steps_edge(kind, height, final):
    x, v = leaf([-1, height]), leaf([2, -2])
    end = ball_over_a_floor(kind, x, v, radius=0.1, restitution=1.0).x[0, 0, 1]
    end.backward()
    close(torch.stack([end, x.grad[1], v.grad[1]]), [final, -1, -1], 1e-8)


@pytest.mark.parametrize("kind", [MassSpring, Billiards, RigidBodies])
def test_two_bounces_under_gravity(kind):
    leaves = x, v, radius, restitution, g, mass = [leaf(value) for value in ([0, 0.6], [0.3, -1], 0.1, 0.7, 9.8, 2)]
    gravity = torch.stack([0 * g, -g])
    end = ball_over_a_floor(kind, x, v, radius=radius, restitution=restitution, gravity=gravity, mass=mass)
    landing = (v[1] ** 2 + 2 * g * (x[1] - radius)).sqrt()
    left = 1 - (v[1] + landing) / g - 2 * restitution * landing / g
    rebound = restitution**2 * landing
    assert 0 < left < 2 * rebound / g
    expected = [x[0] + v[0], radius + rebound * left - g * left**2 / 2, v[0], rebound - g * left]
    assert_same_with_gradients(torch.cat([end.x[0, 0], end.v[0, 0]]), torch.stack(expected), leaves)


@pytest.mark.parametrize("kind", [Billiards, RigidBodies])
def test_an_oblique_impact_of_unequal_balls(kind):
    values = [[0, 0], [0.7, 0.13]], [[1.3, 0.1], [-0.2, 0]], [0.1, 0.15], [1, 2.5], 0.8
    leaves = x, v, radius, mass, restitution = list(map(leaf, values))
    sim = Billiards(balls=2, **EXACT) if kind is Billiards else RigidBodies(values[0], shape="disc", ground=-9, **EXACT)
    parameters = {"radius": radius[None], "mass": mass[None], "restitution": restitution}
    end = dl.rollout(sim, sim.initial_state(x=x, v=v), 480, parameters=parameters).x[-1, 0]
    d, u = x[1] - x[0], v[1] - v[0]
    t = (-d @ u - ((d @ u) ** 2 - (u @ u) * (d @ d - radius.sum() ** 2)).sqrt()) / (u @ u)
    normal = (d + t * u) / radius.sum()
    impulse = (1 + restitution) * (u @ normal) / (1 / mass).sum() * normal
    assert_same_with_gradients(end, x + v + (1 - t) * torch.stack([impulse, -impulse]) / mass[:, None], leaves)


@pytest.mark.parametrize("kind", [MassSpring, RigidBodies])
@pytest.mark.parametrize("speed", [5, 1.7], ids=["still sliding", "stopped"])
def test_sliding_friction(kind, speed):
    leaves = speed, friction, g, mass = list(map(leaf, (speed, 0.3, 9.8, 2)))
    if kind is MassSpring:
        sim = MassSpring([[0, 0]], ground=0, **EXACT)
    else:
        sim = RigidBodies([[0, 0.025]], size=(0.4, 0.05), ground=0, rounds=40, **EXACT)
    parameters = {"friction": friction, "gravity": torch.stack([0 * g, -g]), "mass": mass}
    start = sim.initial_state(v=torch.stack([speed, 0 * speed])[None])
    end = dl.rollout(sim, start, 480, parameters=parameters).x[-1, 0, 0, 0]
    t = (speed / (friction * g)).clamp(max=1)
    assert_same_with_gradients(end, speed * t - friction * g * t**2 / 2, leaves, 1e-7 if kind is MassSpring else 5e-3)


@pytest.mark.parametrize("kind", [MassSpring, RigidBodies])
def test_friction_in_a_glancing_bounce(kind):
    leaves = v, radius, restitution, friction, mass = list(map(leaf, ([3, -1.1], 0.1, 0.6, 0.2, 2)))
    surface = {"radius": radius, "restitution": restitution, "friction": friction, "mass": mass}
    end = ball_over_a_floor(kind, leaf([0, 0.5]), v, **surface)
    left, slowing = 1 + (0.5 - radius) / v[1], -friction * (1 + restitution) * v[1]
    expected = torch.stack([v[0] - slowing * left, radius - restitution * v[1] * left])
    assert_same_with_gradients(end.x[0, 0], expected, leaves)
    if kind is RigidBodies:
        assert_same_with_gradients(end.spin[0, 0], -2 * slowing / radius, leaves)


def test_a_sliding_disc_ends_rolling_at_two_thirds_of_its_speed():
    leaves = v, radius, friction = list(map(leaf, ([1.5, 0], 0.1, 0.4)))
    x = torch.stack([0 * radius, radius])
    end = ball_over_a_floor(RigidBodies, x, v, radius=radius, friction=friction, gravity=(0, -9.8))
    expected = 2 / 3 * v[0] * torch.stack([radius / radius, -1 / radius])
    assert_same_with_gradients(torch.stack([end.v[0, 0, 0], end.spin[0, 0]]), expected, leaves, 1e-5)


def test_a_tilted_box_lands_on_a_corner():
    leaves = height, speed, size, restitution = list(map(leaf, (0.3, -1, [0.3, 0.1], 0.9)))
    sim = RigidBodies([[0, 0]], angle=0.9, ground=0, **EXACT)
    start = sim.initial_state(x=torch.stack([0 * height, height])[None], v=torch.stack([0 * speed, speed])[None])
    end = dl.rollout(sim, start, 80, parameters={"size": size, "restitution": restitution})[-1]
    arm = -torch.view_as_complex(size) / 2 * complex(math.cos(0.9), math.sin(0.9))
    inertia, left = size.square().sum() / 12, 80 / 480 + (height + arm.imag) / speed
    impulse = -(1 + restitution) * speed / (1 + arm.real**2 / inertia)
    expected = [height + speed * 80 / 480 + impulse * left, 0.9 + impulse * arm.real / inertia * left]
    assert_same_with_gradients(torch.stack([end.x[0, 0, 1], end.angle[0, 0]]), torch.stack(expected), leaves)
