import pytest
import taichi as ti
import torch

import difflab as dl
from tests.helpers import assert_matches, close, leaf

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
    assert sum(node is not None for node, _ in x.grad_fn.next_functions) == 2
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


@ti.kernel
def pull(t: int, x: Array, force: Array):
    for i in range(force.shape[0] - 1):
        tension = ti.sin(x[t, i + 1] - x[t, i])
        force[i] += tension
        force[i + 1] -= tension


@ti.kernel
def push(t: int, x: Array, force: Array):
    for i in force:
        x[t + 1, i] = x[t, i] + 0.05 * ti.tanh(force[i])


@ti.kernel
def clear(force: Array):
    for i in force:
        force[i] = 0


@pytest.mark.parametrize(
    "clearing",
    [clear, torch.Tensor.zero_, lambda force: force.data.fill_(0), lambda force: force.__setitem__(slice(None), 0)],
    ids=["kernel", "zero_", "data", "index"],
)
def test_a_force_buffer_is_used_again_at_each_step(device, clearing):
    def ours(start):
        x, force = torch.cat([start[None], start.new_zeros(200, 8)]), start.new_zeros(8)
        with dl.Tape():
            for t in range(200):
                clearing(force)
                pull(t, x, force)
                push(t, x, force)
        return x[-1]

    def reference(x):
        for _ in range(200):
            x = x + 0.05 * torch.nn.functional.pad(x.diff().sin(), (1, 1)).diff().tanh()
        return x

    assert_matches(ours, reference, leaf(torch.rand(8), device))


@ti.kernel
def swing_in_a_ring(t: int, x: Array):
    for i in range(x.shape[1]):
        x[(t + 1) % 2, i] = x[t % 2, i] + 0.01 * ti.sin(x[t % 2, i])


@ti.kernel
def swing_in_place(t: int, x: Array):
    for i in range(x.shape[1]):
        x[0, i] += 0.01 * ti.sin(x[0, i])


@pytest.mark.parametrize("kernel", [swing_in_a_ring, swing_in_place], ids=["ring", "in place"])
def test_a_state_without_a_history(device, kernel):
    def ours(start):
        x = torch.stack([start, 0 * start])
        with dl.Tape():
            for t in range(200):
                kernel(t, x)
        return x[0]

    def reference(x):
        for _ in range(200):
            x = x + 0.01 * x.sin()
        return x

    assert_matches(ours, reference, leaf(torch.rand(5), device))


def test_backward_repeats_and_leaves_overwritten_buffers_as_the_tape_did():
    x, y, z = leaf([1.1]), torch.zeros(1, dtype=torch.float64), torch.zeros(1, dtype=torch.float64)
    with dl.Tape():
        cube(x, y)
        cube(y, z)
        cube(z, y)
    for _ in range(2):
        close(torch.autograd.grad(y, x, retain_graph=True)[0], 27 * x**26)
        close(y, x**27)


def test_a_history_is_not_copied():
    start, saved = leaf(torch.rand(50)), {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        x = taped(start, leaf([0.7]))
    assert x.nbytes <= sum(saved.values()) < 1.2 * x.nbytes


def test_an_op_and_a_kernel_under_no_grad_inside_a_tape(device):
    @dl.op(outputs={"y": "x"})
    def sine(x: Array, y: Array):
        for i in x:
            y[i] = ti.sin(x[i])

    def ours(x):
        y, z, w = torch.zeros_like(x), torch.zeros_like(x), torch.zeros_like(x)
        with dl.Tape():
            cube(x, y)
            cube(x, z)
            with torch.no_grad():
                cube(y, z)
            cube(sine(y), w)
        return y + z + w

    assert_matches(ours, lambda x: x**3 + x.detach() ** 9 + (x**3).sin() ** 3, leaf([0.7, 1.1], device))


def test_a_tape_without_gradients_runs_anything():
    @ti.kernel
    def count_up(x: Array, y: Array):
        for i in x:
            while y[i] < 10:
                y[i] += x[i]

    for mode in (torch.enable_grad, torch.inference_mode):
        with mode():
            x, y = torch.tensor([3.0]), torch.zeros(1)
            with dl.Tape():
                count_up(x, y)
                cube(y, y)
                y += 1
        assert y == 1729


def test_a_kernel_that_overwrites_after_the_tape_is_noticed():
    x, y, z = leaf([2.0]), torch.zeros(1, dtype=torch.float64), torch.zeros(1, dtype=torch.float64)
    with dl.Tape():
        cube(x, y)
        cube(y, z)
    clear(y.detach())
    with pytest.raises(RuntimeError, match="has been changed since"):
        z.backward()


def test_a_tensor_may_be_passed_twice():
    x, y = leaf([2.0]), torch.zeros(1, dtype=torch.float64)
    with dl.Tape():
        cube(x, y)
        cube(y, y)
    y.backward()
    close(y, [2**9])
    close(x.grad, [9 * 2**8])


def into_a_leaf(x, y):
    cube(y, x)


def torch_in_between(x, y):
    cube(x, y)
    y.sum()


def edited(x, y):
    cube(x, y)
    y.mul_(2)


def nested(x, y):
    with dl.Tape():
        pass


@pytest.mark.parametrize(
    ("body", "message"),
    [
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
