"""The closed list of what leaves a site. Every reply is made here, and nowhere else."""

import hashlib
import json
import logging
import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict

from fedekd_app.errors import FedeKDError, StateError

WIRE_VERSION = 1
ARRAYS, METRICS, SITE, CONFIG = "arrays", "metrics", "site", "config"

ALLOWED_METRICS = frozenset({
    "num-examples", "num-validation", "num-test", "num-moved", "num-nodes", "threads",
    "train-loss", "proxy-loss", "gate-mean", "gate-low", "gate-high", "val-score", "val-local-score",
    "seconds", "cpu-seconds", "twin-seconds",
    "score", "local-score", "private-score", "delta-low", "delta-high",
    "balanced-accuracy", "local-balanced-accuracy", "auroc", "local-auroc", "mae", "local-mae",
    "blend-private", "blend-proxy", "blend-twin",
})  # fmt: skip
ALLOWED_WORDS = {"precision": ("float32", "bfloat16"), "device": ("cpu", "cuda")}

#: All that the server learns of a failure. The cause stays in the site's own log.
REFUSALS = {
    "error": "hit an unexpected error",
    "settings": "cannot work with these settings",
    "data": "cannot use its data",
    "model": "cannot build or run its model",
    "device": "lacks the device that was asked for",
    "memory": "ran out of memory: lower runtime.workers, runtime.sites-per-gpu or the batch size",
    "diverged": "reached a loss that is not finite",
    "state-unwritable": "cannot write to its state folder",
    "state-missing": "has lost its state for this experiment",
    "state-foreign": "holds state from another experiment, or from other data or settings",
    "state-damaged": "has a damaged checkpoint: --resume --rewind goes back to the round before",
    "outsider": "is not one of this experiment's sites",
}
REFUSAL = re.compile(r"fedekd:([a-z-]+):([\w.-]{0,64})")
_CLIENT_APP_RAISED = 2  # Flower's error code

log = logging.getLogger("fedekd.site")


@dataclass(frozen=True)
class Answer:
    metrics: dict[str, float] = field(default_factory=dict)
    #: The shared model's weights as NumPy arrays: the keys and shapes that the server sent, or none.
    weights: dict[str, Any] = field(default_factory=dict)
    words: dict[str, str] = field(default_factory=dict)
    #: Only from a site that opts in.
    class_counts: list[int] | None = None


@dataclass
class Outbox:
    """One message's way out. The handler fills in `name` and `home` as soon as it knows them."""

    request: Message
    name: str = ""
    home: Path | None = None
    #: Whether the site's log also goes to the console, which in a simulation is the server's.
    console: bool = False

    def reply(self, work: Callable[[], Answer]) -> Message:
        """Do the work and pack its answer. Flower would forward an exception's text, so none escapes."""
        try:
            content = self._pack(work())
            self._record(content)
            return Message(content, reply_to=self.request)
        except (Exception, SystemExit) as error:
            code = _code(error)
            with self.logging():
                expected = isinstance(error, FedeKDError)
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
                handlers.append(
                    logging.FileHandler(self.home / "site.log", encoding="utf-8", errors="backslashreplace")
                )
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

    def _pack(self, answer: Answer) -> RecordDict:
        unlisted = [name for name in answer.metrics if name not in ALLOWED_METRICS]
        unlisted += [name for name, word in answer.words.items() if word not in ALLOWED_WORDS.get(name, ())]
        if unlisted:
            raise FedeKDError(f"{unlisted} may not leave a site")
        if not all(isinstance(value, int | float) and math.isfinite(value) for value in answer.metrics.values()):
            raise FedeKDError(f"a metric must be one finite number: {answer.metrics}")
        metrics, site = MetricRecord({**answer.metrics}), ConfigRecord({"name": self.name, **answer.words})
        if answer.class_counts is not None:
            metrics["class-counts"] = answer.class_counts
        content = RecordDict({METRICS: metrics, SITE: site})
        if answer.weights:
            sent = self.request.content.array_records[ARRAYS]
            counters = json.loads(str(self.request.content.config_records[CONFIG]["fedekd-counters"]))
            if answer.weights.keys() != {*sent, *counters} or any(
                answer.weights[k].shape != tuple(sent[k].shape) for k in sent
            ):
                raise FedeKDError("only weights with the keys and shapes that the server sent may leave a site")
            content[ARRAYS] = ArrayRecord({key: Array(answer.weights[key]) for key in sent})
            site["counters"] = json.dumps({key: answer.weights[key].astype(int).tolist() for key in counters})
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
        try:
            with (self.home / "ledger.jsonl").open("a", encoding="utf-8") as ledger:
                ledger.write(json.dumps(about | entry) + "\n")
        except OSError as error:
            raise StateError(f"cannot write the ledger in {self.home}: {error.strerror}") from error


def _code(error: BaseException) -> str:
    if isinstance(error, FedeKDError):
        return error.code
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
