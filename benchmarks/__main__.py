"""Prints each workload's time, its ratio to each peer, its cold start and its peak memory."""

import functools
import os
import subprocess
import sys
import tempfile

import tyro

from benchmarks import measure
from benchmarks.workloads import OURS, PEERS
from difflab import arguments
from difflab.runtime.devices import usable_device


def main(workloads: tyro.conf.Positional[tuple[str, ...]] = (), device: str = "cpu", pairs: int = 15) -> None:
    """Time one loss and gradient of each workload. A peer with the same scheme must agree within 1%.

    Args:
        workloads: By default all, or on a GPU the table for the manual.
        device: cpu or cuda.
        pairs: How many alternating runs each ratio is the median of.
    """
    kind = usable_device(device).type
    os.environ |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    if kind == "cuda" and not workloads:
        from benchmarks import gpu

        return gpu.main(device)
    os.environ |= {"JAX_PLATFORMS": kind}
    from benchmarks.jax_peers import JAX, OTHER_SCHEME
    from benchmarks.warp_peers import WARP

    for name in workloads or OURS:
        arguments.one_of("workload", name, OURS)
        with tempfile.TemporaryDirectory() as cache:
            (cold, _), (cached, peak) = (_in_a_new_process(name, device, cache) for _ in range(2))
        ours = OURS[name](device)
        result = ours()
        print(f"{name}: {1e3 * min(measure.seconds(ours) for _ in range(3)):.1f} ms at best")
        print(f"  first call {cold:.1f} s, or {cached:.1f} s with a kernel cache; peak memory +{peak / 1e6:.0f} MB")
        if isinstance(ours, measure.GradientJob):
            ours.forward()
            print(f"  the gradient costs {measure.race(ours.forward, ours, pairs)[2]:.1f} forward runs")
        peers = {"JAX": JAX.get(name), "Warp": functools.partial(WARP[name], device) if name in WARP else None}
        peers |= {label: functools.partial(build, device) for label, build in PEERS.get(name, {}).items()}
        for label, build in peers.items():
            if build is not None:
                peer = build()
                other, found = OTHER_SCHEME.get(name), peer()
                is_comparable = other is None
                difference = measure.mismatch(result, found) if is_comparable else 0
                if is_comparable and not difference <= measure.AGREEMENT:
                    raise SystemExit(f"{name} differs from {label} by {difference:.1%}, so its time does not count.")
                mine, theirs, ratio = measure.race(ours, peer, pairs)
                agreement = f"results differ by {difference:.0e}" if is_comparable else other
                print(f"  {ratio:.2f}x {label}: {1e3 * mine:.1f} against {1e3 * theirs:.1f} ms; {agreement}")


def _in_a_new_process(name: str, device: str, cache: str) -> tuple[float, int]:
    command = [sys.executable, "-m", "benchmarks.first_call", name, device]
    seconds, peak = subprocess.check_output(command, env=os.environ | {"TI_OFFLINE_CACHE_FILE_PATH": cache}).split()[
        -2:
    ]
    return float(seconds), int(peak)


if __name__ == "__main__":
    tyro.cli(main, prog="scripts/benchmark")
