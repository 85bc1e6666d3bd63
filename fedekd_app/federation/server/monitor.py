"""What `fedekd status` shows of a run. It goes into Flower's log, which can be read wherever a run can be submitted."""

import time
from collections.abc import Collection
from dataclasses import dataclass, field
from statistics import median

from flwr.serverapp import Grid

from fedekd_app.federation import notices
from fedekd_app.federation.notices import Event
from fedekd_app.federation.server.roster import Roster

_LOOK_SECONDS = 2.0
_RECENT_ROUNDS = 5


@dataclass
class Watch:
    """Says where the run stands, whenever that has changed while the server waits."""

    grid: Grid
    roster: Roster
    rounds: int
    #: The seconds that each finished round took.
    seconds: list[float]
    #: 0 is the handshake, and the one after the last is the closing exchange.
    round: int = 0
    _began: float = field(default_factory=time.monotonic)
    _looked: float = float("-inf")
    _said: str = ""

    def begin(self, round: int) -> None:
        now = time.monotonic()
        if self.round:
            self.seconds.append(now - self._began)
        self.round, self._began = round, now

    def awaiting(self, sites: Collection[str]) -> None:
        if (now := time.monotonic()) - self._looked < _LOOK_SECONDS:
            return
        self._looked = now
        if (text := "; ".join(filter(None, self._describe(sites, now - self._began)))) != self._said:
            self._said = text
            notices.say(Event("status", text))

    def _describe(self, awaited: Collection[str], spent: float) -> list[str]:
        rounds, names, online = self.rounds, self.roster.expected or (), self.roster.online(self.grid)
        step = "starting" if not self.round else "closing" if self.round > rounds else f"round {self.round}/{rounds}"
        lists = {
            "waiting for": sorted(awaited),
            "online:": [name for name in names if name in online],
            "offline:": [name for name in names if name not in online],
        }
        return [
            step + (f", for {notices.duration(spent)}" if spent >= 60 else ""),
            notices.time_left(median(self.seconds[-_RECENT_ROUNDS:]), rounds + 1 - self.round, spent)
            if self.seconds and self.round
            else "",
            *(f"{label} {', '.join(sites)}" for label, sites in lists.items() if sites),
        ]
