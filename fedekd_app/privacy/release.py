"""The one update that a site gives for a round under [privacy]: noised, masked, or both.

It is on the site's disk before it is sent. A repeated request gets the same bytes, and any other is refused.
"""

import hashlib
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from pydantic import BaseModel

from fedekd_app.config.holdings import exposed_sites
from fedekd_app.config.plan import Plan
from fedekd_app.config.policy import Policy, broken
from fedekd_app.config.sections import FEWEST_IN_A_SUM
from fedekd_app.config.settings import Settings
from fedekd_app.errors import RefusedError, SettingsError
from fedekd_app.evaluation.subgroups import BY_GROUP, count_of_sums
from fedekd_app.methods.statistics.analyses import Analyses, apart, extra_rounds
from fedekd_app.privacy import fixedpoint
from fedekd_app.privacy.accountant import cost_of, epsilon_of
from fedekd_app.privacy.masks import Masking
from fedekd_app.privacy.noise import with_noise
from fedekd_app.privacy.peers import Keyring
from fedekd_app.storage import tensorfile
from fedekd_app.storage.tensorfile import Tensors

#: In a masked vector: the key of the site's weight in the mean, whose total also shows that the masks cancelled.
WEIGHT = "fedekd-weight"


class Asked(NamedTuple):
    round: int
    accepted: int
    #: A SHA-256 of what every site is sent alike.
    broadcast: str


def following(plan: Plan, round: int) -> int:
    """The sum that comes after this round's, unless the run ends early. Those of the screening are below 0."""
    return extra_rounds(plan)[0] if round == plan.rounds else round + 1 or 1


class _Key(BaseModel):
    """For one sum. Its secret is kept only until it has masked one vector."""

    offer: str
    secret: str | None = None


class _Account(BaseModel):
    """What a site has given in one experiment. It is stored with the newest update."""

    #: Each broadcast tensor's type and shape.
    layout: dict[str, str]
    nonce: str
    #: How many fits one patient can be in. Release 0.2 stored none, and its splits could put one in every fold.
    fits: int | None = None
    #: How many updates have left, and what the newest answers.
    count: int = 0
    round: int = 0
    request: Asked | None = None
    #: In a secure sum: the update's weight, its key, and its cohort once that is known.
    weight: float = 1
    key: _Key | None = None
    cohort: dict[str, str] | None = None
    #: The key that was offered ahead, for the following sum.
    ahead: _Key | None = None
    #: By each update's hash: the sites that it was summed with.
    sums: dict[str, list[str]] = {}
    #: All the sites: the plan's, or where any may join, those of this site's first sum.
    everyone: list[str] | None = None
    #: The unsent end of the newest mask over them all, and the sums by group that it has since hidden.
    pad: list[int] | None = None
    padded: list[int] | None = None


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

    def begin(self, first_broadcast: Tensors) -> None:
        """As the site itself derives it from the plan."""
        if not self.path.exists():
            self._save({}, _Account(layout=_layout(first_broadcast), nonce=secrets.token_hex(8), fits=self.plan.folds))

    def rounds_left(self) -> int:
        if not self.path.exists():
            return self.plan.rounds
        note = self._load()[1]
        unmasked = self.plan.privacy.secure_sum and note.request and not note.cohort
        return self.plan.rounds - note.round + bool(unmasked)

    def epsilon(self) -> float:
        return epsilon_of(self._load()[1].count * self.cost, self.plan.privacy.delta)

    def payment(self, round: int) -> str:
        """What the ledger pays for. An experiment's name alone could be used again once its folder is erased."""
        return f"{self._load()[1].nonce}, round {round}"

    def admit(self, round: int, accepted: int, broadcast: Tensors, mean_samples: float) -> Asked:
        """Before any training. Other keys or types could steer a part of the update past the noise or the mask."""
        note, hasher = self._load()[1], hashlib.sha256(repr(mean_samples).encode())
        extra = round in extra_rounds(self.plan)
        if round >= 0 and _layout(apart(broadcast)[0]) != ({} if extra else note.layout):
            raise SettingsError("the weights that were sent do not have the plan's keys, shapes and types")
        for key in sorted(broadcast):
            hasher.update(broadcast[key].numpy().tobytes())
        if request := apart(broadcast)[1]:
            hasher.update(repr(sorted(_layout(request).items())).encode())
        asked = Asked(round, accepted, hasher.hexdigest())
        latest = note.round if note.request or round >= 0 else round - 1
        if round <= latest and (extra or round <= self.plan.rounds) and asked != note.request:
            raise RefusedError("given", f"asked for round {round}, after making an update for round {note.round}")
        return asked

    def noised(self, asked: Asked, update: Tensors) -> Tensors:
        """With no secure sum, each site adds the whole noise."""
        given, note = self._load()
        if asked != note.request:
            given = with_noise(update, self._deviation(note, 1))
            note.round, note.request, note.count = asked.round, asked, note.count + 1
            self._save(given, note)
        return given

    def offer(self, asked: Asked, update: Tensors, weight: float, keyring: Keyring) -> str:
        """Keep the update until the cohort is known, and return a key for this round alone."""
        note = self._load()[1]
        if asked != note.request or not note.key:  # release 0.2 stored its key in another form
            if asked == note.request and note.cohort:
                raise RefusedError("given", f"an earlier release has masked round {asked.round}'s update")
            # Tied to one state, a key that a restored backup brings back can mask only the same update again.
            goes_on = asked.accepted == max(note.round, 0) or asked.round > self.plan.rounds
            ahead = note.ahead if goes_on and asked.round == following(self.plan, note.round) else None
            note.round, note.request, note.weight, note.cohort = asked.round, asked, weight, None
            note.key, note.ahead = ahead or self._new_key(asked.round, keyring), None
            self._save(update, note)
        return note.key.offer

    def masked(self, round: int, cohort: Mapping[str, str], keyring: Keyring, hidden: int = 0) -> np.ndarray:
        """`hidden` of the cohort may be staying out."""
        update, note = self._load()
        if note.round != round or not note.key or note.cohort not in (None, cohort):
            raise RefusedError("given", f"round {round} has no update that waits for a mask, or had another cohort")
        if note.cohort:
            return update["masked"].numpy().view(np.uint64)
        if (members := len(cohort) - hidden) < FEWEST_IN_A_SUM:
            raise RefusedError("peers", f"a sum of {members} site(s) hides too little")
        if isinstance(self.plan, Settings) and (columns := exposed_sites(self.plan.peers, cohort).get(self.site)):
            raise RefusedError("peers", f"fewer than {FEWEST_IN_A_SUM} sites of this round's sum hold {columns}")
        if members - 1 < (self.policy.min_peers or 0):
            raise broken("min-peers", f"this round's sum has {members - 1} other sites")
        assert note.request and note.key.secret
        secret = X25519PrivateKey.from_private_bytes(bytes.fromhex(note.key.secret))
        masking = self._masking(round, secret, note.request.broadcast)
        keys = masking.keys_of(cohort, keyring.peers)
        update, sums = apart(update)
        if self.cost:
            update = with_noise(update, self._deviation(note, 1 if self.policy.whole_noise else len(cohort)))
        words = fixedpoint.encode(update | {WEIGHT: torch.ones(())}, len(cohort), note.weight)
        # The difference between two sums that hold this very update would be that of the other sites alone.
        values = b"".join(update[key].numpy().tobytes() for key in sorted(update))
        earlier = note.sums.setdefault(hashlib.sha256(values).hexdigest(), sorted(cohort))
        if update and note.weight and earlier != sorted(cohort):
            raise RefusedError("given", "this very update is already in a sum with other sites")
        if sums:  # for the same reason, these go only into a sum over all the sites
            whole = sorted(cohort) == Analyses.of(self.plan).sites
            words = np.concatenate([words, fixedpoint.encode(sums, len(cohort), int(whole))])
        # Nobody knows which round is the last, so each that has every site draws the closing's mask too.
        if self.plan.task.groups:
            note.everyone = note.everyone or self.plan.site_names or sorted(cohort)
        grouped = sorted(cohort) == note.everyone
        spare = fixedpoint.length(checked(np.zeros(count_of_sums(self.plan.task)))) if grouped else 0
        words, pad = np.split(masking.masked(np.pad(words, (0, spare)), keys), [len(words)])
        if grouped:
            note.pad, note.padded = pad.view(np.int64).tolist(), None
        note.key.secret, note.cohort, note.count = None, dict(cohort), note.count + 1
        note.ahead = self._new_key(following(self.plan, round), keyring)
        self._save({"masked": torch.from_numpy(words.view(np.int64))}, note)
        return words

    def offer_ahead(self) -> str:
        """After `masked`: the key for the following sum, which then takes one exchange."""
        return ahead.offer if (ahead := self._load()[1].ahead) else ""

    def masked_at_close(self, sums: np.ndarray) -> list[int] | None:
        """None where no round had every site, or the mask has hidden other sums: their difference would be bare."""
        update, note = self._load()
        if not (note.pad and note.everyone):
            return None
        plain = fixedpoint.encode(checked(sums), len(note.everyone))
        words: list[int] = (plain.view(np.int64) + np.array(note.pad)).tolist()
        if note.padded is None:
            note.padded = words
            self._save(update, note)
        return words if words == note.padded else None

    def _deviation(self, note: _Account, sharers: int) -> float:
        """A patient moves each fit's part by at most 1, and is in the exported fit and in all folds but one."""
        fits = note.fits or self.plan.cross_validation + 1
        return float((fits / self.cost / sharers) ** 0.5)

    def _new_key(self, round: int, keyring: Keyring) -> _Key:
        secret = X25519PrivateKey.generate()
        return _Key(offer=self._masking(round, secret).offer(keyring.own), secret=secret.private_bytes_raw().hex())

    def _masking(self, round: int, secret: X25519PrivateKey, broadcast: str = "") -> Masking:
        return Masking(self.site, f"{self.purpose} round {round}", secret, broadcast)

    def _load(self) -> tuple[Tensors, _Account]:
        tensors, note = tensorfile.load(self.path)
        return tensors, _Account.model_validate(note)

    def _save(self, tensors: Tensors, note: _Account) -> None:
        tensorfile.save(self.path, tensors, note.model_dump(exclude_none=True), durable=self.durable)


def checked(sums: np.ndarray) -> Tensors:
    """With a 1, whose total shows that the masks cancelled."""
    return {BY_GROUP: torch.from_numpy(sums), WEIGHT: torch.ones(())}


def _layout(tensors: Tensors) -> dict[str, str]:
    return {key: f"{value.dtype} {list(value.shape)}" for key, value in tensors.items()}
