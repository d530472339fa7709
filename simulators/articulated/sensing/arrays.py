"""The reading of each array that `measure` gives. Most have the names and the shapes of those in MuJoCo's data."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from difflab.simulators.articulated.model.topology import is_on
from difflab.simulators.articulated.model.transmission_kinds import INTRICATE, is_intricate
from difflab.simulators.articulated.sensing import bodies, contacts, entries, frames
from difflab.simulators.articulated.sensing.instrument import Instrument, Need, Reading, entries_of
from difflab.simulators.articulated.sensing.tables import BODY, GEOM, SITE, XBODY, frames_of


class Array(NamedTuple):
    width: int | None  # of each object's row, if it has more than a number
    reading: Callable[[Instrument], Reading]


def _of_frames(kind: int, stage: Any, width: int, needs: Need = Need.NOTHING) -> Array:
    def reading(instrument: Instrument) -> Reading:
        own = frames_of(instrument.m, kind)
        sweep = stage.over(len(own)).bind(first=own.start, reference=0, along=0)
        return Reading(len(own) * width, [sweep], Need.FRAMES | needs)

    return Array(width, reading)


def _of_bodies(stage: Any, width: int, needs: Need) -> Array:
    def reading(instrument: Instrument) -> Reading:
        count = instrument.builder.bodies
        return Reading(count * width, [stage.over(count).bind(first=0)], needs)

    return Array(width, reading)


def _of_dofs(field: str, needs: Need) -> Array:
    return Array(None, lambda instrument: entries_of(field, 0, instrument.builder.dofs, needs))


def _of_actuators(field: str, instrument: Instrument) -> Reading:
    count = int(instrument.t["actuators"])
    if field == "rate" and not is_on(instrument.m, "actuation"):
        return Reading(count)
    return entries_of(field, 0, count, Need.FORCES)


def _of_tendons(field: str, instrument: Instrument) -> Reading:
    if is_intricate(instrument.m).any():
        raise ValueError(f"Articulated does not measure {INTRICATE}. Take it out, or read the others by sensors.")
    return entries_of(field, instrument.t["actuators"], len(instrument.m.tendon_adr), Need.FORCES)


def _actuation(instrument: Instrument) -> Reading:
    dofs = instrument.builder.dofs
    return Reading(dofs, [entries.read_actuation.over(dofs).bind(first=0)], Need.FORCES)


def _geom_forces(instrument: Instrument) -> Reading:
    return Reading(3 * len(instrument.m.geom_type), [instrument.over_blocks(contacts.read_geom_forces)], Need.WRENCHES)


_PREFIXES = {"x": XBODY, "xi": BODY, "geom_x": GEOM, "site_x": SITE}
ARRAYS = {
    "qpos": Array(None, lambda instrument: entries_of("qpos", 0, len(instrument.m.qpos0))),
    "qvel": _of_dofs("qvel", Need.NOTHING),
    "act": Array(None, lambda instrument: entries_of("act", 0, instrument.builder.activations)),
    "qacc": _of_dofs("qacc", Need.ACCELERATIONS),
    **{f"{prefix}pos": _of_frames(kind, frames.read_place, 3) for prefix, kind in _PREFIXES.items()},
    **{f"{prefix}quat": _of_frames(kind, frames.read_turn, 4) for prefix, kind in _PREFIXES.items()},
    **{f"{prefix}mat": _of_frames(kind, frames.read_axes, 9) for prefix, kind in _PREFIXES.items()},
    **{
        f"{prefix}vel": _of_frames(kind, frames.read_velocity, 6, Need.VELOCITIES) for prefix, kind in _PREFIXES.items()
    },
    "subtree_com": _of_bodies(bodies.read_subtree_centre, 3, Need.SUBTREES),
    "subtree_linvel": _of_bodies(bodies.read_subtree_velocity, 3, Need.SUBTREES),
    "subtree_angmom": _of_bodies(bodies.read_subtree_angular_momentum, 3, Need.SUBTREES),
    "cvel": _of_bodies(bodies.read_central_velocity, 6, Need.SUBTREES),
    "cfrc_ext": _of_bodies(bodies.read_central_load, 6, Need.SUBTREES | Need.LOADS),
    "geom_force": Array(3, _geom_forces),
    "ten_length": Array(None, functools.partial(_of_tendons, "length")),
    "ten_velocity": Array(None, functools.partial(_of_tendons, "rate")),
    "actuator_length": Array(None, functools.partial(_of_actuators, "length")),
    "actuator_velocity": Array(None, functools.partial(_of_actuators, "rate")),
    "actuator_force": Array(None, functools.partial(_of_actuators, "tension")),
    "qfrc_actuator": Array(None, _actuation),
}
BODY_POSES = _of_bodies(frames.read_body_pose, 7, Need.PLACES)
