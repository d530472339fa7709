"""The gradient before touching."""

import pickle

import mujoco
import numpy as np
import pytest
import torch

import difflab as dl
from difflab.simulators import Articulated
from tests.contract import assert_modes_agree

pytestmark = pytest.mark.slow
DOUBLE = {"dtype": torch.float64}
SHAPES = {
    "sphere": 'size="0.05"',
    "capsule": 'type="capsule" size="0.05 0.03"',
    "box": 'type="box" size="0.05 0.05 0.05"',
    "cylinder": 'type="cylinder" size="0.05 0.05"',
}


def two_bodies(shape="sphere", integrator="Euler", more=""):
    """In no gravity, a finger that is 3 cm short of a thing."""
    return mujoco.MjModel.from_xml_string(f"""<mujoco><option gravity="0 0 0" integrator="{integrator}"/><worldbody>
      <body name="finger"><joint type="slide" axis="1 0 0"/><joint type="slide" axis="0 1 0"/>
        <geom size="0.02" mass="1"/></body>
      <body name="thing" pos="0.1 0 0"><freejoint/><geom {SHAPES[shape]} mass="1"/></body>{more}
    </worldbody></mujoco>""")


def slopes(robot, steps=50, **fields):
    """Of the thing's last x and y, to the finger's first."""
    start = robot.initial_state(**fields)

    def end(qpos):
        return dl.rollout(robot, start.replace(qpos=qpos), steps).qpos[-1, 0, 2:4]

    return torch.autograd.functional.jacobian(end, start.qpos)[:, 0, :2]


@pytest.mark.parametrize("shape", SHAPES)
def test_a_near_body_has_a_gradient_that_grows_as_it_nears_and_a_far_one_has_none(shape, device):
    robot = Articulated(two_bodies(shape), reach=0.05, device=device, **DOUBLE)
    far, near, nearer = (slopes(robot, qpos=[x, 0, 0.1, 0, 0, 1, 0, 0, 0])[0, 0] for x in (-0.021, -0.01, 0.02))
    assert far == 0 < near < nearer < 1
    assert not slopes(Articulated(two_bodies(shape), device=device, **DOUBLE)).any()


@pytest.mark.parametrize("integrator", ["Euler", "RK4"])
def test_it_is_the_gradient_of_the_stated_weak_contact(integrator):
    """Along the normal that is a damped spring. Across it, the push turns with the line of centres."""
    robot, nearness = Articulated(two_bodies(integrator=integrator), reach=0.05, **DOUBLE), 0.4
    stiffness, damping = 0.01 * nearness / 0.02**2, 0.01 * nearness * 2 / 0.02
    springs = (stiffness, damping), (-stiffness * 0.02 / 2 / 0.1, 0)
    apart = [torch.matrix_exp(0.1 * torch.tensor([[0, 1], [-k, -b]], **DOUBLE))[0, 0] for k, b in springs]
    torch.testing.assert_close(slopes(robot), torch.diag((1 - torch.stack(apart)) / 2), rtol=0.03, atol=1e-9)


def test_the_motion_is_unchanged_and_both_modes_agree():
    m = two_bodies("box", more='<geom type="plane" size="1 1 1" pos="0 0 -0.07"/>')
    m.opt.gravity[2] = -9.81
    near, plain = Articulated(m, reach=0.05, **DOUBLE), Articulated(m, **DOUBLE)
    qvel = torch.tensor(np.random.default_rng(0).normal(0, 0.5, (4, 8)), requires_grad=True)

    def path(robot, qvel):
        return dl.rollout(robot, robot.initial_state(qvel=qvel), 100).qpos

    assert torch.equal(path(near, qvel), path(plain, qvel))
    assert_modes_agree(lambda given: path(near, given["qvel"])[-1], {"qvel": qvel.detach()})


@pytest.mark.parametrize("offset", [0, 0.003, 0.01, 0.1])
def test_it_stays_weak_at_the_ends_of_a_seesaw(offset):
    m = mujoco.MjModel.from_xml_string(f"""<mujoco><option gravity="0 0 0"/><worldbody><geom type="plane" size="1 1 1"/>
      <body pos="0 0 0.05"><joint axis="0 1 0"/>
        <geom type="capsule" fromto="{offset - 0.3} 0 0 {offset + 0.3} 0 0" size="0.02"/></body>
    </worldbody></mujoco>""")
    seesaw = Articulated(m, reach=0.05, **DOUBLE)
    assert 0.99 < dl.linearise(seesaw, seesaw.initial_state(qpos=[0.02]))[0][0, 0, 0] < 1


def test_a_low_impedance_does_not_stiffen_it():
    usual, soft = (
        slopes(Articulated(two_bodies(), reach=0.05, geom_solimp=[[d, d, 0.001, 0.5, 2]] * 2, **DOUBLE))
        for d in (0.95, 0.001)
    )
    torch.testing.assert_close(soft, usual)


def test_a_pair_has_the_lesser_reach_of_its_bodies():
    def found(reach):
        return slopes(pickle.loads(pickle.dumps(Articulated(two_bodies(), reach=reach, **DOUBLE))))

    torch.testing.assert_close(found({"finger": 0.05, "thing": 0.2}), found(0.05))
    assert not found({"finger": 0.05, "world": 0.05}).any()


def test_in_a_crowd_only_a_body_within_reach_has_a_gradient():
    crowd = "".join(f'<body pos="{k} 1 0"><freejoint/><geom size="0.05"/></body>' for k in range(120))
    alone, among = (slopes(Articulated(two_bodies(more=more), reach=0.05, **DOUBLE)) for more in ("", crowd))
    torch.testing.assert_close(among, alone)


def test_descent_finds_a_push_that_starts_out_of_touch():
    m = two_bodies()
    m.geom_condim = 1

    def miss(reach):
        robot, speed = Articulated(m, reach=reach), torch.zeros(2, requires_grad=True)
        optimiser = torch.optim.Adam([speed], 0.03, betas=(0.5, 0.9))
        for _ in range(100):
            optimiser.zero_grad()
            start = robot.initial_state(qvel=torch.nn.functional.pad(speed, (0, 6)))
            distance = (dl.rollout(robot, start, 200).qpos[-1, 0, 2:4] - torch.tensor([0.15, 0.01])).norm()
            distance.backward()
            optimiser.step()
            optimiser.param_groups[0]["lr"] *= 0.97
        return distance

    assert miss(0.05) < 0.003
    assert miss(0) > 0.05


def test_gradcheck_and_second_derivatives_name_it():
    robot = Articulated(two_bodies(), reach=0.05, impacts="exact", **DOUBLE)
    with pytest.warns(UserWarning, match="as with reach=0"):
        dl.gradcheck(robot)
    with pytest.raises(RuntimeError, match="Pass reach=0"):
        torch.func.hessian(lambda qpos: robot(robot.initial_state(qpos=qpos)).qpos.square().sum())(
            robot.initial_state().qpos
        )


@pytest.mark.parametrize(
    ("reach", "message"),
    [
        (-1, "reach"),
        (float("nan"), "reach"),
        ([0.1, 0.2], "reach"),
        ({"fingr": 1, "thing": 1}, "finger"),
        ({"finger": 1}, "at least two"),
    ],
)
def test_a_bad_reach_is_refused(reach, message):
    with pytest.raises(ValueError, match=message):
        Articulated(two_bodies(), reach=reach)
