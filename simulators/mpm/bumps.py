"""The contacts that hold a tool back: with other solids, and with particles that it has trapped.

A bump is a probe of one solid against another solid, of which one is free. A pin is a trapped particle against a
tool. Each becomes a row: two bodies, their arms to one point, a normal, and the least speed at which they must part.
"""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.mpm import barrier, geometry, probes, twists

_RECOVERY = 0.2  # the share of two solids' overlap that opens in a substep
_DEEPEST = 0.25  # the most overlap that counts, in cells
_SLACK = 0.004  # in cells a substep: a bump that is missed by less stalls no tool
_GLANCING = 1e-3  # the slope below which an axis's motion hardly counts as closing
_FARTHEST_BACK = 1.5  # the most that an axis loses, of its speed


@dl.bookkeeping(check_indices=False)
def find_bumps(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    """The last solids are the floor and the walls."""
    for probe in range(p.probe_solid.shape[0]):
        for k in range(p.solid_body.shape[0]):
            a, b = p.solid_body[p.probe_solid[probe]], p.solid_body[k]
            if a != b and (twists.is_free(p, a) or twists.is_free(p, b)):  # noqa: SIM102
                if probes.is_within(now, p, probe, k, 2 * now.stride + 0.5 / p.cells):
                    geometry.note(now, probe, k)


@dl.bookkeeping(check_indices=False)
def find_holds(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    """The bumps again, in their order, and then the pins."""
    if ti.static(p.has_free_tools):
        for pair in range(ti.min(now.bump_count, now.bump.shape[0])):
            geometry.note(now, now.bump[pair, 0], now.bump[pair, 1])
    for entry in range(ti.min(now.caught_count, now.caught.shape[0])):
        i = now.caught[entry, 0]
        for k in range(p.solids):
            if p.solid_body[k] < now.tool_x.shape[0] and barrier.is_pressing(now, next, p, i, k, barrier.MARGIN):
                geometry.note(now, i, k)
                now.hold_pins += 1
    now.rechecked = ti.select(now.pair_count > 0, now.x.shape[0], 0)


@func
def is_pin(now: dl.Frame, p: dl.Frame, row: Value) -> Value:
    if ti.static(p.has_free_tools):
        return row >= now.row_count - now.row_pins
    else:
        return True


@func
def bodies_of(now: dl.Frame, p: dl.Frame, row: Value) -> Value:
    """The normal leads from the second to the first. A pinned particle is part of the world."""
    first = now.tool_x.shape[0]
    if ti.static(p.has_free_tools):  # noqa: SIM102
        if not is_pin(now, p, row):
            first = p.solid_body[p.probe_solid[now.row[row, 0]]]
    return first, p.solid_body[now.row[row, 1]]


@dl.stage(check_indices=False)
def describe(now: dl.Frame, next: dl.Frame, p: dl.Frame, row: int) -> None:
    """A bump has no bounce, and the lesser of two frictions. A pin keeps a tool behind where its particle goes."""
    own, k = now.row[row, 0], now.row[row, 1]
    x, normal, closing, friction = 0 * now.solid_x[k], 0 * now.solid_x[k], 0.0, 0.0
    if is_pin(now, p, row):
        x = now.x[own]
        distance, normal = geometry.distance_and_normal(now, p, k, x)
        closing = distance - barrier.PINNED / p.cells + normal.dot(next.x[own] - x)
    elif ti.static(p.has_free_tools):
        x, normal, gap = probes.nearest(now, p, own, k)
        closing = ti.select(gap > 0, gap, _RECOVERY * ti.max(gap, -_DEEPEST / p.cells))
        friction = dl.minimum(p.solid_friction[p.probe_solid[own]], p.solid_friction[k])
    a, b = bodies_of(now, p, row)
    now.row_arms[row, 0], now.row_arms[row, 1] = x - now.body_centre[a], x - now.body_centre[b]
    now.row_normal[row], now.row_parting[row], now.row_friction[row] = normal, -closing / p.dt, friction


@func
def relative_velocity(now: dl.Frame, p: dl.Frame, row: Value, of: dl.Frame) -> Value:
    """`of` has each body's twist."""
    a, b = bodies_of(now, p, row)
    return twists.jacobian(now.row_arms[row, 0]) @ of[a] - twists.jacobian(now.row_arms[row, 1]) @ of[b]


@func
def closing_rates(now: dl.Frame, p: dl.Frame, row: Value, side: Value, body: Value) -> Value:
    """How fast each axis of a driven tool closes the row, or 0 if it does not."""
    push = (2 * side - 1) * twists.jacobian(now.row_arms[row, side]).transpose() @ now.row_normal[row]
    return ti.select(twists.is_free(p, body), 0, ti.max(push * now.planned[body], 0))


@dl.stage(check_indices=False)
def stall(now: dl.Frame, next: dl.Frame, p: dl.Frame, row: int) -> None:
    """A driven tool gives way to a row that nothing else can meet. Each of its axes slows by its part in the closing.

    So a press that has stalled still slides, and an axis that was told to rest does. A free tool that is squeezed
    has left half of what is missing to a row on its other side.
    """
    missing = now.row_parting[row] - now.row_normal[row].dot(relative_velocity(now, p, row, now.planned))
    excess = ti.select(is_pin(now, p, row), missing, 2 * missing - _SLACK / (p.cells * p.dt))
    if excess > 0:
        a, b = bodies_of(now, p, row)
        first, second = closing_rates(now, p, row, 0, a), closing_rates(now, p, row, 1, b)
        glancing = _GLANCING**2 * relative_velocity(now, p, row, now.planned).norm_sqr() + 1e-18
        rate = excess / (first.norm_sqr() + second.norm_sqr() + glancing)
        now.planned[a] *= 1 - ti.min(rate * first, _FARTHEST_BACK)
        now.planned[b] *= 1 - ti.min(rate * second, _FARTHEST_BACK)
