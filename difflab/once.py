"""A cache for what must exist only once, such as machine code whose address others hold."""

import functools
import threading
from collections.abc import Callable, Hashable
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def once(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Unlike `functools.cache`, under which threads that ask together each get a result, and only one is kept."""
    results: dict[Hashable, _Result] = {}
    lock = threading.RLock()

    @functools.wraps(function)
    def cached(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        key = (*arguments, *keywords.items())
        if key not in results:
            with lock:
                if key not in results:
                    results[key] = function(*arguments, **keywords)
        return results[key]

    return cached
