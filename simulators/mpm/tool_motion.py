"""Tools as rigid bodies. An action sets a driven one's velocity and spin. A free one follows Newton and Euler.

A tool's twist is first that which the material has `met`, then what is `planned` after its impulses and the bumps,
and for a free one `final`, after the pins. A body's centre is a driven tool's pivot, or a free one's centre of mass.
"""

import difflab as dl
from difflab.language import Static, Value, func, ti
from difflab.simulators.body_sense import GAIN
from difflab.simulators.mpm import geometry, twists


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
    v, spin = p.retained * now.tool_v[tool], p.retained * now.tool_spin[tool]
    if ti.static(p.has_driven_tools):  # noqa: SIM102
        if p.tool_action[tool] >= 0:
            v, spin = commanded(p, p.tool_action[tool])
    now.met[tool] = twists.joined(v, spin)


@func
def reaction(now: dl.Frame, body: Value) -> Value:
    """The material's wrench, had the body kept its twist."""
    return twists.joined(now.body_impulse[body], now.body_moment[body])


@func
def weight(now: dl.Frame, p: dl.Frame, tool: Value) -> Value:
    """It comes after the material has met the tool. Were it before, a tool that friction holds would creep uphill."""
    return twists.joined(p.tool_mass[tool] * p.dt * p.gravity[:], 0 * now.body_moment[tool])


@dl.stage(check_indices=False)
def load(now: dl.Frame, next: dl.Frame, p: dl.Frame, body: int) -> None:
    """What `tool_solver.py` needs. A body that is not free has a mass of 1 and no wrench, and so no change."""
    mass, wrench = ti.Matrix.identity(float, twists.SIZE[p.dimension]), 0 * now.met[body]
    if twists.is_free(p, body):
        inertia = p.tool_inertia[body]
        if ti.static(p.dimension == 3):
            turned = geometry.rotation_of(now.tool_turn[body], p.dimension)
            inertia = turned @ inertia @ turned.transpose()
        mass = twists.mass_matrix(p.tool_mass[body], inertia, p.dimension)
        wrench = reaction(now, body) + weight(now, p, body)
    now.bare_mass[body], now.coated_mass[body], now.coated_wrench[body] = mass, mass + now.coat[body], wrench


@dl.stage(check_indices=False)
def plan(now: dl.Frame, next: dl.Frame, p: dl.Frame, tool: int) -> None:
    if ti.static(p.has_free_tools):
        now.planned[tool] = now.met[tool] + now.change[tool]
        if twists.is_free(p, tool):
            spent = now.bare_mass[tool] @ now.change[tool]
            now.unspent_wrench[tool] = now.coated_wrench[tool] + now.drag_wrench[tool] - spent
    else:
        now.planned[tool] = now.met[tool]


@dl.stage(check_indices=False)
def settle(now: dl.Frame, next: dl.Frame, p: dl.Frame, tool: int) -> None:
    now.final[tool] = now.planned[tool] + now.change[tool]


@dl.stage(check_indices=False)
def report_wrench(now: dl.Frame, next: dl.Frame, p: dl.Frame, tool: int) -> None:
    """The state's force and torque are means over the step so far."""
    wrench = reaction(now, tool)
    if ti.static(p.has_free_tools):
        wrench += now.drag_wrench[tool]
    impulse, moment = twists.parted(wrench)
    share, unit = 1 / (p.substep + 1.0), p.unit_mass / p.dt
    next.tool_force[tool] = (1 - share) * now.tool_force[tool] + share * unit * impulse
    next.tool_torque[tool] = (1 - share) * now.tool_torque[tool] + share * unit * moment


@func
def turned_by(turn: Value, angle: Value, dimension: Static) -> Value:
    """In 3-D, `angle` is a vector a, whose quaternion is along (1, tan(|a| / 2) a / |a|): here, to fourth order."""
    if ti.static(dimension == 2):
        return turn + angle
    else:
        half, axis = (0.5 + angle.norm_sqr() / 24) * angle, ti.Vector([turn[1], turn[2], turn[3]])
        real, rest = turn[0] - half.dot(axis), axis + turn[0] * half + half.cross(axis)
        return ti.Vector([real, rest[0], rest[1], rest[2]]) / ti.sqrt(real * real + rest.norm_sqr())


@func
def pose_ahead(now: dl.Frame, p: dl.Frame, tool: Value) -> Value:
    """Its pivot and its turn, after a substep with its `twist`."""
    v, spin = twists.parted(now.twist[tool])
    turn = turned_by(now.tool_turn[tool], p.dt * spin, p.dimension)
    before, after = geometry.rotation_of(now.tool_turn[tool], p.dimension), geometry.rotation_of(turn, p.dimension)
    return now.tool_x[tool] + p.dt * v - (after - before) @ p.tool_centre[tool], turn


@dl.stage(check_indices=False)
def move(now: dl.Frame, next: dl.Frame, p: dl.Frame, tool: int) -> None:
    (v, spin), (pivot, turn) = twists.parted(now.twist[tool]), pose_ahead(now, p, tool)
    next.tool_x[tool], next.tool_turn[tool], next.tool_v[tool] = pivot, turn, v
    if ti.static(p.dimension == 3):  # noqa: SIM102
        if twists.is_free(p, tool):  # it keeps its angular momentum as it turns
            before, after = geometry.rotation_of(now.tool_turn[tool], 3), geometry.rotation_of(turn, 3)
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
