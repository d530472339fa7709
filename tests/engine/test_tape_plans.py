"""Launches that share a plan, whatever their time and addresses, still get each its own right gradient."""

import pytest
import taichi as ti
import torch
from torch.utils.checkpoint import checkpoint

import difflab as dl
from difflab.runtime.kernels import checksum
from difflab.runtime.kernels.kernel import Kernel
from tests.helpers import assert_matches, close, defined, leaf

Array = ti.types.ndarray()
SIZE, GAIN = 6, 2.0


def kernel_with(target, source, condition="True"):
    text = f"""
def step(t: int, k: int, x: Array):
    for i in range({SIZE}):
        if {condition}:
            x[{target}] = ti.sin(x[{source}]) + 0.5 * x[{source}]
"""
    return defined(text, Array=Array)["step"]


@pytest.mark.parametrize(
    ("target", "source", "condition"),
    [
        ("t, i", "t - 1, i", "t > 0"),
        ("t + 1, i", "t, i", "t < 5"),
        ("i, t", "i, t - 1", "t > 0"),
        ("5 - t, i", "6 - t, i", "t > 0"),
        ("2 * t, i", "2 * t + 1, i", "t < 3"),
        ("t, i", "2, 5 - i", "True"),
        ("t % 3, i", "(t + 1) % 2, 5 - i", "True"),
        ("t, (t + i) % 4", "t, i", "True"),
        ("t // 2, i", "t // 3, 5 - i", "True"),
        ("t, k", "t, k + 1", "i == 0"),
        ("t + k, i", "t + k - 1, i", "0 < t + k < 6"),
        ("t + i, 0", "t + i - 1, 0", "0 < t + i < 6"),
    ],
)
def test_each_time_has_its_own_reads_and_writes(target, source, condition):
    kernel = kernel_with(target, source, condition)
    times = [(t, k) for k in range(2) for t in (2, 0, 5, 1, 3, 4, 3, 1)]

    def ours(start):
        x = start.clone()
        with dl.Tape() as tape:
            for t, k in times:
                tape.launch(kernel, t, k, x)
        return x

    def reference(start):
        x = start.clone()
        for names in ({"t": t, "k": k, "i": i} for t, k in times for i in range(SIZE)):
            if eval(condition, names):
                value = x[eval(source, names)].clone()
                x[eval(target, names)] = value.sin() + 0.5 * value
        return x

    assert_matches(ours, reference, leaf(torch.rand(SIZE, SIZE)))


@pytest.mark.parametrize(
    ("target", "source", "count"), [("t + 1, i", "t, i", 1), ("(t + 1) % 2, i", "t % 2, i", 2), ("t, i", "0, i", 20)]
)
def test_times_share_a_plan_where_that_is_proved(target, source, count):
    kernel, x = Kernel(kernel_with(target, source)), torch.zeros(21, SIZE)
    assert len({kernel.bind(t, -t, x).plan for t in range(20)}) == count


@ti.kernel
def blend(a: Array, b: Array, y: Array):
    for i in y:
        y[i] = ti.sin(a[i]) * b[i]


def blend_adjoint(a: Array, b: Array, y: Array, a_gradient: Array, b_gradient: Array, y_gradient: Array):
    for i in y:
        a_gradient[i] += ti.cos(a[i]) * b[i] * y_gradient[i]
        b_gradient[i] += ti.sin(a[i]) * y_gradient[i]


@pytest.mark.parametrize("adjoint", [None, blend_adjoint], ids=["generated", "written"])
@pytest.mark.parametrize("is_checkpointed", [False, True], ids=["plain", "checkpointed"])
def test_slices_that_overlap_in_changing_ways(adjoint, is_checkpointed):
    starts = [(0, 20), (0, 0), (1, 0), (0, 3), (20, 0), (7, 7), (8, 9), (0, 3)]

    def taped(x):
        y, constant = x.new_zeros(3, 20), x.new_full((20,), 0.5)
        with dl.Tape() as tape:
            for number, (first, second) in enumerate(starts):
                tape.launch(blend, x[first : first + 20], x[second : second + 20], y[number % 2], adjoint=adjoint)
                tape.launch(blend, y[0], y[1] if number else constant, y[2], adjoint=adjoint)
                add(y[2], x[40:])
        return x[40:] + y[2]

    def ours(x):
        return checkpoint(lambda x: taped(x.clone()), x, use_reentrant=False) if is_checkpointed else taped(x.clone())

    def reference(x):
        y, total = [x.new_zeros(20), x.new_zeros(20)], x[40:]
        for number, (first, second) in enumerate(starts):
            y[number % 2] = x[first : first + 20].sin() * x[second : second + 20]
            last = y[0].sin() * (y[1] if number else 0.5)
            total = total + last
        return total + last

    assert_matches(ours, reference, leaf(torch.rand(60)))


@ti.kernel
def add(x: Array, y: Array):
    for i in y:
        y[i] += x[i]


@ti.kernel
def scatter(places: Array, x: Array, y: Array):
    for i in places:
        y[places[i]] = ti.sin(x[places[i]] + y[places[i]])


@ti.kernel
def rotate(places: Array, size: int):
    for i in places:
        places[i] = (places[i] + 37) % size


@pytest.mark.parametrize(("count", "size"), [(20, 50), (100, 300), (100, 9000)])
@pytest.mark.parametrize("by_torch", [False, True], ids=["kernel", "copy_"])
def test_an_index_array_and_its_buffers_are_used_again(count, size, by_torch):
    first = torch.randperm(size)[:count].int()

    def ours(start):
        a, b, places = start.clone(), start.flip(0), first.clone()
        with dl.Tape():
            for _ in range(6):
                scatter(places, a, b)
                scatter(places, b, a)
                places.copy_((places + 37) % size) if by_torch else rotate(places, size)
        return a + 2 * b

    def reference(start):
        a, b, places = start, start.flip(0), first.long()
        for _ in range(6):
            b = b.index_put([places], (a + b)[places].sin())
            a = a.index_put([places], (a + b)[places].sin())
            places = (places + 37) % size
        return a + 2 * b

    assert_matches(ours, reference, leaf(torch.rand(size)))


@ti.kernel
def drift(t: int, x: Array, rate: Array):
    x[t + 1] = x[t] + 0.1 * rate[0]


def drift_adjoint(t: int, x: Array, rate: Array, x_gradient: Array, rate_gradient: Array):
    x_gradient[t] += x_gradient[t + 1]
    rate_gradient[0] += 0.1 * x_gradient[t + 1]


@pytest.mark.parametrize("form", ["read only", "written on the tape", "written adjoint"])
def test_a_float32_gradient_with_a_term_from_each_of_many_launches(form):
    steps, rate = 30_000, torch.ones(1, requires_grad=True)
    x, copy = torch.zeros(steps + 1), torch.zeros(1)
    with dl.Tape() as tape:
        add(rate, copy)
        for t in range(steps):
            given = copy if form == "written on the tape" else rate
            tape.launch(drift, t, x, given, adjoint=drift_adjoint if form == "written adjoint" else None)
    x[-1].backward()
    close(rate.grad, [0.1 * steps], 1e-6)  # a sum in float32 is off by 2e-4


def test_a_global_that_changes_between_launches(monkeypatch):
    @ti.kernel
    def amplify(t: int, x: Array):
        x[t + 1] = GAIN * x[t]

    start = leaf([1, 0, 0, 0, 0])
    x = start.clone()
    with dl.Tape():
        for t, gain in enumerate([2.0, 2.0, 3.0, 2.0]):
            monkeypatch.setitem(globals(), "GAIN", gain)
            amplify(t, x)
    x[-1].backward()
    assert x[-1] == start.grad[0] == 24


def test_a_time_past_the_end_is_reported_with_its_line():
    x, rate = torch.zeros(4, dtype=torch.float64), leaf([1])
    with dl.Tape():
        drift(2, x, rate)
        with pytest.raises(IndexError, match=r"test_tape_plans.py, line \d+: `x\[t \+ 1\]"):
            drift(3, x, rate)
        with pytest.raises(ValueError, match=r"'t' of kernel drift .* Use ti.i64"):
            drift(2**31, x, rate)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("is_time_first", [True, False])
@pytest.mark.parametrize("is_hashed_by_kernel", [True, False])
def test_only_a_change_to_what_was_read_is_refused(is_time_first, is_hashed_by_kernel, dtype, monkeypatch):
    monkeypatch.setattr(checksum, "_SMALLEST_FOR_KERNEL", 0 if is_hashed_by_kernel else 1000)
    kernel = kernel_with("t + 1, i", "t, i") if is_time_first else kernel_with("i, t + 1", "i, t")
    start = torch.rand(SIZE, SIZE, dtype=dtype, requires_grad=True)
    x = start.clone()
    with dl.Tape() as tape:
        for t in range(3):
            tape.launch(kernel, t, 0, x)
    loss, by_time = x.sum(), x.data if is_time_first else x.data.T
    (expected,) = torch.autograd.grad(loss, start, retain_graph=True)
    by_time[3:] = 7
    close(torch.autograd.grad(loss, start, retain_graph=True)[0], expected)
    by_time[2, :2] *= -1
    with pytest.raises(RuntimeError, match="has been changed since"):
        loss.backward()


@ti.kernel
def jostle(t: int, x: Array):
    for i in range(x.shape[1]):
        x[t + 1, i] = ti.sin(x[t, i]) * (0.5 + ti.random())


def test_random_numbers_are_new_at_each_launch_and_the_same_in_its_adjoint():
    def taped(start):
        x = torch.cat([start[None], start.new_zeros(4, len(start))])
        with dl.Tape():
            for t in range(4):
                jostle(t, x)
        return x

    @dl.op(outputs={"y": "x"})
    def noisy(x: Array, y: Array):
        for i in x:
            y[i] = ti.sin(x[i]) * ti.randn()

    x = taped(leaf([1, 1, 1])).detach()
    assert len((x[1:] / x[:-1].sin()).round(decimals=9).unique()) == 12
    dl.gradcheck(taped, torch.rand(20))
    dl.gradcheck(noisy, torch.rand(20))


def test_gradcheck_names_a_wrong_adjoint_of_a_kernel_with_random_numbers():
    def without_noise(t: int, x: Array, x_gradient: Array):
        for i in range(x.shape[1]):
            x_gradient[t, i] += ti.cos(x[t, i]) * x_gradient[t + 1, i]

    def taped(start):
        x = torch.stack([start, 0 * start])
        with dl.Tape() as tape:
            tape.launch(jostle, 0, x, adjoint=without_noise)
        return x

    with pytest.raises(dl.GradientError, match="The adjoint of kernel 'jostle' is wrong for x"):
        dl.gradcheck(taped, torch.rand(5))


def test_empty_tensors_and_slices():
    x = leaf([1, 2])
    y, nothing = torch.zeros_like(x), x.new_zeros(0)
    with dl.Tape():
        for count in (0, 2, 0):
            add(x[:count], y[:count])
        add(x, nothing)
    y.sum().backward()
    close(x.grad, [1, 1])
