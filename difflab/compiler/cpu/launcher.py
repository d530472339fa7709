"""The native loop that calls a schedule's functions for every environment and substep, on one thread or several.

Threads either take whole environments, or share each phase of each substep in parts. The number of parts is fixed, and
any thread may claim any part. So the result does not depend on who ran what, and a thread that is late, or that the
system has put to sleep, holds up nobody unless it is in the middle of a part.

A task that returns a code stops the launch. Every environment still runs to the end of that substep, and some further.
"""

import ctypes
import functools
import os
import platform
import sys
from collections.abc import Callable
from importlib import resources
from typing import Any

import torch

from difflab import torch_internals
from difflab.compiler.cpu import machine

# A plan starts with these words. Each table is given by the place of its first word.
HEADER = "tasks", "task_count", "phases", "phase_count", "environments", "parts", "is_backwards", "slots", "slot_count"
_FIRST_PROCESS = os.getpid()
_LINE = 16  # words between counters that different threads write


@functools.cache
def _library() -> machine.Library:
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    pause, argument = ("llvm.x86.sse2.pause", "") if is_x86 else ("llvm.aarch64.hint", "i32")
    words = {
        "LINE": str(_LINE),
        "FOREVER": str(2**62),
        "YIELD": "SwitchToThread" if sys.platform == "win32" else "sched_yield",
    }
    source = resources.files(__package__).joinpath("launcher.ll").read_text()
    text = source.replace("PAUSE", f"call void @{pause}({argument and 'i32 1'})") + f"declare void @{pause}({argument})"
    for word, meaning in words.items():
        text = text.replace(word, meaning)
    return machine.build("launcher", lambda: (text, {}))[0]


@functools.cache
def _run() -> Callable[..., int]:
    return ctypes.CFUNCTYPE(
        ctypes.c_int64, *[ctypes.c_void_p] * 3, *[ctypes.c_int64] * 2, ctypes.c_int32, ctypes.c_void_p
    )(_library().address)


@functools.cache
def _parallel() -> int | None:
    """OpenMP's call that runs a function on a team of threads. The team is torch's, so the two never compete."""
    found = getattr(ctypes.CDLL(torch_internals.library_path()), "GOMP_parallel", None)
    return found and ctypes.cast(found, ctypes.c_void_p).value


def thread_count() -> int:
    """One in a forked child, which has none of its parent's threads, and would wait for them forever."""
    return torch.get_num_threads() if _parallel() and os.getpid() == _FIRST_PROCESS else 1


def workspace_type(parts: int, slots: int) -> Callable[[], Any]:
    """Makes the zeroed memory that one launch needs."""
    return ctypes.c_int64 * (_LINE * (3 + parts) + slots)


def launch(plan: bytes, given: bytes, sync: Any, start: int, stop: int, threads: int) -> int:
    """Run substeps `start..stop`, during which Python's lock is free. Returns what `@run` does."""
    return _run()(plan, given, sync, start, stop, threads, _parallel())
