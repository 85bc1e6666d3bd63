"""From a message to a site's answer, whether settings or a user's own app supply the data and the models."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Protocol

import torch
from flwr.app import MessageType

from fedekd_app.config.plan import Plan
from fedekd_app.errors import RefusedError, SettingsError
from fedekd_app.evaluation.subgroups import BY_GROUP
from fedekd_app.federation.client.egress import Outbox, Reply, log
from fedekd_app.federation.client.protection import Protected
from fedekd_app.federation.wire import Request, as_arrays
from fedekd_app.methods.registry import method_for, protects_updates
from fedekd_app.methods.statistics.analyses import apart, extra_rounds
from fedekd_app.privacy.fixedpoint import relative
from fedekd_app.privacy.peers import NAME as PEERS
from fedekd_app.privacy.peers import Keyring
from fedekd_app.privacy.release import Releases
from fedekd_app.site.governance.consent import Consent, hash_of, terms_of
from fedekd_app.site.outcome import Outcome
from fedekd_app.site.participant import Participant
from fedekd_app.site.standing import POLL, VOTE, VOTES
from fedekd_app.site.store import locked
from fedekd_app.site.updates import integers, update_like
from fedekd_app.storage.tensorfile import Tensors, group

_SITES_OWN_FOLDERS = ("cache", "flwr", "plans", "sites")


class Host(Protocol):
    """What supplies a site's data and models. Making one reads no data, and imports nothing that the plan names."""

    @property
    def plan(self) -> Plan:
        """As this site applies it."""

    def check_patients(self) -> None:
        """Against the fewest that the site's policy allows."""

    def first_broadcast(self) -> Tensors:
        """As the site itself derives it: its keys, shapes and types."""

    def join(self, accepted: int, initial: Tensors, encoder: str) -> Reply:
        """Check the data and the models, and return the site's introduction."""

    def participant(self, publish: Callable[[Outcome], None]) -> Participant: ...

    def publish(self, outcome: Outcome) -> None: ...

    def releases(self) -> Releases: ...


def dispatch(
    outbox: Outbox,
    request: Request,
    proposed: Plan,
    home: Path,
    host_for: Callable[[], Host],
    *,
    consent: Consent | None = None,
    keys: Path | None = None,
) -> Reply:
    """Only a simulated site has no `consent`. `keys` is the folder of a real one's node.key and peers.txt."""
    if request.experiment.lower() in _SITES_OWN_FOLDERS:
        raise SettingsError(f"an experiment cannot be called {request.experiment}")
    message, name = outbox.request, outbox.name
    outbox.home, outbox.terms = home, terms_of(proposed)
    outbox.about |= {"experiment": request.experiment, "plan": hash_of(proposed)}
    plan = (host := host_for()).plan
    if consent:
        outbox.about["approved_by"] = consent.given(proposed)
        outbox.withholds = bool(plan.privacy.epsilon or request.screening.hidden)

    def keyring() -> Keyring:
        if not consent:
            return Keyring.simulated(name, plan.site_names or [name, *request.cohort, *request.offers])
        if not keys:
            raise RefusedError("peers", f"a secure sum needs the node config's keys-dir, with node.key and {PEERS}")
        return Keyring.provisioned(keys)

    with outbox.logging(), locked(home / "state"):
        protected = Protected(host.releases(), keyring, consent) if protects_updates(plan) else None
        if message.metadata.message_type.partition(".")[0] == MessageType.QUERY:
            if consent:
                consent.ledger.verified()
            if protected:
                protected.check(plan)
            introduction = host.join(
                accepted := request.accepted.get(name, 0), request.weights(message), request.encoder
            )
            if protected and not accepted:
                protected.releases.begin(host.first_broadcast())
            return introduction
        host.check_patients()
        if protected and request.cohort:
            return protected.masked(request, request.cohort, Reply())
        participant, weights = host.participant(partial(_publish, host, protected)), request.weights(message)
        if plan.screens:
            participant = participant.screened(request.screening, request.round, group(weights, VOTES))
        if plan.screens and request.round in (VOTE, POLL):
            answer = as_arrays(participant.ballot() if request.round == VOTE else participant.poll())
            vote = partial(Reply, {}, answer, answer)
            return protected.released(request, protected.admit(request, weights), vote) if protected else vote()
        if request.round < 0:
            raise SettingsError(f"the plan has no round {request.round}")
        weights = {key: value for key, value in weights.items() if not key.startswith(f"{VOTES}/")}
        train = partial(_update, participant, request, weights)
        asked = protected and protected.admit(request, weights)
        if request.round > plan.rounds and request.round not in extra_rounds(plan):
            # The closing reply says what was spent, whether or not the closing failed.
            reply = train()
            sums = None if outbox.withholds else _group_sums(plan, protected, reply)
            return Reply(reply.metrics | _spent(plan, protected), group_sums=sums)
        if not (protected and asked):
            return train()
        by_samples = method_for(plan).payload().mean == "weighted"
        weight = relative(participant.setup.size, request.mean_samples) if by_samples else 1
        return protected.released(request, asked, train, 0 if participant.stays_out else weight)


def _update(participant: Participant, request: Request, weights: Tensors) -> Reply:
    plan, round = participant.plan, request.round
    size = {"num-examples": participant.setup.size, **participant.said_in(round)}
    broadcast, asked = apart(weights)
    sums = participant.sums(round, asked)
    if round in extra_rounds(plan):
        return Reply({**size}, as_arrays(sums), as_arrays(sums))
    like, accepted = update_like(plan, broadcast) | sums, request.accepted.get(participant.name, 0)
    update, metrics = participant.update(round, accepted, broadcast, request.mean_samples)
    if participant.stays_out:
        update = {key: torch.zeros_like(own) for key, own in (like if round <= plan.rounds else update).items()}
    if (participant.stays_out or request.screening.hidden) and round <= plan.rounds:
        update |= integers(broadcast)  # they travel unmasked, and only the sites that take part would have moved them
    exchange = f"round {round}" if round <= plan.rounds else "closing"
    log.info("%s, from round %d: %s", exchange, accepted, ", ".join(f"{k} {v:.4g}" for k, v in metrics.items()))
    return Reply(metrics | size, as_arrays(update | sums), as_arrays(like))


def _group_sums(plan: Plan, protected: Protected | None, closing: Reply) -> list[int] | list[float] | None:
    """Under a secure sum they leave masked, or not at all."""
    if (sums := closing.weights.get(BY_GROUP)) is None:
        return None
    if plan.privacy.secure_sum:
        return protected.releases.masked_at_close(sums) if protected else None
    return [float(one) for one in sums.ravel()]


def _spent(plan: Plan, protected: Protected | None) -> dict[str, float]:
    return {"epsilon": protected.releases.epsilon() if protected else 0.0} if plan.privacy.epsilon else {}


def _publish(host: Host, protected: Protected | None, outcome: Outcome) -> None:
    outcome.metrics.update(_spent(host.plan, protected))
    host.publish(outcome)
