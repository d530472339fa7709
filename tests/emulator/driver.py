import collections
import ctypes

import torch

from difflab.compiler.cuda import geometry
from difflab.compiler.cuda.backend import CudaBackend
from difflab.compiler.cuda.driver import Kernel
from difflab.runtime import devices
from tests.emulator.building import PROPERTIES, RESIDENT_BLOCKS, kernel_library, threads_library

SCHEDULES = "blocks", "graph"
_SANITIZING = "-g", "-fsanitize=thread", "-DREAL_THREADS"


def emulate(patch, **keywords):
    """From now on, new simulators and kernels run the CUDA code on CPU tensors. Returns the driver."""
    driver = EmulatedDriver(**keywords)
    backend = CudaBackend(driver)
    patch.setattr(devices, "_backend", lambda device: backend)
    return driver


def force_schedule(patch, name):
    patch.setattr(geometry, "is_quicker_in_blocks", lambda *_: name == "blocks")


class EmulatedDriver:
    """It counts the `calls` that a real one would make, and keeps the `texts` of its kernels, with their names."""

    def __init__(self, flags=("-O1",), is_sanitized=False, edit=lambda text: text):
        self.device, self.properties = torch.device("cpu"), PROPERTIES
        self.calls, self.texts = collections.Counter(), {}
        sanitizing = _SANITIZING * is_sanitized
        self._flags, self._edit = (*flags, *sanitizing), edit
        self._threads = threads_library(("-O2", *sanitizing))

    def load(self, text, name):
        """In place of a module, the kernel has the number of times that it has been launched."""
        self.texts[text] = name
        library = kernel_library(self._edit(text), self._flags)
        return Kernel(ctypes.c_uint64(), ctypes.cast(getattr(library, name), ctypes.c_void_p).value)

    def resident_blocks(self, kernel, block):
        return RESIDENT_BLOCKS

    def launch(self, launches):
        self.calls["launch"] += len(launches)
        self._threads.emulate(_packed(launches), len(launches), 1)

    def graph_of(self, launches):
        self.calls["node"] += len(launches)
        return list(launches), _packed(launches)

    def replay(self, graph, times):
        self.calls["replay"] += times
        launches, packed = graph
        self._threads.emulate(packed, len(launches), times)

    def read(self, words):
        self.calls["wait"] += 1
        return words.tolist()


def _packed(launches):
    """As an array of `Launch`, in `threads.cpp`."""
    words = []
    for kernel, grid, block, parameters, is_cooperative, _ in launches:
        assert 0 < block <= PROPERTIES.block
        assert 0 < grid[1] < 2**16
        assert 0 < grid[0] * grid[1] <= (RESIDENT_BLOCKS if is_cooperative else 2**31)
        words += kernel.function, ctypes.addressof(kernel.module), *parameters, *grid, block, is_cooperative
    return (ctypes.c_int64 * len(words))(*words)
