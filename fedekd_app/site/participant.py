"""A site's part in each exchange: load its state, take every fold through the round, and store the new state."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

import numpy as np
import torch

from fedekd_app.config.plan import Plan
from fedekd_app.distill.opinion_pool import Trust
from fedekd_app.errors import MissingStateError, SettingsError, StateError
from fedekd_app.evaluation.metrics import Labels
from fedekd_app.evaluation.subgroups import BY_GROUP
from fedekd_app.evaluation.suppression import TELL_CLASS_SIZES, blurred, has_small_class
from fedekd_app.methods.backward import WRONG_LABELS
from fedekd_app.methods.registry import method_for
from fedekd_app.methods.statistics.analyses import Analyses, extra_rounds
from fedekd_app.seeds import derive
from fedekd_app.site import migration
from fedekd_app.site.final_exchange import close
from fedekd_app.site.fold import Fold, Metrics
from fedekd_app.site.fold_packs import pack, unpack
from fedekd_app.site.screened import announce, judged
from fedekd_app.site.setup import SiteSetup
from fedekd_app.site.standing import STAYS_OUT, VOTE, Screening, Standing
from fedekd_app.site.store import SiteState, Store, Turn
from fedekd_app.storage.tensorfile import Tensors, checksum, group, nest


@dataclass(frozen=True)
class Participant:
    name: str
    plan: Plan
    setup: SiteSetup
    store: Store
    screening: Screening = field(default_factory=Screening)
    standing: Standing = field(default_factory=Standing)

    @property
    def stays_out(self) -> bool:
        return bool(self.standing.advice)

    def join(self, accepted: int, initial: Tensors) -> None:
        """Write the round-0 state, or check the state that an interrupted experiment goes on from."""
        earlier = self.store.load(accepted) if accepted or self.store.rounds() else None
        if earlier and not earlier[1].is_version_1:
            return
        folds = self._begun(initial)
        history = migration.adopt(folds[0], *earlier) if earlier else []
        self._save(accepted, accepted, folds, {}, history, "")

    def _begun(self, initial: Tensors) -> list[Fold]:
        folds = self._folds(initial=True)
        for fold in folds:
            fold.begin(initial)
            fold.data.inherit(fold.arms)
        return folds

    def screened(self, screening: Screening, round: int, votes: Tensors) -> "Participant":
        """With its standing, which the first votes that it is sent decide. Other votes could probe its data."""
        if round == VOTE:
            return self
        if standing := Standing.stored(self.store.folder):
            return replace(self, screening=screening, standing=standing)
        if not votes:
            raise MissingStateError(f"{self.store.folder} no longer says whether this site stays out")
        setup = self.setup
        standing = judged(setup.portrait(), votes, voted=self.name in screening.voters, confirmed=setup.confirmed)
        decided = replace(self, screening=screening, standing=standing)
        if decided.stays_out:  # its arms are others then
            decided._save(0, 0, decided._begun(setup.own_start()), {}, [], "")
        standing.save(self.store.folder)
        announce(standing)
        return decided

    def ballot(self) -> Tensors:
        return self.setup.portrait().ballot()

    def poll(self) -> Tensors:
        """Its part in the counts of the sites that take part, and of their samples."""
        if not self.plan.privacy.secure_sum:
            raise SettingsError("only a secure sum has a poll")
        return {"poll": torch.tensor([1, self.setup.size], dtype=torch.float64) * (not self.stays_out)}

    def said_in(self, round: int) -> Metrics:
        """What the screening adds to its figures. A site that no poll hid would show by its part anyway."""
        said: Metrics = {STAYS_OUT: 1} if self.stays_out and self.name not in self.screening.polled else {}
        if self.plan.screens and round == self.plan.rounds + 1:  # the handshake may have kept this back
            said["num-validation"] = len(self.setup.folds[0].samples["validation"])
        return said

    def update(self, round: int, accepted: int, broadcast: Tensors, mean_samples: float) -> tuple[Tensors, Metrics]:
        """Train on from round `accepted`'s state, dropping any later work whose reply the server never counted."""
        request = f"from {accepted} with {checksum(broadcast)}"
        if earlier := self.store.answered(round, request):
            return group(earlier[0], "reply"), self._to_send(earlier[1].history[-1].metrics)
        tensors, state = self.store.load(accepted)
        folds, history = self._folds(mean_samples=mean_samples), state.history
        for fold, own, kept in zip(folds, unpack(tensors, self.plan.cross_validation), state.folds or (), strict=True):
            fold.load(own, kept)
        closing = round > self.plan.rounds
        try:
            reply, history = self._step(folds, round, broadcast, history)
        except Exception as error:
            if not (closing and folds[0].hides_failure) or isinstance(error, StateError | OSError):
                raise
            # The state is stored as after any closing, or the next request would tell the two apart.
            logging.getLogger("fedekd.site").exception("the closing failed, so this site has no final model")
            reply, history, request = {}, [*history, Turn(round=round, metrics={})], ""
        self._save(round, accepted, [] if closing else folds, reply, history, request)
        return reply, self._to_send(history[-1].metrics)

    def sums(self, round: int, request: Tensors) -> Tensors:
        """This site's part of what the plan's analyses ask for."""
        extra = round in extra_rounds(self.plan)
        if not (request or extra):
            return {}
        analyses = Analyses.of(self.plan, self.screening.hidden)
        if not (extra or round <= self.plan.rounds) or not analyses.like(request):
            raise SettingsError(f"the plan has no such analyses in round {round}")
        return analyses.like(request) if self.stays_out else analyses.answer(request, self.setup.cohort())

    def _to_send(self, metrics: Metrics) -> Metrics:
        task, metrics = self.plan.task, {name: value for name, value in metrics.items() if name != WRONG_LABELS}
        # Under ε no score leaves, and no reply may depend on whether the labels can be read.
        if self.setup.discreet and not self.plan.privacy.epsilon and task.classes and task.metric in TELL_CLASS_SIZES:
            for split in ("validation", "test"):
                parts = [fold.labels[split].targets for fold in self.setup.folds if split in fold.labels]
                if parts and has_small_class(Labels(task, np.concatenate(parts)), task.outputs):
                    return blurred(metrics)
        return metrics

    def _step(self, folds: list[Fold], round: int, broadcast: Tensors, past: list[Turn]) -> tuple[Tensors, list[Turn]]:
        """The weights to send, and the history with this round's metrics."""
        parts, done = unpack(broadcast, self.plan.cross_validation), past[-1].round if past else 0
        steps = [fold.step(round, part, done) for fold, part in zip(folds[:-1], parts[:-1], strict=True)]
        folds[-1].follow(folds[:-1])
        steps.append(folds[-1].step(round, parts[-1], done))
        reply, metrics = pack([payload for payload, _ in steps]), _over_folds([metrics for _, metrics in steps])
        if round > self.plan.rounds:
            curve = [{"round": turn.round, **turn.metrics} for turn in past]
            announce(self.standing)
            metrics |= {"stayed-out": 1} if self.stays_out else {}  # it leaves only with the scores, which show as much
            outcome = close(folds, metrics, [*curve, {"round": round, **metrics}])
            self.setup.publish(replace(outcome, stayed_out=self.standing.advice))
            reply = {} if outcome.group_sums is None else {BY_GROUP: torch.from_numpy(outcome.group_sums)}
        elif self.setup.sends_noise:
            reply = _noise_like(reply, derive(self.plan.seed, self.name, round))
        return reply, [*past, Turn(round=round, metrics=metrics)]

    def _folds(self, *, initial: bool = False, mean_samples: float = 0.0) -> list[Fold]:
        method, setup = method_for(self.plan), self.setup
        private = setup.new_private(initial)
        learners = [*(private.copy() for _ in setup.folds[1:]), private]
        trusts: dict[tuple[str, int], list[Trust]] = {}
        out, hidden = self.stays_out, self.screening.hidden
        return [
            Fold(self.name, self.plan, method, setup, data, learner, mean_samples, trusts, out, hidden)
            for data, learner in zip(setup.folds, learners, strict=True)
        ]

    def _save(
        self, round: int, accepted: int, folds: Sequence[Fold], reply: Tensors, history: list[Turn], request: str
    ) -> None:
        stored = [fold.stored() for fold in folds]
        tensors = pack([part for part, _ in stored] or [{}]) | nest({"reply": reply})
        state = SiteState(history=history, request=request, folds=[part for _, part in stored])
        self.store.save(round, tensors, state, accepted=accepted)


def _over_folds(folds: Sequence[Metrics]) -> Metrics:
    """Times add up. Anything else is the mean over the folds that have it."""
    values = {key: [fold[key] for fold in folds if key in fold] for fold in folds for key in fold}
    return {key: sum(found) if key.endswith("seconds") else fmean(found) for key, found in values.items()}


def _noise_like(weights: Tensors, seed: int) -> Tensors:
    generator = torch.Generator().manual_seed(seed)

    def noise(key: str, value: torch.Tensor) -> torch.Tensor:
        drawn = torch.randn(value.shape, generator=generator) * float(value.square().mean().sqrt())
        return drawn.abs() if key.endswith("running_var") else drawn

    return {key: noise(key, value) if value.is_floating_point() else value for key, value in weights.items()}
