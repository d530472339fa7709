"""`dl.linearise` in a robot's tangent space, beside `mjd_transitionFD`."""

import mujoco
import numpy as np
import pytest
import torch

import difflab as dl
from difflab.simulators import Articulated
from tests.helpers import close
from tests.simulators.articulated import oracle
from tests.simulators.articulated.random_models import random_model, tag


def puppet(integrator):
    """A free body with a limb on two ball joints and a hinge, and after it a free ball, both on the floor."""
    limb = tag("geom", type="capsule", fromto=[0, 0, 0, 0.2, 0, 0], size=0.03)
    foot = tag("body", tag("joint", name="ankle", type="ball", stiffness=1, damping=0.05), limb, pos=[0.2, 0, 0])
    shin = tag("body", tag("joint", name="knee", axis=[0, 1, 0], range=[-20, 20]), limb, foot, pos=[0.2, 0, 0])
    thigh = tag("body", tag("joint", name="hip", type="ball", damping=0.1), limb, shin, pos=[0.1, 0, 0])
    trunk = tag("body", tag("freejoint"), tag("geom", size=0.1), thigh, pos=[0, 0, 0.15], euler=[20, 10, 40])
    ball = tag("body", tag("freejoint"), tag("geom", size=0.05), pos=[0, 1, 0.06])
    world = tag("worldbody", tag("geom", type="plane", size=[1, 1, 1]), trunk, ball)
    motors = tag("actuator", tag("motor", joint="knee"), tag("motor", joint="hip", gear=[1, 0.5, 0]))
    return oracle.converged(
        mujoco.MjModel.from_xml_string(tag("mujoco", tag("option", integrator=integrator), world, motors))
    )


def with_euler(name):
    """MuJoCo has no differences for RK4."""
    m = oracle.gymnasium_model(name)
    m.opt.integrator = mujoco.mjtIntegrator.mjINT_EULER
    return m


@pytest.mark.parametrize(
    ("make", "given"),
    [(puppet, "Euler"), pytest.param(puppet, "implicitfast", marks=pytest.mark.slow), (with_euler, "half_cheetah")]
    + [pytest.param(with_euler, name, marks=pytest.mark.slow) for name in ("ant", "humanoid")],
)
def test_jacobians_are_mujocos(make, given, device):
    m = make(given)
    run, d, kept = oracle.wander(m, 0), mujoco.MjData(m), slice(25, 300, 50)
    assert any(geoms for *_, geoms in run.constraints[kept])
    robot, ctrl = Articulated(m, impacts="exact", dtype=torch.float64, device=device), 0.5 * run.ctrl[kept]
    state = robot.initial_state(qpos=run.qpos[kept], qvel=run.qvel[kept])
    found = dl.linearise(robot, state, torch.tensor(ctrl), tangent_space=True)
    for number, (d.qpos, d.qvel, d.ctrl) in enumerate(zip(run.qpos[kept], run.qvel[kept], ctrl, strict=True)):
        expected = np.zeros((2 * m.nv, 2 * m.nv)), np.zeros((2 * m.nv, m.nu))
        mujoco.mjd_transitionFD(m, d, 1e-7, True, *expected, None, None)
        for ours, theirs in zip(found, expected, strict=True):
            close(ours[number], theirs, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_both_modes_agree_over_substeps_of_runge_kutta_while_contacts_outgrow_their_room(dtype, monkeypatch):
    m = oracle.gymnasium_model("humanoid")
    run, robot = oracle.wander(m, 0), Articulated(m, substeps=2, dtype=dtype)
    qpos = run.qpos[50::80].copy()
    qpos[-1, 2] = -0.5  # under the floor
    state = robot.initial_state(qpos=qpos, qvel=run.qvel[50::80])
    forward = dl.linearise(robot, state, tangent_space=True)
    monkeypatch.setattr("difflab.simulation.linearisation._ROW_OVER_COLUMN", 0)
    for pair in zip(forward, dl.linearise(robot, state, tangent_space=True), strict=True):
        close(*pair, 1e-9 if dtype == torch.float64 else 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_both_modes_agree_on_random_models(seed, monkeypatch):
    m = oracle.converged(random_model(seed))
    run, robot = oracle.wander(m, seed, 100), Articulated(m, dtype=torch.float64)
    state, ctrl = robot.initial_state(qpos=run.qpos[10:100:30], qvel=run.qvel[10:100:30]), run.ctrl[10:100:30]
    forward = dl.linearise(robot, state, ctrl)
    monkeypatch.setattr("difflab.simulation.linearisation._ROW_OVER_COLUMN", 0)
    for pair in zip(forward, dl.linearise(robot, state, ctrl), strict=True):
        close(*pair, 1e-8)
