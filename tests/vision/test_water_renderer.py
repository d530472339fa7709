import copy
import math
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import difflab as dl
from difflab.simulators import Tank
from difflab.vision import WaterRenderer
from tests.contract import ImageContract
from tests.helpers import close

EFFECTS = ["refraction", "caustics", "absorption", "reflection", "glints"]
ROWS, COLUMNS = torch.meshgrid(torch.arange(24.0).double(), torch.arange(40.0).double(), indexing="ij")
FLAT = torch.zeros(1, 24, 40, dtype=torch.float64)
INSIDE = (..., slice(7, -7), slice(7, -7))  # of a plane, which the walls mirror


def linear(code):
    return torch.where(code <= 0.04045, code / 12.92, ((code + 0.055) / 1.055) ** 2.4)


def srgb(light):
    return torch.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)


def only(*effects, floor=0.5, **keywords):
    """`floor` is in linear light."""
    floor = floor if isinstance(floor, torch.Tensor) else torch.full((3, 24, 40), floor, dtype=torch.float64)
    return WaterRenderer(srgb(floor), **{effect: effect in effects for effect in EFFECTS}, **keywords)


def ramps(**keywords):
    """What this shows says where it looks."""
    return only("refraction", floor=torch.stack([(ROWS + 1) / 25, (COLUMNS + 1) / 41, 0 * ROWS]), **keywords)


def shift_seen(image):
    return torch.stack([25 * linear(image[0]) - 1 - ROWS, 41 * linear(image[1]) - 1 - COLUMNS])


class TestWaterRenderer(ImageContract):
    test_values_and_gradients_match_plain_torch = None  # each effect has a closed form below
    atomic_tolerance = 5e-4  # a parameter's gradient is what is left of thousands of terms

    def make(self, **placement):
        floor = 0.5 + 0.4 * (ROWS + COLUMNS**2).sin().expand(3, -1, -1)
        return WaterRenderer(floor, sun_width=0.3, tilt=(0.2, -0.1), distance=150.0, **placement)

    def inputs(self):
        return [0.3 * torch.randn(2, 24, 40, dtype=torch.float64)]


def test_flat_water_shows_the_floor_as_a_pixel_averages_it(device):
    floor = torch.rand(3, 24, 40, dtype=torch.float64, device=device)
    close(linear(only(floor=floor)(FLAT.to(floor))[0]), floor)
    weights = floor.new_tensor([1, 6, 1]) / 8
    padded = nn.functional.pad(floor[:, None], (1, 1, 1, 1), "replicate")
    averaged = nn.functional.conv2d(padded, weights.outer(weights)[None, None])[:, 0]
    close(linear(only("refraction", floor=floor)(FLAT.to(floor))[0]), averaged)


@pytest.mark.parametrize(("down", "across"), [(0.3, 0.0), (-0.1, 0.25)])
def test_a_tilted_plane_shifts_the_floor_by_snells_law(down, across):
    height, camera = down * (ROWS - 12) + across * (COLUMNS - 20), ramps(depth=30.0, refractive_index=1.4)
    slope = math.hypot(down, across)
    incidence = math.atan(slope)
    shift = (30 + height) * math.tan(incidence - math.asin(math.sin(incidence) / 1.4))
    expected = torch.stack([shift * down / slope, shift * across / slope])[INSIDE]
    close(camera.displacement(height[None])[0].permute(2, 0, 1)[INSIDE], expected)
    close(shift_seen(camera(height[None])[0])[INSIDE], expected)


@pytest.mark.parametrize("distance", [math.inf, 80.0])
def test_a_leaning_camera_follows_each_ray_to_a_plane_and_on_to_the_floor(distance):
    tilt, depth, index, slope = torch.tensor([0.3, -0.2]).double(), 8.0, 1.333, torch.tensor([0.1, 0.05]).double()
    centre, up = torch.tensor([11.5, 19.5]).double(), torch.ones(1).double()
    toward_eye = nn.functional.normalize(torch.cat([tilt.tan(), up]), dim=0)
    aim = centre + depth * toward_eye[:2] / (index**2 - toward_eye[:2].square().sum()).sqrt()
    pixels = torch.stack([ROWS, COLUMNS], -1)
    still = aim + (pixels - centre) / (1 + depth / index / distance)
    ray = nn.functional.normalize(nn.functional.pad(still - aim, (0, 1)) / distance - toward_eye, dim=-1)
    hit = (
        nn.functional.pad(still, (0, 1))
        + ray * (((still - centre) @ slope) / (ray[..., 2] - ray[..., :2] @ slope))[..., None]
    )
    normal = nn.functional.normalize(torch.cat([-slope, up]), dim=0)
    along_surface = (ray - (ray @ normal)[..., None] * normal) / index
    bent = along_surface - (1 - along_surface.square().sum(-1, keepdim=True)).sqrt() * normal
    landing = hit[..., :2] - bent[..., :2] / bent[..., 2:] * (depth + hit[..., 2:])
    image = ramps(depth=depth, tilt=tilt, distance=distance)(((pixels - centre) @ slope)[None])[0]
    inside = (..., slice(8, -9), slice(9, -9))
    close(shift_seen(image)[inside], (landing - pixels).permute(2, 0, 1)[inside], 1e-4)


def swell(cells):
    rows, columns = ((torch.arange(count).double() + 0.5) / count for count in cells)
    return 0.3 * (torch.cos(4 * math.pi * rows)[:, None] * torch.cos(5 * math.pi * columns))[None]


@pytest.mark.parametrize("cells", [(18, 30), pytest.param((72, 120), marks=pytest.mark.slow)])
def test_the_surface_may_have_more_or_fewer_cells_than_the_floor_has_pixels(cells):
    camera = WaterRenderer(0.5 + 0.3 * (ROWS / 3 + COLUMNS / 4).sin().expand(3, -1, -1), depth=20.0, sun_width=0.3)
    close(camera(swell(cells)), camera(swell((24, 40))), 5e-3)


def test_lengths_may_be_in_any_unit():
    floor, height = torch.rand(3, 24, 40, dtype=torch.float64), swell((24, 40))
    in_pixels, in_metres = (WaterRenderer(floor, pixel_size=size, distance=99 * size) for size in (1, 0.002))
    close(in_metres(0.002 * height), in_pixels(height))
    close(in_metres.displacement(0.002 * height), 0.002 * in_pixels.displacement(height))


def test_absorption_follows_beer_and_lambert_and_exposure_scales_light():
    image = only("absorption", depth=20.0, attenuation=(0.01, 0.02, 0.0), exposure=1.5)(FLAT + 5)
    close(linear(image)[0, :, 3, 3], [0.75 * math.exp(-0.5), 0.75 * math.exp(-1), 0.75])


def test_reflection_follows_fresnel():
    camera = only("reflection", floor=0.0, sky=(1, 1, 1), refractive_index=1.5)
    close(linear(camera(FLAT)), torch.full((1, 3, 24, 40), 0.04), 1e-7)
    brewster = math.atan(1.5)  # where only one polarisation is reflected
    close(linear(camera(1.5 * ROWS[None]))[0, 0, 9, 9], math.cos(2 * brewster) ** 2 / 2, 1e-7)


def test_a_glint_appears_where_the_surface_mirrors_the_sun():
    bowl = ((ROWS - 12) ** 2 + (COLUMNS - 20) ** 2) / 40  # has slope (0.2, -0.3) at (16, 14)
    normal = nn.functional.normalize(torch.tensor([-0.2, 0.3, 1]), dim=0)
    image = only("glints", sun_direction=2 * normal[2] * normal - torch.tensor([0, 0, 1]))(bowl[None])[0, 0]
    assert divmod(int(image.argmax()), 40) == (16, 14)
    close(linear(image[5, 30]), 0.5)


def test_caustics_conserve_light_and_gather_it_under_crests():
    camera = only("caustics", floor=0.2, sunlit=1.0, sun_direction=(0, 0, 1), depth=10.0)
    close(linear(camera(FLAT)), torch.full((1, 3, 24, 40), 0.2, dtype=torch.float64))
    wavenumber = math.pi / 4
    wave = torch.cos(wavenumber * (COLUMNS + 0.5))
    light = linear(camera(0.01 * wave[None]))[0, 0] / 0.2
    assert float(light.mean()) == pytest.approx(1, abs=1e-6)
    close(light - 1, 10 * (1 - 1 / 1.333) * 0.01 * wavenumber**2 * wave, 0.05)


@pytest.mark.parametrize("turn", [0.0, 0.5, math.pi / 4])
def test_light_that_is_spread_threefold_has_no_stripes(turn):
    across = math.cos(turn) * (COLUMNS - 19.5) + math.sin(turn) * (ROWS - 11.5)
    camera = only("caustics", floor=0.6, sunlit=1.0, sun_direction=(0, 0, 1), depth=4e4)
    light = linear(camera((across**2 / (4e4 * (1 - 1 / 1.333)))[None].clamp(max=0.004)))[0, 0, 10:14, 18:22] / 0.6
    close(light, torch.full_like(light, 1 / 3), 0.1)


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
    assert errors.keys() == {"inputs[0]", *(f"parameters.{name}" for name in camera.state_dict() if name != "distance")}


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
    with pytest.raises(ValueError, match=r"\(batch, 24, 40\), or those proportions"):
        only()(FLAT.mT)
    with pytest.raises(ValueError, match="add one with"):
        only()(FLAT[0])
    with pytest.raises(ValueError, match="in radians"):
        only(tilt=(5, 0))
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


def ripple(tank):
    diagonal = torch.arange(tank.size[0])[:, None] + torch.arange(tank.size[1])
    return tank.initial_state(height=4e-4 * torch.sin(math.tau / 16 * diagonal + 0.7))


def test_a_tanks_water_has_one_colour_at_any_resolution_and_is_darker_when_deep():
    def colour(pixels, **lengths):
        tank = Tank(16, **lengths)
        return WaterRenderer.of(tank, torch.full((3, pixels, pixels), 0.8))(tank.initial_state()).mean((0, 2, 3))

    close(colour(16), colour(64), 1e-5)
    assert colour(16, cell=0.01, depth=0.6)[0] < 0.5 * colour(16)[0]


def test_a_tanks_run_is_drawn_with_its_own_lengths_or_refused():
    tank, other, floor = Tank(32), Tank(32, depth=0.02, cell=0.002), torch.rand(3, 32, 32)
    state, camera = dl.rollout(other, ripple(other), 2)[-1], WaterRenderer.of(tank, floor)
    close(camera(state), WaterRenderer.of(other, floor)(state), 1e-6)
    with pytest.raises(ValueError, match=r"in metres.*WaterRenderer\.of"):
        WaterRenderer(floor)(state)
    with pytest.raises(AttributeError, match="follows from the tank"):
        camera.depth = 0.01
    with pytest.raises(ValueError, match="those proportions"):
        WaterRenderer.of(Tank((32, 48)), floor)


@pytest.mark.parametrize("tilt", [0.0, 0.2])
def test_a_periodic_tank_has_no_walls(tilt):
    tank = Tank(32, boundary="periodic", depth=0.02)
    camera, height = WaterRenderer.of(tank, torch.full((3, 32, 32), 0.5), tilt=(tilt, 0)), ripple(tank).height
    close(camera(height.roll(5, 1)), camera(height).roll(5, 2), 2e-3)


def test_a_tanks_camera_may_be_nearer_than_a_metre():
    tank, floor = Tank(8, cell=0.002), torch.rand(3, 16, 16)
    near = WaterRenderer.of(tank, floor, distance=0.05)
    height = 1e-4 * torch.randn(1, 8, 8)
    assert not torch.equal(near(height), WaterRenderer.of(tank, floor)(height))
