"""From CUDA C to machine code, which needs no GPU."""

import re
from typing import Any, NamedTuple

from difflab.compiler import cache

WARP, BLOCK = 32, 256  # threads. In a block of so many, each may have the most registers that there are.


class Binary(NamedTuple):
    image: bytes
    registers: int  # of one thread
    spilled_bytes: int


def version() -> tuple[int, ...]:
    from cuda.bindings import nvrtc

    return tuple(nvrtc.nvrtcVersion()[1:])


def architecture_for(major: int, minor: int) -> str:
    """The latest that NVRTC knows, of those whose machine code a GPU of this compute capability runs."""
    from cuda.bindings import nvrtc

    known = nvrtc.nvrtcGetSupportedArchs()[1]
    fitting = [number for number in known if 10 * major <= number <= 10 * major + minor]
    if not fitting:
        raise ValueError(
            f"CUDA {'.'.join(map(str, version()))} cannot compile for a GPU of compute capability {major}.{minor}. "
            f"Install a build of torch for {'an older' if 10 * major < min(known) else 'a newer'} CUDA."
        )
    return f"sm_{max(fitting)}"


def compile_text(text: str, architecture: str) -> Binary:
    """For an `architecture` such as "sm_90"."""
    from cuda.bindings import nvrtc

    options = [f"--gpu-architecture={architecture}", f"-DWARP={WARP}", f"-DBLOCK={BLOCK}", "--std=c++17", "-w"]
    image, facts = cache.fetch(f"{text} by NVRTC {version()} {options}", lambda: _compile(nvrtc, text, options))
    return Binary(image, **facts)


def _compile(nvrtc: Any, text: str, options: list[str]) -> cache.Entry:
    encoded = [option.encode() for option in (*options, "--ptxas-options=-v")]
    _, program = nvrtc.nvrtcCreateProgram(text.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(encoded), encoded)
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise RuntimeError(f"NVRTC failed with {status.name}:\n{log.decode(errors='replace').rstrip(chr(0))}")
        image = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, image)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    registers, spills = (
        [*map(int, re.findall(rb"(\d+) " + word, log))] for word in (b"registers", b"bytes spill stores")
    )
    return bytes(image), {"registers": max(registers, default=0), "spilled_bytes": sum(spills)}
