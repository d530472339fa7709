"""A step that asks for float64 gets it, from that launch on."""

import pytest
import torch

import difflab as dl


@dl.stage
def cancel(now, next, p):
    """In float32, the rate is lost beside a large offset."""
    next.x[0] = (now.x[0] * p.rate + now.offset[0]) - now.offset[0] + p.action[0]
    next.offset[0] = 1000 * now.offset[0]


@dl.bookkeeping
def judge(now, next, p):
    now.is_coarse = int(now.offset[0] > 10)


def simulator(name="is_coarse"):
    step = dl.Step([cancel, judge], scratch={"is_coarse": dl.integers()}, float64_if=name, action_size=1)
    rate = torch.nn.Parameter(torch.tensor(1.5))
    return dl.Simulator(state={"x": [1.0], "offset": [1e-9]}, parameters={"rate": rate}, stages=[step])


@pytest.mark.parametrize(
    "options",
    [{}, {"checkpoint": 2}, {"policy": lambda seen: torch.zeros(len(seen), 1)}],
    ids=lambda options: " ".join(options),
)
def test_values_and_gradients_are_those_of_float64_in_float32(options):
    sim = simulator()
    x = dl.rollout(sim, sim.initial_state(), 6, **options).x[-1].sum()
    assert x.dtype == torch.float32
    assert x.item() == pytest.approx(1.5**6, rel=1e-6)
    assert torch.autograd.grad(x, sim.rate)[0].item() == pytest.approx(6 * 1.5**5, rel=1e-6)


def test_a_call_does_not_depend_on_the_calls_before_it():
    sim = simulator().requires_grad_(False)
    small, large = (sim.initial_state(x=[1e-9], offset=[offset]) for offset in (1.0, 100.0))
    assert [sim(state).x.item() > 0 for state in (small, large, small)] == [False, True, False]


def test_the_field_must_be_a_flag():
    with pytest.raises(ValueError, match="is_coarse"):
        simulator("is_corse")
