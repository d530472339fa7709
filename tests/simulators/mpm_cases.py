"""Experiments with known answers for `MPM`. Each returns what it measured, in the units of that answer."""

import math
import random

import numpy as np
import torch

import difflab as dl
from difflab.simulators import MPM, Box, Capsule, Cylinder, HalfSpace, Tool

G = 9.8
MARTIN_AND_MOYCE = {1.219: 1.474, 1.997: 2.292, 2.547: 2.995, 3.345: 4.134, 4.034: 4.944}  # 1952: time, and front


def run(sim, seconds, frames=1, start=None, **keywords):
    every = round(seconds / sim.dt / frames)
    with torch.no_grad():
        return dl.rollout(sim, start or sim.initial_state(), every * frames, every=every, **keywords)


def turning(degrees):
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return torch.tensor([[cos, -sin], [sin, cos]])


def block_on_slope(degrees, friction, grid=64):
    """Its acceleration downhill, over g; and how far it goes in the second half of its time, in cells."""
    turn, foot = turning(degrees), torch.tensor([0.8, 0.2 + 0.6 * math.tan(math.radians(min(degrees, 40)))])
    x = Box((-0.2, 0), (0, 0.0625)).fill(0.5 / grid) @ turn.T + foot
    slope = HalfSpace(foot.tolist(), turn[:, 1].tolist())
    sim = MPM(x, grid=grid, youngs_modulus=100, obstacles=[slope], obstacle_friction=friction, substeps=2)
    seconds = 4 if math.tan(math.radians(degrees)) < friction else 0.4
    along = -run(sim, seconds, 4).x[:, 0].mean(1) @ turn[:, 0]
    return float(along[4] - 2 * along[3] + along[2]) / (seconds / 4) ** 2 / G, float(along[4] - along[2]) * grid


def cup_leak(seed, is_shaken, dimension=2, seconds=1.5):
    """The share of the liquid that has left a random cup with a lid, whose walls are from 0.1 to 3 cells thick."""
    draw = random.Random(seed)
    grid = draw.choice([24, 32, 48] if dimension == 2 else [16, 20])
    middle = torch.tensor([draw.uniform(0.45, 0.55) for _ in range(dimension)])
    half = torch.tensor([draw.uniform(0.1, 0.16) for _ in range(dimension)])
    walls, style = [], draw.choice(["abutting", "overlapping", "rods"][: 5 - dimension])
    for axis in range(dimension):
        for side in (-1, 1):
            thickness = draw.choice([0.1, 0.5, 1, 3]) * draw.uniform(0.8, 1.2) / grid
            low, high = middle - half, middle + half
            if style == "rods":
                low[axis] = high[axis] = middle[axis] + side * (half[axis] + thickness / 2)
                low[1 - axis], high[1 - axis] = low[1 - axis] - 0.05, high[1 - axis] + 0.05
                walls.append(draw.choice([Capsule, Cylinder])(low.tolist(), high.tolist(), thickness / 2))
                continue
            if style == "overlapping":  # otherwise they touch along an edge alone
                low, high = low - thickness, high + thickness
            face = float(middle[axis] + side * half[axis])
            low[axis], high[axis] = sorted([face, face + side * thickness])
            walls.append(Box(low.tolist(), high.tolist()))
    top = middle + half
    top[1] = middle[1] + draw.uniform(-0.3, 0.6) * half[1]
    x = Box((middle - half).tolist(), top.tolist()).fill(0.5 / grid)
    keywords = {"grid": grid, "material": "liquid", "youngs_modulus": 150, "substeps": 2}
    if not is_shaken:
        gravity = [draw.uniform(-G, G), -G, draw.uniform(-G, G)][:dimension]
        sim = MPM(x, obstacles=walls, obstacle_friction=draw.choice([0, 0.5]), gravity=gravity, **keywords)
        inside = run(sim, seconds).x[-1, 0] - middle
    else:
        sim = MPM(x, tools=[Tool(walls, pivot=middle.tolist(), friction=draw.choice([0, 0.5]))], **keywords)
        time = (torch.arange(round(seconds / sim.dt)) + 0.5) * sim.dt
        rates = torch.tensor([2 * math.pi * draw.randint(3, 9) / seconds for _ in range(sim.action_size)])
        reach = torch.tensor([0.08] * dimension + [1.0] * (sim.action_size - dimension))
        end = run(sim, seconds, actions=(reach * rates * (rates * time[:, None]).cos())[:, None])[-1]
        inside = (end.x[0] - end.tool_x[0]) @ pose_matrix(end, 0)
    return float((inside.abs() > half + 0.05 * (style == "rods") / grid).any(1).float().mean())


def pose_matrix(state, tool):
    if state.tool_x.shape[2] == 2:
        return turning(math.degrees(state.tool_angle[0, tool])).to(state.x)
    real, (x, y, z) = state.tool_quaternion[0, tool, 0], state.tool_quaternion[0, tool, 1:].tolist()
    cross = state.x.new_tensor([[0, -z, y], [z, 0, -x], [-y, x, 0]])
    return torch.eye(3) + 2 * (real * cross + cross @ cross)


def dam_break_depth(seconds=10, dimension=2, grid=32, **keywords):
    """Twice the mean height over the last half second, over the depth that the volume demands."""
    floor = 2 / grid
    x = Box((0, floor, 0)[:dimension], (0.375, floor + 0.375, 1)[:dimension]).fill(0.5 / grid)
    sim = MPM(x, grid=grid, material="liquid", youngs_modulus=400, substeps=2, friction=0, **keywords)
    heights = run(sim, seconds, round(20 * seconds)).x[-10:, 0, :, 1] - floor
    return 2 * float(heights.mean()) / 0.375**2


def column_fronts(grid):
    """A column twice as high as wide collapses: its foremost particle over its width, at Martin and Moyce's times."""
    width, floor = 1 / 6, 2 / grid
    x = Box((0, floor), (width, floor + 2 * width)).fill(0.5 / grid)
    sim = MPM(x, grid=grid, material="liquid", youngs_modulus=900, friction=0, substeps=math.ceil(grid / 16))
    fronts = run(sim, 0.4, 400).x[:, 0, :, 0].amax(1)
    return [float(fronts[round(time / math.sqrt(2 * G / width) / sim.dt)]) / width for time in MARTIN_AND_MOYCE]


def film_speed(on_obstacle, degrees=20, grid=192, cells=12):
    """The surface's speed over g sin θ h² / (2 viscosity), midway along a film. On the floor, gravity tilts."""
    depth, turn = cells / grid, turning(degrees if on_obstacle else 0)
    viscosity = 0.25
    foot = torch.tensor([0.5, 0.5 if on_obstacle else 2 / grid])
    own = Box((-0.49, 0), (0.49, depth)).fill(0.5 / grid)
    keywords = {"friction": math.inf, "gravity": (turning(-degrees) @ torch.tensor([0, -G])).tolist()}
    if on_obstacle:
        keywords = {"obstacles": [HalfSpace(foot.tolist(), turn[:, 1].tolist())], "obstacle_friction": math.inf}
    sim = MPM(
        own @ turn.T + foot,
        grid=grid,
        material="liquid",
        youngs_modulus=400,
        viscosity=viscosity,
        substeps=64,
        **keywords,
    )
    speeds = -run(sim, 5 * depth**2 / viscosity, 10).v[-4:, 0].mean(0) @ turn[:, 0]
    top = (own[:, 0].abs() < 0.05) & (own[:, 1] > depth - 0.5 / grid)
    return float(speeds[top].mean()) / (G * math.sin(math.radians(degrees)) * depth**2 / (2 * viscosity))


def floating_box(density=0.5, grid=64, dimension=2):
    """The share of a free box's height that is under the surface, which is found from the volumes."""
    floor, depth, size = 2 / grid, 0.25, [0.375, 0.125, 0.375][:dimension]
    x = Box((0, floor, 0)[:dimension], (1, floor + depth, 1)[:dimension]).fill(0.5 / grid)
    low = [0.3, floor + depth + 0.01, 0.3][:dimension]
    box = Tool(Box(low, np.add(low, size).tolist()), density=density, friction=0)
    sim = MPM(
        x, grid=grid, material="liquid", youngs_modulus=1500, tools=[box], damping=3, substeps=math.ceil(grid / 16)
    )
    path = run(sim, 4, 40)
    aside = (path.x[-1, 0, :, 0] - path.tool_x[-1, 0, 0, 0]).abs() > size[0] / 2 + 2 / grid
    surface = floor + 2 * float((path.x[-1, 0, aside, 1] - floor).mean())
    return (surface - float(path.tool_x[-10:, 0, 0, 1].mean())) / size[1] + 0.5


def heap_angle(degrees, grid=96):
    """Sand runs from a hopper on to a rough floor: the slope of the middle of the heap's two sides, in degrees."""
    gap, height = 2.5 / grid, 0.3
    hopper = [Capsule((0.5 + s * gap, height), (0.5 + s * 0.13, height + 0.25), 0.3 / grid) for s in (-1, 1)]
    hopper += [Capsule((0.5 + s * 0.13, height + 0.25), (0.5 + s * 0.13, 1), 0.3 / grid) for s in (-1, 1)]
    x = Box((0.375, height + 0.01), (0.625, 0.62)).fill(0.5 / grid)
    x = x[(x[:, 0] - 0.5).abs() < gap - 0.6 / grid + (x[:, 1] - height) * (0.13 - gap) / 0.25]
    sim = MPM(
        x,
        grid=grid,
        material="sand",
        friction_angle=math.radians(degrees),
        youngs_modulus=200,
        friction=math.inf,
        obstacles=hopper,
        substeps=3,
    )
    x = run(sim, 5).x[-1, 0]
    reach, height = (x[:, 0] - x[:, 0].median()).abs(), x[:, 1] - 2 / grid
    bins = (reach * grid / 2).long()
    tops = torch.zeros(int(bins.max()) + 1).scatter_reduce(0, bins, height, "amax")
    side = (tops > 0.2 * tops.max()) & (tops < 0.8 * tops.max()) & (torch.arange(len(tops)) > tops.argmax())
    return math.degrees(math.atan(-np.polyfit(side.nonzero()[:, 0] * 2 / grid, tops[side], 1)[0]))
