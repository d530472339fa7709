"""What may happen to a picture before a classifier sees it: differentiably for training, and in Pillow for testing.

Optimising the expectation over the first is from Athalye et al., "Synthesizing robust adversarial examples" (2018).
"""

import io

import torch
from PIL import Image, ImageEnhance
from torch import Tensor


def jostled(images: Tensor, generator: torch.Generator) -> Tensor:
    """Turned, cropped, sheared, lit and compressed, by a little more than `handled` does.

    `images` are (views, ..., 3, rows, columns), and all those of one view are treated alike.
    """
    from kornia import enhance, geometry  # takes a second to import

    whole, images = images.shape, images.flatten(0, -4)

    def uniform(low: float, high: float, *shape: int) -> Tensor:
        drawn = low + (high - low) * torch.rand(whole[0], *shape, generator=generator, device="cpu")
        return drawn.to(images).repeat_interleave(len(images) // whole[0], dim=0)

    (rows, columns), zoom = whole[-2:], 1 / uniform(0.82, 1, 1).expand(-1, 2)
    sides = images.new_tensor([columns, rows])
    shift, centre = sides * (zoom - 1) * uniform(-0.5, 0.5, 2), ((sides - 1) / 2).expand_as(zoom)
    matrix = geometry.get_affine_matrix2d(shift, centre, zoom, uniform(-6, 6), *uniform(-0.03, 0.03, 2).T)
    images = geometry.warp_affine(images, matrix[:, :2], (rows, columns))
    images = enhance.adjust_brightness_accumulative(images, uniform(0.8, 1.2))
    compressed: Tensor = enhance.jpeg_codec_differentiable(images, uniform(65, 90))
    return compressed.reshape(whole)


def handled(picture: Image.Image, generator: torch.Generator) -> Image.Image:
    """Turned by up to 5 degrees, cropped to 85-100% of its side, brightened by up to 15%, and saved at quality 75."""
    turn, crop, left, top, light = torch.rand(5, generator=generator, device="cpu").tolist()
    (width, height), kept = picture.size, 0.85 + 0.15 * crop
    left, top = left * (1 - kept) * width, top * (1 - kept) * height
    picture = picture.rotate(10 * turn - 5, Image.Resampling.BILINEAR)
    picture = picture.resize(picture.size, box=(left, top, left + kept * width, top + kept * height))
    ImageEnhance.Brightness(picture).enhance(0.85 + 0.3 * light).save(file := io.BytesIO(), "JPEG", quality=75)
    return Image.open(file)
