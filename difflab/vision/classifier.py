"""`Classifier`: an image model behind its own preprocessing, made differentiable."""

import contextlib
import itertools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from PIL import Image
from torch import Tensor, nn

from difflab import arguments, storage
from difflab.quantities import as_tensor, refuse_gradient
from difflab.vision.borrowing import evaluate

Transform = Callable[[Any], Tensor]
LOCAL = "local-dir:"
_RED, _BLUE = 0.299, 0.114  # their shares of a grey, by ITU-R BT.601 and in Pillow


class Classifier(nn.Module):
    """From images (batch, 1 or 3, rows, columns) in 0..1 to logits, by a model that always runs in evaluation mode.

    A module that is given stays as it is, also under `.to()` and `.requires_grad_()`. One that takes only grey, or
    only colour, gets that.

    Args:
        model: A timm model's name or a folder that timm saved, whose weights are frozen; or any `nn.Module`.
        labels: The name of each class, with synonyms after commas. A timm model knows its own.
        preprocessing: Overrides of timm's `input_size`, `crop_pct`, `crop_mode`, `interpolation`, `mean` and
            `std`. A timm model knows its own. Any other module gets what is given here, and nothing else.
    """

    _is_borrowed = False  # whether the model is the user's
    _is_frozen = False  # whether no gradient passes through it to the weights of such a model
    _like: Tensor | None = None  # empty, with the type and the device that `to` gave, if the model has others

    def __init__(
        self,
        model: str | os.PathLike[str] | nn.Module = "resnet18.a1_in1k",
        *,
        labels: Sequence[str] | None = None,
        **preprocessing: Any,
    ) -> None:
        super().__init__()
        if not isinstance(model, str | os.PathLike | nn.Module):
            raise TypeError(f"model must be a timm name, a folder or an nn.Module, not a {type(model).__name__}.")
        self.model = model if isinstance(model, nn.Module) else _pretrained(timm_name(model)).eval()
        self._is_borrowed = self.model is model
        config = _data_config(self.model)
        for name in preprocessing:
            arguments.one_of("preprocessing option", name, config)
            if name not in ("mean", "std"):
                refuse_gradient(name, preprocessing[name], cure="Pass a number")
        self._config = config | preprocessing
        self._resize = _resizer(self._config)
        self.labels = list(map(str, _labels(self.model) if labels is None else labels))
        self.train(False)

    def train(self, mode: bool = True) -> Self:
        self.training = False
        return self

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """For a module that was given, this says only whether gradients reach its weights through this classifier."""
        if not self._is_borrowed:
            super().requires_grad_(requires_grad)
        self._is_frozen = self._is_borrowed and not requires_grad
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        like, own = self._example(), self._own_example()
        if not self._is_borrowed:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
            own = self._own_example()
        if own is not None and like is not None:
            like = fn(like)
            self._like = None if (like.dtype, like.device) == (own.dtype, own.device) else like
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_is_borrowed": False})  # type: ignore[no-untyped-call]

    def forward(self, images: Tensor) -> Tensor:
        if images.dim() != 4 or not images.is_floating_point():
            raise ValueError(
                "images must be floats of shape (batch, 1 or 3, rows, columns), "
                f"not {images.dtype} {tuple(images.shape)}."
            )
        return self._logits(images, self._resize)

    @torch.no_grad()
    def judge(self, picture: Image.Image) -> Tensor:
        """The probability of each class for a saved picture, through timm's own 8-bit resizing."""
        from timm.data.transforms_factory import create_transform
        from torchvision.transforms.functional import pil_to_tensor

        picture = picture.convert("RGB")
        if self._config["input_size"] is None:
            logits: Tensor = self(self._converted(pil_to_tensor(picture)[None] / 255))
        else:
            border = self._per_channel("mean", torch.empty(0, 3)).expand(3).tolist()
            config: dict[str, Any] = self._config | {"mean": border}
            levels = create_transform(**config, normalize=False)(picture)
            logits = self._logits(self._converted(levels[None] / 255), nn.Identity())
        return logits[0].softmax(0)

    def class_index(self, name: str | int) -> int:
        """The class with this name or synonym, in any letter case, or else with this index."""
        text, names = _plain(str(name)), [[_plain(synonym) for synonym in label.split(",")] for label in self.labels]
        is_label = isinstance(name, str) and any(text in known for known in names)  # "7" may be a digit's name
        if text.removeprefix("-").isdecimal() and not is_label:
            if int(text) < 0 or (self.labels and int(text) >= len(self.labels)):
                known = f" to {len(self.labels) - 1}, or a name" if self.labels else ""
                raise ValueError(f"There is no class {text}. Give an index from 0{known}.")
            return int(text)
        if not self.labels:
            raise ValueError(
                f"This model has no labels, so {name!r} means nothing. Give an index, or a Classifier labels=."
            )
        found = [index for index, known in enumerate(names) if text in (known[0], ", ".join(known))]
        found = found or [index for index, known in enumerate(names) if text in known]
        if not found:
            nearest = arguments.nearest(text, dict.fromkeys(synonym for known in names for synonym in known))
            raise ValueError(f"Unknown class {name!r}. The nearest are: {nearest}.")
        if len(found) > 1:
            choices = " or ".join(f"{index} ({self.labels[index]})" for index in found)
            raise ValueError(f"Several classes are called {name!r}. Give the index: {choices}.")
        return found[0]

    def class_name(self, index: int) -> str:
        return self.labels[index].split(",")[0] if self.labels else f"class {index}"

    def _converted(self, images: Tensor) -> Tensor:
        """In the type and on the device that the model runs in."""
        example = self._example()
        return images if example is None else images.to(example)

    def _example(self) -> Tensor | None:
        return self._own_example() if self._like is None else self._like

    def _own_example(self) -> Tensor | None:
        tensors = itertools.chain(self.model.parameters(), self.model.buffers())
        return next((tensor.new_empty(0) for tensor in tensors if tensor.is_floating_point()), None)

    def _logits(self, images: Tensor, resize: Transform) -> Tensor:
        """Only a network's own `forward` knows whether it takes grey or colour, so it may be asked twice."""
        channels = self._likeliest_channels(images.shape[1])
        try:
            logits = self._evaluate(_with_channels(images, channels), resize)
        except (RuntimeError, ValueError, IndexError, AssertionError) as error:
            if channels not in (1, 3) or isinstance(error, torch.OutOfMemoryError):
                raise
            try:
                return self._evaluate(_with_channels(images, 4 - channels), resize)
            except (RuntimeError, ValueError, IndexError, AssertionError):
                raise error from None
        if channels == 3 and isinstance(logits, Tensor) and logits.shape[:1] == (3 * len(images),):  # by view(-1, n)
            return self._evaluate(_with_channels(images, 1), resize)
        return logits

    def _likeliest_channels(self, given: int) -> int:
        size = self._config["input_size"]
        if given == 3 and isinstance(size, Sequence) and len(size) == 3 and size[0] == 1:
            return 1
        if given == 1:
            layers = (part.in_channels for part in self.model.modules() if isinstance(part, nn.Conv2d))
            return 3 if next(layers, 1) == 3 else 1
        return given

    def _evaluate(self, images: Tensor, resize: Transform) -> Tensor:
        # Normalising first makes the mean colour, with which some models pad, zero.
        mean, std = (self._per_channel(name, images)[:, None, None] for name in ("mean", "std"))
        logits: Tensor = evaluate(self.model, resize((images - mean) / std), self._like, self._is_frozen)
        return logits

    def _per_channel(self, name: str, images: Tensor) -> Tensor:
        """For grey, the average of three values, as in timm."""
        values = as_tensor(name, self._config[name], images.dtype, images.device).reshape(-1)
        return values.mean(0, keepdim=True) if images.shape[1] == 1 else values


def _with_channels(images: Tensor, channels: int) -> Tensor:
    if channels == images.shape[1]:
        return images
    if channels == 3:
        return images.repeat(1, 3, 1, 1)
    red, green, blue = images.split(1, dim=1)
    grey: Tensor = green + _RED * (red - green) + _BLUE * (blue - green)  # which leaves a grey exactly as it is
    return grey


def timm_name(model: str | os.PathLike[str]) -> str:
    """A name as it is, and a folder in a form that holds from any working directory."""
    given = os.fspath(model)
    is_path = not isinstance(model, str) or given.startswith((LOCAL, "~")) or (":" not in given and os.sep in given)
    if not is_path and not Path(given, "config.json").is_file():
        return given
    folder = storage.expanded(given.removeprefix(LOCAL)).absolute()
    if not (folder / "config.json").is_file():
        raise FileNotFoundError(f"{folder} holds no timm model. Name a folder with its config.json and its weights.")
    return f"{LOCAL}{folder}"


def _plain(name: str) -> str:
    return " ".join(name.replace("_", " ").casefold().split())


# timm takes seconds to import, so it is imported where a classifier is built, not with the renderers.


def _pretrained(name: str) -> nn.Module:
    import timm

    if ":" not in name:  # "hf-hub:" and "local-dir:" name models that timm does not list
        known = timm.list_pretrained()
        if name not in known and name not in {tagged.split(".")[0] for tagged in known}:
            raise ValueError(f"Unknown model {name!r}. The nearest in timm are: {arguments.nearest(name, known)}.")
    try:
        with torch.random.fork_rng(devices=[]):
            source = None if ":" in name else _cached_weights(name)
            return timm.create_model(name, pretrained=True, pretrained_cfg_overlay=source).requires_grad_(False)
    except Exception as error:  # the hub, its HTTP client, safetensors and timm share no base class
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0].split(". ")[0]
        cure = "Check the network connection, which the first use needs, or name a folder that holds the model."
        if name.startswith(LOCAL):
            cure = "Check that config.json names a timm architecture that fits the weights."
        raise OSError(f"Cannot load the weights of {name} ({cause}). {cure}") from error


def _cached_weights(name: str) -> dict[str, Any] | None:
    """Where timm can load a model without the hub, whose client retries for a minute when there is no network."""
    import huggingface_hub as hub
    import timm

    config = timm.get_pretrained_cfg(name)
    if config is None or not config.hf_hub_id or config.hf_hub_filename:
        return None
    if isinstance(file := hub.try_to_load_from_cache(config.hf_hub_id, "model.safetensors"), str):
        return {"file": file, "custom_load": False}
    with contextlib.suppress(hub.errors.HfHubHTTPError):  # any answer will do; silence raises at once
        hub.get_hf_file_metadata(hub.hf_hub_url(config.hf_hub_id, "model.safetensors"))
    return None


def _data_config(model: nn.Module) -> dict[str, Any]:
    if not hasattr(model, "pretrained_cfg"):
        untouched = {"input_size": None, "crop_pct": 1.0, "crop_mode": "center", "interpolation": "bilinear"}
        return untouched | {"mean": (0.0, 0.0, 0.0), "std": (1.0, 1.0, 1.0)}
    from timm.data.config import resolve_model_data_config

    return dict(resolve_model_data_config(model))


def _resizer(config: dict[str, Any]) -> Transform:
    """timm's own resize and crop, which are differentiable when given tensors."""
    if config["input_size"] is None:
        return nn.Identity()
    from timm.data.transforms_factory import create_transform

    interpolation = config["interpolation"] if config["interpolation"] in ("bilinear", "nearest") else "bicubic"
    config = config | {"interpolation": interpolation}
    steps = create_transform(**config, normalize=False)
    for step in steps.transforms:
        if hasattr(step, "fill"):
            step.fill = 0
    resize: Transform = steps
    return resize


def _labels(model: nn.Module) -> Sequence[str]:
    if not hasattr(model, "pretrained_cfg"):
        return []
    from timm.data.imagenet_info import ImageNetInfo, infer_imagenet_subset

    config: Any = model.pretrained_cfg
    if own := config.get("label_names"):
        return [str(own[key]) for key in sorted(own, key=int)] if isinstance(own, dict) else list(own)
    subset = infer_imagenet_subset(model)
    return [] if subset is None else list(ImageNetInfo(subset).label_descriptions())
