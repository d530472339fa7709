"""`ParticleRenderer`: points, the links between them and boxes, as images."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

import difflab as dl
from difflab import arguments
from difflab.language import Device, Quantity
from difflab.quantities import as_tensor, constant
from difflab.vision.photo import MAX_PIXELS
from difflab.vision.render import coverage, pinhole
from difflab.vision.render.appearance import RENDERED, appearance_of, suited_renderer
from difflab.vision.render.renderer import Renderer
from difflab.vision.render.run_shapes import SHAPES, RunShapes

_NEAREST = 1e-3  # of the distance from the eye to the centre
_MOST_CHANNELS = 16


class ParticleRenderer(Renderer):
    """From positions (batch, n, 2 or 3), or a state, to images (batch, channels, rows, columns).

    Each point is a disc or a box, and each link a capsule. In 2-D, links lie under boxes and boxes under discs, and a
    later one of a kind over an earlier. In 3-D, the shape whose middle is nearer hides the other, and one that
    reaches behind the eye is left out.

    Args:
        size: n, or (rows, columns).
        radius: Of the discs; 0 hides one. This and the next three are one value, or one for each point.
        colour: As many numbers as the image has channels: three, or one for a silhouette.
        opacity: From 0 to 1.
        box: In 2-D, the (width, height) of a box that turns with the point's `angle`; zeros for none.
        links: (m, 2) indices of points. -1 is the origin.
        link_radius: This and the next are one value, or one for each link.
        link_colour: By default, half as bright as the first point.
        link_anchors: (m, 2, 2 or 3): each end's offset from its point, which turns with the point's `angle`.
        background: A number, a colour, or a picture (channels, rows, columns).
        softness: The width of an edge, in pixels. Gradients to a shape's place come from there.
        centre: The point in the middle of the image. By default, the middle of the unit square or cube.
        width: In 2-D, the length from the image's left edge to its right.
        eye: The place of a pinhole camera, which makes this renderer 3-D.
        up: The direction that is upward in its image.
        field_of_view: Its angle from left to right, in degrees.
    """

    _inputs = ("x", "angle", "links")
    _run_shapes: RunShapes | None = None  # if `of` made it
    links: Tensor

    def __init__(
        self,
        size: int | Sequence[int] = 128,
        *,
        radius: Quantity = 0.01,
        colour: Quantity = (1.0, 1.0, 1.0),
        opacity: Quantity = 1.0,
        box: Quantity = None,
        links: Quantity = (),
        link_radius: Quantity = 0.004,
        link_colour: Quantity = None,
        link_anchors: Quantity = None,
        background: Quantity = 0.0,
        softness: Quantity = 2.0,
        centre: Quantity = None,
        width: Quantity = 1.0,
        eye: Quantity = None,
        up: Quantity = (0.0, 1.0, 0.0),
        field_of_view: Quantity = 40.0,
        dtype: torch.dtype | None = None,
        device: Device = None,
    ) -> None:
        shape, dimension, cpu = arguments.sides(size, MAX_PIXELS), 2 if eye is None else 3, torch.device("cpu")
        ends, shades = constant("links", links), as_tensor("colour", colour, torch.float64, cpu)
        if ends.numel() and (ends.shape[1:] != (2,) or (ends != ends.round()).any() or ends.min() < -1):
            raise ValueError("links must be a list of pairs of indices, such as [[0, 1], [1, 2]].")
        if shades.dim() not in (1, 2) or not shades.numel() or shades.shape[-1] > _MOST_CHANNELS:
            raise ValueError(f"colour must be 1 to {_MOST_CHANNELS} numbers, such as [1, 0, 0], or so many a point.")
        if box is not None and eye is not None:
            raise ValueError("Boxes are flat, and a camera with an eye is 3-D. Leave out box or eye.")
        parameters = {"radius": radius, "colour": colour, "opacity": opacity, "background": background}
        parameters |= {"softness": softness, "centre": [0.5] * dimension if centre is None else centre}
        parameters |= {"width": width} if eye is None else {"eye": eye, "up": up, "field_of_view": field_of_view}
        parameters |= {} if box is None else {"box": box}
        if ends.numel():
            dimmed = (shades.detach().reshape(-1, shades.shape[-1])[0] / 2).tolist()
            parameters |= {"link_radius": link_radius, "link_colour": dimmed if link_colour is None else link_colour}
            parameters |= {} if link_anchors is None else {"link_anchors": link_anchors}
        super().__init__(parameters, dtype, device)
        self.register_constant("links", ends.reshape(-1, 2).long())
        self._size, self._dimension, self._channels = shape, dimension, shades.shape[-1]
        self.parameter_values()

    @classmethod
    def of(cls, sim: dl.Simulator, size: int | Sequence[int] = 128, **changes: Any) -> Self:
        """A renderer with the `appearance`, precision and device of a simulator, aimed at where its scene starts.

        It draws a state with the sizes and links that the state's rollout had, in each environment, but for `changes`.
        """
        shapes = {name: default.shape for name, default in sim._defaults({}).items()}
        with torch.no_grad():
            appearance = appearance_of(sim)
        if appearance is None or "x" not in shapes:
            raise TypeError(f"{type(sim).__name__} does not say how it looks as points. {suited_renderer(shapes)}")
        keywords = {
            "dtype": sim.dtype,
            "device": sim.device,
            **{k: _fixed(appearance[k]) for k in RENDERED if k in appearance},
        }
        if sim.get_buffer("default_x").shape[1] == 3:
            centre, width = keywords.get("centre", [0.5] * 3), keywords.get("width", 1.0)
            keywords["eye"] = [at + width * step for at, step in zip(centre, (0.7, 0.6, 1.6), strict=True)]
        renderer = cls(size, **keywords | changes)
        held = {*renderer._parameter_names, *["links"] * bool(len(renderer.links))}
        if names := [name for name in SHAPES if name in appearance and name in held and name not in changes]:
            renderer._run_shapes = RunShapes(renderer, sim, appearance, names)
        return renderer

    def forward(
        self, x: Tensor | dl.State, angle: Tensor | None = None, *, parameters: Mapping[str, Quantity] | None = None
    ) -> Tensor:
        """`angle` is (batch, n), anticlockwise. `parameters` replaces some for this call, as in `rollout`."""
        angle = getattr(x, "angle", None) if isinstance(x, dl.State) and angle is None else angle
        state = x if isinstance(x, dl.State) else None
        inputs = [x := self._given("x (3-D needs eye=)", x, ("n", self._dimension))]
        if angle is not None:
            inputs.append(self._given("angle", angle, x.shape[1:2]))
            if self._dimension == 3 or len(angle) != len(x):
                raise ValueError("angle is for 2-D, with one for each point of each environment.")
        shapes = x.shape[1] * (1 + ("box" in self._parameter_names)) + len(self.links)
        self._check_size("batch x pixels x (channels + 1)", len(x), *self._size, self._channels + 1)
        self._check_size("batch x shapes x the numbers of each", len(x), shapes, max(self._channels + 1, 6))
        if state is not None and self._run_shapes is not None:
            of_run = self._run_shapes.of(self, state)
            if "links" in of_run:
                inputs = [x, x.new_zeros(x.shape[:2]) if angle is None else inputs[1], of_run.pop("links").to(x)]
            parameters = {**of_run, **(parameters or {})} or None
        return self._image(inputs, parameters, (self._channels, *self._size))

    def declare(self, shapes: Mapping[str, tuple[int, ...]]) -> Mapping[str, dl.Allowed]:
        free = "radius", "colour", "opacity", "box", "link_radius", "link_colour", "background"
        return {name: dl.Allowed(None) for name in free if name in shapes}

    def check_parameters(self, values: Mapping[str, Tensor]) -> None:
        colour, point, links = (self._channels,), (self._dimension,), len(self.links)
        shapes = {"radius": (), "opacity": (), "box": (2,), "link_radius": (), "colour": colour, "link_colour": colour}
        for name in shapes.keys() & values.keys():
            each = values[name].shape[1:2] if values[name].dim() > len(shapes[name]) + 1 else ()
            least, most = -math.inf if "colour" in name else 0, 1 if name == "opacity" else math.inf
            dl.Allowed((*each, *shapes[name]), least=least, most=most).check(name, values[name])
        shapes = {"centre": point, "eye": point, "up": point, "link_anchors": (links, 2, *point)}
        shapes["background"] = {1: (), 2: colour}.get(values["background"].dim(), (*colour, *self._size))
        for name in shapes.keys() & values.keys():
            dl.Allowed(shapes[name]).check(name, values[name])
        for name in values.keys() & {"softness", "width", "field_of_view"}:
            dl.Allowed(least=1e-6).check(name, values[name])
        if "eye" in values:
            pinhole.check(values)

    def _draw(self, inputs: Sequence[Tensor], p: dict[str, Tensor]) -> Tensor:
        x, (batch, count, _) = inputs[0], inputs[0].shape
        angle = inputs[1] if len(inputs) > 1 else x.new_zeros(batch, count)

        def each(name: str, size: int, rank: int) -> Tensor:
            value = p[name] if p[name].dim() > rank + 1 else p[name].unsqueeze(1)
            if value.shape[1] not in (1, size):
                raise ValueError(f"{name} has {value.shape[1]} values, for {size} shapes. Give one, or one for each.")
            return value.expand(batch, size, *value.shape[2:])

        paint = torch.cat([each("colour", count, 1), each("opacity", count, 0)[..., None]], dim=2)
        layers = []
        if len(self.links):
            links = inputs[2].long() if len(inputs) > 2 else self.links[None]
            capsules = self._capsules(self._link_ends(x, angle, links, p), each("link_radius", len(self.links), 0), p)
            layers.append((*capsules, pad(each("link_colour", len(self.links), 1), (0, 1), value=1.0), 0))
        if "box" in p:
            place, scale, depth = self._project(x, p)
            turn = torch.stack([angle.cos(), -angle.sin()], dim=2)
            layers.append((torch.cat([place, turn, each("box", count, 1) / 2 * scale[..., None]], 2), depth, paint, 1))
        layers.append((*self._capsules(x[:, :, None], each("radius", count, 0), p), paint, 0))
        shapes, depth, paint = (torch.cat([layer[part] for layer in layers], 1).flip(1) for part in range(3))  # type: ignore[misc]
        is_box = torch.cat([torch.full_like(layer[1], layer[3], dtype=torch.int32) for layer in layers], 1).flip(1)
        if self._dimension == 3:
            order = depth.argsort(dim=1, stable=True)[..., None]
            shapes, paint = shapes.take_along_dim(order, 1), paint.take_along_dim(order, 1)
        return self._paint(shapes.flatten(0, 1), is_box.flatten(), paint.flatten(0, 1), p, batch)

    def _paint(self, shapes: Tensor, is_box: Tensor, paint: Tensor, p: Mapping[str, Tensor], batch: int) -> Tensor:
        softness = p["softness"].expand(batch)
        starts, owner, pixel = coverage.fragments(shapes, is_box, softness, self._size)
        share = coverage.cover(shapes, is_box, softness, owner, pixel, *self._size)
        image = coverage.blend(share, paint, owner, starts, self._channels)
        image = image.view(batch, *self._size, self._channels + 1).movedim(3, 1)
        background = p["background"][(..., *[None] * (4 - p["background"].dim()))]
        return torch.addcmul(image[:, :-1], 1 - image[:, -1:], background).contiguous()

    def _link_ends(self, x: Tensor, angle: Tensor, links: Tensor, p: Mapping[str, Tensor]) -> Tensor:
        """`links` is (1 or batch, m, 2)."""
        if (last := int(links.max())) >= x.shape[1]:
            raise ValueError(f"links names point {last}, but x has only {x.shape[1]} points.")
        rows = torch.arange(len(x), device=x.device)[:, None, None]
        ends = pad(x, (0, 0, 0, 1))[rows, links]
        if "link_anchors" not in p or self._dimension == 3:
            return ends + p.get("link_anchors", 0)
        turn, (along, across) = pad(angle, (0, 1))[rows, links], p["link_anchors"].unbind(3)
        return ends + torch.stack(
            [along * turn.cos() - across * turn.sin(), along * turn.sin() + across * turn.cos()], 3
        )

    def _capsules(self, ends: Tensor, radius: Tensor, p: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """The shapes and their depths, from (batch, m, 1 or 2, dimension) ends."""
        place, scale, depth = (part.unflatten(1, ends.shape[1:3]) for part in self._project(ends.flatten(1, 2), p))
        radii = radius[..., None] * scale * (scale > 0).all(2, keepdim=True)
        return torch.cat([place[:, :, 0], place[:, :, -1], radii.expand(-1, -1, 2)], dim=2), depth.mean(2)

    def _project(self, x: Tensor, p: Mapping[str, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """Each point's (column, row), the pixels to a unit of length there (0 behind the eye), and its depth."""
        rows, columns = self._size
        if self._dimension == 2:
            seen, depth = (x - p["centre"][:, None]) * x.new_tensor([1, -1]), x.new_zeros(x.shape[:2])
            scale = (columns / p["width"][:, None]).expand_as(depth)
        else:
            seen = pinhole.combined(x - p["eye"][:, None], pinhole.axes(p["eye"], p["centre"], p["up"]).mT)
            seen, depth, nearest = seen[..., :2], seen[..., 2], _NEAREST * (p["centre"] - p["eye"]).norm(dim=1)[:, None]
            scale = (
                pinhole.focal_length(p["field_of_view"], columns)[:, None] * (depth > nearest) / depth.maximum(nearest)
            )
        return seen * scale[..., None] + x.new_tensor([columns / 2, rows / 2]), scale, depth


def _fixed(value: Any) -> Any:
    """An appearance may have gradients to its simulator, which would go stale in a renderer."""
    return value.detach() if isinstance(value, Tensor) and not isinstance(value, torch.nn.Parameter) else value
