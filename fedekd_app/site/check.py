"""Trying a site's data, models and state folder before anyone federates."""

import hashlib
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fedekd_app import tensorfile
from fedekd_app.config.sections import Task
from fedekd_app.data.pool import SPLITS
from fedekd_app.data.sitedata import SiteData
from fedekd_app.distill.tasks import OBJECTIVES
from fedekd_app.evaluation.intervals import FEWEST_FOR_INTERVAL
from fedekd_app.files import unwritable
from fedekd_app.site.configured import ConfiguredSite
from fedekd_app.training.loop import LocalEpochs, fit

_DARK = 32  # 12-bit values read as 16-bit reach only 16
_SHOWN = 5


@dataclass
class Findings:
    #: Rows of a table: a label, then a figure for each split.
    counts: list[list[str]]
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def check_site(site: ConfiguredSite, state: Path) -> Findings:
    """Raises what a run would raise."""
    data, task = site.read(), site.settings.task
    findings = Findings(list(_counts(task, data)), warnings=[*_duplicates(data), *_doubts(task, data)])
    if all(data.splits[split].patients is not None for split in SPLITS):
        findings.notes.append("no patient spans two splits")
    elif not site.settings.data.name:
        findings.notes.append("no patient column: if a patient has several samples, they may span splits")

    learner, objective = site.new_private(True), OBJECTIVES[task.kind]
    loss = fit(
        [learner],
        site.samples("train"),
        lambda b: objective.loss(learner(b.inputs), b.targets).mean(),
        LocalEpochs(0, 0, 1, 1),
        steps=1,
    )
    size = sum(parameter.numel() for parameter in learner.model.parameters())
    findings.notes.append(
        f"{site.private.name} ({size:,} parameters) took a training step on {site.engine.device}: loss {loss:.3f}"
    )

    existing = next(folder for folder in (state, *state.parents) if folder.exists())
    try:
        with tempfile.TemporaryDirectory(dir=existing) as trial:
            tensorfile.save(Path(trial, "trial.safetensors"), learner.state(), {}, durable=True)
            tensorfile.load(Path(trial, "trial.safetensors"))
    except OSError as error:
        raise unwritable(state, error) from None
    findings.notes.append(f"a checkpoint can be written under {state}")
    return findings


def _counts(task: Task, data: SiteData) -> Iterator[list[str]]:
    targets = [data.splits[split].targets for split in SPLITS]
    yield ["", *SPLITS]
    for index, name in enumerate(task.classes):
        yield [name, *(str(np.count_nonzero(part == index)) for part in targets)]
    if task.regression:
        for label, statistic in (("least", np.min), ("mean", np.mean), ("most", np.max)):
            yield [f"{label} {task.target_name}", *(f"{statistic(part):.4g}" for part in targets)]
    yield ["all samples", *(str(len(part)) for part in targets)]


def _duplicates(data: SiteData) -> Iterator[str]:
    copies = defaultdict(list)
    for name, split in data.splits.items():
        for row, sample in zip(split.rows, split.ids, strict=True):
            copies[hashlib.sha256(split.array[row].tobytes()).digest()].append((sample, name))
    groups = [group for group in copies.values() if len(group) > 1]
    across = [group for group in groups if len({split for _, split in group}) > 1]
    within = [group for group in groups if len({split for _, split in group}) == 1]
    for found, where in ((across, "across splits, which flatters the scores"), (within, "within a split")):
        if found:
            shown = "; ".join(
                " = ".join(f"{sample} ({split})" for sample, split in group[:3]) for group in found[:_SHOWN]
            )
            yield f"{len(found)} duplicate(s) {where}: {shown}"


def _doubts(task: Task, data: SiteData) -> Iterator[str]:
    train, test = data.splits["train"], data.splits["test"]
    if lacking := [name for index, name in enumerate(task.classes) if index not in train.targets]:
        yield f"no training sample of {', '.join(lacking)}"
    if len(test if test.patients is None else set(test.patients)) < FEWEST_FOR_INTERVAL:
        yield f"with fewer than {FEWEST_FOR_INTERVAL} test samples or patients, this site's Δ gets no interval"
    if task.image and all(train.array[row].max() < _DARK for row in train.rows):
        yield "every image is nearly black; for 12-bit data, set window = [0, 4095]"
    flags = list(train.array[:, len(task.numeric) : 2 * len(task.numeric)].T) if task.numeric else []
    if empty := [name for name, missing in zip(task.numeric, flags, strict=True) if missing.all()]:
        yield f"no training row has a value for {', '.join(empty)}"
