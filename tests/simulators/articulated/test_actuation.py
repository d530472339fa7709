"""Keyframes, inputs, mocap bodies, spatial tendons and actuators with a state, beside MuJoCo."""

import pickle

import mujoco
import numpy as np
import pytest
import torch

import difflab as dl
from difflab.controllers import ILQR
from difflab.simulators import Articulated
from tests.contract import assert_curvature_is_right, assert_modes_agree
from tests.helpers import close
from tests.simulators.articulated import oracle, random_sensors
from tests.simulators.articulated.test_files import ROPE, driven, model

PUPPET = """
<mujoco>
  <option timestep="0.004" integrator="{integrator}"/>
  <default><joint damping="0.02" armature="0.01"/><geom contype="0" conaffinity="0"/></default>
  <worldbody>
    <geom type="plane" size="1 1 1" conaffinity="1" gap="0.05"/>
    <site name="hook" pos="-0.1 0.02 0.7" euler="10 20 30"/><site name="over" pos="0.02 0 0.7"/>
    <site name="within" pos="0.31 0.2 0.6"/><site name="peg" pos="0.5 0.1 0.8"/>
    <geom name="drum" type="cylinder" size="0.11 0.1" pos="0 0 0.55" euler="85 5 0"/>
    <geom name="ring" size="0.03" pos="0.3 0.2 0.6"/>
    <body name="handle" mocap="true" pos="0.05 0.4 0.3" euler="0 10 0"><site name="grip" pos="0 0 0.1"/></body>
    <body name="arm" pos="0 0 0.5" gravcomp="0.6">
      <joint name="shoulder" axis="0 1 0.2" actuatorgravcomp="true" actuatorfrcrange="-30 30"/>
      <geom type="capsule" fromto="0 0 0 0.3 0 0" size="0.02"/><site name="upper" pos="0.2 0 0.02"/>
      <geom name="elbow" size="0.05" pos="0.3 0 0.01"/>
      <body name="hand" pos="0.3 0 0" gravcomp="1">
        <joint name="wrist" type="ball"/><geom size="0.04" pos="0.1 0 0"/>
        <site name="palm" pos="0.1 0.01 0.02" euler="0 30 10"/>
      </body>
    </body>
    <body name="toy" pos="0 0.4 0.08">
      <freejoint/><geom size="0.05" contype="1"/><site name="eye" pos="0 0.01 0.05"/>
    </body>
  </worldbody>
  <tendon>
    <spatial name="flexor" stiffness="3" damping="0.2" frictionloss="0.02">
      <site site="hook"/><geom geom="drum" sidesite="over"/><site site="upper"/><geom geom="elbow"/><site site="palm"/>
      <pulley divisor="2"/><site site="peg"/><geom geom="ring" sidesite="within"/><site site="upper"/>
    </spatial>
    <spatial name="cable" stiffness="20" damping="1" springlength="0 0.2" range="0 0.26" solimplimit="0.1 0.9 0.1">
      <site site="grip"/><site site="eye"/>
    </spatial>
  </tendon>
  <equality>
    <tendon tendon1="cable" tendon2="flexor" polycoef="0 0.1 0.2 0 0" solref="0.5 1" solimp="0.1 0.3 0.1"/>
    <connect site1="grip" site2="eye" solref="2 1" solimp="0.01 0.02 1"/>
  </equality>
  <actuator>
    <muscle name="biceps" tendon="flexor" lengthrange="0.6 1" scale="30" tausmooth="0.5"/>
    <intvelocity joint="wrist" gear="0.5 1 0" kp="0.3" kv="0.02" actrange="-1 1"/>
    <position site="palm" refsite="hook" gear="0 0 0 0 0 1" kp="0.2" timeconst="0.03" delay="0.009" nsample="5"
              interp="cubic"/>
    <general cranksite="upper" slidersite="peg" cranklength="0.6" dyntype="filter" dynprm="0.05" actearly="true"/>
    <motor site="eye" gear="0.1 0 0.2 0 0.01 0" delay="0.008" nsample="2" ctrlrange="-0.5 0.5"/>
    <adhesion body="toy" ctrlrange="0 1" gain="2"/>
  </actuator>
  <keyframe>
    <key name="rest"/>
    <key name="bent" qpos="0.2 1 0 0 0 0 0.4 0.09 1 0 0 0" qvel="1 0 0.3 0 0 0 0 0.1 0 0" act="0.3 0.1 -0.2 0.4"
         mpos="0.1 0.4 0.28" mquat="0.8 0 0.6 0" ctrl="0.5 0.2 0.1 0 0.3 0.7"/>
  </keyframe>
</mujoco>
"""
EVERYTHING = "mocap_quat", "xfrc_applied", "ctrl", "qfrc_applied", "mocap_pos"
INTEGRATORS = ["Euler", *(pytest.param(name, marks=pytest.mark.slow) for name in ("implicitfast", "RK4"))]


def puppet(integrator="Euler"):
    return oracle.converged(mujoco.MjModel.from_xml_string(PUPPET.format(integrator=integrator)))


def stepped(m, steps, keyframe=1):
    d = mujoco.MjData(m)
    mujoco.mj_resetDataKeyframe(m, d, keyframe)
    mujoco.mj_step(m, d, steps)
    return d


def from_keyframe(robot, steps, **keywords):
    actions = robot.keyframe_action("bent").expand(steps, 1, -1)
    return dl.rollout(robot, robot.initial_state(keyframe="bent"), steps, actions=actions, **keywords)


@pytest.mark.parametrize("integrator", INTEGRATORS)
def test_every_input_moves_a_puppet_as_in_mujoco_and_has_its_slopes(integrator):
    m = puppet(integrator)
    robot, run = (
        Articulated(m, inputs=EVERYTHING, impacts="exact", dtype=torch.float64),
        oracle.wander(m, 0, 100, EVERYTHING),
    )
    assert max(oracle.step_errors(robot, run).values()) < 1e-9
    assert oracle.long_error(m, robot, run) < 1e-8
    assert oracle.gradient_error(m, robot, run, 20) < 1e-5


@pytest.mark.parametrize("inputs", [EVERYTHING, pytest.param(("ctrl",), marks=pytest.mark.slow)])
def test_a_keyframe_gives_the_state_and_the_action(inputs):
    m = puppet()
    robot, d = Articulated(m, inputs=inputs, dtype=torch.float64), stepped(m, 30)
    end = from_keyframe(robot, 30)[-1]
    for name in ("qpos", "qvel", "act", "mocap_pos", "mocap_quat"):
        close(getattr(end, name)[0], torch.tensor(getattr(d, name)), 1e-9)
    mujoco.mj_kinematics(m, d)
    close(robot.poses(end)[0][0], torch.tensor(d.xpos), 1e-9)
    mixed = robot.initial_state(3, keyframe=1, qvel=0)
    assert (mixed.qpos[:, 0].tolist(), mixed.qvel.any()) == ([0.2] * 3, False)


@pytest.mark.slow
def test_with_no_action_a_mocap_body_stays_on_every_route():
    m = puppet()
    robot, undriven = (Articulated(m, inputs=inputs, dtype=torch.float64) for inputs in (EVERYTHING, ("ctrl",)))
    place = torch.tensor([[[0.1, 0.4, 0.28]], [[0.05, 0.41, 0.3]]], dtype=torch.float64, requires_grad=True)
    start = robot.initial_state(keyframe="bent", mocap_pos=place, mocap_quat=[[1.6, 0, 1.2, 0]])
    path, expected = dl.rollout(robot, start, 5), dl.rollout(undriven, start, 5)
    close(path.qvel, expected.qvel, 1e-12)
    close(*(torch.autograd.grad(own.qvel[-1].sum(), place)[0] for own in (path, expected)), 1e-10)
    close(robot(start).qvel, expected.qvel[1], 1e-12)
    for run in (start, path, dl.rollout(robot, start, 0)):
        assert (robot.measure(run).xpos[..., 1:2, :] == place).all()
    plan = ILQR(robot, lambda state, action: state.qvel.square().sum(1), 5).solve(start, iterations=0)
    close(plan.path.qvel, expected.qvel, 1e-12)


def test_the_range_of_an_action_follows_its_inputs():
    least, most = Articulated(puppet(), inputs=("mocap_pos", "ctrl", "mocap_quat")).action_range()
    assert least.tolist() == [-np.inf] * 7 + [-0.5, 0] + [-1] * 4
    assert most.tolist() == [np.inf] * 7 + [0.5, 1] + [1] * 4


def test_a_bad_input_or_keyframe_names_its_cure():
    for inputs, error, message in (
        ("ctrl", TypeError, "tuple of names"),
        (("control",), ValueError, "Choose from: ctrl"),
        (("ctrl", "ctrl"), ValueError, "more than once"),
        (("mocap_pos",), ValueError, "no mocap body"),
    ):
        with pytest.raises(error, match=message):
            Articulated(model(), inputs=inputs)
    with pytest.raises(ValueError, match="no keyframe"):
        Articulated(model()).initial_state(keyframe="home")
    for keyframe, message in (("home", "rest, bent"), (2, "from 0 to 1"), (-1, "keyframe")):
        with pytest.raises(ValueError, match=message):
            Articulated(puppet()).initial_state(keyframe=keyframe)


def test_a_robot_has_only_the_fields_and_parameters_that_it_uses_or_is_given():
    plain = Articulated(model(joint='axis="0 1 0"', **driven('motor joint="hinge" nsample="3"')), dtype=torch.float64)
    assert plain.observation_size == 2
    assert "body_gravcomp" not in plain.parameter_values()
    floating = Articulated(model(joint='axis="0 1 0"'), body_gravcomp=[0, 1], dtype=torch.float64)
    assert dl.rollout(floating, floating.initial_state(), 10).qvel.abs().max() < 1e-14


def test_a_state_dict_from_before_sites_were_parameters_loads():
    robot = Articulated(model(after=ROPE.format("")))
    robot.load_state_dict({name: 2 * value for name, value in robot.state_dict().items() if name != "site_pos"})
    assert robot.gravity[2] == pytest.approx(-19.62)


@pytest.mark.slow
@pytest.mark.parametrize("interpolation", ["zoh", "linear", "cubic"])
def test_any_delay_is_mujocos(interpolation):
    """One in each environment, on and between samples and beyond them, which Runge-Kutta also reads half way."""
    delays, ctrl = 0.002 * np.array([0, 0.3, 1, 1.5, 2, 2.7, 3, 3.4, 4, 4.9, 5, 9]), np.random.default_rng(0).random(12)
    motor = driven(f'motor joint="hinge" delay="0.002" nsample="5" interp="{interpolation}"')
    m = model(before='<option integrator="RK4"/>', **motor)
    robot, given = Articulated(m), {"actuator_delay": delays[:, None]}
    path = dl.rollout(robot, robot.initial_state(12), 12, actions=ctrl[:, None, None], parameters=given)
    for k, m.actuator_delay[0] in enumerate(delays):
        close(path.qvel[:, k].double(), torch.tensor(oracle.Run(m, [0], [0], ctrl[:, None]).qvel), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("dynamics", ["none", "integrator", "filter", "filterexact", "muscle"])
@pytest.mark.parametrize("integrator", ["Euler", "RK4"])
def test_a_servo_on_a_ball_follows_its_setpoint_through_whole_turns(dynamics, integrator):
    servo = f'general joint="hinge" gear="0 0 2" dyntype="{dynamics}" dynprm=".1 .1" gainprm="20" biastype="affine"'
    before = f'<option gravity="0 0 0" integrator="{integrator}"/>'
    m = model(before=before, joint='type="ball"', **driven(f'{servo} biasprm="0 -20 -2"'))
    run = oracle.Run(m, m.qpos0, np.zeros(3), np.linspace(0, 30, 1000)[:, None])
    found = oracle.states_of(Articulated(m, dtype=torch.float64), m.qpos0, np.zeros(3), run.ctrl[:, None])
    close(found[:, 0], torch.tensor(run.states), 1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("integrator", INTEGRATORS)
@pytest.mark.parametrize("joint", ["hinge", "ball"])
@pytest.mark.parametrize(
    "pid",
    [
        "",
        'input="vel ff" velrange="-3 9" ffrange="-2 1"',
        'input="pos vel ff" posrange="-1 8" ki="3" imax="0.02" delay="0.005" nsample="4" interp="linear"',
        'input="pos" slewmax="30"',
        'input="pos ff" slewmax="30" ki="5" forcerange="-9 9"',
    ],
)
def test_a_pid_is_mujocos_and_is_saved(pid, joint, integrator, tmp_path):
    servos = f'<pid joint="hinge" gear="1 0 1" kp="5" kv="1" {pid}/><motor joint="hinge" ctrlrange="0 1"/>'
    before = f'<option integrator="{integrator}"/>'
    m = oracle.converged(model(before=before, joint=f'type="{joint}"', after=f"<actuator>{servos}</actuator>"))
    m.actuator_actearly[0] = "forcerange" in pid
    ctrl = np.linspace(0, 10, 300)[:, None] * np.random.default_rng(0).uniform(0.8, 1, (300, m.nu))
    robot, run = Articulated(m, impacts="exact", dtype=torch.float64), oracle.Run(m, m.qpos0, np.zeros(m.nv), ctrl)
    close(oracle.states_of(robot, m.qpos0, np.zeros(m.nv), ctrl[:, None])[:, 0], torch.tensor(run.states), 1e-9)
    assert oracle.gradient_error(m, robot, run, 20) < 1e-5
    saved = mujoco.MjModel.from_xml_path(str(robot.save(tmp_path / "pid.xml")))
    close(torch.tensor(oracle.Run(saved, m.qpos0, np.zeros(m.nv), ctrl).states), torch.tensor(run.states), 1e-9)


def with_parameters(m, given):
    for name, value in given.items():
        own = torch.nn.functional.normalize(value, dim=1) if name.endswith("quat") else value
        kept = slice(2, None) if name in ("body_pos", "body_quat") else slice(None)  # a mocap body's have no effect
        getattr(m.opt if name == "gravity" else m, name)[kept] = own.detach().numpy()[kept]
    m.body_sameframe[1:] = m.geom_sameframe[:] = m.site_sameframe[:] = 0
    mujoco.mj_setConst(m, mujoco.MjData(m))
    return m


@pytest.mark.slow
@pytest.mark.parametrize("integrator", INTEGRATORS)
def test_parameters_have_mujocos_slopes_with_all_that_it_derives_from_them(integrator):
    robot = Articulated(puppet(integrator), impacts="exact", dtype=torch.float64)
    given = {name: value[0].clone().requires_grad_() for name, value in robot.parameter_values().items()}
    weights = torch.randn(10, dtype=torch.float64)
    (from_keyframe(robot, 20, parameters=given).qvel[-1, 0] @ weights).backward()
    names = "body_gravcomp body_mass body_pos site_pos site_quat geom_pos geom_quat geom_size tendon_stiffness"
    names += " tendon_damping actuator_gear actuator_dynprm actuator_lengthrange actuator_cranklength actuator_delay"
    for name in [*names.split(), "actuator_gainprm", "actuator_biasprm"]:
        direction = given[name].detach() * torch.randn_like(given[name])
        if name == "actuator_delay":
            direction[4] = 0  # a held control jumps at a whole number of timesteps
        up, down = (
            stepped(with_parameters(puppet(integrator), {name: given[name] + by * direction}), 20).qvel
            for by in (1e-6, -1e-6)
        )
        expected = (up - down) @ weights.numpy() / 2e-6
        assert abs(expected) > 1e-5, name
        assert float((given[name].grad * direction).sum()) == pytest.approx(expected, rel=1e-4), name


@pytest.mark.slow
@pytest.mark.parametrize("integrator", INTEGRATORS)
def test_tangents_and_second_derivatives_pass_through_everything(integrator):
    robot = Articulated(puppet(integrator), inputs=EVERYTHING, impacts="exact", dtype=torch.float64)
    start = from_keyframe(robot, 6)[-1]
    fields = {name: getattr(start, name) for name in ("qpos", "qvel", "act", "ctrl_history")}
    names = "site_pos", "site_quat", "geom_size", "body_gravcomp", "actuator_dynprm", "actuator_gainprm"
    given = fields | {name: getattr(robot, name) for name in names}
    given["actions"] = robot.keyframe_action("bent") + 0.01 * torch.randn(5, 1, robot.action_size, dtype=torch.float64)

    def run(given):
        state = robot.initial_state(**{name: given[name] for name in fields})
        path = dl.rollout(robot, state, 5, actions=given["actions"], parameters={name: given[name] for name in names})
        return torch.cat([path.qvel[-1], path.act[-1]], 1)

    assert_modes_agree(run, given)
    assert_curvature_is_right(run, given)


@pytest.mark.slow
@pytest.mark.parametrize("integrator", ["Euler", "implicitfast"])
def test_jacobians_are_mujocos_with_activations_and_a_mocap_body(integrator):
    text = PUPPET.format(integrator=integrator).replace('delay="0.009"', "").replace('delay="0.008"', "")
    m = oracle.converged(mujoco.MjModel.from_xml_string(text.replace('nsample="5"', "").replace('nsample="2"', "")))
    robot, size = Articulated(m, impacts="exact", dtype=torch.float64), 2 * m.nv + m.na
    found = dl.linearise(robot, from_keyframe(robot, 5)[-1], robot.keyframe_action(1)[None], tangent_space=True)
    expected = np.zeros((size, size)), np.zeros((size, m.nu))
    mujoco.mjd_transitionFD(m, stepped(m, 5), 1e-7, True, *expected, None, None)
    for ours, theirs in zip(found, expected, strict=True):
        close(ours[0], theirs, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["file", "model"])
def test_a_saved_or_pickled_puppet_moves_as_it_did(source, tmp_path):
    (path := tmp_path / "puppet.xml").write_text(PUPPET.format(integrator="Euler"))
    robot = pickle.loads(pickle.dumps(Articulated(path if source == "file" else puppet(), dtype=torch.float64)))
    fit = {name: 1.02 * value for name, value in robot.parameter_values().items()}
    saved = oracle.converged(mujoco.MjModel.from_xml_path(str(robot.save(path, fit))))
    close(from_keyframe(robot, 30, parameters=fit).qvel[-1, 0], torch.tensor(stepped(saved, 30).qvel), 1e-8)
    assert ("<default>" in path.read_text()) == (source == "file")


@pytest.mark.slow
def test_measurements_follow_every_input():
    m = puppet()
    robot, run = Articulated(m, inputs=EVERYTHING, dtype=torch.float64), oracle.wander(m, 0, 10, EVERYTHING)
    state, d = from_keyframe(robot, 10)[-1], stepped(m, 10)
    close(robot.measure(state).xpos, robot.poses(state)[0], 1e-14)
    seen, action = robot.measure(state, run.ctrl[:1]), iter(run.ctrl[0])
    for name in EVERYTHING:
        getattr(d, name).flat = [next(action) for _ in getattr(d, name).flat]
    mujoco.mj_forward(m, d)
    mujoco.mj_rnePostConstraint(m, d)
    mujoco.mj_subtreeVel(m, d)
    for name in ("act", *random_sensors.ARRAYS.split()):
        close(getattr(seen, name)[0], torch.tensor(getattr(d, name)), 1e-8)


@pytest.mark.slow
def test_a_policy_sees_a_mocap_body_where_the_state_has_it():
    robot = Articulated(puppet(), inputs=("mocap_pos",), observation=["xpos", "act"], dtype=torch.float64)
    goal = torch.tensor([[0.1, 0.41, 0.3]], dtype=torch.float64)
    start = robot.initial_state(keyframe="bent")
    close(robot.observe(start)[:, 3:6], start.mocap_pos[:, 0])
    close(robot.observe(robot(start, goal))[:, 3:6], goal)


@pytest.mark.slow
def test_single_precision_is_near():
    robot, m = Articulated(puppet()), puppet()
    close(from_keyframe(robot, 50).qvel[-1, 0].double(), torch.tensor(stepped(m, 50).qvel), 1e-4)
