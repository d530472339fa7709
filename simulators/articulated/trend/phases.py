"""The stages and fields that the trend adds to a robot's step."""

import difflab as dl
from difflab.simulators.articulated.dynamics import newton, rows, tree
from difflab.simulators.articulated.phases import Names, Shapes, Stages, as_surrogates
from difflab.simulators.articulated.structure import Structure
from difflab.simulators.articulated.trend import last_substep, onset, release

_FACTORS = "hessian", "hessian_factor"  # the second is a deep tree's
# The rounding of the secants' factors must not change the precision of a rollout.
_OWN_FACTORS = {name: f"secant_{name}" for name in (*_FACTORS, "rounding")}
_EXACT_BY = 'impacts="exact"'


def _has_limits(s: Structure) -> bool:
    return bool((s.t["row_kind"] == rows.LIMIT).any())


class TrendPhases:
    def __init__(self, structure: Structure) -> None:
        self._s, self._has_limits = structure, _has_limits(structure)
        self._solver = {"is_elliptic": structure.is_elliptic, **structure.solver, **_OWN_FACTORS}

    @staticmethod
    def has_impacts(structure: Structure) -> bool:
        return structure.has_contacts or _has_limits(structure)

    def find_secants(self, names: Names, moment: int) -> Stages:
        """They end the search for the acceleration, so that its substitute takes their Hessian."""
        last = {name: f"last_{name}" for name in ("bias", "aref", "stiffness", "row_aref", "row_stiffness")}
        options = {**self._solver, "moment": moment, "has_gaps": self._s.has_gaps}
        sweeps = [
            last_substep.pose_last_substep.bind(**options, is_trial=moment > 0),
            newton.find_acceleration.bind(**self._solver, **last, qacc="retreat"),
            release.find_partings.bind(**options),
            onset.factorise_secants.bind(**options),
        ]
        return as_surrogates(sweeps, names, _EXACT_BY)

    def exert_secants(self, names: Names) -> Stages:
        s = self._s
        of_blocks = s.over_blocks(onset.add_block_secant, names).bind(has_gaps=s.has_gaps, is_elliptic=s.is_elliptic)
        of_rows = onset.exert_row_secant.over(s.row_entries)
        return as_surrogates([of_blocks] * s.has_contacts + [of_rows] * self._has_limits, names, _EXACT_BY)

    def solve_release(self, names: Names) -> dl.Solve:
        """The accelerations in the first solve's residual may not be used outside it, so they are found again."""
        s, counted = self._s, ("released_dofs", "released_entries", "release", "release_force")
        dofs, entries, unknown, force = (names.get(name, name) for name in counted)
        of_contacts = [
            tree.accelerate_dof.over(s.dofs, count=dofs, in_order=True).bind(force="unused_force"),
            s.over_blocks(release.release_block, names).bind(has_gaps=s.has_gaps),
            tree.project_wrench.over(s.dofs, count=dofs, in_order=True),
        ]
        of_limits = [stage.over(s.row_entries, count=entries) for stage in (rows.accelerate_row, release.release_row)]
        own = {name: f"release_{name}" for name in ("acceleration", "row_acceleration", "wrench", "force")}
        residual = [sweep.bind(**own) for sweep in of_contacts * s.has_contacts + of_limits * self._has_limits]
        find = release.find_release.over(s.dofs, count=dofs).bind(**self._solver)
        return dl.Solve(
            unknown,
            force,
            find=as_surrogates([find], names, _EXACT_BY),
            stages=as_surrogates(residual, names, _EXACT_BY),
            tolerance=None,
            substitute=release.by_hessian_if_released,
        )

    def add_release(self, names: Names, sixths: int) -> Stages:
        """For so many sixths of the substep."""
        sweep = release.add_release.over(self._s.dofs, count=names.get("released_dofs", "released_dofs"))
        return as_surrogates([sweep.bind(sixths=sixths)], names, _EXACT_BY)

    def extend_scratch(self, kept: Shapes, transient: Shapes) -> tuple[Shapes, Shapes]:
        """No derivative needs the Hessian of the values any more."""
        n, room, size, row_count = self._s.dofs, self._s.room, self._s.t["_block_size"], self._s.rows
        factors = {name: kept[name] for name in _FACTORS if name in kept}
        own_kept = {
            **{_OWN_FACTORS[name]: shape for name, shape in factors.items()},
            "secant_rounding": 3,
            "released_dofs released_entries": dl.integers(),
            "has_secant": dl.integers(room),
            "slope_change": (room, size, size),
            "jump force_change loss": (room, size),
            "timing lag lead": (room, 2),
            "row_lag row_lead": (row_count, 2),
            "row_slope_change": (row_count, 3),
            "row_loss release_row_acceleration": row_count,
            "release release_force unused_force": n,
            "release_acceleration release_wrench": (n + 1, 6),
        }
        own_transient = {
            "dof_travel dof_speedup last_bias retreat upheld": n,
            "present_miss last_aref": (room, size),
            "last_stiffness travel speedup normal_force swing": (room,),
            "present_row_miss last_row_aref last_row_stiffness row_travel row_speedup": row_count,
        }
        others = {name: shape for name, shape in kept.items() if name not in factors}
        return others | own_kept, transient | factors | own_transient
