"""Records each expression and statement that Taichi's front end hands to its compiler, which lets nobody read them."""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from difflab.compiler.frontend import internals
from difflab.compiler.frontend.internals import ATOMIC_EXPRESSIONS, Expr, core, declarations, impl
from difflab.compiler.frontend.internals.observing import replaced
from difflab.compiler.frontend.record import BLOCKS, Recording, alias

_UNARY = (
    *("abs", "acos", "asin", "bit_not", "ceil", "cos", "exp", "floor"),
    *("log", "logic_not", "neg", "round", "rsqrt", "sin", "sqrt", "tan", "tanh"),
)
_BINARY = (
    *("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "min", "max", "atan2"),
    *(f"bit_{name}" for name in ("and", "or", "xor", "shl", "shr", "sar")),
    *(f"cmp_{name}" for name in ("eq", "ne", "lt", "le", "gt", "ge")),
)
_FOREIGN_STATEMENTS = {
    "create_print": "print",
    "insert_func_call": "a ti.real_func",
    "insert_external_func_call": "an external function",
    "sifakis_svd_f32": "a 3 x 3 SVD",
    "sifakis_svd_f64": "a 3 x 3 SVD",
    "begin_frontend_struct_for_on_external_tensor": "a loop over an array",
    "expr_alloca": "a variable without a value",
}
_FOREIGN_EXPRESSIONS = {
    "make_rand_expr": "ti.random",
    "expr_popcnt": "popcnt",
    "expr_clz": "clz",
    "expr_frexp": "frexp",
}


class Recorder:
    """For one tracing."""

    def __init__(self) -> None:
        self._record: list[tuple[Any, ...]] = []
        self._names: list[str] = []
        self._numbers: dict[int, int] = {}  # of each expression, by its address
        self._groups: dict[int, list[int]] = {}  # of indices, by the group's id
        self._held: list[object] = []  # so that nothing else gets their addresses
        self._obstacle: str | None = None
        self._asks_for_one_thread = False

    def recording(self) -> Recording:
        digest = hashlib.sha256(repr(self._record).encode()).hexdigest()
        return Recording(self._record, self._names, digest, self._obstacle)

    @property
    def is_serial(self) -> bool:
        """Whether Taichi would run some outermost loop in order, as it does one under an `if`."""
        enclosing: list[str] = []
        for kind, *_ in self._record:
            if kind == "for" and enclosing and "for" not in enclosing:
                return True
            enclosing = enclosing[:-1] if kind == "end" else enclosing + [kind] * BLOCKS.get(kind, 0)
        return self._asks_for_one_thread

    def _refuse(self, construct: str) -> None:
        self._obstacle = self._obstacle or construct

    def _number(self, expression: Any) -> int:
        number = self._numbers.get(expression.get_underlying_ptr_address(), -1)
        if number < 0:
            self._refuse("one of Taichi's internal functions")
        return number

    def _note(self, expression: Any, *entry: Any) -> None:
        self._numbers[expression.get_underlying_ptr_address()] = len(self._record)
        self._held.append(expression)
        self._record.append(entry)

    def _type(self, dtype: Any) -> str:
        name = str(dtype.element_type().to_string())
        if name == "f16" or not name[1:].isdigit():
            self._refuse(f"the type {name}")
        return name

    def _group(self, group: Any) -> tuple[int, ...]:
        return tuple(self._groups.get(id(group), ()))

    def _alias(self, name: str) -> str:
        self._names.append(name)
        return alias(len(self._names) - 1)

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        number, kind_of = self._number, self._type

        def operator(*head: str) -> Callable[..., tuple[Any, ...]]:
            return lambda *operands: (*head, *map(number, operands))

        def logical(name: str, left: Any, right: Any) -> tuple[Any, ...]:
            return (
                "binary" if left.is_tensor() or right.is_tensor() else "short_circuit",
                name,
                number(left),
                number(right),
            )

        expressions: dict[str, Callable[..., tuple[Any, ...]]] = {
            **{f"expr_{name}": operator("unary", name) for name in _UNARY},
            **{f"expr_{name}": operator("binary", name) for name in _BINARY},
            **{f"expr_{name}": operator(name) for name in ("select", "ifte")},
            **{f"expr_{name}": functools.partial(logical, name) for name in ("logical_and", "logical_or")},
            **{f"expr_atomic_{name}": operator("atomic", name) for name in ATOMIC_EXPRESSIONS},
            "make_const_expr_bool": lambda dtype, value: ("constant", int(value), kind_of(dtype)),
            "make_const_expr_int": lambda dtype, value: ("constant", int(value), kind_of(dtype)),
            "make_const_expr_fp": lambda dtype, value: ("constant", float(value), kind_of(dtype)),
            "value_cast": lambda value, dtype: ("cast", number(value), kind_of(dtype)),
            "bits_cast": lambda value, dtype: ("reinterpret", number(value), kind_of(dtype)),
            "get_external_tensor_shape_along_axis": lambda array, axis, _: ("size", number(array), axis),
            "subscript_with_multiple_indices": lambda whole, groups, shape, _: (
                ("slice", number(whole), tuple(map(self._group, groups)), tuple(shape))
            ),
        }
        built: dict[str, Callable[..., tuple[Any, ...]]] = {
            "expr_var": lambda _, first, info: ("variable", number(first), kind_of(first.get_rvalue_type())),
            "expr_subscript": lambda _, whole, group, info: ("index", number(whole), self._group(group)),
            "make_id_expr": lambda *_: ("counter",),
            "make_matrix_expr": lambda _, shape, dtype, entries, info: (
                ("matrix", tuple(map(number, entries)), tuple(shape), kind_of(dtype))
            ),
        }
        statements: dict[str, Callable[..., tuple[Any, ...]]] = {
            "expr_assign": lambda _, target, value, info: ("assign", number(target), number(value)),
            "begin_frontend_if": lambda _, condition, info: ("if", number(condition)),
            "begin_frontend_range_for": lambda _, *parts: ("for", *map(number, parts[:3])),
            "begin_frontend_while": lambda *_: ("while",),
            "insert_break_stmt": lambda *_: ("break",),
            "insert_continue_stmt": lambda *_: ("continue",),
            **dict.fromkeys(("pop_scope", "end_frontend_range_for"), lambda *_: ("end",)),
        }

        def note(describe: Callable[..., tuple[Any, ...]], result: Any, *given: Any) -> None:
            self._note(result, *describe(*given))

        def state(describe: Callable[..., tuple[Any, ...]], _: Any, *given: Any) -> None:
            self._record.append(describe(*given))

        def refuse(construct: str, *_: Any) -> None:
            self._refuse(construct)

        def each(react: Callable[..., None], table: dict[str, Any]) -> dict[str, Callable[..., None]]:
            return {name: functools.partial(react, entry) for name, entry in table.items()}

        foreign = _FOREIGN_STATEMENTS | ({"create_assert_stmt": "assert"} if impl.current_cfg().debug else {})
        of_builder = each(note, built) | each(state, statements) | each(refuse, foreign)
        with (
            _followed(core, each(note, expressions) | each(refuse, _FOREIGN_EXPRESSIONS)),
            _followed(
                core.ASTBuilder,
                of_builder | {"expand_exprs": self._on_expansion, "strictly_serialize": self._on_serial},
            ),
            _followed(core.ExprGroup, {"push_back": self._on_index}),
            _followed(declarations, {"decl_scalar_arg": self._on_number, "decl_ndarray_arg": self._on_array}),
            replaced(internals, {"guarded": self._guarded}),
        ):
            yield

    def _on_serial(self, *_: Any) -> None:
        self._asks_for_one_thread = True

    def _on_index(self, _: None, group: Any, index: Any) -> None:
        self._groups.setdefault(id(group), []).append(self._number(index))
        self._held.append(group)

    def _on_expansion(self, entries: Sequence[Any], _: Any, wholes: Sequence[Any]) -> None:
        for place, entry in enumerate(entries if len(wholes) == 1 and wholes[0].is_tensor() else ()):
            self._note(entry, "entry", self._number(wholes[0]), place)

    def _on_number(self, value: Any, dtype: Any, name: str, *_: Any) -> None:
        self._note(value.ptr, "argument", self._alias(name), self._type(value.ptr.get_rvalue_type()))

    def _on_array(self, array: Any, dtype: Any, rank: int, name: str, has_gradient: bool, boundary: Any) -> None:
        if boundary != core.BoundaryMode.UNSAFE:
            self._refuse("an ndarray with a boundary")
        self._type(dtype)
        self._note(
            array.ptr, "array", self._alias(name.removeprefix("_")), tuple(array.element_shape())
        )  # Taichi adds it

    def _guarded(self, is_safe: Any, value: Any, stand_in: int, flag: Any, code: int, conditions: Sequence[Any]) -> Any:
        safety, wanted, *rest = (self._number(Expr(part).ptr) for part in (is_safe, value, *conditions))
        result = Expr(core.value_cast(value.ptr, value.element_type()))
        self._note(result.ptr, "guard", safety, wanted, stand_in, code, tuple(rest))
        return result


def _followed(owner: object, reactions: dict[str, Callable[..., None]]) -> contextlib.AbstractContextManager[None]:
    """Each of these functions is followed by its reaction, which gets the result and then the arguments."""

    def followed(name: str, react: Callable[..., None]) -> Callable[..., Any]:
        original = getattr(owner, name)

        def call(*arguments: Any) -> Any:
            react(result := original(*arguments), *arguments)
            return result

        call.__name__ = name
        return call

    return replaced(owner, {name: followed(name, react) for name, react in reactions.items()})
