from pathlib import Path

import pytest

from difflab.compiler.analysis.dependence import Prover
from difflab.compiler.autodiff import reverse
from difflab.compiler.ir.nodes import is_float
from tests.fuzzing.avx2 import has_avx2
from tests.fuzzing.judging import FAILURES, judge
from tests.fuzzing.programs import component_program, loop_program, straight_program
from tests.helpers import run_program

AVX2_SEEDS = 0, 1, 8, 17, 38  # with sums, masks and replayed memory, in lanes of both kinds
KINDS = pytest.mark.parametrize("kind", range(3), ids=["op", "tape", "stages"])


def seeds(quick, slow):
    return pytest.mark.parametrize("seed", [*quick, *(pytest.param(seed, marks=pytest.mark.slow) for seed in slow)])


@seeds([*range(9), 16, 28, 666, 1859], range(30, 120))  # two read an element again after adding to it by another index
def test_a_random_program_equals_its_plain_reading(seed):
    verdict, detail = judge(straight_program(seed))
    assert verdict in ("right", "refused"), detail


@seeds(range(12), range(12, 100))
def test_random_uses_of_single_components_equal_their_plain_reading(seed):
    verdict, detail = judge(component_program(seed))
    assert verdict == "right", detail


@pytest.mark.parametrize("seed", [0, 1, 2, *range(4, 11), *range(15, 24), 38])
def test_random_loops_equal_their_plain_reading(seed):
    verdict, detail = judge(loop_program(seed))
    assert verdict == "right", detail


@pytest.mark.slow
@pytest.mark.parametrize("first", range(100, 300, 20))
def test_many_random_loops_equal_their_plain_reading(first):
    verdicts = {seed: judge(loop_program(seed)) for seed in range(first, first + 20)}
    assert not {seed: detail for seed, (verdict, detail) in verdicts.items() if verdict in FAILURES}
    assert sum(verdict == "right" for verdict, _ in verdicts.values()) >= 15


@KINDS
def test_the_fuzzer_catches_a_prover_that_overlooks_other_elements(kind, compiles_afresh, monkeypatch):
    monkeypatch.setattr(Prover, "may_collide", lambda *_: False)
    assert any(judge(straight_program(seed))[0] == "wrong" for seed in range(300 + kind, 390, 3))


@KINDS
def test_the_fuzzer_catches_an_adjoint_that_forgets_what_a_loop_carried(kind, compiles_afresh, monkeypatch):
    pop = reverse._ForwardSweep.pop

    def pop_first_values(sweep, loop):
        pop(sweep, loop)
        sweep.new |= {own.current: sweep.new[own.initial] for own in loop.carried if is_float(own.current.type)}

    monkeypatch.setattr(reverse._ForwardSweep, "pop", pop_first_values)
    assert any(judge(loop_program(seed))[0] == "wrong" for seed in range(kind, 30, 3))


ON_AVX2 = """
import os, re, sys

os.environ["TI_OFFLINE_CACHE"] = "0"
sys.path.insert(0, {root!r})
from tests.fuzzing.avx2 import force_avx2, record_assembly

force_avx2()
texts = record_assembly()

import torch
import difflab as dl
from difflab.simulators import MassSpring
from tests.fuzzing.judging import judge
from tests.fuzzing.programs import loop_program
from tests.helpers import close

for seed in {seeds}:
    verdict, detail = judge(loop_program(seed))
    assert verdict == "right", (seed, detail)

torch.manual_seed(0)
points = torch.rand(21, 2) + torch.tensor([0, 1])
chain = MassSpring(points, [[k, k + 1] for k in range(20)])
dl.gradcheck(chain, chain.initial_state(), 5)


def gradient(dtype, batch):
    sim = chain.to(dtype)
    x = (1.01 * points).to(dtype).requires_grad_()
    path = dl.rollout(sim, sim.initial_state(x=x.expand(batch, -1, -1)), 5)
    return torch.autograd.grad(path.x[-1, -1].square().sum(), x)[0]


close(gradient(torch.float32, 9), gradient(torch.float64, 1), 1e-4)

registers = set(re.findall(r"%([xyz]mm|k)(\\d+)", "".join(texts)))
assert ("ymm", "0") in registers
assert all(kind in ("xmm", "ymm") and int(number) < 16 for kind, number in registers), registers
"""


@pytest.mark.skipif(not has_avx2(), reason="the processor has no AVX2")
def test_code_for_avx2_is_right_and_has_nothing_of_avx512(tmp_path):
    run_program(tmp_path, ON_AVX2.format(root=str(Path(__file__).parents[1]), seeds=AVX2_SEEDS))
