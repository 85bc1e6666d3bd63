"""A run's folder, and the result that it ends with."""

import itertools
import json
import platform
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from typing import Any

from filelock import FileLock, Timeout

from fedekd_app import __version__
from fedekd_app.config.settings import Settings
from fedekd_app.errors import FedeKDError
from fedekd_app.files import read_versioned, write_json, write_text
from fedekd_app.reporting.verdicts import Metric, summarise

FORMAT_VERSION = 1
Json = dict[str, Any]

_OURS = ("result.json", "rounds.jsonl", "report.html", "proxy.safetensors", "checkpoints", "figures", "tensorboard")
_OURS_AT_A_SITE = ("state", "model", "site.log", "ledger.jsonl", "report.html", "verdict.json", "test.csv", "figures")


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def new(cls, settings: Settings) -> "RunFolder":
        """A folder under results/ that no other run has, even one started in the same second."""
        stem = f"{time.strftime('%Y%m%d-%H%M%S')}-{settings.data.name or 'own-data'}"
        for attempt in itertools.count(1):
            path = Path("results", stem if attempt == 1 else f"{stem}-{attempt}").absolute()
            try:
                path.mkdir(parents=True)
                break
            except FileExistsError:
                continue
        return cls(path)

    @property
    def proxy(self) -> Path:
        return self.path / "proxy.safetensors"

    @property
    def completed(self) -> bool:
        return (self.path / "result.json").exists() and self.result()["status"] == "completed"

    @contextmanager
    def claimed(self) -> Iterator[None]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / ".lock", timeout=0).acquire()
        except Timeout:
            raise FedeKDError(f"another run is writing to {self.path}") from None
        except OSError as error:
            raise FedeKDError(f"cannot write to {self.path}: {error.strerror}") from None
        with lock:
            yield

    def check_unused(self) -> None:
        """A run of ours that failed before its first round left nothing worth keeping."""
        ours = (self.path / "settings.json").exists() and (self.path / "checkpoints").is_dir()
        taken = (
            self.rounds() or self.completed
            if ours
            else any((self.path / n).exists() for n in (*_OURS, "settings.json"))
        )
        if taken:
            raise FedeKDError(
                f"{self.path} already holds a result: choose another --out, or pass --resume or --overwrite"
            )

    def start_afresh(self, *, overwrite: bool) -> None:
        """Removes only what a run writes, since the folder may also hold the user's own files."""
        if not overwrite:
            self.check_unused()
        if (self.path / "settings.json").exists():
            at_sites = [
                site / name
                for site in self.path.glob("sites/*/")
                for name in _OURS_AT_A_SITE
                if (site / "ledger.jsonl").exists()
            ]
            for path in [self.path / name for name in _OURS] + at_sites:
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink(missing_ok=True)

    def write_settings(self, settings: Settings) -> None:
        write_json(
            self.path / "settings.json", {"format_version": FORMAT_VERSION, "config": settings.model_dump(mode="json")}
        )

    def settings(self) -> Json:
        if not (self.path / "settings.json").exists():
            raise FedeKDError(f"{self.path} holds no experiment to resume")
        config: Json = read_versioned(self.path / "settings.json", FORMAT_VERSION)["config"]
        return config

    def log_round(self, row: Mapping[str, Any]) -> None:
        with (self.path / "rounds.jsonl").open("a", encoding="utf-8") as log:
            log.write(_line(row))

    def rounds(self) -> list[Json]:
        log = self.path / "rounds.jsonl"
        lines = log.read_text(encoding="utf-8").split("\n") if log.exists() else []
        # The last piece is empty, or a line that a crash cut short.
        return [json.loads(line) for line in lines[:-1]]

    def forget_rounds_after(self, last: int) -> None:
        write_text(self.path / "rounds.jsonl", "".join(_line(row) for row in self.rounds() if row["round"] <= last))

    def result(self) -> Json:
        return read_versioned(self.path / "result.json", FORMAT_VERSION)

    def write_result(self, result: Json, timing: Mapping[str, float]) -> Json:
        """A resume that had nothing left to do keeps the timing on record."""
        earlier = self.result()["timing"] if not timing and self.completed else {}
        write_json(self.path / "result.json", result := result | {"timing": earlier or dict(timing)})
        return result


def _line(row: Mapping[str, Any]) -> str:
    figures = {name: underscored(site) for name, site in row["sites"].items()}
    return json.dumps({"format_version": FORMAT_VERSION, **row, "sites": figures}) + "\n"


def underscored(figures: Mapping[str, Any]) -> Json:
    return {key.replace("-", "_"): value for key, value in figures.items()}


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
