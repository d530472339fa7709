"""Material does not feel what is on the other side of a thin solid."""

import math
import random

import pytest
import torch

import difflab as dl
from difflab.simulators import MPM, Box, Capsule, Cylinder, Sphere, Tool
from tests.helpers import close
from tests.simulators import mpm_cases
from tests.simulators.test_mpm_tools import momenta

slow = pytest.mark.slow


def polygon(draw, grid):
    return regular_polygon(draw.randint(3, 8), draw.uniform(0.02, 1.3) / grid, draw.uniform(0, 7))


def regular_polygon(sides, radius, start):
    """Its walls, and which points are within them."""
    angles = start + 2 * math.pi / sides * torch.arange(sides + 1.0)
    corners = 0.5 + 0.27 * torch.stack([angles.cos(), angles.sin()], 1)
    normals = torch.nn.functional.normalize(corners[1:] + corners[:-1] - 1)
    walls = [Capsule(corners[k].tolist(), corners[k + 1].tolist(), radius) for k in range(sides)]
    return walls, lambda x: ((x - 0.5) @ normals.T.to(x)).amax(1) < 0.27 * math.cos(math.pi / sides)


def casket(draw, grid):
    """Six walls, of which the lid and the bottom are discs."""
    low, high = (torch.tensor([middle + draw.uniform(-0.03, 0.03) for _ in range(3)]) for middle in (0.38, 0.62))
    walls = []
    for axis in range(3):
        for face, outward in ((low, -1), (high, 1)):
            first, second = (torch.full((2, 3), 0.5) if axis == 1 else torch.stack([low - 0.02, high + 0.02])).clone()
            first[axis], second[axis] = sorted([face[axis], face[axis] + outward * draw.uniform(0.05, 0.3) / grid])
            ends = first.tolist(), second.tolist()
            walls.append(Cylinder(*ends, 0.26) if axis == 1 else Box(*ends))
    return walls, lambda x: ((x > low) & (x < high)).all(1)


@pytest.mark.parametrize(
    ("d", "seed"),
    [(2, 0), (2, 1), *(pytest.param(d, seed, marks=slow) for d, n in ((2, 40), (3, 5)) for seed in range(2, n))],
)
def test_each_side_of_a_closed_vessel_moves_as_if_the_other_were_empty(d, seed, device):
    """The vessel shakes and turns in a pool, and the liquid within it and without are thrown apart."""
    draw, grid = random.Random(seed), 24
    walls, is_within = (polygon if d == 2 else casket)(draw, grid)
    x = Sphere([0.5] * d, 0.36 if d == 2 else 0.25).fill(0.5 / grid).double()
    x = x[~torch.stack([wall.contains(x) for wall in walls]).any(0)]
    inside = is_within(x)
    v = torch.where(inside[:, None], 1, -1) * torch.tensor([draw.uniform(-0.5, 0.5) for _ in range(d)])
    action = torch.tensor([draw.uniform(-1, 1) for _ in range(3 * d - 3)], dtype=torch.float64, device=device)

    def end(chosen):
        matter = {"material": "liquid", "youngs_modulus": 100, "viscosity": 0.02, "dtype": torch.float64}
        sim = MPM(x[chosen], grid=grid, tools=[Tool(walls, pivot=[0.5] * d)], device=device, **matter)
        start = sim.initial_state(v=v[chosen], volume=torch.full((int(chosen.sum()),), (0.5 / grid) ** d).double())
        return dl.rollout(sim, start, 40, actions=action.expand(40, 1, -1), every=40)[-1]

    both, within, without = (end(chosen) for chosen in (inside | ~inside, inside, ~inside))
    close(both.v[0, inside], within.v[0], 1e-9)
    close(both.v[0, ~inside], without.v[0], 1e-9)
    close(both.tool_force, within.tool_force + without.tool_force, 1e-9)


@slow
@pytest.mark.parametrize("sides", [20, 24, 28, 32, 48, 128])
def test_liquid_rests_in_a_round_bowl_of_many_pieces_while_more_swirls_around_it(sides):
    walls, is_within = regular_polygon(sides, 0.1 / 24, 0.1)
    x = Sphere((0.5, 0.5), 0.36).fill(1 / 48)
    x = x[((x - 0.5).norm(dim=1) - 0.268).abs() > 0.5 / 24]  # none touches the bowl
    sim = MPM(x, grid=24, material="liquid", viscosity=0.02, gravity=0, obstacles=walls, dtype=torch.float64)
    swirl = ~is_within(x)[:, None] * (x - 0.5).flip(1) * torch.tensor([2, -2])
    end = dl.rollout(sim, sim.initial_state(v=swirl, volume=torch.full((len(x),), 1 / 48**2)), 40, every=40).v[-1, 0]
    assert end[~is_within(x)].norm(dim=1).min() > 0.5
    assert end[is_within(x)].abs().max() < 1e-6


@pytest.mark.parametrize("degrees", [0, 25, -50])
def test_a_thin_wall_on_the_floor_parts_two_pools(degrees):
    foot, turn = torch.tensor([0.49, 2 / 32]), mpm_cases.turning(degrees)
    wall = Capsule(foot.tolist(), (foot + 0.5 * turn[:, 1]).tolist(), 0.003)
    x = Box((0.2, 2 / 32), (0.8, 0.25)).fill(1 / 64)
    x = x[~wall.contains(x)]
    is_left = (x - foot.to(x)) @ turn[:, 0].to(x) < 0

    def end(chosen):
        sim = MPM(x[chosen], grid=32, material="liquid", obstacles=[wall], dtype=torch.float64)
        start = sim.initial_state(volume=torch.full((int(chosen.sum()),), 1 / 64**2))
        return dl.rollout(sim, start, 100, every=100).v[-1, 0]

    both = end(is_left | ~is_left)
    close(both[is_left], end(is_left), 1e-9)
    close(both[~is_left], end(~is_left), 1e-9)


@slow
@pytest.mark.parametrize("degrees", [0, 30, 90])
def test_a_pool_stays_at_rest_around_the_edges_of_a_thin_plate(degrees):
    """Regions that were parted where they are open would be cracks, into which the pressure drives the liquid."""
    along = 0.1 * mpm_cases.turning(degrees)[:, 0]
    plate = Capsule((torch.tensor([0.5, 0.25]) - along).tolist(), (torch.tensor([0.5, 0.25]) + along).tolist(), 0.002)
    x = Box((0, 2 / 32), (1, 0.5)).fill(1 / 64)
    matter = {"material": "liquid", "youngs_modulus": 300, "damping": 10, "dtype": torch.float64}
    sim = MPM(x[~plate.contains(x)], grid=32, obstacles=[plate], **matter)
    assert mpm_cases.run(sim, 1.5, 30).v[-10:].abs().amax((1, 2, 3)).mean() < 0.02


def clay_under_a_knife():
    knife = Tool(Box((0.497, 0.37), (0.503, 0.8)), friction=0.1, angle=0.05)
    matter = {"material": "plastic", "youngs_modulus": 50, "yield_strain": 0.05, "gravity": 1, "damping": 3}
    x = Box((0.3, 2 / 32), (0.7, 0.35)).fill(1 / 64)
    sim = MPM(x, grid=32, tools=[knife], dt=0.002, dtype=torch.float64, **matter)
    return sim, torch.tensor([0, -0.6, 0], dtype=torch.float64).expand(260, 1, 3)


def test_a_knife_pushes_one_half_of_the_clay_away_from_the_other():
    sim, down = clay_under_a_knife()
    aside = torch.tensor([0.3, 0, 0], dtype=torch.float64).expand(140, 1, 3)
    x = dl.rollout(sim, sim.initial_state(), 400, actions=torch.cat([down, aside]), every=20).x[:, 0, :, 0]
    moved = 32 * (x[-1] - x[13])
    assert moved[x[0] > 0.51].mean() > 2
    assert abs(moved[x[0] < 0.49].mean()) < 0.3


@slow
def test_the_gradient_of_a_cut_holds_and_knows_when_the_clay_parts():
    sim, down = clay_under_a_knife()
    dl.gradcheck(sim, sim.initial_state(), 200, actions=down[:200], every=200)
    lift = torch.linspace(-0.0194, 0, 41, dtype=torch.float64, requires_grad=True)
    start = sim.initial_state(41, tool_x=sim.default_tool_x + torch.stack([0 * lift, lift], 1)[:, None])
    height = dl.rollout(sim, start, 250, actions=down[:250].expand(-1, 41, 3), every=250).x[-1, :, :, 1].mean(1)
    slopes = torch.autograd.grad(height.sum(), lift)[0]
    assert float(slopes.mean()) == pytest.approx(float(height[-1].detach() - height[0].detach()) / 0.0194, rel=0.25)


@slow
@pytest.mark.parametrize("d", [2, 3])
def test_a_free_blade_and_what_it_cuts_keep_their_momentum(d):
    blade = Tool([Box([0.1, 0.497, 0.3][:d], [0.33, 0.503, 0.7][:d])], density=100, friction=0.2)
    x = Sphere([0.5] * d, 0.15).fill(1 / 48)
    sim = MPM(x, grid=24, material="plastic", gravity=0, tools=[blade], dt=0.002, dtype=torch.float64)
    start = sim.initial_state(tool_v=[[1.5, 0.02, 0.01][:d]])
    path = dl.rollout(sim, start, 100)
    linear, _angular = momenta(sim, path)
    assert (path.x[-1, 0, :, 0] < path.tool_x[-1, 0, 0, 0] + 0.115).float().mean() > 0.5  # the edge is past them
    assert (linear - linear[0]).abs().max() < 1e-13 * linear[0].norm()
    if d == 3:
        dl.gradcheck(sim, start, 60, every=60)
