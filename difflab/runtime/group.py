"""What the launches of both compilers have in common."""

import dataclasses
import math
from collections.abc import Sequence

from difflab.compiler.analysis.symbols import MAX_VALUES
from difflab.compiler.frontend.frozen import Frozen
from difflab.program.program import Slot, Workspace
from difflab.program.stages import Sweep
from difflab.runtime import planning
from difflab.runtime.kernels.kernel import Faults


@dataclasses.dataclass(eq=False)
class KernelGroup:
    """One launch of a plan, bound to the arrays of one run. Use it while `runtime.serving` yields `_started`."""

    _plan: planning.Plan
    _number: int
    first: Sweep
    _workspace: Workspace
    _frozen: tuple[Frozen | None, ...]  # for each stage of the step
    _faults: Faults
    _started: object


def check_size(slot: Slot, shape: Sequence[int]) -> None:
    """Of all that one index has to reach."""
    if math.prod(shape) > MAX_VALUES:
        raise ValueError(
            f"One launch needs {math.prod(shape):,} values of '{slot.name}' or its gradient, and the limit is "
            f"{MAX_VALUES:,}. Use a smaller batch."
        )
