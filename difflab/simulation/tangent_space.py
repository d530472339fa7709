"""The small changes that a state can have, where a field has more numbers than freedoms, as a quaternion has."""

import functools
import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from difflab import arguments
from difflab.program.state import State, fields_of
from difflab.simulation.dynamics import Dynamics


class TangentSpace:
    """At a batch of states. Its basis E, (batch, n, freedoms), is made of the blocks that `tangent_basis` gives.

    A change ds of the flattened float fields has the coordinates E⁺ ds, which are its least squares.
    """

    def __init__(self, sim: Dynamics, state: State) -> None:
        floats = {name: field for name, field in fields_of(state).items() if field.is_floating_point()}
        self._sizes = {name: math.prod(field.shape[1:]) for name, field in floats.items()}
        self._caller = f"{type(sim).__name__}.tangent_basis()"
        given = sim.tangent_basis(state) if sim._has_hook("tangent_basis") else {}
        if not isinstance(given, Mapping):
            raise TypeError(f"{self._caller} must return a dict with a basis for each field that needs one.")
        self._bases = {name: self._checked(name, basis, floats) for name, basis in given.items()}
        self._freedoms = self._sizes | {name: basis.shape[2] for name, basis in self._bases.items()}

    @property
    def is_flat(self) -> bool:
        """Whether E is the identity."""
        return not self._bases

    @property
    def size(self) -> int:
        """The number of freedoms."""
        return sum(self._freedoms.values())

    def times_basis(self, matrix: Tensor) -> Tensor:
        """M E, for a matrix (batch, k, n)."""
        return _by_blocks(matrix, self._sizes, self._bases)

    def times_inverse(self, matrix: Tensor) -> Tensor:
        """M E⁺, for a matrix (batch, k, freedoms)."""
        return _by_blocks(matrix, self._freedoms, self._inverses)

    def narrow_columns(self, matrix: Tensor) -> Tensor:
        """M E, in the memory of M."""
        return self._narrowed(matrix, 2, lambda name, part: part @ self._bases[name])

    def narrow_rows(self, matrix: Tensor) -> Tensor:
        """E⁺ M, in the memory of a matrix (batch, n, k)."""
        return self._narrowed(matrix, 1, lambda name, part: self._inverses[name] @ part)

    def _narrowed(self, matrix: Tensor, axis: int, convert: Callable[[str, Tensor], Tensor]) -> Tensor:
        """From the last field to the first, so that those after all that have a basis stay where they are."""
        start = free = matrix.shape[axis]
        for name, size in reversed(self._sizes.items()):
            start, free = start - size, free - self._freedoms[name]
            if name in self._bases or start != free:
                part = matrix.narrow(axis, start, size)
                part = convert(name, part) if name in self._bases else part.clone()
                matrix.narrow(axis, free, self._freedoms[name]).copy_(part)
        return matrix.narrow(axis, free, matrix.shape[axis] - free)

    @functools.cached_property
    def _inverses(self) -> dict[str, Tensor]:
        return {name: self._inverse(name, basis) for name, basis in self._bases.items()}

    def _inverse(self, name: str, basis: Tensor) -> Tensor:
        """Columns at right angles need no factorisation."""
        products = basis.mT @ basis
        squares = products.diagonal(dim1=1, dim2=2)[..., None]
        if ((products / squares).abs().sum(2) <= 1 + 8 * torch.finfo(basis.dtype).eps).all():
            return basis.mT / squares
        factor, failures = torch.linalg.cholesky_ex(products)
        pivots = factor.diagonal(dim1=1, dim2=2)[..., None].square()
        if failures.any() or not (pivots > 64 * torch.finfo(basis.dtype).eps * squares).all():
            raise ValueError(f"The columns that {self._caller} gives for '{name}' must be finite and independent.")
        return torch.cholesky_solve(basis.mT, factor)

    def _checked(self, name: str, basis: object, floats: Mapping[str, Tensor]) -> Tensor:
        arguments.one_of("float field", name, floats)
        batch, size = len(floats[name]), self._sizes[name]
        if not isinstance(basis, Tensor) or basis.dim() != 3 or basis.shape[:2] not in ((1, size), (batch, size)):
            found = f"shape {tuple(basis.shape)}" if isinstance(basis, Tensor) else f"a {type(basis).__name__}"
            raise ValueError(
                f"{self._caller} must give '{name}' a tensor of shape (batch, size, freedoms) = "
                f"({batch}, {size}, ...), not {found}."
            )
        if basis.shape[2] > size:
            raise ValueError(f"{self._caller} gives '{name}' {basis.shape[2]} freedoms, and it has {size} numbers.")
        return basis.to(floats[name])


def _by_blocks(matrix: Tensor, sizes: Mapping[str, int], factors: Mapping[str, Tensor]) -> Tensor:
    """Each field's columns times its factor, if it has one."""
    if not factors:
        return matrix
    parts = zip(sizes, matrix.split(list(sizes.values()), 2), strict=True)
    return torch.cat([part @ factors[name] if name in factors else part for name, part in parts], 2)
