"""Code that must mean what it does in Python, however it is grouped, put in lanes or shared by threads."""

import pytest
import taichi as ti
import torch

import difflab as dl
from difflab.compiler import cache
from difflab.compiler.cpu import functions
from tests.helpers import assert_matches, close, defined, leaf

Array = ti.types.ndarray()
EXECUTORS = pytest.mark.parametrize("executor", ["fused", "stepped"])


def stepped_once(stage, x, **keywords):
    sim = dl.Simulator(state={"x": x.detach()}, stages=[stage.over(len(x))])
    return dl.rollout(sim, sim.initial_state(x=x), 1, **keywords).x[-1, 0]


def test_a_component_is_read_after_it_is_written_whatever_lies_between():
    @dl.op(outputs={"y": "x", "z": "x"})
    def mix(x: Array, y: Array, z: Array):
        for i in range(x.shape[0]):
            y[i, 0] = 2 * x[i, 0]
        for i in range(x.shape[0]):
            y[i, 1] = 3 * x[i, 0]
            y[i, 2] = y[i, 0] + 1
            z[i, 0] = y[i, 1] * y[i, 2]

    assert_matches(lambda x: mix(x)[1][:, 0], lambda x: 3 * x[:, 0] * (2 * x[:, 0] + 1), leaf(torch.rand(37, 3)))


def test_a_flat_view_sees_what_was_written_by_index():
    @dl.bookkeeping(check_indices=False)
    def mix(now, next, p, i):
        before = next.x[i, 0]
        next.x[i, 1] = 7.0
        next.h[i] = before + next.x.flat[2 * i + 1]

    sim = dl.Simulator(state={"x": torch.ones(1, 2), "h": torch.zeros(1)}, stages=[mix.over(1)])
    assert dl.rollout(sim, sim.initial_state(), 1).h[-1].item() == 7


def test_what_is_read_before_a_loop_is_read_once(shared_by_threads):
    @ti.kernel
    def tally(x: Array, total: Array, y: Array):
        before = total[0]
        for i in x:
            total[0] += x[i]
            y[i] = x[i] + before

    x, total, y = torch.ones(300), torch.tensor([10.0]), torch.zeros(300)
    with shared_by_threads(), dl.Tape():
        tally(x, total, y)
    assert (y.unique().tolist(), total.item()) == ([11], 310)


@pytest.mark.parametrize("ranges", ["i, j in ti.ndrange(16, 4096)", "i, c, j in ti.ndrange(16, 1, 4096)"])
def test_threads_never_divide_an_elements_own_loop(ranges, shared_by_threads, monkeypatch):
    """Its race seldom shows in the values, so this looks at what the compiler chose."""
    source = f"""
def relax(x: ti.types.ndarray(), rounds: int, index: ti.types.ndarray(), y: ti.types.ndarray()):
    for {ranges}:
        for k in range(rounds):
            r = x[i, j]
            while True:
                r *= 0.5
                if r <= 1:
                    break
            y[i, index[j]] = 0.5 * y[i, index[j]] + r * k
"""
    relax = dl.op(outputs={"y": "x"}, check_order=False)(defined(source)["relax"])
    divided, place = [], functions.place

    def watched(*given):
        placed = place(*given)
        divided.extend(placed.on_threads)
        return placed

    monkeypatch.setattr(functions, "place", watched)
    monkeypatch.setattr(cache, "fetch", lambda _, make: make())
    with shared_by_threads():
        found = relax(torch.full((16, 4096), 4.0), 4, torch.arange(4096).int())
    assert found.unique().tolist() == [4.25]
    assert all(loop.stop.is_constant for loop in divided)


@pytest.mark.parametrize("reason", ["an adjoint of its own", "no adjoint at all"])
def test_iterations_that_meet_run_in_order_without_a_generated_adjoint(reason, shared_by_threads):
    def scan(x: Array, y: Array):
        for i in x:
            y[i] = ti.round(x[i]) + (y[i - 1] if i > 0 else 0.0)

    def flat(x: Array, y: Array, grad_x: Array, grad_y: Array):
        pass

    with shared_by_threads():
        found = dl.op(outputs={"y": "x"}, adjoint=flat if "own" in reason else None)(scan)(torch.ones(10**6))
    assert torch.equal(found, torch.arange(1.0, 10**6 + 1))


@EXECUTORS
def test_comparisons_count_as_in_python(executor):
    @dl.stage
    def count(now, next, p, i):
        x = now.x[i]
        sign, passed, both = (x > 0) - (x < 0), (x > 0) + (x > 1), (ti.Vector([x, x - 1]) > 0).sum()
        next.x[i] = x * (sign + 10 * passed + 100 * both + 1000 * -(x > 2) + 10000 * ((x > 0) | ((x > 1) << 1)))

    x = leaf([-1.5, 0.25, 2.5])
    assert_matches(
        lambda x: stepped_once(count, x, executor=executor), lambda x: x * x.new_tensor([-1, 10111, 29221]), x
    )


@pytest.mark.parametrize(
    ("test", "right"),
    [
        ("1.0 if ti.cast(i - 3, ti.u32) >= 5 else 0.0", lambda i: (i < 3) | (i >= 8)),
        ("ti.max(ti.cast(i - 3, ti.u32), ti.u32(5)) == 5", lambda i: (i >= 3) & (i <= 8)),
    ],
)
def test_an_unsigned_counter_may_wrap_around_between_lanes(test, right):
    stage = dl.stage(defined(f"def wrap(now, next, p, i):\n    next.x[i] = {test}")["wrap"])
    close(stepped_once(stage, torch.zeros(37)), right(torch.arange(37)).float())


@pytest.mark.parametrize(
    ("lines", "reference"),
    [
        (["force = 0", "if x < 0:", "    force = -0.5 * x", "y = abs(force)"], lambda x: 0.5 * (-x).relu()),
        (["force = ti.Vector([0, 0])", "force[1] = 0.3 * x", "y = force.sum()"], lambda x: 0.3 * x),
        (["force = ti.Vector([0, 0])", "force.y += 0.3 * x", "y = force.sum()"], lambda x: 0.3 * x),
        (["force = 0", "if x < 0:", "    force = 0.5", "y = force * x"], lambda x: -0.5 * (-x).relu()),
        (["force, other = 0, 0.0", "force, other = 0.5 * x, 1.0", "y = float(force) * other"], lambda x: 0.5 * x),
        (["y = 0", "ti.atomic_add(y, x)"], lambda x: x),
        (["y = 0", "for k in range(i + 6):", "    y += x / 4"], lambda x: x * x.new_tensor([6, 7]) / 4),
        (["passed = x > 0", "passed += x > 1", "y = passed * x"], lambda x: 2 * x.relu()),
        (["y = ti.raw_mod(x, 0.8)"], lambda x: x.fmod(0.8)),
    ],
)
def test_a_variable_holds_what_it_is_given(lines, reference):
    source = "\n    ".join(["def push(now, next, p, i):", "x = now.x[i]", *lines, "next.x[i] = y"])
    stage = dl.stage(defined(source)["push"])
    assert_matches(lambda x: stepped_once(stage, x), reference, leaf([-1.5, 2.0]))


def test_a_float_may_be_cut_to_an_index_or_rounded_into_an_integer():
    @dl.stage
    def look_up(now, next, p, i):
        j, whole = 0, 0
        j = now.x[i]
        whole = ti.floor(now.x[i]) + 2.0
        next.x[i] = whole * now.x[j]

    assert_matches(lambda x: stepped_once(look_up, x), lambda x: (x.floor() + 2) * x[x.long()], leaf([2.5, 0.5, 1.5]))


@EXECUTORS
def test_an_integer_to_a_negative_power_is_a_fraction(executor):
    @dl.stage
    def harmonic(now, next, p, i):
        next.x[i] = (i + 1) ** -1

    close(stepped_once(harmonic, torch.zeros(3), executor=executor), [1, 1 / 2, 1 / 3], 1e-6)


@pytest.mark.parametrize("line", ["next.x[i][0] = now.x[i, :, 0]", "next.x[i, 0:1] = 1.0"])
def test_a_slice_of_a_field_is_refused_and_not_taken_for_a_row(line):
    stage = dl.stage(defined(f"def cut(now, next, p, i):\n    {line}")["cut"])
    with pytest.raises(IndexError, match="Load the element, and slice that"):
        stepped_once(stage, torch.zeros(3, 2, 2))


def test_a_slice_of_an_element_may_be_assigned():
    @dl.stage
    def fill(now, next, p, i):
        next.x[i][:, 0] = 1.0

    assert stepped_once(fill, torch.zeros(3, 2, 2)).tolist() == [[[1, 0], [1, 0]]] * 3


def test_an_index_is_read_once_for_a_whole_element():
    @dl.bookkeeping
    def put(now, next, p):
        next.a[next.a[0, 0]] = ti.Vector([2, 7])

    sim = dl.Simulator(state={"a": torch.zeros(3, 2, dtype=torch.int32)}, stages=[put])
    assert dl.rollout(sim, sim.initial_state(), 1).a[-1, 0].tolist() == [[2, 7], [0, 0], [0, 0]]


def test_a_loop_in_order_reads_its_bounds_once():
    @ti.kernel
    def visit(ends: Array, queue: Array):
        for i in range(ends[0], ends[1]):
            ends[0] += 1
            queue[ti.atomic_add(ends[1], 1)] = queue[i] + 10

    with dl.Tape():
        visit(torch.tensor([0, 3], dtype=torch.int32), queue := torch.arange(8, dtype=torch.int32))
    assert queue[3:6].tolist() == [10, 11, 12]


def test_a_written_adjoint_whose_iterations_meet_runs_in_order(shared_by_threads):
    def adjoint(x: Array, y: Array, grad_x: Array, grad_y: Array):
        for k in range(x.shape[0]):
            i = x.shape[0] - 1 - k
            grad_x[i] = grad_y[i] + (grad_x[i + 1] if k > 0 else 0.0)

    @dl.op(outputs={"y": "x"}, adjoint=adjoint)
    def scan(x: Array, y: Array):
        for i in x:
            y[i] = x[i] + (y[i - 1] if i > 0 else 0.0)

    with shared_by_threads():
        assert_matches(scan, lambda x: x.cumsum(0), leaf(torch.rand(10**6)))


def test_an_attribute_of_a_func_is_not_taken_from_the_cache():
    @ti.func
    def helper(x):
        return x

    for helper.gain in (2.0, 3.0):

        @dl.stage
        def scale(now, next, p, i):
            next.x[i] = helper.gain * helper(now.x[i])

        assert stepped_once(scale, torch.ones(1)).item() == helper.gain
