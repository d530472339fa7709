"""Renderers, photos and classifiers: from physics to pixels to a CNN's verdict."""

from difflab.vision.classifier import Classifier
from difflab.vision.photo import load_photo
from difflab.vision.water_renderer import WaterRenderer

__all__ = ["Classifier", "WaterRenderer", "load_photo"]
