"""Tools as rigid bodies. An action sets a driven one's velocity and spin. A free one follows Newton and Euler.

`body_v` and `body_spin` are what the material meets, and `final_v` and `final_spin` what the tool then moves with.
A body's centre is a driven tool's pivot, or a free one's centre of mass. Only a free one has an inverse mass.
"""

import torch
from torch import Tensor

import difflab as dl
from difflab.language import Static, Value, func, ti
from difflab.simulators.body_sense import GAIN
from difflab.simulators.contact import STILL
from difflab.simulators.mpm import geometry

_PROBE = 0.5  # the radius of a probe, in cells
_RECOVERY = 0.2  # the share of two solids' overlap that opens in a substep
_DEEPEST = 0.25  # the most overlap that counts, in cells


@func
def times(matrix: Value, vector: Value, dimension: Static) -> Value:
    """For inertias, which in 2-D are numbers."""
    if ti.static(dimension == 2):
        return matrix * vector
    else:
        return matrix @ vector


@func
def commanded(p: dl.Frame, first: Value) -> Value:
    v = ti.Vector([p.action[first + axis] for axis in ti.static(range(p.dimension))])
    if ti.static(p.dimension == 2):
        return v, p.action[first + 2]
    else:
        return v, ti.Vector([p.action[first + 3 + axis] for axis in ti.static(range(3))])


@dl.stage(check_indices=False)
def steer(now: dl.Frame, next: dl.Frame, p: dl.Frame, tool: int) -> None:
    turned = geometry.rotation_of(now.tool_turn[tool], p.dimension)
    now.body_centre[tool] = now.tool_x[tool] + turned @ p.tool_centre[tool]
    v, spin = p.retained * now.tool_v[tool] + p.dt * p.gravity[:], p.retained * now.tool_spin[tool]
    if ti.static(p.has_driven_tools):  # noqa: SIM102
        if p.tool_action[tool] >= 0:
            v, spin = commanded(p, p.tool_action[tool])
    now.body_v[tool], now.body_spin[tool] = v, spin
    if ti.static(p.dimension == 2):
        now.inverse_inertia[tool] = p.tool_inverse_inertia[tool]
    else:
        now.inverse_inertia[tool] = turned @ p.tool_inverse_inertia[tool] @ turned.transpose()


@dl.stage(check_indices=False)
def recoil(now: dl.Frame, next: dl.Frame, p: dl.Frame, tool: int) -> None:
    """The state's force and torque are means over the step so far."""
    impulse, moment = now.body_impulse[tool], now.body_moment[tool]
    now.final_v[tool] = now.body_v[tool] + p.body_inverse_mass[tool] * impulse
    now.final_spin[tool] = now.body_spin[tool] + times(now.inverse_inertia[tool], moment, p.dimension)
    share, unit = 1 / (p.substep + 1.0), p.unit_mass / p.dt
    next.tool_force[tool] = (1 - share) * now.tool_force[tool] + share * unit * impulse
    next.tool_torque[tool] = (1 - share) * now.tool_torque[tool] + share * unit * moment


@func
def probe_and_gap(now: dl.Frame, p: dl.Frame, probe: Value, k: Value) -> Value:
    """A probe is a ball in a corner or an edge of a solid: its point nearest to solid k, the normal and the gap.

    A sharp corner would not do. Where two boxes are flush, it would find the other's side nearer than its top.
    """
    own = p.probe_solid[probe]
    inset = dl.minimum(dl.minimum(p.solid_half[own]), _PROBE / p.cells)
    centre = now.solid_x[own] + now.solid_axes[own] @ (p.probe_corner[probe] * (p.solid_half[own] - inset))
    distance, normal = geometry.distance_and_normal(now, p, k, centre)
    return centre - (p.solid_radius[own] + inset) * normal, normal, distance - p.solid_radius[own] - inset


@dl.bookkeeping(check_indices=False)
def find_bumps(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    """On one thread, since their order matters. The last solids are the floor and the walls."""
    for probe in range(p.probe_solid.shape[0]):
        for k in range(p.solid_body.shape[0]):
            a, b = p.solid_body[p.probe_solid[probe]], p.solid_body[k]
            if a != b and p.body_inverse_mass[a] + p.body_inverse_mass[b] > 0:
                _x, _normal, gap = probe_and_gap(now, p, probe, k)
                if gap < 2 * now.stride + 0.5 / p.cells:
                    geometry.note(now, probe, k)


@func
def mobility(now: dl.Frame, p: dl.Frame, body: Value, x: Value, along: Value) -> Value:
    """The velocity at x for an impulse `along` there."""
    arm = x - now.body_centre[body]
    spin = times(now.inverse_inertia[body], arm.cross(along), p.dimension)
    return p.body_inverse_mass[body] * along + geometry.spun(spin, arm)


@func
def strike(now: dl.Frame, p: dl.Frame, body: Value, x: Value, impulse: Value) -> None:
    now.final_v[body] += p.body_inverse_mass[body] * impulse
    now.final_spin[body] += times(now.inverse_inertia[body], (x - now.body_centre[body]).cross(impulse), p.dimension)


@func
def final_velocity(now: dl.Frame, body: Value, x: Value) -> Value:
    return now.final_v[body] + geometry.spun(now.final_spin[body], x - now.body_centre[body])


@dl.stage(check_indices=False)
def bump(now: dl.Frame, next: dl.Frame, p: dl.Frame, pair: int) -> None:
    """One impulse between a free tool and another solid, with no bounce, and the lesser of their frictions."""
    probe, k = now.bump[pair, 0], now.bump[pair, 1]
    a, b = p.solid_body[p.probe_solid[probe]], p.solid_body[k]
    x, normal, gap = probe_and_gap(now, p, probe, k)
    relative = final_velocity(now, a, x) - final_velocity(now, b, x)
    wanted = ti.select(gap > 0, -gap, _RECOVERY * ti.min(-gap, _DEEPEST / p.cells)) / p.dt
    if wanted > relative.dot(normal):
        response = mobility(now, p, a, x, normal) + mobility(now, p, b, x, normal)
        load = (wanted - relative.dot(normal)) / response.dot(normal)
        after = relative + load * response
        slip = after - after.dot(normal) * normal
        speed = ti.sqrt(slip.norm_sqr() + (STILL * load * response.dot(normal)) ** 2 + 1e-24)
        along = slip / speed
        # Where nothing slips, `along` is short, and the normal's mobility makes up the rest.
        ease = along.dot(mobility(now, p, a, x, along) + mobility(now, p, b, x, along))
        ease += (1 - along.norm_sqr()) * response.dot(normal)
        most = dl.minimum(p.solid_friction[p.probe_solid[probe]], p.solid_friction[k]) * load
        impulse = load * normal - ti.min(speed / ease, most) * along
        strike(now, p, a, x, impulse)
        strike(now, p, b, x, -impulse)


@func
def turned_by(turn: Value, angle: Value, dimension: Static) -> Value:
    """In 3-D, `angle` is a vector a, whose quaternion is along (1, tan(|a| / 2) a / |a|): here, to fourth order."""
    if ti.static(dimension == 2):
        return turn + angle
    else:
        half, axis = (0.5 + angle.norm_sqr() / 24) * angle, ti.Vector([turn[1], turn[2], turn[3]])
        real, rest = turn[0] - half.dot(axis), axis + turn[0] * half + half.cross(axis)
        return ti.Vector([real, rest[0], rest[1], rest[2]]) / ti.sqrt(real * real + rest.norm_sqr())


@dl.stage(check_indices=False)
def move(now: dl.Frame, next: dl.Frame, p: dl.Frame, tool: int) -> None:
    v, spin = now.final_v[tool], now.final_spin[tool]
    turn = turned_by(now.tool_turn[tool], p.dt * spin, p.dimension)
    before, after = geometry.rotation_of(now.tool_turn[tool], p.dimension), geometry.rotation_of(turn, p.dimension)
    next.tool_x[tool] = now.tool_x[tool] + p.dt * v - (after - before) @ p.tool_centre[tool]
    next.tool_turn[tool], next.tool_v[tool] = turn, v
    if ti.static(p.dimension == 3):  # noqa: SIM102
        if p.tool_action[tool] < 0:  # it keeps its angular momentum as it turns
            momentum = before @ (p.tool_inertia[tool] @ (before.transpose() @ spin))
            spin = after @ (p.tool_inverse_inertia[tool] @ (after.transpose() @ momentum))
    next.tool_spin[tool] = spin


@func
def seen_of(now: dl.Frame, p: dl.Frame, tool: Value) -> Value:
    turn, spin, torque = now.tool_turn[tool], now.tool_spin[tool], now.tool_torque[tool]
    if ti.static(p.dimension == 2):
        return ti.Vector([ti.cos(turn), ti.sin(turn)]), ti.Vector([spin]), ti.Vector([torque])
    else:
        return turn, spin, torque


@func
def show(now: dl.Frame, first: Value, values: Value) -> Value:
    for entry in ti.static(range(values.n)):
        now.observation[first + entry] = GAIN * values[entry]
    return first + values.n


@dl.stage(check_indices=False)
def sense(now: dl.Frame, next: dl.Frame, p: dl.Frame, tool: int) -> None:
    turn, spin, torque = seen_of(now, p, tool)
    place = show(now, show(now, p.offset + tool * OBSERVED[p.dimension], now.tool_x[tool]), turn)
    place = show(now, show(now, place, now.tool_v[tool]), spin)
    show(now, show(now, place, now.tool_force[tool]), torque)


OBSERVED = {2: 10, 3: 19}  # numbers for each tool


def observe(state: dl.State) -> Tensor:
    """`sense`, in torch."""
    if state.tool_x.shape[2] == 2:
        turn = torch.stack([state.tool_angle.cos(), state.tool_angle.sin()], 2)
        spin, torque = state.tool_spin[..., None], state.tool_torque[..., None]
    else:
        turn, spin, torque = state.tool_quaternion, state.tool_spin, state.tool_torque
    return GAIN * torch.cat([state.tool_x, turn, state.tool_v, spin, state.tool_force, torque], 2).flatten(1)
