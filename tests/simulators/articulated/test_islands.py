"""Scenes of many trees, whose islands are solved one by one."""

import mujoco
import numpy as np
import pytest
import torch

import difflab as dl
from difflab.simulators import Articulated
from tests.contract import assert_curvature_is_right, assert_modes_agree
from tests.simulators.articulated import oracle
from tests.simulators.articulated.random_models import tag
from tests.simulators.articulated.touching import STONE


def crowd(seed, balls=14, **option):
    """Balls in a heap in random order, and pendulums that a tendon, a joint equality and a connect tie together."""
    draw = np.random.default_rng(seed)
    places = [(0.098 * (k % 3), 0.098 * (k // 3 % 3), 0.049 + 0.098 * (k // 9)) for k in draw.permutation(balls)]
    bodies = [
        tag("body", tag("freejoint"), tag("geom", size=0.05), name=f"ball{k}", pos=place + draw.normal(size=3) * 1e-3)
        for k, place in enumerate(places)
    ]
    for k in range(4):
        hinge = tag("joint", name=f"j{k}", axis=[0, 1, 0], range=[-5, 5], damping=0.01, frictionloss=0.01 * (k % 2))
        tip = tag("body", tag("joint", axis=[1, 0, 0]), tag("geom", size=0.03, pos=[0, 0.02, -0.1]), pos=[0.1, 0, 0])
        arm = tag("body", hinge, tag("geom", size=0.03), tip, name=f"arm{k}", pos=[-0.5, 0.3 * k, 0.5])
        bodies.insert(draw.integers(len(bodies)), arm)
    cord = tag("fixed", *(tag("joint", joint=f"j{k}", coef=1) for k in (3, 0, 2)), range=[-0.01, 0.01])
    parts = (
        tag("option", **option),
        tag("worldbody", tag("geom", type="plane", size=[1] * 3), *bodies),
        tag("tendon", cord),
        tag(
            "equality",
            tag("joint", joint1="j1", joint2="j2"),
            tag("connect", body1="arm3", body2="ball0", anchor=[0] * 3),
        ),
        tag("actuator", tag("motor", joint="j0")),
    )
    return oracle.converged(mujoco.MjModel.from_xml_string(tag("mujoco", *parts)))


OPTIONS = {}, {"integrator": "implicitfast", "cone": "elliptic"}, {"integrator": "RK4"}


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))])
def test_steps_are_mujocos_in_every_environment(seed):
    m = crowd(seed, **OPTIONS[seed % 3])
    robot, run = Articulated(m, dtype=torch.float64), oracle.wander(m, seed, 60)
    assert robot._tables["_by_islands"]
    errors = oracle.step_errors(robot, run)
    assert len(errors) == 60
    assert max(errors.values()) < 1e-8


@pytest.mark.slow
@pytest.mark.parametrize("option", OPTIONS, ids=str)
def test_gradients_are_mujocos_differences(option):
    m = crowd(0, **option)
    run, draw = oracle.wander(m, 0, 20), np.random.default_rng(0)
    qpos, qvel, ctrl = run.qpos[-1], torch.tensor(run.qvel[-1], requires_grad=True), run.ctrl[:5]
    weights, push = draw.normal(size=m.nq + m.nv), draw.normal(size=m.nv)
    end = oracle.states_of(Articulated(m, impacts="exact", dtype=torch.float64), qpos, qvel, ctrl[:, None])[-1, 0]
    slope = torch.autograd.grad(end @ torch.tensor(weights), qvel)[0].numpy() @ push
    up, down = (oracle.Run(m, qpos, run.qvel[-1] + by * push, ctrl).states[-1] @ weights for by in (1e-6, -1e-6))
    assert slope == pytest.approx((up - down) / 2e-6, rel=1e-5)


@pytest.mark.slow
def test_tangents_and_second_derivatives_pass_through_islands():
    m = crowd(1)
    robot, run = Articulated(m, impacts="exact", dtype=torch.float64), oracle.wander(m, 0, 10)

    def end(given):
        return oracle.states_of(robot, run.qpos[-1], given["qvel"], run.ctrl[:3, None])[-1]

    assert_modes_agree(end, {"qvel": torch.tensor(run.qvel[-1:])})
    assert_curvature_is_right(end, {"qvel": torch.tensor(run.qvel[-1:])})


@pytest.mark.slow
@pytest.mark.parametrize("integrator", ["Euler", "RK4"])
def test_a_crowd_whose_pairs_a_grid_finds_moves_and_senses_as_in_mujoco(integrator, device):
    """One pair is excluded and one has a wide margin, and a large box lies beneath."""
    draw = np.random.default_rng(0)
    kinds = [{"type": "sphere"}, {"type": "capsule"}, {"type": "box"}]
    shapes = (tag("geom", name=f"g{k}", size=draw.uniform(0.02, 0.05, 3), **kinds[k % 3]) for k in range(110))
    places = np.r_[[[0, 0, 1], [0.03, 0, 1], [0, 0, 2], [0, 0.3, 2]], draw.uniform(0, [0.9, 0.9, 0.3], (106, 3))]
    bodies = (
        tag("body", tag("freejoint"), shape, name=f"b{k}", pos=places[k], quat=draw.normal(size=4))
        for k, shape in enumerate(shapes)
    )
    ground = tag("geom", type="box", size=[0.5, 2, 0.1], pos=[0, 0, -0.1]), tag("geom", type="plane", size=[1] * 3)
    parts = (
        tag("option", integrator=integrator),
        tag("worldbody", *ground, *bodies),
        tag("contact", tag("exclude", body1="b0", body2="b1"), tag("pair", geom1="g2", geom2="g3", margin=0.3)),
        tag("sensor", tag("contact", data="found")),
    )
    m = oracle.converged(mujoco.MjModel.from_xml_string(tag("mujoco", *parts)))
    robot, d = Articulated(m, impacts="exact", dtype=torch.float64, device=device), mujoco.MjData(m)
    assert "geom_first_pair" in robot._tables
    mujoco.mj_forward(m, d)
    assert robot.measure(robot.initial_state()).sensordata.item() == d.ncon > 100
    qvel, ctrl = torch.zeros(m.nv, dtype=torch.float64, device=device, requires_grad=True), np.zeros((3, 0))
    end = oracle.states_of(robot, m.qpos0, qvel, ctrl[:, None])[-1, 0].cpu()
    weights, push = draw.normal(size=m.nq + m.nv), draw.normal(size=m.nv)
    expected, up, down = (oracle.Run(m, m.qpos0, by * push, ctrl).states[-1] for by in (0, 1e-6, -1e-6))
    np.testing.assert_allclose(end.detach(), expected, atol=1e-7)
    slope = torch.autograd.grad(end @ torch.tensor(weights, device="cpu"), qvel)[0].cpu().numpy() @ push
    assert slope == pytest.approx((up - down) @ weights / 2e-6, rel=1e-4)


@pytest.mark.slow
def test_float32_follows_float64():
    m = crowd(2)
    qvel, ctrl = oracle.wander(m, 0, 10).qvel[0], np.zeros((20, 1, 1))
    single, double = (
        oracle.states_of(Articulated(m, dtype=own), m.qpos0, qvel, ctrl) for own in (torch.float32, torch.float64)
    )
    torch.testing.assert_close(single.double(), double, atol=1e-3, rtol=1e-3)


@pytest.mark.slow
def test_meshes_terrain_islands_and_noslip_run_on_any_device(device):
    """A stone lies on each ball, and the balls on a height field."""
    places = [(0.3 * k - 0.45, 0.1, z) for k in range(4) for z in (0.099, 0.16)]
    shapes = tag("geom", size=0.05), tag("geom", type="mesh", mesh="stone")
    bodies = (tag("body", tag("freejoint"), shapes[k % 2], pos=place) for k, place in enumerate(places))
    field = tag("hfield", name="ground", nrow=2, ncol=2, size=[1, 1, 0.1, 0.1])
    assets = tag("asset", field, tag("mesh", name="stone", vertex=STONE))
    world = tag("worldbody", tag("geom", type="hfield", hfield="ground"), *bodies)
    m = mujoco.MjModel.from_xml_string(tag("mujoco", tag("option", noslip_iterations=2), assets, world))
    m.hfield_data = 0.5
    robot = Articulated(m, dtype=torch.float64, device=device)
    found = dl.rollout(robot, robot.initial_state(2), 10).qpos[-1, 1].cpu()
    expected = oracle.Run(oracle.converged(m), m.qpos0, np.zeros(m.nv), np.zeros((10, 0)))
    assert len(expected.constraints[0][-1]) == 8 * 8  # bytes: each body has a contact
    np.testing.assert_allclose(found, expected.qpos[-1], atol=1e-5)
