"""After a failed gradient check, tries each kernel and stage alone to find the one that is wrong."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import TypeVar

import torch
from torch import Tensor

from difflab.errors import SimulationError
from difflab.program.program import Workspace
from difflab.program.stages import GRADIENT
from difflab.simulation.checking.differences import Comparison, Values, compare
from difflab.simulation.checking.probes import StageProbes
from difflab.torch_ops.advance import Advance
from difflab.torch_ops.bridge import Call, Primitive

_SAMPLES = 12
_SINGLE_PRECISION = (
    "The function runs a simulator, a renderer or a kernel in float32, which is too coarse for finite differences. "
    "Build it with dtype=torch.float64."
)
_NO_CULPRIT = (
    "No stage or kernel is wrong on its own. Look for a float written by a bookkeeping stage, a Solve that stops "
    "short of float64's digits or has a wrong substitute, a detach, or a jump or kink at this very point."
)
_Item = TypeVar("_Item")


def culprit(calls: Sequence[tuple[Primitive, Call]], tolerance: float) -> str:
    """A sentence that names the first stage or kernel whose adjoint is wrong on its own, where it is smooth."""
    if any(tensor.dtype == torch.float32 for _, call in calls for tensor in call.inputs):
        return _SINGLE_PRECISION
    jagged: dict[str, None] = {}
    for kind in dict.fromkeys(_kind(operation) for operation, _ in calls):
        for operation, call in _spread([pair for pair in calls if _kind(pair[0]) == kind]):
            call = dataclasses.replace(call, inputs=[tensor.detach() for tensor in call.inputs])
            is_staged = isinstance(operation, Advance)
            for name, found in _stages(operation, call, tolerance) if is_staged else _whole(operation, call, tolerance):
                missed = {source: comparison for source, comparison in found.items() if comparison.error > tolerance}
                if wrong := [source for source, comparison in missed.items() if comparison.is_smooth]:
                    return f"The adjoint of {name} is wrong for {', '.join(wrong)}."
                jagged |= dict.fromkeys(f"{name} for {source}" for source in missed)
    unjudged = f" On a kink or a jump, and so not judged: {'; '.join(jagged)}." if jagged else ""
    return _NO_CULPRIT + unjudged


def _kind(operation: Primitive) -> object:
    return operation.binding.planner if isinstance(operation, Advance) else operation


Findings = Iterator[tuple[str, Mapping[str, Comparison]]]


def _whole(operation: Primitive, call: Call, tolerance: float) -> Findings:
    names = operation.input_names

    def evaluate(values: Values) -> list[Tensor]:
        inputs = [values.get(name, given) for name, given in zip(names, call.inputs, strict=True)]
        with torch.random.fork_rng(devices=[]):  # so that `ti.random` repeats
            return operation(*inputs, integers=call.integers, reals=call.reals)

    floats = {name: given for name, given in zip(names, call.inputs, strict=True) if given.is_floating_point()}
    try:
        yield operation.name, compare(evaluate, floats, tolerance)
    except SimulationError:
        return


def _stages(operation: Primitive, call: Call, tolerance: float) -> Findings:
    assert isinstance(operation, Advance)
    stages = StageProbes(operation, call)
    run = stages.workspace
    for substep in _spread(range(run.actions.shape[1] * run.program.substeps)):
        for number, sweep in enumerate(run.program.sweeps):
            # A finishing step gives its part of the gradient elsewhere.
            if sweep.is_differentiated and not sweep.stage.finish:
                yield f"stage '{sweep.stage.name}'", _probe(stages, number, substep, tolerance)


def _probe(stages: StageProbes, number: int, t: int, tolerance: float) -> dict[str, Comparison]:
    run, scratch = stages.workspace, stages.scratch

    def fields(workspace: Workspace, labels: Set[str]) -> dict[str, Tensor]:
        views = {label: workspace.view(label, t) for label in sorted(labels) if not label.startswith(GRADIENT)}
        return {label: view for label, view in views.items() if view.is_floating_point()}

    def evaluate(values: Values) -> list[Tensor]:
        for label, view in fields(scratch, set(values)).items():
            view.copy_(values[label])
        for label, view in fields(scratch, writes).items():
            # An ordered sweep reads its own field, parts of which earlier stages wrote.
            view.copy_(run.view(label, t) if label in reads else torch.zeros_like(view))
        stages.forward(number, t)
        return [view.clone() for view in fields(scratch, writes).values()]

    def pullback(seeds: Sequence[Tensor]) -> Values:
        gradients = stages.cleared_gradients()
        for view, seed in zip(fields(gradients, writes).values(), seeds, strict=True):
            view.copy_(seed)
        stages.backward(number, t)
        return fields(gradients, reads - writes)

    reads, writes = stages.touched_by(number)
    found = compare(evaluate, fields(run, reads - writes), tolerance, pullback) if writes else {}
    stages.restore()
    return found


def _spread(items: Sequence[_Item]) -> list[_Item]:
    """A few of `items`, evenly spaced, the last first: a run is often at rest when it starts."""
    return list(items[:: -max(1, len(items) // _SAMPLES)])
