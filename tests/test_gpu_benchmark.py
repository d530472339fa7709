"""The benchmark for a GPU, in the emulator."""

import pytest

from benchmarks import measure, plain_mpm, problems
from difflab.compiler.cuda import nvrtc
from tests.emulator.driver import EmulatedDriver, emulate

JELLY = plain_mpm.Jelly(side=10, cells=16, steps=30)


def test_the_hand_written_mpm_has_difflabs_loss_and_gradient():
    by_hand = plain_mpm.ByHand(JELLY, EmulatedDriver())
    expected = plain_mpm.ours(JELLY, "cpu")()
    assert max(measure.mismatch(by_hand(), expected) for _ in range(2)) < 1e-4


def test_the_hand_written_mpm_compiles_without_spills():
    pytest.importorskip("cuda.bindings")
    assert nvrtc.compile_text(plain_mpm.source(JELLY), "sm_90").spilled_bytes == 0


@pytest.mark.slow
def test_the_whole_table_runs_at_tiny_sizes(monkeypatch, capsys):
    for name in ("jax", "mujoco", "gymnasium"):
        pytest.importorskip(name)
    from benchmarks import gpu, jax_peers

    tiny = {"WAVE_SIZE": 16, "SMOKE_SIZE": 12, "CLOTH_BATCH": 2, "WALKER_BATCH": 2}
    tiny |= {"SOFT_GRID": 64, "SOFT_STEPS": 24}  # before the floor has pushed it, its loss is only rounding
    for name, size in (tiny | {f"{kind}_STEPS": 4 for kind in ("WAVE", "WALKER", "SMOKE", "CLOTH")}).items():
        monkeypatch.setattr(problems, name, size)
    sizes = gpu.Sizes(environments=2, robot_steps=2, times=2, jellies=(JELLY,))
    gpu.print_table(emulate(monkeypatch, flags=["-O0"]), jax_peers.device_of("cpu", 0), sizes)
    rows = capsys.readouterr().out.splitlines()[2:]
    assert "steps a second" in rows[0]
    assert [row.endswith("x |") for row in rows[1:]] == [True] * 13

    monkeypatch.setattr(gpu, "_humanoid", lambda *_: ("", "", ""))
    gpu.print_table(EmulatedDriver(), jax_peers.device_of("no such platform", 0), sizes)
    printed = capsys.readouterr().out
    assert (printed.count(" ms |  |  |"), "JAX is left out" in printed) == (12, True)
