"""Friction that `noslip_iterations` makes hard."""

import mujoco
import numpy as np
import pytest
import torch

import difflab as dl
from difflab.simulators import Articulated
from tests.contract import assert_modes_agree
from tests.simulators.articulated import oracle
from tests.simulators.articulated.random_models import random_model, tag
from tests.simulators.articulated.test_islands import crowd

slow = pytest.mark.slow


def hardened(m, iterations=4):
    m.opt.noslip_iterations, m.opt.noslip_tolerance = iterations, 0
    return m


def slope(cone="pyramidal", condim=3, **option):
    """A crate and a log on a slope, beside an arm that friction loss holds up."""
    crate = tag("body", tag("freejoint"), tag("geom", type="box", size=[0.1, 0.07, 0.05]), pos=[0, 0, 0.0499])
    log = tag("geom", type="capsule", size=[0.05, 0.1], euler=[0, 90, 0], condim=condim, friction=[0.8, 0.02, 0.01])
    hinge = tag("joint", axis=[0, 1, 0], frictionloss=3)
    arm = tag("body", hinge, tag("geom", size=0.05, pos=[0.2, 0, 0]), pos=[0, -1, 1])
    world = tag(
        "worldbody",
        tag("geom", type="plane", size=[1] * 3),
        crate,
        arm,
        tag("body", tag("freejoint"), log, pos=[0, 1, 0.0499]),
    )
    option = tag("option", gravity=[3, 0.2, -9], cone=cone, **option)
    return oracle.converged(mujoco.MjModel.from_xml_string(tag("mujoco", option, world)))


@pytest.mark.parametrize(
    ("cone", "condim", "integrator"),
    [
        ("pyramidal", 3, "Euler"),
        pytest.param("elliptic", 3, "implicitfast", marks=slow),
        pytest.param("pyramidal", 6, "RK4", marks=slow),
        pytest.param("elliptic", 6, "Euler", marks=slow),
        pytest.param("elliptic", 4, "Euler", marks=slow),
    ],
)
def test_steps_are_mujocos_while_sliding_and_at_rest(cone, condim, integrator):
    m = hardened(slope(cone, condim, integrator=integrator))
    errors = oracle.step_errors(Articulated(m, dtype=torch.float64), oracle.wander(m, 0, 150))
    assert len(errors) == 150
    assert max(errors.values()) < 1e-7


@slow
def test_nothing_creeps():
    def creep(m):
        robot = Articulated(m, dtype=torch.float64)
        return dl.rollout(robot, robot.initial_state(), 300).qvel[-1, 0, [0, 6]].abs()

    assert (creep(slope()) > 1e-4).all()
    assert (creep(slope(noslip_iterations=20)) < 1e-6).all()


@slow
@pytest.mark.parametrize("m", [lambda: crowd(0), *(lambda seed=seed: random_model(seed) for seed in (0, 2, 4))])
def test_islands_and_random_models_agree_too(m):
    m = hardened(oracle.converged(m()))
    errors = oracle.step_errors(Articulated(m, dtype=torch.float64), oracle.wander(m, 0, 60))
    assert max(errors.values()) < 1e-6


@slow
@pytest.mark.parametrize("seed", [282, 286, 318, 342])
def test_contacts_that_cannot_slide_every_way_and_those_of_unlike_shapes_are_swept_as_in_mujoco(seed):
    m = oracle.converged(random_model(seed))
    assert max(oracle.step_errors(Articulated(m, dtype=torch.float64), oracle.wander(m, seed, 20)).values()) < 1e-6


@slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_planar_robot_with_elliptic_cones_moves_as_in_mujoco(dtype):
    m = hardened(oracle.gymnasium_model("hopper"))
    m.opt.cone, m.body_quat[1] = mujoco.mjtCone.mjCONE_ELLIPTIC, (0.8, 0, 0, 0.6)
    errors = oracle.step_errors(Articulated(m, dtype=dtype), oracle.wander(m, 0))
    assert max(errors.values()) < (1e-3 if dtype == torch.float32 else 1e-7)


@slow
def test_sensors_have_the_hard_forces():
    m = hardened(slope())
    run, d, robot = oracle.wander(m, 0, 20), mujoco.MjData(m), Articulated(m, dtype=torch.float64)
    d.qpos, d.qvel = run.qpos[-1], run.qvel[-1]
    mujoco.mj_forward(m, d)
    mujoco.mj_rnePostConstraint(m, d)
    seen = robot.measure(robot.initial_state(qpos=d.qpos, qvel=d.qvel))
    np.testing.assert_allclose(seen.qacc[0], d.qacc, atol=1e-7)
    np.testing.assert_allclose(seen.cfrc_ext[0, 1:], d.cfrc_ext[1:], atol=1e-7)


@slow
def test_the_derivative_of_a_step_is_that_of_soft_friction():
    run = oracle.wander(hardened(slope()), 0, 20)

    def step(robot, qvel):
        return robot(robot.initial_state(qpos=run.qpos[-1], qvel=qvel)).qvel

    hard, soft = (Articulated(m, dtype=torch.float64) for m in (hardened(slope()), slope()))
    qvel = torch.tensor(run.qvel[-1:])
    gradients = (torch.func.grad(lambda own, robot=robot: step(robot, own).sum())(qvel) for robot in (hard, soft))
    torch.testing.assert_close(*gradients)
    assert_modes_agree(lambda given: step(hard, given["qvel"]), {"qvel": qvel})
