import imageio.v3 as imageio
import numpy as np
import pytest
import torch
from PIL import Image

from difflab import cli
from difflab.examples import corrector, drag


def test_a_reshaped_obstacle_keeps_its_area_and_centre():
    example = drag.Drag(drag.Options(diameter=6))
    with torch.no_grad():
        example.stretch.fill_(0.5)
        example.harmonics.copy_(torch.tensor([0.3, -0.4, 0.2, 0.3, 0, 0.1]))
        shares = example.shares()
    assert shares.sum() == pytest.approx(torch.pi * 9, rel=0.01)
    assert shares.sum(0) @ (torch.arange(96) + 0.5) / shares.sum() == pytest.approx(30, abs=0.03)


def test_the_correctors_truth_is_a_flow_of_the_coarse_grid():
    truth = corrector.true_flows(8, 2, 2, None)
    assert sum(truth[..., k].roll(-1, 2 + k) - truth[..., k] for k in (0, 1)).abs().max() < 1e-5
    assert (truth[2] - truth[0]).abs().max() > 0.01


@pytest.mark.slow
@pytest.mark.parametrize("words", ["drag", "drag --reynolds 10 --diameter 8", "corrector --seed 1", "plume"])
def test_it_reaches_its_target(run, words, device):
    result = run(*words.split(), "--device", device)
    assert result["reached_target"]
    video = imageio.imread(result["folder"] / "video.mp4").astype(int)
    assert np.abs(video[0] - video[-1]).max() > 50


@pytest.mark.slow
def test_a_plume_follows_a_picture_of_ones_own_and_replays_without_it(run, tmp_path):
    picture = Image.new("RGB", (90, 70))
    picture.paste("white", (38, 20, 52, 65))
    picture.paste("white", (20, 12, 70, 26))
    picture.save(tmp_path / "T.png")
    result = run("plume", "--picture", tmp_path / "T.png", "--size", 20, "--iterations", 40, "--no-video")
    assert result["metrics"]["mean_squared_error"] < result["initial_metrics"]["mean_squared_error"] / 4
    (tmp_path / "T.png").unlink()
    cli.main(["replay", str(result["folder"])])
    assert (result["folder"] / "video.mp4").exists()
