"""Keeps each kernel loaded on a device for as long as some schedule uses it."""

import concurrent.futures
import functools
import weakref
from collections.abc import Sequence

import torch

from difflab.compiler.cuda.driver import Driver, Kernel
from difflab.compiler.cuda.kernels import Source, kernel_source
from difflab.compiler.waiting import notice_after

_PATIENCE = 2  # seconds before a terminal is told


class Loader:
    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self._loaded = weakref.WeakValueDictionary[Source, Kernel]()

    def load_all(self, sources: Sequence[Source]) -> list[Kernel]:
        found = {source: kernel for source in sources if (kernel := self._loaded.get(source))}
        missing = [source for source in dict.fromkeys(sources) if source not in found]
        if missing:
            found.update(zip(missing, self._load_at_once(missing), strict=True))
            self._loaded.update(found)
        return [found[source] for source in sources]

    def _load_at_once(self, sources: Sequence[Source]) -> list[Kernel]:
        """NVRTC takes long, and works without Python's lock."""
        message = f"difflab: compiling for {self.driver.device}. Later runs will find it in the cache."
        with notice_after(_PATIENCE, message), concurrent.futures.ThreadPoolExecutor(torch.get_num_threads()) as pool:
            return list(pool.map(lambda source: self.driver.load(source.text, source.name), sources))

    @functools.cached_property
    def advance(self) -> Kernel:
        """The kernel that ends each graph."""
        return self.driver.load(kernel_source([]).text, "advance")
