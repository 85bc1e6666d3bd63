"""One method carried through the rounds at one site: with the federation, or as if this were the only site."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedekd_app.methods.averaging import Payloads
from fedekd_app.methods.interface import Candidates, Method, SiteRound, State
from fedekd_app.models.wrappers import Member
from fedekd_app.site.store import ArmState
from fedekd_app.site.updates import floats, fold_update_like, integers
from fedekd_app.storage import tensorfile
from fedekd_app.storage.tensorfile import Tensors, group, nest

#: What a fold keeps beside its tensors, by role.
Note = dict[str, ArmState]


@dataclass
class Arm:
    method: Method[Any]
    state: State
    #: Set by the closing exchange.
    candidates: Candidates = field(default_factory=dict)

    def step(self, broadcast: Tensors, site: SiteRound) -> Tensors:
        """Returns the weights to send: none at the close."""
        if site.round > site.rounds:
            self.candidates = self.method.finalize(self.state, broadcast, site)
            return {}
        state, payload = self.method.client_update(self.state, broadcast, site)
        self.state = replace(state, fresh=False)
        return payload

    def step_at_home(self, broadcast: Tensors, site: SiteRound) -> None:
        self.state = replace(self.method.local_update(self.state, broadcast, site), fresh=False)

    def stop_after(self, last_turn: int | None) -> None:
        self.state = replace(self.state, last_turn=self.state.last_turn or last_turn)

    def stored(self) -> tuple[Tensors, ArmState]:
        private = self.state.private.state() if self.method.keeps_private else {}
        kept = ArmState(fresh=self.state.fresh, last_turn=self.state.last_turn, evidence=self.state.evidence)
        return nest({"private": private, "tensors": self.state.tensors}), kept

    def load(self, tensors: Tensors, kept: ArmState) -> None:
        if self.method.keeps_private:
            self.state.private.load(group(tensors, "private"))
        self.state = State(self.state.private, group(tensors, "tensors"), kept.fresh, kept.last_turn, kept.evidence)


@dataclass
class SoloArm(Arm):
    """A federation of one, whose server is the site itself. It trains every round, and makes up any that it missed."""

    broadcast: Tensors = field(default_factory=dict)
    server: Tensors = field(default_factory=dict)
    #: Its metrics in each round so far.
    history: list[dict[str, float]] = field(default_factory=list)
    #: From its validation scores so far, whether it would stop early. It does so only once the federation has:
    #: one site's scores are noisier than their mean, and stopping sooner on them would flatter joining.
    stops: Callable[[list[float]], bool] = lambda scores: False
    #: Whether its fit may converge before the last round, and whether it has.
    converges: bool = False
    converged: bool = False
    #: Where a study's cells share this arm, as it stands before the closing.
    lent: Path | None = None

    def catch_up(self, round: int, site_in: Callable[[int], SiteRound]) -> dict[str, float]:
        """Returns that round's metrics."""
        if self.lent and len(self.history) < round and self.lent.exists():
            tensors, note = tensorfile.load(self.lent)
            self.load(tensors, ArmState.model_validate(note))
        for missed in range(len(self.history) + 1, round + 1):
            site = _only(site_in(missed))
            if missed <= site.rounds < round and self._stopped:
                self.history.append(self.history[-1])
                continue
            if self.converged and missed <= site.rounds:
                self.step_at_home(self.broadcast, site)
            elif (payload := self.step(self.broadcast, site)) and self.method.payload().up != "nothing":
                self._serve(payload, site)
            self.history.append(site.metrics)
            if self.lent and missed == site.rounds:
                tensors, kept = self.stored()
                tensorfile.save(self.lent, tensors, kept.model_dump())
        return self.history[round - 1]

    @property
    def _stopped(self) -> bool:
        return self.stops([metrics["val-score"] for metrics in self.history if "val-score" in metrics])

    def _serve(self, payload: Tensors, site: SiteRound) -> None:
        """As the real server does: it sees contiguous copies, and leaves integer buffers out of the method's rule."""
        payload = {
            key: payload[key].detach().to("cpu", copy=True, memory_format=torch.contiguous_format) for key in payload
        }
        like = fold_update_like(self.method, self.broadcast)
        update = {key: payload[key].to(value.dtype) for key, value in floats(like).items()}
        last = site.round == site.rounds
        payloads = Payloads(floats(self.broadcast), [update], [len(site.train)], 1, last)
        self.server, combined = self.method.aggregate(self.server, payloads)
        self.converged = self.converges and self.method.converged(payloads.sent, combined)
        self.broadcast = integers(self.broadcast) | {key: payload[key] for key in integers(like)} | combined

    def stored(self) -> tuple[Tensors, ArmState]:
        tensors, kept = super().stored()
        kept.history, kept.converged = self.history, self.converged
        return tensors | nest({"broadcast": self.broadcast, "server": self.server}), kept

    def load(self, tensors: Tensors, kept: ArmState) -> None:
        super().load(tensors, kept)
        self.broadcast, self.server = group(tensors, "broadcast"), group(tensors, "server")
        self.history, self.converged = kept.history, kept.converged


def _only(site: SiteRound) -> SiteRound:
    return replace(site, mean_samples=len(site.train), pooled=lambda: (site.train, True), exposed=False)


@dataclass
class Twin(SoloArm):
    """The private model on its labels alone. A study's cells share finished twins, through the file at `shared`."""

    shared: Path | None = None
    test_outputs: Tensor | None = None

    def catch_up(self, round: int, site_in: Callable[[int], SiteRound]) -> dict[str, float]:
        if not (self.shared and self.shared.exists()):
            return super().catch_up(round, site_in)
        tensors, note = tensorfile.load(self.shared)
        if round == len(note["history"]):
            self.state.private.model.load_state_dict(group(tensors, "model"))
            self.candidates, self.test_outputs = (
                {"private": Member(self.state.private.model)},
                tensors.get("test/outputs"),
            )
        return dict(note["history"][round - 1])

    def lend(self, test_outputs: Tensor | None) -> None:
        if self.shared and not self.shared.exists():
            test = {} if test_outputs is None else {"outputs": test_outputs}
            tensors = nest({"model": self.state.private.model.state_dict(), "test": test})
            tensorfile.save(self.shared, tensors, {"history": self.history})
