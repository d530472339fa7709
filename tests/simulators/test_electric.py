import torch

import difflab as dl
from difflab.simulators import Electric
from tests.contract import SimulatorContract
from tests.helpers import close


class TestElectric(SimulatorContract):
    def make(self, **placement):
        return Electric(mass=1.3, **placement)

    def start(self, sim, batch):
        return {"x": 0.3 * torch.randn(batch, 1, 2), "v": 0.3 * torch.randn(batch, 1, 2)}

    def reference(self, sim, state, action, p):
        offsets = torch.cat([state.x - p.electrodes, p.softening.expand(8, 1)], dim=1)
        force = (p.strength * action[:, None] * offsets / offsets.norm(dim=1, keepdim=True) ** 3).sum(0)[:2]
        v = torch.exp(-p.damping * sim.dt) * state.v
        return {"x": state.x + sim.dt * v + sim.dt**2 / 2 * force / p.mass, "v": v + sim.dt * force / p.mass}


def test_a_repelled_ball_gains_the_potential_energy():
    table = Electric([[0, 0]], start=(0.3, 0.4), damping=0, dt=1e-4, dtype=torch.float64)
    end = dl.rollout(table, table.initial_state(), 20_000, actions=torch.ones(20_000, 1, 1))[-1]
    close(end.v.square().sum() / 2 + 2 / (end.x.square().sum() + 0.25).sqrt(), 2 / 0.5**0.5, 1e-4)
