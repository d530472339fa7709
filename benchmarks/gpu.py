"""The table of `scripts/benchmark --device cuda`, in Markdown. It prints each row as soon as it has it."""

import dataclasses
import functools
import gc
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import mujoco
import torch

import difflab as dl
from benchmarks import jax_peers, measure, plain_mpm, problems, robots, workloads
from benchmarks.plain_mpm import Jelly
from difflab.compiler.cuda.driver import Driver
from difflab.simulators import Articulated

_PAIRS = 3
_SIX = "wave", "walker", "walker-64", "smoke", "soft", "cloth-64"

Row = Callable[[], tuple[str, str, str]]  # our figure, the peer's, and their ratio


@dataclasses.dataclass(frozen=True)
class Sizes:
    environments: int = 8192
    robot_steps: int = 32
    times: int = 100
    jellies: tuple[Jelly, ...] = Jelly(80, 128, 1024), Jelly(1000, 1024, 64)


def main(device: str) -> None:
    place = torch.empty(0, device=device).device
    versions = f"torch {torch.__version__}, CUDA {torch.version.cuda}"
    print(f"On one {torch.cuda.get_device_name(place)}, with {versions}, in float32.\n")
    print_table(Driver(place), jax_peers.device_of("cuda", place.index), Sizes())


def print_table(driver: Driver, jax_device: Any, sizes: Sizes) -> None:
    """Exits with an error if a row failed, once all others are done."""
    print("| Workload | difflab | Peer | Ratio |\n|---|---|---|---|")
    failures = []
    for title, row in _rows(driver, jax_device, sizes):
        try:
            cells = row()
        except (RuntimeError, ValueError, MemoryError) as error:
            failures.append(f"{title}: {error}")
            cells = "failed", "", ""
        print(f"| {title} | {' | '.join(cells)} |", flush=True)
        gc.collect()
        torch.cuda.empty_cache()
    if jax_device is None:
        print("\nJAX is left out, since it finds no GPU. To add it: .venv/bin/pip install 'jax[cuda13]', or cuda12.")
    if failures:
        raise SystemExit("\n".join(failures))


def _rows(driver: Driver, jax_device: Any, sizes: Sizes) -> Iterator[tuple[str, Row]]:
    device = str(driver.device)
    yield f"Humanoid, {sizes.environments:,} environments", functools.partial(_humanoid, device, sizes)
    for jelly in sizes.jellies:
        title = f"MPM, {jelly.side**2:,} particles, {jelly.steps:,} steps, with its gradient"
        yield title, functools.partial(_jelly, jelly, driver)
    for times in (1, sizes.times):
        for name in _SIX:
            title = name if times == 1 else f"{name}, {times} times the batch"
            yield title, functools.partial(_workload, name, _larger(name, times), device, jax_device)


def _humanoid(device: str, sizes: Sizes) -> tuple[str, str, str]:
    model = mujoco.MjModel.from_xml_path(str(robots.ROBOTS["humanoid"]))
    model.opt.integrator, model.opt.solver = mujoco.mjtIntegrator.mjINT_EULER, mujoco.mjtSolver.mjSOL_NEWTON
    robot, batch, steps = Articulated(model, dtype=torch.float32, device=device), sizes.environments, sizes.robot_steps
    torch.manual_seed(0)
    ctrl = 0.4 * (2 * torch.rand(3 * steps, batch, model.nu, device=device) - 1)
    with torch.no_grad():  # until they are on the floor
        start = dl.rollout(robot, robot.initial_state(batch), 2 * steps, actions=ctrl[steps:], every=2 * steps)[-1]
    actions = ctrl[:steps].clone().requires_grad_()

    def loss() -> torch.Tensor:
        return dl.rollout(robot, start, steps, actions=actions, every=steps, checkpoint=None).qpos[-1].mean()

    job = measure.GradientJob(loss, [actions])
    job.forward(), job()
    forward, _, ratio = measure.race(job.forward, job, _PAIRS)
    return f"{batch * steps / forward:,.0f} steps a second; the gradient costs {ratio:.2f} forward runs", "", ""


def _jelly(jelly: Jelly, driver: Driver) -> tuple[str, str, str]:
    return _race(plain_mpm.ours(jelly, str(driver.device)), plain_mpm.ByHand(jelly, driver), "Hand-written CUDA")


def _larger(name: str, times: int) -> dict[str, int]:
    """The keywords that give a workload so many times its batch."""
    return {"walker": {"batch": times}, "walker-64": {"batch": problems.WALKER_BATCH * times}}.get(
        name, {"times": times}
    )


def _workload(name: str, keywords: Mapping[str, int], device: str, jax_device: Any) -> tuple[str, str, str]:
    ours = workloads.OURS[name](device, **keywords)
    if jax_device is None:
        ours()
        return f"{1e3 * min(measure.seconds(ours) for _ in range(_PAIRS)):.1f} ms", "", ""
    with jax.default_device(jax_device):
        return _race(ours, jax_peers.JAX[name](**keywords), "JAX", jax_peers.OTHER_SCHEME.get(name))


def _race(ours: measure.Job, peer: measure.Job, label: str, other_scheme: str | None = None) -> tuple[str, str, str]:
    results = ours(), peer()
    if other_scheme is None and not measure.mismatch(*results) <= measure.AGREEMENT:
        raise ValueError(f"It differs from {label} by {measure.mismatch(*results):.1%}, so its time does not count.")
    mine, theirs, ratio = measure.race(ours, peer, _PAIRS)
    remark = f"; {other_scheme}" if other_scheme else ""
    return f"{1e3 * mine:.1f} ms", f"{label}, {1e3 * theirs:.1f} ms{remark}", f"{ratio:.2f}x"
