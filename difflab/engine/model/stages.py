"""The three kinds of stage that a simulator's step is made of."""

import dataclasses
import functools
import inspect
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, overload

from difflab import arguments
from difflab.engine.backend import internals
from difflab.engine.backend.language import Static, ti

if TYPE_CHECKING:
    Frame: TypeAlias = Any
else:
    Frame = Static  # the annotation for `now`, `next`, `p` and their fields, in a stage or a ti.func

Function = Callable[..., Any]
MAX_RANK = 3


class Stage:
    """One function of a simulator's step. Made by `stage`, `array_stage` or `bookkeeping`."""

    def __init__(
        self,
        kind: Literal["element", "array", "bookkeeping"],
        function: Function,
        adjoint: Function | None = None,
        check_indices: bool = True,
        check_order: bool = True,
    ) -> None:
        function = internals.plain_function(function)
        functools.update_wrapper(self, function)  # type: ignore[arg-type]
        self.kind, self.name, self.check_indices, self.check_order = kind, function.__name__, check_indices, check_order
        self.is_generated = kind == "element" and adjoint is None  # whether Taichi makes its adjoint
        self.rank = len(inspect.signature(function).parameters) - 3
        if self.rank not in ((0,) if kind == "array" else range(MAX_RANK + 1)):
            indices = "" if kind == "array" else f" and up to {MAX_RANK} indices"
            raise TypeError(f"Stage {self.name} must take (now, next, p){indices}.")
        if adjoint is not None and len(inspect.signature(adjoint).parameters) != self.rank + 4:
            raise TypeError(f"The adjoint of stage {self.name} must take the stage's arguments and then `grad`.")
        by_value = range(3, 3 + self.rank)
        self.function = function if kind == "array" else traceable(function, by_value)
        self.adjoint = adjoint if kind == "array" or adjoint is None else traceable(adjoint, by_value)

    def over(self, *extent: int, count: str | None = None, in_order: bool = False) -> "Sweep":
        """This stage for every index below `extent`, which has one size for each of its indices.

        Args:
            count: An integer field of shape (): the first index stops at its value in this step.
            in_order: Run one element after another, so that each may read what earlier ones wrote.
        """
        if len(extent) != self.rank or (count is not None and not extent):
            raise ValueError(f"Stage {self.name} takes {self.rank} indices, so .over() needs {self.rank} sizes.")
        if in_order and (self.adjoint is not None or self.rank != 1):
            raise ValueError(f"To run in order, stage {self.name} must have one index and no adjoint of its own.")
        return Sweep(self, tuple(arguments.count("An extent", size, least=0) for size in extent), count, in_order)

    def __reduce__(self) -> str:
        return str(vars(self)["__qualname__"])  # pickled and copied by name, like the function it replaces

    def __repr__(self) -> str:
        return f"<{self.kind} stage {self.name}>"


@dataclasses.dataclass(frozen=True)
class Sweep:
    """A stage and the elements it runs over."""

    stage: Stage
    extent: tuple[int, ...]
    count: str | None = None
    in_order: bool = False
    aliases: tuple[tuple[str, str], ...] = ()
    integers: tuple[tuple[str, int], ...] = ()
    is_control: bool = False  # runs once a step, before the first substep, and may write `p.action`
    is_wide: bool = False  # its own adjoint compiles with vectors kept whole, which rules out -v and abs(v)
    twin: "Sweep | None" = None  # computes the same, and is differentiated in its place
    margin: int | None = None  # its last index may be `lanes.Columns`, but for so many at each end
    # Set by `step_order.py`: the fields that it reads through a journal, the journal's, and those that it marks.
    journaled: frozenset[str] = frozenset()
    journal: str = ""
    marked: frozenset[str] = frozenset()

    def _bound(self, **names: str | int) -> "Sweep":
        """For a stage that serves several fields: what each name in it stands for, a field or an integer of `p`."""
        aliases = tuple((name, value) for name, value in names.items() if isinstance(value, str))
        integers = tuple((name, value) for name, value in names.items() if isinstance(value, int))
        return dataclasses.replace(self, aliases=self.aliases + aliases, integers=self.integers + integers)


def traceable(function: Function, by_value: range) -> Any:
    """The function as a `ti.func`, whatever its annotations say. Arguments not in `by_value` go by reference."""
    function = internals.plain_function(function)
    bare = types.FunctionType(function.__code__, function.__globals__, function.__name__, None, function.__closure__)
    names = inspect.signature(function).parameters
    bare.__annotations__ = {name: Static for place, name in enumerate(names) if place not in by_value}
    return ti.func(bare)


@overload
def stage(
    function: Function, *, adjoint: Function | None = None, check_indices: bool = True, check_order: bool = True
) -> Stage: ...
@overload
def stage(
    *, adjoint: Function | None = None, check_indices: bool = True, check_order: bool = True
) -> Callable[[Function], Stage]: ...
def stage(
    function: Function | None = None,
    *,
    adjoint: Function | None = None,
    check_indices: bool = True,
    check_order: bool = True,
) -> Any:
    """Make an element stage from Taichi code for one element of one environment: `f(now, next, p, *indices)`.

    `now` holds the state and this step's scratch, `next` the state being built, and `p` the parameters,
    the options, `p.action`, `p.dt`, `p.time` and the step's number `p.clock`.
    Scratch and `next` start each step as zeros.

    Args:
        adjoint: `f(now, next, p, *indices, grad)`, to use instead of the generated adjoint. It reads the
            gradients of what the stage wrote, and adds to those of what it read: `grad.now`, `grad.next`, `grad.p`.
        check_indices: Raise for an index out of range or an integer division by zero. Unchecked, they can crash Python.
        check_order: Keep the gradient right whatever is overwritten. Without it, you vouch that nothing which the
            stage reads changes afterwards, and that no two of its elements write one place, sums aside.
    """
    make = functools.partial(Stage, "element", adjoint=adjoint, check_indices=check_indices, check_order=check_order)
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


@overload
def bookkeeping(function: Function, *, check_indices: bool = True, check_order: bool = True) -> Stage: ...
@overload
def bookkeeping(*, check_indices: bool = True, check_order: bool = True) -> Callable[[Function], Stage]: ...
def bookkeeping(function: Function | None = None, *, check_indices: bool = True, check_order: bool = True) -> Any:
    """Make a stage with no gradient, written like an element stage.

    It may use any loop, reread and overwrite its own fields, and is the only kind that writes integers. It may not
    assign over a float that has a gradient; `check_order=False` lets it, and the gradient then ignores that.
    """
    make = functools.partial(Stage, "bookkeeping", check_indices=check_indices, check_order=check_order)
    return make if function is None else make(function)
