"""Reads a program as plain Python: one statement after another, on float64 numbers that carry their own derivatives."""

import ast
import contextlib
import itertools
import math
import types

import numpy as np

from tests.fuzzing.loop_statements import ROW
from tests.fuzzing.programs import ROWS

_LARGEST = 1e5  # of a value or a slope
_MOST_ITERATIONS = 10**5  # of all `while` loops together. Shrinking a program can make one endless.


class ChaosError(Exception):
    """The program magnifies rounding errors too much for any result to be called right, or it never ends."""


class Dual:
    """A number, and its first and second derivatives along one direction of the inputs."""

    __slots__ = "curvature", "slope", "value"

    def __init__(self, value, slope=0.0, curvature=0.0):
        if not abs(value) + abs(slope) < _LARGEST:
            raise ChaosError
        self.value, self.slope, self.curvature = value, slope, curvature

    def through(self, value, slope, curvature):
        """A function that has this value and these derivatives here."""
        return Dual(value, slope * self.slope, slope * self.curvature + curvature * self.slope**2)

    def __add__(self, other):
        other = dual(other)
        return Dual(self.value + other.value, self.slope + other.slope, self.curvature + other.curvature)

    def __mul__(self, other):
        other = dual(other)
        curvature = self.curvature * other.value + 2 * self.slope * other.slope + self.value * other.curvature
        return Dual(self.value * other.value, self.slope * other.value + self.value * other.slope, curvature)

    def __truediv__(self, other):
        other = dual(other)
        return self * other.through(1 / other.value, -1 / other.value**2, 2 / other.value**3)

    def __sub__(self, other):
        return self + -1 * other

    def __rsub__(self, other):
        return -1 * self + other

    def __gt__(self, other):
        return self.value > dual(other).value

    def __lt__(self, other):
        return self.value < dual(other).value

    def __int__(self):
        return int(self.value)

    __radd__, __rmul__ = __add__, __mul__


def dual(number):
    return number if isinstance(number, Dual) else Dual(float(number))


_duals = np.vectorize(dual, otypes=[object])


def _sin(x):
    x = dual(x)
    return x.through(math.sin(x.value), math.cos(x.value), -math.sin(x.value))


def _cos(x):
    x = dual(x)
    return x.through(math.cos(x.value), -math.sin(x.value), -math.cos(x.value))


def _sqrt(x):
    return x.through(math.sqrt(x.value), 0.5 / math.sqrt(x.value), -0.25 / x.value**1.5)


def _max(a, b):
    """A tie shares its slope."""
    return a if a > b else b if b > a or isinstance(a + b, int | np.integer) else 0.5 * (a + b)


class Array:
    """Loads copy, as they do in a kernel. Slices passed to a kernel share."""

    def __init__(self, cells, reader):
        self.cells, self.shape, self._reader = cells, cells.shape, reader

    def __getitem__(self, index):
        part = self.cells[index]
        if isinstance(part, np.ndarray):
            return part.copy() if self._reader.is_in_kernel else Array(part, self._reader)
        return Dual(part.value) if self._reader.is_detached else part

    def __setitem__(self, index, value):
        self.cells[index] = value if isinstance(value, np.ndarray) else dual(value)

    def fill_(self, value):
        self[...] = value


def _add(array, index, value):
    """Returns what was there. Without a gradient, a sum still passes on that of what it adds to."""
    old, cells = array[index], array.cells if isinstance(array, Array) else array
    cells[index] = cells[index] + value
    return old


class Reader:
    def __init__(self, code):
        self.is_detached = self.is_in_kernel = False
        self._iterations = itertools.count()
        ti = types.SimpleNamespace(
            func=lambda function: function,
            kernel=self._kernel,
            template=lambda: None,
            static=lambda value: value,
            min=min,
            max=_max,
            abs=lambda x: max(x, -1 * x),
            sin=_sin,
            cos=_cos,
            sqrt=_sqrt,
            Vector=_duals,
            Matrix=_duals,
            ndrange=lambda *sides: itertools.product(*(range(*np.atleast_1d(side)) for side in sides)),
            grouped=lambda array: np.ndindex(array.shape),
        )
        dl = types.SimpleNamespace(stage=self._kernel, bookkeeping=self._kernel)
        self.names = {"ti": ti, "dl": dl, "A": None, "no_grad": self._no_grad, "add": _add, "count": self._count}
        exec(code, self.names)

    def array(self, values):
        return Array(_duals(values), self)

    def zeros(self, *shape):
        return self.array(np.zeros(shape))

    def _count(self):
        if next(self._iterations) > _MOST_ITERATIONS:
            raise ChaosError

    def _kernel(self, function):
        def call(*arguments):
            self.is_in_kernel = True
            function(*arguments)
            self.is_in_kernel = False

        return call

    @contextlib.contextmanager
    def _no_grad(self):
        self.is_detached = True
        yield
        self.is_detached = False


class _AsPython(ast.NodeTransformer):
    """Only what Python has no spelling for: a loop over an array's indices, and a sum in place. Loops are counted."""

    def visit_For(self, node):
        if ast.unparse(node.iter) == "g":
            node.iter = ast.parse("range(len(g))", mode="eval").body
        return self.generic_visit(node)

    def visit_While(self, node):
        node.body = [*ast.parse("count()").body, *node.body]
        return self.generic_visit(node)

    def visit_AugAssign(self, node):
        if not isinstance(node.target, ast.Subscript):
            return node
        sign = ast.Constant({ast.Add: 1, ast.Sub: -1}[type(node.op)])
        return ast.Expr(self._sum(node.target, ast.BinOp(node.value, ast.Mult(), sign)))

    def visit_Call(self, node):
        return self._sum(*node.args) if ast.unparse(node.func) == "ti.atomic_add" else self.generic_visit(node)

    def _sum(self, target, value):
        return ast.Call(ast.Name("add", ast.Load()), [target.value, target.slice, value], [])


def read(program, inputs, direction, gathers):
    """The results, and their two derivatives along `direction`. That and the inputs are x and u, each (batch, size)."""
    code = compile(ast.fix_missing_locations(_AsPython().visit(ast.parse(program.source))), "<program>", "exec")
    xs, us = np.vectorize(lambda value, slope: Dual(float(value), float(slope)), otypes=[object])(inputs, direction)
    environments = zip(xs, us, gathers, strict=True)
    results = np.concatenate([_READERS[program.kind](Reader(code), program.settings, *own) for own in environments])
    return np.array([(result.value, result.slope, result.curvature) for result in results]).T


def _op(reader, settings, x, u, gather):
    outputs = reader.zeros(len(x)), reader.zeros(len(x)), reader.zeros(len(x), ROW)
    reader.names["kernel"](reader.array(x), reader.array(x if settings["is_aliased"] else u), gather, *outputs)
    return np.concatenate([output.cells.ravel() for output in outputs])


def _tape(reader, settings, x, u, gather):
    size = len(x)
    h, f, e = reader.array([x] + (ROWS - 1) * [np.zeros(size)]), reader.zeros(size), reader.array(x * u)
    r = reader.zeros(size, ROW)
    reader.names["run"](h, f, e, reader.array(u), gather, r, np.zeros(size, int))
    return np.concatenate([output.cells.ravel() for output in (h, f, e, r)])


def scratch_shapes(size):
    return {"f": (size,), "e": (size,), "w": (size, 2), "c": (size, 4), "r": (size, ROW)}


def _stages(reader, settings, x, u, gather):
    p, size = types.SimpleNamespace(u=reader.array(u), g=gather), len(x)
    for _ in range(settings["steps"] * settings["substeps"]):
        scratch = {name: reader.zeros(*shape) for name, shape in scratch_shapes(size).items()}
        now = types.SimpleNamespace(x=reader.array(x), tally=np.zeros(size, int), **scratch)
        next = types.SimpleNamespace(x=reader.zeros(size))
        for name, extent, _ in settings["sweeps"]:
            for indices in np.ndindex(extent):
                reader.names[name](now, next, p, *indices)
        x = next.x.cells
    return x


_READERS = {"op": _op, "tape": _tape, "stages": _stages}
