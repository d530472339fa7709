"""Stages that change derivatives and no value."""

import pytest
import taichi as ti
import torch
from torch.autograd import forward_ad

import difflab as dl
from tests.helpers import close


@dl.stage
def round_down(now, next, p, i):
    next.x[i] += ti.floor(now.x[i])


@dl.bookkeeping
def find_slope(now, next, p, i):
    now.slope[i] = 2.0
    now.is_huge += int(now.x[i] > 100)


@dl.stage
def pass_through(now, next, p, i):
    next.x[i] += dl.detach(now.slope[i]) * (now.x[i] - dl.detach(now.x[i]))


@pytest.fixture
def stairs(device):
    surrogates = [stage.over(3).as_surrogate("exact=True") for stage in (find_slope, pass_through)]
    return dl.Simulator(
        state={"x": torch.full((3,), 1.5)},
        scratch={"slope": 3, "is_huge": dl.integers()},
        stages=[round_down.over(3), *surrogates],
        alarms={"is_huge": "It is huge."},
        device=device,
    )


def end_of(sim):
    return lambda x: dl.rollout(sim, sim.initial_state(x=x), 4).x[-1, 0]


def test_both_modes_take_its_slope_and_a_second_derivative_is_refused(stairs):
    x = stairs.initial_state().x[0]
    close(end_of(stairs)(x), x.floor())
    for jacobian in (torch.func.jacrev, torch.func.jacfwd):
        close(jacobian(end_of(stairs))(x), 16 * torch.eye(3).to(x))
    with pytest.raises(RuntimeError, match="Pass exact=True"):
        torch.func.hessian(end_of(stairs))(x)


def test_the_gradient_to_a_tangent_takes_its_slope_though_no_input_wants_a_gradient(stairs):
    x = stairs.initial_state().x[0]
    direction = torch.ones_like(x, requires_grad=True)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(end_of(stairs)(forward_ad.make_dual(x, direction))).tangent
    close(torch.autograd.grad(tangent.sum(), direction)[0], torch.full_like(x, 16))


def test_it_and_its_alarm_are_silent_where_no_derivative_is_wanted(stairs):
    x = 200 * stairs.initial_state().x[0]
    for _ in range(3):  # a later run takes over the memory in which the alarm was raised
        with pytest.raises(dl.SimulationError, match="huge"):
            end_of(stairs)(x.clone().requires_grad_())
        close(end_of(stairs)(x), x)
