"""Grey morphology with `scipy.ndimage`'s values, on images (batch, channels, [depth,] rows, columns).

Gradients reach the image and `structure`. Cells that tie for a window's extreme share its gradient evenly.
Every function takes these, which describe the axes after the channels:

    size: The sides of a flat box: one number, or one for each axis.
    footprint: Instead, which cells of the window count.
    structure: The window's heights, which erosion subtracts and dilation adds.
    mode: What lies past the edge: "reflect", "constant", "nearest", "mirror" or "wrap".
    cval: The value there, for "constant".
    origin: The window's shift: one number, or one for each axis.
    softness: Above 0, a smooth extreme: log-sum-exp at this temperature, which gives every cell a gradient.
        It lies beyond the true one by at most `softness * log(cells)`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from difflab import arguments, torch_internals
from difflab.interfaces import kernels
from difflab.language import Device, Quantity
from difflab.quantities import as_tensor, refuse_gradient
from difflab.torch_modes import check_tracer, outside_inference, widened
from difflab.vision.morphology.extremes import MAX_VALUES, SlidingMinimum

__all__ = [
    "Morphology",
    "black_tophat",
    "grey_closing",
    "grey_dilation",
    "grey_erosion",
    "grey_opening",
    "morphological_gradient",
    "white_tophat",
]

_MODES = ("reflect", "constant", "nearest", "mirror", "wrap")
_LEARN_STRUCTURE = "It only says which cells count: detach it, and learn a structure"
_Sizes = int | Sequence[int]
_Filter = Callable[[Tensor], Tensor]


class _Operator(Protocol):
    def __call__(
        self,
        input: Tensor,
        size: _Sizes | None = None,
        footprint: Quantity = None,
        structure: Quantity = None,
        *,
        mode: str = "reflect",
        cval: float = 0.0,
        origin: _Sizes = 0,
        softness: float = 0.0,
    ) -> Tensor: ...


def _operator(recipe: Callable[[Tensor, _Filter, _Filter], Tensor]) -> _Operator:
    """Gives a formula in erosions and dilations the arguments that all share."""

    def operator(
        input: Tensor,
        size: _Sizes | None = None,
        footprint: Quantity = None,
        structure: Quantity = None,
        *,
        mode: str = "reflect",
        cval: float = 0.0,
        origin: _Sizes = 0,
        softness: float = 0.0,
    ) -> Tensor:
        input = widened(input, torch.float32) if isinstance(input, Tensor) else input
        window = _Window(input, size, footprint, structure, mode, cval, origin, softness)
        return recipe(input, window.erode, window.dilate)

    operator.__name__ = operator.__qualname__ = recipe.__name__
    operator.__doc__ = recipe.__doc__
    return operator


@_operator
def grey_erosion(image: Tensor, erode: _Filter, dilate: _Filter) -> Tensor:
    """The least of the image less the structure, in each window. The module's docstring gives the arguments."""
    return erode(image)


@_operator
def grey_dilation(image: Tensor, erode: _Filter, dilate: _Filter) -> Tensor:
    """The greatest of the image plus the structure, in each mirrored window."""
    return dilate(image)


@_operator
def grey_opening(image: Tensor, erode: _Filter, dilate: _Filter) -> Tensor:
    """Removes what is bright and smaller than the window."""
    return dilate(erode(image))


@_operator
def grey_closing(image: Tensor, erode: _Filter, dilate: _Filter) -> Tensor:
    """Fills what is dark and smaller than the window."""
    return erode(dilate(image))


@_operator
def morphological_gradient(image: Tensor, erode: _Filter, dilate: _Filter) -> Tensor:
    """Dilation less erosion: the edges."""
    return dilate(image) - erode(image)


@_operator
def white_tophat(image: Tensor, erode: _Filter, dilate: _Filter) -> Tensor:
    """What opening removes: specks and thin necks."""
    return image - dilate(erode(image))


@_operator
def black_tophat(image: Tensor, erode: _Filter, dilate: _Filter) -> Tensor:
    """What closing fills: holes and cracks."""
    return erode(dilate(image)) - image


class Morphology(nn.Module):
    """One of this module's functions with a learnable `structure`, which starts flat.

    Args:
        operation: `grey_erosion`, say.
        size: The structure's sides, (rows, columns) or (depth, rows, columns). One number makes a square.
        softness: Used while training. After `.eval()` the extremes are the true ones.
        options: `footprint`, `mode`, `cval` and `origin`.
    """

    footprint: Tensor | None

    def __init__(
        self,
        operation: _Operator,
        size: _Sizes,
        *,
        softness: float = 0.0,
        dtype: torch.dtype | None = None,
        device: Device = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if not callable(operation):
            raise TypeError(f"operation must be a function such as morphology.grey_erosion, not {operation!r}.")
        for name in options:
            arguments.one_of("option", name, ["footprint", "mode", "cval", "origin"])
        sides = [arguments.count("size", side) for side in (size if isinstance(size, Sequence) else (size, size))]
        arguments.count("The number of cells in size", math.prod(sides), most=MAX_VALUES)
        footprint = options.pop("footprint", None)
        refuse_gradient("footprint", footprint, _LEARN_STRUCTURE)
        with outside_inference():
            self.structure = nn.Parameter(torch.zeros(sides, dtype=dtype, device=device))
            self.register_buffer("footprint", _mask(footprint, self.structure.device))
        self._operation, self._options, self.softness = operation, options, softness

    def forward(self, image: Tensor) -> Tensor:
        softness = self.softness if self.training else 0.0
        return self._operation(image, None, self.footprint, self.structure, softness=softness, **self._options)


class _Window:
    def __init__(
        self,
        image: Tensor,
        size: _Sizes | None,
        footprint: Quantity,
        structure: Quantity,
        mode: str,
        cval: float,
        origin: _Sizes,
        softness: float,
    ) -> None:
        check_tracer()
        if not isinstance(image, Tensor) or image.dtype not in kernels.PRECISIONS:
            found = image.dtype if isinstance(image, Tensor) else type(image).__name__
            raise TypeError(f"The image must be a float32 or float64 tensor, not {found}. Convert it with .float().")
        if image.dim() not in (4, 5) or 0 in image.shape[2:]:
            raise ValueError(f"The image must be (batch, channels, [depth,] rows, columns), not {tuple(image.shape)}.")
        if (size is None) == (footprint is None and structure is None):
            raise ValueError("Give either a size, or a footprint, a structure or both.")
        if isinstance(cval, Tensor) or isinstance(softness, Tensor) or not 0 <= softness < math.inf:
            raise ValueError("cval and softness must be plain numbers, and softness at least 0.")
        arguments.one_of("mode", mode, _MODES)
        rank, device = image.dim() - 2, image.device
        heights = None if structure is None else as_tensor("structure", structure, image.dtype, device)
        mask = _mask(footprint, device)
        shapes = [tuple(given.shape) for given in (heights, mask) if given is not None]
        shape = shapes[0] if size is None else tuple(arguments.count("size", n) for n in _each("size", size, rank))
        if len(shape) != rank or 0 in shape or any(other != shape for other in shapes):
            raise ValueError(f"The footprint and structure must have one shape with {rank} axes, not {shapes}.")
        padded = [side + n - 1 for side, n in zip(image.shape[2:], shape, strict=True)]
        total = max(image.shape[0] * image.shape[1], 1) * math.prod(padded)
        if total > MAX_VALUES:
            raise ValueError(
                f"With their borders the images hold {total:,} values; the limit is {MAX_VALUES:,}. Split them."
            )
        self._before = []  # the window's cells before its origin, along each axis
        for n, shift in zip(shape, _each("origin", origin, rank), strict=True):
            self._before.append(n // 2 + arguments.count("origin", shift, least=-(n // 2)))
            if self._before[-1] >= n:
                raise ValueError(f"origin must be at most {(n - 1) // 2} for a side of {n}, not {shift}.")
        self._heights = image.new_zeros(shape) if heights is None else heights
        self._mask = torch.ones(shape, dtype=torch.bool, device=device) if mask is None else mask
        self._is_flat, self._mode, self._cval, self._softness = heights is None, mode, float(cval), float(softness)

    def erode(self, image: Tensor) -> Tensor:
        return self._minimum(image, self._heights, self._mask, self._before, self._cval)

    def dilate(self, image: Tensor) -> Tensor:
        axes = list(range(self._mask.dim()))
        after = [n - 1 - k for n, k in zip(self._mask.shape, self._before, strict=True)]
        return -self._minimum(-image, self._heights.flip(axes), self._mask.flip(axes), after, -self._cval)

    def _minimum(self, image: Tensor, heights: Tensor, mask: Tensor, before: Sequence[int], cval: float) -> Tensor:
        for axis, (n, k) in enumerate(zip(mask.shape, before, strict=True), start=2):
            side = image.shape[axis]
            borders = [_border(image, axis, *span, self._mode, cval) for span in ((-k, 0), (side, side + n - 1 - k))]
            image = torch.cat([borders[0], image, borders[1]], axis)
        return kernels.run(_handle(self._is_flat), [image, heights, mask], reals=[self._softness])[0]


@torch_internals.constant_when_compiled
def _handle(is_flat: bool) -> int:
    return kernels.handle(SlidingMinimum(is_flat))


def _mask(footprint: Quantity, device: torch.device) -> Tensor | None:
    refuse_gradient("footprint", footprint, _LEARN_STRUCTURE)
    return None if footprint is None else as_tensor("footprint", footprint, torch.float32, device) != 0


def _each(name: str, given: _Sizes, rank: int) -> list[int]:
    values = list(given) if isinstance(given, Sequence) else [given] * rank
    if len(values) != rank:
        raise ValueError(f"{name} must be one number, or {rank} for the axes after the channels, not {given}.")
    return values


def _border(image: Tensor, axis: int, start: int, stop: int, mode: str, cval: float) -> Tensor:
    """The image at indices that lie outside it, however far."""
    if mode == "constant":
        return image.new_full([*image.shape[:axis], stop - start, *image.shape[axis + 1 :]], cval)
    side, index = image.shape[axis], torch.arange(start, stop, device=image.device)
    if mode in ("reflect", "mirror"):
        period = 2 * side if mode == "reflect" else max(2 * side - 2, 1)
        index = torch.minimum(index % period, (-index - int(mode == "reflect")) % period)
    return image.index_select(axis, index % side if mode == "wrap" else index.clamp(0, side - 1))
