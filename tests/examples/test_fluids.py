import imageio.v3 as imageio
import numpy as np
import pytest
import torch
from PIL import Image

from difflab import cli
from difflab.examples import corrector, drag, plume, smoke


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


@pytest.mark.slow
def test_a_corrector_that_only_speeds_the_flow_up_does_not_stop_the_run():
    example = corrector.Corrector(corrector.Options(size=8, flows=1, horizon=30))
    example.network.output.register_forward_hook(lambda *given: torch.full_like(given[-1], 9))
    with torch.no_grad():
        metrics = example.measure()
    assert metrics["error"] > 1
    assert not example.verdict(metrics, metrics | {"error_uncorrected": 10 * metrics["error"]})[0]


@pytest.mark.parametrize("kind", [smoke.SmokePicture, plume.Plume])
def test_a_picture_that_an_even_grey_matches_as_well_is_no_success(kind, tmp_path):
    def is_reached(picture, error):
        example = kind(kind.options_type()(size=16, picture=picture))
        return example.verdict({"mean_squared_error": 100 * error}, {"mean_squared_error": error})[0]

    Image.new("L", (20, 20), 0).save(tmp_path / "black.png")
    assert is_reached(None, 0.001)
    assert not is_reached(None, 0.1)
    assert not is_reached(tmp_path / "black.png", 1e-9)


def test_an_obstacle_that_has_lost_its_area_is_no_success():
    example, disc = drag.Drag(drag.Options(diameter=4)), {"drag_coefficient": 2, "area_over_the_discs": 1}
    assert example.verdict(disc, {"drag_coefficient": 1.5, "area_over_the_discs": 0.97})[0]
    assert not example.verdict(disc, {"drag_coefficient": 0.5, "area_over_the_discs": 0.3})[0]


@pytest.mark.slow
def test_the_corrector_ends_a_run_of_one_iteration(run):
    assert not run("corrector", "--iterations", 1, "--no-video")["reached_target"]
