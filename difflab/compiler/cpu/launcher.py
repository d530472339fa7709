"""The native loop that calls a schedule's functions for every environment and substep, on one thread or several.

Threads either take whole environments, or share each phase of each substep in parts. The number of parts is fixed, and
any thread may claim any part. So the result does not depend on who ran what, and a thread that is late, or that the
system has put to sleep, holds up nobody unless it is in the middle of a part. `contention.py` sees to that.

A task that returns a code stops the launch. Every environment still runs to the end of that substep, and some further.
"""

import ctypes
import functools
import itertools
import os
import platform
import sys
import time
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any

import numpy as np
import torch

from difflab import torch_internals
from difflab.compiler.cpu import machine
from difflab.compiler.cpu.contention import ThreadLimit
from difflab.once import once

_HEADER_WORDS = 11  # of a plan. Each table is given there by the place of its first word.
_LEAST_TIME, _MOST_TIME = 2, 3  # places among the counters
_FIRST_PROCESS = os.getpid()
_LINE = 16  # words between counters that different threads write

_thread_limit = ThreadLimit()  # it describes the machine, so all launches share it


@once
def _library() -> machine.Library:
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    pause, argument = ("llvm.x86.sse2.pause", "") if is_x86 else ("llvm.aarch64.hint", "i32")
    words = {
        "LINE": str(_LINE),
        "THREAD_CLOCK": str(getattr(time, "CLOCK_THREAD_CPUTIME_ID", 0)),
        "FOREVER": str(2**62),
        "YIELD": "SwitchToThread" if sys.platform == "win32" else "sched_yield",
    }
    source = resources.files(__package__).joinpath("launcher.ll").read_text()
    text = source.replace("PAUSE", f"call void @{pause}({argument and 'i32 1'})") + f"declare void @{pause}({argument})"
    for word, meaning in words.items():
        text = text.replace(word, meaning)
    return machine.build("launcher", lambda: (text, {}))[0]


@functools.cache
def _entry() -> Callable[..., int]:
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 3, *[ctypes.c_int64] * 3)(_library().address)


@functools.cache
def _system_calls() -> tuple[int, ...]:
    """OpenMP's call that runs a function on a team of threads, and the clock. Zeros, unless there are both.

    The team is torch's, so the two never compete.
    """
    library = ctypes.CDLL(torch_internals.library_path())
    found = [getattr(library, name, 0) for name in ("GOMP_parallel", "clock_gettime")]
    return tuple(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in found) if all(found) else (0, 0)


def thread_count() -> int:
    """One in a forked child, which has none of its parent's threads, and would wait for them forever."""
    return torch.get_num_threads() if _system_calls()[0] and os.getpid() == _FIRST_PROCESS else 1


class Launcher:
    """`launcher.ll` describes the rows of the tables. A slot is a number, and which given word to add, if any."""

    def __init__(
        self,
        tasks: Sequence[Sequence[int]],
        phases: Sequence[Sequence[int]],
        slots: Sequence[tuple[int, int | None]],
        environments: int,
        parts: int,
        is_backwards: bool,
    ) -> None:
        patches = [(place, number, word) for place, (number, word) in enumerate(slots) if word is not None]
        tables = [[*itertools.chain(*table)] for table in (tasks, phases, patches)]
        first, second, third = itertools.accumulate(map(len, tables[:2]), initial=_HEADER_WORDS)
        header = first, len(tasks), second, len(phases), environments, parts, is_backwards, third, len(patches)
        self._plan = np.array([*header, *_system_calls(), *itertools.chain(*tables)], np.int64).tobytes()
        self._blank = np.array([0] * _LINE * (3 + parts) + [number for number, _ in slots], np.int64).tobytes()
        self._idle: list[Any] = []  # memory for counters and slots, which one launch at a time can use
        self._is_split, self._run = parts > 1, _entry()

    def launch(self, given: bytes, start: int, stop: int, threads: int) -> int:
        """Run substeps `start..stop`, during which Python's lock is free. Returns what `@run` does."""
        try:
            sync = self._idle.pop()
        except IndexError:
            sync = (ctypes.c_int64 * (len(self._blank) // 8)).from_buffer_copy(self._blank)
        threads = _thread_limit.apply(threads) if threads > 1 else 1
        began = time.perf_counter()
        found = self._run(self._plan, given, sync, start, stop, threads)
        if threads > 1:  # those that share phases all work to the end. Of the others, only the busiest does.
            running = sync[_LEAST_TIME if self._is_split else _MOST_TIME]
            _thread_limit.record(threads, time.perf_counter() - began, running / 1e9)
        self._idle.append(sync)
        return found
