"""Every reply is made here, and nowhere else, from the closed list in `vocabulary.py`."""

import errno
import hashlib
import json
import logging
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict

from fedekd_app.errors import FedeKDError, StateError
from fedekd_app.federation.vocabulary import ALLOWED_METRICS, ALLOWED_WORDS, ARRAYS, CONFIG, METRICS, SITE
from fedekd_app.files import append_line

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
    #: The shared model's weights as NumPy arrays: the keys and shapes that the server sent, or none.
    weights: dict[str, Any] = field(default_factory=dict)
    words: dict[str, str] = field(default_factory=dict)
    #: Only from a site that opts in.
    class_counts: list[int] | None = None
    #: The fingerprint of its encoder, which is the coordinator's own.
    encoder: str = ""


@dataclass
class Outbox:
    """One message's way out. The handler fills in `name` and `home` as soon as it knows them."""

    request: Message
    name: str = ""
    home: Path | None = None
    #: Whether the site's log also goes to the console, which in a simulation is the server's.
    console: bool = False

    def reply(self, work: Callable[[], Reply]) -> Message:
        """Do the work and pack its answer. Flower would forward an exception's text, so none escapes."""
        try:
            content = self._pack(work())
            self._record(content)
            return Message(content, reply_to=self.request)
        except (Exception, SystemExit) as error:
            code = _code(error)
            with self.logging():
                expected = isinstance(error, FedeKDError) or code == StateError.code
                if str(error) or not expected:
                    log.error("%s", error if expected else f"{type(error).__name__}: {error}", exc_info=not expected)
            reason = f"fedekd:{code}:{self.name}"
            with suppress(StateError):  # the refusal may be about this very folder
                self._append({"fields": ["refusal"], "bytes": len(reason), "refusal": reason})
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
        unlisted = [name for name in answer.metrics if name not in ALLOWED_METRICS]
        unlisted += [name for name, word in answer.words.items() if word not in ALLOWED_WORDS.get(name, ())]
        if unlisted:
            raise FedeKDError(f"{unlisted} may not leave a site")
        if not all(isinstance(value, int | float) and math.isfinite(value) for value in answer.metrics.values()):
            raise FedeKDError(f"a metric must be one finite number: {answer.metrics}")
        metrics, site = MetricRecord({**answer.metrics}), ConfigRecord({"name": self.name, **answer.words})
        if answer.class_counts is not None:
            metrics["class-counts"] = answer.class_counts
        if answer.encoder:
            if answer.encoder != self.request.content.config_records[CONFIG]["fedekd-encoder"]:
                raise FedeKDError("only the fingerprint that the server sent may leave a site")
            site["encoder"] = answer.encoder
        content = RecordDict({METRICS: metrics, SITE: site})
        if answer.weights:
            sent = self.request.content.array_records[ARRAYS]
            buffers = json.loads(str(self.request.content.config_records[CONFIG]["fedekd-buffers"]))
            shapes = {key: tuple(array.shape) for key, array in sent.items()}
            shapes |= {key: np.shape(value) for key, value in buffers.items()}
            if answer.weights.keys() != shapes.keys() or any(
                answer.weights[key].shape != shape for key, shape in shapes.items()
            ):
                raise FedeKDError("only weights with the keys and shapes that the server sent may leave a site")
            content[ARRAYS] = ArrayRecord({key: Array(answer.weights[key]) for key in sent})
            site["buffers"] = json.dumps({key: answer.weights[key].astype(int).tolist() for key in buffers})
        return content

    def _record(self, content: RecordDict) -> None:
        values = {**content.metric_records[METRICS], **content.config_records[SITE]}
        arrays = content.array_records.get(ARRAYS, ArrayRecord())
        self._append(
            {"fields": [*values, *arrays], "bytes": size_of(content), "sha256": hash_of(content), "values": values}
        )

    def _append(self, entry: dict[str, Any]) -> None:
        """Nothing is sent that the ledger does not hold first."""
        if self.home is None:
            return
        config = self.request.content.config_records.get(CONFIG, ConfigRecord())
        when = datetime.now(UTC).isoformat(timespec="seconds")
        about = {
            "format_version": 1,
            "time": when,
            "type": self.request.metadata.message_type,
            "round": config.get("fedekd-round", 0),
        }
        append_line(self.home / "ledger.jsonl", json.dumps(about | entry))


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
    values = {**content.metric_records[METRICS], **content.config_records[SITE]}
    hasher = hashlib.sha256(json.dumps(values, sort_keys=True).encode())
    for array in content.array_records.get(ARRAYS, ArrayRecord()).values():
        hasher.update(array.data)
    return hasher.hexdigest()
