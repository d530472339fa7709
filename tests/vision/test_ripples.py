import math

import pytest
import torch

from difflab.vision.ripples import Ripples, long_wave_share, steepness


def wave(length):
    return torch.sin(2 * math.pi / length * torch.arange(256.0)).expand(256, 256)


def test_the_measures_of_known_waves():
    assert float(steepness(wave(64)).max()) == pytest.approx(2 * math.pi / 64, rel=0.01)
    assert float(long_wave_share(wave(16))) > 0.99
    assert float(long_wave_share(wave(4))) < 0.01
    assert float(steepness(torch.arange(64.0).expand(8, 64) % 2).max()) == 1  # which central differences miss


def test_random_ripples_have_their_slope_and_no_short_waves():
    surfaces = Ripples(256, shortest=9).random(4, 0.1, torch.Generator().manual_seed(0))
    assert float(steepness(surfaces).square().mean().sqrt()) == pytest.approx(0.1, rel=0.1)
    assert long_wave_share(surfaces).min() > 0.98
