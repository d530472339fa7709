from pathlib import Path

import mujoco
import numpy as np
import pytest
import torch

import difflab as dl
from difflab.simulators import Articulated
from tests.helpers import close
from tests.simulators.articulated import oracle
from tests.simulators.articulated.random_models import random_model, tag

GYMNASIUM = "half_cheetah ant hopper humanoid humanoidstandup inverted_double_pendulum inverted_pendulum pusher_v5"
GYMNASIUM = [*GYMNASIUM.split(), "reacher", "swimmer", "walker2d_v5"]


def quick(values, count):
    return [pytest.param(value, marks=[pytest.mark.slow] * (k >= count)) for k, value in enumerate(values)]


def assert_agrees(errors):
    for error, tolerance in zip(errors, oracle.TOLERANCES, strict=True):
        assert error is not None
        assert error < tolerance


@pytest.mark.parametrize("name", quick(GYMNASIUM, 4))
def test_gymnasiums_robots_move_as_in_mujoco_and_have_its_slopes(name):
    assert_agrees(oracle.judge(oracle.gymnasium_model(name)))


def test_a_urdf_arm_does_too():
    path = Path(__file__).with_name("arm.urdf")
    assert Articulated(path).index("joint", "elbow") == 2
    m = mujoco.MjModel.from_xml_path(str(path))
    assert any(geoms for *_, geoms in oracle.wander(m, 0).constraints)
    assert_agrees(oracle.judge(m))


@pytest.mark.parametrize(
    "seeds", quick([range(0, 6, 2), *(range(k, k + 20) for k in (*range(0, 200, 20), 280, 300, 320))], 1), ids=str
)
def test_random_models_do_too(seeds):
    found = {seed: oracle.judge(random_model(seed), seed) for seed in seeds}
    for kind, tolerance in enumerate(oracle.TOLERANCES):
        judged = {seed: errors[kind] for seed, errors in found.items() if errors[kind] is not None}
        assert len(judged) >= len(seeds) / 2
        assert {seed: error for seed, error in judged.items() if not error < tolerance} == {}


@pytest.mark.parametrize("name", quick(["humanoid", *(name for name in GYMNASIUM if name != "humanoid")], 1))
def test_single_precision_stays_finite_under_random_controls(name):
    m = oracle.gymnasium_model(name)
    robot, reach = Articulated(m), torch.tensor(m.actuator_ctrlrange[:, 1]).float()
    start = robot.initial_state(qvel=0.1 * torch.randn(16, m.nv))
    path = dl.rollout(robot, start, 1000, actions=reach * (2 * torch.rand(1000, 16, m.nu) - 1))
    run = oracle.Run(m, m.qpos0, start.qvel[0].numpy(), path.actions[:10, 0].numpy())
    close(path.qpos[10, 0].double(), torch.tensor(run.qpos[-1]), 1e-4)
    assert path.qvel.abs().max() < 1e3


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 200, 50))
def test_single_precision_stays_finite_on_random_models_wherever_mujoco_does(first):
    for seed in range(first, first + 50):
        m = oracle.converged(random_model(seed))
        run = oracle.wander(m, seed, 1000)
        if np.abs(run.states).max() < 1e3:
            assert oracle.states_of(Articulated(m), run.qpos[0], run.qvel[0], run.ctrl[:, None]).abs().max() < 1e5, seed


@pytest.mark.parametrize("seed", quick([*range(0, 40, 2), *range(1, 40, 12)], 2))
def test_each_environment_has_its_own_parameters_and_what_mujoco_derives_from_them(seed):
    m, draw = oracle.converged(random_model(seed)), torch.Generator().manual_seed(seed)
    robot, run = Articulated(m, dtype=torch.float64), oracle.wander(m, seed, 30)
    given = {
        name: value * (1 + 0.1 * torch.rand(4, *value.shape[1:], generator=draw))
        for name, value in robot.parameter_values().items()
    }
    start = robot.initial_state(4, qpos=run.qpos[-1], qvel=run.qvel[-1])
    path = dl.rollout(robot, start, 5, actions=run.ctrl[:5, None], parameters=given)
    places, turns = robot.poses(path)
    m, d = oracle.converged(random_model(seed)), mujoco.MjData(m)
    for name, value in given.items():
        own = torch.nn.functional.normalize(value[3], dim=1) if name.endswith("quat") else value[3]
        kept = m.body_mocapid < 0 if name in ("body_pos", "body_quat") else slice(None)  # a mocap pose is state
        getattr(m.opt if name == "gravity" else m, name)[kept] = own.numpy()[kept]
    m.body_sameframe[1:] = m.geom_sameframe[:] = m.site_sameframe[:] = 0
    mujoco.mj_setConst(m, d)
    expected = oracle.Run(m, run.qpos[-1], run.qvel[-1], run.ctrl[:5])
    close(path.qvel[:, 3], torch.tensor(expected.qvel), 1e-7)
    d.qpos = expected.qpos[-1]
    mujoco.mj_kinematics(m, d)
    close(places[-1, 3], torch.tensor(d.xpos), 1e-7)
    close(turns[-1, 3], torch.tensor(d.xquat), 1e-7)


def test_room_for_contacts_grows():
    """Balls in a heap touch more often than there was room for at first."""
    places = 0.05 * torch.cartesian_prod(*[torch.arange(3.0)] * 3).double() + 0.001 * torch.randn(27, 3)
    bodies = (tag("body", tag("freejoint"), tag("geom", size=0.04), pos=place.numpy()) for place in places)
    m = oracle.converged(mujoco.MjModel.from_xml_string(tag("mujoco", tag("worldbody", *bodies))))
    run = oracle.Run(m, m.qpos0, np.zeros(m.nv), np.zeros((3, 0)))
    assert len(run.constraints[0][-1]) // 8 > 100
    found = oracle.states_of(Articulated(m, dtype=torch.float64), m.qpos0, np.zeros(m.nv), run.ctrl[:, None])
    close(found[:, 0], torch.tensor(run.states), 1e-8)
