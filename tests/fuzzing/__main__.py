"""`python -m tests.fuzzing SEEDS...` judges programs, such as 7 or 0:2000, and prints any that is not right."""

import collections
import os
import sys

os.environ.update(TI_SKIP_VERSION_CHECK="ON", TI_OFFLINE_CACHE="0")  # no program is ever compiled again

from tests.fuzzing.judging import judge
from tests.fuzzing.programs import HELPERS, program

tally = collections.Counter()
for argument in sys.argv[1:]:
    first, _, stop = argument.partition(":")
    for made in map(program, range(int(first), int(stop or int(first) + 1))):
        verdict, detail = judge(made)
        tally[verdict] += 1
        print(made.seed, made.kind, verdict, detail, flush=True)
        if verdict == "wrong":
            print(made.source.removeprefix(HELPERS), made.settings, flush=True)
print(dict(tally))
sys.exit("wrong" in tally)
