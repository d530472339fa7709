"""The table that tells a schedule's kernels all their arguments. Each run copies it to the device once."""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from difflab.compiler.cuda.sections import Call
from difflab.compiler.tasks import ENVIRONMENT, STEP, SUBSTEP, Given, Memory, Window, word

_SLOT_WORDS = 6
_COUNTS = {ENVIRONMENT: Window(by_environment=1), SUBSTEP: Window(by_substep=1), STEP: Window(by_step=1)}


class Header(NamedTuple):
    """`Run`, in `kernel.cuh`."""

    stop: int
    printed: int
    taken: int
    length: int
    first_substep: int
    direction: int
    rows: int
    slot_count: int
    stacks: int
    stack_words: int
    log: int
    log_words: int


class _Slot(NamedTuple):
    window: Window
    key: Hashable = None  # of a word that a run adds to its base
    remainder: int = -1


class ArgumentTable:
    def __init__(self, calls: Sequence[Call], keys: Sequence[Hashable], barrier_count: int) -> None:
        """Each run gives a word for each of `keys`."""
        slots = [(slot, call.task.divisor) for call in calls for slot in _slots(call)]
        self.slot_count, start = len(slots), len(Header._fields)
        self._blank = np.zeros(start + _SLOT_WORDS * len(slots) + (barrier_count + 1) // 2, np.int64)
        rows = [(*slot.window[:5], divisor | slot.remainder << 32) for slot, divisor in slots]
        self._blank[start : start + _SLOT_WORDS * len(slots)] = np.array(rows, np.int64).ravel()
        numbers = {key: number for number, key in enumerate(keys)}
        patched = [(place, slot.key) for place, (slot, _) in enumerate(slots) if slot.key is not None]
        self._places = np.array([start + _SLOT_WORDS * place for place, _ in patched], np.intp)
        used, self._sources = np.unique(np.array([numbers[key] for _, key in patched], np.intp), return_inverse=True)
        self._used, self._bases = used.tolist(), self._blank[self._places]

    def blank(self) -> NDArray[np.int64]:
        return self._blank.copy()

    def fill(self, table: NDArray[np.int64], header: Header, words: Sequence[int]) -> None:
        """The `table` is `blank`, or was filled for an earlier run."""
        table[: len(header)] = header
        table[self._places] = self._bases + np.array([words[number] for number in self._used], np.int64)[self._sources]


def _slots(call: Call) -> Iterator[_Slot]:
    task, function, number = call
    yield _Slot(Window(number), remainder=task.remainder)
    for name in (*function.numbers, *function.uses):
        value = None if name in task.code.counted else task.arguments[name]
        if value is None:
            yield _Slot(_COUNTS[name])
        elif isinstance(value, Memory):
            yield _Slot(value.window, value.key)
        else:
            yield _Slot(Window(), value.key) if isinstance(value, Given) else _Slot(Window(word(value)))
    if task.repetition is not None:
        flag = task.repetition.flag
        yield from (_Slot(flag.window, flag.key), _Slot(Window(flag.length)))
