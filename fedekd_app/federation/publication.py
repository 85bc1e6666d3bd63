"""A site's final files: the model with its threshold and card, the record, and the page."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

from fedekd_app.config.goal import Goal
from fedekd_app.config.plan import Plan
from fedekd_app.data.ranges import Ranges
from fedekd_app.errors import SettingsError
from fedekd_app.evaluation.findings import calls_on, findings
from fedekd_app.evaluation.metrics import METRICS
from fedekd_app.evaluation.operating_point import OperatingPoint, as_scored
from fedekd_app.evaluation.results import SiteResult
from fedekd_app.evaluation.scored import Scored
from fedekd_app.evaluation.suppression import made_public, public_groups, public_scores
from fedekd_app.inference import export
from fedekd_app.reporting import layout, model_card
from fedekd_app.site.configured import record
from fedekd_app.site.outcome import Outcome
from fedekd_app.storage.files import VERDICT_VERSION, read_versioned, write_json, write_text
from fedekd_app.storage.manifest import refuse_obstacles
from fedekd_app.storage.records import Assessment
from fedekd_app.tasks.task import Task

if TYPE_CHECKING:
    from fedekd_app.site.configured.configured_site import ConfiguredSite


def publish(home: Path, name: str, plan: Plan, outcome: Outcome, trained: int) -> None:
    """For a site whose models and samples are its own code's. `trained` counts its training samples."""
    export.export(home / "model", name, plan, outcome.predictor, export.Origin())
    _publish(
        home,
        plan.task,
        plan.goal,
        outcome,
        record.record_of(name, plan, outcome, trained, None) if outcome.test else {},
    )


def publish_configured(site: "ConfiguredSite", outcome: Outcome) -> None:
    assert outcome.test
    settings, data, test, train = (
        site.settings.with_columns(site.data.own),
        site.data,
        site.splits["test"],
        site.data.splits["train"],
    )
    outcome = replace(outcome, test=replace(outcome.test, ids=test.ids, patient_ids=test.patient_ids))
    architectures = {"private": site.private, "proxy": site.proxy, "linear": site.linear}
    fits = [*range(len(outcome.folds)), None]
    for arm, predictors in (("final", outcome.folds), ("alone", outcome.alone)):
        for fold, predictor, own in zip(fits, predictors, site.folds, strict=False):
            within = export.Origin(architectures, encoder=site.encoder, unused=own.unused)
            export.export(record.predictor_folder(site.home, arm, fold), site.name, settings, predictor, within)
    if site.encoder:
        site.encoder.copy_into(site.home / "model")
    kept = site.earlier.fit(None).model if site.earlier and "kept-previous" in outcome.metrics else None
    ranges = kept.ranges if kept else Ranges.of(settings.task, data.scaling, train)
    origin = export.Origin(
        architectures, data.scaling, settings.source or site.own, data.reader_version, site.encoder, ranges, data.unused
    )
    export.export(site.home / "model", site.name, settings, outcome.predictor, origin)
    about = record.record_of(site.name, settings, outcome, len(train), test)
    about["column_curves"] = record.column_curves(settings.task, data, outcome.predictor)
    _publish(site.home, settings.task, site.goal, outcome, about)


def _publish(home: Path, task: Task, goal: Goal | None, outcome: Outcome, about: Assessment) -> None:
    splits = {name: split for name, split in (("validation", outcome.validation), ("test", outcome.test)) if split}
    record.save_outputs(home, splits, export.checksum_of(home / "model"))
    point = _chosen(goal, task, outcome.validation) if goal else export.Exported.open(home / "model").point
    _present(home / "model", task, point, splits, about)


def set_goal(folder: Path, goal: Goal, data: tuple[str, Scored] | None = None) -> tuple[OperatingPoint, Assessment]:
    """Choose an exported model's threshold anew: on its validation samples, or on other `data` with its name.

    Returns the site's record too, where the model still lies in its site's folder.
    """
    task, home = export.Exported.open(folder).task, folder.resolve().parent
    splits = record.load_outputs(home, task, export.checksum_of(folder)) if folder.resolve().name == "model" else {}
    refuse_obstacles(folder, export.CARD, model_card.NAME)
    if "test" in splits:
        refuse_obstacles(home, *layout.SITE_RESULTS)
    point = _chosen(goal, task, data[1] if data else splits.get("validation"))
    if not point.thresholds:
        raise SettingsError("; ".join(point.cautions))
    point = replace(point, chosen_on=data[0]) if data else point
    about = cast(Assessment, read_versioned(home / record.VERDICT, VERDICT_VERSION) if "test" in splits else {})
    return point, _present(folder, task, point, splits, about)


def _chosen(goal: Goal, task: Task, samples: Scored | None) -> OperatingPoint:
    if not samples:
        raise SettingsError(
            "a threshold is chosen on validation samples, and this model has none beside it: it was moved, is from "
            "release 0.1, or was given none. Name labelled samples that it was not trained on with --data"
        )
    try:
        return samples.operating_point(goal, task)
    except ValueError as error:
        raise SettingsError(str(error)) from None


def _validation_scores(task: Task, validation: Scored) -> list[float | None]:
    """The previous model's, and the new one's."""
    metric = METRICS[task.metric]
    return [
        metric.of(validation.labels, as_scored(task, metric, validation.outputs, one)) for one in ("previous", "new")
    ]


def _present(
    folder: Path, task: Task, point: OperatingPoint, splits: Mapping[str, Scored], about: Assessment
) -> Assessment:
    home, model = folder.resolve().parent, export.Exported.open(folder).card
    model |= made_public(model) if model["format_version"] < 3 else {}
    for own in model["scores"].values():
        own.pop("per_class", None)  # these hold for one threshold only
    model |= {"format_version": export.FORMAT_VERSION, "operating_point": point.stored(task)}
    if test := splits.get("test"):
        calls = calls_on(test, splits.get("validation"), task, point)
        about = cast(Assessment, {**about, **findings(task, test, calls, point)})
        if "previous" in test.outputs:
            about["validation_scores"] = _validation_scores(task, splits["validation"])
        model["scores"] = scores = {
            arm: public_scores(task, about["scores"][arm], test.labels, test.outputs[name], calls[name], point)
            for name, arm in zip(calls, about["scores"], strict=True)
        }
        model["groups"] = {
            column: public_groups(groups, len(test), task.metric, scores["final"])
            for column, groups in about["groups"].items()
        }
        said = SiteResult.of(METRICS[task.metric], about["metrics"])
        model["joining"] = said.model_dump(include={"verdict", "negligible", "groups_harmed", "stayed_out"})
    write_json(folder / export.CARD, model)
    write_text(folder / model_card.NAME, model_card.model_card(model))
    if test:
        record.write_samples(home / "test.csv", task, test, calls["final"])
        write_json(home / record.VERDICT, about)
        from fedekd_app.reporting.pages.site_report import write_site_report  # a lean install has no plotting

        write_site_report(home)
    return about
