"""Nothing passes through a tool, and free tools carry loads."""

import math
import random

import pytest
import torch

import difflab as dl
from difflab.simulators import MPM, Box, Capsule, Cylinder, Sphere, Tool
from tests.helpers import close
from tests.simulators.mpm_cases import G, run

slow = pytest.mark.slow
FLOOR = 2 / 32


def tools_alone(tools, d=2, **keywords):
    return MPM([[0.11, 0.8, 0.11][:d]], **{"grid": 32, "tools": tools} | keywords)


def slab(d, low, high, reach=(-1, 2)):
    return Box([reach[0], low, reach[0]][:d], [reach[1], high, reach[1]][:d])


@pytest.mark.parametrize(
    ("d", "material", "dtype", "seeds"),
    [
        (2, "plastic", torch.float64, 4),
        *(pytest.param(2, name, torch.float32, 12, marks=slow) for name in ("plastic", "liquid", "sand", "corotated")),
        pytest.param(3, "plastic", torch.float32, 4, marks=slow),
    ],
)
def test_a_press_stalls_on_material_that_cannot_escape(d, material, dtype, seeds, device):
    """It closes on the floor, a shelf or another tool. Each environment has a speed of its own."""
    for seed in range(seeds):
        draw, anvil = random.Random(seed), ("floor", "shelf", "tool")[seed % 3]
        thickness, low = 10 ** draw.uniform(-3, -1), 2 / 16 if anvil == "floor" else 0.4
        below = slab(d, low - thickness, low)
        sim = MPM(
            slab(d, low + 0.004, low + 0.14, (0.3, 0.7)).fill(1 / 32),
            grid=16,
            material=material,
            obstacles=[below] * (anvil == "shelf"),
            tools=[Tool(slab(d, low + 0.15, low + 0.15 + thickness)), *[Tool(below)] * (anvil == "tool")],
            dtype=dtype,
            device=device,
        )
        actions = torch.zeros(120, 2, sim.action_size)
        actions[..., 1] = -torch.tensor([draw.uniform(1.5, 3), draw.uniform(3, 10)])
        path = dl.rollout(sim, sim.initial_state(2), 120, actions=actions.to(sim.default_x))
        top = path.tool_x[..., 0, 1] - thickness / 2
        bottom = path.tool_x[..., 1, 1] + thickness / 2 if anvil == "tool" else torch.full_like(top, low)
        assert (path.x[..., 1].amax(2) < top).all()
        assert (path.x[..., 1].amin(2) >= bottom).all()
        close(bottom, torch.full_like(top, low), 1e-6)
        close(path.tool_v[1, :, 0, 1], actions[0, :, 1], 1e-6)
        assert (top - bottom)[-1].max() < 0.1 / 16
        assert path.tool_v[-1].abs().max() < 1e-3


def test_a_round_tool_squeezes_the_material_out_and_goes_on():
    sim = MPM(
        slab(2, 2 / 16, 0.25, (0.3, 0.7)).fill(1 / 32),
        grid=16,
        material="plastic",
        tools=[Tool(Sphere((0.505, 0.36), 0.1))],
        dtype=torch.float64,
    )
    path = dl.rollout(sim, sim.initial_state(), 200, actions=torch.tensor([0, -1.0, 0]).expand(200, 1, 3))
    assert (path.x - path.tool_x).norm(dim=3).min() > 0.1
    assert float(path.tool_x[-1, 0, 0, 1]) == pytest.approx(0.16, abs=0.005)


@slow
@pytest.mark.parametrize("material", ["plastic", "liquid"])
@pytest.mark.parametrize(("density", "speed"), [(1e3, 0), (1e5, 5)])
def test_a_heavy_free_plate_takes_no_particle_in(material, density, speed):
    plate = Tool(slab(2, 0.55, 0.552, (0.001, 0.999)), density=density)
    x = slab(2, 0.404, 0.54, (0.3, 0.7)).fill(1 / 64)
    sim = MPM(x, grid=32, material=material, tools=[plate], obstacles=[slab(2, 0.399, 0.4)])
    path = run(sim, 0.5, 500, sim.initial_state(tool_v=[[0, -speed]]))
    arm, angle = path.x - path.tool_x, path.tool_angle
    assert (arm[..., 1] * angle.cos() - arm[..., 0] * angle.sin()).max() < -0.001
    assert path.x[..., 1].min() > 0.4


@pytest.mark.parametrize(("d", "seed"), [(2, 0), (2, 1), (2, 2), (2, 3), pytest.param(3, 4, marks=slow)])
def test_a_stack_rests_whatever_its_masses(d, seed, device):
    draw, tools, top = random.Random(seed), [], FLOOR
    for _ in range(draw.randint(2, 6)):
        low, top = top, top + 10 ** draw.uniform(-2.7, -1)
        tools.append(Tool(slab(d, low, top, (0.4, 0.6)), density=10 ** draw.uniform(-3, 3)))
    path = run(tools_alone(tools, d, device=device), 0.3, 3)
    assert (path.tool_x - path.tool_x[0]).abs().max() < 0.002 / 32


def test_a_box_rests_on_an_obstacle_that_is_flush_with_it():
    box = Tool(Box((0.3, 0.16), (0.4, 0.26)), density=1)
    path = run(tools_alone([box], obstacles=[Box((0.3, FLOOR), (0.4, 0.16))]), 1)
    assert (path.tool_x[1] - path.tool_x[0]).abs().max() < 0.002 / 32


@pytest.mark.parametrize(("speed", "spin"), [(2, 0), (300, 0), (30, 50)])
def test_a_thin_heavy_tool_stops_at_a_light_one_and_a_thin_wall(speed, spin):
    plates = [Tool(Box((0.2, 0.5), (0.202, 0.6)), density=1e3), Tool(Box((0.5, 0.3), (0.502, 0.8)), density=0.1)]
    sim = tools_alone(plates, gravity=0, obstacles=[Box((0.7, 0), (0.702, 1))])
    x = run(sim, 0.3, 300, sim.initial_state(tool_v=[[speed, 0], [0, 0]], tool_spin=[spin, 0])).tool_x[:, 0, :, 0]
    assert x.diff(dim=1).min() > 0.0019
    assert x.amax(0).tolist() == pytest.approx([0.697, 0.699], abs=1e-4)


@slow
@pytest.mark.parametrize("speed", [0.5, 20])
def test_a_driven_tool_stalls_on_a_free_one_and_still_slides(speed):
    sim = tools_alone([Tool(Box((0.4, FLOOR), (0.6, FLOOR + 0.002)), density=1), Tool(slab(2, 0.2, 0.202))])
    end = run(sim, 0.5, actions=torch.tensor([0.1, -speed, 0]).expand(500, 1, 3))[-1]
    assert (end.tool_x[0, :, 1] - FLOOR).tolist() == pytest.approx([0.001, 0.003], abs=0.03 / 32)
    assert end.tool_v[0, 1].tolist() == pytest.approx([0.1, 0], abs=1e-3)


@pytest.mark.parametrize("density", [1, 1e6])
def test_a_free_plank_on_two_posts_bears_the_weight_of_the_material(density):
    sim = MPM(
        Box((0.4, 0.33), (0.6, 0.45)).fill(1 / 64),
        grid=32,
        density=density,
        youngs_modulus=100 * density,
        damping=20,
        tools=[Tool(Box((0.2, 0.3), (0.8, 0.32)), density=1)],
        obstacles=[Box((x, 0), (x + 0.05, 0.3)) for x in (0.2, 0.75)],
    )
    end = run(sim, 0.8)[-1]
    assert float(end.tool_x[0, 0, 1]) == pytest.approx(0.31, abs=1e-5)
    assert float(end.tool_force[0, 0, 1]) == pytest.approx(-G * float(sim.mass.sum()), rel=0.01)


@slow
@pytest.mark.parametrize("material", ["liquid", "plastic", "sand"])
def test_a_light_piston_hands_its_load_to_the_material(material):
    piston = Tool(slab(2, FLOOR + 0.25, FLOOR + 0.26, (0.001, 0.999)), density=0.01, friction=0)
    load = Tool(Box((0.3, FLOOR + 0.26), (0.7, FLOOR + 0.36)), density=50)
    x = slab(2, FLOOR, FLOOR + 0.25, (0, 1)).fill(1 / 64)
    sim = MPM(x, grid=32, material=material, youngs_modulus=400, substeps=2, damping=5, tools=[piston, load])
    path = run(sim, 1.5, 150)
    assert float(path.tool_x[-1, 0, :, 1].diff()) == pytest.approx(0.055, abs=1e-5)
    assert float(path.tool_force[-20:, 0, 0, 1].mean()) == pytest.approx(G * float(sim.tool_mass.sum()), rel=0.01)


def rod(kind, start, end, radius):
    return Box([x - radius for x in start], [x + radius for x in end]) if kind is Box else kind(start, end, radius)


@slow
@pytest.mark.parametrize("kind", [Box, Capsule, Cylinder])
@pytest.mark.parametrize(("radius", "speed"), [(0.02, 0), (0.0005, 0), (0.0005, 30)])
def test_a_rod_rests_across_two_others_however_thin(kind, radius, speed):
    rails = [rod(kind, (x, 0.3, 0.1), (x, 0.3, 0.9), radius) for x in (0.213, 0.771)]
    falling = Tool(rod(kind, (0.1, 0.42, 0.5), (0.9, 0.42, 0.5), radius), density=1)
    sim = tools_alone([falling], 3, grid=16, obstacles=rails, obstacle_friction=1)
    heights = run(sim, 0.4, 400, sim.initial_state(tool_v=[[0, -speed, 0]])).tool_x[:, 0, 0, 1]
    assert [float(heights.min()), float(heights[-1])] == pytest.approx([0.3 + 2 * radius] * 2, abs=1e-5)


@slow
def test_the_rims_of_two_thin_discs_do_not_cross():
    disc = Tool(Cylinder((0.5, 0.62, 0.499), (0.5, 0.62, 0.501), 0.15), density=1, angle=(0, 0, 0.2))
    sim = tools_alone([disc], 3, obstacles=[Cylinder((0.499, 0.3, 0.5), (0.501, 0.3, 0.5), 0.15)], obstacle_friction=1)
    assert float(run(sim, 0.2, 20).tool_x[:, 0, 0, 1].min()) == pytest.approx(0.6, abs=1e-3)


@slow
def test_a_cylinder_rolls_as_a_round_one():
    sim = tools_alone([Tool(Cylinder((0.2, FLOOR + 0.1, 0.4), (0.2, FLOOR + 0.1, 0.6), 0.1), density=1)], 3)
    path = run(sim, 1, 100, sim.initial_state(tool_v=[[0.45, 0, 0]]))
    assert (path.tool_x[:, 0, 0, 1] - FLOOR - 0.1).abs().max() < 1e-5
    assert float(path.tool_v[-1, 0, 0, 0]) == pytest.approx(0.45 * 2 / 3, rel=0.01)


@slow
@pytest.mark.parametrize("density", [None, 3000])
def test_the_gradient_holds_through_a_stall(density):
    plate = Tool(Box((0.1, 0.21), (0.9, 0.23)), density=density, angle=0.01)
    x = Box((0.4, 0.13), (0.6, 0.2)).fill(1 / 32) + 0.003 * torch.rand(12, 2)
    sim = MPM(x, grid=16, material="plastic", tools=[plate], obstacles=[slab(2, 0, 0.13)], dtype=torch.float64)
    start, actions = sim.initial_state(tool_v=[[0.05, -1]]), torch.tensor([0.05, -1, 0.02]).repeat(100, 1, 1)
    actions = actions[..., : sim.action_size].double()
    assert dl.rollout(sim, start, 100, actions=actions).tool_v[-1, 0, 0, 1] > -0.5
    dl.gradcheck(sim, start, 100, actions=actions, every=100)


def heavy_over_light(d, dtype):
    """In 3-D they meet at edges. The upper one lands by step 55, and slides on."""
    below = Tool(Box([0.3, 0.127, 0.4][:d], [0.7, 0.18, 0.6][:d]), density=1, friction=0.6)
    tilt = 0.03 if d == 2 else (0.002, 0.1, 0.03)
    above = Tool(Box([0.45, 0.19, 0.3][:d], [0.55, 0.25, 0.7][:d]), density=50, friction=0.2, angle=tilt)
    sim = tools_alone([below, above], d, grid=16, dtype=dtype)
    return sim, sim.initial_state(tool_v=[[0.01, 0, 0.01][:d], [0.5, 0, 0.1][:d]])


@slow
@pytest.mark.parametrize("d", [2, 3])
def test_the_gradient_holds_through_a_heavy_tool_that_slides_over_a_light_one(d):
    sim, start = heavy_over_light(d, torch.float64)
    path = dl.rollout(sim, start, 150)
    assert math.isclose(path.tool_x[-1, 0, 1, 1], 0.208, abs_tol=0.002)
    assert path.tool_v[60:, 0, 1, 1].abs().max() < 2e-6  # it does not rattle
    dl.gradcheck(sim, start, 150, every=150)


@slow
@pytest.mark.parametrize(("d", "dtype"), [(2, torch.float64), (3, torch.float64), (3, torch.float32)])
def test_a_sliding_tools_gradient_is_the_slope_of_large_changes_too(d, dtype):
    """A contact that trips or rattles has a gradient that is true only between its trips."""
    sim, start = heavy_over_light(d, dtype)

    def slid(more):
        end = dl.rollout(sim, start, 200, every=200, parameters={"tool_friction": sim.tool_friction + more})[-1]
        return torch.cat([end.tool_x[0, 1], end.tool_v[0, 1]])

    slopes = torch.autograd.functional.jacobian(slid, torch.zeros((), dtype=dtype))
    expected = ((slid(0.01) - slid(-0.01)) / 0.02).tolist()
    assert slopes.tolist() == pytest.approx(expected, rel=0.02 if dtype == torch.float64 else 0.05, abs=0.005)


@pytest.mark.parametrize("density", [1e-3, 20])
def test_a_free_tool_that_friction_holds_on_the_material_does_not_creep(density):
    sim = MPM(
        slab(2, FLOOR, FLOOR + 0.1, (0.2, 0.6)).fill(1 / 64),
        grid=32,
        youngs_modulus=100,
        damping=30,
        friction=math.inf,
        gravity=[0.34 * G, -0.94 * G],
        tools=[Tool(Box((0.3, FLOOR + 0.1), (0.5, FLOOR + 0.12)), density=density, friction=0.8)],
    )
    assert run(sim, 2).tool_v[-1].abs().max() < 0.02 * G * sim.dt


@pytest.mark.parametrize("seed", range(4))
def test_a_feather_that_sticks_to_the_material_does_not_stir_it(seed):
    draw = random.Random(seed)
    needle = Capsule((0.45, 0.3), (0.55, 0.3), 10 ** draw.uniform(-3.5, -2))
    feather = Tool(needle, density=10 ** draw.uniform(-4, -2), friction=math.inf, angle=draw.uniform(0.5, 2.5))
    sim = MPM(slab(2, 0.15, 0.22, (0.3, 0.7)).fill(1 / 64), grid=32, gravity=0, tools=[feather])
    path = run(sim, 0.2, 200, sim.initial_state(tool_v=[[0.5, -2]]))
    assert path.tool_force.any()
    assert path.v.abs().max() < 0.2
    assert path.tool_v.norm(dim=3).max() < 2.1


@slow
def test_two_driven_jaws_lift_a_heavy_free_box():
    jaws = [Tool(Box((x, FLOOR + 0.01), (x + 0.02, FLOOR + 0.09))) for x in (0.42, 0.56)]
    sim = tools_alone([Tool(Box((0.45, FLOOR), (0.55, FLOOR + 0.1)), density=1e3), *jaws])
    actions = torch.tensor([0.1, 0, 0, -0.1, 0, 0]).repeat(1000, 1, 1)
    actions[500:, :, [1, 4]] = 0.4
    close(run(sim, 1, actions=actions).tool_x.diff(dim=0)[0, 0], [[0, 0.2], [0.01, 0.2], [-0.01, 0.2]], 0.005)


@pytest.mark.parametrize("share", [0.97, 1.03])
def test_a_ladder_stands_only_with_the_friction_that_statics_asks_for(share):
    """It leans at 45 degrees on a wall without friction."""
    reach, radius = 0.28, 0.01
    ladder = Tool(Capsule((radius, FLOOR + radius + reach), (radius + reach, FLOOR + radius), radius), density=1)
    sim = MPM([[0.9, 0.8]], grid=32, friction=share * reach / 2 / (reach + radius), tools=[ladder])
    fall = -float(run(sim, 1).tool_x[:, 0, 0, 1].diff())
    assert fall > 0.1 if share < 1 else fall < 1e-5


@pytest.mark.parametrize("share", [0.85, 1.05])
def test_a_post_one_cell_wide_tips_over_where_its_weight_leaves_its_foot(share):
    post = Tool(Box((0.5, FLOOR), (0.5 + 1 / 32, FLOOR + 4 / 32)), density=1)
    fall = -float(run(tools_alone([post], gravity=[share * G / 4, -G]), 1).tool_x[:, 0, 0, 1].diff())
    assert fall > 1 / 32 if share > 1 else abs(fall) < 1e-5
