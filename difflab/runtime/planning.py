"""Decides how a program runs, in three steps that change no result: fuse, plan memory, prune.

What is constant over a rollout has been computed before that, by the simulator's `derive`.
Set the logger "difflab" to DEBUG to see each new plan.
"""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from typing import Literal, NamedTuple

from difflab.program.program import ACTION, Program, Slot, is_policys
from difflab.program.stages import Sweep

# Compiled by difflab, for a CPU; or by Taichi, with a thread for each environment, or for each element of one stage.
Route = Literal["native", "fused", "stepped"]

_SMALL_PARAMETER = 1024  # values

_log = logging.getLogger("difflab")


class Bundle(NamedTuple):
    """Stages that one kernel or one torch call runs."""

    sweeps: tuple[Sweep, ...]
    is_fused: bool


@dataclasses.dataclass(eq=False)
class Plan:
    forward: tuple[Bundle, ...]
    backward: tuple[Bundle, ...]  # in the forward order
    transient: frozenset[Slot]  # holds one frame, which each substep writes again


@functools.lru_cache(maxsize=1024)
def plan(program: Program, route: Route) -> Plan:
    forward, backward = (tuple(fuse(program.sweeps, route, for_adjoint)) for for_adjoint in (False, True))
    made = Plan(forward, backward, plan_memory(program))
    _log.debug(
        "Plan. Forward: %s. Backward: %s. Without history: %s.",
        _described(forward),
        _described(backward),
        ", ".join(sorted(slot.name for slot in made.transient)) or "nothing",
    )
    return made


def fuse(sweeps: Sequence[Sweep], route: Route, for_adjoint: bool) -> list[Bundle]:
    """Join neighbours, but for torch's stages. Written adjoints cannot share a Taichi kernel with generated ones."""
    is_fused = route != "stepped"

    def launched_apart(sweep: Sweep) -> object:
        """The backward pass of a solve runs some of its stages many times. Only difflab's launcher has loops."""
        if route != "native" and (sweep.is_repeated or sweep.role == "substitute"):
            return sweep.solve, sweep.role, sweep.is_repeated
        is_apart = sweep.role == "inverse" or (for_adjoint and sweep.role in ("residual", "check"))
        return (sweep.solve, sweep.role) if is_apart and sweep.is_iterated else None

    runs: list[list[Sweep]] = []
    for sweep in sweeps:
        stages = [other.stage for other in (*runs[-1], sweep)] if runs else []
        adjoints = {stage.adjoint is None for stage in stages if stage.kind == "element" and for_adjoint}
        may_join = is_fused and stages and launched_apart(sweep) == launched_apart(runs[-1][0])
        if may_join and all(stage.kind != "array" for stage in stages) and (len(adjoints) < 2 or route == "native"):
            runs[-1].append(sweep)
        else:
            runs.append([sweep])
    return [Bundle(tuple(run), is_fused or run[0].in_order) for run in runs]


def plan_memory(program: Program) -> frozenset[Slot]:
    """The fields without history, whose one frame stays in the cache. `buffers` reuses the memory of the rest."""
    return frozenset(Slot("scratch", field.name) for field in program.scratch if field.is_transient)


def prune(program: Program, asked: Sequence[Slot], sizes: dict[Slot, int]) -> set[Slot]:
    """The inputs to differentiate. The adjoint work that leads only to others is compiled away.

    Each mix compiles an adjoint of its own, so cheap inputs come along although nobody asked for them.
    """
    physical = [slot for slot in sizes if slot.role == "parameter" and not is_policys(slot)]
    small = [slot for slot in physical if sizes[slot] <= _SMALL_PARAMETER] if set(physical) & set(asked) else []
    kept = {*asked, *small, Slot("action", ACTION)} - {slot for slot, _, _ in program.finishes}
    if _log.isEnabledFor(logging.DEBUG):
        _log.debug("Adjoints leave out: %s.", ", ".join(slot.name for slot in sizes if slot not in kept) or "nothing")
    return kept


def _described(bundles: Sequence[Bundle]) -> str:
    def name(sweep: Sweep) -> str:
        ways = {"in order": sweep.in_order, "journaled": sweep.journaled}
        return sweep.stage.name + "".join(f" ({way})" for way, applies in ways.items() if applies)

    return " | ".join(", ".join(map(name, bundle.sweeps)) for bundle in bundles)
