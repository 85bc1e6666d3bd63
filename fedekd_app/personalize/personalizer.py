"""A site's final predictor. Both arms come through here, whatever the method."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean, geometric_mean
from typing import Self

import torch
from torch import Tensor, nn

from fedekd_app.config.catalogue import FINE_TUNE_LR
from fedekd_app.config.sections import Personalize
from fedekd_app.evaluation.metrics import METRICS
from fedekd_app.evaluation.operating_point import ADJUSTED_METRICS
from fedekd_app.methods.interface import Candidates, SiteRound, no_vectors
from fedekd_app.models.wrappers import Blend, Member
from fedekd_app.personalize.boosting import boost
from fedekd_app.personalize.evidence import Calibration, Scorer
from fedekd_app.personalize.pupil import Pupil
from fedekd_app.personalize.stacking import (
    blend_weights,
    cross_validated_teams,
    fit_temperature,
    fit_tilt,
    network_teams,
)
from fedekd_app.seeds import derive
from fedekd_app.training.additive_fits import AdditiveFits
from fedekd_app.training.engine import Engine
from fedekd_app.training.linear import LinearFits
from fedekd_app.training.loop import Learner, LocalEpochs
from fedekd_app.training.samples import Samples, outputs_on
from fedekd_app.training.vectors import Standard

#: A proxy with curves has already taken in the site's own departures, so any other member needs more evidence.
_DOUBT_BESIDE_CURVES = 10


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
class Personalized:
    members: dict[str, Member]
    choices: Choices


@dataclass(frozen=True)
class Personalizer:
    settings: Personalize
    scorer: Scorer
    site: SiteRound
    new_linear: Callable[[], nn.Module] = no_vectors
    #: False where a goal sets the threshold, and on a benchmark, whose rare classes are made by its partition.
    finds_rare_classes: bool = True
    #: Whether the site's own linear model has a curve for each number.
    curves: bool = False
    #: Where the private model is fitted after the last round.
    pupil: Pupil | None = None

    @property
    def needs_validation(self) -> bool:
        asked = (self.settings.blend, self.settings.fine_tune_epochs, self.settings.fall_back)
        calibrated = self.scorer.metric.name in ("log-loss", *ADJUSTED_METRICS) and self.site.task.has_classes
        return any(asked) or calibrated

    def predictor(self, candidates: Candidates, given: Choices | None = None) -> Personalized:
        """Fine-tune, blend and calibrate: on validation data, or as `given`."""
        blends, twin = self.settings.blend, self.site.twin
        members = {role: member for role, member in candidates.items() if blends or member.weight}
        epochs = 0
        # The federation's model, where there are two, unless it has been fitted on the validation rows.
        for role in [role for role, member in members.items() if member.held_out is None][-1:]:
            members[role], epochs = self._fine_tuned(members[role], given.epochs if given else None)
        if blends and twin is not None:
            members["twin"] = self.pupil.untaught if self.pupil else Member(twin)
        if blends and self.settings.linear:
            members["linear"] = self._linear
        if blends and self.settings.boosting:
            members |= self._boosted(members.get("proxy"))
        if not (choices := given):
            choices = Choices(epochs, self._weights(members), Calibration())
            choices = replace(choices, calibration=Calibration(self._temperature(self._as_chosen(members, choices))))
            tilt = self._tilt(self._as_chosen(members, choices))
            choices = replace(choices, calibration=choices.calibration._replace(tilt=tilt))
        return Personalized(_unstacked(self._as_chosen(members, choices)), choices)

    def _as_chosen(self, members: Mapping[str, Member], choices: Choices) -> dict[str, Member]:
        temperature, tilt = choices.calibration
        exact = (tilt * self.scorer.adjustment(self._outputs(members))).tolist() if tilt else []
        adjustment = tuple(round(value, 1) for value in exact)  # more digits would tell a small class's size
        return {
            role: replace(member, weight=choices.weights[role] / temperature, adjustment=adjustment)
            for role, member in members.items()
        }

    def prefers(self, first: Personalized, second: Personalized) -> bool:
        outputs, targets = self._validated([first.members, second.members])
        evidence = self.scorer.marginal(outputs.transpose(0, 1), targets)
        return bool(evidence[0] > evidence[1])

    def _weights(self, members: Mapping[str, Member]) -> dict[str, float]:
        if any(member.held_out is not None for member in members.values()):
            return self._weights_by_folds(members)
        if not (self.settings.blend and len(members) > 1):
            return {role: member.weight for role, member in members.items()}
        outputs, targets = self._validated([{role: replace(one, weight=1.0)} for role, one in members.items()])
        return dict(zip(members, blend_weights(self.scorer, list(members), outputs, targets), strict=True))

    def _weights_by_folds(self, members: Mapping[str, Member]) -> dict[str, float]:
        """Cross-validated members are weighed on every row, then as one against the networks, on validation rows."""
        scorer, targets = replace(self.scorer, tempers=False), self.site.vectors().targets
        doubt = _DOUBT_BESIDE_CURVES if self.curves else 1
        held_out = {role: member.held_out for role, member in members.items() if member.held_out is not None}
        roles, outputs = list(held_out), torch.stack(list(held_out.values()), 1)
        weights = blend_weights(scorer, roles, outputs, targets, cross_validated_teams(roles, len(targets), doubt))
        shares = dict(zip(roles, weights, strict=True))
        teams = {role: {role: replace(one, weight=1.0)} for role, one in members.items() if role not in shares}
        teams["linear"] = {role: replace(members[role], weight=share) for role, share in shares.items()}
        outputs, targets = self._validated([*teams.values()])
        weights = blend_weights(scorer, list(teams), outputs, targets, network_teams([*teams], doubt))
        whole = dict(zip(teams, weights, strict=True))
        return {role: whole[name] * one.weight for name, team in teams.items() for role, one in team.items()}

    def _temperature(self, members: Mapping[str, Member]) -> float:
        """It makes the probabilities mean what they say. A linear member's penalty has already done so."""
        tuned = any(one.held_out is not None for one in members.values())
        if tuned or not self.site.task.has_classes or "validation" not in self.site.samples:
            return 1.0
        outputs, targets = self._validated([members])
        return fit_temperature(self.scorer, outputs[:, 0], targets)

    def _tilt(self, members: Mapping[str, Member]) -> float:
        """How far calls favour the rarer classes: as the metric asks, or else so that a rare class is found."""
        scorer = self.scorer
        if not self.site.task.has_classes or "validation" not in self.site.samples:
            return 0.0
        if scorer.metric.name not in ADJUSTED_METRICS:
            if not (self.finds_rare_classes and scorer.has_rare_class(self._outputs(members))):
                return 0.0
            scorer = replace(scorer, metric=METRICS["balanced-accuracy"])
        return fit_tilt(scorer, *self._held_out(members))

    def _held_out(self, members: Mapping[str, Member]) -> tuple[Tensor, Tensor]:
        """Cross-validated outputs on every row, where they carry the predictor, or else the validation rows'."""
        linear = [(one.weight, one.held_out) for one in members.values() if one.held_out is not None]
        if (total := sum(weight for weight, _ in linear)) > 0.5:
            outputs = torch.stack([weight / total * held_out for weight, held_out in linear]).sum(0)
            return outputs, self.site.vectors().targets
        outputs, targets = self._validated([members])
        return outputs[:, 0], targets

    def _validated(self, predictors: Sequence[Mapping[str, Member]]) -> tuple[Tensor, Tensor]:
        return unseen_outputs(self.site.validation, self.site.engine, predictors)

    @cached_property
    def _linear(self) -> Member:
        """The site's own tuned linear model, which both arms share."""
        if self.curves:
            alone = AdditiveFits.alone(self.site.vectors(), self.site.task)
            return replace(alone, model=alone.model.to(self.site.engine.device))
        vectors, model = self.site.vectors(), self.new_linear()
        outputs = len(model.state_dict()["1.bias"])
        tuned = LinearFits(vectors, Standard.of(vectors.moments()), self.site.task, outputs).tuned_alone()
        model.load_state_dict(tuned.state_dict)
        return Member(model, held_out=tuned.held_out)

    def _boosted(self, proxy: Member | None) -> dict[str, Member]:
        """The site's own trees, and trees for what a cross-validated proxy has missed."""
        if proxy is None or proxy.held_out is None:
            return {"boosting": self._boosting}
        trees, held_out = boost(self.site.vectors(), self.site.task, proxy.held_out)
        return {"boosting": self._boosting, "boosted": Member(trees, held_out=held_out)}

    @cached_property
    def _boosting(self) -> Member:
        trees, held_out = boost(self.site.vectors(), self.site.task)
        return Member(trees, held_out=held_out)

    def _outputs(self, members: Mapping[str, Member]) -> int:
        model = next(iter(members.values())).model
        return self.site.engine.frozen(model)(next(self.site.train.in_order())[0][:2]).shape[1]

    def _fine_tuned(self, member: Member, given: int | None) -> tuple[Member, int]:
        """A copy after the best number of epochs on the site's labels, which may be none."""
        site, most = self.site, self.settings.fine_tune_epochs or 0
        if not most or given == 0:
            return member, 0
        tuned = Member(copy.deepcopy(member.model), 1.0, member.offset)
        training = site.training.model_copy(update={"lr": self.settings.fine_tune_lr or FINE_TUNE_LR})
        learner = Learner.fresh(Blend({"tuned": tuned}), training, site.engine)
        schedule = LocalEpochs(derive(site.seed, site.name, "fine-tune"), 0, 1, most)

        def merit(epochs: int) -> float:
            if given:
                return epochs
            outputs, targets = outputs_on(site.validation, learner.frozen())
            if self.scorer.by_loss:
                return -float(site.label_loss(outputs, targets))
            return float(self.scorer.marginal(outputs.cpu()[None], targets.cpu()))

        highest, best = merit(0), (member, 0)
        for epoch in range(given or most):
            site.fit_labels(learner, schedule.epoch(epoch))
            if (value := merit(epoch + 1)) > highest:
                highest, best = value, (replace(member, model=copy.deepcopy(tuned.model)), epoch + 1)
        return best


def _unstacked(members: dict[str, Member]) -> dict[str, Member]:
    """The member "boosted" is weighed as the proxy and its trees, but holds only the trees: the proxy does the rest."""
    if not (boosted := members.get("boosted")):
        return members
    proxy = members["proxy"]
    assert proxy.held_out is not None and boosted.held_out is not None
    return members | {
        "proxy": replace(proxy, weight=proxy.weight + boosted.weight),
        "boosted": replace(boosted, held_out=boosted.held_out - proxy.held_out),
    }


def unseen_outputs(
    validation: Samples, engine: Engine, predictors: Sequence[Mapping[str, Member]]
) -> tuple[Tensor, Tensor]:
    """Samples × predictors × outputs, and the labels. One pass serves all, since a user's loader may shuffle."""
    unfolded = (member.model for team in predictors for member in team.values() if member.held_out is None)
    by_model = dict[int, Tensor]()
    if frozen := {id(model): engine.exact().frozen(model) for model in unfolded}:
        found, targets = outputs_on(validation, lambda x: torch.stack([model(x) for model in frozen.values()], 1))
        by_model = dict(zip(frozen, found.cpu().unbind(1), strict=True))
    else:
        targets = validation.targets

    def unseen(member: Member) -> Tensor:
        own = by_model[id(member.model)] if member.held_out is None else member.held_out[-len(validation) :]
        return member.weight * (own + (0 if member.offset is None else member.offset.cpu()))

    outputs = [torch.stack([unseen(member) for member in team.values()]).sum(0) for team in predictors]
    return torch.stack(outputs, 1), targets.cpu()
