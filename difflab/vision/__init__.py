"""Renderers, morphology, photos and classifiers: from physics to pixels to a CNN's verdict."""

from difflab.vision import morphology
from difflab.vision.classifier import Classifier
from difflab.vision.photo import load_photo
from difflab.vision.render.particle_renderer import ParticleRenderer
from difflab.vision.render.volume_renderer import VolumeRenderer
from difflab.vision.render.water_renderer import WaterRenderer
from difflab.vision.video import load_video

__all__ = [
    "Classifier",
    "ParticleRenderer",
    "VolumeRenderer",
    "WaterRenderer",
    "load_photo",
    "load_video",
    "morphology",
]
