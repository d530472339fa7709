"""Tells someone at a terminal why nothing seems to happen."""

import contextlib
import subprocess
import sys
import threading
from collections.abc import Iterator

_ALARM = "import sys, time; time.sleep(float(sys.argv[1])); print(sys.argv[2])"


@contextlib.contextmanager
def notice_after(seconds: float, message: str, *, blocks_threads: bool = True) -> Iterator[None]:
    """Prints if the block lasts so long. That takes a process if it `blocks_threads`, as Taichi's compiler does."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield
        return
    if not blocks_threads:
        (timer := threading.Timer(seconds, print, [message], {"file": sys.stderr})).start()
        try:
            yield
        finally:
            timer.cancel()
        return
    command = [sys.executable, "-I", "-S", "-c", _ALARM, str(seconds), message]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=sys.__stderr__, start_new_session=True) as alarm:
        try:
            yield
        finally:
            alarm.kill()
