"""How much of a rollout's history to keep, and whether the run fits."""

import math
from typing import Literal

import psutil
import torch

from difflab import arguments
from difflab.runtime import cgroups

_KEPT_WITHOUT_CHECKPOINTS = 2**29  # bytes
_SMALLEST_SEGMENT = 2**25  # bytes; shorter segments would only add launches
_GPU_BYTES_PER_SCALE, _LARGEST_SCALE = 2**32, 16


def budget_scale(device: torch.device) -> int:
    """How many times a CPU's budgets of memory a device has. With those, a GPU's large batch would launch each step."""
    if device.type != "cuda":
        return 1
    total: int = torch.cuda.get_device_properties(device).total_memory
    return min(max(total // _GPU_BYTES_PER_SCALE, 1), _LARGEST_SCALE)


def segment_length(
    choice: int | Literal["auto"] | None, steps: int, bytes_per_step: int, state_bytes: int, scale: int
) -> int | None:
    """The steps between checkpoints, or None to keep the whole history."""
    if isinstance(choice, str):
        arguments.one_of("checkpoint (give a number of steps or None otherwise)", choice, ["auto"])
        if steps * bytes_per_step <= scale * _KEPT_WITHOUT_CHECKPOINTS:
            return None
        # Checkpoints and one segment's history take least memory when they take the same.
        return max(1, math.isqrt(steps * state_bytes // bytes_per_step), scale * _SMALLEST_SEGMENT // bytes_per_step)
    return None if choice is None else arguments.count("checkpoint", choice)


def first_kept(choice: int | Literal["auto"] | None, steps: int, bytes_per_step: int, scale: int) -> int:
    """The step from which the history is kept after all. The backward pass frees it before any other."""
    return max(steps - scale * _KEPT_WITHOUT_CHECKPOINTS // bytes_per_step, 0) if choice == "auto" else steps


def check_memory(
    steps: int, every: int, segment: int | None, bytes_per_step: int, state_bytes: int, device: torch.device
) -> None:
    """Refuse a run that is sure not to fit. `bytes_per_step` is 0 if nothing is kept for a backward pass."""
    frames = 2 * (steps // every + 1) * state_bytes  # once in pieces, and once joined
    history = steps * bytes_per_step
    if segment is not None and history:
        history = min(segment, steps) * bytes_per_step + steps // segment * state_bytes
    if frames + history <= _KEPT_WITHOUT_CHECKPOINTS:
        return
    free: float
    if device.type == "cuda":
        free = torch.cuda.mem_get_info(device)[0]
        free += torch.cuda.memory_reserved(device) if frames + history > free else 0  # which takes torch long to count
    else:
        free = min(psutil.virtual_memory().available, cgroups.free_memory())
    if frames + history > free:
        cure = "Keep fewer frames with every=" if frames > history else 'Pass checkpoint="auto"'
        raise ValueError(
            f"This rollout needs at least {(frames + history) / 1e9:,.1f} GB ({frames / 1e9:,.1f} for the frames that "
            f"it keeps), and {free / 1e9:,.1f} GB are free. {cure}, or use a smaller batch or fewer steps."
        )
