"""Takes the place of Taichi's C++ core while a kernel is traced, and builds IR from each call that it gets."""

import contextlib
import functools
import json
import math
import threading
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
from torch import Tensor

from difflab.compiler.frontend import operations, random, vectors
from difflab.compiler.frontend.arrays import WHOLE_ARRAY, ArrayView
from difflab.compiler.frontend.expressions import Expression, unwrap, wrap, wrap_value
from difflab.compiler.frontend.internals import Expr, core, impl, ops
from difflab.compiler.frontend.tracer import Tracer
from difflab.compiler.ir.nodes import BOOL, INDEX, Fault, Value, integer_range, is_float
from difflab.language import ti

_ATOMICS = "add", "sub", "mul", "min", "max", "bit_and", "bit_or", "bit_xor"
_LOOP_HINTS = "parallelize", "block_dim", "bit_vectorize"  # the prover decides instead
_FACTORS_APART = (
    "has equal singular values or eigenvalues, and its factors are stored. There they have no gradient of their own. "
    "Combine them, into a stress or a rotation say, in the kernel that finds them."
)
_INSTEAD = {
    "bool": "Test it with `if` in a ti.func, or use ti.select.",
    "index": "Use a constant, or a `for` straight over the `range`.",
    "float": "Use Taichi's functions, as ti.sqrt for math.sqrt.",
}
_NUMBERS: Any = int, float, np.integer, np.floating, np.bool_
_TYPES = {"f32", "f64", BOOL, *(f"{sign}{bits}" for sign in "iu" for bits in (8, 16, 32, 64))}


@contextlib.contextmanager
def replaced(owner: object, values: Mapping[str, object]) -> Iterator[None]:
    """Set attributes of a module or class for a while."""
    before = {name: vars(owner)[name] for name in values.keys() & vars(owner).keys()}
    try:
        for name, value in values.items():
            setattr(owner, name, value)
        yield
    finally:
        for name in values.keys() & vars(owner).keys():
            if name in before:
                setattr(owner, name, before[name])
            else:
                delattr(owner, name)


class _Runtime(threading.local, impl.PyTaichi):  # type: ignore[misc]
    """Other threads find what was there before, and so may go on using Taichi's vectors in Python."""

    def __init__(self, before: object) -> None:
        self.__dict__.update(vars(before))


@contextlib.contextmanager
def standing_in(tracer: Tracer) -> Iterator["Core"]:
    """Any runtime of the user's is set aside meanwhile, and none is started."""
    own = Core(tracer)
    runtime = _Runtime(impl.get_runtime())
    runtime.__dict__.update(
        vars(impl.PyTaichi()),
        prog=own,
        compiling_callable=own,
        current_kernel=own,
        inside_kernel=True,
        default_fp=getattr(ti, tracer.precision),
        src_info_stack=[""],
        short_circuit_operators=True,
        unrolling_limit=0,
        print_full_traceback=True,
    )
    functions = {
        "Expr": Expression,
        "value_cast": own.cast,
        "bits_cast": own.reinterpret,
        "make_rand_expr": own.random,
        "expr_assume_in_range": lambda value, *_: wrap(value),
        **{f"expr_atomic_{name}": functools.partial(own.update, name) for name in _ATOMICS},
    }
    operators = {
        f"_{arity}_operation": own.operator(getattr(ops, f"_{arity}_operation"), apply)
        for arity, apply in (("unary", own.unary), ("binary", tracer.binary), ("ternary", own.select))
    }
    with (
        replaced(impl, {"pytaichi": runtime, "subscript": own.subscript}),
        replaced(core, functions),
        replaced(ops, operators),
        replaced(ti.lang.expr, {"make_constant_expr": own.constant}),
        replaced(Expr, {f"__{kind}__": own.conversion(kind) for kind in ("bool", "index", "float")}),
        _compounds_in_precision(),
    ):
        yield own


class Core:
    """Also Taichi's program, its current kernel, and that one's builder of syntax trees."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer, self._builder = tracer, tracer.builder

    def __getattr__(self, name: str) -> Callable[..., None]:
        return (lambda *_: None) if name in _LOOP_HINTS else self._refuse(name)

    def _refuse(self, name: str) -> NoReturn:
        self._tracer.refuse(
            f"uses Taichi's {name}, which difflab does not compile. Write it out with plain arithmetic."
        )

    def _type(self, dtype: object) -> str:
        return str(dtype) if str(dtype) in _TYPES else self._refuse(f"type {dtype}")

    def config(self) -> object:
        return types.SimpleNamespace(arch=ti.cpu, debug=False)

    def strictly_serialize(self) -> None:
        self._tracer.is_next_loop_serial = True

    def ast_builder(self) -> "Core":
        return self

    # Arithmetic

    def constant(self, number: Any, dtype: object) -> Any:
        """A Python number. An integer has 32 bits if those hold it."""
        if not isinstance(number, _NUMBERS):
            self._tracer.refuse(f"uses {_describe(number)}", TypeError)
        b, natural = self._builder, _type_of_number(number, self._tracer.precision)
        type = natural if dtype is None else self._type(dtype)
        return wrap_value(b.constant(number, type) if is_float(type) else b.cast(b.constant(number, natural), type))

    def conversion(self, kind: str) -> Callable[[object], NoReturn]:
        """For plain Python, which would otherwise take any expression for true."""

        def convert(expression: object) -> NoReturn:
            problem = "needs, when the kernel compiles, a value that is known only at run time."
            self._tracer.refuse(f"{problem} {_INSTEAD[kind]}", TypeError)

        return convert

    def cast(self, operand: Expression, dtype: object) -> Expression:
        return self._tracer.each(functools.partial(self._builder.cast, type=self._type(dtype)), operand)

    def reinterpret(self, operand: Expression, dtype: object) -> Expression:
        if self._type(dtype)[1:] != operand.type[1:]:
            self._tracer.refuse(f"reads the bits of {operand.type} as {dtype}. Give both one size.", TypeError)
        return self._tracer.each(functools.partial(self._builder.reinterpret, type=str(dtype)), operand)

    def random(self, dtype: object, info: object) -> Expression:
        return Expression([random.draw(self._tracer, self._type(dtype))])

    def operator(self, original: Callable[..., Any], apply: Callable[..., Value]) -> Callable[..., Any]:
        """Taichi's own still serves for Python's numbers."""

        def operation(function: Callable[..., Any], in_python: object, *operands: object) -> Any:
            if not any(isinstance(operand, Expr | ArrayView) for operand in operands):
                return original(function, in_python, *operands)
            named = functools.partial(apply, function.__name__.removeprefix("expr_"))
            return wrap(self._tracer.each(named, *map(unwrap, operands)))

        return operation

    def unary(self, op: str, x: Value) -> Value:
        if op == "frexp":
            self._refuse(op)
        operand = self._tracer.integer(x, "an operand") if op in operations.BITWISE else x
        return operations.unary(self._builder, op, operand, self._tracer.precision)

    def select(self, op: str, *operands: Value) -> Value:
        return operations.select(self._builder, *operands)

    def apply(self, op: str, value: object) -> Any:
        """An operation of the IR that Taichi lacks."""
        return wrap(self._tracer.each(functools.partial(self._builder.op, op), unwrap(value)))

    def declare_factors(self, *parts: object) -> None:
        b = self._builder
        entries = tuple(entry for part in parts for entry in unwrap(part).read())
        b.append("factors", BOOL, entries, Fault(ValueError, f"{b.position} {_FACTORS_APART}"))

    # Vectors and matrices

    def make_matrix_expr(self, shape: Sequence[int], dtype: object, entries: Sequence[Expression], info: object) -> Any:
        if isinstance(dtype, core.DataType) and str(dtype).startswith("["):
            self._tracer.refuse("builds a matrix of vectors. Use ti.Matrix.rows or ti.Matrix.cols.", TypeError)
        type, values = self._type(dtype), [value for entry in entries for value in entry.read()]
        if len(values) != math.prod(shape):
            self._tracer.refuse(f"has {len(values)} entries for a value of shape {tuple(shape)}. Give each.", TypeError)
        return Expression([self._builder.cast(value, type) for value in values], tuple(shape))

    def expand_exprs(self, expressions: Sequence[Expression]) -> list[Any]:
        return [wrap(Expression([entry])) for expression in expressions for entry in expression.read()]

    def subscript(self, builder: object, whole: Any, *indices: object) -> Any:
        if isinstance(whole, Expr):
            return wrap(vectors.subscript(self._tracer, whole.ptr, indices))
        return whole[indices[0] if len(indices) == 1 else indices]

    # Statements

    def expr_var(self, first: Expression, info: object) -> Expression:
        return self._tracer.declare(first)

    def expr_assign(self, target: Expression, value: Expression, info: object) -> None:
        target.write(self._fitted(value, target))

    def update(self, op: str, target: Expression, operand: Expression) -> Expression:
        """An atomic call, or `+=`. Unless a stage says otherwise, iterations that could clash run in order."""
        b, old, entries = self._builder, target.snapshot().read(), self._fitted(operand, target)
        terms = (
            [operations.unary(b, "neg", entry, self._tracer.precision) for entry in entries] if op == "sub" else entries
        )
        held = target.update_atomically("add" if op == "sub" else op, terms)
        if held is not None:
            return Expression(held, target.shape)
        if op not in ("add", "sub") or not target.add(terms):
            target.write([self._tracer.binary(op, *pair) for pair in zip(old, entries, strict=True)])
        return Expression(old, target.shape)

    def _fitted(self, value: Expression, target: Expression) -> Sequence[Value]:
        if value.shape not in ((), target.shape):
            self._tracer.refuse(f"writes a value of shape {value.shape} to one of shape {target.shape}. Give them one.")
        return value.spread(target.shape)

    def create_print(self, contents: Sequence[str | Expression], formats: Sequence[str | None], info: object) -> None:
        pairs = zip(contents, formats, strict=True)
        template = [part if isinstance(part, str) else [part.type, part.shape, spec or ""] for part, spec in pairs]
        numbers = [entry for part in contents if not isinstance(part, str) for entry in part.read()]
        self._builder.append("print", BOOL, tuple(numbers), json.dumps(template))


def _type_of_number(number: Any, precision: str) -> str:
    if isinstance(number, bool | np.bool_):
        return BOOL
    if isinstance(number, int | np.integer):
        for type in (INDEX, "i64", "u64"):
            lowest, highest = integer_range(type)
            if lowest <= int(number) <= highest:
                return type
    return precision


def _describe(value: object) -> str:
    """What stands where a number should, and the cure."""
    if value is None:
        return "None as a number, which is what a function without a `return` gives. Return a value."
    if isinstance(value, ArrayView):
        return WHOLE_ARRAY
    if isinstance(value, Tensor):
        return "a tensor from outside. Pass it as an argument, or make it a parameter."
    name = "struct" if isinstance(value, ti.Struct) else f"Python {type(value).__name__}"
    return f"a {name} as a number. Give it a number or vector."


@contextlib.contextmanager
def _compounds_in_precision() -> Iterator[None]:
    """A type such as `ti.math.vec3` or a `ti.dataclass` takes `float` for float32 when it is made, in any kernel."""

    def widened(dtype: Any) -> Any:
        is_float32 = isinstance(dtype, core.DataType) and dtype == ti.f32
        return impl.get_runtime().default_fp if is_float32 and impl.inside_kernel() else dtype

    def reading(name: str, change: Callable[[Any], Any]) -> property:
        return property(lambda self: change(vars(self)[name]), lambda self, value: vars(self).update({name: value}))

    matrices, structs = ti.lang.matrix.MatrixType, ti.lang.struct.StructType
    members = reading("members", lambda members: {name: widened(dtype) for name, dtype in members.items()})
    with replaced(matrices, {"dtype": reading("dtype", widened)}), replaced(structs, {"members": members}):
        yield
