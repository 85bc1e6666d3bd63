"""The end of an experiment at a site: choose the final predictors, and score each test sample once."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fedekd_app.config.catalogue import TASK_METRICS
from fedekd_app.config.sections import Task
from fedekd_app.evaluation.intervals import compare
from fedekd_app.evaluation.metrics import METRICS, Labels
from fedekd_app.evaluation.scores import all_scores
from fedekd_app.models.wrappers import Blend, Member
from fedekd_app.personalize.predictor import Choices, Predictor
from fedekd_app.site.fold import Fold, Metrics
from fedekd_app.site.outcome import Outcome

Outputs = dict[str, np.ndarray]


def close(folds: Sequence[Fold], metrics: Metrics, history: list[Metrics]) -> Outcome:
    """The last of `folds` is the one to export. Any before it are cross-validation's, and it takes their choices."""
    *others, last = folds
    chosen = [fold.predictors(metrics, {}) for fold in others]
    given = {arm: Choices.typical([fold[arm].choices for fold in chosen]) for arm in chosen[0]} if chosen else {}
    chosen.append(final := last.predictors(metrics, given))
    metrics |= _choices(final)
    outcome = Outcome(Blend(final["joined"].members), metrics, history)
    tested = [part for fold, predictors in zip(folds, chosen, strict=True) if (part := _test(fold, predictors))]
    if not tested:
        return outcome
    outputs = {name: np.concatenate([part[name] for part, _ in tested]) for name in tested[0][0]}
    labels = _all_labels([labels for _, labels in tested])
    scores = {name: all_scores(last.plan.task, labels, outputs[arm]) for name, arm in _SCORED.items() if arm in outputs}
    metrics |= _aggregates(last.plan.task, labels, outputs, scores)
    return replace(outcome, outputs=outputs, scores=scores)


_SCORED = {"final": "final", "local": "alone"}


def _choices(predictors: Mapping[str, Predictor]) -> Metrics:
    fell_back = predictors["joined"].choices.fell_back
    choices = predictors["alone" if fell_back else "joined"].choices
    blend = {f"blend-{role}": weight for role, weight in choices.weights.items()} if len(choices.weights) > 1 else {}
    return blend | {
        name: value for name, value in (("fine-tuned-epochs", choices.epochs), ("fell-back", int(fell_back))) if value
    }


def _test(fold: Fold, predictors: Mapping[str, Predictor]) -> tuple[Outputs, Labels] | None:
    twin, candidates = fold.twin, fold.joined.candidates
    if "test" not in fold.data.samples:
        if twin:
            twin.lend(None)
        return None
    wanted = {"final": predictors["joined"].members, "private": {role: m for role, m in candidates.items() if m.weight}}
    if twin:
        wanted |= {"alone": predictors["alone"].members, "twin": twin.candidates}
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
    outputs = {
        name: np.sum([member.weight * found[_identity(member)] for member in members.values()], axis=0)
        for name, members in wanted.items()
    }
    if twin:
        twin.lend(torch.from_numpy(outputs["twin"]))
    return outputs, labels


def _identity(member: Member) -> tuple[int, int]:
    return id(member.model), id(member.offset)


def _all_labels(folds: Sequence[Labels]) -> Labels:
    if len(folds) == 1:
        return folds[0]
    # Each fold numbers its own patients from 0.
    patients = [fold.patients * len(folds) + k for k, fold in enumerate(folds) if fold.patients is not None]
    targets = np.concatenate([fold.targets for fold in folds])
    return replace(folds[0], targets=targets, patients=np.concatenate(patients) if patients else None)


def _aggregates(task: Task, labels: Labels, outputs: Outputs, scores: Mapping[str, Any]) -> Metrics:
    """All that the coordinator learns of the test samples."""
    metric = METRICS[task.metric]
    values: dict[str, float | None] = {"num-test": len(labels.targets)}
    for prefix, own in (("", scores["final"]), ("local-", scores.get("local", {}))):
        values |= {prefix + name: own.get(METRICS[name].key) for name in TASK_METRICS[task.kind] if name != task.metric}
        values[f"{prefix}score"] = own.get(metric.key)
    values |= {f"{name}-score": metric.of(labels, outputs[name]) for name in ("private", "twin") if name in outputs}
    if values["local-score"] is not None:
        difference = compare(metric, labels, outputs["final"], outputs["alone"])
        values |= dict(zip(("delta-low", "delta-high"), difference.interval or (), strict=False))
        values |= {
            "delta-standard-error": difference.standard_error,
            "delta-reach": difference.reach,
            "num-test-patients": difference.patients,
        }
    return {name: value for name, value in values.items() if value is not None}
