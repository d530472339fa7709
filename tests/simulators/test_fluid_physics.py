"""`Fluid` against closed forms and published flows."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import avg_pool2d

import difflab as dl
from difflab.simulators import Fluid
from tests.helpers import close
from tests.simulators.test_fluid import CHANNEL, ball

# Ghia, Ghia and Shin (1982): the speed along the lid, over the lid's, up the middle of the cavity.
HEIGHTS = [0.0547, 0.1719, 0.2813, 0.5, 0.7344, 0.8516, 0.9531]
GHIA = {
    100: [-0.03717, -0.10150, -0.15662, -0.20581, 0.00332, 0.23151, 0.68717],
    1000: [-0.18109, -0.38289, -0.27805, -0.06080, 0.18719, 0.33304, 0.46604],
}


def last(sim, steps, **fields):
    return dl.rollout(sim, sim.initial_state(**fields), steps, every=steps)[-1]


def places(*shape):
    return torch.meshgrid(*(torch.arange(side, dtype=torch.float64) for side in shape), indexing="ij")


def taylor_green(n, shift=(0, 0)):
    (row, column), k = (axis - by for axis, by in zip(places(n, n), shift, strict=True)), 2 * math.pi / n
    down, across = (k * (row - 0.5)).sin() * (k * column).cos(), -(k * row).cos() * (k * (column - 0.5)).sin()
    return 0.5 * torch.stack([down, across], dim=-1)


def divergence(velocity):
    """Where the upper sides are walls, or periodic."""
    return sum(part.roll(-1, axis + 1) - part for axis, part in enumerate(velocity.unbind(-1)))


def test_a_taylor_green_vortex_decays_at_its_rate_with_its_pressure():
    end, k = last(Fluid(64, viscosity=0.05), 256, velocity=taylor_green(64)), 2 * math.pi / 64
    left = float(end.velocity.norm() / taylor_green(64).norm())
    assert -math.log(left) == pytest.approx(2 * 0.05 * k**2 * 256, rel=0.01)
    close(end.pressure[0].double(), (0.5 * left) ** 2 / 4 * sum((2 * k * axis).cos() for axis in places(64, 64)), 0.01)


@pytest.mark.parametrize("wind", [(0, 0), (0.125, 0.25)])
def test_its_error_falls_fourfold_as_the_grid_doubles(wind):
    """At rest its advection is all pressure, so it also drifts."""
    errors = []
    for n in (16, 32, 64):
        sim, stream = Fluid(n, viscosity=n / 1280, dtype=torch.float64), torch.tensor(wind)
        exact = taylor_green(n, 2 * n * stream) * math.exp(-2 * (n / 1280) * (2 * math.pi / n) ** 2 * 2 * n) + stream
        errors.append(float((last(sim, 2 * n, velocity=taylor_green(n) + stream).velocity - exact).abs().max()))
    assert [errors[0] / errors[1], errors[1] / errors[2]] == pytest.approx([4, 4], rel=0.05)


def test_without_viscosity_ten_turnovers_keep_the_energy():
    row, column = places(64, 64)
    stream = sum((2 * math.pi * (a * row + b * column) / 64 + a).sin() for a, b in ((1, 2), (3, -1), (2, 2)))
    eddies = torch.stack([stream.roll(-1, 1) - stream, stream - stream.roll(-1, 0)], dim=-1)
    eddies = 0.5 * eddies / eddies.abs().max()

    def lost(velocity, substeps):
        end = last(Fluid(64, substeps=substeps), 10 * 128, velocity=velocity)
        return 1 - end.velocity.square().sum() / velocity.square().sum()

    assert abs(lost(taylor_green(64), None)) < 1e-4
    assert 0 < lost(eddies, 2) < lost(eddies, 1) / 4 < 0.004  # these break up, and only the steps in time damp them


@pytest.mark.parametrize(
    ("size", "reynolds", "steps", "limit"),
    [
        (48, 100, 1500, 0.01),
        pytest.param(128, 100, 5000, 0.01, marks=pytest.mark.slow),
        pytest.param(128, 1000, 15000, 0.02, marks=pytest.mark.slow),
    ],
)
def test_the_cavity_is_ghias(size, reynolds, steps, limit):
    sim = Fluid(size, viscosity=0.5 * size / reynolds, boundary="no-slip", wall_velocity={"top": (0, 0.5)})
    speeds = last(sim, steps).velocity[0, :, size // 2, 1].flip(0) / 0.5
    assert np.interp(HEIGHTS, (np.arange(size) + 0.5) / size, speeds) == pytest.approx(GHIA[reynolds], abs=limit)


@pytest.mark.parametrize("diameter", [20, pytest.param(40, marks=pytest.mark.slow)])
@pytest.mark.parametrize("is_sharp", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_cylinder_is_schafer_and_tureks(diameter, is_sharp):
    """Their case 2D-1 (1996): a diameter of 0.1 in a channel of 0.41 by 2.2, at a mean speed of 0.2."""
    rows, columns, speed = round(4.1 * diameter), 22 * diameter, 0.3
    height = (torch.arange(rows) + 0.5) / rows
    inflow = torch.stack([0 * height, 6 * speed * height * (1 - height)], dim=-1)
    distance = torch.hypot(*((axis + 0.5) / 8 - 2 * diameter for axis in places(8 * rows, 8 * columns)))
    solid = avg_pool2d((distance < diameter / 2).float()[None], 8)[0]
    walls = {"boundary": CHANNEL, "wall_velocity": {"left": inflow}, "solid": solid.round() if is_sharp else solid}
    sim = Fluid((rows, columns), viscosity=speed * diameter / 20, **walls)
    end = last(sim, 50 * diameter, velocity=inflow[:, None].expand(rows, columns, 2))
    assert 2 * end.solid_force[0, 1] / (speed**2 * diameter) == pytest.approx(5.5795, rel=0.03)
    line, front, back = (
        end.pressure[0, 2 * diameter - 1 : 2 * diameter + 1].mean(0),
        3 * diameter // 2,
        5 * diameter // 2,
    )
    on_surface = 1.5 * (line[front - 1] - line[back]) - 0.5 * (line[front - 2] - line[back + 1])  # from two cells
    assert on_surface * (0.2 / speed) ** 2 == pytest.approx(0.11752, rel=0.03)


@pytest.mark.parametrize("share", [0, 0.3, 0.8])
def test_shear_over_a_wall_is_exact_wherever_in_a_cell_the_wall_lies(share):
    solid = torch.tensor([0, 0, 0, 0, 0, share, 1, 1], dtype=torch.float64)[:, None].expand(8, 18)
    boundary = {"top": "no-slip", "left": "periodic", "right": "periodic"}
    end = last(Fluid((8, 18), viscosity=0.25, boundary=boundary, wall_velocity={"top": (0, 0.2)}, solid=solid), 600)
    gap = 6 - share
    close(end.velocity[0, :5, 0, 1], 0.2 * (1 - (torch.arange(5).double() + 0.5) / gap), 1e-3)
    assert end.solid_force[0, 1] == pytest.approx(18 * 0.25 * 0.2 / gap, rel=1e-3)


@pytest.mark.slow
def test_a_square_duct_has_its_flow_rate():
    """Q = 0.035144 f a⁴ / ν (Boussinesq, 1868)."""
    boundary = dict.fromkeys(["front", "back", "top", "bottom"], "no-slip") | {"left": "periodic", "right": "periodic"}
    end = last(Fluid((24, 24, 2), viscosity=0.2, boundary=boundary, force=(0, 0, 1e-3)), 1500)
    assert end.velocity[0, :, :, 0, 2].sum() == pytest.approx(0.035144 * 1e-3 * 24**4 / 0.2, rel=0.01)


@pytest.mark.parametrize("sharpness", [1, 1e9])
def test_still_water_stays_still_and_lifts_by_archimedes(sharpness):
    solid = ball((20, 22), 5, sharpness)
    end = last(Fluid((20, 22), viscosity=0.1, boundary="no-slip", solid=solid, force=(0.01, 0)), 5)
    assert end.velocity.abs().max() < 1e-10
    close(end.solid_force[0], torch.stack([-0.01 * solid.sum(), 0 * solid.sum()]), 1e-8)
    close(end.pressure[0, :, 0].diff(), torch.full((19,), 0.01, dtype=torch.float64), 1e-8)


@pytest.mark.parametrize("columns", [slice(0, 5), slice(6, 12), slice(15, None)])
@pytest.mark.parametrize("boundary", [CHANNEL, {"top": "no-slip", "bottom": "no-slip"}])
def test_the_force_on_a_step_that_touches_the_sides_has_no_jump_as_it_closes(columns, boundary):
    def force_and_gradient(share, dtype):
        solid, speeds = torch.zeros(20, 22, dtype=dtype), {"left" if "left" in boundary else "top": (0, 0.2)}
        solid[14:, columns] = share
        sim = Fluid((20, 22), viscosity=0.1, boundary=boundary, wall_velocity=speeds, solid=torch.nn.Parameter(solid))
        force = last(sim, 30).solid_force[0]
        return force.detach().double(), torch.autograd.grad(force.sum(), sim.solid)[0].double()

    force, gradient = force_and_gradient(1, torch.float64)
    close(force_and_gradient(1 - 1e-6, torch.float64)[0], force, 1e-4)
    for share in (1, 1 - 1e-6):
        close(force_and_gradient(share, torch.float32)[1], gradient, 0.01)


def test_water_presses_a_block_on_the_floor_only_from_above():
    solid = torch.zeros(20, 22, dtype=torch.float64)
    solid[14:, 6:11] = 1
    end = last(Fluid((20, 22), viscosity=0.1, boundary={"top": "open"}, solid=solid, force=(0.01, 0)), 2)
    assert end.solid_force[0, 0] == pytest.approx(5 * 0.01 * 14.5)  # the pressure is 0 half a cell above the top


@pytest.mark.parametrize("viscosity", [0, 0.1])
def test_nothing_crosses_a_wall_of_one_cell_and_each_room_has_its_own_pressure(viscosity):
    solid = torch.zeros(20, 22).index_fill(1, torch.tensor([9]), 1)
    sim, smoke = Fluid((20, 22), viscosity=viscosity, boundary="walled", solid=solid, buoyancy=0.02), torch.rand(20, 22)
    end = last(sim, 100, density=smoke * (torch.arange(22) < 9))
    assert end.velocity[0, :, :9].abs().max() > 0.01
    assert end.velocity[0, :, 9:].abs().max() < 1e-6
    assert end.density[0, :, 9:].sum() < 1e-6
    assert end.pressure[0, :, 9:].abs().max() < 1e-5
    assert end.pressure[0, :, :9].mean().abs() < 1e-6


@pytest.mark.parametrize("shape", [(64, 64), pytest.param((24, 32, 24), marks=pytest.mark.slow)])
def test_a_closed_box_keeps_its_mass_and_its_bounds(shape):
    puff = ball(shape, shape[-1] / 8).roll(shape[-2] // 4, -2)
    sim = Fluid(shape, boundary="walled", buoyancy=0.02, solid=ball(shape, 3, 1).roll(-4, -2), dtype=torch.float32)
    path = dl.rollout(sim, sim.initial_state(density=puff), 1000, every=20)
    assert (path.density.double().flatten(1).sum(1) / puff.sum() - 1).abs().max() < 1e-5
    assert -1e-9 < path.density.min() < path.density.max() < 1 + 1e-5
    assert path.density[5, 0].movedim(-2, 0)[: shape[-2] // 2].sum() > 0.05 * puff.sum()  # it rose


@given(st.integers(0, 2**31), st.floats(0.1, 1.49), st.floats(0, 1))
def test_any_density_stays_bounded_up_to_the_longest_step(seed, courant, share):
    smoke = (torch.rand(7, 18, generator=torch.Generator().manual_seed(seed)) * 3).floor() + 1
    wind = courant * torch.tensor([share, share - 1]).expand(7, 18, 2)
    path = dl.rollout(sim := Fluid((7, 18)), sim.initial_state(velocity=wind, density=smoke), 10)
    assert 1 - 1e-6 <= path.density.min() < path.density.max() <= 3 + 1e-6


def test_the_density_is_carried_to_second_order():
    errors = []
    for n in (32, 64, 128):
        wave = math.prod((2 * math.pi * axis / n).sin() for axis in places(n, n))
        end = last(Fluid(n), 2 * n, velocity=torch.tensor([0.5, -0.5]).expand(n, n, 2), density=wave)
        errors.append(float((end.density - wave).abs().mean()))
    assert min(errors[0] / errors[1], errors[1] / errors[2]) > 3.5


def test_buoyancy_is_of_second_order_in_time():
    row, column = places(20, 22)
    smoke, options = torch.exp(-((row - 12) ** 2 + (column - 9) ** 2) / 20), {"buoyancy": 0.05, "dtype": torch.float64}
    ends = [
        last(Fluid((20, 22), boundary="walled", substeps=n, **options), 15, density=smoke).velocity for n in (1, 2, 4)
    ]
    assert (ends[0] - ends[1]).norm() / (ends[1] - ends[2]).norm() > 3.5


@pytest.mark.parametrize("shape", [(61, 47), (3, 200), pytest.param((19, 22, 25), marks=pytest.mark.slow)])
@pytest.mark.parametrize("boundary", ["periodic", "walled"])
def test_the_solve_converges_among_scattered_solids(shape, boundary):
    """So many of them seal off pockets, and leave narrow passages."""
    solid = (torch.rand(shape) < 0.3).double()
    end = last(Fluid(shape, boundary=boundary, solid=solid), 2, velocity=0.1 * torch.randn(*shape, len(shape)))
    assert divergence(end.velocity).abs().max() < 1e-10
    assert (end.velocity[0] * solid[..., None]).abs().max() < 1e-9 < 0.01 < end.velocity.abs().max()


@pytest.mark.slow
def test_eddies_leave_by_open_sides_without_feeding_on_them():
    source = 0.05 * ball((64, 64), 4).roll(20, 0)
    sim = Fluid(64, viscosity=0.01, boundary="open", source=source, buoyancy=0.01, substeps=2, dtype=torch.float32)
    path = dl.rollout(sim, sim.initial_state(), 6000, every=100)
    assert path.velocity.abs().max() < 1.5
    assert path.density[30:].sum((1, 2, 3)).max() < 300 * source.sum()


def test_vorticity_is_the_curl():
    sim, k = Fluid(64, dtype=torch.float64), 2 * math.pi / 64
    found, (row, column) = sim.vorticity(sim.initial_state(velocity=taylor_green(64))), places(64, 64)
    close(found[0], k * (k * row).sin() * (k * column).sin(), 0.01)
    spin, sim = torch.tensor([0.1, 0.2, 0.3]).double(), Fluid((5, 6, 7), boundary="open", dtype=torch.float64)
    rigid = torch.linalg.cross(spin.expand(5, 6, 7, 3), torch.stack(places(5, 6, 7), dim=-1))
    close(sim.vorticity(sim.initial_state(velocity=rigid))[0], 2 * spin.expand(5, 6, 7, 3), 1e-12)
