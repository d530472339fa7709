"""Reads a field of any rank from a stage. In a stage's own source, one of shape () is a number and not an array."""

from typing import Any

from difflab.compiler.frontend import internals


@internals.inlined
def entry_count(frame: Any, name: str) -> Any:
    return getattr(frame, name).flat.shape[0]


@internals.inlined
def entry(frame: Any, name: str, index: Any) -> Any:
    """Counting through all its axes. One of shape () has its value at every index."""
    field = getattr(frame, name)
    if not hasattr(field, "load"):  # an option
        return field
    return (field.flat.select([index]) if field.shape else field).load()


@internals.inlined
def is_one_or_each(frame: Any, name: str, count: Any) -> Any:
    """Whether it has shape () or (count,)."""
    shape: Any = getattr(getattr(frame, name), "shape", ())
    return shape[0] == count if len(shape) == 1 else not shape
