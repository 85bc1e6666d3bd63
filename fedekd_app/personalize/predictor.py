"""A site's final predictor. Both arms come through here, whatever the method."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, geometric_mean
from typing import Self

import torch
from torch import Tensor

from fedekd_app.config.sections import Personalize
from fedekd_app.methods.interface import Candidates, SiteRound
from fedekd_app.models.wrappers import Blend, Member
from fedekd_app.personalize.evidence import JUDGED_BY_LOSS, Calibration, Judge, calibrations
from fedekd_app.personalize.weighing import blend_weights, calibrate
from fedekd_app.seeds import derive
from fedekd_app.training.loop import Learner, LocalEpochs
from fedekd_app.training.samples import outputs_on

_FINE_TUNE_LR = 1e-3


@dataclass(frozen=True)
class Choices:
    """All that validation data decided."""

    epochs: int
    weights: dict[str, float]
    calibration: Calibration
    fell_back: bool = False

    @classmethod
    def typical(cls, folds: Sequence[Self]) -> Self:
        """For a model that is fitted on all rows, and so has none left to choose by."""
        temperatures, tilts = zip(*(fold.calibration for fold in folds), strict=True)
        return cls(
            round(fmean(fold.epochs for fold in folds)),
            {role: fmean(fold.weights[role] for fold in folds) for role in folds[0].weights},
            Calibration(geometric_mean(temperatures), fmean(tilts)),
            2 * sum(fold.fell_back for fold in folds) > len(folds),
        )


@dataclass(frozen=True)
class Predictor:
    members: dict[str, Member]
    choices: Choices


@dataclass(frozen=True)
class Personalizer:
    settings: Personalize
    judge: Judge
    site: SiteRound

    @property
    def needs_validation(self) -> bool:
        asked = (self.settings.blend, self.settings.fine_tune_epochs, self.settings.fall_back)
        return any(asked) or bool(calibrations(self.judge.task, self.judge.metric))

    def predictor(self, candidates: Candidates, given: Choices | None = None) -> Predictor:
        """Fine-tune, blend and calibrate: on validation data, or as `given`."""
        blends, twin = self.settings.blend, self.site.twin
        members = {role: member for role, member in candidates.items() if blends or member.weight}
        last = list(members)[-1]  # the federation's model, where there are two
        members[last], epochs = self._fine_tuned(members[last], given.epochs if given else None)
        if blends and twin is not None:
            members["twin"] = Member(twin)
        choices = given or self._choose(members, epochs)
        temperature, tilt = choices.calibration

        def final(role: str, member: Member) -> Member:
            offset = member.offset
            if tilt:
                shift = -tilt * self.judge.prior(self._outputs(member))
                offset = shift if offset is None else offset.cpu() + shift
            return Member(member.model, choices.weights[role] / temperature, offset)

        return Predictor({role: final(role, member) for role, member in members.items()}, choices)

    def prefers(self, first: Predictor, second: Predictor) -> bool:
        outputs, targets = self._validated([first.members, second.members])
        return bool(self.judge.marginal(outputs[:, 0], targets) > self.judge.marginal(outputs[:, 1], targets))

    def _choose(self, members: Mapping[str, Member], epochs: int) -> Choices:
        weights, calibration = {role: member.weight for role, member in members.items()}, Calibration()
        blends, calibrates = self.settings.blend and len(members) > 1, calibrations(self.judge.task, self.judge.metric)
        if blends or calibrates:
            outputs, targets = self._validated([{role: replace(one, weight=1.0)} for role, one in members.items()])
            if blends:
                weights = dict(zip(members, blend_weights(self.judge, list(members), outputs, targets), strict=True))
            if calibrates:
                blended = torch.einsum("smo,m->so", outputs, torch.tensor(list(weights.values())))
                calibration = calibrate(self.judge, blended, targets)
        return Choices(epochs, weights, calibration)

    def _validated(self, predictors: Sequence[Mapping[str, Member]]) -> tuple[Tensor, Tensor]:
        """Samples × predictors × outputs, and the labels. One pass serves all, since a user's loader may shuffle."""
        frozen = [self.site.engine.exact().frozen(Blend(members)) for members in predictors]
        outputs, targets = outputs_on(self.site.validation, lambda x: torch.stack([model(x) for model in frozen], 1))
        return outputs.cpu(), targets.cpu()

    def _outputs(self, member: Member) -> int:
        return self.site.engine.frozen(member.model)(next(self.site.train.in_order())[0][:2]).shape[1]

    def _fine_tuned(self, member: Member, given: int | None) -> tuple[Member, int]:
        """A copy after the best number of epochs on the site's labels, which may be none."""
        site, most = self.site, self.settings.fine_tune_epochs or 0
        if not most or given == 0:
            return member, 0
        tuned = Member(copy.deepcopy(member.model), 1.0, member.offset)
        training = site.training.model_copy(update={"lr": self.settings.fine_tune_lr or _FINE_TUNE_LR})
        learner = Learner.fresh(Blend({"tuned": tuned}), training, site.engine)
        schedule = LocalEpochs(derive(site.seed, site.name, "fine-tune"), 0, 1, most)

        def merit(epochs: int) -> float:
            if given:
                return epochs
            outputs, targets = outputs_on(site.validation, learner.frozen())
            if self.judge.metric.name in JUDGED_BY_LOSS:
                return -float(site.label_loss(outputs, targets))
            return float(self.judge.marginal(outputs.cpu(), targets.cpu()))

        highest, best = merit(0), (member, 0)
        for epoch in range(given or most):
            site.fit_labels(learner, schedule.epoch(epoch))
            if (value := merit(epoch + 1)) > highest:
                highest, best = value, (replace(member, model=copy.deepcopy(tuned.model)), epoch + 1)
        return best
