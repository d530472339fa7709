import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from difflab.controllers import MLP, Actor, ActorCritic, Normaliser, Periodic, Task, Walk, load_policy, save_policy
from difflab.controllers.critic import returns
from difflab.optimisation import seeded
from difflab.simulators import MPM, MassSpring
from tests.controllers.drifting import Remembering, Stay, by_hand, drifter
from tests.helpers import close

SMALL = {"critic_hidden": (32, 32), "critic_updates": 2}


@given(st.integers(0, 999), st.floats(0, 1))
def test_returns_are_the_weighted_mean_of_n_step_returns(seed, trace):
    cost, following, chance = torch.rand(3, 6, 1, generator=seeded(seed), dtype=torch.float64)
    is_last = chance < 0.3
    for t, found in enumerate(returns(cost, following, is_last, 0.9, trace)):
        count = next(n for n in range(1, 7) if t + n == 6 or is_last[t + n - 1])
        sums = [
            sum(0.9**i * cost[t + i] for i in range(n)) + 0.9**n * following[t + n - 1] for n in range(1, count + 1)
        ]
        close(
            found,
            sum((1 - trace) * trace**n * one for n, one in enumerate(sums[:-1])) + trace ** (count - 1) * sums[-1],
        )


@given(st.lists(st.integers(1, 20), min_size=2, max_size=5))
def test_a_normaliser_has_the_statistics_of_all_its_samples(sizes):
    normaliser, samples = Normaliser(3).double(), 5 + 2 * torch.randn(sum(sizes), 3, dtype=torch.float64)
    for part in samples.split(sizes):
        normaliser.update(part)
    close(normaliser(samples), (samples - samples.mean(0)) / (samples.var(0, correction=0) + 1e-8).sqrt())


def test_the_gradient_is_that_of_discounted_costs_and_the_value_after_them():
    """The first environment is ended by the task, the second by its length, and the last by the horizon."""
    policy, task = MLP(2, 1).double(), Stay(12, [0.9, 0.01, 0.02])
    trainer = ActorCritic(drifter(), policy, task, batch=3, horizon=10, discount=0.9, noise=0, clip_to_median=None)
    (loss,), total, critic = trainer.losses(seeded(0)), 0, trainer._critic
    for start, limit in zip(task.starts, (4, 8, 12), strict=True):
        x, age = torch.tensor(start, dtype=torch.float64), 0
        for step in range(10):
            action = policy(torch.stack([x, x.new_tensor(age / 50)])[None])[0, 0]
            x = 1.1 * x + 0.1 * action + 0.001 * age
            total, age = total + 0.9**age * (x**2 + (action - age / 50) ** 2), age + 1
            if x.abs() <= 1 and (age == limit or step == 9):
                total = total + 0.9**age * critic(torch.stack([x, x.new_tensor(age / 50)]))
            if x.abs() > 1 or age == limit:
                x, age, limit = x.new_tensor(start), 0, 12
    for pair in zip(*(torch.autograd.grad(one, list(policy.parameters())) for one in (loss, total / 30)), strict=True):
        close(*pair)


class Hold(Task):
    """Only time is paid for, and the cost has no gradient: all that the policy learns comes through the critic."""

    def __init__(self, unit=1.0):
        super().__init__(60)
        self.unit = unit

    def start(self, sim, batch, generator):
        return sim.initial_state(x=1.2 * torch.rand(batch, 1, generator=generator) - 0.6)

    def cost(self, sim, path, goal):
        return torch.full_like(path.x[1:, :, 0], -self.unit)

    def ends_episode(self, sim, state):
        return state.x[:, 0].abs() > 1


@pytest.mark.parametrize("unit", [1e-4, 100.0])
def test_it_learns_from_endings_alone_in_any_unit(device, unit):
    sim, policy = drifter(dtype=torch.float32, device=device), Actor(1, 1, hidden=(16, 16)).to(device)
    trainer = ActorCritic(sim, policy, Hold(unit), batch=32, horizon=4, discount=0.9, **SMALL)
    assert trainer.evaluate() > -25 * unit
    trainer.train(100, progress=False)
    assert trainer.evaluate() < -55 * unit
    assert trainer.environment_steps == 101 * 32 * 4


def test_the_critic_finds_the_cost_to_come():
    policy, task = MLP(2, 1).double(), Stay(40, [0.3, 0.6, -0.5, -0.8])
    settings = {"critic_hidden": (32, 32), "critic_updates": 4}
    trainer = ActorCritic(drifter(), policy, task, batch=4, horizon=8, discount=0.8, noise=0, **settings)
    trainer.train(120, torch.optim.SGD(policy.parameters(), 0), progress=False)
    for start in task.starts:
        costs, ends = by_hand(task, policy, start, 1.1, 40)
        expected = sum(0.8**t * cost.item() for t, cost in enumerate(costs[: ends.index(True) + 1]))
        assert trainer._critic(torch.tensor([start, 0]).double()).item() == pytest.approx(expected, abs=0.15)


def test_statistics_are_of_what_each_normaliser_receives_and_are_saved(tmp_path):
    policy = nn.Sequential(Normaliser(2), nn.Linear(2, 3), nn.Sigmoid(), Normaliser(3), nn.Linear(3, 1)).double()
    actor = Actor(2, 1, hidden=4, limit=0.4).double()
    for one in (policy, actor):
        ActorCritic(drifter(), one, Stay(8, [0.5, 0.7], edge=9), batch=2, horizon=4, **SMALL).train(3, progress=False)
    assert policy[0].count == policy[3].count == actor.normaliser.count == 24
    assert policy[0].mean[1].item() == pytest.approx((4 * 1.5 + 16 * 3.5 + 4 * 1.5) / 24 / 50)  # the goal counts steps
    assert 0 < policy[3].mean.min() < policy[3].mean.max() < 1
    save_policy(actor, tmp_path / "actor.safetensors")
    seen = torch.randn(5, 2, dtype=torch.float64)
    assert torch.equal(load_policy(tmp_path / "actor.safetensors")(seen), actor(seen))
    close(copy.deepcopy(actor).float()(seen.numpy()).double(), actor(seen), 1e-4)


def wild_at_times(batch, generator):
    return {"k": torch.where(torch.rand(batch, generator=generator) < 0.15, 1e20, 1.1)}


@pytest.mark.parametrize("is_recurrent", [False, True])
def test_it_resumes_exactly_and_survives_divergence(tmp_path, monkeypatch, is_recurrent):
    monkeypatch.setattr("difflab.checkpoints.Checkpoint._LEAST_SECONDS", 0)
    monkeypatch.setattr("difflab.checkpoints.Checkpoint._MOST_SHARE", torch.inf)
    build, memory = (Remembering, Remembering.first_memory) if is_recurrent else (lambda: Actor(2, 1, 8).double(), None)

    def train(policy, **keywords):
        task, settings = Stay(12, [0.1, 0.5, -0.7, 0.3, 0.2, 0.6], interval=2), SMALL | {"memory": memory, "replay": 60}
        trainer = ActorCritic(drifter(), policy, task, batch=6, horizon=4, parameters=wild_at_times, **settings)
        return trainer.train(12, progress=False, **keywords), trainer.diverged, trainer.environment_steps

    first, resumed, file = build(), build(), tmp_path / "kept.safetensors"
    expected = train(whole := copy.deepcopy(first))
    with pytest.raises(ZeroDivisionError):
        train(first, checkpoint=file, callback=lambda step, _: 1 / (step - 8) is None)
    assert train(resumed, checkpoint=file) == expected
    assert (len(expected[0]), expected[1] > 0) == (13, True)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_a_blow_up_below_the_limit_does_not_swamp_the_statistics():
    policy, k = Actor(2, 1, 8).double(), torch.full((8,), 0.9)
    trainer = ActorCritic(
        drifter(), policy, Stay(400, [0.5] * 8, edge=torch.inf), batch=8, horizon=8, parameters={"k": k}, **SMALL
    )
    trainer.train(12, progress=False, callback=lambda step, _: k[7:].fill_(10 if step == 10 else 0) is None)
    assert policy.normaliser.variance[0] < 1e3
    assert trainer._critic.cost_scale < 10


def test_an_open_loop_gait_sees_its_clock_and_improves():
    robot = MassSpring.from_scene("walker")
    trainer = ActorCritic(robot, Periodic(robot.action_size, robot.clock_period), Walk(300), batch=4, **SMALL)
    trainer.train(40, torch.optim.Adam(trainer.policy.parameters(), 0.03), progress=False)
    assert -trainer.evaluate(2) / robot.width > 0.1


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"horizon": 3}, "multiples of its interval"),
        ({"discount": 1}, "discount must be below 1 and at least 0"),
        ({"noise": (0.1, -1)}, "noise must be finite and at least 0"),
        ({"noise": (1, 2, 3)}, "noise"),
        ({"trace": nn.Parameter(torch.tensor(0.5))}, "trace"),
        ({"clip_to_median": 0}, "clip_to_median must be above 0"),
        ({"critic_hidden": [0]}, "width"),
    ],
)
def test_mistakes_are_named(keywords, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ActorCritic(drifter(), MLP(2, 1).double(), Stay(4, [0.1], 2), batch=1, **keywords).train(1, progress=False)


@pytest.mark.slow
def test_it_takes_the_spring_walker_one_and_a_half_body_lengths():
    robot = MassSpring.from_scene("walker")
    trainer = ActorCritic(robot, MLP(robot.observation_size, robot.action_size), Walk(682))
    trainer.train(300, progress=False)
    assert -trainer.evaluate() / robot.width > 1.5


@pytest.mark.slow
def test_it_takes_a_soft_robot_one_body_length():
    robot = MPM.from_scene("biped", dt=0.016, substeps=8, clock_period=16)
    trainer = ActorCritic(robot, Actor(robot.observation_size, robot.action_size), Walk(128), batch=2, discount=0.97)
    trainer.train(100, torch.optim.Adam(trainer.policy.parameters(), 0.004), progress=False)
    assert -trainer.evaluate(4) / robot.width > 1
