"""Training in several processes, each of which takes a part of the batch."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from difflab.errors import SimulationError

_Thing = TypeVar("_Thing")


@contextlib.contextmanager
def joined() -> Iterator[None]:
    """Join the other processes, if `torchrun` started several."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield
        return
    has_gpus = torch.cuda.device_count() > 0 and dist.is_nccl_available()
    dist.init_process_group("cpu:gloo,cuda:nccl" if has_gpus else "gloo")  # NCCL starts with its first tensor
    try:
        yield
    finally:
        dist.destroy_process_group()


def select_own_gpu(device: str) -> None:
    """From now on "cuda" means another GPU in each process of a machine, if that is the device."""
    wanted = torch.device(device)
    if count() == 1 or wanted.type != "cuda":
        return
    if wanted.index is not None:
        raise ValueError(f"Processes cannot share {wanted}. Pass --device cuda, and choose with CUDA_VISIBLE_DEVICES.")
    needed, found = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
    if needed > found:
        raise ValueError(f"{needed} processes need a GPU each, and torch sees {found}. Lower --nproc-per-node.")
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))


def count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def is_first() -> bool:
    return count() == 1 or dist.get_rank() == 0


def from_first(thing: _Thing) -> _Thing:
    """What the first process passed."""
    box = [thing]
    if count() > 1:
        dist.broadcast_object_list(box)
    return box[0]


def gathered(thing: _Thing) -> list[_Thing]:
    """What each process passed, in order."""
    things = [thing] * count()
    if count() > 1:
        dist.all_gather_object(things, thing)
    return things


def own_part(batch: int) -> slice:
    if batch < count():
        raise ValueError(f"A batch of {batch} cannot be split between {count()} processes. Use a larger batch.")
    rank = dist.get_rank() if count() > 1 else 0
    return slice(batch * rank // count(), batch * (rank + 1) // count())


def averaged(loss: float | Exception, weights: Sequence[Tensor]) -> float:
    """The mean loss, and each weight gets the mean gradient. If any process failed, all raise, and none waits."""
    own: Any = loss, [weight.grad is not None for weight in weights]
    if isinstance(loss, Exception):  # as a type that is sure to pickle
        kind = next((kind for kind in (SimulationError, ValueError) if isinstance(loss, kind)), RuntimeError)
        own = kind(f"In process {dist.get_rank()}: {loss}")
    reports = gathered(own)
    if failures := [report for report in reports if isinstance(report, Exception)]:
        raise min(failures, key=lambda failure: isinstance(failure, SimulationError))  # a divergence hides no mistake
    for number, weight in enumerate(weights):
        if any(has_gradient[number] for _, has_gradient in reports):
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad.contiguous()
            dist.all_reduce(weight.grad.div_(count()))
    return float(sum(part for part, _ in reports)) / count()
