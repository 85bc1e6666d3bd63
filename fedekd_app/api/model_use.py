"""`fedekd_app.evaluate` and `fedekd_app.threshold`."""

from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeAlias, cast

import numpy as np
import pandas as pd

from fedekd_app import __version__
from fedekd_app.api.outcomes import Evaluation, Threshold, plots_in
from fedekd_app.api.preflight import warnings_shown
from fedekd_app.config.goal import Goal
from fedekd_app.config.loading import site_keys_of, validate
from fedekd_app.errors import DataError, FedeKDError, SettingsError
from fedekd_app.evaluation.findings import calls_on, findings
from fedekd_app.evaluation.metrics import METRICS
from fedekd_app.inference import external_validation
from fedekd_app.inference.export import Exported
from fedekd_app.inference.external_validation import Evaluated
from fedekd_app.inference.prediction import source_of
from fedekd_app.reporting import layout
from fedekd_app.reporting.display import describe_point
from fedekd_app.reporting.pages.evaluation_report import FORMAT_VERSION, write_evaluation_report
from fedekd_app.site.configured.record import write_samples
from fedekd_app.storage.files import write_json
from fedekd_app.storage.manifest import is_ours, refuse_obstacles
from fedekd_app.storage.records import Assessment, figure

Labelled: TypeAlias = str | Path | pd.DataFrame


def evaluate(
    model_dir: str | Path,
    inputs: Labelled,
    out: str | Path | None = None,
    *,
    code_dir: str | Path | None = None,
    trust_code: bool = False,
    site_keys: Mapping[str, Any] | None = None,
) -> Evaluation:
    """Score an exported model on other labelled data, such as another hospital's or a later month's.

    Parameters
    ----------
    model_dir : str or Path
        The model's folder.
    inputs : str, Path or pandas.DataFrame
        Labelled data, in any form that a site's may have.
    out : str or Path, optional
        The folder for report.html, result.json and test.csv. Without one, nothing is kept on disk.
    code_dir, trust_code, site_keys : optional
        As for `predict`.
    """
    if folder := Path(out) if out else None:
        if any(is_ours(folder / name) for name in ("settings.json", "study.json", "verdict.json")):
            raise FedeKDError(f"{folder} holds a run's, a study's or a site's results: choose another --out")
        refuse_obstacles(folder, *layout.EVALUATION)
        if isinstance(inputs, str | Path) and Path(inputs).resolve() == (folder / "test.csv").resolve():
            raise FedeKDError(f"{inputs} is the input, and would be replaced: choose another --out")
    evaluated, warnings = _evaluated(model_dir, inputs, site_keys, code_dir, trust_code)
    model, test = evaluated.model, evaluated.scored
    calls = calls_on(test, None, model.task, model.point)
    found, key = findings(model.task, test, calls, model.point), METRICS[model.task.metric].key
    record: Assessment = {
        "format_version": FORMAT_VERSION,
        "status": "completed",
        "evaluated": evaluated.name,
        "fedekd": __version__,
        "site": model.card["site"],
        "method": model.card["method"],
        "metric": model.task.metric,
        "score": figure(found["scores"]["final"], key),
        "score_at_its_site": figure(model.card["scores"].get("final", {}), key),
        "n_test": len(test),
        "n_outside": int(evaluated.outside.sum()),
        "warnings": warnings,
        "classes": model.task.classes,
    }
    record |= cast(Assessment, found)
    if folder:
        write_samples(folder / "test.csv", model.task, test, calls["final"])
    with nullcontext(folder) if folder else TemporaryDirectory() as place:
        write_json(Path(place, "result.json"), record)
        write_evaluation_report(Path(place))
        figures = plots_in(Path(place))
    return Evaluation(model.task.metric, record["score"], len(test), record["n_outside"], warnings, figures, record)


def threshold(
    model_dir: str | Path,
    data: Labelled | None = None,
    *,
    sensitivity: float | None = None,
    specificity: float | None = None,
    balance: bool = False,
    positive: str | None = None,
    code_dir: str | Path | None = None,
    trust_code: bool = False,
    site_keys: Mapping[str, Any] | None = None,
) -> Threshold:
    """Choose where a model calls a patient positive, and store that in the model.

    Parameters
    ----------
    model_dir : str or Path
        The model's folder.
    data : str, Path or pandas.DataFrame, optional
        Labelled samples that the model was not trained on. By default, its site's validation samples.
    sensitivity, specificity, balance : optional
        The goal, of which give one: the share of positives to find, that of negatives to clear, or their highest sum.
    positive : str, optional
        The class to find. By default, the second of two.
    code_dir, trust_code, site_keys : optional
        As for `predict`, where there is `data`.
    """
    from fedekd_app.federation.publication import set_goal

    sought = None if positive is None else str(positive)
    goal = validate(
        Goal, {"sensitivity": sensitivity, "specificity": specificity, "balance": balance, "positive": sought}
    )
    if site_keys and data is None:
        raise SettingsError("--set describes the file in --data")
    found, warnings = (
        (None, list[str]()) if data is None else _evaluated(model_dir, data, site_keys, code_dir, trust_code)
    )
    point, record = set_goal(Path(model_dir), goal, ("other labelled data", found.scored) if found else None)
    task = (model := Exported.open(Path(model_dir))).task
    with warnings_shown() as cautions:
        cautions += [text for text in (*model.cautions, *point.cautions) if text not in warnings]
    stored = point.stored(task)
    assert stored
    probabilities = {name: entry["probability"] for name, entry in stored["thresholds"].items()}
    return Threshold(probabilities, describe_point(stored, task.exclusive), warnings + cautions, record)


def _evaluated(
    model_dir: str | Path, inputs: Labelled, keys: Mapping[str, Any] | None, code_dir: str | Path | None, trust: bool
) -> tuple[Evaluated, list[str]]:
    if isinstance(source := source_of(inputs), np.ndarray):
        raise DataError("an array holds no labels: give a DataFrame, or the path of labelled data")
    with warnings_shown() as warnings:
        code = Path(code_dir) if code_dir else None
        return external_validation.evaluate(Path(model_dir), source, site_keys_of(keys), code, trust), warnings
