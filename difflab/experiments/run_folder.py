"""The folder in which one run keeps its settings, inputs, checkpoint and results."""

import contextlib
import errno
import itertools
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from torch import Tensor

from difflab import storage
from difflab.vision.photo import save_pixels

FORMAT = 1
SETTINGS, RESULT, CHECKPOINT = "run.json", "result.json", "checkpoint.safetensors"
LOSS_PLOT, PICTURE, VIDEO = "loss.png", "before_after.png", "video.mp4"
TRAJECTORY, LEDGER = "trajectory.npz", "progress.jsonl"
_INPUTS, _LOCK, _LEASE = "inputs", ".lock", ".lease"
_LEASE_SECONDS = 20.0  # for which a killed run keeps its folder, where there are no locks
_NO_LOCKS = errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL  # as on Lustre, NFS and FUSE


@contextlib.contextmanager
def created(
    path: Path | None,
    example: str,
    config: Mapping[str, Any],
    inputs: Mapping[str, Callable[[Path], Path]],
    outputs: Iterable[str],
) -> Iterator[Path]:
    """A new run folder, held against other processes. It is taken back if the run fails before a checkpoint.

    The folder keeps copies of the files that some options name, so it can be resumed anywhere. For each of those,
    `inputs` has a function that writes into a given folder, and returns the file that stands for the option.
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
            copies = {}
            for option, copy_into in inputs.items():
                (place := path / _INPUTS / option).mkdir(parents=True)
                copies[option] = copy_into(place).relative_to(path).as_posix()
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
        found = f"{path} holds no run: it has no {SETTINGS}" if path.exists() else f"There is no folder {path}"
        raise FileNotFoundError(f"{found}. Name a folder that `difflab run` wrote.")
    with _held(path):
        storage.remove_unfinished(path)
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


def write_array(path: Path, values: Tensor) -> None:
    with storage.atomically(path) as partial:
        np.save(partial, values.detach().cpu().numpy())


def write_trajectory(folder: Path, dt: float, **fields: Tensor) -> None:
    """Fields of one environment, time first, whose frames are `dt` apart."""
    arrays: dict[str, Any] = {name: field.detach().cpu().numpy() for name, field in fields.items()}
    with storage.atomically(folder / TRAJECTORY) as partial:
        np.savez_compressed(partial, format=FORMAT, dt=dt, **arrays)


def copy_picture(source: Path, folder: Path) -> Path:
    """Its pixels alone. A photo's metadata may say where and when it was taken, and by whom."""
    save_pixels(source, copy := folder / f"{source.stem}.png")
    return copy


def copy_scene(source: Path, pictures: Sequence[Path], folder: Path) -> Path:
    """With the pixels of the `pictures` that it names, as PNG files under those relative names."""
    names = [Path(source.name), *(name for name in pictures if not storage.expanded(name).anchor)]
    files = [Path(os.path.abspath(source.parent / name)) for name in names]  # noqa: PTH100
    root = os.path.commonpath([file.parent for file in files])
    copies = [folder / file.relative_to(root) for file in files]
    for copy in copies:
        copy.parent.mkdir(parents=True, exist_ok=True)
    with storage.atomically(copies[0]) as partial:
        shutil.copyfile(source, partial)
    for name, copy in zip(names[1:], copies[1:], strict=True):
        save_pixels(source.parent / name, copy)
    return copies[0]


def _first_free(example: str) -> Path:
    for number in itertools.count(1):
        with contextlib.suppress(FileExistsError):
            Path("runs", f"{example}-{number}").mkdir(parents=True)
            break
    return Path("runs", f"{example}-{number}")


@contextlib.contextmanager
def _held(path: Path) -> Iterator[None]:
    try:
        lock = _acquire(path)
    except filelock.Timeout:
        raise FileExistsError(f"Another run is using {path}. Wait for it, or choose another folder.") from None
    except OSError as error:
        raise OSError(f"Cannot lock {path}: {error.strerror}. Use a folder that may be written.") from None
    try:
        yield
    finally:
        lock.release()


def _acquire(path: Path) -> filelock.BaseFileLock:
    # filelock's own stand-in for flock takes an earlier run's lock file for a held lock.
    lock: filelock.BaseFileLock = filelock.FileLock(path / _LOCK, fallback_to_soft=False)
    try:
        lock.acquire(timeout=0)
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        lock = filelock.SoftFileLease(path / _LEASE, lease_duration=_LEASE_SECONDS)
        lock.acquire(timeout=1.5 * _LEASE_SECONDS)  # long enough to see that its holder no longer renews it
    return lock
