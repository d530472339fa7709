"""`python -m benchmarks.tape` times one warm loss and gradient on `dl.Tape` and on Taichi's tape, and a small op."""

import functools
import multiprocessing
import timeit

import torch
import tyro

import difflab as dl
from benchmarks import measure, taichi_peers
from benchmarks.tape_programs import PROGRAMS
from difflab import arguments
from difflab.language import Array

_AGREEMENT = 0.01
_CALLS, _REPEATS = 20, 200


def main(programs: tyro.conf.Positional[tuple[str, ...]] = (), pairs: int = 9) -> None:
    """The two tapes must agree within 1%.

    Args:
        programs: By default, all.
        pairs: How many alternating runs each time is the best of.
    """
    for name in programs or PROGRAMS:
        arguments.one_of("program", name, PROGRAMS)
        _race_taichi(name, pairs)
    _time_an_op()


def _race_taichi(name: str, pairs: int) -> None:
    start = PROGRAMS[name].start().requires_grad_()
    ours = measure.GradientJob(functools.partial(PROGRAMS[name].loss, start), [start])
    context = multiprocessing.get_context("spawn")
    connection, theirs = context.Pipe()
    context.Process(target=taichi_peers.serve, args=(name, theirs), daemon=True).start()
    theirs.close()
    difference = measure.mismatch(ours(), connection.recv())
    if not difference <= _AGREEMENT:
        raise SystemExit(f"{name} differs from Taichi by {difference:.1%}, so its time does not count.")
    our_times, their_times = [], []
    for _ in range(pairs):
        our_times.append(measure.seconds(ours))
        connection.send(True)
        their_times.append(connection.recv())
    connection.send(False)
    mine, peers = min(our_times), min(their_times)
    times = f"{1e3 * mine:.1f} against {1e3 * peers:.1f} ms"
    print(f"{name}: {peers / mine:.2f}x Taichi: {times}; results differ by {difference:.0e}")


def _time_an_op() -> None:
    @dl.op(outputs={"y": "x"})
    def square(x: Array, y: Array) -> None:
        for i in x:
            y[i] = x[i] * x[i]

    plain, leaf = torch.ones(8), torch.ones(8, requires_grad=True)
    calls = {
        "without a gradient": lambda function: function(plain),
        "forward": lambda function: function(leaf),
        "forward and backward": lambda function: torch.autograd.grad(function(leaf), leaf, plain),
    }
    for label, call in calls.items():
        timers = (timeit.Timer(functools.partial(call, function)) for function in (square, torch.square))
        ours, torchs = (1e6 * min(timer.repeat(_REPEATS, _CALLS)) / _CALLS for timer in timers)
        print(f"a small op, {label}: {ours:.1f} µs, where torch's own takes {torchs:.1f}")


if __name__ == "__main__":
    tyro.cli(main)
