"""The backward pass of a `Solve`.

With r(x, inputs) = 0, a change of the inputs moves x by -(dr/dx)⁻¹ (dr/dinputs). So the inputs' gradient is
-(dr/dinputs)ᵀ λ, where (dr/dx)ᵀ λ = x̄. This finds λ and gives the residual the gradient -λ.
The adjoints of the residual's stages, which run next, do the rest.
"""

from collections.abc import Mapping, Sequence

from torch import Tensor

from difflab.engine.codegen.element_group import ElementGroup
from difflab.engine.codegen.step_order import Trace
from difflab.engine.execution import buffers
from difflab.engine.execution.array_group import ArrayGroup
from difflab.engine.execution.gmres import gmres
from difflab.engine.model.program import Slot, Workspace
from difflab.engine.model.stages import Sweep
from difflab.errors import SimulationError

Groups = Sequence[ElementGroup | ArrayGroup]


class SolveGroup:
    """Stands for the stage that checks the residual. `residual` and `inverse` are groups that it alone runs."""

    def __init__(
        self, first: Sweep, workspace: Workspace, residual: Groups, inverse: Groups, written: Sequence[str]
    ) -> None:
        """`written` has the float fields that the residual's stages write."""
        assert first.solve is not None
        self.first, self._names, self._run = first, first.solve, workspace
        self._residual, self._inverse = residual, inverse
        self._unknown, self._equations = f"now.{first.solve.unknown}", f"now.{first.solve.residual}"
        self._written = written
        # Products go through gradients of their own, so that they leave nothing in those of the inputs.
        slots = [workspace.slot(label) for label in (self._unknown, self._equations, *self._written)]
        own = {slot: buffers.zeros(a.shape, a.dtype, a) for slot, a in workspace.arrays.items() if slot in slots}
        self._probe = workspace._replace(arrays=own)

    def adjoint_traces(self, gradients: Mapping[Slot, Tensor]) -> Sequence[Trace | None]:
        return [None]

    def backward(self, gradients: Mapping[Slot, Tensor], start: int, stop: int) -> None:
        real = self._run._replace(arrays=gradients)
        unknown, equations = real.view(self._unknown, start), real.view(self._equations, start)
        pulled, seed = self._probe.view(self._unknown, start), self._probe.view(self._equations, start)
        touched = [pulled, *(self._probe.view(label, start) for label in self._written)]

        def pull_back(seeds: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
            for view in touched:
                view.zero_()
            for view, value in seeds:
                view.copy_(value.view(view.shape))
            for group in reversed(self._residual):
                group.backward(self._probe.arrays, start, stop)
            return pulled.reshape(len(pulled), -1).clone()

        # Later stages may have read what the residual's stages wrote, which depends on x too.
        later = [(view, real.view(label, start)) for view, label in zip(touched[1:], self._written, strict=True)]
        right_side = unknown.reshape(len(unknown), -1) + pull_back(later)
        inverse = (lambda vector: self._invert(vector, start)) if self._inverse else None
        multiplier, errors = gmres(lambda vector: pull_back([(seed, vector)]), right_side, inverse)
        if errors.any():
            step, environment = self._run.clock + start // self._run.program.substeps + 1, int(errors.argmax())
            raise SimulationError(
                f"At step {step}, in environment {environment}, the solve for the gradient of '{self._names.unknown}' "
                f"did not converge: a share of {errors.max():.2g} is left. The derivative of '{self._names.residual}' "
                "is singular, or badly conditioned. Give the Solve an inverse=, scale the equations, or use float64.",
                step,
                environment,
                self._names.unknown,
            )
        equations -= multiplier.view(equations.shape)

    def _invert(self, vector: Tensor, t: int) -> Tensor:
        """Through `data`, since the histories are saved tensors, which a second backward pass would find edited."""
        right_side, solution = (self._run.view(f"now.{name}", t).data for name in self._names[2:])
        right_side.copy_(vector.view(right_side.shape))
        solution.zero_()
        for group in self._inverse:
            group.forward(t, t + 1)
        return solution.reshape(len(solution), -1).clone()
