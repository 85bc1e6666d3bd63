"""What a site finds when it holds its own rows to the other sites' votes.

A mistake must be gross, beyond chance, and against a majority. So of two sites neither is ever found wrong.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from statistics import NormalDist
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fedekd_app.methods.screening.ballot import (
    FEWEST_VALUES,
    STEP_OF_ONE,
    STEPS,
    STEPS_A_DOUBLING,
    VOTES_BY_CHANCE,
    Contrast,
    Portrait,
    contrasts_of,
    correlations,
    numbers_of,
)
from fedekd_app.storage.tensorfile import Tensors

#: That a run's tests of direction find a mistake, were the inputs to say nothing at all of the outcome.
_CHANCE = 0.02
_WORSE_THAN_CHANCE, _USEFUL = 0.42, 0.6  # AUROCs
#: A thumbnail tells classes apart partly by their settings, which sound sites differ in. With many classes, more so.
_ON_THUMBNAILS, _OF_MANY_CLASSES = 0.35, 0.2
_AGAINST = -0.2  # a correlation
_MAJORITY = 0.6
_APART, _FAR = 2.3, 9.3  # in steps: 1.5 times, and 5 times
_ERRORS = 4
_OTHER_SHARES = 0.3  # of the patients
_INVERTED = 0.8  # of the images
IMAGES = "images"


class Mistake(NamedTuple):
    #: The column or the outcome, or `IMAGES`.
    where: str
    #: A sentence for the site's own people.
    text: str


def mistakes_of(portrait: Portrait, others: Tensors) -> list[Mistake]:
    """`others` is the sum of the other sites' ballots."""
    check = _Check(portrait, others)
    found = [*check.sizes(), *check.swapped_categories(), *check.inverted()]
    # Each later test would only find what follows from an earlier one's mistake.
    if not any(one.where == IMAGES for one in found):
        found += check.reversed_outcomes()
    return found or list(check.reversed_columns())


@dataclass(frozen=True)
class _Check:
    own: Portrait
    others: Tensors

    def sizes(self) -> Iterator[Mistake]:
        """Numbers in other units, or in one another's place. Their usual size is the median over sites."""
        if not (names := numbers_of(self.own.task)):
            return
        votes, (low, middle, high, count) = self.others["sizes"], self.own.numbers.T
        sites = votes.sum(1)
        usual = (votes.cumsum(1) < sites[:, None] / 2).sum(1)
        gap, reach = (middle - usual).abs(), self.others["spreads"] / sites / 2
        near = (votes * ((torch.arange(STEPS) - usual[:, None]).abs() <= (gap / 3).clamp(min=1)[:, None])).sum(1)
        width = (high - low).maximum(2 * reach)
        off = (near >= _MAJORITY * (sites + 1)) & (gap > _ERRORS * width / 2 / count.sqrt())  # a median's errors
        doubted, apart = off & (gap > _APART) & self._usual_labels, (low > usual + reach) | (high < usual - reach)
        apart[len(self.own.task.numeric) :] = False  # sound sites may each see one end of the outcome's range
        # A test that only some patients get, such as troponin, differs manyfold with who is given it.
        routine = count > len(self.own.cohort) / 2
        wrong = (doubted & apart) | (off & (gap > _FAR) & (gap > width / (1 + routine)))

        def seen(at: int) -> str:
            here, there = (2 ** ((float(step) - STEP_OF_ONE) / STEPS_A_DOUBLING) for step in (middle[at], usual[at]))
            return f"{names[at]!r} is near {_round(here)} here, and near {_round(there)} at most other sites"

        for pair in combinations((doubted | wrong).nonzero()[:, 0].tolist(), 2):
            places = list(pair)
            if ((middle[places] - usual[places[::-1]]).abs() < gap[places] / 3).all():
                wrong[places] = False
                yield Mistake(names[pair[0]], f"Column {seen(pair[0])}, while {seen(pair[1])}. Are the two swapped?")
        for at in wrong.nonzero()[:, 0].tolist():
            yield Mistake(names[at], f"Column {seen(at)}. Is it in other units, or another column?")

    @cached_property
    def _usual_labels(self) -> bool:
        """A site with quite another mix of classes may rightly have other values, in a column that tells them apart."""
        if "labels" not in self.others:
            return True
        return _distance(self.own.labels, self.others["labels"]) < 0.5

    def swapped_categories(self) -> Iterator[Mistake]:
        """Sound sites differ much in one column's shares. But here each of two has the other's."""
        if not (columns := self.own.task.categorical):
            return
        doubted, votes = {}, self.others["shares"].split([len(levels) for levels in columns.values()], 1)
        for name, rows, (usual, sites) in zip(columns, self.own.categories, votes, strict=True):
            count, own = int(rows[:, 0].isfinite().sum()), rows.nanmean(0)
            enough = count >= FEWEST_VALUES and sites[0] >= 2 and self._usual_labels
            if enough and (gap := _distance(own, usual)) > _OTHER_SHARES + count**-0.5:
                doubted[name] = own, usual, gap
        for (first, one), (second, other) in combinations(doubted.items(), 2):
            crossed = ((one, other), (other, one))
            if columns[first] == columns[second] and all(_distance(a[0], b[1]) < a[2] / 2 for a, b in crossed):
                seen = f"Column {first!r} has the shares here that {second!r} has at the other sites, and the reverse."
                yield Mistake(first, f"{seen} Are the two swapped?")

    def inverted(self) -> Iterator[Mistake]:
        if "light" not in self.others:
            return
        light, (overall, *by_class) = self.own.light, self.others["light"]
        usual = overall.sign() * (overall.abs() >= max(2, float(self.others["sites"]) / 3))
        if (share := float((light @ usual < 0).float().mean())) < _INVERTED:
            return
        # A site may hold mostly one class that is rightly dark where the other classes are light.
        if by_class:
            known = (classes := self.own.cohort.targets) < len(by_class)
            if (light[known] * torch.stack(by_class)[classes[known]]).sum(1).sign().sum() >= 0:
                return
        seen = f"{share:.0%} of this site's images are dark where the other sites' are light, and the reverse."
        yield Mistake(IMAGES, f"{seen} Are they inverted, as DICOM's MONOCHROME1 is?")

    def reversed_outcomes(self) -> Iterator[Mistake]:
        """The others' votes make a crude score, which has seen none of these rows."""
        worst: dict[str, tuple[float, Contrast]] = {}
        sites, gross = float(self.others["sites"]) + 1, _WORSE_THAN_CHANCE
        if self.own.is_raw:
            gross = _OF_MANY_CLASSES if len(self.own.task.classes) > 3 else _ON_THUMBNAILS
        for contrast, (design, high), votes, voters in self._contrasts:
            # What is left would stand against this site's vote. The wrong sites alone must not make it where few
            # vote, nor on thumbnails, where an inverted site votes against every input.
            spare = 1 if voters > sites / 2 and not self.own.is_raw else max(1, sites / 4)
            auroc, error = _auroc(design @ functional.softshrink(votes, spare), high)
            sound = _USEFUL if votes.abs().max() > _ERRORS * (VOTES_BY_CHANCE * voters) ** 0.5 else 0.5
            limit = min(gross, 0.5 - 2 * error, sound - error * self._z(len(self._contrasts)))
            if auroc < (0.5 if self._other_events else limit):
                worst[contrast.outcome] = min(worst.get(contrast.outcome, (auroc, contrast)), (auroc, contrast))
        for name, (auroc, contrast) in worst.items():
            levels = self.own.task.outcomes[name]
            here, there = (repr(levels[contrast.low]), repr(levels[contrast.high])) if levels else ("low", "high")
            seen = f"What points to {there} at the other sites points to {here} here, in {name!r} (AUROC {auroc:.2f})."
            asked = "Are its classes mixed up" if len(levels) > 2 else "Is it coded the other way round"
            yield Mistake(name, f"{seen} {asked}{', or are the images inverted' * bool(self.own.task.image)}?")

    @property
    def _other_events(self) -> bool:
        """Whether most patients have the event here and few elsewhere, or the reverse. Longer follow-up can do that."""
        if "events" not in self.others:
            return False
        excess, sites = float(self.own.events) - 0.5, self.others["sites"] + 1
        opposed = self.others["events"][int(excess < 0)] >= _MAJORITY * sites
        return bool(opposed) and abs(excess) > max(0.1, len(self.own.cohort) ** -0.5)

    def reversed_columns(self) -> Iterator[Mistake]:
        task = self.own.task
        names = [*task.numeric, *(name for name, levels in task.categorical.items() for _ in levels)]
        found = {}
        for contrast, (design, high), votes, _ in self._contrasts if names else ():
            usual = votes.sign() * (votes.abs() >= max(2, float(self.others["sites"]) / 2))
            limit = min(_AGAINST, -self._z(len(self._contrasts) * len(names)) / len(high) ** 0.5)
            for at in (correlations(design, high) * usual < limit).nonzero()[:, 0].tolist():
                found[names[at]] = contrast.outcome
        for name, outcome in found.items():
            seen = f"Column {name!r} goes with {outcome!r} one way here, and the other way at most other sites."
            yield Mistake(name, f"{seen} Is it coded the other way round, or another column?")

    @cached_property
    def _contrasts(self) -> list[tuple[Contrast, tuple[Tensor, Tensor], Tensor, float]]:
        """Those that this site and two others can tell of: its rows, their votes, and how many they are."""
        each = zip(contrasts_of(self.own.task), self.others["signs"], self.others["contrasts"].tolist(), strict=True)
        return [(one, sides, votes, n) for one, votes, n in each if n > 1 and (sides := self.own.sides(one))]

    def _z(self, tests: int) -> float:
        """By Bonferroni's rule, over this site's tests and all the sites."""
        return -NormalDist().inv_cdf(_CHANCE / tests / (float(self.others["sites"]) + 1))


def _distance(shares: Tensor, votes: Tensor) -> float:
    """The share of the patients that would have to change their level."""
    return float((shares - votes / votes.sum()).abs().sum() / 2)


def _auroc(scores: Tensor, high: Tensor) -> tuple[float, float]:
    """With its standard error by chance alone (Mann and Whitney)."""
    lows, highs = scores[~high].sort().values, scores[high]
    under = sum(torch.searchsorted(lows, highs, right=right).sum().item() for right in (False, True)) / 2
    pairs = len(lows) * len(highs)
    return under / pairs, ((len(scores) + 1) / 12 / pairs) ** 0.5


def _round(size: float) -> str:
    return f"{float(f'{size:.2g}'):g}"
