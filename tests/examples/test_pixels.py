import json
import subprocess
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest
import torch
from PIL import Image

from difflab import cli
from difflab.drawing import panels
from difflab.examples import CAT
from difflab.examples.identify import Identify, Options
from difflab.experiments.clips import read_clip
from difflab.vision.photo import to_picture


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_the_modulus_is_found_from_video(run, seed, device):
    result = run("identify", "--seed", seed, "--iterations", 30, "--no-video", "--device", device)
    assert result["initial_metrics"]["youngs_modulus"] == pytest.approx(4 if seed % 2 else 36)
    assert result["metrics"]["youngs_modulus"] == pytest.approx(12, rel=0.02)
    found = result["parameters"]["youngs_modulus"]
    assert abs(found["value"] - 12) < 2 * found["standard_error"] < 1


@pytest.mark.slow
def test_a_users_clip_in_other_colours_and_proportions(run, tmp_path):
    folder, clip = run("identify", "--iterations", 0, "--no-video")["folder"], tmp_path / "my clip é.webm"
    edit = "crop=96:72:0:24,scale=640:480,negate"
    subprocess.run([imageio_ffmpeg.get_ffmpeg_exe(), "-i", folder / "target.mp4", "-vf", edit, clip], check=True)
    scene = (Path(__file__).parents[2] / "simulators/scenes/mpm/jelly.toml").read_text()
    (tmp_path / "guess.toml").write_text(scene.replace("youngs_modulus = 12", "youngs_modulus = 30"))
    options = "--scene", tmp_path / "guess.toml", "--view", 0.5, 0.375, 1, "--iterations", 30, "--no-video"
    result = run("identify", "--video", clip, *options, out="own")
    assert result["metrics"]["youngs_modulus"] == pytest.approx(12, rel=0.02)
    assert result["reached_target"]


@pytest.fixture(scope="module")
def jelly():
    with torch.no_grad():
        return Identify(Options()).recorded


EDITS = {
    "whole": (lambda clip: clip[:12], True),
    "before it lands": (lambda clip: clip[:6], False),
    "still": (lambda clip: clip[[0] * 6], False),
    "twice as fast": (lambda clip: clip[::2], False),
    "upside down": (lambda clip: clip[:12].flip(2), False),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.slow
def test_a_modulus_is_trusted_only_if_the_clip_shows_it(run, jelly, edit, tmp_path):
    panels.save_video(map(to_picture, EDITS[edit][0](jelly)), tmp_path / "clip.mp4", 30, hold=False)
    result = run("identify", "--video", tmp_path / "clip.mp4", "--iterations", 0, "--no-video")
    assert result["reached_target"] == EDITS[edit][1]


def test_a_run_keeps_a_clips_frames_and_not_its_position(tmp_path):
    source = "-f", "lavfi", "-i", "testsrc=s=64x48:r=30000/1001:d=0.2", "-metadata", "location=+12.3400+056.7800/"
    subprocess.run([imageio_ffmpeg.get_ffmpeg_exe(), "-v", "error", *source, tmp_path / "a.mov"], check=True)
    copy = Identify.copy_input("video", tmp_path / "a.mov", tmp_path)
    assert set(np.load(copy)) == {"format", "frames", "rate"}
    (frames, rate), (copied, copied_rate) = read_clip(tmp_path / "a.mov", 96), read_clip(copy)
    assert torch.equal(frames, copied)
    assert (frames.stride(), rate) == (copied.stride(), copied_rate)


def test_a_picture_from_the_home_resumes_after_it_is_deleted(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    Image.open(CAT).convert("RGB").save(tmp_path / "a.jpg")
    cli.main(["run", "wave", "--picture=~/a.jpg", "--out=~/run", "--size=8", "--iterations=1", "--no-video"])
    first = json.loads((tmp_path / "run/result.json").read_text())
    (tmp_path / "a.jpg").unlink()
    cli.main(["resume", "~/run"])
    assert json.loads((tmp_path / "run/result.json").read_text())["metrics"] == first["metrics"]


def test_a_blank_picture_is_no_target_for_waves(run, tmp_path):
    Image.new("RGB", (8, 8), (77, 13, 200)).save(tmp_path / "a.png")
    with pytest.raises(SystemExit, match="all one brightness"):
        run("wave", "--picture", tmp_path / "a.png")


def test_a_file_that_is_no_video_is_refused(run, tmp_path):
    (tmp_path / "clip.mp4").write_text("not a video")
    with pytest.raises(SystemExit, match="Cannot read the video"):
        run("identify", "--video", tmp_path / "clip.mp4")


@pytest.mark.parametrize("words", ["--size 24 --grid 20 --iterations 150", pytest.param("", marks=pytest.mark.slow)])
def test_a_volume_is_right_from_unseen_views(run, words, device):
    assert run("volume", *words.split(), "--device", device)["metrics"]["held_out_psnr"] >= 30


@pytest.mark.slow
def test_the_shape_matches_and_the_prior_removes_thin_parts(run):
    metrics = run("shape")["metrics"]
    assert metrics["iou"] >= 0.85
    assert metrics["thin_pixels"] < metrics["without_prior"]["thin_pixels"] / 3


@pytest.mark.slow
def test_a_cnn_learns_to_steer(run, device):
    result = run("pixel-policy", "--iterations", 60, "--no-video", "--device", device)
    saved = np.load(result["folder"] / "trajectory.npz")
    assert result["metrics"]["error"] <= result["initial_metrics"]["error"] / 5
    assert np.linalg.norm(saved["x"][-1] - saved["goal"][-1]) <= result["initial_metrics"]["error"] / 5
