"""Checks every index of every kernel, even of those that say `check_indices=False`."""

import collections

from difflab.compiler.frontend import tracing
from difflab.compiler.ir.copying import Copier
from difflab.compiler.passes import guards
from difflab.program.recent import Recent
from difflab.program.stages import Stage
from difflab.runtime import divergence
from difflab.runtime.kernels import kernel_tracing
from difflab.runtime.kernels.kernel import Kernel
from difflab.runtime.stages import stage_tracing


class IndexGuards(guards._Guards):
    """Hashes overflow on purpose, and a NaN may be cast if its integer is then clamped."""

    value = Copier.value


def trace_with_index_guards(body, name, precision, is_guarded, outside):
    code = tracing.trace(body, name, precision, is_guarded, outside)
    return code if is_guarded else IndexGuards(code).copy(code)


def kept_apart(kept):
    """In place of an attribute that holds traces, so that guarded ones and the usual ones do not mix."""
    return property(kept.__getitem__, lambda *_: None)


STAGE_TRACES = collections.defaultdict(list)


def guard_all_indices(monkeypatch):
    """For simulators that have not run yet. An index out of range then raises `IndexError`."""
    for module in (stage_tracing, kernel_tracing):
        monkeypatch.setattr(module, "trace", trace_with_index_guards)
    monkeypatch.setattr(stage_tracing, "fingerprint", lambda *_: None)
    monkeypatch.setattr(Stage, "traces", kept_apart(STAGE_TRACES), raising=False)
    for name in ("_traces", "_dispatchers", "_plans"):
        monkeypatch.setattr(Kernel, name, kept_apart(collections.defaultdict(lambda: Recent(64))), raising=False)
    raise_for_substep = divergence.raise_for_substep

    def raise_index_error_first(*arguments):
        """A state that is not finite would otherwise be named as its cause."""
        if "out of range" in str(arguments[-1]):
            raise arguments[-1]
        raise_for_substep(*arguments)

    monkeypatch.setattr(divergence, "raise_for_substep", raise_index_error_first)
