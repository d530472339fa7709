"""A sensor as its model describes it, and the frames of the objects that it names."""

from collections.abc import Sequence
from typing import NamedTuple

from difflab.simulators.articulated.model.loading import MESH, Model
from difflab.simulators.articulated.sensing.tables import CAMERA, SITE, frames_of

WORLD = 0  # its frame


class UnreadableError(Exception):
    """Names what a sensor has that no stage reads."""


class Sensor(NamedTuple):
    size: int
    cutoff: float
    kind: int  # of its object
    object: int
    reference_kind: int
    reference: int  # -1 if it has none
    options: Sequence[int]


def frame_of(m: Model, kind: int, number: int) -> int:
    if number < 0:
        return WORLD
    if kind == CAMERA and m.cam_mode[number]:
        raise UnreadableError("a camera that tracks or aims at a body")
    return frames_of(m, kind)[number]


def zone_of(m: Model, site: int) -> int:
    if m.site_type[site] == MESH:
        raise UnreadableError("a site that is a mesh")
    return frame_of(m, SITE, site)
