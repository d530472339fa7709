"""The function that machine code calls to print."""

import ctypes
import io
from typing import Any

from difflab.compiler.printing import print_words
from difflab.once import once

SYMBOL = "difflab_print"


def address() -> int:
    return ctypes.cast(_callback(), ctypes.c_void_p).value or 0


@once
def _callback() -> Any:
    return ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_int64)(_print)


def _print(template: bytes, words: int, count: int) -> None:
    print_words(template.decode(), io.BytesIO(ctypes.string_at(words, 8 * count)).read)
