"""Tells someone at a terminal why nothing seems to happen."""

import contextlib
import sys
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def notice_after(seconds: float, message: str) -> Iterator[None]:
    """Prints if the block lasts so long."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield
        return
    timer = threading.Timer(seconds, print, [message], {"file": sys.stderr})
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
