"""Calls a cost once for all episodes of a window, if each of its values depends on its own interval alone.

Such a cost gives the same on a path in which episodes follow each other as on each episode apart. That is proved as it
runs: it may only slice off a first or last frame, and otherwise keep times and environments apart. At anything else it
is stopped. The costs between two episodes are dropped, and add nothing to a gradient if their slopes are finite.
"""

import contextlib
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

import difflab as dl
from difflab.controllers.excerpts import Excerpt, Path, has_finite_gradient
from difflab.controllers.physics import Physics
from difflab.controllers.tasks import Task

_ELEMENTWISE = frozenset(
    name
    for names in (
        "add radd sub rsub mul rmul neg abs square sin cos tanh sigmoid relu softplus clamp clip clamp_min clamp_max",
        "minimum maximum where lt le gt ge eq ne and or invert float double clone contiguous",
    )
    for name in names.split()
)
_STEEP = frozenset(("div", "truediv", "rdiv", "reciprocal", "pow", "sqrt", "rsqrt", "exp", "log", "log1p", "atan2"))
_REDUCTIONS = frozenset(("sum", "mean", "amin", "amax", "any", "all", "norm", "linalg_norm", "linalg_vector_norm"))
_DESCRIPTIONS = Tensor.dim, Tensor.dtype.__get__, Tensor.device.__get__, Tensor.ndim.__get__  # type: ignore[attr-defined]
_OPAQUE = -1  # in place of a span: it may not be used at all


class _NotLocal(BaseException):
    """A cost's own `except Exception` lets it pass."""


def local_cost(
    task: Task, excerpt: Excerpt, goal: Tensor | None, physics: Physics, drawn: Iterable[str]
) -> Tensor | None:
    """(intervals, batch), or None if it is not local. `drawn` are the parameters that differ between episodes."""
    watch, remembered = _Watch(), physics.remembered()
    has_each_step = task.interval == 1
    for name in drawn:
        watch.follow(physics.values[name], _OPAQUE)
        watch.follow(remembered.given[name] if remembered else None, _OPAQUE)
    watch.follow(goal, 1 if has_each_step and goal is not None and goal.dim() == 3 else _OPAQUE)
    path = _WatchedPath(excerpt, remembered, watch, has_each_step)

    def together(sim: dl.Simulator) -> Tensor:
        with _uncompiled(), watch:
            return task.cost(sim, path, goal)

    try:
        with contextlib.suppress(Exception):  # if it is the task's own, the calls for each episode raise it again
            cost = physics.call(together, _stop, _stop)
            is_local = watch.span_of(cost) == 1 and cost.shape == excerpt.ages[1:].shape
            if (
                is_local
                and cost.detach().sum().isfinite()
                and (not watch.is_steep or has_finite_gradient(cost, excerpt))
            ):
                return cost
    except _NotLocal:
        pass
    finally:
        path.watch = None
    return None


def _uncompiled() -> contextlib.AbstractContextManager[object]:
    """So that each operation is seen. Importing the compiler to tell it so would take a second."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else contextlib.nullcontext()


def _stop(*_: object) -> NoReturn:
    raise _NotLocal


class _Watch(TorchFunctionMode):
    """Follows tensors of shape (time, batch, ...). Entry t of one with a span of n depends on the frames t to t + n."""

    def __init__(self) -> None:
        super().__init__()
        self._spans: dict[int, tuple[int, object]] = {}  # with the tensor, so that its id stays its own
        self._is_resting = False
        self.is_steep = False  # whether an operation may have had no finite slope

    def follow(self, tensor: object, span: int) -> None:
        if isinstance(tensor, Tensor):
            self._spans[id(tensor)] = span, tensor

    def follow_made(self, make: Callable[[], Tensor], span: int) -> Tensor:
        was_resting, self._is_resting = self._is_resting, True
        try:
            self.follow(made := make(), span)
        finally:
            self._is_resting = was_resting
        return made

    def span_of(self, tensor: object) -> int | None:
        return self._spans.get(id(tensor), (None,))[0]

    def __torch_function__(
        self, function: Any, types: Any, arguments: Sequence[Any] = (), keywords: Mapping[str, Any] | None = None
    ) -> Any:
        keywords = keywords or {}
        tensors = [] if self._is_resting else _tensors_in([*arguments, *keywords.values()])
        followed = [tensor for tensor in tensors if id(tensor) in self._spans]
        if not followed:
            return function(*arguments, **keywords)
        span, rank = self._spans[id(followed[0])][0], followed[0].dim()
        if span == _OPAQUE or any((self.span_of(other), other.dim()) != (span, rank) for other in followed[1:]):
            _stop()
        name = getattr(function, "__name__", "").removeprefix("__").removesuffix("__")
        if function in _DESCRIPTIONS or (name == "size" and _are_inner([*arguments[1:], *keywords.values()], rank)):
            return function(*arguments, **keywords)
        others = [tensor for tensor in tensors if id(tensor) not in self._spans]
        if keywords.get("inplace") or "out" in keywords or not all(_is_timeless(other, rank) for other in others):
            _stop()
        is_alone = len(followed) == 1 and bool(arguments) and followed[0] is arguments[0]
        if name in _STEEP:
            self.is_steep |= not (is_alone and _is_gentle(name, *arguments[1:], *keywords.values()))
        elif name not in _ELEMENTWISE:
            span += _widening(name, rank, arguments[1:], keywords) if is_alone else _stop()
        result = function(*arguments, **keywords)
        self.follow(result if isinstance(result, Tensor) else _stop(), span)
        return result


def _widening(name: str, rank: int, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> int:
    """By how many frames an operation on one followed tensor, with these further arguments, widens its span."""
    if name == "getitem":
        return _frames_sliced_off(arguments[0], rank)
    if name == "diff" and not arguments and keywords == {"dim": 0}:
        return 1
    if name in _REDUCTIONS:
        is_norm = name.endswith("norm")
        axes = keywords.get("dim", arguments[is_norm] if len(arguments) > is_norm else None)
        order = keywords.get("p", keywords.get("ord", arguments[0] if arguments and is_norm else None))
        if order in (None, "fro", 1, 2) and _are_inner(axes if isinstance(axes, tuple | list) else [axes], rank):
            return 0
    _stop()


def _is_gentle(name: str, operand: object = None, *_: object) -> bool:
    """A division by a constant, or a whole power."""
    return name in ("div", "truediv") or (name == "pow" and type(operand) in (int, float) and operand in (2, 3, 4))


def _frames_sliced_off(index: Any, rank: int) -> int:
    """Times and environments must stay the first two axes."""
    parts, whole = list(index) if isinstance(index, tuple) else [index], slice(None)
    lists = [part for part in parts if isinstance(part, list) and all(type(entry) is int for entry in part)]
    is_basic = all(part is None or part is ... or type(part) in (int, slice) or part in lists for part in parts)
    if not is_basic or len(lists) > 1:
        _stop()
    if ... in parts:
        place, taken = parts.index(...), sum(part is not None and part is not ... for part in parts)
        parts[place : place + 1] = [whole] * (rank - taken)
    times, environments, *_ = *parts, whole, whole
    if environments != whole or times not in (whole, slice(1, None), slice(None, -1)):
        _stop()
    return int(times != whole)


def _are_inner(axes: Sequence[object], rank: int) -> bool:
    return bool(axes) and all(type(axis) is int and axis % rank >= 2 for axis in axes)


def _is_timeless(tensor: Tensor, rank: int) -> bool:
    """It has no axis of time, and cannot have come from the path by a way that torch does not report."""
    return tensor.dim() < rank and tensor.grad_fn is None


def _tensors_in(values: Iterable[object]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, tuple | list):
            found += _tensors_in(value)
    return found


class _WatchedPath(Path):
    """While it has a `watch`, it gives its fields and actions, and nothing that tells a frame's place."""

    watch: _Watch | None = None

    def __init__(self, excerpt: Excerpt, remembered: Any, watch: _Watch, has_each_step: bool) -> None:
        super().__init__(excerpt, remembered)
        self._spans = dict.fromkeys(excerpt.series, 0)
        self._spans |= dict.fromkeys(("actions", "previous_actions"), 1 if has_each_step else _OPAQUE)
        self.watch = watch

    def __getattribute__(self, name: str) -> Any:
        own = object.__getattribute__(self, "__dict__")
        watch = own.get("watch")
        if watch is None or name in ("_run_parameters", "__class__"):
            return super().__getattribute__(name)
        if name not in own["_spans"]:
            _stop()
        own["watch"] = None
        try:
            return watch.follow_made(lambda: getattr(self, name), own["_spans"][name])
        finally:
            own["watch"] = watch
