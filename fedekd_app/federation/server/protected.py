"""The server's side of a round under [privacy], where a site gives one update for it, ever."""

from collections.abc import Iterable

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType
from flwr.serverapp import Grid

from fedekd_app.config.holdings import exposed_sites
from fedekd_app.config.plan import Plan
from fedekd_app.config.settings import Settings
from fedekd_app.errors import FederationError
from fedekd_app.federation import notices
from fedekd_app.federation.allowlist import REFUSALS
from fedekd_app.federation.server.round_strategy import Quorum, RoundStrategy, Updates
from fedekd_app.federation.server.transport import exchange
from fedekd_app.federation.wire import Places, read_masked, read_offer
from fedekd_app.methods.registry import protects_updates
from fedekd_app.privacy import fixedpoint
from fedekd_app.privacy.release import WEIGHT
from fedekd_app.site.updates import floats, integers

_MOST_LOST_IN_A_ROW = 2  # as many as a rewind loses


class ProtectedStrategy(RoundStrategy):
    """A round that cannot be had is lost, not repeated."""

    def __init__(self, grid: Grid | None, plan: Plan, quorum: Quorum, simulation: Places | None = None) -> None:
        super().__init__(plan, quorum, simulation)
        self._grid, self._lost_in_a_row = grid, 0

    def _collect(self, round: int, replies: Iterable[Message]) -> Updates:
        if not protects_updates(self.plan):
            return super()._collect(round, replies)
        if round > self.plan.rounds:
            return self._summed(round, replies)
        try:
            updates = (self._summed if self.plan.privacy.secure_sum else super()._collect)(round, replies)
        except FederationError as error:
            self._lost_in_a_row += 1
            repeatable = not (self.plan.privacy.secure_sum or REFUSALS["given"] in self.exchange.left_out.values())
            in_vain = round == self.plan.rounds and not self.progress.accepted
            if repeatable or in_vain or self._lost_in_a_row > _MOST_LOST_IN_A_ROW:
                raise
            notices.warn(f"{error}. That round is lost")
            return {}
        self._lost_in_a_row = 0
        return updates

    def _summed(self, round: int, replies: Iterable[Message]) -> Updates:
        """Each site of the cohort is taken to have sent the mean, which is all that the method's rule needs."""
        like, buffers = floats(self.exchange.like) | {WEIGHT: torch.ones(())}, integers(self.exchange.like)
        offers = dict(self._accept(replies, lambda reply: read_offer(reply, buffers)))
        while isinstance(self.plan, Settings) and (exposed := exposed_sites(self.plan.peers, offers)):
            for name, columns in exposed.items():
                why = self.exchange.left_out[name] = f"is one of fewer than three present that hold {columns}"
                notices.warn(f"site {name} {why}; it is left out of this round's sum")
                del offers[name], self.exchange.metrics[name]
        if len(offers) < self.quorum.to_aggregate:
            count = f"{len(offers)} of the {self.quorum.to_aggregate}"
            raise FederationError(f"round {round} has {count} replies that it needs: {self._causes()}")
        cohort = {name: offer for name, (offer, _) in offers.items()}
        asked = self.exchange.send(
            self._messages(offers, round, MessageType.TRAIN, ArrayRecord(), ConfigRecord(), cohort)
        )
        assert self._grid
        replies = exchange(self._grid, asked, self.plan.federation.round_timeout, awaiting=self.roster.awaiting_nodes)
        ends = [fixedpoint.length(like), fixedpoint.length(like | self.exchange.sums_like)]
        masked = dict(self._accept(replies, lambda reply: read_masked(reply, ends[1])))
        if masked.keys() != offers.keys():
            raise FederationError(f"round {round}'s sum lacks a part: {self._causes()}")
        words = fixedpoint.total(masked.values())
        total = fixedpoint.decode(words[: ends[0]], like)
        by_samples = self.method.payload().mean == "weighted"
        weight = sum(self.progress.introductions[name].size if by_samples else 1 for name in offers)
        if total.pop(WEIGHT) != weight:
            raise FederationError(f"round {round}'s masks did not cancel")
        if len(offers) == len(self.inquiry.analyses.sites):
            self.exchange.totals = fixedpoint.decode(words[ends[0] :], self.exchange.sums_like)
        mean = {key: (value / weight).to(like[key].dtype) for key, value in total.items()}
        return {name: (mean, own) for name, (_, own) in offers.items()}
