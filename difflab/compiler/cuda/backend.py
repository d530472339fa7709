"""The back end for one GPU."""

from collections.abc import Hashable, Sequence

from difflab.compiler.cuda.driver import Driver
from difflab.compiler.cuda.functions import function_of
from difflab.compiler.cuda.loading import Loader
from difflab.compiler.cuda.schedule import Schedule
from difflab.compiler.tasks import Code, Task

_ENVIRONMENTS_PER_MULTIPROCESSOR = 4  # up to so many, each is better off with a block of its own


class CudaBackend:
    wants_prefetching = has_vectors = False
    drops_needless_clears = True

    def __init__(self, driver: Driver) -> None:
        self._loader, self._device = Loader(driver), driver.properties

    def thread_count(self) -> int:
        return self._device.useful_blocks * self._device.block

    def lanes(self, precision: str, batch: int) -> int:
        return self._device.warp if batch > _ENVIRONMENTS_PER_MULTIPROCESSOR * self._device.multiprocessors else 0

    def loop_count(self, code: Code) -> int:
        return function_of(code.with_loop(0)).loop_count

    def schedule(
        self, tasks: Sequence[Task], keys: Sequence[Hashable], rows: int, threads: int, is_backwards: bool
    ) -> Schedule:
        return Schedule(self._loader, tasks, keys, rows, threads == 1, is_backwards)
