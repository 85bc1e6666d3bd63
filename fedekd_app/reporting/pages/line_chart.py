"""Lines and dots as plain SVG. A run draws several for each site, and matplotlib takes a tenth of a second each."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jinja2 import Template

_POINTS_IN_AN_INCH, _CHARACTER, _MARGIN, _MOST_STEPS = 72, 5.5, 0.05, 7

_SVG: Template = Template(
    """<svg xmlns="http://www.w3.org/2000/svg" width="{{ width }}pt" height="{{ height }}pt"
viewBox="0 0 {{ width }} {{ height }}" font-family="sans-serif" font-size="9" text-anchor="middle">
<title>{{ caption }}</title><rect width="100%" height="100%" fill="#fff"/>
{% for y, text in up %}<path d="M{{ left }} {{ y }}H{{ right }}" stroke="#e8ebef" stroke-width=".8"/>
<text x="{{ left - 5 }}" y="{{ y }}" dy="3" text-anchor="end">{{ text }}</text>{% endfor %}
{% for x, text in across %}<path d="M{{ x }} {{ bottom }}v3" stroke="#9aa4af" stroke-width=".8"/>
<text x="{{ x }}" y="{{ bottom + 14 }}">{{ text }}</text>{% endfor %}
<path d="M{{ left }} {{ top }}V{{ bottom }}H{{ right }}" fill="none" stroke="#9aa4af" stroke-width=".8"/>
<text x="{{ (left + right) / 2 }}" y="{{ height - 5 }}">{{ labels[0] }}</text>
<text transform="translate(11 {{ (top + bottom) / 2 }}) rotate(-90)">{{ labels[1] }}</text>
{% for one in series %}{% set points = placed(one.x, one.y) %}
<g fill="{{ one.colour }}" fill-opacity="{{ one.opacity }}">
{% if one.band %}<polygon opacity=".15"
points="{{ (placed(one.x, one.band[0]) + placed(one.x, one.band[1])[::-1]) | map("join", ",") | join(" ") }}"/>
{% endif %}{% if one.width %}<polyline fill="none" stroke="{{ one.colour }}" stroke-width="{{ one.width }}"
stroke-dasharray="{{ one.dashes }}" stroke-linejoin="round" points="{{ points | map("join", ",") | join(" ") }}"/>
{% endif %}{% for x, y in points if one.radius %}<circle cx="{{ x }}" cy="{{ y }}" r="{{ one.radius }}"/>{% endfor %}
</g>{% endfor %}
{% for one in named %}<g transform="translate({{ left + loop.index0 * (right - left) / named | length }} 8)">
<path d="M0 0h18" stroke="{{ one.colour }}" stroke-width="1.5" stroke-dasharray="{{ one.dashes }}"/>
<text x="23" y="3" text-anchor="start">{{ one.label }}</text></g>{% endfor %}
</svg>
""",
    autoescape=True,
)


class Series(NamedTuple):
    x: Sequence[float]
    y: Sequence[float]
    colour: str
    dashes: str = "none"
    #: In the legend.
    label: str = ""
    #: Of the line, and of a dot on each point. Either may be 0.
    width: float = 1.5
    radius: float = 0
    opacity: float = 1
    #: The low and high ends of each point's interval.
    band: tuple[Sequence[float], Sequence[float]] | None = None


class _Axis(NamedTuple):
    low: float
    high: float

    @classmethod
    def around(cls, values: Sequence[Sequence[float]]) -> "_Axis":
        known = np.ma.masked_invalid(np.concatenate([[], *values])).compressed()
        low, high = (known.min(), known.max()) if len(known) else (0, 1)
        margin = _MARGIN * ((high - low) or abs(high) or 1)
        return cls(low - margin, high + margin)

    def places(self, values: Sequence[float], start: float, end: float) -> list[float]:
        return list(np.interp(values, self, (start, end)).round(1).tolist())


def round_numbers(low: float, high: float, finest: float = 0) -> dict[float, str]:
    """Ticks and their labels, in steps of 1, 2 or 5 times a power of ten."""
    least = max((high - low) / _MOST_STEPS, finest)
    power = 10.0 ** math.floor(math.log10(least))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)
    digits = max(0, -math.floor(math.log10(step) + 1e-6))
    ticks = (step * count for count in range(math.ceil(low / step), math.floor(high / step) + 1))
    return {tick: f"{tick:z.{digits}f}".replace("-", "−") for tick in ticks}


def line_chart(
    caption: str,
    labels: tuple[str, str],
    inches: tuple[float, float],
    series: Sequence[Series],
    *,
    from_zero: bool = False,
    ticks: Mapping[float, str] | None = None,
) -> str:
    """`labels` name the horizontal and the vertical axis, and `ticks` are the horizontal one's."""
    across = _Axis.around([one.x for one in series])
    up = _Axis.around([values for one in series for values in (one.y, *(one.band or ()))])
    up = _Axis(0, 1.1 * up.high) if from_zero else up
    ticks, heights, named = ticks or round_numbers(*across), round_numbers(*up), [one for one in series if one.label]
    width, height = (round(_POINTS_IN_AN_INCH * side) for side in inches)
    left, right = 22 + _CHARACTER * max(map(len, heights.values())), width - 10
    top, bottom = 18 if named else 6, height - 32

    def placed(x: Sequence[float], y: Sequence[float]) -> list[tuple[float, float]]:
        points = zip(across.places(x, left, right), up.places(y, bottom, top), strict=True)
        return [point for point in points if not np.isnan(sum(point))]

    return _SVG.render(
        caption=caption, labels=labels, series=series, named=named, placed=placed,
        width=width, height=height, left=left, right=right, top=top, bottom=bottom,
        across=zip(across.places(list(ticks), left, right), ticks.values(), strict=True),
        up=zip(up.places(list(heights), bottom, top), heights.values(), strict=True),
    )  # fmt: skip
