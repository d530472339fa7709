"""What a task sees of a window in which episodes end: whole pieces, earlier actions, and each episode's parameters."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import difflab as dl
from difflab.controllers import MLP, ActorCritic, FollowPath, Trainer, Walk
from difflab.controllers.gym import Env
from difflab.optimisation import seeded
from difflab.simulators import MassSpring
from tests.controllers.drifting import Stay, by_hand, drifter
from tests.controllers.test_episodes import differentiated
from tests.helpers import close


class Smooth(Stay):
    def cost(self, sim, path, goal):
        changes = (path.actions - path.previous_actions)[..., 0].square()
        return torch.stack([part.sum(0) for part in changes.split(self.interval)])


def changes_by_hand(task, policy, start, cut):
    x, age, before, total = torch.tensor(start).double(), 0, None, 0
    for step in range(task.steps):
        if step % cut == 0:
            x, before = x.detach(), None if before is None else before.detach()
        action = policy(torch.stack([x, x.new_tensor(age / 50)])[None])[0, 0]
        total = total + (action - (action if before is None else before)) ** 2
        x, age, before = 1.1 * x + 0.1 * action + 0.001 * age, age + 1, action
        if age % task.interval == 0 and x.abs() > task.edge:
            x, age, before = x.new_tensor(start, dtype=torch.float64), 0, None
    return total


STARTS = st.lists(st.integers(-31, 31).map(lambda n: n / 32), min_size=1, max_size=5)


@given(STARTS, st.integers(1, 3), st.sampled_from([6, 36]))
@settings(max_examples=12)
def test_every_change_of_an_action_within_an_episode_is_charged_once(starts, interval, cut):
    policy, task = MLP(2, 1).double(), Smooth(31, starts, interval)
    trainer, weights = Trainer(drifter(), policy, task, batch=len(starts), truncate=cut), list(policy.parameters())
    expected = sum(changes_by_hand(task, policy, start, cut) for start in starts) / len(starts)
    close(differentiated(trainer.losses(seeded(0)), weights), differentiated([expected], weights))


def test_gymnasium_charges_for_the_change_of_an_action():
    env = Env(drifter(), Smooth(4, [0.0], edge=9))
    for _ in range(2):
        env.reset()
        assert [env.step(np.array([action]))[1] for action in (1, 0.5, 0.5, -0.5)] == [0, -0.25, 0, -1]


class Effortful(nn.Linear):
    def forward(self, seen):
        action = super().forward(seen).tanh()
        return action, (action[:, 0] - seen[:, 1]).square()


class Thrifty(Stay):
    def cost(self, sim, path, goal):
        self.lengths = [*getattr(self, "lengths", []), len(path.actions)]
        (effort,) = path.extras
        return path.x[1:, :, 0].square() + effort


@pytest.mark.parametrize("edge", [1.0, torch.inf])
def test_a_cost_gets_whole_windows_and_the_extras_of_the_policy_alone(edge):
    policy, task = Effortful(2, 1).double(), Thrifty(16, np.linspace(-0.95, 0.95, 40).tolist(), edge=edge)
    expected = sum(by_hand(task, lambda seen: policy(seen)[0], x, 1.1, 16)[0].sum() for x in task.starts) / 40
    close(sum(Trainer(drifter(), policy, task, batch=40).losses(seeded(0))), expected)
    ActorCritic(drifter(), policy, task, batch=40, horizon=16).train(1, progress=False)
    assert set(task.lengths) == {16}


def test_a_cost_without_a_gradient_at_rest_has_none_from_the_padding():
    class Travel(Stay):
        def cost(self, sim, path, goal):
            return path.x.diff(dim=0).square().sum(-1).sqrt()

    policy = MLP(2, 1).double()
    trainer = Trainer(drifter(), policy, Travel(20, [0.9, -0.6, 0.3]), batch=3)
    assert differentiated(trainer.losses(seeded(0)), list(policy.parameters())).isfinite().all()


def test_a_blow_up_after_an_episode_has_ended_is_no_divergence():
    policy, task = MLP(2, 1).double(), Stay(40, [0.5, 1e-3, 0.2])
    trainer = Trainer(drifter(), policy, task, batch=3, parameters={"k": 30.0})
    close(sum(trainer.losses(seeded(0))), sum(by_hand(task, policy, x, 30, 40)[0].sum() for x in task.starts) / 3)


@pytest.mark.parametrize("read", [lambda sim, run: sim.k, lambda sim, run: dl.parameters_of(sim, run)["k"]])
def test_every_method_of_a_task_reads_the_parameters_of_its_own_episode(read):
    class Knowing(Stay):
        """Each episode starts at 1 / k, which is its goal too, and ends after its second step, at k."""

        def start(self, sim, batch, generator):
            return sim.initial_state(x=torch.ones(batch, 1).double() / sim.k)

        def goal(self, sim, start, generator):
            return torch.ones_like(start.x) / read(sim, start)[..., None]

        def cost(self, sim, path, goal):
            k = read(sim, path)
            return 1 + (path.x[1:, :, 0] - k ** dl.age(path)[:-1]).abs() + (goal[:, 0] * k - 1).abs()

        def ends_episode(self, sim, state):
            return (state.x[:, 0] - read(sim, state)).abs() < 0.01

    def steep(batch, generator):
        return {"k": 2 + torch.rand(batch, generator=generator).double()}

    trainer = Trainer(drifter(), lambda seen: 0 * seen[:, :1], Knowing(9, []), batch=3, parameters=steep)
    assert trainer.evaluate(3) == pytest.approx(2.001)  # the clock adds 0.001 to the second step
    assert sum(trainer.losses(seeded(0))).item() == pytest.approx(9.004)


@pytest.mark.parametrize("task", [Walk(200, shove=0), FollowPath(200, reach=0)])
def test_stretching_does_not_move_the_centre_of_drawn_masses(task):
    def masses(batch, generator):
        return {"mass": 1 + 8 * torch.rand(batch, 2, generator=generator)}

    pair = MassSpring([[0.0, 1.0], [1.0, 1.0]], [[0, 1]], actuation=0.5, stiffness=100.0, dashpot=10.0, gravity=[0, 0])
    assert abs(Trainer(pair, lambda seen: torch.ones(len(seen), 1), task, parameters=masses).evaluate(3)) < 1e-5


class Scored(Stay):
    """If it is `apart`, its cost counts the frames, and so is called for each episode."""

    def __init__(self, score, interval=1, is_apart=False):
        super().__init__(24, [0.9, -0.6, 0.3, 0.0], interval)
        self.score, self.is_apart, self.calls = score, is_apart, 0

    def cost(self, sim, path, goal):
        assert not self.is_apart or len(path) > 1
        cost = self.score(sim, path, goal)
        self.calls += 1
        return cost


def scored_both_ways(score, interval=1, truncate=12, **keywords):
    """Checks the loss and its gradient, and gives the calls of the cost that were not stopped."""
    policy, tasks = MLP(2, 1).double(), [Scored(score, interval, is_apart) for is_apart in (False, True)]
    trainers = (Trainer(drifter(), policy, task, batch=4, truncate=truncate, **keywords) for task in tasks)
    close(*(differentiated(trainer.losses(seeded(0)), list(policy.parameters())) for trainer in trainers))
    assert tasks[1].calls > 24 // truncate
    return tasks[0].calls


def swallowing(sim, path, goal):
    try:
        return path.x[1:, :, 0] / len(path)
    except Exception:
        return path.x[1:, :, 0]


@pytest.mark.parametrize(
    "score",
    [
        lambda sim, path, goal: (1 - 2 * path.x[1:, :, 0] ** 2 / sim.k).abs() * torch.arange(4),
        lambda sim, path, goal: path.x.diff(dim=0).norm(dim=-1) + path.x[:-1].sum(2).tanh(),
        lambda sim, path, goal: 1 / (path.x[1:, :, 0].abs() + 1).sqrt() + (path.actions / path.x[:-1].exp())[:, :, 0],
        lambda sim, path, goal: (path.actions - path.previous_actions).square().mean(-1),
        lambda sim, path, goal: torch.where(goal > 0.1, path.x[1:] - goal, path.actions)[..., [0]].clamp(0).sum(-1),
    ],
)
def test_a_cost_of_each_interval_alone_is_called_once_a_window(score):
    assert scored_both_ways(score) == 2


def drawn_k(batch, generator):
    return {"k": 1.05 + torch.rand(batch, generator=generator).double() / 5}


@pytest.mark.parametrize(
    "score",
    [
        lambda sim, path, goal: (path.x[1:] - path.x[0]).square()[..., 0],
        lambda sim, path, goal: (path.x[1:] - path.x[:1]).square()[..., 0],
        lambda sim, path, goal: (path.x[1:] - path[0].x).square()[..., 0],
        lambda sim, path, goal: path.x[1:, :, 0].cumsum(0),
        lambda sim, path, goal: path.x[1:, :, 0] / path.x.shape[0],
        lambda sim, path, goal: path.x[1:, :, 0] / path.x.size(-3),
        lambda sim, path, goal: path.x[1:, :, 0] * path.x[1:].mean(1),
        lambda sim, path, goal: path.x[1:, :, 0] * path.x[1:, [1, 0, 3, 2], 0],
        lambda sim, path, goal: path.x[1:, :, 0] * dl.age(path)[1:],
        lambda sim, path, goal: path.x[1:, :, 0] * path.steps[1:, None],
        lambda sim, path, goal: path.x[1:, :, 0] * sim.k,
        lambda sim, path, goal: path.x[1:, :, 0] * sim.parameter_values()["k"],
        lambda sim, path, goal: path.x[1:, :, 0] * dl.parameters_of(sim, path)["k"],
        lambda sim, path, goal: path.x.diff(dim=0).square().sum(-1).sqrt(),
        swallowing,
    ],
)
def test_any_other_cost_gets_each_episode_apart(score):
    assert scored_both_ways(score, parameters=drawn_k) > 2


SERIES = st.sampled_from(["path.x[1:]", "path.x[:-1]", "path.x.diff(dim=0)", "path.x[-1]", "sim.k * path.x[1:]"])
FORMULAS = st.recursive(
    SERIES,
    lambda parts: (
        st.builds("({} {} {})".format, parts, st.sampled_from("+-*"), parts)
        | st.builds("({}).{}".format, parts, st.sampled_from(["sin()", "flip(0)", "mean(0)", "mean(-1, True)"]))
    ),
    max_leaves=4,
)


@pytest.mark.slow
@given(FORMULAS, st.integers(1, 2))
@settings(max_examples=40)
def test_any_cost_gives_what_it_gives_for_each_episode_apart(formula, interval):
    scored_both_ways(eval(f"lambda sim, path, goal: (path.x[1:] + {formula})[..., 0]"), interval, truncate=24)


@pytest.mark.slow
def test_a_compiled_cost_is_followed_too():
    compiled = torch.compile(lambda x: (x[1:] - x[0])[..., 0].square(), backend="aot_eager", dynamic=True)
    assert scored_both_ways(lambda sim, path, goal: compiled(path.x)) > 2
