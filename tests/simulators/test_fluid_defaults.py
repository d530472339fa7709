"""`Fluid` in any units, with any number of pockets, and in a wind."""

import functools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import difflab as dl
from difflab.controllers import MLP
from difflab.program.state import fields_of, make_state
from difflab.simulators import Fluid
from tests.helpers import close
from tests.simulators.fluid_reference import NAMES
from tests.simulators.test_fluid import CHANNEL, assert_equals_the_reference, ball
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


@pytest.mark.parametrize("origin", ["density", "source"])
def test_a_fast_plume_with_default_substeps_is_the_same_in_any_unit(origin):
    ends = []
    for unit in (1, 1e6, 0.02, 1e-9):
        amount = unit * blob(torch.float64)
        sim = Fluid(
            SHAPE, viscosity=0.1, boundary="walled", buoyancy=0.8 / unit, source=0.3 * amount * (origin == "source")
        )
        ends.append(last(sim, 8, density=amount * (origin == "density")))
        close(ends[-1].density / unit, ends[0].density)
    assert ends[0].velocity.abs().max() > 1.5


def test_a_faint_density_of_both_signs_is_carried_as_a_strong_one():
    units, wave = torch.tensor([1, 1e-13, 1e-100], dtype=torch.float64).view(-1, 1, 1), blob(torch.float64) - 0.1
    end = last(Fluid(SHAPE, dtype=torch.float64), 20, velocity=0.5, density=units * wave)
    close(end.density / units, end.density[:1].expand(3, -1, -1))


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


@pytest.mark.parametrize("wind", [(0, 0.3), (-0.15, 0.2)])
def test_a_wind_past_a_solid_blows_on_with_the_drag_of_the_open_air(wind):
    def drag(shape, boundary, steps):
        sim = Fluid(shape, viscosity=0.06, boundary=boundary, solid=ball(shape, 2, 1).float())
        return last(sim, steps, velocity=torch.tensor(wind).expand(*shape, 2)).solid_force

    close(drag((42, 42), "open", 1500), drag((147, 147), "periodic", 300), 0.1)


def test_a_wind_blows_on_through_a_plume_and_against_a_force():
    source = 0.01 * blob(torch.float32)
    sim = Fluid(SHAPE, viscosity=0.04, boundary="open", source=source, buoyancy=0.005, force=(0, -1e-4))
    end = last(sim, 1000, velocity=torch.tensor([0, 0.3]).expand(*SHAPE, 2))
    assert end.velocity[0, :, 0, 1].mean() == pytest.approx(0.3, rel=0.05)


def test_a_duct_in_a_wind_has_bernoullis_speed():
    """The wind's surplus of pressure balances the force."""
    sim = Fluid(SHAPE, boundary={"left": "open", "right": "open"}, force=(0, -0.001))
    end = last(sim, 1000, velocity=torch.tensor([0, 0.3]).expand(*SHAPE, 2))
    assert end.velocity[0, ..., 1].mean() == pytest.approx((0.3**2 - 2 * 0.001 * 23) ** 0.5, rel=1e-3)


def test_the_wind_is_the_same_however_the_state_was_made_and_stepped():
    sim = Fluid(SHAPE, viscosity=0.04, boundary="open", solid=ball(SHAPE, 4, 1).float())
    velocity = torch.tensor([0.1, 0.3]).expand(1, *SHAPE, 2)
    outflows = {"right_outflow": velocity[:, :, -1, 1], "bottom_outflow": velocity[:, -1, :, 0]}
    state = sim.initial_state().replace(velocity=velocity, **outflows)
    for _ in range(20):
        state = sim(sim.initial_state(**fields_of(state)))
    assert torch.equal(state.velocity, last(sim, 20, velocity=velocity).velocity)


def test_a_given_wind_blows_whatever_the_first_flow():
    sim, winds = open_box(), torch.tensor([[-0.1, 0.3], [0.2, 0.1]])
    end = last(sim, 1000, velocity=0.05 + disturbances()[0], wind=winds.requires_grad_())
    close(end.velocity, winds[:, None, None].expand(2, *SHAPE, 2), 0.01)
    close(torch.autograd.grad(end.velocity.mean((1, 2)).sum(), winds)[0], torch.ones(2, 2), 0.05)
    assert not wind_of(last(sim, 3, velocity=0.3, wind=0)).any()


@pytest.mark.parametrize(
    ("boundary", "fields", "message"),
    [
        ("walled", {"wind": 0}, "needs an open side"),
        ("open", {"wind": 0, "wind_deficit": 0}, "cannot be given too"),
        ("open", {"wind": [1, 2, 3]}, r"wind must have shape \(2,\)"),
        ("open", {"wind": torch.zeros(3, 2), "batch": 2}, r"or \(2, 2\), not \(3, 2\)"),
        ({"left": "open", "right": "open"}, {"wind": [0.1, 0.2]}, r"through a wall. Make wind\[0\] 0"),
    ],
)
def test_a_wind_that_cannot_blow_is_refused(boundary, fields, message):
    with pytest.raises(ValueError, match=message):
        Fluid(SHAPE, boundary=boundary).initial_state(**fields)


@functools.cache
def open_box():
    return Fluid(SHAPE, viscosity=0.04, boundary="open")


def wind_of(state):
    """After a step. The first cell is at an open side."""
    return state.velocity[:, 0, 0] + state.wind_deficit[:, 0]


def disturbances(margin=0):
    """In the box, with more cells around it: puffs at a side and in a corner, a jet across it, and a slab."""
    row, column = (place - margin for place in places(*(side + 2 * margin for side in SHAPE)))
    is_inside = (row >= 0) & (row < SHAPE[0]) & (column >= 0) & (column < SHAPE[1])
    puffs = [torch.exp(-((row - at) ** 2 + (column - 1) ** 2) / 24) for at in (10, 1)]
    shapes = torch.stack([*puffs, is_inside & ((row - 9.5).abs() < 3), is_inside & (column < 4)])
    return shapes[..., None].float() * torch.tensor([0.05, 0.3])


@given(st.floats(-0.2, 0.2), st.floats(-0.2, 0.2), st.floats(0, 1), st.floats(1, 3), st.floats(0, 6.3))
def test_a_puff_at_a_side_leaves_the_wind_as_it_was(down, across, place, radius, angle):
    (row, column), wind = places(*SHAPE), torch.tensor([down, across])
    puff = 0.3 * torch.exp(-((row - place * SHAPE[0]) ** 2 + column**2) / (2 * radius**2)).float()
    velocity = wind + puff[..., None] * torch.tensor([math.sin(angle), math.cos(angle)])
    assert (wind_of(last(open_box(), 1, velocity=velocity)) - wind).norm() < 3e-4 + 0.005 * wind.norm()


def test_puffs_jets_eddies_and_noise_in_still_air_die_away_and_in_a_wind_blow_away():
    sim, wind = Fluid(SHAPE, viscosity=0.1, boundary="open"), torch.tensor([0.1, 0.2])
    row, column = places(*SHAPE)
    swirl = torch.stack([6 - column, row - 8], -1) / (9 + (row - 8) ** 2 + (column - 6) ** 2)[..., None]
    others = torch.stack([swirl.float(), 0.1 * torch.randn(*SHAPE, 2)])
    velocity = torch.cat([disturbances(), others])
    still = last(sim, 2000, velocity=velocity)
    assert wind_of(still).abs().max() < 0.002
    assert still.velocity.abs().max() < 0.015
    close(last(sim, 400, velocity=wind + velocity[:5]).velocity, wind.expand(5, *SHAPE, 2), 0.02)


@pytest.mark.slow
@pytest.mark.parametrize(("wind", "tolerance"), [((0, 0), 0.012), ((0.05, 0.1), 0.002)])
def test_puffs_and_jets_at_open_sides_end_as_in_a_much_larger_box(wind, tolerance):
    """Still air stops a flow through the box only as 1 / time, also if it is given."""

    def end(margin, boundary, **given):
        velocity = torch.tensor(wind) + disturbances(margin)
        sim = Fluid(velocity.shape[1:3], viscosity=0.1, boundary=boundary)
        return last(sim, 1000, velocity=velocity, **given).velocity[:, margin:, margin:][:, : SHAPE[0], : SHAPE[1]]

    found = end(0, "open")
    assert (found - end(90, "periodic")).square().sum(-1).mean((1, 2)).sqrt().max() < tolerance
    assert (found - end(0, "open", wind=wind)).abs().max() < 0.001


def test_a_plug_that_fills_one_end_of_a_duct_is_no_wind():
    sim, winds = Fluid(SHAPE, boundary={"left": "open", "right": "open"}), torch.tensor([[0, 0], [0, 0.2]])
    assert (wind_of(last(sim, 1, velocity=winds[:, None, None] + disturbances()[3])) - winds).abs().max() < 0.003


def test_a_jet_that_is_written_into_every_state_is_no_wind_but_a_gust_is():
    sim, nozzle = open_box(), disturbances()[0]
    state = sim.initial_state()
    for _ in range(50):
        state = sim(state.replace(velocity=torch.where(nozzle[..., 1:] > 0.2, nozzle, state.velocity)))
    assert wind_of(state).abs().max() < 1e-4
    close(wind_of(sim(state.replace(velocity=state.velocity + 0.1))), [[0.1, 0.1]], 1e-3)


def test_rounding_does_not_move_the_wind():
    sim = Fluid(SHAPE, viscosity=0.04, boundary="open", solid=ball(SHAPE, 4, 1).float())
    wind = torch.tensor([0.07, 0.23])
    close(wind_of(last(sim, 3000, velocity=wind.expand(*SHAPE, 2))), wind[None], 1e-6)


@pytest.mark.parametrize(("speed", "puff"), [(0, 0), (0.1, 0), (0, 0.5), (0.1, 0.5)])
def test_the_gradient_to_the_first_velocity_has_no_kink_at_rest_or_in_a_wind(speed, puff):
    """The plume makes the wind matter to first order, even at rest."""
    sim = Fluid(SHAPE, viscosity=0.04, boundary="open", source=blob(torch.float64) / 20, buoyancy=0.02).double()
    start, weights = (speed + puff * disturbances()[:1].double()).requires_grad_(), torch.randn(*SHAPE, 2).double()
    directions = torch.stack([torch.randn_like(weights), torch.ones_like(weights), disturbances()[1].double()])

    def losses(velocity):
        return (last(sim, 30, velocity=velocity).velocity * weights).sum((1, 2, 3))

    slopes = (torch.autograd.grad(losses(start), start)[0] * directions).sum((1, 2, 3))
    with torch.no_grad():
        differences = (losses(start + 1e-8 * directions) - losses(start - 1e-8 * directions)) / 2e-8
    torch.testing.assert_close(slopes, differences, rtol=1e-5, atol=1e-6)


def test_a_state_without_a_deficit_has_still_air_outside_and_fits_the_same_policy():
    sim = Fluid(SHAPE, viscosity=0.04, boundary="open", fans=1, dtype=torch.float64)
    policy, wind = MLP(sim.observation_size, 2, hidden=2).double(), torch.tensor([0.125, 0.25])
    start = sim.initial_state(velocity=wind.expand(*SHAPE, 2), wind=0)
    without = make_state({name: field for name, field in fields_of(start).items() if name != "wind_deficit"}, 0)
    close(*(dl.rollout(sim, state, 5, policy=policy).velocity for state in (start, without)), 1e-9)
    assert "default_wind_deficit" not in sim.state_dict()


def test_open_sides_without_an_inflow_equal_the_reference():
    assert_equals_the_reference((7, 9), {"left": "open", "right": "open", "top": "open", "bottom": "no-slip"}, steps=3)


@pytest.mark.parametrize("wind", [(0, 1.45), (-0.72, 0.72), pytest.param((0.48, -0.48, 0.48), marks=pytest.mark.slow)])
def test_open_sides_bear_the_highest_speed_with_the_highest_viscosity(wind):
    shape = (12,) * len(wind)
    velocity = torch.tensor(wind) + 0.003 * torch.randn(*shape, len(wind))
    end = last(Fluid(shape, viscosity=0.6 / len(wind), boundary="open"), 200, velocity=velocity)
    close(end.velocity[0], torch.tensor(wind).expand_as(velocity), 0.01)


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


@pytest.mark.parametrize("opening", [0.005, pytest.param(1e-5, marks=pytest.mark.slow)])
def test_rock_with_cells_that_are_ajar_has_one_force_and_gradient_in_both_precisions(opening):
    solid = (torch.rand(16, 24, 24) < 0.44) * (1 - opening * (torch.rand(16, 24, 24) < 0.3))
    velocity, found = (0.05 * torch.randn(24, 24, 2)).requires_grad_(), []
    for dtype in (torch.float32, torch.float64):
        sim = Fluid(24, viscosity=0.05, boundary="walled", force=(0.01, 0.01), dtype=dtype)
        force = dl.rollout(sim, sim.initial_state(16, velocity=velocity), 2, parameters={"solid": solid}).solid_force[
            -1
        ]
        found.append([force, *torch.autograd.grad(force.sum(), velocity)])
    for single, double in zip(*found, strict=True):
        close(single, double, 1e-3)


def slopes_to_solid_cells(is_solid, boundary, dtype, by_differences=False):
    """Of the velocity, the force and the pressure. A cell that is all solid can only open."""
    generator, shape = torch.Generator().manual_seed(0), is_solid.shape
    velocity, weights = torch.randn(2, *shape, len(shape), generator=generator)
    options = {"force": [0.01] * len(shape), "tolerance": 1e-12 if dtype == torch.float64 else None}
    sim = Fluid(shape, viscosity=0.05, boundary=boundary, dtype=dtype, **options)

    def losses(solid):
        start = sim.initial_state(len(solid), velocity=0.05 * velocity)
        end = dl.rollout(sim, start, 3, parameters={"solid": solid})[-1]
        return [
            part.flatten(1).sum(1) for part in (end.velocity * weights, end.solid_force, end.pressure * weights[..., 0])
        ]

    solid = is_solid.to(dtype)[None]
    if by_differences:
        openings = 1e-6 * torch.eye(solid.numel(), dtype=dtype).view(-1, *shape)[is_solid.flatten()]
        shut, near, far = losses(solid), losses(solid - openings), losses(solid - 2 * openings)
        return [(3 * a - 4 * b + c) / 2e-6 for a, b, c in zip(shut, near, far, strict=True)]
    found = losses(solid.requires_grad_())
    return [torch.autograd.grad(loss, solid, retain_graph=True)[0][0, is_solid] for loss in found]


@pytest.mark.parametrize(
    ("shape", "boundary"),
    [
        ((11, 13), "periodic"),
        pytest.param((15, 17), "periodic", marks=pytest.mark.slow),
        pytest.param((15, 17), "walled", marks=pytest.mark.slow),
        pytest.param((15, 17), "open", marks=pytest.mark.slow),
        pytest.param((5, 6, 7), "periodic", marks=pytest.mark.slow),
    ],
)
def test_a_wall_between_pockets_has_the_gradient_of_opening_each_cell(shape, boundary):
    is_solid = torch.rand(shape) < 0.22 * len(shape)
    expected = slopes_to_solid_cells(is_solid, boundary, torch.float64, by_differences=True)
    for dtype in (torch.float64, torch.float32):
        for found, slopes in zip(slopes_to_solid_cells(is_solid, boundary, dtype), expected, strict=True):
            close(found.double(), slopes, 2e-3)


def test_vorticity_beside_an_inflow_has_the_velocity_of_the_run():
    sim = Fluid((7, 18), boundary={"left": "open", "right": "inflow"}, wall_velocity={"right": (0, -0.1)})
    profile = torch.stack([torch.zeros(7), -0.05 * torch.arange(7.0)], dim=-1)
    end = dl.rollout(sim, sim.initial_state(), 1, parameters={"right_velocity": profile[None]})[-1]
    still = end.replace(velocity=torch.zeros_like(end.velocity))
    close(sim.vorticity(still)[0, :, -1], torch.full((7,), -0.025), 1e-6)
