"""`Legged`, and its task."""

import pickle
import re
from pathlib import Path

import mujoco
import numpy as np
import pytest
import torch

import difflab as dl
from difflab.controllers import Actor, ActorCritic, Trot
from difflab.examples import quadruped
from difflab.simulators import Articulated, Legged
from tests.helpers import close
from tests.simulators.articulated.random_models import tag
from tests.simulators.articulated.test_urdf import BOX, joint, link, write

PLAIN = (Path(quadruped.__file__).parent / "data" / "quadruped.xml").read_text()
MOTOR = '<motor gear="-10" ctrlrange="-2 3" forcerange="-2.5 2.5"/>'
WITH_MOTORS = PLAIN.replace('<position kp="50" forcerange="-30 30"/>', MOTOR).replace("<position ", "<motor ")


def spec(text=PLAIN):
    return mujoco.MjSpec.from_string(text)


def without(element, text=PLAIN):
    return re.sub(f"(?s)<{element}>.*</{element}>", "", text)


def settled(m):
    d = mujoco.MjData(m)
    mujoco.mj_resetDataKeyframe(m, d, m.key("stance").id)
    mujoco.mj_step(m, d, round(1 / m.opt.timestep))
    mujoco.mj_forward(m, d)
    return d


def test_the_feet_are_found_and_stood_on_the_floor():
    robot = Legged(spec(PLAIN.replace('qpos="0 0 0.285', 'qpos="0 0 0.5')))
    assert robot.height == pytest.approx(0.42 * np.cos(0.9) + 0.025)
    expected = [[x, y, 0.025 - robot.height] for y in (-0.13, 0.13) for x in (-0.19, 0.19)]
    np.testing.assert_allclose(robot.footholds, expected, atol=1e-9)


@pytest.mark.parametrize(
    "text", [WITH_MOTORS, without("keyframe", WITH_MOTORS), without("keyframe", without("actuator"))], ids=range(3)
)
def test_a_robot_with_motors_or_none_and_without_a_keyframe_stands(text):
    m = Legged.mujoco_model(spec(text))
    stance, d = m.key("stance"), settled(m)
    np.testing.assert_allclose(stance.ctrl, stance.qpos[7:], atol=1e-12)
    assert (stance.qpos[9::3] < -1.2).all()
    assert 0.85 * stance.qpos[2] < d.qpos[2] < stance.qpos[2]
    assert sum(d.sensor(f"foot {k} force").data[0] for k in range(4)) == pytest.approx(9.81 * 12.2, rel=0.02)


def test_a_robot_that_faces_backward_and_touches_by_pairs_has_its_feet():
    text = PLAIN.replace('conaffinity="0"', 'contype="0" conaffinity="0"').replace("0.285 1 0 0 0", "0.285 0 0 0 1")
    given = spec(text)
    for k, geom in enumerate(given.geoms):
        geom.name = f"geom{k}"
        if geom.size[0] == 0.025:
            given.add_pair(geomname1="geom0", geomname2=geom.name)
    robot = Legged(given)
    np.testing.assert_allclose(robot.footholds, Legged(spec()).footholds, atol=1e-9)
    assert robot.pair_solimp[:, 2].min() == 0.01
    assert robot.draw_parameters(2, torch.Generator())["pair_friction"].shape == (2, 4, 5)


@pytest.mark.slow
def test_a_loose_ball_stays_on_the_floor():
    given = spec(without("keyframe"))
    ball = given.worldbody.add_body(pos=[1, 0, 0.1])
    ball.add_freejoint()
    ball.add_geom(type=mujoco.mjtGeom.mjGEOM_SPHERE, size=[0.1, 0, 0], contype=1, conaffinity=1)
    robot = Legged(given)
    assert dl.rollout(robot, robot.initial_state(), 25).qpos[-1, 0, -5] > 0.09


def test_a_servo_is_no_stronger_than_its_motor():
    m = Legged.mujoco_model(spec(WITH_MOTORS))
    d = mujoco.MjData(m)
    d.ctrl[:2] = 100, -100
    mujoco.mj_forward(m, d)
    assert d.qfrc_actuator[6:8].tolist() == [20, -25]


def test_a_urdf_with_six_straight_legs_bends_them_and_stands(tmp_path):
    ball, down = '<collision><geometry><sphere radius="0.02"/></geometry></collision>', '<origin xyz="0 0 -0.2"/>'
    parts, hinge = [link("trunk", BOX, mass=8, moments=(0.1, 0.3, 0.3))], '<axis xyz="0 1 0"/><limit effort="30"/>'
    for k, (x, y) in enumerate((x, y) for x in (-0.3, 0, 0.3) for y in (-0.2, 0.2)):
        parts += [link(f"thigh{k}", mass=0.3), link(f"calf{k}", mass=0.3), link(f"toe{k}", ball, mass=None)]
        parts += [joint("trunk", f"thigh{k}", f'<origin xyz="{x} {y} 0"/>', hinge)]
        parts += [joint(f"thigh{k}", f"calf{k}", down, hinge), joint(f"calf{k}", f"toe{k}", down, kind="fixed")]
    robot = Legged(path := write(tmp_path / "beetle.urdf", *parts))
    assert (len(robot.footholds), robot.height) == (6, pytest.approx(0.32))
    assert settled(Legged.mujoco_model(path)).qpos[2] == pytest.approx(0.32, abs=0.03)


@pytest.mark.parametrize(
    ("old", "new", "why"),
    [
        ('<position joint="rear_left_knee"/>', '<velocity joint="rear_left_knee"/>', "actuator 11 is neither"),
        ("0.285 1 0 0 0 0 0.9 -1.8", "0.285 1 0 0 0 0 1.4 -2.8", "has 2 and 1 near the floor"),
        ("0.285 1 0 0 0", "0.285 1 1 0 0", "z axis must point up"),
        ('size="0.2 0.07 0.05"', 'size="0.2 0.07 0.4"', "lies on its trunk"),
    ],
)
def test_a_robot_that_does_not_suit_is_refused(old, new, why):
    with pytest.raises(ValueError, match=why):
        Legged(spec(PLAIN.replace(old, new)))


def test_bad_arguments_name_their_cause():
    arm = tag("mujoco", tag("worldbody", tag("body", tag("joint"), tag("geom", size=1))))
    for make, error, why in (
        (lambda: Legged(spec(arm)), ValueError, "<freejoint/>"),
        (lambda: Legged(spec().compile()), TypeError, "Give its file"),
        (lambda: Legged(spec(), keyframe="sit"), ValueError, "home"),
        (lambda: Legged(spec(), push=-1), ValueError, "push must be"),
        (lambda: Trot(least=(0, 1)), ValueError, "three finite numbers"),
        (lambda: Trot(least=(2, 0, 0)), ValueError, "above that of most"),
        (lambda: Trot().start(Articulated(spec()), 1, torch.Generator()), TypeError, "Use Legged"),
    ):
        with pytest.raises(error, match=why):
            make()


@pytest.mark.slow
def test_its_gait_is_what_mujoco_reads_and_it_is_pushed():
    robot = pickle.loads(pickle.dumps(Legged(spec(WITH_MOTORS), push_interval=1, dtype=torch.float64)))
    d = settled(Legged.mujoco_model(spec(WITH_MOTORS)))
    close(robot.observe(robot.initial_state(qpos=d.qpos, qvel=d.qvel))[0, 9:], torch.tensor([*d.qpos[7:], *d.qvel[6:]]))
    gait = robot.gait(robot.initial_state(qpos=d.qpos, qvel=d.qvel))
    close(gait.up[0], torch.tensor(d.sensor("trunk up").data))
    close(gait.foot_offset[0, 2], torch.tensor(d.sensor("foot 2 offset").data))
    close(gait.foot_lift[0, 1], torch.tensor(d.sensor("foot 1 place").data[2] - 0.025))
    path = dl.rollout(robot, robot.initial_state(16), 50)
    assert robot.gait(path).foot_load[15:25].sum(2).mean() == pytest.approx(1, abs=0.1)
    close(robot.gait(path[20]).foot_load, robot.gait(path).foot_load[20])
    jolts = path.qvel[:, :, :2].diff(dim=0).abs().amax((1, 2))
    assert (jolts.argmax(), jolts.max() > robot.push / 2) == (25, True)


@pytest.mark.slow
def test_the_cost_has_its_gradient_and_charges_for_a_loaded_foot_that_should_swing():
    robot, task = Legged(spec(), push=0, impacts="exact", dtype=torch.float64), Trot(4)
    start = task.start(robot, 2, generator := torch.Generator().manual_seed(0))
    goal, home = task.goal(robot, start, generator), robot.keyframe_action("stance")

    def cost(actions):
        return task.cost(robot, dl.rollout(robot, start, 4, actions=actions), goal)

    actions = home + 0.05 * torch.randn(4, 2, 12, dtype=torch.float64)
    dl.gradcheck(cost, actions, forward_mode=False)
    usual, robot.weight = cost(actions), 1e9
    assert (usual - cost(actions)).sum() > 0.1


@pytest.mark.slow
def test_training_with_drawn_physics_resumes_exactly(tmp_path):
    def trained(**options):
        torch.manual_seed(0)
        robot, task = Legged(spec()), Trot(12)
        policy = Actor(robot.observation_size + task.goal_size, robot.action_size)
        trainer = ActorCritic(robot, policy, task, batch=4, horizon=4, parameters=robot.draw_parameters)
        trainer.train(4, progress=False, **options)
        return torch.nn.utils.parameters_to_vector(policy.parameters())

    def interrupt(steps, _):
        if steps == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        trained(checkpoint=tmp_path / "run", callback=interrupt)
    assert torch.equal(trained(checkpoint=tmp_path / "run"), trained())
