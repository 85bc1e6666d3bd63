"""How far an experiment has come, and its stored form."""

import secrets
import time
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from pydantic import JsonValue

from fedekd_app.federation.wire import Introduction
from fedekd_app.site.standing import Screening
from fedekd_app.storage.records import Figures
from fedekd_app.storage.tensorfile import Tensors, group, nest

SiteMetrics = dict[str, Figures]


def new_experiment() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}"


@dataclass
class Progress:
    """All that the server must keep, beside the global weights, to go on after an interruption."""

    experiment: str = field(default_factory=new_experiment)
    round: int = 0
    #: By site: the last round whose reply was counted, and what the site said in its handshake.
    accepted: dict[str, int] = field(default_factory=dict)
    introductions: dict[str, Introduction] = field(default_factory=dict)
    mean_samples: float = 0.0
    #: For early stopping: each site's latest validation score, and their mean after each round.
    latest_scores: dict[str, float] = field(default_factory=dict)
    mean_scores: list[float] = field(default_factory=list)
    #: The places, among the folds, of the fits that have converged.
    converged: list[int] = field(default_factory=list)
    #: By site: its metrics from the closing exchange.
    closed: SiteMetrics = field(default_factory=dict)
    #: By site: its part of the sums by group, which in a secure sum is masked.
    group_sums: dict[str, list[float]] = field(default_factory=dict)
    #: The shared model's integer buffers.
    buffers: Tensors = field(default_factory=dict)
    server_state: Tensors = field(default_factory=dict)
    #: The analyses' sums so far, and how many exchanges have carried nothing else.
    totals: Tensors = field(default_factory=dict)
    extra_exchanges: int = 0
    #: The screening's summed votes, what else came of it, and the sites that have said that they stay out.
    votes: Tensors = field(default_factory=dict)
    screening: Screening = field(default_factory=Screening)
    openly_out: list[str] = field(default_factory=list)

    @property
    def stayed_out(self) -> int:
        return self.screening.hidden + len(self.openly_out)

    def note_scores(self, metrics: SiteMetrics) -> None:
        """A site that missed the round counts as it last stood, so that its absence is no gain or loss."""
        if scores := {name: site["val-score"] for name, site in metrics.items() if "val-score" in site}:
            self.latest_scores |= scores
            self.mean_scores.append(fmean(self.latest_scores.values()))

    @property
    def said(self) -> dict[str, dict[str, JsonValue]]:
        return {name: site.said() for name, site in self.introductions.items()}

    def stored(self) -> tuple[Tensors, dict[str, Any]]:
        """Under the names that format version 1 gave them."""
        plain = dict(vars(self))
        tensors = nest({"counters": plain.pop("buffers"), "memory": plain.pop("server_state")})
        tensors |= nest({"totals": plain.pop("totals"), "votes": plain.pop("votes")})
        plain["screening"] = self.screening.model_dump(exclude_defaults=True)
        for key in ("extra_exchanges", "converged", "group_sums", "screening", "openly_out"):
            if not plain[key]:  # release 0.2 knows no such keys
                del plain[key]
        del plain["introductions"]
        return tensors, plain | {"facts": self.said}

    @classmethod
    def restore(cls, tensors: Tensors, plain: dict[str, Any]) -> "Progress":
        plain = dict(plain)
        plain["introductions"] = {name: Introduction.model_validate(site) for name, site in plain.pop("facts").items()}
        stored = {"buffers": "counters", "server_state": "memory", "totals": "totals", "votes": "votes"}
        plain["screening"] = Screening.model_validate(plain.get("screening", {}))
        plain |= {name: group(tensors, key) for name, key in stored.items()}
        return cls(**plain)
