"""`dl.Allowed`: the shape and range of a physical parameter."""

import dataclasses
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from difflab import arguments
from difflab.errors import RangeError


@dataclasses.dataclass(frozen=True)
class Allowed:
    """What one parameter may be, in one environment. A subclass's `declare` hook returns these.

    Args:
        shape: None, in its place or in place of a size, allows any.
        each: Whether it may leave out its first axis, or so many axes, to be the same for all elements.
            Stages and `derive` then still get the whole shape, if that has no None.
        least: The lowest value allowed.
        most: The highest.
        above: A bound that it must exceed.
        below: One that it must stay under.
        finite: If false, it may be infinite.
    """

    shape: Sequence[int | None] | None = ()
    _: dataclasses.KW_ONLY
    each: int = False
    least: float = -math.inf
    most: float = math.inf
    above: float | None = None
    below: float | None = None
    finite: bool = True

    def check(self, name: str, value: Tensor) -> None:
        """Raise `ValueError` unless `value`, which has a leading axis, is allowed."""
        self._check_shape(name, value)
        for extreme in map(float, torch.aminmax(value.detach()) if value.numel() else ()):
            is_within = (self.above is None or extreme > self.above) and (self.below is None or extreme < self.below)
            if not (is_within and self.least <= extreme <= self.most and (math.isfinite(extreme) or not self.finite)):
                raise RangeError(f"{name} must be {self._range(extreme)}, not {extreme:g}.")

    def _check_shape(self, name: str, value: Tensor) -> None:
        if self.shape is None:
            return
        own, whole, one = tuple(value.shape[1:]), tuple(self.shape), tuple(self.shape[self.each :])
        for shape in (whole, one):
            if len(own) == len(shape) and all(size in (None, found) for size, found in zip(shape, own, strict=True)):
                return
        wanted = f"have shape {one}" if one else "be one number"
        wanted += f", or have shape {whole} to give each its own" if self.each else ""
        raise ValueError(f"{name} must {wanted.replace('None', 'n')}, not an array of shape {own}.")

    def _spread(self, value: Tensor) -> Tensor:
        if not self.each or self.shape is None or None in self.shape:
            return value
        return arguments.each(value, *self.shape)  # type: ignore[arg-type]

    def _range(self, found: float) -> str:
        words = {
            "finite": self.finite and (self.above is None or not math.isfinite(found)),
            f"greater than {self.above or 0:g}": self.above is not None,
        }
        if -math.inf < self.least and self.most < math.inf:
            words[f"between {self.least:g} and {self.most:g}"] = True
        else:
            words |= {
                f"at least {self.least:g}": self.least > -math.inf,
                f"at most {self.most:g}": self.most < math.inf,
            }
        words[f"below {self.below or 0:g}"] = self.below is not None
        return " and ".join(word for word, applies in words.items() if applies)
