"""A named sum over a site's patients, and an analysis, which asks for such sums in stages."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Generic, Protocol, Self, TypeVar

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from fedekd_app.config.sections import SMALLEST_CELL
from fedekd_app.config.settings import Settings
from fedekd_app.errors import ModelError
from fedekd_app.evaluation.exhibits import Chapter
from fedekd_app.methods.statistics.cohort import Cohort
from fedekd_app.storage.tensorfile import Tensors


class Summable(Protocol):
    def without_small_cells(self, smallest: int) -> Self: ...


Data = TypeVar("Data", bound=Summable)


@dataclass(frozen=True)
class Statistic(Generic[Data]):
    name: str
    #: It follows from the plan alone.
    shape: tuple[int, ...]
    #: What is sent, for the person who approves a plan.
    in_words: str
    #: From a site's data, and what the server sent, to the site's part of the sum.
    of: Callable[[Data, Tensors], Tensor | ArrayLike]
    #: The most that one patient can move it, in length, whatever the server sent. ε rests on this.
    bound: float | None = None
    #: Where a site's part is read on its own, `of` gets the data with smaller cells merged away.
    #: With 0 it gets the data as they are, and must itself keep small cells back.
    smallest_cell: int = SMALLEST_CELL
    #: Whether the server gets each site's part, along a first axis in the order of `site_names`, and not their sum.
    by_site: bool = False
    #: Whether a site must approve that. It need not for what tells no more than its results do.
    needs_approval: bool = True
    dtype: torch.dtype = torch.float64

    def at(self, data: Data, given: Tensors, *, exposed: bool) -> Tensor:
        """A site's part, which is `exposed` if no secure sum hides it."""
        if self.smallest_cell and (exposed or self.by_site):
            data = data.without_small_cells(self.smallest_cell)
        part = torch.as_tensor(self.of(data, given), dtype=self.dtype)
        if part.shape != self.shape:
            raise ModelError(f"the statistic {self.name!r} has the shape {tuple(part.shape)}, not {self.shape}")
        return part


def zeros(statistics: Iterable[Statistic[Data]]) -> Tensors:
    return {one.name: torch.zeros(one.shape, dtype=one.dtype) for one in statistics}


@dataclass(frozen=True)
class Ask:
    """One stage: the names of the statistics to sum, and what the sites need to compute them, in float64."""

    names: Sequence[str]
    given: Tensors = field(default_factory=dict)


#: It yields each stage and is sent that stage's totals by name. It returns its part of the page for the paper.
Stages = Generator[Ask, Tensors, list[Chapter]]


@dataclass(frozen=True)
class Analysis(ABC):
    """Its stages ride in the rounds' messages, one a round. Every total is over all the sites of the plan."""

    settings: Settings

    @abstractmethod
    def statistics(self) -> Sequence[Statistic[Cohort]]:
        """All that it may ask for. A site computes nothing else."""

    @abstractmethod
    def stages(self) -> Stages:
        """At the server. A resume replays it on the stored totals, so it must depend on nothing else."""
