"""`dl.Neighbours` against all pairs in torch, and the capacity that it stands on."""

import pytest
import taichi as ti
import torch
from hypothesis import given
from hypothesis import strategies as st

import difflab as dl
from difflab.controllers import MLP
from difflab.simulation import step_inputs
from difflab.simulation.stage_executor import StageExecutor
from tests.contract import SimulatorContract
from tests.helpers import close


@dl.bookkeeping
def note(now, next, p):
    for k in range(ti.min(now.pairs_count, now.pairs.shape[0])):
        next.order[now.pairs[k, 0], now.pairs[k, 1]] = k + 1


@dl.stage
def stay(now, next, p, i):
    next.x[i] = now.x[i]


def listed(x, radius, name="radius"):
    """For each environment, the pairs in their order."""
    count = x.shape[1]
    sim = dl.Simulator(
        state={"x": x[0], "order": torch.zeros(count, count, dtype=torch.int32)},
        parameters={"radius": radius},
        options={"reach": 0.25},
        stages=[dl.Neighbours("x", name, expected=0), note, stay.over(count)],
        limit=torch.inf,
    )
    return [order.nonzero()[order[order > 0].argsort()].tolist() for order in sim(sim.initial_state(x=x)).order]


def overlapping(x, radius):
    reach = radius.expand(len(x))[:, None] + radius
    return ((x[:, None] - x).square().sum(-1) < reach.square()).triu(1).nonzero().tolist()


@pytest.mark.parametrize(("dimension", "dtype"), [(2, torch.float32), (3, torch.float64)])
@given(
    count=st.sampled_from([1, 2, 32, 33, 150]),
    spread=st.sampled_from([0, 1, 12]),
    scale=st.sampled_from([1e-6, 1, 1e6]),
    layout=st.sampled_from(["cloud", "far away", "one place", "line", "lattice", "outlier"]),
    seed=st.integers(0, 10**6),
)
def test_it_lists_just_the_pairs_that_overlap_in_order(dimension, dtype, count, spread, scale, layout, seed):
    torch.manual_seed(seed)
    x, radius = (
        torch.randn(2, count, dimension, dtype=dtype),
        0.3 * 10 ** (-spread * torch.rand(count, dtype=dtype) ** 3),
    )
    radius[1::7] = 0
    x = {"far away": x - 1e5, "one place": 0 * x, "lattice": (2 * x).round() / 2}.get(layout, x)
    x[:, :, 1:] *= layout != "line"
    x[:, 0] += 1e11 * (layout == "outlier")
    assert listed(scale * x, scale * radius) == [overlapping(scale * member, scale * radius) for member in x]


@pytest.mark.parametrize("name", ["radius", "reach", 0.25])
def test_one_radius_for_all(name):
    x = torch.randn(1, 60, 2)
    assert listed(x, torch.tensor(0.25), name) == [overlapping(x[0], torch.tensor(0.25))]


def test_bad_input_names_its_cause():
    x = torch.randn(1, 60, 2)
    with pytest.raises(dl.SimulationError, match="'radius' is neither one radius nor one for each of the 60"):
        listed(x, torch.ones(5))
    with pytest.raises(ValueError, match=r"shape \(n, 2 or 3\)"):
        listed(torch.randn(1, 60, 4), torch.ones(60))
    with pytest.raises(ValueError, match="finite number from 0"):
        dl.Neighbours("x", -1)
    with pytest.raises(dl.SimulationError, match="'x' reached nan"):
        listed(x.index_fill(1, torch.arange(30), torch.nan), torch.ones(60))


@dl.stage
def repel(now, next, p, k):
    i, j = now.pairs[k]
    apart = now.x[i] - now.x[j]
    force = p.strength * (1 - apart.norm_sqr() / (2 * p.radius) ** 2) ** 2 * apart
    now.force[i] += force
    now.force[j] -= force


@dl.stage
def drift(now, next, p, i):
    next.x[i] = now.x[i] + p.dt * (now.force[i] - (2 + p.action[0]) * now.x[i])


def cloud(expected=0, **placement):
    """It shrinks, and its few pairs become hundreds."""
    near = dl.Neighbours("x", "radius", expected=expected)
    return dl.Simulator(
        state={"x": 3 * torch.arange(120.0).view(40, 3).square().sin().numpy()},
        scratch={"force": (40, 3)},
        parameters={"radius": 0.3, "strength": 0.5},
        stages=[near, repel.over(near.size), drift.over(40)],
        action_size=1,
        dt=0.02,
        substeps=2,
        **placement,
    )


class TestGrowingNeighbours(SimulatorContract):
    steps, compiles_slowly = 80, True

    def make(self, **placement):
        return cloud(**placement)

    def start(self, sim, batch):
        return {"x": 2 * torch.randn(batch, 40, 3, dtype=torch.float64)}

    def reference(self, sim, state, action, p):
        x = state.x
        for _ in range(2):
            apart = x[:, None] - x
            share = (1 - apart.square().sum(-1, keepdim=True) / (2 * p.radius) ** 2).relu().square()
            x = x + 0.01 * (p.strength * (share * apart).sum(1) - (2 + action) * x)
        return {"x": x}

    def renderer(self, sim):
        return lambda state: state.x[:, None]


@pytest.mark.parametrize(("every", "checkpoint"), [(1, None), (7, 50), (90, None)])
def test_launches_are_cut_shorter_as_the_capacity_grows_and_nothing_changes(monkeypatch, every, checkpoint):
    policy, lengths, advance = MLP(120, 1, hidden=4).double(), [], StageExecutor.advance

    def outcome(expected):
        sim = cloud(expected, dtype=torch.float64)
        path = dl.rollout(sim, sim.initial_state(2), 90, policy=policy, every=every, checkpoint=checkpoint)
        gradient = torch.autograd.grad(path.x.square().sum(), policy.layers[0].weight)[0]
        return torch.cat([path.x.flatten(), path.actions.flatten(), gradient.flatten()])

    def spy(self, state, actions, every):
        frames = advance(self, state, actions, every)
        if frames:
            lengths.append(len(actions) / self.longest_launch(state))
        return frames

    expected = outcome(780)
    monkeypatch.setattr(step_inputs, "_LAUNCH_BYTES", 2**19)
    monkeypatch.setattr(StageExecutor, "advance", spy)
    close(outcome(0), expected, 1e-12)
    assert max(lengths) == 1


def test_any_counted_stage_can_grow():
    @dl.bookkeeping
    def list_positive(now, next, p):
        for i in range(now.u.shape[0]):
            if now.u[i] > 0:
                now.chosen[now.chosen_count] = i  # the index guard catches it past the end
                now.chosen_count += 1

    @dl.stage
    def shift(now, next, p, i):
        next.u[i] = now.u[i] + 1

    @dl.stage
    def square(now, next, p, k):
        now.spare[2 * k + 1] = now.u[now.chosen[k]]
        next.total += now.spare[2 * k + 1] ** 2

    room = dl.capacity("chosen_count")
    sim = dl.Simulator(
        state={"u": -torch.arange(300.0).double() / 10 + 0.05, "total": 0.0},
        scratch={"chosen": dl.integers(room), "spare": 2 * room + 1},
        stages=[list_positive, shift.over(300), square.over(room)],
    )
    u = sim.default_u.clone().requires_grad_()
    total, expected = dl.rollout(sim, sim.initial_state(u=u), 40).total[-1, 0], (u + 39).relu().square().sum()
    close(total, expected)
    close(*(torch.autograd.grad(value, u)[0] for value in (total, expected)))
