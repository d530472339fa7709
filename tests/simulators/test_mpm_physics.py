"""Obstacles that hold, and liquid and sand against theory and experiment."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import difflab as dl
from difflab.simulators import MPM, Box, Capsule, HalfSpace, Sphere, Tool
from tests.simulators import mpm_cases
from tests.simulators.mpm_cases import run

slow = pytest.mark.slow


@pytest.mark.parametrize("is_shaken", [False, True])
@pytest.mark.parametrize(
    ("dimension", "seeds"),
    [(2, range(3)), pytest.param(2, range(3, 50), marks=slow), pytest.param(3, range(50), marks=slow)],
)
def test_a_random_cup_holds_its_liquid(dimension, seeds, is_shaken):
    assert [seed for seed in seeds if mpm_cases.cup_leak(seed, is_shaken, dimension)] == []


@given(st.floats(0.05, 3), st.floats(5, 170), st.floats(0, 360), st.booleans())
@pytest.mark.slow
def test_no_speed_takes_dust_through_a_thin_wedge(cells_a_step, opening, heading, is_tool):
    """Dust has no stress to slow it. Either it flies into the wedge, or the wedge into it."""
    turn, half, apex = mpm_cases.turning(heading), math.radians(opening / 2), torch.tensor([0.5, 0.5])
    sides = [torch.tensor([-math.cos(half), sign * math.sin(half)]) @ turn.T for sign in (-1, 1)]
    walls = [Capsule(apex.tolist(), (apex + 0.9 * side).tolist(), 1e-4) for side in sides]
    own = torch.cartesian_prod(torch.linspace(0.5, 1, 6), torch.linspace(-0.7, 0.7, 5))
    x = apex + 0.12 * own[:, :1] * torch.stack([-(half * own[:, 1]).cos(), (half * own[:, 1]).sin()], 1) @ turn.T
    velocity, steps = cells_a_step / 64 / 1e-3 * turn[:, 0], min(round(12 / cells_a_step), 40)
    matter = {"material": "liquid", "youngs_modulus": 0, "gravity": 0}
    if is_tool:
        sim = MPM(x, tools=[Tool(walls, pivot=apex, friction=0)], **matter)
        path = dl.rollout(
            sim, sim.initial_state(), steps, actions=torch.cat([-velocity, torch.zeros(1)]).expand(steps, 1, 3)
        )
        apex = path.tool_x[:, 0]
    else:
        sim = MPM(x, obstacles=walls, **matter)
        path = dl.rollout(sim, sim.initial_state(v=velocity.expand(len(x), 2)), steps)
    back, across = ((path.x[:, 0] - apex) @ turn).unbind(2)
    assert torch.atan2(across.abs(), -back).max() < half


def test_nothing_slips_between_a_wall_and_the_floor():
    x = Box((0, 2 / 32), (0.4, 0.4)).fill(1 / 64)
    sim = MPM(x, grid=32, material="liquid", youngs_modulus=150, obstacles=[Box((0.5, 2 / 32), (0.505, 1))], friction=0)
    assert run(sim, 4).x[..., 0].max() < 0.5


def test_particles_that_start_below_the_floor_have_the_gradient_of_finite_differences():
    x = Box((0.4, 0.03), (0.6, 0.15)).fill(1 / 64) + 0.002 * torch.rand(1, 2)
    sim = MPM(x, grid=32, dtype=torch.float64)
    start = sim.initial_state(v=torch.tensor([0.3, -1.0]) + 0.2 * torch.randn(len(x), 2))
    assert (dl.rollout(sim, start, 100).x[-1, 0, :, 1] < 2 / 32).any()
    assert "state.x" in dl.gradcheck(sim, start, 100, every=100)


def test_a_ball_rests_on_a_shelf_that_lies_between_the_nodes():
    sim = MPM(Sphere((0.5, 0.7), 0.05).fill(1 / 64), grid=32, obstacles=[Box((0, 0.415), (1, 0.435))], damping=3)
    assert float(run(sim, 2).x[-1, 0, :, 1].min()) == pytest.approx(0.435 + 0.25 / 32, abs=0.1 / 32)


def test_what_starts_inside_an_obstacle_is_eased_out():
    sim = MPM(Box((0.3, 0.3), (0.7, 0.5)).fill(1 / 64), grid=32, obstacles=[Sphere((0.5, 0.3), 0.1)], gravity=0)
    assert run(sim, 0.3, 30).v.abs().max() < 0.2 * math.sqrt(30)  # of the speed of sound


@pytest.mark.parametrize("degrees", [10, 22, 25, 28, 40])
def test_a_block_rests_on_a_slope_below_its_friction_angle_and_slides_above(degrees):
    acceleration, cells = mpm_cases.block_on_slope(degrees, friction=0.5)
    expected = math.sin(math.radians(degrees)) - 0.5 * math.cos(math.radians(degrees))
    assert acceleration == pytest.approx(max(expected, 0), abs=0.005)
    assert expected > 0 or abs(cells) < 0.01


@pytest.mark.parametrize(
    "keywords", [{}, pytest.param({"dimension": 3}, marks=slow), pytest.param({"seconds": 100}, marks=slow)]
)
def test_a_dam_break_keeps_its_volume(keywords):
    assert mpm_cases.dam_break_depth(**keywords) == pytest.approx(1, abs=0.03)


@slow
def test_a_liquid_keeps_its_volume_however_long_it_is_tumbled():
    walls = [Box(low, high) for low, high in [((0.2, 0.2), (0.8, 0.25)), ((0.2, 0.75), (0.8, 0.8))]]
    walls += [Box(wall.low[::-1], wall.high[::-1]) for wall in walls]
    x = Box((0.25, 0.25), (0.75, 0.5)).fill(1 / 64)
    sim = MPM(x, grid=32, material="liquid", youngs_modulus=400, tools=[Tool(walls)], substeps=2)
    tumbled = run(sim, 40, actions=torch.tensor([0, 0, math.pi]).expand(40000, 1, 3))[-1]
    settled = run(sim, 4, start=tumbled, parameters={"damping": 3.0}).x[-1, 0, :, 1]
    assert 2 * float(settled.mean() - 0.25) / 0.25 == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("grid", [48, 64])
def test_a_collapsing_column_follows_martin_and_moyce(grid):
    assert mpm_cases.column_fronts(grid) == pytest.approx(list(mpm_cases.MARTIN_AND_MOYCE.values()), rel=0.15)


@pytest.mark.parametrize("on_obstacle", [False, pytest.param(True, marks=slow)])
def test_a_viscous_film_runs_as_fast_as_nusselt_says(on_obstacle):
    assert mpm_cases.film_speed(on_obstacle) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("angles", [(30,), pytest.param((15, 20, 25, 30, 35, 40, 45), marks=slow)])
def test_a_poured_heap_is_about_as_steep_as_its_friction_angle(angles):
    heaps = [mpm_cases.heap_angle(angle) for angle in angles]
    assert heaps == sorted(heaps)
    assert heaps[angles.index(30)] == pytest.approx(30, abs=5)


def test_sand_on_a_rough_slope_stays_below_its_friction_angle_and_flows_above():
    def travel(degrees):
        turn, foot = mpm_cases.turning(degrees), torch.tensor([0.6, 0.5])
        own = Box((-0.3, 0), (0.3, 0.05)).fill(1 / 256)
        own = own[own[:, 1] < 0.15 * (own[:, 0] + 0.3)]  # with a gentle front
        slope = HalfSpace(foot.tolist(), turn[:, 1].tolist())
        keywords = {"obstacles": [slope], "obstacle_friction": 2, "youngs_modulus": 100, "substeps": 4, "grid": 128}
        x = run(MPM(own @ turn.T + foot, material="sand", **keywords), 0.6).x[:, 0]
        return float((x[1] - x[0]).norm(dim=1).median())

    assert travel(18) < 0.002
    assert travel(38) > 0.05


def test_a_simulator_that_has_run_becomes_the_one_whose_state_dict_it_loads():
    def built(spacing, obstacles):
        x = 0.3 + spacing / 32 * torch.cartesian_prod(torch.arange(12.0), torch.arange(12.0))
        return MPM(x, grid=32, material="liquid", obstacles=obstacles)

    def end(sim):
        return dl.rollout(sim, sim.initial_state(v=torch.tensor([0.5, -3.0]).expand(144, 2)), 100).x[-1]

    kept = HalfSpace((0.9, 0.1), (-2, 1))
    used, source = built(0.5, [Sphere((0.2, 0.2), 0.05), kept]), built(0.4, [Sphere((0.5, 0.125), 0.0625), kept])
    end(used)
    used.load_state_dict(source.state_dict())
    assert torch.equal(end(used), end(source))
    assert (list(used.obstacles[0].centre), used.obstacles[0].radius) == ([0.5, 0.125], 0.0625)
    assert used.obstacles[1] is kept


def test_a_state_dict_with_more_materials_is_refused():
    x = Box((0.3, 0.3), (0.4, 0.4)).fill(1 / 64)
    sim = MPM(x, grid=32)
    sim.load_state_dict(MPM(x, grid=32, material=["liquid"] + ["plastic"] * (len(x) - 1)).state_dict())
    with pytest.raises(ValueError, match="material holds 1, but this simulator has 1"):
        dl.rollout(sim, sim.initial_state(), 1)
