"""What a launch does by itself, `until=` and clipping, must equal what Python does between steps."""

import dataclasses
import functools
import gc
import logging
import math
import weakref

import pytest
import taichi as ti
import torch

import difflab as dl
from difflab.controllers import MLP
from difflab.torch_ops import bridge
from tests.helpers import close, leaf


@dl.stage
def swing(now, next, p):
    rate = now.rate + p.dt * (p.action[0] + p.push + ti.sin(now.angle))
    next.angle, next.rate = now.angle + p.dt * rate, rate


@dl.stage
def drift(now, next, p, i, j):
    next.x[i, j] = now.x[i, j] + p.dt * (1 + i - 2 * j) * now.rate


@dl.bookkeeping
def tick(now, next, p):
    next.ticks = now.ticks + 1


def pendulum(is_called=False):
    state = {"angle": 0.0, "rate": 0.0, "x": torch.zeros(3, 2), "ticks": torch.tensor(0)}
    made = {"action_size": 1, "dt": 0.1, "substeps": 2, "dtype": torch.float64}
    sim = dl.Simulator(state=state, parameters={"push": 1.0}, stages=[swing, drift.over(3, 2), tick], **made)
    if is_called:  # then Python sees to everything between steps
        sim.register_forward_hook(lambda *_: None)
    return sim


def outcome(sim, batch, policy=None, restarts=False, **keywords):
    """The path, its gradients, and the number of launches."""
    generator = torch.Generator().manual_seed(batch)
    angle, push, actions = (leaf(torch.rand(shape, generator=generator)) for shape in (batch, batch, (60, batch, 1)))
    start = sim.initial_state(angle=angle)
    if restarts:
        start = dl.restart(start.replace(clock=5), torch.arange(batch) % 2 == 0, start)
    keywords |= {"actions": actions} if policy is None else {"policy": policy}
    with bridge.logged_calls() as calls:
        path = dl.rollout(sim, start, 60, parameters={"push": push}, **keywords)
    loss = path.angle.square().sum() + path.x.sin().sum() + path.actions.square().sum()
    gradients = torch.autograd.grad(loss, [angle, push, *([actions] if policy is None else policy.parameters())])
    return [path.steps, path.angle, path.x, path.actions, dl.age(path), *gradients], len(calls)


def compare(batch, **keywords):
    (found, launches), (expected, _) = (outcome(pendulum(is_called), batch, **keywords) for is_called in (False, True))
    for own, right in zip(found, expected, strict=True):
        close(own, right)
    return int(found[0][-1] - found[0][0]), launches


@dataclasses.dataclass
class Fence:
    bounds: tuple

    @property
    def top(self):
        return self.bounds[1]

    def is_crossed(self, index, state):
        height = state.x[:, index, 0]
        return (height < self.bounds[0]) | (height > min(self.top, math.inf))


CORNER = torch.tensor([3.0, 1.0], dtype=torch.float64)
TRACED = {
    "bound": lambda state: state.angle.abs() > 3,
    "builtin": lambda state: 3 <= abs(state.angle),  # noqa: SIM300
    "logic": lambda state: (state.angle > 1) & ~(state.rate < 2) | (state.x[:, 0, 0] == -1),
    "arithmetic": lambda state: 0.5 * state.rate**2 - torch.cos(state.angle) / 2 + 1 / (9 - state.angle) > 2,
    "entries": lambda state: state.x[..., 1] < -2,
    "mean": lambda state: state.x[:, 1:, 0].mean(1) > 4,
    "norm": lambda state: (state.x - CORNER).norm(dim=-1).amin(1) < 1.5,
    "all": lambda state: (state.x[:, :, 0] > 1).all(dim=1),
    "any": lambda state: torch.any(state.angle > 2) | (state.rate > 9).any(),
    "extreme": lambda state: state.x.max() > 5,
    "integer": lambda state: state.ticks >= 21,
    "object": functools.partial(Fence((-1, 2.5)).is_crossed, 1),
}
MORE_TRACED = [
    lambda state: (dl.age(state) > 17) & (state.x[:, [0, -1], 0].sum(1) > 0),
    lambda state: torch.min(state.x[..., [1, 0], :].flatten(1), 1)[0] < -state.x[:, :, 0].max(dim=1).values / 9 - 1,
    lambda state: torch.linalg.norm(state.x, dim=-1)[:, 1].clamp(0.1, 9).log() > torch.tanh(state.angle).exp() / 2,
    lambda state: torch.minimum(state.angle, state.rate).maximum(state.rate / 2) > 1.5,
    lambda state: ~torch.isfinite((2 - state.angle).sqrt()) | (3 - state.rate).log().isnan(),
]
OF_THE_BATCH = {
    "one environment": lambda state: state.angle[0] > 2,
    "mean": lambda state: state.angle.mean() > 2,
    "all": lambda state: (state.angle > 2).all(),
    "least": lambda state: state.angle.min() > 2,
    "both": lambda state: (state.angle > 2).any() & (state.rate > 1).any(),
    "outer": lambda state: state.angle[:, None] + state.rate > 4,
    "last axis": lambda state: state.angle[..., -1] > 2,
}
CALLED = {
    "clock": lambda state: state.clock > 10,
    "bool": lambda state: bool((state.angle > 2).any()),
    "branch": lambda state: state.rate > 1 if (state.angle > 2).any() else False,
    "integer arithmetic": lambda state: state.ticks * 2 > 41,
    "no axes": lambda state: state.angle.abs().sum([]) > 6,
    "two lists": lambda state: state.x[:, [0, 2], [0, 0]].sum(1) > 3,
    "place of an extreme": lambda state: (state.x[:, :, 0].max(1).indices == 2) & (state.angle > 2),
}


@pytest.mark.parametrize("name", TRACED)
@pytest.mark.parametrize("batch", [1, 3, 19])
def test_a_traced_predicate_stops_one_launch(name, batch):
    steps, launches = compare(batch, until=TRACED[name])
    assert 1 < steps < 60
    assert launches == 1


@pytest.mark.parametrize("until", MORE_TRACED)
@pytest.mark.parametrize("batch", [19, *(pytest.param(size, marks=pytest.mark.slow) for size in (1, 3))])
@pytest.mark.parametrize("restarts", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_ages_lists_and_extremes_are_traced(until, batch, restarts):
    steps, launches = compare(batch, until=until, restarts=restarts)
    assert 1 < steps < 60
    assert launches == 1


@pytest.mark.parametrize("name", OF_THE_BATCH)
def test_a_predicate_that_combines_environments_is_called_unless_there_is_one(name):
    steps, launches = compare(3, until=OF_THE_BATCH[name])
    assert 1 < steps == launches < 60
    assert compare(1, until=OF_THE_BATCH[name])[1] == 1


@pytest.mark.parametrize("name", CALLED)
def test_any_other_predicate_is_called(name, caplog):
    with caplog.at_level(logging.DEBUG, "difflab"):
        steps, launches = compare(2, until=CALLED[name])
    assert 1 < steps == launches < 60
    assert "until= is called after each kept step" in caplog.text


def test_a_predicate_with_a_side_effect_has_it_once_for_each_kept_state():
    sim, seen = pendulum(), []

    def until(state):
        seen.append(None)
        return state.ticks >= 12

    assert len(dl.rollout(sim, sim.initial_state(), 60, every=2, until=until)) == 1 + len(seen) == 4


def test_a_predicate_follows_the_values_that_it_reads():
    sim, fence = pendulum(), Fence((-1, 1))
    until = functools.partial(fence.is_crossed, 0)
    for top in (1, 3, 0.5, 1e9):
        fence.bounds = -1, top
        heights = dl.rollout(sim, sim.initial_state(), 60).x[:, 0, 0, 0]
        assert len(dl.rollout(sim, sim.initial_state(), 60, until=until)) == min(61, 1 + (heights <= top).sum())


def test_what_would_go_wrong_after_the_stop_does_not_count():
    sim = pendulum()
    sim.limit, start = 50.0, sim.initial_state(angle=[0.0, 2.9, 0.0])
    with pytest.raises(dl.SimulationError):
        dl.rollout(sim, start, 500)
    path = dl.rollout(sim, start, 500, until=lambda state: (state.angle > 3) & (state.rate < 0.6))
    assert path.angle[-2, 1] <= 3 < path.angle[-1, 1]


OPTIONS = {
    "every": {"every": 7},
    "checkpoint": {"every": 2, "checkpoint": 5},
    "stepped": {"executor": "stepped"},
    "restarts": {"restarts": True},
    "clip": {"clip": 3.0},
    "median": {"clip_to_median": 1.1, "every": 3},
    "both clips": {"clip": 20.0, "clip_to_median": 1.1, "restarts": True, "checkpoint": 8},
}


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("batch", [2, 19])
@pytest.mark.parametrize("is_closed", [False, True])
@pytest.mark.parametrize("until", [None, TRACED["bound"]], ids=["whole", "until"])
def test_options_stay_inside_the_launch(name, batch, is_closed, until):
    policy = MLP(8, 1, hidden=4).double() if is_closed else None
    steps, launches = compare(batch, policy=policy, until=until, **OPTIONS[name])
    assert (steps < 60) == (until is not None)
    assert launches <= 2 or "checkpoint" in OPTIONS[name]


def test_until_under_torch_func():
    sim, angle = pendulum(), leaf([0.5])

    def end(angle):
        return dl.rollout(sim, sim.initial_state(angle=angle), 60, every=3, until=TRACED["bound"]).angle[-1, 0]

    close(torch.func.grad(end)(angle), torch.autograd.grad(end(angle), angle)[0])


def test_a_predicate_that_returns_nothing_is_refused():
    sim = pendulum()
    with pytest.raises(TypeError, match="must give booleans, not None"):
        dl.rollout(sim, sim.initial_state(), 2, until=lambda state: None)


def test_a_dropped_simulator_leaves_no_plan_or_machine_code_behind():
    def used():
        @dl.stage
        def decay(now, next, p, i):
            next.x[i] = 0.937 * now.x[i] + p.action[0]

        @dl.stage
        def sense(now, next, p, i):
            now.observation[i] = 0.563 * now.x[i]

        step = dl.Step([decay.over(2)], action_size=1, observation=dl.Step([sense.over(2)], scratch={"observation": 2}))
        sim = dl.Simulator(state={"x": [1.0, 2.0]}, stages=[step])
        with bridge.logged_calls() as calls:
            path = dl.rollout(sim, sim(sim.initial_state()), 3, policy=MLP(2, 1), until=lambda state: state.x > 9)
        path.x.sum().backward()
        planners = [operation.binding.planner for operation, _ in calls]
        return [weakref.ref(kept) for kept in (decay, sense, *planners, *(planner.traced for planner in planners))]

    references = used()
    gc.collect()
    assert [reference() for reference in references] == [None] * 6
