"""Every reply is made here, and nowhere else, from the closed list in `allowlist.py`."""

import errno
import hashlib
import json
import logging
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import cast

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, MessageType, MetricRecord, RecordDict
from pydantic import JsonValue

from fedekd_app.errors import FedeKDError, StateError, Terminated
from fedekd_app.federation.allowlist import (
    ALLOWED_METRICS,
    ALLOWED_WORDS,
    ARRAYS,
    CONFIG,
    GROUP_SUMS,
    HARMLESS_METRICS,
    MASKED,
    METRICS,
    OWN_METRIC,
    SITE,
)
from fedekd_app.site.governance.ledger import NAME as LEDGER
from fedekd_app.site.governance.ledger import Ledger
from fedekd_app.storage.files import append_line
from fedekd_app.storage.records import Entry, Occasion

_CLIENT_APP_RAISED = 2  # Flower's error code
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)

log = logging.getLogger("fedekd.site")


class _LogFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:  # noqa: N802 (logging's name)
        """One line in place of a traceback. In a simulation it reaches the server, so it names no path."""
        print("warning: a site cannot add to its site.log", file=sys.stderr)


@dataclass(frozen=True)
class Reply:
    metrics: dict[str, float] = field(default_factory=dict)
    #: The update, as NumPy arrays, and arrays of the keys, shapes and kinds that the site's own method declares for it.
    weights: dict[str, np.ndarray] = field(default_factory=dict)
    like: dict[str, np.ndarray] = field(default_factory=dict)
    words: dict[str, str] = field(default_factory=dict)
    #: Only from a site that opts in.
    class_counts: list[int] | None = None
    #: At the close: its sums by the task's groups, which in a secure sum are masked words.
    group_sums: list[int] | list[float] | None = None
    #: The fingerprint of its encoder, which is the coordinator's own.
    encoder: str = ""
    #: In a secure sum: a signed key, with no weights but integer buffers. Masked words go with the next sum's key.
    offer: str = ""
    masked: np.ndarray | None = None
    #: What it takes of the privacy budget, in μ², and for which round of which experiment.
    cost: float = 0.0
    pays_for: str = ""


@dataclass
class Outbox:
    """One message's way out. The handler fills in each field as soon as it knows it."""

    request: Message
    name: str = ""
    home: Path | None = None
    #: Whether the site's log also goes to the console, which in a simulation is the server's.
    console: bool = False
    #: A deployed site's one ledger, of which `home` gets its own lines. Otherwise the ledger is in `home`.
    ledger: Ledger | None = None
    #: For the ledger: what every line says, and the plan's terms, which a handshake's and a refusal's do.
    about: Occasion = field(default_factory=Occasion)
    terms: Mapping[str, JsonValue] = field(default_factory=dict)
    #: Whether no count or score may leave: ε would have to cover it, or it would show which site stays out.
    withholds: bool = False
    #: Whether the site's own code asked for metrics of its own to be sent. No plan or method can.
    sends_own_metrics: bool = False

    def reply(self, work: Callable[[], Reply]) -> Message:
        """Do the work and pack its answer. Flower would forward an exception's text, so none escapes."""
        try:
            content = self._pack(answer := work())
            self._record(answer, content)
            return Message(content, reply_to=self.request)
        except Terminated:
            raise
        except (Exception, SystemExit) as error:
            code = _code(error)
            with self.logging():
                expected = isinstance(error, FedeKDError) or code == StateError.code
                if str(error) or not expected:
                    log.error("%s", error if expected else f"{type(error).__name__}: {error}", exc_info=not expected)
            reason = f"fedekd:{code}:{self.name}"
            with suppress(FedeKDError, OSError):  # the refusal may be about this very folder
                self._append(
                    {"fields": ["refusal"], "bytes": len(reason), "refusal": reason, "terms": self.terms}, Reply()
                )
            return Message(Error(_CLIENT_APP_RAISED, reason), reply_to=self.request)

    @contextmanager
    def logging(self) -> Iterator[None]:
        handlers: list[logging.Handler] = [logging.StreamHandler()] if self.console else []
        if self.home:
            with suppress(OSError):
                self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
                handlers.append(_LogFile(self.home / "site.log", encoding="utf-8", errors="backslashreplace"))
        log.setLevel(logging.INFO)
        log.propagate = False
        log.handlers = handlers or [logging.StreamHandler()]
        for handler in log.handlers:
            handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        try:
            yield
        finally:
            log.handlers = []
            for handler in handlers:
                with suppress(OSError):
                    handler.close()

    def _pack(self, answer: Reply) -> RecordDict:
        own = set(filter(OWN_METRIC.fullmatch, answer.metrics)) if self.sends_own_metrics else set()
        unlisted = [name for name in answer.metrics if name not in ALLOWED_METRICS | own]
        unlisted += [name for name, word in answer.words.items() if word not in ALLOWED_WORDS.get(name, ())]
        if unlisted:
            raise FedeKDError(f"{unlisted} may not leave a site")
        if self.withholds:
            harmless = {name: value for name, value in answer.metrics.items() if name in HARMLESS_METRICS}
            answer = replace(answer, metrics=harmless, class_counts=None, group_sums=None)
        if not all(isinstance(value, int | float) and math.isfinite(value) for value in answer.metrics.values()):
            raise FedeKDError(f"a metric must be one finite number: {answer.metrics}")
        metrics, site = MetricRecord({**answer.metrics}), ConfigRecord({"name": self.name, **answer.words})
        if answer.class_counts is not None:
            metrics["class-counts"] = answer.class_counts
        if answer.group_sums:
            metrics[GROUP_SUMS] = answer.group_sums
        if answer.encoder:
            if answer.encoder != self.request.content.config_records[CONFIG]["fedekd-encoder"]:
                raise FedeKDError("only the fingerprint that the server sent may leave a site")
            site["encoder"] = answer.encoder
        content = RecordDict({METRICS: metrics, SITE: site})
        if answer.offer:
            site["offer"] = answer.offer
        if answer.weights:
            check_layout(answer.weights, answer.like)
            buffers = [key for key, value in answer.like.items() if value.dtype.kind != "f"]
            content[ARRAYS] = ArrayRecord(
                {key: Array(answer.weights[key]) for key in answer.like if key not in buffers}
            )
            site["buffers"] = json.dumps({key: answer.weights[key].astype(int).tolist() for key in buffers})
        if answer.masked is not None:
            content[ARRAYS] = ArrayRecord({MASKED: Array(answer.masked)})
        return content

    def _record(self, answer: Reply, content: RecordDict) -> None:
        values = {**content.metric_records[METRICS], **content.config_records[SITE]}
        arrays = content.array_records.get(ARRAYS, ArrayRecord())
        entry: Entry = {
            "fields": [*values, *arrays],
            "bytes": size_of(content),
            "sha256": hash_of(content),
            "values": values,
        }
        greeting = self.request.metadata.message_type == MessageType.QUERY
        self._append({**entry, "terms": self.terms} if greeting else entry, answer)

    def _append(self, entry: Entry, answer: Reply) -> None:
        """Nothing is sent that the ledger does not hold first."""
        if not (ledger := self.ledger or (self.home and Ledger(self.home))):
            return
        asked = self.request.content if self.request.has_content() else RecordDict()
        round = asked.config_records.get(CONFIG, ConfigRecord()).get("fedekd-round")
        about: Entry = {
            "type": self.request.metadata.message_type,
            "round": round if isinstance(round, int) else 0,
            "received": {"bytes": size_of(asked), "sha256": hash_of(asked)},
        }
        line = ledger.append(cast(Entry, {**about, **self.about, **entry}), cost=answer.cost, pays_for=answer.pays_for)
        if self.ledger and self.home:
            append_line(self.home / LEDGER, line)


def check_layout(weights: Mapping[str, np.ndarray], like: Mapping[str, np.ndarray]) -> None:
    if _layout(weights) != _layout(like):
        raise FedeKDError("only weights with the keys and shapes that the method declares may leave a site")


def _layout(arrays: Mapping[str, np.ndarray]) -> dict[str, tuple[tuple[int, ...], bool]]:
    return {key: (value.shape, value.dtype.kind == "f") for key, value in arrays.items()}


def _code(error: BaseException) -> str:
    if isinstance(error, FedeKDError):
        return error.code
    if isinstance(error, OSError) and error.errno in _NO_ROOM:
        return StateError.code
    out_of_memory = (
        isinstance(error, MemoryError) or "OutOfMemory" in type(error).__name__ or "allocate memory" in str(error)
    )
    return "memory" if out_of_memory else "error"


def size_of(content: RecordDict) -> int:
    """Flower's own count fails on an empty string, so all but the arrays are counted as text."""
    return sum(
        record.count_bytes() if isinstance(record, ArrayRecord) else len(repr(dict(record)))
        for record in content.values()
    )


def hash_of(content: RecordDict) -> str:
    records: list[Mapping[str, object]] = [*content.metric_records.values(), *content.config_records.values()]
    values = {key: value for record in records for key, value in record.items()}
    hasher = hashlib.sha256(json.dumps(values, sort_keys=True, default=repr).encode())
    for record in content.array_records.values():
        for array in record.values():
            hasher.update(array.data)
    return hasher.hexdigest()
