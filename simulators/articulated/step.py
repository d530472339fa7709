"""One step of a robot, as a list of phases. The sizes are data, so all robots share their stages' code."""

from typing import Any

import difflab as dl
from difflab.simulators.articulated.collision.search import ContactSearch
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
from difflab.simulators.articulated.model.inputs import sizes
from difflab.simulators.articulated.model.loading import Model
from difflab.simulators.articulated.model.topology import Tables, is_on
from difflab.simulators.articulated.phases import Names, Shapes, Stages, needed, one_by_one
from difflab.simulators.articulated.reach import ReachPhase
from difflab.simulators.articulated.scratch import kept_fields, solver_fields
from difflab.simulators.articulated.structure import Structure
from difflab.simulators.articulated.trend.phases import TrendPhases

_RUNGE_KUTTA = (1, 1), (2, 1), (2, 2), (1, 0)  # each trial's sixths of the step, and the halves to the next


class StepBuilder(Structure):
    """Without `moves_mocap`, mocap bodies are where the state has them, whatever the action."""

    def __init__(
        self, m: Model, t: Tables, moves_mocap: bool = True, follows_trend: bool = False, has_reach: bool = False
    ) -> None:
        super().__init__(m, t)
        self.moves_mocap, self.search = moves_mocap, ContactSearch(m, t)
        self.trend = TrendPhases(self) if follows_trend and TrendPhases.has_impacts(self) else None
        self.reach = ReachPhase(self.search) if has_reach else None

    def step(self) -> dl.Step:
        rest = self.runge_kutta() if self.m.integrator == "RK4" else self.euler()
        start = integration.start_place.over(len(self.m.qpos0)), integration.start_velocity.over(self.dofs)
        kept = needed(self.kept_inputs(), {})
        stages: Stages = [*start, rest, *kept, rounding.check_places, rounding.judge_rounding]
        scratch, size = self.scratch() | self.shared_scratch(), sum(sizes(self.m).values())
        return dl.Step(stages, scratch=scratch, action_size=size, float64_if="needs_float64")

    def scratch(self) -> Shapes:
        """The fields of one search for an acceleration."""
        kept, transient = kept_fields(self), solver_fields(self)
        if self.trend:
            kept, transient = self.trend.extend_scratch(kept, transient)
        kept |= self.search.geom_fields() | self.search.list_fields(self.room)
        kept |= self.reach.fields() if self.reach else {}
        return one_by_one(kept | {names: dl.transient(shape) for names, shape in transient.items()})

    def shared_scratch(self) -> Shapes:
        """The fields that all the searches of a substep add to."""
        counts = "blocks_needed", "needs_float64", *["near_needed"] * self.search.is_crowd
        of_reach = self.reach.shared_fields() if self.reach else {}
        return {**dict.fromkeys(counts, dl.integers()), "rounding": 3, **of_reach}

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
        before = [
            *needed([*self.places(), *self.velocities(), *self.contacts(names)], names),
            *(self.reach.stages(names) if self.reach else []),
            *needed([*self.forces(moment), *self.limits()], names),
        ]
        soft = {**names, "qacc": names.get("soft_qacc", "soft_qacc")} if self.has_noslip else names
        solved = self.solve(soft, moment), newton.check_residual.bind(**soft, **self.solver)
        released = [self.trend.solve_release(soft)] if self.trend else []
        return [*before, *solved, *released, *needed(self.noslip() * self.has_noslip, names)]

    def noslip(self) -> Stages:
        """From `soft_qacc` to `qacc`."""
        options = {"is_elliptic": self.is_elliptic, "by_islands": self.by_islands}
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

    def contacts(self, names: Names) -> Stages:
        return [
            *self.search.bound_geoms(names),
            *self.search.list_contacts(names, self.room),
            blocks.tie.over(int(self.t["ties"])),
            *[self.over_blocks(blocks.soften_contact, names).bind(has_gaps=self.has_gaps)] * self.has_contacts,
        ]

    def solve(self, names: Names, moment: int) -> dl.Solve:
        """Its residual is inverse dynamics: M qacc + bias - Jᵀ f."""
        cone = {"is_elliptic": self.is_elliptic}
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
            self.over_blocks(blocks.find_block_force, names).bind(**cone),
        ]
        projection = [
            self.over_blocks(blocks.exert_block, names),
            tree.project_wrench.over(self.dofs, in_order=True),
            blocks.add_bias.over(self.dofs),
        ]
        unknown, force, tolerance = (names.get(name, name) for name in ("qacc", "force", "tolerance"))
        find, residual = needed(find, names), needed(residual, names)
        if self.trend:
            find += self.trend.find_secants(names, moment)
            residual += self.trend.exert_secants(names)
        residual += needed(projection, names)
        substitute = newton.by_deep_hessian if self.is_deep else newton.by_hessian
        substitute = newton.by_islands_hessian if self.by_islands else substitute
        return dl.Solve(unknown, force, find=find, stages=residual, tolerance=tolerance, substitute=substitute)

    def euler(self) -> dl.Step:
        is_damped = self.m.integrator == "implicitfast" or is_on(self.m, "eulerdamp", "damper")
        ending = [integration.kick.over(self.dofs), integration.move.over(self.coordinates)]
        ending += self.trend.add_release({}, sixths=6) if self.trend else []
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
                *(self.trend.add_release(names, sixths) if self.trend else []),
            ]
            own = {"act_dot": names.get("act_dot", "act_dot"), "following_act": following.get("act", "following_act")}
            stages += needed(
                [actuators.weigh_activation.over(self.activations).bind(sixths=sixths, halves=halves)], own
            )
            moment = halves
        stages += needed([actuators.advance_activation.over(self.activations)], {"act_dot": "whole_act_dot"})
        return dl.Step([*stages, integration.move.over(self.coordinates).bind(shift="whole_shift")], scratch=scratch)
