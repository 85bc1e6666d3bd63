"""A site's durable state: one file a round, of which it keeps the newest and the last two accepted."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, JsonValue, StrictInt

from fedekd_app.config.identity import first_difference
from fedekd_app.data.cache import used_by
from fedekd_app.errors import DamagedStateError, ForeignStateError
from fedekd_app.storage import tensorfile
from fedekd_app.storage.files import lock, remove_scratch, round_files, round_in, set_aside, unwritable
from fedekd_app.storage.tensorfile import Tensors

#: Counts stay whole numbers.
_Metrics = dict[str, StrictInt | float]

log = logging.getLogger("fedekd.site")


class ArmState(BaseModel):
    """What an arm keeps beside its tensors."""

    fresh: bool = False
    #: A lone arm's metrics in each round so far.
    history: list[_Metrics] = []
    #: Whether a lone arm's fit has converged.
    converged: bool = False
    #: As in a method's `State`.
    last_turn: int | None = None
    evidence: float | None = None


class Turn(BaseModel):
    round: int
    metrics: _Metrics


class FirstTwin(BaseModel):
    """The twin of format version 1."""

    rounds: list[int] = []
    trained: int = 0
    curve: list[float | None] = []


class SiteState(BaseModel):
    """What a site keeps beside its tensors, after a round."""

    #: The rounds that it took part in.
    history: list[Turn] = []
    #: What the stored reply answers.
    request: str = ""
    #: For each fold, by role. Format version 1 has none, and `twin` in its place.
    folds: list[dict[str, ArmState]] | None = None
    twin: FirstTwin | None = None

    @property
    def is_version_1(self) -> bool:
        return self.folds is None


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
    stamp: Mapping[str, JsonValue]
    durable: bool = True

    def path(self, round: int) -> Path:
        return self.folder / f"round-{round}.safetensors"

    def rounds(self) -> list[int]:
        return list(round_files(self.folder))

    def load(self, round: int) -> tuple[Tensors, SiteState]:
        tensors, note = tensorfile.load(self.path(round))
        if "stamp" not in note:
            raise ForeignStateError(f"{self.path(round)} is not a site's state")
        if difference := first_difference(note["stamp"] | {"round": note["round"]}, {**self.stamp, "round": round}):
            raise ForeignStateError(f"{self.path(round)} is not this experiment's state: {difference}")
        return tensors, SiteState.model_validate(note)

    def answered(self, round: int, request: str) -> tuple[Tensors, SiteState] | None:
        """The state that an earlier answer to this very request left, if there is one."""
        if not self.path(round).exists():
            return None
        try:
            tensors, state = self.load(round)
        except DamagedStateError as error:
            log.warning("%s; doing round %d again from the state before it", error, round)
            return None
        return (tensors, state) if state.request == request else None

    def save(self, round: int, tensors: Tensors, state: SiteState, *, accepted: int) -> None:
        if (path := self.path(round)).exists() and round_in(path) != round:
            log.warning("%s is not round %d's state; it is kept as %s", path, round, set_aside(path).name)
        note = state.model_dump(exclude={"twin"}) | {"stamp": self.stamp, "round": round}
        tensorfile.save(path, tensors, note, durable=self.durable)
        # Only earlier rounds go: a stale message must not cost the site a later round's work.
        kept = [earlier for earlier in self.rounds() if earlier <= accepted][-2:]
        for earlier in self.rounds():
            if earlier < round and earlier not in kept and round_in(self.path(earlier)) == earlier:
                self.path(earlier).unlink()
