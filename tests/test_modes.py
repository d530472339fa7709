"""Autocast and inference mode around policies, tasks and training. The contracts cover simulators and renderers."""

import copy

import pytest
import torch
from torch import nn

import difflab as dl
from difflab.controllers import MLP, FollowPath, Periodic, Steer, Trainer, Walk, load_policy, save_policy
from difflab.controllers.gym import Env
from difflab.simulators import Electric, HalfSpace, MassSpring, Sphere
from difflab.vision import morphology
from tests.engine.test_statements import op_with
from tests.helpers import close

TASKS = [Walk(6), Steer(6, speed=0.1, interval=2), FollowPath(6)]


def own_policy(inputs=4):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh())


@pytest.mark.parametrize("checkpoint", [None, 2])
def test_a_policy_gets_autocast_and_the_physics_does_not(checkpoint):
    sim, policy, kinds = Electric(), own_policy(), set()
    policy.register_forward_hook(lambda module, given, action: kinds.add(action.dtype))
    with torch.autocast("cpu"):
        path = dl.rollout(sim, sim.initial_state(x=[[0.3, 0.1]]), 5, policy=policy, checkpoint=checkpoint)
    path.x.sum().backward()
    assert kinds == {torch.bfloat16}
    assert policy[0].weight.grad.any()
    close(path.x, dl.rollout(sim, path[0], 5, actions=path.actions).x, 1e-6)


@pytest.mark.parametrize("task", TASKS)
def test_tasks_and_built_in_policies_keep_their_precision(task):
    trainer = Trainer(Electric(), MLP(4 + task.goal_size, 8), task)
    expected, twin = trainer.evaluate(), copy.deepcopy(trainer)
    with torch.autocast("cpu"):
        assert trainer.evaluate() == expected
        losses = trainer.train(2, progress=False)
    assert losses == twin.train(2, progress=False)


def test_training_under_autocast_uses_each_new_weight():
    trainer = Trainer(Electric(), own_policy(), Walk(20))
    expected = copy.deepcopy(trainer).train(10, progress=False)
    with torch.autocast("cpu"):
        before = trainer.evaluate()
        assert trainer.train(10, progress=False) == pytest.approx(expected, rel=0.1, abs=0.02 * abs(expected[-1]))
        assert trainer.evaluate() < before + (expected[-1] - expected[0]) / 2


def test_shapes_keep_their_precision():
    points, shapes = torch.rand(2000, 2), [HalfSpace((0.5, 0.5), (0.3337, 1.001)), Sphere((0.5, 0.5), 0.3)]
    points[:1000, 1] = 0.5 - (points[:1000, 0] - 0.5) * 0.3337 / 1.001 + 1e-4 * torch.randn(1000)
    with torch.autocast("cpu"):
        found = [shape.contains(points) for shape in shapes]
    assert all(torch.equal(inside, shape.contains(points)) for inside, shape in zip(found, shapes, strict=True))


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("make", [lambda goal: MLP(4 + goal, 8), lambda goal: Periodic(8, 10, goal_size=goal)])
def test_training_works_in_inference_mode_and_after_it(task, make, tmp_path):
    save_policy(policy := make(task.goal_size), tmp_path / "policy")
    expected = Trainer(Electric(), policy, task).train(2, progress=False)
    with torch.inference_mode():
        built = make(task.goal_size)
        policies = load_policy(tmp_path / "policy", built), load_policy(tmp_path / "policy")
        inside, after = (Trainer(Electric(), policy, task) for policy in policies)
        assert inside.evaluate() == after.evaluate()
        assert inside.train(2, progress=False) == expected
    assert after.train(2, progress=False) == expected


def test_what_a_run_in_inference_mode_returned_can_start_one_with_gradients():
    def slope(path):
        sim = Electric(mass=nn.Parameter(torch.tensor(2.0)))
        opened = dl.rollout(sim, path[-1], 3, actions=path.actions, parameters={"damping": path.x[-1, :, 0, 0].abs()})
        closed = dl.rollout(sim, path[-1], 3, policy=policy, goal=path.actions)
        return torch.autograd.grad(opened.x.sum() + closed.x.sum(), sim.mass)[0]

    sim, policy, actions = Electric(), MLP(12, 8), torch.randn(3, 1, 8)
    with torch.inference_mode():
        inferred = dl.rollout(sim, sim.initial_state(), 3, actions=actions.clone())
    close(slope(inferred), slope(dl.rollout(sim, sim.initial_state(), 3, actions=actions)))


def test_an_environment_steps_in_either_mode():
    env, plain = Env(Electric(), FollowPath(4)), Env(Electric(), FollowPath(4))
    plain.reset(seed=0)
    with torch.inference_mode():
        env.reset(seed=0)
    for mode in (torch.inference_mode(), torch.autocast("cpu"), torch.enable_grad()):
        with mode:
            found = env.step([0.5] * 4 + [0] * 4)
        expected = plain.step([0.5] * 4 + [0] * 4)
        assert (found[0].tolist(), found[1]) == (expected[0].tolist(), expected[1])


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu")])
def test_gradcheck_tells_right_from_wrong_in_any_mode(mode):
    with mode():
        sim, x = Electric(), torch.randn(1, 1, 4, 4)
        assert "policy.0.weight" in dl.gradcheck(sim, sim.initial_state(), 3, policy=own_policy())
        assert dl.gradcheck(morphology.grey_erosion, x, footprint=torch.ones(2, 2, dtype=torch.bool))
        with pytest.raises(dl.GradientError):
            dl.gradcheck(lambda x: x * x.detach(), x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_jit_trace_is_refused():
    """It would record an op's result as memory that nothing writes."""
    sim = MassSpring([[0, 0], [1, 0]], [[0, 1]])
    start = sim.initial_state()
    for function in (op_with("y[i] = 2 * x[i]"), lambda x: sim.observe(start.replace(x=x.view(1, 2, 2)))):
        with pytest.raises(RuntimeError, match="cannot record difflab's kernels"):
            torch.jit.trace(function, torch.rand(4), check_trace=False)
