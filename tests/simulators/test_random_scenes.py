"""Seeded random set-ups. A plausible one has the right gradient; an absurd one runs, or is refused with a message."""

import random

import pytest
import torch

import difflab as dl
from difflab.program.state import fields_of
from difflab.simulators import MPM, Billiards, Box, Electric, Fluid, MassSpring, RigidBodies, Smoke, Sphere, Water

ABSURD = [0, -1, 1e-300, 1e-12, 1e9, 1e30, 1e300, -1e30, torch.inf, torch.nan]


def rand(*shape):
    return torch.rand(shape, dtype=torch.float64)


def pairs(draw, count, least=0):
    return [draw.sample(range(least, count), 2) for _ in range(draw.randint(1, count))]


def surface(draw):
    friction = draw.choice([0, draw.random(), torch.inf])
    return {"ground": 0.0, "friction": friction, "restitution": draw.random(), "gravity": [draw.gauss(), -9.8]}


def water(draw):
    size, boundary = (draw.randint(1, 20), draw.randint(1, 20)), draw.choice(["reflect", "fixed", "periodic"])
    numbers = {"courant": draw.uniform(0, 0.7), "damping": draw.uniform(0, 0.1), "paddle_radius": draw.uniform(1, 3)}
    return Water, {"size": size, "boundary": boundary, "paddles": draw.randint(0, 3), **numbers}, ["height", "velocity"]


def smoke(draw):
    size, numbers = (draw.randint(2, 24), draw.randint(2, 24)), {"buoyancy": draw.gauss(0, 0.1), "source": 0.01}
    return Smoke, {"size": size, "boundary": "walled", "fans": 1, "fan_radius": 2.0, **numbers}, ["velocity", "density"]


def fluid(draw):
    size, numbers = (draw.randint(2, 24), draw.randint(2, 24)), {"buoyancy": draw.gauss(0, 0.02), "source": 0.01}
    sides = {side: draw.choice(["walled", "no-slip", "open"]) for side in ("top", "bottom", "left", "right")}
    numbers |= {"viscosity": draw.uniform(0.05, 0.3), "solid": rand(*size) ** 8, "fan_radius": 1.0}
    return Fluid, {"size": size, "boundary": sides, "fans": 1, "substeps": 3, **numbers}, ["velocity", "density"]


def springs(draw):
    count = draw.randint(2, 12)
    numbers = {"stiffness": draw.uniform(1, 500), "dashpot": draw.random(), "mass": 0.5 + rand(count), "dt": 0.004}
    return (
        MassSpring,
        {"points": 0.2 * rand(count, 2), "springs": pairs(draw, count), **numbers, **surface(draw)},
        ["v"],
    )


def billiards(draw):
    numbers = {"radius": draw.uniform(0.02, 0.07), "restitution": draw.uniform(0.5, 1), "mass": 1.0, "dt": 0.01}
    return Billiards, {"balls": draw.randint(1, 9), "walls": [0, 0, 0.6, 0.6], **numbers}, ["v"]


def rigid(draw):
    count = draw.randint(2, 4)
    places = torch.tensor([[0.2 * k, 0.09] for k in range(count)]) + 0.02 * rand(count, 2)
    bodies = {"positions": places, "shape": draw.choices(["box", "disc"], k=count), "angle": rand(count)}
    numbers = {"mass": draw.uniform(0.5, 2), "radius": draw.uniform(0.03, 0.07), "stiffness": 50.0, "dt": 0.004}
    return RigidBodies, {**bodies, "springs": pairs(draw, count, -1), **numbers, **surface(draw)}, ["v", "spin"]


def electric(draw):
    numbers = {"strength": draw.gauss(), "mass": draw.uniform(0.5, 2), "softening": draw.uniform(0.2, 1), "dt": 0.02}
    return Electric, {"electrodes": 2 * rand(draw.randint(1, 9), 2) - 1, **numbers}, ["x", "v"]


def mpm(draw):
    low, grid = [draw.uniform(0, 0.7), draw.uniform(0.1, 0.3)], draw.randint(12, 24)
    x = Box(low, [side + draw.uniform(0.1, 0.3) for side in low]).fill(0.5 / grid)
    numbers = {"youngs_modulus": draw.uniform(1, 30), "poisson_ratio": draw.uniform(0, 0.4), "dt": 0.002}
    numbers |= {"density": draw.uniform(1, 2), "friction": surface(draw)["friction"], "gravity": draw.uniform(0, 30)}
    materials = ["corotated", "liquid", "neo-hookean", "plastic"] * len(x)
    body = {"particles": x, "material": draw.sample(materials, len(x) - 4) + materials[:4], "muscle": 0}
    return MPM, {**body, "grid": grid, "obstacles": [Sphere((0.5, 0.05), 0.15)], **numbers}, ["v"]


def run(build, seed, device, spoil=lambda draw, keywords: {}):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    kind, keywords, shaken = build(draw)
    sim = kind(**keywords | spoil(draw, keywords), dtype=torch.float64, device=device)
    start = sim.initial_state(draw.randint(2, 3))
    start = start.replace(
        **{name: getattr(start, name) + torch.randn_like(getattr(start, name)) / 2 for name in shaken}
    )
    return sim, start, (2 * rand(40, len(getattr(start, shaken[0])), sim.action_size) - 1).to(device)


RIGID, FLUID = (pytest.param(build, marks=pytest.mark.slow) for build in (rigid, fluid))  # to compile
KINDS = pytest.mark.parametrize("build", [water, smoke, FLUID, springs, billiards, RIGID, electric, mpm])


@KINDS
@pytest.mark.parametrize("seeds", [range(3), pytest.param(range(3, 40), marks=pytest.mark.slow)], ids=["few", "many"])
def test_a_plausible_scene_has_the_gradient_of_finite_differences(build, seeds, device):
    for seed in seeds:
        sim, start, actions = run(build, seed, device)
        assert max(dl.gradcheck(sim, start, len(actions), actions=actions, every=20).values()) <= 1e-5


@KINDS
def test_an_absurd_number_is_refused_or_gives_finite_results(build, device):
    def spoil(draw, keywords):
        return {
            draw.choice([name for name, value in keywords.items() if isinstance(value, float)]): draw.choice(ABSURD)
        }

    refusals = []
    for seed in range(60):
        try:
            sim, start, actions = run(build, seed, device, spoil)
            leaves = [field.requires_grad_() for field in fields_of(start).values()]
            last = fields_of(dl.rollout(sim, start, len(actions), actions=actions)[-1]).values()
            gradients = torch.autograd.grad(sum(field.sum() for field in last), leaves)
        except (ValueError, dl.SimulationError) as error:
            refusals.append(str(error))
        else:
            assert all(tensor.isfinite().all() for tensor in (*last, *gradients)), seed
    assert 0 < len(refusals) < 60
    assert all(message.endswith(".") for message in refusals), refusals  # ours are sentences, and Python's are not


def two_balls(draw):
    """More of them stick in clusters when inelastic, whose motion has jumps too close for finite differences."""
    kind, keywords, shaken = billiards(draw)
    return kind, keywords | {"balls": 2, "walls": [0, -torch.inf, 0.35, torch.inf]}, shaken


def edges(sim):
    """Each parameter with the values 0 and 1 at which its range ends, and the way into it."""

    def allows(name, value):
        values = sim.parameter_values()
        try:
            sim.check_parameters({**values, name: torch.full_like(values[name], value)})
        except ValueError:
            return False
        return True

    for name, value in sim.parameter_values().items():
        for edge, inward in ((0, 1), (1, -1)) if value.is_floating_point() and value.numel() else ():
            if allows(name, edge) and not allows(name, edge - inward * 1e-6):
                yield name, torch.full_like(value, edge), inward


@pytest.mark.parametrize("build", [water, springs, two_balls, RIGID, electric, mpm])  # Smoke's ranges have no edge
@pytest.mark.parametrize("seeds", [range(2), pytest.param(range(2, 20), marks=pytest.mark.slow)], ids=["few", "many"])
def test_a_parameter_at_the_edge_of_its_range_has_its_one_sided_slope(build, seeds, device):
    wrong, tried = [], 0
    for seed in seeds:
        sim, start, actions = run(build, seed, device)
        for name, edge, inward in edges(sim):

            def loss(shift, sim=sim, start=start, actions=actions, name=name, edge=edge):
                path = dl.rollout(sim, start, len(actions), actions=actions, parameters={name: edge + shift})
                fields = [field for key, field in fields_of(path[-1]).items() if key != "load"]
                return sum(field.flatten() @ torch.arange(field.numel()).to(field).cos() for field in fields)

            shift = edge.new_zeros((), requires_grad=True)
            slope, tried = float(torch.autograd.grad(loss(shift), shift)[0]), tried + 1
            with torch.no_grad():
                steps = (inward * step for step in (1e-6, 1e-8, 1e-10))
                estimates = [float(4 * loss(h) - loss(2 * h) - 3 * loss(0)) / (2 * h) for h in steps]
            if not any(slope == pytest.approx(estimate, rel=1e-3, abs=1e-6) for estimate in estimates):
                wrong.append((seed, name, inward, slope, estimates))
    assert tried
    assert not wrong, "\n".join(map(str, wrong))


@pytest.mark.slow
def test_rounding_changes_nothing_in_a_pile_with_infinite_friction(device):
    sim, start, actions = run(rigid, 16, device)  # in which contacts slide as they let go
    zero, rough = torch.zeros_like(sim.parameter_values()["rest_length"]), {"friction": float("inf")}
    first, *others = (
        dl.rollout(sim, start, len(actions), actions=actions, parameters={"rest_length": zero + k * 1e-11, **rough}).v
        for k in range(60)
    )
    assert max(float((other - first).abs().max()) for other in others) < 1e-6
