"""A run folder's copy of a video: its frames alone. Its metadata may say where it was taken, and it may have sound."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from difflab import storage
from difflab.experiments import run_folder
from difflab.vision import load_video
from difflab.vision.photo import to_levels

_COPY = "clip.npz"


def save_clip(frames: Tensor, rate: float, folder: Path) -> Path:
    with storage.atomically(folder / _COPY) as partial:
        np.savez_compressed(partial, format=run_folder.FORMAT, frames=to_levels(frames).byte().numpy(), rate=rate)
    return folder / _COPY


def read_clip(path: Path, columns: int | None = None) -> tuple[Tensor, float]:
    """The frames and the rate of a video, or of a run folder's copy of one."""
    if path.name != _COPY:
        return load_video(path, columns)
    with np.load(storage.expanded(path)) as copy:
        storage.check_format(int(copy["format"]), run_folder.FORMAT, path)
        return torch.from_numpy(copy["frames"]).contiguous(memory_format=torch.channels_last) / 255, float(copy["rate"])
