import pytest
import taichi as ti
import torch

import difflab as dl
from tests.helpers import close, leaf

Array = ti.types.ndarray()


@ti.kernel
def grow(t: int, x: Array, rate: Array):
    for i in range(x.shape[1]):
        x[t + 1, i] = x[t, i] + 0.01 * rate[0] * ti.sin(x[t, i])


@ti.kernel
def cube(x: Array, y: Array):
    for i in x:
        y[i] = x[i] ** 3


def taped(start, rate, steps=300):
    x = start.new_zeros(steps + 1, len(start))
    x[0] = start
    with dl.Tape():
        for t in range(steps):
            grow(t, x, rate)
    return x


def test_a_time_loop_matches_torch_and_is_one_node(device):
    start, rate = leaf([0.3, 1.0], device), leaf([0.7], device)
    expected = start
    for _ in range(300):
        expected = expected + 0.01 * rate * expected.sin()
    x = taped(start, rate)
    assert len(x.grad_fn.next_functions) == 2
    close(x[-1], expected)
    theirs = torch.autograd.grad(expected.square().sum(), [start, rate])
    for _ in range(2):
        for ours, right in zip(
            torch.autograd.grad(x[-1].square().sum(), [start, rate], retain_graph=True), theirs, strict=True
        ):
            close(ours, right)
    dl.gradcheck(taped, start, rate, steps=30)


def test_slices_share_their_tensors_gradient(device):
    start = leaf([1.1, 0.9], device)
    x = torch.cat([start[None], start.new_zeros(2, 2)])
    with dl.Tape():
        cube(x[0], x[1])
        cube(x[1], x[2])
    x[2].sum().backward()
    close(start.grad, 9 * start**8)


def test_a_launch_may_bring_its_own_adjoint():
    def halved(x: Array, y: Array, x_gradient: Array, y_gradient: Array):
        for i in x:
            x_gradient[i] += y_gradient[i] / 2

    x, y = leaf([2.0]), torch.zeros(1, dtype=torch.float64)
    with dl.Tape() as tape:
        tape.launch(cube, x, y, adjoint=halved)
    y.backward()
    close(x.grad, [0.5])


def same_tensor(x, y):
    cube(y, y)


def overwritten(x, y):
    z = torch.zeros_like(y)
    cube(x, y)
    cube(y, z)
    cube(z, y)


def into_a_leaf(x, y):
    cube(y, x)


def torch_in_between(x, y):
    cube(x, y)
    y.sum()


def edited(x, y):
    cube(x, y)
    y.zero_()


def nested(x, y):
    with dl.Tape():
        pass


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (same_tensor, "also passed as"),
        (overwritten, "time axis"),
        (into_a_leaf, "a leaf"),
        (torch_in_between, "after the `with` block"),
        (edited, "edits a tensor"),
        (nested, "do not nest"),
    ],
)
def test_what_would_lose_a_gradient_is_refused(body, message):
    with pytest.raises((ValueError, RuntimeError), match=message), dl.Tape():
        body(leaf([2.0]), torch.zeros(1, dtype=torch.float64))


def test_an_input_edited_before_backward_raises():
    rate = leaf([0.7]) * 1
    x = taped(leaf([0.3]), rate, steps=3)
    rate += 1
    with pytest.raises(RuntimeError, match="inplace"):
        x.sum().backward()
