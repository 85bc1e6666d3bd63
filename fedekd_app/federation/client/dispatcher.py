"""From a message to a site's answer, whether settings or a user's own app supply the data and the models."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Protocol

from flwr.app import MessageType

from fedekd_app.config.plan import Plan
from fedekd_app.errors import RefusedError, SettingsError
from fedekd_app.federation.client.egress import Outbox, Reply
from fedekd_app.federation.client.replies import Protected, update
from fedekd_app.federation.wire import Request
from fedekd_app.methods.registry import protects_updates
from fedekd_app.privacy.peers import NAME as PEERS
from fedekd_app.privacy.peers import Keyring
from fedekd_app.privacy.release import Releases
from fedekd_app.site.governance.consent import Consent, hash_of, terms_of
from fedekd_app.site.outcome import Outcome
from fedekd_app.site.participant import Participant
from fedekd_app.site.store import locked
from fedekd_app.storage.tensorfile import Tensors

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
        outbox.withholds = bool(plan.privacy.epsilon)

    def keyring() -> Keyring:
        if not consent:
            return Keyring.simulated(name, plan.site_names or [name, *json.loads(request.cohort or "{}")])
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
            introduction = host.join(accepted := request.accepted_from(name), request.weights(message), request.encoder)
            if protected and not accepted:
                protected.releases.begin(host.first_broadcast())
            return introduction
        host.check_patients()
        if protected and request.cohort:
            return protected.masked(request)
        participant = host.participant(partial(_publish, host, protected))
        return protected.update(participant, message) if protected else update(participant, message)


def _publish(host: Host, protected: Protected | None, outcome: Outcome) -> None:
    if host.plan.privacy.epsilon:
        outcome.metrics["epsilon"] = protected.releases.epsilon() if protected else 0.0
    host.publish(outcome)
