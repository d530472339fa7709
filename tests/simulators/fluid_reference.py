"""`Fluid`'s equations in plain torch, for one environment: whole arrays of faces, and a dense pressure solve."""

import math

import torch

NAMES = [("front", "back"), ("top", "bottom"), ("left", "right")]


def cut(values, axis, start, stop):
    return values[(slice(None),) * axis + (slice(start, stop),)]


def mean(values, axis):
    return (cut(values, axis, None, -1) + cut(values, axis, 1, None)) / 2


class Reference:
    """`flow` is a list with each component on all its faces. The solids must leave the fluid in one piece."""

    def __init__(self, shape, boundary, p, substeps):
        self.shape, self.p, self.substeps, self.h = shape, p, substeps, 1 / substeps
        self.axes, self.names = range(len(shape)), NAMES[-len(shape) :]
        self.kinds = [[boundary.get(name, "walled") for name in pair] for pair in self.names]
        self.solid = p.solid.expand(shape)
        self.shares = [mean(self.around(self.solid, axis), axis) for axis in self.axes]
        self.is_sealed = not any("open" in pair for pair in self.kinds)
        self.stages = [(share, *self.solver(share * self.h)) for share in (1, 1 / 4, 2 / 3)]

    def around(self, values, axis, zero_at=(), layers=1):
        """With ghosts: from the far end, zeros beyond the kinds in `zero_at`, or else the nearest."""
        size = values.shape[axis]
        index = torch.arange(-layers, size + layers, device=values.device)
        if self.kinds[axis][0] == "periodic":
            return values.index_select(axis, index % size)
        is_zero = ((index < 0) & (self.kinds[axis][0] in zero_at)) | (
            (index >= size) & (self.kinds[axis][1] in zero_at)
        )
        return values.index_select(axis, index.clamp(0, size - 1)) * ~is_zero.view(-1, *[1] * (values.dim() - 1 - axis))

    def side_velocity(self, axis, end):
        shape = [1 if other == axis else side for other, side in enumerate(self.shape)]
        given = getattr(self.p, f"{self.names[axis][end]}_velocity")
        return given.expand(*self.shape[:axis], *self.shape[axis + 1 :], len(shape)).reshape(*shape, -1)

    def all_faces(self, lower, axis):
        return cut(self.around(lower, axis), axis, 1, None)

    def closed(self, faces, axis, moving=True):
        """With what the sides impose."""
        ends = [cut(faces, axis, 0, 1), cut(faces, axis, -1, None)]
        for end, kind in enumerate(self.kinds[axis]):
            if kind == "inflow" and moving:
                ends[end] = self.side_velocity(axis, end)[..., axis] * (1 - self.solid.narrow(axis, -end, 1))
            elif kind in ("inflow", "walled", "no-slip"):
                ends[end] = 0 * ends[end]
        return torch.cat([ends[0], cut(faces, axis, 1, -1), ends[1]], axis)

    def gradient(self, cells, axis):
        return self.around(cells, axis, zero_at=["open"]).diff(dim=axis)

    def porous(self, axis):
        """Each face's opening, its drag for a unit of viscosity, and the viscosity that is taken implicitly."""
        fluid, m = self.around(1 - self.solid, axis), self.shares[axis]
        opening = cut(fluid, axis, 1, None) * cut(fluid, axis, None, -1)
        least = 0.01 / self.h / (1 + 400 * opening**2)
        return opening, (4 * m - 3 * m**2) / opening, (self.p.viscosity**2 + least**2).sqrt()

    def explicit_drag(self, first, axis):
        """On faces that are at least a hundredth open."""
        squares = sum(cut(first[c], c, None, -1) ** 2 for c in self.axes)
        viscosity = (self.p.viscosity**2 + squares.square().sum() / (squares.sum() + 1e-30) / 80**2).sqrt()
        opening, resistance, own_viscosity = self.porous(axis)
        assert opening.min() > 0.01
        return (viscosity - own_viscosity) * resistance

    def at_open_sides(self, cells):
        is_at_side = torch.zeros_like(self.solid, dtype=torch.bool)
        for a, end in ((a, end) for a in self.axes for end in (0, 1) if self.kinds[a][end] == "open"):
            is_at_side.select(a, -end).fill_(True)
        return cells.flatten(0, len(self.shape) - 1)[is_at_side.flatten().nonzero()[:, 0]]

    def velocity_at_open_sides(self, flow):
        return self.at_open_sides(torch.stack([cut(flow[c], c, None, -1) for c in self.axes], -1))

    def first_wind(self, state, flow):
        """Without an inflow."""
        if not hasattr(state, "wind_deficit"):
            return flow[0].new_zeros(len(flow))
        passes = flow[0].new_tensor([set(pair) <= {"open", "periodic"} for pair in self.kinds])
        samples, fluid = passes * (state.wind_deficit + self.velocity_at_open_sides(flow)), 1 - self.solid
        shares, least = self.at_open_sides(fluid) / self.at_open_sides(fluid).sum(), (1e-4 / self.h) ** 2
        average, weights = shares @ samples, shares
        mode = average / 2
        for _ in range(5):
            squares = (samples - mode).square().sum(1)
            weights = shares / (2 * weights @ squares + 9e-4 * mode @ mode + least + squares) ** 2
            weights = weights / weights.sum()
            mode = weights @ samples

        def clear(difference, uncertain):
            return 1 / (1 + (uncertain / (difference @ difference + least)) ** 2)

        limit = average @ average / 2
        calm = shares @ ((limit - samples.square().sum(1)).relu() / (limit + least)) ** 3
        blowing = clear(average, shares @ (samples - average).square().sum(1) / 20) / (1 + (4 * calm) ** 8)
        return (blowing * average).lerp(mode, clear(mode - average, 8 * weights @ (samples - mode).square().sum(1)))

    def wind(self, state, flow):
        """Outside the open sides, on all faces."""
        inflows = [self.side_velocity(a, end) for a in self.axes for end in (0, 1) if self.kinds[a][end] == "inflow"]
        if inflows:
            weights = [velocity.square().mean() for velocity in inflows]
            blend = sum(weight * velocity for weight, velocity in zip(weights, inflows, strict=True)) / sum(weights)
        else:
            blend = self.first_wind(state, flow)
        return [self.all_faces(blend[..., c].expand(self.shape), c) for c in self.axes]

    def solver(self, duration):
        mobility, viscosity = [], self.p.viscosity
        for axis, m in enumerate(self.shares):
            _, resistance, own_viscosity = self.porous(axis)
            drag, wall = own_viscosity * resistance, m**2 / (3 - 2 * m)
            for other in set(self.axes) - {axis}:
                drag = drag + viscosity * (
                    cut(self.around(wall, other), other, 2, None) + cut(self.around(wall, other), other, None, -2)
                )
            mobility.append(1 / (1 + duration * drag))

        def laplacian(cells):
            return sum(
                self.closed(mobility[a] * self.gradient(cells, a), a, False).diff(dim=a) for a in self.axes
            ).flatten()

        units = torch.eye(math.prod(self.shape)).to(self.solid).view(-1, *self.shape)
        return mobility, torch.linalg.inv(torch.vmap(laplacian)(units) - self.is_sealed / len(units))

    def beyond(self, flow, c, a):
        """Component c with a ghost at each end of axis a."""
        faces = flow[c]
        if a == c and self.kinds[a][0] == "periodic":
            return cut(self.around(cut(faces, a, None, -1), a, layers=2), a, 1, None)
        ghosts = list(self.around(faces, a).split([1, faces.shape[a], 1], a))
        for end, kind in enumerate(self.kinds[a]):
            if a != c and kind in ("no-slip", "inflow"):
                ghosts[2 * end] = 2 * self.all_faces(self.side_velocity(a, end)[..., c], c) - ghosts[2 * end]
        return torch.cat(ghosts, a)

    def rate(self, flow, c, wind):
        """Of advection and viscosity; and apart from that, of the resistance to backflow."""
        total, resisted = 0, 0
        for a in self.axes:
            own, carrier = self.beyond(flow, c, a), mean(self.beyond(flow, a, c), c)
            total = total - (carrier * mean(own, a) - self.p.viscosity * own.diff(dim=a)).diff(dim=a)
            for end in (end for end, kind in enumerate(self.kinds[a]) if kind == "open"):
                inward = ((1 - 2 * end) * carrier.narrow(a, -end, 1)).relu()
                blowing = wind[a] if a == c else mean(self.around(wind[a], c), c)
                blowing = (1 - 2 * end) * blowing.narrow(a, -end, 1)
                inward = (inward / 2 + (blowing + blowing.abs()) / 4).clamp(max=0.75 / self.h)
                at_side = torch.zeros_like(flow[c]).index_fill(a, torch.tensor([-end], device=inward.device), 1)
                resisted = resisted - at_side * inward * (flow[c] - wind[c])
        return total, resisted

    def carried(self, density, flow):
        squares = (self.h * self.p.source) ** 2
        for a in self.axes:
            squares = squares + 2 * mean(self.around(density, a, zero_at=["open", "inflow"]).diff(dim=a) ** 2, a)
        least = 1e-14 * density.square().mean()
        flat = least + 1e-8 * squares.square().sum() / (squares.sum() + least)

        def euler(values):
            rate = self.p.source
            for a in self.axes:
                wide = self.around(values, a, zero_at=["open", "inflow"], layers=2)
                left, right = cut(wide.diff(dim=a), a, None, -1), cut(wide.diff(dim=a), a, 1, None)
                agreement = (2 * left * right).relu() / (left**2 + right**2 + flat)
                half, cells = (left + right) / 4 * (3 * agreement**2 - 2 * agreement**3), cut(wide, a, 1, -1)
                upwind = torch.where(flow[a] > 0, cut(cells + half, a, None, -1), cut(cells - half, a, 1, None))
                rate = rate - (flow[a] * upwind).diff(dim=a)
            return values + self.h / 3 * rate

        return density / 4 + 0.75 * euler(euler(euler(euler(density))))

    def acceleration(self, action, c):
        count, p = len(self.shape) * len(self.p.fans), self.p
        places = torch.cartesian_prod(*map(torch.arange, self.shape)).to(action).view(*self.shape, 1, -1)
        offset, size = places - torch.eye(len(self.shape)).to(action)[c] / 2 - p.fans, action.new_tensor(self.shape)
        offset = offset - size * (offset / size).round() * action.new_tensor(
            [pair[0] == "periodic" for pair in self.kinds]
        )
        drive = torch.exp(-offset.square().sum(-1) / (2 * p.fan_radius**2)) @ action[c : count : len(self.shape)]
        if len(action) > count:
            drive = drive + action[count:].view(*self.shape, -1)[..., c]
        drive = cut(self.around(drive, c, zero_at=["open"]), c, 1, None)
        return drive + self.all_faces(p.force.expand(*self.shape, -1)[..., c], c)

    def step(self, state, action):
        flow, density, up = [], state.density, len(self.shape) - 2
        outlets = {c: f"{self.names[c][1]}_outflow" for c in self.axes if self.kinds[c][1] == "open"}
        for c in self.axes:
            faces = self.all_faces(state.velocity[..., c], c)
            if c in outlets:
                faces = torch.cat([state.velocity[..., c], getattr(state, outlets[c]).unsqueeze(c)], c)
            flow.append(self.closed(faces, c))
        given = [self.acceleration(action, c) for c in self.axes]
        wind, start = self.wind(state, flow), flow
        for _ in range(self.substeps):
            first, buoyant = flow, density
            for number, (share, mobility, inverse) in enumerate(self.stages):
                if number == 2:
                    density = self.carried(density, flow)
                    buoyant = buoyant / 4 + 0.75 * density
                lift = self.p.buoyancy * mean(self.around(buoyant, up, zero_at=["open", "inflow"]), up)
                forces = [given[c] - (lift if c == up else 0) for c in self.axes]
                rates = [self.rate(flow, c, wind) for c in self.axes]
                drags = [self.explicit_drag(first, c) * flow[c] for c in self.axes]
                pushed = [
                    (1 - share) * first[c] + share * (flow[c] + self.h * (rates[c][0] + forces[c] - drags[c]))
                    for c in self.axes
                ]
                free = [self.closed(mobility[c] * (pushed[c] + share * self.h * rates[c][1]), c) for c in self.axes]
                impulse = (inverse @ sum(free[c].diff(dim=c) for c in self.axes).flatten()).view(self.shape)
                flow = [self.closed(free[c] - mobility[c] * self.gradient(impulse, c), c) for c in self.axes]
        pressure, on_solid = (impulse - self.is_sealed * impulse.mean()) / (share * self.h), []
        for c in self.axes:
            stopped = (1 - mobility[c]) * (pushed[c] / (share * self.h) - self.gradient(pressure, c))
            faces = self.closed(stopped + drags[c] - self.shares[c] * forces[c], c, False)
            on_solid.append(cut(faces, c, int(self.kinds[c][0] == "periodic"), None).sum())
            for end in (end for end, kind in enumerate(self.kinds[c]) if kind not in ("open", "periodic")):
                on_solid[c] = on_solid[c] + (2 * end - 1) * (self.solid * pressure).select(c, -end).sum()  # the side's
        kept = {}
        if hasattr(state, "wind_deficit"):
            kept["wind_deficit"] = self.first_wind(state, start) - self.velocity_at_open_sides(flow)
        return {
            "velocity": torch.stack([cut(flow[c], c, None, -1) for c in self.axes], -1),
            "density": density,
            "pressure": pressure,
            "solid_force": torch.stack(on_solid),
            **{name: flow[c].select(c, -1) for c, name in outlets.items()},
            **kept,
        }
