"""Whatever edit to an MjModel changes what `mj_step` does, difflab follows it or refuses it."""

import copy

import mujoco
import numpy as np
import pytest
import torch

import difflab as dl
from difflab.simulators import Articulated
from tests.helpers import close
from tests.simulators.articulated import oracle
from tests.simulators.articulated.test_against_mujoco import quick
from tests.simulators.articulated.test_contract import CREATURE
from tests.simulators.articulated.test_files import BELT, IDLERS, driven, model

TIES = """<connect body1="toy" body2="leg" anchor="0 0.02 0" solref="0.3 1"/><joint joint1="hip" joint2="knee"/>
<connect site1="a" site2="b" solref="0.5 1"/><weld site1="a" site2="b" solref="0.5 1"/></equality>"""
XML = (
    CREATURE.format(option='density="10" viscosity="0.1"', trunk="capsule", toy="sphere", dimension=3, equality="weld")
    .replace("</equality>", TIES)
    .replace('<geom size="0.04"', '<site name="a" pos="0 0.1 0" euler="9 0 0"/><geom size="0.04"')
    .replace('<geom name="leg"', '<site name="b" pos="0 0 0.1" euler="0 9 0"/><geom name="leg"')
    .replace(
        '<geom type="sphere"',
        '<geom pos="0.01 0 0" type="ellipsoid" size=".01 .02 .03" contype="0" conaffinity="0"/><geom type="sphere"',
    )
    .replace('range="-10 15"', 'range="5 15" actuatorfrcrange="-0.01 0.01"')
    .replace('range="-0.1 0.1"', 'range="0.05 0.1"')
    .replace('kv="0.5"', 'kv="0.5" forcerange="-0.1 0.1"')
)
MODEL = oracle.converged(mujoco.MjModel.from_xml_string(XML))
# Caches of other fields, which only let MuJoCo skip work.
CACHES = "bvh_aabb", "geom_aabb", "geom_rbound", "body_margin", "body_subtreemass", "dof_M0"
SOLVER = "tolerance", "ls_tolerance"
REALS = [
    name
    for owner in (MODEL, MODEL.opt)
    for name in dir(owner)
    if name[0] != "_" and name not in CACHES + SOLVER and isinstance(value := getattr(owner, name), float | np.ndarray)
    if np.size(value) and np.asarray(value).dtype.kind == "f"
]
INTEGERS = {
    **dict.fromkeys(("jnt_limited", "jnt_actfrclimited", "tendon_limited", "eq_active0"), 0),
    **dict.fromkeys(("actuator_ctrllimited", "actuator_forcelimited", "actuator_gaintype", "actuator_biastype"), 0),
    **dict.fromkeys(("geom_contype", "geom_conaffinity", "body_contype", "body_conaffinity"), 0),
    **{"geom_condim": 6, "pair_dim": 1, "geom_priority": [0, 1, 0, 0, 0, 0], "disableactuator": 1},
    **{"cone": 1, "integrator": 1, "solmix": 1, "fricmix": 1},
}
FLAGS = {name: int(bit) for name, bit in mujoco.mjtDisableBit.__members__.items() if "_" in name}
FIRST = ["qpos0", "qpos_spring", "eq_data", "body_pos", "body_mass", "dof_invweight0"]


def edited(name):
    m, draw = copy.copy(MODEL), np.random.default_rng(0)
    if name in FLAGS:
        m.opt.disableflags |= FLAGS[name]
        return m
    owner = m.opt if hasattr(m.opt, name) else m
    old = getattr(owner, name)
    new = INTEGERS[name] if name in INTEGERS else old * draw.uniform(0.8, 1, np.shape(old)) + 0.002 * (old == 0)
    if name.endswith(("quat", "axis")):
        new /= np.linalg.norm(new, axis=1, keepdims=True)
    if name in ("qpos0", "qpos_spring"):
        new += 0.1 * draw.normal(size=m.nq)
        mujoco.mj_normalizeQuat(m, new)
    if name == "eq_data":
        new[:, 11] = old[:, 11]
        new[0, 6:10] /= np.linalg.norm(new[0, 6:10])
    if name in REALS and name.startswith("body_"):
        new[0] = old[0]
    setattr(owner, name, new)
    m.body_sameframe[1:] = m.geom_sameframe[:] = m.site_sameframe[:] = 0  # or mj_step passes over a new pose
    return m


@pytest.mark.parametrize("name", quick(dict.fromkeys([*FIRST, *REALS, *INTEGERS, *FLAGS]), len(FIRST)))
@pytest.mark.parametrize("is_settled", [False, True])
def test_an_edit_is_obeyed_or_refused(name, is_settled):
    m, draw = edited(name), np.random.default_rng(1)
    if is_settled:
        mujoco.mj_setConst(m, mujoco.MjData(m))
    given = MODEL.qpos0 + 0.005 * draw.normal(size=m.nq), 3 * draw.normal(size=m.nv), draw.normal(size=(20, m.nu))
    try:
        robot = Articulated(m, dtype=torch.float64)
    except ValueError as refusal:
        assert "does not simulate" in str(refusal)  # noqa: PT017
        assert name not in FIRST
        return
    found = oracle.states_of(robot, *given[:2], given[2][:, None])[:, 0]
    close(found[1:], torch.tensor(oracle.Run(m, *given).states[1:]), 1e-7)


@pytest.mark.parametrize("name", ["eq_data", "body_pos"])
def test_edited_anchors_are_saved(name, tmp_path):
    m = edited(name)
    saved = oracle.converged(mujoco.MjModel.from_xml_path(str(Articulated(m).save(tmp_path / "robot.xml"))))
    m.body_invweight0, m.dof_invweight0 = saved.body_invweight0, saved.dof_invweight0
    m.tendon_invweight0 = saved.tendon_invweight0
    runs = (oracle.Run(own, m.qpos0, np.zeros(m.nv), np.zeros((20, m.nu))) for own in (saved, m))
    close(*(torch.tensor(run.states) for run in runs), 1e-9)


def test_a_rest_pose_that_mjcf_cannot_hold_is_not_saved(tmp_path):
    with pytest.raises(ValueError, match="qpos_spring"):
        Articulated(edited("qpos_spring")).save(tmp_path / "robot.xml")


@pytest.mark.parametrize(
    ("parts", "name", "feature"),
    [
        *(
            ({"world": IDLERS, "after": BELT.format("")}, f"tendon_{own}", "wrapping chain")
            for own in ("stiffness", "damping", "frictionloss")
        ),
        (
            {"before": '<option integrator="implicitfast"/>', **driven('general body="arm" biastype="affine"')},
            "actuator_biasprm",
            "adhesion that depends on velocity",
        ),
    ],
)
def test_a_parameter_is_refused_as_it_would_be_in_the_file(parts, name, feature):
    robot = Articulated(m := model(**parts))
    value = getattr(robot, name)
    with pytest.raises(ValueError, match=f"{name}.*{feature}"):
        Articulated(m, **{name: value + 1})
    with pytest.raises(ValueError, match=feature):
        dl.rollout(robot, robot.initial_state(2), 1, parameters={name: torch.stack([value, value + 1])})


@pytest.mark.parametrize(("name", "value"), [("body_mass", 40), ("body_ipos", 0.01)])
def test_an_edit_that_mj_step_gets_wrong_for_a_simple_body_acts_as_a_parameter_does(name, value):
    m = model(world='<geom type="plane" size="1 1 1"/><body pos="0 0 0.09"><freejoint/><geom size="0.1"/></body>')
    unedited = Articulated(m, dtype=torch.float64)
    getattr(m, name)[1] = value
    robot, start = Articulated(m, dtype=torch.float64), unedited.initial_state()
    expected = dl.rollout(unedited, start, 20, parameters={name: getattr(m, name)})
    close(dl.rollout(robot, start, 20).qpos, expected.qpos)
