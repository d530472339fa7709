"""The three kinds of stage that a simulator's step is made of."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias, TypedDict, Unpack, overload

from difflab.compiler.constants import Constants
from difflab.compiler.frontend import internals
from difflab.language import Static, as_func
from difflab.program.capacity import Capacity, Size, checked_size
from difflab.quantities import tensors_in

if TYPE_CHECKING:
    Frame: TypeAlias = Any
else:
    Frame = Static  # the annotation for `now`, `next`, `p` and their fields, in a stage or a ti.func

Function = Callable[..., Any]
Role = Literal["find", "residual", "check", "inverse", "substitute"]
MAX_RANK = 3
GRADIENT = "grad."  # starts the label of a field's gradient
NOW = "now."  # starts a binding by which a name in `p` stands for a field
IS_REPEATING = "repeat_is_going"  # the integer scratch field without which a repeated stage has no elements
REPETITIONS = "repeat_rounds"  # the one that counts a Repeat's iterations


class Stage:
    """One function of a simulator's step. Made by `stage`, `array_stage` or `bookkeeping`."""

    def __init__(
        self,
        kind: Literal["element", "array", "bookkeeping"],
        function: Function,
        adjoint: Function | None = None,
        check_indices: bool = True,
        check_order: bool = True,
        finish: Mapping[str, Function] | None = None,
        in_any_order: bool = False,
        tangent_from_adjoint: bool = False,
        second_order: bool = False,
        diverges: bool | Literal["gpu"] = False,
    ) -> None:
        function = internals.plain_function(function)
        functools.update_wrapper(self, function)  # type: ignore[arg-type]
        self.kind, self.name, self.check_indices, self.check_order = kind, function.__name__, check_indices, check_order
        self.finish, self.in_any_order, self.diverges = dict(finish or {}), in_any_order, diverges
        self.tangent_from_adjoint, self.second_order = tangent_from_adjoint, second_order
        if tangent_from_adjoint and (adjoint is None or finish):
            raise ValueError(f"For tangent_from_adjoint, stage {self.name} needs an adjoint=, and no finish=.")
        self.traces: list[Any] = []  # the latest, which the engine keeps here so that they go with the stage
        self.is_generated = kind == "element" and adjoint is None  # whether the compiler makes its adjoint
        self.rank = len(inspect.signature(function).parameters) - 3
        if self.rank not in ((0,) if kind == "array" else range(MAX_RANK + 1)):
            indices = "" if kind == "array" else f" and up to {MAX_RANK} indices"
            raise TypeError(f"Stage {self.name} must take (now, next, p){indices}.")
        if adjoint is not None and len(inspect.signature(adjoint).parameters) != self.rank + 4:
            raise TypeError(f"The adjoint of stage {self.name} must take the stage's arguments and then `grad`.")
        by_value = range(3, 3 + self.rank)
        self.function = function if kind == "array" else as_func(function, by_value)
        self.adjoint = adjoint if kind == "array" or adjoint is None else as_func(adjoint, by_value)

    def over(self, *extent: Size, count: str | None = None, in_order: bool = False) -> "Sweep":
        """This stage for every index below `extent`, which has one size for each of its indices.

        Args:
            count: An integer field of shape (): the first index stops at its value in this step.
                If the first size is a plain `capacity`, it is that one's by default.
            in_order: Run one element after another, so that each may read what earlier ones wrote.
        """
        if len(extent) != self.rank or (count is not None and not extent):
            raise ValueError(f"Stage {self.name} takes {self.rank} indices, so .over() needs {self.rank} sizes.")
        if in_order and (self.adjoint is not None or self.rank != 1):
            raise ValueError(f"To run in order, stage {self.name} must have one index and no adjoint of its own.")
        sizes: Any = tuple(checked_size("An extent", size) for size in extent)
        if sizes and isinstance(first := sizes[0], Capacity) and (first.scale, first.offset) == (1, 0):
            count = count or first.count
        return Sweep(self, sizes, count, in_order)

    def bind(self, **names: Hashable) -> "Sweep":
        """`over().bind(...)`, for a stage that takes no indices."""
        return self.over().bind(**names)

    def __reduce__(self) -> str:
        return str(vars(self)["__qualname__"])  # pickled and copied by name, like the function it replaces

    def __repr__(self) -> str:
        return f"<{self.kind} stage {self.name}>"


class Solving(NamedTuple):
    """The scratch fields of a `Solve`."""

    unknown: str
    residual: str
    right_side: str
    solution: str  # the last two are empty if it has a substitution


@dataclasses.dataclass(frozen=True)
class Sweep:
    """A stage and the elements it runs over."""

    stage: Stage
    extent: tuple[int, ...]  # with capacities, until they have their room
    count: str | None = None
    in_order: bool = False
    aliases: tuple[tuple[str, str], ...] = ()
    integers: tuple[tuple[str, int], ...] = ()
    constants: tuple[tuple[str, Hashable], ...] = ()
    is_control: bool = False  # runs once a step, before the first substep, and may write `p.action`
    looks_ahead: bool = False  # or after the last, when its `now` is the state that the step has led to
    solve: Solving | None = None
    role: Role | None = None  # in that solve
    is_explicit: bool = False  # that solve is
    is_symmetric: bool = False
    is_repeated: bool = False  # with its neighbours that are too, for as long as `IS_REPEATING` is set
    voids_substep: bool = False  # if it writes, it replaces the whole next state: no adjoint needs what was there
    exact_by: str | None = None  # if it changes only derivatives: how a user gets the exact ones
    marked: frozenset[str] = frozenset()  # the fields in which it marks what it writes. See `marking.py`.

    def bind(self, **names: Hashable) -> "Sweep":
        """For a stage that serves several fields: what each name in its source stands for here.

        A string is another field or parameter, and with "now.field" a stage finds that field in `p`.
        An int is read as `p.name` when the stage runs.
        Anything else is an option of this stage alone, which compiles again for each new value.
        """
        if any(not isinstance(value, Hashable) or any(tensors_in(value)) for value in names.values()):
            raise TypeError("bind takes names of fields, ints and hashable constants. Tensors go in parameters.")
        aliases = {name: value for name, value in names.items() if isinstance(value, str)}
        integers = {name: value for name, value in names.items() if type(value) is int}
        constants = {name: value for name, value in names.items() if name not in aliases and name not in integers}
        return dataclasses.replace(
            self,
            aliases=tuple((aliases | {name: aliases.get(old, old) for name, old in self.aliases}).items()),
            integers=tuple((dict(self.integers) | integers).items()),
            constants=Constants((dict(self.constants) | constants).items()),
        )

    def as_surrogate(self, exact_by: str) -> "Sweep":
        """For a stage that changes no value of the step, but makes its derivatives other than the exact ones.

        It runs only where a derivative is wanted, and second derivatives are refused. See the hook `drop_surrogates`.

        Args:
            exact_by: What a user passes to do without it, for messages.
        """
        return dataclasses.replace(self, exact_by=exact_by)

    def meaning(self, name: str) -> str:
        """The field that a name in the stage's source stands for."""
        return dict(self.aliases).get(name, name)

    @property
    def sees_gradients(self) -> bool:
        """Whether a name is bound to a field's gradient, as in a solve's substitution."""
        return any(meaning.startswith(GRADIENT) for _, meaning in self.aliases)

    @property
    def is_iterated(self) -> bool:
        """Whether it is part of a solve whose backward pass iterates, and so launches its stages apart."""
        return self.solve is not None and self.solve.solution != ""

    @property
    def is_vouched_parallel(self) -> bool:
        """Whether its author has said that its elements may run at once, whatever the prover finds."""
        is_unchecked = self.stage.kind == "element" and not self.stage.check_order
        return (is_unchecked or self.stage.in_any_order) and not self.in_order

    @property
    def is_differentiated(self) -> bool:
        return self.stage.kind != "bookkeeping" and self.role not in ("find", "inverse")


class _Keywords(TypedDict, total=False):
    adjoint: Function | None
    finish: Mapping[str, Function] | None
    check_indices: bool
    check_order: bool
    tangent_from_adjoint: bool


@overload
def stage(function: Function, **keywords: Unpack[_Keywords]) -> Stage: ...
@overload
def stage(**keywords: Unpack[_Keywords]) -> Callable[[Function], Stage]: ...
def stage(
    function: Function | None = None,
    *,
    adjoint: Function | None = None,
    finish: Mapping[str, Function] | None = None,
    check_indices: bool = True,
    check_order: bool = True,
    tangent_from_adjoint: bool = False,
) -> Any:
    """Make an element stage from Taichi code for one element of one environment: `f(now, next, p, *indices)`.

    `now` holds the state and this step's scratch, `next` the state being built, and `p` the parameters,
    the options, `p.action`, `p.dt`, `p.time` and the step's number `p.clock`.
    Scratch and `next` start each step as zeros.

    Args:
        adjoint: `f(now, next, p, *indices, grad)`, to use instead of the generated adjoint. It reads the
            gradients of what the stage wrote, and adds to those of what it read: `grad.now`, `grad.next`, `grad.p`.
        finish: For a parameter's name, torch code `f(now, next, p, grad)` that returns its gradient, in place of the
            adjoint's sum at every step. It runs after the adjoints of many substeps, on fields of shape
            (batch, substeps, ...). The stage may then only add to what it writes.
        check_indices: Raise for an index out of range, or for integers that overflow or are divided by zero.
            Unchecked, a wrong index can crash Python.
        check_order: Keep the gradient right whatever is overwritten. Without it, you vouch that nothing which the
            stage reads changes afterwards, and that no two of its elements write one place, sums aside.
        tangent_from_adjoint: In forward mode, take the transpose of `adjoint`, and not the stage's own derivative.
            It suits an adjoint that differs from that on purpose, as at a kink.
    """
    make = functools.partial(
        Stage,
        "element",
        adjoint=adjoint,
        finish=finish,
        check_indices=check_indices,
        check_order=check_order,
        tangent_from_adjoint=tangent_from_adjoint,
    )
    return make if function is None else make(function)


@overload
def array_stage(function: Function, *, adjoint: Function | None = None) -> Stage: ...
@overload
def array_stage(*, adjoint: Function | None = None) -> Callable[[Function], Stage]: ...
def array_stage(function: Function | None = None, *, adjoint: Function | None = None) -> Any:
    """Make a whole-array stage from torch code: `f(now, next, p)`, which assigns fields (`next.v = ...`).

    Every field has a leading batch axis, and every parameter a leading axis of 1 or the batch.

    Args:
        adjoint: `f(now, next, p, grad)`, to use instead of autograd. It adds to gradients in place.
    """
    make = functools.partial(Stage, "array", adjoint=adjoint)
    return make if function is None else make(function)


class _BookkeepingKeywords(TypedDict, total=False):
    check_indices: bool
    check_order: bool
    in_any_order: bool
    second_order: bool
    diverges: bool | Literal["gpu"]


@overload
def bookkeeping(function: Function, **keywords: Unpack[_BookkeepingKeywords]) -> Stage: ...
@overload
def bookkeeping(**keywords: Unpack[_BookkeepingKeywords]) -> Callable[[Function], Stage]: ...
def bookkeeping(
    function: Function | None = None,
    *,
    check_indices: bool = True,
    check_order: bool = True,
    in_any_order: bool = False,
    second_order: bool = False,
    diverges: bool | Literal["gpu"] = False,
) -> Any:
    """Make a stage with no gradient, written like an element stage.

    It suits neighbour lists, and searches whose result a later stage refines.

    Args:
        check_order: Refuse to assign over a float that has a gradient. Without it, the gradient ignores that.
        in_any_order: You vouch that its elements may run at once: they share only sums, and integers that they
            change with `ti.atomic_*`. Otherwise elements that may meet run one after another, which is slow on a GPU.
        second_order: You vouch that stages may take the floats that it writes as constants in second derivatives too.
            Otherwise those are refused. A root that it finds needs two Newton steps: see `second_order_term`.
        diverges: Environments take different paths through it, as in a search. A CPU then runs it for one at a time.
            On a GPU, each environment then has a block of its own. "gpu" asks for only the latter.
    """
    if diverges not in (False, True, "gpu"):
        raise ValueError(f'diverges must be False, True or "gpu", not {diverges!r}.')
    make = functools.partial(
        Stage,
        "bookkeeping",
        check_indices=check_indices,
        check_order=check_order,
        in_any_order=in_any_order,
        second_order=second_order,
        diverges=diverges,
    )
    return make if function is None else make(function)
