import math

import pytest
import torch

from difflab.examples import CAT
from difflab.vision import WaterRenderer, load_photo
from difflab.vision.ripples import Ripples, steepness
from tests import path_tracer


@pytest.mark.parametrize(
    ("shortest", "slope", "tilt", "least"),
    [
        (10, 0.25, 20, 41),
        pytest.param(9, 0.4, 0, 39, marks=pytest.mark.slow),
        pytest.param(10, 0.9, 0, 33, marks=pytest.mark.slow),
    ],
)
def test_random_waves_look_as_a_path_tracer_shows_them(shortest, slope, tilt, least):
    photo, height = load_photo(CAT, size=256), Ripples(256, shortest).random(1, 1.0, torch.Generator().manual_seed(0))
    height *= slope / steepness(height).max()
    image = WaterRenderer(photo, tilt=(math.radians(tilt), 0))(height)[0]
    assert path_tracer.psnr(image, photo, height[0], tilt) > least
