"""Empties Taichi's cache of compiled kernels if it is damaged, before Taichi reads it.

Taichi checks a kernel's content, but trusts every length: a wrong one in the index aborts the process.
The layouts are those of the pinned version.
"""

import contextlib
import re
import struct
import time
from pathlib import Path

_NAME = rb"A\0{7}T[0-9a-f]{64}"  # its length, and a hash
_INDEX_HEAD = struct.Struct("<Q14xQ")  # the file's size, and the number of entries
_ENTRY = re.compile(_NAME * 2 + b".{24}", re.DOTALL)
_KERNEL_HEAD = struct.Struct("<8xQQ")  # the sizes of two parts, after which comes a hash
_HASH_BYTES, _LONGEST_LOCK = 64, 60  # the second in seconds


def mend(folder: Path) -> None:
    with contextlib.suppress(OSError):  # a cache that is missing, read-only or being cleaned is Taichi's affair
        if (lock := folder / "ticache.lock").exists():
            if time.time() - lock.stat().st_mtime < _LONGEST_LOCK:
                return  # another process is writing
            lock.unlink()  # one was killed while it wrote, and nothing has been cached since
        indices, kernels = list(folder.glob("ticache.tcb")), list(folder.glob("T*.tic"))
        if not (all(map(_is_index, indices)) and all(map(_is_kernel, kernels))):
            for path in indices + kernels:  # Taichi never writes a kernel again while its index lists it
                path.unlink()


def _is_index(path: Path) -> bool:
    content = path.read_bytes()
    rest, entries = _ENTRY.subn(b"", content)
    return len(rest) == _INDEX_HEAD.size and _INDEX_HEAD.unpack_from(content) == (len(content), entries)


def _is_kernel(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(_KERNEL_HEAD.size).ljust(_KERNEL_HEAD.size)
    return bool(len(head) + sum(_KERNEL_HEAD.unpack(head)) + _HASH_BYTES == path.stat().st_size)
