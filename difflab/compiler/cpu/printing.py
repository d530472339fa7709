"""`print` in a kernel calls back into Python, so it goes wherever Python's does."""

import ctypes
import functools
import json
import math
from typing import Any

import numpy as np

from difflab.compiler.ir.nodes import BOOL

SYMBOL = "difflab_print"


def address() -> int:
    return ctypes.cast(_callback(), ctypes.c_void_p).value or 0


@functools.cache
def _callback() -> Any:
    return ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_void_p)(_print)


def _print(template: bytes, words: int) -> None:
    """The template has strings, and the type, shape and format of each value. A word holds each of their numbers."""
    parts = []
    for part in json.loads(template):
        if isinstance(part, str):
            parts.append(part)
            continue
        type, shape, spec = part
        size = 8 * math.prod(shape)
        numbers = np.frombuffer(ctypes.string_at(words, size), f"{type[0]}8").reshape(shape)
        parts.append(_format(numbers.astype(bool if type == BOOL else f"{type[0]}{int(type[1:]) // 8}"), spec))
        words += size
    print("".join(parts), end="")


def _format(numbers: Any, spec: str) -> str:
    if numbers.ndim:
        return f"[{', '.join(_format(row, spec) for row in numbers)}]"
    return format(numbers.item(), spec.replace("i", "d").replace("u", "d")) if spec else str(numbers[()])
