"""Solids on height fields."""

import mujoco
import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import difflab as dl
from difflab.simulators import Articulated
from tests.contract import assert_curvature_is_right, assert_modes_agree
from tests.simulators.articulated import oracle
from tests.simulators.articulated.random_models import SHAPES, tag
from tests.simulators.articulated.touching import MOST, STONE, contacts, geom

FLAT = np.full((9, 9), 0.5)
ROUGH = np.random.default_rng(0).uniform(0.3, 0.7, (13, 17))
SIZE = [0.05, 0.08, 0.06]


def terrain(heights, shape, size=SIZE, half=0.5):
    field = tag("hfield", name="ground", nrow=len(heights), ncol=len(heights[0]), size=[half, half, 0.1, 0.2])
    world = tag(
        "worldbody", tag("geom", type="hfield", hfield="ground"), tag("body", tag("freejoint"), geom(shape, size))
    )
    m = mujoco.MjModel.from_xml_string(
        tag("mujoco", tag("asset", field, tag("mesh", name="stone", vertex=STONE)), world)
    )
    m.hfield_data = np.ravel(heights)
    return oracle.converged(m)


def lowered(m, count, reach=0.35):
    """Random poses, each brought down until MuJoCo finds it about 1 mm deep. Returns them, and the exact depths."""
    draw, d, poses, depths = np.random.default_rng(0), mujoco.MjData(m), [], []
    for _ in range(count):
        place, turn, low, high = draw.uniform(-reach, reach, 2), draw.normal(size=4), 0.0, 0.3
        for _ in range(18):
            d.qpos = np.r_[place, middle := (low + high) / 2, turn / np.linalg.norm(turn)]
            mujoco.mj_fwdPosition(m, d)
            depth = d.contact.dist.min(initial=0)
            low, high = (middle, high) if depth < -1e-3 else (low, middle)
        poses.append(d.qpos.copy())
        depths.append(depth)
    return np.array(poses), np.array(depths)


def sunk(m, ends, depth):
    """From each pose outside the ground toward one inside, that far past where MuJoCo first finds a contact."""
    d, poses = mujoco.MjData(m), []
    for outside, inside in zip(*ends, strict=True):
        heading = (inside - outside) / np.linalg.norm(inside - outside)
        for _ in range(14):
            d.qpos = middle = (outside + inside) / 2
            mujoco.mj_kinematics(m, d)
            mujoco.mj_collision(m, d)
            outside, inside = (outside, middle) if d.ncon else (middle, inside)
        poses.append(middle + depth * heading)
    return torch.tensor(np.array(poses))


def run(m, qpos, steps, qvel=(0,) * 6):
    robot = Articulated(m, dtype=torch.float64)
    return oracle.states_of(robot, np.array(qpos, float), np.array(qvel, float), np.zeros((steps, 1, 0)))[:, 0].numpy()


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
def test_the_depth_on_rough_ground_is_mujocos_and_contacts_have_their_slopes(shape):
    m = terrain(ROUGH, shape)
    poses, depths = lowered(m, 80)
    qpos = torch.tensor(poses, requires_grad=True)
    found = contacts(m, qpos)
    errors = np.abs(found[:, :, 0].amin(1).detach().numpy() - depths)
    assert np.median(errors) < 1e-6
    assert np.quantile(errors, 0.95) < 1e-4
    assert errors.max() < 5e-4  # MuJoCo's is that of one prism, which beside a ridge is not the least
    weights, push = torch.randn(MOST, 7, dtype=torch.float64), torch.randn_like(qpos)
    slopes = (torch.autograd.grad((found * weights).sum(), qpos)[0] * push).sum(1)
    ahead, behind = ((contacts(m, qpos.detach() + by * push) * weights).sum((1, 2)) for by in (1e-8, -1e-8))
    torch.testing.assert_close(slopes, (ahead - behind) / 2e-8, rtol=1e-5, atol=1e-5)


@pytest.mark.slow
def test_a_rim_beside_a_steep_ridge_touches_and_is_never_thrown():
    m = terrain(np.random.default_rng(0).uniform(0, 1, (11, 11)), "cylinder")
    poses, depths = lowered(m, 2000)
    shares = contacts(m, torch.tensor(poses))[:, :, 0].amin(1).numpy() / depths
    assert (shares < 0.9).mean() < 0.003
    assert shares.max() < 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "nodes", "missed", "deepest"),
    [
        *((shape, 11, 0, 2) for shape in SHAPES),  # slopes of up to 45° along the grid
        *((shape, 25, 5, 2.5) for shape in ("box", "mesh", "cylinder")),  # and 67°
    ],
)
def test_a_solid_that_has_sunk_into_steep_peaks_touches_them_at_about_that_depth(shape, nodes, missed, deepest):
    m = terrain(np.random.default_rng(1).uniform(0, 1, (nodes, nodes)), shape)
    draw = np.random.default_rng(0)
    low = np.c_[draw.uniform(-0.35, 0.35, (3000, 2)), np.zeros(3000), Rotation.random(3000, draw).as_quat()]
    poses = sunk(m, (low + 0.3 * np.eye(7)[2], low), 0.002)
    shares = contacts(m, poses)[:, :, 0].amin(1) / -0.002
    assert (shares <= 0).sum() <= missed
    assert shares.max() < deepest
    assert contacts(m, poses + 0.0022 * torch.eye(7)[2]).any(2).any(1).sum() <= 3  # MuJoCo's first may be late


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "missed"), [("box", 0), ("mesh", 0), ("cylinder", 5)])
def test_a_solid_that_kicks_a_step_is_pushed_back_and_not_lifted(shape, missed):
    heights, draw = np.zeros((101, 101)), np.random.default_rng(0)
    heights[:, 50:] = 1
    m = terrain(heights, shape)
    places = np.c_[np.full(500, 0.05), draw.uniform(-0.3, 0.3, 500), draw.uniform(0.11, 0.14, 500)]
    inside = np.c_[places, Rotation.random(500, draw).as_quat()]
    shares = contacts(m, sunk(m, (inside - 0.25 * np.eye(7)[0], inside), 0.002))[:, :, 0].amin(1) / -0.002
    assert (shares <= 0).sum() <= missed
    assert shares.max() < 3.1


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["sphere", "box", "cylinder", "ellipsoid", "mesh"])
def test_flat_ground_is_a_plane_whose_seams_catch_nothing(shape):
    m, qpos, qvel = terrain(FLAT, shape), [0, 0, 0.14, 1, 0, 0, 0], [1, 1, 0, 0, 0, 0]
    body = tag("body", tag("freejoint"), geom(shape, SIZE))
    world = tag("worldbody", geom("plane", [1] * 3, pos=[0, 0, 0.05]), body)
    plane = mujoco.MjModel.from_xml_string(tag("mujoco", tag("asset", tag("mesh", name="stone", vertex=STONE)), world))
    expected = oracle.Run(oracle.converged(plane), qpos, qvel, np.zeros((100, 0))).states
    np.testing.assert_allclose(run(m, qpos, 100, qvel), expected, atol=1e-6)


@pytest.mark.slow
def test_a_ball_rolls_over_rough_ground_as_in_mujoco():
    """Just past a ridge, MuJoCo has a second contact with the triangle behind."""
    m, qpos, qvel = terrain(ROUGH, "sphere"), [-0.2, 0.1, 0.125, 1, 0, 0, 0], [0.7, -0.2, 0, 0, 0, 0]
    expected = oracle.Run(m, qpos, qvel, ctrl := np.zeros((300, 0)))
    ends = oracle.states_of(Articulated(m, dtype=torch.float64), expected.qpos[:-1], expected.qvel[:-1], ctrl[None])[-1]
    contact_counts = np.array([len(geoms) // 8 for *_, geoms in expected.constraints])
    assert (contact_counts == 1).sum() > 50
    assert oracle.distance(ends.numpy(), expected.states[1:])[contact_counts <= 1].max() < 1e-4


@pytest.mark.parametrize(
    ("shape", "size", "turn"),
    [
        ("box", [0.2, 0.2, 0.02], [1, 0, 0, 0]),
        ("box", [0.3, 0.03, 0.02], [1, 0, 0, 0.1]),
        ("cylinder", [0.25, 0.02], [1, 0, 0, 0]),
        ("capsule", [0.02, 0.3], [1, 0, 1, 0]),
    ],
)
def test_a_solid_rests_on_a_plateau_that_it_overhangs(shape, size, turn):
    heights = np.zeros((9, 9))
    heights[3:6, 3:6] = 1
    end = run(terrain(heights, shape, size), [0.02, 0.01, 0.121, *turn], 300)[-1]
    np.testing.assert_allclose(end[:3], [0.02, 0.01, 0.12], atol=5e-4)
    assert np.abs(end[7:]).max() < 1e-3


@pytest.mark.parametrize("shape", ["sphere", "box"])
def test_the_wall_stops_a_solid_from_outside(shape):
    m = terrain(FLAT, shape)
    m.opt.gravity = 0
    end = run(m, [0.56, 0.03, -0.07, 1, 0, 0, 0], 100, [-0.5, 0, 0, 0, 0, 0])[-1]
    assert end[0] > 0.549
    assert end[2] == pytest.approx(-0.07, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
def test_nothing_falls_through_or_is_flung_in_float32(shape):
    m = terrain(np.random.default_rng(1).uniform(0, 1, (25, 25)), shape, half=1)
    robot = Articulated(m, dtype=torch.float32)
    path = dl.rollout(robot, robot.initial_state(qpos=lowered(m, 16)[0] + 0.1 * np.eye(7)[2]), 500)
    assert path.qpos[..., 2].min() > 0.03
    assert path.qvel[..., :3].norm(dim=-1).max() < 2.5


@pytest.mark.slow
def test_tangents_and_second_derivatives_are_right():
    m = terrain(ROUGH, "capsule")
    robot, given = Articulated(m, impacts="exact", dtype=torch.float64), {"qpos": torch.tensor(lowered(m, 8)[0])}

    def end(given):
        return dl.rollout(robot, robot.initial_state(qpos=given["qpos"]), 5).qvel[-1]

    assert_modes_agree(end, given)
    assert_curvature_is_right(end, given)


def test_a_film_shows_the_ground():
    robot = Articulated(terrain(ROUGH, "sphere"))
    (vertices, triangles, _), _ = robot.appearance()["meshes"](robot.initial_state())
    np.testing.assert_allclose(vertices[:, 2], 0.1 * ROUGH.ravel(), atol=1e-7)
    assert len(triangles) == 2 * 12 * 16
