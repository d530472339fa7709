"""A sense of time for policies: the harmonics of a period."""

import dataclasses
import math

import torch
from torch import Tensor

from difflab import arguments
from difflab.language import ti
from difflab.program.stages import Frame, Sweep, bookkeeping
from difflab.program.state import STARTED, State, fields_of
from difflab.simulation.ages import age


@bookkeeping(check_indices=False)
def sense_clock(now: Frame, next: Frame, p: Frame) -> None:
    """Each harmonic is the last one rotated once more, which is quicker than its own sine."""
    angle = 2 * math.pi * (p.clock % p.period) / p.period
    first = ti.Vector([ti.cos(angle), ti.sin(angle)])
    phasor = first
    for k in range(p.harmonics):
        now.observation[k], now.observation[p.harmonics + k] = phasor.y, phasor.x
        phasor = phasor.x * first + phasor.y * ti.Vector([-first.y, first.x])  # ti.math.cmul rounds to float32


@dataclasses.dataclass(frozen=True)
class Clock:
    """The sines and cosines of `harmonics` multiples of a frequency that repeats in `period` steps."""

    period: int
    harmonics: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "period", arguments.count("The clock's period", self.period))
        object.__setattr__(self, "harmonics", arguments.count("The clock's harmonics", self.harmonics, 0, 2**16))

    @property
    def size(self) -> int:
        return 2 * self.harmonics

    def read(self, state: State) -> Tensor:
        """(batch, size): the sines, then the cosines."""
        example = next(field for field in fields_of(state).values() if field.is_floating_point())
        multiples = torch.arange(1, self.harmonics + 1, dtype=example.dtype, device=example.device)
        phase = (
            (age(state) % self.period).to(example)[:, None] if hasattr(state, STARTED) else state.clock % self.period
        )
        angles = 2 * math.pi * phase / self.period * multiples
        return torch.cat([angles.sin(), angles.cos()], -1).expand(len(example), -1)

    def stage(self) -> Sweep:
        """`read` as a stage, which starts the observation."""
        return sense_clock.over().bind(period=self.period, harmonics=self.harmonics)
