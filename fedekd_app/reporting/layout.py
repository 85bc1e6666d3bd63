"""The names in a results folder, so that a user's file under one is refused before any work, and not after it."""


def _within(folder: str, *names: str) -> tuple[str, ...]:
    return tuple(f"{folder}/{name}" for name in names)


def _figures(*names: str) -> tuple[str, ...]:
    return tuple(f"figures/{name}.svg" for name in names)


def _numbered(name: str, most_digits: int = 2) -> tuple[str, ...]:
    return tuple(name.format("[0-9]" * digits) for digits in range(1, most_digits + 1))


_ROUNDS = _numbered("round-{}.safetensors", 5)
_FITS = ("alone", *_numbered("fold-{}"), *_numbered("fold-{}-alone"))
_CURVES = [f"{kind}-{place}" for kind in ("roc", "calibration") for place in "1234"]

SITE_REPORT = ("report.html", *_figures("learning", "gate", "residuals", *_CURVES))
SITE_RESULTS = ("verdict.json", "test.csv", *SITE_REPORT)
MODEL = ("model.json", "card.md", "weights.safetensors", "encoder.safetensors")
EVALUATION = ("result.json", "test.csv", *SITE_REPORT)
STUDY_REPORT = (
    *("report.html", "table.md", "table.tex", "table.csv", "cells.csv"),
    *_figures("alpha-*-average", "alpha-*-worst", *_numbered("sweep-{}")),
)
_SITE = (
    *SITE_RESULTS,
    *_within("model", *MODEL),
    *(name for fit in _FITS for name in _within(f"state/{fit}", *MODEL)),
    *_within("state", "outputs.safetensors", "data.safetensors", *_numbered("data-fold-{}.safetensors"), ".lock"),
    *_within("state", "cohort.safetensors", "standing.json"),
)
#: What a resume goes on with. It adds to the logs, and has its own way with a damaged checkpoint.
_SITE_STATE = (*_within("state", *_ROUNDS, "release.safetensors"), ".ledger.lock", "site.log", "ledger.jsonl")
#: Any name there may be ours, so no file of a user's is in the way.
EVENTS = "tensorboard/events.out.tfevents.*"


def run_report(sites: list[str]) -> tuple[str, ...]:
    learning = (f"learning-{name}" for name in sites)
    return ("report.html", "tables/groups.csv", *_figures("deltas", "gate", "bytes", "seconds", "learning", *learning))


def run(sites: list[str], *, homes: bool = True, state: bool = True) -> tuple[str, ...]:
    """result.json is first and settings.json last, so a folder whose clearing was cut short still says what it is."""
    site = (*_SITE, *_SITE_STATE) if state else _SITE
    return (
        "result.json",
        "proxy.safetensors",
        *run_report(sites),
        "paper.html",
        *_figures("flow", "effects", "decision-curve"),
        *_within("tables", "flow.csv", "table1.csv", "effects.csv", "equation.csv", "decision-curve.csv"),
        *_within("tables", "validation.csv", "validation-summary.csv"),
        *_within("shared-model", *MODEL),
        *(_within("checkpoints", *_ROUNDS) if state else ()),
        *(f"sites/{name}/{file}" for name in sites if homes for file in site),
        "rounds.jsonl",
        "settings.json",
    )
