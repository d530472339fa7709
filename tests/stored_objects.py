"""What `data/format-1/saved.pt.gz` holds: `torch.save(made())`, run by the first release."""

import torch
from torch import nn

import difflab as dl
from difflab.controllers import Periodic
from difflab.simulators import MPM, Billiards, Box, Electric, MassSpring, RigidBodies, Smoke, Sphere, Water
from tests.engine import chain

STEPS = 12


def simulators():
    jelly, stages = Box((0.3, 0.15), (0.5, 0.3)).fill(1 / 32), [chain.list_taut, chain.pull_taut.over(5, count="count")]
    return {
        "own": chain.chain([*stages, chain.advance_by_hand.over(chain.N)], substeps=2),
        "springs": MassSpring([[0, 0], [1, 0]], [[0, 1]], stiffness=nn.Parameter(torch.tensor(50.0)), dashpot=1),
        "bodies": RigidBodies([[0, 0], [0.3, 0]], springs=[[0, 1]], max_contacts=3, rounds=4, inertia=0.1),
        "balls": Billiards(balls=2, radius=[0.1, 0.2], rounds=3),
        "electric": Electric([[1, 0], [0, 1]]),
        "mpm": MPM(jelly, grid=16, muscle=1, obstacles=[Sphere((0.4, 0.1), 0.1)]),
        "smoke": Smoke(10, pressure_iterations=3, fans=1, source=0.1, buoyancy=0.1, boundary="walled"),
        "water": Water(8, paddles=2, damping=0.01, gauges=2),
    }


def made():
    found = {}
    for name, sim in simulators().items():
        gait = Periodic(sim.action_size, period=9).to(sim.dtype)
        with torch.no_grad():
            path = dl.rollout(sim, sim.initial_state(), STEPS, policy=gait, every=6)
        found[name] = {"sim": sim, "state_dict": sim.state_dict(), "gait": gait, "path": path}
    return found
