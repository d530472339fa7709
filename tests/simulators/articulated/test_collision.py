"""The pairs that MuJoCo collides by iteration, or for which it picks among several points."""

import itertools

import mujoco
import numpy as np
import pytest
import torch

import difflab as dl
from difflab.simulators import Articulated
from tests.simulators.articulated import oracle
from tests.simulators.articulated.random_models import SHAPES, tag
from tests.simulators.articulated.touching import MOST, contacts, deepest_by_mujoco, geom, pair_model, touching

PAIRS = [*(("plane", shape) for shape in SHAPES), *itertools.combinations_with_replacement(SHAPES, 2)]
BRICK = np.array(list(itertools.product((-0.1, 0.1), (-0.08, 0.08), (-0.06, 0.06))))


@pytest.mark.parametrize(("base", "tip"), PAIRS)
def test_depth_and_normal_are_mujocos_and_have_their_slopes(base, tip):
    m = pair_model(base, tip)
    qpos = torch.tensor(touching(m, 60), requires_grad=True)
    distances, normals = map(np.array, zip(*(deepest_by_mujoco(m, q) for q in qpos.detach().numpy()), strict=True))
    found = contacts(m, qpos)
    deepest = found[torch.arange(60), found[:, :, 0].argmin(1)].detach().numpy()
    # MuJoCo merges faces of a mesh that are nearly in one plane. A face within 0.8° of flat gives the normal.
    assert np.abs(deepest[:, 0] - distances).max() < (5e-5 if "mesh" in (base, tip) else 3e-6)
    errors = np.linalg.norm(deepest[:, 1:4] - normals, axis=1)
    assert errors.max() < 0.015
    assert np.median(errors) < 1e-4
    weights, push = torch.randn(MOST, 7, dtype=torch.float64), torch.randn_like(qpos)
    slopes = (torch.autograd.grad((found * weights).sum(), qpos)[0] * push).sum(1)
    ahead, behind = ((contacts(m, qpos.detach() + by * push) * weights).sum((1, 2)) for by in (1e-7, -1e-7))
    torch.testing.assert_close(slopes, (ahead - behind) / 2e-7, rtol=1e-6, atol=1e-6)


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
    robot = Articulated(m, dtype=torch.float64, dof_armature=[1e-4] * 6, dof_frictionloss=[1e-4] * 6)
    errors = dl.gradcheck(robot, robot.initial_state(qpos=touching(m, 4)), 50, every=50, tolerance=1e-4)
    assert {"parameters.geom_size", "parameters.geom_pos", "parameters.geom_solimp"} <= errors.keys()
