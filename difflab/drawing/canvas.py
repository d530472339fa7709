"""Flat shapes in a simulator's own coordinates, with y up and smooth edges."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw

from difflab.drawing.panels import font

Colour = tuple[int, int, int]
PAPER, INK, GREY, EARTH = (250, 250, 248), (40, 44, 52), (150, 154, 160), (222, 216, 204)
BLUE, RED, GOLD, GREEN = (40, 110, 220), (220, 60, 50), (240, 180, 40), (50, 160, 100)
_FINE = 2  # samples a pixel, each way


def mixed(one: Colour, other: Colour, share: float) -> Colour:
    red, green, blue = (round(a + share * (b - a)) for a, b in zip(one, other, strict=True))
    return red, green, blue


def signed(value: float, neutral: Colour = GREY) -> Colour:
    """Blue at -1, red at 1."""
    return mixed(neutral, RED if value > 0 else BLUE, min(abs(value), 1))


class Canvas:
    """A picture of `size` pixels that shows `width` units of length about `centre`."""

    def __init__(self, size: tuple[int, int], centre: ArrayLike, width: float) -> None:
        self._image = Image.new("RGB", (_FINE * size[0], _FINE * size[1]), PAPER)
        self._draw, self._scale = ImageDraw.Draw(self._image, "RGBA"), _FINE * size[0] / width
        self.pixel = width / size[0]
        self.low, self.high = (np.asarray(centre) + side * self.pixel * np.array(size) / 2 for side in (-1, 1))
        self.strength = 1.0  # lower it to draw faintly

    def line(self, points: ArrayLike, colour: Colour, pixels: float = 2) -> None:
        self._draw.line(self._places(points), self._faded(colour), round(_FINE * pixels), joint="curve")

    def polygon(self, corners: ArrayLike, colour: Colour, outline: Colour | None = None, opacity: float = 1) -> None:
        self._draw.polygon(self._places(corners), (*self._faded(colour), round(255 * opacity)))
        if outline:
            self.line(np.concatenate([corners, np.asarray(corners)[:1]]), outline, 1.5)

    def disc(self, centre: ArrayLike, radius: float, colour: Colour | None, outline: Colour | None = None) -> None:
        corners = self._places(np.asarray(centre) + radius * np.array([[-1, 1], [1, -1]]))
        self._draw.ellipse(corners, colour and self._faded(colour), outline and self._faded(outline), _FINE + 1)

    def discs(self, centres: ArrayLike, radius: float, colours: ArrayLike) -> None:
        for place, colour in zip(self._places(centres), np.asarray(colours).tolist(), strict=True):
            self._draw.circle(place, radius * self._scale, tuple(colour))

    def text(self, at: ArrayLike, words: str, colour: Colour = INK) -> None:
        self._draw.text(self._places([at])[0], words, colour, font(12 * _FINE), anchor="mm")

    def picture(self) -> Image.Image:
        return self._image.reduce(_FINE)

    def _faded(self, colour: Colour) -> Colour:
        return mixed(PAPER, colour, self.strength)

    def _places(self, points: ArrayLike | Sequence[ArrayLike]) -> list[Any]:
        places = (np.asarray(points) - (self.low[0], self.high[1])) * (self._scale, -self._scale)
        return list(map(tuple, places.clip(-1e5, 1e5).tolist()))  # Pillow's integers overflow far outside
