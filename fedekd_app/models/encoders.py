"""Frozen pretrained encoders: from timm, from Hugging Face, or a user's own."""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedekd_app.errors import ModelError
from fedekd_app.models import depths, hub, huggingface
from fedekd_app.models.build import seeded, timm_sizing
from fedekd_app.references import resolve
from fedekd_app.storage.tensorfile import Tensors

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
    #: Which of its outputs are the features. A card of release 0.2 does not say, and keeps that release's choice.
    pooling: huggingface.Pooling | None = None
    #: Whether it takes blue first.
    bgr: bool = False
    #: Whether earlier depths are asked for too, and where there are any, every depth's mean over made-up images.
    deep: bool = False
    centre: tuple[float, ...] = ()
    #: A hash of the weights and of all that decides the network's inputs and its features.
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
    centre: Tensor

    def __init__(self, network: nn.Module, card: Card) -> None:
        super().__init__()
        self.network, self.size, self.bgr = network, tuple(card.size), card.bgr
        self.layout = torch.contiguous_format if is_own(card.name) else torch.channels_last
        self.register_buffer("mean", torch.tensor(card.mean).reshape(-1, 1, 1))
        self.register_buffer("deviation", torch.tensor(card.deviation).reshape(-1, 1, 1))
        self.register_buffer("centre", torch.tensor(card.centre))
        self.requires_grad_(False).eval()

    def forward(self, inputs: Tensor) -> Tensor:
        return depths.joined(self.directions(inputs), self.centre)

    def directions(self, inputs: Tensor) -> list[Tensor]:
        pixels = inputs * 0.25 + 0.5
        if tuple(pixels.shape[2:]) != self.size:
            pixels = functional.interpolate(pixels, self.size, mode="bilinear")
        # Three means make a grey image three channels.
        pixels = (pixels - self.mean) / self.deviation
        return depths.directions(
            self.network((pixels.flip(1) if self.bgr else pixels).clone(memory_format=self.layout))
        )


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
    if name.startswith("timm/"):
        return (3, *_timm_config(name).input_size[1:])
    preprocessing = _preprocessing(name, weights)
    return (len(preprocessing.mean), *preprocessing.size)


def fetch(
    name: str, image: Shape, weights: Path | None, folder: Path | None, version: int | None = None
) -> tuple[Card, Tensors]:
    """An encoder that is known to work on these images, from its hub or from local `weights`.

    `version` is model.encoder-version.
    """
    if is_own(name):
        card = Card(name, image, image[1:])
        tensors = hub.read_weights(name, weights) if weights else _own(card, folder).state_dict()
    else:
        describe = _timm_card if name.startswith("timm/") else _card_of_version_1 if version == 1 else _hf_card
        card, tensors = describe(name, image, weights), hub.read_weights(_repository(name), weights)
        if describe is _hf_card:
            card = replace(card, pooling=_pooling(card, tensors, weights))
    card = replace(card, deep=version == 3)
    encoder = build(card, tensors, folder, source=weights)
    if card.deep:
        encoder.centre = _centre(encoder, card)
        card = replace(card, centre=tuple(encoder.centre.tolist()))
    probe = _probe(encoder, card)
    decisive: list[Any] = [name, card.image, card.size, card.mean, card.deviation]
    decisive += [card.pooling, card.bgr] if card.pooling else []
    decisive += ["several depths"] if card.centre else []
    hasher = hashlib.sha256(json.dumps(decisive).encode())
    for key in sorted(tensors):
        hasher.update(key.encode())
        hasher.update(tensors[key].contiguous().flatten().view(torch.uint8).numpy().data)
    if not probe.isfinite().all():
        raise ModelError(f"the encoder {name!r} gives features that are not finite: its weights may be damaged")
    return replace(card, fingerprint=hasher.hexdigest()[:32], probe=tuple(probe.tolist())), tensors


def build(card: Card, tensors: Mapping[str, Tensor], folder: Path | None, *, source: Path | None = None) -> Frozen:
    with _building(card, source):
        if is_own(card.name):
            network = _own(card, folder)
            network.load_state_dict(tensors)
        elif card.config is None:
            network = _timm(card, dict(tensors))
        else:
            network = huggingface.Network(card.name, card.config, dict(tensors), card.pooling, deep=card.deep)
    encoder = Frozen(network, card)
    if card.probe and not torch.allclose(_probe(encoder, card), torch.tensor(card.probe), atol=_PROBE_TOLERANCE):
        raise ModelError(f"the encoder {card.name!r} no longer gives the features that it gave: its code has changed")
    return encoder


@contextmanager
def _building(card: Card, source: Path | None) -> Iterator[None]:
    try:
        with seeded(0):
            yield
    except ModelError:
        raise
    except Exception as error:  # each library has its own kinds
        cause = " ".join(str(error).split())[:300]
        raise ModelError(f"cannot build the encoder {card.name!r} from {source or 'its weights'}: {cause}") from error


def _probe(encoder: Frozen, card: Card) -> Tensor:
    inputs = torch.arange(math.prod(card.image), dtype=torch.float64).sin().float().reshape(1, *card.image)
    try:
        features: Tensor = encoder(inputs)[0]
    except Exception as error:
        raise _failure(card, error) from error
    return features


def _centre(encoder: Frozen, card: Card) -> Tensor:
    """Empty where the encoder gives only one depth."""
    inputs = (depths.reference_images(card.image) - 0.5) / 0.25
    try:
        if len(encoder.directions(inputs[:1])) == 1:
            return torch.zeros(0)
        return torch.cat([torch.cat(encoder.directions(some), 1) for some in inputs.split(4)]).mean(0)
    except Exception as error:
        raise _failure(card, error) from error


def _failure(card: Card, error: Exception) -> ModelError:
    return ModelError(f"the encoder {card.name!r} fails on images of {list(card.image)}: {error}")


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


def _size(image: Shape, own: Shape) -> Shape:
    return image[1:] if min(image[1:]) >= _SMALLEST_SIDE else own


def _timm_card(name: str, image: Shape, _: Path | None) -> Card:
    config = _timm_config(name)
    return Card(name, image, _size(image, config.input_size[1:]), config.mean, config.std)


def _preprocessing(name: str, weights: Path | None) -> huggingface.Preprocessing:
    config = hub.read_json(_repository(name), "config.json", weights)
    folder = hub.locate(_repository(name), "preprocessor_config.json", weights).parent
    return huggingface.Preprocessing.of(name, config, folder)


def _hf_card(name: str, image: Shape, weights: Path | None) -> Card:
    config, own = hub.read_json(_repository(name), "config.json", weights), _preprocessing(name, weights)
    size = _size(image, own.size) if own.resizes else image[1:]
    return Card(name, image, size, own.mean, own.deviation, config, bgr=own.bgr)


def _pooling(card: Card, tensors: Tensors, source: Path | None) -> huggingface.Pooling:
    with _building(card, source):
        network = huggingface.Network(card.name, card.config or {}, dict(tensors), "pooled output")
    try:
        return network.find_pooling(card.name, torch.zeros(1, len(card.mean), *card.size))
    except ModelError:
        raise
    except Exception as error:
        raise _failure(card, error) from error


def _card_of_version_1(name: str, image: Shape, weights: Path | None) -> Card:
    """For a run that release 0.2 began, which heeded none of a processor's switches."""
    config, processor = (
        hub.read_json(_repository(name), file, weights) for file in ("config.json", "preprocessor_config.json")
    )
    size = processor.get("crop_size") or processor.get("size")
    if not (size and processor.get("image_mean") and processor.get("image_std")):
        raise ModelError(f"{name}'s preprocessor_config.json gives no image size, mean and deviation")
    sides = size if isinstance(size, dict) else {"shortest_edge": size}
    height, width = (sides.get(side) or sides["shortest_edge"] for side in ("height", "width"))
    mean, deviation = tuple(processor["image_mean"]), tuple(processor["image_std"])
    return Card(name, image, _size(image, (height, width)), mean, deviation, config)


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
    return depths.TimmDepths(network) if card.deep and hasattr(network, "forward_intermediates") else network
