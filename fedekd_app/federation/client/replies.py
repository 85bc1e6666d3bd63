"""A round's reply: the site's update as it is, or as [privacy] lets it leave."""

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from flwr.app import Message

from fedekd_app.config.plan import Plan
from fedekd_app.config.settings import Settings
from fedekd_app.errors import RefusedError
from fedekd_app.federation.client.egress import Reply, check_layout
from fedekd_app.federation.wire import Request
from fedekd_app.methods.registry import method_for
from fedekd_app.methods.statistics.analyses import apart, extra_rounds
from fedekd_app.privacy.peers import NAME, Keyring
from fedekd_app.privacy.release import Releases
from fedekd_app.site.governance.consent import Consent
from fedekd_app.site.participant import Participant
from fedekd_app.site.updates import floats, integers, update_like
from fedekd_app.storage.tensorfile import Tensors

log = logging.getLogger("fedekd.site")


def update(participant: Participant, message: Message) -> Reply:
    weights, reply = _trained(participant, message)
    return replace(reply, weights=_arrays(weights))


def _trained(participant: Participant, message: Message, epsilon: float = 0.0) -> tuple[Tensors, Reply]:
    """`epsilon` is what the run has spent, which the closing reply gives whether or not the closing failed."""
    request = Request.of(message)
    accepted = request.accepted_from(participant.name)
    broadcast, asked = apart(request.weights(message))
    sums = participant.sums(request.round, asked)
    if request.round in extra_rounds(participant.plan):
        return sums, Reply({"num-examples": participant.setup.size}, like=_arrays(sums))
    like = update_like(participant.plan, broadcast) | sums
    weights, metrics = participant.update(request.round, accepted, broadcast, request.mean_samples)
    if participant.plan.privacy.epsilon and request.round > participant.plan.rounds:
        metrics = metrics | {"epsilon": epsilon}
    exchange = f"round {request.round}" if request.round <= participant.plan.rounds else "closing"
    log.info("%s, from round %d: %s", exchange, accepted, ", ".join(f"{k} {v:.4g}" for k, v in metrics.items()))
    reply = Reply({**metrics, "num-examples": participant.setup.size}, like=_arrays(like))
    return {key: value.detach().cpu().contiguous() for key, value in weights.items()} | sums, reply


def _arrays(weights: Tensors) -> dict[str, Any]:
    return {key: value.numpy() for key, value in weights.items()}


@dataclass(frozen=True)
class Protected:
    releases: Releases
    keyring: Callable[[], Keyring]
    #: A deployed site's.
    consent: Consent | None

    def check(self, plan: Plan) -> None:
        """At the handshake, so that a run that could not finish does not start."""
        if self.consent:
            self.consent.afford(self.releases.cost * self.releases.rounds_left())
        if plan.privacy.secure_sum:
            # A plug-in's plan names no sites, so its peers are checked only as each sum is made.
            keyring, names = self.keyring(), plan.site_names if isinstance(plan, Settings) else [self.releases.site]
            if unknown := [name for name in names if name not in keyring.peers]:
                raise RefusedError("peers", f"{NAME} lacks {', '.join(unknown)}: have it provisioned again")
            if keyring.peers[self.releases.site] != keyring.own.public_key():
                raise RefusedError("peers", f"{NAME} has another key for this site than its node.key")

    def update(self, participant: Participant, message: Message) -> Reply:
        request, plan, releases = Request.of(message), participant.plan, self.releases
        accepted = request.accepted_from(participant.name)
        asked = releases.admit(request.round, accepted, request.weights(message), request.mean_samples)
        if request.round > plan.rounds and request.round not in extra_rounds(plan):
            return _trained(participant, message, releases.epsilon())[1]
        paid = self._paid(request)
        weights, reply = _trained(participant, message)
        if not plan.privacy.secure_sum:
            noised = releases.noised(asked, weights)
            return replace(reply, weights=_arrays(noised), cost=paid.cost, pays_for=paid.pays_for)
        check_layout(_arrays(weights), reply.like)  # once masked, it can no longer be seen
        weight = participant.setup.size if method_for(plan).payload().mean == "weighted" else 1
        offer = releases.offer(asked, floats(weights), weight, self.keyring())
        buffers = _arrays(integers(weights))
        return replace(reply, weights=buffers, like={key: reply.like[key] for key in buffers}, offer=offer)

    def masked(self, request: Request) -> Reply:
        paid = self._paid(request)
        return replace(paid, masked=self.releases.masked(request.round, json.loads(request.cohort), self.keyring()))

    def _paid(self, request: Request) -> Reply:
        reply = Reply(cost=self.releases.cost, pays_for=self.releases.payment(request.round))
        if self.consent:
            self.consent.afford(reply.cost, reply.pays_for)
        return reply
