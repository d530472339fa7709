"""One step of a robot, as a list of phases. The sizes are data, so all robots share their stages' code."""

from collections.abc import Mapping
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
from difflab.simulators.articulated.dynamics import (
    actuators,
    blocks,
    damping,
    deep_trees,
    forces,
    inputs,
    integration,
    islands,
    matrices,
    muscles,
    newton,
    noslip,
    paths,
    pid,
    rounding,
    rows,
    tree,
)
from difflab.simulators.articulated.model import geoms
from difflab.simulators.articulated.model.inputs import default_state, offsets, sizes
from difflab.simulators.articulated.model.loading import BOX, CAPSULE, CYLINDER, MESH, Model
from difflab.simulators.articulated.model.topology import Tables, is_on

_COLLIDERS = {
    geoms.ON_PLANE: primitives.meet_plane,
    geoms.CYLINDER_ON_PLANE: primitives.stand_cylinder,
    geoms.MESH_ON_PLANE: mesh_on_plane.stand_mesh,
    geoms.ON_HEIGHT_FIELD: height_fields.meet_height_field,
    geoms.CAPSULES: primitives.meet_capsule,
}
_RUNGE_KUTTA = (1, 1), (2, 1), (2, 2), (1, 0)  # each trial's sixths of the step, and the halves to the next
_DEEP = 24  # from this depth on, the articulated-body algorithm is faster than the matrices
Stages = list[Any]
Names = Mapping[str, str]  # what the fields of one trial are called


def needed(sweeps: Stages, names: Names) -> Stages:
    """Those that have elements, bound to the names. A search for neighbours has been given its own."""
    kept = (own for own in sweeps if isinstance(own, dl.Neighbours) or all(size != 0 for size in own.extent))
    return [own if isinstance(own, dl.Neighbours) else own.bind(**names) for own in kept]


def _meeting_geoms(t: Tables) -> Any:
    """Those that may touch another tree, or the world. A robot seldom touches itself."""
    trees = t["geom_origin"][t["pair_geoms"]]
    return np.unique(t["pair_geoms"][trees[:, 0] != trees[:, 1]])


def _hessian_room(t: Tables) -> Any:
    """Islands need more as they grow. A deep tree needs that matrix only once a constraint joins two dofs."""
    if t["_by_islands"]:
        return dl.capacity("hessian_needed", expected=2 * t["_matrix_size"])
    dofs, is_likely = len(t["dof_parent"]), t["ties"] or len(_meeting_geoms(t))
    return dl.capacity("hessian_needed", expected=dofs * (dofs + 1) // 2 if is_likely else 1)


def _room(m: Model, t: Tables) -> Any:
    """For blocks. It grows as needed, unless all that could ever exist are few."""
    kinds, ties, meeting = m.geom_type[t["_geoms"]], int(t["ties"]), _meeting_geoms(t)
    likely = np.where(np.isin(kinds[meeting], (BOX, CYLINDER, MESH)), 4, 1)[t["geom_origin"][meeting] > 0].sum()
    possible = np.select([kinds == BOX, np.isin(kinds, (CYLINDER, MESH))], [8, 4], 2)[t["pair_geoms"][:, 0]].sum()
    if possible <= 2 * likely and not np.isin(t["_collider"], (geoms.CONVEX, geoms.ON_HEIGHT_FIELD)).any():
        return max(ties + int(possible), 1)
    dofs = len(m.dof_jntid)  # few robots have more contacts at once, however many geoms they have
    return dl.capacity("blocks_needed", expected=ties + int(min(likely, max(dofs * 2 // 3, 8))))


def _depth(parents: Any) -> int:
    """The most dofs between the world and a leaf. The world's number is the one past the last dof's."""
    depths = np.zeros(len(parents) + 1, int)
    for dof, parent in enumerate(parents):
        depths[dof] = depths[parent] + 1
    return int(depths.max())


class StepBuilder:
    """Without `moves_mocap`, mocap bodies are where the state has them, whatever the action."""

    def __init__(self, m: Model, t: Tables, moves_mocap: bool = True) -> None:
        self.m, self.t, self.moves_mocap = m, t, moves_mocap
        self.dofs, self.bodies, self.entries = len(m.dof_jntid), len(m.body_mass), len(t["entry_dof"])
        self.rows, self.row_entries = len(t["row_kind"]), len(t["row_dof"])
        self.coordinates = len(t["plain_dof"]) + len(t["quaternion_dof"])
        self.room = _room(m, t)
        self.by_islands = t["_by_islands"]
        self.is_deep = _depth(t["dof_parent"]) >= _DEEP and not self.by_islands and "armature_dofs" not in t
        self.solver = {"is_deep": self.is_deep, "by_islands": self.by_islands}
        self.is_damped_by_tree = self.is_deep and m.integrator != "implicitfast"
        self.hessian_room = _hessian_room(t)
        self.inputs, state = offsets(m), default_state(m)
        self.actuators, self.has_delays = int(t["actuators"]), "ctrl_history" in state
        self.mocaps, self.activations = (len(state.get(name, ())) for name in ("mocap_pos", "act"))
        self.has_paths, self.has_drives = bool(t["_slopes"]), "act_actuator" in t
        self.has_noslip = "noslip_iterations" in t
        self.controls = len(m.actuator_ctrlrange)
        self.has_activator = bool(self.activations) or "pid_actuator" in t
        self.has_lift = "body_gravcomp" in m.optional
        self.methods = set(t["pair_method"].tolist())
        general = t["geom_kind"][t["pair_geoms"][t["pair_method"] == geoms.GENERAL]]
        general = general[np.isin(general, (CAPSULE, CYLINDER, BOX, MESH)).all(1) & is_on(m, "multiccd")]
        self.has_flats, self.has_sides = bool(len(general)), bool(np.isin(general, (CAPSULE, CYLINDER)).all(1).any())
        self.has_overlaps = self.has_flats or geoms.BOXES in self.methods

    def count(self, table: str) -> int:
        """Of the rows of a table that only some robots have."""
        return len(self.t.get(table, ()))

    def step(self) -> dl.Step:
        rest = self.runge_kutta() if self.m.integrator == "RK4" else self.euler()
        start = integration.start_place.over(len(self.m.qpos0)), integration.start_velocity.over(self.dofs)
        kept = needed(self.kept_inputs(), {})
        stages: Stages = [*start, rest, *kept, rounding.check_places, rounding.judge_rounding]
        scratch, size = self.scratch() | self.shared_scratch(), sum(sizes(self.m).values())
        return dl.Step(stages, scratch=scratch, action_size=size, float64_if="needs_float64")

    def shared_scratch(self) -> dict[str, Any]:
        """The fields that all the searches of a substep add to."""
        counts = "blocks_needed", "needs_float64", *["near_needed"] * ("geom_first_pair" in self.t)
        return {**dict.fromkeys(counts, dl.integers()), "rounding": 3}

    def with_control(self, sweep: Any) -> Any:
        return sweep.bind(first=self.inputs.get("ctrl", 0), has_control="ctrl" in self.inputs)

    def with_mocap(self, sweep: Any) -> Any:
        place, turn = (self.inputs.get(name) if self.moves_mocap else None for name in ("mocap_pos", "mocap_quat"))
        return sweep.bind(
            first_place=place or 0, has_place=place is not None, first_turn=turn or 0, has_turn=turn is not None
        )

    def kept_inputs(self) -> Stages:
        """What the state remembers of the action."""
        return [
            self.with_mocap(inputs.keep_mocap.over(self.mocaps)),
            self.with_control(actuators.record_control.over(self.controls * self.has_delays)),
        ]

    def acceleration(self, names: Names, moment: int = 0) -> Stages:
        """From `q` and `v` to `qacc`, `moment` half timesteps into the substep."""
        phases = self.places(), self.velocities(), self.contacts(names), self.forces(moment), self.limits()
        before = (sweep for phase in phases for sweep in needed(phase, names))
        soft = {**names, "qacc": names.get("soft_qacc", "soft_qacc")} if self.has_noslip else names
        solved = self.solve(soft), newton.check_residual.bind(**soft, **self.solver)
        return [*before, *solved, *needed(self.noslip() * self.has_noslip, names)]

    def noslip(self) -> Stages:
        """From `soft_qacc` to `qacc`."""
        options = {"is_elliptic": self.m.cone == "elliptic", "by_islands": self.by_islands}
        return [noslip.suppress_slip.bind(**options), noslip.add_acceleration_change.over(self.dofs)]

    def places(self) -> Stages:
        mocaps = self.with_mocap(inputs.place_mocap.over(self.mocaps))
        return [mocaps, tree.place_link.over(len(self.t["link_kind"]), in_order=True)]

    def velocities(self) -> Stages:
        t = self.t
        return [
            tree.displace_plain.over(len(t["plain_dof"])),
            tree.displace_ball.over(len(t["ball_dof"])),
            tree.move_dof.over(self.dofs, in_order=True),
        ]

    def transmissions(self) -> Stages:
        """Their lengths and rates. Adhesion needs the contacts."""
        segments, wraps, pushes, cranks = (self.count(f"{kind}_path") for kind in ("segment", "wrap", "push", "crank"))
        return [
            paths.stretch_segment.over(segments),
            paths.wrap_segment.over(wraps).bind(first=segments),
            paths.push_site.over(pushes).bind(first=segments + 2 * wraps),
            paths.turn_crank.over(cranks).bind(first=segments + 2 * wraps + 2 * pushes),
            paths.project_lever.over(self.count("term_dof")),
            paths.adhere.over(self.count("adhesion_slope") * bool(self.count("pair_geoms")), self.dofs),
            paths.measure_path.over(self.count("follower")),
            forces.measure.over(self.entries).bind(has_paths=self.has_paths),
        ]

    def drives(self, moment: int) -> Stages:
        read = actuators.read_delayed_control if self.has_delays else actuators.read_control
        reading = self.with_control(read.over(self.controls * self.has_drives)).bind(moment=moment)
        if not self.has_activator:
            return [reading.bind(control="drive")]
        stages = actuators.activate.over(self.actuators), pid.follow_setpoints.over(self.count("pid_actuator"))
        return [reading, *(sweep.bind(has_activations=bool(self.activations)) for sweep in stages)]

    def forces(self, moment: int = 0) -> Stages:
        on_bodies, on_dofs = self.inputs.get("xfrc_applied"), self.inputs.get("qfrc_applied")
        return [
            *self.transmissions(),
            *self.drives(moment),
            tree.weigh_body.over(self.bodies),
            forces.drag_body.over(self.bodies * self.t["_has_fluid"]),
            inputs.apply_to_body.over(self.bodies * (on_bodies is not None)).bind(first=on_bodies),
            tree.project_bias.over(self.dofs, in_order=True),
            inputs.apply_to_dof.over(self.dofs * (on_dofs is not None)).bind(first=on_dofs),
            muscles.contract_muscle.over(self.count("muscle_actuator")),
            forces.actuate.over(self.actuators).bind(has_drives=self.has_drives),
            forces.stretch_tendon.over(len(self.m.tendon_adr)).bind(has_paths=self.has_paths),
            forces.transmit.over(self.entries).bind(has_paths=self.has_paths),
            forces.lift_body.over(self.bodies * self.has_lift),
            forces.project_lift.over(self.dofs * self.has_lift, in_order=True),
            forces.push_dof.over(self.dofs),
            forces.pull_quaternion.over(len(self.t["quaternion_dof"])),
        ]

    def limits(self) -> Stages:
        return [
            rows.measure_row.over(self.row_entries),
            rows.limit_ball.over(len(self.t["ball_rows"])),
            rows.couple_joints.over(len(self.t["coupled_rows"])),
            rows.follow_tendon.over(self.count("reading_row")),
            rows.project_reading.over(self.count("reading_entries")).bind(has_paths=self.has_paths),
            rows.rate_row.over(self.row_entries),
            rows.soften_row.over(self.rows),
        ]

    def near_pairs(self, names: Names) -> Stages:
        if "geom_first_pair" not in self.t:
            return [culling.bound_cluster.over(len(self.t["cluster_first"]) - 1), culling.list_near_pairs.over()]
        places = names.get("geom_xpos", "geom_xpos")
        found = f"{places}_neighbours"
        listing = culling.list_neighbouring_pairs.bind(neighbours=found, neighbours_count=f"{found}_count")
        return [dl.Neighbours(places, "geom_bound", pairs=found), listing]

    def contacts(self, names: Names) -> Stages:
        t, colliders, count = self.t, self.t["_collider"], names.get("blocks", "blocks")
        soften = blocks.soften_contact.over(self.room, count=count).bind(has_gaps="_pair_gap" in t)
        found = [
            features.locate.over(self.room, count=count).bind(has_overlaps=self.has_overlaps),
            *[capsule_on_box.locate_on_box.over(self.room, count=count)] * (geoms.CAPSULE_ON_BOX in self.methods),
            soften,
        ]
        methods = {
            geoms.GENERAL: convex.meet_convex.bind(has_flats=self.has_flats, has_sides=self.has_sides),
            geoms.BOXES: boxes.meet_boxes.over(),
            geoms.CAPSULE_ON_BOX: capsule_on_box.meet_capsules_on_boxes.over(),
            geoms.NEAR_CAPSULES: primitives.meet_near_capsules.over(),
        }
        return [
            features.place_geom.over(len(t["_geoms"])),
            features.open_list.over(),
            *(
                stage.over(int((colliders == kind).sum()), in_order=True).bind(first=int((colliders < kind).sum()))
                for kind, stage in _COLLIDERS.items()
            ),
            *self.near_pairs(names) * (geoms.CONVEX in colliders),
            *(sweep for method, sweep in methods.items() if method in self.methods),
            features.close_list.over(),
            blocks.tie.over(int(t["ties"])),
            *found * bool(len(colliders)),
        ]

    def solve(self, names: Names) -> dl.Solve:
        """Its residual is inverse dynamics: M qacc + bias - Jᵀ f."""
        cone = {"is_elliptic": self.m.cone == "elliptic"}
        find = [
            *[deep_trees.choose_solver.over()] * self.is_deep,
            matrices.find_mass.bind(is_damped_by_tree=self.is_damped_by_tree),
            *[matrices.add_tendon_armature.over()] * bool(self.count("armature_dofs")),
            *[islands.find_islands.over()] * self.by_islands,
            newton.find_jacobian.bind(by_islands=self.by_islands),
            newton.find_acceleration.bind(**cone, **self.solver),
            newton.find_tolerance.over(),
        ]
        residual = [
            tree.accelerate_dof.over(self.dofs, in_order=True),
            tree.accelerate_tendon_armature.over(self.count("armature_dofs")),
            tree.accelerate_body.over(self.bodies),
            rows.accelerate_row.over(self.row_entries),
            rows.exert_row.over(self.row_entries),
            blocks.exert_block.over(self.room, count=names.get("blocks", "blocks")).bind(**cone),
            tree.project_wrench.over(self.dofs, in_order=True),
            blocks.add_bias.over(self.dofs),
        ]
        unknown, force, tolerance = (names.get(name, name) for name in ("qacc", "force", "tolerance"))
        find, residual = needed(find, names), needed(residual, names)
        substitute = newton.by_deep_hessian if self.is_deep else newton.by_hessian
        substitute = newton.by_islands_hessian if self.by_islands else substitute
        return dl.Solve(unknown, force, find=find, stages=residual, tolerance=tolerance, substitute=substitute)

    def euler(self) -> dl.Step:
        is_damped = self.m.integrator == "implicitfast" or is_on(self.m, "eulerdamp", "damper")
        ending = [integration.kick.over(self.dofs), integration.move.over(self.coordinates)]
        ending += needed([actuators.advance_activation.over(self.activations)], {})
        n, motions = self.dofs, (self.dofs + 1, 6)
        scratch: dict[str, Any] = {
            **dict.fromkeys(("correction", "imbalance"), n),
            **dict.fromkeys(("correction_acceleration", "correction_wrench"), motions),
            **({"damped_factor": (n, 7)} if self.is_damped_by_tree else {"damped": self.t["_matrix_size"]}),
            "lone_inverse": (len(self.t["lone_dof"]), 6, 6),
        }
        if self.m.integrator == "implicitfast":
            count = len(self.t["is_implicit"])
            scratch |= {"whole": motions, "rate_change": count, "is_saturated": dl.integers(count)}
        return dl.Step([*self.acceleration({}), *[self.implicit_damping()] * is_damped, *ending], scratch=scratch)

    def implicit_damping(self) -> dl.Solve:
        t, is_whole = self.t, self.m.integrator == "implicitfast"
        entries, in_fluid = self.entries * is_whole, is_whole and t["_has_fluid"]
        own = {
            "qacc": "correction",
            "force": "imbalance",
            "acceleration": "correction_acceleration",
            "wrench": "correction_wrench",
        }
        find = [
            damping.start_damping.over(),
            *[damping.add_transmissions.bind(has_paths=self.has_paths)] * bool(entries),
            *[damping.add_fluid.over()] * in_fluid,
            damping.invert_lone_body.over(len(t["lone_dof"])),
            damping.find_correction.over(),
        ]
        substitute = damping.by_damped_mass
        if self.is_damped_by_tree:
            find, substitute = [deep_trees.find_correction.over()], deep_trees.by_damped_mass
        residual = [
            tree.accelerate_dof.over(self.dofs, in_order=True).bind(**own),
            tree.accelerate_tendon_armature.over(self.count("armature_dofs")).bind(**own),
            tree.accelerate_body.over(self.bodies).bind(**own),
            damping.damp_dof.over(self.dofs),
            damping.accelerate_transmission.over(entries).bind(has_paths=self.has_paths),
            damping.damp_transmission.over(entries).bind(has_paths=self.has_paths),
            damping.accelerate_wholly.over(self.dofs * is_whole, in_order=True),
            damping.damp_by_fluid.over(self.bodies * in_fluid),
            damping.damp_spin.over(len(t["lone_bodies"])),
            tree.project_wrench.over(self.dofs, in_order=True).bind(**own),
        ]
        find, residual = needed(find, {}), needed(residual, {})
        return dl.Solve(
            "correction", "imbalance", find=find, stages=residual, tolerance="tolerance", substitute=substitute
        )

    def runge_kutta(self) -> dl.Step:
        """Each of its four trials has fields of its own. What would be a fifth's hold the result."""
        shapes = self.scratch() | {"bent": self.dofs} | ({"act": self.activations} if self.activations else {})
        trials: list[Names] = [{}, *({name: f"{name}_{k}" for name in shapes} for k in (1, 2, 3))]
        scratch = {own: shapes[name] for names in trials for name, own in names.items()}
        scratch |= dict.fromkeys(("bent", "whole_shift", "following_shift", "following_v"), self.dofs)
        scratch |= dict.fromkeys(("whole_act_dot", "following_act") * bool(self.activations), self.activations)
        stages: Stages = []
        moment = 0
        for names, following, (sixths, halves) in zip(trials, [*trials[1:], {}], _RUNGE_KUTTA, strict=True):
            ahead = {f"following_{name}": following[name] for name in ("shift", "v") if following}
            stages += [
                *needed([integration.move_on_trial.over(self.coordinates * bool(names))], names),
                *self.acceleration(names, moment),
                *needed([integration.bend.over(len(self.t["quaternion_dof"]) * bool(names))], names),
                integration.weigh_trial.over(self.dofs).bind(**names, **ahead, sixths=sixths, halves=halves),
            ]
            own = {"act_dot": names.get("act_dot", "act_dot"), "following_act": following.get("act", "following_act")}
            stages += needed(
                [actuators.weigh_activation.over(self.activations).bind(sixths=sixths, halves=halves)], own
            )
            moment = halves
        stages += needed([actuators.advance_activation.over(self.activations)], {"act_dot": "whole_act_dot"})
        return dl.Step([*stages, integration.move.over(self.coordinates).bind(shift="whole_shift")], scratch=scratch)

    def scratch(self) -> dict[str, Any]:
        """The fields of one search for an acceleration."""
        t, n, room, size = self.t, self.dofs, self.room, self.t["_block_size"]
        links, solids, triangle = len(t["link_kind"]), len(t["_geoms"]), t["_matrix_size"]
        kept: dict[str, Any] = {
            "q": len(t["_q0"]),
            "v shift displacement bias qacc force": n,
            "xpos": (links, 3),
            "xquat": (links, 4),
            "axis": (n, 6),
            "velocity drift bias_wrench acceleration wrench": (n + 1, 6),
            "inertia": (self.bodies, 10),
            "drag": (self.bodies * t["_has_fluid"], 6),
            "length rate tension resistance": len(t["is_implicit"]),
            "applied": (n, 2),
            "jacobian_entry": self.row_entries,
            "violation row_rate row_aref row_stiffness row_acceleration": self.rows,
            "geom_xpos": (solids, 3),
            "geom_xquat": (solids, 4),
            "blocks": dl.integers(),
            "pair mode law": dl.integers(room),
            "geoms sides": dl.integers(room, 2),
            "tip_point tip_edge base_point base_edge guess point normal heading": (room, 3),
            "distance stiffness": (room,),
            "axes": (room, 3, 3),
            "arms": (room, 2, 3),
            "aref friction": (room, size),
            "hessian": triangle,
            "tolerance": (),
        }
        of_newton: dict[str, Any] = {
            "composite": (n + 1, 10),
            "mass": triangle,
            "jacobian": (room * int(t["jacobian_columns"]), size),
            "needed descent step step_force terms diagonal": n,
            "miss step_miss": (room, size),
            "zone": dl.integers(room),
            "row_miss row_step_miss": self.rows,
            "row_zone": dl.integers(self.rows),
        }
        if "geom_first_pair" in t:
            kept |= {"near_count": dl.integers(), "near": dl.transient(dl.integers(dl.capacity("near_needed", solids)))}
        elif geoms.CONVEX in t["_collider"]:
            kept |= {"near_count": dl.integers(), "cluster_low cluster_high": (len(t["cluster_first"]) - 1, 3)}
            kept |= {"near": dl.transient(dl.integers(int((t["_collider"] == geoms.CONVEX).sum())))}
        if geoms.GENERAL in self.methods:
            kept |= convex.search_fields()
        if self.has_flats:
            kept |= {"faces_at": dl.transient(dl.integers(2, t["_most_spokes"]))}
        if geoms.CAPSULE_ON_BOX in self.methods:
            kept |= {"way_out": (room, 3)}
        if self.has_overlaps:
            kept |= faces.clipping_fields(t["_most_corners"]) | {"flat_normal": (room, 3)}
        if geoms.ON_HEIGHT_FIELD in t["_collider"]:
            kept |= {"ground_point": (room, 3)}
        if self.has_noslip:
            kept |= {"soft_qacc qacc_change": n, "soft_force hard_force": (room, size), "hard_row_force": self.rows}
            of_newton |= {"mass_factor": triangle, "pushed": n, "response": of_newton["jacobian"], "grip": (room, size)}
            of_newton |= {"row_response": (self.rows - int(t["first_friction_row"])) * n}
            kept |= {"sweep_order": dl.integers(room)}
        if self.by_islands:
            trees = len(t["tree_first"]) - 1
            kept |= {"hessian": self.hessian_room, "hessian_rows": dl.integers(n, 2), "dof_order": dl.integers(n)}
            kept |= {"islands": dl.integers(), "island_first": dl.integers(trees, 3)}
            kept |= {"tree_shift first_side first_entry is_placed": dl.integers(trees)}
            kept |= {"block_order": dl.integers(room), "next_side": dl.integers(2 * room)}
            kept |= {"row_order": dl.integers(self.rows), "next_entry": dl.integers(self.row_entries)}
        if self.has_paths:
            kept |= {"lever": (t["_lever_count"], 6), "slope": max(t["_slope_count"], 1)}
            kept |= {"path_length": len(t["is_implicit"])}
        if self.has_drives:
            kept |= {"drive": self.actuators, "own_force": (self.actuators, 2)}
        if self.has_activator:
            kept |= {"control": self.controls, "act_dot": self.activations}
        if self.has_lift:
            kept |= {"lift": (n + 1, 6)}
        if "reading_row" in t:
            kept |= {"reading_slope": len(t["reading_row"])}
        if self.is_deep:
            kept |= {"is_mass_plus_diagonal": dl.integers(), "hessian_factor": (n, 7), "hessian": self.hessian_room}
            of_newton |= {"articulated": (n + 1, 6, 6), "added": n}
        both = kept | {names: dl.transient(shape) for names, shape in of_newton.items()}
        return {name: shape for names, shape in both.items() for name in names.split()}
