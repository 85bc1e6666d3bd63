"""An experiment's encoder on this machine: fetched and checked once, then kept in the cache with its features."""

import inspect
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, TypedDict, cast

import numpy as np
import torch

from fedekd_app.config.identity import digest
from fedekd_app.config.settings import Settings
from fedekd_app.config.site import Site
from fedekd_app.data.cache import cached, stamps
from fedekd_app.data.features import features_of
from fedekd_app.errors import ModelError, OtherEncoderError
from fedekd_app.inference.prepacking import prepack
from fedekd_app.models import encoders, hub
from fedekd_app.models.encoder_head import EncoderHead
from fedekd_app.references import resolve
from fedekd_app.storage import tensorfile
from fedekd_app.storage.files import read_versioned, write_json
from fedekd_app.storage.records import EncoderEntry, Tree
from fedekd_app.training.engine import Engine
from fedekd_app.training.images import to_inputs

WEIGHTS = "encoder.safetensors"
_CARD, _FORMAT_VERSION = "encoder.json", 1
_PIXELS_AT_ONCE = 4 * 224 * 224  # on one CPU thread, whose cache should hold the activations


class _Record(TypedDict):
    #: The fields of its `Card`.
    card: Tree
    code: object


@dataclass(frozen=True)
class LocalEncoder:
    #: Its entry in the cache.
    folder: Path
    cache: Path
    code_dir: Path | None
    _placed: dict[tuple[Engine, bool], encoders.Frozen] = field(default_factory=dict, compare=False)

    @classmethod
    def of(cls, settings: Settings, cache_dir: Path, weights: Path | None = None) -> "LocalEncoder | None":
        """`weights` are a site's own copy. What was once fetched is used from then on, with no network."""
        name, image, code_dir = settings.model.encoder, settings.task.image, settings.code_dir
        if not (name and image):
            return None
        weights = weights or settings.model.encoder_weights
        version = settings.model.encoder_version
        fetch = cache(partial(encoders.fetch, name, image, weights, code_dir, version))
        content: list[Any] = stamps(hub.local_files(weights)) if weights else []
        if encoders.is_own(name):  # its weights may come from anywhere, and its code may change while they stay
            code = getattr(inspect.getmodule(resolve(name, code_dir)), "__file__", None)
            content = [fetch()[0].fingerprint, code and Path(code).read_bytes().hex()]

        def fill(entry: Path) -> None:
            card, tensors = fetch()
            tensorfile.save(entry / WEIGHTS, tensors, asdict(card))
            code = digest(content) if encoders.is_own(name) else ""
            write_json(entry / _CARD, {"format_version": _FORMAT_VERSION, "card": asdict(card), "code": code})

        places = [weights and str(weights.resolve()), encoders.is_own(name) and str(code_dir)]
        source = [
            "encoder",
            name,
            image,
            *places,
            *([version] if version in (2, 3) else []),
        ]  # 0.2's entries have version 1
        return cls(cached(cache_dir, source, content, fill), cache_dir, code_dir)

    @cached_property
    def _record(self) -> _Record:
        return cast(_Record, read_versioned(self.folder / _CARD, _FORMAT_VERSION))

    @property
    def card(self) -> encoders.Card:
        return encoders.Card(**self._record["card"])

    @property
    def description(self) -> EncoderEntry:
        return {"name": self.card.name, "fingerprint": self.card.fingerprint, "features": self.card.width}

    def copy_into(self, folder: Path) -> None:
        tensors, card = tensorfile.load(self.folder / WEIGHTS)
        tensorfile.save(folder / WEIGHTS, tensors, _without_paths(card), durable=True)

    def head(self, engine: Engine, weight: torch.Tensor, bias: torch.Tensor) -> EncoderHead:
        tensors, card = tensorfile.load(self.folder / WEIGHTS)
        return EncoderHead(self._on(engine), encoders.Card(**_without_paths(card)), tensors, weight, bias)

    def require(self, fingerprint: str) -> None:
        if self.card.fingerprint != fingerprint:
            raise OtherEncoderError(
                f"this site's {self.card.name} has the hash {self.card.fingerprint}, and the coordinator's has "
                f"{fingerprint}: the site's encoder-weights and model.encoder-weights must be copies of one file"
            )

    def features(self, images: np.ndarray, rows: np.ndarray, engine: Engine, threads: int = 1) -> np.ndarray:
        """Each of `threads` runs its own few images, which is quicker than sharing each layer among them."""
        card = self.card
        on_cpu = engine.device.type == "cpu"
        batch = max(1, _PIXELS_AT_ONCE * (1 if on_cpu else 16) // math.prod(card.size))

        def encode(some: np.ndarray) -> np.ndarray:
            frozen = engine.frozen(self._on(engine, packed=not encoders.is_own(card.name)))
            with ThreadPoolExecutor(threads if on_cpu else 1) as pool:
                parts = pool.map(
                    lambda part: frozen(to_inputs(part.to(engine.device))), torch.tensor(some).split(batch)
                )
                features = torch.cat(list(parts)).cpu()
            if not features.isfinite().all():
                raise ModelError(f"the encoder {card.name!r} gives features that are not finite")
            return features.numpy()

        key = digest([_FORMAT_VERSION, card.fingerprint, self._record["code"], engine.precision])
        return features_of(images, rows, card.width, self.cache / "features" / f"{key}.sqlite", encode)

    def _on(self, engine: Engine, *, packed: bool = False) -> encoders.Frozen:
        if (engine, packed) not in self._placed:
            encoder = encoders.build(*read_encoder(self.folder, self.card.fingerprint), self.code_dir)
            engine.place(encoder, channels_last=not encoders.is_own(self.card.name))
            if packed:
                prepack(encoder, engine)
            self._placed[engine, packed] = encoder
        return self._placed[engine, packed]


def encode_ahead(settings: Settings, cache_dir: Path, threads: int) -> None:
    """Check every simulated site's encoder, and then fill the cache with the features of its images."""
    from fedekd_app.data.questions import collected_warnings
    from fedekd_app.datasets.selection import select

    encoder, engine = LocalEncoder.of(settings, cache_dir), Engine.resolve(settings.runtime, images=True)
    assert encoder
    for name, site in settings.sites.items():
        try:
            if site.encoder_weights and (own := LocalEncoder.of(settings, cache_dir, site.encoder_weights)):
                own.require(encoder.card.fingerprint)
        except ModelError as error:
            raise type(error)(f"site {name}: {error}") from None
    for name in settings.site_names:
        with collected_warnings():  # they have been shown
            selections = select(settings, name, settings.sites.get(name, Site()), cache_dir)[0]
        for pool, rows, _ in selections.values():
            encoder.features(pool.inputs, rows, engine, threads)


def read_encoder(folder: Path, fingerprint: str) -> tuple[encoders.Card, tensorfile.Tensors]:
    tensors, card = tensorfile.load(folder / WEIGHTS)
    if card.get("fingerprint") != fingerprint:
        raise ModelError(f"{folder / WEIGHTS} is not the encoder that belongs there")
    return encoders.Card(**card), tensors


def _without_paths(config: Any) -> Any:
    """transformers notes, in a config.json that it saves, the folder that the model had been loaded from."""
    if not isinstance(config, dict):
        return config
    return {key: _without_paths(value) for key, value in config.items() if key != "_name_or_path"}
