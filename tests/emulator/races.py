"""`python -m tests.emulator.races [NAME ...]` runs built-ins' CUDA code under ThreadSanitizer. A race exits with 66."""

import argparse
import os
import re
import subprocess
import sys

import pytest

RACE = 66


def without_a_barrier(text):
    """The one after the first stage that has an atomic sum."""
    summing = [name for name, body in re.findall(r"(?s)INLINE int (\w+)_body(.*?)\n}", text) if "add_shared" in body]
    return re.sub(rf"(?s)({summing[0]}\(at.run.*?)barrier\(at.run\);", r"\1", text, count=1) if summing else text


def without_an_atomic(text):
    return re.sub(r"add_shared\(&(\(in.*), Terms<.*?>{(v\d+).*;", r"\1 += \2;", text, count=1)


EDITS = {"nothing": lambda text: text, "barrier": without_a_barrier, "atomic": without_an_atomic}


def sanitized(*arguments):
    """Runs this module in a process that has the sanitizer."""
    library = subprocess.check_output(["g++", "-print-file-name=libtsan.so"], text=True).strip()
    environment = {"LD_PRELOAD": library, "TSAN_OPTIONS": "halt_on_error=1", "OMP_NUM_THREADS": "1"}
    command = ["setarch", "--addr-no-randomize", sys.executable, "-m", "tests.emulator.races", *arguments]
    return subprocess.run(command, env=os.environ | environment).returncode


def main():
    sys.setdlopenflags = lambda flags: None  # Taichi would ask for RTLD_DEEPBIND, which the sanitizer refuses
    from tests.emulator.built_ins import built_ins
    from tests.emulator.driver import SCHEDULES, emulate, force_schedule

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the starts of some, such as mpm")
    parser.add_argument("--schedule", choices=SCHEDULES, required=True)
    parser.add_argument("--without", choices=EDITS, default="nothing", help="plant a race")
    parser.add_argument("--steps", type=int, default=8)
    options, patch = parser.parse_args(), pytest.MonkeyPatch()
    emulate(patch, is_sanitized=True, edit=EDITS[options.without])
    force_schedule(patch, options.schedule)
    for name, run in built_ins().items():
        if name.startswith(tuple(options.names) or ""):
            for batch in (1, 9) if options.schedule == "blocks" else (1, 2):  # nine have lanes
                run(batch, options.steps)
            print(name, "has no race", flush=True)


if __name__ == "__main__":
    sys.exit(main() if "libtsan" in os.environ.get("LD_PRELOAD", "") else sanitized(*sys.argv[1:]))
