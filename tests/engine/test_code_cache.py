"""The cache of machine code. Each start is a process of its own."""

import pytest

from tests.helpers import run_program

PROGRAM = """
import taichi as ti
import torch

import difflab as dl
from difflab.engine.backend.native import machine
from helpers import helper

GLOBAL = 3.0
compiled, compile = [], machine.compile
machine.compile = lambda text: compiled.append(text) or compile(text)


@dl.stage
def grow(now, next, p, i):
    next.x[i] = 2.0 * GLOBAL * helper(now.x[i])


sim, x = dl.Simulator(state={"x": torch.ones(20)}, stages=[grow.over(20)]), torch.ones(20, requires_grad=True)
(last := dl.rollout(sim, sim.initial_state(x=x), 1).x[-1, 0, 0]).backward()
print(last.item(), x.grad[0].item(), len(compiled))
"""
HELPERS = "import taichi as ti\n\n\n@ti.func\ndef helper(x):\n    return 5.0 * x\n"


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Returns the factor that the program applies, and how many functions it compiled."""
    monkeypatch.setenv("TI_OFFLINE_CACHE_FILE_PATH", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # Python's own cache misses an edit within the same second

    def run(old="", new=""):
        (tmp_path / "helpers.py").write_text(HELPERS.replace(old, new))
        value, gradient, compiled = run_program(tmp_path, PROGRAM.replace(old, new)).split()[-3:]
        assert value == gradient
        return float(value), int(compiled)

    return run


def test_a_warm_start_compiles_nothing_and_a_damaged_cache_is_made_again(start, tmp_path):
    factor, cold = start()
    assert (factor, start()) == (30, (30, 0))
    entries = sorted((tmp_path / "cache" / "difflab").iterdir())
    contents = [entry.read_bytes() for entry in entries]
    assert len(entries) == cold > 4
    for number, (entry, content) in enumerate(zip(entries, contents, strict=True)):
        flipped = content[:-200] + bytes([content[-200] ^ 1]) + content[-199:]
        entry.write_bytes([b"", content[: len(content) // 2], flipped, contents[number - 1]][number % 4])
    assert start() == (30, cold)


@pytest.mark.slow
def test_an_edit_to_a_stage_a_helper_or_a_global_is_never_missed(start):
    assert start()[0] == 30
    assert start("2.0 *", "4.0 *") == (60, 2)
    assert start("5.0 *", "7.0 *") == (42, 2)
    assert start("= 3.0", "= 9.0") == (90, 2)


@pytest.mark.slow
def test_a_cache_that_cannot_be_written_costs_only_time(start, tmp_path):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / "difflab").touch()
    assert start()[0] == 30
