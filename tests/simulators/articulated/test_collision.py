"""The contacts of each pair of shapes are MuJoCo's, and have their derivatives."""

import itertools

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
from tests.simulators.articulated.touching import (
    MOST,
    STONE,
    contacts,
    contacts_by_mujoco,
    geom,
    lying,
    mismatch,
    pair_model,
    pebble,
    sole,
    touching,
)

PAIRS = [*(("plane", shape) for shape in SHAPES), *itertools.combinations_with_replacement(SHAPES, 2)]
BRICK = np.array(list(itertools.product((-0.1, 0.1), (-0.08, 0.08), (-0.06, 0.06))))


FLAT_PAIRS = [
    pair for pair in PAIRS if {"capsule", "cylinder", "box", "mesh"}.issuperset(pair) and pair[1] != "capsule"
]
PRISM = sole(12) * [1, 1.5, 3]


def assert_contacts_are_mujocos(m, poses, dtype=torch.float64):
    """MuJoCo's search leaves an error on a curved surface, and a mesh's merged faces are not quite flat."""
    are_boxes = (m.geom_type == oracle.BOX).all()
    tolerance = 1e-4 + are_boxes * m.geom_margin[0]  # boxes' edges that pass each other within the margin
    found = contacts(m, torch.tensor(poses), dtype).numpy()
    errors = np.array([mismatch(own, contacts_by_mujoco(m, qpos)) for qpos, own in zip(poses, found, strict=True)])
    may_tie = (found.any(2).sum(1) == 4) & (oracle.CYLINDER in m.geom_type)  # rounding picks among a cap's corners
    assert (errors[~may_tie] < tolerance).all()
    assert np.isfinite(errors).all()
    assert (errors < tolerance).mean() > 0.85
    assert np.median(errors) < (2e-5 if np.isin(m.geom_type, (oracle.ELLIPSOID, oracle.CYLINDER)).any() else 1e-6)


def assert_slopes_are_right(m, poses):
    qpos = torch.tensor(poses, requires_grad=True)
    weights, push = torch.randn(MOST, 7, dtype=torch.float64), torch.randn_like(qpos)
    slopes = (torch.autograd.grad((contacts(m, qpos) * weights).sum(), qpos)[0] * push).sum(1)
    ahead, behind = ((contacts(m, qpos.detach() + by * push) * weights).sum((1, 2)) for by in (1e-8, -1e-8))
    torch.testing.assert_close(slopes, (ahead - behind) / 2e-8, rtol=1e-5, atol=1e-6)


def depth_by_mujoco(m, qpos):
    d = mujoco.MjData(m)
    d.qpos = qpos
    mujoco.mj_kinematics(m, d)
    return max(-mujoco.mj_geomDistance(m, d, 0, 1, 1, None), 0)


def flat_poses(m, count, **keywords):
    """Without those in which two round sides are parallel, where MuJoCo has one contact of two."""
    poses = lying(m, count, **keywords)
    has_sides = np.isin(m.geom_type, (oracle.CAPSULE, oracle.CYLINDER)).all()
    axes = Rotation.from_quat(poses[:, 3:], scalar_first=True).apply([0, 0, 1])
    return poses[~(has_sides & (np.abs(axes[:, 2]) > 0.9999) & (np.hypot(*poses[:, :2].T) > 0.14))]


@pytest.mark.parametrize(("base", "tip"), PAIRS)
def test_contacts_are_mujocos_and_have_their_slopes(base, tip):
    m = pair_model(base, tip, vertices=PRISM)
    poses = np.r_[touching(m, 20), flat_poses(m, 40) if (base, tip) in FLAT_PAIRS else touching(m, 40, seed=1)]
    assert_contacts_are_mujocos(m, poses)
    assert_slopes_are_right(m, poses)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize(("margin", "deepest"), [(0, 0.004), (0, 0.04), (0.003, -0.003)])
@pytest.mark.parametrize(
    ("base", "tip", "vertices"),
    [*((*pair, PRISM) for pair in FLAT_PAIRS), ("mesh", "mesh", STONE), ("mesh", "mesh", pebble(500))],
    ids=lambda own: own if isinstance(own, str) else len(own),
)
def test_flat_contacts_are_mujocos_at_any_depth(base, tip, vertices, margin, deepest, dtype):
    m = pair_model(base, tip, vertices=vertices, margin=margin)
    assert_contacts_are_mujocos(m, flat_poses(m, 200, seed=2, deepest=deepest), dtype)


@pytest.mark.slow
@pytest.mark.parametrize("margin", [0, 0.02])
@pytest.mark.parametrize(("base", "tip"), [*FLAT_PAIRS, ("sphere", "box"), ("ellipsoid", "cylinder")])
def test_contacts_have_tangents_and_second_derivatives_also_to_sizes(base, tip, margin):
    m = pair_model(base, tip, vertices=PRISM, margin=margin)
    poses = np.r_[touching(m, 20, deepest=0.004 - margin), lying(m, 60, deepest=0.004 - margin)]
    given = {"qpos": torch.tensor(poses), "size": torch.tensor(m.geom_size)}

    def find(own):
        return contacts(m, own["qpos"], geom_size=own["size"])

    assert_slopes_are_right(m, poses)
    dl.gradcheck(lambda size: find(given | {"size": size}), given["size"])
    assert_modes_agree(find, given)
    assert_curvature_is_right(find, given)


@pytest.mark.slow
@pytest.mark.parametrize("base", ["sphere", "capsule", "cylinder", "box", "mesh"])
@pytest.mark.parametrize("tip", ["cylinder", "box", "mesh"])
def test_a_thin_solid_that_pierces_another_has_mujocos_contacts(base, tip):
    m, draw = pair_model(base, tip, size=(0.01, 0.15, 0.02), vertices=PRISM), np.random.default_rng(0)
    poses = np.c_[draw.uniform(-0.05, 0.05, (200, 3)), Rotation.random(200, draw).as_quat()]
    assert_contacts_are_mujocos(m, poses)
    assert_slopes_are_right(m, poses)
    assert_curvature_is_right(lambda own: contacts(m, own["qpos"]), {"qpos": torch.tensor(poses)})


@pytest.mark.slow
@pytest.mark.parametrize(("base", "tip"), [pair for pair in PAIRS if pair[0] != "plane"])
def test_rounding_changes_no_contact_and_exact_alignment_no_depth(base, tip):
    """Aligned, the searches meet points that lie in a plane or coincide, and equally short ways out."""
    m, draw = pair_model(base, tip, size=(0.01, 0.15, 0.02), vertices=PRISM), np.random.default_rng(0)
    reach = m.geom_aabb[0, 3:] + 0.05
    poses = np.c_[reach * draw.uniform(-1, 1, (4000, 3)), Rotation.random(4000, draw).as_quat()]
    found, nudged = (contacts(m, torch.tensor(poses + by * draw.normal(size=poses.shape))) for by in (0, 1e-11))
    assert (found - nudged).abs().max() < 1e-5
    places = reach * draw.choice([-1, -0.9, -0.5, 0, 0, 0.5, 0.9, 1], (1000, 3))
    poses = np.c_[places, Rotation.create_group("O")[draw.integers(24, size=1000)].as_quat()]
    expected = np.array([depth_by_mujoco(m, qpos + 1e-7 * draw.normal(size=7)) for qpos in poses])
    assert (expected > 0).sum() > 100
    np.testing.assert_allclose(-contacts(m, torch.tensor(poses))[:, :, 0].amin(1), expected, rtol=0.06, atol=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("base", "tip"), [*FLAT_PAIRS, ("plane", "mesh"), ("plane", "cylinder")])
def test_without_multiccd_contacts_are_mujocos_too(base, tip):
    m = pair_model(base, tip, vertices=PRISM)
    m.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_MULTICCD)
    assert_contacts_are_mujocos(m, touching(m, 60) if base == "plane" else lying(m, 60))


def rest(m, qpos, steps, dtype=torch.float64):
    """Where difflab and MuJoCo end, and difflab's last speed."""
    ctrl = np.zeros((steps, 0))
    ours = oracle.states_of(Articulated(m, dtype=dtype), qpos, np.zeros(m.nv), ctrl[:, None])[-1, 0].numpy()
    return ours[: m.nq], oracle.Run(m, qpos, np.zeros(m.nv), ctrl).qpos[-1], np.abs(ours[m.nq :]).max()


@pytest.mark.parametrize("dtype", [torch.float64, pytest.param(torch.float32, marks=pytest.mark.slow)])
@pytest.mark.parametrize("base", ["plane", "box", "cylinder", "mesh"])
@pytest.mark.parametrize(
    ("tip", "turn", "height"),
    [
        *((shape, (1, 0, 0, 0.2), height) for shape, height in (("box", 0.06), ("cylinder", 0.08), ("mesh", 0.06))),
        *((shape, (1, 0, 1, 0), 0.05) for shape in ("capsule", "cylinder", "ellipsoid")),
    ],
)
def test_a_body_comes_to_rest_where_it_does_in_mujoco(base, tip, turn, height, dtype):
    m = pair_model(base, tip, size=(0.1, 0.06, 0.06), vertices=BRICK)
    top = 0.06 * (base != "plane")
    ours, theirs, speed = rest(m, np.r_[0.02, 0.01, top + height + 0.005, turn / np.linalg.norm(turn)], 500, dtype)
    assert np.abs(ours[:3] - theirs[:3]).max() < 5e-4
    assert np.abs(ours[3:] - theirs[3:]).max() < 5e-3
    assert speed < 5e-3


@pytest.mark.parametrize("shape", ["box", "cylinder"])
@pytest.mark.parametrize("offset", [0, 0.01])
def test_a_stack_stands(shape, offset):
    places = [[offset * (k % 2), 0, 0.05 + 0.101 * k] for k in range(4)]
    bodies = (tag("body", tag("freejoint"), geom(shape, [0.05] * 3), pos=place) for place in places)
    m = oracle.converged(
        mujoco.MjModel.from_xml_string(tag("mujoco", tag("worldbody", geom("plane", [1] * 3), *bodies)))
    )
    ours, theirs, speed = rest(m, m.qpos0, 1000)
    assert np.abs(ours - theirs).max() < 2e-3
    assert speed < 1e-3


def test_parallel_edges_carry_a_body_at_both_ends():
    """A capsule lies in the groove between two cylinders."""
    rails = (geom("cylinder", [0.05, 0.2], pos=[x, 0, 0], euler=[90, 0, 0]) for x in (-0.05, 0.05))
    body = tag("body", tag("freejoint"), geom("capsule", [0.03, 0.1]), pos=[0, 0.02, 0.065], euler=[90, 0, 0])
    m = oracle.converged(mujoco.MjModel.from_xml_string(tag("mujoco", tag("worldbody", *rails, body))))
    ours, _, speed = rest(m, m.qpos0, 500)
    assert np.abs(ours - [0, 0.02, (0.08**2 - 0.05**2) ** 0.5, *m.qpos0[3:]]).max() < 3e-4
    assert speed < 1e-3


@pytest.mark.parametrize(
    ("base", "tip"), [pytest.param(*pair, marks=[pytest.mark.slow] * (pair != ("box", "cylinder"))) for pair in PAIRS]
)
def test_the_gradient_to_sizes_and_all_else_holds_through_fifty_steps_of_contact(base, tip):
    m = pair_model(base, tip, gravity=[0, 0, -2])
    robot = Articulated(m, impacts="exact", dtype=torch.float64, dof_armature=[1e-4] * 6, dof_frictionloss=[1e-4] * 6)
    errors = dl.gradcheck(robot, robot.initial_state(qpos=touching(m, 4)), 50, every=50, tolerance=1e-4)
    assert {"parameters.geom_size", "parameters.geom_pos", "parameters.geom_solimp"} <= errors.keys()
