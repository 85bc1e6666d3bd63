"""The flow of rows: how many were read, left out and why, and analysed."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

import pandas as pd
import torch
from torch import Tensor

from fedekd_app.config.sections import SMALLEST_CELL
from fedekd_app.data.pool import REASONS, SPLITS
from fedekd_app.evaluation.characteristics import WITHHELD
from fedekd_app.evaluation.exhibits import Chapter, Plot, Table
from fedekd_app.methods.statistics.cohort import Cohort
from fedekd_app.methods.statistics.statistic import Analysis, Ask, Stages, Statistic
from fedekd_app.storage.tensorfile import Tensors

if TYPE_CHECKING:
    from matplotlib.axes import Axes

TITLE = "The flow of rows"


class Flow(Analysis):
    def statistics(self) -> Sequence[Statistic[Cohort]]:
        words = "the rows that were left out for each reason, the rows of each split, and the patients"
        return [Statistic("rows", (len(REASONS) + len(SPLITS) + 1,), words, _rows, smallest_cell=0)]

    def stages(self) -> Stages:
        *counts, patients = map(int, (yield Ask(["rows"]))["rows"])
        left_out, splits = counts[: len(REASONS)], counts[len(REASONS) :]
        shown = [None if 0 < count < SMALLEST_CELL else count for count in left_out]
        read = "Rows shared out among the sites" if self.settings.partitioned else "Rows read"
        steps = {read: None if None in shown else sum(counts)}
        steps |= {f"Left out: {why}": count for why, count in zip(REASONS, shown, strict=True) if count != 0}
        steps |= {"Rows analysed": sum(splits), "Patients analysed": patients}
        if not (self.settings.cross_validation or self.settings.earlier):
            steps |= {f"Rows in the {split} split": count for split, count in zip(SPLITS, splits, strict=True)}
        notes = ["A row with a missing input stays in. Where a site names no patients, each row counts as one."]
        if None in shown:
            notes.append(f"{WITHHELD} Fewer than {SMALLEST_CELL} were left out for that reason, so it is withheld.")
        if self.settings.exposes_updates:
            notes.append("With no secure sum, a site reports a count under its smallest cell as 0.")
        return [_chapter(steps, notes)]


def extended(chapter: Chapter, counts: Mapping[str, int | None]) -> Chapter:
    """With the other analyses' steps after its own."""
    notes = [part for part in chapter.parts if isinstance(part, str)]
    if any(count is None for step, count in counts.items() if step not in chapter.counts):
        notes.append(f"{WITHHELD} A count behind the effects is withheld if it would tell of a few patients or sites.")
    return _chapter({**chapter.counts, **counts}, notes)


def _chapter(steps: Mapping[str, int | None], notes: Sequence[str]) -> Chapter:
    frame = pd.DataFrame({"step": list(steps), "count": pd.array(list(steps.values()), "Int64")})
    page = {"Step": list(steps), "Count": [WITHHELD if n is None else f"{n:,}" for n in steps.values()]}
    table = Table("flow", "Over all sites.", frame, pd.DataFrame(page))
    lines = [f"{step}: {count}" for step, count in zip(*page.values(), strict=True)]
    diagram = Plot("flow", "From the rows that were read to those analysed.", partial(_draw, lines), (8.0, 3.0))
    return Chapter(TITLE, [table, *notes, diagram], counts=steps)


def _draw(lines: list[str], axes: "Axes") -> None:
    left_out, effects = ([line for line in lines if line.startswith(start)] for start in ("Left out", "Effects"))
    first, *last = (line for line in lines if line not in left_out + effects)
    boxes = [(0.25, 0.95, [first], "top"), (0.25, 0.45, last, "top"), (0.7, 0.67, left_out, "center")]
    if effects:
        boxes.append((0.7, 0.45, effects, "top"))
        axes.plot([0.25, 0.7], [0.38, 0.38], color="grey", linewidth=1)
    for x, y, text, side in boxes:
        box = {"boxstyle": "square,pad=0.6", "facecolor": "white", "edgecolor": "grey"}
        axes.text(x, y, "\n".join(text) or "Left out: 0", ha="center", va=side, bbox=box)
    axes.annotate("", (0.25, 0.49), (0.25, 0.9), arrowprops={"arrowstyle": "->", "color": "grey"}, zorder=1)
    axes.plot([0.25, 0.7], [0.67, 0.67], color="grey", linewidth=1)
    axes.set(xlim=(0, 1), ylim=(0, 1))
    axes.set_axis_off()


def _rows(cohort: Cohort, _: Tensors) -> Tensor:
    left_out = torch.tensor([cohort.left_out.get(why, 0) for why in REASONS])
    splits = torch.bincount(cohort.splits, minlength=len(SPLITS))
    if cohort.exposed:  # the splits' sizes leave with every run's scores
        left_out *= left_out >= cohort.smallest_cell
    return torch.cat([left_out, splits, torch.tensor([len(cohort.patients.unique())])])
