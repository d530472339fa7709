"""What the trend's stages ask of a contact or a limit."""

import difflab as dl
from difflab.language import Value, func
from difflab.simulators.articulated.dynamics.islands import BLOCKS, block_at, run_of
from difflab.simulators.articulated.dynamics.rows import LIMIT
from difflab.simulators.articulated.spatial import quotient

_MOST_DAMPING = 0.7  # b dt. Beyond it an impact is over in one substep, and the last cannot be told from the state.


@func
def is_resolved_contact(now: dl.Frame, p: dl.Frame, c: Value) -> Value:
    """Any other block keeps its exact slopes."""
    return c >= p.ties and now.stiffness[c] > 0 and p.pair_softness[now.pair[c], 1] * p.dt < _MOST_DAMPING


@func
def is_resolved_limit(now: dl.Frame, p: dl.Frame, row: Value) -> Value:
    return p.row_kind[row] == LIMIT and now.row_stiffness[row] > 0 and p.row_softness[row, 1] * p.dt < _MOST_DAMPING


@func
def row_gap(now: dl.Frame, p: dl.Frame, row: Value) -> Value:
    return now.violation[row] - p.row_target[row]


@func
def pace_of(now: dl.Frame, p: dl.Frame, island: Value) -> Value:
    """The mean `swing` of its contacts, weighted by the work that each does over it."""
    work, weighted = 0.0, 0.0
    first, last = run_of(now, p, island, BLOCKS)
    for k in range(first, last):
        c = block_at(now, p, k)
        if is_resolved_contact(now, p, c):
            work += now.normal_force[c] * now.swing[c]
            weighted += now.normal_force[c] * now.swing[c] ** 2
    return quotient(weighted, work)
