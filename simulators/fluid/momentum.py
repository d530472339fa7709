"""The momentum equation without its pressure, by Harlow and Welch's central differences (1965).

In a flow without divergence they keep both momentum and kinetic energy, so all the damping is the viscosity's.
"""

import difflab as dl
from difflab.language import Static, Value, func, ti
from difflab.simulators.fluid.grid import place, stride
from difflab.simulators.fluid.transport import LAST_SHARE

# The last stage has 2/3 of a substep's weight. With 3/4 of the density's change, buoyancy acts as at the middle.
_BUOYANT_SHARE = 0.75 * LAST_SHARE
_MOST_ENTERING = 0.75  # cells in a substep. With the highest viscosity, the pull of more would be unstable.


@func
def flux(now: dl.Frame, p: dl.Frame, component: Static, axis: Static, i: Value) -> Value:
    """Of one component, through the lower side along `axis` of the box around its face."""
    below, above = now.latest[component, i - stride(p, axis)], now.latest[component, i]
    speed = now.latest[axis, i] + now.latest[axis, i - stride(p, component)]
    return speed * (above + below) / 4 - p.viscosity * (above - below)


@func
def body_force(now: dl.Frame, p: dl.Frame, component: Static, i: Value) -> Value:
    force = p.force[component, i]
    if ti.static(p.is_driven):
        force += now.drive[component, i]
    if ti.static(component == p.dimension - 2):  # up is along minus the rows
        density = now.density_0.flat[i] + now.density_0.flat[i - p.row_stride]
        if ti.static(p.is_last):
            density += _BUOYANT_SHARE * (now.carried.flat[i] + now.carried.flat[i - p.row_stride] - density)
        force -= p.buoyancy * density / 2
    return force


@dl.stage(check_indices=False)
def accelerate(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    """One Euler step from the `latest` flow, mixed with the first."""
    i, share = p.start + k, p.twelfths / 12
    for component in ti.static(range(p.dimension)):
        force, first, latest = body_force(now, p, component, i), now.flow_0[component, i], now.latest[component, i]
        drag = (now.solid_viscosity * p.resistance[component, i] - p.implicit_drag[component, i]) * latest
        rate = force - drag
        for axis in ti.static(range(p.dimension)):
            rate += flux(now, p, component, axis, i) - flux(now, p, component, axis, i + stride(p, axis))
        pushed = first + share * (latest - first + p.dt * rate)
        now.free[component, i] = p.mobility[p.stage, component, i] * pushed
        if ti.static(p.is_last):  # the momentum that solids stop, but for the force on their own volume
            stopped = drag + p.blockage[component, i] * pushed / (share * p.dt)
            next.solid_force[component] += stopped - p.face_solid[component, i] * force


@dl.stage(check_indices=False)
def resist_backflow(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    """What enters by an open side comes from the wind outside. Else it brings its own energy, and a run blows up.

    Across the side this is Bernoulli's law: the pressure there is half the wind's square, less half the flow's.
    """
    component, i, outward = p.open_faces[k, 0], p.open_faces[k, 1], p.open_faces[k, 4]
    first, second = p.open_faces[k, 2], p.open_faces[k, 3]
    wind, wind_across = p.wind[component, i], (p.wind.flat[first] + p.wind.flat[second]) / 2
    if ti.static(p.has_deficit):
        wind, wind_across = now.outside[component], now.outside[p.open_faces[k, 5]]
    across = (now.latest.flat[first] + now.latest.flat[second]) / 2
    entering = -(dl.minimum(outward * across, 0.0) + dl.minimum(outward * wind_across, 0.0)) / 2
    change = dl.minimum(p.dt * entering, _MOST_ENTERING) * (wind - now.latest[component, i])
    now.free[component, i] += p.mobility[p.stage, component, i] * (p.twelfths / 12) * change


@dl.stage(check_indices=False)
def blow(now: dl.Frame, next: dl.Frame, p: dl.Frame, fan_and_slab: int, row: int, column: int) -> None:
    fan, slab = fan_and_slab // p.slabs, fan_and_slab % p.slabs
    for axis in ti.static(range(p.dimension)):
        reach = p.fan_rows[fan, row, axis] * p.fan_columns[fan, column, axis]
        if ti.static(p.dimension == 3):
            reach *= p.fan_slabs[fan, slab, axis]
        now.drive[axis, place(p, slab, row, column)] += p.action[p.dimension * fan + axis] * reach


@dl.stage(check_indices=False)
def actuate(now: dl.Frame, next: dl.Frame, p: dl.Frame, slab: int, row: int, column: int) -> None:
    first = p.offset + ((slab * p.rows + row) * p.columns + column) * ti.static(p.dimension)
    for axis in ti.static(range(p.dimension)):
        now.drive[axis, place(p, slab, row, column)] += p.action[first + axis]
