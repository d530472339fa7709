import gc
import inspect

import pytest
import taichi as ti
import torch
from hypothesis import given
from hypothesis import strategies as st

import difflab as dl
from difflab.torch_ops import bridge, library
from tests.helpers import assert_matches, close, leaf

Array = ti.types.ndarray()
Points = ti.types.ndarray(dtype=ti.types.vector(), ndim=1)


@dl.op(outputs={"y": "x"})
def square(x: Array, y: Array):
    for i in x:
        y[i] = x[i] * x[i]


@dl.op(outputs={"distance": lambda points: (1,)})
def separation(points: Points, distance: Array):
    for i in distance:
        distance[i] = dl.norm(points[0] - points[1])


@dl.op(outputs={"two": lambda x: (1,), "three": lambda x: (1,), "clamped": lambda x: (1,)})
def extremes(x: Array, two: Array, three: Array, clamped: Array):
    for i in two:
        two[i] = dl.minimum(x[0], x[1])
        three[i] = dl.maximum(ti.Vector([x[0], x[1], x[2]])) + 10 * dl.minimum(x[0], x[1], x[2])
        clamped[i] = dl.clamp(x[0], x[1], x[2])


@pytest.mark.parametrize("form", ["leaf", "non-leaf", "transposed"])
def test_the_distance_between_two_points(device, form):
    points = leaf([[0, 0, 0], [1, 1, 1]], device)
    given = {"leaf": points, "non-leaf": points * 1, "transposed": points.T.contiguous().T}[form]
    separation(given).backward()
    close(points.grad, [[-(3**-0.5)] * 3, [3**-0.5] * 3])


def test_an_expanded_input(device):
    ends = leaf([[0], [1]], device)
    separation(ends.expand(2, 3)).backward()
    close(ends.grad, [[-(3**0.5)], [3**0.5]])


def test_the_norm_has_gradient_zero_at_the_origin(device):
    points = leaf(torch.ones(2, 3), device)
    separation(points).backward()
    assert not points.grad.any()


def test_backward_repeats_and_leaves_its_seed_alone(device):
    x = leaf([1, 2, 3], device)
    y, seed = square(x), torch.ones_like(x)
    for _ in range(4):
        close(torch.autograd.grad(y, x, seed, retain_graph=True)[0], [2, 4, 6])
    assert (seed == 1).all()


def test_a_forward_launch_touches_no_grad():
    x = leaf([1, 2, 3])
    with torch.inference_mode():
        close(square(x), [1, 4, 9])
    square(x)
    assert x.grad is None


def test_an_input_edited_before_backward_raises():
    x = leaf([1, 2, 3]) * 1
    y = square(x)
    x += 1
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


@given(st.lists(st.sampled_from([-1.0, 0.0, 2.5]), min_size=3, max_size=3))
def test_ties_share_the_gradient_as_in_torch(values):
    x = leaf(values)
    expected = (torch.minimum(x[0], x[1]), x.amax() + 10 * x.amin(), torch.minimum(torch.maximum(x[0], x[1]), x[2]))
    for ours, theirs in zip(extremes(x), expected, strict=True):
        close(ours[0], theirs)
        close(torch.autograd.grad(ours, x, retain_graph=True)[0], torch.autograd.grad(theirs, x)[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_literals_and_float_arguments_take_the_tensors_precision(device, dtype):
    @dl.op(outputs={"y": "x"})
    def affine(x: Array, scale: float, y: Array):
        for i in x:
            y[i] = scale * x[i] + 0.1

    x = torch.ones(2, dtype=dtype, device=device)
    close(affine(x, 0.7), 0.7 * x + 0.1, 2 * torch.finfo(dtype).eps)


def looped(x: Array, y: Array):
    for i in x:
        value = x[i]
        for j in range(3):
            y[i] += value * value * 10**j


def waits(x: Array, y: Array):
    for i in x:
        while y[i] < x[i]:
            y[i] += x[i]


def reduces(x: Array, y: Array):
    for i in x:
        ti.atomic_max(y[0], x[i])


def edits_its_input(x: Array, y: Array):
    for i in y:
        x[i] = 0


def stands_beside(x: Array, y: Array):
    y[0] = x[0]
    for i in x:
        y[i] += x[i]


def test_a_kernel_that_writes_to_its_input_is_refused():
    with pytest.raises(ValueError, match="writes to its input 'x'"):
        dl.op(outputs={"y": "x"})(edits_its_input)(leaf([1, 1]))


@pytest.mark.parametrize(
    ("kernel", "reference"),
    [
        (looped, lambda x: 111 * x * x),
        (waits, lambda x: x),
        (reduces, lambda x: torch.nn.functional.pad(x.amax()[None], (0, 2))),
        (stands_beside, lambda x: x * x.new_tensor([2, 1, 1])),
    ],
)
def test_a_kernel_that_taichi_cannot_differentiate_has_its_gradient(kernel, reference):
    assert_matches(dl.op(outputs={"y": "x"})(kernel), reference, leaf([2, 5, 3]))


def test_a_written_adjoint_is_used(device):
    def adjoint(x: Array, y: Array, x_gradient: Array, y_gradient: Array):
        for i in x:
            x_gradient[i] += 7 * x[i] * y_gradient[i]

    x = leaf([1], device)
    dl.op(outputs={"y": "x"}, adjoint=adjoint)(looped)(x).backward()
    close(x.grad, [7])


def test_loops_one_after_another_are_reversed():
    @dl.op(outputs={"y": "x", "z": "x"})
    def twice(x: Array, y: Array, z: Array):
        for i in x:
            y[i] = ti.sin(x[i])
        for i in x:
            z[i] = y[i] * y[x.shape[0] - 1 - i]

    dl.gradcheck(twice, torch.randn(5))


@pytest.mark.parametrize("position", [1e9, -1.0, torch.nan, torch.inf])
def test_a_wild_index_raises_instead_of_crashing(device, position):
    @dl.op(outputs={"y": "x"})
    def scatter(x: Array, y: Array):
        for i in x:
            y[int(x[i])] += x[i]

    with pytest.raises(IndexError, match="'y' out of range"):
        scatter(torch.tensor([0.0, position], device=device))


@pytest.mark.parametrize(("value", "message"), [(torch.ones(2).half(), "float32"), ([1.0], "torch tensor")])
def test_wrong_types_are_refused(value, message):
    with pytest.raises(TypeError, match=message):
        square(value)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_an_op_that_is_gone_is_forgotten(is_compiled):
    def use():
        function = dl.op(outputs={"y": "x"})(inspect.unwrap(square))
        x = leaf([3])
        y = (torch.compile(function, fullgraph=True, backend="aot_eager") if is_compiled else function)(x)
        del function
        torch.compiler.reset()
        gc.collect()
        y.backward()
        close(x.grad, [6])

    before = set(library._operations)
    use()
    gc.collect()
    gc.collect()  # the first frees the graph's storage, which the collector cannot see into
    assert set(library._operations) <= before


def test_the_library_op_is_well_formed(device):
    with bridge.logged_calls() as calls:
        square(leaf([1, 2, 3], device))
    ((operation, call),) = calls
    torch.library.opcheck(
        torch.ops.difflab.forward.default, (library.handle(operation), call.inputs, call.integers, [])
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_local_that_changes_in_many_branches_has_its_gradient(dtype, device):
    @dl.op(outputs={"y": "x"})
    def folded(x: ti.types.ndarray(), y: ti.types.ndarray()):
        for i in x:
            v = ti.Vector([x[i], 0.5])
            for k in ti.static(range(20)):
                if x[i] > k / 40:
                    v.x = ti.sin(v.x + v.y)
                    v[1] += 0.1 * ti.cos(v[i % 2])
            y[i] = v.x * v.y

    def plain(x):
        a, b = x, torch.full_like(x, 0.5)
        for k in range(20):
            a = torch.where(x > k / 40, (a + b).sin(), a)
            b = b + (x > k / 40) * 0.1 * torch.where(torch.arange(len(x), device=device) % 2 == 0, a, b).cos()
        return a * b

    x = torch.rand(64, dtype=dtype, device=device, requires_grad=True)
    close(*(torch.autograd.grad(function(x).sum(), x)[0] for function in (folded, plain)), 1e-4)
