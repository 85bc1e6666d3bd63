"""The server's side of every exchange, as Flower strategy hooks."""

import json
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy
from safetensors.torch import save_file

from fedekd_app.config.plan import Plan, sample_size
from fedekd_app.config.settings import Settings
from fedekd_app.errors import FederationError
from fedekd_app.federation import notices
from fedekd_app.federation.allowlist import ARRAYS, CONFIG, REFUSALS
from fedekd_app.federation.client.egress import size_of
from fedekd_app.federation.server.group_totals import read_part
from fedekd_app.federation.server.progress import Progress, SiteMetrics
from fedekd_app.federation.server.roster import Roster
from fedekd_app.federation.wire import BadReplyError, Places, Request, read_metrics, read_weights, to_record, to_tensors
from fedekd_app.methods.averaging import Payloads
from fedekd_app.methods.interface import Method
from fedekd_app.methods.registry import ignored_settings, method_for
from fedekd_app.methods.statistics.analyses import Analyses, Inquiry, added, apart, extra_rounds
from fedekd_app.seeds import derive
from fedekd_app.site.fold_packs import pack, unpack
from fedekd_app.site.patience import stalled
from fedekd_app.site.standing import STAYS_OUT
from fedekd_app.site.updates import floats, integers, update_like
from fedekd_app.storage.files import replacing
from fedekd_app.storage.records import RoundRow, Tree
from fedekd_app.storage.tensorfile import Tensors

#: By site: its floating-point weights, and its integer buffers.
Updates = dict[str, tuple[Tensors, Tensors]]
#: By site: its signed key for one secure sum.
Offers = dict[str, str]
#: From an exchange's messages to their replies.
Ask = Callable[[list[Message]], list[Message]]
Read = TypeVar("Read")


@dataclass(frozen=True)
class Quorum:
    #: The sites that belong, or None where any may join.
    names: Sequence[str] | None
    #: The fewest sites to start with, to ask in a round, to accept replies from, and to end with a final model.
    to_start: int
    to_sample: int
    to_aggregate: int
    to_close: int = 1


@dataclass
class Exchange:
    """One round's messages, and what came of them."""

    weights: Tensors = field(default_factory=dict)
    #: The keys, shapes and types that an update must have.
    like: Tensors = field(default_factory=dict)
    #: Likewise for the analyses' sums, which ride beside it, and their totals if every site gave its part.
    sums_like: Tensors = field(default_factory=dict)
    totals: Tensors = field(default_factory=dict)
    sent: dict[str, Message] = field(default_factory=dict)
    metrics: SiteMetrics = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    bytes_up: int = 0
    bytes_down: int = 0
    #: Under [privacy], a round may end with no update, and the next one starts from the same weights.
    lost: bool = False
    #: How many sites a secure sum has real parts from, where some stay out unnamed.
    members: int | None = None

    def send(self, messages: dict[str, Message]) -> list[Message]:
        self.sent = messages
        self.bytes_down += sum(size_of(message.content) for message in messages.values())
        return list(messages.values())

    def row(self, round: int, seconds: float) -> RoundRow:
        """Its line in rounds.jsonl."""
        row = RoundRow(
            round=round,
            seconds=seconds,
            bytes_up=self.bytes_up,
            bytes_down=self.bytes_down,
            finished_at=time.time(),
            sites=self.metrics,
            left_out=self.left_out,
        )
        return {**row, "lost": True} if self.lost else row


class RoundStrategy(Strategy):
    """One exchange a round: a message triggers the backward step with the global proxy, then the next forward step.

    Flower's wrappers call only the five hooks, so the handshake happens in the first `configure_train`,
    and the closing exchange is the last round's `configure_evaluate`.
    """

    def __init__(self, plan: Plan, quorum: Quorum, simulation: Places | None = None) -> None:
        self.plan, self.quorum, self.simulation = plan, quorum, simulation
        self.progress = Progress()
        sizes_wait = plan.screens and plan.privacy.secure_sum
        self.roster = Roster(quorum.names, counted=not (plan.privacy.epsilon or sizes_wait))
        self.exchange = Exchange()
        #: The first broadcast. It goes with every greeting, since a site's alone arm starts from it.
        self.initial: Tensors = {}
        #: A plug-in's own config. It goes with every message, since one handler reads them all.
        self.app_config: Tree = {}

    @property
    def method(self) -> Method[Any]:
        return method_for(self.plan)

    @cached_property
    def inquiry(self) -> Inquiry:
        return Inquiry(Analyses.of(self.plan, self.progress.stayed_out), self.progress.totals)

    @property
    def stopped(self) -> bool:
        """Whether early stopping leaves only the closing exchange to do."""
        converged = len(self.progress.converged) > self.plan.cross_validation
        return stalled(self.plan, self.progress.mean_scores) or (converged and not self.inquiry.unfinished)

    @property
    def why_stopped(self) -> str:
        patience = self.plan.patience
        why = f"{patience} round(s) brought no better score" if patience else "the proxy has converged"
        return f"stopping after round {self.progress.round}: {why}"

    @property
    def wanted(self) -> int:
        """How many sites to wait for at the start."""
        return len(self.quorum.names or ()) or max(self.quorum.to_start, len(self.progress.introductions))

    @property
    def unclosed(self) -> list[str]:
        names = self.quorum.names or sorted(self.progress.introductions)
        return [name for name in names if name not in self.progress.closed]

    def summary(self) -> None:
        notices.say(f"{self.plan.method}, experiment {self.progress.experiment}")

    def handshake(self, grid: Grid, *, wanted: int, needed: int, among: Sequence[str] | None = None) -> list[str]:
        """Greet any node not yet known, and return the sites that are online."""
        progress = self.progress

        def greeting(node: int) -> Message:
            request = self._request(list(progress.introductions), integers(self.initial))
            config = ConfigRecord({**self.app_config, **request.config()})
            content = RecordDict({ARRAYS: to_record(floats(self.initial)), CONFIG: config})
            return Message(content, node, MessageType.QUERY)

        timeout = self.plan.federation.start_timeout
        present = self.roster.assemble(grid, greeting, timeout, wanted=wanted, needed=needed, among=among)
        progress.introductions |= self.roster.introductions
        progress.mean_samples = progress.mean_samples or fmean(site.size for site in progress.introductions.values())
        return present

    def begin(self, grid: Grid) -> list[str]:
        return self.handshake(grid, wanted=self.wanted, needed=self.quorum.to_start)

    def screen(self, grid: Grid, ask: Ask, checkpoint: Callable[[], None]) -> None:
        """Any exchanges before round 1."""

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if server_round > self.plan.rounds:
            raise FederationError(
                f"the strategy was told num_rounds={self.plan.rounds}, and this is round {server_round}"
            )
        if not self.roster.nodes:  # under Flower's own `start`, this is the first that we hear of the run
            self.initial = self.initial or to_tensors(arrays)
            if ignored := ignored_settings(self.plan):
                notices.warn(ignored)
        self._set_buffers_aside(arrays)
        fewest = self.quorum.to_aggregate
        present = self.handshake(grid, wanted=fewest, needed=fewest) if self.roster.nodes else self.begin(grid)
        chosen = self._sample(present, server_round, self.plan.federation.fraction, self.quorum.to_sample)
        return self._send(chosen, server_round, MessageType.TRAIN, arrays, config)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        progress, exchange = self.progress, self.exchange
        updates = self._collect(server_round, replies)
        self._take_totals()
        if not updates:
            progress.round, exchange.lost = server_round, True
            exchange.metrics.clear()
            return None, None
        members = self._not_out(updates)[: exchange.members]
        weights, buffers = [updates[name][0] for name in members], [own for _, own in updates.values()]
        progress.note_scores(exchange.metrics)
        last = server_round == self.plan.rounds
        combined = exchange.weights if exchange.like else {}
        if exchange.like and members:
            combined = self._aggregate(weights, list(map(self._size, members)), last=last)
        progress.buffers |= {key: torch.stack([site[key] for site in buffers]).amax(0) for key in buffers[0]}
        progress.accepted |= dict.fromkeys(updates, server_round)
        progress.round = server_round
        return to_record(combined), weighted_means(exchange.metrics)

    def _size(self, name: str) -> int:
        return int(self.exchange.metrics[name].get("num-examples", 1))

    def _not_out(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name not in self.progress.openly_out]

    def _collect(self, round: int, replies: Iterable[Message]) -> Updates:
        like = self.exchange.like | self.exchange.sums_like
        updates = dict(self._accept(replies, lambda reply: read_weights(reply, floats(like), integers(like))))
        if len(updates) < self.quorum.to_aggregate:
            count = f"{len(updates)} of the {self.quorum.to_aggregate}"
            raise FederationError(f"round {round} has {count} replies that it needs: {self._causes()}")
        if len(updates) == len(self.inquiry.analyses.sites):
            self.exchange.totals = added([apart(weights)[1] for weights, _ in updates.values()])
        return {name: (apart(weights)[0], buffers) for name, (weights, buffers) in updates.items()}

    def _take_totals(self) -> None:
        """A site that cannot compute an analysis would otherwise be left out of every round that asks for it."""
        if REFUSALS["analysis"] in self.exchange.left_out.values():
            raise FederationError(f"the analyses cannot go on: {self._causes()}")
        if self.exchange.totals:
            self.inquiry.take(self.exchange.totals)

    def configure_analyses(self, grid: Grid) -> list[Message]:
        """An exchange that carries only the analyses. There is none if they are done, or cannot be."""
        numbers, sites = extra_rounds(self.plan)[self.progress.extra_exchanges :], self.inquiry.analyses.sites
        if not (self.inquiry.request and numbers) or len(self.handshake(grid, wanted=1, needed=1)) < len(sites):
            return []
        self.exchange = Exchange()
        return self._with_analyses(sites, numbers[0], MessageType.TRAIN, ArrayRecord(), ConfigRecord())

    def aggregate_analyses(self, replies: Iterable[Message]) -> None:
        try:
            self._collect(extra_rounds(self.plan)[self.progress.extra_exchanges], replies)
        except FederationError as error:
            notices.warn(f"{error}. That exchange is lost")
        self._take_totals()
        self.progress.extra_exchanges += 1

    def _causes(self) -> str:
        away = {name: "is offline" for name in self.quorum.names or () if name not in self.roster.nodes}
        return "; ".join(f"{name} {why}" for name, why in (away | self.exchange.left_out).items())

    def _aggregate(self, updates: Sequence[Tensors], sizes: list[int], *, last: bool) -> Tensors:
        """The method's rule, on each fold apart. A fit that has converged stays, however many rounds follow."""
        method, progress = self.method, self.progress
        sites = len(self.quorum.names or progress.introductions) - progress.stayed_out
        folds = zip(
            *(unpack(x, self.plan.cross_validation) for x in (progress.server_state, self.exchange.weights, *updates)),
            strict=True,
        )
        steps = []
        for place, (state, sent, *replies) in enumerate(folds):
            if place in progress.converged:
                steps.append((state, sent))
                continue
            steps.append(method.aggregate(state, Payloads(sent, replies, sizes, sites, last)))
            if self.plan.plus.early_stop and len(replies) == sites and method.converged(sent, steps[-1][1]):
                progress.converged.append(place)
        progress.server_state = pack([state for state, _ in steps])
        return pack([broadcast for _, broadcast in steps])

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if server_round < self.plan.rounds:
            self.exchange = Exchange()
            return []
        unclosed = [name for name in self.handshake(grid, wanted=1, needed=1) if name not in self.progress.closed]
        return self._send(unclosed, server_round + 1, MessageType.EVALUATE, arrays, config)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        if not (parts := dict(self._accept(replies, lambda reply: read_part(reply, self.plan)))):
            return None
        self.progress.group_sums |= {name: part for name, part in parts.items() if part}
        self.progress.closed |= self.exchange.metrics
        return weighted_means(self.exchange.metrics)

    def check_closed(self, remedy: str = "") -> None:
        if absent := self.unclosed:
            causes = "; ".join(f"{name} {self.exchange.left_out.get(name, 'is offline')}" for name in absent)
            text = f"{'not every' if self.progress.closed else 'no'} site has its final model: {causes}{remedy}"
            if len(self.progress.closed) < self.quorum.to_close:
                raise FederationError(text)
            notices.warn(text)

    def save_proxy(self, path: Path, weights: Tensors) -> None:
        """From the last broadcast's floating-point weights."""
        plan = self.plan
        last = unpack(weights | self.progress.buffers, plan.cross_validation)[-1]
        with replacing(path) as scratch:
            about = {"format_version": "1", "method": plan.method, "round": str(self.progress.round)}
            if isinstance(plan, Settings):
                about["settings"] = json.dumps(plan.as_published())
            save_file(self._published(last), scratch, about)

    def _published(self, broadcast: Tensors) -> Tensors:
        return self.method.published(broadcast)

    def _sample(self, present: list[str], round: int, fraction: float, fewest: int) -> list[str]:
        count = sample_size(len(present), fraction, fewest)
        return sorted(present, key=lambda name: derive(self.plan.seed, "sample", round, name))[:count]

    def _set_buffers_aside(self, arrays: ArrayRecord) -> None:
        """In place, since a wrapper holds this very record and compares it with each reply, array by array."""
        for key in [key for key, array in arrays.items() if not array.dtype.startswith("float")]:
            self.progress.buffers[key] = torch.from_numpy(arrays.pop(key).numpy())

    def _request(self, names: Sequence[str], buffers: Tensors, round: int = 0, cohort: Offers | None = None) -> Request:
        progress = self.progress
        return Request(
            experiment=progress.experiment,
            plan=self.plan.model_dump(mode="json"),
            simulation=self.simulation,
            encoder=self.roster.encoder,
            accepted={name: progress.accepted.get(name, 0) for name in names},
            precisions={name: progress.introductions[name].precision for name in names},
            round=round,
            mean_samples=progress.mean_samples if round else 0.0,
            buffers={key: value.tolist() for key, value in buffers.items()},
            cohort=cohort or {},
            screening=progress.screening,
        )

    def _send(
        self, names: list[str], round: int, kind: str, arrays: ArrayRecord, config: ConfigRecord
    ) -> list[Message]:
        weights = to_tensors(arrays)
        self.exchange = Exchange(weights, update_like(self.plan, weights | self.progress.buffers))
        return self._with_analyses(names, round, kind, arrays, config)

    def _with_analyses(
        self, names: Sequence[str], round: int, kind: str, arrays: ArrayRecord, config: ConfigRecord
    ) -> list[Message]:
        analyses, request = self.inquiry.analyses, self.inquiry.request
        if request and round > 0 and kind == MessageType.TRAIN and len(names) == len(analyses.sites):
            self.exchange.sums_like, arrays = analyses.like(request), ArrayRecord({**arrays, **to_record(request)})
        return self.exchange.send(self._messages(names, round, kind, arrays, config))

    def _messages(
        self,
        names: Iterable[str],
        round: int,
        kind: str,
        arrays: ArrayRecord,
        config: ConfigRecord,
        cohort: Offers | None = None,
    ) -> dict[str, Message]:
        progress = self.progress

        def message(name: str) -> Message:
            request = self._request([name], progress.buffers, round, cohort).config()
            own = ConfigRecord({**self.app_config, **config, **request, "server-round": min(round, self.plan.rounds)})
            content = RecordDict({ARRAYS: arrays, CONFIG: own})
            return Message(
                content, self.roster.nodes[name], kind, group_id=str(round), ttl=self.plan.federation.round_timeout
            )

        # The largest sites go first, so that none is still at work when the others have finished.
        order = sorted(names, key=lambda name: -progress.introductions[name].size)
        return {name: message(name) for name in order}

    def _accept(self, replies: Iterable[Message], read: Callable[[Message], Read]) -> Iterator[tuple[str, Read]]:
        """The sound replies to this exchange's own messages, by name. A late reply answers none of them."""
        exchange = self.exchange
        answers = {reply.metadata.reply_to_message_id: reply for reply in replies}
        for name, message in sorted(exchange.sent.items()):
            try:
                if (reply := answers.get(message.metadata.message_id)) is None:
                    raise BadReplyError("did not answer in time")
                counted = self.roster.counted and name not in exchange.metrics and int(message.metadata.group_id) > 0
                metrics = read_metrics(reply, name, counted=counted)
                declared = self.progress.introductions[name].num_examples
                if declared and metrics.get("num-examples", declared) != declared:
                    raise BadReplyError(
                        f"reported {metrics['num-examples']} training samples after declaring {declared}"
                    )
                content = read(reply)
            except BadReplyError as error:
                exchange.left_out[name] = str(error)
                notices.warn(f"site {name} {error}; it is left out of this exchange")
                continue
            exchange.metrics.setdefault(name, metrics)
            if STAYS_OUT in metrics and name not in self.progress.openly_out:
                self.progress.openly_out.append(name)
                vars(self).pop("inquiry", None)  # the analyses need every site
                notices.warn(f"site {name} stays out: its data differ grossly from most sites', and its log says how")
            exchange.bytes_up += size_of(reply.content)
            yield name, content


def weighted_means(metrics: SiteMetrics) -> MetricRecord:
    """Each metric over the sites that reported it, weighted by training samples. Counts are summed."""
    record = MetricRecord()
    for key in sorted({key for site in metrics.values() for key in site if not key.startswith("delta-")}):
        values, sizes = zip(
            *((site[key], site.get("num-examples", 1)) for site in metrics.values() if key in site), strict=True
        )
        record[key] = sum(values) if key.startswith("num-") else fmean(values, sizes)
    return record
