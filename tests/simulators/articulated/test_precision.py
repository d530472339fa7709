"""A robot in float32 is within 1e-3 of float64, and works in float64 only where that takes it."""

import logging

import mujoco
import numpy as np
import pytest
import torch

import difflab as dl
from difflab.controllers import MLP
from difflab.simulators import Articulated
from tests.helpers import close
from tests.simulators.articulated import oracle, precision
from tests.simulators.articulated.random_models import tag
from tests.simulators.articulated.test_against_mujoco import quick
from tests.simulators.articulated.test_special_cases import free, model


def floor(friction):
    return tag("geom", type="plane", size=[1, 1, 1], friction=friction)


def puck(friction=0):
    return model(floor(friction), free([0, 0, 0.0126], type="cylinder", size=[0.038, 0.0127], friction=friction))


def crane():
    tip = tag("body", tag("joint", name="tip", axis=[0, 1, 0]), tag("geom", size=0.004, pos=[0.004, 0, 0], contype=0))
    boom = tag("body", tag("joint", type="slide", axis=[1, 0, 0]), tag("geom", size=0.05, contype=0), tip)
    motor = tag("actuator", tag("motor", joint="tip", gear=1e-6))
    return model(tag("body", tag("joint"), tag("geom", size=0.1, contype=0), boom), after=motor)


def stack(**geom):
    places = [[0.003 * k, 0.002 * k, 0.0499 + 0.0999 * k] for k in range(4)]
    return model(floor(1), *(free(place, **geom, density=10.0 ** (k + 1)) for k, place in enumerate(places)))


def chain(links, **joint):
    body = ""
    for k in range(links):
        limb = tag("geom", type="capsule", fromto=[0, 0, 0, 0.1, 0, 0], size=0.02)
        body = tag("body", tag("joint", axis=[0, k % 2, 1 - k % 2], **joint), limb, body, pos=[0.1, 0, 0])
    return model(body)


def far_box():
    return model(floor(1), free([1000, -2000, 0.0199], type="box", size=[0.02] * 3))


def run_with_gradients(m, dtype, qpos, steps=20, parameters=None, **options):
    robot, draw = Articulated(m, dtype=dtype), np.random.default_rng(0)
    qpos = np.atleast_2d(qpos)
    given = {"qpos": qpos, "qvel": 0.1 * draw.normal(size=(len(qpos), m.nv)), "body_mass": m.body_mass}
    leaves = {k: torch.tensor(v).float().to(dtype).requires_grad_() for k, v in (given | (parameters or {})).items()}
    own = {name: leaf for name, leaf in leaves.items() if name not in ("qpos", "qvel")}
    start = robot.initial_state(qpos=leaves["qpos"], qvel=leaves["qvel"])
    path = dl.rollout(robot, start, steps, parameters=own, **options)
    loss = (path.qvel[-1] * torch.tensor(draw.normal(size=m.nv)).to(dtype)).sum()
    return torch.cat([path.qpos, path.qvel], -1), torch.autograd.grad(loss, list(leaves.values()))


def assert_right(m, qpos, **options):
    (found, slopes), (expected, right) = (
        run_with_gradients(m, dtype, qpos, **options) for dtype in (torch.float32, torch.float64)
    )
    assert {found.dtype, *(slope.dtype for slope in slopes)} == {torch.float32}
    assert precision.distance(found.detach(), expected.detach()) < precision.TOLERANCE
    for slope, own in zip(slopes, right, strict=True):
        assert (slope - own).abs().max() < 2e-3 * own.abs().max().clamp(min=1)


CASES = {
    "ice": puck,
    "little friction": lambda: puck(1e-3),
    "far from the origin": far_box,
    "a stack of balls": lambda: stack(size=0.05),
    "a stack of boxes": lambda: stack(type="box", size=[0.05] * 3),
    "a long chain": lambda: chain(100, damping=0.05),
}


@pytest.mark.parametrize("name", quick(CASES, 3))
def test_values_and_gradients_are_right(name):
    m = CASES[name]()
    assert_right(m, m.qpos0)


def test_one_environment_may_need_float64_by_its_parameters_or_its_state():
    m = puck(1)
    assert_right(m, [m.qpos0] * 2, parameters={"geom_friction": m.geom_friction * np.array([1, 1e-4])[:, None, None]})
    assert_right(crane(), [[0.3, 0, 0.2], [0.3, 3, 0.2]])


@pytest.mark.parametrize("options", [{"checkpoint": 7}, {"executor": "stepped"}, {"every": 8}], ids=str)
def test_a_run_changes_to_float64_on_its_way(options):
    m = puck()
    assert_right(m, m.qpos0 + np.eye(7)[2] * 0.004, steps=40, **options)


@pytest.mark.slow
@pytest.mark.parametrize("is_called", [False, True])
def test_a_policy_stays_in_float32_and_gets_its_gradient(is_called):
    def slopes(dtype):
        robot, own = Articulated(crane(), dtype=dtype), policy.to(dtype)
        observe = robot.observe if is_called else None
        path = dl.rollout(robot, robot.initial_state(qpos=[0.25, 3, 0.25]), 20, policy=own, observe=observe)
        assert path.actions.dtype == dtype
        return torch.autograd.grad(path.qvel[-1, 0, 2], list(own.parameters()))[-1].double()

    policy = MLP(6, 1, hidden=8)
    close(slopes(torch.float32), slopes(torch.float64), 1e-4)


def test_calls_take_each_step_in_the_precision_that_it_needs():
    robot = Articulated(m := crane())
    for reach in (0, 3, 0):
        state = robot.initial_state(qpos=[0.25, reach, 0.25])
        expected = oracle.Run(m, state.qpos[0].cpu().numpy(), np.zeros(3), np.zeros((1, 1))).qvel[-1]
        close(robot(state).qvel[0].double(), torch.tensor(expected), 1e-3)


@pytest.mark.parametrize("name", quick(["humanoid", "half_cheetah", "ant", "hopper", "walker2d_v5", "swimmer"], 1))
def test_ordinary_robots_stay_in_float32(name, caplog):
    m = mujoco.MjModel.from_xml_path(str(oracle.GYMNASIUM / f"{name}.xml"))
    robot, light = Articulated(m, integrator="Euler"), Articulated(crane())
    ctrl = (2 * torch.rand(300, 16, m.nu) - 1) * robot.action_range()[1]
    with caplog.at_level(logging.DEBUG, "difflab"):
        dl.rollout(robot, robot.initial_state(qvel=0.1 * torch.randn(16, m.nv)), 300, actions=ctrl)
        assert "work in float64" not in caplog.text
        dl.rollout(light, light.initial_state(qpos=[0, 3, 0]), 1)
        assert "work in float64" in caplog.text


@pytest.mark.slow
def test_a_light_box_beside_a_heavy_ball_is_solved_to_the_end_in_float32(caplog):
    """Its share of the cost is as small as the ball's rounding."""
    m = model(floor(1), free([0, 0, 0.099], size=0.1, mass=100), free([0.3, 0, 0.009], type="box", size=[0.01] * 3))
    qvel = np.random.default_rng(0).normal(size=(200, 6)) * [0.1, 0.1, 0.1, 5, 5, 5]
    robots = Articulated(m), Articulated(m, dtype=torch.float64)
    with caplog.at_level(logging.DEBUG, "difflab"):
        found, expected = (robot(robot.initial_state(qvel=np.c_[0 * qvel, qvel])).qvel for robot in robots)
    assert "work in float64" not in caplog.text
    close(found.double(), expected, 1e-4)


@pytest.mark.parametrize("seeds", quick([range(2), *(range(k, k + 25) for k in range(0, 200, 25))], 1), ids=str)
def test_random_robots_with_any_friction_and_masses_over_six_decades(seeds):
    judged = {seed: precision.judge(seed) for seed in seeds}
    assert sum(map(len, judged.values())) >= 0.7 * precision.BATCH * len(seeds)
    assert {seed: own for seed, own in judged.items() if max(own, default=0) >= precision.TOLERANCE} == {}
