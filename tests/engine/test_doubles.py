"""A scratch field of `dl.doubles` keeps what float32 would round away, and so does its gradient."""

import pytest
import torch

import difflab as dl
from difflab.language import ti
from tests.helpers import close

LARGE = 2.0**30


@dl.stage
def raise_up(now, next, p, i):
    now.wide[i] = ti.cast(now.x[i], ti.f64) + LARGE


@dl.stage
def square(now, next, p, i):  # which overwrites what it reads
    now.wide[i] = (now.wide[i] - LARGE) ** 2 + LARGE


@dl.stage
def add_back(now, next, p, i):
    now.twice[i] = LARGE * now.wide[i]


@dl.stage
def lower(now, next, p, i):
    next.x[i] = ti.cast(now.twice[i] - (ti.f64(LARGE) - 1) * now.wide[i] - LARGE, float)


@dl.stage
def cancel(now, next, p, i):
    next.x[i] = ti.cast(now.wide[i] - LARGE, float)


def simulator(stages, device):
    scratch = {"wide": dl.doubles(3), "twice": dl.doubles(3)}
    return dl.Simulator(state={"x": torch.zeros(3)}, scratch=scratch, stages=[s.over(3) for s in stages], device=device)


@pytest.mark.parametrize("batch", [1, 17])
def test_values_survive_a_large_offset(batch, device):
    sim, x = simulator([raise_up, square, cancel], device), torch.rand(batch, 3, device=device).requires_grad_()
    end = dl.rollout(sim, sim.initial_state(x=x), 2).x[-1]
    assert end.dtype == torch.float32
    close(end, x**4, 1e-5)
    close(torch.autograd.grad(end.sum(), x)[0], 4 * x**3, 1e-5)


def test_gradients_survive_a_large_offset(device):
    sim, x = simulator([raise_up, add_back, lower], device), torch.zeros(3, device=device, requires_grad=True)
    end = dl.rollout(sim, sim.initial_state(x=x), 1).x[-1]
    close(torch.autograd.grad(end.sum(), x)[0], torch.ones(3), 1e-6)
