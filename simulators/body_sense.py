"""What a policy knows of a walking body: a clock, and each part's place and velocity about their mean."""

import difflab as dl
from difflab.language import ti

# Small, so that an untrained policy's feedback is gentle. Strong feedback makes the gradient chaotic.
GAIN = 0.05


def observation(clock: dl.Clock, count: int, dimension: int, *, x: str = "x", v: str = "v", more: int = 0) -> dl.Step:
    """The clock; the mean height and the mean speed along x; then each part's offset from the mean, and velocity.

    `x` and `v` name the parts' fields. Room for `more` numbers is left at the end.
    """
    of_parts = (stage.over(count).bind(x=x, v=v, offset=clock.size) for stage in (add_up, sense_part))
    scratch = {"observation": size(clock, count, dimension) + more, "total": dimension}
    return dl.Step([clock.stage(), *of_parts], scratch=scratch)


def size(clock: dl.Clock, count: int, dimension: int) -> int:
    return clock.size + 2 + 2 * count * dimension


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
