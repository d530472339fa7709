"""Python values that are compiled into a kernel."""

from typing import Any


class Constants(tuple[Any, ...]):
    """A key for caches. To Python 1, 1.0 and True are equal, but each compiles to other arithmetic."""

    __slots__ = ()
    __hash__ = tuple.__hash__

    def __eq__(self, other: object) -> bool:
        return tuple.__eq__(self, other) is True and _types(self) == _types(other)

    def __ne__(self, other: object) -> bool:
        return not self == other


def _types(value: object) -> object:
    return [_types(part) for part in value] if isinstance(value, tuple) else type(value)
