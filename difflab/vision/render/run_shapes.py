"""The sizes and links of a simulator's points in each environment of a run, for `ParticleRenderer.of`."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import difflab as dl
from difflab.interfaces.modules import PhysicalModule, opaquely
from difflab.quantities import as_tensor
from difflab.torch_modes import has_derivative, has_tangent, is_traced, outside_inference
from difflab.vision.render.appearance import appearance_of, in_environment

SHAPES = ("radius", "box", "links", "link_anchors", "link_radius")  # the keys of an appearance that are no camera's


class RunShapes:
    """Follows the `names` that a renderer took from the `appearance` of `sim`, while the renderer leaves them alone."""

    def __init__(
        self, renderer: PhysicalModule, sim: dl.Simulator, appearance: Mapping[str, Any], names: Collection[str]
    ) -> None:
        self._sim = sim
        self._width: Any = appearance.get("width")
        held = {name: getattr(renderer, name) for name in names}
        with outside_inference():  # an nn.Parameter is shared with the simulator, and is not copied
            self._first = {name: own if isinstance(own, nn.Parameter) else own.clone() for name, own in held.items()}
        self._last: tuple[object, list[Tensor], dict[str, Tensor]] | None = None  # a setting, parameters, shapes

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_last": None}

    def of(self, renderer: PhysicalModule, state: dl.State) -> dict[str, Tensor]:
        """Each has a leading axis of 1 or the batch, and one value for each point or link."""
        values = dl.parameters_of(self._sim, state)
        names = [name for name, first in self._first.items() if _is_like(getattr(renderer, name), first)]
        if not values or not names:
            return {}
        (_, points, dimension), links = state.x.shape, len(renderer.get_buffer("links"))
        batch, sizes = max(len(value) for value in values.values()), (points, links, dimension)
        if is_traced():  # an appearance is any Python
            examples = [state.x.new_empty(batch, *_full_shape(name, *sizes)) for name in self._first]
            inputs = list(values.values())
            found = dict(zip(self._first, opaquely(_eager, (renderer, *values), inputs, examples, sizes), strict=True))
        else:
            found = self._changed(renderer, values, sizes)
        shapes = {}
        for name in (name for name in names if name in found):
            own, first = getattr(renderer, name), self._first[name]
            is_untouched = (own.float() == first.to(own.device).float()).all()  # in any precision
            shapes[name] = torch.where(is_untouched, found[name].to(own), own)
        return shapes

    def compute(self, renderer: PhysicalModule, values: Mapping[str, Tensor], sizes: Sequence[int]) -> list[Tensor]:
        batch = max(len(value) for value in values.values())
        looks = [appearance_of(in_environment(self._sim, values, row)) or {} for row in range(batch)]
        return [torch.stack([self._shape(renderer, name, own, sizes) for own in looks]) for name in self._first]

    def _changed(
        self, renderer: PhysicalModule, values: Mapping[str, Tensor], sizes: Sequence[int]
    ) -> dict[str, Tensor]:
        """Those that differ from the first, or have a gradient. They are kept, since a run has many states."""
        wants_gradient = [
            has_tangent(value) or (value.requires_grad and torch.is_grad_enabled()) for value in values.values()
        ]
        setting, last = (sizes, wants_gradient, renderer.dtype, renderer.device), self._last
        if last is not None and last[0] == setting and all(map(_are_same, last[1], values.values())):
            return last[2]
        with outside_inference():
            shapes = {
                name: shape
                for (name, first), shape in zip(self._first.items(), self.compute(renderer, values, sizes), strict=True)
                if has_derivative(shape) or isinstance(first, nn.Parameter) or (shape != first.to(shape)).any()
            }
            if not any(has_derivative(shape) for shape in shapes.values()):
                self._last = setting, [value.detach().clone() for value in values.values()], shapes
        return shapes

    def _shape(self, renderer: PhysicalModule, name: str, looks: Mapping[str, Any], sizes: Sequence[int]) -> Tensor:
        value, first = looks.get(name), self._first[name]
        if value is None or self._is_share_of_view(value, first, looks.get("width")):
            value = first
        shape, wanted = as_tensor(name, value, renderer.dtype, renderer.device), _full_shape(name, *sizes)
        if shape.shape not in (wanted, wanted[1:], (1, *wanted[1:])):
            raise ValueError(
                f"This state needs a {name} of shape {wanted}, and its simulator's appearance has "
                f"{tuple(shape.shape)}. Give ParticleRenderer.of a {name}= of your own."
            )
        return shape.expand(wanted)

    def _is_share_of_view(self, value: Any, first: Tensor, width: Any) -> bool:
        """Whether a size has changed only along with the view's width. The camera stays, and so that size does."""
        are_numbers = all(isinstance(number, float) for number in (value, width, self._width)) and not first.dim()
        return are_numbers and math.isclose(value * self._width, float(first) * width, rel_tol=1e-6)


def _full_shape(name: str, points: int, links: int, dimension: int) -> tuple[int, ...]:
    of_points = {"radius": (points,), "box": (points, 2)}
    return (of_points | {"links": (links, 2), "link_anchors": (links, 2, dimension), "link_radius": (links,)})[name]


def _is_like(own: Tensor, first: Tensor) -> bool:
    return own is first or (own.shape == first.shape and not has_derivative(own))


def _are_same(one: Tensor, other: Tensor) -> bool:
    return (one.dtype, one.device) == (other.dtype, other.device) and one.equal(other)


def _eager(renderer: Any, *rest: Any) -> list[Tensor]:
    *names, values, sizes = rest
    shapes: list[Tensor] = renderer._run_shapes.compute(renderer, dict(zip(names, values, strict=True)), sizes)
    return shapes
