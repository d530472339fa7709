import collections
import ctypes
import os
import subprocess
import tempfile
from pathlib import Path

import torch

from difflab.compiler import cache
from difflab.compiler.cuda import geometry
from difflab.compiler.cuda.backend import CudaBackend
from difflab.compiler.cuda.driver import Kernel, Properties
from difflab.runtime import devices

# A tiny GPU, so that small scenes already have several warps and blocks.
PROPERTIES = Properties(warp=2, block=4, multiprocessors=2, useful_blocks=4)
RESIDENT_BLOCKS = 3
SCHEDULES = "blocks", "graph"
HEADERS = [Path(__file__).with_name(name) for name in ("threads.h", "host.h")]
_OPTIONS = "-std=c++17 -shared -fPIC -pthread -ffp-contract=off -fno-exceptions -U_FORTIFY_SOURCE -w -x c++ -"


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

    def __init__(self, flags=("-O1",), edit=lambda text: text):
        self.device, self.properties = torch.device("cpu"), PROPERTIES
        self.calls, self.texts = collections.Counter(), {}
        self._flags, self._edit = flags, edit

    def load(self, text, name):
        self.texts[text] = name
        text = "".join(map(Path.read_text, HEADERS)) + self._edit(text)
        flags = [*self._flags, f"-DWARP={self.properties.warp}", f"-DBLOCK={self.properties.block}"]
        image, _ = cache.fetch(f"{text} by g++ {flags}", lambda: (_compile(text, flags), {}))
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "kernel.so")).write_bytes(image)
            library = ctypes.CDLL(str(path))
        return Kernel(library, ctypes.cast(getattr(library, name), ctypes.c_void_p).value)

    def resident_blocks(self, kernel, block):
        return RESIDENT_BLOCKS

    def launch(self, launches):
        self.calls["launch"] += len(launches)
        self._run(launches)

    def graph_of(self, launches):
        self.calls["node"] += len(launches)
        return list(launches)

    def replay(self, graph, times):
        self.calls["replay"] += times
        self._run(graph * times)

    def read(self, words):
        self.calls["wait"] += 1
        return words.tolist()

    def _run(self, launches):
        for kernel, grid, block, parameters, is_cooperative in launches:
            blocks = grid[0] * grid[1]
            assert 0 < block <= self.properties.block
            assert 0 < grid[1] < 2**16
            assert 0 < blocks <= (RESIDENT_BLOCKS if is_cooperative else 2**31)
            words = kernel.function, *parameters, *grid, block, min(blocks, RESIDENT_BLOCKS)
            kernel.module.emulate((ctypes.c_int64 * len(words))(*words))


def _compile(text, flags):
    with tempfile.TemporaryDirectory() as folder:
        output, environment = Path(folder, "kernel.so"), os.environ | {"LD_PRELOAD": ""}
        command = ["g++", *flags, *_OPTIONS.split(), "-o", output]
        done = subprocess.run(command, input=text, text=True, capture_output=True, env=environment)
        assert done.returncode == 0, done.stderr[:4000]
        return output.read_bytes()
