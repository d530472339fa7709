"""A step of jointed bodies over a ground in plain torch, with dense Jacobians. Bodies do not meet each other."""

from collections import namedtuple

import torch

CORNERS = (1, 1), (-1, 1), (-1, -1), (1, -1)
Link = namedtuple("Link", "jacobian target slot body contact")  # the target is a change of (velocity, position)
Contact = namedtuple("Contact", "is_impact speed slip slack")


def step(sim, state, action, p):
    count, dt, g = len(state.x), sim.dt, p.gravity
    is_disc = sim.is_disc.bool()
    inertia = p.mass * torch.where(is_disc, p.radius**2 / 2, p.size.square().sum(-1) / 12)
    inverse_mass = 1 / torch.stack([p.mass, p.mass, inertia], dim=1).flatten()
    q = torch.cat([state.x, state.angle[:, None]], dim=1).flatten()
    unkicked = torch.cat([state.v, state.spin[:, None]], dim=1).flatten()
    falling = torch.cat([g, 0 * g[:1]]).repeat(count)

    def point(q, body, local, drop=0):
        """Where a point of a body is, as (y, x), and its Jacobian."""
        x, y, angle = q[3 * body : 3 * body + 3]
        arm_x, arm_y = local[0] * angle.cos() - local[1] * angle.sin(), local[0] * angle.sin() + local[1] * angle.cos()
        jacobian = q.new_zeros(2, 3 * count)
        jacobian[0, 3 * body + 1] = jacobian[1, 3 * body] = 1
        jacobian[:, 3 * body + 2] = torch.stack([arm_x, drop - arm_y])
        return torch.stack([y + arm_y - drop, x + arm_x]), jacobian

    def between(q, pair, anchors):
        (first, one), (second, other) = (point(q, int(body), local) for body, local in zip(pair, anchors, strict=True))
        return first - second, one - other

    u = torch.exp(-p.damping * dt) * unkicked
    for k, pair in enumerate(sim.springs):
        span, jacobian = between(q, pair, p.spring_anchors[k])
        lengthening = span / span.norm() @ jacobian
        stretch = span.norm() - p.rest_length[k] * (1 + p.actuation * action[k])
        u = u - dt * inverse_mass * lengthening * (p.stiffness * stretch + p.dashpot * lengthening @ unkicked)

    def flight(t):
        return q + t * u + t**2 / 2 * falling, u + t * falling

    def landing(gap, speed, pull, never):
        squared = speed**2 - 2 * pull * gap
        return (speed + squared.sqrt()) / -pull if squared >= 0 else never

    links = []
    end, end_velocity = flight(dt)
    for k, pair in enumerate(sim.joints):
        apart, jacobian = between(end, pair, p.joint_anchors[k])
        middle = between(end - dt / 2 * end_velocity, pair, p.joint_anchors[k])[1]
        links.append(Link(middle, -torch.stack([jacobian @ end_velocity, apart], dim=1), k, int(pair[0]), None))
    for body in range(count):
        drop, half = (p.radius, 0 * p.size) if is_disc[body] else (0, p.size / 2)
        for corner in CORNERS[: 1 if is_disc[body] else 4]:

            def approach(t, body=body, corner=corner, half=half, drop=drop):
                place, velocity = flight(t)
                at, jacobian = point(place, body, half * half.new_tensor(corner), drop)
                return at[0] - p.ground, *(jacobian @ velocity), jacobian

            t, (gap, speed, slip, jacobian) = 0, approach(0)
            before, gain, size = jacobian[0] @ unkicked, g.norm() * dt, half.norm() + drop
            thickness = half.min() + drop
            noise = 2e-6 * (jacobian @ unkicked).norm().detach() + 1e-8 * thickness.detach() / dt
            if is_impact := -before > gain + abs(speed - before) + noise:
                if gap > 0 and landing(gap, speed, g[1] - u[3 * body + 2] ** 2 * size, 2 * dt) > dt:
                    continue
                for _ in range(3):
                    t = t + landing(gap, speed, g[1], 2 * dt if gap > 0 else 0)
                    t = dt if t > dt else 0 if t < -1.25 * dt else t
                    gap, speed, slip, jacobian = approach(t)
                left, rebound = dt - t, p.restitution * (-speed).clamp(min=0)
                wanted = torch.stack([rebound + g[1] * left, left * (rebound + left / 2 * g[1])]).clamp(min=0)
                wanted = wanted - (1e12 if t >= dt and gap > 0 else 0)
                along = torch.stack([slip, slip * left])
            elif gap < 1e-3 * thickness + 2 * (gain + abs(speed - before) - speed.clamp(max=0)) * dt:
                left, leaving = dt, p.restitution * (before - gain) * (before - gain > noise)
                room = (gap / dt - gain + speed.clamp(max=0)).relu()
                wanted = -torch.stack([room + leaving, torch.minimum((-gap).relu(), 16 * dt * leaving)])
                along = torch.stack([slip + g[0] * dt, dt * (slip + g[0] * dt / 2)])
                slip = slip + g[0] * dt / 2
            else:
                continue
            free = torch.stack([speed + g[1] * left, gap + left * (speed + left / 2 * g[1])])
            slot = len(sim.joints) + 4 * body + (corner[0] + 1 + (corner[1] + 1) // 2) % 4
            contact = Contact(is_impact, speed, slip, torch.stack([noise, 1e-4 * thickness]))
            links.append(Link(jacobian, torch.stack([wanted - free, -along]), slot, body, contact))

    impulses = [torch.stack([state.load[link.slot], state.load[link.slot] * dt / 2], dim=1) for link in links]
    responses = [inverse_mass[:, None] * link.jacobian.T for link in links]
    change = sum(map(torch.matmul, responses, impulses), q.new_zeros(3 * count, 2))
    for _ in range(sim.rounds):
        for k, link in enumerate(links):
            give, old = link.jacobian @ responses[k], impulses[k]
            needed = link.target - link.jacobian @ change + give @ old
            impulses[k] = torch.linalg.solve(give, needed)
            if link.contact:
                least = link.contact.slack * (needed[0, 0] <= link.contact.slack[0])
                columns = [coulomb(give, needed[:, c], p.friction) * (needed[0, c] > least[c]) for c in range(2)]
                impulses[k] = torch.stack(columns, dim=1)
            change = change + responses[k] @ (impulses[k] - old)

    island, load, scaled = list(range(count)), torch.zeros_like(state.load), 0
    for a, b in sim.joints.tolist():
        island = [island[a] if name == island[b] else name for name in island]
    for name in set(island):
        du, dq = (change * q.new_tensor([other == name for other in island]).repeat_interleave(3)[:, None]).T
        own = [
            (link, impulse[:, 0]) for link, impulse in zip(links, impulses, strict=True) if island[link.body] == name
        ]
        scale, kept, kinetic = 1, 1, du @ (du / inverse_mass) / 2
        if any(link.contact and link.contact.is_impact for link, _ in own) and kinetic > 0:
            work, lift = end_velocity @ (du / inverse_mass), -falling @ (dq / inverse_mass)
            conserving = -(work + lift.clamp(work.clamp(max=0) / 2, -work.clamp(max=0) / 2)) / kinetic
            dissipated = sum(
                (p.restitution - 1) / 2 * normal * link.contact.speed
                - tangent * (link.contact.slip + link.jacobian[1] @ du / 2)
                for link, (normal, tangent) in own
                if link.contact
            )
            shortfall = torch.lerp(conserving - 1, dissipated / kinetic, p.restitution**2)
            scale = (conserving - shortfall.relu()).clamp(0, 8)
            kept = ((unkicked - end_velocity) @ (du / inverse_mass) / kinetic).clamp(0, 1)
        scaled = scaled + scale * torch.stack([du, dq], dim=1)
        for link, impulse in own:
            load[link.slot] = kept * impulse
    q, u = (end + scaled[:, 1]).view(count, 3), (end_velocity + scaled[:, 0]).view(count, 3)
    return {"x": q[:, :2], "v": u[:, :2], "angle": q[:, 2], "spin": u[:, 2], "load": load}


def coulomb(give, needed, friction):
    """The impulse of a contact that presses."""
    holding = torch.linalg.solve(give, needed)
    if holding[1].abs() < friction * holding[0] or needed[0] <= 0:
        return holding
    edge = torch.stack([1 + 0 * friction, holding[1].sign() * friction])
    return edge * needed[0] / (give[0] @ edge)
