"""The poses and motions of frames: of bodies, their inertias, geoms, sites and cameras, which share one numbering.

A stage reads the frames from `p.first` on, as the frame `p.reference` sees them. Frame 0 is the world's.
"""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.articulated.sensing.entries import report
from difflab.simulators.articulated.spatial import at_point, conjugate, joined, matrix, product, rotated, stage, three


@func
def pose_of(now: dl.Frame, p: dl.Frame, frame: Value) -> Value:
    link = p.body_link[p.frame_body[frame]]
    turn = now.xquat[link]
    return now.xpos[link] + rotated(turn, p.frame_pos[frame]), product(turn, p.frame_quat[frame])


@func
def velocity_at(now: dl.Frame, p: dl.Frame, body: Value, place: Value) -> Value:
    """A body's spin, and the velocity of its point at a place."""
    velocity = now.velocity[p.body_dof[body]]
    return three(velocity, 0), at_point(velocity, place - now.xpos[p.body_origin[body]])


@func
def acceleration_of(now: dl.Frame, p: dl.Frame, body: Value) -> Value:
    """The spatial one, less gravity's: what an accelerometer feels."""
    d = p.body_dof[body]
    return now.drift[d] + now.solved_acceleration[d] - joined(0 * p.gravity[:], p.gravity[:])


@stage
def read_body_pose(now: dl.Frame, next: dl.Frame, p: dl.Frame, body: int) -> None:
    """It needs no table of frames."""
    link = p.body_link[body]
    report(now, p, body, ti.Vector([*now.xpos[link], *now.xquat[link]]))


@stage
def read_place(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    place, _ = pose_of(now, p, p.first + k)
    origin, turn = pose_of(now, p, p.reference)
    report(now, p, k, rotated(conjugate(turn), place - origin))


@func
def relative_turn(now: dl.Frame, p: dl.Frame, k: Value) -> Value:
    _, own = pose_of(now, p, p.first + k)
    _, turn = pose_of(now, p, p.reference)
    return product(conjugate(turn), own)


@stage
def read_turn(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    report(now, p, k, relative_turn(now, p, k))


@stage
def read_axes(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    """A rotation matrix, row by row."""
    axes = matrix(relative_turn(now, p, k))
    report(now, p, k, ti.Vector([axes[i // 3, i % 3] for i in ti.static(range(9))]))


@stage
def read_velocity(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    """Angular and then linear, along the axes of the frame `p.along`."""
    place, _ = pose_of(now, p, p.first + k)
    _, turn = pose_of(now, p, p.along)
    spin, moving = velocity_at(now, p, p.frame_body[p.first + k], place)
    other_spin, other_moving = velocity_at(now, p, p.frame_body[p.reference], place)
    back = conjugate(turn)
    report(now, p, k, joined(rotated(back, spin - other_spin), rotated(back, moving - other_moving)))


@stage
def read_acceleration(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    """Likewise, but always against the world."""
    body = p.frame_body[p.first + k]
    place, _ = pose_of(now, p, p.first + k)
    _, turn = pose_of(now, p, p.along)
    spin, moving = velocity_at(now, p, body, place)
    spatial, back = acceleration_of(now, p, body), conjugate(turn)
    linear = at_point(spatial, place - now.xpos[p.body_origin[body]]) + spin.cross(moving)
    report(now, p, k, joined(rotated(back, three(spatial, 0)), rotated(back, linear)))


@stage
def read_magnetism(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    _, turn = pose_of(now, p, p.first)
    report(now, p, 0, rotated(conjugate(turn), p.magnetic[:]))
