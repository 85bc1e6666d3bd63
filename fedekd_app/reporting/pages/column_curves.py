"""Each number's curve, as small panels on one scale. They are plain SVG, since a table can have hundreds."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors.numpy import load_file

#: By column: some of its values, and then each output's height at them.
Curves = Mapping[str, Sequence[Sequence[float]]]
_WIDTH, _HEIGHT, _MOST_LINES = 100, 50, 4

BODY = """
{% if column_curves %}<h2>What each number does</h2>
<p class="note">How {{ column_curves.whose }} output moves as one number goes from low to high, with the other
columns held still. All panels share one scale,
whose height is {{ "%.2g" % column_curves.height }} {{ column_curves.unit }}. A straight
line means that the data did not ask for a curve. These are associations, and not causes.</p>
<div class="cases">{% for panel in column_curves.panels %}<div><b>{{ panel.column }}</b>
<svg viewBox="-2 -2 104 54" role="img" aria-label="{{ panel.column }}" fill="none" stroke="currentColor">
<path d="M0 25H100" opacity=".15"/>{% for points in panel.lines %}
<polyline points="{{ points }}" stroke-dasharray="{{ ("", "4 2", "1 2", "6 2 1 2")[loop.index0] }}"/>{% endfor %}</svg>
<span>{{ "%.3g" % panel.low }} to {{ "%.3g" % panel.high }}</span></div>{% endfor %}</div>{% endif %}
"""


class Panel(NamedTuple):
    column: str
    low: float
    high: float
    lines: list[str]


class Panels(NamedTuple):
    whose: str
    unit: str
    height: float
    panels: list[Panel]


def of_proxy(path: Path, numbers: Sequence[str]) -> Curves:
    """Nothing, for a proxy that has no knots."""
    proxy = load_file(path) if path.exists() else {}
    return {
        column: [
            proxy["centre"][place] + proxy["scale"][place] * knots,
            *(proxy["1.weight"][:, place, None] * knots + proxy["curves"][:, place]),
        ]
        for place, (column, knots) in enumerate(zip(numbers, proxy.get("knots", ()), strict=False))
    }


def panels(curves: Curves, classes: Sequence[str], whose: str, *, exclusive: bool) -> Panels | None:
    shown = {column: np.array(curve) for column, curve in curves.items() if len(set(curve[0])) > 1}
    if not shown:
        return None
    two = exclusive and len(classes) == 2
    lines = {column: np.diff(own[1:], axis=0) if two else own[1:][:_MOST_LINES] for column, own in shown.items()}
    height = max(float(np.ptp(own, axis=1).max()) for own in lines.values()) or 1.0

    def panel(column: str) -> Panel:
        values = shown[column][0]
        across = _WIDTH * (values - values[0]) / np.ptp(values)
        heights = (_HEIGHT * (0.5 - (line - (line.max() + line.min()) / 2) / height) for line in lines[column])
        points = [" ".join(f"{x:.1f},{y:.1f}" for x, y in zip(across, own, strict=True)) for own in heights]
        return Panel(column, values[0], values[-1], points)

    named = ", ".join(f"“{name}”" for name in (classes[1:] if two else classes[:_MOST_LINES]))
    unit = (
        f"in the log odds of {named}" + ", from the solid line on" * (len(classes) > 1 + two)
        if classes
        else "of its units"
    )
    return Panels(whose, unit, height, list(map(panel, shown)))
