"""What applied forces and spatial tendons add to each body's `load`, as `mj_rnePostConstraint` counts them."""

import difflab as dl
from difflab.simulators.articulated.dynamics.softness import row_law
from difflab.simulators.articulated.sensing.bodies import place_of, shifted
from difflab.simulators.articulated.spatial import rotated, stage, three_of, wrench_at


@stage
def apply_load(now: dl.Frame, next: dl.Frame, p: dl.Frame, body: int) -> None:
    arm, first = rotated(now.xquat[p.body_link[body]], p.body_ipos[body]), p.first + 6 * body
    now.load[body] += wrench_at(arm, three_of(p.action, first), three_of(p.action, first + 3))


@stage
def add_transmitted_force(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    """A `path_force` lengthens the path. This is the part of its spring, its damper and its actuators."""
    now.path_force[p.follower_path[k]] += p.follower_gear[k] * now.tension[p.follower[k]]


@stage
def add_constraint_force(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    row = p.reading_row[k]
    if now.row_stiffness[row] > 0:
        force, _, _ = row_law(now, p, row, now.solved_row_acceleration[row] - now.row_aref[row])
        now.path_force[p.reading_transmission[k]] += now.reading_slope[k] * force


@stage
def pull_bodies(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    path, start, end = p.tendon_levers[k]
    wrench = now.path_force[path] * now.lever[k]
    now.load[start] -= shifted(wrench, -place_of(now, p, start))
    now.load[end] += shifted(wrench, -place_of(now, p, end))
