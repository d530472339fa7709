"""The kernel language, construct by construct. The reference is the same source, run by Python."""

import itertools
import math
import textwrap
import threading
import types

import numpy as np
import pytest
import taichi as ti
import torch

import difflab as dl
from difflab.runtime.kernels import kernel_tracing
from tests.helpers import assert_matches, close, defined, leaf

pytestmark = pytest.mark.filterwarnings("ignore:.*non-taichi function")

Array = ti.types.ndarray()
REALS = [[0.7, 1.9], [-1.3, 0.45], [2.6, -0.8], [0.15, 0.35], [-2.45, -1.65]]
INTEGERS = [0, 1, 2, 3, 5]
PRELUDE = """
vec2, vec3, mat2 = ti.math.vec2, ti.math.vec3, ti.math.mat2
TABLE = np.array([1.5, 2.5, 4.0])

@ti.func
def vector(a, b):
    return ti.Vector([a, b, a * b + 1])

def python_abs(x):
    return x if x > 0 else -x
"""
KERNEL = """
def kernel(x: ti.types.ndarray(), k: ti.types.ndarray(), y: ti.types.ndarray()):
    for i in k:
        y[i] = f(x[i, 0], x[i, 1], k[i])
"""
IN_PYTHON = types.SimpleNamespace(**vars(ti) | {"func": lambda f: f, "static": lambda value: value})


def source_of(body, helpers=""):
    return f"{PRELUDE}{textwrap.dedent(helpers)}\n@ti.func\ndef f(a, b, n):\n{textwrap.indent(body, '    ')}\n{KERNEL}"


def compiled(body, helpers=""):
    """`f(a, b, n)` for each of the rows above."""
    kernel = defined(source_of(body, helpers), np=np, math=math)["kernel"]
    op = dl.op(outputs={"y": "k"})(kernel)
    return lambda x: op(x, torch.tensor(INTEGERS, dtype=torch.int32))


def assert_means_python(body, helpers=""):
    python = defined(source_of(body, helpers), np=np, math=math, ti=IN_PYTHON)["f"]

    def read(rows):
        return np.array([float(python(*row, n)) for row, n in zip(rows.tolist(), INTEGERS, strict=True)])

    x = leaf(REALS)
    y = compiled(body, helpers)(x)
    close(y, read(np.array(REALS)))
    slopes = [(read(REALS + step) - read(REALS - step)) / 2e-6 for step in 1e-6 * np.eye(2)]
    close(torch.autograd.grad(y.sum(), x)[0], np.stack(slopes, 1), 1e-6)


def lines(text):
    """A semicolon ends a line, and each `>` after it is a level of indentation."""
    parts = [part.strip() for part in text.split(";")]
    return "\n".join("    " * (len(part) - len(part.lstrip(">"))) + part.lstrip("> ") for part in parts)


@pytest.mark.parametrize(
    "body",
    [
        "if a <= 0:; > return 0; return ti.sqrt(a) * b",
        "if a > 1:; > return 1; elif a > 0:; > b *= 2; > if b > 1:; >> return b; else:; > return a * a; return a + b",
        "if n > 2:; > return b; return vector(a, b)[n]",
        "for k in range(n):; > a *= b; > if abs(a) > 1:; >> return a * k; return -a",
        "for k in range(n):; > return a; return b",
        "for k in range(n):; > if k == 3:; >> return k; > if a < 0:; >> return a; return 2",
        "while True:; > a *= 0.5; > if abs(a) < 0.2:; >> return a",
        "for k in range(n):; > for j in range(3):; >> a += 0.3 * b; >> if j == 1:; >>> break;"
        ">> if k == 2:; >>> return a; > b *= 0.9; return a * b",
        "for k in ti.static(range(3)):; > if vector(a, b)[k] < 0:; >> return (k + 1) * a; return b",
        "for k in ti.static(range(5)):; > if k > n:; >> break; > if k == n - 2:; >> continue; > a *= b; return a",
        "for k in ti.static(range(5)):; > if k == 3:; >> break; > k += 1; > a += k * b; return a",
        "for k, (u, w) in ti.static(enumerate([(1, a), (3, b)])):; > a += k * u * w; return a",
        "for entry in ti.static(reversed(vector(a, b))):; > b = b * 0.5 + entry; return b",
        "for _ in range(2):; > for _ in range(n):; >> a *= b; return a",
    ],
)
def test_control_flow_is_pythons(body):
    assert_means_python(lines(body))


def test_an_early_return_may_give_a_tuple_vector_or_struct():
    helpers = """
    @ti.func
    def hit(a, b, n):
        for k in range(n):
            if a * k > 1:
                return k, vector(a, b), ti.Struct(depth=a * b)
        return -1, vector(b, a), ti.Struct(depth=0)
    """
    assert_means_python("k, v, s = hit(a, b, n)\nreturn k + v[0] * v[2] + s.depth", helpers)


@pytest.mark.parametrize("count", [3, 37])
def test_a_stage_may_return_early(count):
    @dl.stage
    def root(now, next, p, i):
        if now.x[i] <= 0:
            next.x[i] = 3 * now.x[i]
            return
        next.x[i] = ti.sqrt(now.x[i])

    def stepped(x):
        sim = dl.Simulator(state={"x": x.detach()}, stages=[root.over(count)])
        return dl.rollout(sim, sim.initial_state(x=x), 1).x[-1, 0]

    assert_matches(stepped, lambda x: torch.where(x > 0, x.abs().sqrt(), 3 * x), leaf(torch.randn(count)))


def test_a_kernel_may_return_from_its_outermost_loop(shared_by_threads):
    @dl.op(outputs={"y": "x"})
    def until_negative(x: Array, y: Array):
        for i in x:
            if x[i] < 0:
                return
            y[i] = x[i] ** 2

    x = leaf(torch.linspace(1, -1, 1000))
    with shared_by_threads():
        assert_matches(until_negative, lambda x: x.relu() ** 2, x)


@pytest.mark.parametrize(
    "body",
    [
        "(x, y), z = (a, b), n; [u, *rest] = x, y, z; return u * rest[0] + rest[1]",
        "_, y = a, vector(a, b); if a > 0:; > _, b = y, a; return y[2] * b",
        "t = a, b; for k in range(n):; > t = t[1], t[0] * a; return t[0] + 2 * t[1]",
        "v = 0.0; v += vector(a, b); return v[2]",
        "x: float = n; y: float; v: vec3 = vector(a, b); return x * v[2]",
        "z = ti.sin(y := a * 2); return z + y",
        "name, nothing, function = 'text', None, vector; return function(a, b)[2]",
        "m = ti.Matrix([[a, b], [1, 2]]); m @= m; return m[0, 1]",
        "t = [a]; t.append(b); b = 0.0; return t[0] * t[1]",
        "s = ti.Struct(x=a) if a > 0 else ti.Struct(x=b); return s.x",
        "x = 0; x = abs(a); return vector(a, b)[int(x)] + x",
        "return ti.Vector([*vector(a, b), 1.0]).norm()",
        "return max(vector(a, b)) + 2 * min([a, b]) + 3 * sum(vector(a, b)) + sum(a * k for k in range(3))",
        "return a * (any([a > 0, b > 0]) + 2 * all([a > 0, b > 0]))",
        "return sum([k * p * q for k, (p, q) in enumerate(zip(TABLE, vector(a, b)))])",
        "return a * (round(n + 0.5) + 10 * round(-0.5 - n) + 100 * round(a))",
        "table = TABLE; return table[2] + (vector(a, b) * TABLE)[1]",
        "return divmod(a, b)[0] + divmod(a, b)[1] + a % 0.5 + a % -0.3",
        "one = n * 0 + 1.0; return a * (one // 0.1 + one % 0.1 + (one * 1e22) % 3 + one % math.inf)",
        "return a * 10**10 / 2**32 + ((a > 0) >> 1)",
        "h = n * 1103515245 + 12345; return a * (h % 65536 + (h % 2**31 + (h & 0xFFFFFFFF)) % 1000)",
    ],
)
def test_assignments_and_built_in_functions_are_pythons(body):
    assert_means_python(lines(body))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_floats_are_divided_as_in_python_at_every_multiple(dtype):
    @dl.op(outputs={"quotient": "x", "rest": "x"})
    def divide(x: Array, period: float, quotient: Array, rest: Array):
        for i in x:
            quotient[i], rest[i] = x[i] // period, x[i] % period

    multiples = torch.arange(-300, 300, dtype=dtype) * 0.1
    x = torch.cat([multiples, multiples.nextafter(multiples + 1), multiples.nextafter(multiples - 1), multiples / 7])
    for period in (0.1, -0.1):
        quotient, rest = divide(x, period)
        wanted = np.divmod(x.numpy(), x.new_tensor(period).numpy())
        assert quotient.tolist() == wanted[0].tolist()
        torch.testing.assert_close(rest, torch.tensor(wanted[1]), rtol=0, atol=30 * torch.finfo(dtype).eps)
        assert ((rest / period >= 0) & (rest / period <= 1)).all()


def test_a_function_takes_what_python_would_pass_it():
    helpers = """
    AXES = [ti.Vector([1.0, 0.5])]

    @ti.func
    def apply(function, x, axis: vec2, gain=None) -> tuple[float, float]:
        if ti.static(gain is None):
            gain = 2.0
        return gain * function(x), axis[1]

    class Base:
        @ti.func
        def force(self, x):
            return x * x

    class Derived(Base):
        @ti.func
        def force(self, x):
            return super().force(x) + 1

    spring = Derived()
    """
    assert_means_python("return apply(spring.force, a, AXES[0])[0] * apply(ti.sin, b, AXES[0], a)[0]", helpers)


@pytest.mark.parametrize(
    ("formula", "reference"),
    [
        ("vec3(vec2(a, b), 1).dot(vec3(1, 2, 3))", lambda a, b: a + 2 * b + 3),
        ("mat2(vec2(a, b), vec2(1, 2)).determinant()", lambda a, b: 2 * a - b),
        ("ti.Vector.unit(2, n % 2).dot(vec2(a, b))", lambda a, b: torch.where(torch.tensor(INTEGERS) % 2 == 0, a, b)),
        ("ti.f64(1) * a + ti.i32(2.5) + ti.assume_in_range(n, 0, 0, 9) * 0", lambda a, b: a + 2),
    ],
)
def test_taichis_constructors(formula, reference):
    assert_matches(compiled(f"return {formula}"), lambda x: reference(*x.T), leaf(REALS))


@pytest.mark.parametrize(
    ("body", "error", "cure"),
    [
        ("return python_abs(a)", TypeError, "ti.select"),
        ("return sum([e for e in vector(a, b) if e > 0])", TypeError, "ti.select"),
        ("return math.sqrt(a)", TypeError, "ti.sqrt"),
        ("return np.sin(a)", TypeError, "ti.sin"),
        ("for k in ti.static(range(n)):; > a += 1; return a", TypeError, "Use a constant"),
        ("t = [a]; for k in range(n):; > t.append(b); return sum(t)", TypeError, "ti.Vector"),
        ("v = 0.0; for k in range(n):; > v += vector(a, b); return v[0]", ValueError, "Start it with"),
        ("TABLE[0] = a; return a", ValueError, "Copy it to a variable"),
        ("return vec3(a, b)[0]", TypeError, "has 2 entries"),
        ("if a > 0:; > return a; return vector(a, b)", TypeError, "all the same"),
        ("if a > 0:; > return a", TypeError, "without a return"),
        ("if n == 0:; > return a; return f(a, b, n - 1)", RecursionError, "Use a loop"),
        ("def g():; > pass; return a", SyntaxError, "ti.func outside"),
        ("return (lambda: a)()", SyntaxError, "Use a ti.func"),
        ("for k in range(ti.u32(n) - 1):; > a += 1; return a", OverflowError, "32 bits"),
        ("return 3 ** (n + 40) % 5", OverflowError, "each product"),
    ],
)
def test_a_refusal_names_its_line_and_cure(body, error, cure):
    with pytest.raises(error, match=rf"<source \d+>, line \d+: `.*{cure}"):
        compiled(lines(body))(leaf(REALS))


def test_an_error_in_a_plain_kernel_is_not_hidden_by_another():
    @ti.kernel
    def misspelt(x: Array):
        x[0] = ti.sine(1.0)

    with pytest.raises(ti.TaichiCompilationError, match="sine"), dl.Tape():
        misspelt(torch.zeros(1))


def test_a_kernels_result_is_refused():
    def first(x: Array, y: Array):
        return x[0]

    with pytest.raises(TypeError, match="Write it to an array"):
        dl.op(outputs={"y": "x"})(first)(torch.zeros(1))


def test_a_kernel_takes_booleans_unsigned_integers_and_defaults():
    @dl.op(outputs={"y": "x"})
    def scale(x: ti.types.ndarray(dtype=float), y: Array, is_on: bool, seed: ti.u32, gain: float = 3.0):
        for i in range(len(x)):
            y[i] = gain * x[i] * (seed >> 30) if is_on else 0

    assert_matches(lambda x: scale(x, True, 2**32 - 1) + scale(x, False, 1), lambda x: 9 * x, leaf([1.0, 2.0]))


def test_a_kernel_may_be_a_method():
    @ti.data_oriented
    class Spring:
        stiffness = 2.0

        @ti.func
        def force(self, x):
            return -self.stiffness * x

        @ti.kernel
        def pull(self, x: Array, y: Array):
            for i in x:
                y[i] = self.force(x[i])

    spring = Spring()
    for spring.stiffness in (2.0, 3.0):
        x, y = leaf([1.0]), torch.zeros(1, dtype=torch.float64)
        with dl.Tape():
            spring.pull(x, y)
        assert y.item() == torch.autograd.grad(y, x)[0].item() == -spring.stiffness


OUTSIDE = """
class Settings:
    gain = 1.0

    def get(self):
        return self.gain

    __call__ = get
    vector = property(lambda self: ti.Vector([self.gain, 0.0]))

settings, tensor, struct, axis, zero = Settings(), torch.ones(2), ti.Struct(gain=1.0), ti.Vector([1.0]), 0.0
layers = [settings]

def gain_of(owner):
    return owner.gain

def first_gain():
    return layers[0].gain * tensor[1].item()

@ti.func
def member(copy, default: ti.template() = axis):
    return copy.gain * default[0]
"""


@pytest.mark.parametrize(
    ("formula", "change"),
    [
        ("settings.get()", "Settings.gain = 2.0"),
        ("settings()", "settings.gain = 2.0"),
        ("settings.vector[0]", "settings.gain = 2.0"),
        ("getattr(settings, 'gain')", "settings.gain = 2.0"),
        ("gain_of(settings)", "settings.gain = 2.0"),
        ("first_gain()", "settings.gain = 2.0"),
        ("first_gain()", "tensor[1] = 2"),
        ("sum([layer.gain for layer in layers])", "settings.gain = 2.0"),
        ("float(tensor[0])", "tensor[0] = 2"),
        ("member(struct)", "struct.gain = 2.0"),
        ("member(struct)", "axis[0] = 2"),
        ("1 + (ti.atan2(zero, -1.0) < 0)", "zero = -0.0"),
    ],
)
def test_a_changed_python_value_is_seen(formula, change, monkeypatch):
    names = defined(f"{OUTSIDE}\ndef kernel(x: Array, y: Array):\n    y[0] = {formula}\n", torch=torch, Array=Array)
    op, traces, trace = dl.op(outputs={"y": "x"})(names["kernel"]), [], kernel_tracing.trace
    monkeypatch.setattr(kernel_tracing, "trace", lambda *given: traces.append(given) or trace(*given))
    assert op(torch.zeros(1)).item() == op(torch.zeros(1)).item() == 1
    exec(change, names)
    assert op(torch.zeros(1)).item() == op(torch.zeros(1)).item() == 2
    assert len(traces) == 2


def test_taichi_is_left_as_it_was_by_whatever_happens_during_a_trace():
    """The first attempt is interrupted. In the second, another kernel compiles, and another thread uses Taichi."""
    attempts, lengths = itertools.count(), []

    @dl.op(outputs={"y": "x"})
    def inner(x: Array, y: Array):
        y[0] = ti.math.vec2(0.1)[0]

    def measure():
        lengths.append((ti.math.vec2(1, 2) + ti.Vector([2, 2])).norm())

    def meanwhile():
        if next(attempts) == 0:
            raise KeyboardInterrupt
        other = threading.Thread(target=measure)
        other.start()
        other.join()
        return inner(torch.zeros(1)).item()

    @dl.op(outputs={"y": "x"})
    def outer(x: Array, y: Array):
        if x[0] == 0:
            y[0] = meanwhile() + ti.math.vec2(0.1)[0]

    with pytest.raises(KeyboardInterrupt):
        outer(leaf([0.0]))
    assert outer(leaf([0.0])).item() == float(np.float32(0.1)) + 0.1
    measure()
    assert lengths == [5, 5]
