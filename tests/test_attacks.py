"""`water_attack`, on small networks, and judged from its results alone."""

import numpy as np
import pytest
import torch
import torch.utils.checkpoint
from torch import nn

import difflab as dl
from difflab.attacks import water_attack
from difflab.attacks.smoothing import SmoothedRelus
from difflab.controllers import Periodic
from difflab.examples import CAT
from difflab.simulators import Smoke, Tank, Water
from difflab.vision import WaterRenderer, load_photo
from difflab.vision.ripples import shuffled
from tests.helpers import close

SHAPE, BRIEF = (40, 56), {"steps": 24}


def photos_of(count, dtype=torch.float32):
    photo = load_photo(CAT, SHAPE).to(dtype)
    return torch.stack([photo.roll((7 * k, k), (2, 0)) for k in range(count)])


def network(seed=0, classes=6):
    """It has a batch norm and dropout, which would tie photos together if it were left in training mode."""
    torch.manual_seed(seed)
    layers = (
        nn.Conv2d(3, 8, 5, 2),
        nn.BatchNorm2d(8),
        nn.Tanh(),
        nn.Dropout(),
        nn.Flatten(),
        nn.Linear(8 * 18 * 26, classes),
    )
    layers[-1].weight.data *= 60
    return nn.Sequential(*layers)


def flat_water(photos):
    return torch.cat([WaterRenderer(photo)(torch.zeros(1, *SHAPE).to(photo)) for photo in photos])


def assert_is_gentle_water(found, photos, slope=0.4, wavelength=8, pixel=1, depth=60):
    heights, water = found.heights / pixel, Water(SHAPE, courant=0.5).to(photos)
    close(dl.rollout(water, water.initial_state(height=found.start_heights / pixel), 24).height[-1], heights, 1e-4)
    for photo, image, height in zip(photos, found.images, heights, strict=True):
        assert (WaterRenderer(photo, depth=depth)(height[None])[0] - image).abs().max() < 0.51 / 255
        slopes = np.stack(np.gradient(height.cpu().numpy()))
        assert np.hypot(*slopes).max() <= slope
        energy, (down, across) = (np.abs(np.fft.fft2(slopes)) ** 2).sum(0), map(np.fft.fftfreq, SHAPE)
        assert energy[np.hypot(down[:, None], across) <= 1 / wavelength].sum() >= 0.9 * energy.sum()
    close(255 * found.images, (255 * found.images).round(), 1e-6)


def test_each_photo_reaches_its_own_target_and_stops(device):
    photos, model, targets = photos_of(4).to(device), network().to(device), torch.tensor([0, 2, 3, 5])
    found = water_attack(photos, model, targets, confidence=0.99, baseline_trials=3, **BRIEF)
    assert model.training
    assert all(weight.grad is None for weight in model.parameters())
    chances = model.eval()(found.images).softmax(1)[range(4), targets]
    assert found.fooled.all()
    assert chances.min() >= 0.99
    close(found.confidence, chances.detach(), 1e-5)
    assert len(set(found.iterations.tolist())) > 1
    assert found.baseline.mean() < 0.6
    assert_is_gentle_water(found, photos)


def test_with_no_target_an_ensemble_sees_neither_the_photos_class_nor_flat_waters():
    photos, models = photos_of(3), [network(seed).eval() for seed in (1, 2)]
    found = water_attack(photos, [models[0], lambda images: models[1](images)], **BRIEF)
    assert found.fooled.all()
    for model in models:
        top = model(found.images).softmax(1).max(1)
        assert (top.values >= 0.9).all()
        assert all((top.indices != model(before).argmax(1)).all() for before in (photos, flat_water(photos)))


@pytest.mark.parametrize("robust", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_photos_result_does_not_depend_on_its_batch(robust):
    photos, model, targets = photos_of(4, torch.float64), network().double(), [0, 2, 3, 5]
    settings = {"iterations": 10, "robust": robust, "confidence": 0.99, **BRIEF}
    together = water_attack(photos, model, targets, **settings)
    assert together.heights.flatten(1).any(1).all()
    for k in range(4):
        alone = water_attack(photos[k, None], model, targets[k], **settings)
        for name in ("images", "heights", "fooled", "confidence", "iterations"):
            close(getattr(alone, name)[0].double(), getattr(together, name)[k].double(), 1e-6)


def test_the_limits_are_in_the_unit_of_a_pixel_and_hold_when_it_fails():
    photos, lengths = photos_of(2), {"shortest_wavelength": 0.028, "depth": 0.05, "pixel_size": 0.002}
    found = water_attack(photos, network(), 4, max_slope=0.002, iterations=30, learning_rate=0.1, **lengths, **BRIEF)
    assert not found.fooled.all()
    assert (found.fooled == (network().eval()(found.images).argmax(1) == 4)).all()
    assert found.heights.any()
    assert_is_gentle_water(found, photos, slope=0.002, wavelength=14, pixel=0.002, depth=25)


def test_a_loss_of_ones_own_moves_an_embedding():
    photos, encoder = photos_of(3), network(classes=16).eval()
    clean = encoder(flat_water(photos)).detach()

    def loss(images):
        return torch.cosine_similarity(encoder(images), clean) - torch.tensor([0.95, 0.8, -2])

    with torch.inference_mode():
        found = water_attack(photos.clone(), None, loss=loss, iterations=40, **BRIEF)
    assert found.fooled.tolist() == (loss(found.images) < 0).tolist() == [True, True, False]
    assert found.iterations[0] < found.iterations[1] < found.iterations[2] == 40
    assert encoder[0].weight.grad is None


def test_a_network_that_was_built_in_inference_mode_gives_the_same_result():
    with torch.inference_mode():
        built = network()
    found, expected = (water_attack(photos_of(1), model, 2, iterations=3, **BRIEF) for model in (built, network()))
    assert expected.iterations > 0
    assert torch.equal(found.heights, expected.heights)


def test_a_detector_may_lose_its_last_box():
    photos, model = photos_of(1), network().eval()
    threshold = model(flat_water(photos)).max().detach() - 1

    def loss(images):
        scores = model(images)[model(images) > threshold]
        return (scores.max() - threshold if len(scores) else torch.tensor(-1.0))[None]

    found = water_attack(photos, None, loss=loss, **BRIEF)
    assert found.fooled.all()
    assert model(found.images).max() <= threshold


def test_with_a_classifier_beside_the_loss_it_is_the_judge():
    photos, model = photos_of(2), network().eval()
    found = water_attack(photos, model, 3, loss=lambda images: 1000 - model(images).log_softmax(1)[:, 3], **BRIEF)
    assert found.classes.tolist() == [3, 3]
    assert found.iterations.max() < 300


def test_shuffled_ripples_keep_their_spectrum():
    from scipy.fft import dctn

    height = torch.randn(2, *SHAPE, dtype=torch.float64)
    other = shuffled(height, torch.Generator().manual_seed(0))
    close(*(torch.tensor(np.abs(dctn(surface.numpy(), axes=(1, 2)))) for surface in (height, other)))
    assert torch.cosine_similarity(height.flatten(), other.flatten(), dim=0).abs() < 0.1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"photos": photos_of(1)[0]}, r"photo\[None\]"),
        ({"photos": 255 * photos_of(2)}, "Divide bytes by 255"),
        ({"photos": [CAT]}, "load_photo"),
        ({"target": [1, 2, 3]}, "2 photos and 3 targets"),
        ({"target": 6}, "no class 6"),
        ({"target": 1.5}, "name or its index"),
        ({"target": "goldfish"}, "no labels"),
        ({"confidence": 99}, "below 1"),
        ({"shortest_wavelength": 0.01}, "0.01 cells"),
        ({"classifier": network().forward}, r"Call .eval\(\)"),
        ({"classifier": nn.Sequential(network(), nn.Softmax(1))}, "Leave out its softmax"),
        ({"courant": 1.0}, "at most 0.707"),
        ({"simulator": Smoke(8)}, "grid of heights"),
        ({"simulator": Water(SHAPE), "courant": 0.3}, "your own Water"),
        ({"simulator": Water(SHAPE, dtype=torch.float64)}, "Convert one"),
        ({"simulator": Water(40)}, "those proportions"),
        ({"simulator": Tank(SHAPE), "renderer": WaterRenderer(photos_of(1)[0])}, "WaterRenderer.of"),
        ({"renderer": WaterRenderer(torch.ones(3, 8, 8))}, "one of the photos"),
        ({"simulator": Water(SHAPE, paddles=2), "policy": Periodic(2, 8)}, "for one photo"),
        ({"policy": Periodic(2, 8)}, "needs paddles"),
        ({"tilt_range": 5}, "in radians"),
        ({"exposure_range": 0.2}, "a factor of at least 1"),
        ({"duration": 1e9}, "frames times their cells"),
        ({"loss": lambda images: images.mean((1, 2, 3)) / 0}, "not finite"),
        ({"classifier": None}, "needs a classifier"),
        ({"classifier": lambda images: {"boxes": images}}, "not a dict"),
        ({"classifier": lambda images: images.detach().mean((2, 3))}, "No gradient"),
        ({"loss": lambda images: images.mean()}, "one number for each"),
    ],
)
def test_what_is_refused(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        water_attack(**{"photos": photos_of(2), "classifier": network(), **BRIEF, **change})


def top_classes(model, camera, clip, **parameters):
    return model.eval()(camera(clip, parameters=parameters)).argmax(1)


@pytest.mark.parametrize("boundary", ["reflect", pytest.param("periodic", marks=pytest.mark.slow)])
def test_a_clip_of_real_waves_holds_its_target_in_every_frame(device, boundary):
    photos, model = photos_of(1).to(device), network().to(device)
    tank = Tank(SHAPE, boundary=boundary, device=device)
    found = water_attack(photos, model, 3, simulator=tank, duration=0.07, baseline_trials=1)
    assert found.fooled.all()
    assert found.share > found.baseline
    close(dl.rollout(tank, found.start, 7).height, found.clips, 1e-4)
    assert (top_classes(model, WaterRenderer.of(tank, photos[0]), found.clips[:, 0]) == 3).all()
    assert np.hypot(*np.gradient(found.clips.cpu().numpy(), 0.001, axis=(2, 3))).max() <= 0.4


@pytest.mark.slow
def test_training_over_a_range_holds_where_a_plain_attack_does_not():
    photos, model, tilt = photos_of(1), network(), 0.11
    camera, turns = WaterRenderer(photos[0]), torch.arange(16.0)
    views = {
        "tilt": 0.8 * tilt * torch.stack([turns.cos(), turns.sin()], 1),
        "sun_direction": torch.stack([0.04 * turns.sin() - 0.35, 0.04 * turns.cos() - 0.25, 0 * turns + 1], 1),
        "exposure": 1.1 ** (3 * turns).sin(),
    }

    def share(**ranges):
        found = water_attack(photos, model, 3, renderer=camera, confidence=0.99, **BRIEF, **ranges)
        return (top_classes(model, camera, found.heights.expand(16, -1, -1), **views) == 3).float().mean()

    assert share() < 0.6
    assert share(tilt_range=tilt, sun_range=0.05, exposure_range=1.2) > 0.85


def test_a_policy_learns_to_make_the_waves_in_still_water():
    photos, model, tank = photos_of(1), network(), Tank(SHAPE, paddles=40, paddle_radius=3.5)
    policy = Periodic(40, 8, action_range=(-2e-4, 2e-4))
    found = water_attack(photos, model, 3, simulator=tank, policy=policy, steps=6, duration=0.01, learning_rate=0.03)
    assert found.fooled.all()
    close(dl.rollout(tank, tank.initial_state(), 7, policy=policy).height[6:], found.clips, 1e-4)


def departure(photos):
    return lambda images: 500 - 1e4 * (images - photos).square().mean((1, 2, 3))


def test_shuffled_periodic_waves_keep_their_spectrum():
    height = torch.randn(2, *SHAPE, dtype=torch.float64)
    other = shuffled(height, torch.Generator().manual_seed(0), is_periodic=True)
    close(torch.fft.fft2(other).abs(), torch.fft.fft2(height).abs())
    assert torch.cosine_similarity(height.flatten(), other.flatten(), dim=0).abs() < 0.1


def test_a_pool_with_fixed_edges_gets_waves():
    photos, pool = photos_of(1), Water(SHAPE, boundary="fixed")
    found = water_attack(photos, None, loss=departure(photos), simulator=pool, iterations=10, seed=1, **BRIEF)
    assert found.heights.abs().max() > 0.02


def test_a_policy_whose_first_waves_are_too_steep_is_calmed():
    photos, tank = photos_of(1), Tank(SHAPE, paddles=16)
    policy = Periodic(16, 20)
    assert dl.rollout(tank, tank.initial_state(), 24, policy=policy).height[-1].diff().abs().max() > 1e-3
    found = water_attack(photos, None, loss=departure(photos), simulator=tank, policy=policy, iterations=2, **BRIEF)
    assert 1e-5 < found.heights.diff().abs().max() < 0.4e-3


def test_the_slope_is_limited_between_coarse_cells_too():
    from scipy.fft import dctn, idctn

    photos, tank = photos_of(1), Tank((10, 14), cell=0.004, depth=0.01)
    options = {"simulator": tank, "shortest_wavelength": 0.014, "iterations": 12, "learning_rate": 1.0}
    height = water_attack(photos, None, loss=departure(photos), **options).heights[0].numpy()
    smooth = 64 * idctn(dctn(height), s=(80, 112))
    assert 0.3 < np.hypot(*np.gradient(smooth, 0.0005)).max() < 0.42


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"duration": 0.3}, "less than one step"),
        ({"simulator": Tank(SHAPE), "depth": 0.03}, "give the Tank its cell and depth"),
        ({"renderer": WaterRenderer(torch.zeros(3, *SHAPE), tilt=(0.5, 0)), "tilt_range": 0.9}, "add up to over"),
    ],
)
def test_a_scene_that_cannot_be_meant_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        water_attack(photos_of(1), network(), 0, **options)


@pytest.mark.parametrize("in_place", [False, True])
def test_smoothed_relus_keep_their_values_and_give_the_mean_slope_under_noise(in_place):
    features = torch.randn(2, 3, 40, 40, dtype=torch.float64, requires_grad=True)
    with SmoothedRelus():
        found = nn.ReLU(in_place)(1 * features)
    assert torch.equal(found, features.relu())
    width = 0.25 * features.detach().std((2, 3), keepdim=True)
    noise = width * torch.linspace(0, 1, 1002, dtype=torch.float64)[1:-1].logit().view(-1, 1, 1, 1, 1)
    close(*(torch.autograd.grad(own.sum(), features)[0] for own in (found, (features + noise).relu().mean(0))), 2e-3)


def test_a_checkpointed_layer_keeps_its_own_slope():
    features = torch.randn(2, 3, 8, 8, requires_grad=True)
    with SmoothedRelus():
        found = torch.utils.checkpoint.checkpoint(torch.relu, features, use_reentrant=False)
    assert torch.equal(torch.autograd.grad(found.sum(), features)[0], (features > 0).float())
