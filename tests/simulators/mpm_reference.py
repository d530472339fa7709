"""MLS-MPM in plain torch, on a dense grid, with the rotation found another way."""

import math
from types import SimpleNamespace

import torch

from difflab.simulators import Box, Capsule, HalfSpace, Sphere


def rotation(F):
    """Newton's iteration for the polar decomposition, which autograd follows at repeated singular values."""
    R = F
    for _ in range(8):
        R = (R + R.inverse().mT) / 2
    return R


def squeezed(F, R, mu, lam):
    """The same as `stiffening`, in test_mpm.py."""
    J = F.det()[:, None, None]
    return 2 * mu * (F - R) @ F.mT + lam * (J**3 - 1) * torch.eye(F.shape[1]).to(F)


def respond(material, F, mu, lam, yield_strain, friction_angle):
    """The deformation that is kept, and its stress."""
    d, J = F.shape[1], F.det()[:, None, None]
    eye = torch.eye(d).to(F)
    if material == "liquid":
        return eye + (J - 1) * eye[0].diag(), (lam + 2 * mu / 3) * J * (J - 1) * eye
    if material == "neo-hookean":
        return F, mu * (F @ F.mT - eye) + lam * J * (J - 1) * eye
    R = rotation(F)
    if callable(material):
        return F, squeezed(F, R, mu, lam)
    bulk = lam + 2 * mu / d
    pressure = bulk * torch.where(J < 1 - 1e-4, 1 - J, (1 + 1e-4 - J).relu() ** 2 / 4e-4)
    if material == "sand":
        yield_strain = math.sqrt(2) * friction_angle.tan() * pressure / (2 * mu)
    if material in ("plastic", "sand"):
        S = R.mT @ F
        mean = S.diagonal(dim1=1, dim2=2).mean(1)[:, None, None] * eye
        shear = ((S - mean).square().sum((1, 2), keepdim=True) + 1e-300).sqrt()
        S = mean + (S - mean) * yield_strain / torch.maximum(shear, yield_strain)
        F = R @ S * (J / S.det()[:, None, None]) ** (1 / d)
    if material == "sand":
        return F, 2 * mu * deviator(F @ R.mT) - pressure * eye
    return F, 2 * mu * (F - R) @ F.mT + lam * J * (J - 1) * eye


def deviator(matrix):
    mean = matrix.diagonal(dim1=1, dim2=2).mean(1)[:, None, None]
    return (matrix + matrix.mT) / 2 - mean * torch.eye(matrix.shape[1]).to(matrix)


def slide(velocity, normal, friction):
    into = (velocity * normal).sum(1, keepdim=True)
    along = velocity - into * normal
    speed = (along.square().sum(1, keepdim=True) + 1e-300).sqrt()
    return torch.where(into < 0, along * (speed + friction * into).clamp(min=0) / speed.clamp(min=1e-100), velocity)


def length(vectors):
    return (vectors.square().sum(-1) + 1e-200).sqrt()


def beyond(excesses):
    """The signed distance from the corner where all of these are zero."""
    is_outside = excesses.amax(-1) > 0
    return torch.where(is_outside, length(excesses.relu() + ~is_outside[..., None]), excesses.amax(-1))


def distance(kind, a, b, radius, y):
    if kind is HalfSpace:
        return (y - a) @ b / length(b)
    if kind is Sphere:
        return length(y - (a + b) / 2) - radius
    if kind is Box:
        return beyond(torch.maximum(a - y, y - b)) - radius
    along = (y - a) @ (b - a) / length(b - a) ** 2
    if kind is Capsule:
        return length(y - a - along.clamp(0, 1)[:, None] * (b - a)) - radius
    across = length(y - a - along[:, None] * (b - a))
    return beyond(torch.stack([((along - 0.5).abs() - 0.5) * length(b - a), across - radius], 1))


def skew(spin, d):
    """The matrix that gives the velocity at an arm."""
    if d == 2:
        return spin * spin.new_tensor([[0, -1], [1, 0]])
    return torch.linalg.cross(torch.eye(3).to(spin), spin.expand(3, 3))


def moment(arm, force):
    return arm[..., 0] * force[..., 1] - arm[..., 1] * force[..., 0] if arm.shape[-1] == 2 else arm.cross(force, dim=-1)


def matrix_of(turn, d):
    if d == 2:
        return torch.matrix_exp(skew(turn, 2))
    return torch.matrix_exp(skew(2 * length(turn[1:]).atan2(turn[0]) * turn[1:] / length(turn[1:]), 3))


def bodies_of(sim, state, action, p, h):
    """The tools, and last the world. A free tool here is one box, so that its inertia is plain."""
    d, bodies, shape, first = state.x.shape[1], [], 0, int(sim.muscle.max()) + 1
    zero, eye = state.x.new_zeros(d), torch.eye(d).to(state.x)
    for k, tool in enumerate(sim.tools):
        pivot, turn = zero.new_tensor(tool.pivot), (state.tool_angle if d == 2 else state.tool_quaternion)[k]
        body = SimpleNamespace(x=state.tool_x[k], turn=turn, R=matrix_of(turn, d), offset=zero, solids=[], mass=None)
        for kind in map(type, tool.shape):
            a, b = p.tool_ends[shape] - pivot
            body.solids.append((kind, a, b, p.tool_radius[shape], p.tool_friction[k], p.tool_softness[k]))
            size, shape = b - a + 2 * p.tool_radius[shape], shape + 1
        if tool.density is None:
            body.v, spin = action[first : first + d], action[first + d : first + 3 * (d - 1)]
            body.spin, first = spin.squeeze(0), first + 3 * (d - 1)
        else:
            body.mass, body.offset, slowing = p.tool_density[k] * size.prod(), (a + b) / 2, torch.exp(-h * p.damping)
            body.inertia = body.mass / 12 * (size.square().sum() - (d == 3) * size.square()).diag()
            body.v, body.spin = slowing * state.tool_v[k], slowing * state.tool_spin[k]
            coat = (p.density**8).mean() ** (1 / 8) * 2 * (size.prod() / size).sum() * 2.5 / sim.grid
            body.lightness = (1 - body.mass / coat).relu()
        bodies.append(body)
    world = SimpleNamespace(x=zero, R=eye, offset=zero, v=zero, spin=zero[: 2 * d - 3].squeeze(0), solids=[])
    for obstacle, friction in zip(sim.obstacles, p.obstacle_friction.expand(len(sim.obstacles)), strict=True):
        given = [zero.new_tensor(value) for value in vars(obstacle).values()]
        points = [given[0], *given] if isinstance(obstacle, Sphere) else [*given, 0][:3]
        world.solids.append((type(obstacle), *points, friction, zero[0]))
    for body in [*bodies, world]:
        body.centre, body.impulse, body.moment = body.x + body.R @ body.offset, 0, 0
    return [*bodies, world]


def contact_of(body, solid, x):
    """With each point's distance and, by autograd, normal."""
    with torch.enable_grad():
        own = (x - body.x) @ body.R + torch.zeros_like(x).requires_grad_()
        distances = distance(*solid[:4], own)
        normal = torch.autograd.grad(distances.sum(), own, create_graph=True)[0]
    return SimpleNamespace(
        body=body, solid=solid, own=own, distance=distances, own_normal=normal, normal=normal @ body.R.T
    )


def velocity_of(body, x):
    return body.v + (x - body.centre) @ skew(body.spin, x.shape[1]).T


def pressed(contacts, x, v, C, courant, grid, h):
    """Gives each contact the change of speed that it makes."""
    for c in contacts:
        parting = (
            grid * h * ((v - (C @ c.normal[..., None])[..., 0] / (4 * grid) - velocity_of(c.body, x)) * c.normal).sum(1)
        )
        gap, overlap, soft = grid * c.distance - 0.33, (0.33 - grid * c.distance.abs()).relu(), grid * c.solid[5]
        spring = torch.minimum(0.006 * courant**2 * (overlap / 0.06).expm1(), overlap / 2)
        fade = (1 - gap.relu() / (soft + 1e-100)).relu() ** 3
        share = courant * soft / (soft + 1) ** 2 * fade
        c.change = (torch.where(gap > 0, -gap, spring) - parting).relu() + share * (0.02 * courant - parting).relu()
        firm = (1 - (gap - (-parting).relu()) / 0.05).clamp(0, 1)
        c.firmness = share + firm**2 * (3 - 2 * firm)
    total = sum(c.change[:, None] * c.normal for c in contacts)
    alike = total.square().sum(1) / (sum(c.change**2 for c in contacts) + 1e-12)
    for c in contacts:
        c.change = c.change / (alike - 0.05).clamp(min=1) / (grid * h)


def rubbed(contacts, x, nodes, momentum, mass, grid, carried):
    """The friction at each node."""
    for c in contacts:
        arm = nodes - (grid * x - 0.25 * c.normal)[:, None]
        share = (1 - arm.abs()).relu().prod(2) * (0.35 - (arm * c.normal[:, None]).sum(2)).relu()
        c.load = c.impulse[:, None] * share / share.sum(1, keepdim=True)
    grip, total = sum(c.solid[4] * c.load.sum(0) for c in contacts), 0
    for c in contacts:
        relative = momentum + mass * (carried - velocity_of(c.body, nodes / grid))
        slip = relative - (c.normal @ relative.T)[..., None] * c.normal[:, None]
        size = (slip.square().sum(2) + (1e-4 * c.load) ** 2 + 1e-24).sqrt()
        stopped = c.solid[4] * c.load / torch.maximum(size, grip)
        friction, c.stuck_mass = -(stopped[..., None] * slip).sum(0), stopped * mass[:, 0]
        struck(c.body, nodes / grid, friction)
        total = total + friction
    return total


def struck(body, places, impulses):
    body.impulse = body.impulse - impulses.sum(0)
    body.moment = body.moment - moment(places - body.centre, impulses).sum(0)


def inertia_of(body):
    return body.inertia[:1, :1] if len(body.x) == 2 else body.R @ body.inertia @ body.R.T


def dragged(body, contacts, x, nodes, masses, volume, fall):
    """The impulses that particles and nodes get from the change of a free tool's velocity, which this solves for."""
    d, eye, places = x.shape[1], torch.eye(x.shape[1]).to(x), torch.cat([x, nodes])
    spins = torch.eye(3).to(x) if d == 3 else x.new_ones(1)
    turning = torch.stack([(places - body.centre) @ skew(spin, d).T for spin in spins], 2)
    jacobian, coupling = torch.cat([eye.expand(len(places), d, d), turning], 2), 0
    for c in (c for c in contacts if c.body is body):
        along = c.normal[..., None] * c.normal[:, None]
        across = torch.einsum("pn,pij->nij", c.stuck_mass, eye - along)
        coupling = coupling + torch.cat([(masses * c.firmness)[:, None, None] * along, across])
    response = body.lightness * coupling @ jacobian
    bare = torch.block_diag(body.mass * eye, inertia_of(body)) / volume
    wrench = torch.cat([body.impulse + body.mass / volume * fall, body.moment.reshape(-1)])
    impulses = response @ torch.linalg.solve(bare + (jacobian.mT @ response).sum(0), wrench)
    struck(body, places, impulses)
    return impulses.split([len(x), len(nodes)])


def share_beyond(cells):
    """The quadratic B-spline's integral, in truncated powers."""
    return sum(k * (1.5 - n - cells.clamp(min=-1.5)).relu() ** 3 for n, k in enumerate((1, -3, 3))) / 6


def moved(body, volume, h, gravity):
    """A tool's new fields, but for its force and torque."""
    d, v, spin = len(body.x), body.v, body.spin
    if body.mass is not None:
        inertia = body.inertia[0, 0] if d == 2 else body.R @ body.inertia @ body.R.T
        v = v + volume * body.impulse / body.mass + h * gravity
        spin = spin + volume * (body.moment / inertia if d == 2 else inertia.inverse() @ body.moment)
    if d == 2:
        turn = body.turn + h * spin
    else:
        half = h * spin / 2 * (1 + (h * spin).square().sum() / 12)
        product = torch.cat(
            [
                torch.cat([half.new_ones(1), -half])[None],
                torch.cat([half[:, None], torch.eye(3).to(half) + skew(half, 3)], 1),
            ]
        )
        turn = product @ body.turn / length(product @ body.turn)
    body.R_after = matrix_of(turn, d)
    body.x_after = body.centre + h * v - body.R_after @ body.offset
    if d == 3 and body.mass is not None:
        spin = (body.R_after @ body.inertia @ body.R_after.T).inverse() @ inertia @ spin
    return body.x_after, turn, v, spin


def barred(contacts, x, after, grid):
    lowest = x[:, 1:2].clamp(max=2 / grid) * torch.eye(x.shape[1]).to(x)[1]
    after, planes = torch.maximum(after, lowest).clamp(max=1), []
    for c in contacts:
        R, origin = getattr(c.body, "R_after", c.body.R), getattr(c.body, "x_after", c.body.x)
        planes.append((c.distance.abs()[:, None], c.own_normal @ R.T, origin + c.own @ R.T))
    for gap, normal, fixed in planes:
        short = 0.05 / grid - gap - ((after - fixed) * normal).sum(1, keepdim=True)
        after = torch.where(short > 0, torch.maximum(after + short * normal, lowest).clamp(max=1), after)
    for gap, normal, fixed in planes:
        approach, allowed = ((fixed - after) * normal).sum(1, keepdim=True), (gap - 0.025 / grid).relu()
        held = fixed + allowed / approach.clamp(min=1e-12) * (after - fixed)
        after = torch.where(approach > allowed + 1e-12, torch.maximum(held, lowest).clamp(max=1), after)
    return after


def substep(sim, materials, state, action, p, number=0):
    """The next fields. `number` counts the substeps of a step."""
    x, v, C, F = state.x, state.v, state.C, state.F
    (n, d), grid, dt = x.shape, sim.grid, sim.dt / sim.substeps
    modulus, ratio, density, yield_strain, strength, angle, viscosity = (
        value.expand(n)[:, None, None]
        for value in (p.youngs_modulus, p.poisson_ratio, p.density, p.yield_strain, p.muscle_strength)
        + (getattr(p, "friction_angle", x.new_zeros(())), getattr(p, "viscosity", x.new_zeros(())))
    )
    mu, lam = modulus / (2 + 2 * ratio), modulus * ratio / ((1 + ratio) * (1 - 2 * ratio))
    trial, F, stress = F + dt * C @ F, torch.zeros_like(F), torch.zeros_like(F)
    is_of = {
        m: torch.tensor([kind == m for kind in materials], device=x.device) for m in (*materials, "liquid", "sand")
    }
    for material, own in ((material, own) for material, own in is_of.items() if own.any()):
        F[own], stress[own] = respond(material, trial[own], mu[own], lam[own], yield_strain[own], angle[own])
    fibre = F @ (p.fibre / p.fibre.norm(dim=-1, keepdim=True))[..., None]
    stress = stress + strength * torch.cat([action, action.new_zeros(1)])[sim.muscle, None, None] * fibre @ fibre.mT
    stress = stress + 2 * density * viscosity * deviator(C)

    nodes = torch.cartesian_prod(*[torch.arange(-1, grid + 2).to(x)] * d)
    gaps = (nodes - grid * x[:, None]).abs()
    nodes = nodes[(gaps < 1.5).all(2).any(0)]
    arm = nodes / grid - x[:, None]
    gaps = grid * arm.abs()
    weight = torch.where(gaps < 0.5, 0.75 - gaps**2, (1.5 - gaps).clamp(min=0) ** 2 / 2).prod(2)[..., None]
    size = state.volume[:, None, None] * (2 * grid) ** d if hasattr(state, "volume") else torch.ones_like(density)
    density, stress = size * density, size * stress
    momentum = (weight * (density * v[:, None] + arm @ (density * C - 4 * dt * grid**2 * stress).mT)).sum(0)
    mass, retained = (weight * density).sum(0), torch.exp(-dt * p.damping)

    bodies, friction, covered = bodies_of(sim, state, action, p, dt), 0, x.new_zeros(len(nodes))
    if contacts := [contact_of(body, solid, x) for body in bodies for solid in body.solids]:
        stiffness = lam + torch.where(is_of["liquid"][:, None, None], 2 / 3 * mu, 2 * mu)
        pressed(contacts, x, v, C, (size * stiffness / density).sqrt()[:, 0, 0] * dt * grid, grid, dt)
        for c in contacts:
            push, c.impulse = density[:, 0] * c.change[:, None] * c.normal, retained * density[:, 0, 0] * c.change
            momentum = momentum + (weight * (1 - grid * arm @ c.normal[..., None]) * push[:, None]).sum(0)
            struck(c.body, x, retained * push)
            covered = covered + share_beyond(grid * distance(*c.solid[:4], (nodes / grid - c.body.x) @ c.body.R)) ** 4
        friction = rubbed(contacts, x, nodes, retained * momentum, mass, grid, dt * p.gravity)
        for body in (body for body in bodies[:-1] if body.mass is not None):
            masses, volume = retained * density[:, 0, 0], (2 * grid) ** -d
            pushes, rubs = dragged(body, contacts, x, nodes / grid, masses, volume, dt * p.gravity)
            friction = friction + (weight * pushes[:, None]).sum(0) + rubs
    u = (retained * momentum + friction) / mass + dt * p.gravity
    room = 1 - (covered + 1e-24).pow(0.25).clamp(max=1) * bool(contacts)
    for axis, unit in enumerate(torch.eye(d).to(x)):
        u = slide(u, unit * (nodes[:, axis, None] <= 2 * (axis == 1)), p.friction if axis == 1 else p.wall_friction)
        u = slide(u, -unit * (nodes[:, axis, None] >= grid), p.wall_friction)
        room = room * (1 - share_beyond(nodes[:, axis] - 2 * (axis == 1)) - share_beyond(grid - nodes[:, axis]))

    fullness, J = weight[..., 0] @ ((size * weight)[..., 0].sum(0) / 2**d + 1 - room), trial.det()
    sheared = (dt * deviator(C)).square().sum((1, 2))
    pull = 8 * sheared / (sheared + 1e-8).sqrt()
    change = ((4 - 2 * fullness * J).clamp(0, 1) * pull / (1 + pull) * ((1.01 / fullness).clamp(max=1.005) - J))[
        :, None, None
    ]
    F = F + change * is_of["liquid"][:, None, None] * torch.eye(d).to(x)[0].diag()
    F = F + change * is_of["sand"][:, None, None] * trial / (d * J[:, None, None])

    v = (weight * u).sum(1)
    fields = {"v": v, "C": 4 * grid**2 * (weight * u).mT @ arm, "F": F}
    fields |= {"volume": state.volume} if hasattr(state, "volume") else {}
    if tools := bodies[:-1]:
        volume, names = (2 * grid) ** -d, ("x", "angle" if d == 2 else "quaternion", "v", "spin")
        for name, each in zip(
            names, zip(*(moved(tool, volume, dt, p.gravity) for tool in tools), strict=True), strict=True
        ):
            fields[f"tool_{name}"] = torch.stack(each)
        for name, part in (("tool_force", "impulse"), ("tool_torque", "moment")):
            now = torch.stack([getattr(tool, part) for tool in tools]) * volume / dt
            fields[name] = (number * getattr(state, name) + now) / (number + 1)
    return fields | {"x": barred(contacts, x, x + dt * v, grid)}
