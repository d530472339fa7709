"""What the phases of a robot's step are made of."""

from collections.abc import Mapping
from typing import Any

import difflab as dl

Stages = list[Any]
Names = Mapping[str, str]  # what the fields of one trial are called
Shapes = dict[str, Any]  # of scratch fields. A key may hold several names, with spaces between them.


def needed(sweeps: Stages, names: Names) -> Stages:
    """Those that have elements, bound to the names. A search for neighbours has been given its own."""
    kept = (own for own in sweeps if isinstance(own, dl.Neighbours) or all(size != 0 for size in own.extent))
    return [own if isinstance(own, dl.Neighbours) else own.bind(**names) for own in kept]


def as_surrogates(sweeps: Stages, names: Names, exact_by: str) -> Stages:
    return [sweep.as_surrogate(exact_by) for sweep in needed(sweeps, names)]


def one_by_one(shapes: Shapes) -> Shapes:
    """With one name in each key."""
    return {name: shape for names, shape in shapes.items() for name in names.split()}
