"""Files that are written whole or not at all, carry a format version, and load without running code."""

import contextlib
import errno
import json
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

PathLike = str | os.PathLike[str]
_STAGING = ".partial-difflab-"  # how the names of the folders of unfinished writes begin
_ABANDONED = 24 * 3600  # seconds, after which such a folder's writer is taken to have been killed


def expanded(path: PathLike) -> Path:
    """A user's path, with `~` as the home."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 - Path.expanduser refuses a name such as "~draft.gif"


def missing_folder(path: Path) -> str:
    """For an error about a file that is not there: a sentence on its folder, if that is not there either."""
    return "" if path.parent.is_dir() else f" There is no folder {path.parent}."


def destination(path: PathLike) -> Path:
    """The file that a write to `path` changes, behind any links. Call it before long work, to fail early."""
    target = Path(os.path.realpath(expanded(path)))
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}.{missing_folder(target)} Make it, or check the path.")
    if target.is_dir():
        raise IsADirectoryError(f"Cannot write {path}, which is a folder. Name a file in it.")
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(f"Cannot write {path}, which is read-only. Name another file, or allow writing to it.")
    return target


@contextlib.contextmanager
def atomically(path: PathLike) -> Iterator[Path]:
    """Yields a path to write to, with the same name, which then replaces the `destination` of `path`.

    A file that was there keeps its permissions. Of several writers, the last to finish leaves its file, whole.
    """
    target = destination(path)
    is_stream = expanded(path).exists() and not expanded(path).is_file()  # a pipe or a device, which must stay one
    try:
        with staging(None if is_stream else target.parent) as folder:
            partial = folder / Path(path).name
            yield partial
            if is_stream:
                expanded(path).write_bytes(partial.read_bytes())
            else:
                _replace(target, partial)
    except OSError as error:
        cure = "Check that its folder may be written and has room. Any earlier file of that name is whole."
        raise OSError(f"Cannot write {path}: {error.strerror or error}. {cure}") from error


@contextlib.contextmanager
def staging(parent: Path | None) -> Iterator[Path]:
    """A hidden folder for one writer's unfinished files, which no other user may read."""
    if parent is not None:
        remove_unfinished(parent, _ABANDONED)
    with tempfile.TemporaryDirectory(prefix=_STAGING, dir=parent, ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def remove_unfinished(folder: Path, seconds: float = 0) -> None:
    """Delete what killed writers left in a folder at least so long ago."""
    for left in folder.glob(f"{_STAGING}*"):
        with contextlib.suppress(FileNotFoundError):  # its writer has just finished
            if not seconds or time.time() - left.stat().st_mtime > seconds:
                shutil.rmtree(left, ignore_errors=True)


def copy_permissions(source: Path, copy: Path) -> None:
    """With the owner, the group and any access list, as far as this user may and the file system has them."""
    wanted = source.stat()
    if hasattr(os, "chown"):
        for owner, group in ((-1, wanted.st_gid), (wanted.st_uid, -1)):
            with contextlib.suppress(OSError):
                os.chown(copy, owner, group)
    if hasattr(os, "removexattr"):
        with contextlib.suppress(OSError):
            os.removexattr(copy, "system.posix_acl_access")  # which it may have from its folder
    try:
        shutil.copystat(source, copy)
        os.utime(copy)
        if copy.stat().st_gid != wanted.st_gid:  # so another group must not have that one's rights
            mode = stat.S_IMODE(wanted.st_mode)
            copy.chmod(mode & (~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3))
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):  # as on FAT and in buckets, which have none
            raise


def _replace(target: Path, partial: Path) -> None:
    with partial.open("rb+") as file:
        os.fsync(file.fileno())
    with contextlib.suppress(FileNotFoundError):
        copy_permissions(target, partial)
    partial.replace(target)


def check_format(found: object, newest: int, path: PathLike) -> None:
    if not isinstance(found, int) or isinstance(found, bool) or found < 1:
        raise ValueError(f"{path} has no format version that difflab wrote: expected format = {newest}.")
    if found > newest:
        raise ValueError(f"{path} has format {found}, and this difflab reads up to {newest}. Upgrade difflab.")


def save_tree(path: PathLike, kind: str, version: int, tree: Mapping[str, Any]) -> None:
    """Nested dicts, lists, tuples, numbers, strings and tensors as one safetensors file."""
    tensors: dict[str, Tensor] = {}

    def pack(node: Any, name: str) -> Any:
        if isinstance(node, Tensor):
            name += f"#{len(tensors)}" * (name in tensors)  # the keys 1 and "1" give one name
            tensors[name] = node.detach().cpu().contiguous().clone()
            return {"tensor": name}
        if isinstance(node, Mapping):  # as pairs, since JSON would turn integer keys into strings
            return {"dict": [[key, pack(value, f"{name}/{key}")] for key, value in node.items()]}
        if isinstance(node, list | tuple):
            items = [pack(value, f"{name}/{index}") for index, value in enumerate(node)]
            return {"tuple": items} if isinstance(node, tuple) else items
        return node

    metadata = {"kind": kind, "format": str(version), "tree": json.dumps(pack(tree, ""))}
    with atomically(path) as partial:
        partial.write_bytes(safetensors.torch.save(tensors, metadata))


def load_tree(path: PathLike, kind: str, newest: int) -> dict[str, Any]:
    path = expanded(path)
    if not path.is_file():
        raise FileNotFoundError(f"There is no {kind} at {path}.{missing_folder(path)} Check the path.")
    content = path.read_bytes()  # safe_open opens a file twice, and a writer may replace it in between
    try:
        tensors = {name: tensor.clone() for name, tensor in safetensors.torch.load(content).items()}
    except safetensors.SafetensorError as error:
        raise ValueError(f"The {kind} {path} is damaged or cut short ({error}). Restore it from a copy.") from None
    header = content[8 : 8 + int.from_bytes(content[:8], "little")]
    metadata = json.loads(header).get("__metadata__") or {}
    if metadata.get("kind") != kind:
        raise ValueError(f"{path} is not a difflab {kind}. Check the path.")
    check_format(int(metadata["format"]), newest, path)

    def unpack(node: Any) -> Any:
        match node:
            case {"tensor": name}:
                return tensors[name]
            case {"dict": pairs}:
                return {key: unpack(value) for key, value in pairs}
            case {"tuple": items}:
                return tuple(map(unpack, items))
            case list():
                return list(map(unpack, node))
        return node

    tree: dict[str, Any] = unpack(json.loads(metadata["tree"]))
    return tree


def is_plain(value: object) -> bool:
    """Whether safetensors can hold it."""
    if not isinstance(value, Tensor) or torch.nn.parameter.is_lazy(value):
        return False
    return value.layout == torch.strided and not (value.is_complex() or value.is_quantized)
