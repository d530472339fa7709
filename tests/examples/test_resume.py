import json
import random
import subprocess
import sys
import time

import pytest
import torch

from difflab import cli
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
