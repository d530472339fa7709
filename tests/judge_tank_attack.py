"""Judges run folders of `tank-attack` by the path tracer and timm alone, and prints the share of frames that fool."""

import argparse
import json
from pathlib import Path

import numpy as np
import timm
import torch
from scipy.fft import dctn, idctn
from torchvision.transforms.functional import to_pil_image

from difflab.examples import CAT
from difflab.vision import load_photo
from tests.path_tracer import photograph

ATTACKED, UNSEEN, PIXELS_IN_A_METRE, TILT = "resnet18.a1_in1k", "resnet50.a1_in1k", 1000, 5


def share_of(target, name, images):
    model = timm.create_model(name, pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    pictures = (to_pil_image((255 * image).round().byte()) for image in images)
    return np.mean([int(model(transform(picture)[None]).argmax()) == target for picture in pictures])


def random_waves(heights):
    """With the same spectrum."""
    signs = np.random.default_rng(0).choice([-1, 1], heights.shape[1:])
    return idctn(signs * dctn(heights, axes=(1, 2)), axes=(1, 2))


def judge(folder, every):
    target = int(json.loads((folder / "result.json").read_text())["config"]["target"])
    photo = load_photo(next(folder.glob("inputs/**/*.*"), CAT), size=256)
    heights = PIXELS_IN_A_METRE * np.load(folder / "heights.npy")

    def traced(surfaces, tilt=0):
        return [photograph(photo, torch.tensor(surface), tilt) for surface in surfaces]

    from_above = traced(heights[::every])
    return {
        "above": share_of(target, ATTACKED, from_above),
        "tilted": share_of(target, ATTACKED, traced(heights[::every], TILT)),
        "random waves": share_of(target, ATTACKED, traced(random_waves(heights)[:: 10 * every])),
        UNSEEN: share_of(target, UNSEEN, from_above),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, help="of runs whose --target was an index")
    parser.add_argument("--every", type=int, default=1, help="trace one frame in so many")
    options = parser.parse_args()
    with torch.no_grad():
        for folder in options.folders:
            shares = judge(folder, options.every)
            print(folder.name, *(f"{name}: {share:.0%}" for name, share in shares.items()), sep=" | ", flush=True)
