"""What a site keeps for its own report. It holds samples and per-sample values, and never leaves."""

import base64
import io
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import nn

from fedekd_app import __version__
from fedekd_app.config.plan import Plan
from fedekd_app.data.scaling import target_scale
from fedekd_app.data.site_data import SiteData, Split
from fedekd_app.evaluation.metrics import Labels
from fedekd_app.evaluation.scored import Scored
from fedekd_app.site.outcome import Outcome
from fedekd_app.storage import tensorfile
from fedekd_app.storage.files import VERDICT_VERSION, write_csv
from fedekd_app.storage.records import Assessment, Disagreement
from fedekd_app.storage.tensorfile import Tensors, group, nest
from fedekd_app.tasks.classes import ClassTask
from fedekd_app.tasks.task import Task

VERDICT, OUTPUTS = "verdict.json", "state/outputs.safetensors"
_DISAGREEMENTS = 12
_QUANTILES, _ROWS_A_POINT = torch.linspace(0.05, 0.95, 11), 20
_THUMBNAIL = (128, 128)


def predictor_folder(home: Path, arm: str, fold: int | None) -> Path:
    """Where the "final" or "alone" predictor of a fold, or of the exported fit, is kept for next month's to meet."""
    if fold is None:
        return home / ("model" if arm == "final" else "state/alone")
    return home / "state" / f"fold-{fold + 1}{'' if arm == 'final' else '-alone'}"


def record_of(name: str, plan: Plan, outcome: Outcome, trained: int, test: Split | None) -> Assessment:
    """The part of verdict.json that no threshold changes."""
    assert outcome.test
    return {
        "format_version": VERDICT_VERSION,
        "release": __version__,
        "site": name,
        "method": plan.method,
        "metric": plan.task.metric,
        "folds": plan.folds,
        "privacy": plan.privacy.model_dump(),
        "classes": plan.task.classes,
        "sizes": {"train": trained, "validation": len(outcome.validation or ()), "test": len(outcome.test)},
        "weighted": outcome.test.labels.weights is not None,
        "stayed_out": outcome.stayed_out,
        "metrics": outcome.metrics,
        "history": outcome.history,
        "disagreements": _disagreements(plan.task, test, outcome.test.outputs) if test else [],
    }


def column_curves(task: Task, data: SiteData, predictor: nn.Module) -> dict[str, list[list[float]]]:
    """The mean outputs over some training rows, with each number set in turn to its quantiles."""
    curves, numbers = {}, len(task.numeric)
    inputs = torch.tensor(data.splits["train"].array) if numbers else torch.zeros(0)
    device = next(predictor.parameters(), torch.zeros(0)).device
    for place, name in enumerate(task.numeric):
        if name not in data.unused and len(known := inputs[inputs[:, numbers + place] == 0, place]):
            values, rows = known.quantile(_QUANTILES), inputs[:_ROWS_A_POINT].repeat(len(_QUANTILES), 1, 1)
            rows[..., place], rows[..., numbers + place] = values[:, None], 0
            with torch.no_grad():
                outputs = predictor.eval()(rows.flatten(0, 1).to(device)).unflatten(0, rows.shape[:2]).mean(1)
            centre, scale = data.scaling[name]
            heights = outputs.T * target_scale(task, data.scaling)[1]
            curves[name] = [(centre + scale * values.double()).tolist(), *heights.tolist()]
    return curves


def write_samples(path: Path, task: Task, test: Scored, calls: np.ndarray) -> None:
    labels = test.labels
    weights = np.ones(len(test)) if labels.weights is None else labels.weights
    own = task.sample_columns(test, calls)
    columns = [
        ("id", test.ids),
        *((name, cells) for name, cells in own.items() if not name.startswith("p_")),
        ("weight", weights.tolist()),
        *([("patient", test.patient_ids)] if test.patient_ids else []),
        ("fold", (test.folds + 1).tolist()),
        *test.groups.items(),
        *((name, cells) for name, cells in own.items() if name.startswith("p_")),
    ]
    header, cells = zip(*columns, strict=True)
    write_csv(path, [header, *zip(*cells, strict=True)])


def save_outputs(home: Path, splits: Mapping[str, Scored], weights: str) -> None:
    """So that a threshold can be chosen later. `weights` is the checksum of the model that they belong to."""

    def arrays(split: Scored) -> Tensors:
        own = {"folds": split.folds, **{key: getattr(split.labels, key) for key in ("targets", "weights", "patients")}}
        own |= {f"outputs/{name}": outputs for name, outputs in split.outputs.items()}
        return {key: torch.tensor(array) for key, array in own.items() if array is not None}

    notes = {
        name: {"ids": list(split.ids), "groups": split.groups, "patient_ids": split.patient_ids}
        for name, split in splits.items()
    }
    tensors = nest({name: arrays(split) for name, split in splits.items()})
    tensorfile.save(home / OUTPUTS, tensors, {"splits": notes, "weights": weights}, durable=True)


def load_outputs(home: Path, task: Task, weights: str) -> dict[str, Scored]:
    """Nothing, where this is not that model's home, or the release that made it kept none."""
    tensors, note = tensorfile.load(home / OUTPUTS) if (home / OUTPUTS).exists() else ({}, {})
    splits = {}
    for name, about in note["splits"].items() if note.get("weights") == weights else ():
        own = {key: tensor.numpy() for key, tensor in group(tensors, name).items()}
        labels = Labels(task, own["targets"], own.get("weights"), own.get("patients"))
        outputs = {key: tensor.numpy() for key, tensor in group(tensors, f"{name}/outputs").items()}
        splits[name] = Scored(labels, outputs, own["folds"], **about)
    return splits


def _disagreements(task: Task, test: Split, outputs: Mapping[str, np.ndarray]) -> list[Disagreement]:
    """The test samples of highest energy between the site's own model and the federation's."""
    own, federation = (
        (outputs["private"], outputs["proxy"]) if "proxy" in outputs else (outputs.get("alone"), outputs["final"])
    )
    if own is None:
        return []
    energy = task.energy(torch.from_numpy(own), torch.from_numpy(federation)).numpy()
    rows = np.array(
        [row for row in np.argsort(-energy, kind="stable")[:_DISAGREEMENTS] if energy[row] > 0], dtype=np.int64
    )
    likeliest = (task.named(task.calls(outputs[rows])) for outputs in (own, federation))
    cases: list[Disagreement] = [
        {
            "id": test.ids[row],
            "label": label,
            "own": ours,
            "federation": theirs,
            "png": _png(test.array[test.rows[row]]) if task.image else None,
        }
        for row, label, ours, theirs in zip(rows, task.named(test.targets[rows]), *likeliest, strict=True)
    ]
    if isinstance(task, ClassTask) and task.exclusive:  # two models can differ much and still call the same class
        chances = (task.chances(logits[rows]).max(1).tolist() for logits in (own, federation))
        for case, ours, theirs in zip(cases, *chances, strict=True):
            case["own_chance"], case["federation_chance"] = ours, theirs
    return cases


def _png(pixels: np.ndarray) -> str:
    from PIL import Image

    image, buffer = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels), io.BytesIO()
    image.thumbnail(_THUMBNAIL)
    image.save(buffer, "PNG")
    return base64.b64encode(buffer.getvalue()).decode()
