"""What the server sends, and how it reads what comes back without trusting it."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Annotated, Any

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, Message
from pydantic import Field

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
)
from fedekd_app.federation.internals import APP_FAILED
from fedekd_app.storage.tensorfile import Tensors

#: A query with this key asks only how many nodes a simulation has.
CENSUS = "fedekd-census"
MAX_SAMPLES = 100_000_000
MAX_WEIGHT = 1e12
_MAX_SUM = 1e100  # in float64, of squares in a column's own units
_ARRAY_HEADER_BYTES = 1024
_LONGEST_OFFER = 400


class Request(Section):
    """Our part of a message's config, where each key has the prefix `fedekd-`."""

    version: int = WIRE_VERSION
    #: It names a folder at each site.
    experiment: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,79}$")]
    #: The settings, as JSON.
    plan: str
    #: Where simulated sites keep their files, as JSON. A deployed site ignores it.
    simulation: str = "{}"
    #: By site, as JSON: the last round whose reply the server counted.
    accepted: str = "{}"
    #: By site, as JSON: the precision that it began the experiment in.
    precisions: str = "{}"
    #: The fingerprint of the encoder that every site must hold.
    encoder: str = ""
    round: int = 0
    mean_samples: float = 0.0
    #: Integer buffers as JSON. They stay out of the arrays, which Flower's wrappers clip and add noise to.
    buffers: str = "{}"
    #: In the second exchange of a secure sum: each site's offer, as JSON.
    cohort: str = ""

    def config(self) -> dict[str, Any]:
        """Empty text is left out, since Flower's mods fail to count its bytes."""
        return {f"fedekd-{key}": value for key, value in self.model_dump().items() if value != ""}

    @classmethod
    def of(cls, message: Message) -> "Request":
        config: Mapping[str, Any] = message.content.config_records.get(CONFIG, {})
        if config.get("fedekd-version") != WIRE_VERSION:
            raise SettingsError("this message is not from a FedeKD strategy of the same release")
        return validate(
            cls, {key.removeprefix("fedekd-"): value for key, value in config.items() if key.startswith("fedekd-")}
        )

    def accepted_from(self, site: str) -> int:
        return int(json.loads(self.accepted).get(site, 0))

    def precision_at(self, site: str) -> str | None:
        precision = json.loads(self.precisions).get(site)
        return precision if precision in ALLOWED_WORDS["precision"] else None

    def weights(self, message: Message) -> Tensors:
        buffers = {key: torch.tensor(value) for key, value in json.loads(self.buffers).items()}
        return to_tensors(message.content.array_records.get(ARRAYS, ArrayRecord())) | buffers


def to_tensors(record: ArrayRecord) -> Tensors:
    return {key: torch.from_numpy(array.numpy()) for key, array in record.items()}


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


def read_metrics(reply: Message, name: str | None = None, *, counted: bool = True) -> dict[str, Any]:
    """The reply's metrics that are on the closed list; a Flower mod may have added others."""
    if reply.has_error():
        raise BadReplyError(refusal_in(reply).text)
    if METRICS not in reply.content.metric_records or SITE not in reply.content.config_records:
        raise BadReplyError("sent a reply that is not FedeKD's")
    if name and reply.content.config_records[SITE].get("name") != name:
        raise BadReplyError("replied under another site's name")
    record = reply.content.metric_records[METRICS]
    listed = ALLOWED_METRICS.union(islice(filter(OWN_METRIC.fullmatch, record), 4 * MOST_OWN_METRICS))
    metrics = {key: value for key, value in record.items() if key in listed}
    if not all(isinstance(value, int | float) and math.isfinite(value) for value in metrics.values()):
        raise BadReplyError("sent a figure that is not a finite number")
    count = metrics.get("num-examples", None if counted else 1)
    if not (isinstance(count, int) and 0 < count <= MAX_SAMPLES):
        raise BadReplyError(f"reported {count} training samples")
    return metrics


def read_weights(reply: Message, like: Tensors, buffers: Tensors) -> tuple[Tensors, Tensors]:
    arrays: Mapping[str, Array] = reply.content.array_records.get(ARRAYS, {})
    if set(arrays) != set(like):
        raise BadReplyError("sent weights under the wrong keys")
    if any(len(arrays[key].data) > tensor.numel() * 8 + _ARRAY_HEADER_BYTES for key, tensor in like.items()):
        raise BadReplyError("sent far more bytes than the weights take")
    try:
        weights = {key: torch.from_numpy(arrays[key].numpy()) for key in like}
        reported = json.loads(str(reply.content.config_records[SITE].get("buffers", "{}")))
        counted = {key: torch.tensor(reported[key], dtype=tensor.dtype) for key, tensor in buffers.items()}
    except Exception:  # whatever the decoders raise on these bytes
        raise BadReplyError("sent weights that cannot be decoded") from None
    if [t.shape for t in (weights | counted).values()] != [t.shape for t in (like | buffers).values()]:
        raise BadReplyError("sent weights of the wrong shape")
    limits = {key: _MAX_SUM if tensor.dtype == torch.float64 else MAX_WEIGHT for key, tensor in like.items()}
    if not all(t.is_floating_point() and bool((t.double().abs() <= limits[key]).all()) for key, t in weights.items()):
        raise BadReplyError("sent weights that are not finite numbers of a plausible size")
    return {key: weights[key].to(tensor.dtype) for key, tensor in like.items()}, counted


def read_offer(reply: Message, buffers: Tensors) -> tuple[str, Tensors]:
    offer = reply.content.config_records[SITE].get("offer")
    if not (isinstance(offer, str) and 0 < len(offer) <= _LONGEST_OFFER):
        raise BadReplyError("sent no key for the secure sum")
    return offer, read_weights(reply, {}, buffers)[1]


def read_masked(reply: Message, length: int) -> np.ndarray:
    with suppress(Exception):  # whatever the decoder raises on these bytes
        array = reply.content.array_records[ARRAYS][MASKED]
        if len(array.data) <= 8 * length + _ARRAY_HEADER_BYTES:
            words = array.numpy()
            if words.dtype == np.uint64 and words.shape == (length,):
                return words
    raise BadReplyError("sent no masked update of the right length")
