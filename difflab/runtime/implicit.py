"""The backward pass of a `Solve`.

With r(x, inputs) = 0, a change of the inputs moves x by -(dr/dx)⁻¹ (dr/dinputs). So the inputs' gradient is
-(dr/dinputs)ᵀ λ, where (dr/dx)ᵀ λ = x̄. This finds λ and gives the residual the gradient -λ.
The adjoints of the residual's stages, which run next, do the rest.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from difflab.errors import SimulationError
from difflab.program.program import Slot, Workspace
from difflab.program.stages import Solving
from difflab.runtime.gmres import solve

_LARGEST_DENSE, _DENSE_VALUES = 128, 2**22  # unknowns, and entries of the matrices that are held at once


class SolveParts(NamedTuple):
    """The stages of a solve, ready to run for the substeps `start..stop`."""

    residual_adjoint: Callable[[int, int], None]  # on the gradients in `probe`
    inverse: Callable[[int, int], None] | None
    probe: Mapping[Slot, Tensor]  # gradients of their own, so that products leave nothing in those of the inputs
    is_one_launch: bool  # whether the residual's adjoint is, for many substeps


class SolveAdjoint:
    """Takes the place of the stage that checks the residual."""

    def __init__(self, names: Solving, run: Workspace, parts: SolveParts, written: Mapping[str, bool]) -> None:
        """`written` has the float fields that the residual's stages write, and whether any other stage reads each."""
        self._names, self._run, self._parts, self._written = names, run, parts, written
        self._probe, inverse = parts.probe, parts.inverse
        self._unknown, self._equations = (Slot("scratch", name) for name in names[:2])
        self._cleared = [self._frames(self._probe, label) for label in (f"now.{self._unknown.name}", *written)]
        self._pulled, self._seeds = self._cleared[0], self._frames(self._probe, f"now.{self._equations.name}")
        self._buffers = [self._frames(run.arrays, f"now.{name}") for name in names[2:]] if inverse else []
        self._inverses: dict[int, Tensor] = {}
        self._gradients: dict[str, Sequence[Tensor]] = {}

    def _frames(self, arrays: Mapping[Slot, Tensor], label: str) -> Sequence[Tensor]:
        """(batch, values) for each substep."""
        array, substeps = arrays[self._run.slot(label)], self._run.arrays[self._unknown].shape[1]
        array = array.view(*array.shape[:2], -1)[:, label.startswith("next.") :]
        return array.expand(-1, substeps, -1).unbind(1)

    def backward(self, gradients: Mapping[Slot, Tensor], start: int) -> None:
        labels = f"now.{self._unknown.name}", f"now.{self._equations.name}", *self._written
        real = self._gradients = self._gradients or {label: self._frames(gradients, label) for label in labels}
        right_side, pairs = real[labels[0]][start], zip(self._cleared[1:], self._written.items(), strict=True)
        # What the residual's stages wrote depends on x too, and later stages may have read it.
        later = [(frames[start], real[label][start]) for frames, (label, is_read) in pairs if is_read]
        if later:
            right_side = right_side + self._pull_back(start, later)
        inverse = self._invert if self._parts.inverse else self._invert_densely if self._is_small else None
        multiplier, errors = solve(
            lambda vector: self._pull_back(start, [(self._seeds[start], vector)]),
            right_side,
            inverse and functools.partial(inverse, start),
        )
        if errors is not None:
            step, environment = self._run.clock + start // self._run.program.substeps + 1, int(errors.argmax())
            raise SimulationError(
                f"At step {step}, in environment {environment}, the solve for the gradient of '{self._names.unknown}' "
                f"did not converge: a share of {errors.max():.2g} is left. The derivative of '{self._names.residual}' "
                "is singular, or badly conditioned. Give the Solve an inverse=, scale the equations, or use float64.",
                step,
                environment,
                self._names.unknown,
            )
        real[labels[1]][start].sub_(multiplier)

    def _pull_back(self, t: int, seeds: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
        """The gradient of x, from those of fields that the residual's stages write. The next call overwrites it."""
        for frames in self._cleared:
            frames[t].zero_()
        for frame, seed in seeds:
            frame.copy_(seed)
        self._parts.residual_adjoint(t, t + 1)
        return self._pulled[t]

    def _invert(self, t: int, vector: Tensor) -> Tensor:
        right_side, solution = (frames[t] for frames in self._buffers)
        right_side.copy_(vector)
        solution.zero_()
        assert self._parts.inverse is not None
        self._parts.inverse(t, t + 1)
        return solution.clone()

    @functools.cached_property
    def _is_small(self) -> bool:
        """Whether to form dr/dx. That takes one launch a row for many substeps, if those share nothing."""
        batch, size = self._pulled[0].shape
        are_apart = all(s.role == "scratch" and a.shape[1] == len(self._pulled) for s, a in self._probe.items())
        is_small = size <= _LARGEST_DENSE and batch * size**2 <= 4 * _DENSE_VALUES
        return are_apart and is_small and self._parts.is_one_launch

    def _invert_densely(self, t: int, vector: Tensor) -> Tensor:
        if t not in self._inverses:
            batch, size = vector.shape
            window = range(max(0, t + 1 - max(1, _DENSE_VALUES // (batch * size**2))), t + 1)
            own = {s: a[:, window.start : window.stop].view(batch, len(window), -1) for s, a in self._probe.items()}
            jacobian = vector.new_empty(batch, len(window), size, size)
            for row in range(size):
                for part in own.values():
                    part.zero_()
                own[self._equations][:, :, row] = 1
                self._parts.residual_adjoint(window.start, window.stop)
                jacobian[:, :, row] = own[self._unknown]
            inverses, is_singular = torch.linalg.inv_ex(jacobian)
            inverses[is_singular != 0] = torch.eye(size, dtype=vector.dtype, device=vector.device)
            self._inverses = dict(zip(window, inverses.unbind(1), strict=True))
        return torch.bmm(vector.unsqueeze(1), self._inverses[t]).squeeze(1)
