"""A study's tables, as text for people and as CSV, Markdown and LaTeX."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from fedekd_app.files import write_csv, write_text
from fedekd_app.reporting.comparison import Arm, Estimate, Panel

Rows = list[list[str]]

_FIGURES = (
    "mean_score", "avg_delta", "worst_delta", "tail_delta", "harmed", "avg_private_delta",
    "mean_balanced_accuracy", "bytes_up", "cpu_seconds",
)  # fmt: skip
_PAIRED = {"avg_delta": "average", "worst_delta": "worst", "tail_delta": "tail"}
_LATEX = {
    **{mark: rf"\{mark}" for mark in "&%$#_{}"},
    **{mark: f"{{{mark}}}" for mark in "[]*"},  # each can be read as an argument of the line break before it
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}",
    "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "\n": " ",
    "±": r"$\pm$", "−": "$-$", "–": "--", "Δ": r"$\Delta$", "α": r"$\alpha$", "β": r"$\beta$", "λ": r"$\lambda$",
}  # fmt: skip


def rows(panel: Panel, reference: str | None) -> Rows:
    """Columns in which no arm has a figure are left out."""
    metric = panel.metric

    def plain(key: str, show: Callable[[float], str]) -> Callable[[Arm], str]:
        return lambda arm: show(estimate.mean) if (estimate := arm.estimate(key)) else "–"

    def ranged(estimate: Estimate | None, show: Callable[[float], str] = metric.delta) -> str:
        if estimate is None:
            return "–"
        return show(estimate.mean) + ("" if estimate.margin is None else f" ± {metric.number(estimate.margin)}")

    columns: dict[str, Callable[[Arm], str]] = {
        "seeds": lambda arm: (
            f"{len(arm.figures)} of {len(arm.cells)}" + f", {len(arm.failures)} failed" * bool(arm.failures)
        ),
        metric.label: lambda arm: ranged(arm.estimate("mean_score"), metric.number),
        "average Δ": lambda arm: ranged(arm.estimate("avg_delta")),
        "worst Δ": lambda arm: ranged(arm.estimate("worst_delta")),
        "tail Δ": lambda arm: ranged(arm.estimate("tail_delta")),
        "sites harmed": plain("harmed", "{:.1f}".format),
        "balanced accuracy": plain("mean_balanced_accuracy", metric.number),
        "private model's Δ": plain("avg_private_delta", metric.delta),
    }
    if reference in panel.arms:
        base = panel.arms[reference]
        for key in ("avg_delta", "worst_delta"):
            columns[f"{_PAIRED[key]} Δ − {reference}'s"] = lambda arm, key=key: (
                "–" if arm is base else ranged(arm.against(base, key))
            )  # type: ignore[misc]
    columns |= {
        "MB up a round": plain("bytes_up", lambda size: f"{size / 1e6:.2f}"),
        "CPU s": plain("cpu_seconds", "{:.0f}".format),
    }
    filled = [[title, *map(column, panel.arms.values())] for title, column in columns.items()]
    kept = [["method", *panel.arms], *(column for column in filled if set(column[1:]) != {"–"})]
    return [list(row) for row in zip(*kept, strict=True)]


def write_tables(out: Path, panels: list[Panel], reference: str | None) -> None:
    titled = [(panel.title, rows(panel, reference)) for panel in panels]
    write_text(out / "table.md", "\n".join(_markdown(*table) for table in titled))
    write_text(out / "table.tex", "\n".join(_latex(*table) for table in titled))
    write_csv(out / "table.csv", _estimates(panels, reference))
    write_csv(out / "cells.csv", _cells(panels))


def _markdown(title: str, table: Rows) -> str:
    def text(cell: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&!#$~])", r"\\\1", " ".join(cell.split()))

    header, *body = ("| " + " | ".join(map(text, row)) + " |" for row in table)
    return "\n".join([f"### {text(title)}", "", header, "|---" + "|--:" * (len(table[0]) - 1) + "|", *body, ""])


def _latex(title: str, table: Rows) -> str:
    escapes = str.maketrans(_LATEX)
    header, *body = (" & ".join(cell.translate(escapes) for cell in row) + r" \\" for row in table)
    opening = [r"\begin{table}", r"\centering", rf"\caption{{{title.translate(escapes)}}}"]
    tabular = [rf"\begin{{tabular}}{{l{'r' * (len(table[0]) - 1)}}}", r"\hline", header, r"\hline", *body, r"\hline"]
    return "\n".join([*opening, *tabular, r"\end{tabular}", r"\end{table}", ""])


def _estimates(panels: list[Panel], reference: str | None) -> Iterator[list[Any]]:
    names = [*_FIGURES, *(f"paired_{key}" for key in _PAIRED)]
    yield [
        "dataset",
        "alpha",
        "method",
        "metric",
        "seeds",
        "seeds_planned",
        *(name + end for name in names for end in ("", "_margin")),
    ]
    for panel in panels:
        base = panel.arms[reference] if reference in panel.arms else Arm()
        for label, arm in panel.arms.items():
            estimates = [*map(arm.estimate, _FIGURES), *(arm.against(base, key) for key in _PAIRED)]
            values = [_short(value) for estimate in estimates for value in estimate or (None, None)]
            yield [panel.dataset, panel.alpha, label, panel.metric.name, len(arm.figures), len(arm.cells), *values]


def _cells(panels: list[Panel]) -> Iterator[list[Any]]:
    yield ["dataset", "alpha", "method", "seed", "status", *_FIGURES, "folder"]
    for panel in panels:
        for label, arm in panel.arms.items():
            for cell in arm.cells:
                seed = cell.settings.seed
                status = "completed" if seed in arm.figures else "failed" if seed in arm.failures else "not run"
                values = [_short(arm.figures.get(seed, {}).get(key)) for key in _FIGURES]
                yield [panel.dataset, panel.alpha, label, seed, status, *values, cell.key]


def _short(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.6g}")
