"""Checks that several public constructors and functions share."""

import difflib
import numbers
from collections.abc import Collection, Iterable


def count(name: str, value: object, least: int = 1) -> int:
    """`value` as an int, if it is a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return int(value)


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
