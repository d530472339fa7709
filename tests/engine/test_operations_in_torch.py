"""Torch code inside a step: an `Operation` without a written adjoint, and complex numbers."""

import pytest
import torch

import difflab as dl


def turned(u, angle):
    """Points (..., 2), turned clockwise."""
    factor = torch.polar(torch.ones_like(angle), angle).conj()
    return torch.view_as_real(torch.view_as_complex(u.contiguous()) * factor)


@dl.array_stage
def turn(now, next, p):
    next.u = turned(now.u, p.angle)


class Turns(dl.Operation):
    def forward(self, now, p, every):
        return {"u": turned(now.u, p.angle * torch.arange(every, len(p.action) + 1, every)[:, None])}


class Detached(Turns):
    def forward(self, now, p, every):
        return {"u": super().forward(now, p, every)["u"].detach()}


def wheel(operation):
    step = dl.Step([turn], operation=operation)
    return dl.Simulator(state={"u": [1.0, 0.0]}, parameters={"angle": 0.1}, stages=[step], dtype=torch.float64)


def test_an_operation_in_plain_torch_needs_no_adjoint():
    assert {"state.u", "parameters.angle"} <= dl.gradcheck(wheel(Turns()), steps=12, every=4).keys()


def test_one_that_autograd_cannot_follow_is_refused():
    with pytest.raises(RuntimeError, match="Give it a backward method"):
        dl.gradcheck(wheel(Detached()), steps=3)


@pytest.mark.parametrize("operation", [None, Turns()], ids=["array stage", "operation"])
def test_a_conjugate_counts_in_the_first_run_of_a_compiled_graph(operation):
    sim, angle = wheel(operation), torch.tensor(0.1, dtype=torch.float64, requires_grad=True)

    def height(angle):
        return dl.rollout(sim, sim.initial_state(), 5, parameters={"angle": angle}).u[-1, 0, 1]

    found = torch.compile(height, backend="aot_eager", fullgraph=True)(angle)
    torch.testing.assert_close(found, -(5 * angle).sin())
    torch.testing.assert_close(torch.autograd.grad(found, angle)[0], -5 * (5 * angle).cos())
