"""Checks that several public constructors and functions share."""

import difflib
import numbers
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # the command line imports this file, and must list its examples without loading torch
    from torch import Tensor

MOST = 2**30  # kernels count in 32 bits
MOST_SEED = 2**63 - 1


def count(name: str, value: object, least: int = 1, most: int = MOST) -> int:
    """`value` as an int, if it is a whole number from `least` to `most`."""
    if type(value) is int and least <= value <= most:
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    if int(value) > most:
        raise ValueError(f"{name} must be at most {most:,}, not {int(value):,}.")
    return int(value)


def lengths(size: int | Sequence[int]) -> tuple[int, ...]:
    """A grid's cells along each axis. One number is a square."""
    return tuple(count("size", side) for side in (size if isinstance(size, Sequence) else (size, size)))


def sides(size: int | Sequence[int], most: int) -> tuple[int, int]:
    """The rows and columns of a grid or an image of up to `most` cells."""
    found = lengths(size)
    if len(found) != 2 or found[0] * found[1] > most:
        raise ValueError(f"size must be n or (rows, columns), whose product is at most {most:,}, not {size}.")
    return found[0], found[1]


def floats(value: Any) -> Any:
    """`value`, unless it is a tensor of integers, which a module would keep as one."""
    is_integer = hasattr(value, "is_floating_point") and not (value.is_floating_point() or value.is_complex())
    return value.cpu().numpy().astype(float) if is_integer else value


def each(value: "Tensor", *shape: int) -> "Tensor":
    """A parameter, with its leading axis, spread over all elements."""
    missing = len(shape) + 1 - value.dim()
    return value[(slice(None), *[None] * missing)].expand(-1, *shape) if missing > 0 else value


def one_of(what: str, value: object, known: Collection[str]) -> None:
    """Refuse a name that is not among a short list of `known` ones."""
    if value not in known:
        raise ValueError(f"Unknown {what} {value!r}. Choose from: {', '.join(known) or '(there are none)'}.")


def nearest(name: str, known: Iterable[str]) -> str:
    """The likeliest meanings of a mistyped name, for a list too long to print."""
    known = list(known)
    containing = sorted((other for other in known if name and name in other), key=len)
    similar = difflib.get_close_matches(name, known, n=5, cutoff=0)
    return ", ".join(list(dict.fromkeys(containing[:3] + similar))[:5])
