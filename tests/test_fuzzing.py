import contextlib

import pytest

from difflab.compiler.analysis import order
from tests.fuzzing.judging import judge
from tests.fuzzing.programs import component_program, program

# Two of them read an element again after adding to it by another index, where Taichi would reuse the first value.
# In the last two, a stack of the size that Taichi gives it would overwrite a loop's counter or a gradient.
SEEDS = [*range(9), 16, 28, 666, 1859]


@pytest.mark.parametrize("seed", [*SEEDS, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(30, 120))])
@pytest.mark.parametrize("compiler", ["difflab", "Taichi"])
def test_a_random_program_equals_its_plain_reading(seed, compiler, compile_by_taichi):
    with compile_by_taichi() if compiler == "Taichi" else contextlib.nullcontext():
        verdict, detail = judge(program(seed))
    assert verdict == "right" or (verdict == "refused" and ", line " in detail), detail


@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(12, 100))])
def test_random_uses_of_single_components_equal_their_plain_reading(seed):
    verdict, detail = judge(component_program(seed))
    assert verdict == "right", detail


@pytest.mark.parametrize("kind", range(3), ids=["op", "tape", "stages"])
def test_the_fuzzer_catches_a_prover_that_overlooks_other_elements(kind, monkeypatch, compile_by_taichi):
    """With Taichi's compiler, since difflab's has a proof of its own."""
    honest = order.Prover.meeting
    monkeypatch.setattr(order.Prover, "meeting", lambda *given: min(honest(*given), order.Meeting.IN_ONE_ELEMENT))
    with compile_by_taichi():
        assert any(judge(program(seed))[0] == "wrong" for seed in range(kind, 60, 3))
