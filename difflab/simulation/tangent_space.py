"""The small changes that a state can have, where a field has more numbers than freedoms, as a quaternion has."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from difflab import arguments
from difflab.program.state import State, fields_of
from difflab.simulation.dynamics import Dynamics


class _Block(NamedTuple):
    """Of some entries in a row."""

    size: int
    freedoms: int
    basis: Tensor | None = None  # (1 or batch, size, freedoms), unless each entry is a freedom
    name: str = ""


class TangentSpace:
    """At a batch of states. Its basis E, (batch, n, freedoms), is the identity but for the blocks of `tangent_basis`.

    A change ds of the flattened float fields has the coordinates E⁺ ds, which are its least squares.
    """

    def __init__(self, sim: Dynamics, state: State) -> None:
        self._floats = {name: field for name, field in fields_of(state).items() if field.is_floating_point()}
        self._caller = f"{type(sim).__name__}.tangent_basis()"
        given = sim.tangent_basis(state) if sim._has_hook("tangent_basis") else {}
        if not isinstance(given, Mapping):
            raise TypeError(f"{self._caller} must return a dict with a basis for each field that needs one.")
        self._starts, total = dict[str, int](), 0
        for name, field in self._floats.items():
            self._starts[name], total = total, total + math.prod(field.shape[1:])
        self._blocks, end = list[_Block](), 0
        for start, block in sorted((self._placed(*item) for item in given.items()), key=lambda pair: pair[0]):
            if start < end:
                raise ValueError(f"{self._caller} gives two bases for one entry of '{block.name}'.")
            self._blocks += [_Block(start - end, start - end)] * (start > end) + [block]
            end = start + block.size
        self._blocks += [_Block(total - end, total - end)] * (total > end)
        self.is_flat = not given  # E is the identity
        self.size = sum(block.freedoms for block in self._blocks)

    def times_basis(self, matrix: Tensor) -> Tensor:
        """M E, for a matrix (batch, k, n)."""
        return self._times(matrix, [own.size for own in self._blocks], [own.basis for own in self._blocks])

    def times_inverse(self, matrix: Tensor) -> Tensor:
        """M E⁺, for a matrix (batch, k, freedoms)."""
        return self._times(matrix, [own.freedoms for own in self._blocks], self._inverses)

    def narrow_columns(self, matrix: Tensor) -> Tensor:
        """M E, in the memory of M."""
        return self._narrowed(matrix, 2, [own.basis for own in self._blocks], lambda part, basis: part @ basis)

    def narrow_rows(self, matrix: Tensor) -> Tensor:
        """E⁺ M, in the memory of a matrix (batch, n, k)."""
        return self._narrowed(matrix, 1, self._inverses, lambda part, inverse: inverse @ part)

    def _times(self, matrix: Tensor, sizes: list[int], factors: Sequence[Tensor | None]) -> Tensor:
        if self.is_flat:
            return matrix
        parts = zip(matrix.split(sizes, 2), factors, strict=True)
        return torch.cat([part if factor is None else part @ factor for part, factor in parts], 2)

    def _narrowed(
        self, matrix: Tensor, axis: int, factors: Sequence[Tensor | None], apply: Callable[[Tensor, Tensor], Tensor]
    ) -> Tensor:
        """From the last block to the first, so that what follows the last basis stays where it is."""
        start = free = matrix.shape[axis]
        for block, factor in zip(reversed(self._blocks), reversed(factors), strict=True):
            start, free = start - block.size, free - block.freedoms
            if factor is not None or start != free:
                part = matrix.narrow(axis, start, block.size)
                matrix.narrow(axis, free, block.freedoms).copy_(part.clone() if factor is None else apply(part, factor))
        return matrix.narrow(axis, free, self.size)

    @functools.cached_property
    def _inverses(self) -> list[Tensor | None]:
        return [None if own.basis is None else self._inverse(own.name, own.basis) for own in self._blocks]

    def _inverse(self, name: str, basis: Tensor) -> Tensor:
        """Columns at right angles need no factorisation."""
        products, rounding = basis.mT @ basis, torch.finfo(basis.dtype).eps
        squares = products.diagonal(dim1=1, dim2=2)[..., None]
        if ((products / squares).abs().sum(2) <= 1 + 8 * rounding).all():
            return basis.mT / squares
        factor, failures = torch.linalg.cholesky_ex(products)
        if failures.any() or not (factor.diagonal(dim1=1, dim2=2)[..., None].square() > 64 * rounding * squares).all():
            raise ValueError(f"The columns that {self._caller} gives for '{name}' must be finite and independent.")
        return torch.cholesky_solve(basis.mT, factor)

    def _placed(self, key: str | tuple[str, int], basis: object) -> tuple[int, _Block]:
        """A block, and its first entry among those of all the fields."""
        name, first = key if isinstance(key, tuple) and len(key) == 2 else (key, None)
        arguments.one_of("float field", name, self._floats)
        field = self._floats[name]
        batch, size = len(field), math.prod(field.shape[1:])
        is_shaped = isinstance(basis, Tensor) and basis.dim() == 3 and len(basis) in (1, batch)
        if not isinstance(basis, Tensor) or not is_shaped or (first is None and basis.shape[1] != size):
            found = f"shape {tuple(basis.shape)}" if isinstance(basis, Tensor) else f"a {type(basis).__name__}"
            raise ValueError(
                f"{self._caller} must give {key!r} a tensor of shape (batch, size, freedoms) = "
                f"({batch}, {size if first is None else '...'}, ...), not {found}."
            )
        _, entries, freedoms = basis.shape
        if freedoms > entries:
            raise ValueError(f"{self._caller} gives {key!r} {freedoms} freedoms, in {entries} entries.")
        first = arguments.count(f"The first of {entries} entries of '{name}'", first or 0, 0, size - entries)
        return self._starts[name] + first, _Block(entries, freedoms, basis.to(field), name)
