"""Each workload in difflab and in eager PyTorch. A job computes one loss and its gradient, and waits for them."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

import difflab as dl
from benchmarks import cloth, morphology, problems
from benchmarks.measure import GradientJob, Job
from difflab.controllers import MLP
from difflab.examples import custom_simulator
from difflab.simulators import MPM, Box, Capsule, MassSpring, Smoke, Tool, Water


def _copies(given: Tensor, times: int, axis: int = 0) -> Tensor:
    """A batch of scaled copies, along an axis that `given` has."""
    if times == 1:
        return given
    factors = torch.from_numpy(problems.factors(times)).to(given.device, non_blocking=True)
    return (given.unsqueeze(axis) * factors.view(-1, *[1] * (given.dim() - axis))).flatten(axis, axis + 1)


def wave(device: str, steps: int | None = None, with_speed: bool = False, times: int = 1) -> Job:
    steps = steps or problems.WAVE_STEPS
    courant = torch.tensor(problems.WAVE_COURANT, device=device)
    water = Water(problems.WAVE_SIZE, boundary="fixed", courant=torch.nn.Parameter(courant, with_speed), device=device)
    height = torch.tensor(problems.wave_start(), device=device, requires_grad=True)

    def loss() -> Tensor:
        start = water.initial_state(height=_copies(height[None], times))
        return dl.rollout(water, start, steps, every=steps).height[-1].square().mean()

    return GradientJob(loss, [height, *water.parameters()][: 1 + with_speed])


def wave_eager(device: str) -> Job:
    height = torch.tensor(problems.wave_start(), device=device, requires_grad=True)

    def pull(now: Tensor) -> Tensor:
        p = pad(now, (1, 1, 1, 1))
        return problems.WAVE_COURANT**2 * (p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2] - 4 * now)

    def loss() -> Tensor:
        before, now = height + pull(height) / 2, height
        for _ in range(problems.WAVE_STEPS):
            before, now = now, 2 * now - before + pull(now)
        return now.square().mean()

    return GradientJob(loss, [height])


def chain(device: str) -> Job:
    sim = custom_simulator.chain().to(device)
    stiffness, drag = (torch.tensor(value, device=device, requires_grad=True) for value in (100.0, 0.5))

    def loss() -> Tensor:
        parameters = {"stiffness": stiffness, "drag": drag}
        path = dl.rollout(sim, sim.initial_state(), custom_simulator.STEPS, parameters=parameters, executor="fused")
        return path.x.square().mean()

    return GradientJob(loss, [stiffness, drag])


def chain_eager(device: str) -> Job:
    sim = custom_simulator.chain().to(device)
    stiffness, drag = (torch.tensor(value, device=device, requires_grad=True) for value in (100.0, 0.5))

    def loss() -> Tensor:
        start = sim.initial_state()
        kept, v = [start.x], start.v
        for _ in range(custom_simulator.STEPS):
            v = (1 - drag * sim.dt) * v + sim.dt * pad(stiffness * (kept[-1].diff() - 0.1), (1, 1)).diff()
            kept.append(kept[-1] + sim.dt * v)
        return torch.stack(kept).square().mean()

    return GradientJob(loss, [stiffness, drag])


class _Counting(nn.Module):
    """A network that cannot be traced, since it counts its calls."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network, self.calls = network, [0]

    def forward(self, observation: Tensor) -> Any:
        self.calls[0] += 1
        return self.network(observation)


def _walker_policy(device: str, kind: str) -> nn.Module:
    weights, _ = problems.walker_inputs(1)
    policy = MLP(weights[0].shape[1], len(weights[1]), hidden=len(weights[0])).to(device)
    for (name, weight), value in zip(policy.named_parameters(), (weights[0], 0, weights[1], 0), strict=True):
        weight.requires_grad_(name.endswith("weight")).data[:] = torch.as_tensor(value)
    sequential = nn.Sequential(policy.layers[0], nn.Tanh(), policy.layers[1], nn.Tanh())
    return {"MLP": policy, "sequential": sequential, "untraceable": _Counting(sequential)}[kind]


def policy_alone(device: str) -> Job:
    """Called as often as the walker calls it, and differentiated, to its inputs too."""
    policy = _walker_policy(device, "untraceable")
    seen = torch.ones(1, problems.WALKER_LAYERS[0][1], device=device, requires_grad=True)

    def loss() -> Tensor:
        return torch.stack([policy(seen) for _ in range(problems.WALKER_STEPS)]).mean()

    return GradientJob(loss, [seen, *(weight for weight in policy.parameters() if weight.requires_grad)])


def walker(device: str, batch: int = 1, kind: str = "MLP") -> Job:
    robot, (_, shifts) = MassSpring.from_scene("walker", device=device), problems.walker_inputs(batch)
    policy = _walker_policy(device, kind)
    start, steps = robot.initial_state(x=robot.default_x + torch.tensor(shifts, device=device)), problems.WALKER_STEPS

    def loss() -> Tensor:
        return (start.x - dl.rollout(robot, start, steps, policy=policy, every=steps).x[-1])[..., 0].mean()

    return GradientJob(loss, [weight for weight in policy.parameters() if weight.requires_grad])


def smoke(device: str, sweeps: int | None = problems.SMOKE_SWEEPS, times: int = 1) -> Job:
    fluid = Smoke(problems.SMOKE_SIZE, pressure_iterations=sweeps, device=device)
    velocity, density = (torch.tensor(field, device=device) for field in problems.smoke_inputs())

    def loss() -> Tensor:
        start = fluid.initial_state(velocity=_copies(velocity[None], times), density=density)
        steps = problems.SMOKE_STEPS
        return (dl.rollout(fluid, start, steps, every=steps).density[-1] - density).square().mean()

    return GradientJob(loss, [velocity.requires_grad_()])


def soft(device: str, times: int = 1) -> Job:
    (particles, muscle), steps = problems.soft_body(), problems.SOFT_STEPS
    robot = MPM(
        particles,
        grid=problems.SOFT_GRID,
        dt=problems.SOFT_DT,
        youngs_modulus=2.5 * problems.SOFT_LAME,
        poisson_ratio=0.25,
        gravity=problems.SOFT_GRAVITY,
        muscle=muscle,
        muscle_strength=problems.SOFT_STRENGTH,
        friction=math.inf,
        device=device,
    )
    start = robot.initial_state(times)
    actions = torch.tensor(problems.soft_actions(), device=device, requires_grad=True)

    def loss() -> Tensor:
        path = dl.rollout(robot, start, steps, actions=_copies(actions[:, None], times, 1), every=steps)
        return (start.x - path.x[-1])[..., 0].mean()

    return GradientJob(loss, [actions])


def pinch(device: str, dimension: int = 2, has_tools: bool = True) -> Job:
    """Two capsules press half way into a block of plasticine, or it merely lies there."""
    grid, steps = (64, 500) if dimension == 2 else (32, 250)
    block = Box((0.35, 2 / grid, 0.35)[:dimension], (0.65, 0.35, 0.65)[:dimension]).fill(0.5 / grid)
    fingers = [Tool(Capsule((x, 0.1, 0.5)[:dimension], (x, 0.25, 0.5)[:dimension], 0.05)) for x in (0.3, 0.7)]
    sim = MPM(
        block, grid=grid, material="plastic", yield_strain=0.1, tools=fingers * has_tools, dt=0.5 / steps, device=device
    )
    actions, v = torch.zeros(steps, 1, sim.action_size, device=device), torch.zeros_like(block, device=device)
    if has_tools:
        actions[..., 0], actions[..., sim.action_size // 2] = 0.15, -0.15

    def loss() -> Tensor:
        return dl.rollout(sim, sim.initial_state(v=v), steps, actions=actions, every=steps).x[-1].square().mean()

    return GradientJob(loss, [v.requires_grad_(), *[actions.requires_grad_()] * has_tools])


def cloth_batch(device: str, times: int = 1) -> Job:
    sim, steps = cloth.simulator().to(device), problems.CLOTH_STEPS
    actions = torch.tensor(problems.cloth_actions(), device=device, requires_grad=True)

    def loss() -> Tensor:
        start = sim.initial_state(batch=problems.CLOTH_BATCH * times)
        path = dl.rollout(sim, start, steps, actions=_copies(actions, times, 1), every=steps)
        return path.x[-1, :, -cloth.N :, 2].square().mean()

    return GradientJob(loss, [actions])


OURS: dict[str, Callable[..., Job]] = {
    "wave": wave,
    "wave-10000": functools.partial(wave, steps=10_000, with_speed=True),
    "chain": chain,
    "walker": walker,
    "walker-64": functools.partial(walker, batch=problems.WALKER_BATCH),
    "walker-sequential": functools.partial(walker, kind="sequential"),
    "walker-untraceable": functools.partial(walker, kind="untraceable"),
    "smoke": smoke,
    "smoke-exact": functools.partial(smoke, sweeps=None),
    "soft": soft,
    "tools": pinch,
    "tools-3d": functools.partial(pinch, dimension=3),
    "cloth-64": cloth_batch,
    "erosion": morphology.erosion,
    "erosion-3d": morphology.erosion_3d,
}
PEERS: dict[str, dict[str, Callable[[str], Job]]] = {
    "wave": {"eager PyTorch": wave_eager},
    "chain": {"eager PyTorch": chain_eager},
    "walker-sequential": {"MLP": walker},
    "walker-untraceable": {"the policy alone": policy_alone},
    "tools": {"no tools": functools.partial(pinch, has_tools=False)},
    "tools-3d": {"no tools": functools.partial(pinch, dimension=3, has_tools=False)},
    "erosion": {"Kornia": morphology.erosion_kornia},
    "erosion-3d": {"SciPy": morphology.erosion_3d_scipy},
}
