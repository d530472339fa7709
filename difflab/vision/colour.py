"""From the colour space that a picture's file states to sRGB."""

import io
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

Values = NDArray[np.floating[Any]]
Curve = Callable[[Values], Values]  # from a stored value to light, both 1 at white
Chromaticities = tuple[float, ...]  # x and y of white, red, green and blue, as in PNG's cHRM

_D65, _ILLUMINANT_C, _P3 = (0.3127, 0.329), (0.31, 0.316), (0.68, 0.32, 0.265, 0.69, 0.15, 0.06)
_SRGB = (*_D65, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06)
_PRIMARIES: Mapping[int, Chromaticities] = {  # by their code in ITU-T H.273, which cICP and nclx use
    **dict.fromkeys((1, 2), _SRGB),
    4: (*_ILLUMINANT_C, 0.67, 0.33, 0.21, 0.71, 0.14, 0.08),
    5: (*_D65, 0.64, 0.33, 0.29, 0.6, 0.15, 0.06),
    **dict.fromkeys((6, 7), (*_D65, 0.63, 0.34, 0.31, 0.595, 0.155, 0.07)),
    8: (*_ILLUMINANT_C, 0.681, 0.319, 0.243, 0.692, 0.145, 0.049),
    9: (*_D65, 0.708, 0.292, 0.17, 0.797, 0.131, 0.046),
    11: (0.314, 0.351, *_P3),
    12: (*_D65, *_P3),
}
_BRADFORD = (0.8951, 0.2664, -0.1614), (-0.7502, 1.7135, 0.0367), (0.0389, -0.0685, 1.0296)  # XYZ to cone responses
_STRIP = 64  # rows that are converted at once


def _srgb(value: Values) -> Values:
    return np.where(value <= 0.04045, value / 12.92, ((value + 0.055) / 1.055) ** 2.4)


def _pq(value: Values) -> Values:
    """ITU-R BT.2100's perceptual quantiser, with white at 203 of its 10,000 cd/m² (BT.2408)."""
    root = value ** (32 / 2523)
    light: Values = (np.maximum(root - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * root)) ** (8192 / 1305)
    return light * 10_000 / 203


def _hlg(value: Values) -> Values:
    """ITU-R BT.2100's hybrid log-gamma, with white at a value of 0.75 (BT.2408)."""
    scene = np.where(value <= 0.5, value**2 / 3, (np.exp((value - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    return scene / 0.26496256


_CURVES: Mapping[int, Curve] = {  # by their code in H.273
    **dict.fromkeys((1, 2, 6, 7, 11, 12, 13, 14, 15), _srgb),  # viewers show television's curves as sRGB
    4: lambda value: value**2.2,
    5: lambda value: value**2.8,
    8: lambda value: value,
    16: _pq,
    18: _hlg,
}


def in_srgb(colours: Image.Image, info: Mapping[Any, Any], warn: Callable[[str], None]) -> Image.Image:
    """An RGB picture from one of mode RGB, CMYK, L, or F in 0..255. Of PNG's chunks, cICP counts first, gAMA last."""
    if "cicp" in info and (shown := _by_codes(colours, info["cicp"], "cICP chunk", warn)):
        return shown
    if info.get("icc_profile") and (shown := _by_profile(colours, info["icc_profile"], warn)):
        return shown
    if nclx := info.get("nclx_profile"):  # libheif has undone its matrix and its range
        codes = nclx["color_primaries"], nclx["transfer_characteristics"], 0, 1
        return _by_codes(colours, codes, "nclx profile", warn) or _rounded(colours, "RGB")
    if "srgb" in info:
        return _rounded(colours, "RGB")
    gamma, primaries = info.get("gamma", 1 / 2.2), info.get("chromaticity", _SRGB)
    if not 0.1 <= gamma <= 10:
        warn(f"its gAMA chunk, {gamma:g}, is implausible and is ignored")
        gamma = 1 / 2.2
    if not _are_plausible(primaries):
        warn(f"its cHRM chunk, {primaries}, is implausible and is ignored")
        primaries = _SRGB
    is_srgb = abs(2.2 * gamma - 1) < 0.02  # which is how programs write sRGB in that chunk
    return _converted(colours, _srgb if is_srgb else lambda value: value ** (1 / gamma), primaries)


def _by_profile(colours: Image.Image, profile: bytes, warn: Callable[[str], None]) -> Image.Image | None:
    suitable = {"CMYK": ["CMYK"], "RGB": ["RGB"]}.get(colours.mode, ["GRAY", "RGB"])
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        space = source.profile.xcolor_space.strip()
        if space == "GRAY" and colours.mode == "RGB" and colours == colours.convert("L").convert("RGB"):
            suitable = ["GRAY"]  # as from a palette of greys
        if space in suitable:
            stored = _rounded(colours, "L" if space == "GRAY" else space)
            return ImageCms.profileToProfile(stored, source, ImageCms.createProfile("sRGB"), outputMode="RGB")
        warn(f"its colour profile is for {space} and its pixels are {suitable[0]}, so the profile is ignored")
    except (OSError, TypeError, ValueError, ImageCms.PyCMSError) as error:
        warn(f"its colour profile is damaged, and is ignored ({error})")
    return None


def _by_codes(
    colours: Image.Image, codes: tuple[int, ...], name: str, warn: Callable[[str], None]
) -> Image.Image | None:
    """The codes are those of the primaries, the curve, the matrix, and whether the values have their full range."""
    if len(codes) != 4 or codes[0] not in _PRIMARIES or codes[1] not in _CURVES or codes[2]:
        warn(f"its {name} names an unknown colour space, {codes}, and is ignored")
        return None
    primaries, curve, is_full_range = _PRIMARIES[codes[0]], _CURVES[codes[1]], codes[3]
    if curve in (_pq, _hlg):
        warn(f"its {name} says that it is HDR, and what is brighter than white is clipped")
    if is_full_range:
        return _converted(colours, curve, primaries)
    return _converted(colours, lambda value: curve(((255 * value - 16) / 219).clip(0, 1)), primaries)


def _converted(colours: Image.Image, curve: Curve, primaries: Chromaticities) -> Image.Image:
    if curve is _srgb and np.allclose(primaries, _SRGB, atol=1e-3):
        return _rounded(colours, "RGB")
    matrix = np.linalg.solve(_to_cones(_SRGB), _to_cones(primaries))
    stored = np.atleast_3d(np.asarray(colours))
    shown = np.empty((*stored.shape[:2], 3), np.uint8)
    for row in range(0, len(stored), _STRIP):
        light = curve(stored[row : row + _STRIP] / 255)
        light = (light @ matrix.T if light.shape[2] == 3 else light).clip(0, 1)
        value = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
        shown[row : row + _STRIP] = np.rint(255 * value)
    return Image.fromarray(shown)


def _to_cones(primaries: Chromaticities) -> Values:
    """The matrix from linear RGB to cone responses, each relative to that of the space's own white."""
    x, y = np.reshape(primaries, (4, 2)).T
    cones = np.array(_BRADFORD) @ np.array([x, y, 1 - x - y])
    white, columns = cones[:, 0], cones[:, 1:]
    matrix: Values = columns * np.linalg.solve(columns, white) / white[:, None]
    return matrix


def _are_plausible(primaries: Chromaticities) -> bool:
    """Whether white lies inside the triangle of the three, and near the middle of all colours."""
    if len(primaries) != 8 or max(primaries) > 1 or not all(0.2 < value < 0.5 for value in primaries[:2]):
        return False
    x, y = (np.reshape(primaries[2:], (3, 2)) - primaries[:2]).T
    areas = x * np.roll(y, 1) - y * np.roll(x, 1)
    return bool((areas > 0).all() or (areas < 0).all())


def _rounded(colours: Image.Image, mode: str) -> Image.Image:
    if colours.mode == "F":  # Pillow would round down
        colours = Image.fromarray(np.rint(np.asarray(colours)).astype(np.uint8))
    return colours if colours.mode == mode else colours.convert(mode)
