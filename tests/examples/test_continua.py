import imageio.v3 as imageio
import numpy as np
import pytest
from PIL import Image, ImageDraw

from difflab import cli


def walked(result):
    """From the saved positions alone."""
    x = np.load(result["folder"] / "trajectory.npz")["x"][..., 0]
    return (x[-1].mean() - x[0].mean()) / np.ptp(x[0])


@pytest.mark.slow
@pytest.mark.parametrize(("example", "least"), [("elastic", 0.5), ("elastic-3d", 0.3), ("liquid", 0.2)])
def test_a_soft_robot_learns_to_walk(run, example, least):
    result = run(example, "--no-video")
    assert walked(result) == pytest.approx(result["metrics"]["body_lengths"], abs=1e-3)
    assert walked(result) >= max(least, 3 * abs(result["initial_metrics"]["body_lengths"]))


@pytest.mark.slow
def test_a_robot_drawn_in_a_picture_learns_and_replays_without_its_files(run, tmp_path, device):
    (folder := tmp_path / "my robots").mkdir()
    picture = Image.new("L", (60, 40), 255)
    ImageDraw.Draw(picture).polygon([(0, 39), (10, 0), (50, 0), (59, 39), (40, 39), (30, 20), (20, 39)], 0)
    picture.save(folder / "arch.png")
    (folder / "arch.toml").write_text(
        'format = 1\nsimulator = "mpm"\ngrid = 32\ndt = 0.003\ngravity = 3\nclock_period = 80\n'
        '[[body]]\npicture = "arch.png"\nbox = [[0.2, 0.06], [0.5, 0.3]]\n'
        "[[body]]\nbox = [[0.21, 0.06], [0.26, 0.16]]\nmuscle = 0\n"
    )
    options = "--iterations", 15, "--learning-rate", 0.05, "--steps", 300, "--no-video", "--device", device
    result = run("elastic", "--scene", folder / "arch.toml", *options)
    assert walked(result) > result["initial_metrics"]["body_lengths"] + 0.02
    folder.rename(tmp_path / "elsewhere")
    cli.main(["replay", str(result["folder"])])
    video = imageio.imread(result["folder"] / "video.mp4")
    assert np.abs(video[0].astype(int) - video[-1]).max() > 50


@pytest.mark.parametrize("words", ["--size 64 --steps 60 --iterations 300", ""])
@pytest.mark.slow
def test_smoke_forms_a_picture(run, device, words):
    result = run("smoke", *words.split(), "--learning-rate", 0.015, "--device", device)
    assert result["final_loss"] < result["initial_loss"] / 10
