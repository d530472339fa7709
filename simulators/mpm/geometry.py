"""Solids in kernels: where they are, how far a point is from one, and which points are near.

A solid is one convex piece of an obstacle or a tool: a box with half-sides `solid_half`, grown by `solid_radius`.
So a sphere is a point and a radius, and a capsule a line and one. In 3-D it may be a cylinder about its first axis.
It belongs to a body. The tools are the first bodies, and the last is the world.
"""

import difflab as dl
from difflab.language import Static, Value, func, ti
from difflab.simulators.contact import FAR, direction
from difflab.simulators.mpm import twists
from difflab.simulators.mpm.rotation import cross_matrix
from difflab.simulators.mpm.sparse_grid import place_of


@func
def rotation_of(turn: Value, dimension: Static) -> Value:
    """The matrix of an angle, or of a quaternion (w, x, y, z) of any length."""
    if ti.static(dimension == 2):
        return ti.Matrix([[ti.cos(turn), -ti.sin(turn)], [ti.sin(turn), ti.cos(turn)]])
    else:
        cross = cross_matrix(ti.Vector([turn[1], turn[2], turn[3]]))
        return ti.Matrix.identity(float, 3) + 2 / turn.norm_sqr() * (turn[0] * cross + cross @ cross)


@func
def spun(spin: Value, arm: Value) -> Value:
    """The cross product of spin and arm. In 2-D a spin, like a torque, is one number."""
    if ti.static(arm.n == 2):
        return spin * ti.Vector([-arm[1], arm[0]])
    else:
        return spin.cross(arm)


@func
def velocity_at(now: dl.Frame, p: dl.Frame, body: Value, x: Value) -> Value:
    if ti.static(p.has_tools):
        v, spin = twists.parted(now.met[body])
        return v + spun(spin, x - now.body_centre[body])
    else:
        return 0 * x


@func
def carried(p: dl.Frame, k: Value, pivot: Value, turn: Value) -> Value:
    """The centre of a tool's solid k, and its axes as columns."""
    turned = rotation_of(turn, p.dimension)
    return pivot + turned @ p.solid_offset[k], turned @ p.solid_turn[k]


@dl.stage(check_indices=False)
def place(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    centre, axes = p.solid_offset[k], p.solid_turn[k]
    if ti.static(p.has_tools):
        tool = p.solid_body[k]
        if tool < now.tool_x.shape[0]:
            centre, axes = carried(p, k, now.tool_x[tool], now.tool_turn[tool])
    now.solid_x[k], now.solid_axes[k] = centre, axes


@func
def from_box(y: Value, half: Value) -> Value:
    """The signed distance from a box about the origin, and its gradient."""
    beyond = ti.select(y > half, y - half, ti.select(y <= -half, y + half, 0))
    normal, distance = direction(beyond)
    if distance == 0:
        depths = abs(y) - half
        distance = dl.maximum(depths)
        normal, _ = direction(ti.select(depths == depths.max(), ti.select(y < 0, -1.0, 1.0), 0))
    return distance, normal


@func
def from_solid(p: dl.Frame, k: Value, y: Value) -> Value:
    """The same for solid k, in its own axes."""
    distance, normal, half = 0.0, 0 * y, p.solid_half[k]
    if ti.static(p.has_cylinders):  # a cylinder's section is that of a box which is long in its third axis
        is_round = p.solid_is_cylinder[k] != 0
        outward, radius = direction(ti.Vector([y[1], y[2]]))
        section = ti.select(is_round, ti.Vector([y[0], radius, 0]), y)
        distance, flat = from_box(section, ti.Vector([half[0], half[1], ti.select(is_round, FAR, half[2])]))
        normal = ti.select(is_round, ti.Vector([flat[0], flat[1] * outward[0], flat[1] * outward[1]]), flat)
    else:
        distance, normal = from_box(y, half)
    return distance - p.solid_radius[k], normal


@func
def distance_and_normal(now: dl.Frame, p: dl.Frame, k: Value, x: Value) -> Value:
    axes = now.solid_axes[k]
    distance, normal = from_solid(p, k, axes.transpose() @ (x - now.solid_x[k]))
    return distance, axes @ normal


@func
def least_distance(now: dl.Frame, p: dl.Frame, k: Value, x: Value) -> Value:
    """A quick lower bound of the distance outside: that from the box around a cylinder, and exact for the others."""
    beyond = ti.max(abs(now.solid_axes[k].transpose() @ (x - now.solid_x[k])) - p.solid_half[k], 0)
    return beyond.norm() - p.solid_radius[k]


@func
def point(now: dl.Frame, p: dl.Frame, i: Value) -> Value:
    if ti.static(p.of_nodes):
        return place_of(now, p, i) / p.cells
    else:
        return now.x[i]


@dl.bookkeeping(check_indices=False)
def find_clearance(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int) -> None:
    """How far a particle or node is from where any solid acts. This has lanes, and spares most the search for pairs."""
    x, least = point(now, p, i), FAR
    for k in range(p.solids):
        least = ti.min(least, least_distance(now, p, k, x) - p.solid_softness[k])
    now.clearance[i] = least


@dl.bookkeeping(check_indices=False)
def find_stride(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    """The farthest that a point of any solid moves in this substep."""
    for k in range(p.solids):
        body = p.solid_body[k]
        arm = (now.solid_x[k] - now.body_centre[body]).norm() + p.solid_half[k].norm() + p.solid_radius[k]
        v, spin = twists.parted(now.twist[body])
        now.stride = ti.max(now.stride, p.dt * (v.norm() + (spin * ti.Vector.one(float, p.dimension)).norm() * arm))


@func
def note(now: dl.Frame, i: Value, k: Value) -> None:
    """Add to the list of pairs that the stage is bound to."""
    pair = ti.atomic_add(now.pair_count, 1)
    if pair < now.pair.shape[0]:
        now.pair[pair, 0], now.pair[pair, 1] = i, k
