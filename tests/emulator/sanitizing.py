"""Runs built-ins on a real GPU, in both schedules and with lanes, for NVIDIA's sanitizer to watch.

compute-sanitizer --report-api-errors no --kernel-name kns=difflab python -m tests.emulator.sanitizing [NAME ...]

The only errors of the API are those of `cuda-bindings`, which asks a driver for every function that a later one has.
"""

import argparse
import os

import pytest

from tests.emulator.built_ins import built_ins
from tests.emulator.driver import force_schedule

_WITH_LANES = 603  # environments


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the starts of some, such as mpm")
    names = tuple(parser.parse_args().names) or ""
    os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"  # so that each tensor's end is known
    for name, run in built_ins("cuda").items():
        for schedule, batch in ("graph", 1), ("blocks", 2), ("blocks", _WITH_LANES):
            if name.startswith(names):
                with pytest.MonkeyPatch.context() as patch:
                    force_schedule(patch, schedule)
                    run(batch, 2)
                print(f"{name} has run in {schedule}, with a batch of {batch}", flush=True)


if __name__ == "__main__":
    main()
