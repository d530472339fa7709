"""A classifier under attack: what counts as fooling it, and the loss that leads there."""

import copy
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from difflab.vision.classifier import Classifier
from difflab.vision.photo import to_levels, to_picture
from difflab.vision.render.water_renderer import WaterRenderer

Model = str | os.PathLike[str] | nn.Module | Callable[[Tensor], Tensor]
_SAME = 0.05  # of the logits' spread, which half precision's rounding stays below
Target = int | str | Tensor | Sequence[int | str] | None


class Verdict(NamedTuple):
    """For each image."""

    fooled: Tensor
    confidence: Tensor  # the probability of the target, or of the likeliest class that would count
    classes: Tensor  # the top one


class _Function(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.forward = function


def ensemble_of(given: Model | Sequence[Model] | None) -> list[Any]:
    if given is None:
        return []
    return list(given) if isinstance(given, list | tuple | nn.ModuleList) else [given]


def as_classifier(model: Model, like: Tensor) -> Classifier:
    """One that is loaded by name takes the precision and device of `like`."""
    if isinstance(model, str | os.PathLike):
        return Classifier(model).to(like)
    if not callable(model):
        raise TypeError(f"A classifier is a timm name, a folder, a module or a function, not a {type(model).__name__}.")
    module = model if isinstance(model, nn.Module) else _Function(model)
    if any(tensor.is_inference() for tensor in (*module.parameters(), *module.buffers())):
        module = copy.deepcopy(module)  # autograd cannot save what was made in inference mode
    return module if isinstance(module, Classifier) else Classifier(module)


def under_flat_water(camera: WaterRenderer, photos: Tensor) -> Tensor:
    return torch.cat([camera(torch.zeros_like(one[:, 0]), parameters={"floor": one}) for one in photos.split(1)])


def in_8_bits(images: Tensor) -> Tensor:
    return to_levels(images) / 255


class Victim(nn.Module):
    """A classifier, and for each photo the classes that count as fooling it.

    Those are its target or, with none, all but the top class of the photo and that of the photo under `flat` water.
    """

    counts: Tensor  # (photos, classes)

    def __init__(self, classifier: Classifier, target: Target, photos: Tensor, flat: Tensor) -> None:
        super().__init__()
        self.classifier = classifier
        self._check(photos[:1])
        seen = [self._chances(in_8_bits(images)) for images in (photos, flat)]
        self.photo_classes, self.flat_classes = (chances[0].argmax(1) for chances in seen)
        counts = torch.zeros_like(seen[0][0], dtype=torch.bool)
        if target is None:
            counts = ~counts.scatter(1, torch.cat(seen).argmax(2).T, True)
            if lost := (~counts.any(1)).nonzero().flatten().tolist():
                message = (
                    f"Flat water alone changes the class of photos {lost}, and no third is left. Give them a target."
                )
                warnings.warn(message, stacklevel=3)
        else:
            counts[torch.arange(len(photos)), self._indices(target, *counts.shape)] = True
        self.register_buffer("counts", counts, persistent=False)

    def odds_against(self, images: Tensor, photos: Tensor) -> Tensor:
        """The log odds against the likeliest class that counts, which keep their slope at any confidence.

        `photos` has the number of each image's photo.
        """
        logits = self._logits(images)
        best = logits.masked_fill(~self.counts[photos], -torch.inf).argmax(1, keepdim=True)
        odds = logits.scatter(1, best, -torch.inf).logsumexp(1) - logits.gather(1, best)[:, 0]
        return odds.to(images)

    def judge(self, images: Tensor, photos: Tensor) -> Verdict:
        """On 8-bit images. A timm model must be fooled both as a module and through its own transform in Pillow."""
        chances, counts = self._chances(in_8_bits(images)), self.counts[photos]
        fooled = counts.gather(1, chances.argmax(2).T).all(1)
        return Verdict(fooled, (chances * counts).amax(2).amin(0).to(images), chances[0].argmax(1))

    @torch.no_grad()
    def _check(self, image: Tensor) -> None:
        """A module runs in evaluation mode, but one that a function calls may not be."""
        alone, beside = self._logits(image), self._logits(torch.cat([image, 1 - image]))
        if not beside.isfinite().all():
            raise ValueError("The classifier's logits for a photo are not finite. Check its weights and normalisation.")
        if (alone[0] - beside[0]).abs().max() > _SAME * (beside - beside.mean()).abs().max() + 1e-4:
            raise ValueError(
                "The classifier's answer for a photo changes with the rest of the batch, or from call to call. "
                "Call .eval() on the network inside it."
            )
        if (beside >= 0).all() and ((beside.sum(1) - 1).abs() < 1e-4).all():
            raise ValueError("The classifier returns probabilities, and must return logits. Leave out its softmax.")

    def _logits(self, images: Tensor) -> Tensor:
        logits = self.classifier(self.classifier._converted(images))
        if not isinstance(logits, Tensor) or logits.dim() != 2 or len(logits) != len(images) or logits.shape[1] < 2:
            found = f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
            raise ValueError(
                f"A classifier must return logits of shape (batch, classes), for at least two classes, not {found}. "
                "Wrap it in a function that does, or give water_attack a loss= of your own."
            )
        return logits.to(images.device)

    @torch.no_grad()
    def _chances(self, images: Tensor) -> Tensor:
        """(1 or 2, images, classes): by each way of reading them, the most faithful to a saved file first."""
        direct = torch.cat([self._logits(one).softmax(1) for one in images.split(1)])
        if not hasattr(self.classifier.model, "pretrained_cfg"):
            return direct[None]
        return torch.stack([torch.stack([self.classifier.judge(to_picture(one)) for one in images]).to(direct), direct])

    def _indices(self, target: Target, photos: int, classes: int) -> list[int]:
        given = target.tolist() if hasattr(target, "tolist") else target  # type: ignore[union-attr]
        each: list[Any] = (
            list(given) if isinstance(given, Sequence) and not isinstance(given, str) else [given] * photos
        )
        if len(each) != photos:
            raise ValueError(f"There are {photos} photos and {len(each)} targets. Give one for all, or one for each.")
        for one in (one for one in each if isinstance(one, bool) or not isinstance(one, int | str)):
            raise TypeError(f"A target is a class's name or its index, not {one!r}.")
        indices = [self.classifier.class_index(one) for one in each]
        if max(indices) >= classes:
            raise ValueError(f"The model has {classes} classes, and so no class {max(indices)}. Check the target.")
        return indices


def judged_by_all(victims: Sequence[Victim], images: Tensor, photos: Tensor) -> Verdict:
    """An ensemble is fooled if each of its models is, and is as sure as the least sure. The classes are the first's."""
    fooled, confidence, classes = (
        torch.stack(parts) for parts in zip(*(v.judge(images, photos) for v in victims), strict=True)
    )
    return Verdict(fooled.all(0), confidence.amin(0), classes[0])
