"""What the renderers share: checking their inputs, and being one op under `torch.compile`."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

import difflab as dl
from difflab import arguments, torch_internals
from difflab.arguments import floats
from difflab.errors import SimulationError
from difflab.interfaces.modules import INEXACT, PhysicalModule, Resolved, opaquely, within
from difflab.interfaces.states import fields_of
from difflab.language import Device, Quantity
from difflab.torch_modes import check_tracer, full_precision, is_traced, recordable, widened
from difflab.vision.render.appearance import suited_renderer

_HIGHEST = 1e12  # its square must fit float32


class Renderer(PhysicalModule):
    _inputs: tuple[str, ...]  # the names of what `_draw` is given

    def __init__(self, parameters: Mapping[str, Quantity], dtype: torch.dtype | None, device: Device) -> None:
        super().__init__({name: floats(value) for name, value in parameters.items()}, dtype, device)

    def _draw(self, inputs: Sequence[Tensor], p: dict[str, Tensor]) -> Tensor:
        """The images, from finite inputs and from parameters with a leading axis of 1 or the batch."""
        raise NotImplementedError

    def _image(
        self, inputs: Sequence[Tensor], overrides: Mapping[str, Quantity] | None, shape: Sequence[int]
    ) -> Tensor:
        """`shape` is that of what one environment comes to."""
        values = dict(self._values_for_run(overrides, len(inputs[0])))
        if is_traced() or _may_be_repeated_inexactly(self.device):
            example = inputs[0].new_empty(len(inputs[0]), *shape)
            return opaquely(_eager, (self,), [*values.values(), *inputs], [example])[0]
        self._check_values(inputs)
        with full_precision(self.device):
            return self._draw(inputs, values)

    def _given(self, name: str, value: object, shape: Sequence[int | str]) -> Tensor:
        """`value`, if it is a batch of this shape in the renderer's precision. A word stands for any size."""
        value = widened(self._field(name.split()[0], value), self.dtype)
        if (value.dtype, value.device) != (self.dtype, self.device):
            found = f"{value.dtype} on {value.device}"
            raise TypeError(f"{name} is {found}, but the renderer needs {self.dtype} on {self.device}. Convert one.")
        sizes = zip(shape, value.shape[1:], strict=False)
        if value.dim() != len(shape) + 1 or any(not isinstance(size, str) and size != own for size, own in sizes):
            cure = {
                len(shape): " If it has no batch axis, add one with [None].",
                len(shape) + 2: " If the first axis is time, take one frame with [-1], or all with .flatten(0, 1).",
            }.get(value.dim(), "")
            wanted = ", ".join(map(str, shape))
            raise ValueError(f"{name} must have shape (batch, {wanted}), not {tuple(value.shape)}.{cure}")
        return recordable(value)

    def _field(self, name: str, value: object) -> Tensor:
        """A tensor as it is, and of a state the field of this name."""
        check_tracer()
        if isinstance(value, dl.Trajectory):
            self._field(name, value[-1])
            raise TypeError(
                "A renderer draws one state, not a whole Trajectory. Pass path[-1], or each state in turn. For all "
                f"frames as one batch, which knows no parameters, pass path.{name}.flatten(0, 1). "
                "dl.film makes a video."
            )
        if isinstance(value, dl.State) and name not in (fields := fields_of(value)):
            suited = suited_renderer({own: field.shape[1:] for own, field in fields.items()})
            raise TypeError(f"A {type(self).__name__} draws {name}, and this state has {', '.join(fields)}. {suited}")
        if not isinstance(found := getattr(value, name) if isinstance(value, dl.State) else value, Tensor):
            raise TypeError(
                f"{name} is a {type(value).__name__}, but the renderer needs a tensor or a state. Convert it."
            )
        return found

    @staticmethod
    def _check_size(what: str, *sizes: int) -> None:
        """Before anything so large is allocated."""
        if (total := math.prod(sizes)) > arguments.MOST:
            raise ValueError(
                f"This call needs {total:,} values ({what}), and the limit is {arguments.MOST:,}. "
                "Use a smaller batch or size."
            )

    def _check_values(self, inputs: Sequence[Tensor]) -> None:
        for name, values in zip(self._inputs, inputs, strict=False):
            if not is_traced() and not within([values], _HIGHEST):
                environment = int((~(values.abs() < _HIGHEST)).nonzero()[0, 0])
                message = f"'{name}' is NaN or has blown up in environment {environment}. Check what produced it."
                raise SimulationError(message, environment=environment, field=name)


def _may_be_repeated_inexactly(device: torch.device) -> bool:
    """A GPU computes a checkpoint's states again with other rounding, and a render sizes its arrays by their values."""
    return device.type in INEXACT and torch.is_grad_enabled() and torch_internals.saves_through_hooks()


def _eager(renderer: Renderer, tensors: Sequence[Tensor], _: Sequence[int]) -> list[Tensor]:
    values = Resolved(zip(renderer._parameter_names, tensors, strict=False))
    return [renderer._image(tensors[len(values) :], values, ())]
