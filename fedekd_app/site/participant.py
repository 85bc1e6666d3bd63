"""A site's part in each exchange: load its state, take every fold through the round, and store the new state."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import torch

from fedekd_app.config.plan import Plan
from fedekd_app.distill.opinion_pool import Trust
from fedekd_app.errors import SettingsError, StateError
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
from fedekd_app.site.setup import SiteSetup
from fedekd_app.site.store import SiteState, Store, Turn
from fedekd_app.storage.tensorfile import Tensors, checksum, group, nest


@dataclass(frozen=True)
class Participant:
    name: str
    plan: Plan
    setup: SiteSetup
    store: Store

    def join(self, accepted: int, initial: Tensors) -> None:
        """Write the round-0 state, or check the state that an interrupted experiment goes on from."""
        earlier = self.store.load(accepted) if accepted or self.store.rounds() else None
        if earlier and not earlier[1].is_version_1:
            return
        folds = self._folds(initial=True)
        for fold in folds:
            fold.begin(initial)
            fold.data.inherit(fold.arms)
        history = migration.adopt(folds[0], *earlier) if earlier else []
        self._save(accepted, accepted, folds, {}, history, "")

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
        if not (extra or round <= self.plan.rounds) or not (analyses := Analyses.of(self.plan)).like(request):
            raise SettingsError(f"the plan has no such analyses in round {round}")
        return analyses.answer(request, self.setup.cohort())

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
            self.setup.publish(outcome := close(folds, metrics, [*curve, {"round": round, **metrics}]))
            reply = {} if outcome.group_sums is None else {BY_GROUP: torch.from_numpy(outcome.group_sums)}
        elif self.setup.sends_noise:
            reply = _noise_like(reply, derive(self.plan.seed, self.name, round))
        return reply, [*past, Turn(round=round, metrics=metrics)]

    def _folds(self, *, initial: bool = False, mean_samples: float = 0.0) -> list[Fold]:
        method, setup = method_for(self.plan), self.setup
        private = setup.new_private(initial)
        learners = [*(private.copy() for _ in setup.folds[1:]), private]
        trusts: dict[tuple[str, int], list[Trust]] = {}
        return [
            Fold(self.name, self.plan, method, setup, data, learner, mean_samples, trusts)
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
