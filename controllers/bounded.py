"""The last operation of every built-in policy, which maps its outputs onto the range of the actions."""

import functools
import hashlib
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from difflab.interfaces.policies import StagedPolicy, checked_range, forget_output, note_output
from difflab.language import Quantity
from difflab.torch_modes import is_traced, outside_inference

ActionRange = tuple[Quantity, Quantity]

_TERMS = "_offset", "_half_width", "_open_above", "_open_below"


class BoundedPolicy(StagedPolicy):
    """Its range is given, or is that of the first simulator whose action is its output. Until then it is -1..1.

    That stays if it is trained before, so what it has learned holds. Any other range is the buffer `action_range`,
    (2, action_size).
    """

    _is_scaled = _is_open = False  # whether the range is not -1..1, and whether some of it is infinite
    _given_range: list[list[float]] | None = None
    _first_weights: str | None = None  # their digest at its first call, while it awaits a range
    _has_had_gradient = False  # without which new weights are only a new start
    _offset: Tensor
    _half_width: Tensor
    _open_above: Tensor
    _open_below: Tensor

    def _init_range(self, action_range: ActionRange | None) -> None:
        """After the layers are built."""
        self._awaits_range = action_range is None
        if action_range is not None:
            bounds = checked_range("action_range", action_range, self._action_size())
            self._given_range = bounds.tolist()
            self._set_range(bounds)

    def _action_size(self) -> int:
        raise NotImplementedError

    def _bounded(self, drive: Tensor) -> Tensor:
        """By tanh between two bounds, by softplus beyond one, and unchanged where there is none."""
        if self._awaits_range:
            return self._bounded_for_now(drive)
        if not self._is_scaled:
            return drive.tanh()
        action = drive.tanh() * self._half_width + self._offset
        if not self._is_open:
            return action
        return action + (functional.softplus(drive) * self._open_above - functional.softplus(-drive) * self._open_below)

    def _bounded_for_now(self, drive: Tensor) -> Tensor:
        action = drive.tanh()
        if is_traced():  # where its weights cannot be watched
            self._awaits_range = False
        elif self._has_learned():
            self._set_range(None)
            return action
        else:
            self._first_weights = self._first_weights or self._digest()
            if action.requires_grad:
                action.register_hook(functools.partial(_note_gradient, weakref.ref(self)))
        note_output(self, drive, action)
        return action

    def _has_learned(self) -> bool:
        return self._has_had_gradient and self._first_weights is not None and self._first_weights != self._digest()

    def _digest(self) -> str:
        """Of its weights, in single or double precision and on any device."""
        weights = [weight.detach().flatten().float().cpu() for weight in self.parameters() if not weight.is_meta]
        return hashlib.sha256(b"".join(weight.numpy().tobytes() for weight in weights)).hexdigest()

    def _has_built_in_forward(self) -> bool:
        return type(self).forward.__module__.startswith(f"{__package__}.")

    def _adopt_range(self, bounds: Tensor) -> None:
        fits = bounds.shape[1] == self._action_size() and not self._has_learned()
        self._set_range(bounds if fits else None)

    @outside_inference()
    def _set_range(self, bounds: Tensor | None) -> None:
        forget_output(self)
        self._first_weights = None
        for name in ("action_range", *_TERMS):
            self._buffers.pop(name, None)
        self._awaits_range = self._is_scaled = self._is_open = False
        if bounds is None or ((bounds[0] == -1) & (bounds[1] == 1)).all():
            return
        like = next(self.parameters())
        bounds = bounds.detach().to("cpu", like.dtype, copy=True)
        self._is_scaled, self._is_open = True, bool(bounds.isinf().any())
        self.register_buffer("action_range", bounds.to(like.device))
        for name, term in zip(_TERMS, _terms(*bounds), strict=True):
            self.register_buffer(name, term.to(like), persistent=False)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._awaits_range and hasattr(destination, "_metadata") and not self._has_learned():
            destination._metadata[prefix[:-1]]["awaits_range"] = True

    def _load_from_state_dict(self, state_dict: Any, prefix: str, metadata: Any, *rest: Any) -> None:
        """Weights that come without a range acted in -1..1, unless they have yet to act."""
        bounds, size = state_dict.get(f"{prefix}action_range"), self._action_size()
        has_weights = any(name.startswith(prefix) for name in state_dict)
        if has_weights and not metadata.get("awaits_range") and (bounds is None or bounds.shape == (2, size)):
            self._set_range(bounds)
        self._first_weights = None
        super()._load_from_state_dict(state_dict, prefix, metadata, *rest)


def _note_gradient(policy: "weakref.ref[BoundedPolicy]", _: Tensor) -> None:
    if (alive := policy()) is not None:
        alive._has_had_gradient = True


def _terms(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    is_closed = low.isfinite() & high.isfinite()
    only_bound = torch.where(low.isfinite(), low, high.nan_to_num(posinf=0))
    offset = torch.where(is_closed, low / 2 + high / 2, only_bound)
    half_width = torch.where(is_closed, torch.minimum(high - offset, offset - low), 0)
    rounds_outside = (offset + half_width > high) | (offset - half_width < low)
    half_width = torch.where(rounds_outside, half_width.nextafter(torch.zeros_like(low)), half_width)
    return offset, half_width, high.isinf(), low.isinf()
