"""One substep of `MPM`, as a list of phases. Each is left out of a scene that has no use for it."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import difflab as dl
from difflab.simulators import body_sense
from difflab.simulators.mpm import (
    barrier,
    bumps,
    coat,
    crowding,
    geometry,
    partitions,
    physics,
    sizes,
    sparse_grid,
    tool_motion,
    tool_solver,
    touching,
    twists,
)
from difflab.simulators.mpm.materials import Material
from difflab.simulators.mpm.tools import Toolkit
from difflab.simulators.mpm.transfer import WIDTH

_STALL_SWEEPS = 2
_PASSES = "smooth", "rough_1", "rough_2", "rough"  # solves of the bumps, each with the loads of the one before


@dataclasses.dataclass(frozen=True)
class Layout:
    """All that the stages and their sizes depend on."""

    particles: int
    dimension: int
    cells: int
    blocks: Any  # the capacity of the grid, or their number in a dense one
    is_dense: bool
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
        return self.solids + 2 * self.dimension * self.has_free_tools

    @property
    def has_free_tools(self) -> bool:
        return any(self.kit.is_free)

    @property
    def bodies(self) -> int:
        """The tools, and last the world."""
        return len(self.kit) + 1

    @property
    def twists(self) -> tuple[int, int]:
        """The shape of a twist or a wrench for each body."""
        return self.bodies, twists.SIZE[self.dimension]

    @property
    def expected_bumps(self) -> int:
        return sum(self.kit.is_free) * (8 if self.dimension == 2 else 64)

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

    def listing(self, name: str, search: Any, room: Any) -> dl.Step:
        """The phase in which the sweep `search` fills a list of pairs (point, solid)."""
        return self.phase(search.bind(pair=name, pair_count=f"{name}_count"), **{name: dl.integers(room, 2)})

    def pairs(self, name: str, expected: int, search: Any) -> tuple[Any, dl.Step]:
        """The capacity of a new list, and its `listing`."""
        room = dl.capacity(f"{name}_count", expected)
        return room, self.listing(name, search, room)


def substep(at: Layout, observation: dl.Step) -> dl.Step:
    count, nodes, kit = at.particles, at.nodes, at.kit
    matrices, wide = (count, at.dimension, at.dimension), (nodes, WIDTH)
    is_rotated = any(material.needs_rotation for material in at.materials)
    contacts = dl.capacity("contact_count", 3 * at.surface)
    bridges = dl.capacity("bridge_count", at.surface)
    phases: Sequence[tuple[object, Any]] = [
        (at.is_dense, lambda: sparse_grid.dense_step(count, at.cells)),
        (not at.is_dense, lambda: sparse_grid.step(count, at.blocks, at.dimension, at.cells)),
        (at.solids, lambda: _place_solids(at)),
        (at.solids, lambda: _part_sides(at, bridges)),
        (is_rotated and at.dimension == 3, lambda: at.phase(physics.rotate.over(count), R=matrices)),
        (True, lambda: at.phase(physics.respond.over(count), affine=matrices)),
        (True, lambda: at.phase(physics.scatter.over(count), momentum=wide)),
        (at.is_loose, lambda: at.phase(crowding.count.over(count), shortfall=wide)),
        (at.solids, lambda: _touch(at, contacts)),
        (at.solids, lambda: at.phase(partitions.cross_bridge.over(bridges))),
        (kit, lambda: _plan_tools(at, contacts)),
        (at.solids and at.is_loose, lambda: _cover_nodes(at)),
        (True, lambda: at.phase(physics.accelerate.over(nodes, count=None if at.is_dense else "nodes"), velocity=wide)),
        (True, lambda: at.phase(physics.gather.over(count))),
        (at.is_loose, lambda: at.phase(physics.correct_volume.over(count), fullness=count, dilation=count, pull=count)),
        (at.has_volumes, lambda: at.phase(sizes.keep_volume.over(count))),
        (at.solids, lambda: _bar_crossings(at)),
        (kit, lambda: _hold_tools(at)),
        (kit, lambda: _move_tools(at)),
    ]
    options = {
        "dimension": at.dimension,
        "is_dense": at.is_dense,
        "materials": at.materials,
        "is_rotated": is_rotated,
        "is_loose": at.is_loose,
        "is_viscous": at.is_viscous,
        "has_muscles": at.muscles > 0,
        "has_solids": at.solids > 0,
        "has_tools": bool(kit),
        "has_free_tools": at.has_free_tools,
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
    count, dimension, bodies, spin = at.placed_solids, at.dimension, at.bodies, at.kit.spin_shape
    steer = at.phase(
        tool_motion.steer.over(len(at.kit)),
        **dict.fromkeys(("body_centre", "body_impulse"), (bodies, dimension)),
        body_moment=(bodies, *spin),
        met=at.twists,
    )
    return at.phase(
        *([steer] if at.kit else []),
        geometry.place.over(count),
        *([geometry.find_stride.bind(twist="met")] if at.kit else []),
        geometry.find_clearance.over(at.particles).bind(of_nodes=False),
        solid_x=(count, dimension),
        solid_axes=(count, dimension, dimension),
        stride=(),
        clearance=dl.transient(at.particles),
    )


def _part_sides(at: Layout, bridges: Any) -> dl.Step:
    """Its stages are empty unless a solid is thin, which only the parameters tell."""
    of_blocks = "partition_count", "roughness", "first_copy", "open_to", "resident"
    return at.phase(
        partitions.find_sides.over(at.particles),
        partitions.gather_sides.over(at.particles),
        partitions.copy_blocks.over(at.blocks, count="blocks"),
        partitions.rehome.over(at.particles, count="to_rehome"),
        partitions.relink.over(at.blocks, count="to_relink"),
        partitions.find_bridged.over(bridges),
        partitions.weigh_bridge.over(bridges),
        **dict.fromkeys(("behind_bits", "before_bits"), dl.transient(dl.integers(at.particles))),
        **dict.fromkeys(("any_behind", "any_before"), dl.integers(at.blocks)),
        **dict.fromkeys(of_blocks, dl.transient(dl.integers(at.blocks))),
        **dict.fromkeys(("copies", "to_rehome", "to_relink"), dl.integers()),
        partitions=dl.transient(dl.integers(at.blocks, partitions.MOST + 1)),
        bridge=dl.integers(bridges, 5),
        bridged=dl.integers(bridges, 2),
        openness=(bridges,),
        total_openness=(at.blocks,),
    )


def _touch(at: Layout, room: Any) -> dl.Step:
    corners = room, 2**at.dimension
    for_coats = {"firmness": (room,), "stuck_mass": corners, "stuck_node": dl.integers(*corners)}
    return at.phase(
        touching.find_near.over(at.particles),
        at.listing("contact", touching.find_contacts.over(at.particles), room),
        *(stage.over(room) for stage in (touching.press, touching.share_out, touching.push, touching.rub)),
        **dict.fromkeys(("normal", "total_change"), (room, at.dimension)),
        **dict.fromkeys(("change", "squared_changes", "impulse"), (room,)),
        **(for_coats if at.has_free_tools else {}),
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


def _plan_tools(at: Layout, contacts: Any) -> dl.Step:
    """Free tools take the material's impulses and their bumps: first without friction, to find the loads."""
    plan = at.phase(tool_motion.plan.over(len(at.kit)).bind(change="rough_change"), planned=at.twists)
    if not at.has_free_tools:
        return plan
    bumped, find_bumps = at.pairs("bump", at.expected_bumps, bumps.find_bumps.over())
    masses, given = (*at.twists, at.twists[1]), {"mass": "coated_mass", "wrench": "coated_wrench", "before": "met"}
    return at.phase(
        coat.weigh.over(contacts),
        tool_motion.load.over(at.bodies),
        find_bumps,
        _describe_rows(at, "bump", bumped),
        *(
            _solve(at, name, "bump", bumped, earlier=f"{earlier}_impulse", guess=f"{earlier}_change", **given)
            for earlier, name in itertools.pairwise(("no", *_PASSES))
        ),
        coat.drag.over(contacts).bind(change="rough_change"),
        coat.spread.over(contacts),
        plan,
        geometry.find_stride.bind(twist="planned"),
        **dict.fromkeys(("coat", "bare_mass", "coated_mass"), masses),
        **dict.fromkeys(("coated_wrench", "drag_wrench", "unspent_wrench", "no_change"), at.twists),
        no_impulse=(bumped, at.dimension),
        drag=(contacts, at.dimension),
        dragged=(at.nodes, WIDTH),
    )


def _row_fields(rows: str) -> dict[str, str]:
    """What the stages of rows call the fields of one list."""
    parts = "count", "pins", "arms", "normal", "parting", "friction"
    return {"row": rows} | {f"row_{part}": f"{rows}_{part}" for part in parts}


def _describe_rows(at: Layout, rows: str, room: Any) -> dl.Step:
    shapes = {"arms": (room, 2, at.dimension), "normal": (room, at.dimension), "parting": (room,), "friction": (room,)}
    scratch = {f"{rows}_{part}": shape for part, shape in (shapes | {"pins": dl.integers()}).items()}
    return at.phase(bumps.describe.over(room).bind(**_row_fields(rows)), **scratch)


def _solve(at: Layout, name: str, rows: str, room: Any, **given: str) -> dl.Step:
    """It leaves the bodies' `change` and the rows' `impulse`, with `name` before each. All solves share their code."""
    size, vectors = math.prod(at.twists), (room, at.dimension)
    own = {"change": at.twists, "imbalance": at.twists, "step": at.twists, "hessian": (size + 1, size, 2)}
    own |= {"miss": vectors, "impulse": vectors}
    names = _row_fields(rows) | given | {part: f"{name}_{part}" for part in (*own, "is_unsolved")}
    solve = dl.Solve(
        names["change"],
        names["imbalance"],
        find=tool_solver.find_change.bind(**names),
        stages=[tool_solver.add_inertia.over(at.bodies).bind(**names), tool_solver.add_row.over(room).bind(**names)],
        tolerance=None,
        substitute=tool_solver.by_hessian,
    )
    find_miss, keep = (stage.over(room).bind(**names) for stage in (tool_solver.find_miss, tool_solver.keep_impulse))
    scratch = {names[part]: shape for part, shape in own.items()} | {names["is_unsolved"]: dl.integers()}
    alarms = {names["is_unsolved"]: (tool_solver.UNSOLVED, "tool_v")}
    return dl.Step([find_miss, solve, keep], scratch=scratch, alarms=alarms)


def _bar_crossings(at: Layout) -> dl.Step:
    room, search = at.pairs("crossing", 2 * at.surface, barrier.find_crossings.over(at.particles))
    return at.phase(
        barrier.place_ahead.over(at.solids).bind(**{"twist": "planned"} if at.kit else {}),
        barrier.find_stopped.over(at.particles),
        search,
        barrier.deflect.over(room, in_order=True),
        barrier.hold_back.over(room, in_order=True).bind(halvings=barrier.HELD_HALVINGS),
        is_stopped=dl.transient(dl.integers(at.particles)),
        solid_x_ahead=(at.solids, at.dimension),
        solid_axes_ahead=(at.solids, at.dimension, at.dimension),
    )


def _hold_tools(at: Layout) -> dl.Step:
    """Caught particles are squeezed out. For those that stay, driven tools stall, and free ones are solved again."""
    caught, find_caught = at.pairs("caught", 2 * at.surface, barrier.find_caught.over())
    held, find_holds = at.pairs("hold", 4 * at.surface + at.expected_bumps, bumps.find_holds.over())
    stages = [find_caught, barrier.squeeze_out.over(caught, in_order=True), find_holds]
    stages.append(_describe_rows(at, "hold", held))
    if at.kit.action_size:
        stages += [bumps.stall.over(held, in_order=True).bind(**_row_fields("hold"))] * _STALL_SWEEPS
    if at.has_free_tools:
        given = {"mass": "bare_mass", "wrench": "unspent_wrench", "before": "planned"}
        stages += [
            _solve(at, "last", "hold", held, earlier="rough_impulse", guess="no_change", **given),
            at.phase(tool_motion.settle.over(len(at.kit)).bind(change="last_change"), final=at.twists),
            geometry.find_stride.bind(twist="final"),
        ]
    return at.phase(*stages, rechecked=dl.integers())


def _move_tools(at: Layout) -> dl.Step:
    """Particles are held back once more, in case a tool goes otherwise than was planned."""
    names = {"solid_x_ahead": "solid_x_last", "solid_axes_ahead": "solid_axes_last", "crossing": "recrossing"}
    twist = "final" if at.has_free_tools else "planned"
    search = barrier.find_crossings_again.over(at.particles, count="rechecked").bind(**names)
    room, listing = at.pairs("recrossing", 2 * at.surface, search)
    return at.phase(
        barrier.place_ahead.over(at.solids).bind(twist=twist, **names),
        listing,
        barrier.hold_back.over(room, in_order=True).bind(halvings=barrier.RECHECKED_HALVINGS, **names),
        tool_motion.move.over(len(at.kit)).bind(twist=twist),
        tool_motion.report_wrench.over(len(at.kit)),
        solid_x_last=(at.solids, at.dimension),
        solid_axes_last=(at.solids, at.dimension, at.dimension),
    )
