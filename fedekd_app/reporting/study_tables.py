"""A study's tables, as text for people and as CSV, Markdown and LaTeX."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from fedekd_app.reporting.comparison import Contender, Estimate, Panel
from fedekd_app.reporting.display import Display
from fedekd_app.storage.files import write_csv, write_text

Rows = list[list[str]]
Columns = dict[str, Callable[[Contender], str]]

_COLUMNS = (
    "mean_score", "avg_delta", "worst_delta", "tail_delta", "harmed", "avg_private_delta",
    "mean_balanced_accuracy", "bytes_up", "cpu_seconds", "helped", "mean_local_score", "mean_twin_score",
    "worst_private_delta", "tail_private_delta", "test_margin", "site_margin", "mean_auroc", "mean_log_loss",
    "avg_final_delta", "worst_final_delta", "tail_final_delta", "worst_group_delta",
)  # fmt: skip
_PAIRED = ("avg_delta", "worst_delta", "tail_delta", "mean_score", "avg_private_delta", "worst_private_delta")
_LATEX = {
    **{mark: rf"\{mark}" for mark in "&%$#_{}"},
    **{mark: f"{{{mark}}}" for mark in "[]*"},  # each can be read as an argument of the line break before it
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}",
    "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "\n": " ",
    "±": r"$\pm$", "−": "$-$", "–": "--", "Δ": r"$\Delta$", "α": r"$\alpha$", "β": r"$\beta$", "λ": r"$\lambda$",
    "κ": r"$\kappa$",
}  # fmt: skip


def rows(panel: Panel, reference: str | None) -> Rows:
    """Columns in which no contender has a figure are left out."""
    show = panel.show

    def plain(key: str, write: Callable[[float], str]) -> Callable[[Contender], str]:
        return lambda contender: write(estimate.mean) if (estimate := contender.estimate(key)) else "–"

    def ranged(estimate: Estimate | None, write: Callable[[float], str] = show.delta) -> str:
        if estimate is None:
            return "–"
        return write(estimate.mean) + ("" if estimate.margin is None else f" ± {show.number(estimate.margin)}")

    def with_range(key: str, contender: Contender) -> str:
        return ranged(contender.estimate(key))

    columns: Columns = {
        "seeds": lambda contender: (
            f"{len(contender.metrics)} of {len(contender.cells)}"
            + f", {len(contender.failures)} failed" * bool(contender.failures)
        ),
        show.label: lambda contender: ranged(contender.estimate("mean_score"), show.number),
    }
    against_alone: Columns = {
        "average Δ": partial(with_range, "avg_delta"),
        "± from test samples": lambda contender: show.number(contender.test_margin),
        "worst Δ": partial(with_range, "worst_delta"),
        "worst group's Δ": partial(with_range, "worst_group_delta"),
        "tail Δ": plain("tail_delta", show.delta),
        "sites helped": plain("helped", "{:.1f}".format),
        "sites harmed": plain("harmed", "{:.1f}".format),
        "a site's ± from test samples": lambda contender: (
            "–" if contender.luck is None else plain("site_margin", show.number)(contender)
        ),
        "a site's luck of training": lambda contender: show.number(contender.luck),
    }
    other_metrics = {
        other.label: plain(f"mean_{other.metric.key}", other.number)
        for other in map(Display.of, ("balanced-accuracy", "auroc", "log-loss"))
        if other.metric != show.metric
    }
    personalised = any(
        one.estimate("avg_final_delta") != one.estimate("avg_private_delta") for one in panel.contenders.values()
    )
    against_twin: Columns = {}
    for model, title in [("private", "own model"), ("final", "final predictor")][: 1 + personalised]:
        for key, name in (("avg", "average"), ("worst", "worst")):
            against_twin[f"{title} − twin, {name}"] = partial(with_range, f"{key}_{model}_delta")
        against_twin[f"{title} − twin, tail"] = plain(f"tail_{model}_delta", show.delta)
    columns |= against_alone | other_metrics | against_twin if panel.has_alone_arms else against_twin | other_metrics
    if reference in panel.contenders:
        base = panel.contenders[reference]
        # Each method has its own alone arm, so it is their scores that compare.
        columns[f"{show.label} − {reference}'s"] = lambda contender: (
            "–" if contender is base else ranged(contender.against(base, "mean_score"))
        )
    columns |= {
        "MB up a round": plain("bytes_up", lambda size: f"{size / 1e6:.2f}"),
        "CPU s": plain("cpu_seconds", "{:.0f}".format),
    }
    filled = [[title, *map(column, panel.contenders.values())] for title, column in columns.items()]
    kept = [["method", *panel.contenders], *(column for column in filled if set(column[1:]) != {"–"})]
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
    names = [*_COLUMNS, *(f"paired_{key}" for key in _PAIRED)]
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
        base = panel.contenders[reference] if reference in panel.contenders else Contender()
        for label, contender in panel.contenders.items():
            estimates = [*map(contender.estimate, _COLUMNS), *(contender.against(base, key) for key in _PAIRED)]
            values = [_short(value) for estimate in estimates for value in estimate or (None, None)]
            yield [
                panel.dataset,
                panel.alpha,
                label,
                panel.show.metric.name,
                len(contender.metrics),
                len(contender.cells),
                *values,
            ]


def _cells(panels: list[Panel]) -> Iterator[list[Any]]:
    yield ["dataset", "alpha", "method", "seed", "status", *_COLUMNS, "folder"]
    for panel in panels:
        for label, contender in panel.contenders.items():
            for cell in contender.cells:
                seed = cell.settings.seed
                status = (
                    "completed" if seed in contender.metrics else "failed" if seed in contender.failures else "not run"
                )
                values = [_short(contender.metrics.get(seed, {}).get(key)) for key in _COLUMNS]
                yield [panel.dataset, panel.alpha, label, seed, status, *values, cell.key]


def _short(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.6g}")
