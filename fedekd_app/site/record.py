"""What a site keeps for its own report. It holds samples and per-sample values, and never leaves."""

import base64
import io
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from fedekd_app.config.sections import Task
from fedekd_app.config.settings import Plan
from fedekd_app.data.sitedata import Split
from fedekd_app.distill.tasks import OBJECTIVES
from fedekd_app.evaluation.metrics import METRICS, Labels
from fedekd_app.evaluation.scores import calls, named
from fedekd_app.files import write_csv, write_json
from fedekd_app.site.outcome import Outcome

FORMAT_VERSION = 2  # reporting/site_report.py reads this file
_DISAGREEMENTS = 12
_MOST_RESIDUALS = 1000
_MOST_GROUPS = 50
_THUMBNAIL = (128, 128)


def write_record(home: Path, name: str, plan: Plan, splits: Mapping[str, Split], outcome: Outcome) -> None:
    task, test, final = plan.task, splits["test"], outcome.outputs["final"]
    weights = np.ones(len(test)) if test.weights is None else test.weights
    columns = (test.ids, named(task, test.targets), calls(task, final), weights.tolist(), *test.groups.values())
    write_csv(home / "test.csv", [["id", "label", "prediction", "weight", *test.groups], *zip(*columns, strict=True)])
    record = {
        "format_version": FORMAT_VERSION,
        "site": name,
        "method": plan.method,
        "metric": task.metric,
        "folds": plan.folds,
        "privacy": plan.privacy.model_dump(),
        "classes": task.classes,
        "sizes": {split: len(samples) for split, samples in splits.items()},
        "weighted": test.weights is not None,
        "metrics": outcome.metrics,
        "history": outcome.history,
        "scores": outcome.scores,
        "groups": {name: _by_group(task, test, outcome.outputs, values) for name, values in test.groups.items()},
        "disagreements": _disagreements(task, test, outcome.outputs),
    }
    if task.regression:
        step = len(test) // _MOST_RESIDUALS + 1
        record["residuals"] = np.stack([test.targets, final[:, 0] - test.targets], 1)[::step].tolist()
    elif not task.multi_label:
        cells = np.bincount(test.targets * task.outputs + final.argmax(1), minlength=task.outputs**2)
        record["confusion"] = cells.reshape(task.outputs, -1).tolist()
    write_json(home / "verdict.json", record)


def _by_group(task: Task, test: Split, outputs: Mapping[str, np.ndarray], values: list[str]) -> dict[str, Any]:
    """The task's metric among the test samples of each of a column's commonest values."""
    groups, column = {}, np.array(values, object)
    for value, count in sorted(Counter(values).most_common(_MOST_GROUPS)):
        rows = column == value
        labels = Labels(task.kind, test.targets[rows])
        scores = {
            arm: METRICS[task.metric].of(labels, outputs[arm][rows]) for arm in ("alone", "final") if arm in outputs
        }
        groups[value] = {"samples": count, "score": scores["final"], "local_score": scores.get("alone")}
    return groups


def _disagreements(task: Task, test: Split, outputs: Mapping[str, np.ndarray]) -> list[dict[str, Any]]:
    """The test samples of highest energy between the site's own model and the federation's."""
    own, federation = (
        (outputs["private"], outputs["proxy"]) if "proxy" in outputs else (outputs.get("alone"), outputs["final"])
    )
    if own is None:
        return []
    energy = OBJECTIVES[task.kind].energy(torch.from_numpy(own), torch.from_numpy(federation)).numpy()
    rows = np.array(
        [row for row in np.argsort(-energy, kind="stable")[:_DISAGREEMENTS] if energy[row] > 0], dtype=np.int64
    )
    columns = zip(
        rows, named(task, test.targets[rows]), calls(task, own[rows]), calls(task, federation[rows]), strict=True
    )
    return [
        {
            "id": test.ids[row],
            "label": label,
            "own": ours,
            "federation": theirs,
            "png": task.image and _png(test.array[test.rows[row]]),
        }
        for row, label, ours, theirs in columns
    ]


def _png(pixels: np.ndarray) -> str:
    image, buffer = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels), io.BytesIO()
    image.thumbnail(_THUMBNAIL)
    image.save(buffer, "PNG")
    return base64.b64encode(buffer.getvalue()).decode()
