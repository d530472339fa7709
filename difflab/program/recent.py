"""A cache that belongs to one object, and goes with it."""

import contextlib
from typing import Generic, TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class Recent(dict[_Key, _Value], Generic[_Key, _Value]):
    """Keeps the latest entries."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity

    def put(self, key: _Key, value: _Value) -> _Value:
        if len(self) >= self._capacity:
            with contextlib.suppress(KeyError, RuntimeError):  # another thread has made space
                del self[next(iter(self))]
        self[key] = value
        return value
