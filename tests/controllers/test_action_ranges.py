"""Policies, exploration and Gymnasium act within the range that a simulator declares, and reach all of it."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import difflab as dl
from difflab.controllers import MLP, Actor, ActorCritic, Periodic, Task, Trainer, load_policy, save_policy
from difflab.controllers.exploring import Exploring
from difflab.controllers.gym import Env, VectorEnv
from difflab.torch_ops import bridge
from tests.helpers import close

LOW, HIGH = [-3.0, 0.0, -math.inf, 5.0, -math.inf], [-0.1, 400.0, math.inf, math.inf, -2.0]
BUILT_IN = {
    "MLP": lambda **given: MLP(5, 5, 4, **given).double(),
    "Periodic": lambda **given: Periodic(5, 7, **given).double(),
    "Actor": lambda **given: Actor(5, 5, 4, **given).double(),
}
every_policy = pytest.mark.parametrize("build", BUILT_IN.values(), ids=BUILT_IN)


@dl.stage
def follow(now, next, p, i):
    next.x[i] = p.action[i]


class Servos(dl.Simulator):
    def __init__(self, bounds=(LOW, HIGH)):
        super().__init__(state={"x": [0.0] * 5}, stages=[follow.over(5)], action_size=5, dtype=torch.float64)
        self.bounds = bounds

    def action_range(self):
        return self.bounds


class Reach(Task):
    target = torch.tensor([-2.5, 300.0, -4.0, 7.0, -5.0], dtype=torch.float64)

    def cost(self, sim, path, goal):
        self.actions = path.actions.detach()
        return ((path.x[1:] / self.target - 1) ** 2).sum(-1)


def acted(policy, sim=None):
    sim = sim or Servos()
    return dl.rollout(sim, sim.initial_state(2), 3, policy=policy).actions


def ones_for(policy):
    return torch.ones(1, 6 if isinstance(policy, Periodic) else 5).double()


def is_within(actions):
    return bool(((actions >= actions.new_tensor(LOW)) & (actions <= actions.new_tensor(HIGH))).all())


@every_policy
def test_a_built_in_policy_is_traced_and_maps_onto_the_range(build):
    policy = build()
    with bridge.logged_calls() as calls:
        traced = acted(policy)
    with policy.register_forward_hook(lambda *_: None):
        called = acted(policy)
    assert (len(calls), is_within(traced)) == (1, True)
    close(traced, called)
    for pair in zip(*(torch.autograd.grad(a.sum(), [*policy.parameters()]) for a in (traced, called)), strict=True):
        close(*pair)
    *_, weight, bias = policy.parameters()
    weight.data.zero_()
    for drive, expected in ((-50, [-3, 0, -50, 5, -52]), (50, [-0.1, 400, 50, 55, -2])):
        bias.data.fill_(drive)
        close(acted(policy)[0, 0], expected)


@given(st.floats(-1e6, 1e6, width=32), st.floats(0, 1e6, width=32))
def test_rounding_takes_no_action_out_of_its_range(low, width):
    policy = MLP(1, 1, (), action_range=(low, low + width))
    policy.layers[0].weight.data.fill_(1)
    least, greatest = policy(torch.tensor([[-99.0], [99.0]]))
    assert torch.tensor(low) <= least <= greatest <= torch.tensor(low + width)


@pytest.mark.parametrize("kind", [Trainer, ActorCritic])
def test_training_reaches_what_lies_outside_of_minus_one_to_one(kind):
    policy = Periodic(5, 1, harmonics=1).double()
    trainer = kind(
        Servos(), policy, Reach(2), batch=2, **({"horizon": 2, "discount": 0} if kind is ActorCritic else {})
    )
    trainer.train(70, torch.optim.Adam(policy.parameters(), 0.2, (0.7, 0.9)), progress=False)
    close(acted(policy)[0, 0] / Reach.target, [1.0] * 5, 0.1)
    assert is_within(trainer.task.actions)


def test_noise_is_in_proportion_to_the_range_and_stays_inside():
    sim, middle = Servos().float(), torch.tensor([-1.5, 200.0, 0.0, 9.0, -9.0]).expand(4000, -1)
    close(Exploring(nn.Identity(), 0.1, sim)(middle)[0].std(0) / torch.tensor([1.45, 200, 1, 1, 1]), [0.1] * 5, 0.1)
    assert is_within(Exploring(nn.Identity(), 9, sim)(middle)[0])
    assert is_within(Actor(5, 5, action_range=(LOW, HIGH)).explore(middle, 9)[0])
    close(Exploring(nn.Identity(), 0, sim)(middle * 9)[0], middle * 9)


@every_policy
@pytest.mark.parametrize("bounds", [(LOW, HIGH), (-1, 1), None])
def test_a_stored_policy_acts_as_it_did_in_any_simulator(tmp_path, build, bounds):
    policy, filled, used = build(), build(), build()
    if bounds is not None:
        acted(policy, Servos(bounds))
        acted(used, Servos((2, 3)))
    save_policy(policy, tmp_path / "policy.safetensors")
    filled.load_state_dict(policy.state_dict())
    twins = [load_policy(tmp_path), load_policy(tmp_path, used), filled, pickle.loads(pickle.dumps(policy))]
    other = Servos((7, 8))
    for twin in [*twins, copy.deepcopy(policy)]:
        assert torch.equal(acted(twin, other), acted(policy, other))
    assert (acted(policy, other).min() >= 7) == (bounds is None)


@every_policy
def test_weights_of_a_release_and_a_policy_that_is_trained_or_scaled_stay_within_one(build):
    filled, wrapped, called = build(), build(), build()
    Trainer(Servos(), filled, Reach(1))
    filled.load_state_dict(dict(build().state_dict()))
    called(ones_for(called)).sum().backward()
    torch.optim.SGD(called.parameters(), 0.1).step()
    stored = build()
    stored.load_state_dict(called.state_dict())
    if not isinstance(wrapped, Periodic):
        with bridge.logged_calls() as calls:
            close(acted(lambda seen: 3 * wrapped(seen))[0], 3 * acted(wrapped)[0])
        assert len(calls) == 2
    assert max(acted(policy).abs().max() for policy in (filled, called, stored)) < 1


def through_gymnasium(policy):
    env = Env(Servos(), Reach(3))
    seen, _ = env.reset(seed=0)
    return torch.tensor(np.array([seen := env.step(policy(torch.tensor(seen)).tolist())[0] for _ in range(3)]))


def by_calls(policy):
    sim = Servos()
    state = sim.initial_state()
    return torch.cat([(state := sim(state, policy(state.x))).x for _ in range(3)])


def under_a_transform(policy):
    return torch.func.vjp(lambda _: acted(lambda seen: policy(seen))[:, 0], torch.ones(()))[0]


def compiled(policy, is_whole=False):
    sim = Servos()
    start = sim.initial_state()
    run = lambda: dl.rollout(sim, start, 3, policy=lambda seen: policy(seen)).actions[:, 0]  # noqa: E731
    return torch.compile(run, fullgraph=is_whole, backend="aot_eager")()


def after_a_trial(policy):
    policy(ones_for(policy))
    return acted(policy)[:, 0]


def traced_in_a_function(policy):
    return acted(lambda seen: policy(seen))[:, 0]


def called_in_a_function(policy):
    return acted(lambda seen: (policy(seen.flip(0)).view(-1, 5), seen))[:, 0]


def compiled_alone(policy):
    return acted(torch.compile(policy, backend="aot_eager"))[:, 0]


WAYS = [through_gymnasium, by_calls, under_a_transform, traced_in_a_function, called_in_a_function]
SLOW_WAYS = [pytest.param(way, marks=pytest.mark.slow) for way in (compiled, compiled_alone)]


@pytest.mark.parametrize("name", ["MLP", "Actor"])
@pytest.mark.parametrize("way", [*WAYS, after_a_trial, *SLOW_WAYS])
def test_a_policy_takes_the_range_however_its_output_becomes_the_action(name, way):
    policy = BUILT_IN[name]()
    direct = copy.deepcopy(policy)
    found, expected = way(policy), acted(direct)[:, 0]
    close(found, expected)
    close(acted(policy, Servos((7, 8)))[:, 0], expected)
    if found.requires_grad and way is not under_a_transform:
        weights = policy.layers[0].weight, direct.layers[0].weight
        close(*torch.autograd.grad(found.sum() + expected.sum(), weights))


@pytest.mark.slow
def test_a_whole_graph_in_which_a_policy_would_take_its_range_names_the_cure():
    torch.compiler.reset()
    with pytest.raises(Exception, match=r"action_range=sim\.action_range"):
        compiled(BUILT_IN["MLP"](), is_whole=True)
    assert is_within(compiled(BUILT_IN["MLP"](action_range=Servos().action_range()), is_whole=True))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("scale", [lambda action: action / 2 - 0.5, lambda action: action.mul_(0.5)])
def test_an_output_that_is_changed_on_its_way_stays_within_one(way, scale):
    policy = BUILT_IN["MLP"]()
    given = BUILT_IN["MLP"](action_range=(-1, 1))
    given.load_state_dict(dict(policy.state_dict()))
    with torch.no_grad():
        close(way(lambda seen: scale(policy(seen))), way(lambda seen: scale(given(seen))))


@pytest.mark.parametrize("kind", [Trainer, ActorCritic])
@pytest.mark.parametrize("has_gain", [False, True])
def test_a_policy_within_a_module_takes_the_range_unless_a_gain_follows(kind, has_gain):
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.gain = BUILT_IN["MLP"](), nn.Parameter(torch.ones(()).double())

        def forward(self, seen):
            return self.gain * self.inner(seen) if has_gain else self.inner(seen)

    trainer = kind(Servos(), Outer(), Reach(2), batch=2)
    trainer.train(1, progress=False)
    assert is_within(trainer.task.actions) != has_gain


def test_a_given_range_or_an_own_forward_is_left_alone():
    class Scaled(MLP):
        def forward(self, observation):
            return 0.01 * super().forward(observation)

    assert acted(Scaled(5, 5).double()).abs().max() < 0.01
    assert acted(BUILT_IN["Actor"](limit=0.5)).abs().max() < 0.5
    assert acted(BUILT_IN["MLP"](action_range=(7, 8))).min() > 7
    assert is_within(acted(nn.Sequential(nn.Tanh(), BUILT_IN["MLP"]())))


def test_a_policy_takes_its_range_under_a_transform_and_in_inference_mode():
    sim, first = Servos(), BUILT_IN["MLP"]()
    second = copy.deepcopy(first)

    def total(policy, x):
        return dl.rollout(sim, sim.initial_state(x=x), 2, policy=policy).x[-1].sum()

    x = torch.ones(1, 5).double().requires_grad_()
    slope = torch.func.grad(lambda x: total(first, x))(x)
    with torch.inference_mode():
        acted(second)
    close(slope, *torch.autograd.grad(total(second, x), x))
    assert torch.equal(acted(pickle.loads(pickle.dumps(first))), acted(second))


def test_gymnasium_has_the_range_and_clips_to_it():
    env, envs = Env(Servos(), Reach(3)), VectorEnv(Servos(), Reach(3), 2)
    np.testing.assert_array_equal([env.action_space.low, envs.action_space.high[1]], [LOW, HIGH])
    env.reset(seed=0)
    np.testing.assert_array_equal(env.step(np.full(5, 1e3))[0], [-0.1, 400, 1e3, 1e3, -2])
    np.testing.assert_array_equal(env.step(np.full(5, -1e3))[0], [-3, 0, -1e3, 5, -1e3])


@pytest.mark.parametrize("bounds", [1.0, (1, 0), ([0, 0], 1), (math.nan, 1), (math.inf, math.inf)])
def test_a_wrong_range_is_named(bounds):
    with pytest.raises((TypeError, ValueError), match=r"Servos.action_range\(\) must give the least"):
        Env(Servos(bounds), Reach(1))


def test_new_weights_after_a_trial_call_are_no_training():
    policy = MLP(Servos().observation_size, Servos().action_size).double()
    policy(ones_for(policy))
    for weight in policy.parameters():
        torch.nn.init.normal_(weight)
    assert acted(policy).abs().max() > 1
