"""A cache that belongs to an object, so that what it holds is freed with that object."""

import contextlib
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from difflab.program.recent import Recent

_Result = TypeVar("_Result")
_MOST_ENTRIES = 256


class Memo:
    """Results of functions, by their arguments. The oldest makes way. Threads may at worst compute one twice."""

    def __init__(self) -> None:
        self._results = Recent[Hashable, Any](_MOST_ENTRIES)

    def __reduce__(self) -> tuple[type["Memo"], tuple[()]]:
        return Memo, ()  # a copy or a pickle starts empty

    def call(self, function: Callable[..., _Result], *arguments: Hashable) -> _Result:
        """`function(*arguments)`, computed once."""
        result: _Result | None = self._results.get((function, arguments))
        if result is None:
            result = function(*arguments)
            self._results.put((function, arguments), result)
        return result

    def forget(self, function: Callable[..., object], *arguments: Hashable) -> None:
        with contextlib.suppress(KeyError):
            del self._results[function, arguments]
