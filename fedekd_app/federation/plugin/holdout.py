"""Rows that are held out of an app's training loader: a fifth for validation, or the folds of a cross-validation."""

import copy
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler, WeightedRandomSampler

from fedekd_app.config.identity import digest
from fedekd_app.data.splits.partition import assign_splits, label_strata
from fedekd_app.errors import DataError, ForeignStateError
from fedekd_app.seeds import derive
from fedekd_app.storage import tensorfile
from fedekd_app.training.generators import drawing
from fedekd_app.training.loaders import LoaderSamples

_ONE_IN_FIVE, _ONE_IN_FOUR = [0, 0, 1, 0, 0], [0, 1, 0, 0]

log = logging.getLogger("fedekd.site")


class IndivisibleError(DataError):
    """Completes the sentence "no rows can be held out of the training loader, since …"."""


@dataclass(frozen=True)
class Fit:
    """One division of a site's samples. Cross-validation has one for each fold, and a last one that is exported."""

    samples: dict[str, LoaderSamples]
    #: The samples' places in their data set: for each split out of the training loader, and a test read row by row.
    rows: dict[str, list[int]] = field(default_factory=dict)
    #: For each split whose patients are known: each sample's, in the order in which they are scored.
    patients: dict[str, np.ndarray] = field(default_factory=dict)

    def __or__(self, other: "Fit") -> "Fit":
        return Fit(self.samples | other.samples, self.rows | other.rows, self.patients | other.patients)

    def in_row_order(self) -> "Fit":
        """With a training loader that gives each of its rows once, where it can be made to."""
        train, ids = self.samples["train"], self.patients.get("train")
        try:
            rows = self.rows.get("train") or _rows_of(train)
        except IndivisibleError:
            return Fit(self.samples)
        patients = {} if ids is None else {"train": ids if "train" in self.rows else ids[rows]}
        return self | Fit({"train": replace(train, loader=_over(train.loader, rows))}, {}, patients)


def row_by_row(samples: LoaderSamples, ids: Sequence[Any] | None) -> Fit:
    """A loader that is only scored. To be matched with its patients or groups, it is read in the order of its rows."""
    split = samples.split
    try:
        rows = _rows_of(samples)
    except IndivisibleError as error:
        what = "groups" if ids is None else "patients"
        raise DataError(f"{what}= cannot be matched with the {split} loader, since {error}") from None
    ordered = replace(samples, loader=_over(samples.loader, rows))
    patients = {} if ids is None else {split: np.asarray(ids)[rows]}
    return Fit({split: ordered}, {split: rows} if split == "test" else {}, patients)


@dataclass(frozen=True)
class Dealer:
    """Deals at a site's first message and stores the outcome, so that every later message has the same rows."""

    file: Path
    seed: int
    #: For each row of the data set.
    patients: Sequence[Any] | None
    #: Whether each patient is dealt without regard to any other, as ε needs.
    one_by_one: bool

    def hold_out(self, samples: LoaderSamples) -> Fit:
        rows = _rows_of(samples)
        held = self._stored(rows, lambda: {"rows": self._dealer(samples, rows)(_ONE_IN_FIVE) == 1})["rows"]
        return self._fit(samples, rows, validation=held)

    def folds(self, samples: LoaderSamples, count: int, *, validated: bool) -> list[Fit]:
        """Each patient is tested in one fold. The last fit has them all, less validation rows if it is `validated`."""
        rows = _rows_of(samples)
        if not self.one_by_one and (units := len(set(self._ids(rows)))) < 2 * count:
            raise DataError(f"{units} patients or samples are too few for {count} folds: each needs at least two")

        def deal() -> dict[str, np.ndarray]:
            dealt, chosen = self._dealer(samples, rows), {}
            fold = dealt(list(range(count)), "folds")
            for number in range(count + 1):
                chosen[f"test-{number}"] = fold == number
                chosen[f"validation-{number}"] = dealt(_ONE_IN_FOUR, "validation", among=fold != number) == 1
            return chosen

        held = self._stored(rows, deal)
        fits = [
            self._fit(samples, rows, validation=held[f"validation-{k}"], test=held[f"test-{k}"]) for k in range(count)
        ]
        return [*fits, self._fit(samples, rows, **({"validation": held[f"validation-{count}"]} if validated else {}))]

    def _fit(self, samples: LoaderSamples, rows: list[int], **held: list[int]) -> Fit:
        loader, gone = samples.loader, frozenset(itertools.chain(*held.values()))
        if not (kept := [row for row in rows if row not in gone]):
            raise DataError("every patient was held out, which leaves none to train on: pass validation=")
        if not (all(held.values()) or self.one_by_one):
            raise IndivisibleError("it has too few patients")
        if held.get("validation") == []:  # under ε, to refuse would tell of the patients
            log.warning("no patient fell to validation, so the final model is chosen on its training samples")
        batches: Any = loader.batch_sampler
        count = max(1, round(len(batches.sampler) * (1 - len(gone) / len(rows))))
        whole_batches = batches.drop_last and count >= batches.batch_size
        scored = {split: own or kept for split, own in held.items() if own or split == "validation"}
        parts = {split: replace(samples, loader=_over(loader, own), split=split) for split, own in scored.items()}
        train = replace(samples, loader=_over(loader, _Without(batches.sampler, gone, count), drop_last=whole_batches))
        ids = {} if self.patients is None else scored | {"train": kept}
        patients = {split: np.asarray(self.patients)[own] for split, own in ids.items()}
        return Fit({"train": train} | parts, {"train": kept} | held, patients)

    def _stored(self, rows: list[int], deal: Callable[[], dict[str, np.ndarray]]) -> dict[str, list[int]]:
        among = digest([rows, self._ids(rows)])
        if not self.file.exists():
            chosen = {key: torch.tensor(rows)[held] for key, held in deal().items()}
            tensorfile.save(self.file, chosen, {"among": among}, durable=True)
        tensors, note = tensorfile.load(self.file)
        if note["among"] != among:
            raise ForeignStateError(
                "the training loader's rows or patients= have changed since its validation rows were held out: "
                "keep them the same, or start again with both validation= and test="
            )
        return {key: held.tolist() for key, held in tensors.items()}

    def _ids(self, rows: list[int]) -> list[str]:
        return list(map(str, rows if self.patients is None else np.asarray(self.patients)[rows].tolist()))

    def _dealer(self, samples: LoaderSamples, rows: list[int]) -> Callable[..., np.ndarray]:
        ids, rng = np.array(self._ids(rows)), np.random.default_rng(self.seed)
        strata = np.zeros(len(rows)) if self.one_by_one else _strata(samples, rows)

        def dealt(pattern: list[int], *purpose: str, among: np.ndarray | slice = slice(None)) -> np.ndarray:
            """Each row's lot from the pattern, and 0 for those that take no part."""
            lots = np.zeros(len(rows), int)
            if self.one_by_one:
                lots[among] = [pattern[derive(self.seed, id, *purpose) % len(pattern)] for id in ids[among].tolist()]
            else:
                lots[among] = assign_splits(strata[among], ids[among], pattern, rng)
            return lots

        return dealt


@dataclass(frozen=True)
class _Without:
    """A sampler's own draws, less some rows. One that draws with replacement is asked again until there are enough."""

    sampler: Iterable[Any]
    held: frozenset[int]
    count: int

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[int]:
        draws = itertools.chain.from_iterable(itertools.repeat(self.sampler))
        return itertools.islice((row for row in draws if int(row) not in self.held), self.count)


def _over(loader: DataLoader[Any], sampler: Iterable[int], *, drop_last: bool = False) -> DataLoader[Any]:
    """A copy keeps the loader's class, collation and workers, which no constructor call could be sure to."""
    batches: Any = loader.batch_sampler
    other = copy.copy(loader)
    vars(other).update(sampler=sampler, batch_sampler=BatchSampler(sampler, batches.batch_size, drop_last))
    return other


def _rows_of(samples: LoaderSamples) -> list[int]:
    """Those that the loader may draw. The rest of its data set may be another split's."""
    loader = samples.loader
    if isinstance(loader.dataset, IterableDataset):
        raise IndivisibleError("an IterableDataset has no rows to choose from")
    if type(loader.batch_sampler) is not BatchSampler:
        raise IndivisibleError("its batches are made by your own code")
    sampler: Any = loader.batch_sampler.sampler
    if type(sampler) is RandomSampler:
        return list(range(len(sampler.data_source)))
    if type(sampler) is WeightedRandomSampler:
        return sampler.weights.nonzero().flatten().tolist()
    if not hasattr(sampler, "__len__"):
        raise IndivisibleError("its sampler has no length")

    def epoch(seed: int) -> list[int]:
        with drawing(seed, samples.generators):
            drawn: list[Any] = [row.tolist() if isinstance(row, torch.Tensor) else row for row in sampler]
        if not all(isinstance(row, Integral) for row in drawn):
            raise IndivisibleError("its sampler draws something other than row numbers")
        return sorted(map(int, drawn))

    if (rows := epoch(0)) != sorted(set(epoch(1))):
        raise IndivisibleError("its sampler does not draw the same rows, once each, in every epoch")
    return rows


def _strata(samples: LoaderSamples, rows: list[int]) -> np.ndarray:
    assert samples.rule
    targets = replace(samples, loader=_over(samples.loader, rows), split="validation").targets.cpu().double().numpy()
    if len(targets) != len(rows):  # a loader may cut several patches from each row
        return np.zeros(len(rows))
    if samples.rule.task.target_shape:
        return label_strata(*[targets.reshape(len(rows), -1)] * 2)
    first = targets.reshape(len(rows), -1)[:, 0]
    return first if samples.rule.task.exclusive else label_strata(first, first)
