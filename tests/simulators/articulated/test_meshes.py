"""Hulls of many vertices: MuJoCo's contacts on a plane, and no pair lost to culling."""

import mujoco
import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from difflab.simulators import Articulated
from tests.simulators.articulated import oracle
from tests.simulators.articulated.random_models import SHAPES, tag
from tests.simulators.articulated.touching import (
    contacts,
    contacts_by_mujoco,
    geom,
    mismatch,
    pair_model,
    pebble,
    sole,
    touching,
)


@pytest.mark.parametrize("vertices", [sole(3), sole(4), sole(9), sole(150), pebble(2000)], ids=len)
def test_a_mesh_on_a_plane_has_mujocos_very_contacts(vertices):
    m = pair_model("plane", "mesh", vertices=vertices)
    d, draw = mujoco.MjData(m), np.random.default_rng(0)
    nearly_flat = Rotation.from_rotvec(draw.normal(size=(30, 3)) * [0.005, 0.005, 1]).as_quat(scalar_first=True)
    poses = np.r_[touching(m, 30), np.c_[np.tile([0, 0, 0.0195], (30, 1)), nearly_flat]]
    for d.qpos, found in zip(poses, contacts(m, torch.tensor(poses)).numpy(), strict=True):
        mujoco.mj_fwdPosition(m, d)
        assert np.count_nonzero(found[:, 0]) == d.ncon
        np.testing.assert_allclose(found[: d.ncon, 4:], d.contact.pos, atol=1e-12)


def test_a_foot_slides_to_rest_as_in_mujoco():
    m = pair_model("plane", "mesh", vertices=sole(40))
    qpos, qvel, ctrl = np.array([0, 0, 0.03, 1, 0.02, 0.03, 0]), np.array([1.0, 0.4, 0, 0, 0, 3]), np.zeros((200, 0))
    ours = oracle.states_of(Articulated(m, dtype=torch.float64), qpos, qvel, ctrl[:, None])[:, 0].numpy()
    np.testing.assert_allclose(ours[1:], oracle.Run(m, qpos, qvel, ctrl).states[1:], atol=1e-6)


@pytest.mark.parametrize("vertices", [sole(150), pebble(2000)], ids=len)
def test_the_climb_finds_the_contacts_of_large_hulls(vertices):
    m = pair_model("mesh", "mesh", vertices=vertices)
    poses = touching(m, 60, deepest=0.002)
    for qpos, found in zip(poses, contacts(m, torch.tensor(poses)).numpy(), strict=True):
        assert mismatch(found, contacts_by_mujoco(m, qpos)) < 1e-4  # merged faces are not quite flat


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_culling_loses_no_pair_in_a_crowd(seed):
    """Without gravity or speed, a body accelerates only if it touches another."""
    draw = np.random.default_rng(seed)
    shapes = (
        geom(SHAPES[draw.integers(len(SHAPES))], draw.uniform(0.02, 0.1, 3), margin=draw.choice([0, 0.03]))
        for _ in range(40)
    )
    bodies = (
        tag("body", tag("freejoint"), shape, pos=[0.05 * k, *draw.uniform(0, 0.55, 2)], quat=draw.normal(size=4))
        for k, shape in enumerate(shapes)
    )
    assets = tag("asset", tag("mesh", name="stone", vertex=pebble(100) + np.eye(3)[0] * 0.05))
    m = mujoco.MjModel.from_xml_string(tag("mujoco", tag("option", gravity=[0] * 3), assets, tag("worldbody", *bodies)))
    robot, expected = Articulated(m, dtype=torch.float64), oracle.Run(m, m.qpos0, np.zeros(m.nv), np.zeros((1, 0)))
    moves = expected.qvel[1].reshape(-1, 6).any(1)
    assert 5 < moves.sum() < 35
    assert robot(robot.initial_state()).qvel.reshape(-1, 6).any(1).tolist() == moves.tolist()


def test_a_mesh_that_was_compiled_without_a_hull_is_refused_once_it_may_touch():
    shape = tag("mesh", name="stone", vertex=np.eye(4, 3), face=[0, 1, 2, 0, 3, 1, 1, 3, 2, 2, 3, 0])
    body = tag("body", tag("freejoint"), geom("sphere", [0.1]), geom("mesh", None, contype=0, conaffinity=0))
    m = mujoco.MjModel.from_xml_string(
        tag("mujoco", tag("asset", shape), tag("worldbody", geom("plane", [1] * 3), body))
    )
    m.geom_contype = 1
    with pytest.raises(ValueError, match="'stone' has no hull"):
        Articulated(m)
