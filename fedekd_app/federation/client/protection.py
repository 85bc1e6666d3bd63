"""A site's update as [privacy] lets it leave: paid for, and noised or masked."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch

from fedekd_app.config.plan import Plan
from fedekd_app.errors import RefusedError
from fedekd_app.federation.client.egress import Reply, check_layout
from fedekd_app.federation.wire import Request, as_arrays
from fedekd_app.privacy.peers import NAME, Keyring
from fedekd_app.privacy.release import Asked, Releases
from fedekd_app.site.governance.consent import Consent
from fedekd_app.site.updates import floats, integers
from fedekd_app.storage.tensorfile import Tensors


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
            keyring, names = self.keyring(), plan.site_names or [self.releases.site]
            if unknown := [name for name in names if name not in keyring.peers]:
                raise RefusedError("peers", f"{NAME} lacks {', '.join(unknown)}: have it provisioned again")
            if keyring.peers[self.releases.site] != keyring.own.public_key():
                raise RefusedError("peers", f"{NAME} has another key for this site than its node.key")

    def admit(self, request: Request, broadcast: Tensors) -> Asked:
        """Before any training."""
        accepted = request.accepted.get(self.releases.site, 0)
        return self.releases.admit(request.round, accepted, broadcast, request.mean_samples)

    def released(self, request: Request, asked: Asked, train: Callable[[], Reply], weight: float = 1) -> Reply:
        """`weight` is the site's in a secure sum."""
        plan, releases, paid = self.releases.plan, self.releases, self._paid(asked.round)
        reply = train()
        weights = {key: torch.from_numpy(value) for key, value in reply.weights.items()}
        if not plan.privacy.secure_sum:
            noised = releases.noised(asked, weights)
            return replace(reply, weights=as_arrays(noised), cost=paid.cost, pays_for=paid.pays_for)
        check_layout(reply.weights, reply.like)  # once masked, it can no longer be seen
        offer = releases.offer(asked, floats(weights), weight, self.keyring())
        buffers = as_arrays(integers(weights))
        reply = replace(reply, weights=buffers, like={key: reply.like[key] for key in buffers}, offer=offer)
        return self.masked(request, request.offers, reply) if request.offers else reply

    def masked(self, request: Request, cohort: Mapping[str, str], reply: Reply) -> Reply:
        paid = self._paid(request.round)
        words = self.releases.masked(request.round, cohort, self.keyring(), request.screening.hidden)
        return replace(reply, masked=words, offer=self.releases.offer_ahead(), cost=paid.cost, pays_for=paid.pays_for)

    def _paid(self, round: int) -> Reply:
        reply = Reply(cost=self.releases.cost, pays_for=self.releases.payment(round))
        if self.consent:
            self.consent.afford(reply.cost, reply.pays_for)
        return reply
