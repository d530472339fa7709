"""A policy that is traced into the step gives what calling it gives. Any other is called, and no more."""

import copy
import logging
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations

import difflab as dl
from difflab.controllers import Actor
from difflab.simulators import Water
from tests.engine.chain import chain
from tests.helpers import close

SEEN, ACTIONS, STEPS = 12, 5, 60  # of the chain


def around(*middle):
    return nn.Sequential(nn.Linear(SEEN, 19), *middle, nn.Linear(19, ACTIONS, bias=False), nn.Tanh())


class Own(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.first, self.second, self.last = nn.Linear(SEEN, 7), nn.Linear(7, 7), nn.Linear(7, ACTIONS)
        self.blocks, self.wide = nn.ModuleList([nn.Linear(7, 7), nn.Linear(7, 7)]), nn.Linear(7 + 3, ACTIONS)
        self.log_scale, self.norm = nn.Parameter(torch.randn(7)), nn.LayerNorm(7)
        self.register_buffer("mean", torch.randn(SEEN))
        self.register_buffer("spread", 1 + torch.rand(1, SEEN))
        self.code, self.log, self.calls = forward, [], 0

    def forward(self, x):
        return self.code(self, x)


def residual(self, x):
    h = self.first((x - self.mean) / self.spread)
    for block in self.blocks:
        h = h + functional.gelu(block(self.norm(h)))
    return 0.5 * torch.tanh(self.last(h))


def gated(self, x):
    h = self.first(x)
    h = (1 - h.sigmoid()) * self.second(h).sin() * self.log_scale.exp()
    return self.wide(torch.cat([h, x[:, 2:5]], dim=-1)).clamp(-0.3, 0.4)


def in_place_activation(self, x):
    h = self.first(x)
    return self.last(functional.relu(h, inplace=True) + h)  # both terms are rectified


def by_mode(self, x):
    return self.last(self.first(x).abs()) * (2 if self.training else 3)


ACTIVATIONS = [
    *(nn.Tanh(), nn.ReLU(), nn.ReLU(inplace=True), nn.Sigmoid(), nn.ELU(0.7), nn.SELU(), nn.SiLU(), nn.GELU()),
    *(nn.GELU("tanh"), nn.LeakyReLU(0.2), nn.Softplus(2), nn.Mish(), nn.Softsign(), nn.Hardtanh(-0.2, 0.3), nn.ReLU6()),
    *(nn.Identity(), nn.Dropout().eval(), nn.LayerNorm(19), nn.LayerNorm(19, elementwise_affine=False)),
]
TRACED = {repr(layer): lambda layer=layer: around(copy.deepcopy(layer)) for layer in ACTIVATIONS} | {
    code.__name__: lambda code=code: Own(code) for code in (residual, gated, in_place_activation, by_mode)
}


def counts(self, x):
    self.calls += 1
    return self.last(self.first(x)) / self.calls


def keeps_a_log(self, x):
    self.log.append(1)
    return self.last(self.first(x)) / len(self.log)


def edits_a_buffer(self, x):
    self.mean.add_(0.1)
    return self.last(self.first(x - self.mean))


def edits_an_alias(self, x):
    h = same = self.first(x)
    h += 1
    return self.last(same)


def singles_out_a_layer(self, x):
    h = self.first(x)
    for block in self.blocks:
        h = block(h) if block is self.blocks[-1] else block(h).tanh()
    return self.last(h)


def swallows_errors(self, x):
    try:
        x = x.flip(1)
    except Exception:
        x = 0 * x
    return self.last(self.first(x))


def edits_what_a_slice_shows(self, x):
    h = self.first(x)
    skip = h[:, :ACTIONS]
    return self.last(functional.relu(h, inplace=True)) + skip


def compares_functions(self, x):
    return self.last(self.first(x)) * (2 if self.code == compares_functions else 3)


def extends_a_list(self, x):
    log = self.log
    log += (1,)
    return self.last(self.first(x)) / len(self.log + [0])


def hooked():
    network = around(nn.Tanh())
    network[0].register_forward_hook(lambda module, inputs, output: 2 * output)
    return network


CALLED = {
    **{code.__name__: lambda code=code: Own(code) for code in (counts, keeps_a_log, edits_a_buffer, edits_an_alias)},
    **{code.__name__: lambda code=code: Own(code) for code in (singles_out_a_layer, swallows_errors, extends_a_list)},
    **{code.__name__: lambda code=code: Own(code) for code in (edits_what_a_slice_shows, compares_functions)},
    "torch's noise": lambda: Own(lambda self, x: self.last(self.first(x)) + torch.randn(ACTIONS, dtype=x.dtype)),
    "numpy's noise": lambda: Own(lambda self, x: self.last(self.first(x)) * np.random.rand()),
    "Python's noise": lambda: Own(lambda self, x: self.last(self.first(x)) * random.random()),
    "a branch on a value": lambda: Own(lambda self, x: self.last(self.first(x if x[0, 0] > 0 else -x))),
    "the batch's size": lambda: Own(lambda self, x: self.last(self.first(x)) / x.shape[0]),
    "the whole shape": lambda: Own(lambda self, x: self.last(self.first(x)) * (1 if x.shape == (3, SEEN) else 2)),
    "a conversion": lambda: Own(lambda self, x: self.last(self.first(x.to(torch.float32).to(self.mean)))),
    "across the batch": lambda: Own(lambda self, x: self.last(self.first(x - x.mean(0)))),
    "dropout": lambda: around(nn.Dropout()),
    "batch norm": lambda: around(nn.BatchNorm1d(19)),
    "spectral norm": lambda: around(parametrizations.spectral_norm(nn.Linear(19, 19))),
    "a hook": hooked,
}


def outcome(sim, policy, batch, by_hand=False):
    torch.manual_seed(1), np.random.seed(1), random.seed(1)
    state = sim.initial_state(batch)
    state = state.replace(
        **{name: field + 0.01 * torch.randn_like(field) for name, field in vars(state).items() if name != "clock"}
    )
    if by_hand:
        for _ in range(STEPS):
            state = sim(state, action := policy(sim.observe(state)))
    else:
        path = dl.rollout(sim, state, STEPS, policy=policy)
        state, action = path[-1], path.actions[-1]
    loss = sim.observe(state).cos().sum() + action.square().sum()
    return [loss, *torch.autograd.grad(loss, list(policy.parameters()), materialize_grads=True)]


def assert_as_by_hand(sim, policy, batch, is_traced, caplog):
    expected = outcome(sim, copy.deepcopy(policy), batch, by_hand=True)
    with caplog.at_level(logging.DEBUG, "difflab"):
        found = outcome(sim, policy, batch)
    assert ("The policy is called at every step, since" not in caplog.text) == is_traced, caplog.text
    for pair in zip(found, expected, strict=True):
        close(*pair, 1e-8)


@pytest.mark.parametrize("name", TRACED)
def test_a_feed_forward_module_is_traced(name, caplog):
    assert_as_by_hand(chain(), TRACED[name]().double(), 5 if name in ("residual", "gated") else 1, True, caplog)


@pytest.mark.parametrize("name", CALLED)
def test_any_other_is_called(name, caplog):
    assert_as_by_hand(chain(), CALLED[name]().double(), 3, False, caplog)


@pytest.mark.parametrize("batch", [1, 20])
def test_an_actor_is_traced_with_its_latest_statistics(batch, caplog):
    actor = Actor(SEEN, ACTIONS, hidden=(19, 7), limit=0.5).double()
    nn.init.normal_(actor.layers[-1].weight)
    for spread in (0.02, 1.0):  # the first is so narrow that some inputs are clamped
        actor.normaliser.update(spread * torch.randn(9, SEEN))
        assert_as_by_hand(chain(), actor, batch, True, caplog)


def test_a_head_that_leads_to_no_action_gets_no_gradient():
    policy = Own(lambda self, x: (self.second(h := self.first(x)), self.last(h))[1]).double()
    dl.rollout(sim := chain(), sim.initial_state(), 5, policy=policy).x.square().sum().backward()
    assert policy.second.weight.grad is None
    assert policy.first.weight.grad.any()


def test_water_takes_a_traced_policy(caplog):
    pool = Water(24, paddles=3, gauges=4, clock_harmonics=2, dtype=torch.float64)
    policy = nn.Sequential(nn.Linear(pool.observation_size, 3), nn.Tanh()).double()
    assert_as_by_hand(pool, policy, 2, True, caplog)


def test_a_change_to_the_module_shows_in_the_next_rollout(caplog):
    policy = Own(by_mode).double()
    assert_as_by_hand(chain(), policy, 1, True, caplog)
    policy.first = nn.Sequential(policy.first, nn.Tanh())
    assert_as_by_hand(chain(), policy.eval(), 1, True, caplog)


@pytest.mark.parametrize("layer", ACTIVATIONS[:15], ids=repr)
def test_activations_in_float32_far_from_zero_and_at_their_kinks(layer):
    points = torch.tensor([-200, -30, -6, -5.4, -3, -0.2, -1e-3, 0, 0.3, 2, 5.4, 6, 19, 21, 200, 1e4])
    found = []
    for observe in (None, lambda state: state.x):  # the second is called
        sim, x = (
            dl.Simulator(state={"x": points}, stages=[stay.over(16)], action_size=16),
            points.clone().requires_grad_(),
        )
        policy = nn.Sequential(nn.Hardtanh(-1e9, 1e9), layer)
        actions = dl.rollout(sim, sim.initial_state(x=x), 1, policy=policy, observe=observe).actions
        found.append((actions, *torch.autograd.grad(actions.sum(), x)))
    torch.testing.assert_close(*found, rtol=2e-6, atol=5e-6)


@dl.stage
def stay(now, next, p, i):
    next.x[i] = now.x[i]
