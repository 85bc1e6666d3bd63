"""What the server sends, and how it reads what comes back without trusting it."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Message
from pydantic import ConfigDict, Field, JsonValue, field_validator

from fedekd_app.config.loading import validate
from fedekd_app.config.sections import Section
from fedekd_app.errors import SettingsError
from fedekd_app.federation.allowlist import (
    ALLOWED_METRICS,
    ALLOWED_WORDS,
    ARRAYS,
    CONFIG,
    MASKED,
    METRICS,
    MOST_OWN_METRICS,
    OWN_METRIC,
    REFUSAL,
    REFUSALS,
    SITE,
    WIRE_VERSION,
    Scalar,
)
from fedekd_app.federation.internals import APP_FAILED
from fedekd_app.site.standing import Screening
from fedekd_app.storage.records import Figures, Tree
from fedekd_app.storage.tensorfile import Tensors

#: A query with this key asks only how many nodes a simulation has.
CENSUS = "fedekd-census"
MAX_SAMPLES = 100_000_000
MAX_WEIGHT = 1e12
_MAX_SUM = 1e100  # in float64, of squares in a column's own units
_ARRAY_HEADER_BYTES = 1024
_LONGEST_OFFER = 400
_MOST_CLASSES = 100_000

Precision = Literal["float32", "bfloat16"]
_Count = Annotated[int, Field(ge=0)]


class Places(Section):
    """Where simulated sites keep their files."""

    sites: Path
    cache: Path
    #: Where a study's cells share their twins.
    twins: Path | None = None
    #: The run's folder, where a site finds the `own-columns` that the plan leaves out.
    run: Path | None = None


class Request(Section):
    """Our part of a message's config. There each key has the prefix `fedekd-`, and a table is JSON."""

    version: int = WIRE_VERSION
    #: It names a folder at each site.
    experiment: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,79}$")]
    #: Unchecked, since only the site knows whether it takes a whole experiment's settings or a plug-in's.
    plan: Tree
    #: A deployed site ignores it.
    simulation: Places | None = None
    #: By site: the last round whose reply the server counted, and the precision that it began the experiment in.
    accepted: dict[str, int] = {}
    precisions: dict[str, Precision | None] = {}
    #: The fingerprint of the encoder that every site must hold.
    encoder: str = ""
    round: int = 0
    mean_samples: float = 0.0
    #: Integer buffers stay out of the arrays, which Flower's wrappers clip and add noise to.
    buffers: dict[str, JsonValue] = {}
    #: In the second exchange of a secure sum: each site's offer.
    cohort: dict[str, str] = {}
    #: The same, where they were made ahead, so that the sum takes one exchange.
    offers: dict[str, str] = {}
    screening: Screening = Screening()

    @field_validator(
        "plan", "simulation", "accepted", "precisions", "buffers", "cohort", "screening", "offers", mode="before"
    )
    @classmethod
    def _table(cls, given: object) -> object:
        return json.loads(given) if isinstance(given, str) else given

    def config(self) -> dict[str, Scalar]:
        """What is empty is left out, since Flower's mods fail to count the bytes of empty text."""
        given = {key: value for key, value in self.model_dump(mode="json").items() if value not in ("", {}, None)}
        if not self.screening.voters:
            del given["screening"]
        return {f"fedekd-{key}": json.dumps(one) if isinstance(one, dict) else one for key, one in given.items()}

    @classmethod
    def of(cls, message: Message) -> "Request":
        config = message.content.config_records.get(CONFIG, ConfigRecord())
        if config.get("fedekd-version") != WIRE_VERSION:
            raise SettingsError("this message is not from a FedeKD strategy of the same release")
        return validate(
            cls, {key.removeprefix("fedekd-"): value for key, value in config.items() if key.startswith("fedekd-")}
        )

    def weights(self, message: Message) -> Tensors:
        buffers = {key: torch.tensor(value) for key, value in self.buffers.items()}
        return to_tensors(message.content.array_records.get(ARRAYS, ArrayRecord())) | buffers


class Introduction(Section):
    """What a site says of itself in the handshake."""

    model_config = ConfigDict(extra="ignore")

    num_examples: _Count | None = None
    num_validation: _Count | None = None
    num_moved: _Count | None = None
    #: How many nodes its simulation has.
    num_nodes: _Count | None = None
    threads: _Count | None = None
    batch_size: _Count | None = None
    precision: Precision | None = None
    device: str | None = None
    optimizer: str | None = None
    class_counts: Annotated[list[_Count], Field(max_length=_MOST_CLASSES)] | None = None

    @property
    def size(self) -> int:
        """Under ε a deployed site gives no count, and sites weigh the same."""
        return self.num_examples or 1

    def said(self) -> dict[str, JsonValue]:
        return self.model_dump(exclude_none=True)


def to_tensors(record: ArrayRecord) -> Tensors:
    return {key: torch.from_numpy(array.numpy()) for key, array in record.items()}


def as_arrays(tensors: Tensors) -> dict[str, np.ndarray]:
    return {key: value.detach().cpu().contiguous().numpy() for key, value in tensors.items()}


def to_record(tensors: Mapping[str, torch.Tensor]) -> ArrayRecord:
    return ArrayRecord({key: Array(tensor.contiguous().numpy()) for key, tensor in tensors.items()})


class BadReplyError(Exception):
    """Completes the sentence "the site …". It never repeats text from the reply."""


@dataclass(frozen=True)
class Refusal:
    code: str | None
    name: str | None
    text: str


def refusal_in(reply: Message) -> Refusal:
    match = REFUSAL.fullmatch(reply.error.reason or "")
    if match and match[1] in REFUSALS:
        return Refusal(match[1], match[2] or None, REFUSALS[match[1]])
    if "OutOfMemory" in (reply.error.reason or ""):
        return Refusal("memory", None, REFUSALS["memory"])
    if reply.error.code in APP_FAILED:
        return Refusal(
            "error", None, "failed outside FedeKD: in loading its ClientApp, in a mod, or for want of a handler"
        )
    return Refusal(None, None, f"was lost or did not answer in time (Flower's error code {reply.error.code})")


def read_metrics(reply: Message, name: str | None = None, *, counted: bool = True) -> Figures:
    """The reply's metrics that are on the closed list; a Flower mod may have added others."""
    if reply.has_error():
        raise BadReplyError(refusal_in(reply).text)
    if METRICS not in reply.content.metric_records or SITE not in reply.content.config_records:
        raise BadReplyError("sent a reply that is not FedeKD's")
    if name and reply.content.config_records[SITE].get("name") != name:
        raise BadReplyError("replied under another site's name")
    record = reply.content.metric_records[METRICS]
    listed = ALLOWED_METRICS.union(islice(filter(OWN_METRIC.fullmatch, record), 4 * MOST_OWN_METRICS))
    given = {key: value for key, value in record.items() if key in listed}
    metrics = {key: value for key, value in given.items() if isinstance(value, int | float) and math.isfinite(value)}
    if len(metrics) < len(given):
        raise BadReplyError("sent a figure that is not a finite number")
    count = metrics.get("num-examples", None if counted else 1)
    if not (isinstance(count, int) and 0 < count <= MAX_SAMPLES):
        raise BadReplyError(f"reported {count} training samples")
    return metrics


def read_introduction(reply: Message, encoder: str, *, counted: bool) -> Introduction:
    figures, site = read_metrics(reply, counted=counted), reply.content.config_records[SITE]
    if site.get("encoder", "") != encoder:
        raise BadReplyError(REFUSALS["encoder"])
    words = {key: site[key] for key, allowed in ALLOWED_WORDS.items() if site.get(key) in allowed}
    counts = reply.content.metric_records[METRICS].get("class-counts")
    try:
        return Introduction.model_validate({**figures, **words, "class-counts": counts})
    except ValueError:
        raise BadReplyError("sent a count that is no whole number, or too many") from None


def read_weights(reply: Message, like: Tensors, buffers: Tensors) -> tuple[Tensors, Tensors]:
    arrays: Mapping[str, Array] = reply.content.array_records.get(ARRAYS, {})
    if set(arrays) != set(like):
        raise BadReplyError("sent weights under the wrong keys")
    if any(len(arrays[key].data) > tensor.numel() * 8 + _ARRAY_HEADER_BYTES for key, tensor in like.items()):
        raise BadReplyError("sent far more bytes than the weights take")
    try:
        weights = {key: torch.from_numpy(arrays[key].numpy()) for key in like}
    except Exception:  # whatever the decoders raise on these bytes
        raise BadReplyError("sent weights that cannot be decoded") from None
    if [t.shape for t in weights.values()] != [t.shape for t in like.values()]:
        raise BadReplyError("sent weights of the wrong shape")
    limits = {key: _MAX_SUM if tensor.dtype == torch.float64 else MAX_WEIGHT for key, tensor in like.items()}
    if not all(t.is_floating_point() and bool((t.double().abs() <= limits[key]).all()) for key, t in weights.items()):
        raise BadReplyError("sent weights that are not finite numbers of a plausible size")
    return {key: weights[key].to(tensor.dtype) for key, tensor in like.items()}, _read_buffers(reply, buffers)


def _read_buffers(reply: Message, like: Tensors) -> Tensors:
    try:
        reported = json.loads(str(reply.content.config_records[SITE].get("buffers", "{}")))
        buffers = {key: torch.tensor(reported[key], dtype=tensor.dtype) for key, tensor in like.items()}
    except Exception:  # whatever the decoders raise on this text
        raise BadReplyError("sent weights that cannot be decoded") from None
    if [t.shape for t in buffers.values()] != [t.shape for t in like.values()]:
        raise BadReplyError("sent weights of the wrong shape")
    return buffers


def read_offer(reply: Message, buffers: Tensors) -> tuple[str, Tensors]:
    offer = reply.content.config_records[SITE].get("offer")
    if not (isinstance(offer, str) and 0 < len(offer) <= _LONGEST_OFFER):
        raise BadReplyError("sent no key for the secure sum")
    return offer, _read_buffers(reply, buffers)


def read_masked(reply: Message, length: int) -> np.ndarray:
    with suppress(Exception):  # whatever the decoder raises on these bytes
        array = reply.content.array_records[ARRAYS][MASKED]
        if len(array.data) <= 8 * length + _ARRAY_HEADER_BYTES:
            words = array.numpy()
            if words.dtype == np.uint64 and words.shape == (length,):
                return words
    raise BadReplyError("sent no masked update of the right length")
