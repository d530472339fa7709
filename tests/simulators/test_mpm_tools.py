import pytest
import torch

from difflab.simulators import MPM, Box, Capsule, Cylinder, Sphere, Tool
from tests.simulators import test_mpm

DIMENSIONS = pytest.mark.parametrize("d", [2, pytest.param(3, marks=pytest.mark.slow)])


class Contract(test_mpm.Contract):
    """A soft, driven tool pushes sand, liquid and plasticine against a thin wall, while a free box lands on them."""

    kinds, steps = ("sand", "liquid", "plastic"), 100

    def make(self, **placement):
        def at(*point):
            return list(point[: self.dimension])

        x = Box(at(0.35, 0.13, 0.44), at(0.6, 0.28, 0.56)).fill(1 / 32)
        self.materials = [self.kinds[i * 3 // len(x)] for i in range(len(x))]
        spread = 1 + 0.2 * torch.rand(3, len(x), generator=torch.Generator().manual_seed(0))
        pusher = [
            Sphere(at(0.29, 0.2, 0.51), 0.06),
            Capsule(at(0.3, 0.21, 0.45), at(0.32, 0.26, 0.52), 0.03),
            Cylinder(at(0.31, 0.14, 0.52), at(0.32, 0.18, 0.56), 0.03),
        ]
        tilt = 0.05 if self.dimension == 2 else (0.02, 0.1, 0.05)
        free = Box(at(0.44, 0.3, 0.45), at(0.55, 0.35, 0.55))
        return MPM(
            x.tolist(),
            grid=16,
            material=self.materials,
            density=spread[0].tolist(),
            friction_angle=(0.5 * spread[1]).tolist(),
            viscosity=(0.01 * spread[2]).tolist(),
            gravity=at(0.3, -2, 0.1),
            damping=0.3,
            obstacles=[Box(at(0.605, 0, 0), at(0.61, 0.2, 1))],
            obstacle_friction=0.2,
            tools=[
                Tool(pusher, softness=0.03, friction=0.4, pivot=at(0.28, 0.2, 0.5)),
                Tool([free], density=2, angle=tilt, pivot=at(0.5, 0.33, 0.49), softness=0.01),
            ],
            dt=0.004,
            substeps=2,
            **placement,
        )

    def start(self, sim, batch):
        fields = super().start(sim, batch) | {"tool_v": 0.05 * torch.randn(batch, *sim.default_tool_v.shape).double()}
        return fields | {"tool_spin": 0.5 * torch.randn(batch, *sim.default_tool_spin.shape).double()}

    def actions(self, sim, batch):
        return 0.2 * super().actions(sim, batch) + 0.1 * torch.eye(sim.action_size)[0]


class TestFlat(Contract):
    dimension = 2


@pytest.mark.slow
class TestSolid(Contract):
    dimension, steps = 3, 51
