"""The back end for this machine's processor."""

from difflab.compiler.cpu import functions, launcher, machine
from difflab.compiler.cpu.schedule import Schedule
from difflab.compiler.tasks import Code


class CpuBackend:
    wants_prefetching = has_vectors = True
    drops_needless_clears = False
    thread_count = staticmethod(launcher.thread_count)
    schedule = staticmethod(Schedule)

    def lanes(self, precision: str, batch: int) -> int:
        width = machine.lanes(precision)
        return width if batch >= width // 2 else 0

    def loop_count(self, code: Code) -> int:
        return functions.function_of(code.with_loop(0)).loop_count
