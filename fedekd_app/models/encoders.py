"""Frozen pretrained encoders: from timm, from Hugging Face, or a user's own."""

import hashlib
import inspect
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedekd_app.errors import ModelError
from fedekd_app.models import hub
from fedekd_app.models.build import seeded, timm_sizing
from fedekd_app.references import resolve
from fedekd_app.tensorfile import Tensors

Shape = tuple[int, ...]
_SMALLEST_SIDE = 64  # below it a pretrained network sees next to nothing, so images are enlarged to its own size
_PROBE_TOLERANCE = 0.02  # of features whose mean square is 1


@dataclass(frozen=True)
class Card:
    """All that rebuilds an encoder from its weights."""

    name: str
    #: The task's images, and the height and width at which the network sees them.
    image: Shape
    size: Shape
    #: Of pixels from 0 to 1. A user's own encoder gets the inputs that any other model does.
    mean: tuple[float, ...] = (0.5,)
    deviation: tuple[float, ...] = (0.25,)
    #: A Hugging Face model's config.json.
    config: dict[str, Any] | None = None
    #: A hash of the weights and of all that decides the network's inputs.
    fingerprint: str = ""
    #: The features of a fixed made-up image.
    probe: tuple[float, ...] = ()

    @property
    def width(self) -> int:
        return len(self.probe)


class Frozen(nn.Module):
    """A model's usual inputs to features, each row scaled to a mean square of 1."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, network: nn.Module, card: Card) -> None:
        super().__init__()
        self.network, self.size = network, tuple(card.size)
        self.layout = torch.contiguous_format if is_own(card.name) else torch.channels_last
        self.register_buffer("mean", torch.tensor(card.mean).reshape(-1, 1, 1))
        self.register_buffer("deviation", torch.tensor(card.deviation).reshape(-1, 1, 1))
        self.requires_grad_(False).eval()

    def forward(self, inputs: Tensor) -> Tensor:
        pixels = inputs * 0.25 + 0.5
        if tuple(pixels.shape[2:]) != self.size:
            pixels = functional.interpolate(pixels, self.size, mode="bilinear")
        # Three means make a grey image three channels.
        maps = self.network(((pixels - self.mean) / self.deviation).clone(memory_format=self.layout)).float()
        features = maps.mean((2, 3)) if maps.dim() == 4 else maps.flatten(1)
        return functional.normalize(features) * math.sqrt(features.shape[1])


class Encoded(nn.Module):
    """A predictor on what a site with an encoder trains on: the features, and then the pixels."""

    def __init__(self, encoder: Frozen, predictor: nn.Module) -> None:
        super().__init__()
        self.encoder, self.predictor = encoder, predictor

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self.predictor(torch.cat([self.encoder(inputs), inputs.flatten(1)], 1))
        return outputs


def is_own(name: str) -> bool:
    return not name.startswith(("timm/", "hf/"))


def own_image(name: str, weights: Path | None) -> Shape:
    """The images that an encoder was trained on."""
    if is_own(name):
        raise ModelError(f"task.image: give the [channels, height, width] that {name!r} takes")
    return (3, *_published(name, (), weights).size)


def fetch(name: str, image: Shape, weights: Path | None, folder: Path | None) -> tuple[Card, Tensors]:
    """An encoder that is known to work on these images, from its hub or from local `weights`."""
    if is_own(name):
        card = Card(name, image, image[1:])
        tensors = hub.read_weights(name, weights) if weights else _own(card, folder).state_dict()
    else:
        card = _published(name, image, weights)
        card = replace(card, size=image[1:]) if min(image[1:]) >= _SMALLEST_SIDE else card
        tensors = hub.read_weights(_repository(name), weights)
    hasher = hashlib.sha256(json.dumps([name, card.image, card.size, card.mean, card.deviation]).encode())
    for key in sorted(tensors):
        hasher.update(key.encode())
        hasher.update(tensors[key].contiguous().flatten().view(torch.uint8).numpy().data)
    probe = _probe(build(card, tensors, folder, source=weights), card)
    if not probe.isfinite().all():
        raise ModelError(f"the encoder {name!r} gives features that are not finite: its weights may be damaged")
    return replace(card, fingerprint=hasher.hexdigest()[:32], probe=tuple(probe.tolist())), tensors


def build(card: Card, tensors: Mapping[str, Tensor], folder: Path | None, *, source: Path | None = None) -> Frozen:
    try:
        with seeded(0):
            if is_own(card.name):
                network = _own(card, folder)
                network.load_state_dict(tensors)
            else:
                network = (_timm if card.name.startswith("timm/") else _HuggingFace)(card, dict(tensors))
    except ModelError:
        raise
    except Exception as error:  # each library has its own kinds
        cause = " ".join(str(error).split())[:300]
        raise ModelError(f"cannot build the encoder {card.name!r} from {source or 'its weights'}: {cause}") from error
    encoder = Frozen(network, card)
    if card.probe and not torch.allclose(_probe(encoder, card), torch.tensor(card.probe), atol=_PROBE_TOLERANCE):
        raise ModelError(f"the encoder {card.name!r} no longer gives the features that it gave: its code has changed")
    return encoder


def _probe(encoder: Frozen, card: Card) -> Tensor:
    inputs = torch.arange(math.prod(card.image), dtype=torch.float64).sin().float().reshape(1, *card.image)
    try:
        features: Tensor = encoder(inputs)[0]
    except Exception as error:
        raise ModelError(f"the encoder {card.name!r} fails on images of {list(card.image)}: {error}") from error
    return features


def _own(card: Card, folder: Path | None) -> nn.Module:
    factory = resolve(card.name, folder)
    try:
        with seeded(0):
            network = factory(tuple(card.image))
    except Exception as error:
        raise ModelError(f"building {card.name!r} raised {type(error).__name__}: {error}") from error
    if not isinstance(network, nn.Module):
        raise ModelError(f"{card.name!r} returned {type(network).__name__}, not a torch.nn.Module")
    return network


def _repository(name: str) -> str:
    return name.removeprefix("hf/") if name.startswith("hf/") else _timm_config(name).hf_hub_id or name


def _timm_config(name: str) -> Any:
    timm = hub.library("timm", name)
    try:
        config = timm.models.get_pretrained_cfg(name.removeprefix("timm/"))
    except RuntimeError:  # a known architecture with an unknown tag
        config = None
    if config is None:
        raise ModelError(f"model.encoder: timm {timm.__version__} has no model {name.removeprefix('timm/')!r}")
    return config


def _published(name: str, image: Shape, weights: Path | None) -> Card:
    if name.startswith("timm/"):
        config = _timm_config(name)
        return Card(name, image, config.input_size[1:], config.mean, config.std)
    config, processor = (
        hub.read_json(_repository(name), file, weights) for file in ("config.json", "preprocessor_config.json")
    )
    size = processor.get("crop_size") or processor.get("size")
    if not (size and processor.get("image_mean") and processor.get("image_std")):
        raise ModelError(f"{name}'s preprocessor_config.json gives no image size, mean and deviation")
    sides = size if isinstance(size, dict) else {"shortest_edge": size}
    height, width = (sides.get(side) or sides["shortest_edge"] for side in ("height", "width"))
    return Card(name, image, (height, width), tuple(processor["image_mean"]), tuple(processor["image_std"]), config)


def _timm(card: Card, tensors: Tensors) -> nn.Module:
    """timm's own loader renames old keys, and resizes a transformer's position embeddings."""
    timm, name = hub.library("timm", card.name), card.name.removeprefix("timm/")
    sizing = timm_sizing(name, (len(card.mean), *card.size))
    classifiers = _timm_config(card.name).classifier or ()
    heads = tuple(f"{head}." for head in ([classifiers] if isinstance(classifiers, str) else classifiers))
    # If it has to drop a classifier itself, it passes over any other weights that are missing too.
    headless = {"state_dict": {k: v for k, v in tensors.items() if not k.startswith(heads)}, "num_classes": 0}
    network: nn.Module = timm.create_model(
        name, pretrained=True, pretrained_cfg_overlay=headless | {"label_offset": 0}, num_classes=0, **sizing
    )
    return network


class _HuggingFace(nn.Module):
    """The pooled output, or the class token where the weights have no pooler."""

    def __init__(self, card: Card, tensors: Tensors) -> None:
        super().__init__()
        transformers = hub.library("transformers", card.name)
        transformers.logging.set_verbosity_error()  # it would list the classifier's weights, which go unused
        transformers.logging.disable_progress_bar()
        config = transformers.AutoConfig.for_model(**card.config or {})
        model, loading = transformers.MODEL_MAPPING[type(config)].from_pretrained(
            None, config=config, state_dict=tensors, dtype=torch.float32, output_loading_info=True
        )
        missing = sorted(loading["missing_keys"])
        if lacking := [key for key in missing if "pooler" not in key]:
            raise ValueError(f"{len(lacking)} weights are missing, such as {lacking[0]}")
        self.model, self.pooled = getattr(model, "vision_model", model), not missing
        resizable = "interpolate_pos_encoding" in inspect.signature(self.model.forward).parameters
        self.options = {"interpolate_pos_encoding": True} if resizable else {}

    def forward(self, pixels: Tensor) -> Tensor:
        outputs = self.model(pixel_values=pixels, **self.options)
        pooled = outputs.get("pooler_output") if self.pooled else None
        features: Tensor = outputs.last_hidden_state[:, 0] if pooled is None else pooled
        return features
