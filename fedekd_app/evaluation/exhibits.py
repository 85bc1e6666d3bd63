"""What an analysis brings to the page for the paper. All text is plain: the page and the files escape it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from numpy import ndarray
    from pandas import DataFrame

#: The analysis, its folder in a run's, and the method that its model.json names.
SHARED_MODEL = "shared-model"


@dataclass(frozen=True)
class Table:
    #: It is written, without its index, to tables/NAME.csv.
    name: str
    caption: str
    frame: "DataFrame"
    #: What the page shows, where a reader wants another layout than a program does. An empty one only names the file.
    shown: "DataFrame | None" = None


@dataclass(frozen=True)
class Plot:
    #: It is written to figures/NAME.svg.
    name: str
    caption: str
    draw: Callable[["Axes"], None]
    inches: tuple[float, float] = (6.0, 4.0)


@dataclass(frozen=True)
class Equation:
    """A linear model of a table's rows, in the user's units. It is written to the folder shared-model."""

    #: The centre and scale of each number, and of a target that has them.
    scaling: Mapping[str, tuple[float, float]]
    #: Outcomes × the inputs of an encoded row. A number's is for each of its own units from its centre.
    coefficients: "ndarray"
    #: Outcomes × horizons, of which most tasks have one.
    intercepts: "ndarray"
    #: The columns that it ignores.
    unused: tuple[str, ...] = ()


@dataclass(frozen=True)
class Chapter:
    title: str
    #: In the order in which they are shown. Text is a paragraph.
    parts: Sequence[str | Table | Plot]
    model: Equation | None = None
    #: The run says these too.
    warnings: Sequence[str] = ()
    #: Its steps in the flow of rows. None is withheld.
    counts: Mapping[str, int | None] = field(default_factory=dict)
