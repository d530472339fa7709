"""After a failed gradient check, tries each kernel and stage alone to find the one that is wrong."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from difflab.compiler.frontend import runtime
from difflab.errors import SimulationError
from difflab.program.program import Workspace
from difflab.runtime.advance import Advance, Group
from difflab.runtime.kernels.kernel import Faults
from difflab.simulation.checking.differences import Comparison, Values, compare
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
    for kind in dict.fromkeys(operation for operation, _ in calls):
        for operation, call in _spread([pair for pair in calls if pair[0] == kind]):
            call = dataclasses.replace(call, inputs=[tensor.detach() for tensor in call.inputs])
            is_staged = isinstance(operation, Advance)
            for name, found in _stages(operation, call, tolerance) if is_staged else _whole(operation, call, tolerance):
                missed = {source: comparison for source, comparison in found.items() if comparison.error > tolerance}
                if wrong := [source for source, comparison in missed.items() if comparison.is_smooth]:
                    return f"The adjoint of {name} is wrong for {', '.join(wrong)}."
                jagged |= dict.fromkeys(f"{name} for {source}" for source in missed)
    unjudged = f" On a kink or a jump, and so not judged: {'; '.join(jagged)}." if jagged else ""
    return _NO_CULPRIT + unjudged


Findings = Iterator[tuple[str, Mapping[str, Comparison]]]


def _whole(operation: Primitive, call: Call, tolerance: float) -> Findings:
    names = operation.input_names

    def evaluate(values: Values) -> list[Tensor]:
        inputs = [values.get(name, given) for name, given in zip(names, call.inputs, strict=True)]
        return operation(*inputs, integers=call.integers, reals=call.reals)

    floats = {name: given for name, given in zip(names, call.inputs, strict=True) if given.is_floating_point()}
    try:
        yield operation.name, compare(evaluate, floats, tolerance)
    except SimulationError:
        return


def _stages(operation: Primitive, call: Call, tolerance: float) -> Findings:
    assert isinstance(operation, Advance)
    stepped = Advance(operation.program, "stepped", operation.survey)
    outputs = stepped.allocate(call)
    stepped.forward(call, outputs)
    run = stepped.workspace(call, outputs)
    # An ordered stage's adjoint gives each environment a row of its own in every gradient.
    rows = {slot: array.expand(len(run.actions), *array.shape[1:]).contiguous() for slot, array in run.arrays.items()}
    run = run._replace(arrays=rows)
    # Each probe starts from the real run's values, in a copy that the stage may scribble on.
    scratch = run._replace(arrays={slot: array.clone() for slot, array in run.arrays.items()})
    for substep in _spread(range(run.actions.shape[1] * run.program.substeps)):
        for number, sweep in enumerate(run.program.sweeps):
            # A finishing step gives its part of the gradient elsewhere.
            if sweep.is_differentiated and not sweep.stage.finish:
                with runtime.serving(run.actions.device) as started:
                    group = stepped.groups(scratch, Faults(run.actions.device), started, for_adjoint=True)[number]
                    found = _probe(group, run, scratch, substep, tolerance)
                yield f"stage '{sweep.stage.name}'", found


def _probe(group: Group, run: Workspace, scratch: Workspace, t: int, tolerance: float) -> dict[str, Comparison]:
    def fields(workspace: Workspace, labels: set[str]) -> dict[str, Tensor]:
        views = {label: workspace.view(label, t) for label in sorted(labels)}
        return {label: view for label, view in views.items() if view.is_floating_point()}

    def evaluate(values: Values) -> list[Tensor]:
        for label, view in fields(scratch, set(values)).items():
            view.copy_(values[label])
        for label, view in fields(scratch, writes).items():
            # An ordered sweep reads its own field, parts of which earlier stages wrote.
            view.copy_(run.view(label, t) if label in footprint.reads else torch.zeros_like(view))
        group.forward(t, t + 1)
        return [view.clone() for view in fields(scratch, writes).values()]

    def pullback(seeds: Sequence[Tensor]) -> Values:
        buffers = {slot: torch.zeros_like(array) for slot, array in run.arrays.items() if array.is_floating_point()}
        gradients = run._replace(arrays={**run.arrays, **buffers})
        for view, seed in zip(fields(gradients, writes).values(), seeds, strict=True):
            view.copy_(seed)
        group.backward(buffers, t, t + 1)
        return fields(gradients, reads)

    group.forward(t, t + 1)
    footprint = group.traces()[0].footprint
    writes, reads = set(footprint.writes), set(footprint.reads - footprint.writes)
    found = compare(evaluate, fields(run, reads), tolerance, pullback) if writes else {}
    for slot, array in run.arrays.items():
        scratch.arrays[slot].copy_(array)
    return found


def _spread(items: Sequence[_Item]) -> list[_Item]:
    """A few of `items`, evenly spaced, the last first: a run is often at rest when it starts."""
    return list(items[:: -max(1, len(items) // _SAMPLES)])
