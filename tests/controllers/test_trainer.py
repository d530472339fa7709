import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import difflab as dl
from difflab.controllers import MLP, FollowPath, Steer, Task, Trainer, Walk
from difflab.optimisation import seeded
from difflab.simulators import Electric, MassSpring
from tests.helpers import close


class Reach(Task):
    """Notes every start that it hands out."""

    def __init__(self, steps=40, interval=1):
        super().__init__(steps, interval)
        self.starts = []

    def start(self, sim, batch, generator):
        x = 0.6 * torch.rand(batch, 1, 2, generator=generator) - 0.3
        self.starts += x[:, 0].tolist()
        return sim.initial_state(x=x)

    def cost(self, sim, path, goal):
        return path.x[1:].square().sum((2, 3))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(4, 8)

    def forward(self, observation, memory):
        memory = self.cell(observation, memory)
        return memory, memory


@pytest.mark.parametrize(
    "optimiser", [lambda weights: torch.optim.Adam(weights, 0.02), lambda weights: torch.optim.LBFGS(weights, 0.3, 3)]
)
def test_any_optimiser_improves_unseen_starts(device, optimiser):
    policy, task = MLP(4, 8).to(device), Reach()
    trainer = Trainer(Electric(device=device), policy, task, batch=16)
    before, unseen = trainer.evaluate(), set(map(tuple, task.starts))
    task.starts.clear()
    losses = trainer.train(40, optimiser(policy.parameters()), clip=None, progress=False)
    assert len(losses) == 41
    assert not unseen & set(map(tuple, task.starts))
    assert trainer.evaluate() == pytest.approx(trainer.evaluate(), rel=1e-5)
    assert trainer.evaluate() < 0.6 * before


def test_training_on_draws_new_starts_and_keeps_the_learning_rate():
    policy, task = MLP(4, 8), Reach()
    trainer, optimiser = Trainer(Electric(), policy, task), torch.optim.SGD(policy.parameters(), 0.01)
    for _ in range(2):
        trainer.train(3, optimiser, progress=False)
    assert len(set(map(tuple, task.starts))) == len(task.starts) == 2 * 4 * 4
    assert optimiser.param_groups[0]["lr"] == 0.01


def test_clipping_bounds_the_step():
    policy = MLP(4, 8)
    before = nn.utils.parameters_to_vector(policy.parameters())
    Trainer(Electric(), policy, Reach()).train(1, torch.optim.SGD(policy.parameters(), 1), clip=0.01, progress=False)
    close((nn.utils.parameters_to_vector(policy.parameters()) - before).norm(), 0.01, 1e-3)


def test_truncation_cuts_the_state_and_the_memory_but_not_the_loss():
    sim, policy, task = Electric(dtype=torch.float64), Recurrent().double(), Reach(25)
    keywords = {"batch": 3, "memory": lambda batch: torch.zeros(batch, 8, dtype=torch.float64)}
    terms = list(Trainer(sim, policy, task, truncate=10, **keywords).losses(seeded(1)))
    close(sum(terms), *Trainer(sim, policy, task, **keywords).losses(seeded(1)))
    state, memory, expected = task.start(sim, 3, seeded(1)), keywords["memory"](3), 0
    for step in range(25):
        if step % 10 == 0:
            state, memory = state.detach(), memory.detach()
        action, memory = policy(sim.observe(state), memory)
        state = sim(state, action)
        expected = expected + state.x.square().sum() / 3
    gradients = (torch.autograd.grad(loss, list(policy.parameters())) for loss in (sum(terms), expected))
    torch.testing.assert_close(*gradients)


def test_clipping_to_the_median_changes_the_gradient_and_not_the_loss():
    sim, policy, task = Electric(dtype=torch.float64), MLP(4, 8).double(), Reach(25)
    plain, loose, tight = (
        sum(Trainer(sim, policy, task, clip_to_median=factor).losses(seeded(1))) for factor in (None, 1e6, 1)
    )
    close(tight, plain)
    plain, loose, tight = (torch.autograd.grad(loss, policy.layers[0].weight)[0] for loss in (plain, loose, tight))
    close(loose, plain)
    assert not torch.allclose(tight, plain, rtol=0.01)


def test_a_divergence_warns_and_keeps_the_best_weights():
    policy = MLP(4, 8)
    first = copy.deepcopy(policy.state_dict())
    with pytest.warns(RuntimeWarning, match="diverged"):
        Trainer(Electric(), policy, Reach()).train(5, torch.optim.SGD(policy.parameters(), torch.inf), progress=False)
    torch.testing.assert_close(policy.state_dict(), first)


def test_mistakes_name_the_cure():
    class Summed(Reach):
        def cost(self, sim, path, goal):
            return path.x.sum()

    with pytest.raises(ValueError, match="multiple of the task's interval, 4"):
        Trainer(Electric(), MLP(4, 8), Reach(interval=4), truncate=6)
    with pytest.raises(ValueError, match=r"Summed.cost must have shape \(intervals, batch\) = \(40, 4\)"):
        Trainer(Electric(), MLP(4, 8), Summed()).train(1)


def gliding(speed, steps, interval):
    sim = MassSpring([[0, 0], [1, 0]], mass=[1, 3], dtype=torch.float64)
    return sim, dl.rollout(sim, sim.initial_state(v=[[speed + 3, 0], [speed - 1, 0]]), steps, every=interval)


def test_a_walk_costs_minus_the_distance_of_the_centre_of_mass():
    sim, path = gliding(0.5, 100, 1)
    close(Walk(100).cost(sim, path, None).sum(), -0.5 * 100 * sim.dt)


@pytest.mark.parametrize(("command", "error"), [(1, 0), (0, 1), (-1, 2)])
def test_steering_costs_the_relative_error_of_the_velocity(command, error):
    sim, path = gliding(0.5, 100, 30)
    cost = Steer(100, speed=0.5, interval=30).cost(sim, path, torch.full((100, 1, 1), command))
    assert cost.sum() == pytest.approx(error, abs=1e-9)


@given(seed=st.integers(0, 1000), changes=st.integers(0, 4))
def test_a_command_changes_as_often_as_asked(seed, changes):
    sim = Electric()
    goal = Steer(200, speed=1, interval=10, changes=changes).goal(sim, sim.initial_state(40), seeded(seed))
    assert goal.unique().tolist() == [-1, 0, 1]
    assert (goal.diff(dim=0) != 0).sum(0).unique().tolist() == [changes]


@given(seed=st.integers(0, 1000))
def test_a_path_stays_in_reach_and_reports_its_own_velocity(seed):
    sim = Electric(start=(1, 2), dtype=torch.float64)
    place, velocity = FollowPath(300, reach=0.5).goal(sim, sim.initial_state(5), seeded(seed)).chunk(2, dim=-1)
    assert (place - sim.default_x).abs().max() <= 0.5
    close((place[2:] - place[:-2]) / (2 * sim.dt), velocity[1:-1], 1e-3)
