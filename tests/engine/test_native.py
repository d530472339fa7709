"""difflab's compiler, against Taichi's own and against torch."""

import itertools
import logging
import math
import random

import numpy as np
import pytest
import taichi as ti
import torch

import difflab as dl
from difflab.compiler.cpu import placement
from difflab.runtime.kernels.kernel import Kernel
from tests.helpers import assert_matches, close, defined, leaf

COUNT = 37  # several vectors, and some elements left over
TYPES = {"f32": torch.float32, "f64": torch.float64, "i32": torch.int32, "i64": torch.int64, "u8": torch.uint8}
ANY_TYPES = [
    *(f"a {op} b" for op in ("+", "-", "*", "/", "//", "%", "<", "<=", ">", ">=", "==", "!=")),
    *("ti.min(a, b)", "ti.max(a, b)", "abs(a)", "-a", "a ** 2", "a ** 3", "b ** 0.5", "ti.sqrt(b)", "int(a)", "a / 3"),
    *("ti.select(a > 2, a, b)", "(a if a > b else b + 1)", "(a > 0 and b > 2)", "(a > 0 or b > 2)", "not (a > b)"),
    *("ti.cast(a > b, int) + (a < 3)", "2 * (a > b)", "ti.raw_div(a, b)", "ti.Vector([a, b, 1])[int(b) % 3]"),
    *("(ti.Vector([a, b]) * 2).sum()", "ti.Matrix([[a, 1], [b, 2]]).determinant()", "ti.Vector([a, b, 3]).zy[1]"),
]
WHOLE = [
    *(f"a {op} b" for op in ("&", "|", "^", "<<", ">>")),
    "~a",
    "not a",
    "ti.bit_shr(a, b)",
    "ti.raw_mod(a, b)",
    "a ** b",
]
REAL = [
    *(f"ti.{name}(a / 9)" for name in ("sin", "cos", "tan", "tanh", "exp", "asin", "acos")),
    *("ti.floor(a)", "ti.ceil(a)", "ti.round(a)", "ti.log(b + 0.5)", "ti.rsqrt(b + 0.5)", "ti.atan2(a, b)", "b ** a"),
    "ti.atan2(ti.cast(a, ti.f32), 2)",
    *("a ** -2", "ti.math.isnan(a / (b - b) * (a - a))", "ti.math.sign(a)", "ti.math.mod(a, b)", "ti.math.fract(a)"),
]


def kernel_of(body, arguments):
    lines = "\n".join(f"        {line}" for line in body)
    declared = ", ".join(f"{name}: ti.types.ndarray()" for name in arguments)
    return defined(f"def kernel({declared}):\n    for i in range({arguments[0]}.shape[0]):\n{lines}\n")["kernel"]


@pytest.mark.parametrize(
    ("first", "second"),
    [("f32", "f32"), ("f64", "f64"), ("i32", "i32"), ("i64", "i32"), ("f32", "i32"), ("i32", "f32"), ("u8", "i32")],
)
def test_every_operator_is_taichis(first, second, caplog):
    formulas = ANY_TYPES + (REAL if first[0] == "f" else WHOLE if second[0] == "i" else [])
    formulas = [formula for formula in formulas if "isnan" not in formula or first == second]
    formulas = [formula for formula in formulas if (first, formula) != ("u8", "a ** b")]  # which wraps in Taichi
    body = ["a, b = x[i], y[i]", *(f"z[{k}, i] = {formula}" for k, formula in enumerate(formulas))]
    x = ((torch.rand(COUNT) + 1) * 4 * (1 if first == "u8" else torch.randn(COUNT).sign())).to(TYPES[first])
    y = (1 + 4 * torch.rand(COUNT)).to(TYPES[second])
    precision = "f64" if first == "f64" else "f32"
    ours, theirs = torch.zeros(2, len(formulas), COUNT, dtype=TYPES[precision])
    with caplog.at_level(logging.DEBUG, "difflab"):
        Kernel(kernel_of(body, "xyz")).run(x, y, ours)
    assert "Kernel kernel has lanes across elements" in caplog.text
    ti.init(arch=ti.cpu, default_fp=getattr(ti, precision), fast_math=False, offline_cache=False, log_level=ti.ERROR)
    ti.kernel(kernel_of(body, "xyz"))(x, y, theirs)
    ti.reset()
    torch.set_flush_denormal(False)  # which Taichi has turned on
    for formula, found, expected in zip(formulas, ours, theirs, strict=True):
        torch.testing.assert_close(found, expected, rtol=2e-6, atol=2e-6, msg=formula)


@pytest.mark.parametrize(("name", "reach"), [("exp", 87), ("log", 1e38), ("tanh", 12), ("sin", 1e14), ("cos", 1e14)])
def test_elementary_functions_are_right_to_three_roundings(name, reach):
    spread = torch.logspace(-12, math.log10(reach), 200_000)
    x = torch.cat([spread, -spread, torch.tensor([0, math.nan, math.inf, -math.inf, 100, -100, -200, 1e-42, 1])])
    y = torch.zeros_like(x)
    Kernel(kernel_of([f"y[i] = ti.{name}(x[i])"], "xy")).run(x, y)
    expected = getattr(x.double(), name)().float()
    torch.testing.assert_close(y, expected, rtol=3 * 2**-23, atol=1e-44, equal_nan=True)


def test_every_derivative_is_torchs():
    formulas = {
        **{f"ti.{name}(a)": lambda a, b, name=name: getattr(a, name)() for name in ("sin", "cos", "tanh", "exp")},
        **{f"ti.{name}(a)": lambda a, b, name=name: getattr(a, name)() for name in ("asin", "acos", "floor")},
        **{f"ti.{name}(b)": lambda a, b, name=name: getattr(b, name)() for name in ("sqrt", "rsqrt", "log")},
        **{f"a {op} b": lambda a, b, op=op: eval(f"a {op} b") for op in "+-*/%"},
        "abs(a)": lambda a, b: a.abs(),
        "b ** a": lambda a, b: b**a,
        "a ** -3": lambda a, b: a**-3,
        "ti.atan2(a, b)": torch.atan2,
        "ti.min(a, b - 1)": lambda a, b: a.minimum(b - 1),
        "ti.max(a, b - 1)": lambda a, b: a.maximum(b - 1),
        "ti.sqrt(a) if a > 0 else b": lambda a, b: torch.where(a > 0, a.abs().sqrt(), b),
        "ti.Vector([a, b, a * b])[i % 3]": lambda a, b: torch.stack([a, b, a * b])[torch.arange(COUNT) % 3].diagonal(),
    }
    body = ["a, b = x[i], y[i]", *(f"z[{k}, i] = {formula}" for k, formula in enumerate(formulas))]
    op = dl.op(outputs={"z": lambda x, y: (len(formulas), len(x))})(kernel_of(body, "xyz"))
    x, y = leaf(1.8 * torch.rand(COUNT) - 0.9), leaf(0.5 + torch.rand(COUNT))
    assert_matches(op, lambda a, b: torch.stack([formula(a, b) for formula in formulas.values()]), x, y)


LOOPS = """
total, n = 0, x[i]
while n != 1:
    n = n // 2 if n % 2 == 0 else 3 * n + 1
    if n % 5 == 0:
        continue
    for k in range(i % 4, n % 7):
        if k == 4:
            break
        total += k * x[(i + k) % x.shape[0]]
    if total > 900:
        break
    total += 1
for k in range(3):
    total += k * n
y[i] = total
""".strip().splitlines()


def test_lanes_that_take_different_turns_through_loops(caplog):
    x, y = torch.randint(1, 60, (COUNT,), dtype=torch.int32), torch.zeros(COUNT, dtype=torch.int32)
    with caplog.at_level(logging.DEBUG, "difflab"):
        Kernel(function := kernel_of(LOOPS, "xy")).run(x, y)
    assert "has lanes across elements" in caplog.text
    function(x.numpy(), expected := np.zeros(COUNT, np.int32))  # as plain Python
    assert y.tolist() == expected.tolist()


def test_inner_loops_at_different_depths_all_get_lanes():
    inner = "for j in range(x.shape[1]):"
    body = [inner, "    y[i, j] = x[i, j]", "for _ in range(i):", f"    {inner}", "        y[i, j] = 2 * y[i, j]"]
    kernel, x, y = Kernel(kernel_of(body, "xy")), torch.rand(3, COUNT), torch.zeros(3, COUNT)
    launch = kernel.bind(x, y)
    launch.run()
    close(y, x * torch.tensor([[1], [2], [4]]))
    assert len(placement.place(launch.dispatcher.traced.code.code, (2, 1, 0), (), 0, False).in_lanes) == 2


class Formulas:
    """Random indices and values, as source that runs both in a stage and, on whole arrays, in torch."""

    def __init__(self, seed):
        self.random = random.Random(seed)

    def index(self, own, size):
        shift, scale = self.random.randint(-3, 3), self.random.choice([1, 1, 1, 2, 3, -1])
        moved = f"({scale} * {own} + {shift})"
        return self.random.choice(
            [
                own,
                own,
                f"lowest(highest({moved}, 0), {size} - 1)",
                f"{moved} % {size}",
                f"where({own} == {abs(shift)}, {size} - 1, {own})",
                f"where({own} + 1 >= {size}, 0, {own} + 1)",
                f"where({own} < {size} // 2, {own} + 1, {own} - 1)",
                f"{own} // {abs(scale) + 1}",
                f"p.shuffle[{own}] % {size}",
                f"lowest(whole(abs(now.x[i, j, 0]) * 7), {size} - 1)",
                f"{abs(shift) % 2}",
            ]
        )

    def place(self):
        rows, columns = self.index("i", "p.rows"), self.index("j", "p.columns")
        return f"{rows}, {columns}, {self.random.choice([0, 1, 2, '(i + j) % 3'])}"

    def value(self, depth=2):
        if depth == 0:
            return self.random.choice([f"now.x[{self.place()}]"] * 3 + ["p.gain", "p.action[1]", "0.1 * j"])
        a, b = self.value(depth - 1), self.value(depth - 1)
        return self.random.choice([f"({a} * {b})", f"({a} - {b})", f"sin({a} + {b})"])

    def condition(self):
        return self.random.choice([f"{self.value(0)} > 0.2", "j > 2", "j != 9", "i < 2", "j % 3 == 0", "j >= 0"])

    def statements(self):
        """Each is a condition, a place in `next.x`, and what to add there."""
        return [(self.condition(), self.place(), self.value()) for _ in range(4)]


def random_step(seed, shape):
    statements = Formulas(seed).statements()
    body = "".join(f"    if {when}:\n        next.x[{place}] += 0.3 * {value}\n" for when, place, value in statements)
    in_kernels = {"lowest": ti.min, "highest": ti.max, "where": ti.select, "whole": int, "sin": ti.sin}
    stage = dl.stage(defined(f"def stage(now, next, p, i, j):\n{body}", **in_kernels)["stage"])
    sim = dl.Simulator(
        state={"x": torch.zeros(*shape, 3)},
        parameters={"gain": 0.7, "shuffle": torch.randperm(max(shape))},
        stages=[stage.over(*shape).bind(rows=shape[0], columns=shape[1])],
        action_size=2,
        dtype=torch.float64,
    )

    def by_torch(x, action, gain):
        i, j = torch.meshgrid(*map(torch.arange, shape), indexing="ij")
        p = type("p", (), {"rows": shape[0], "columns": shape[1], "shuffle": sim.shuffle.long()})
        p.gain, p.action, after = gain, action, torch.zeros_like(x)
        names = {
            "i": i,
            "j": j,
            "p": p,
            "now": type("now", (), {"x": x}),
            "where": torch.where,
            "whole": torch.Tensor.long,
        }
        names |= {"lowest": lambda a, b: a.clamp(max=b), "highest": lambda a, b: a.clamp(min=b), "sin": torch.sin}
        for when, place, value in statements:
            when, value = (text.replace("0.1 * j", "0.1 * j.double()") for text in (when, value))
            indices = tuple(torch.as_tensor(index).expand(shape) for index in eval(place, names))
            after = after.index_put(indices, (0.3 * eval(value, names) * eval(when, names)).expand(shape), True)
        return after

    return sim, by_torch


@pytest.mark.parametrize("seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 150))])
def test_a_random_stage_matches_torch_in_any_lanes_and_on_any_threads(seed, shared_by_threads):
    shape, batch = [((3, 21), 1), ((5, 40), 1), ((4, 3), 7), ((18, 2), 1), ((3, 9), 2)][seed % 5]
    sim, by_torch = random_step(seed, shape)

    def ours(x, actions, gain):
        return dl.rollout(sim, sim.initial_state(x=x), 3, actions=actions, parameters={"gain": gain}).x[-1]

    def theirs(x, actions, gain):
        ends = [
            [*itertools.accumulate(own, lambda x, a: by_torch(x, a, gain), initial=x[n])][-1]
            for n, own in enumerate(actions.unbind(1))
        ]
        return torch.stack(ends) + 0 * (x.sum() + actions.sum() + gain)  # a formula may use none of them

    given = leaf(torch.randn(batch, *shape, 3)), leaf(torch.randn(3, batch, 2)), leaf(0.7)
    assert_matches(ours, theirs, *given)
    with shared_by_threads():
        assert_matches(ours, theirs, *given)


@dl.stage
def follow(now, next, p, i):
    next.x[i + 1] = next.x[i] / 2 + now.x[i + 1]


@dl.stage
def halve(now, next, p, i):
    next.x[i] = now.x[i] / 2


@dl.stage
def shout(now, next, p, i):
    next.x[i] = now.x[i] ** 2
    if now.x[i] > 1e9:
        print("too much")


@pytest.mark.parametrize(
    ("stage", "count", "batch", "said"),
    [
        (halve, 50, 1, "Stage halve has lanes across elements; and one thread, since"),
        (halve, 50, 16, "The adjoint of stage halve has lanes across environments"),
        (halve, 2, 1, "Stage halve has no lanes, since it has too few elements"),
        (follow, 50, 1, "Stage follow has no lanes, since one element may write a place in next.x that another uses"),
        (shout, 50, 1, "Stage shout has no lanes, since it prints"),
    ],
)
def test_the_log_says_which_stages_have_lanes_and_why_not(stage, count, batch, said, caplog):
    sim = dl.Simulator(state={"x": torch.zeros(count + 1)}, stages=[stage.over(count)], dtype=torch.float64)
    x = leaf(torch.rand(batch, count + 1))
    with caplog.at_level(logging.DEBUG, "difflab"):
        assert torch.autograd.gradcheck(lambda x: dl.rollout(sim, sim.initial_state(x=x), 2).x, x, fast_mode=True)
    assert said in caplog.text


@pytest.mark.parametrize(("stage", "across"), [(halve, "elements"), (follow, "environments")])
def test_a_large_scene_has_lanes_across_environments_only_if_it_can_have_no_others(stage, across, caplog):
    sim = dl.Simulator(state={"x": torch.rand(100_001)}, stages=[stage.over(100_000, in_order=stage is follow)])
    with caplog.at_level(logging.DEBUG, "difflab"):
        dl.rollout(sim, sim.initial_state(16), 1)
    assert f"has lanes across {across}" in caplog.text


@dl.bookkeeping(diverges=True)
def count_halvings(now, next, p, i):
    value = now.x[i]
    while value > 1:
        value /= 2
        next.x[int(now.x[i]) % 3] += 1


def test_a_stage_that_diverges_takes_one_environment_at_a_time(caplog):
    sim, x = dl.Simulator(state={"x": torch.zeros(3)}, stages=[count_halvings.over(3)]), 1 + 99 * torch.rand(37, 3)
    with caplog.at_level(logging.DEBUG, "difflab"):
        found = sim(sim.initial_state(x=x)).x
    assert "has no lanes, since it diverges" in caplog.text
    close(found, torch.zeros(37, 3).scatter_add(1, x.long() % 3, x.log2().ceil()))


def test_a_kernel_on_overlapping_memory_runs_in_order():
    memory = torch.arange(COUNT + 1.0)
    Kernel(kernel_of(["y[i] += x[i]"], "xy")).run(memory[:-1], memory[1:])
    close(memory, torch.arange(COUNT + 1.0).cumsum(0))


@pytest.mark.parametrize("batch", [1, 9], ids=["elements", "environments"])
def test_an_index_out_of_range_in_one_lane_is_reported(batch):
    stage = defined("def pick(now, next, p, i):\n    next.x[i] = now.x[p.source[i]]\n")["pick"]
    sim = dl.Simulator(
        state={"x": torch.zeros(COUNT)},
        parameters={"source": torch.arange(COUNT)},
        stages=[dl.stage(stage).over(COUNT)],
    )
    source = torch.arange(COUNT).repeat(batch, 1)
    source[-1, 11] = 2**30
    with pytest.raises(IndexError, match=r"line 2.*'now.x' out of range"):
        dl.rollout(sim, sim.initial_state(batch), 3, parameters={"source": source})


def shout_back(now, next, p, i, grad):
    grad.now.x[i] += 2 * now.x[i] * grad.next.x[i]
    grad.p.action[0] += grad.next.x[i]
    if now.x[i] > 1e9:
        print("too much")


@dl.stage(adjoint=shout_back)
def square(now, next, p, i):
    next.x[i] = now.x[i] ** 2 + p.action[0]


@pytest.mark.parametrize("policy", [None, lambda x: x.mean(1, keepdim=True) / 9])
def test_a_written_adjoint_may_print(policy):
    sim = dl.Simulator(state={"x": torch.zeros(COUNT)}, stages=[square.over(COUNT)], action_size=1, dtype=torch.float64)

    def by_torch(x):
        for _ in range(3):
            x = x**2 + (policy(x) if policy else 0)
        return x

    x = leaf(torch.rand(3, COUNT))
    assert_matches(lambda x: dl.rollout(sim, sim.initial_state(x=x), 3, policy=policy).x[-1], by_torch, x)


@pytest.mark.parametrize("way", ["option", "bound", "op"])
def test_an_integer_constant_and_an_equal_float_share_no_code(way):
    @dl.stage
    def square(now, next, p):
        next.x = (p.k[0] + p.clock) * (p.k[0] + p.clock)

    @dl.op(outputs={"y": "x"})
    def square_once(x: ti.types.ndarray(), k: ti.template(), y: ti.types.ndarray()):
        for i in x:
            y[i] = (k[0] + i) * (k[0] + i)

    def squared(k):
        if way == "op":
            return square_once(torch.zeros(1), (k,)).item()
        step = dl.Step([square], options={"k": (k,)}) if way == "option" else square.bind(k=(k,))
        sim = dl.Simulator(state={"x": 0.0}, stages=[step])
        return sim(sim.initial_state()).x.item()

    assert squared(2.0**16) == 2**32
    with pytest.raises(OverflowError, match="does not fit in 32 bits"):
        squared(2**16)


def test_a_stray_index_into_an_empty_array_of_long_rows_is_only_reported():
    fill = kernel_of(["y[0, i] = x[i]"], "xy")
    with pytest.raises(IndexError, match="'y' out of range"):
        dl.op(outputs={"y": lambda x: (0, len(x))})(fill)(torch.ones(2**22))
