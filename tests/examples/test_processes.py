import json
import os
import subprocess
import sys

import pytest
import torch

from difflab import storage

OPTIONS = ["--batch", "3", "--steps", "100", "--truncate", "50", "--iterations", "1", "--no-video"]


def torchrun(*words):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    command += ["--local-addr=127.0.0.1", "-m", "difflab", *map(str, words)]
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    return subprocess.run(command, env=os.environ | loopback, capture_output=True, text=True, timeout=600)


def first_gradient(folder):
    """Adam's mean after one step is a tenth of it."""
    state = storage.load_tree(folder / "checkpoint.safetensors", "checkpoint", 1)["optimisation"]["optimiser"]["state"]
    return torch.cat([10 * moments["exp_avg"].flatten() for moments in state.values()])


@pytest.mark.slow
def test_two_processes_find_the_gradient_of_one(run, tmp_path):
    alone, done = run("mass-spring", *OPTIONS), torchrun("run", "mass-spring", *OPTIONS, "--out", tmp_path / "two")
    assert done.stdout.count("Results are in") == 1, done.stderr
    together = json.loads((tmp_path / "two" / "result.json").read_text())
    assert together["initial_loss"] == pytest.approx(alone["initial_loss"], rel=1e-4)
    expected = first_gradient(alone["folder"])
    assert (first_gradient(tmp_path / "two") - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.slow
def test_resuming_and_refusals_leave_no_process_waiting(run, tmp_path):
    assert "Results are in" in torchrun("resume", run("mass-spring", *OPTIONS)["folder"]).stdout
    assert "no batch to split" in torchrun("run", "triangle", "--out", tmp_path / "a").stderr
    assert "larger batch" in torchrun("run", "mass-spring", "--batch", 1, "--out", tmp_path / "b").stderr
