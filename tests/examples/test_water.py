import numpy as np
import pytest
import timm
import torch
from PIL import Image

import difflab as dl
from difflab import cli
from difflab.drawing.panels import save_video
from difflab.examples import CAT, see_through
from difflab.simulators import Tank
from difflab.vision import Classifier, WaterRenderer, load_photo, load_video
from difflab.vision.photo import to_picture
from difflab.vision.ripples import Ripples
from tests import path_tracer


@pytest.fixture(scope="module")
def resnet():
    try:
        return Classifier("resnet18.a1_in1k").model
    except OSError as error:
        pytest.skip(str(error))


def check_attack(result, model, target, confidence):
    """From the saved files alone, with timm's own transform and numpy."""
    picture, height = (Image.open(result["folder"] / "adversarial.png"), np.load(result["folder"] / "height.npy"))
    stock = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    assert model(stock(picture)[None]).softmax(1)[0, target] >= confidence
    redrawn = WaterRenderer(load_photo(CAT, size=256))(torch.tensor(height)[None])[0]
    assert np.abs(redrawn.permute(1, 2, 0).numpy() * 255 - np.asarray(picture)).max() < 0.51
    slopes = np.stack(np.gradient(height))
    assert np.hypot(*slopes).max() <= 0.4
    assert (60 * (1 - 1 / 1.333) * np.hypot(*slopes)).mean() <= 2.5
    energy, frequency = (np.abs(np.fft.fft2(slopes)) ** 2).sum(0), np.fft.fftfreq(256)
    assert energy[np.hypot(frequency[:, None], frequency) <= 1 / 8].sum() >= 0.9 * energy.sum()
    assert result["metrics"]["flat_water_class"] == result["metrics"]["photo_class"]


def test_the_attack_makes_a_goldfish(run, resnet):
    result, photo = run("water-attack", "--no-video"), load_photo(CAT, size=256)
    check_attack(result, resnet, 1, 0.999)
    height = torch.tensor(np.load(result["folder"] / "height.npy"))
    assert path_tracer.psnr(load_photo(result["folder"] / "adversarial.png"), photo, height) > 45


@pytest.mark.slow
def test_a_tanks_waves_fool_timm_through_a_path_tracer(run, resnet):
    result = run("tank-attack", "--duration", 0.1, "--iterations", 200, "--unseen-model", "none")
    assert result["reached_target"]
    heights, photo = 1000 * torch.tensor(np.load(result["folder"] / "heights.npy")), load_photo(CAT, size=256)
    assert heights.shape == (11, 256, 256)
    assert np.hypot(*np.gradient(heights.numpy(), axis=(1, 2))).max() <= 0.4
    stock = timm.data.create_transform(**timm.data.resolve_model_data_config(resnet))
    for frame, tilt in ((0, 0), (10, 0), (5, 5)):
        assert resnet(stock(to_picture(path_tracer.photograph(photo, heights[frame], tilt)))[None]).argmax() == 1


@pytest.mark.parametrize("paddles", [[], pytest.param(["--paddles"], marks=pytest.mark.slow)], ids=str)
def test_a_tank_attack_writes_its_clip(run, tmp_path, device, paddles):
    timm.models._hub.save_for_hf(
        timm.create_model("test_resnet", num_classes=3), tmp_path / "m", safe_serialization=True
    )
    options = "--target", 1, "--iterations", 1, "--duration", 0.02, "--tilt", 0, "--device", device, "--no-video"
    result = run("tank-attack", "--model", tmp_path / "m", *options, *paddles)
    assert np.load(result["folder"] / "heights.npy").shape == (3, 256, 256)
    assert result["metrics"]["max_slope"] != result["initial_metrics"]["max_slope"]
    frames, rate = load_video(result["folder"] / "clip.mp4")
    assert (frames.shape, rate) == ((3, 3, 256, 256), 100)


@pytest.mark.slow
def test_another_target(run, resnet):
    check_attack(run("water-attack", "--target", "School Bus"), resnet, 779, 0.99)


@pytest.mark.slow
def test_a_robust_attack_survives_handling(run, resnet):
    result = run("water-attack", "--robust", "--unseen-model", "none", "--no-video")
    check_attack(result, resnet, 1, 0.999)
    assert result["metrics"]["success_rate"] >= 0.95


@pytest.mark.parametrize("example", ["water-attack", pytest.param("water-paddles", marks=pytest.mark.slow)])
def test_a_robust_attack_on_two_models_reports_a_third(run, tmp_path, device, example):
    names = [f"local-dir:{tmp_path / str(number)}" for number in range(3)]
    for number in range(3):
        model, labels = timm.create_model("test_resnet", num_classes=3), np.roll(["ant", "bee", "cow"], number)
        model.fc.bias.data[(1 + number) % 3] = 20 * (number - 1)  # one never sees a bee, and one always
        timm.models._hub.save_for_hf(
            model, tmp_path / str(number), {"label_names": list(labels)}, safe_serialization=True
        )
    options = "--target", "bee", "--iterations", 1, "--steps", 8, "--trials", 3, "--device", device, "--no-video"
    result = run(example, "--robust", "--model", names[1], "--model", names[0], "--unseen-model", names[2], *options)
    assert (result["metrics"]["success_rate"], result["metrics"]["unseen_model"]["success_rate"]) == (0, 1)
    assert not result["reached_target"]


@pytest.mark.slow
def test_paddles_make_a_goldfish(run, resnet):
    result = run("water-paddles")
    check_attack(result, resnet, 1, 0.99)
    assert result["metrics"]["lowest_confidence_from_unseen_ripples"] > 0.9


@pytest.mark.parametrize("example", ["water-attack", "water-paddles"])
def test_a_local_model_with_its_own_labels(run, tmp_path, monkeypatch, device, example):
    model, labels = timm.create_model("test_resnet", num_classes=3), {"label_names": ["ant", "bée $\\x$", "cow"]}
    timm.models._hub.save_for_hf(model, tmp_path / "my model", labels, safe_serialization=True)
    monkeypatch.chdir(tmp_path)
    options = "--target", "BÉE $\\x$", "--iterations", 2, "--steps", 24, "--device", device, "--no-video"
    result = run(example, "--model", "my model", "--trials", 2, *options)
    assert result["metrics"]["target"] == "bée $\\x$"
    assert result["final_loss"] < result["initial_loss"]
    assert "unseen_model" not in result["metrics"]
    monkeypatch.chdir(result["folder"])
    cli.main(["resume", "."])


@pytest.mark.parametrize(
    ("labels", "allowed"), [(["ant", "bee", "None"], {"None"}), (["ant", "bee", "cow"], {"bee", "cow"})]
)
def test_a_target_of_none_is_any_wrong_class_unless_one_has_that_name(run, tmp_path, labels, allowed):
    model = timm.create_model("test_resnet", num_classes=3)
    model.fc.bias.data = torch.tensor([9.0, 5.0, 0.0])
    timm.models._hub.save_for_hf(model, tmp_path / "model", {"label_names": labels}, safe_serialization=True)
    options = "--target", "none", "--iterations", 0, "--steps", 8, "--max-slope", 0.001, "--no-video"
    metrics = run("water-attack", "--model", tmp_path / "model", *options)["metrics"]
    assert metrics["target"] in allowed
    assert metrics["max_slope"] <= 0.001


def test_waves_form_the_picture(run, device):
    result = run("wave", "--no-video", "--device", device)
    assert result["iterations"] <= 180
    assert result["final_loss"] < result["initial_loss"] / 100


def test_the_chain_is_fitted(run):
    metrics = run("custom-simulator", "--no-video")["metrics"]
    assert (metrics["stiffness"], metrics["drag"]) == pytest.approx((100, 0.5), rel=0.01)


def test_a_target_that_is_likely_enough_but_not_on_top_is_missed(run, tmp_path):
    model = timm.create_model("test_resnet", num_classes=2)
    model.fc.weight.data[:], model.fc.bias.data[:] = 0, torch.tensor([2.0, 1])
    timm.models._hub.save_for_hf(model, tmp_path / "model", safe_serialization=True)
    options = "--target", 1, "--confidence", 0.2, "--iterations", 0, "--steps", 2, "--no-video"
    result = run("water-attack", "--model", tmp_path / "model", *options)
    assert result["metrics"]["confidence"] == pytest.approx(1 / (1 + np.e))
    assert not result["reached_target"]


def film_waves(path, frames):
    """The middle of a larger tank. It returns what the camera sees there through flat water."""
    tank, floor = Tank(96, cell=0.004, dt=0.02), load_photo(CAT, size=96)
    camera = WaterRenderer.of(tank, floor, caustics=False, glints=False)
    start = tank.initial_state(height=0.004 * Ripples(96, 24).random(1, 0.4, torch.Generator().manual_seed(0)))
    seen = camera(torch.cat([0 * start.height, dl.rollout(tank, start, frames - 1).height[:, 0]]))[..., 16:-16, 8:-16]
    first, *rest = map(to_picture, seen[1:])
    first.save(path, save_all=True, append_images=rest, duration=20)  # without loss
    return seen[0]


@pytest.mark.slow
def test_the_floor_is_seen_through_waves(run, tmp_path):
    truth = film_waves(tmp_path / "waves.apng", 40)
    result = run("see-through", tmp_path / "waves.apng", "--iterations", 160, "--no-video")
    found, mean = load_photo(result["folder"] / "floor.png"), load_video(tmp_path / "waves.apng")[0].mean(0)
    assert result["reached_target"]
    assert (found - truth).square().mean() < (mean - truth).square().mean() / 3


@pytest.mark.slow
def test_waves_do_not_explain_noise(run, tmp_path):
    save_video(map(to_picture, torch.rand(20, 3, 48, 48)), tmp_path / "noise.mp4", 30, hold=False)
    assert not run("see-through", tmp_path / "noise.mp4", "--iterations", 40)["reached_target"]
    cli.main(["replay", str(next(tmp_path.rglob("run.json")).parent)])


@pytest.mark.parametrize("size", [[222, 224], [37, 253], [260, 258], [32, 700], [33, 32]])
def test_a_clip_of_odd_proportions_fits_its_surface(size):
    grid = see_through.grid_of(size)
    level, heights = see_through.Level(torch.zeros(1, 3, *size), size, grid), torch.zeros(1, *(n + 8 for n in grid))
    assert list(level(torch.zeros(3, 8, 8), heights).shape[2:]) == size
