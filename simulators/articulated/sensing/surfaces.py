"""The readings of those sensors that depend on shapes: rays, zones, contacts and distances."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import difflab as dl
from difflab.simulators.articulated.model.loading import HEIGHT_FIELD, MESH, Model
from difflab.simulators.articulated.sensing import contacts, nearest, rays, tables, targets, taxels
from difflab.simulators.articulated.sensing.instrument import Instrument, Need, Reading, entries_of
from difflab.simulators.articulated.sensing.objects import WORLD, Sensor, UnreadableError, frame_of, zone_of
from difflab.simulators.articulated.sensing.tables import BODY, GEOM, SITE, XBODY, frames_of


def _asked_places(sizes: Sequence[int], bits: int) -> list[int]:
    """Of the numbers of those fields whose bits are set."""
    return [k for k, field in enumerate(np.repeat(np.arange(len(sizes)), sizes).tolist()) if bits >> field & 1]


def rangefinder_reading(instrument: Instrument, s: Sensor) -> Reading:
    m = instrument.m
    if s.kind != SITE:
        raise UnreadableError("a rangefinder on a camera")
    if "triangle" not in instrument.tables:
        if (m.geom_type[targets.visible_geoms(m)] > MESH).any():
            raise UnreadableError("a ray in a scene with an sdf")
        instrument.tables |= targets.ray_tables(m)
    names = {"first": frame_of(m, SITE, s.object), "hit": instrument.new_field(dl.integers(2))}
    whole = Reading(sum(rays.FIELD_SIZES), [rays.read_ray.bind(**names)], Need.FRAMES, [rays.cast_ray.bind(**names)])
    return instrument.chosen(whole, _asked_places(rays.FIELD_SIZES, s.options[0]))


def inside_site_reading(instrument: Instrument, s: Sensor) -> Reading:
    m, field = instrument.m, instrument.new_field(dl.integers(1))
    if s.options[0]:
        raise UnreadableError('enclosed="true"')
    if s.kind == BODY and s.object and not m.body_mass[s.object] and m.body_subtreemass[s.object]:
        raise UnreadableError('a body with no mass of its own (or use objtype="xbody")')
    find = rays.find_if_inside.bind(first=frame_of(m, s.kind, s.object), zone=zone_of(m, s.reference), is_inside=field)
    return entries_of(field, 0, 1, Need.FRAMES)._replace(preparation=[find])


def touch_reading(instrument: Instrument, s: Sensor) -> Reading:
    sign = instrument.new_field(dl.integers(instrument.builder.room))
    match = contacts.match_touches.bind(zone=zone_of(instrument.m, s.object), sign=sign)
    read = instrument.over_blocks(contacts.read_touch).bind(sign=sign)
    return Reading(1, [read], Need.FRAMES | Need.WRENCHES, [match])


def _geoms_of(m: Model, kind: int, number: int) -> Any:
    """For each geom, whether it may be on one side of a contact sensor."""
    if kind == GEOM:
        return np.arange(len(m.geom_type)) == number
    if kind in (BODY, XBODY):
        return m.geom_bodyid == number if kind == BODY else tables.in_subtree(m, number)[m.geom_bodyid]
    return np.ones(len(m.geom_type), bool)


def contact_reading(instrument: Instrument, s: Sensor) -> Reading:
    m, t, (bits, reduce, *_) = instrument.m, instrument.t, s.options
    first, second = _geoms_of(m, s.kind, s.object), _geoms_of(m, s.reference_kind, s.reference)
    explicit = np.stack([m.pair_geom1, m.pair_geom2])
    is_rigid = np.equal(*m.body_weldid[m.geom_bodyid[explicit]])  # such a contact has no force, and is not looked for
    if (is_rigid & (first[explicit] & second[explicit[::-1]]).any(0)).any():
        raise UnreadableError("the contacts of a <pair> whose geoms cannot move against each other")
    places, width = _asked_places(contacts.FIELD_SIZES, bits), sum(contacts.FIELD_SIZES)
    slots, sides = s.size // len(places), (contacts.ON_FIRST * first + contacts.ON_SECOND * second)[t["_geoms"]]
    names = {
        "sign": instrument.new_field(dl.integers(instrument.builder.room)),
        "found": instrument.new_field(dl.integers()),
    }
    zone = zone_of(m, s.object) if s.kind == SITE else WORLD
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


def tactile_reading(instrument: Instrument, s: Sensor) -> Reading:
    m, geoms = instrument.m, instrument.t["_geoms"]
    welds = m.body_weldid[m.geom_bodyid]
    if (m.mesh_octadr[m.geom_dataid[geoms[m.geom_type[geoms] == MESH]]] >= 0).any():
        raise UnreadableError("a tactile sensor in a scene with a mesh's octree")
    marks = instrument.new_field(dl.integers(len(geoms)))
    mark = taxels.mark_touching.bind(
        is_touching=marks, is_welded=instrument.new_table(welds[geoms] == welds[s.reference])
    )
    table = tables.taxels_of(m, s.object)
    names = {"first": frame_of(m, GEOM, s.reference), "first_geom": frames_of(m, GEOM).start, "is_touching": marks}
    read = taxels.read_taxel.over(len(table)).bind(**names, taxel=instrument.new_table(table))
    return Reading(s.size, [read], Need.FRAMES | Need.CONTACTS, [mark])


def _shapes_of(m: Model, kind: int, number: int) -> list[int]:
    """Their frames."""
    if kind == SITE:
        return [zone_of(m, number)]
    geoms = np.flatnonzero(_geoms_of(m, kind, number))
    if ((m.geom_type[geoms] == HEIGHT_FIELD) | (m.geom_type[geoms] > MESH)).any():
        raise UnreadableError("the distance to a height field or an sdf")
    if not m.mesh_polynum[m.geom_dataid[geoms[m.geom_type[geoms] == MESH]]].all():
        raise UnreadableError("the distance to a mesh that has no hull, as it never collides")
    return [frames_of(m, GEOM)[geom] for geom in geoms]


def nearest_reading(part: range, instrument: Instrument, s: Sensor) -> Reading:
    """A `part` of what `nearest.read_nearest` gives."""
    m, pairs = instrument.m, instrument.pairs
    bounds = pairs.add(_shapes_of(m, s.kind, s.object), _shapes_of(m, s.reference_kind, s.reference), s.cutoff)
    if bounds["first"] == bounds["last"]:
        raise UnreadableError("the distance between two planes")
    names = {"chosen": instrument.new_field(dl.integers()), "cutoff": instrument.new_table(s.cutoff)}
    choose, read = (
        pairs.bound(nearest.choose_nearest.bind(**names, **bounds)),
        pairs.bound(nearest.read_nearest.bind(**names)),
    )
    return instrument.chosen(Reading(nearest.SEGMENT.stop, [read], Need.DISTANCES, [choose]), part)
