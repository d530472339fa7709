"""What a policy is trained for: where episodes start, what they ask, and what counts as error."""

import math

import torch
from torch import Tensor

import difflab as dl
from difflab import arguments
from difflab.controllers.physics import body_masses
from difflab.quantities import size


class Task:
    """Subclass it and write `cost`. An episode's loss is the sum of its costs.

    Draw every random number from the generator, which is on the CPU.

    Args:
        steps: The length of an episode.
        interval: The steps between the states that `cost` sees. The last interval may be shorter.
    """

    goal_size = 0
    is_noisy = True  # some episodes are easier than others, so training keeps its last weights, not its luckiest

    def __init__(self, steps: int, interval: int = 1) -> None:
        self.steps, self.interval = arguments.count("steps", steps), arguments.count("interval", interval)

    def start(self, sim: dl.Simulator, batch: int, generator: torch.Generator) -> dl.State:
        return sim.initial_state(batch)

    def goal(self, sim: dl.Simulator, start: dl.State, generator: torch.Generator) -> Tensor | None:
        """(steps, batch, goal_size), which the policy sees after the observation."""
        return None

    def cost(self, sim: dl.Simulator, path: dl.Trajectory, goal: Tensor | None) -> Tensor:
        """(intervals, batch), for any whole number of intervals of an episode and the goals of their steps.

        Each environment of `path` has one episode. If that is over before the path is, its later costs are dropped.
        Only a cost that is seen to look at each interval alone gets several episodes in turn.
        """
        raise NotImplementedError(f"{type(self).__name__} has no cost. Give it a method cost(self, sim, path, goal).")

    def ends_episode(self, sim: dl.Simulator, state: dl.State) -> Tensor:
        """Booleans, (batch,), for the state after an interval. An environment that has ended starts again alone."""
        return torch.zeros_like(dl.age(state), dtype=torch.bool)


class Walk(Task):
    """Move the centre of mass along x. The loss is minus the distance.

    Args:
        shove: The body starts with a random velocity of up to this along each axis, never downward.
    """

    is_noisy = False

    def __init__(self, steps: int, *, shove: float = 0.05, interval: int = 1) -> None:
        super().__init__(steps, interval)
        self.shove = size("shove", shove)

    def start(self, sim: dl.Simulator, batch: int, generator: torch.Generator) -> dl.State:
        state = sim.initial_state(batch)
        if not (hasattr(state, "x") and hasattr(state, "v")):
            raise TypeError(
                f"{type(self).__name__} moves points x and v, which {type(sim).__name__} lacks. Subclass Task."
            )
        push = self.shove * uniform((batch, 1, state.v.shape[2]), generator, state.v)
        push[..., 1].abs_()
        return state.replace(v=state.v + push)

    def cost(self, sim: dl.Simulator, path: dl.Trajectory, goal: Tensor | None) -> Tensor:
        return -centre_of_mass(sim, path.x, path)[..., 0].diff(dim=0)


class Steer(Walk):
    """Walk left, stand or walk right, on a command of -1, 0 or 1 that changes at random moments.

    The loss is the mean error of the velocity, over `speed`. Each interval's velocity is its mean, so let an
    interval be a whole stride.

    Args:
        speed: What a command of 1 asks for.
        changes: How many times the command changes in an episode.
    """

    goal_size, is_noisy = 1, True

    def __init__(self, steps: int, *, speed: float, interval: int, changes: int = 2, shove: float = 0.05) -> None:
        super().__init__(steps, shove=shove, interval=interval)
        self.speed, self.changes = size("speed", speed, may_be_zero=False), arguments.count("changes", changes, 0)

    def goal(self, sim: dl.Simulator, start: dl.State, generator: torch.Generator) -> Tensor:
        batch, parts = len(start.x), self.changes + 1
        turns = torch.randint(1, 3, (parts, batch), generator=generator, device="cpu")  # never to the same command
        commands = (torch.randint(3, (batch,), generator=generator, device="cpu") + turns.cumsum(0)) % 3 - 1
        shifts = uniform((self.changes, batch), generator, torch.empty(0, device="cpu")) / 3
        moments = (torch.arange(1, parts, device="cpu")[:, None] + shifts) * self.steps / parts
        part = (torch.arange(self.steps, device="cpu")[:, None, None] >= moments).sum(1)
        return commands.gather(0, part)[..., None].to(start.x)

    def cost(self, sim: dl.Simulator, path: dl.Trajectory, goal: Tensor | None) -> Tensor:
        assert goal is not None
        asked = torch.stack([part.sum(0) for part in goal[..., 0].split(self.interval)])
        gone = -super().cost(sim, path, goal) / (self.speed * sim.dt)
        return (gone - asked).abs() / self.steps


class FollowPath(Task):
    """Keep the centre of mass on a point that wanders about its start. The loss is the mean distance.

    The goal is that point and its velocity. Each axis of its path is a sum of three random sines.

    Args:
        reach: How far the point may get from the start, along each axis.
        period: The steps of the fastest sine. The slowest takes four times as many.
        dimensions: Of the simulator's space.
    """

    def __init__(self, steps: int, *, reach: float = 0.6, period: int = 150, dimensions: int = 2) -> None:
        super().__init__(steps)
        self.reach, self.period = size("reach", reach), arguments.count("period", period)
        self.goal_size = 2 * arguments.count("dimensions", dimensions)

    def goal(self, sim: dl.Simulator, start: dl.State, generator: torch.Generator) -> Tensor:
        centre = centre_of_mass(sim, start.x, start)
        sizes, paces = uniform((2, *centre.shape, 3), generator, centre)
        sizes = self.reach * sizes / sizes.abs().sum(-1, keepdim=True)
        rates = 2 * math.pi / self.period * 2 ** (paces - 1)
        angles = torch.arange(1, self.steps + 1).to(centre)[:, None, None, None] * rates
        return torch.cat([centre + (sizes * angles.sin()).sum(-1), (sizes * rates * angles.cos()).sum(-1) / sim.dt], -1)

    def cost(self, sim: dl.Simulator, path: dl.Trajectory, goal: Tensor | None) -> Tensor:
        assert goal is not None
        distance: Tensor = (centre_of_mass(sim, path.x[1:], path) - goal.chunk(2, dim=-1)[0]).norm(dim=-1)
        return distance / self.steps


def centre_of_mass(sim: dl.Simulator, x: Tensor, run: dl.State | dl.Trajectory | None = None) -> Tensor:
    """Of positions (..., n, 2 or 3), weighted by the hook `body_mass`, or by `mass` if each has its own.

    With the `run` that they are from, the masses are that one's, and the positions (..., batch, n, 2 or 3).
    """
    mass = body_masses(sim, run)
    if mass is None or x.dim() < 2 or mass.shape[1:] != (x.size(-2),):
        return x.mean(-2)
    return (x * (mass / mass.sum(1, keepdim=True)).squeeze(0)[..., None]).sum(-2)


def uniform(shape: tuple[int, ...], generator: torch.Generator, like: Tensor) -> Tensor:
    """From -1 to 1, and the same on every device."""
    return (2 * torch.rand(shape, generator=generator, dtype=torch.float64, device="cpu") - 1).to(like)
