"""The one way from Taichi source to IR."""

import threading
from collections.abc import Callable, Hashable

from difflab.compiler.frontend import decompositions
from difflab.compiler.frontend.outside import OutsideValues
from difflab.compiler.frontend.stand_in import replaced, standing_in
from difflab.compiler.frontend.tracer import RefusalError, Tracer
from difflab.compiler.frontend.translator import translating
from difflab.compiler.frontend.variables import WidenedInLoopError
from difflab.compiler.ir.builder import Builder, Level
from difflab.compiler.ir.copying import Copier
from difflab.compiler.ir.nodes import Block
from difflab.compiler.passes.dead_code import remove_dead_code
from difflab.compiler.passes.guards import add_guards
from difflab.compiler.waiting import notice_after
from difflab.language import ti

_PATIENCE = 2  # seconds before a terminal is told

_lock = threading.RLock()  # Taichi's modules are patched meanwhile


def trace(body: Callable[[Tracer], None], name: str, precision: str, is_guarded: bool, outside: OutsideValues) -> Block:
    """`body` calls `ti.func`s, on arrays and arguments that it makes with the tracer. It may be called again.

    `precision` is the type that the source means by `float`. What the source takes from Python goes into `outside`.
    """
    widened: dict[Hashable, str] = {}
    with _lock, notice_after(_PATIENCE, f"difflab: compiling {name}. Later runs will find it in the cache."):
        while True:
            tracer = Tracer(precision, is_guarded, outside, widened)
            try:
                _run(body, tracer)
                break
            except WidenedInLoopError as error:
                widened[error.declaration] = error.type
    code = tracer.builder.root
    if tracer.scopes.has_idle_carries:
        code = Copier(Builder(level=Level.LITERAL)).copy(code)
    remove_dead_code(code)
    return add_guards(code) if is_guarded else code


def _run(body: Callable[[Tracer], None], tracer: Tracer) -> None:
    try:
        with standing_in(tracer) as core, translating(tracer, core), replaced(ti._funcs, decompositions.REPLACEMENTS):
            body(tracer)
    except WidenedInLoopError:
        raise
    except RefusalError as refusal:
        raise refusal.error from None
    except RecursionError:
        problem = "is part of a recursion whose depth is not known when the kernel compiles, or is too great."
        cure = "Use a loop, or a ti.template() for the depth."
        raise RecursionError(f"{tracer.builder.position} {problem} {cure}") from None
    except ti.TaichiCompilationError as error:
        raise type(error)(f"{tracer.builder.position}: {error}") from None
    except Exception as error:
        if not tracer.sites:
            raise
        raise ti.TaichiCompilationError(f"{tracer.builder.position}: {type(error).__name__}: {error}") from error
