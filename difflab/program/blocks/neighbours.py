"""`dl.Neighbours`: the pairs of spheres that overlap, found in a time that is linear in their number.

It is a hierarchical hash grid (Mirtich, 1996). Level k has cells as wide as the largest sphere over 2^k, and a sphere
lies in the finest that is as wide as itself. Each looks in the cells around it, on its own level and the coarser ones.
So sizes may differ widely, and space has no bounds.
"""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from difflab import arguments
from difflab.language import Value, func, ti
from difflab.program.blocks.fields import entry, is_one_or_each
from difflab.program.capacity import Capacity, capacity
from difflab.program.program import integers, transient
from difflab.program.stages import Frame, bookkeeping
from difflab.program.step import Block, Step

_MOST_FOR_ALL_PAIRS = 32  # points, for which it is quicker to test every pair
_LEVELS = 24
_FARTHEST_CELL = 2**30  # cells from the origin. All beyond share the last.
_PRIMES = (73856093, 19349663, 83492791)  # Teschner et al., 2003


class Neighbours(Block):
    """Lists each pair of points that are nearer than the sum of their radii, in 2-D or 3-D.

    It writes the scratch field `pairs`, whose rows are (i, j) with i < j, in sorted order. A stage `.over(size)`
    visits each row. Nothing has a gradient: let the force between two points fade to zero as they part.

    Args:
        positions: The name of a state or scratch field of shape (n, 2 or 3).
        radius: A number, or the name of a parameter or field that holds one radius, or one for each point.
        pairs: The name for the list.
        expected: The list's first capacity, in pairs. By default, as for spheres that just touch.
    """

    def __init__(
        self, positions: str, radius: float | str, *, pairs: str = "pairs", expected: int | None = None
    ) -> None:
        if not isinstance(radius, str) and not (isinstance(radius, numbers.Real) and 0 <= float(radius) < math.inf):
            raise ValueError(
                f"radius must be a field's or a parameter's name, or a finite number from 0, not {radius!r}."
            )
        self._positions, self._radius, self._pairs = positions, radius, pairs
        self._expected = expected if expected is None else arguments.count("expected", expected, least=0)

    @property
    def size(self) -> Capacity:
        """The list's capacity, which grows. The field that counts its rows is named as it is, with `_count`."""
        return capacity(f"{self._pairs}_count")

    def _step(self, shapes: Mapping[str, Sequence[Any]], state: Mapping[str, Sequence[int]]) -> Step:
        arguments.one_of("field of positions", self._positions, shapes)
        shape = tuple(shapes[self._positions])
        if len(shape) != 2 or shape[1] not in (2, 3) or not isinstance(shape[0], int):
            raise ValueError(f"{self._positions} must have shape (n, 2 or 3) for a neighbour search, not {shape}.")
        (count, dimension), name, radius = shape, self._pairs, self._radius
        expected = min(count * dimension, count * (count - 1) // 2) if self._expected is None else self._expected
        rows = capacity(self.size.count, expected)
        tables = {"unsorted": (rows, 2), "starts": (count + 1,), "follower": (count,), "cell": (count, dimension + 1)}
        tables = tables | {"head": (2 << (count - 1).bit_length(),)} if count > _MOST_FOR_ALL_PAIRS else {}
        names: dict[str, Any] = {key: f"{name}_{key}" for key in ("count", "is_misfit", *tables)}
        names |= {"x": self._positions, "pairs": name, "dimension": (dimension,)}
        if isinstance(radius, str):
            names |= {"radius": radius, "source": ("now",) if radius in shapes else ("p",)}
        else:
            names |= {"same_radius": float(radius), "source": ("constant",)}
        wrong_shape = f"'{radius}' is neither one radius nor one for each of the {count} points in '{self._positions}'."
        return Step(
            [(_search_grid if tables else _test_all).over().bind(**names)],
            scratch={name: integers(rows, 2), names["is_misfit"]: integers()}
            | {names[key]: transient(integers(*sizes)) for key, sizes in tables.items()},
            alarms={names["is_misfit"]: (wrong_shape, str(radius))},
        )


@func
def _radius(now: Frame, p: Frame, i: Value) -> Value:
    if ti.static(p.source[0] == "constant"):
        return p.same_radius
    elif ti.static(p.source[0] == "now"):
        return ti.cast(entry(now, "radius", i), float)
    else:
        return ti.cast(entry(p, "radius", i), float)


@func
def _point_count(now: Frame, p: Frame) -> Value:
    """Or 0, if the radii have the wrong shape."""
    count = now.x.shape[0]
    if ti.static(p.source[0] == "now"):
        now.is_misfit = int(not is_one_or_each(now, "radius", count))
    elif ti.static(p.source[0] == "p"):
        now.is_misfit = int(not is_one_or_each(p, "radius", count))
    return 0 if now.is_misfit else count


@func
def _do_overlap(now: Frame, p: Frame, i: Value, j: Value) -> Value:
    reach = ti.max(_radius(now, p, i), 0) + ti.max(_radius(now, p, j), 0)
    return (now.x[i] - now.x[j]).norm_sqr() < reach * reach


@bookkeeping(check_indices=False)
def _test_all(now: Frame, next: Frame, p: Frame) -> None:
    """Pickles hold the names of this stage, of `_search_grid`, and of the fields that both are bound to."""
    count, found = _point_count(now, p), 0
    for i in range(count):
        for j in range(i + 1, count):
            if _do_overlap(now, p, i, j):
                if found < now.pairs.shape[0]:
                    now.pairs[found] = ti.Vector([i, j])
                found += 1
    now.count = found


@func
def _cell_at(place: Value, level: Value, widest: Value) -> Value:
    """The second clamp follows the cast, which may be of NaN."""
    scaled = ti.math.clamp(place * (ti.cast(1 << level, ti.f64) / widest), -_FARTHEST_CELL, _FARTHEST_CELL)
    return ti.math.clamp(ti.floor(scaled, ti.i32), -_FARTHEST_CELL, _FARTHEST_CELL)


@func
def _bucket(now: Frame, cell: Value, level: Value) -> Value:
    """Cells that follow each other along x have buckets that do."""
    mixed = level * _PRIMES[0]
    for axis in ti.static(range(1, cell.n)):
        mixed = (mixed ^ cell[axis]) * _PRIMES[axis]
        mixed ^= mixed >> 15
    return (mixed + cell[0]) & (now.head.shape[0] - 1)


@func
def _counting_sort(now: Frame, source: Frame, target: Frame, column: Frame, rows: Value) -> None:
    """A stable sort of the rows by one column."""
    for i in range(now.starts.shape[0]):
        now.starts[i] = 0
    for k in range(rows):
        now.starts[source[k, column] + 1] = now.starts[source[k, column] + 1] + 1
    for i in range(1, now.starts.shape[0]):
        now.starts[i] = now.starts[i] + now.starts[i - 1]
    for k in range(rows):
        row = source[k]
        place = now.starts[row[column]]
        target[place], now.starts[row[column]] = row, place + 1


@bookkeeping(check_indices=False)
def _search_grid(now: Frame, next: Frame, p: Frame) -> None:
    count, most_pairs = _point_count(now, p), now.pairs.shape[0]
    dimension = ti.static(p.dimension[0])
    widest, levels, found = ti.f64(1e-200), 0, 0
    for i in range(count):
        widest = ti.max(widest, 2.0001 * ti.cast(_radius(now, p, i), ti.f64))  # a little more, for rounding
    for k in range(now.head.shape[0]):
        now.head[k] = -1
    for i in range(count):
        level = 0
        while level < _LEVELS - 1 and ti.cast(_radius(now, p, i), ti.f64) * (4.0002 * (1 << level)) <= widest:
            level += 1
        cell = _cell_at(ti.cast(now.x[i], ti.f64), level, widest)
        now.cell[i] = ti.Vector([cell[axis] for axis in ti.static(range(dimension))] + [level])
        bucket = _bucket(now, cell, level)
        now.follower[i] = now.head[bucket]
        now.head[bucket], levels = i, levels | 1 << level
    for i in range(count):
        own_level, place = now.cell[i, dimension], ti.cast(now.x[i], ti.f64)
        # Points that all coincide would take quadratic time, for a list that has overflowed anyway.
        for level in range(own_level + 1 if found >> 2 <= most_pairs else 0):
            if levels >> level & 1:
                reach = 1.00005 * ti.cast(ti.max(_radius(now, p, i), 0), ti.f64) + widest / (2 << level)
                low, high = _cell_at(place - reach, level, widest), _cell_at(place + reach, level, widest)
                for offset in ti.grouped(ti.ndrange(*[ti.min(high[a] - low[a], 2) + 1 for a in range(dimension)])):
                    cell = low + offset
                    j = now.head[_bucket(now, cell, level)]
                    while j > (i if level == own_level else -1):  # a bucket's points come in falling order
                        other_cell = now.cell[j]
                        if (
                            other_cell[dimension] == level
                            and (other_cell[:dimension] == cell).all()
                            and _do_overlap(now, p, i, j)
                        ):
                            if found < most_pairs:
                                now.pairs[found] = ti.Vector([ti.min(i, j), ti.max(i, j)])
                            found += 1
                        j = now.follower[j]
    now.count = found
    _counting_sort(now, now.pairs, now.unsorted, 1, ti.min(found, most_pairs))
    _counting_sort(now, now.unsorted, now.pairs, 0, ti.min(found, most_pairs))
