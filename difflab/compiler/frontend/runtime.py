"""Taichi's one runtime a process: start it late, share it safely, and never take a user's away."""

import contextlib
import functools
import gc
import io
import os
import threading
from collections.abc import Iterator

import torch

from difflab.compiler.frontend import internals, kernel_cache
from difflab.interrupts import uninterrupted as uninterrupted
from difflab.language import ti

_CACHE_BYTES = 2**30  # Taichi's own 100 MB would drop kernels that took a minute to compile

_lock = threading.RLock()
_started_here: object | None = None
_is_inherited = False


def _note_fork() -> None:
    """A running Taichi, ours or the user's, leaves its worker threads behind in the parent."""
    global _is_inherited
    _is_inherited = internals.current_runtime() is not None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def usable_device(device: torch.device | str) -> torch.device:
    """`device` as a `torch.device`, if kernels can run on it."""
    try:
        device = torch.device(device)
    except RuntimeError:
        raise ValueError(f"Unknown device {device!r}. Use 'cpu' or 'cuda'.") from None
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"difflab does not run on {device}. Use 'cpu' or 'cuda'.")
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ValueError("Device 'cuda' needs an NVIDIA GPU, and torch finds none here. Use device 'cpu'.")
    if device.type == "cuda" and device.index:
        raise ValueError(f"Taichi drives only the first GPU. Set CUDA_VISIBLE_DEVICES={device.index} and use 'cuda'.")
    return device


def check_not_forked() -> None:
    if _is_inherited:
        raise RuntimeError(
            "This process was forked after Taichi started, and would hang. Start workers with "
            "multiprocessing.get_context('spawn'), or DataLoader(multiprocessing_context='spawn')."
        )


@contextlib.contextmanager
def serving(device: torch.device) -> Iterator[object]:
    """Hold the runtime for launches on `device`. Yields a token that changes whenever it restarts."""
    check_not_forked()
    with _lock:
        started = internals.current_runtime()
        if started is None or _prepared(started) != device.type:
            with uninterrupted():
                _start(usable_device(device).type)
            _prepared(started := internals.current_runtime())
        if device.type == "cpu":
            yield started
            return
        # Taichi launches on the default stream. Torch's work in between joins it there, after all that came before.
        usable_device(device)
        theirs, ours = torch.cuda.current_stream(device), torch.cuda.default_stream(device)
        if theirs == ours:
            yield started
            return
        ours.wait_stream(theirs)
        try:
            with torch.cuda.stream(ours):
                yield started
        finally:
            theirs.wait_stream(ours)


def _start(device_type: str) -> None:
    global _started_here
    running = internals.current_runtime()
    if running is not None and (running is not _started_here or _holds_user_data()):
        raise RuntimeError(
            f"Your program uses Taichi on {internals.current_device_type()}, which cannot serve {device_type} "
            f"tensors. Call ti.init(arch=ti.{device_type}), or move the tensors."
        )
    os.environ["TI_SKIP_VERSION_CHECK"] = "ON"  # or ti.init reports to Taichi's server
    # Taichi counts the machine's cores, not those this process may use; torch knows better.
    with contextlib.redirect_stdout(io.StringIO()):
        ti.init(
            arch=getattr(ti, device_type),
            cpu_max_num_threads=torch.get_num_threads(),
            offline_cache_max_size_of_files=_CACHE_BYTES,
        )
    _started_here = internals.current_runtime()
    if internals.current_device_type() != device_type:
        raise RuntimeError(
            f"Taichi started on {internals.current_device_type()} instead of {device_type}. "
            "Unset TI_ARCH, and check the GPU driver. Taichi loads it as libcuda.so, and a container may have only "
            "libcuda.so.1: link the one name to the other, in a folder that is on LD_LIBRARY_PATH."
        )


@functools.lru_cache(maxsize=1)
def _prepared(started: object) -> str:
    """The type of device that a runtime serves. Readies it the first time, whoever started it."""
    kernel_cache.mend(internals.cache_folder())
    with uninterrupted():
        ti.sync()  # a first launch from another thread aborts without it
    return internals.current_device_type()


def _holds_user_data() -> bool:
    """Whether a restart would destroy fields or ndarrays that someone made in our runtime."""
    gc.collect()
    return any(issubclass(type(thing), ti.Field | ti.Ndarray) for thing in gc.get_objects())
