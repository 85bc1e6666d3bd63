"""What an analysis brings to the page for the paper. All text is plain: the page and the files escape it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame


@dataclass(frozen=True)
class Table:
    #: It is written, without its index, to tables/NAME.csv.
    name: str
    caption: str
    frame: "DataFrame"
    #: What the page shows, where a reader wants another layout than a program does.
    shown: "DataFrame | None" = None


@dataclass(frozen=True)
class Plot:
    #: It is written to figures/NAME.svg.
    name: str
    caption: str
    draw: Callable[["Axes"], None]
    inches: tuple[float, float] = (6.0, 4.0)


@dataclass(frozen=True)
class Chapter:
    title: str
    #: In the order in which they are shown. Text is a paragraph.
    parts: Sequence[str | Table | Plot]
