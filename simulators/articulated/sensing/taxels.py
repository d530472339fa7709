"""The tactile sensor: how deep each vertex of a mesh, a taxel, lies in what touches its body, and how it slides."""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.articulated.model.loading import BOX, CAPSULE, CYLINDER, ELLIPSOID, PLANE, SPHERE
from difflab.simulators.articulated.sensing.frames import pose_of, velocity_at
from difflab.simulators.articulated.sensing.shapes import in_frame
from difflab.simulators.articulated.spatial import bookkeeping, conjugate, quotient, rotated, stage


@func
def depth_in(kind: Value, size: Value, point: Value) -> Value:
    """Positive only inside. In a box and an ellipsoid it is MuJoCo's estimate, and not the least distance."""
    depth = 0.0
    if kind == PLANE:
        depth = -point[2]
    elif (kind == SPHERE) | (kind == CAPSULE):
        beyond = ti.max(abs(point[2]) - ti.select(kind == CAPSULE, size[1], 0), 0)
        depth = size[0] - dl.norm(ti.Vector([point[0], point[1], beyond]))
    elif kind == CYLINDER:
        depth = ti.min(size[0] - dl.norm(ti.Vector([point[0], point[1]])), size[1] - abs(point[2]))
    elif kind == ELLIPSOID:
        level = dl.norm(point / size)
        depth = quotient(level * (1 - level), dl.norm(point / size**2))
    elif (kind == BOX) & (abs(point) < size).all():
        gaps = size - abs(point)
        depth = (gaps**2 / size).min() * (size / gaps).norm()
    return depth


@bookkeeping
def mark_touching(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    """The geoms that have a contact with one that is welded to the sensor's."""
    for c in range(p.ties, now.blocks):
        for side in ti.static(range(2)):
            if p.is_welded[now.geoms[c, side]]:
                now.is_touching[now.geoms[c, 1 - side]] = 1


@stage
def read_taxel(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    """All depths come first, and then all speeds along each of the two tangents."""
    origin, turn = pose_of(now, p, p.first)
    place, count = origin + rotated(turn, p.taxel[k, 0]), p.taxel.shape[0]
    _, moving = velocity_at(now, p, p.frame_body[p.first], place)
    deepest = 0.0
    for g in range(now.is_touching.shape[0]):
        if now.is_touching[g]:
            frame = p.first_geom + p.geom_number[g]
            point, _ = in_frame(now, p, frame, place, place)
            depth = depth_in(p.frame_shape[frame], p.frame_size[frame], point)
            if depth > 0:
                _, other = velocity_at(now, p, p.geom_body[g], place)
                sliding, deepest = rotated(conjugate(turn), moving - other), ti.max(deepest, depth)
                for tangent in ti.static((1, 2)):
                    now.observation[p.offset + tangent * count + k] += abs(sliding.dot(p.taxel[k, tangent]))
    now.observation[p.offset + k] += deepest
