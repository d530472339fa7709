"""The stages that list a robot's contacts and locate them, and their fields."""

from typing import Any

import numpy as np

import difflab as dl
from difflab.simulators.articulated.collision import (
    boxes,
    capsule_on_box,
    convex,
    culling,
    faces,
    features,
    height_fields,
    mesh_on_plane,
    primitives,
)
from difflab.simulators.articulated.model import geoms
from difflab.simulators.articulated.model.loading import BOX, CAPSULE, CYLINDER, MESH, Model
from difflab.simulators.articulated.model.topology import Tables, is_on
from difflab.simulators.articulated.phases import Names, Shapes, Stages, one_by_one

_COLLIDERS = {
    geoms.ON_PLANE: primitives.meet_plane,
    geoms.CYLINDER_ON_PLANE: primitives.stand_cylinder,
    geoms.MESH_ON_PLANE: mesh_on_plane.stand_mesh,
    geoms.ON_HEIGHT_FIELD: height_fields.meet_height_field,
    geoms.CAPSULES: primitives.meet_capsule,
}


def _neighbours(names: Names) -> str:
    return names.get("geom_xpos", "geom_xpos") + "_neighbours"


class ContactSearch:
    """The geoms are placed and bounded once. Several lists may then be made of them, each with its own margins."""

    def __init__(self, m: Model, t: Tables) -> None:
        self._t, self._colliders = t, t["_collider"]
        self._methods = set(t["pair_method"].tolist())
        self.is_crowd, self._has_convex = "geom_first_pair" in t, geoms.CONVEX in self._colliders
        general = t["geom_kind"][t["pair_geoms"][t["pair_method"] == geoms.GENERAL]]
        general = general[np.isin(general, (CAPSULE, CYLINDER, BOX, MESH)).all(1) & is_on(m, "multiccd")]
        self._has_flats = bool(len(general))
        self._has_sides = bool(np.isin(general, (CAPSULE, CYLINDER)).all(1).any())
        self._has_overlaps = self._has_flats or geoms.BOXES in self._methods

    def bound_geoms(self, names: Names) -> Stages:
        stages: Stages = [features.place_geom.over(len(self._t["_geoms"]))]
        if self.is_crowd:
            stages += [dl.Neighbours(names.get("geom_xpos", "geom_xpos"), "geom_bound", pairs=_neighbours(names))]
        elif self._has_convex:
            stages += [culling.bound_cluster.over(len(self._t["cluster_first"]) - 1)]
        return stages

    def list_contacts(self, names: Names, room: Any, count: str = "blocks") -> Stages:
        colliders, neighbours = self._colliders, _neighbours(names)
        listing = culling.list_near_pairs.over()
        if self.is_crowd:
            listing = culling.list_neighbouring_pairs.bind(
                neighbours=neighbours, neighbours_count=f"{neighbours}_count"
            )
        methods = {
            geoms.GENERAL: convex.meet_convex.bind(has_flats=self._has_flats, has_sides=self._has_sides),
            geoms.BOXES: boxes.meet_boxes.over(),
            geoms.CAPSULE_ON_BOX: capsule_on_box.meet_capsules_on_boxes.over(),
            geoms.NEAR_CAPSULES: primitives.meet_near_capsules.over(),
        }
        count = names.get(count, count)
        locating = [
            features.locate.over(room, count=count).bind(has_overlaps=self._has_overlaps),
            *[capsule_on_box.locate_on_box.over(room, count=count)] * (geoms.CAPSULE_ON_BOX in self._methods),
        ]
        return [
            features.open_list.over(),
            *(
                stage.over(int((colliders == kind).sum()), in_order=True).bind(first=int((colliders < kind).sum()))
                for kind, stage in _COLLIDERS.items()
            ),
            *[listing] * self._has_convex,
            *(sweep for method, sweep in methods.items() if method in self._methods),
            features.close_list.over(),
            *locating * bool(len(colliders)),
        ]

    def geom_fields(self) -> Shapes:
        solids = len(self._t["_geoms"])
        fields: Shapes = {"geom_xpos": (solids, 3), "geom_xquat": (solids, 4)}
        if self._has_convex and not self.is_crowd:
            fields |= {"cluster_low cluster_high": (len(self._t["cluster_first"]) - 1, 3)}
        return one_by_one(fields)

    def list_fields(self, room: Any) -> Shapes:
        t = self._t
        fields: Shapes = {
            "blocks": dl.integers(),
            "pair mode law": dl.integers(room),
            "geoms sides": dl.integers(room, 2),
            "tip_point tip_edge base_point base_edge guess point normal heading": (room, 3),
            "distance": (room,),
        }
        if self._has_convex:
            pairs = int((self._colliders == geoms.CONVEX).sum())
            near = dl.capacity("near_needed", len(t["_geoms"])) if self.is_crowd else pairs
            fields |= {"near_count": dl.integers(), "near": dl.transient(dl.integers(near))}
        if geoms.GENERAL in self._methods:
            fields |= convex.search_fields()
        if self._has_flats:
            fields |= {"faces_at": dl.transient(dl.integers(2, t["_most_spokes"]))}
        if geoms.CAPSULE_ON_BOX in self._methods:
            fields |= {"way_out": (room, 3)}
        if self._has_overlaps:
            fields |= faces.clipping_fields(t["_most_corners"]) | {"flat_normal": (room, 3)}
        if geoms.ON_HEIGHT_FIELD in self._colliders:
            fields |= {"ground_point": (room, 3)}
        return one_by_one(fields)
