"""Estimates with their intervals, in words and as a forest plot."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fedekd_app.evaluation.exhibits import Plot

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Estimate(NamedTuple):
    """Any of these may be NaN."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        """With digits enough to tell the ends apart, as an odds ratio for each day of age needs."""
        if np.isnan(self.value):
            return "–"
        if not self.high > self.low:
            return f"{self.value:.3g}"
        if not 1e-6 < self.high - self.low < 1e6 and not 0.5 < self.value < 2:
            return f"{self.value:.3g} ({self.low:.3g} to {self.high:.3g})"
        finest = min(self.high - self.low, self.low if self.low > 1e-6 else np.inf)
        digits = int(np.clip(1 - np.floor(np.log10(finest)), 2 * (abs(self.value) < 100), 14))
        return f"{self.value:.{digits}f} ({self.low:.{digits}f} to {self.high:.{digits}f})"


class Line(NamedTuple):
    label: str
    #: Words stand in where there is no number.
    estimate: Estimate | str
    marker: str = "s"


def forest(name: str, caption: str, lines: Sequence[Line], axis: str, null: float | None, *, log: bool) -> Plot:
    def draw(axes: "Axes") -> None:
        axes.set(xscale="log" if log else "linear", xlabel=axis, ylim=(len(lines) - 0.4, -0.6))
        for place, (_, estimate, marker) in enumerate(lines):
            if isinstance(estimate, Estimate):
                # Past these a logarithmic axis overflows.
                value, *ends = np.clip(estimate, 1e-12, 1e12) if log else estimate
                axes.plot(ends, [place, place], color="#2b6cb0", linewidth=1.2)
                axes.plot(value, place, marker=marker, color="#2b6cb0", markersize=4.5)
        if null is not None:
            axes.axvline(null, color="#7b8794", linewidth=0.8)
        if log:
            least, most = axes.get_xlim()
            axes.xaxis.set_major_formatter("{x:g}")
            labelled = () if most > 300 * least else (2, 5) if most > 5 * least else range(2, 10)
            axes.xaxis.set_minor_formatter(lambda x, _: f"{x:g}" * (int(f"{x:e}"[0]) in labelled))
        axes.grid(False)
        axes.spines["left"].set_visible(False)
        axes.set_yticks(range(len(lines)), [line.label[:40] for line in lines])
        words = axes.secondary_yaxis("right")
        words.set_ticks(range(len(lines)), [str(line.estimate) for line in lines])
        words.spines["right"].set_visible(False)
        for side in (axes, words):
            side.tick_params(axis="y", length=0)

    return Plot(name, caption, draw, (7.0, 0.9 + 0.2 * len(lines)))
