"""The end of an experiment at a site: choose the final predictors, and score each test sample once."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from fedekd_app.config.settings import Settings
from fedekd_app.evaluation.intervals import HARMED, compare
from fedekd_app.evaluation.metrics import METRICS, Labels
from fedekd_app.evaluation.operating_point import Outputs, as_scored, with_adjusted
from fedekd_app.evaluation.reliability import calibration
from fedekd_app.evaluation.scored import Scored
from fedekd_app.evaluation.subgroups import Subgroups
from fedekd_app.evaluation.suppression import TELL_CLASS_SIZES, has_small_class
from fedekd_app.models.wrappers import Blend, Member, adjustment_of
from fedekd_app.personalize.personalizer import Choices, Personalized, unseen_outputs
from fedekd_app.site.fold import Fold, Metrics
from fedekd_app.site.outcome import Outcome, Previous
from fedekd_app.tasks.task import Task

Members = Mapping[str, Member]


def close(folds: Sequence[Fold], metrics: Metrics, history: list[Metrics]) -> Outcome:
    """The last of `folds` is the one to export. Any before it are cross-validation's, and it takes their choices."""
    *others, last = folds
    chosen = [fold.predictors(metrics, {}) for fold in others]
    given = {arm: Choices.typical([fold[arm].choices for fold in chosen]) for arm in chosen[0]} if chosen else {}
    chosen.append(last.predictors(metrics, given))
    teams: list[dict[str, Members]] = [
        {_AS[arm]: predictor.members for arm, predictor in own.items()} for own in chosen
    ]
    validated = [
        _with_previous(fold, team, validates=fold is not last or not others)
        for fold, team in zip(folds, teams, strict=True)
    ]
    validation = Scored.of([part for part in validated if part])
    if others and validation:  # each fold has decided for itself, and the exported fit goes by them all
        _decide(last, teams[-1], dict(validation.outputs), validation.labels)
    metrics |= {"kept-previous": 1} if teams[-1]["final"] is teams[-1].get("previous") else _choices(chosen[-1])
    test = Scored.of([part for fold, team in zip(folds, teams, strict=True) if (part := _test(fold, team))])
    metrics |= _aggregates(last.plan.task, test.labels, test.outputs, last.setup.discreet) if test else {}
    test = test and replace(test, groups=last.setup.groups())
    sums = _by_group(last, test, metrics) if test and "alone" in test.outputs else None
    *cross_validated, exported = (Blend(team["final"]) for team in teams)
    alone = tuple(Blend(team["alone"]) for team in teams if last.alone and last.alone is not last.joined)
    return Outcome(exported, metrics, history, test, validation, tuple(cross_validated), alone, group_sums=sums)


_AS = {"joined": "final", "alone": "alone"}
#: Each arm chooses between its own two, or Δ would credit the federation with the choice.
_RIVALS = {"final": ("previous", "new"), "alone": ("previous-alone", "new-alone")}


def _choices(predictors: Mapping[str, Personalized]) -> Metrics:
    fell_back = predictors["joined"].choices.fell_back
    choices = predictors["alone" if fell_back else "joined"].choices
    blend = {f"blend-{role}": weight for role, weight in choices.weights.items()} if len(choices.weights) > 1 else {}
    return blend | {
        name: value for name, value in (("fine-tuned-epochs", choices.epochs), ("fell-back", int(fell_back))) if value
    }


def _validate(fold: Fold, teams: Mapping[str, Members], previous: Mapping[str, Previous]) -> tuple[Outputs, Labels]:
    with fold.private.engine.seeded(fold.plan.seed):
        found, targets = unseen_outputs(fold.data.samples["validation"], fold.private.engine, list(teams.values()))
    centre, scale = fold.data.units
    outputs = {name: own.double().numpy() * scale + centre for name, own in zip(teams, found.unbind(1), strict=True)}
    for arm, own in previous.items():
        if len(own.rows):
            outputs[_RIVALS[arm][0]][own.rows] = own.held_out
    labels = fold.data.labels.get("validation") or Labels(fold.plan.task, targets.numpy())
    return _with_adjusted(outputs, teams), labels


def _with_adjusted(outputs: Outputs, teams: Mapping[str, Members]) -> Outputs:
    return with_adjusted(outputs, {name: adjustment_of(team) for name, team in teams.items() if name in outputs})


def _with_previous(fold: Fold, teams: dict[str, Members], *, validates: bool) -> tuple[Outputs, Labels] | None:
    """Adds any previous models to `teams`, each as its arm's if it is the better. Returns the validation outputs."""
    previous = {arm: own for arm, own in fold.data.previous().items() if arm in teams}
    if previous and fold.alone is fold.joined:
        previous["alone"] = previous["final"]
    for arm, own in previous.items():
        teams |= dict(zip(_RIVALS[arm], (own.members, teams[arm]), strict=True))
    if not (validates and "validation" in fold.data.samples):
        return None
    outputs, labels = _validate(fold, teams, previous)
    _decide(fold, teams, outputs, labels)
    return outputs, labels


def _decide(fold: Fold, teams: dict[str, Members], outputs: Outputs, labels: Labels) -> None:
    task, metric = fold.plan.task, METRICS[fold.plan.task.metric]
    for arm, (previous, new) in _RIVALS.items():
        if previous in teams:
            before, now = (metric.of(labels, as_scored(task, metric, outputs, one)) or 0.0 for one in (previous, new))
            if metric.sign * (before - now) > 0:
                teams[arm], outputs[arm] = teams[previous], outputs[previous]
                outputs[f"{arm} adjusted"] = outputs[f"{previous} adjusted"]


def _test(fold: Fold, teams: Mapping[str, Members]) -> tuple[Outputs, Labels] | None:
    twin, candidates = fold.twin, fold.joined.candidates
    if "test" not in fold.data.samples:
        if twin:
            twin.lend(None)
        return None
    wanted = {**teams, "private": {role: member for role, member in candidates.items() if member.weight}}
    if twin:
        wanted["twin"] = twin.candidates
    else:
        wanted.pop("alone", None)
    if fold.setup.compares_proxy and "proxy" in candidates:
        wanted["proxy"] = {"proxy": replace(candidates["proxy"], weight=1.0)}

    # Each member runs once, however many predictors it is part of.
    distinct = {_identity(member): member for members in wanted.values() for member in members.values()}
    found = {}
    if twin and twin.test_outputs is not None and len(distinct) > 1:
        found[_identity(twin.candidates["private"])] = twin.test_outputs.numpy()
    models = {key: Blend({"only": replace(member, weight=1.0)}) for key, member in distinct.items() if key not in found}
    results, labels = fold.evaluate("test", list(models.values()), fold.private.engine.exact())
    found |= dict(zip(models, results, strict=True))
    centre = fold.data.units[0]  # which each member's outputs hold, though weights need not add up to 1
    outputs = {
        name: centre + np.sum([one.weight * (found[_identity(one)] - centre) for one in members.values()], axis=0)
        for name, members in wanted.items()
    }
    if twin:
        twin.lend(torch.from_numpy(outputs["twin"]))
    others = {name: fold.with_baseline(members) for name, members in wanted.items() if name not in teams}
    return _with_adjusted(outputs, {**others, **teams}), labels


def _identity(member: Member) -> tuple[int, int]:
    return id(member.model), id(member.offset)


def _by_group(fold: Fold, test: Scored, metrics: Metrics) -> np.ndarray | None:
    """Adds to `metrics` how many of the site's groups were harmed, and returns its sums by the task's groups."""
    plan, setup, groups = fold.plan, fold.setup, Subgroups.of(fold.plan.task, test)
    if test.groups:
        metrics["num-groups-harmed"] = sum(group.verdict == HARMED for group in groups.results())
    if not plan.task.groups:
        return None
    exposed = (setup.exposed or setup.discreet) and not plan.privacy.secure_sum
    sums = groups.sums(exposed=exposed, smallest=setup.smallest_group, independent=not plan.shared_test_set)
    return np.zeros_like(sums) if isinstance(plan, Settings) and fold.name in plan.stress.misbehaving else sums


def _aggregates(task: Task, labels: Labels, outputs: Outputs, discreet: bool) -> Metrics:
    """All that the coordinator learns of the test samples."""
    metric = METRICS[task.metric]
    values: dict[str, float | None] = {"num-test": len(labels.targets)}
    small = discreet and has_small_class(labels, outputs["final"].shape[1])
    telling = (*TELL_CLASS_SIZES, "accuracy")  # a model that never calls a class errs once for each of its samples
    sent = [name for name in task.metrics if name == task.metric or not (small and name in telling)]
    for prefix, predictor in (("", "final"), ("local-", "alone")):
        for name in sent if predictor in outputs else ():
            scored = as_scored(task, METRICS[name], outputs, predictor)
            values[prefix + ("score" if name == task.metric else name)] = METRICS[name].of(labels, scored)
        if predictor in outputs and task.has_classes and not small:
            found = calibration(labels, outputs[predictor])
            values |= {prefix + key.replace("_", "-"): value for key, value in found.items()}
    outputs = {name: as_scored(task, metric, outputs, name) for name in outputs}
    others = [name for name in ("private", "twin", "previous") if name in outputs]
    values |= {f"{name}-score": metric.of(labels, outputs[name]) for name in others}
    if values.get("local-score") is not None:
        difference = compare(metric, labels, outputs["final"], outputs["alone"])
        values |= dict(zip(("delta-low", "delta-high"), difference.interval or (), strict=False))
        values |= {
            "delta-standard-error": difference.standard_error,
            "delta-reach": difference.reach,
            "num-test-patients": difference.patients,
        }
    return {name: value for name, value in values.items() if value is not None}
