"""The armature and damping of actuators and of fixed tendons, beside MuJoCo."""

import mujoco
import pytest
import torch

import difflab as dl
from difflab.simulators import Articulated
from tests.contract import assert_curvature_is_right, assert_modes_agree
from tests.helpers import close
from tests.simulators.articulated import oracle, random_sensors
from tests.simulators.articulated.test_actuation import stepped, with_parameters

pytestmark = pytest.mark.slow

GEARED = """
<mujoco>
  <option integrator="{}"/>
  <default><geom size="0.05" pos="0.1 0 0" contype="0"/><joint axis="0 1 0.3" damping="0.01"/></default>
  <worldbody>
    <site name="hook" pos="0 0 1"/>
    <body>
      <joint name="hip" range="-3 3"/><geom/>
      <body pos="0.2 0 0"><joint name="left" frictionloss="0.05"/><geom/><site name="tip" pos="0.1 0 0"/></body>
      <body pos="0 0.2 0">
        <joint name="right"/><geom/><body pos="0.1 0 0"><joint name="wrist" type="ball"/><geom/></body>
      </body>
    </body>
  </worldbody>
  <tendon>
    <fixed name="along" armature="0.02" range="-0.02 0.02">
      <joint joint="left" coef="1"/><joint joint="hip" coef="-0.5"/>
    </fixed>
    <fixed name="across" armature="0.01"><joint joint="left" coef="0.7"/><joint joint="right" coef="1"/></fixed>
    <spatial name="rope"><site site="hook"/><site site="tip"/></spatial>
  </tendon>
  <actuator>
    <motor joint="hip" gear="2" armature="0.01" damping="0.1"/><motor joint="hip" gear="-1.5" damping="0.2"/>
    <motor joint="wrist" gear="0.5 0.2 0" armature="0.03" damping="0.1"/>
    <motor tendon="along" gear="1.3" armature="0.01" damping="0.3"/><motor tendon="rope" gear="2" damping="0.5"/>
  </actuator>
  <sensor><e_kinetic/><force site="tip"/></sensor>
  <keyframe><key name="start" qvel="1 2 -1 0.5 0 1"/></keyframe>
</mujoco>"""
NAMES = "actuator_armature", "actuator_damping", "actuator_gear", "tendon_armature"


def geared(integrator="implicitfast"):
    return oracle.converged(mujoco.MjModel.from_xml_string(GEARED.format(integrator)))


def end_of(robot, parameters, steps=30):
    return dl.rollout(robot, robot.initial_state(keyframe=0), steps, parameters=parameters).qvel[-1, 0]


@pytest.mark.parametrize("integrator", ["Euler", "implicitfast", "RK4"])
def test_they_move_and_read_as_in_mujoco(integrator):
    m = geared(integrator)
    robot, run = Articulated(m, impacts="exact", dtype=torch.float64), oracle.wander(m, 0, 100)
    assert max(oracle.step_errors(robot, run).values()) < 1e-9
    assert oracle.gradient_error(m, robot, run, 20) < 1e-5
    assert max(random_sensors.value_errors(m, robot, random_sensors.samples(m, 0)).values()) < 1e-8


def test_they_have_mujocos_slopes_and_all_derivatives():
    robot, weights = Articulated(geared(), impacts="exact", dtype=torch.float64), torch.randn(6, dtype=torch.float64)
    given = {name: getattr(robot, name).clone().requires_grad_() for name in NAMES}
    (end_of(robot, given) @ weights).backward()
    for name, value in given.items():
        direction = value.detach() * torch.randn_like(value)
        up, down = (stepped(with_parameters(geared(), {name: value + by * direction}), 30, 0) for by in (1e-6, -1e-6))
        expected = (up.qvel - down.qvel) @ weights.numpy() / 2e-6
        assert float((value.grad * direction).sum()) == pytest.approx(expected, rel=1e-5), name


def test_tangents_and_second_derivatives_pass_through_them():
    text = GEARED.format("Euler").replace('<motor tendon="rope" gear="2" damping="0.5"/>', "")
    text = text.replace('<spatial name="rope"><site site="hook"/><site site="tip"/></spatial>', "")
    robot = Articulated(mujoco.MjModel.from_xml_string(text), impacts="exact", dtype=torch.float64)
    given = {name: getattr(robot, name) + 0.01 for name in NAMES}
    assert_modes_agree(lambda own: end_of(robot, own, 4), given)
    assert_curvature_is_right(lambda own: end_of(robot, own, 4), given)


@pytest.mark.parametrize("source", ["file", "model"])
def test_a_fit_is_saved(source, tmp_path):
    (path := tmp_path / "geared.xml").write_text(GEARED.format("implicitfast"))
    robot = Articulated(path if source == "file" else geared(), dtype=torch.float64)
    fit = {name: 1.3 * getattr(robot, name) for name in NAMES}
    saved = oracle.converged(mujoco.MjModel.from_xml_path(str(robot.save(path, fit))))
    close(end_of(robot, fit), torch.tensor(stepped(saved, 30, 0).qvel), 1e-8)
    assert ("<default>" in path.read_text()) == (source == "file")
