"""Keeps machine code and traced stages on disk, where Taichi's variables say that its cache is.

An entry is named by a hash of all that it was made from, the compiler's source included.
So none is ever stale. It starts with a hash of its name and content, so a damaged one is made again.
"""

import contextlib
import functools
import hashlib
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from difflab import storage

Entry = tuple[bytes, dict[str, Any]]  # and facts about it

_MOST_BYTES, _DIGEST_BYTES = 2**28, 32
_SOURCES = (
    "compiler/**/*.py",
    "compiler/**/*.ll",
    "program/blocks/fields.py",
    "runtime/stages/*.py",
    "simulation/policies/layers.py",
)
_IMPORTED = time.time()


def fetch(description: str, make: Callable[[], Entry]) -> Entry:
    compiler = _compiler()
    if os.environ.get("TI_OFFLINE_CACHE") == "0" or compiler is None:
        return make()
    name = hashlib.sha256(compiler + description.encode()).hexdigest()
    path = folder() / name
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


def folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "taichi", "ticache")
    return storage.expanded(os.environ.get("TI_OFFLINE_CACHE_FILE_PATH") or usual) / "difflab"


def _digest(name: str, body: bytes) -> bytes:
    return hashlib.sha256(name.encode() + body).digest()


@functools.cache
def _compiler() -> bytes | None:
    """A hash of the compiler's source. None if the source may not be what is running."""
    package = Path(__file__).parents[1]
    files = sorted(file for pattern in _SOURCES for file in package.glob(pattern))
    if not all(file.is_file() and file.stat().st_mtime < _IMPORTED for file in files):
        return None
    return hashlib.sha256(b"".join(map(Path.read_bytes, files)) + sys.version.encode()).digest()


@functools.cache
def _trim(path: Path) -> None:
    """Once in a process, drop the oldest entries that do not fit."""
    held = 0
    for entry in sorted(os.scandir(path), key=lambda entry: -entry.stat().st_mtime):
        if (held := held + entry.stat().st_size) > _MOST_BYTES:
            Path(entry).unlink()
