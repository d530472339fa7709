"""From the colour space that a picture's file states to sRGB, through Pillow for a profile and ffmpeg for a code."""

import io
import subprocess
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

from difflab.vision.decoding import Warn

_SRGB = (0.3127, 0.329, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06)  # as a cHRM chunk gives it
# The codes of ITU-T H.273, which cICP and nclx use:
_BT709, _UNSPECIFIED, _LINEAR, _SRGB_CURVE, _PQ, _HLG = 1, 2, 8, 13, 16, 18
_SHOWN_AS_SRGB = 1, 2, 6, 7, 11, 12, 14, 15  # television's curves
_WHITE = 203  # cd/m², in HDR (ITU-R BT.2408)


def in_srgb(colours: Image.Image, info: Mapping[Any, Any], warn: Warn) -> Image.Image:
    """An RGB picture from one of mode RGB, CMYK, L, or F in 0..255. Of PNG's chunks, cICP counts first, gAMA last."""
    if "cICP" in info and (shown := _by_codes(colours, info["cICP"], "cICP chunk", warn)):
        return shown
    if info.get("icc_profile", b"") != b"" and (shown := _by_profile(colours, info["icc_profile"], warn)):
        return shown
    if nclx := info.get("nclx_profile"):  # its decoder has undone its matrix and its range
        codes = nclx["color_primaries"], nclx["transfer_characteristics"], 0, 1
        return _by_codes(colours, codes, "nclx profile", warn) or _rounded(colours, "RGB")
    if "srgb" in info:
        return _rounded(colours, "RGB")
    if isinstance(primaries := info.get("chromaticity"), tuple) and not np.allclose(primaries[:8], _SRGB, atol=1e-3):
        warn("its cHRM chunk states other primaries than sRGB's, which Pillow cannot apply. Save it with a profile")
    gamma = info.get("gamma")
    if not isinstance(gamma, float) or abs(2.2 * gamma - 1) < 0.02:  # which is how programs write sRGB in that chunk
        return _rounded(colours, "RGB")
    if not 0.1 <= gamma <= 10:
        warn(f"its gAMA chunk, {gamma:g}, is implausible and is ignored")
        return _rounded(colours, "RGB")
    return _by_codes(colours, (_BT709, _LINEAR, 0, 1), "gAMA chunk", warn, 1 / gamma) or _rounded(colours, "RGB")


def _by_profile(colours: Image.Image, profile: bytes | None, warn: Warn) -> Image.Image | None:
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile or b""))
        space = source.profile.xcolor_space.strip()
        is_grey = colours.mode in ("L", "F") or (space == "GRAY" and colours == colours.convert("L").convert("RGB"))
        if space == colours.mode or (is_grey and space in ("GRAY", "RGB")):
            stored = _rounded(colours, "L" if space == "GRAY" else space)
            return ImageCms.profileToProfile(stored, source, ImageCms.createProfile("sRGB"), outputMode="RGB")
        pixels = "GRAY" if is_grey else colours.mode
        warn(f"its colour profile is for {space} and its pixels are {pixels}, so the profile is ignored")
    except (OSError, TypeError, ValueError, ImageCms.PyCMSError) as error:
        warn(f"its colour profile is damaged, and is ignored ({error})")
    return None


def _by_codes(
    colours: Image.Image, codes: Sequence[int], name: str, warn: Warn, power: float = 1
) -> Image.Image | None:
    """The codes are those of the primaries, the curve, the matrix, and whether the values have their full range."""
    import imageio_ffmpeg

    if len(codes) == 4 and not codes[2]:
        primaries = _BT709 if codes[0] == _UNSPECIFIED else codes[0]
        curve = _SRGB_CURVE if codes[1] in _SHOWN_AS_SRGB else codes[1]
        if (primaries, curve, codes[3]) == (_BT709, _SRGB_CURVE, 1):
            return _rounded(colours, "RGB")
        levels: NDArray[Any] = np.atleast_3d(np.asarray(colours, np.float32))
        levels = levels / 255 if codes[3] else ((levels - 16) / 219).clip(0, 1)
        levels = (_scene_light(levels) if curve == _HLG else levels**power).astype("<f4")
        remaining_curve = _LINEAR if curve == _HLG else curve
        conversion = f"zscale=pin={primaries}:tin={remaining_curve}:npl={_WHITE}:p={_BT709}:t={_SRGB_CURVE}:agamma=0"
        command = [imageio_ffmpeg.get_ffmpeg_exe(), "-v", "error", "-f", "rawvideo", "-pix_fmt", "gbrpf32le"]
        command += ["-s", f"{colours.width}x{colours.height}", "-i", "-", "-f", "rawvideo", "-pix_fmt", "rgb24"]
        command += ["-vf", f"{conversion},format=gbrp", "-"]
        planes = np.broadcast_to(levels, (*levels.shape[:2], 3)).transpose(2, 0, 1)[[1, 2, 0]]
        ffmpeg = subprocess.run(command, input=planes.tobytes(), capture_output=True, check=False)
        if not ffmpeg.returncode:
            if curve in (_PQ, _HLG):
                warn(f"its {name} says that it is HDR, and what is brighter than white is clipped")
            return Image.frombytes("RGB", colours.size, ffmpeg.stdout)
    warn(f"its {name} names a colour space that ffmpeg cannot convert, {codes}, and is ignored")
    return None


def _scene_light(signal: NDArray[Any]) -> NDArray[Any]:
    """From BT.2100's hybrid log-gamma, with white at 0.75. ffmpeg would add the contrast of a bright HDR display."""
    light = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    return np.asarray(light / 0.26496256)


def _rounded(colours: Image.Image, mode: str) -> Image.Image:
    """Pillow rounds floats down."""
    return (colours.point(lambda level: level + 0.5) if colours.mode == "F" else colours).convert(mode)
