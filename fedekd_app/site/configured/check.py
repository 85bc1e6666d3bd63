"""Trying a site's data, models and state folder before anyone federates."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fedekd_app.data.pool import SPLITS
from fedekd_app.data.questions import collected_warnings
from fedekd_app.data.site_data import SiteData
from fedekd_app.methods.registry import as_rehearsed
from fedekd_app.models.build import recipe_of
from fedekd_app.site.configured.configured_site import ConfiguredSite
from fedekd_app.site.configured.export_trial import try_export
from fedekd_app.site.configured.site_samples import read_samples
from fedekd_app.storage import tensorfile
from fedekd_app.storage.files import unwritable
from fedekd_app.tasks.task import Task
from fedekd_app.training.loop import LocalEpochs, fit


@dataclass
class Findings:
    #: Rows of a table: a label, then a figure for each split.
    counts: list[list[str]]
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def check_site(site: ConfiguredSite, state: Path) -> Findings:
    """Raises what a run would raise."""
    task = site.settings.task
    with collected_warnings() as warnings:
        if site.deployed and site.settings.privacy.epsilon:  # its own reading refuses nothing, which would be a reply
            read_samples(site.settings, site.name, site.own, site.cache)
        data = site.read()
    findings = Findings(list(_counts(task, data)), warnings=warnings)
    if all(data.splits[split].patients is not None for split in SPLITS):
        findings.notes.append("no patient spans two splits")
    elif not site.settings.data.name and site.own.patient is not False:
        findings.notes.append("no patients were found: if one has several samples, set patient or patient-pattern")

    findings.notes += _columns(site)
    if site.encoder:
        card = site.encoder.card
        findings.notes.append(f"{card.name} gave {card.width} features an image, and has the hash {card.fingerprint}")
    try_export(site)
    learner, objective = site.new_private(True), task
    loss = fit(
        [learner],
        site.feed.samples(site.data, "train"),
        lambda b: objective.loss(learner(b.inputs), b.targets).mean(),
        LocalEpochs(0, 0, 1, 1),
        steps=1,
    )
    size = sum(parameter.numel() for parameter in learner.model.parameters())
    name = f"the network that stands in for {site.private.name}" if recipe_of(learner.model) else site.private.name
    findings.notes.append(f"{name} ({size:,} parameters) took a training step on {site.engine.device}: loss {loss:.3f}")

    existing = next(folder for folder in (state, *state.parents) if folder.exists())
    try:
        with tempfile.TemporaryDirectory(dir=existing) as trial:
            tensorfile.save(Path(trial, "trial.safetensors"), learner.state(), {}, durable=True)
            tensorfile.load(Path(trial, "trial.safetensors"))
    except OSError as error:
        raise unwritable(state, error) from None
    findings.notes.append(f"a checkpoint can be written under {state}")
    return findings


def _columns(site: ConfiguredSite) -> Iterator[str]:
    settings, lacks = site.settings, site.own.lacks
    if lacks:
        yield f"it lacks {', '.join(lacks)}"
    kinds = [f"{name} ({', '.join(own) if own else 'a number'})" for name, own in site.data.own.items()]
    if kinds:
        yield f"it adds its own {', '.join(kinds)}"
    summed = settings if site.deployed else as_rehearsed(settings)
    if home := [name for name in summed.at_home if name not in lacks]:
        yield f"it keeps {', '.join(home)} at home, since a secure sum needs three sites that hold a column"


def _counts(task: Task, data: SiteData) -> Iterator[list[str]]:
    targets = [data.splits[split].targets for split in SPLITS]
    yield ["", *SPLITS]
    counts = [task.counts(part) for part in targets]
    for index, name in enumerate(task.classes):
        masked = [np.isnan(part[:, index]).sum() if task.coarse.target_shape else 0 for part in targets]
        yield [name, *(f"{own[index]}" + f" ({n} masked)" * bool(n) for own, n in zip(counts, masked, strict=True))]
    for name in task.measures:
        targets = [part.reshape(len(part), -1)[:, 0] for part in targets]
        digits = max(4, len(f"{np.abs(targets[0]).max():.0f}"))
        for label, statistic in (("least", np.min), ("mean", np.mean), ("most", np.max)):
            yield [f"{label} {name}", *(f"{statistic(part):.{digits}g}" for part in targets)]
    yield ["all samples", *(str(len(part)) for part in targets)]
