"""The reading of each of MuJoCo's sensors."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from difflab.simulators.articulated.dynamics.rows import LIMIT
from difflab.simulators.articulated.model.topology import UNBOUNDED, is_on
from difflab.simulators.articulated.model.transmission_kinds import INTRICATE, ON_TENDON, is_intricate
from difflab.simulators.articulated.sensing import bodies, entries, frames, nearest, surfaces
from difflab.simulators.articulated.sensing.instrument import Instrument, Need, Reading, entries_of
from difflab.simulators.articulated.sensing.objects import WORLD, Sensor, UnreadableError, frame_of
from difflab.simulators.articulated.sensing.tables import SITE

_REAL, _POSITIVE = 0, 1  # MuJoCo's numbers for the kinds of data that a cutoff clips
_UNCLIPPED = "contact", "geomfromto"
_ANGULAR, _LINEAR = range(3), range(3, 6)


def sensor_reading(instrument: Instrument, number: int) -> Reading:
    m = instrument.m
    kind, cutoff = m.sensor_kinds[number], float(m.sensor_cutoff[number])
    objects = (int(getattr(m, f"sensor_{name}")[number]) for name in ("objtype", "objid", "reftype", "refid"))
    sensor = Sensor(int(m.sensor_dim[number]), cutoff, *objects, m.sensor_intprm[number].tolist())  # type: ignore[call-arg,arg-type]
    if not is_on(m, "sensor"):
        return Reading(sensor.size)
    try:
        if kind not in _READERS:
            raise UnreadableError(f"a {kind} sensor")
        if m.sensor_delay[number] or m.sensor_interval[number].any():
            raise UnreadableError("a sensor's delay or interval")
        reading = _READERS[kind](instrument, sensor)
    except UnreadableError as error:
        raise ValueError(
            f"Sensor {m.names['sensor'][number] or number!r} uses what Articulated does not measure: {error}. "
            "Take it out of the model, or read the others by their names."
        ) from None
    if cutoff > 0 and kind not in _UNCLIPPED and m.sensor_datatype[number] in (_REAL, _POSITIVE):
        return instrument.clipped(reading, -cutoff if m.sensor_datatype[number] == _REAL else UNBOUNDED[0], cutoff)
    return reading


def _of_joint(field: str, addresses: str, instrument: Instrument, s: Sensor) -> Reading:
    return entries_of(field, getattr(instrument.m, addresses)[s.object], s.size)


def _ball_quaternion(instrument: Instrument, s: Sensor) -> Reading:
    return Reading(4, [entries.read_quaternion.bind(first=int(instrument.m.jnt_qposadr[s.object]))])


def _of_actuator(field: str, instrument: Instrument, s: Sensor) -> Reading:
    if field == "rate" and not is_on(instrument.m, "actuation"):
        return Reading(1)
    return entries_of(field, s.object, 1, Need.FORCES)


def _of_tendon(field: str, instrument: Instrument, s: Sensor) -> Reading:
    if is_intricate(instrument.m)[s.object]:
        raise UnreadableError(INTRICATE)
    return entries_of(field, instrument.t["actuators"] + s.object, 1, Need.FORCES)


def _joint_actuation(instrument: Instrument, s: Sensor) -> Reading:
    return Reading(1, [entries.read_actuation.over(1).bind(first=int(instrument.m.jnt_dofadr[s.object]))], Need.FORCES)


def _tendon_actuation(instrument: Instrument, s: Sensor) -> Reading:
    m = instrument.m
    actuators = np.flatnonzero((m.actuator_trntype == ON_TENDON) & (m.actuator_trnid[:, 0] == s.object))
    return Reading(1, [sweep for k in actuators.tolist() for sweep in entries_of("tension", k, 1).stages], Need.FORCES)


def _of_limit(stage: Any, needs: Need, is_tendon: bool, instrument: Instrument, s: Sensor) -> Reading:
    m, t = instrument.m, instrument.t
    source = len(m.eq_type) + is_tendon * len(m.jnt_type) + s.object  # see `topology.ROW_SOURCES`
    rows = np.flatnonzero((t["row_kind"] == LIMIT) & (t["_row_source"] == source)).tolist()
    return Reading(1, [stage.bind(lower=rows[0], upper=rows[-1])], needs) if rows else Reading(1)


def _of_frame(stage: Any, size: int, needs: Need, instrument: Instrument, s: Sensor) -> Reading:
    first, reference = frame_of(instrument.m, s.kind, s.object), frame_of(instrument.m, s.reference_kind, s.reference)
    return Reading(size, [stage.over(1).bind(first=first, reference=reference, along=reference)], Need.FRAMES | needs)


def _axis(axis: int, instrument: Instrument, s: Sensor) -> Reading:
    return instrument.chosen(_of_frame(frames.read_axes, 9, Need.NOTHING, instrument, s), range(axis, 9, 3))


def _relative_velocity(part: range, instrument: Instrument, s: Sensor) -> Reading:
    return instrument.chosen(_of_frame(frames.read_velocity, 6, Need.VELOCITIES, instrument, s), part)


def _world_acceleration(part: range, instrument: Instrument, s: Sensor) -> Reading:
    whole = _of_frame(frames.read_acceleration, 6, Need.ACCELERATIONS, instrument, s._replace(reference=-1))
    return instrument.chosen(whole, part)


def _along_site(sweep: Any, needs: Need, part: range, instrument: Instrument, s: Sensor) -> Reading:
    site = frame_of(instrument.m, SITE, s.object)
    whole = Reading(6, [sweep.bind(first=site, reference=WORLD, along=site)], Need.FRAMES | needs)
    return instrument.chosen(whole, part)


def _magnetometer(instrument: Instrument, s: Sensor) -> Reading:
    field = instrument.new_table(instrument.m.settings["option"]["magnetic"])
    sweep = frames.read_magnetism.bind(first=frame_of(instrument.m, SITE, s.object), magnetic=field)
    return Reading(3, [sweep], Need.FRAMES)


def _of_subtree(stage: Any, instrument: Instrument, s: Sensor) -> Reading:
    return Reading(3, [stage.over(1).bind(first=s.object)], Need.SUBTREES)


def _of_whole(stage: Any, needs: Need, instrument: Instrument, s: Sensor) -> Reading:
    return Reading(1, [stage.over()], needs)


def _kinetic_energy(instrument: Instrument, s: Sensor) -> Reading:
    of_tendons = bodies.add_tendon_energy.over(instrument.builder.count("armature_dofs"))
    return Reading(1, [bodies.add_kinetic_energy.over(), of_tendons], Need.VELOCITIES)


_of = functools.partial
_LIMITS = {
    "pos": (entries.read_limit_distance, Need.LIMITS),
    "vel": (entries.read_limit_rate, Need.LIMITS),
    "frc": (entries.read_limit_force, Need.ACCELERATIONS),
}
_READERS: dict[str, Callable[[Instrument, Sensor], Reading]] = {
    "touch": surfaces.touch_reading,
    "accelerometer": _of(_along_site, frames.read_acceleration.over(1), Need.ACCELERATIONS, _LINEAR),
    "velocimeter": _of(_along_site, frames.read_velocity.over(1), Need.VELOCITIES, _LINEAR),
    "gyro": _of(_along_site, frames.read_velocity.over(1), Need.VELOCITIES, _ANGULAR),
    "force": _of(_along_site, bodies.read_support, Need.SUPPORTS, _LINEAR),
    "torque": _of(_along_site, bodies.read_support, Need.SUPPORTS, _ANGULAR),
    "magnetometer": _magnetometer,
    "rangefinder": surfaces.rangefinder_reading,
    "jointpos": _of(_of_joint, "qpos", "jnt_qposadr"),
    "jointvel": _of(_of_joint, "qvel", "jnt_dofadr"),
    "tendonpos": _of(_of_tendon, "length"),
    "tendonvel": _of(_of_tendon, "rate"),
    "actuatorpos": _of(_of_actuator, "length"),
    "actuatorvel": _of(_of_actuator, "rate"),
    "actuatorfrc": _of(_of_actuator, "tension"),
    "jointactfrc": _joint_actuation,
    "tendonactfrc": _tendon_actuation,
    "ballquat": _ball_quaternion,
    "ballangvel": _of(_of_joint, "qvel", "jnt_dofadr"),
    **{f"jointlimit{name}": _of(_of_limit, *own, False) for name, own in _LIMITS.items()},
    **{f"tendonlimit{name}": _of(_of_limit, *own, True) for name, own in _LIMITS.items()},
    "framepos": _of(_of_frame, frames.read_place, 3, Need.NOTHING),
    "framequat": _of(_of_frame, frames.read_turn, 4, Need.NOTHING),
    **{f"frame{name}axis": _of(_axis, axis) for axis, name in enumerate("xyz")},
    "framelinvel": _of(_relative_velocity, _LINEAR),
    "frameangvel": _of(_relative_velocity, _ANGULAR),
    "framelinacc": _of(_world_acceleration, _LINEAR),
    "frameangacc": _of(_world_acceleration, _ANGULAR),
    "subtreecom": _of(_of_subtree, bodies.read_subtree_centre),
    "subtreelinvel": _of(_of_subtree, bodies.read_subtree_velocity),
    "subtreeangmom": _of(_of_subtree, bodies.read_subtree_angular_momentum),
    "insidesite": surfaces.inside_site_reading,
    "geomdist": _of(surfaces.nearest_reading, nearest.DISTANCE),
    "geomnormal": _of(surfaces.nearest_reading, nearest.NORMAL),
    "geomfromto": _of(surfaces.nearest_reading, nearest.SEGMENT),
    "contact": surfaces.contact_reading,
    "tactile": surfaces.tactile_reading,
    "e_potential": _of(_of_whole, bodies.add_potential_energy, Need.FORCES),
    "e_kinetic": _kinetic_energy,
    "clock": _of(_of_whole, entries.read_time, Need.NOTHING),
    "user": lambda _, s: Reading(s.size),  # zeros, as in MuJoCo without a callback
}
