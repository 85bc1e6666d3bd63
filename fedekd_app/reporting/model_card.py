"""The card that goes with an exported model. It is made from model.json alone, where small cells are suppressed."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from fedekd_app.config.sections import Task
from fedekd_app.evaluation.metrics import METRICS
from fedekd_app.evaluation.suppression import FEWEST_SHOWN
from fedekd_app.reporting.display import DIAGNOSTICS, Display, describe_point, with_interval
from fedekd_app.reporting.seal import sealed

NAME = "card.md"


def model_card(model: Mapping[str, Any]) -> str:
    return sealed("\n\n".join(_paragraphs(model, Task.model_validate(model["task"]))) + "\n")


def _paragraphs(model: Mapping[str, Any], task: Task) -> Iterator[str]:
    yield f"# FedeKD model card: {_text(model['site'])}"
    answer = "a number" if task.regression else f"{'any' if task.multi_label else 'one'} of {_listed(task.classes)}"
    size = task.image and f"images, which it takes at {task.image[2]}×{task.image[1]} pixels"
    inputs = size or (f"the columns {_listed(task.columns)}" if task.columns else "the inputs of its own Flower app")
    yield f"It predicts {_text(task.target_name)}, as {answer}, from {inputs}."
    members = _listed(
        f"{one['role']} ({one['architecture'] or 'own code'})" for one in model["members"] if one["weight"]
    )
    encoder = f", on the frozen encoder {_text(model['encoder']['name'])}" if model.get("encoder") else ""
    yield (
        f"FedeKD {model['fedekd']} trained it by the method {_text(model['method'])}, for the patients of "
        f"{_text(model['site'])}. Its parts are {members}{encoder}."
    )
    if not task.regression:
        point = model.get("operating_point")
        yield "## Calls"
        yield _text(
            " ".join([describe_point(point, task.multi_label), *map(_sentence, (point or {}).get("cautions", ()))])
        )
    yield from _performance(model, Display.of(task.metric))
    if bounds := (model.get("ranges") or {}).get("bounds"):
        yield "## Inputs that it knows"
        yield _table(["", "from", "to"], ([name, f"{ends[0]:g}", f"{ends[-1]:g}"] for name, ends in bounds.items()))
    yield "## Limits"
    yield (
        "It was tested at one site, and may do worse on other patients, devices or years: `fedekd evaluate` measures "
        "that. It is not a medical device. Its weights were trained on that site's patients with no formal privacy "
        "guarantee, and may reveal something of them."
    )


def _performance(model: Mapping[str, Any], show: Display) -> Iterator[str]:
    if not (scores := model["scores"].get("final")):
        return
    yield "## On the site's test samples"
    rows = ([m.label, Display(m).score(scores[m.key])] for m in METRICS.values() if m.key in scores)
    yield _table(["metric", "value"], rows)
    if model["format_version"] > 1 and (classes := scores.get("per_class")):
        rows = ([name, *(with_interval(entry, key) for key in DIAGNOSTICS)] for name, entry in classes.items())
        yield _table(["class", *DIAGNOSTICS.values()], rows)
    for column, groups in model.get("groups", {}).items():
        rows = ([value or "(missing)", str(own["samples"]), show.score(own["score"])] for value, own in groups.items())
        yield _table([column, "samples", show.label], rows)
    yield (
        f"Intervals are 95%. A figure is withheld, and a group left out, where it rests on fewer than {FEWEST_SHOWN} "
        "samples or would give such a count away."
    )


def _sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:]}."


def _text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", " ".join(text.split()))


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(_text, names))


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [f"| {' | '.join(map(_text, row))} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" + "|--:" * (len(header) - 1) + "|", *lines[1:]])
