"""`Fluid` in any units, with any number of pockets, and in a wind."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import difflab as dl
from difflab.simulators import Fluid
from tests.helpers import close
from tests.simulators.fluid_reference import NAMES
from tests.simulators.test_fluid import CHANNEL, ball
from tests.simulators.test_fluid_physics import divergence, last, places

SHAPE = 20, 22


def blob(dtype):
    row, column = places(*SHAPE)
    return torch.exp(-((row - 12) ** 2 + (column - 9) ** 2) / 12).to(dtype)


@pytest.mark.parametrize(
    ("dtype", "units", "tolerance"),
    [(torch.float32, [1, 1e-6, 1e-25, 1e20], 1e-4), (torch.float64, [1, 1e-12, -1e-100, 1e25], 1e-10)],
)
@pytest.mark.parametrize("origin", ["density", "source"])
def test_a_plume_and_its_gradient_are_the_same_in_any_unit_of_density(dtype, units, tolerance, origin):
    units, shape = torch.tensor(units, dtype=dtype).view(-1, 1, 1), blob(dtype).expand(4, -1, -1).clone()
    sim, amount = Fluid(SHAPE, viscosity=0.02, boundary="walled", dtype=dtype), units * shape.requires_grad_()
    start = sim.initial_state(density=amount * (origin == "density"))
    given = {"source": 0.1 * amount * (origin == "source"), "buoyancy": 0.02 / units.flatten()}
    density = dl.rollout(sim, start, 30, parameters=given).density[-1] / units
    for found in (density, *torch.autograd.grad(density.square().sum(), shape)):
        close(found, found[:1].expand_as(found), tolerance)


def test_a_temperature_is_carried_alike_from_any_zero():
    wind, warmth = torch.tensor([0.2, 0.5]).expand(*SHAPE, 2), blob(torch.float64)
    end = last(Fluid(SHAPE, dtype=torch.float64), 44, velocity=wind, density=torch.stack([warmth, 300 + warmth / 10]))
    close(10 * (end.density[1] - 300), end.density[0], 0.01)


def test_a_buoyancy_for_a_faint_density_asks_for_no_more_substeps():
    assert Fluid(64, buoyancy=2e4).substeps == Fluid(64, buoyancy=0.1).substeps


@pytest.mark.parametrize("viscosity", [0, pytest.param(0.02, marks=pytest.mark.slow)])
def test_flow_past_cut_cells_is_the_same_in_any_unit_of_time(viscosity):
    def outcome(speed, substeps, steps):
        walls = {"boundary": CHANNEL, "wall_velocity": {"left": (0, speed)}, "solid": 0.9 * ball(SHAPE, 4, 1)}
        end = last(Fluid(SHAPE, viscosity=viscosity * speed / 0.4, substeps=substeps, **walls), steps)
        return end.velocity / speed, end.solid_force / speed**2

    usual = outcome(0.4, 1, 40)
    for found, expected in zip(outcome(16, 40, 1), usual, strict=True):
        close(found, expected, 1e-8)
    for found, expected in zip(outcome(0.01, 1, 1600), outcome(0.4, 40, 40), strict=True):
        close(found, expected, 1e-8)


@pytest.mark.parametrize("viscosity", [0.1, 1e-3, pytest.param(1e-4, marks=pytest.mark.slow)])
def test_a_porous_medium_has_one_permeability_at_any_viscosity(viscosity):
    """The two terms of the drag, at a share of 0.8."""
    sim = Fluid(SHAPE, viscosity=viscosity, solid=0.8, force=(0, 0.1 * viscosity**2), dtype=torch.float64)
    speed = last(sim, round(0.3 / viscosity) + 20).velocity[0, 0, 0, 1]
    assert speed == pytest.approx(0.1 * viscosity / (32 + 2 * 0.64 / 1.4), rel=1e-3)


@pytest.mark.parametrize(("dtype", "unit"), [(torch.float32, 1e-25), (torch.float64, 1e-200)])
def test_a_creeping_flow_is_the_same_at_any_speed(dtype, unit):
    units = torch.tensor([1e-8, unit], dtype=dtype).view(2, 1, 1, 1)
    sim = Fluid(SHAPE, viscosity=0.1, boundary="no-slip", solid=ball(SHAPE, 4, 1).to(dtype), dtype=dtype)
    velocity = last(sim, 5, velocity=units * torch.randn(*SHAPE, 2)).velocity / units
    close(velocity[1], velocity[0], 1e-4)


@pytest.mark.parametrize("shape", [(7, 18), pytest.param((3, 5, 6), marks=pytest.mark.slow)])
@given(st.data(), st.booleans())
def test_a_uniform_wind_at_any_angle_passes_through_open_sides(shape, data, has_inflow):
    names = [name for pair in NAMES[-len(shape) :] for name in pair]
    wind = [data.draw(st.integers(-4, 4)) / 10 for _ in shape]
    inflows = {data.draw(st.sampled_from(names)): wind} if has_inflow else {}
    sides = dict.fromkeys(names, "open") | dict.fromkeys(inflows, "inflow")
    sim = Fluid(shape, viscosity=0.04, boundary=sides, wall_velocity=inflows, substeps=1, dtype=torch.float64)
    uniform = torch.tensor(wind, dtype=torch.float64).expand(1, *shape, -1)
    end = last(sim, 40, velocity=uniform)
    assert max((end.velocity - uniform).abs().max(), end.pressure.abs().max()) < 1e-9


def test_an_inflow_sets_still_air_moving_with_its_slanting_wind():
    sides = {"bottom": "inflow", "top": "open", "left": "open", "right": "open"}
    end = last(Fluid(SHAPE, viscosity=0.04, boundary=sides, wall_velocity={"bottom": (-0.3, 0.15)}), 600)
    close(end.velocity, torch.tensor([-0.3, 0.15]).expand(1, *SHAPE, 2), 0.01)


def test_a_wind_that_an_eddy_has_left_blows_on():
    stream, wind = 0.5 * blob(torch.float32), torch.tensor([0.1, 0.3])
    eddy = torch.stack([stream.roll(-1, 1) - stream, stream - stream.roll(-1, 0)], dim=-1)
    end = last(Fluid(SHAPE, viscosity=0.02, boundary="open"), 600, velocity=wind + eddy)
    close(end.velocity, wind.expand(1, *SHAPE, 2), 0.05)


def test_a_force_drives_a_pipe_with_open_ends_at_about_torricellis_speed():
    end = last(Fluid(SHAPE, boundary={"left": "open", "right": "open"}, force=(0, 0.002)), 1000)
    assert end.velocity[0, ..., 1].mean() == pytest.approx((2 * 0.002 * 23) ** 0.5, rel=0.05)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("shape", "spacing"), [((41, 45), 4), ((31, 31), 3), ((13, 13, 13), 3)])
def test_each_of_many_pockets_has_its_hydrostatic_pressure(shape, spacing, dtype):
    is_wall = torch.stack(places(*shape)).remainder(spacing).eq(0).any(0)
    force = [0.01] + [0] * (len(shape) - 1)
    end = last(Fluid(shape, boundary="walled", solid=is_wall.to(dtype), force=force, dtype=dtype), 3)
    close(end.pressure[0], (0.01 * (places(*shape)[0] % spacing - spacing / 2) * ~is_wall).to(dtype), 1e-4)
    assert end.velocity.abs().max() < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize("share", [0.41, 0.7, "chequerboard"])
def test_rock_of_random_pockets_has_one_flow_and_gradient_in_both_precisions(share):
    is_solid = sum(places(48, 48)) % 2 == 0 if share == "chequerboard" else torch.rand(48, 48) < share
    velocity, weights, found = 0.05 * torch.randn(48, 48, 2), torch.randn(48, 48), []
    for dtype in (torch.float32, torch.float64):
        sim = Fluid(48, boundary="walled", solid=is_solid.to(dtype), force=(0.01, 0), dtype=dtype)
        end = last(sim, 4, velocity=velocity.requires_grad_())
        found.append([end.pressure, end.velocity, *torch.autograd.grad((end.pressure * weights).sum(), velocity)])
    assert divergence(end.velocity).abs().max() < 1e-10
    for single, double in zip(*found, strict=True):
        torch.testing.assert_close(single.double(), double.double(), rtol=0, atol=1e-4)


def test_vorticity_beside_an_inflow_has_the_velocity_of_the_run():
    sim = Fluid((7, 18), boundary={"left": "open", "right": "inflow"}, wall_velocity={"right": (0, -0.1)})
    profile = torch.stack([torch.zeros(7), -0.05 * torch.arange(7.0)], dim=-1)
    end = dl.rollout(sim, sim.initial_state(), 1, parameters={"right_velocity": profile[None]})[-1]
    still = end.replace(velocity=torch.zeros_like(end.velocity))
    close(sim.vorticity(still)[0, :, -1], torch.full((7,), -0.025), 1e-6)
