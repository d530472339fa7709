"""A kernel's numbers are Python's and torch's: at NaN, at ties, past 32 bits, and in long sums."""

import math

import pytest
import taichi as ti
import torch

import difflab as dl
from tests.engine.test_statements import op_with
from tests.helpers import assert_matches, close, defined, leaf, run_program


@pytest.mark.parametrize(
    "formula",
    [
        *("dl.clamp(x[i], 0, 1)", "ti.math.clamp(x[i], 0, 1)", "dl.minimum(1, x[i], 2)", "dl.maximum(x[i], x[0])"),
        *("ti.min(x[i], 1)", "ti.max(1, x[i])", "max(x[0], x[i])", "ti.Vector([1.0, x[i], 2.0]).min()"),
    ],
)
def test_a_nan_passes_through(formula):
    x = torch.rand(40).where(torch.arange(40) % 7 != 3, math.nan)
    assert torch.equal(op_with(f"y[i] = {formula}")(x).isnan(), x.isnan())


@pytest.mark.parametrize(
    ("formula", "reference"),
    [
        ("ti.max(x[i], 1)", lambda x: x.maximum(x.new_ones(()))),
        ("min(x[i], 2 - x[i]) + x[i] / 4", lambda x: x.minimum(2 - x) + x / 4),
        ("dl.maximum(x[i], 2 * x[i] - 1, 1)", lambda x: torch.stack([x, 2 * x - 1, 0 * x + 1]).amax(0)),
        ("ti.Vector([x[i], 3 * x[i] - 2]).min()", lambda x: torch.stack([x, 3 * x - 2]).amin(0)),
    ],
)
def test_a_tie_shares_its_gradient(formula, reference):
    assert_matches(op_with(f"y[i] = {formula}"), reference, leaf([0.5, 1, 2]))


@pytest.mark.parametrize("formula", ["ti.sqrt(x[i]) if x[i] > 0 else 0.0", "ti.select(x[i] > 0, ti.sqrt(x[i]), 0.0)"])
def test_an_untaken_half_spoils_no_gradient(formula):
    x = leaf([-1, 0, 4])
    close(torch.autograd.grad(op_with(f"y[i] = {formula}")(x).sum(), x)[0], [0, 0, 0.25])


@ti.func
def counted(y: ti.template(), i):
    y[i] += 10
    return 1.0


@pytest.mark.parametrize(
    "formula", ["counted(y, i) if x[i] > 0 else 0.0", "x[i] > 0 and counted(y, i)", "0 < x[i] < 5 + counted(y, i)"]
)
def test_an_untaken_call_does_nothing(formula):
    x = torch.randn(40)
    close(op_with(f"z = {formula}", "y[i] += z", counted=counted)(x), 11 * (x > 0))


@pytest.mark.parametrize(
    "formula",
    ["n * n", "n + 2147483647", "-n - 2147483647", "n << 15", "n**2", "int(x[i] * 1e9)", "ti.i32(ti.i64(n) * n)"],
)
def test_signed_overflow_is_refused(formula):
    with pytest.raises(OverflowError, match=r"line 4: `"):
        op_with("n = int(x[i])", f"y[i] = {formula}")(torch.tensor([0.0] * 20 + [70_000.0] + [0.0] * 20))


@pytest.mark.parametrize("formula", ["(n * 73856093 ^ n * 19349663) & 1023", "2**-(n % 3)", "-n // 8", "-n % 9", "~n"])
def test_integers_give_pythons_result(formula):
    numbers = range(69_990, 70_030)
    found = op_with("n = int(x[i])", f"y[i] = {formula}")(torch.tensor(numbers, dtype=torch.float64))
    assert found.tolist() == [eval(formula, {"n": n}) for n in numbers]


def test_a_sum_of_many_small_gradients_stays_accurate_in_float32():
    @dl.stage
    def look_up(now, next, p, i):
        next.x[i] = now.x[i] + 0.1 * p.table[i % 2]

    count, steps, table = 2**16, 400, torch.zeros(2, requires_grad=True)
    sim = dl.Simulator(
        state={"x": torch.zeros(count)}, parameters={"table": table.detach()}, stages=[look_up.over(count)]
    )
    dl.rollout(sim, sim.initial_state(), steps, parameters={"table": table}, every=steps).x[-1].sum().backward()
    close(table.grad, [0.1 * count * steps / 2] * 2, 1e-6)


@pytest.mark.parametrize("source", ["now.x[0]", "p.action[0]", "p.gain"])
def test_an_element_that_all_others_read_has_an_accurate_gradient_in_float32(source):
    stage = dl.stage(defined(f"def spread(now, next, p, i):\n    next.x[i] = 0.1 * {source}")["spread"])
    count, leaves = 2**22, torch.zeros(3, requires_grad=True)
    sim = dl.Simulator(
        state={"x": torch.zeros(count)}, parameters={"gain": 0.0}, action_size=1, stages=[stage.over(count)]
    )
    start = sim.initial_state(x=torch.cat([leaves[:1], torch.zeros(count - 1)]))
    path = dl.rollout(sim, start, 1, actions=leaves[1].view(1, 1, 1), parameters={"gain": leaves[2]})
    path.x[-1].sum().backward()
    close(leaves.grad.sum(), 0.1 * count, 1e-5)


def test_the_floating_point_mode_is_left_alone(tmp_path):
    source = """
        import torch, difflab as dl
        from difflab.simulators import Water

        water, height = Water(200), torch.full((200, 200), 1e-40, requires_grad=True)
        dl.rollout(water, water.initial_state(height=height), 3).height.sum().backward()
        print(5e-324 * 2 > 0, bool((torch.full((10**6,), 1e-40) * 2 > 0).all()))
    """
    assert run_program(tmp_path, source) == "True True\n"
