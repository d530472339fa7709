"""The pairs of shapes whose distances are asked for, and the phase that finds those."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

import difflab as dl
from difflab.simulators.articulated.collision import convex, features
from difflab.simulators.articulated.model import derived, hulls
from difflab.simulators.articulated.model.geoms import GENERAL
from difflab.simulators.articulated.model.loading import PLANE, Model
from difflab.simulators.articulated.model.topology import Tables, floats, integers
from difflab.simulators.articulated.sensing import nearest, tables

_PREFIX = "nearest_"  # of the fields and the tables that stand in for those of the step's contacts
_READ = "blocks", "pair", "geoms", "distance", "point", "normal", "pair_first"  # of those, by a reading


class Pairs:
    """A shape is a geom or a site, by the number of its frame."""

    def __init__(self, m: Model, t: Tables) -> None:
        self._m, self._t = m, t
        self._pairs: list[tuple[int, int, float]] = []

    @functools.cached_property
    def _shapes(self) -> Model:
        """The model, as if each frame were a geom."""
        m, frames = self._m, tables.frame_tables(self._m)
        meshes = np.full(len(frames["frame_body"]), -1)
        meshes[tables.frames_of(m, tables.GEOM)] = m.geom_dataid
        own = {"geom_type": frames["frame_shape"], "geom_bodyid": frames["frame_body"], "geom_dataid": meshes}
        return Model(**vars(m) | own)

    def add(self, firsts: Sequence[int], seconds: Sequence[int], cutoff: float) -> dict[str, int]:
        """Returns the bounds of their numbers. Two planes have no distance."""
        first, kinds = len(self._pairs), self._shapes.geom_type
        pairs = itertools.product(firsts, seconds)
        self._pairs += [(a, b, cutoff) for a, b in pairs if kinds[a] != PLANE or kinds[b] != PLANE]
        return {"first": first, "last": len(self._pairs)}

    @functools.cached_property
    def _tables(self) -> Tables:
        """Once all pairs have been added."""
        both = integers((pair[:2] for pair in self._pairs), 2)
        kinds, own = self._shapes.geom_type[both], np.unique(both)
        ordered = np.where(kinds[:, :1] > kinds[:, 1:], both, both[:, ::-1])  # the tip, and the base
        return hulls.hulls(self._shapes, self._t | {"_geoms": own}) | {
            "pair_geoms": np.searchsorted(own, ordered),
            "pair_first": np.searchsorted(own, both[:, 0]),
            "pair_margin": floats(cutoff for *_, cutoff in self._pairs),
            "is_on_plane": (kinds == PLANE).any(1),
            "pair_method": np.full(len(both), GENERAL),
            "_geoms": own,
        }

    def derive(self, frames: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """From the values of all frames."""
        found = {name: derived.as_stages_read_it(table) for name, table in self._tables.items() if name[0] != "_"}
        found |= derived.of_geoms(self._tables, {name.replace("frame", "geom"): own for name, own in frames.items()})
        return {_PREFIX + name: value for name, value in found.items()}

    def _fields(self) -> dict[str, Any]:
        room, shapes = self._room(), len(self._tables["_geoms"])
        return {
            "geom_xpos": (shapes, 3),
            "geom_xquat": (shapes, 4),
            "near": dl.integers(len(self._pairs)),
            **dict.fromkeys(("near_count", "blocks", "blocks_needed"), dl.integers()),
            **dict.fromkeys(("pair", "mode"), dl.integers(room)),
            "geoms": dl.integers(room, 2),
            **dict.fromkeys(("tip_point", "tip_edge", "base_point", "base_edge", "guess"), (room, 3)),
            **dict.fromkeys(("point", "normal", "heading"), (room, 3)),
            "distance": (room,),
            **convex.search_fields(),
        }

    def _room(self) -> Any:
        return dl.capacity(f"{_PREFIX}blocks_needed", expected=len(self._pairs))

    @staticmethod
    def bound(sweep: Any) -> Any:
        """One of `nearest.py` that reads the contacts."""
        return sweep.bind(**{name: _PREFIX + name for name in _READ})

    def phase(self) -> dl.Step:
        fields = self._fields()
        derived_names = "geom_pos", "geom_quat", "geom_scale", "geom_round", "geom_reach"
        names = {name: _PREFIX + name for name in (*fields, *self._tables, *derived_names)}
        sweeps: list[Any] = [
            features.place_geom.over(len(self._tables["_geoms"])),
            nearest.list_pairs,
            *[convex.meet_convex.bind(has_flats=False, has_sides=False)] * (not self._tables["is_on_plane"].all()),
            nearest.close_list,
            features.locate.over(self._room(), count=names["blocks"]).bind(ties=0, has_overlaps=False),
        ]
        scratch = {names[name]: shape for name, shape in fields.items()} | {"needs_float64": dl.integers()}
        return dl.Step([sweep.bind(**names) for sweep in sweeps], scratch=scratch, float64_if="needs_float64")
