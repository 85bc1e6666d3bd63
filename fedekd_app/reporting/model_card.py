"""The card that goes with an exported model. It is made from model.json alone, where small cells are suppressed."""

import re
from collections.abc import Iterable, Iterator

from fedekd_app.config.catalogue import task_of
from fedekd_app.evaluation.exhibits import SHARED_MODEL
from fedekd_app.evaluation.metrics import METRICS
from fedekd_app.evaluation.results import SUSPECT_MODEL, SiteResult
from fedekd_app.evaluation.suppression import FEWEST_SHOWN, UNCOUNTED, made_public
from fedekd_app.reporting.display import DIAGNOSTICS, Display, answer, describe_point, headline, with_interval
from fedekd_app.storage.records import Diagnostics, ModelRecord, Scores, figure
from fedekd_app.tasks.task import Task

NAME = "card.md"


def model_card(model: ModelRecord) -> str:
    model = model | made_public(model) if model["format_version"] < 3 else model
    return "\n\n".join(_paragraphs(model, task_of(model["task"]))) + "\n"


def _paragraphs(model: ModelRecord, task: Task) -> Iterator[str]:
    yield f"# FedeKD model card: {_text(model['site'])}"
    if model.get("joining", {}).get("stayed_out"):
        yield f"**{_sentence(SUSPECT_MODEL)}**"
    size = task.image and f"images, which it takes at {task.image[2]}×{task.image[1]} pixels"
    unused = model.get("unused", ())
    used = [column for column in task.columns if column not in unused]
    inputs = size or (f"the columns {_listed(used)}" if task.columns else "the inputs of its own Flower app")
    yield f"It predicts {_text(task.target_name)}, as {_text(task.in_words)}, from {inputs}."
    shared = model["method"] == SHARED_MODEL
    if unused:
        yield f"It ignores {_listed(unused)}, which {'too few sites' if shared else 'no training row'} had."
    members = _listed(
        f"{one['role']} ({one.get('summary') or one['architecture'] or 'own code'})"  # version 2 has no summary
        for one in model["members"]
        if one["weight"]
    )
    encoder = f", on the frozen encoder {_text(own['name'])}" if (own := model.get("encoder")) else ""
    made = f"by the method {_text(model['method'])}, for the patients of {_text(model['site'])}"
    made = "on all the rows of a run's sites, and gave it their average baseline" if shared else made
    yield f"FedeKD {model['fedekd']} trained it {made}. Its parts are {members}{encoder}."
    yield from _performance(model, task)
    if task.has_classes:
        point = model.get("operating_point")
        yield "## Calls"
        yield _text(
            " ".join([describe_point(point, task.exclusive), *map(_sentence, point["cautions"] if point else ())])
        )
        yield from _rates(model)
    yield from _groups(model, Display.of(task.metric))
    ranges = (model.get("ranges") or {}).get("bounds") or {}
    if bounds := {name: ends for name, ends in ranges.items() if name not in unused}:
        yield "## Inputs that it knows"
        yield _table(["", "from", "to"], ([name, f"{ends[0]:g}", f"{ends[-1]:g}"] for name, ends in bounds.items()))
    yield "## Limits"
    tested = (
        "The run's paper.html has its equation and any validation. It" if shared else "It was tested at one site, and"
    )
    yield (
        f"{tested} may do worse on other patients, devices or years: `fedekd evaluate` measures that. It is not a "
        f"medical device. Its weights were trained on {'those sites’' if shared else 'that site’s'} patients with no "
        "formal privacy guarantee, and may reveal something of them."
    )


def _performance(model: ModelRecord, task: Task) -> Iterator[str]:
    """How well it ranks, and whether its probabilities mean what they say. No threshold changes these."""
    if not (scores := model["scores"].get("final")):
        return
    yield "## On the site's test samples"
    if (joining := SiteResult.model_validate(model.get("joining", {}))).verdict and not joining.stayed_out:
        yield f"{headline(answer(joining), _text(model['site']))}, going by {METRICS[task.metric].label}."
    yield _metrics(scores, [*UNCOUNTED, *["kappa"] * (not task.has_classes)])
    if len(classes := _described(scores)) < len(scores.get("per_class", {})):
        yield (
            f"A class has fewer than {FEWEST_SHOWN} test samples, which is too few to judge by or to show. The site's "
            "own report has every figure."
        )
    if classes:
        rows = (
            [name, with_interval(own, "auroc"), _share(own["mean_probability"]), _share(own["prevalence"])]
            for name, own in classes.items()
        )
        yield _table(["class", "AUROC", "mean probability", "share that had it"], rows)
        yield "A calibrated model's mean probability is near the share that had the class."
    yield (
        f"Intervals are 95%. Here and below, a figure is withheld, and a group left out, where it rests on fewer than "
        f"{FEWEST_SHOWN} samples or would give such a count away."
    )


def _described(scores: Scores) -> dict[str, Diagnostics]:
    return {name: own for name, own in scores.get("per_class", {}).items() if own["support"] is not None}


def _rates(model: ModelRecord) -> Iterator[str]:
    scores, rates = model["scores"].get("final", {}), {key: own for key, own in DIAGNOSTICS.items() if key != "auroc"}
    if classes := _described(scores):
        rows = (
            [name, *(own["roughly"].get(key) or with_interval(own, key) for key in rates)]
            for name, own in classes.items()
        )
        yield _table(["class", *rates.values()], rows)
    if shown := [key for key in ("accuracy", "balanced_accuracy") if scores.get(key) is not None]:
        yield _metrics(scores, [*shown, "kappa"])


def _groups(model: ModelRecord, show: Display) -> Iterator[str]:
    if columns := {column: groups for column, groups in model.get("groups", {}).items() if groups}:
        yield "## By group"
    for column, groups in columns.items():
        figures = {"auroc": Display.of("auroc")} | ({} if show.metric.key == "auroc" else {"score": show})
        figures = {key: own for key, own in figures.items() if any(one.get(key) is not None for one in groups.values())}
        rows = (
            [
                value or "(missing)",
                str(own["samples"]),
                *(_figure(how, figure(own, key)) for key, how in figures.items()),
            ]
            for value, own in groups.items()
        )
        yield _table([column, "samples", *(how.label for how in figures.values())], rows)
        if harmed := [f"{column} = {value or '(missing)'}" for value, own in groups.items() if own.get("harmed")]:
            yield f"**Joining harmed {_listed(harmed)}:** there it did worse than the site alone, beyond chance."


def _metrics(scores: Scores, keys: Iterable[str]) -> str:
    shows = {metric.key: Display(metric) for metric in METRICS.values()}
    rows = ([shows[key].label, _figure(shows[key], figure(scores, key))] for key in keys if key in scores)
    return _table(["metric", "value"], rows)


def _figure(show: Display, value: float | None) -> str:
    """One that was rounded gets no further digits."""
    rounded = value is not None and value == round(value, 2) and not show.metric.percent
    return f"{value:.2f}" if rounded else show.score(value)


def _share(value: float | None) -> str:
    return "–" if value is None else f"{100 * value:g}%"


def _sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:]}."


def _text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", " ".join(text.split()))


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(_text, names))


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [f"| {' | '.join(map(_text, row))} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" + "|--:" * (len(header) - 1) + "|", *lines[1:]])
