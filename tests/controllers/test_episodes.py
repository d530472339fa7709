"""`Trainer` with episodes that end alone, physics that varies, a callback and a checkpoint."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import difflab as dl
from difflab.controllers import MLP, Trainer
from difflab.optimisation import seeded
from tests.controllers.drifting import Remembering, Stay, by_hand, drifter
from tests.helpers import close


def differentiated(terms, weights):
    gradients, total = [torch.zeros_like(weight) for weight in weights], 0
    for term in terms:
        total += float(term.detach())
        gradients = [a + b for a, b in zip(gradients, torch.autograd.grad(term, weights), strict=True)]
    return torch.cat([torch.tensor([total], dtype=torch.float64), *(one.flatten().cpu() for one in gradients)])


@given(st.lists(st.floats(-0.9, 0.9), min_size=1, max_size=5), st.integers(1, 3), st.booleans(), st.booleans())
@settings(max_examples=15)
def test_the_gradient_is_that_of_environments_which_restart_alone(starts, interval, is_recurrent, is_cut):
    policy, task = Remembering() if is_recurrent else MLP(2, 1).double(), Stay(40, starts, interval)
    k, cut = nn.Parameter(torch.tensor(1.1, dtype=torch.float64)), 6 if is_cut else None
    memory = policy.first_memory if is_recurrent else None
    trainer = Trainer(drifter(), policy, task, batch=len(starts), truncate=cut, memory=memory, parameters={"k": k})
    expected = sum(by_hand(task, policy, start, k, 40, cut)[0].sum() for start in starts) / len(starts)
    weights = [k, *policy.parameters()]
    close(differentiated(trainer.losses(seeded(0)), weights), differentiated([expected], weights))


def test_evaluation_counts_one_episode_of_each():
    policy, task = MLP(2, 1).double(), Stay(40, [0.9, -0.5, 0.0])
    firsts = [by_hand(task, policy, start, 1.1, 40) for start in task.starts]
    assert len({ends.index(True) for _, ends in firsts}) == 3
    expected = sum(costs[: ends.index(True) + 1].sum() for costs, ends in firsts) / 3
    assert Trainer(drifter(), policy, task).evaluate(3) == pytest.approx(expected.item())


@pytest.mark.parametrize("wild", [1e3, 1e300])
def test_a_diverging_environment_is_counted_and_leaves_the_others_exact(wild):
    policy, task = MLP(2, 1).double(), Stay(20, [0.1, 0.2, 0.3, 0.4], edge=torch.inf)
    keywords = {"parameters": {"k": [0.9, wild, 1.05, -wild]}}
    with pytest.raises(dl.SimulationError, match="environment 1"):
        list(Trainer(drifter(), policy, task, **keywords).losses(seeded(0)))
    trainer, weights = Trainer(drifter(), policy, task, on_divergence="end", **keywords), list(policy.parameters())
    expected = (by_hand(task, policy, 0.1, 0.9, 20)[0] + by_hand(task, policy, 0.3, 1.05, 20)[0]).sum() / 4
    close(differentiated(trainer.losses(seeded(0)), weights), differentiated([expected], weights))
    assert trainer.diverged == 2
    with pytest.raises(dl.SimulationError, match="Every environment diverged"):
        list(Trainer(drifter(), policy, task, on_divergence="end", parameters={"k": wild}).losses(seeded(0)))


class Noting(Stay):
    """Keeps every path, from which the physics can be read, and what that remembers of it."""

    def cost(self, sim, path, goal):
        self.paths = [*getattr(self, "paths", []), (path, dl.parameters_of(sim, path)["k"])]
        return super().cost(sim, path, goal)


class Scattered(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = nn.Parameter(torch.tensor(1.2, dtype=torch.float64))

    def forward(self, batch, generator):
        return {"k": self.mean + 0.1 * torch.rand(batch, generator=generator).double()}


def test_parameters_are_drawn_for_each_episode_and_hold_through_it():
    task = Noting(30, [0.2, 0.5, 0.8])
    list(Trainer(drifter(), MLP(2, 1).double(), task, batch=3, truncate=7, parameters=Scattered()).losses(seeded(0)))
    episodes = [[], [], []]
    for path, drawn in task.paths:
        ages = dl.age(path)
        ks = ((path.x[1:] - 0.1 * path.actions)[..., 0] - 0.001 * ages[:-1].double()) / path.x[:-1, :, 0]
        is_real = ages.diff(dim=0) == 1
        close(ks[is_real], drawn.expand_as(ks)[is_real])
        for own, k, age in zip(episodes, drawn.tolist(), ages[0], strict=True):
            assert age == 0 or k in own
            own.append(k)
    ks = {k for own in episodes for k in own}
    assert len(ks) > 8
    assert 1.2 <= min(ks) < max(ks) <= 1.3


def test_a_parameter_both_random_and_learned_has_its_gradient():
    physics, task = Scattered(), Stay(30, [0.2, 0.5, 0.8])
    trainer = Trainer(drifter(), MLP(2, 1).double(), task, batch=3, parameters=physics)
    _, slope = differentiated(trainer.losses(seeded(0)), [physics.mean])
    sides = []
    for shift in (1e-7, -2e-7):
        physics.mean.data += shift
        sides.append(sum(trainer.losses(seeded(0))).item())
    assert slope == pytest.approx((sides[0] - sides[1]) / 2e-7, rel=1e-5)


@pytest.mark.parametrize("is_module", [False, True])
def test_the_default_optimiser_learns_parameters_beside_the_policy(is_module):
    physics, task = Scattered(), Stay(10, [0.2, 0.5], edge=torch.inf)
    given = physics if is_module else {"k": physics.mean}
    Trainer(drifter(), MLP(2, 1).double(), task, batch=2, truncate=5, parameters=given).train(10, progress=False)
    assert physics.mean < 1.15


def test_a_callback_sees_each_step_edits_weights_and_stops():
    k, seen = nn.Parameter(torch.tensor(1.2, dtype=torch.float64)), []

    def callback(step, loss):
        seen.append((step, loss))
        k.data.clamp_(min=1.18)
        return step == 5

    trainer = Trainer(drifter(), MLP(2, 1).double(), Stay(10, [0.2], edge=torch.inf), batch=1, parameters={"k": k})
    losses = trainer.train(50, progress=False, callback=callback)
    assert seen == list(enumerate(losses[:-1], start=1))
    assert (len(seen), k.item()) == (5, 1.18)


def test_a_checkpoint_goes_on_to_the_same_weights(tmp_path):
    first = MLP(2, 1).double()

    def train(policy, iterations=6, **keywords):
        trainer = Trainer(drifter(), policy, Stay(20, [0.2, 0.6]), batch=2, parameters=Scattered())
        return trainer.train(iterations, progress=False, **keywords)

    whole, resumed, file = copy.deepcopy(first), MLP(2, 1).double(), tmp_path / "kept.safetensors"
    with pytest.raises(ZeroDivisionError):
        train(first, checkpoint=file, callback=lambda step, _: 1 / (step - 4) is None)
    assert train(resumed, checkpoint=file) == train(whole)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    with pytest.raises(ValueError, match="name another file"):
        train(resumed, 7, checkpoint=file)


LOOSE = nn.Parameter(torch.tensor(1.0))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"parameters": lambda batch, generator: {"k": torch.rand(batch)}}, "draw from the generator"),
        ({"parameters": lambda batch, generator: {"k": 2 * LOOSE}}, "default optimiser cannot find"),
        ({"parameters": lambda batch, generator: 3}, "must give a dict"),
        ({"parameters": {"k": 2 * LOOSE}}, "go stale"),
        ({"parameters": {"mass": 1}}, "Unknown parameter 'mass'"),
        ({"on_divergence": "skip"}, "Choose from: raise, end"),
    ],
)
def test_mistakes_are_named(keywords, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Trainer(drifter(), MLP(2, 1).double(), Stay(5, [0.1]), batch=1, **keywords).train(1, progress=False)


def test_an_ending_must_be_one_boolean_for_each():
    task = Stay(5, [0.1])
    task.ends_episode = lambda sim, state: state.x > 1
    with pytest.raises(ValueError, match=r"ends_episode must give booleans of shape \(1,\)"):
        Trainer(drifter(), MLP(2, 1).double(), task, batch=1).evaluate(1)


def test_a_goal_without_time_reaches_the_cost_as_it_was_given():
    class Reach(Stay):
        def goal(self, sim, start, generator):
            return -start.x

        def cost(self, sim, path, goal):
            return (path.x[1:, :, 0] - goal[:, 0]).square()

    sim, policy, start = drifter(), MLP(2, 1).double(), torch.tensor([[0.1], [0.2]]).double()
    path = dl.rollout(sim, sim.initial_state(x=start), 5, policy=policy, goal=-start)
    found = Trainer(sim, policy, Reach(5, start[:, 0].tolist()), truncate=2).evaluate(2)
    assert found == pytest.approx((path.x[1:] + start).square().sum().item() / 2)
