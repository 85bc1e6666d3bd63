"""The server's side of a round under [privacy], where a site gives one update for it, ever."""

from collections.abc import Iterable, Sequence

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType
from flwr.serverapp import Grid

from fedekd_app.config.holdings import exposed_sites
from fedekd_app.config.plan import Plan
from fedekd_app.config.sections import FEWEST_IN_A_SUM
from fedekd_app.config.settings import Settings
from fedekd_app.errors import FederationError
from fedekd_app.federation import notices
from fedekd_app.federation.allowlist import REFUSALS
from fedekd_app.federation.server.round_strategy import Offers, Quorum, RoundStrategy, Updates
from fedekd_app.federation.server.transport import exchange
from fedekd_app.federation.wire import Places, Request, read_masked, read_offer
from fedekd_app.methods.registry import protects_updates
from fedekd_app.privacy import fixedpoint
from fedekd_app.privacy.release import WEIGHT, following
from fedekd_app.site.updates import floats, integers
from fedekd_app.storage.tensorfile import Tensors

_HEAVIEST = 64  # times the mean site, for one that came too late to count in it
_MOST_LOST_IN_A_ROW = 2  # as many as a rewind loses


class ProtectedStrategy(RoundStrategy):
    """A round that cannot be had is lost, not repeated."""

    def __init__(self, grid: Grid | None, plan: Plan, quorum: Quorum, simulation: Places | None = None) -> None:
        super().__init__(plan, quorum, simulation)
        self._grid, self._lost_in_a_row, self._lost_any = grid, 0, False
        #: By round: the keys that came with the last sum's parts. And those that went out with this round's weights.
        self._ahead: dict[int, Offers] = {}
        self._offers: Offers = {}

    def _with_analyses(
        self, names: Sequence[str], round: int, kind: str, arrays: ArrayRecord, config: ConfigRecord
    ) -> list[Message]:
        """With its cohort fixed ahead, a sum takes one exchange, but is lost if any site then fails in training."""
        ahead = self._ahead.pop(round, {})
        needs_all = not 0 < round <= self.plan.rounds or len(names) <= self.quorum.to_aggregate
        worth_it = needs_all or (self.plan.has_vectors and not self._lost_any)  # such rounds are short
        self._offers = ahead if worth_it and ahead.keys() == set(names) else {}
        return super()._with_analyses(names, round, kind, arrays, config)

    def _request(self, names: Sequence[str], buffers: Tensors, round: int = 0, cohort: Offers | None = None) -> Request:
        request = super()._request(names, buffers, round, cohort)
        return request.model_copy(update={"offers": self._offers}) if round else request

    def _collect(self, round: int, replies: Iterable[Message]) -> Updates:
        if not protects_updates(self.plan):
            return super()._collect(round, replies)
        if not 0 < round <= self.plan.rounds:
            return self._summed(round, replies)
        try:
            updates = (self._summed if self.plan.privacy.secure_sum else super()._collect)(round, replies)
        except FederationError as error:
            self._lost_in_a_row, self._lost_any = self._lost_in_a_row + 1, True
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
        ends = [fixedpoint.length(like), fixedpoint.length(like | self.exchange.sums_like)]
        cohort, counted = self._offers, dict[str, Tensors]()
        if not cohort:
            cohort, counted = self._cohort(round, replies, buffers)
            asked = self._messages(cohort, round, MessageType.TRAIN, ArrayRecord(), ConfigRecord(), cohort)
            timeout, awaiting = self.plan.federation.round_timeout, self.roster.awaiting_nodes
            assert self._grid
            replies, buffers = exchange(self._grid, self.exchange.send(asked), timeout, awaiting=awaiting), {}
        parts = dict(self._accept(replies, lambda reply: (read_masked(reply, ends[1]), *read_offer(reply, buffers))))
        if parts.keys() != cohort.keys():
            raise FederationError(f"round {round}'s sum lacks a part: {self._causes()}")
        words = fixedpoint.total(masked for masked, _, _ in parts.values())
        total = fixedpoint.decode(words[: ends[0]], like, len(cohort))
        if not self._adds_up(weight := float(total.pop(WEIGHT)), round, self._not_out(cohort)):
            raise FederationError(f"round {round}'s masks did not cancel")
        if len(cohort) == len(self.inquiry.analyses.sites):
            self.exchange.totals = fixedpoint.decode(words[ends[0] :], self.exchange.sums_like, len(cohort))
        self._ahead = {following(self.plan, round): {name: offer for name, (_, offer, _) in parts.items()}}
        mean = {key: (value / weight).to(like[key].dtype) for key, value in total.items()}
        return {name: (mean, counted.get(name, own)) for name, (_, _, own) in parts.items()}

    def _adds_up(self, weight: float, round: int, names: Sequence[str]) -> bool:
        """Where sites stay out unnamed, the weight is not known ahead. Masks that were left would make it huge."""
        by_samples = round > 0 and self.method.payload().mean == "weighted"
        if hidden := self.progress.screening.hidden:
            self.exchange.members = len(names) - hidden if by_samples else int(weight)
            return 0 < weight <= _HEAVIEST * len(names)
        sizes = sum(map(self._size, names))
        return weight == (fixedpoint.relative(sizes, self.progress.mean_samples) if by_samples else len(names))

    def _cohort(self, round: int, replies: Iterable[Message], buffers: Tensors) -> tuple[Offers, dict[str, Tensors]]:
        """From the first of two exchanges: the keys of the sites that finished, and their integer buffers."""
        offers = dict(self._accept(replies, lambda reply: read_offer(reply, buffers)))
        peers, hidden = self.plan.peers if isinstance(self.plan, Settings) else {}, self.progress.screening.hidden
        while exposed := exposed_sites(peers, self._not_out(offers), hidden):
            for name, columns in exposed.items():
                why = self.exchange.left_out[name] = f"is one of fewer than three present that hold {columns}"
                notices.warn(f"site {name} {why}; it is left out of this round's sum")
                del offers[name], self.exchange.metrics[name]
        if len(offers) < self.quorum.to_aggregate:
            count = f"{len(offers)} of the {self.quorum.to_aggregate}"
            raise FederationError(f"round {round} has {count} replies that it needs: {self._causes()}")
        if self.progress.stayed_out and len(self._not_out(offers)) - hidden < FEWEST_IN_A_SUM:
            raise FederationError(f"round {round} is left with too few sites that take part: {self._causes()}")
        return {name: offer for name, (offer, _) in offers.items()}, {name: own for name, (_, own) in offers.items()}
