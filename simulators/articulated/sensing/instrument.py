"""Gathers readings into one observation, after only those phases of the step that they need."""

import enum
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

import difflab as dl
from difflab.simulators.articulated.dynamics import integration, noslip, rounding, rows, tree
from difflab.simulators.articulated.model.derived import as_stages_read_it
from difflab.simulators.articulated.model.loading import Model
from difflab.simulators.articulated.model.topology import Tables
from difflab.simulators.articulated.phases import Stages, needed
from difflab.simulators.articulated.sensing import bodies, contacts, entries, loads, tables
from difflab.simulators.articulated.sensing.pairs import Pairs
from difflab.simulators.articulated.step import StepBuilder

Values = Mapping[str, Tensor]
_OF_PLACES, _OF_VELOCITIES = ("q", "xpos", "xquat"), ("v", "displacement", "axis", "velocity", "drift")  # their fields


class Need(enum.Flag):
    """What a reading needs to have been found. Each includes what it needs in turn."""

    NOTHING = 0
    PLACES = 1
    FRAMES = 2 | PLACES  # the tables of frames
    VELOCITIES = 4 | PLACES
    SUBTREES = 8 | VELOCITIES
    FORCES = 16 | VELOCITIES
    LIMITS = 32 | FORCES
    CONTACTS = 64 | VELOCITIES
    ACCELERATIONS = 128 | LIMITS | CONTACTS
    WRENCHES = 256 | ACCELERATIONS
    LOADS = 512 | WRENCHES
    SUPPORTS = 1024 | LOADS
    DISTANCES = 2048 | FRAMES


class Reading(NamedTuple):
    """Stages that add `size` numbers to `now.observation`, from `p.offset` on."""

    size: int
    stages: Sequence[Any] = ()
    needs: Need = Need.NOTHING
    preparation: Sequence[Any] = ()  # which comes first, and writes elsewhere


def entries_of(field: str, first: int, count: int, needs: Need = Need.NOTHING) -> Reading:
    return Reading(count, [entries.read_entry.over(count).bind(field=field, first=int(first))], needs)


class Instrument:
    """It also keeps the fields and the tables that its readings ask for."""

    def __init__(self, m: Model, t: Tables, moves_mocap: bool = True) -> None:
        self.m, self.t, self.builder = m, t, StepBuilder(m, t, moves_mocap)
        self.needs = Need.NOTHING
        self.tables: Tables = {}
        self.pairs = Pairs(m, t)
        self._scratch: dict[str, Any] = {}
        self._stages: Stages = []
        self._size = 0

    def new_field(self, shape: Any) -> str:
        name = f"sensed_{len(self._scratch)}"
        self._scratch[name] = shape
        return name

    def new_table(self, array: Any) -> str:
        name = f"sensing_{len(self.tables)}"
        self.tables[name] = array
        return name

    def add(self, reading: Reading) -> None:
        self._stages += [*reading.preparation, *(sweep.bind(offset=self._size) for sweep in reading.stages)]
        self._size += reading.size
        self.needs |= reading.needs
        if Need.FORCES in self.needs and "is_adhesive" in self.t:
            self.needs |= Need.CONTACTS

    def chosen(self, reading: Reading, places: Iterable[int]) -> Reading:
        """Only some of its numbers."""
        table = list(places)
        sweep = entries.read_chosen_entry.over(len(table)).bind(chosen=self.new_table(table))
        return self._passed_through(reading, sweep)

    def clipped(self, reading: Reading, least: float, most: float) -> Reading:
        sweep = entries.read_clipped_entry.over(reading.size).bind(bounds=self.new_table([least, most]))
        return self._passed_through(reading, sweep)

    def _passed_through(self, reading: Reading, sweep: Any) -> Reading:
        field = self.new_field(reading.size)
        preparation = [*reading.preparation, *(own.bind(observation=field, offset=0) for own in reading.stages)]
        return Reading(sweep.extent[0], [sweep.bind(field=field)], reading.needs, preparation)

    def over_blocks(self, stage: Any) -> Any:
        return self.builder.over_blocks(stage, {})

    def step(self, **names: str) -> dl.Step:
        """`names` are bound in all its stages."""
        nothing = entries.read_entry.over(0).bind(field="qpos", first=0, offset=0)  # a step needs a stage
        distances = [self.pairs.phase()] if Need.DISTANCES in self.needs else []
        stages = [*self._phases(names), *distances, *needed(self._stages, names)] or [nothing]
        scratch = self._phase_fields() | self._scratch | {"observation": self._size}
        return dl.Step(stages, scratch=scratch, float64_if="needs_float64" if "needs_float64" in scratch else None)

    def derive(self, values: Values) -> dict[str, Tensor]:
        found = dict(self._constants)
        if Need.FRAMES in self.needs:
            frames = tables.frame_values(self.m, values)
            found |= frames | (self.pairs.derive(frames) if Need.DISTANCES in self.needs else {})
        return found

    @functools.cached_property
    def _constants(self) -> dict[str, Tensor]:
        arrays = dict(self.tables)
        if Need.FRAMES in self.needs:
            arrays |= tables.frame_tables(self.m)
        if Need.SUBTREES in self.needs or Need.SUPPORTS in self.needs:
            arrays |= tables.body_tables(self.m)
        if Need.LOADS in self.needs and "_tendon_levers" in self.t:
            arrays |= {"tendon_levers": self.t["_tendon_levers"]}
        if Need.CONTACTS in self.needs:
            arrays |= tables.geom_tables(self.m, self.t)
        return {name: as_stages_read_it(array) for name, array in arrays.items()}

    def _phases(self, names: Mapping[str, str]) -> Stages:
        builder, needs = self.builder, self.needs
        start = [integration.start_place.over(len(self.m.qpos0))] * (Need.PLACES in needs)
        start += [integration.start_velocity.over(builder.dofs)] * (Need.VELOCITIES in needs)
        if Need.ACCELERATIONS in needs:
            checks = rounding.check_places, rounding.judge_rounding
            return [*start, *builder.acceleration(names), *checks, *needed(self._later_phases(), names)]
        phases = {
            Need.PLACES: builder.places(),
            Need.VELOCITIES: builder.velocities(),
            Need.CONTACTS: builder.contacts(names),
            Need.FORCES: builder.forces(),
            Need.LIMITS: builder.limits(),
        }
        before = [sweep for need, phase in phases.items() if need in needs for sweep in phase]
        return needed([*start, *before, *self._later_phases()], names)

    def _later_phases(self) -> Stages:
        """Nothing may read what the solve's residual has written, so its accelerations are found again."""
        builder = self.builder
        accelerate = tree.accelerate_dof.over(builder.dofs, in_order=True)
        phases = {
            Need.SUBTREES: [bodies.weigh_subtree.over(builder.bodies, in_order=True)],
            Need.ACCELERATIONS: [
                accelerate.bind(acceleration="solved_acceleration", force="armature_force"),
                rows.accelerate_row.over(builder.row_entries).bind(row_acceleration="solved_row_acceleration"),
            ],
            Need.WRENCHES: [self.over_blocks(contacts.find_block_wrench).bind(is_elliptic=builder.is_elliptic)],
            Need.LOADS: [self.over_blocks(bodies.load_bodies), *self._other_loads()],
            Need.SUPPORTS: [bodies.support_subtree.over(builder.bodies, in_order=True)],
        }
        if builder.has_noslip:
            phases |= self._noslip_phases(phases)
        return [sweep for need, phase in phases.items() if need in self.needs for sweep in phase]

    def _other_loads(self) -> Stages:
        """Those of applied forces and of spatial tendons."""
        builder, first = self.builder, self.builder.inputs.get("xfrc_applied")
        levers = builder.count("_tendon_levers")
        return [
            loads.apply_load.over(builder.bodies * (first is not None)).bind(first=first),
            loads.add_transmitted_force.over(builder.count("follower") * bool(levers)),
            loads.add_constraint_force.over(builder.count("reading_row") * bool(levers)),
            loads.pull_bodies.over(levers),
        ]

    def _noslip_phases(self, usual: Mapping[Need, Stages]) -> dict[Need, Stages]:
        """Forces follow from the soft solution, and those of friction then change."""
        (of_dofs, of_rows), (of_blocks,) = usual[Need.ACCELERATIONS], usual[Need.WRENCHES]
        softly = tree.accelerate_dof.over(self.builder.dofs, in_order=True)
        return {
            Need.ACCELERATIONS: [
                of_dofs,
                of_rows.bind(qacc="soft_qacc"),
                noslip.find_row_change.over(self.builder.rows),
                noslip.add_row_change.over(self.builder.rows),
            ],
            Need.WRENCHES: [
                softly.bind(qacc="soft_qacc", acceleration="soft_acceleration", force="armature_force"),
                of_blocks.bind(solved_acceleration="soft_acceleration"),
                self.over_blocks(noslip.find_wrench_change),
                self.over_blocks(noslip.add_wrench_change),
            ],
        }

    def _phase_fields(self) -> dict[str, Any]:
        builder, wrenches = self.builder, (self.builder.bodies, 6)
        whole = builder.scratch()
        fields: dict[Need, dict[str, Any]] = {
            Need.PLACES: {name: whole[name] for name in _OF_PLACES},
            Need.VELOCITIES: {name: whole[name] for name in _OF_VELOCITIES},
            Need.FORCES: whole,
            Need.CONTACTS: whole | builder.shared_scratch() | {"block_wrench": (builder.room, 6)},
            Need.SUBTREES: {
                **dict.fromkeys(("moment", "beyond_moment"), (builder.bodies, 4)),
                **dict.fromkeys(("momentum", "beyond_momentum"), wrenches),
            },
            Need.ACCELERATIONS: {
                "solved_acceleration": (builder.dofs + 1, 6),
                "armature_force": builder.dofs,
                "solved_row_acceleration": builder.rows,
            },
            Need.LOADS: {"load": wrenches, "path_force": len(self.t["is_implicit"])},
            Need.SUPPORTS: dict.fromkeys(("support", "beyond_support"), wrenches),
        }
        if builder.has_noslip:
            fields[Need.ACCELERATIONS] |= {"row_change": builder.rows}
            fields[Need.WRENCHES] = {"soft_acceleration": (builder.dofs + 1, 6), "wrench_change": (builder.room, 6)}
        return {name: shape for need, own in fields.items() if need in self.needs for name, shape in own.items()}
