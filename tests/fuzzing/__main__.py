"""`python -m tests.fuzzing SEEDS...` judges programs, such as 7 or 0:2000, and prints any that fails."""

import argparse
import collections
import faulthandler
import os
import sys

os.environ.update(TI_SKIP_VERSION_CHECK="ON", TI_OFFLINE_CACHE="0")  # no program is ever compiled again
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest

from tests.emulator.driver import SCHEDULES, emulate, force_schedule
from tests.fuzzing.avx2 import force_avx2
from tests.fuzzing.judging import FAILURES, judge
from tests.fuzzing.programs import loop_program, straight_program
from tests.fuzzing.shrinking import shrink

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("seeds", nargs="+")
parser.add_argument("--straight", action="store_true", help="write programs without inner loops, which take less time")
parser.add_argument("--avx2", action="store_true", help="compile as for a processor without AVX-512")
parser.add_argument("--emulated", action="store_true", help="run the CUDA code on the host, by each schedule in turn")
parser.add_argument("--shrink", action="store_true", help="cut down each program that fails")
options, tally = parser.parse_args(), collections.Counter()
faulthandler.enable()
if options.avx2:
    force_avx2()
if options.emulated:
    emulate(pytest.MonkeyPatch(), flags=["-O0"])
for seeds in options.seeds:
    first, _, stop = seeds.partition(":")
    for seed in range(int(first), int(stop or int(first) + 1)):
        program = (straight_program if options.straight else loop_program)(seed)
        if options.emulated:
            force_schedule(pytest.MonkeyPatch(), SCHEDULES[seed // 3 % 2])
        print(seed, program.kind, end=" ", flush=True)
        verdict, detail = judge(program)
        tally[verdict] += 1
        print(verdict, detail, flush=True)
        if verdict in FAILURES:
            print(shrink(program) if options.shrink else program, flush=True)
print(dict(tally))
sys.exit(any(verdict in tally for verdict in FAILURES))
