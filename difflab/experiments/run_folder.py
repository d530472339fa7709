"""The folder in which one run keeps its settings, inputs, checkpoint and results."""

import contextlib
import errno
import itertools
import json
import os
import shutil
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from torch import Tensor

from difflab import storage

FORMAT = 1
SETTINGS, RESULT, CHECKPOINT = "run.json", "result.json", "checkpoint.safetensors"
LOSS_PLOT, PICTURE, VIDEO = "loss.png", "before_after.png", "video.mp4"
TRAJECTORY, LEDGER = "trajectory.npz", "progress.jsonl"
_INPUTS, _LOCK = "inputs", ".lock"
_NO_LOCKS = errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL  # as on Lustre, NFS and FUSE


@contextlib.contextmanager
def created(
    path: Path | None,
    example: str,
    config: Mapping[str, Any],
    inputs: Mapping[str, tuple[Path, Sequence[Path]]],
    outputs: Iterable[str],
) -> Iterator[Path]:
    """A new run folder, held against other processes. It is taken back if the run fails before a checkpoint.

    `inputs` are the files that some options name, each with those that it names in turn. The folder keeps copies,
    so it can be resumed anywhere.
    """
    try:
        path, is_new = (_first_free(example), True) if path is None else (path, not path.exists())
        path.mkdir(parents=True, exist_ok=True)
        (path / _LOCK).touch()
    except OSError as error:
        raise OSError(
            f"Cannot write to {path or 'runs'}: {error.strerror}. Choose another folder with --out."
        ) from None
    with _held(path):
        for name in (SETTINGS, RESULT, CHECKPOINT, LEDGER, LOSS_PLOT, PICTURE, VIDEO, _INPUTS, *outputs):
            if (path / name).exists():
                raise FileExistsError(f"{path} already holds a run ({name}). Choose another folder with --out.")
        try:
            copies = {option: _copied(*files, path, f"{_INPUTS}/{option}") for option, files in inputs.items()}
            write_json(path / SETTINGS, {"example": example, "config": config, "inputs": copies})
            yield path
        except Exception:
            if not any((path / name).exists() for name in (CHECKPOINT, LEDGER)):
                shutil.rmtree(path if is_new else path / _INPUTS, ignore_errors=True)
                (path / SETTINGS).unlink(missing_ok=True)
            raise


@contextlib.contextmanager
def reopened(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """The example and options of an existing run, with inputs pointing at the folder's own copies."""
    if not (path / SETTINGS).is_file():
        raise FileNotFoundError(f"{path} holds no run: it has no {SETTINGS}. Name a folder that `difflab run` wrote.")
    with _held(path):
        try:
            settings = json.loads((path / SETTINGS).read_bytes())
            storage.check_format(settings["format"], FORMAT, path / SETTINGS)
            copies = {option: str(path / copy) for option, copy in settings["inputs"].items()}
            example, config = settings["example"], settings["config"] | copies
        except (json.JSONDecodeError, UnicodeError, KeyError, TypeError) as error:
            raise ValueError(f"{path / SETTINGS} is damaged ({error}). Restore it from a copy.") from None
        yield example, config


def holds(path: Path | None, example: str, config: Mapping[str, Any]) -> bool:
    """Whether a run of this example was started there with these options."""
    if path is None or not (path / SETTINGS).is_file():
        return False
    with reopened(path) as (started, _):
        as_recorded = json.loads(json.dumps({**config, "out": None}, default=str))
        return started == example and recorded_config(path) | {"out": None} == as_recorded


def recorded_config(path: Path) -> dict[str, Any]:
    """The options as the run was started with them."""
    config: dict[str, Any] = json.loads((path / SETTINGS).read_bytes())["config"]
    return config


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    with storage.atomically(path) as partial:
        partial.write_text(json.dumps({"format": FORMAT, **content}, indent=2, default=str) + "\n")


def write_trajectory(folder: Path, dt: float, **fields: Tensor) -> None:
    """Fields of one environment, time first, whose frames are `dt` apart."""
    arrays: dict[str, Any] = {name: field.detach().cpu().numpy() for name, field in fields.items()}
    with storage.atomically(folder / TRAJECTORY) as partial:
        np.savez_compressed(partial, format=FORMAT, dt=dt, **arrays)


def _copied(source: Path, named: Sequence[Path], run: Path, place: str) -> str:
    """Copies files so that relative names still lead from one to another. Returns where `source` is in the run."""
    files = [Path(os.path.abspath(source.parent / name)) for name in (Path(source.name), *named) if not name.anchor]  # noqa: PTH100
    root = os.path.commonpath([file.parent for file in files])
    for file in (file for file in files if file.is_file()):
        (copy := run / place / file.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
        with storage.atomically(copy) as partial:
            shutil.copyfile(file, partial)
    return (place / files[0].relative_to(root)).as_posix()


def _first_free(example: str) -> Path:
    for number in itertools.count(1):
        with contextlib.suppress(FileExistsError):
            Path("runs", f"{example}-{number}").mkdir(parents=True)
            break
    return Path("runs", f"{example}-{number}")


@contextlib.contextmanager
def _held(path: Path) -> Iterator[None]:
    # filelock's stand-in for flock takes an earlier run's lock file for a held lock.
    lock = filelock.FileLock(path / _LOCK, timeout=0, fallback_to_soft=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise FileExistsError(f"Another run is using {path}. Wait for it, or choose another folder.") from None
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise OSError(f"Cannot lock {path}: {error.strerror}. Use a folder that may be written.") from None
        warnings.warn(f"The file system of {path} has no locks. Let only one run use the folder.", stacklevel=1)
    try:
        yield
    finally:
        lock.release()
