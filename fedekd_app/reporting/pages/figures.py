"""Charts, each saved as an SVG file and embedded in its page."""

import base64
import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from fedekd_app.evaluation.intervals import HARMED, HELPED
from fedekd_app.evaluation.results import SiteResult
from fedekd_app.reporting.display import Display
from fedekd_app.reporting.pages.line_chart import Series, line_chart, round_numbers
from fedekd_app.storage.files import write_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BLUE, _GREY = "#2b6cb0", "#7b8794"
_COLOURS = (_BLUE, "#d9730d", "#0b7a5b", "#b8401a", "#7c5cbf", "#8c6d31", "#d6549a", "#17a2b8", "#9a9a1f", "#1c2530")
#: Colours and dashes.
_ARMS, _IDEAL = ((_GREY, "5 2.5"), (_BLUE, "none")), (_GREY, "1 1.5")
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
    def axes(self, name: str, caption: str, size: tuple[float, float]) -> Iterator["Axes"]:
        import matplotlib  # slow to import, and most sites' pages need only line charts
        from matplotlib.figure import Figure

        with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # the page itself shows every name
            figure, svg = Figure(size, layout="constrained"), io.StringIO()
            yield figure.add_subplot()
            figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None, "Title": caption})
        self._saved(name, caption, svg.getvalue())

    def _saved(self, name: str, caption: str, svg: str) -> Chart:
        write_text(self.folder / f"{name}.svg", svg)
        self.drawn[name] = Chart(caption, f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}")
        return self.drawn[name]

    def gate(self, weights: Mapping[int, Sequence[Any]]) -> list[Chart]:
        """From each round's mean, low and high weight, which are None where it had no backward step."""
        if not (gated := {round: own for round, own in weights.items() if own[0] is not None}):
            return []
        mean, low, high = map(list, zip(*gated.values(), strict=True))
        lines = {"mean": Line(list(gated), mean, (low, high))}
        return [self.over_rounds("gate", "Trust in the proxy: mean, and middle 80%", "gate weight", lines)]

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
        series = [
            Series(line.x, line.y, *style, key * (len(lines) > 1), radius=3 * (len(line.x) == 1), band=line.band)
            for (key, line), style in zip(lines.items(), reversed(_ARMS), strict=False)
        ]
        rounds = [round for line in lines.values() for round in line.x] or [1]
        ticks = round_numbers(min(rounds), 0.87 * closing if closing else max(rounds), finest=1)
        ticks |= {closing: "closing"} if closing else {}
        svg = line_chart(caption, ("round", label), (3.6, 2.4), series, from_zero=from_zero, ticks=ticks)
        return self._saved(name, caption, svg)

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
        series = [Series([0, 1], [0, 1], *_IDEAL, width=0.8)]
        for (arm, curve), (x, y), style in zip(curves.items(), points, _ARMS[-len(curves) :], strict=True):
            series += [Series(curve[0], curve[1], *style, arm), Series([x], [y], *style, radius=3)]
        return self._saved(name, caption, line_chart(caption, ("1 − specificity", "sensitivity"), _SQUARE, series))

    def calibration(self, name: str, caption: str, curves: Curves) -> Chart:
        most = min(1.0, 1.1 * max(max(values) for curve in curves.values() for values in curve))
        series = [Series([0, most], [0, most], *_IDEAL, width=0.8)]
        for (arm, (seen, given)), style in zip(curves.items(), _ARMS[-len(curves) :], strict=True):
            series.append(Series(given, seen, *style, arm, radius=3))
        labels = ("probability given", "share who have it")
        return self._saved(name, caption, line_chart(caption, labels, _SQUARE, series))

    def residuals(self, points: Sequence[Sequence[float]]) -> Chart:
        caption, labels = "Each test sample's error", ("true value", "prediction − true value")
        true, errors = zip(*points, strict=True)
        series = [
            Series([min(true), max(true)], [0, 0], _GREY, width=0.8),
            Series(true, errors, _BLUE, width=0, radius=2, opacity=0.45),
        ]
        return self._saved("residuals", caption, line_chart(caption, labels, (5.2, 3.2), series))
