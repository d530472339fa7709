"""Times and memory, measured so that they can be compared within one run."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor

AGREEMENT = 0.01  # the largest `mismatch` with a peer of the same scheme

Result = Sequence[NDArray[np.floating]]  # a loss, then its gradients
Job = Callable[[], Result]


@dataclasses.dataclass(frozen=True)
class GradientJob:
    loss: Callable[[], Tensor]
    leaves: Sequence[Tensor]

    def __call__(self) -> Result:
        value = self.loss()
        return [tensor.detach().cpu().numpy() for tensor in (value, *torch.autograd.grad(value, self.leaves))]

    def forward(self) -> Result:
        with torch.no_grad():
            return [self.loss().cpu().numpy()]


def seconds(job: Job) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def race(ours: Job, peer: Job, pairs: int) -> tuple[float, float, float]:
    """Our median time, the peer's, and the median of their ratio, over alternating warm runs."""
    times = [(seconds(ours), seconds(peer)) for _ in range(pairs)]
    mine, theirs = map(statistics.median, zip(*times, strict=True))
    return mine, theirs, statistics.median(their / my for my, their in times)


def mismatch(ours: Result, peer: Result) -> float:
    """The largest relative difference of the loss or any gradient."""
    pairs = zip(ours, peer, strict=True)
    return max(float(np.linalg.norm(a.ravel() - b.ravel()) / np.linalg.norm(b)) for a, b in pairs)


def peak_bytes_added(job: Callable[[], object]) -> int:
    """How far the process's resident memory peaks above where it is now. Linux only."""
    Path("/proc/self/clear_refs").write_text("5")  # forget earlier peaks
    before: int = psutil.Process().memory_info().rss
    job()
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return 1024 * int(peak.split()[1]) - before
