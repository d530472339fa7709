"""An environment that starts again alone must behave as one that runs by itself."""

import copy
import math
import pickle

import pytest
import taichi as ti
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import difflab as dl
from difflab.controllers import MLP, Periodic
from difflab.simulators import MassSpring
from tests.helpers import close


@dl.stage
def drive(now, next, p, i):
    next.x[i] = p.k * now.x[i] + ti.sin(3 * p.time) * p.action[i] + p.clock % 3


def drive_adjoint(now, next, p, i, grad):
    grad.now.x[i] += p.k * grad.next.x[i]
    grad.p.k += now.x[i] * grad.next.x[i]
    grad.p.action[i] += ti.sin(3 * p.time) * grad.next.x[i]


@dl.stage(adjoint=drive_adjoint)
def drive_by_hand(now, next, p, i):
    next.x[i] = p.k * now.x[i] + ti.sin(3 * p.time) * p.action[i] + p.clock % 3


@dl.array_stage
def drive_all(now, next, p):
    next.x = p.k[:, None] * now.x + math.sin(3 * p.time) * p.action + p.clock % 3


class Watching(dl.Simulator):
    def observe(self, state):
        return state.x * math.cos(state.clock)


class Kicked(dl.Simulator):
    def forward(self, state, action=None):
        after = super().forward(state, action)
        return after.replace(x=after.x + math.sin(after.clock))


def driven(stage=drive, kind=dl.Simulator, device="cpu"):
    stages = [stage if stage is drive_all else stage.over(2)]
    made = {"action_size": 2, "dt": 0.2, "substeps": 2, "dtype": torch.float64, "device": device}
    return kind(state={"x": [0.0, 0.0]}, parameters={"k": 0.8}, stages=stages, **made)


def staggered(sim, x, clocks):
    state = sim.initial_state(x=x).replace(clock=7)
    for number, clock in enumerate(clocks):
        state = dl.restart(state, torch.arange(len(x)) == number, sim.initial_state(x=x).replace(clock=clock))
    return state


def check_against_lone_runs(sim, clocks, policy, **keywords):
    x, k = (torch.rand(len(clocks), *shape).to(sim.device, sim.dtype).requires_grad_() for shape in ((2,), ()))
    path = dl.rollout(sim, staggered(sim, x, clocks), 5, policy=policy, parameters={"k": k}, **keywords)
    alone = [
        dl.rollout(sim, sim.initial_state(x=x[n]).replace(clock=clock), 5, policy=policy, parameters={"k": k[n]}).x
        for n, clock in enumerate(clocks)
    ]
    close(path.x, expected := torch.cat(alone, 1))
    assert (path[-1].clock, dl.age(path)[-1].tolist()) == (12, [clock + 5 for clock in clocks])
    inputs = x, k, *policy.parameters()
    for pair in zip(*(torch.autograd.grad(y.square().sum(), inputs) for y in (path.x, expected)), strict=True):
        close(*pair)


@pytest.mark.parametrize(
    ("stage", "kind", "keywords"),
    [
        (drive, dl.Simulator, {}),
        (drive, dl.Simulator, {"executor": "stepped"}),
        (drive, dl.Simulator, {"checkpoint": 2}),
        (drive, dl.Simulator, {"observe": lambda state: state.x}),
        (drive_by_hand, dl.Simulator, {}),
        (drive_all, dl.Simulator, {}),
        (drive_all, dl.Simulator, {"checkpoint": 2}),
        (drive, Watching, {}),
        (drive, Kicked, {}),
    ],
)
def test_each_environment_keeps_its_own_time(device, stage, kind, keywords):
    sim, policy = driven(stage, kind, device), MLP(2, 2).to(device, torch.float64)
    check_against_lone_runs(sim, [4, 0, 9, 4], policy, **keywords)


@given(st.lists(st.integers(0, 50), min_size=1, max_size=9))
@settings(max_examples=10)
def test_any_ages_and_an_open_loop_gait(clocks):
    check_against_lone_runs(driven(), clocks, Periodic(2, period=6).double())


def test_a_robots_observation_counts_from_its_restart():
    sim = MassSpring.from_scene("walker", dtype=torch.float64)
    policy = MLP(sim.observation_size, sim.action_size).double()
    late = dl.rollout(sim, sim.initial_state(2), 30, policy=policy)[-1]
    mixed = dl.restart(late, torch.tensor([False, True]), sim.initial_state())
    close(sim.observe(mixed), torch.cat([sim.observe(late)[:1], sim.observe(sim.initial_state())]))
    whole = dl.rollout(sim, sim.initial_state(), 50, policy=policy).x[:, 0]
    for given_policy in (policy, lambda seen: (policy(seen), None)):  # inside the launch, and called
        close(dl.rollout(sim, mixed, 20, policy=given_policy).x[-1], whole[[50, 20]])


def test_no_gradient_crosses_a_restart():
    sim, x, fresh = driven(), torch.ones(2, 2, dtype=torch.float64, requires_grad=True), torch.ones(2).double()
    state = dl.restart(
        sim(sim.initial_state(x=x)), torch.tensor([True, False]), sim.initial_state(x=fresh.requires_grad_())
    )
    sim(state).x.sum().backward()
    close(x.grad, [[0, 0], [0.8**4] * 2])
    close(fresh.grad, [0.8**2] * 2)


def test_a_staggered_state_is_a_state_like_any_other(tmp_path):
    sim = driven()
    state = staggered(sim, torch.rand(2, 2), [1, 5])
    for twin in (pickle.loads(pickle.dumps(state)), copy.deepcopy(state), state.detach().to(torch.float64)):
        assert (twin.clock, dl.age(twin).tolist()) == (7, [1, 5])
    dl.gradcheck(sim, state, 3)
    close(dl.linearise(sim, state)[1][:, 0, 0], [0.8 * math.sin(0.6 * n) + math.sin(0.6 * n + 0.3) for n in (1, 5)])
    actions = torch.rand(3, 2, 2).double()
    slope = torch.func.grad(lambda given: dl.rollout(sim, state, 3, actions=given).x.sum())(actions)
    close(slope, torch.autograd.grad(dl.rollout(sim, state, 3, actions=actions.requires_grad_()).x.sum(), actions)[0])


def test_a_divergence_names_the_environment_of_the_whole_batch():
    sim = driven(drive_all)
    with pytest.raises(dl.SimulationError) as caught:
        dl.rollout(sim, staggered(sim, torch.ones(3, 2), [1, 1, 0]), 5, parameters={"k": [1, 1, 1e9]})
    assert caught.value.environment == 2


def test_restart_refuses_what_does_not_fit():
    sim = driven()
    with pytest.raises(ValueError, match="booleans"):
        dl.restart(sim.initial_state(2), torch.tensor([0, 1]), sim.initial_state())
    for fresh in (sim.initial_state(3), sim.initial_state().to(torch.float32)):
        with pytest.raises(ValueError, match="fresh state"):
            dl.restart(sim.initial_state(2), torch.tensor([False, True]), fresh)
