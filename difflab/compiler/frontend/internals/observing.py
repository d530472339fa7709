"""Lets an observer watch Taichi translate a kernel, and take over parts of that."""

import ast
import collections
import contextlib
import copy
import dataclasses
import functools
import importlib
import math
import operator
import textwrap
import types
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, Protocol

from difflab.compiler.frontend.internals import (
    ATOMIC_EXPRESSIONS,
    Expr,
    core,
    impl,
    is_integer,
    is_truth,
    kernels,
    matrix,
    ops,
    variable,
)
from difflab.language import ti

_Builder, _builder = ti.lang.ast.ast_transformer.ASTTransformer, ti.lang.ast.ast_transformer.build_stmt

_SPARE_ENTRIES = 4  # of a stack: its first zero, a conditional's result, and one that stays empty
_OPERATOR_NAMES = {"expr_bit_and": "and_", "expr_python_mod": "mod", "expr_mod": "raw_mod", "expr_div": "raw_div"}


@dataclasses.dataclass
class Site:
    """One node of kernel source, at the moment Taichi translates it."""

    scope: Any  # one call of a kernel or ti.func
    node: Any

    @property
    def file(self) -> str:
        return str(self.scope.file)

    @property
    def line(self) -> int:
        return int(self.node.lineno + self.scope.lineno_offset)

    @property
    def function(self) -> ast.AST:
        """The source of the kernel or ti.func that it is in."""
        return ast.parse(textwrap.dedent("\n".join(self.scope.src)))

    def translate(self) -> Any:
        """Do what Taichi would have done with this node."""
        return getattr(_Builder, f"build_{type(self.node).__name__}")(self.scope, self.node)

    def evaluate(self, child: ast.AST) -> Any:
        _builder(self.scope, child)
        return self.result(child)

    def result(self, child: ast.AST) -> Any:
        """What an already translated child came to."""
        return getattr(child, "ptr", None)

    def replace_outer(self, choose: Callable[[object, str, Any], Any]) -> None:
        """If this name is no local, let `choose` give its value from its namespace, its name and what it is now."""
        name, values, function = self.node.id, self.scope.global_vars, self.scope.func.func
        if name in values and name not in function.__code__.co_varnames:
            cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
            values[name] = choose(cells.get(name, function.__globals__), name, values[name])

    def wrapper(self, child: ast.AST) -> str:
        """Which of `ti.static`, `ti.grouped` and `ti.ndrange` the child is a call of, if any."""
        return str(_Builder.get_decorator(self.scope, child))

    def is_static(self, child: ast.AST) -> bool:
        return self.wrapper(child) == "static"

    @property
    def is_in_kernel(self) -> bool:
        """Not in a function that it calls."""
        return bool(self.scope.is_kernel)

    @property
    def is_compiled_apart(self) -> bool:
        """In a `ti.real_func`, which cannot see the kernel's arguments."""
        return bool(self.scope.is_real_function)

    def translate_loop(self, enter: Callable[[list[Any]], object]) -> None:
        """Translate a run-time `for`, and call `enter` with its variables just before its body."""
        names, first = _Builder.get_for_loop_targets(self.node), ast.copy_location(_Callback(), self.node)
        first.call = lambda: enter([self.scope.get_var_by_name(name) for name in names])
        with replaced(self.node, {"body": [first, *self.node.body]}):
            self.translate()

    def translate_serial_loop(
        self, bounds: Sequence[tuple[Any, Any]], backwards: bool, enter: Callable[[list[Any], Any], None]
    ) -> None:
        """Translate an outermost `for` over these ranges so that one thread runs it, in a known order.

        `enter` gets its variables, and the number that the iteration has when the loop runs forwards.
        """
        scope, builder = self.scope, self.scope.ast_builder
        if not backwards:  # the body may change what they read. An adjoint allows no variable here, nor such a body.
            bounds = _fixed(bounds)
        lengths = [ti.max(ti.cast(stop, ti.i32) - ti.cast(start, ti.i32), 0) for start, stop in bounds]
        count, turn = Expr(functools.reduce(operator.mul, lengths, 1)), Expr(builder.make_id_expr(""))
        with scope.loop_scope_guard(), scope.variable_scope_guard():
            ti.loop_config(serialize=True)
            builder.begin_frontend_range_for(turn.ptr, Expr(0).ptr, count.ptr, core.DebugInfo(""))
            rest = number = variable(count - 1 - turn if backwards else turn)
            indices: list[Any] = []
            for axis in reversed(range(len(bounds))):
                indices.insert(0, variable(ti.cast(bounds[axis][0], ti.i32) + (rest % lengths[axis] if axis else rest)))
                rest = rest // lengths[axis]
            self._translate_body(indices, lambda variables: enter(variables, number))
            builder.end_frontend_range_for()

    def translate_nest(self, bounds: Sequence[tuple[Any, Any]], enter: Callable[[list[Any]], None]) -> None:
        """Translate a `for` over several ranges as one loop in another, where Taichi would divide one long count."""
        scope, builder = self.scope, self.scope.ast_builder
        ends = _fixed(bounds)
        with scope.loop_scope_guard(), scope.variable_scope_guard():
            indices = [Expr(builder.make_id_expr("")) for _ in bounds]
            for index, (start, stop) in zip(indices, ends, strict=True):
                builder.begin_frontend_range_for(index.ptr, start.ptr, stop.ptr, core.DebugInfo(""))
            self._translate_body([variable(index) for index in indices], enter)
            for _ in bounds:
                builder.end_frontend_range_for()

    def _translate_body(self, indices: list[Any], enter: Callable[[list[Any]], None]) -> None:
        variables = [variable(matrix(indices))] if self.wrapper(self.node.iter) == "grouped" else indices
        for name, value in zip(_Builder.get_for_loop_targets(self.node), variables, strict=True):
            self.scope.create_variable(name, value)
        enter(variables)
        ti.lang.ast.ast_transformer.build_stmts(self.scope, self.node.body)

    def is_in_static_loop(self) -> bool:
        return bool(self.scope.is_in_static_for())


def _fixed(bounds: Sequence[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    return [(variable(ti.cast(start, ti.i32)), variable(ti.cast(stop, ti.i32))) for start, stop in bounds]


class _Callback(ast.stmt):
    """A statement that runs Python while it is translated."""

    call: Callable[[], object]


class Observer(Protocol):
    """Takes over the translation of each kind of node for which it has an `on_<Kind>(site)` method."""

    scatters: bool  # whether the kernel traced so far adds to memory that other threads may add to

    def begin(self, argument: Callable[[str], Any]) -> None: ...

    def combine(self, operator: str, left: Any, right: Any, apply: Callable[[Any, Any], Any]) -> Any:
        """Takes over each binary operation."""

    def declare(self, value: Any, make: Callable[[Any], Any]) -> Any:
        """Takes over the making of each local variable."""

    def note_cast(self, result: Any, value: Any) -> None: ...

    def note_vector(self, result: Any, entries: Sequence[Any]) -> None: ...

    def note_change(self, address: int) -> None:
        """The expression at this address is assigned to."""


@contextlib.contextmanager
def replaced(owner: object, values: Mapping[str, object]) -> Iterator[None]:
    before = {name: getattr(owner, name) for name in values}
    # A dtype read from the configuration is a reference into it, and would change with it.
    before = {name: copy.deepcopy(old) if isinstance(old, core.DataType) else old for name, old in before.items()}
    try:
        for name, value in values.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(owner, name, value)


class Stores:
    """Counts the values stored in each local variable, which an adjoint may have to keep on a stack.

    Left to size its stacks, Taichi gives their 8-byte header 4 bytes, so a full one overwrites its neighbour.
    """

    def __init__(self) -> None:
        self._counts = collections.Counter[int]()
        self._wholes: dict[int, tuple[Any, Any]] = {}  # of each part, which is held so that its address stays its own

    @property
    def stack_size(self) -> int:
        return max(self._counts.values(), default=0) + _SPARE_ENTRIES

    def _whole(self, target: Any) -> Any:
        return self._wholes.setdefault(target.get_raw_address(), (target, target))[1]

    def note_part(self, part: Any, of: Any) -> Any:
        if of.is_tensor() and not of.is_lvalue() and of.get_raw_address() not in self._wholes:
            self.note_store(of)  # Taichi puts it in a variable of its own
        self._wholes[part.get_raw_address()] = part, self._whole(of)
        return part

    def note_store(self, target: Any) -> None:
        if not (whole := self._whole(target)).is_external_tensor_expr():
            self._counts[whole.get_raw_address()] += math.prod(target.get_shape() or ())


def _counted(value: Any) -> Any:
    """Taichi's arithmetic on comparisons keeps one bit, so that (x > 0) - (x < 0) is never -1. Python's counts."""
    return ops.cast(value, ti.i32) if is_truth(value) else value


def _counting(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return functools.wraps(function)(lambda value: function(_counted(value)))


@contextlib.contextmanager
def operations_observed(observer: Observer, stores: Stores) -> Iterator[None]:
    binary, initialise, cast, assign = ops._binary_operation, impl.expr_init, ops.cast, ops.assign
    reductions: Any = importlib.import_module("taichi.lang.matrix_ops")  # which Taichi imports late
    make_matrix = ti.lang.matrix.make_matrix
    index, index_many = core.ASTBuilder.expr_subscript, core.subscript_with_multiple_indices

    def declare(value: Any) -> Any:
        if isinstance(made := observer.declare(value, initialise), Expr) and made.ptr.is_lvalue():
            stores.note_store(made.ptr)
        return made

    def part(builder: Any, whole: Any, *rest: Any) -> Any:
        return stores.note_part(index(builder, whole, *rest), whole)

    def parts(whole: Any, *rest: Any) -> Any:
        return stores.note_part(index_many(whole, *rest), whole)

    def combine(ours: Callable[..., Any], pythons: object, left: Any, right: Any) -> Any:
        name = _OPERATOR_NAMES.get(ours.__name__) or ours.__name__.removeprefix("expr_")
        if name in ("add", "sub", "bit_shl"):
            left, right = _counted(left), _counted(right)
        if name == "pow" and isinstance(right, int) and right < 0 and isinstance(left, Expr) and is_integer(left):
            left = cast(left, float)  # as in Python. Taichi would abort.
        return observer.combine(name, left, right, functools.partial(binary, ours, pythons))

    @functools.wraps(cast)  # or Taichi warns when its own library calls it
    def convert(obj: Any, dtype: Any) -> Any:
        observer.note_cast(result := cast(obj, dtype), obj)
        return result

    def gather(arr: Sequence[Any], dt: Any = None) -> Any:
        observer.note_vector(result := make_matrix(arr, dt), arr)
        return result

    def change(update: Callable[[Any, Any], Any], target: Any, value: Any) -> Any:
        if isinstance(target, Expr | core.Expr):
            observer.note_change(getattr(target, "ptr", target).get_raw_address())
            stores.note_store(getattr(target, "ptr", target))
        return update(target, value)

    names = [f"expr_atomic_{name}" for name in ATOMIC_EXPRESSIONS]
    with (
        replaced(ops, {"_binary_operation": combine, "cast": convert, "assign": functools.partial(change, assign)}),
        replaced(core, {name: functools.partial(change, getattr(core, name)) for name in names}),
        replaced(ops, {"neg": _counting(ops.neg)}),
        replaced(reductions, {name: _counting(getattr(reductions, name)) for name in ("sum", "trace")}),
        replaced(impl, {"expr_init": declare}),
        replaced(core.ASTBuilder, {"expr_subscript": part}),
        replaced(core, {"subscript_with_multiple_indices": parts}),
        replaced(ti.lang.matrix, {"make_matrix": gather}),
    ):
        yield


@contextlib.contextmanager
def compounds_in_float64() -> Iterator[None]:
    """A type such as `ti.math.vec3` or a `ti.dataclass` takes `float` for float32 when it is made, in any kernel."""

    def widened(dtype: Any) -> Any:
        return ti.f64 if isinstance(dtype, core.DataType) and dtype == ti.f32 else dtype

    def reading(name: str, change: Callable[[Any], Any]) -> property:
        return property(lambda self: change(vars(self)[name]), lambda self, value: vars(self).update({name: value}))

    matrices, structs = ti.lang.matrix.MatrixType, ti.lang.struct.StructType
    try:
        matrices.dtype = reading("dtype", widened)
        structs.members = reading("members", lambda members: {name: widened(t) for name, t in members.items()})
        yield
    finally:
        del matrices.dtype, structs.members


@contextlib.contextmanager
def observed(observer: Observer, extras: Container[str], declare: Callable[[str], Any]) -> Iterator[list[str]]:
    """Yields a list that gains the name of each function as it is inlined."""
    calls: list[str] = []

    def visit(handler: Callable[[Site], Any], scope: Any, node: Any) -> Any:
        node.ptr = handler(Site(scope, node))
        return node.ptr

    def define(scope: Any, node: Any) -> Any:
        calls.append(node.name)
        if not scope.is_kernel:
            return _Builder.build_FunctionDef(scope, node)
        node.returns = None  # Taichi trips over `-> None`
        observer.begin(lambda name: declare(name) if name in extras else scope.get_var_by_name(name))
        _Builder.build_FunctionDef(scope, node)
        return impl.get_runtime().compiling_callable.finalize_params()  # again, with those declared since

    def position(scope: Any, node: Any) -> str:
        # Taichi wraps and underlines the source of every node, which takes half of its tracing time.
        line = node.lineno + scope.lineno_offset
        return f'File "{scope.file}", line {line}, in {scope.func.func.__name__}:\n{scope.src[node.lineno - 1]}\n'

    hooks: dict[str, object] = {"build_FunctionDef": define}
    for name in dir(observer):
        if name.startswith("on_"):
            hooks[f"build_{name[3:]}"] = functools.partial(visit, getattr(observer, name))
    # Taichi finds and formats a function's source again for each call of it.
    readers: dict[str, object] = {
        name: functools.cache(getattr(kernels, name)) for name in ("getsourcefile", "getsourcelines")
    }
    readers["textwrap"] = types.SimpleNamespace(fill=functools.cache(textwrap.fill), dedent=textwrap.dedent)
    _builder.build__Callback = lambda scope, node: node.call()
    with (
        replaced(_builder, hooks),
        replaced(kernels, readers),
        replaced(ti.lang.ast.ast_transformer_utils.ASTTransformerContext, {"get_pos_info": position}),
    ):
        yield calls
