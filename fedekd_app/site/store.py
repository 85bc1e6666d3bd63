"""A site's durable state: one file a round, of which it keeps the newest and the last two accepted."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedekd_app.config.identity import first_difference
from fedekd_app.data.cache import used_by
from fedekd_app.errors import DamagedStateError, ForeignStateError
from fedekd_app.storage import tensorfile
from fedekd_app.storage.files import lock, remove_scratch, round_files, round_in, set_aside, unwritable
from fedekd_app.storage.tensorfile import Tensors

log = logging.getLogger("fedekd.site")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the folder: a straggler may still be at work when its next message arrives."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        held = lock(folder / ".lock").acquire()
    except OSError as error:
        raise unwritable(folder, error) from error
    with held, used_by(folder):
        remove_scratch(folder)
        yield


@dataclass(frozen=True)
class Store:
    folder: Path
    #: The experiment, the site and every setting that decides the result. State with another stamp is foreign.
    stamp: Mapping[str, Any]
    durable: bool = True

    def path(self, round: int) -> Path:
        return self.folder / f"round-{round}.safetensors"

    def rounds(self) -> list[int]:
        return list(round_files(self.folder))

    def load(self, round: int) -> tuple[Tensors, dict[str, Any]]:
        tensors, note = tensorfile.load(self.path(round))
        if "stamp" not in note:
            raise ForeignStateError(f"{self.path(round)} is not a site's state")
        if difference := first_difference(note["stamp"] | {"round": note["round"]}, {**self.stamp, "round": round}):
            raise ForeignStateError(f"{self.path(round)} is not this experiment's state: {difference}")
        return tensors, note

    def answered(self, round: int, request: str) -> tuple[Tensors, dict[str, Any]] | None:
        """The state that an earlier answer to this very request left, if there is one."""
        if not self.path(round).exists():
            return None
        try:
            tensors, note = self.load(round)
        except DamagedStateError as error:
            log.warning("%s; doing round %d again from the state before it", error, round)
            return None
        return (tensors, note) if note["request"] == request else None

    def save(self, round: int, tensors: Tensors, note: Mapping[str, Any], *, accepted: int) -> None:
        if (path := self.path(round)).exists() and round_in(path) != round:
            log.warning("%s is not round %d's state; it is kept as %s", path, round, set_aside(path).name)
        tensorfile.save(path, tensors, {**note, "stamp": self.stamp, "round": round}, durable=self.durable)
        # Only earlier rounds go: a stale message must not cost the site a later round's work.
        kept = [earlier for earlier in self.rounds() if earlier <= accepted][-2:]
        for earlier in self.rounds():
            if earlier < round and earlier not in kept and round_in(self.path(earlier)) == earlier:
                self.path(earlier).unlink()
