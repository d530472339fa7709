"""Compiles CUDA text for the host, and the library that runs its threads."""

import ctypes
import functools
import os
import re
import subprocess
import tempfile
from pathlib import Path

from difflab.compiler import cache
from difflab.compiler.cuda.driver import Properties
from difflab.compiler.cuda.kernels import kernel_source

# A tiny GPU, so that small scenes already have several warps and blocks.
PROPERTIES = Properties(warp=2, block=4, multiprocessors=2, useful_blocks=4)
RESIDENT_BLOCKS = 3

_FIRST_LAUNCHES = 8  # of a kernel, in all of which its blocks are real threads
_STACK_BYTES = 3 * 2**17  # of a thread that takes turns. All those of a launch lie in one real stack, of 8 MB.
_OPTIONS = (
    "-std=c++17 -fPIC -pipe -ffp-contract=off -fno-math-errno -fno-trapping-math -fno-exceptions -fno-plt "
    "-fcf-protection=none -fno-stack-clash-protection "  # neither of which lets threads share a stack
    f"-DWARP={PROPERTIES.warp} -DBLOCK={PROPERTIES.block}"
)
_LONG_FUNCTION = re.compile(r"^INLINE int (\w+)_body.*\n(?:  .*\n){60,}}\nTASK .*\n(?:  .*\n)*}", re.MULTILINE)


@functools.cache
def threads_library(flags):
    """Kernels need it loaded first."""
    sizes = {"RESIDENT_BLOCKS": RESIDENT_BLOCKS, "FIRST_LAUNCHES": _FIRST_LAUNCHES, "STACK_BYTES": _STACK_BYTES}
    options = *flags, "-shared", "-pthread", *(f"-D{name}={size}" for name, size in sizes.items())
    return _loaded(_compiled(_read("threads.h", "threads.cpp"), options), ctypes.RTLD_GLOBAL)


@functools.cache
def kernel_library(text, flags):
    """Each long function is compiled apart, and so only once for all the kernels that call it."""
    header, options = _read("threads.h", "host.h"), (*flags, f"-Werror=stack-usage={_STACK_BYTES * 7 // 8}")
    functions = [
        f"{kernel_source([]).text}#undef TASK\n#define TASK\n{own[0]}" for own in _LONG_FUNCTION.finditer(text)
    ]
    rest = _LONG_FUNCTION.sub(r"int \1(Run*, const i64*);", text)
    linking = "-shared", "-Wl,-Bsymbolic,--allow-multiple-definition"  # each part defines `advance`
    parts = [(header + function, (*options, "-c")) for function in functions]
    return _loaded(_compiled(header + rest, (*options, *linking), parts), ctypes.RTLD_LOCAL)


def _read(*names):
    return "".join(Path(__file__).with_name(name).read_text() for name in names)


def _compiled(text, options, parts=()):
    """Each of the `parts` that it is linked with has a text and options too."""

    def make():
        with tempfile.TemporaryDirectory() as folder:
            output, *objects = (Path(folder, f"{number}.o") for number in range(len(parts) + 1))
            for path, part in zip(objects, parts, strict=True):
                path.write_bytes(_compiled(*part))
            command = ["g++", *_OPTIONS.split(), *options, "-o", output, "-x", "c++", "-", "-x", "none", *objects]
            environment = os.environ | {"LD_PRELOAD": ""}
            done = subprocess.run(command, input=text, text=True, capture_output=True, env=environment)
            assert done.returncode == 0, done.stderr[:4000]
            return output.read_bytes(), {}

    return cache.fetch(f"{text} by g++ {_OPTIONS, options, parts}", make)[0]


def _loaded(image, mode):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.so")).write_bytes(image)
        return ctypes.CDLL(str(path), mode)
