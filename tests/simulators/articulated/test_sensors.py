import copy
import pickle

import mujoco
import numpy as np
import pytest
import torch

import difflab as dl
from difflab.controllers import MLP, Task, Trainer
from difflab.simulators import Articulated
from tests.contract import assert_compiles, assert_curvature_is_right, assert_modes_agree
from tests.helpers import close
from tests.simulators.articulated import oracle, random_sensors
from tests.simulators.articulated.random_models import text
from tests.simulators.articulated.random_sensors import forward

HOPPER = """
<mujoco>
  <default><geom solimp="0.5 0.9 0.02"/></default>
  <worldbody>
    <geom name="floor" type="plane" size="1 1 1"/>
    <body name="trunk" pos="0 0 0.2" euler="3 6 20">
      <freejoint/><geom name="trunk" size="0.05"/><site name="imu" pos="0.01 0.02 0" euler="160 0 10"/>
      <camera name="eye" pos="0 0.1 0"/><camera name="chase" mode="trackcom"/>
      <body name="leg" pos="0 0 -0.1">
        <joint name="hip" axis="0 1 0" damping="0.1" armature="0.01"/>
        <geom name="foot" pos="0.02 0 -0.075" size="0.03"/><site name="sole" pos="0.02 0 -0.1" size="0.03"/>
      </body>
    </body>
  </worldbody>
  <actuator><motor name="hip" joint="hip"/></actuator>
  <sensor>
    <gyro name="gyro" site="imu"/><framepos name="eye" objtype="camera" objname="eye" reftype="site" refname="sole"/>
    <accelerometer name="accelerometer" site="imu"/><touch name="touch" site="sole"/><force name="force" site="sole"/>
    <contact name="contact" geom1="foot" data="found force pos" reduce="netforce"/>
    <rangefinder name="range" site="imu"/>
    {}
  </sensor>
</mujoco>"""


def hopper(more="", dtype=torch.float64, **keywords):
    m = oracle.converged(mujoco.MjModel.from_xml_string(HOPPER.format(more)))
    return m, Articulated(m, dtype=dtype, **keywords)


def expected_of(m, path, read):
    """With the action that follows each frame."""
    actions = torch.cat([path.actions, path.actions[-1:]])
    rows = zip(*(own.detach().cpu().flatten(0, 1).numpy() for own in (path.qpos, path.qvel, actions)), strict=True)
    return torch.tensor(np.stack([read(forward(m, *row)) for row in rows])).unflatten(0, path.qpos.shape[:2])


def test_sensors_and_sites_along_a_path_are_mujocos(device):
    m, robot = hopper(device=device)
    path = dl.rollout(robot, robot.initial_state(qvel=0.2 * torch.randn(2, 7)), 4, actions=torch.randn(4, 2, 1))
    seen = robot.measure(path)
    assert seen.sensordata[..., m.sensor("touch").adr[0]].min() > 1
    close(seen.sensordata.cpu(), expected_of(m, path, lambda d: d.sensordata), 1e-8)
    close(seen.site_xpos.cpu(), expected_of(m, path, lambda d: d.site_xpos), 1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("first", [*range(0, 200, 20), 280, 300])
def test_random_models_read_as_in_mujoco_and_have_its_slopes(first):
    found = {seed: random_sensors.judge(seed, random_sensors.ARRAYS.split()) for seed in range(first, first + 20)}
    found = {seed: errors for seed, errors in found.items() if errors}
    assert len(found) >= 10
    for kind, tolerance in enumerate(random_sensors.TOLERANCES):
        wrong = {(seed, name) for seed, own in found.items() for name, e in own[kind].items() if not e < tolerance}
        assert not wrong


@pytest.mark.slow
def test_the_first_observation_in_a_keyframe_has_its_controls():
    m = mujoco.MjModel.from_xml_string(HOPPER.format('</sensor><keyframe><key ctrl="3"/></keyframe><sensor>'))
    robot, d = Articulated(oracle.converged(m), observation=["force"], dtype=torch.float64), forward(m, m.qpos0, 0, 3)
    close(robot.observe(robot.initial_state(keyframe=0))[0], torch.tensor(d.sensor("force").data), 1e-8)


@pytest.mark.slow
def test_distances_take_arrays_of_geoms():
    _, robot = hopper()
    seen = robot.measure(robot.initial_state())
    close(seen.distance(np.array([1, 2]), torch.tensor(0)), seen.distance(["trunk", "foot"], "floor"))


@pytest.mark.slow
def test_velocities_and_contact_forces_are_those_of_mujocos_functions():
    m, robot = hopper()
    start = robot.initial_state(qvel=0.2 * torch.randn(7))
    seen, d = robot.measure(start), forward(m, m.qpos0, start.qvel[0].numpy(), 0)
    for name, kind in {"xvel": "XBODY", "xivel": "BODY", "geom_xvel": "GEOM", "site_xvel": "SITE"}.items():
        for number, found in enumerate(getattr(seen, name)[0]):
            mujoco.mj_objectVelocity(m, d, getattr(mujoco.mjtObj, f"mjOBJ_{kind}"), number, expected := np.zeros(6), 0)
            close(found, torch.tensor(expected), 1e-12)
    mujoco.mj_contactForce(m, d, 0, wrench := np.zeros(6))
    force = torch.tensor(wrench[:3] @ d.contact.frame[0].reshape(3, 3))
    close(seen.geom_force[0], torch.stack([-force, 0 * force, force]), 1e-8)


@pytest.mark.slow
def test_readings_have_all_derivatives_also_by_each_environments_parameters():
    _, robot = hopper(impacts="exact")
    names = "body_mass", "body_pos", "body_ipos", "geom_size", "geom_pos", "geom_solref"
    given = {name: getattr(robot, name) * (1 + 0.02 * torch.rand(2, *getattr(robot, name).shape)) for name in names}
    given |= {"qpos": robot.initial_state(2).qpos, "qvel": 0.1 * torch.randn(2, 7), "ctrl": torch.randn(2, 2, 1)}
    given = {name: own.double() for name, own in given.items()}

    def readings(own):
        start = robot.initial_state(qpos=own["qpos"], qvel=own["qvel"])
        path = dl.rollout(robot, start, 2, actions=own["ctrl"], parameters={name: own[name] for name in names})
        return robot.measure(path).sensordata / 100

    dl.gradcheck(lambda *own: readings(dict(zip(given, own, strict=True))), *given.values(), forward_mode=False)
    assert_modes_agree(readings, given)
    assert_curvature_is_right(readings, given)


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["plane", "sphere", "capsule", "cylinder", "ellipsoid", "box"])
def test_taxels_feel_each_shape_as_in_mujoco(shape):
    m = mujoco.MjModel.from_xml_string(f"""
    <mujoco>
      <asset><mesh name="plate" builtin="plate" params="5 4" scale="0.04 0.04 0.005"/></asset>
      <worldbody>
        <geom type="{shape}" size="0.1 0.11 0.12" pos="0 0 {0.1 * (shape == "plane")}"/>
        <body pos="0.01 0.02 0.09" euler="10 20 30">
          <freejoint/><geom size="0.05"/><geom name="pad" type="mesh" mesh="plate" contype="0" conaffinity="0"/>
        </body>
      </worldbody>
      <sensor><tactile geom="pad" mesh="plate"/></sensor>
    </mujoco>""")
    draw, robot = np.random.default_rng(0), Articulated(m, dtype=torch.float64)
    given = m.qpos0 + 0.01 * draw.normal(size=(4, 7)), draw.normal(size=(4, 6)), np.zeros((4, 0))
    assert forward(m, *(own[0] for own in given)).sensordata.reshape(3, -1).any(1).all()
    assert random_sensors.value_errors(m, robot, given)["tactile"] < 1e-9
    assert random_sensors.gradient_errors(m, robot, given)["tactile"] < 1e-6


@pytest.mark.slow
def test_rays_meet_a_height_field_and_a_mesh_with_a_hole_as_in_mujoco():
    draw = np.random.default_rng(0)
    m = mujoco.MjModel.from_xml_string(f"""
    <mujoco>
      <default><geom contype="0" conaffinity="0"/></default>
      <asset>
        <hfield name="hills" nrow="9" ncol="12" size="1 0.8 0.3 0.1" elevation="{text(draw.random(108))}"/>
        <mesh name="ring" builtin="supertorus" params="12 0.4 1 1" scale="0.5 0.5 0.5"/>
      </asset>
      <worldbody>
        <geom type="hfield" hfield="hills" euler="5 10 20"/><geom type="mesh" mesh="ring" pos="0 0 0.7"/>
        <geom size="0.5" rgba="1 1 1 0"/><body><freejoint/><geom size="0.1"/><site name="eye"/></body>
      </worldbody>
      <sensor><rangefinder site="eye" data="dist point normal"/></sensor>
    </mujoco>""")
    places = draw.uniform([-1.5, -1.5, 0.5], [1.5, 1.5, 1.2], (300, 3)) * np.repeat([[1, 1, 1], [1, 1, -1]], 150, 0)
    given = np.c_[places, draw.normal(size=(300, 4))], np.zeros((300, 6)), np.zeros((300, 0))
    assert sum(forward(m, *own).sensordata[0] > 0 for own in zip(*given, strict=True)) > 30
    robot = Articulated(m, dtype=torch.float64)
    assert random_sensors.value_errors(m, robot, given)["rangefinder"] < 1e-6
    assert random_sensors.gradient_errors(m, robot, given)["rangefinder"] < 1e-4


@pytest.mark.slow
def test_torch_func_and_the_compiler_measure_as_autograd_does():
    robot = hopper()[1]
    qvel = (0.1 * torch.randn(2, 7)).double().requires_grad_()

    def readings(qvel):
        path = dl.rollout(robot, robot.initial_state(qvel=qvel), 2)
        return robot.measure(path).sensor("touch", "gyro").sum((0, 1)) + robot.measure(path[-1]).site_xpos.sum()

    expected = torch.autograd.functional.jacobian(readings, qvel)
    for jacobian in (torch.func.jacrev, torch.func.jacfwd):
        close(jacobian(readings)(qvel.detach()), expected, 1e-9)
    assert_compiles(lambda: readings(qvel).sum(), [qvel], "aot_eager")


@pytest.mark.slow
def test_episodes_that_start_again_in_the_launch_see_forces_with_their_own_parameters():
    class Pressing(Task):
        def cost(self, sim, path, goal):
            return sim.measure(path).sensor("touch")[1:, :, 0] + path.qvel[1:].square().sum(2)

        def start(self, sim, batch, generator):
            return sim.initial_state(qvel=0.3 * torch.randn(batch, 7, generator=generator))

        def ends_episode(self, sim, state):
            return state.qvel[:, 6].abs() > 0.3

    def draw(batch, generator):
        return {"body_mass": robot.body_mass * (1 + torch.rand(batch, 3, generator=generator))}

    robot, policy = hopper(observation=["touch", "accelerometer"], substeps=2)[1], MLP(4, 1, hidden=4).double()
    trained = []
    for observe in (None, lambda state: robot.measure(state).sensor("touch", "accelerometer")):
        trained.append(own := copy.deepcopy(policy))
        trainer = Trainer(robot, own, Pressing(12), batch=4, parameters=draw, observe=observe)
        trainer.train(1, torch.optim.SGD(own.parameters(), 0.1), progress=False)
    for before, inside, between in zip(policy.parameters(), *(own.parameters() for own in trained), strict=True):
        assert (inside != before).any()
        close(inside - before, between - before, 1e-7)


@pytest.mark.slow
def test_single_precision_is_near_double():
    (m, robot), start = hopper(dtype=torch.float32), 0.2 * torch.randn(8, 7)
    path = dl.rollout(robot, robot.initial_state(qvel=start), 20, actions=torch.randn(20, 8, 1))
    found = robot.measure(path).sensordata
    assert found.dtype == torch.float32
    close(found.double(), expected_of(m, path, lambda d: d.sensordata), 1e-3)


@pytest.mark.slow
def test_a_policy_sees_forces_inside_the_launch(device, caplog):
    names = "gyro", "accelerometer", "touch", "force"
    m, robot = hopper(observation=["qpos", *names], substeps=3, device=device)
    robot, policy = pickle.loads(pickle.dumps(robot)), MLP(8 + 10, 1, hidden=8).to(device, torch.float64)

    def between_launches(state):
        return torch.cat([state.qpos, robot.measure(state).sensor(*names)], 1)

    def outcome(**keywords):
        path = dl.rollout(robot, robot.initial_state(2), 6, policy=policy, **keywords)
        return path, torch.autograd.grad(path.qvel[-1].square().sum(), list(policy.parameters()))

    with caplog.at_level("DEBUG", "difflab"):
        path, gradients = outcome()
    assert "called at every step" not in caplog.text
    other, expected = outcome(observe=between_launches)
    for pair in zip([path.actions, *gradients], [other.actions, *expected], strict=True):
        close(*pair, 1e-8)
    d = forward(m, *(own[0].detach().cpu().numpy() for own in (path.qpos[-1], path.qvel[-1], path.actions[-1])))
    close(robot.observe(path[-1])[0].cpu(), torch.tensor(np.r_[d.qpos, *(d.sensor(n).data for n in names)]), 1e-8)


def test_only_an_observation_of_forces_adds_to_the_state():
    assert not hasattr(hopper(observation=["gyro", "site_xpos"])[1].initial_state(), "last_action")
    assert hopper(observation=["touch"])[1].initial_state().last_action.shape == (1, 1)


@pytest.mark.parametrize(
    ("sensor", "what"),
    [
        ('<camprojection name="odd" site="imu" camera="eye"/>', "a camprojection sensor"),
        ('<framepos name="odd" objtype="camera" objname="chase"/>', "a camera that tracks"),
        ('<jointpos name="odd" joint="hip" nsample="3" delay="0.004"/>', "a sensor's delay"),
    ],
)
def test_a_sensor_that_it_cannot_read_is_refused_by_name_and_only_when_asked_for(sensor, what):
    robot = hopper(sensor + '<jointvel name="plain" joint="hip"/>')[1]
    seen = robot.measure(robot.initial_state(qvel=2.0))
    assert seen.sensor("plain").tolist() == [[2]]
    with pytest.raises(ValueError, match=f"Sensor 'odd' uses what Articulated does not measure: {what}"):
        _ = seen.sensordata


def test_nothing_to_measure_gives_an_empty_array():
    robot = hopper()[1]
    assert robot.measure(robot.initial_state(0)).site_xpos.shape == (0, 2, 3)
    assert robot.measure(robot.initial_state(3)).ten_length.shape == (3, 0)


def test_wrong_names_are_refused():
    robot = hopper()[1]
    seen = robot.measure(robot.initial_state())
    with pytest.raises(ValueError, match="gyro"):
        seen.sensor("giro")
    with pytest.raises(AttributeError, match="site_xpos"):
        _ = seen.site_pos
    with pytest.raises(ValueError, match="gyro"):
        hopper(observation=["giro"])
    with pytest.raises(TypeError, match="a list of names"):
        hopper(observation="gyro")
