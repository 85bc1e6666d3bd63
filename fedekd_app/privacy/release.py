"""The one update that a site gives for a round under [privacy]: noised, masked, or both.

It is on the site's disk before it is sent. A repeated request gets the same bytes, and any other is refused.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedekd_app import tensorfile
from fedekd_app.config.policy import Policy, broken
from fedekd_app.config.sections import FEWEST_IN_A_SUM
from fedekd_app.config.settings import Plan
from fedekd_app.errors import RefusedError
from fedekd_app.privacy import fixedpoint
from fedekd_app.privacy.accounting import cost_of, epsilon_of
from fedekd_app.privacy.masks import Masking
from fedekd_app.privacy.noise import with_noise
from fedekd_app.privacy.peers import Keyring
from fedekd_app.tensorfile import Tensors

#: In a masked vector: the key of the site's weight in the mean, whose total also shows that the masks cancelled.
WEIGHT = "fedekd-weight"


@dataclass(frozen=True)
class Releases:
    path: Path
    site: str
    #: The experiment and the hash of its plan.
    purpose: str
    plan: Plan
    policy: Policy
    durable: bool = True

    @property
    def cost(self) -> float:
        """Of one round, in μ²."""
        privacy = self.plan.privacy
        return cost_of(privacy.epsilon, privacy.delta) / self.plan.rounds if privacy.epsilon else 0.0

    def begin(self) -> None:
        if not self.path.exists():
            self._save({}, {"round": 0, "request": "", "given": 0, "count": 0, "sums": {}})

    def rounds_left(self) -> int:
        return self.plan.rounds - int(self._load()[1]["given"] if self.path.exists() else 0)

    def epsilon(self) -> float:
        return epsilon_of(self._load()[1]["count"] * self.cost, self.plan.privacy.delta)

    def admit(self, round: int, request: str) -> None:
        """Before any training."""
        note = self._load()[1]
        if not 1 <= round <= self.plan.rounds or (round <= note["given"] and not _is(note, round, request)):
            raise RefusedError("given", f"asked for round {round}, after giving an update for round {note['given']}")

    def noised(self, round: int, request: str, update: Tensors) -> Tensors:
        """With no secure sum, each site adds the whole noise."""
        given, note = self._load()
        if not _is(note, round, request):
            given = with_noise(update, self._deviation(1))
            self._save(given, note | {"round": round, "request": request, "given": round, "count": note["count"] + 1})
        return given

    def offer(self, round: int, request: str, update: Tensors, weight: int, keyring: Keyring) -> str:
        """Keep the update until the cohort is known, and return a key for this round alone."""
        note = self._load()[1]
        if not _is(note, round, request):
            secret = X25519PrivateKey.generate()
            offer = self._masking(round, secret).offer(keyring.own)
            note |= {"round": round, "request": request, "weight": weight, "offer": offer, "cohort": None}
            self._save(update, note | {"secret": secret.private_bytes_raw().hex()})
        return str(note["offer"])

    def masked(self, round: int, cohort: Mapping[str, str], keyring: Keyring) -> np.ndarray:
        update, note = self._load()
        if note["round"] != round or not note.get("offer") or note["cohort"] not in (None, cohort):
            raise RefusedError("given", f"round {round} has no update that waits for a mask, or had another cohort")
        if note["cohort"]:
            return update["masked"].numpy().view(np.uint64)
        if len(cohort) < FEWEST_IN_A_SUM:
            raise RefusedError("peers", f"a sum of {len(cohort)} site(s) hides too little")
        if len(cohort) - 1 < (self.policy.min_peers or 0):
            raise broken("min-peers", f"this round's sum has {len(cohort) - 1} other sites")
        masking = self._masking(round, X25519PrivateKey.from_private_bytes(bytes.fromhex(note.pop("secret"))))
        keys = masking.keys_of(cohort, keyring.peers)
        if self.cost:
            update = with_noise(update, self._deviation(1 if self.policy.whole_noise else len(cohort)))
        words = fixedpoint.encode(update | {WEIGHT: torch.ones(())}, note["weight"])
        # The difference between two sums that hold this very update would be that of the other sites alone.
        if note["sums"].setdefault(hashlib.sha256(words.data).hexdigest(), sorted(cohort)) != sorted(cohort):
            raise RefusedError("given", "this very update is already in a sum with other sites")
        words = masking.masked(words, keys)
        given = {"masked": torch.from_numpy(words.view(np.int64))}
        self._save(given, note | {"cohort": cohort, "given": round, "count": note["count"] + 1})
        return words

    def _deviation(self, sharers: int) -> float:
        """A patient moves each fit's part of the update by at most 1."""
        return float(((self.plan.cross_validation + 1) / self.cost / sharers) ** 0.5)

    def _masking(self, round: int, secret: X25519PrivateKey) -> Masking:
        return Masking(self.site, f"{self.purpose} round {round}", secret)

    def _load(self) -> tuple[Tensors, dict[str, Any]]:
        return tensorfile.load(self.path)

    def _save(self, tensors: Tensors, note: Mapping[str, Any]) -> None:
        tensorfile.save(self.path, tensors, note, durable=self.durable)


def _is(note: Mapping[str, Any], round: int, request: str) -> bool:
    return bool(note["round"] == round and note["request"] == request)
