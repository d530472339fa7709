"""Ctrl-C at a moment when it can do no harm."""

import contextlib
import signal
import threading
import types
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def uninterrupted(unless: Callable[[], bool] = lambda: False) -> Iterator[None]:
    """Hold Ctrl-C back to the end of the block, except while `unless()` is true.

    For work that, stopped halfway, breaks the rest of the process, as when LLVM compiles.
    """
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    presses: list[int] = []

    def hold(number: int, frame: types.FrameType | None) -> None:
        if unless():
            handler(number, frame)
        else:
            presses.append(number)

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if presses:
            signal.raise_signal(signal.SIGINT)
