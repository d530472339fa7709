import copy
import math
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import difflab as dl
from difflab.vision import WaterRenderer
from tests.contract import ImageContract
from tests.helpers import close

EFFECTS = ["refraction", "caustics", "absorption", "reflection", "glints"]
ROWS, COLUMNS = torch.meshgrid(torch.arange(24.0).double(), torch.arange(40.0).double(), indexing="ij")
FLAT = torch.zeros(1, 24, 40, dtype=torch.float64)


def only(*effects, floor=0.5, **keywords):
    floor = floor if isinstance(floor, torch.Tensor) else torch.full((3, 24, 40), floor, dtype=torch.float64)
    return WaterRenderer(floor, **{effect: effect in effects for effect in EFFECTS}, **keywords)


class TestWaterRenderer(ImageContract):
    test_values_and_gradients_match_plain_torch = None  # each effect has a closed form below

    def make(self, **placement):
        return WaterRenderer(0.5 + 0.4 * (ROWS + COLUMNS**2).sin().expand(3, -1, -1), sun_width=0.3, **placement)

    def inputs(self):
        return [0.3 * torch.randn(2, 24, 40, dtype=torch.float64)]


def test_flat_water_with_only_refraction_shows_the_floor(device):
    floor = torch.rand(3, 24, 40).round(decimals=1).to(device)
    assert torch.equal(only("refraction", floor=floor)(FLAT.to(floor))[0], floor)


@pytest.mark.parametrize(("down", "across"), [(0.3, 0.0), (-0.1, 0.25)])
def test_a_tilted_plane_shifts_the_floor_by_snells_law(down, across):
    height = down * (ROWS - 12) + across * (COLUMNS - 20)
    camera = only(
        "refraction", floor=torch.stack([ROWS / 24, COLUMNS / 40, 0 * ROWS]), depth=30.0, refractive_index=1.4
    )
    slope = math.hypot(down, across)
    incidence = math.atan(slope)
    shift = (30 + height) * math.tan(incidence - math.asin(math.sin(incidence) / 1.4))
    expected = torch.stack([shift * down / slope, shift * across / slope], dim=-1)
    close(camera.displacement(height[None])[0], expected)
    image = camera(height[None])[0]
    close(torch.stack([24 * image[0] - ROWS, 40 * image[1] - COLUMNS], dim=-1)[6:-6, 6:-6], expected[6:-6, 6:-6])


def test_absorption_follows_beer_and_lambert():
    image = only("absorption", depth=20.0, attenuation=(0.01, 0.02, 0.0))(FLAT + 5)
    close(image[0, :, 3, 3], [0.5 * math.exp(-0.5), 0.5 * math.exp(-1), 0.5])


def test_reflection_follows_fresnel():
    camera = only("reflection", floor=0.0, sky=(1, 1, 1), refractive_index=1.5, sun_direction=(0, 1, 1e-12))
    close(camera(FLAT), torch.full((1, 3, 24, 40), 0.04), 1e-7)
    brewster = math.atan(1.5)  # where only one polarisation is reflected
    close(camera(1.5 * ROWS[None])[0, 0, 5, 5], math.cos(2 * brewster) ** 2 / 2, 1e-7)


def test_a_glint_appears_where_the_surface_mirrors_the_sun():
    bowl = ((ROWS - 12) ** 2 + (COLUMNS - 20) ** 2) / 40  # has slope (0.2, -0.3) at (16, 14)
    normal = nn.functional.normalize(torch.tensor([-0.2, 0.3, 1]), dim=0)
    image = only("glints", sun_direction=2 * normal[2] * normal - torch.tensor([0, 0, 1]))(bowl[None])[0, 0]
    assert divmod(int(image.argmax()), 40) == (16, 14)
    assert image[0, 0] == 0.5


def test_caustics_conserve_light_and_gather_it_under_crests():
    camera = only("caustics", floor=0.2, sunlit=1.0, sun_direction=(0, 0, 1), depth=10.0)
    close(camera(FLAT), torch.full((1, 3, 24, 40), 0.2, dtype=torch.float64))
    wavenumber = math.pi / 20
    wave = torch.cos(wavenumber * (COLUMNS + 0.5))
    light = camera(0.2 * wave[None])[0, 0] / 0.2
    assert float(light.mean()) == pytest.approx(1, abs=1e-9)
    weak_lens = 10 * (1 - 1 / 1.333) * 0.2 * wavenumber**2 * wave
    close(light[:, 3:-3] - 1, weak_lens[:, 3:-3], 0.05)  # slopes at the edges are one-sided


def test_highlights_stay_below_one_and_keep_a_gradient():
    brightness = nn.Parameter(torch.tensor(5000.0))
    image = only("glints", floor=0.9, sun_direction=(0, 0, 1), sun_brightness=brightness)(FLAT)
    image.mean().backward()
    assert 0.99 < image.max() < 1
    assert brightness.grad > 0


@pytest.mark.parametrize("amplitude", [0.0, 0.3])
def test_gradients_reach_the_height_the_floor_and_every_parameter(device, amplitude):
    camera = WaterRenderer(torch.rand(3, 24, 40), sun_width=0.3, device=device)
    errors = dl.gradcheck(camera, amplitude * torch.randn(2, 24, 40).to(device))
    assert errors.keys() == {"inputs[0]", *(f"parameters.{name}" for name in camera.state_dict())}


def test_a_batch_equals_its_members_and_copies_agree(device):
    camera = WaterRenderer(torch.rand(3, 24, 40), dtype=torch.float64, device=device)
    height, depths = torch.randn(2, 24, 40).to(camera.floor) / 5, torch.tensor([20.0, 50.0])
    together = camera(height, parameters={"depth": depths})
    for member, twin in enumerate([copy.deepcopy(camera), pickle.loads(pickle.dumps(camera))]):
        close(twin(height[member, None], parameters={"depth": depths[member]})[0], together[member])
    close(camera.float()(height.float(), parameters={"depth": depths}).double(), together, 1e-3)
    assert camera(height[:0].float()).shape == (0, 3, 24, 40)


@given(size=st.tuples(st.integers(1, 9), st.integers(1, 9)), scale=st.sampled_from([1e-3, 1.0, 1e3, 1e9]))
def test_any_surface_gives_an_image_in_range(size, scale):
    height = (scale * torch.randn(2, *size)).requires_grad_()
    image = WaterRenderer(torch.rand(3, *size).round())(height)
    assert 0 <= image.min() <= image.max() <= 1
    assert torch.autograd.grad(image.sum(), height)[0].isfinite().all()


def test_bad_input_names_the_cure():
    with pytest.raises(ValueError, match="between 0 and 1"):
        only(floor=255.0)
    with pytest.raises(ValueError, match=r"\(3, rows, columns\)"):
        only(floor=torch.rand(8, 8, 3))
    with pytest.raises(ValueError, match="at least 1"):
        only(refractive_index=0.5)
    with pytest.raises(ValueError, match=r"\(batch, 24, 40\)"):
        only()(FLAT[0])
    with pytest.raises(TypeError, match="float64"):
        only()(FLAT.float())
    with pytest.raises(dl.SimulationError, match="environment 1"):
        only()(torch.cat([FLAT, FLAT / 0]))


def test_a_floor_of_another_size_may_be_assigned():
    camera, floor, height = WaterRenderer(torch.rand(3, 8, 8)), torch.rand(3, 12, 10), 0.1 * torch.rand(1, 12, 10)
    camera.floor = floor
    assert torch.equal(camera(height), WaterRenderer(floor)(height))
    with pytest.raises(ValueError, match="floor"):
        camera(height, parameters={"floor": torch.rand(1, 3, 8, 8)})
