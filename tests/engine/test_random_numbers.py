"""`ti.random` follows torch's seed, and a gradient sees the numbers that its run drew."""

import pytest
import scipy.stats
import taichi as ti
import torch

import difflab as dl
from tests.helpers import close, leaf

Array = ti.types.ndarray()


@dl.op(outputs={"first": "x", "second": "x"})
def draw_twice(x: Array, first: Array, second: Array):
    for i in x:
        first[i] = x[i] * ti.random()
        second[i] = x[i] * ti.randn()


@dl.stage
def jitter(now, next, p, i):
    factor = 1.0
    for _ in range(5):
        factor *= 0.8 + 0.4 * ti.random()
    next.x[i] = factor * now.x[i]


def jitterer(**keywords):
    return dl.Simulator(state={"x": torch.ones(21)}, stages=[jitter.over(21)], dtype=torch.float64, **keywords)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_numbers_are_uniform_or_normal_and_independent(dtype):
    (uniform, normal), (again, _) = (draw_twice(torch.ones(200_000, dtype=dtype)) for _ in range(2))
    assert 0 <= uniform.min() <= uniform.max() < 1
    assert scipy.stats.kstest(uniform, "uniform").pvalue > 1e-3
    assert scipy.stats.kstest(normal, "norm").pvalue > 1e-3
    correlations = torch.stack([uniform, normal, again, uniform.roll(1), uniform.roll(16)]).corrcoef()
    assert (correlations - torch.eye(5)).abs().max() < 0.01


def test_an_ops_gradient_has_the_numbers_of_its_own_call():
    x = leaf(torch.ones(50))
    first, _ = draw_twice(x)
    draw_twice(x)
    close(torch.autograd.grad(first.sum(), x)[0], first)


@pytest.mark.parametrize("batch", [2, 17])
@pytest.mark.parametrize("keywords", [{}, {"checkpoint": 3}, {"executor": "stepped"}])
def test_a_rollouts_gradient_has_the_numbers_of_its_run(batch, keywords):
    sim, x = jitterer(substeps=2), leaf(torch.ones(batch, 21))
    path = dl.rollout(sim, sim.initial_state(x=x), 10, **keywords).x
    close(torch.autograd.grad(path[-1].sum(), x)[0], path[-1])
    factors = path[1:] / path[:-1]
    assert factors.unique().numel() == factors.numel()


def test_torchs_seed_settles_the_numbers_however_a_rollout_runs(shared_by_threads):
    def run(seed, **keywords):
        torch.manual_seed(seed)
        return dl.rollout(sim, sim.initial_state(2), 10, **keywords).x

    sim = jitterer()
    expected = run(1)
    assert not torch.equal(run(2), expected)
    close(run(1, executor="stepped"), expected)
    close(run(1, checkpoint=4), expected)
    with shared_by_threads():
        close(run(1), expected)


def test_each_call_of_a_simulator_draws_anew():
    sim = jitterer()
    assert not torch.equal(sim(sim.initial_state()).x, sim(sim.initial_state()).x)


def test_gradcheck_holds_the_numbers_still():
    dl.gradcheck(jitterer())
