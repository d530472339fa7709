"""What is checked and derived once must notice every later change of a simulator."""

import pytest
import torch
from torch.autograd import forward_ad

import difflab as dl
from difflab.simulators import MPM, MassSpring, RigidBodies
from tests.helpers import close


def run(sim, **keywords):
    return dl.rollout(sim, sim.initial_state(), 20, **keywords).x[-1]


@pytest.fixture
def robot():
    sim = MassSpring.from_scene("walker", dtype=torch.float64)
    run(sim)
    return sim


@pytest.mark.parametrize(
    ("kind", "scene", "name"),
    [
        (MassSpring, "walker", "springs"),
        (RigidBodies, "strider", "springs"),
        (RigidBodies, "strider", "joints"),
        (MPM, "biped", "muscle"),
        (MPM, "biped", "part"),
    ],
)
def test_loaded_indices_are_checked(kind, scene, name):
    sim = kind.from_scene(scene)
    stored = sim.state_dict()
    sim.load_state_dict(stored | {name: stored[name] + 10**8})
    with pytest.raises(ValueError, match=name):
        run(sim)


@pytest.mark.parametrize("name", ["springs", "default_x"])
def test_an_array_that_sets_sizes_keeps_its_shape(robot, name):
    setattr(robot, name, getattr(robot, name)[:3])
    with pytest.raises(ValueError, match=rf"{name} has shape \(3, 2\).*Build a new one"):
        run(robot)


def test_rewired_springs_take_effect(robot):
    before, unused = run(robot), MassSpring.from_scene("walker", dtype=torch.float64)
    for sim in (robot, unused):
        sim.springs[0, 1] = 4
    close(run(robot), run(unused))
    assert not torch.equal(run(robot), before)


def test_a_replaced_constant_is_let_go(robot):
    before, old = run(robot), robot.springs
    robot.springs = old.clone()
    old.zero_()
    close(run(robot), before)


def test_an_override_lasts_for_one_run(robot):
    before = run(robot)
    assert not torch.equal(run(robot, parameters={"mass": 2.0}), before)
    close(run(robot), before)


def test_gradients_after_a_run_without_any(robot):
    def gradient(sim, name):
        actions, mass = torch.zeros(20, 1, sim.action_size).double(), sim.mass.clone()
        source = {"actions": actions, "mass": mass}[name].requires_grad_()
        return torch.autograd.grad(run(sim, actions=actions, parameters={"mass": mass}).square().sum(), source)[0]

    for name in ("actions", "mass"):
        with torch.inference_mode():
            run(robot.double())
        close(gradient(robot, name), gradient(MassSpring.from_scene("walker", dtype=torch.float64), name))


def test_a_tangent_is_refused_and_not_dropped(robot):
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="no forward-mode"):
        run(robot, parameters={"mass": forward_ad.make_dual(robot.mass, torch.ones_like(robot.mass))})


def test_a_step_is_built_again_for_the_indices_of_a_state_dict():
    @dl.stage
    def pick(now, next, p, i):
        next.x[i] = now.x[p.chosen]

    class Picking(dl.Simulator):
        def __init__(self, chosen):
            super().__init__(state={"x": [1.0, 2.0]}, stages=())
            self.register_constant("chosen", torch.tensor(chosen))

        @dl.hook
        def build(self, shapes):
            return dl.Step([pick.over(2)], options={"chosen": int(self.chosen)})

    sim = Picking(0)
    assert dl.rollout(sim, sim.initial_state(), 1).x[-1].tolist() == [[1, 1]]
    sim.load_state_dict(Picking(1).state_dict())
    assert dl.rollout(sim, sim.initial_state(), 1).x[-1].tolist() == [[2, 2]]
