"""What would kill the interpreter, or wrap around unnoticed, raises."""

import pytest
import taichi as ti
import torch

import difflab as dl
from difflab.runtime.kernels.kernel import Kernel
from tests.helpers import assert_matches, close, leaf

Array = ti.types.ndarray()
LOWEST = -(2**31)


@ti.func
def wrapped(i, n):
    return i % n


def remainder(x: Array, m: int, n: int, y: Array):
    for i in x:
        y[i] = wrapped(m, n)


def quotient(x: Array, m: int, n: int, y: Array):
    for i in x:
        y[i] = m // n


def in_place(x: Array, m: int, n: int, y: Array):
    for i in x:
        k = m
        k //= n
        y[i] = k


def of_vectors(x: Array, m: int, n: int, y: Array):
    for i in x:
        y[i] = (ti.Vector([1, m]) // ti.Vector([1, n]))[1]


def raw(x: Array, m: int, n: int, y: Array):
    for i in x:
        y[i] = ti.raw_div(m, n)


def in_a_loops_bounds(x: Array, m: int, n: int, y: Array):
    for i in range(ti.min(m // n, 1)):
        y[i] = m // n


def wide(x: Array, m: int, n: int, y: Array):
    for i in x:
        y[i] = (ti.cast(m, ti.i64) << 32) // n >> 32


@pytest.mark.parametrize("kernel", [remainder, quotient, in_place, of_vectors, raw, in_a_loops_bounds, wide])
def test_an_integer_division_that_would_trap_raises(device, kernel):
    divide, x = dl.op(outputs={"y": "x"})(kernel), torch.zeros(1, device=device)
    for m, n in ((7, 0), (LOWEST, -1)):
        with pytest.raises(ZeroDivisionError, match=r"test_guards.py, line \d+: .* divided an integer by zero"):
            divide(x, m, n)
    assert divide(x, 7, 2) == (1 if kernel is remainder else 3)


def test_a_division_that_is_skipped_does_not_raise():
    @dl.op(outputs={"y": "x"})
    def careful(x: Array, n: int, y: Array):
        for i in x:
            y[i] = x[i % n] if n > 0 and 6 // n > 0 else -x[i]

    assert_matches(lambda x: careful(x, 0), torch.neg, leaf([1, 2, 3]))


def test_a_stage_that_divides_by_a_count_of_zero_raises():
    @dl.stage
    def share(now, next, p, i):
        next.x[i] = now.x[i % now.count]

    scratch = {"count": torch.zeros((), dtype=torch.int32)}
    sim = dl.Simulator(state={"x": torch.ones(3)}, scratch=scratch, stages=[share.over(3)])
    with pytest.raises(ZeroDivisionError, match=r"i % now\.count"):
        sim(sim.initial_state())


@ti.dataclass
class Body:
    mass: float
    velocity: ti.math.vec3


def reads_a_vector(x: Array, k: int, y: Array):
    for i in x:
        y[i] = ti.Vector([x[i], 2, 3])[k]


def writes_a_vector(x: Array, k: int, y: Array):
    for i in x:
        local = ti.Vector([0, 0, 0])
        local[k] = 3
        y[i] = local.sum()


def reads_a_matrix(x: Array, k: int, y: Array):
    for i in x:
        y[i] = ti.Matrix([[x[i], 2, 3], [4, 5, 6]])[0, k]


def reads_a_member(x: Array, k: int, y: Array):
    for i in x:
        y[i] = Body(1.0, ti.Vector([x[i], 2, 3])).velocity[k]


def reads_an_elements_component(x: ti.types.ndarray(dtype=ti.types.vector(), ndim=1), k: int, y: Array):
    for i in x:
        y[i] = 3 + x[i][k]


@pytest.mark.parametrize(
    "kernel", [reads_a_vector, writes_a_vector, reads_a_matrix, reads_a_member, reads_an_elements_component]
)
def test_an_index_into_a_vector_is_checked(device, kernel):
    pick = dl.op(outputs={"y": lambda x, k: (1,)})(kernel)
    x = torch.zeros((1, 3) if kernel is reads_an_elements_component else 1, device=device)
    for k in (3, -1, 10**9):
        with pytest.raises(IndexError, match=r"test_guards.py, line \d+: .* out of range"):
            pick(x, k)
    assert pick(x, 2) == 3


def test_a_loop_that_counts_past_32_bits_is_refused():
    @dl.op(outputs={"y": "x"})
    def flat_pairs(x: Array, y: Array):
        for k in range(x.shape[0] * x.shape[0]):
            y[k // x.shape[0]] += 1

    assert flat_pairs(torch.ones(3)).tolist() == [3, 3, 3]
    with pytest.raises(OverflowError, match=r"`x.shape\[0\] \* x.shape\[0\]` does not fit in 32 bits"):
        flat_pairs(torch.ones(2**16))


def test_an_integer_argument_that_does_not_fit_is_refused():
    with pytest.raises(ValueError, match=r"'m' .* cannot hold"):
        dl.op(outputs={"y": "x"})(quotient)(torch.zeros(1), 2**32 + 6, 2)


def test_taichis_own_types_take_the_tensors_precision(device):
    @dl.op(outputs={"y": "x"})
    def momentum(x: Array, y: Array):
        for i in x:
            body = Body(x[i], ti.math.vec3(x[i], 0.1, 0.0))
            y[i] = body.mass * body.velocity.sum() + ti.math.cmul(ti.math.vec2(x[i], 1), ti.math.vec2(x[i], 1)).x

    x = leaf([1 / 3, 0.7], device)
    assert_matches(momentum, lambda x: x * (x + 0.1) + x * x - 1, x, tolerance=1e-14)
    close(momentum(x.detach().float()), x * (x + 0.1) + x * x - 1, 1e-6)


@ti.kernel
def count_into(bins: ti.types.ndarray(), terms: ti.types.ndarray(), counts: ti.types.ndarray(), y: ti.types.ndarray()):
    for i in bins:
        y[i] = terms[i] ** 2
        if terms[i] != 0:
            counts[bins[i]] += int(terms[i])


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_sum_into_signed_integers_reaches_their_limit_and_raises_beyond(device, dtype, sign, shared_by_threads):
    limit = torch.iinfo(dtype).max if sign > 0 else torch.iinfo(dtype).min
    bins, terms = torch.arange(70, device=device).int() % 3, sign * (torch.arange(70.0, device=device) % 2)
    added, kernel = [int(terms[bins == k].sum()) for k in range(3)], Kernel(count_into).run
    counts = torch.tensor([limit - count for count in added], dtype=dtype, device=device)
    kernel(bins, terms, counts, torch.empty_like(terms))
    assert counts.tolist() == [limit] * 3
    counts = torch.tensor([0, limit - added[1] + sign, 0], dtype=dtype, device=device)
    with pytest.raises(OverflowError, match=r"counts\[bins\[i\]\] \+= .*a sum in 'counts' that does not fit"):
        kernel(bins, terms, counts, torch.empty_like(terms))


@pytest.mark.parametrize("batch", [1, 40])
@pytest.mark.parametrize("in_any_order", [False, True])
def test_a_count_in_a_stage_is_checked(device, batch, in_any_order):
    @dl.bookkeeping(in_any_order=in_any_order)
    def count(now, next, p, i):
        next.count[0] += now.count[0] if i == 0 else 2**20

    state = {"count": torch.zeros(1, dtype=torch.int32)}
    sim = dl.Simulator(state=state, stages=[count.over(33)]).to(device)
    start = sim.initial_state(batch=batch)
    assert dl.rollout(sim, start, 63).count[-1].flatten().tolist() == [63 * 2**25] * batch
    with pytest.raises(OverflowError, match="does not fit in 32 bits"):
        dl.rollout(sim, start, 64)
