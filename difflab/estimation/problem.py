"""A user's residuals as a function of one vector, and their Jacobian."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from difflab import arguments
from difflab.errors import RangeError, SimulationError
from difflab.language import Quantity
from difflab.quantities import as_tensor, constant
from difflab.torch_modes import quiet_forward_mode

Values = dict[str, Tensor]
Residuals = Callable[[Values], Tensor]
Bounds = Mapping[str, tuple[Quantity, Quantity]]

_MIXED = 0.02  # the share of a tangent that may be rounding


class Point(NamedTuple):
    vector: Tensor  # (n,)
    residuals: Tensor  # (time, recordings, k)
    jacobian: Tensor  # (time, recordings, k, n)


class Problem:
    """The vector holds all unknowns in order. It, residuals and Jacobians are in float64 on the CPU."""

    def __init__(
        self, residuals: Residuals, guess: Mapping[str, Quantity], bounds: Bounds, per_recording: Collection[str]
    ) -> None:
        if not isinstance(guess, Mapping) or not guess:
            raise TypeError(f"guess must be a dict that gives each unknown's first value by name, not {guess!r}.")
        for name in (*bounds, *per_recording):
            arguments.one_of("name", name, guess)
        self._residuals, self._per_recording = residuals, per_recording
        self._guess = {name: _first_value(name, value) for name, value in guess.items()}
        start = self.vector(self._guess)
        limits = {name: _limits(name, own, bounds.get(name)) for name, own in self._guess.items()}
        self.low, self.high = (self.vector({name: pair[side] for name, pair in limits.items()}) for side in (0, 1))
        first = _checked(residuals(self.values(start)))
        self._recordings = _by_recording(first).shape[1]
        for name in per_recording:
            if self._guess[name].shape[:1] != (self._recordings,):
                raise ValueError(
                    f"'{name}' is per recording, so its first axis must be the residuals' second, of length "
                    f"{self._recordings}. Its shape is {tuple(self._guess[name].shape)}."
                )
        # Well above the rounding of a long run's Jacobian.
        self.resolution: float = max(torch.finfo(own.dtype).eps for own in (first, *self._guess.values())) ** 0.4
        self._columns, self._owners = self._columns_and_owners()
        self.start = Point(start, _by_recording(first), self.jacobian(start))

    def vector(self, values: Mapping[str, Tensor]) -> Tensor:
        return torch.cat([values[name].flatten().to("cpu", torch.float64) for name in self._guess])

    def values(self, vector: Tensor) -> Values:
        parts = vector.split([own.numel() for own in self._guess.values()])
        pairs = zip(self._guess.items(), parts, strict=True)
        return {name: part.view(own.shape).to(own, copy=True) for (name, own), part in pairs}

    def residuals(self, vector: Tensor) -> Tensor:
        """Infinite where a run diverges, or refuses a value."""
        try:
            return self._residuals_at(vector)
        except (SimulationError, RangeError):
            return torch.full_like(self.start.residuals, math.inf)

    def jacobian(self, vector: Tensor) -> Tensor:
        """Unknowns of different recordings share a tangent. One more, the probe, shows whether they may."""
        columns, owners, is_probed = self._columns, self._owners, bool(self._per_recording)
        probe = torch.randn(len(vector), generator=torch.Generator(), device="cpu").to(vector) * (owners >= 0)
        directions = torch.cat([torch.nn.functional.one_hot(columns).to(vector), *[probe[:, None]] * is_probed], 1)
        along = torch.func.jacfwd(lambda steps: self._residuals_at(vector + directions @ steps))
        with quiet_forward_mode():
            slopes: Tensor = along(directions.new_zeros(directions.shape[1]))
        if not slopes.isfinite().all():
            raise ValueError("A derivative of the residuals is not finite. Look for a root or a norm at zero.")
        is_own = (owners < 0) | (owners == torch.arange(self._recordings, device="cpu")[:, None])
        jacobian = slopes[..., columns] * is_own[:, None]
        if is_probed and (jacobian @ probe - slopes[..., -1]).norm() > _MIXED * slopes[..., -1].norm():
            raise ValueError(
                f"One of {list(self._per_recording)} changes the residuals of other recordings than its own. "
                "Leave it out of per_recording, or give the residuals the shape (time, recording, ...)."
            )
        return jacobian

    def relative_slopes(self, point: Point, steps: Tensor) -> Tensor:
        """For each unknown, the residuals' difference over plus and minus its step, as a multiple of its derivative."""
        ratios = torch.ones_like(steps)
        for column in self._columns[steps > 0].unique():
            is_moved = self._columns == column
            ahead, behind = ((point.vector + sign * steps * is_moved).clamp(self.low, self.high) for sign in (1, -1))
            change, slopes = self.residuals(ahead) - self.residuals(behind), point.jacobian[..., is_moved].flatten(0, 2)
            ratios[is_moved] = change.flatten() @ slopes / slopes.square().sum(0) / (ahead - behind)[is_moved]
        return ratios.nan_to_num(1, 1, 1)

    def _residuals_at(self, vector: Tensor) -> Tensor:
        return _by_recording(self._residuals(self.values(vector)))

    def _columns_and_owners(self) -> tuple[Tensor, Tensor]:
        """For each unknown its tangent, and its recording or -1."""
        columns, owners, taken = list[int](), list[int](), 0
        for name, own in self._guess.items():
            is_each = name in self._per_recording
            width = own[0].numel() if is_each else own.numel()
            columns += [taken + entry % width for entry in range(own.numel())]
            owners += [entry // width if is_each else -1 for entry in range(own.numel())]
            taken += width
        return torch.tensor(columns, device="cpu"), torch.tensor(owners, device="cpu")


def _first_value(name: str, value: Quantity) -> Tensor:
    """A tensor of floats keeps its type and its device."""
    is_kept = isinstance(value, Tensor) and value.is_floating_point()
    found = as_tensor(name, value, value.dtype, value.device) if is_kept else constant(name, value)
    if not found.numel() or not found.isfinite().all():
        raise ValueError(f"The guess for '{name}' must hold finite numbers, not {value}.")
    return found.detach()


def _limits(name: str, guess: Tensor, bounds: tuple[Quantity, Quantity] | None) -> tuple[Tensor, Tensor]:
    try:
        pair = (-math.inf, math.inf) if bounds is None else bounds
        low, high = (constant(name, side).to(guess).expand_as(guess) for side in pair)
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(
            f"The bounds of '{name}' must be (low, high), each a number or of its shape, such as (0, math.inf). "
            f"They are {bounds}."
        ) from None
    if not ((low <= guess) & (guess <= high) & (low < high)).all():
        raise ValueError(f"The bounds of '{name}' must rise, and hold its guess. They are {bounds}.")
    return low, high


def _checked(residuals: Any) -> Tensor:
    if not isinstance(residuals, Tensor) or not residuals.is_floating_point():
        found = residuals.dtype if isinstance(residuals, Tensor) else type(residuals).__name__
        raise TypeError(f"The residuals must be a tensor of floats, not {found}.")
    if not residuals.dim() or not residuals.numel():
        raise ValueError(
            f"The residuals must be (time, recording, ...), and have the shape {tuple(residuals.shape)}. "
            "Return simulated minus recorded values, and not a loss."
        )
    if not residuals.isfinite().all():
        raise ValueError("The residuals are not finite at the guess. Make those of missing samples zero.")
    return residuals


def _by_recording(residuals: Tensor) -> Tensor:
    recordings = residuals.shape[1] if residuals.dim() > 1 else 1
    return residuals.to("cpu", torch.float64).reshape(len(residuals), recordings, -1)
