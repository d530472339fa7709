"""After a failed gradient check, tries each kernel and stage alone to find the one that is wrong."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from difflab.errors import SimulationError
from difflab.program.program import Workspace
from difflab.program.stages import GRADIENT, Stage
from difflab.simulation.checking.differences import Comparison, Differences, Evaluate, RefusalError, Values
from difflab.simulation.checking.probes import StageProbes
from difflab.simulation.checking.second_order import gradient_of
from difflab.torch_ops.advance import Advance
from difflab.torch_ops.bridge import results_of
from difflab.torch_ops.primitive import Call, Primitive
from difflab.torch_ops.tape import LoneLaunch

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
Calls = Sequence[tuple[Primitive, Call]]
Findings = Iterator[tuple[str, Mapping[str, Comparison]]]


class _Method(NamedTuple):
    """How to find the wrong derivatives of a kernel, and of which stages."""

    of_kernel: Callable[[Evaluate, Values, float], Mapping[str, Comparison]]
    is_suspect: Callable[[Stage], bool]
    is_one_sided: bool = False


def wrong_adjoint(calls: Calls, tolerance: float) -> str:
    """A sentence that names the first stage or kernel whose adjoint is wrong on its own, where it is smooth."""
    if any(tensor.dtype == torch.float32 for _, call in calls for tensor in call.inputs):
        return _SINGLE_PRECISION
    programs = (operation.binding.planner.program for operation, _ in calls if isinstance(operation, Advance))
    for cure in (program.exact_by for program in programs if program.exact_by):
        return f"The function runs a simulator whose gradient is a surrogate, and not exact. Build it with {cure}."
    # A finishing step gives its part of the gradient elsewhere.
    first, jagged = _first_smooth(_findings(calls, tolerance, _Method(_wrong_gradients, lambda own: not own.finish)))
    if first:
        return "The adjoint of {} is wrong for {}.".format(*first)
    places = "; ".join(f"{name} for {source}" for name, source in jagged)
    return _NO_CULPRIT + (f" On a kink or a jump, and so not judged: {places}." if jagged else "")


def adjoint_without_tangent(calls: Calls, tolerance: float) -> str | None:
    """Names a stage or kernel whose written adjoint is not its own derivative, which is what a tangent takes."""

    def is_suspect(stage: Stage) -> bool:
        return stage.adjoint is not None and not stage.tangent_from_adjoint and not stage.finish

    # At a kink a tangent has the slope of one side, and a written adjoint may have the mean of both.
    first, jagged = _first_smooth(_findings(calls, tolerance, _Method(_wrong_tangents, is_suspect, is_one_sided=True)))
    name, sources = first or next(iter(jagged), (None, None))
    if name is None:
        return None
    cure = " For the adjoint's transpose, give the stage tangent_from_adjoint=True." * name.startswith("stage")
    return f"Forward mode differentiates {name} itself, which disagrees with its written adjoint for {sources}.{cure}"


def wrong_curvature(calls: Calls, tolerance: float) -> str:
    """Names the kernel whose second derivative is wrong on its own, or else the stages that could be the cause."""

    def of_kernel(evaluate: Evaluate, values: Values, tolerance: float) -> Mapping[str, Comparison]:
        with contextlib.suppress(RuntimeError):  # it has none for one of its inputs
            return _wrong_gradients(gradient_of(evaluate, values), values, tolerance)
        return {}

    if first := _first_smooth(_findings(calls, tolerance, _Method(of_kernel, lambda _: False)))[0]:
        return "The second derivative of {} is wrong for {}.".format(*first)
    programs = (operation.binding.planner.program for operation, _ in calls if isinstance(operation, Advance))
    stages = list(dict.fromkeys(sweep.stage for program in programs for sweep in program.sweeps))
    vouched = " or ".join(repr(stage.name) for stage in stages if stage.second_order)
    written = " or ".join(repr(stage.name) for stage in stages if stage.adjoint is not None)
    hints = [f"See whether a root that stage {vouched} finds has two Newton steps after it."] * bool(vouched)
    hints += [f"See whether the adjoint of stage {written} is right at points nearby too."] * bool(written)
    return " ".join(hints) or "Look for a detach, or a backward that torch cannot follow."


def _first_smooth(findings: Findings) -> tuple[tuple[str, str] | None, dict[tuple[str, str], None]]:
    """The first name that is wrong where it is smooth, with its inputs. And those before it, which are not smooth."""
    jagged: dict[tuple[str, str], None] = {}
    for name, missed in findings:
        if wrong := [source for source, comparison in missed.items() if comparison.is_smooth]:
            return (name, ", ".join(wrong)), jagged
        jagged |= dict.fromkeys((name, source) for source in missed)
    return None, jagged


def _findings(calls: Calls, tolerance: float, method: _Method) -> Findings:
    for kind in dict.fromkeys(_kind(operation) for operation, _ in calls):
        for operation, call in _spread([pair for pair in calls if _kind(pair[0]) == kind]):
            call = dataclasses.replace(call, inputs=[tensor.detach() for tensor in call.inputs])
            yield from (_stages if isinstance(operation, Advance) else _whole)(operation, call, tolerance, method)


def _kind(operation: Primitive) -> object:
    return operation.binding.planner if isinstance(operation, Advance) else operation


def _wrong_gradients(evaluate: Evaluate, values: Values, tolerance: float) -> Mapping[str, Comparison]:
    differences = Differences(evaluate, values, tolerance)
    return differences.wrong(differences.of_gradients())


def _wrong_tangents(evaluate: Evaluate, values: Values, tolerance: float) -> Mapping[str, Comparison]:
    return Differences(evaluate, values, tolerance).tangents_against_gradients()


def _whole(operation: Primitive, call: Call, tolerance: float, method: _Method) -> Findings:
    names = operation.input_names

    def evaluate(values: Values) -> list[Tensor]:
        inputs = [values.get(name, given) for name, given in zip(names, call.inputs, strict=True)]
        with torch.random.fork_rng(devices=[]):  # so that `ti.random` repeats
            if isinstance(operation, LoneLaunch):
                return operation.run_on_copies(inputs)
            return results_of(operation, inputs, call.integers, call.reals)

    floats = {name: given for name, given in zip(names, call.inputs, strict=True) if given.is_floating_point()}
    with contextlib.suppress(SimulationError, RefusalError):
        yield operation.name, method.of_kernel(evaluate, floats, tolerance)


def _stages(operation: Primitive, call: Call, tolerance: float, method: _Method) -> Findings:
    assert isinstance(operation, Advance)
    sweeps = enumerate(operation.binding.planner.program.sweeps)
    suspects = {n: sweep.stage for n, sweep in sweeps if sweep.is_differentiated and method.is_suspect(sweep.stage)}
    if not suspects:
        return
    stages = StageProbes(operation, call)
    run = stages.workspace
    for substep in _spread(range(run.actions.shape[1] * run.program.substeps)):
        for number, stage in suspects.items():
            yield f"stage '{stage.name}'", _probe(stages, number, substep, tolerance, method.is_one_sided)


def _probe(stages: StageProbes, number: int, t: int, tolerance: float, is_one_sided: bool) -> dict[str, Comparison]:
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
    if not writes:
        return {}
    differences = Differences(evaluate, fields(run, reads - writes), tolerance, pullback)
    found = differences.wrong(differences.of_gradients(is_one_sided))
    stages.restore()
    return found


def _spread(items: Sequence[_Item]) -> list[_Item]:
    """A few of `items`, evenly spaced, the last first: a run is often at rest when it starts."""
    return list(items[:: -max(1, len(items) // _SAMPLES)])
