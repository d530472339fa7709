"""`python -m benchmarks.first_call WORKLOAD DEVICE` prints the seconds and peak bytes of a process's first job."""

import sys

import torch

from benchmarks import measure
from benchmarks.workloads import OURS


def main(name: str, device: str) -> None:
    job, times = OURS[name](device), []
    peak = measure.peak_bytes_added(lambda: times.append(measure.seconds(job)))
    print(times[0], torch.cuda.max_memory_allocated() if device == "cuda" else peak)


if __name__ == "__main__":
    main(*sys.argv[1:])
