"""Seeded random scenes of bodies that hit each other, a batch at a time, and their energy."""

import itertools
import math
import random

import torch

import difflab as dl
from difflab.simulators import Billiards, RigidBodies

G = 9.8


def body(draw, shape):
    """A size and a radius. A third of the boxes are sticks."""
    if shape == "box" and draw.random() < 1 / 3:
        return [draw.uniform(0.2, 0.5), draw.uniform(0.015, 0.04)], 0.05
    return [draw.uniform(0.05, 0.25), draw.uniform(0.05, 0.25)], draw.uniform(0.03, 0.12)


def extent(shape, size, radius, angle):
    """From the centre to the edge, along x and y."""
    cos, sin = abs(math.cos(angle)), abs(math.sin(angle))
    return (
        [radius] * 2 if shape == "disc" else [(size[0] * cos + size[1] * sin) / 2, (size[0] * sin + size[1] * cos) / 2]
    )


def thrown(draw, reach, shapes):
    """Apart and spinning, toward one point."""
    x = []
    for own in reach:
        while True:
            place = [draw.uniform(-0.6, 0.6), own[1] + draw.uniform(0.01, 1)]
            if all(
                any(abs(place[k] - at[k]) > own[k] + its[k] for k in range(2))
                for at, its in zip(x, reach, strict=False)
            ):
                break
        x.append(place)
    rate = draw.uniform(1, 6)
    v = [[-rate * at[0] + draw.gauss(0, 0.2), rate * (0.3 - at[1]) + draw.gauss(0, 0.2)] for at in x]
    return x, v, [draw.gauss(0, 8) for _ in x]


def landing(draw, reach, shapes):
    """Side by side, all reaching the ground within a step or two."""
    speed, x = draw.uniform(0.5, 4), [[0.55 * k, own[1] + 0.01] for k, own in enumerate(reach)]
    return (
        x,
        [[draw.choice([0, draw.gauss()]), -speed] for _ in x],
        [draw.choice([0, draw.gauss(0, 3), draw.gauss(0, 15)]) for _ in x],
    )


def row(draw, reach, shapes):
    """Touching or nearly, and struck at one end or both."""
    x, edge, gap = [], 0, draw.choice([0, 0, 1e-5, 1e-3])
    height = draw.choice([None, 0.3])  # on the ground, or in line
    for k, own in enumerate(reach):
        x.append([edge + own[0], height or own[1]])
        edge += 2 * own[0] + (gap if k else draw.uniform(0.01, 0.05))
    v = [[draw.uniform(0.5, 3), 0]] + [[0, 0]] * (len(x) - 2) + [[draw.choice([0, -draw.random()]), 0]]
    return x, v, [0] * len(x)


def column(draw, reach, shapes):
    """Standing on each other, and struck from above or dropped as one."""
    x, top, is_dropped = [], 0, draw.random() < 0.5
    for k, own in enumerate(reach):
        top += draw.uniform(0.01, 0.1) * (k == (0 if is_dropped else len(reach) - 1))
        x.append([draw.choice([0, draw.uniform(-0.02, 0.02)]), top + own[1]])
        top += 2 * own[1]
    speed = draw.uniform(0.5, 3)
    return x, [[0, -speed * (is_dropped or k == len(x) - 1)] for k in range(len(x))], [0] * len(x)


def cluster(draw, reach, shapes):
    """Two touching columns, with every body moving its own way."""
    x, tops = [], [0, 0]
    for k, own in enumerate(reach):
        x.append([own[0] * (-1) ** k, tops[k % 2] + own[1]])
        tops[k % 2] += 2 * own[1]
    return x, [[draw.gauss(), draw.gauss()] for _ in x], [draw.gauss(0, 3) for _ in x]


LAYOUTS = thrown, landing, row, column, cluster


def scene(draw, layout, shapes):
    sizes, radii = zip(*(body(draw, shape) for shape in shapes), strict=True)
    tilt = {thrown: 3, landing: draw.choice([0, 2e-4, 3e-3, 0.02])}.get(layout, 0)
    angles = [draw.uniform(-tilt, tilt) for _ in shapes]
    x, v, spin = layout(draw, list(map(extent, shapes, sizes, radii, angles)), shapes)
    has_gravity = draw.random() < 0.6
    has_ground = has_gravity or layout in (landing, column) or draw.random() < 0.5
    spread = draw.choice([1, 3, 10])  # the heaviest is up to its square times the lightest
    return {
        **{"x": x, "v": v, "angle": angles, "spin": spin, "size": sizes, "radius": radii},
        "mass": [spread ** draw.uniform(-1, 1) for _ in shapes],
        "gravity": [0, -G * has_gravity],
        "ground": 0 if has_ground else -1e3,
    }


def energies(kind, seed, batch, restitution, friction, steps=500, dtype=torch.float64):
    """(steps + 1, batch), with heights from the ground. `restitution` and `friction` are functions of a generator."""
    draw = random.Random(seed)
    shapes = draw.choices(["box", "box", "disc"] if kind is RigidBodies else ["disc"], k=draw.randint(2, 6))
    scenes = [
        scene(draw, layout, shapes) | {"restitution": restitution(draw), "friction": friction(draw)}
        for layout in itertools.islice(itertools.cycle(LAYOUTS), batch)
    ]
    given = {name: torch.tensor([one[name] for one in scenes], dtype=dtype) for name in scenes[0]}
    if kind is RigidBodies:
        sim, fields = RigidBodies(scenes[0]["x"], shape=shapes, ground=0, dtype=dtype), ("x", "v", "angle", "spin")
    else:
        sim, fields = Billiards(balls=len(shapes), dtype=dtype), ("x", "v")
        left = (given["x"][..., 0] - given["radius"]).amin(1)
        right = (given["x"][..., 0] + given["radius"]).amax(1) + 0.2
        given["walls"] = torch.stack([left, given["ground"], right, torch.full_like(left, 2)], dim=1)
    start = sim.initial_state(**{name: given[name] for name in fields})
    path = dl.rollout(
        sim, start, steps, parameters={name: given[name] for name in given.keys() & sim.parameter_values()}
    )
    each = path.v.square().sum(-1) / 2 - (path.x * given["gravity"][:, None]).sum(-1)
    if kind is RigidBodies:
        is_disc = torch.tensor([shape == "disc" for shape in shapes])
        each += torch.where(is_disc, given["radius"] ** 2 / 2, given["size"].square().sum(-1) / 12) * path.spin**2 / 2
    return (given["mass"] * each).sum(-1)
