"""`print` in a kernel is done by Python, so it goes wherever Python's does."""

import json
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from difflab.compiler.ir.nodes import BOOL


def print_words(template: str, read: Callable[[int], bytes]) -> None:
    """The template has strings, and the type, shape and format of each value.

    `read` gives the next so many bytes, of which eight hold each number.
    """
    parts = []
    for part in json.loads(template):
        if isinstance(part, str):
            parts.append(part)
            continue
        type, shape, spec = part
        numbers = np.frombuffer(read(8 * math.prod(shape)), f"{type[0]}8").reshape(shape)
        parts.append(_format(numbers.astype(bool if type == BOOL else f"{type[0]}{int(type[1:]) // 8}"), spec))
    print("".join(parts), end="")


def _format(numbers: Any, spec: str) -> str:
    if numbers.ndim:
        return f"[{', '.join(_format(row, spec) for row in numbers)}]"
    return format(numbers.item(), spec.replace("i", "d").replace("u", "d")) if spec else str(numbers[()])
