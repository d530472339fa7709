import pytest
import taichi as ti
import torch
from torch import nn

import difflab as dl
from difflab.vision import ParticleRenderer
from tests.contract import SimulatorContract
from tests.engine import chain as c
from tests.engine.chain import N, chain
from tests.helpers import close, leaf


class ChainContract(SimulatorContract):
    def renderer(self, sim):
        camera = ParticleRenderer(24, radius=0.05, dtype=sim.dtype, device=sim.device)
        return lambda state: camera(torch.stack([state.x, 0.5 + state.v], dim=2))

    def start(self, sim, batch):
        return {"x": 0.1 * torch.arange(N) + 0.02 * torch.randn(batch, N), "v": 0.1 * torch.randn(batch, N)}

    def tension(self, stretch, action, p):
        return p.stiffness * (stretch + stretch**3) + action

    def reference(self, sim, state, action, p):
        x, v, dt = state.x, state.v, sim.dt / sim.substeps
        for _ in range(sim.substeps):
            v = v + dt * nn.functional.pad(self.tension(x.diff() - p.rest_length, action, p), (1, 1)).diff()
            x = x + dt * v
        return {"x": x, "v": v}


class TestElementStages(ChainContract):
    def make(self, **placement):
        return chain(substeps=2, **placement)


class TestArrayStages(ChainContract):
    steps = 60

    def make(self, **placement):
        return chain([c.pull_all, c.advance_all], **placement)


class TestWrittenAdjoint(ChainContract):
    steps = 60

    def make(self, **placement):
        return chain([c.pull.over(N - 1), c.advance_by_hand.over(N)], **placement)


class TestBookkeeping(ChainContract):
    def make(self, **placement):
        return chain([c.list_taut, c.pull_taut.over(N - 1, count="count"), c.advance.over(N)], **placement)

    def tension(self, stretch, action, p):
        return (p.stiffness + action) * stretch.relu()


def single(*stages, x=(1.0,), **keywords):
    """One step of stages that turn a field `x` into its next value."""
    sim = dl.Simulator(state={"x": list(x)}, stages=stages, dtype=torch.float64, **keywords)
    start = leaf([x])
    end = sim(sim.initial_state(x=start)).x
    return end, torch.autograd.grad(end.sum(), start)[0]


def test_a_run_time_inner_loop_has_the_gradient_of_an_unrolled_one():
    @dl.stage
    def looped(now, next, p, i):
        value = now.x[i]
        for j in range(3):
            next.x[i] += value * value * 10**j

    @dl.stage
    def unrolled(now, next, p, i):
        value = now.x[i]
        for j in ti.static(range(3)):
            next.x[i] += value * value * 10**j

    close(single(looped.over(1))[1], [[222]])
    close(single(unrolled.over(1))[1], [[222]])


def test_assigning_and_then_adding_has_the_right_gradient():
    @dl.stage
    def both(now, next, p, i):
        next.x[i] = now.x[i] ** 2
        next.x[i] += 3 * now.x[i]

    @dl.stage
    def more(now, next, p, i):
        next.x[i] += now.x[i] ** 3

    close(single(both.over(1), more.over(1), x=[2.0])[1], [[4 + 3 + 12]])


def test_assigning_over_a_sum_drops_its_gradient():
    @dl.stage
    def add(now, next, p, i):
        next.x[i] += now.x[i] ** 2

    @dl.stage
    def replace(now, next, p, i):
        next.x[i] = 3 * now.x[i]

    end, gradient = single(add.over(1), replace.over(1), x=[2.0])
    close(end, [[6]])
    close(gradient, [[3]])


def test_vectors_matrices_and_the_clock():
    @dl.stage
    def turn(now, next, p, i):
        next.x[i] = p.matrix[:] @ now.x[i] + p.time * ti.Vector([1.0, now.x[i].y])

    matrix = torch.tensor([[0.0, 1], [2, 3]], dtype=torch.float64)
    sim = dl.Simulator(state={"x": torch.ones(3, 2)}, parameters={"matrix": matrix}, stages=[turn.over(3)], dt=0.5)
    close(sim(sim.initial_state().replace(clock=4)).x, [[[3, 7]] * 3])
    dl.gradcheck(sim, steps=4)


@dl.stage
def add_substep(now, next, p):
    next.x = 10 * now.x + p.substep


@dl.array_stage
def add_substep_in_torch(now, next, p):
    next.x = 10 * now.x + p.substep


@pytest.mark.parametrize("executor", ["fused", "stepped"])
@pytest.mark.parametrize("stage", [add_substep, add_substep_in_torch])
@pytest.mark.parametrize(("parameters", "digits"), [({}, 12012), ({"substep": 7.0}, 777777)])
def test_substeps_count_from_zero_in_each_step_unless_a_parameter_has_that_name(executor, stage, parameters, digits):
    sim = dl.Simulator(state={"x": 0.0}, stages=[stage], parameters=parameters, substeps=3)
    assert dl.rollout(sim, sim.initial_state().replace(clock=5), 2, executor=executor).x[-1] == digits


@dl.stage
def overwrites_now(now, next, p, i):
    now.x[i] = 0


@dl.stage
def misspells(now, next, p, i):
    next.x[i] = now.y[i]


@dl.stage
def idles(now, next, p, i):
    pass


@dl.array_stage
def edits_in_place(now, next, p):
    next.x = now.x.mul_(2)


@dl.array_stage
def draws(now, next, p):
    next.x = now.x * torch.rand_like(now.x)


OUTSIDE = torch.ones((), dtype=torch.float64, requires_grad=True)


@dl.array_stage
def captures(now, next, p):
    next.x = now.x * OUTSIDE


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        (overwrites_now.over(1), "Write to next.x"),
        (misspells.over(1), "now.y, which does not exist"),
        (idles.over(1), "No stage writes next.x"),
        (edits_in_place, "in place"),
        (draws, "random numbers"),
        (captures, "outside tensor"),
    ],
)
def test_a_stage_whose_gradient_would_be_wrong_is_refused(stage, message):
    with pytest.raises(ValueError, match=message):
        single(stage)


@pytest.mark.parametrize("executor", ["fused", "stepped"])
def test_an_index_out_of_range_raises_instead_of_crashing(device, executor):
    sim = chain([c.pull.over(10**6), c.advance.over(N)], device=device)
    with pytest.raises(IndexError, match=r"chain.py, line \d+: .* out of range"):
        dl.rollout(sim, sim.initial_state(), 1, executor=executor)


def test_a_count_beyond_the_extent_raises():
    sim = chain([c.list_taut, c.pull_taut.over(2, count="count"), c.advance.over(N)])
    with pytest.raises(IndexError, match="Raise the extent"):
        sim(sim.initial_state())


def test_a_blow_up_names_its_first_step():
    sim = chain(stiffness=1e7)
    with pytest.raises(dl.SimulationError, match="substeps") as caught:
        dl.rollout(sim, sim.initial_state(), 500)
    assert dl.rollout(sim, sim.initial_state(), caught.value.step - 1).v.abs().max() < sim.limit


def test_a_gradient_that_is_not_finite_raises():
    @dl.stage
    def root(now, next, p, i):
        next.x[i] = ti.sqrt(now.x[i])

    with pytest.raises(dl.SimulationError, match="gradient of 'x' became"):
        single(root.over(1), x=[0.0])
