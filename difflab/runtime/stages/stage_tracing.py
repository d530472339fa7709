"""Traces one stage, unless a trace from this process or from the cache will serve."""

import dataclasses
import pickle

from difflab.compiler import cache
from difflab.compiler.frontend.fingerprint import fingerprint
from difflab.compiler.frontend.outside import OutsideValues
from difflab.compiler.frontend.tracer import Tracer
from difflab.compiler.frontend.tracing import trace
from difflab.compiler.pipeline import TracedCode
from difflab.language import ti
from difflab.runtime.stages.frames import StageCall, Uses
from difflab.runtime.stages.names import Names, Signature

_KEPT_TRACES = 16  # of one stage, for simulators yet to be made. A sweep over an option must not keep them all.


@dataclasses.dataclass(frozen=True, eq=False)
class TracedStage:
    signature: Signature
    traced: TracedCode
    uses: Uses
    outside: OutsideValues


def trace_stage(names: Names, forward: TracedStage | None = None) -> TracedStage:
    """A sweep's stage, or given that one's trace, its hand-written adjoint."""
    signature, kept = names.signature(is_adjoint=forward is not None), names.sweep.stage.traces
    earlier = forward.outside if forward else None
    for known in reversed(kept):
        is_alike = known.signature == signature and known.uses.answers(names) == known.uses
        if is_alike and known.outside.is_current_beside(earlier):
            return known  # type: ignore[no-any-return]
    outside = OutsideValues(earlier)
    found = TracedStage(signature, *_fetch(names, signature, outside), outside)
    if not outside.calls_python:
        kept[:] = [*kept[1 - _KEPT_TRACES :], found]
    return found


def _fetch(names: Names, signature: Signature, outside: OutsideValues) -> tuple[TracedCode, Uses]:
    stage = names.sweep.stage
    source = fingerprint(stage.adjoint if signature.is_adjoint else stage.function, dict(signature.options), outside)
    if source is None:
        return _trace(names, signature, outside)
    key: list[object] = [source, ti.__version__, stage.name, stage.rank, stage.check_indices, stage.in_any_order]
    key.append(signature._replace(options=type(signature.options)()))
    while True:  # only a trace shows which fields matter, so each that does not serve leads to the next
        content, _ = cache.fetch(repr(key), lambda: (pickle.dumps(_trace(names, signature, outside)), {}))
        traced, uses = pickle.loads(content)
        key.append(uses.answers(names))
        if key[-1] == uses:
            return traced, uses


def _trace(names: Names, signature: Signature, outside: OutsideValues) -> tuple[TracedCode, Uses]:
    stage, uses = names.sweep.stage, Uses()

    def call(tracer: Tracer) -> None:
        StageCall(tracer, names, signature, uses).trace()

    code = trace(call, f"stage {stage.name}", signature.precision, stage.check_indices, outside)
    return TracedCode.of(code), uses
