"""A gradient belongs to the run that happened, whatever Python values have changed since."""

import types

import pytest
import taichi as ti
import torch

import difflab as dl
from tests.helpers import close, leaf

Array = ti.types.ndarray()
WIND = 2.0


def rolled(stages, x, steps=1, **keywords):
    sim = dl.Simulator(state={"x": x[0].detach()}, stages=stages)
    return dl.rollout(sim, sim.initial_state(x=x), steps, **keywords).x[-1]


@ti.func
def blown(x):
    return WIND * x


@pytest.mark.parametrize("form", ["op", "op with an adjoint", "tape", "stage", "stage with an adjoint"])
def test_an_adjoint_is_compiled_with_the_values_of_its_kernel(form, monkeypatch):
    gain, settings = 3.0, types.SimpleNamespace(table={"drag": [5.0]})

    def kernel(x: Array, y: Array):
        for i in x:
            y[i] = blown(x[i]) * gain * settings.table["drag"][0]

    def adjoint(x: Array, y: Array, x_gradient: Array, y_gradient: Array):
        for i in x:
            x_gradient[i] += blown(y_gradient[i]) * gain * settings.table["drag"][0]

    def stage(now, next, p, i):
        next.x[i] = blown(now.x[i]) * gain * settings.table["drag"][0]

    def stage_adjoint(now, next, p, i, grad):
        grad.now.x[i] += blown(grad.next.x[i]) * gain * settings.table["drag"][0]

    x, y = leaf([1.0]), torch.zeros(1, dtype=torch.float64)
    if form == "tape":
        with dl.Tape() as tape:
            tape.launch(kernel, x, y)
    elif form.startswith("op"):
        y = dl.op(outputs={"y": "x"}, adjoint=None if form == "op" else adjoint)(kernel)(x)
    else:
        y = rolled([dl.stage(stage, adjoint=None if form == "stage" else stage_adjoint).over(1)], x[None])[0]
    monkeypatch.setitem(globals(), "WIND", 7.0)
    gain, settings.table["drag"][0] = 11.0, 13.0
    y.backward()
    close(y, [30])
    close(x.grad, [30])


def test_a_kernel_that_is_compiled_anew_sees_new_values():
    gain = 3.0

    @dl.op(outputs={"y": "x"})
    def scale(x: Array, y: Array):
        for i in x:
            y[i] = gain * x[i]

    single, double = torch.ones(1, requires_grad=True), leaf([1])
    first = scale(single)
    gain = 5.0
    (first + scale(double)).backward()
    assert (single.grad, double.grad) == (3, 5)


@pytest.mark.parametrize("checkpoint", [None, 2])
@pytest.mark.parametrize("start", [1.0, 0.0])
@pytest.mark.parametrize("kind", ["number", "tensor"])
def test_an_array_stage_whose_outside_value_changed_is_refused(kind, start, checkpoint):
    wind = [2.0] if kind == "number" else torch.tensor([2.0])

    @dl.array_stage
    def blow(now, next, p):
        next.x = now.x * wind[0]

    x = leaf([[start]])
    end = rolled([blow], x, 4, checkpoint=checkpoint)
    close(torch.autograd.grad(end, x, retain_graph=True)[0], [[16]])
    wind[0] = 3.0
    with pytest.raises(RuntimeError, match=r"Stage blow uses a Python value .* Make it a parameter"):
        end.backward()


def test_an_array_stage_may_fill_a_cache():
    cache = {}

    @dl.array_stage
    def scale(now, next, p):
        if "factor" not in cache:
            cache["factor"] = torch.arange(2.0, 3.0)
        next.x = now.x * cache["factor"]

    x = leaf([[1.0]])
    rolled([scale], x, 4).backward()
    close(x.grad, [[16]])


@dl.stage
def blow(now, next, p, i):
    next.x[i] = blown(now.x[i])


def test_a_new_simulator_sees_a_globals_new_value(monkeypatch):
    for wind in (2.0, 5.0, 2.0):
        monkeypatch.setitem(globals(), "WIND", wind)
        assert rolled([blow.over(1)], torch.ones(1, 1)) == wind


def test_a_python_function_is_called_once_for_a_stage_and_its_adjoint():
    factors = iter([2.0, 3.0])

    def next_factor():
        return next(factors)

    @dl.stage
    def scale(now, next, p, i):
        next.x[i] = ti.static(next_factor()) * now.x[i]

    x = leaf([[1.0]])
    end = rolled([scale.over(1)], x)
    end.backward()
    assert (end.item(), x.grad.item()) == (2, 2)


SETTINGS = types.SimpleNamespace(air=types.SimpleNamespace(density=1.0))


def wind_force():
    return WIND * SETTINGS.air.density


def test_an_op_sees_what_a_python_function_reads(monkeypatch):
    def twice_the_force():
        return 2 * wind_force()

    @dl.op(outputs={"y": "x"})
    def push(x: Array, y: Array):
        for i in x:
            y[i] = ti.static(twice_the_force()) * x[i]

    assert push(torch.ones(1)) == 4
    monkeypatch.setitem(globals(), "WIND", 3.0)
    assert push(torch.ones(1)) == 6
    monkeypatch.setattr(SETTINGS.air, "density", 5.0)
    assert push(torch.ones(1)) == 30
