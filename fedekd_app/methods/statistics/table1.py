"""Table 1: who the patients were, over all sites and, where the plan says so, at each."""

import math
from collections.abc import Generator, Sequence
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from fedekd_app.evaluation.characteristics import Column, Description, Summary, Variable, chapter
from fedekd_app.methods.statistics import quantiles
from fedekd_app.methods.statistics.cohort import Cohort
from fedekd_app.methods.statistics.statistic import Analysis, Ask, Stages, Statistic
from fedekd_app.methods.statistics.suppression_pattern import hidden_cells, hidden_sizes, hidden_totals
from fedekd_app.storage.tensorfile import Tensors
from fedekd_app.training.small_cells import merged_if_few

#: How a site is asked for a number's summary.
_NOT, _ROUNDED, _EXACTLY = range(3)


class Table1(Analysis):
    """A variable's cells are its levels, or for a number the known values, and last the missing ones."""

    @cached_property
    def variables(self) -> list[Variable]:
        task = self.settings.task
        inputs = {**dict.fromkeys(task.numeric, ()), **task.categorical}
        summed = [(name, inputs[name]) for name in task.without(self.settings.at_home).columns]
        return [
            Variable(name, tuple(levels), task.units.get(name, ""))
            for name, levels in (*summed, *task.outcomes.items())
        ]

    @cached_property
    def numbers(self) -> list[int]:
        return [place for place, variable in enumerate(self.variables) if not variable.levels]

    @cached_property
    def cells(self) -> list[slice]:
        ends = list(accumulate((variable.cells for variable in self.variables), initial=0))
        return list(map(slice, ends, ends[1:]))

    def statistics(self) -> Sequence[Statistic[Cohort]]:
        numbers, ladders = len(self.numbers), (quantiles.LADDERS, quantiles.STEPS)
        counts = "the rows, and for each column and the outcome, the rows in each category and those with no value"
        below = f"{quantiles.STAGES} times, how many values of each number lie under {math.prod(ladders)} edges"
        return [
            Statistic("counts", (self.cells[-1].stop + 1,), counts, self._counts),
            Statistic("moments", (2, numbers), "each number's sum and sum of squares", self._moments),
            Statistic("below", (numbers, *ladders), f"{below} near its quartiles", self._below),
        ]

    def stages(self) -> Stages:
        overall = yield from self._overall((yield Ask(["counts", "moments"])))
        return [chapter(self.settings, self.variables, overall, {})]

    def _overall(self, totals: Tensors) -> Generator[Ask, Tensors, Column]:
        counts, summaries = totals["counts"], {}
        if self.numbers:
            known, (sums, squares) = counts[[self.cells[at].start for at in self.numbers]], totals["moments"]
            mean, deviation = sums / known, ((squares - sums**2 / known).clamp(min=0) / (known - 1)).sqrt()
            hidden = torch.stack([hidden_totals(counts[self.cells[at]])[0] for at in self.numbers])
            quartiles = yield from quantiles.pooled_quartiles("below", known, mean, deviation, hidden)
            for at, row, hide in zip(
                self.numbers, torch.column_stack([mean, deviation, quartiles]), hidden, strict=True
            ):
                summaries[at] = Summary(*(_rounded(row, int(counts[self.cells[at]].sum())) if hide else row).tolist())
        described = []
        for at, cells in enumerate(self.cells):
            own, shown = counts[cells], counts[cells].where(~hidden_totals(counts[cells]), torch.nan)
            few = hidden_totals(own[:1]).any()
            described.append(Description(shown.tolist(), int(own.sum()), None if few else summaries.get(at)))
        return Column(int(counts[-1]), described)

    def _values(self, cohort: Cohort) -> Tensor:
        at_home = self.settings.at_home
        summed = [name not in at_home for name in self.settings.task.columns]
        return torch.column_stack([cohort.inputs[:, summed], cohort.targets.double()])

    def _records(self, cohort: Cohort) -> Tensor:
        """A small site's rows count as missing instead, since the rows that are left would give its size."""
        return torch.tensor([cohort.is_small or variable.name not in cohort.lacks for variable in self.variables])

    def _tally(self, cohort: Cohort, units: Tensor) -> Tensor:
        """How many distinct `units`, such as patients, each cell has, and last how many there are."""
        tallies = []
        for variable, values, kept in zip(self.variables, self._values(cohort).T, self._records(cohort), strict=True):
            cells = (values if variable.levels else values * 0).nan_to_num(variable.cells - 1).long()
            pairs = (units * variable.cells + cells).unique()
            tallies.append(torch.bincount(pairs % variable.cells, minlength=variable.cells) * kept)
        return torch.cat([*tallies, torch.tensor([len(units.unique())])])

    def _counts(self, cohort: Cohort, _: Tensors) -> Tensor:
        return self._tally(cohort, torch.arange(len(cohort)))

    def _moments(self, cohort: Cohort, _: Tensors) -> Tensor:
        numbers = self._values(cohort)[:, self.numbers]
        return torch.stack([numbers.nansum(0), numbers.square().nansum(0)])

    def _below(self, cohort: Cohort, given: Tensors) -> Tensor:
        smallest = cohort.smallest_cell * cohort.exposed
        return quantiles.counts_below(self._values(cohort)[:, self.numbers], given, smallest)


class Table1BySite(Table1):
    """Sites first say which cells are ample. The server then asks for those that leave no other to be worked out."""

    def statistics(self) -> Sequence[Statistic[Cohort]]:
        cells, variables = self.cells[-1].stop + 1, len(self.variables)
        small = "for each of those counts, whether it is above 0 and under the site's smallest cell"
        ample = "which of those counts reach its smallest cell, its rough size, and which columns it records"
        column = "its column of Table 1: counts, means, deviations and quartiles, less all that shows a small cell"
        size = cells + len(self.numbers) * len(Summary._fields)
        return [
            *super().statistics(),
            Statistic("small", (cells,), small, self._small, smallest_cell=0),
            Statistic("ample", (cells + variables,), ample, self._ample, smallest_cell=0, by_site=True),
            Statistic("column", (2, size), column, self._column, smallest_cell=0, by_site=True),
        ]

    def stages(self) -> Stages:
        totals = yield Ask(["counts", "moments", "small", "ample"])
        overall = yield from self._overall(totals)
        ample, records = totals["ample"].bool().split([len(totals["counts"]), len(self.variables)], 1)
        values, given = (yield Ask(["column"], self._wanted(totals, ample, records)))["column"].unbind(1)
        columns = values.where(given.bool(), torch.nan)
        sites = dict(zip(self.settings.site_names, map(self._read, columns, records), strict=True))
        return [chapter(self.settings, self.variables, overall, sites)]

    def _wanted(self, totals: Tensors, ample: Tensor, records: Tensor) -> Tensors:
        counts, sizes = totals["counts"], totals["ample"][:, ample.shape[1] - 1]
        unnamed = hidden_sizes(sizes, ~ample[:, -1])
        # Where some site has a small cell, a zero is hidden too, or the sites that hide it would be the ones.
        risky = ~ample & ((totals["small"] > 0) | ~ample[:, -1:]) & (counts > 0)
        hidden = unnamed[:, None].repeat(1, len(counts))
        for cells, present in zip(self.cells, records.T[..., None], strict=True):
            own = (risky[:, cells] | hidden_totals(counts[cells])) & present
            hidden[:, cells] |= hidden_cells(own, ample[:, cells], counts[cells], sizes, unnamed) | ~present
        known = [self.cells[at].start for at in self.numbers]
        roundable = ~(risky[:, known] & records[:, self.numbers]).any(0)
        summaries = torch.where(hidden[:, known], roundable * _ROUNDED, _EXACTLY) * ample[:, known]
        return {"cells": ~hidden, "summaries": summaries}

    def _read(self, values: Tensor, records: Tensor) -> Column:
        counts, summaries = values.tensor_split([self.cells[-1].stop + 1])
        rows = dict(zip(self.numbers, summaries.reshape(-1, len(Summary._fields)).tolist(), strict=True))
        size = None if counts[-1].isnan() else int(counts[-1])
        described = [
            Description(counts[cells].tolist(), size, Summary(*rows[at]) if at in rows else None) if kept else None
            for at, (cells, kept) in enumerate(zip(self.cells, records, strict=True))
        ]
        return Column(size, described)

    def _judged(self, cohort: Cohort) -> tuple[Tensor, Tensor]:
        """Which cells are ample, and which are small. The mean of a number with few values counts each of them."""
        cohort = _as_summed(cohort)
        patients = self._tally(cohort, cohort.patients)
        ample = patients >= cohort.smallest_cell
        small = ~ample & (patients > 0)
        for at, values in zip(self.numbers, self._values(cohort).T[self.numbers], strict=True):
            known, cell = values[values.isfinite()], self.cells[at].start
            small[cell] |= not merged_if_few(known, cohort.smallest_cell).equal(known)
            ample[cell] &= ~small[cell] & (len(known.unique()) > 1)
        return ample, small

    def _small(self, cohort: Cohort, _: Tensors) -> Tensor:
        return self._judged(cohort)[1]

    def _ample(self, cohort: Cohort, _: Tensors) -> Tensor:
        ample = self._judged(cohort)[0].long()
        ample[-1] *= len(cohort).bit_length()  # so that the smallest site covers for another
        return torch.cat([ample, self._records(cohort)])

    def _column(self, cohort: Cohort, given: Tensors) -> Tensor:
        """The values, and which of them are given. The site checks for itself that none shows a small cell."""
        place, (ample, small) = self.settings.site_names.index(cohort.site), self._judged(cohort)
        cohort, shown, ways = _as_summed(cohort), given["cells"][place].bool(), given["summaries"][place]
        counts = self._counts(cohort, {})
        rests = [counts[cells][~shown[cells]] for cells in self.cells if shown[cells].any()]
        if (shown & small).any() or any(0 < rest.sum() < cohort.smallest_cell for rest in rests):
            raise ValueError("the server asked for counts that would show a small cell")
        summaries = [
            _summary(values, int(way * ample[self.cells[at].start]), cohort.smallest_cell)
            for at, values, way in zip(self.numbers, self._values(cohort).T[self.numbers], ways, strict=True)
        ]
        values = torch.cat([counts.double().where(shown, torch.nan), *summaries])
        return torch.stack([values.nan_to_num(), values.isfinite()])


def _as_summed(cohort: Cohort) -> Cohort:
    return cohort.without_small_cells() if cohort.exposed else cohort


def _summary(values: Tensor, way: int, smallest: int) -> Tensor:
    summary, known = values.new_full((len(Summary._fields),), torch.nan), values[values.isfinite()]
    if way == _NOT:
        return summary
    summary[:2] = torch.stack([known.mean(), known.std()])
    if len(known) >= 4 * smallest:  # each quarter is a cell
        summary[2:5] = known.quantile(quantiles.QUARTILES, interpolation="linear" if way == _EXACTLY else "nearest")
    return _rounded(summary[:5], len(values)) if way == _ROUNDED else summary


def _rounded(figures: Tensor, rows: int) -> Tensor:
    """A mean, a deviation and quartiles, and then their step. Exact ones would give a hidden count of values away."""
    if not (least := 2 * float(figures[1]) / rows) > 0:  # so that their sum is in doubt by a deviation either way
        return torch.cat([figures, figures.new_tensor([torch.nan])])
    step = next(size for factor in (1, 2, 5, 10) if (size := factor * 10 ** math.floor(math.log10(least))) >= least)
    return torch.cat([(figures / step).round() * step, figures.new_tensor([step])])
