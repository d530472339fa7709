"""Code that overwrites what it read, or whose elements meet, has the gradient of its plain reading."""

import itertools

import pytest
import taichi as ti
import torch

import difflab as dl
from difflab.runtime.kernels.kernel import Kernel
from tests.helpers import assert_matches, leaf

Array = ti.types.ndarray()
Points = ti.types.ndarray(dtype=ti.types.vector(), ndim=1)
N = 200


def start(device="cpu", size=N):
    return leaf(0.2 + 0.7 * torch.rand(size), device)


def scanned(step, x):
    return torch.stack(list(itertools.accumulate(x, step)))


@ti.func
def get(array: ti.template(), i):
    return array[i]


def overwrites(x: Array, y: Array):
    for i in x:
        y[i] = x[i] * x[i]
        y[i] = ti.sin(get(y, i))


def recurs(x: Array, y: Array):
    for i in x:
        y[i] = ti.sin(y[i - 1]) + x[i] if i > 0 else x[i]


def asks_for_one_thread(x: Array, y: Array):
    ti.loop_config(serialize=True)
    for i in range(x.shape[0]):
        y[i] = x[i]
        if i > 0:
            y[i] += ti.sin(y[i - 1])


def fetches_a_sum(x: Array, y: Array):
    for i in range(1, x.shape[0]):
        y[i] = ti.atomic_add(y[0], x[i]) ** 2


def assigns_twice(x: Array, y: Array):
    for i in x:
        y[i // 2] = x[i] ** 2


def smooths_in_place(x: Array, y: Array):
    n = x.shape[0]
    for i in x:
        y[i] = x[i]
    for i in range(1, n):
        y[i] = y[i] * ti.cos(y[i - 1])


def reads_beside_its_loop(x: Array, y: Array):
    first = x[0]
    for i in x:
        y[i] = first * x[i]


@pytest.mark.parametrize(
    ("kernel", "reference"),
    [
        (overwrites, lambda x: (x * x).sin()),
        (recurs, lambda x: scanned(lambda last, new: last.sin() + new, x)),
        (asks_for_one_thread, lambda x: scanned(lambda last, new: last.sin() + new, x)),
        (fetches_a_sum, lambda x: torch.cat([x[1:].sum()[None], (x[1:].cumsum(0) - x[1:]) ** 2])),
        (assigns_twice, lambda x: torch.cat([x[1::2] ** 2, x.new_zeros(N // 2)])),
        (smooths_in_place, lambda x: scanned(lambda last, new: new * last.cos(), x)),
        (reads_beside_its_loop, lambda x: x[0] * x),
    ],
    ids=lambda value: value.__name__.strip("<>"),
)
def test_an_op(device, kernel, reference):
    assert_matches(dl.op(outputs={"y": "x"})(kernel), reference, start(device))


def test_two_outputs_that_take_turns(device):
    @dl.op(outputs={"a": "x", "b": "x"})
    def ping_pong(x: Array, a: Array, b: Array):
        n = x.shape[0]
        for i in x:
            a[i] = x[i]
        for _ in ti.static(range(2)):
            for i in x:
                b[i] = a[(i + 1) % n] * a[(i - 1) % n]
            for i in x:
                a[i] = b[(i + 1) % n] + b[(i - 1) % n]

    def twice(a):
        for _ in range(2):
            b = a.roll(1) * a.roll(-1)
            a = b.roll(1) + b.roll(-1)
        return a

    assert_matches(lambda x: ping_pong(x)[0], twice, start(device))


def test_vectors_normalised_in_place(device):
    @dl.op(outputs={"y": "x"})
    def directions(x: Points, y: Points):
        for i in x:
            y[i] = x[i] + 1
        for i in x:
            y[i] = y[i] / y[i].norm()

    assert_matches(directions, lambda x: torch.nn.functional.normalize(x + 1), start(device, (N, 3)))


def test_a_scatter_is_judged_by_the_indices_of_each_call(device):
    @dl.op(outputs={"y": "x"})
    def scatter(x: Array, places: Array, y: Array):
        for i in x:
            y[places[i]] = x[i] ** 3

    def reference(x, places):
        last = {int(place): value for place, value in zip(places, x**3, strict=True)}
        return torch.stack([last.get(place, 0 * x[0]) for place in range(N)])

    for places in (torch.randperm(N), torch.randint(N // 4, (N,))):
        assert_matches(scatter, reference, start(device), places.to(device, torch.int32))


def stencil(x: Array, y: Array):
    for i, j in ti.ndrange((1, x.shape[0] - 1), x.shape[1]):
        y[i, j] = x[i - 1, j] + x[i + 1, j]


def flattened(x: Array, y: Array):
    for k in range(x.shape[0] * x.shape[1]):
        y[k // x.shape[1], k % x.shape[1]] = 1.0


def interleaved(x: Array, y: Array):
    for i in range(x.shape[0] // 2):
        y[2 * i, 0] = x[i, 0]
        y[2 * i + 1, 0] = y[2 * i, 0] ** 2


def summed(x: Array, y: Array):
    for i, j in x:
        y[int(x[i, j]), 0] += x[i, j]


def grouped(x: Array, y: Array):
    for index in ti.grouped(x):
        y[index] = x[index]


@pytest.mark.parametrize("kernel", [stencil, flattened, interleaved, summed, grouped])
def test_plain_kernels_are_proved_and_keep_their_threads(kernel):
    launch = Kernel(kernel).bind(torch.zeros(4096, 5), torch.zeros(4096, 5))
    assert launch.plan.analysis.is_parallel
    assert not launch.plan.replayed


def rolled(stages, x, steps, executor="fused", **keywords):
    sim = dl.Simulator(state={"x": x[0].detach()}, stages=stages, device=x.device, **keywords)
    return dl.rollout(sim, sim.initial_state(x=x), steps, executor=executor, checkpoint=7).x[-1]


def repeated(step, steps):
    def run(x):
        for _ in range(steps):
            x = step(x)
        return x

    return run


@dl.stage
def copy(now, next, p, i):
    next.x[i] = now.x[i]


@dl.stage
def square(now, next, p, i):
    next.x[i] = now.x[i] ** 2


@pytest.mark.parametrize("executor", ["fused", "stepped"])
def test_a_gauss_seidel_sweep(device, executor):
    @dl.stage
    def project(now, next, p, i):
        error = 0.1 * ti.sin(next.x[i + 1] - next.x[i]) ** 3
        next.x[i] += error
        next.x[i + 1] -= error

    def step(x):
        x = list(x.T)
        for i in 2 * list(range(7)):
            error = 0.1 * (x[i + 1] - x[i]).sin() ** 3
            x[i], x[i + 1] = x[i] + error, x[i + 1] - error
        return torch.stack(x, 1)

    stages = [copy.over(8), *2 * [project.over(7, in_order=True)]]
    assert_matches(lambda x: rolled(stages, x, 60, executor), repeated(step, 60), start(device, (3, 8)))


@pytest.mark.parametrize("executor", ["fused", "stepped"])
def test_two_elements_that_write_one_place(device, executor):
    @dl.stage
    def pull(now, next, p, i):
        force = 0.1 * ti.sin(now.x[i + 1] - now.x[i])
        now.force[i] += force
        now.force[i + 1] = -force

    @dl.stage
    def advance(now, next, p, i):
        next.x[i] = now.x[i] + now.force[i]

    def step(x):
        return x + torch.nn.functional.pad(0.1 * x.diff().sin(), (1, 1)).diff()

    stages = [pull.over(7), advance.over(8)]
    ours = lambda x: rolled(stages, x, 60, executor, scratch={"force": 8})  # noqa: E731
    assert_matches(ours, repeated(step, 60), start(device, (3, 8)))


def test_a_later_stage_may_overwrite_what_an_earlier_one_read():
    @dl.stage
    def bend(now, next, p, i):
        next.x[i] = next.x[i] + 0.01 * ti.sin(next.x[i])

    @dl.stage
    def pin(now, next, p):
        next.x[0] = 0.5

    def step(x):
        return torch.cat([torch.full_like(x[:, :1], 0.5), (x + 0.01 * x.sin())[:, 1:]], 1)

    assert_matches(lambda x: rolled([copy.over(4), bend.over(4), pin], x, 60), repeated(step, 60), start(size=(2, 4)))


@dl.bookkeeping
def pin_by_bookkeeping(now, next, p):
    next.x[0] = 0.0


def test_bookkeeping_that_assigns_over_a_gradient_is_refused_only_when_one_is_asked_for():
    x = leaf([[2, 3]])
    end = rolled([square.over(2), pin_by_bookkeeping], x, 1)
    assert end.tolist() == [[0, 9]]
    with pytest.raises(ValueError, match=r"test_order.py, line \d+: `next.x\[0\] = 0.0` .* Make it a @dl.stage"):
        end.sum().backward()


def test_bookkeeping_may_assign_the_elements_that_no_stage_wrote():
    @dl.stage
    def square_free(now, next, p, i):
        if p.is_free[i]:
            next.x[i] = now.x[i] ** 2

    is_free, stages = torch.tensor([0, 1, 1]), [square_free.over(3), pin_by_bookkeeping]
    ours = lambda x: rolled(stages, x, 1, parameters={"is_free": is_free})  # noqa: E731
    assert_matches(ours, lambda x: is_free * x * x, start(size=(2, 3)))


def test_a_written_adjoint_whose_input_is_overwritten_is_refused():
    def adjoint(now, next, p, i, grad):
        grad.now.half[i] += 2 * now.half[i] * grad.next.x[i]

    @dl.stage
    def halve(now, next, p, i):
        now.half[i] = now.x[i] / 2

    @dl.stage(adjoint=adjoint)
    def square_half(now, next, p, i):
        next.x[i] = now.half[i] ** 2

    @dl.stage
    def clear(now, next, p, i):
        now.half[i] = 0

    stages = [stage.over(2) for stage in (halve, square_half, clear)]
    assert rolled(stages, torch.tensor([[2.0, 4.0]]), 1, scratch={"half": 2}).tolist() == [[1, 4]]
    with pytest.raises(ValueError, match=r"`now.half\[i\] = 0` writes now.half, which stage square_half has read"):
        rolled(stages, leaf([[2, 4]]), 1, scratch={"half": 2}).sum().backward()
