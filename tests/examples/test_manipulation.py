import numpy as np
import pytest
from PIL import Image, ImageDraw

from difflab import cli


def overlap(result):
    """From the saved points alone: the sites of the target's lattice that have a particle within a site's width."""
    saved = np.load(result["folder"] / "trajectory.npz")
    spacing, x = np.diff(np.unique(saved["target"][:, 0])).min(), saved["x"][-1]
    wanted = {tuple(site) for site in (saved["target"] / spacing).astype(int)}
    near = np.array([(0, 0), (-0.3, 0), (0.3, 0), (0, -0.3), (0, 0.3)])
    covered = {tuple(site) for site in (x[:, None] / spacing + near).reshape(-1, 2).astype(int)}
    return len(wanted & covered) / len(wanted | covered)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["bone", "boomerang", "star"])
def test_two_tools_sculpt_a_target(run, target):
    result = run("sculpt", "--target", target, "--no-video")
    assert result["metrics"]["untouched_overlap"] < 0.6
    assert result["metrics"]["overlap"] >= 0.85
    assert overlap(result) == pytest.approx(result["metrics"]["overlap"], abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("dimension", [2, 3])
def test_a_picture_is_sculpted_and_replayed_without_its_file(run, tmp_path, dimension):
    picture = Image.new("L", (90, 60), 255)
    ImageDraw.Draw(picture).rounded_rectangle((5, 20, 85, 42), 8, 0)
    picture.save(tmp_path / "my bar.png")
    options = "--strokes", 2 * (dimension - 1), "--iterations", 25, "--dimension", dimension, "--no-video"
    result = run("sculpt", "--picture", tmp_path / "my bar.png", *options)
    assert result["metrics"]["overlap"] > result["metrics"]["untouched_overlap"] + 0.15
    (tmp_path / "my bar.png").unlink()
    cli.main(["replay", str(result["folder"])])
    assert (result["folder"] / "video.mp4").stat().st_size


@pytest.mark.slow
@pytest.mark.parametrize(("share", "dimension"), [(0.25, 2), (0.5, 2), (0.75, 2), (0.5, 3)])
def test_a_cup_pours_its_share(run, share, dimension):
    result = run("pour", "--share", share, "--dimension", dimension, "--no-video")
    x, y = np.load(result["folder"] / "trajectory.npz")["x"][-1, :, :2].T
    assert result["metrics"]["poured"] == pytest.approx(
        np.mean((x > 0.44) & (x < 0.9) & (y > 0.1) & (y < 0.27)), abs=0.005
    )
    assert result["metrics"]["poured"] == pytest.approx(share, abs=0.03)


def test_a_share_in_percent_and_a_hairline_are_refused(run, tmp_path):
    with pytest.raises(SystemExit, match=r"--share must be from 0 to 1.*0\.25"):
        run("pour", "--share", 25)
    picture = Image.new("L", (400, 400), 255)
    ImageDraw.Draw(picture).line((0, 0, 399, 399), 0, 3)
    picture.save(tmp_path / "line.png")
    with pytest.raises(SystemExit, match="too thin"):
        run("sculpt", "--picture", tmp_path / "line.png")
