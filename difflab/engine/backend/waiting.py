"""Tells someone at a terminal why nothing seems to happen."""

import contextlib
import subprocess
import sys
from collections.abc import Iterator

_ALARM = "import sys, time; time.sleep(float(sys.argv[1])); print(sys.argv[2])"


@contextlib.contextmanager
def notice_after(seconds: float, message: str) -> Iterator[None]:
    """Prints if the block lasts so long. It takes a process, since Taichi's compiler lets no other thread run."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield
        return
    command = [sys.executable, "-I", "-S", "-c", _ALARM, str(seconds), message]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=sys.__stderr__, start_new_session=True) as alarm:
        try:
            yield
        finally:
            alarm.kill()
