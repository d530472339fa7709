"""A block of jelly that wobbles in the air: in difflab, and in the hand-written CUDA of `plain_mpm.cu`."""

import math
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

import difflab as dl
from benchmarks.measure import GradientJob, Job, Result
from benchmarks.problems import SOFT_GRAVITY, SOFT_LAME
from difflab.compiler.cuda.driver import Driver, Launch
from difflab.simulators import MPM

_FORWARD = "to_grid", "on_grid", "from_grid"


class Jelly(NamedTuple):
    side: int  # particles, two to a cell
    cells: int
    steps: int

    @property
    def dt(self) -> float:
        return 0.064 / self.cells

    def start(self, device: torch.device | str) -> tuple[Tensor, Tensor]:
        """Places and velocities. It is tossed up, so that it never meets the floor."""
        along = (torch.arange(self.side) + 0.5) / self.side - 0.5
        unit = torch.cartesian_prod(along, along).to(device)
        toss = unit.new_tensor([0, SOFT_GRAVITY * self.dt * self.steps / 2])
        return 0.5 + unit * self.side / (2 * self.cells), toss + 0.5 * (4 * unit).sin().flip(1) - 0.5 * unit


def ours(jelly: Jelly, device: str) -> Job:
    x, v = jelly.start(device)
    material = {"youngs_modulus": 2.5 * SOFT_LAME, "poisson_ratio": 0.25}
    sim = MPM(x.cpu(), grid=jelly.cells, dt=jelly.dt, gravity=SOFT_GRAVITY, **material).to(device)  # type: ignore[arg-type]

    def loss() -> Tensor:
        path = dl.rollout(sim, sim.initial_state(v=v), jelly.steps, every=jelly.steps, checkpoint=None)
        return path.v[-1].square().mean()

    return GradientJob(loss, [v.requires_grad_()])


def source(jelly: Jelly) -> str:
    numbers = {"DT": jelly.dt, "LAME": SOFT_LAME, "GRAVITY": SOFT_GRAVITY}
    definitions = "".join(f"#define {name} {number!r}f\n" for name, number in numbers.items())
    return definitions + Path(__file__).with_suffix(".cu").read_text()


class ByHand:
    """It keeps every state and grid, in memory that it allocates once. Each pass is one graph."""

    def __init__(self, jelly: Jelly, driver: Driver) -> None:
        (x, v), count, nodes = jelly.start(driver.device), jelly.side**2, jelly.cells**2
        shapes = (jelly.steps + 1, 12, count), (jelly.steps, nodes, 3), (12, count), (nodes, 3), (nodes, 3)
        self._driver, self._arrays = driver, [x.new_zeros(shape) for shape in shapes]
        self._states, self._nodes, self._gradient, *_ = self._arrays
        self._states[0, :4] = torch.cat([x, v], 1).T
        self._states[0, 8::3] = 1
        self._scene = torch.tensor([count, jelly.cells, *map(Tensor.data_ptr, self._arrays)], device=driver.device)
        backward = [f"{name}_adjoint" for name in reversed(_FORWARD)]
        self._kernels = {name: driver.load(source(jelly), name) for name in (*_FORWARD, *backward)}

        def launch(name: str, step: int) -> Launch:
            block = driver.properties.block
            blocks = math.ceil((nodes if name.startswith("on_grid") else count) / block)
            return Launch(self._kernels[name], (blocks, 1), block, (self._scene.data_ptr(), step, 0, 0))

        steps = range(jelly.steps)
        self._forward = driver.graph_of([launch(name, step) for step in steps for name in _FORWARD])
        self._backward = driver.graph_of([launch(name, step) for step in reversed(steps) for name in backward])

    def __call__(self) -> Result:
        self._nodes.zero_()
        self._driver.replay(self._forward, 1)
        v = self._states[-1, 2:4]
        self._gradient.zero_()[2:4] = 2 * v / v.numel()
        self._driver.replay(self._backward, 1)
        return [tensor.cpu().numpy().copy() for tensor in (v.square().mean(), self._gradient[2:4].T)]
