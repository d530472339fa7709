"""The reading of each of MuJoCo's sensors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import difflab as dl
from difflab.simulators.articulated.dynamics.rows import LIMIT
from difflab.simulators.articulated.model.loading import HEIGHT_FIELD, MESH, Model
from difflab.simulators.articulated.model.topology import UNBOUNDED, is_on
from difflab.simulators.articulated.model.transmission_kinds import INTRICATE, ON_TENDON, is_intricate
from difflab.simulators.articulated.sensing import bodies, contacts, entries, frames, rays, tables, taxels
from difflab.simulators.articulated.sensing.instrument import Instrument, Need, Reading
from difflab.simulators.articulated.sensing.tables import BODY, CAMERA, GEOM, SITE, XBODY, frames_of

_REAL, _POSITIVE = 0, 1  # MuJoCo's numbers for the kinds of data that a cutoff clips
_UNCLIPPED = "contact", "geomfromto"
_ANGULAR, _LINEAR = range(3), range(3, 6)
_WORLD = 0  # its frame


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


def entries_of(field: str, first: int, count: int, needs: Need = Need.NOTHING) -> Reading:
    return Reading(count, [entries.read_entry.over(count).bind(field=field, first=int(first))], needs)


def _frame(m: Model, kind: int, number: int) -> int:
    if number < 0:
        return _WORLD
    if kind == CAMERA and m.cam_mode[number]:
        raise UnreadableError("a camera that tracks or aims at a body")
    return frames_of(m, kind)[number]


def _zone(m: Model, site: int) -> int:
    if m.site_type[site] == MESH:
        raise UnreadableError("a site that is a mesh")
    return _frame(m, SITE, site)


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
    first, reference = _frame(instrument.m, s.kind, s.object), _frame(instrument.m, s.reference_kind, s.reference)
    return Reading(size, [stage.over(1).bind(first=first, reference=reference, along=reference)], Need.FRAMES | needs)


def _axis(axis: int, instrument: Instrument, s: Sensor) -> Reading:
    return instrument.chosen(_of_frame(frames.read_axes, 9, Need.NOTHING, instrument, s), range(axis, 9, 3))


def _relative_velocity(part: range, instrument: Instrument, s: Sensor) -> Reading:
    return instrument.chosen(_of_frame(frames.read_velocity, 6, Need.VELOCITIES, instrument, s), part)


def _world_acceleration(part: range, instrument: Instrument, s: Sensor) -> Reading:
    whole = _of_frame(frames.read_acceleration, 6, Need.ACCELERATIONS, instrument, s._replace(reference=-1))
    return instrument.chosen(whole, part)


def _along_site(sweep: Any, needs: Need, part: range, instrument: Instrument, s: Sensor) -> Reading:
    site = _frame(instrument.m, SITE, s.object)
    whole = Reading(6, [sweep.bind(first=site, reference=_WORLD, along=site)], Need.FRAMES | needs)
    return instrument.chosen(whole, part)


def _magnetometer(instrument: Instrument, s: Sensor) -> Reading:
    field = instrument.new_table(instrument.m.settings["option"]["magnetic"])
    sweep = frames.read_magnetism.bind(first=_frame(instrument.m, SITE, s.object), magnetic=field)
    return Reading(3, [sweep], Need.FRAMES)


def _of_subtree(stage: Any, instrument: Instrument, s: Sensor) -> Reading:
    return Reading(3, [stage.over(1).bind(first=s.object)], Need.SUBTREES)


def _of_whole(stage: Any, needs: Need, instrument: Instrument, s: Sensor) -> Reading:
    return Reading(1, [stage.over()], needs)


def _asked_places(sizes: Sequence[int], bits: int) -> list[int]:
    """Of the numbers of those fields whose bits are set."""
    return [k for k, field in enumerate(np.repeat(np.arange(len(sizes)), sizes).tolist()) if bits >> field & 1]


def _rangefinder(instrument: Instrument, s: Sensor) -> Reading:
    m = instrument.m
    if s.kind != SITE:
        raise UnreadableError("a rangefinder on a camera")
    if "triangle" not in instrument.tables:
        kinds = m.geom_type[tables.ray_targets(m)]
        if ((kinds == HEIGHT_FIELD) | (kinds > MESH)).any():
            raise UnreadableError("a ray in a scene with a height field or an sdf")
        instrument.tables |= tables.ray_tables(m)
    names = {"first": _frame(m, SITE, s.object), "hit": instrument.new_field(dl.integers(2))}
    whole = Reading(sum(rays.FIELD_SIZES), [rays.read_ray.bind(**names)], Need.FRAMES, [rays.cast_ray.bind(**names)])
    return instrument.chosen(whole, _asked_places(rays.FIELD_SIZES, s.options[0]))


def _inside_site(instrument: Instrument, s: Sensor) -> Reading:
    m, field = instrument.m, instrument.new_field(dl.integers(1))
    if s.options[0]:
        raise UnreadableError('enclosed="true"')
    if s.kind == BODY and s.object and not m.body_mass[s.object] and m.body_subtreemass[s.object]:
        raise UnreadableError('a body with no mass of its own (or use objtype="xbody")')
    find = rays.find_if_inside.bind(first=_frame(m, s.kind, s.object), zone=_zone(m, s.reference), is_inside=field)
    return entries_of(field, 0, 1, Need.FRAMES)._replace(preparation=[find])


def _touch(instrument: Instrument, s: Sensor) -> Reading:
    sign = instrument.new_field(dl.integers(instrument.builder.room))
    match = contacts.match_touches.bind(zone=_zone(instrument.m, s.object), sign=sign)
    read = instrument.over_blocks(contacts.read_touch).bind(sign=sign)
    return Reading(1, [read], Need.FRAMES | Need.WRENCHES, [match])


def _geoms_of(m: Model, kind: int, number: int) -> Any:
    """For each geom, whether it may be on one side of a contact sensor."""
    if kind == GEOM:
        return np.arange(len(m.geom_type)) == number
    if kind in (BODY, XBODY):
        return m.geom_bodyid == number if kind == BODY else tables.in_subtree(m, number)[m.geom_bodyid]
    return np.ones(len(m.geom_type), bool)


def _refuse_gaps(instrument: Instrument, first: Any, second: Any) -> None:
    """Within a gap, MuJoCo has contacts without force, which the stages do not look for."""
    m, both, explicit = instrument.m, instrument.t["_pair_both"], instrument.t["_pair_explicit"]
    gaps = np.where(explicit < 0, m.geom_gap[both].sum(1), np.append(m.pair_gap, 0)[explicit])
    if gaps[(first[both] & second[both[:, ::-1]]).any(1)].any():
        raise UnreadableError("the contacts of geoms with a gap")


def _contact(instrument: Instrument, s: Sensor) -> Reading:
    m, t, (bits, reduce, *_) = instrument.m, instrument.t, s.options
    first, second = _geoms_of(m, s.kind, s.object), _geoms_of(m, s.reference_kind, s.reference)
    _refuse_gaps(instrument, first, second)
    places, width = _asked_places(contacts.FIELD_SIZES, bits), sum(contacts.FIELD_SIZES)
    slots, sides = s.size // len(places), (contacts.ON_FIRST * first + contacts.ON_SECOND * second)[t["_geoms"]]
    names = {
        "sign": instrument.new_field(dl.integers(instrument.builder.room)),
        "found": instrument.new_field(dl.integers()),
    }
    zone = _zone(m, s.object) if s.kind == SITE else _WORLD
    match = contacts.match_contacts.bind(**names, geom_sides=instrument.new_table(sides), zone=zone)
    if reduce == contacts.NET:
        names["weighted"] = instrument.new_field(4)
        prepare, read = map(instrument.over_blocks, (contacts.centre_contacts, contacts.read_net_contact))
    else:
        names["ranked"] = instrument.new_field(dl.integers(slots))
        prepare, read = contacts.rank_contacts.bind(reduce=reduce), contacts.read_contact.over(slots)
    has_forces = bool(bits & contacts.FORCE_FIELDS) or reduce in (contacts.BY_FORCE, contacts.NET)
    needs = Need.FRAMES | (Need.WRENCHES if has_forces else Need.CONTACTS)
    whole = Reading(slots * width, [read.bind(**names)], needs, [match, prepare.bind(**names)])
    return instrument.chosen(whole, (slot * width + place for slot in range(slots) for place in places))


def _tactile(instrument: Instrument, s: Sensor) -> Reading:
    m, geoms = instrument.m, instrument.t["_geoms"]
    welds = m.body_weldid[m.geom_bodyid]
    if (m.mesh_octadr[m.geom_dataid[geoms[m.geom_type[geoms] == MESH]]] >= 0).any():
        raise UnreadableError("a tactile sensor in a scene with a mesh's octree")
    _refuse_gaps(instrument, welds == welds[s.reference], welds != welds[s.reference])
    marks = instrument.new_field(dl.integers(len(geoms)))
    mark = taxels.mark_touching.bind(
        is_touching=marks, is_welded=instrument.new_table(welds[geoms] == welds[s.reference])
    )
    table = tables.taxels_of(m, s.object)
    names = {"first": _frame(m, GEOM, s.reference), "first_geom": frames_of(m, GEOM).start, "is_touching": marks}
    read = taxels.read_taxel.over(len(table)).bind(**names, taxel=instrument.new_table(table))
    return Reading(s.size, [read], Need.FRAMES | Need.CONTACTS, [mark])


_of = functools.partial
_LIMITS = {
    "pos": (entries.read_limit_distance, Need.LIMITS),
    "vel": (entries.read_limit_rate, Need.LIMITS),
    "frc": (entries.read_limit_force, Need.ACCELERATIONS),
}
_READERS: dict[str, Callable[[Instrument, Sensor], Reading]] = {
    "touch": _touch,
    "accelerometer": _of(_along_site, frames.read_acceleration.over(1), Need.ACCELERATIONS, _LINEAR),
    "velocimeter": _of(_along_site, frames.read_velocity.over(1), Need.VELOCITIES, _LINEAR),
    "gyro": _of(_along_site, frames.read_velocity.over(1), Need.VELOCITIES, _ANGULAR),
    "force": _of(_along_site, bodies.read_support, Need.SUPPORTS, _LINEAR),
    "torque": _of(_along_site, bodies.read_support, Need.SUPPORTS, _ANGULAR),
    "magnetometer": _magnetometer,
    "rangefinder": _rangefinder,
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
    "insidesite": _inside_site,
    "contact": _contact,
    "tactile": _tactile,
    "e_potential": _of(_of_whole, bodies.add_potential_energy, Need.FORCES),
    "e_kinetic": _of(_of_whole, bodies.add_kinetic_energy, Need.VELOCITIES),
    "clock": _of(_of_whole, entries.read_time, Need.NOTHING),
    "user": lambda _, s: Reading(s.size),  # zeros, as in MuJoCo without a callback
}
