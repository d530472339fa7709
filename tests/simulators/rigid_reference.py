"""A step of jointed bodies over a ground in plain torch, with dense Jacobians. Bodies do not meet each other."""

import torch

CORNERS = (1, 1), (-1, 1), (-1, -1), (1, -1)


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

    links = []  # Jacobian, wanted change of (velocity, position), row of `load`, whether it is a joint
    end, end_velocity = flight(dt)
    for k, pair in enumerate(sim.joints):
        apart, jacobian = between(end, pair, p.joint_anchors[k])
        middle = between(end - dt / 2 * end_velocity, pair, p.joint_anchors[k])[1]
        links.append((middle, -torch.stack([jacobian @ end_velocity, apart], dim=1), k, True))
    for body in range(count):
        drop, half = (p.radius, 0 * p.size) if is_disc[body] else (0, p.size / 2)
        for corner in CORNERS[: 1 if is_disc[body] else 4]:

            def approach(t, body=body, corner=corner, half=half, drop=drop):
                place, velocity = flight(t)
                at, jacobian = point(place, body, half * half.new_tensor(corner), drop)
                return at[0] - p.ground, *(jacobian @ velocity), jacobian

            t, (gap, speed, slip, jacobian) = 0, approach(0)
            before, gain, size = jacobian[0] @ unkicked, g.norm() * dt, half.norm() + drop
            if -before > gain + abs(speed - before):
                if gap > 0 and landing(gap, speed, g[1] - u[3 * body + 2] ** 2 * size, 2 * dt) > dt:
                    continue
                for _ in range(3):
                    t = t + landing(gap, speed, g[1], 2 * dt if gap > 0 else 0)
                    t = dt if t > dt else 0 if t < -dt / 4 else t
                    gap, speed, slip, jacobian = approach(t)
                if t >= dt and gap > 0:
                    continue
                left, rebound, slot = dt - t, p.restitution * (-speed).clamp(min=0), None
                wanted = torch.stack([rebound + g[1] * left, left * (rebound + left / 2 * g[1])]).clamp(min=0)
                along = torch.stack([slip, slip * left])
            elif gap < 0.02 * size + 2 * (gain - speed.clamp(max=0)) * dt:
                left, slot = dt, len(sim.joints) + 4 * body + (corner[0] + 1 + (corner[1] + 1) // 2) % 4
                wanted = torch.stack([-(gap / dt - gain + speed.clamp(max=0)).clamp(min=0), 0 * gap])
                along = torch.stack([slip + g[0] * dt, dt * (slip + g[0] * dt / 2)])
            else:
                continue
            free = torch.stack([speed + g[1] * left, gap + left * (speed + left / 2 * g[1])])
            links.append((jacobian, torch.stack([wanted - free, -along]), slot, False))

    guesses = [q.new_zeros(2) if slot is None else state.load[slot] for _, _, slot, _ in links]
    impulses = [torch.stack([guess, guess * dt / 2], dim=1) for guess in guesses]
    responses = [inverse_mass[:, None] * link[0].T for link in links]
    change = sum(map(torch.matmul, responses, impulses), q.new_zeros(3 * count, 2))
    for _ in range(sim.rounds):
        for k, (jacobian, target, _, is_joint) in enumerate(links):
            give, error, old = jacobian @ responses[k], target - jacobian @ change, impulses[k]
            if is_joint:
                impulses[k] = old + torch.linalg.solve(give, error)
            else:
                normal = (old[0] + error[0] / give[0, 0]).relu()
                tangent = old[1] + (error[1] - give[1, 0] * (normal - old[0])) / give[1, 1]
                bound = p.friction * normal
                impulses[k] = torch.stack([normal, torch.where(tangent.abs() < bound, tangent, tangent.sign() * bound)])
            change = change + responses[k] @ (impulses[k] - old)
    load = torch.zeros_like(state.load)
    for (_, _, slot, _), impulse in zip(links, impulses, strict=True):
        if slot is not None:
            load[slot] = impulse[:, 0]
    q, u = (end + change[:, 1]).view(count, 3), (end_velocity + change[:, 0]).view(count, 3)
    return {"x": q[:, :2], "v": u[:, :2], "angle": q[:, 2], "spin": u[:, 2], "load": load}
