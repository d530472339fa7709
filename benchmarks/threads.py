"""`python -m benchmarks.threads`: what two threads gain on an idle machine, and what they lose on a busy one."""

import multiprocessing
import statistics
from collections.abc import Callable
from multiprocessing.connection import Connection

import torch

import difflab as dl
from benchmarks import measure
from benchmarks.workloads import OURS
from difflab.simulators import MPM, Smoke, Water

_SIDE, _ROUNDS = 512, 7


@dl.stage
def react(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int, j: int) -> None:
    """Allen and Cahn's equation, as a user would write it."""
    u, size = now.u[i, j], now.u.shape[0]
    around = now.u[(i - 1) % size, j] + now.u[(i + 1) % size, j] + now.u[i, (j - 1) % size] + now.u[i, (j + 1) % size]
    next.u[i, j] = u + 0.1 * (around - 4 * u + u - u**3)


def _job(sim: dl.Simulator, name: str, start: torch.Tensor, steps: int) -> measure.Job:
    def loss() -> torch.Tensor:
        path = dl.rollout(sim, sim.initial_state(1, **{name: start}), steps, every=steps)
        return torch.square(getattr(path, name)[-1]).mean()

    return measure.GradientJob(loss, [start.requires_grad_()])


def _mpm() -> measure.Job:
    places = 0.2 + 0.6 * torch.cartesian_prod(*[torch.linspace(0, 1, 300)] * 2)
    return _job(MPM(places, grid=256, dt=2e-4), "v", torch.zeros_like(places), 40)


def _own_stage() -> measure.Job:
    sim = dl.Simulator(state={"u": torch.zeros(_SIDE, _SIDE)}, stages=[react.over(_SIDE, _SIDE)])
    return _job(sim, "u", torch.rand(_SIDE, _SIDE) - 0.5, 200)


_SCENES: dict[str, Callable[[], measure.Job]] = {
    "MPM, 90,000 particles": _mpm,
    "Water, 512 x 512": lambda: _job(Water(_SIDE), "height", torch.randn(_SIDE, _SIDE), 1024),
    "Smoke, 256 x 256": lambda: _job(Smoke(256, pressure_iterations=6), "velocity", torch.randn(256, 256, 2), 60),
    "A user's stage, 512 x 512": _own_stage,
}


def _serve(scene: str, pipe: Connection) -> None:
    job = _SCENES[scene]()
    while threads := pipe.recv():
        torch.set_num_threads(threads)
        pipe.send(measure.seconds(job))


def _seconds(pipes: list[Connection], threads: int) -> float:
    for pipe in pipes:
        pipe.send(threads)
    return float(max([pipe.recv() for pipe in pipes]))


def _hold_a_core() -> None:
    while True:
        pass


def busy_machine() -> None:
    """For a machine with two cores."""
    soft = OURS["soft"]("cpu")

    def on(threads: int) -> measure.Job:
        def job() -> measure.Result:
            torch.set_num_threads(threads)
            return soft()

        return job

    other = multiprocessing.get_context("spawn").Process(target=_hold_a_core, daemon=True)
    other.start()
    try:
        on(1)(), on(2)()
        alone, shared, ratio = measure.race(on(1), on(2), 3 * _ROUNDS)
    finally:
        other.terminate()
    times = f"{1e3 * shared:.0f} against {1e3 * alone:.0f} ms"
    print(f"soft, while another process holds a core: two threads take {ratio:.2f} times as long as one ({times})")


def idle_machine() -> None:
    """Two threads on one large scene, beside two processes on two."""
    context = multiprocessing.get_context("spawn")
    for scene in _SCENES:
        ours, theirs = map(list, zip(context.Pipe(), context.Pipe(), strict=True))
        for pipe in theirs:
            context.Process(target=_serve, args=(scene, pipe), daemon=True).start()
            pipe.close()
        rounds = [(_seconds(ours[:1], 1), _seconds(ours[:1], 2), _seconds(ours, 1)) for _ in range(_ROUNDS + 1)][1:]
        by_threads = statistics.median(alone / shared for alone, shared, _ in rounds)
        by_processes = statistics.median(2 * alone / both for alone, _, both in rounds)
        gains = f"{by_threads:.2f}x on two threads, {by_processes:.2f}x in two processes"
        print(f"{scene}: {gains}, a ratio of {by_threads / by_processes:.2f}")
        for pipe in ours:
            pipe.send(0)


if __name__ == "__main__":
    idle_machine()
    busy_machine()
