"""The Python values that a kernel or a stage took from outside itself when it was compiled.

An adjoint is compiled later, from the same source. It gets those values again, so that it belongs to what ran.
"""

from collections.abc import Hashable
from typing import Any


class Frozen:
    """Records lookups during one tracing. Once sealed, it answers them."""

    def __init__(self) -> None:
        self._values: dict[tuple[int, Hashable], Any] = {}
        self._objects: dict[int, object] = {}  # held, so that no other gets their ids
        self._is_sealed = False

    def seal(self) -> None:
        self._is_sealed = True

    def admit(self, outside: object) -> None:
        """Watch the attributes and items of an object."""
        if not self._is_sealed:
            self._objects[id(outside)] = outside

    def variable(self, namespace: object, name: str, current: Any) -> Any:
        """A global, or a variable of an enclosing function."""
        self.admit(namespace)
        return self.part(namespace, name, current)

    def part(self, owner: object, key: object, current: Any) -> Any:
        """An attribute or an item. It counts if its owner was admitted, or came from one that was."""
        keys = key if isinstance(key, tuple) else (key,)
        if id(owner) not in self._objects or not all(isinstance(part, int | str) for part in keys):
            return current
        if self._is_sealed:
            return self._values.get((id(owner), keys), current)
        self._values[id(owner), keys] = self._objects[id(current)] = current
        return current
