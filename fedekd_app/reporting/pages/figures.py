"""Charts, each saved as an SVG file and embedded in its page."""

import base64
import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fedekd_app.evaluation.intervals import HARMED, HELPED
from fedekd_app.evaluation.results import SiteResult
from fedekd_app.reporting.display import Display
from fedekd_app.storage.files import write_text

_BLUE, _GREY = "#2b6cb0", "#7b8794"
_COLOURS = (_BLUE, "#d9730d", "#0b7a5b", "#b8401a", "#7c5cbf", "#8c6d31", "#d6549a", "#17a2b8", "#9a9a1f", "#1c2530")
_ARMS = ({"color": _GREY, "linestyle": "--"}, {"color": _BLUE, "linestyle": "-"})
_SQUARE = (4.2, 3.4)
_STYLE: Any = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa4af",
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "grid.color": "#e8ebef",
    "legend.frameon": False,
    "svg.hashsalt": "fedekd",
    "text.parse_math": False,  # a site's or class's name may hold a dollar sign
}

#: By arm, a curve's two coordinates.
Curves = Mapping[str, Sequence[Sequence[float]]]


class Chart(NamedTuple):
    caption: str
    source: str


class Line(NamedTuple):
    x: Sequence[float]
    y: Sequence[float]
    #: The low and high ends of each point's interval.
    band: tuple[Sequence[float], Sequence[float]] | None = None


@dataclass
class Charts:
    folder: Path
    drawn: dict[str, Chart] = field(default_factory=dict)

    @contextmanager
    def axes(self, name: str, caption: str, size: tuple[float, float]) -> Iterator[Axes]:
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # the page itself shows every name
            figure, svg = Figure(size, layout="constrained"), io.StringIO()
            yield figure.add_subplot()
            figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None, "Title": caption})
        write_text(self.folder / f"{name}.svg", svg.getvalue())
        self.drawn[name] = Chart(
            caption, f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue().encode()).decode()}"
        )

    def over_rounds(
        self,
        name: str,
        caption: str,
        label: str,
        lines: Mapping[str, Line],
        *,
        from_zero: bool = True,
        closing: int | None = None,
    ) -> Chart:
        """The first line is solid, and any second one is its grey, dashed reference."""
        with self.axes(name, caption, (3.6, 2.4)) as axes:
            for (key, line), colour, dashes in zip(lines.items(), (_BLUE, _GREY), ("-", "--"), strict=False):
                axes.plot(line.x, line.y, dashes, color=colour, label=key, marker="o" if len(line.x) == 1 else "")
                if line.band:
                    axes.fill_between(line.x, *line.band, color=colour, alpha=0.15, linewidth=0)
            axes.set(xlabel="round", ylabel=label, ylim=(0, 1.1 * axes.get_ylim()[1]) if from_zero else None)
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            if closing:
                ticks = [int(tick) for tick in axes.get_xticks() if 1 <= tick <= 0.87 * closing]
                axes.set_xticks([*ticks, closing], [*map(str, ticks), "closing"])
            if len(lines) > 1:
                axes.legend()
        return self.drawn[name]

    def learning(
        self,
        name: str,
        caption: str,
        show: Display,
        rounds: Mapping[int, Sequence[float | None]],
        closing: int | None = None,
    ) -> Chart:
        """`rounds` gives the validation scores with the federation and alone."""

        def line(column: int) -> Line:
            points = {at: score * show.factor for at, pair in rounds.items() if (score := pair[column]) is not None}
            return Line(list(points), list(points.values()))

        lines = {key: found for column, key in enumerate(("joined", "alone")) if (found := line(column)).x}
        return self.over_rounds(name, caption, f"validation {show.label}", lines, from_zero=False, closing=closing)

    def comparing(self, name: str, caption: str, labels: tuple[str, str], lines: Mapping[str, Line]) -> Chart:
        """Several arms' Δ against a setting, side by side so that their intervals don't cover each other."""
        values = sorted({x for line in lines.values() for x in line.x})
        gap = min(0.04, 0.4 / len(lines))
        with self.axes(name, caption, (5.2, 3.2)) as axes:
            axes.axhline(0, color=_GREY, linewidth=0.8)
            handles = []
            for index, line in enumerate(lines.values()):
                colour = _COLOURS[index % len(_COLOURS)]
                places = [values.index(x) + gap * (index - (len(lines) - 1) / 2) for x in line.x]
                handles += axes.plot(places, line.y, "o-", color=colour, markersize=4)
                if line.band:
                    axes.vlines(places, *line.band, color=colour, alpha=0.4)
            axes.set_xticks(range(len(values)), [f"{value:g}" for value in values])
            axes.set(xlabel=labels[0], ylabel=labels[1])
            axes.legend(handles, list(lines), loc="upper left", bbox_to_anchor=(1, 1))
        return self.drawn[name]

    def deltas(self, show: Display, sites: Mapping[str, SiteResult]) -> None:
        with self.axes("deltas", "Δ by site", (5.2, 0.9 + 0.3 * len(sites))) as axes:
            axes.axvline(0, color=_GREY, linewidth=0.8)
            for row, site in enumerate(sites.values()):
                if site.delta is not None and site.verdict:
                    colour = {HELPED: "#0b7a5b", HARMED: "#b8401a"}.get(site.verdict, _GREY)
                    ends = [end * show.factor for end in site.delta_interval or ()]
                    axes.plot(ends, [row] * len(ends), color=colour)
                    axes.plot(site.delta * show.factor, row, "o", color=colour)
            axes.set_yticks(range(len(sites)), list(sites))
            axes.set(xlabel=f"{show.delta_label}, with its 95% interval", ylim=(len(sites) - 0.5, -0.5))

    def roc(self, name: str, caption: str, curves: Curves, points: Sequence[tuple[float, float]]) -> Chart:
        from sklearn.metrics import RocCurveDisplay

        with self.axes(name, caption, _SQUARE) as axes:
            axes.plot([0, 1], [0, 1], ":", color=_GREY, linewidth=0.8)
            for (arm, (false, true)), point, style in zip(curves.items(), points, _ARMS[-len(curves) :], strict=True):
                RocCurveDisplay(fpr=np.array(false), tpr=np.array(true)).plot(axes, name=arm, curve_kwargs=style)
                axes.plot(*point, "o", color=style["color"])
            axes.set(xlabel="1 − specificity", ylabel="sensitivity", aspect="auto")
        return self.drawn[name]

    def calibration(self, name: str, caption: str, curves: Curves) -> Chart:
        from sklearn.calibration import CalibrationDisplay

        with self.axes(name, caption, _SQUARE) as axes:
            most = min(1.0, 1.1 * max(max(values) for curve in curves.values() for values in curve))
            axes.plot([0, most], [0, most], ":", color=_GREY, linewidth=0.8)
            for (arm, curve), style in zip(curves.items(), _ARMS[-len(curves) :], strict=True):
                CalibrationDisplay(*curve, None).plot(ax=axes, name=arm, ref_line=False, marker="o", **style)
            axes.set(xlabel="probability given", ylabel="share who have it")
        return self.drawn[name]

    def residuals(self, points: Sequence[Sequence[float]]) -> Chart:
        with self.axes("residuals", "Each test sample's error", (5.2, 3.2)) as axes:
            axes.axhline(0, color=_GREY, linewidth=0.8)
            axes.scatter([x for x, _ in points], [y for _, y in points], s=14, color=_BLUE, alpha=0.45, linewidths=0)
            axes.set(xlabel="true value", ylabel="prediction − true value")
        return self.drawn["residuals"]
