"""Observations with a solve, a capacity and the last action, inside a launch and under `dl.Meter`."""

import pytest
import taichi as ti
import torch

import difflab as dl
from difflab.controllers import MLP
from difflab.simulation import meter
from tests.contract import assert_curvature_is_right, assert_modes_agree
from tests.helpers import close

POINTS = 14  # more than the room that a capacity starts with


@dl.bookkeeping
def list_positive(now, next, p):
    for i in range(now.x.shape[0]):
        if now.x[i] > 0:
            now.listed[ti.min(now.count, now.listed.shape[0] - 1)] = i
            now.count += 1


@dl.stage
def add_load(now, next, p, k):
    now.gain += p.gain * now.x[now.listed[k]] + p.action[0]  # a field and a parameter have one name


@dl.bookkeeping
def find_root(now, next, p):
    root = 0.0
    for _ in range(40):
        root -= (root**3 + root - now.gain) / (3 * root**2 + 1)
    now.root[0] = root


@dl.stage
def miss_root(now, next, p):
    now.miss[0] = now.root[0] ** 3 + now.root[0] - now.gain


@ti.func
def by_slope(now: dl.Frame, p: dl.Frame, vector: dl.Frame):
    vector[0] /= 3 * now.root[0] ** 2 + 1


@dl.stage
def show_root(now, next, p):
    now.observation[0], now.observation[1] = now.root[0], p.time


@dl.stage
def drift(now, next, p, i):
    next.x[i] = now.x[i] + p.dt * (p.action[0] + now.root[0] / 10)


@dl.stage
def remember(now, next, p):
    next.last[0] = p.action[0]


def rooting(*more, tolerance=1e-4, action="action", **scratch):
    """The root r of r³ + r = the sum over all positive points of gain * x + action."""
    room = dl.capacity("count")
    solve = dl.Solve("root", "miss", find=find_root, stages=miss_root, tolerance=tolerance, substitute=by_slope)
    stages = list_positive, add_load.over(room).bind(action=action), solve, *more
    return dl.Step(stages, scratch={"listed": dl.integers(room), "gain": (), "root": 1, "miss": 1, **scratch})


def build_root(sim, what):
    return rooting(show_root, observation=2)


def expected_root(x, action, gain):
    load, root = ((gain[..., None] * x + action) * (x > 0)).sum(-1), 0
    for _ in range(40):
        root = root - (root**3 + root - load) / (3 * root**2 + 1)
    return root


@pytest.fixture(scope="module")
def sim():
    observation = rooting(show_root, action="now.last", observation=2)
    step = dl.Step([rooting(drift.over(POINTS), remember)], observation=observation)
    state = {"x": torch.linspace(-0.21, 1, POINTS), "last": [0.0]}
    keywords = {"action_size": 1, "dt": 0.1, "substeps": 3, "dtype": torch.float64}
    return dl.Simulator(state=state, stages=[step], parameters={"gain": 0.7}, **keywords)


def test_a_policy_sees_what_a_solve_finds_inside_the_launch_or_between_launches(sim):
    policy, gain = MLP(2, 1, hidden=4).double(), torch.tensor([0.5, 0.9], dtype=torch.float64, requires_grad=True)

    def by_torch(state):
        root = expected_root(state.x, state.last, gain)
        return torch.stack([root, 0 * root + state.clock * sim.dt], 1)

    def outcome(**keywords):
        path = dl.rollout(sim, sim.initial_state(2), 5, parameters={"gain": gain}, **keywords)
        return (
            path.x,
            *torch.autograd.grad(path.x[-1].square().sum(), [gain, *policy.parameters()]),
            sim.observe(path[3]),
        )

    expected = outcome(policy=policy, observe=by_torch)
    for keywords in (
        {"policy": policy},
        {"policy": policy, "checkpoint": 2},
        {"policy": lambda seen: policy(seen.cpu())},
    ):
        for pair in zip(outcome(**keywords), expected, strict=True):
            close(*pair, 1e-9)


@pytest.mark.slow
def test_such_an_observation_has_tangents_and_second_derivatives(sim):
    policy = MLP(2, 1, hidden=4).double()

    def end(given):
        return dl.rollout(sim, sim.initial_state(x=given["x"]), 3, policy=policy, parameters={"gain": given["gain"]}).x

    given = {"x": sim.initial_state(2).x, "gain": torch.tensor([0.5, 0.9]).double()}
    assert_modes_agree(end, given)
    assert_curvature_is_right(end, given)


@pytest.mark.parametrize("launch_bytes", [2**28, 1])
def test_a_meter_reads_each_frame_with_its_action_its_time_and_the_runs_parameters(sim, launch_bytes, monkeypatch):
    monkeypatch.setattr(meter, "_LAUNCH_BYTES", launch_bytes)
    actions, gain = torch.rand(5, 2, 1).double().requires_grad_(), torch.tensor([0.5, 0.9]).double().requires_grad_()
    path = dl.rollout(sim, sim.initial_state(2), 5, actions=actions, parameters={"gain": gain}, every=2)
    found, expected = dl.Meter(sim, path).read(build_root), expected_root(path.x, actions[[0, 2, 4, 4]], gain)
    close(found[..., 0], expected, 1e-12)
    close(found[:, 0, 1], 0.1 * torch.tensor([0, 2, 4, 5]).double(), 1e-12)
    gradients = (torch.autograd.grad(own.sum(), [actions, gain], retain_graph=True) for own in (found, expected))
    for pair in zip(*gradients, strict=True):
        close(*pair, 1e-9)


def test_a_paths_own_actions_go_by_step_also_if_it_has_as_many_frames(sim):
    path = dl.rollout(sim, sim.initial_state(), 3, actions=torch.rand(3, 1, 1).double(), every=2)
    close(dl.Meter(sim, path).read(build_root)[..., 0], expected_root(path.x, path.actions[[0, 2, 2]], sim.gain))


def test_a_meter_keeps_what_it_was_given(sim):
    state, action, gain = sim.initial_state(), torch.ones(1, 1).double(), torch.tensor([2.0]).double().requires_grad_()
    expected = expected_root(state.x, action, gain)
    with torch.no_grad():
        made = dl.Meter(sim, state, action, {"gain": gain})
        for given in (state.x, action, gain):
            given.zero_()
    found = made.read(build_root)
    close(found[:, 0], expected.detach(), 1e-12)
    assert not found.requires_grad


def test_what_is_wrong_is_named(sim):
    state = sim.initial_state(2)
    with pytest.raises(ValueError, match=r"action must have shape \(batch, action_size\) = \(2, 1\), not \(3, 1\)"):
        dl.Meter(sim, state, torch.zeros(3, 1))
    with pytest.raises(TypeError, match="Only a State or a Trajectory"):
        dl.Meter(sim, state.x)
    with pytest.raises(dl.SimulationError, match="the solve for 'root' did not converge"):
        dl.Meter(sim, state.replace(x=1e11 * state.x)).read(build_root)
    iterated = dl.Solve("root", "miss", find=find_root, stages=miss_root, tolerance=1)
    with pytest.raises(ValueError, match="no Solve that lacks a substitute"):
        dl.Meter(sim, state).read(lambda *_: dl.Step([iterated], scratch={"root": 1, "miss": 1, "observation": 1}))
