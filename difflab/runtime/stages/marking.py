"""How stages mark the elements of a field that a stage without a generated adjoint may assign over.

Such a stage cannot stop the gradient of the value that it replaces. So each writer leaves its own number on an element,
bookkeeping leaves 0, and a stage that replaces another's value leaves minus its number, for good. Backward looks.
"""

from collections.abc import Callable

from difflab.compiler.ir.builder import Builder
from difflab.compiler.ir.nodes import Value
from difflab.compiler.passes.marks import Marking
from difflab.program.stages import Stage

MARK = "mark"  # the argument with the stage's number, from 1


def marking_for(stage: Stage) -> Marking:
    if stage.is_generated:
        return _claim
    return _mark_by_hand_written if stage.kind == "element" else _mark_by_bookkeeping


def _claim(b: Builder, op: str, load_mark: Callable[[], Value]) -> Value:
    mark = load_mark()
    return b.select(b.op("lt", mark, 0), mark, b.size(MARK))


def _mark_by_hand_written(b: Builder, op: str, load_mark: Callable[[], Value]) -> Value:
    return _replace(b, load_mark(), b.size(MARK)) if op == "store" else _claim(b, op, load_mark)


def _mark_by_bookkeeping(b: Builder, op: str, load_mark: Callable[[], Value]) -> Value | None:
    return _replace(b, load_mark(), b.size(0)) if op == "store" else None


def _replace(b: Builder, mark: Value, left: Value) -> Value:
    is_free = b.op("or", b.op("eq", mark, 0), b.op("eq", mark, b.size(MARK)))
    return b.select(is_free, left, b.op("neg", b.size(MARK)))
