"""The result that a run ends with."""

import platform
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from typing import Any

from fedekd_app import __version__
from fedekd_app.config.settings import Settings
from fedekd_app.files import read_versioned
from fedekd_app.reporting.verdicts import Metric, summarise

FORMAT_VERSION = 1
Json = dict[str, Any]


def underscored(figures: Mapping[str, Any]) -> Json:
    return {key.replace("-", "_"): value for key, value in figures.items()}


def read_result(path: Path) -> Json:
    return read_versioned(path, FORMAT_VERSION)


def build_result(
    settings: Settings,
    experiment: str,
    facts: Mapping[str, Json],
    closed: Mapping[str, Json],
    rounds: list[Json],
    error: str | None,
) -> Json:
    metric = Metric("rmse" if settings.task.regression else "accuracy")
    misbehaving = {*settings.stress.shuffled_labels, *settings.stress.noise_proxy}
    sites = {
        name: site_result(metric, underscored(facts[name]), underscored(closed[name]))
        | {"honest": name not in misbehaving}
        for name in sorted(closed)
    }
    packages = {name: version(name) for name in ("flwr", "torch", "numpy")}
    return {
        "format_version": FORMAT_VERSION,
        "status": "failed" if error else "completed",
        "error": error,
        "experiment": experiment,
        "config": settings.model_dump(mode="json"),
        "versions": {"fedekd": __version__, "python": platform.python_version(), **packages},
        "metric": metric.name,
        "sites": sites,
        "absent": [name for name in settings.site_names if name not in closed],
        "summary": summarise(metric, {name: site for name, site in sites.items() if site["honest"]}),
        "rounds": rounds,
    }


def site_result(metric: Metric, facts: Json, figures: Json) -> Json:
    score, local = figures.get("score"), figures.get("local_score")
    interval = [figures["delta_low"], figures["delta_high"]] if {"delta_low", "delta_high"} <= figures.keys() else None
    others = ["mae"] if metric.name == "rmse" else ["balanced_accuracy", "auroc"]
    site = {
        "n_train": facts["num_examples"],
        "n_validation": facts.get("num_validation"),
        "n_test": figures.get("num_test"),
        "score": score,
        "local_score": local,
        "delta": None if local is None or score is None else score - local,
        "delta_interval": interval,
        "verdict": None if local is None else metric.verdict(interval),
        **{prefix + name: figures.get(prefix + name) for name in others for prefix in ("", "local_")},
        "closing_seconds": figures.get("seconds"),
        "closing_cpu_seconds": figures.get("cpu_seconds"),
        "closing_twin_seconds": figures.get("twin_seconds"),
        "closing_validation": [figures.get("val_score"), figures.get("val_local_score")],
        **{key: facts.get(key) for key in ("precision", "device", "threads", "class_counts")},
        "samples_moved": facts.get("num_moved"),
    }
    if "private_score" in figures:
        site["predictor"] = {
            key.removeprefix("blend_"): value for key, value in figures.items() if key.startswith("blend_")
        }
        site["private_score"] = figures["private_score"]
        site["private_delta"] = None if local is None else figures["private_score"] - local
    reasons = {
        "local_score": "the local twin was switched off",
        "delta_interval": "it needs the twin, and at least 10 test samples or patients",
        "auroc": "the test split holds a single class",
    }
    return site | {"undefined": {key: reason for key, reason in reasons.items() if site.get(key, 0) is None}}


def describe_round(row: Json, settings: Settings) -> str:
    metric = Metric("rmse" if settings.task.regression else "accuracy")
    parts = [f"round {row['round']}/{settings.rounds}", f"{row['seconds']:.1f} s", f"{len(row['sites'])} site(s)"]
    for label, key in ((f"validation {metric.label}", "val-score"), ("alone", "val-local-score")):
        if values := [site[key] for site in row["sites"].values() if key in site]:
            parts.append(f"{label} {metric.score(fmean(values))}")
    return "  ".join(parts)


def describe_result(result: Json) -> str:
    metric, summary = Metric(result["metric"]), result["summary"]
    rows = [["site", "train", metric.label, "local", metric.delta_label, "95% interval", "joining"]]
    for name, site in result["sites"].items():
        scores = [metric.score(site["score"]), metric.score(site["local_score"]), metric.delta(site["delta"])]
        rows.append(
            [name, str(site["n_train"]), *scores, metric.interval(site["delta_interval"]), site["verdict"] or "–"]
        )
    means = [
        metric.score(summary["mean_score"]),
        metric.score(summary["mean_local_score"]),
        metric.delta(summary["avg_delta"]),
    ]
    return aligned([*rows, ["site mean", "", *means, "", ""]])


def aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows
    )
