"""One substep of `MPM`, as a list of phases. Each is left out of a scene that has no use for it."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import difflab as dl
from difflab.simulators import body_sense
from difflab.simulators.mpm import barrier, crowding, geometry, physics, sizes, sparse_grid, tool_motion, touching
from difflab.simulators.mpm.materials import Material
from difflab.simulators.mpm.tools import Toolkit
from difflab.simulators.mpm.transfer import WIDTH

_BUMP_SWEEPS = 4


@dataclasses.dataclass(frozen=True)
class Layout:
    """All that the stages and their sizes depend on."""

    particles: int
    dimension: int
    cells: int
    blocks: Any  # the capacity of the grid
    materials: tuple[Material, ...]
    is_viscous: bool
    has_volumes: bool  # in the state
    muscles: int
    obstacles: int
    kit: Toolkit

    @property
    def nodes(self) -> Any:
        return self.blocks * 2**self.dimension

    @property
    def solids(self) -> int:
        """Those that particles meet."""
        return len(self.kit.kinds) + self.obstacles

    @property
    def placed_solids(self) -> int:
        """Free tools meet the walls as solids too."""
        return self.solids + 2 * self.dimension * any(self.kit.is_free)

    @property
    def is_loose(self) -> bool:
        return any(material.is_loose for material in self.materials)

    @property
    def surface(self) -> int:
        """About how many particles lie along one side of them all."""
        return round(math.pow(self.particles, 1 - 1 / self.dimension))

    def phase(self, *sweeps: Any, **scratch: Any) -> dl.Step:
        names = {"cells": self.cells, "solids": self.solids, "tool_turn": self.kit.turn}
        return dl.Step([s if isinstance(s, dl.Step) else s.bind(**names) for s in sweeps], scratch=scratch)

    def pairs(self, name: str, expected: int, search: Any) -> tuple[Any, dl.Step]:
        """The capacity of a list of pairs (point, solid), and the phase in which the sweep `search` fills it."""
        room = dl.capacity(f"{name}_count", expected)
        return room, self.phase(search.bind(pair=name, pair_count=f"{name}_count"), **{name: dl.integers(room, 2)})


def substep(at: Layout, observation: dl.Step) -> dl.Step:
    count, nodes, kit = at.particles, at.nodes, at.kit
    matrices, wide = (count, at.dimension, at.dimension), (nodes, WIDTH)
    is_rotated = any(material.needs_rotation for material in at.materials)
    phases: Sequence[tuple[object, Any]] = [
        (True, lambda: sparse_grid.step(count, at.blocks, at.dimension, at.cells)),
        (at.solids, lambda: _place_solids(at)),
        (is_rotated and at.dimension == 3, lambda: at.phase(physics.rotate.over(count), R=matrices)),
        (True, lambda: at.phase(physics.respond.over(count), affine=matrices)),
        (True, lambda: at.phase(physics.scatter.over(count), momentum=wide)),
        (at.is_loose, lambda: at.phase(crowding.count.over(count), shortfall=wide)),
        (at.solids, lambda: _touch(at)),
        (at.solids and at.is_loose, lambda: _cover_nodes(at)),
        (True, lambda: at.phase(physics.accelerate.over(nodes, count="nodes"), velocity=wide)),
        (True, lambda: at.phase(physics.gather.over(count))),
        (at.is_loose, lambda: at.phase(physics.correct_volume.over(count), fullness=count, dilation=count, pull=count)),
        (at.has_volumes, lambda: at.phase(sizes.keep_volume.over(count))),
        (kit, lambda: _move_tools(at)),
        (at.solids, lambda: _bar_crossings(at)),
    ]
    options = {
        "dimension": at.dimension,
        "materials": at.materials,
        "is_rotated": is_rotated,
        "is_loose": at.is_loose,
        "is_viscous": at.is_viscous,
        "has_muscles": at.muscles > 0,
        "has_solids": at.solids > 0,
        "has_tools": bool(kit),
        "has_driven_tools": kit.action_size > 0,
    }
    stages = [phase() for is_needed, phase in phases if is_needed]
    return dl.Step(stages, options=options, action_size=at.muscles + kit.action_size, observation=observation)


def observation(at: Layout, clock: dl.Clock, parts: int) -> dl.Step:
    more, offset = len(at.kit) * tool_motion.OBSERVED[at.dimension], body_sense.size(clock, parts, at.dimension)
    stages: list[Any] = [
        physics.add_to_part.over(at.particles),
        body_sense.observation(clock, parts, at.dimension, x="part_x", v="part_v", more=more),
        *([at.phase(tool_motion.sense.over(len(at.kit)).bind(offset=offset))] if at.kit else []),
    ]
    return dl.Step(stages, scratch=dict.fromkeys(("part_x", "part_v"), (parts, at.dimension)))


def _place_solids(at: Layout) -> dl.Step:
    count, dimension, bodies, spin = at.placed_solids, at.dimension, len(at.kit) + 1, at.kit.spin_shape
    steer = at.phase(
        tool_motion.steer.over(len(at.kit)),
        **dict.fromkeys(("body_centre", "body_v", "body_impulse", "final_v"), (bodies, dimension)),
        **dict.fromkeys(("body_spin", "body_moment", "final_spin"), (bodies, *spin)),
        inverse_inertia=(bodies, *spin, *spin),
    )
    return at.phase(
        *([steer] if at.kit else []),
        geometry.place.over(count),
        *([geometry.find_stride] if at.kit else []),
        geometry.find_clearance.over(at.particles).bind(of_nodes=False),
        solid_x=(count, dimension),
        solid_axes=(count, dimension, dimension),
        stride=(),
        clearance=dl.transient(at.particles),
    )


def _touch(at: Layout) -> dl.Step:
    room, search = at.pairs("contact", 3 * at.surface, touching.find_contacts.over(at.particles))
    return at.phase(
        touching.find_near.over(at.particles),
        search,
        *(stage.over(room) for stage in (touching.press, touching.share_out, touching.push, touching.rub)),
        **dict.fromkeys(("normal", "total_change"), (room, at.dimension)),
        **dict.fromkeys(("change", "squared_changes", "impulse"), (room,)),
        is_near=dl.transient(dl.integers(at.particles)),
        leader=dl.integers(room),
        grip=(at.nodes,),
        rubbing=(at.nodes, at.dimension),
    )


def _cover_nodes(at: Layout) -> dl.Step:
    clearance, search = (
        stage.over(at.nodes, count="nodes").bind(clearance="node_clearance", of_nodes=True)
        for stage in (geometry.find_clearance, crowding.find_shores)
    )
    room, listing = at.pairs("shore", 4 * at.surface, search)
    scratch = {"covered": (at.nodes,), "node_clearance": (at.nodes,)}
    return at.phase(clearance, listing, crowding.cover.over(room), **scratch)


def _move_tools(at: Layout) -> dl.Step:
    room, search = at.pairs("bump", 8 ** (at.dimension - 1) * len(at.kit), tool_motion.find_bumps.over())
    final_stride = geometry.find_stride.bind(body_v="final_v", body_spin="final_spin")
    bumps = [search, *[tool_motion.bump.over(room, in_order=True)] * _BUMP_SWEEPS, final_stride]
    return at.phase(
        tool_motion.recoil.over(len(at.kit)),
        *(bumps if any(at.kit.is_free) else []),
        tool_motion.move.over(len(at.kit)),
    )


def _bar_crossings(at: Layout) -> dl.Step:
    room, search = at.pairs("crossing", 2 * at.surface, barrier.find_crossings.over(at.particles))
    return at.phase(
        barrier.place_ahead.over(at.solids),
        barrier.find_stopped.over(at.particles),
        search,
        *(stage.over(room, in_order=True) for stage in (barrier.deflect, barrier.hold_back)),
        is_stopped=dl.transient(dl.integers(at.particles)),
        solid_x_ahead=(at.solids, at.dimension),
        solid_axes_ahead=(at.solids, at.dimension, at.dimension),
    )
