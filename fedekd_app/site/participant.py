"""A site's part in each exchange: load its state, take every fold through the round, and store the new state."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import torch

from fedekd_app.config.plan import Plan
from fedekd_app.methods.registry import method_for
from fedekd_app.seeds import derive
from fedekd_app.site import migration
from fedekd_app.site.arms import Note
from fedekd_app.site.closing import close
from fedekd_app.site.fold import Fold, Metrics
from fedekd_app.site.packing import pack, unpack
from fedekd_app.site.setup import SiteSetup
from fedekd_app.site.store import Store
from fedekd_app.tensorfile import Tensors, checksum, group, nest


@dataclass(frozen=True)
class Participant:
    name: str
    plan: Plan
    setup: SiteSetup
    store: Store

    def join(self, accepted: int, initial: Tensors) -> None:
        """Write the round-0 state, or check the state that an interrupted experiment goes on from."""
        earlier = self.store.load(accepted) if accepted or self.store.rounds() else None
        if earlier and not migration.is_version_1(earlier[1]):
            return
        folds = self._folds(initial=True)
        for fold in folds:
            fold.begin(initial)
            fold.data.inherit(fold.arms)
        history = migration.adopt(folds[0], *earlier) if earlier else []
        self._save(accepted, accepted, folds, {}, {"history": history, "request": ""})

    def update(self, round: int, accepted: int, broadcast: Tensors, mean_samples: float) -> tuple[Tensors, Metrics]:
        """Train on from round `accepted`'s state, dropping any later work whose reply the server never counted."""
        request = f"from {accepted} with {checksum(broadcast)}"
        if earlier := self.store.answered(round, request):
            return group(earlier[0], "reply"), earlier[1]["history"][-1]["metrics"]
        tensors, note = self.store.load(accepted)
        folds, steps = self._folds(mean_samples=mean_samples), []
        parts = (unpack(packed, self.plan.cross_validation) for packed in (tensors, broadcast))
        for fold, stored, own_tensors, own_broadcast in zip(folds, note["folds"], *parts, strict=True):
            fold.load(own_tensors, stored)
            steps.append(fold.step(round, own_broadcast))
        reply, metrics = pack([payload for payload, _ in steps]), _over_folds([metrics for _, metrics in steps])
        history: list[Note] = [*note["history"], {"round": round, "metrics": metrics}]
        if round > self.plan.rounds:
            self.setup.publish(close(folds, metrics, [{"round": row["round"], **row["metrics"]} for row in history]))
            folds, reply = [], {}
        elif self.setup.sends_noise:
            reply = _noise_like(reply, derive(self.plan.seed, self.name, round))
        self._save(round, accepted, folds, reply, {"history": history, "request": request})
        return reply, metrics

    def _folds(self, *, initial: bool = False, mean_samples: float = 0.0) -> list[Fold]:
        method, setup = method_for(self.plan), self.setup
        private = setup.new_private(initial)
        learners = [*(private.copy() for _ in setup.folds[1:]), private]
        return [
            Fold(self.name, self.plan, method, setup, data, learner, mean_samples)
            for data, learner in zip(setup.folds, learners, strict=True)
        ]

    def _save(self, round: int, accepted: int, folds: Sequence[Fold], reply: Tensors, note: Note) -> None:
        stored = [fold.stored() for fold in folds]
        tensors = pack([part for part, _ in stored] or [{}]) | nest({"reply": reply})
        self.store.save(round, tensors, note | {"folds": [part for _, part in stored]}, accepted=accepted)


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
