import gc
import pickle

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils import _pytree as pytree

import difflab as dl
from difflab.compiler.cpu import machine
from difflab.runtime.stages import stage_tracing
from tests.engine.chain import N, chain
from tests.helpers import close, leaf


def gradients(loss, *modules):
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss, [w for m in modules for w in m.parameters()])])


def trainable(**keywords):
    return chain(stiffness=nn.Parameter(torch.tensor(100.0)), **keywords)


@given(steps=st.integers(0, 40), every=st.integers(1, 50), checkpoint=st.none() | st.integers(1, 50))
def test_any_choice_of_frames_and_segments_keeps_the_right_states(steps, every, checkpoint):
    sim = trainable()
    start = sim.initial_state().replace(clock=3)
    whole, some = (dl.rollout(sim, start, steps), dl.rollout(sim, start, steps, every=every, checkpoint=checkpoint))
    kept = sorted({*range(0, steps + 1, every), steps})
    assert some.steps.tolist() == [3 + step for step in kept]
    assert some.actions.shape == (steps, 1, N - 1)
    assert torch.equal(some.x, whole.x[kept])
    if steps:
        close(gradients(some.x.square().sum(), sim), gradients(whole.x[kept].square().sum(), sim))


def test_one_number_fills_a_field_and_gets_its_gradient():
    sim, speed = chain(), leaf(torch.tensor(0.25))
    filled, whole = sim.initial_state(3, v=speed), leaf(torch.full((3, N), 0.25))
    ends = [dl.rollout(sim, start, 20).x[-1] for start in (filled, sim.initial_state(v=whole))]
    assert torch.equal(*ends)
    close(
        torch.autograd.grad(ends[0].square().sum(), speed)[0],
        torch.autograd.grad(ends[1].square().sum(), whole)[0].sum(),
    )


def test_segments_of_a_thousand_steps_agree():
    sim = trainable()
    found = [
        gradients(dl.rollout(sim, sim.initial_state(), 1000, checkpoint=n).x.square().sum(), sim)
        for n in (1, 37, 200, None)
    ]
    for gradient in found[:3]:
        close(gradient, found[3], 1e-10)


def test_rollouts_of_one_simulator_do_not_disturb_each_other(device):
    sim = trainable(device=device)

    def loss(spread):
        return dl.rollout(sim, sim.initial_state(x=spread * torch.arange(N)), 100).x[-1].square().sum()

    apart = gradients(loss(0.11), sim) + gradients(loss(0.13), sim)
    first, second = loss(0.11), loss(0.13)
    with torch.no_grad():
        loss(0.2)
    close(gradients(first + second, sim), apart)


@pytest.mark.parametrize("checkpoint", [None, 7])
@pytest.mark.parametrize("edited", ["x", "actions", "stiffness"])
def test_an_input_edited_before_backward_gives_the_same_gradient_or_an_error(checkpoint, edited):
    def gradient(edit):
        sim, x, actions = trainable(), leaf(0.12 * torch.arange(N)[None]), leaf(torch.ones(20, 1, N - 1))
        loss = dl.rollout(sim, sim.initial_state(x=x), 20, actions=actions, checkpoint=checkpoint).x.square().sum()
        if edit:
            with torch.no_grad():
                {"x": x, "actions": actions, "stiffness": sim.stiffness}[edited].mul_(2)
        return gradients(loss, sim)

    try:
        after_edit = gradient(edit=True)
    except RuntimeError as error:
        assert "inplace" in str(error)  # noqa: PT017
    else:
        close(after_edit, gradient(edit=False))


class Recurrent(nn.Module):
    def __init__(self, inputs):
        super().__init__()
        self.norm, self.cell, self.drop = nn.BatchNorm1d(inputs), nn.GRUCell(inputs, N - 1), nn.Dropout(0.3)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, seen, memory):
        self.calls += 1
        memory = self.cell(self.drop(self.norm(seen)), memory)
        return memory * self.calls.cos(), memory


@pytest.mark.parametrize("checkpoint", [None, 7])
def test_a_recurrent_policy_with_dropout_buffers_and_goals_equals_a_plain_loop(device, checkpoint):
    sim, goal = trainable(device=device), torch.randn(20, 3, 2, dtype=torch.float64).to(device)
    start, first = (sim.initial_state(v=torch.randn(3, N)), torch.zeros(3, N - 1, dtype=torch.float64, device=device))

    def fresh():
        torch.manual_seed(1)
        return Recurrent(N + 2).to(device, torch.float64)

    expected_policy, state, memory = fresh(), start, first
    for step in range(20):
        action, memory = expected_policy(torch.cat([state.v.sin(), goal[step]], dim=1), memory)
        state = sim(state, action)
    expected = gradients(state.x.square().sum(), sim, expected_policy)

    policy = fresh()
    path = dl.rollout(
        sim, start, 20, policy=policy, observe=lambda s: s.v.sin(), goal=goal, memory=first, checkpoint=checkpoint
    )
    close(path.memory, memory)
    close(gradients(path.x[-1].square().sum(), sim, policy), expected)
    assert policy.calls == 20


def test_a_policy_with_hidden_state_cannot_be_checkpointed_silently():
    sim, counter = trainable(), iter(range(1000))
    path = dl.rollout(sim, sim.initial_state(), 10, policy=lambda seen: seen[:, : N - 1] * next(counter), checkpoint=5)
    with pytest.raises(RuntimeError, match="acted differently"):
        path.x.square().sum().backward()


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"steps": -1}, ValueError, "at least 0"),
        ({"steps": 2.5}, TypeError, "whole number"),
        ({"every": 0}, ValueError, "at least 1"),
        ({"executor": "quick"}, ValueError, "auto, fused, stepped"),
        ({"checkpoint": "yes"}, ValueError, "auto"),
        ({"actions": torch.zeros(2, 1, N - 1)}, ValueError, r"\(3, 1, 5\)"),
        ({"actions": torch.full((3, 1, N - 1), torch.nan)}, dl.SimulationError, "action at step 0"),
        ({"actions": torch.zeros(3, 1, N - 1), "policy": abs}, ValueError, "not both"),
        ({"goal": torch.zeros(1, 2)}, ValueError, "only used by a policy"),
        ({"policy": abs}, ValueError, "must return shape"),
        ({"parameters": {"stifness": 1.0}}, ValueError, "stiffness"),
        ({"parameters": {"stiffness": torch.ones(4)}}, ValueError, "leading axis of 1 or the batch"),
        ({"parameters": {"stiffness": torch.nan}}, dl.SimulationError, "NaN"),
        ({"state": chain(dtype=torch.float32).initial_state()}, TypeError, r"\.to\(\)"),
    ],
)
def test_bad_arguments_name_the_cure(keywords, error, message):
    sim = chain()
    with pytest.raises(error, match=message):
        dl.rollout(sim, **{"state": sim.initial_state(), "steps": 3, **keywords})


def test_a_state_is_a_frozen_pytree():
    state = chain().initial_state(batch=2).replace(clock=5)
    doubled = pickle.loads(pickle.dumps(pytree.tree_map(lambda field: 2 * field, state)))
    assert doubled.clock == 5
    assert torch.equal(doubled.x, 2 * state.x)
    assert state.to(torch.float32).x.dtype == torch.float32
    with pytest.raises(AttributeError):
        state.x = state.v


def test_typed_constants_survive_double():
    assert chain(dtype=torch.float32).double().rest_length.item() == 0.1


def test_six_hundred_simulators_leave_nothing_behind(monkeypatch):
    def use(number):
        sim = chain(stiffness=nn.Parameter(torch.tensor(100.0 + number)), dt=0.001 + 1e-6 * number)
        dl.rollout(sim, sim.initial_state(batch=1 + number % 5), 200).x.sum().backward()

    def resident():
        gc.collect()
        return psutil.Process().memory_info().rss

    for number in range(20):
        use(number)
    monkeypatch.setattr(stage_tracing, "trace", None)  # any tracing now fails
    monkeypatch.setattr(machine, "build", None)  # and so does new machine code
    before, random_state = resident(), torch.get_rng_state()
    for number in range(600):
        use(number)
    assert resident() - before < 10e6
    assert torch.equal(torch.get_rng_state(), random_state)
