"""Every use of Taichi's private interface. Read this file against Taichi's source before moving the pin."""

import ast
import collections
import contextlib
import copy
import dataclasses
import functools
import inspect
import itertools
import math
import numbers
import operator
import textwrap
import types
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Protocol, TypeVar

import torch
from torch import Tensor

from difflab.language import Array, Lanes, ti

_core, _impl, _kernels, _declarations = ti._lib.core, ti.lang.impl, ti.lang.kernel_impl, ti.lang.kernel_arguments
_Builder, _builder = ti.lang.ast.ast_transformer.ASTTransformer, ti.lang.ast.ast_transformer.build_stmt

_ops, _Expr = ti.lang.ops, ti.lang.expr.Expr
_unobserved_atomic_max = _core.expr_atomic_max

ATOMICS = ("add", "sub", "mul", "min", "max", "and", "or", "xor")
_LARGE_KERNEL = 100  # inlined calls
_SPARE_ENTRIES = 4  # of a stack: its first zero, a conditional's result, and one that stays empty
_OPERATOR_NAMES = {"expr_bit_and": "and_", "expr_python_mod": "mod", "expr_mod": "raw_mod", "expr_div": "raw_div"}

Kind = Literal["array", "int", "float", "static"]
_Function = TypeVar("_Function", bound=Callable[..., Any])


def current_runtime() -> object | None:
    """An object that is replaced by every `ti.init`, or None before the first."""
    runtime = _impl.get_runtime()
    return runtime if runtime.prog is not None else None


def current_device_type() -> str:
    arch = _impl.current_cfg().arch
    return "cpu" if arch == ti.cpu else str(_core.arch_name(arch))


def cache_folder() -> Path:
    return Path(_impl.current_cfg().offline_cache_file_path)


def plain_function(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """The Python function behind a `ti.kernel` or `ti.func`."""
    wrapped = hasattr(kernel, "_is_wrapped_kernel") or hasattr(kernel, "_is_taichi_function")
    return inspect.unwrap(kernel) if wrapped else kernel


def kind_of(annotation: object) -> Kind | None:
    if isinstance(annotation, ti.types.ndarray_type.NdarrayType):
        return "array"
    if isinstance(annotation, ti.template):
        return "static"
    if id(annotation) in ti.types.primitive_types.real_type_ids:
        return "float"
    if annotation is int or any(annotation is signed for signed in (ti.i8, ti.i16, ti.i32, ti.i64)):
        return "int"
    return None


def integer_range(annotation: object) -> range:
    """The values of an argument of kind "int"."""
    bits = next((bits for bits in (8, 16, 64) if annotation is getattr(ti, f"i{bits}")), 32)
    return range(-(2 ** (bits - 1)), 2 ** (bits - 1))


def divert_kernel_calls(destination: Callable[[], Callable[..., None] | None]) -> None:
    """From now on, send each plain `ti.kernel` call to `destination()`, whenever that is not None."""
    launch = _kernels.Kernel.__call__

    def call(kernel: Any, *arguments: object, **keywords: object) -> object:
        receiver = destination()
        if receiver is None or kernel.func.__module__.startswith("taichi."):
            return launch(kernel, *arguments, **keywords)
        if kernel.autodiff_mode != _core.AutodiffMode.NONE:
            raise RuntimeError("Do not call kernel.grad inside a Tape: call backward() on the loss after it.")
        receiver(kernel.func, *_kernels._process_args(kernel, arguments, keywords))
        return None

    _kernels.Kernel.__call__ = call


def inlined(function: _Function) -> _Function:
    """Let kernel source call a plain Python function, which builds expressions while the kernel compiles."""
    vars(function).update(_is_taichi_function=True, func=types.SimpleNamespace(has_print=False))
    return function


class PassedByReference:
    """A Python object that kernel source may name and hand to a `ti.func`."""

    _data_oriented = True


class Assignable(PassedByReference):
    """A Python object that may stand on the left of `=` and `+=` in kernel source."""

    def store(self, value: Any, operator: str | None) -> None:
        raise NotImplementedError

    def _assign(self, value: Any) -> None:
        self.store(value, None)

    def _augassign(self, value: Any, operator: str) -> None:
        self.store(value, operator)


def store(target: Any, value: Any, update: str | None = None) -> None:
    """Emit `target = value`, or an atomic update named as in `ast` ("Add")."""
    target._augassign(value, update) if update else target._assign(value)


def subscript(value: Any, *indices: Any) -> Any:
    return _impl.subscript(None, value, *indices)


def variable(value: Any) -> Any:
    """Evaluate an expression here and now; Taichi otherwise repeats it wherever it is used."""
    return _impl.expr_init(value)


def matrix(entries: list[Any]) -> Any:
    return ti.lang.matrix.make_matrix(entries)


def shaped(flat: list[Any], shape: Sequence[int]) -> Any:
    """A number, vector or matrix from its entries, row by row."""
    if len(shape) == 2:
        return matrix([flat[row : row + shape[1]] for row in range(0, len(flat), shape[1])])
    return matrix(flat) if shape else flat[0]


def entries(value: Any, shape: Sequence[int]) -> list[Any]:
    """Row by row. A number stands for each entry."""
    indices = itertools.product(*map(range, shape))
    return [subscript(value, *index) if shape_of(value) else value for index in indices]


def expression(value: Any) -> Any:
    return _Expr(value)


def if_else(condition: Any, yes: Any, no: Any) -> Any:
    """Unlike `ti.select`, evaluates one side only."""
    return _ops.ifte(condition, yes, no)


def raised(flag: Any, level: int) -> Any:
    """An expression that is 0, and raises `flag` to `level` when it is evaluated."""
    before = _Expr(_unobserved_atomic_max(flag.ptr, _Expr(level, dtype=ti.i32).ptr))
    return ti.min(before, 0)


def matrix_product(left: Any, right: Any) -> Any:
    """`left @ right` as plain sums. Taichi's own adds into a local matrix, which is slow to differentiate."""
    left, right = variable(left), variable(right)
    shapes = shape_of(left), shape_of(right)
    if len(shapes[0]) != 2 or shapes[1][:1] != shapes[0][1:]:
        return ti.lang.matrix_ops.matmul(left, right)
    rows, inner = shapes[0]

    def entry(row: int, *column: int) -> Any:
        return functools.reduce(
            operator.add, (subscript(left, row, k) * subscript(right, k, *column) for k in range(inner))
        )

    if len(shapes[1]) == 1:
        return variable(matrix([entry(row) for row in range(rows)]))
    return variable(matrix([[entry(row, column) for column in range(shapes[1][1])] for row in range(rows)]))


def shape_of(value: Any) -> tuple[int, ...]:
    """The shape of a vector or matrix expression; () for anything else."""
    return tuple(value.get_shape()) if isinstance(value, ti.lang.expr.Expr) and value.is_tensor() else ()


def is_expression(value: object) -> bool:
    return isinstance(value, ti.lang.expr.Expr)


def is_float(value: Any) -> bool:
    return bool(_core.is_real(value.element_type()))


def is_array(value: object) -> bool:
    return isinstance(value, ti.lang.any_array.AnyArray)


def is_integer(value: Any) -> bool:
    """Whether it is a whole number, or a vector or matrix expression of them."""
    return (
        bool(_core.is_integral(value.element_type())) if is_expression(value) else isinstance(value, numbers.Integral)
    )


def is_number(value: object) -> bool:
    return isinstance(value, _Expr | numbers.Real)


def is_index_type(value: Any) -> bool:
    return is_expression(value) and bool(value.element_type() == ti.i32)


def address(value: object) -> int | None:
    """Identifies an expression, which Taichi may wrap in several Python objects."""
    return int(value.ptr.get_raw_address()) if isinstance(value, _Expr) else None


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
        with _replaced(self.node, {"body": [first, *self.node.body]}):
            self.translate()

    def translate_serial_loop(
        self, bounds: Sequence[tuple[Any, Any]], backwards: bool, enter: Callable[[list[Any], Any], None]
    ) -> None:
        """Translate an outermost `for` over these ranges so that one thread runs it, in a known order.

        `enter` gets its variables, and the number that the iteration has when the loop runs forwards.
        """
        scope, builder = self.scope, self.scope.ast_builder
        lengths = [ti.max(ti.cast(stop, ti.i32) - ti.cast(start, ti.i32), 0) for start, stop in bounds]
        count, turn = _Expr(functools.reduce(operator.mul, lengths, 1)), _Expr(builder.make_id_expr(""))
        with scope.loop_scope_guard(), scope.variable_scope_guard():
            ti.loop_config(serialize=True)
            builder.begin_frontend_range_for(turn.ptr, _Expr(0).ptr, count.ptr, _core.DebugInfo(""))
            rest = number = variable(count - 1 - turn if backwards else turn)
            indices: list[Any] = []
            for axis in reversed(range(len(bounds))):
                indices.insert(0, variable(ti.cast(bounds[axis][0], ti.i32) + (rest % lengths[axis] if axis else rest)))
                rest = rest // lengths[axis]
            variables = [variable(matrix(indices))] if self.wrapper(self.node.iter) == "grouped" else indices
            for name, value in zip(_Builder.get_for_loop_targets(self.node), variables, strict=True):
                scope.create_variable(name, value)
            enter(variables, number)
            ti.lang.ast.ast_transformer.build_stmts(scope, self.node.body)
            builder.end_frontend_range_for()

    def is_in_static_loop(self) -> bool:
        return bool(self.scope.is_in_static_for())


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
def _replaced(owner: object, values: Mapping[str, object]) -> Iterator[None]:
    before = {name: getattr(owner, name) for name in values}
    # A dtype read from the configuration is a reference into it, and would change with it.
    before = {name: copy.deepcopy(old) if isinstance(old, _core.DataType) else old for name, old in before.items()}
    try:
        for name, value in values.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(owner, name, value)


class _Stores:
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


@contextlib.contextmanager
def _operations_observed(observer: Observer, stores: _Stores) -> Iterator[None]:
    binary, initialise, cast, assign = _ops._binary_operation, _impl.expr_init, _ops.cast, _ops.assign
    make_matrix = ti.lang.matrix.make_matrix
    index, index_many = _core.ASTBuilder.expr_subscript, _core.subscript_with_multiple_indices

    def declare(value: Any) -> Any:
        if isinstance(made := observer.declare(value, initialise), _Expr) and made.ptr.is_lvalue():
            stores.note_store(made.ptr)
        return made

    def part(builder: Any, whole: Any, *rest: Any) -> Any:
        return stores.note_part(index(builder, whole, *rest), whole)

    def parts(whole: Any, *rest: Any) -> Any:
        return stores.note_part(index_many(whole, *rest), whole)

    def combine(ours: Callable[..., Any], pythons: object, left: Any, right: Any) -> Any:
        name = _OPERATOR_NAMES.get(ours.__name__) or ours.__name__.removeprefix("expr_")
        return observer.combine(name, left, right, functools.partial(binary, ours, pythons))

    def convert(obj: Any, dtype: Any) -> Any:
        observer.note_cast(result := cast(obj, dtype), obj)
        return result

    def gather(arr: Sequence[Any], dt: Any = None) -> Any:
        observer.note_vector(result := make_matrix(arr, dt), arr)
        return result

    def change(update: Callable[[Any, Any], Any], target: Any, value: Any) -> Any:
        if isinstance(target, _Expr | _core.Expr):
            observer.note_change(getattr(target, "ptr", target).get_raw_address())
            stores.note_store(getattr(target, "ptr", target))
        return update(target, value)

    names = [f"expr_atomic_{'bit_' * (name in ('and', 'or', 'xor'))}{name}" for name in ATOMICS]
    with (
        _replaced(_ops, {"_binary_operation": combine, "cast": convert, "assign": functools.partial(change, assign)}),
        _replaced(_core, {name: functools.partial(change, getattr(_core, name)) for name in names}),
        _replaced(_impl, {"expr_init": declare}),
        _replaced(_core.ASTBuilder, {"expr_subscript": part}),
        _replaced(_core, {"subscript_with_multiple_indices": parts}),
        _replaced(ti.lang.matrix, {"make_matrix": gather}),
    ):
        yield


@contextlib.contextmanager
def _compounds_in_float64() -> Iterator[None]:
    """A type such as `ti.math.vec3` or a `ti.dataclass` takes `float` for float32 when it is made, in any kernel."""

    def widened(dtype: Any) -> Any:
        return ti.f64 if isinstance(dtype, _core.DataType) and dtype == ti.f32 else dtype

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
def _observed(observer: Observer, extras: Container[str], declare: Callable[[str], Any]) -> Iterator[list[str]]:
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
        return _impl.get_runtime().compiling_callable.finalize_params()  # again, with those declared since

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
        name: functools.cache(getattr(_kernels, name)) for name in ("getsourcefile", "getsourcelines")
    }
    readers["textwrap"] = types.SimpleNamespace(fill=functools.cache(textwrap.fill), dedent=textwrap.dedent)
    _builder.build__Callback = lambda scope, node: node.call()
    with (
        _replaced(_builder, hooks),
        _replaced(_kernels, readers),
        _replaced(ti.lang.ast.ast_transformer_utils.ASTTransformerContext, {"get_pos_info": position}),
    ):
        yield calls


def _compiler_settings(calls: int, is_reverse: bool, scatters: bool, is_split: bool) -> dict[str, object]:
    # Atomic sums are slow on CPU threads and round differently each time; on one thread they are free.
    settings: dict[str, object] = {"cpu_max_num_threads": 1} if scatters else {}
    if calls > _LARGE_KERNEL:
        # Taichi's optimiser takes minutes over many local vectors. LLVM does the same work; only adjoints need it.
        settings |= {"force_scalarize_matrix": is_split} | ({} if is_reverse else {"opt_level": 0})
    return settings


class Compiled:
    """A kernel for one precision and one list of argument types, in the current runtime.

    It is traced at once, which is when `observer` sees it, and compiled to machine code by `finish`.

    `extras` are further arguments that the source does not declare. Each array costs every launch a microsecond, so
    the kernel gets only those that `observer` looks up by name. One named "... of x" is typed like argument x.
    Launches hand over pointers, so no tensor's `.grad` is read, written or allocated.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Sequence[object],
        extras: Mapping[str, object],
        *,
        with_gradient: Sequence[bool],
        dtype: torch.dtype,
        reverse: bool,
        observer: Observer,
        settings: Mapping[str, object],
    ) -> None:
        runtime, mode = _impl.get_runtime(), _core.AutodiffMode
        kernel = _kernels.Kernel(function, mode.REVERSE if reverse else mode.NONE)
        runtime.kernels.remove(kernel)
        self.places: dict[Kind | None, dict[int, tuple[int]]] = {"int": {}, "float": {}, "array": {}}
        self.ranks: dict[int, int] = {}

        def admit(slot: int, annotation: object, name: str, value: object) -> Any:
            """Give an argument the next place. Returns what Taichi must know of an array."""
            if (kind := kind_of(annotation)) != "static":
                self.places[kind][slot] = (sum(map(len, self.places.values())),)
            if kind != "array":
                return None
            element, self.ranks[slot], _, boundary = kernel.mapper.extract_arg(value, annotation, name)
            return element, self.ranks[slot], with_gradient[slot], boundary

        @functools.cache
        def declare(name: str) -> Any:
            slot, value = len(arguments) + list(extras).index(name), extras[name]
            if not isinstance(value, Tensor):
                admit(slot, type(value), name, value)
                return _declarations.decl_scalar_arg(type(value), name, 0)
            like = {argument.name: argument.annotation for argument in kernel.arguments}.get(name.partition(" of ")[2])
            element, rank, *rest = admit(slot, like or (Lanes if "_lanes" in name else Array), name, value)
            return _declarations.decl_ndarray_arg(ti.lang.util.to_taichi_type(element), rank, name, *rest)

        given = enumerate(zip(kernel.arguments, arguments, strict=True))
        features = [admit(slot, argument.annotation, argument.name, value) for slot, (argument, value) in given]
        precision = {"default_fp": ti.f64 if dtype == torch.float64 else ti.f32, "default_ip": ti.i32}
        config, key = runtime.prog.config(), (function, 0, kernel.autodiff_mode)
        with (
            _replaced(runtime, precision),
            _replaced(config, {**precision, **settings}),
            _compounds_in_float64() if dtype == torch.float64 else contextlib.nullcontext(),
            _observed(observer, extras, declare) as calls,
            _operations_observed(observer, stores := _Stores()),
        ):
            kernel.materialize(key, arguments, features)
            chosen = _compiler_settings(len(calls), reverse, observer.scatters, config.real_matrix_scalarize)
        chosen |= {"ad_stack_size": stores.stack_size} if reverse else {}
        self.kernel, self._settings = kernel.compiled_kernels[key], {**precision, **settings, **chosen}
        self.binary: Any = None

    def finish(self) -> None:
        program = _impl.get_runtime().prog
        with _replaced(program.config(), self._settings):
            self.binary = program.compile_kernel(program.config(), program.get_device_caps(), self.kernel)

    def bind(self, values: Sequence[Any], gradients: Mapping[int, Tensor]) -> "Bound":
        return Bound(self, values, gradients)


class Bound:
    """A compiled kernel and its arguments. It holds only the addresses of tensors, which must outlive a launch."""

    def __init__(self, compiled: Compiled, values: Sequence[Any], gradients: Mapping[int, Tensor]) -> None:
        self._compiled, self._placeholders = compiled, []
        self._numbers = {slot: values[slot] for kind in ("int", "float") for slot in compiled.places[kind]}
        self._arrays: dict[int, tuple[int, int, tuple[int, ...], int]] = {}
        for slot in compiled.places["array"]:
            value, gradient = values[slot], gradients.get(slot)
            shape = tuple(value.shape)[: compiled.ranks[slot]]
            if not value.nbytes:  # a stray index is sent to element 0, which must exist
                value = gradient = value.new_zeros([max(size, 1) for size in value.shape])
                self._placeholders.append(value)
            self._arrays[slot] = value.data_ptr(), value.nbytes, shape, 0 if gradient is None else gradient.data_ptr()
        # Handing over the arguments is most of a launch. Only the CPU's launcher leaves them fit to use again.
        self._kept = self._context() if current_device_type() == "cpu" else None
        self._launch = _impl.get_runtime().prog.launch_kernel

    def __call__(self, *integers: int) -> None:
        """Launch. Any numbers replace the first integer arguments."""
        context = self._kept or self._context()
        for place, integer in zip(self._compiled.places["int"].values(), integers, strict=False):
            context.set_arg_int(place, integer)
        self._launch(self._compiled.binary, context)

    def takes(self, slot: int) -> bool:
        return slot in self._arrays or slot in self._numbers

    def set_number(self, slot: int, value: float) -> None:
        if self._numbers.get(slot, value) != value:
            self._numbers[slot] = value
            if self._kept:
                self._hand_over(self._kept, slot)

    def set_memory(self, addresses: Iterable[tuple[int, int, int]]) -> None:
        """Move arrays that the kernel `takes`, and that are not empty: each slot, its data and its gradient or 0."""
        arrays, places, kept = self._arrays, self._compiled.places["array"], self._kept
        for slot, data, gradient in addresses:
            old_data, size, shape, old_gradient = arrays[slot]
            if data != old_data or gradient != old_gradient:
                arrays[slot] = data, size, shape, gradient
                if kept:
                    kept.set_arg_external_array_with_shape(places[slot], data, size, shape, gradient)

    def _context(self) -> Any:
        context = self._compiled.kernel.make_launch_context()
        for slot in self._numbers:
            self._hand_over(context, slot)
        for slot, place in self._compiled.places["array"].items():
            context.set_arg_external_array_with_shape(place, *self._arrays[slot])
        return context

    def _hand_over(self, context: Any, slot: int) -> None:
        if slot in (places := self._compiled.places)["int"]:
            context.set_arg_int(places["int"][slot], self._numbers[slot])
        else:
            context.set_arg_float(places["float"][slot], self._numbers[slot])
