"""Reads a program as plain Python: one statement after another, on float64 numbers that carry their own derivatives."""

import contextlib
import itertools
import math
import re
import types

import numpy as np

from tests.fuzzing.programs import ROWS, N


class Dual:
    def __init__(self, value, slopes=0.0):
        self.value, self.slopes = value, slopes

    def __add__(self, other):
        other = dual(other)
        return Dual(self.value + other.value, self.slopes + other.slopes)

    def __mul__(self, other):
        other = dual(other)
        return Dual(self.value * other.value, self.slopes * other.value + self.value * other.slopes)

    def __sub__(self, other):
        return self + -1 * other

    def __gt__(self, other):
        return self.value > other

    __radd__, __rmul__ = __add__, __mul__


def dual(number):
    return number if isinstance(number, Dual) else Dual(float(number))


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

    def add(self, index, value):
        """Without a gradient, a sum still passes on that of what it adds to."""
        old = self[index]
        self.cells[index] = self.cells[index] + value
        return old

    def fill_(self, value):
        self[...] = value


class Reader:
    def __init__(self, program):
        self.is_detached = self.is_in_kernel = False
        ti = types.SimpleNamespace(
            func=lambda function: function,
            kernel=self._kernel,
            template=lambda: None,
            static=lambda value: value,
            max=max,
            sin=lambda x: Dual(math.sin(x.value), math.cos(x.value) * x.slopes),
            cos=lambda x: Dual(math.cos(x.value), -math.sin(x.value) * x.slopes),
            Vector=lambda entries: np.array(list(map(dual, entries))),
            ndrange=lambda *sizes: itertools.product(*map(range, sizes)),
            grouped=lambda array: np.ndindex(array.shape),
        )
        dl = types.SimpleNamespace(stage=self._kernel, bookkeeping=self._kernel)
        self.names = {"ti": ti, "dl": dl, "A": None, "no_grad": self._no_grad, "S": np.s_}
        exec(_as_python(program.source), self.names)

    def array(self, values):
        return Array(np.vectorize(dual, otypes=[object])(values), self)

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


def _as_python(source):
    """Only what Python has no spelling for: a loop over an array's indices, and a sum in place."""
    element = r"([\w.]+)\[((?:[^\[\]]|\[[^\]]*\])*)\]"
    source = source.replace("for i in g:", "for i in range(len(g)):")
    source = re.sub(rf"ti\.atomic_add\({element},", r"\1.add(S[\2],", source)
    return re.sub(rf"{element} ([+-])= (.*)", r"\1.add(S[\2], \g<3>1 * (\4))", source)


def read(program, x, u, gather):
    """The results and their Jacobian to x and then u. Each of the two is (batch, N)."""
    inputs = np.stack([x, u]).ravel()
    x, u = np.array([Dual(*pair) for pair in zip(inputs, np.eye(len(inputs)), strict=True)]).reshape(2, -1, N)
    results = np.ravel(
        [_READERS[program.kind](Reader(program), program.settings, *given, gather) for given in zip(x, u, strict=True)]
    )
    return np.array([r.value for r in results]), np.array([r.slopes + 0 * inputs for r in results])


def _op(reader, settings, x, u, gather):
    y, z = reader.array(np.zeros(N)), reader.array(np.zeros(N))
    reader.names["kernel"](reader.array(x), reader.array(x if settings["is_aliased"] else u), gather, y, z)
    return [y.cells, z.cells]


def _tape(reader, settings, x, u, gather):
    h, f, e = reader.array([x] + (ROWS - 1) * [np.zeros(N)]), reader.array(np.zeros(N)), reader.array(x * u)
    reader.names["run"](h, f, e, reader.array(u), gather)
    return [*h.cells, f.cells, e.cells]


def _stages(reader, settings, x, u, gather):
    p = types.SimpleNamespace(u=reader.array(u), g=gather)
    for _ in range(settings["steps"] * settings["substeps"]):
        shapes = {"f": N, "e": N, "w": (N, 2), "c": (N, 4)}
        scratch = {name: reader.array(np.zeros(shape)) for name, shape in shapes.items()}
        now, next = (
            types.SimpleNamespace(x=reader.array(x), **scratch),
            types.SimpleNamespace(x=reader.array(np.zeros(N))),
        )
        for name, extent, _ in settings["sweeps"]:
            for indices in np.ndindex(extent):
                reader.names[name](now, next, p, *indices)
        x = next.x.cells
    return x


_READERS = {"op": _op, "tape": _tape, "stages": _stages}
