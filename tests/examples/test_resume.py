import json
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from difflab import cli
from difflab.checkpoints import Checkpoint
from difflab.controllers import load_policy


@pytest.mark.parametrize("kills", [1, pytest.param(10, marks=pytest.mark.slow)])
def test_a_killed_run_resumes_to_the_same_weights(run, tmp_path, kills):
    options = ["--iterations", "60", "--no-video"]
    whole, draw = run("mass-spring", *options), random.Random(0)
    for kill in range(kills):
        folder = tmp_path / f"killed {kill}"
        command = [sys.executable, "-m", "difflab", "run", "mass-spring", "--out", folder, *options]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            # Every other run is killed at any moment, and the rest once they are training.
            while not (folder / ("run.json" if kill % 2 else "checkpoint.safetensors")).exists():
                assert process.poll() is None
                time.sleep(0.01)
            time.sleep(draw.uniform(0, whole["seconds"] / 2))
            process.kill()
        cli.main(["resume", str(folder)])
        resumed = json.loads((folder / "result.json").read_text())
        assert (resumed["losses"], resumed["metrics"]) == (whole["losses"], whole["metrics"])
        weights = (load_policy(path).state_dict() for path in (folder, whole["folder"]))
        torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_a_run_keeps_its_scene_and_refuses_a_damaged_checkpoint(run, tmp_path):
    scene = tmp_path / "mine.toml"
    scene.write_text('format = 1\nsimulator = "electric"\nstrength = 3\n')
    folder = run("electric", "--scene", scene, "--iterations", 2, "--steps", 5, "--no-video")["folder"]
    scene.unlink()
    cli.main(["replay", str(folder)])
    assert (folder / "video.mp4").stat().st_size
    checkpoint = folder / "checkpoint.safetensors"
    checkpoint.write_bytes(checkpoint.read_bytes()[:-100])
    with pytest.raises(SystemExit, match="damaged or cut short"):
        cli.main(["resume", str(folder)])


def test_a_fit_that_a_release_began_with_adam_is_finished_by_least_squares(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "data" / "second-release-fit", tmp_path / "run")
    cli.main(["resume", str(folder)])
    result = json.loads((folder / "result.json").read_text())
    assert (result["reached_target"], result["ending"]) == (True, "solved")
    assert result["parameters"]["drag"]["value"] == pytest.approx(0.5, rel=1e-4)


def test_a_fit_that_stops_after_it_has_converged_resumes_to_the_same_result(run, tmp_path, monkeypatch):
    whole, save = run("custom-simulator", "--no-video"), Checkpoint.save_if_due

    def save_and_stop(*arguments, **keywords):
        save(*arguments, **keywords)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "save_if_due", save_and_stop)
        with pytest.raises((KeyboardInterrupt, SystemExit)):
            run("custom-simulator", "--no-video", out="stopped")
    cli.main(["resume", str(tmp_path / "stopped")])
    resumed = json.loads((tmp_path / "stopped" / "result.json").read_text())
    assert (resumed["losses"], resumed["parameters"]) == (whole["losses"], whole["parameters"])
