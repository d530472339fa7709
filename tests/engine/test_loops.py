"""Run-time loops, against torch."""

import functools
import logging

import pytest
import taichi as ti
import torch

import difflab as dl
from difflab.compiler.cpu import functions
from difflab.compiler.cpu.emission import loop_storage
from difflab.compiler.ir.nodes import loops_of, values_of
from tests.helpers import assert_matches, close, leaf

Array = ti.types.ndarray()
COUNT = 203  # elements, which fill no whole number of vectors
STEPS, SAMPLES, REACH = 10_000, 200, 0.2

# Each of these gives element i of a result, and the function after it gives the whole of that in torch.


@ti.func
def swing(x: ti.template(), u: ti.template(), i):
    angle, speed = x[i], 0.0
    for _ in range(STEPS):
        speed -= 0.001 * u[i] * ti.sin(angle)
        angle += 0.001 * speed
    return angle


def swing_in_torch(x, u):
    angle, speed = x, 0
    for _ in range(STEPS):
        speed = speed - 0.001 * u * angle.sin()
        angle = angle + 0.001 * speed
    return angle


@ti.func
def solve_kepler(x: ti.template(), u: ti.template(), i):
    anomaly, residual = 3.0, 1.0
    while ti.abs(residual) > 1e-4:
        residual = anomaly - u[i] * ti.sin(anomaly) - x[i]
        anomaly -= residual / (1 - u[i] * ti.cos(anomaly))
    return anomaly


def solve_kepler_in_torch(x, u):
    anomaly, is_going = torch.full_like(x, 3), torch.ones_like(x, dtype=torch.bool)
    while is_going.any():
        residual = anomaly - u * anomaly.sin() - x
        anomaly = torch.where(is_going, anomaly - residual / (1 - u * anomaly.cos()), anomaly)
        is_going = is_going & (residual.abs() > 1e-4)
    return anomaly


@ti.func
def march(x: ti.template(), u: ti.template(), i):
    light, clearness = 0.0, 1.0
    for sample in range(SAMPLES):
        cell = (i + sample) % COUNT
        opacity = 0.2 * x[cell] * x[i]
        light += clearness * opacity * u[cell]
        clearness *= 1 - opacity
        if clearness < 0.01:
            break
    return light


def march_in_torch(x, u):
    light, clearness = 0, torch.ones_like(x)
    for sample in range(SAMPLES):
        opacity = 0.2 * x.roll(-sample, -1) * x * (clearness >= 0.01)
        light = light + clearness * opacity * u.roll(-sample, -1)
        clearness = clearness * (1 - opacity)
    return light


@ti.func
def sum_neighbours(x: ti.template(), u: ti.template(), i):
    total = 0.0
    for j in range(COUNT):
        room = REACH**2 - (x[i] - x[j]) ** 2
        if j == i or room < 0:
            continue
        total += u[j] * room * ti.sqrt(room)
    return total


def sum_neighbours_in_torch(x, u):
    room = REACH**2 - (x[..., None] - x[..., None, :]) ** 2
    return (u[..., None, :] * room.clamp(min=0) ** 1.5 * (1 - torch.eye(COUNT))).sum(-1)


LOOPS = {
    "carried": (swing, swing_in_torch),
    "while": (solve_kepler, solve_kepler_in_torch),
    "break": (march, march_in_torch),
    "continue": (sum_neighbours, sum_neighbours_in_torch),
}


def kernel_of(element):
    def each(x: Array, u: Array, y: Array):
        for i in y:
            y[i] = element(x, u, i)

    return each


def in_op(element):
    return dl.op(outputs={"y": "x"})(kernel_of(element))


def on_tape(element):
    kernel = ti.kernel(kernel_of(element))

    def run(x, u):
        y = torch.zeros_like(x)
        with dl.Tape():
            kernel(x, u, y)
        return y

    return run


def in_stage(element):
    @dl.stage
    def each(now, next, p, i):
        next.x[i] = element(now.x, p.u, i)

    def run(x, u):
        zeros = x.new_zeros(COUNT)
        sim = dl.Simulator(state={"x": zeros}, parameters={"u": zeros}, stages=[each.over(COUNT)])
        start = sim.initial_state(x=x.view(-1, COUNT))
        return dl.rollout(sim, start, 1, parameters={"u": u.view(-1, COUNT)}).x[-1].view_as(x)

    return run


ROUTES = [in_stage, in_op, on_tape]


def inputs():
    return [leaf(0.05 + 0.9 * torch.rand(COUNT)) for _ in range(2)]


def inputs_of_five():
    """Which float32 holds exactly."""
    return (0.05 + 0.9 * torch.rand(2, 5, COUNT, generator=torch.Generator().manual_seed(0))).double()


def with_gradients(function, x, u):
    x, u = x.clone().requires_grad_(), u.clone().requires_grad_()
    y = function(x, u)
    return torch.stack([y, *torch.autograd.grad(y, (x, u), torch.arange(COUNT).to(y).cos().expand_as(y))]).detach()


@functools.cache
def from_torch(loop):
    return with_gradients(LOOPS[loop][1], *inputs_of_five())


def assert_is_torchs(loop, route, environments=0, dtype=torch.float64, tolerance=1e-10):
    found = with_gradients(route(LOOPS[loop][0]), *inputs_of_five()[:, environments].to(dtype))
    for ours, theirs in zip(found, from_torch(loop)[:, environments], strict=True):
        close(ours, theirs, tolerance)


def described(caplog):
    """How the forward code and the adjoint run."""
    return [message.partition(" has ")[2] for message in caplog.messages if " each has " in message]


@pytest.fixture
def emitted(compiles_afresh, monkeypatch):
    """For each function that is compiled, its code and the loops that have lanes."""
    found, emit_function = [], functions.emit_function

    def record(context, code):
        found.append((code, context.choices.in_lanes))
        return emit_function(context, code)

    monkeypatch.setattr(functions, "emit_function", record)
    return found


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_has_torchs_gradient_with_lanes_and_threads(loop, route, shared_by_threads, caplog):
    with shared_by_threads(), caplog.at_level(logging.DEBUG, "difflab"):
        assert_is_torchs(loop, route)
    assert described(caplog) == 2 * ["lanes across elements; and 3 threads across elements."]


@pytest.mark.parametrize("loop", LOOPS)
def test_environments_in_lanes_each_take_their_own_iterations(loop, caplog):
    with caplog.at_level(logging.DEBUG, "difflab"):
        assert_is_torchs(loop, in_stage, environments=slice(None))
    assert [text.partition(";")[0] for text in described(caplog)] == 2 * ["lanes across environments"]


@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_in_float32(loop):
    assert_is_torchs(loop, in_op, dtype=torch.float32, tolerance=1e-4)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("element", "stored"), [(sum_neighbours, []), (march, ["f64"]), (swing, ["f64"])])
def test_a_loop_stores_only_what_its_slopes_depend_on(element, stored, route, emitted):
    """Nothing of a sum, only the clearness of a ray, and only the angle of a pendulum."""
    route(element)(*inputs()).sum().backward()
    assert [push.type for code, _ in emitted for push in values_of(code, "push")] == stored


@pytest.mark.parametrize("route", ROUTES)
def test_a_loop_that_stores_too_much_raises_and_harms_nothing(route, compiles_afresh, monkeypatch):
    @ti.func
    def sines(x: ti.template(), u: ti.template(), i):
        value = x[i]
        for _ in range(int(u[i])):
            value = ti.sin(value)
        return value

    monkeypatch.setattr(loop_storage, "MOST_STACK_BYTES", 2**16)
    function, (x, u) = route(sines), inputs()
    result = function(x, u + 10_000)
    with pytest.raises(MemoryError, match=r"The gradient of a loop needs over 2 GB .* Split the loop"):
        result.sum().backward()
    assert_matches(lambda x: function(x, u.detach() + 2), lambda x: x.sin().sin(), x)


def test_a_loop_that_overwrites_what_it_reads_has_lanes_and_threads(shared_by_threads, caplog):
    @dl.op(outputs={"y": "x"})
    def each(x: Array, u: Array, y: Array):
        for i in y:
            while y[i] < 20:
                y[i] += x[i] + 0.1 * u[i] * y[i]

    def reference(x, u):
        y = torch.zeros_like(x)
        while (y < 20).any():
            y = torch.where(y < 20, y + x + 0.1 * u * y, y)
        return y

    with shared_by_threads(), caplog.at_level(logging.DEBUG, "difflab"):
        assert_matches(each, reference, *inputs())
    assert described(caplog) == 2 * ["lanes across elements; and 3 threads across elements."]


def test_sums_into_variables_have_lanes(emitted):
    @dl.op(outputs={"y": "x"})
    def normalise(x: Array, u: Array, y: Array):
        total = u[0]
        for i in x:
            if x[i] > 0.3:
                total += ti.exp(x[i])
        for i in x:
            y[i] = u[i] / total

    assert_matches(normalise, lambda x, u: u / (u[0] + (x.exp() * (x > 0.3)).sum()), *inputs())
    assert len(emitted) >= 2
    assert all(in_lanes == set(loops_of(code)) for code, in_lanes in emitted)


def test_a_sum_that_decides_something_keeps_the_order_of_its_terms():
    """In any other order, some of the small terms would add up to enough to count."""

    @dl.op(outputs={"y": "x"})
    def choose(x: Array, y: Array):
        total = 0.0
        for i in x:
            total += x[i]
        y[0] = 2 * x[0] if total > 1 else 3 * x[0]

    x = leaf([1, *COUNT * [1e-16]])
    y = choose(x)
    close(y[0], 3)
    close(torch.autograd.grad(y[0], x)[0][0], 3)


def test_lanes_pass_over_an_inner_loop_whose_length_varies(emitted):
    @dl.op(outputs={"y": "x"})
    def blur(x: Array, y: Array):
        for i in x:
            for j in range(ti.max(i - 2, 0), ti.min(i + 3, x.shape[0])):
                y[i] += x[j] ** 2

    band = (torch.arange(COUNT)[:, None] - torch.arange(COUNT)).abs() <= 2
    assert_matches(blur, lambda x: band.double() @ x**2, inputs()[0])
    assert len(emitted) >= 2
    assert all(in_lanes == set(loops_of(code)[:1]) for code, in_lanes in emitted)


def test_a_loop_in_a_branch_has_lanes(caplog):
    @dl.op(outputs={"y": "x"})
    def each(x: Array, y: Array):
        if x[0] > 0:
            for i in x:
                y[i] = x[i] ** 2

    with caplog.at_level(logging.DEBUG, "difflab"):
        assert_matches(each, torch.square, inputs()[0])
    assert [text.partition(";")[0] for text in described(caplog)] == 2 * ["lanes across elements"]


def test_a_long_loop_that_counts_down_is_worth_threads(threads, caplog):
    @dl.op(outputs={"y": "x"})
    def each(x: Array, y: Array):
        for i in range(x.shape[0] - 1, -1, -1):
            y[i] = ti.sin(x[i])

    threads(2)
    with caplog.at_level(logging.DEBUG, "difflab"):
        assert_matches(each, torch.sin, leaf(torch.rand(100_000)))
    assert described(caplog) == 2 * ["lanes across elements; and 2 threads across elements."]
