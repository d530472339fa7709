import subprocess
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_the_modulus_is_found_from_video(run, seed, device):
    result = run("identify", "--seed", seed, "--iterations", 30, "--no-video", "--device", device)
    assert result["initial_metrics"]["youngs_modulus"] == pytest.approx(4 if seed % 2 else 36)
    assert result["metrics"]["youngs_modulus"] == pytest.approx(12, rel=0.02)


@pytest.mark.slow
def test_a_users_clip_in_other_colours_and_proportions(run, tmp_path):
    folder, clip = run("identify", "--iterations", 0, "--no-video")["folder"], tmp_path / "my clip é.webm"
    edit = "crop=96:72:0:24,scale=640:480,negate"
    subprocess.run([imageio_ffmpeg.get_ffmpeg_exe(), "-i", folder / "target.mp4", "-vf", edit, clip], check=True)
    scene = (Path(__file__).parents[2] / "simulators/scenes/mpm/jelly.toml").read_text()
    (tmp_path / "guess.toml").write_text(scene.replace("youngs_modulus = 12", "youngs_modulus = 30"))
    options = "--scene", tmp_path / "guess.toml", "--view", 0.5, 0.375, 1, "--iterations", 30, "--no-video"
    assert run("identify", "--video", clip, *options, out="own")["metrics"]["youngs_modulus"] == pytest.approx(
        12, rel=0.02
    )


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
