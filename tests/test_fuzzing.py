import pytest

from difflab.compiler import cache
from difflab.compiler.analysis.dependence import Prover
from tests.fuzzing.judging import judge
from tests.fuzzing.programs import component_program, straight_program

# Two of them read an element again after adding to it by another index.
SEEDS = [*range(9), 16, 28, 666, 1859]


@pytest.mark.parametrize("seed", [*SEEDS, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(30, 120))])
def test_a_random_program_equals_its_plain_reading(seed):
    verdict, detail = judge(straight_program(seed))
    assert verdict in ("right", "refused"), detail


@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(12, 100))])
def test_random_uses_of_single_components_equal_their_plain_reading(seed):
    verdict, detail = judge(component_program(seed))
    assert verdict == "right", detail


@pytest.mark.parametrize("kind", range(3), ids=["op", "tape", "stages"])
def test_the_fuzzer_catches_a_prover_that_overlooks_other_elements(kind, monkeypatch):
    monkeypatch.setattr(Prover, "may_collide", lambda *_: False)
    monkeypatch.setattr(cache, "fetch", lambda _, make: make())
    assert any(judge(straight_program(seed))[0] == "wrong" for seed in range(300 + kind, 390, 3))
