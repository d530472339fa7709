"""What a policy knows of a walking body: a clock, and each part's place and velocity about their mean."""

import functools

import torch
from torch import Tensor

import difflab as dl
from difflab.engine.backend.language import ti
from difflab.engine.model.clock import Clock
from difflab.engine.model.control import Sensors
from difflab.engine.model.stages import Sweep

# Small, so that an untrained policy's feedback is gentle. Strong feedback makes the gradient chaotic.
GAIN = 0.05


def size(clock: Clock, state: dl.State) -> int:
    _, count, dimension = state.x.shape
    return clock.size + 2 + 2 * count * dimension


def observe(clock: Clock, state: dl.State) -> Tensor:
    """The clock; the mean height and the mean speed along x; then each part's offset from the mean, and velocity."""
    centre = state.x.mean(1, keepdim=True)
    parts = torch.cat([state.x - centre, state.v], dim=2).flatten(1)
    return torch.cat([clock.read(state), GAIN * centre[:, :, 1], GAIN * state.v[:, :, :1].mean(1), GAIN * parts], dim=1)


def sensors(clock: Clock, state: dl.State) -> Sensors:
    """The simulator must have a scratch field `total` with one point's shape."""
    return Sensors(_sweeps(clock, state.x.shape[1]), size(clock, state))


@functools.lru_cache(maxsize=256)
def _sweeps(clock: Clock, count: int) -> tuple[Sweep, ...]:
    return clock.sweep(), *(sweep.over(count)._bound(offset=clock.size) for sweep in (add_up, sense_part))


@dl.stage(check_indices=False)
def add_up(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int) -> None:
    now.total[:] += now.x[i]
    now.observation[p.offset] += GAIN / now.x.shape[0] * now.x[i, 1]
    now.observation[p.offset + 1] += GAIN / now.x.shape[0] * now.v[i, 0]


@dl.stage(check_indices=False)
def sense_part(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int) -> None:
    offset, v = now.x[i] - now.total[:] * (1.0 / now.x.shape[0]), now.v[i]
    for axis in ti.static(range(v.n)):
        now.observation[p.offset + 2 + 2 * v.n * i + axis] = GAIN * offset[axis]
        now.observation[p.offset + 2 + 2 * v.n * i + v.n + axis] = GAIN * v[axis]
