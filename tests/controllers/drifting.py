"""A point that drifts away unless it is held, and a task that ends when it has left."""

import torch
from torch import nn

import difflab as dl
from difflab.controllers import Task


@dl.stage
def drift(now, next, p):
    next.x[0] = p.k * now.x[0] + 0.1 * p.action[0] + 0.01 * p.time


def drifter(**keywords):
    made = {"action_size": 1, "dt": 0.1, "dtype": torch.float64} | keywords
    return dl.Simulator(state={"x": [0.0]}, parameters={"k": 1.1}, stages=[drift], **made)


class Stay(Task):
    """Environment n always starts at `starts[n]`, and its goal counts the episode's steps."""

    goal_size = 1

    def __init__(self, steps, starts, interval=1, edge=1.0):
        super().__init__(steps, interval)
        self.starts, self.edge = starts, edge

    def start(self, sim, batch, generator):
        return sim.initial_state(x=torch.tensor(self.starts[:batch], dtype=torch.float64)[:, None])

    def goal(self, sim, start, generator):
        return (torch.arange(self.steps).to(start.x) / 50)[:, None, None].expand(-1, len(start.x), 1)

    def cost(self, sim, path, goal):
        efforts = (path.actions - goal)[..., 0].square().split(self.interval)
        return path.x[1:, :, 0].square() + torch.stack([part.sum(0) for part in efforts])

    def ends_episode(self, sim, state):
        return state.x[:, 0].abs() > self.edge


class Remembering(nn.Module):
    """Its memory has the batch second, as that of every `nn.GRU`."""

    def __init__(self):
        super().__init__()
        self.cell = nn.GRU(2, 1, num_layers=2).double()

    def forward(self, seen, memory):
        action, memory = self.cell(seen[None], memory)
        return action[0], memory

    @staticmethod
    def first_memory(batch):
        return torch.zeros(2, batch, 1, dtype=torch.float64)


def by_hand(task, policy, start, k, steps, cut=None):
    """One environment in plain torch: each interval's cost, and whether it ends an episode."""
    x, costs, ends, age, memory, effort = start, [], [], 0, Remembering.first_memory(1), 0
    for step in range(steps):
        x = torch.as_tensor(x, dtype=torch.float64)
        if cut and step % cut == 0:
            x, memory = x.detach(), memory.detach()
        seen = torch.stack([x, x.new_tensor(age / 50)])[None]
        action, memory = policy(seen, memory) if isinstance(policy, Remembering) else (policy(seen), memory)
        effort = effort + (action[0, 0] - age / 50) ** 2
        x, age = k * x + 0.1 * action[0, 0] + 0.001 * age, age + 1
        if age % task.interval == 0 or step == steps - 1:
            costs.append(x**2 + effort)
            ends.append(bool(x.abs() > task.edge) or age == task.steps)
            effort = 0
            if ends[-1]:
                x, age, memory = start, 0, Remembering.first_memory(1)
    return torch.stack(costs), ends
