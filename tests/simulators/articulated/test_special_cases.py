"""Starts and models that random ones never are."""

import mujoco
import numpy as np
import pytest
import torch

import difflab as dl
from difflab.simulators import Articulated
from tests.helpers import close
from tests.simulators.articulated import oracle
from tests.simulators.articulated.random_models import tag

FLOOR = tag("geom", type="plane", size=[1, 1, 1], friction=0)
ARC = [(0.5 + 0.2 * np.sin(angle), 0.2 * np.cos(angle)) for angle in np.linspace(0, np.pi, 24)]
TABLE = [(x, y, z) for x, y in [(-0.5, -0.2), (-0.5, 0.2), *ARC] for z in (-0.05, 0)]
DROP = np.random.default_rng(0).normal(size=(200, 3))


def model(*world, before="", after=""):
    return oracle.converged(mujoco.MjModel.from_xml_string(tag("mujoco", before, tag("worldbody", *world), after)))


def free(place, **geom):
    return tag("body", tag("freejoint"), tag("geom", **geom), pos=place)


def slider(height=1, simple=None, **joint):
    ball = tag("geom", size=0.1)
    return tag("body", tag("joint", name="j", type="slide", **joint), ball, pos=[0, 0, height], simple=simple)


def ends(m, steps, dtype=torch.float64):
    """difflab's last state, and MuJoCo's."""
    given = m.qpos0, np.zeros(m.nv), np.zeros((steps, m.nu))
    ours = oracle.states_of(Articulated(m, dtype=dtype), *given[:2], given[2][:, None])[-1, 0]
    return ours.double(), torch.tensor(oracle.Run(m, *given).states[-1])


def test_a_tendon_at_its_rest_length_has_its_stiffness():
    m = model(slider(), after=tag("tendon", tag("fixed", tag("joint", joint="j", coef=1), stiffness=100)))
    robot, expected = Articulated(m, impacts="exact", dtype=torch.float64), np.zeros((2, 2))
    mujoco.mjd_transitionFD(m, mujoco.MjData(m), 1e-6, True, expected, None, None, None)
    close(dl.linearise(robot, robot.initial_state())[0][0], torch.tensor(expected), 1e-7)


@pytest.mark.parametrize("cone", ["pyramidal", "elliptic"])
def test_a_slippery_floor_holds_in_single_precision(cone):
    m = model(FLOOR, free([0, 0, 0.1], size=0.1, friction=0), before=tag("option", cone=cone, impratio=10))
    ours, theirs = ends(m, 200, torch.float32)
    assert abs(ours[2] - theirs[2]) < 1e-5


@pytest.mark.parametrize(
    ("table", "place"),
    [
        ({"type": "mesh", "mesh": "table"}, [-0.4, 0]),
        ({"type": "mesh", "mesh": "table"}, [0.62, 0.06]),
        ({"type": "cylinder", "size": [1, 0.05], "pos": [0, 0, -0.05]}, [0.882, 0.365]),
    ],
)
def test_a_box_rests_anywhere_on_a_face_with_many_corners(table, place):
    assets = tag("asset", tag("mesh", name="table", vertex=TABLE))
    ours, theirs = ends(
        model(tag("geom", **table), free([*place, 0.02], type="box", size=[0.02] * 3), before=assets), 400
    )
    assert (ours - theirs).abs().max() < 1e-4


@pytest.mark.parametrize(
    ("option", "joint"),
    [(tag("option", actuatorgroupdisable=0), None), (tag("option", tag("flag", actuation="disable")), [1, 2])],
)
def test_disabled_actuators_keep_mujocos_ranges(option, joint):
    motor = tag("actuator", tag("motor", joint="j", forcerange=[1, 2]))
    close(*ends(model(slider(actuatorfrcrange=joint), before=option, after=motor), 10))


def test_capsules_whose_axes_cross_part_as_in_mujoco():
    capsule = {"type": "capsule", "size": [0.05, 0.2]}
    close(*ends(model(tag("geom", **capsule), free([0, 0, 0], **capsule, quat=[1, 1, 0, 0])), 5), 1e-8)


@pytest.mark.parametrize(
    ("body", "parameters"),
    [
        (free([0, 0, 0.06], type="mesh", mesh="drop"), {}),
        (slider(0.1, armature=3, simple="false"), {}),
        (slider(0.1, armature=3), {"body_ipos": [[0, 0, 0], [0.01, 0, 0]]}),
    ],
)
def test_saving_keeps_a_cut_hull_and_the_rule_for_invweights(body, parameters, tmp_path):
    drop = tag("mesh", name="drop", maxhullvert=8, vertex=0.05 * DROP / np.linalg.norm(DROP, axis=1, keepdims=True))
    robot = Articulated(model(FLOOR, body, before=tag("asset", drop)), dtype=torch.float64, **parameters)
    saved = Articulated(robot.save(tmp_path / "fit.xml"), dtype=torch.float64)
    close(*(dl.rollout(own, own.initial_state(), 100).qpos for own in (saved, robot)), 1e-5)


@pytest.mark.slow
def test_an_equality_whose_violation_has_all_but_died_away_keeps_its_slopes():
    m = mujoco.MjModel.from_xml_string("""<mujoco><option gravity="0 0 0"/>
      <worldbody><body><joint name="a" type="slide"/><geom size="0.05"/></body></worldbody>
      <equality><joint joint1="a"/></equality></mujoco>""")
    robot = Articulated(m)
    slopes = dl.linearise(robot, robot.initial_state(qpos=[[0], [1e-41]]))[0]
    torch.testing.assert_close(slopes[1], slopes[0])
