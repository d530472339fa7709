"""Keeps machine code on disk, beside Taichi's own cache.

An entry is named by a hash of all that it was made from: the traced code, this compiler's source and the processor.
So none is ever stale. It starts with a hash of its name and content, so a damaged one is made again.
"""

import contextlib
import functools
import hashlib
import json
import os
import tempfile
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from typing import Any

from difflab.engine.backend import internals
from difflab.engine.backend.native import machine

Entry = tuple[bytes, dict[str, Any]]  # machine code, and facts about it

_MOST_BYTES, _DIGEST_BYTES = 2**28, 32


def fetch(description: str, make: Callable[[], Entry]) -> Entry:
    if not internals.is_caching():
        return make()
    name = hashlib.sha256(_compiler() + description.encode()).hexdigest()
    path = internals.cache_folder() / "difflab" / name
    with contextlib.suppress(OSError):
        content = path.read_bytes()
        if content[:_DIGEST_BYTES] == _digest(name, body := content[_DIGEST_BYTES:]):
            line, _, image = body.partition(b"\n")
            return image, json.loads(line)
    image, facts = make()
    body = json.dumps(facts).encode() + b"\n" + image
    with contextlib.suppress(OSError):  # a full or read-only disk costs only time
        path.parent.mkdir(parents=True, exist_ok=True)
        _trim(path.parent)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(_digest(name, body) + body)
        Path(file.name).replace(path)
    return image, facts


def _digest(name: str, body: bytes) -> bytes:
    return hashlib.sha256(name.encode() + body).digest()


@functools.cache
def _compiler() -> bytes:
    files = sorted(resources.files(__package__).iterdir(), key=lambda file: file.name)
    return hashlib.sha256(
        b"".join(f.read_bytes() for f in files if f.is_file()) + repr(machine.host()).encode()
    ).digest()


@functools.cache
def _trim(folder: Path) -> None:
    """Once in a process, drop the oldest entries that do not fit."""
    held = 0
    for entry in sorted(os.scandir(folder), key=lambda entry: -entry.stat().st_mtime):
        if (held := held + entry.stat().st_size) > _MOST_BYTES:
            Path(entry).unlink()
