"""Validation rows for an app that has no loader to spare for them: a fifth of its training loader's."""

import copy
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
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

_ONE_IN_FIVE = [0, 0, 1, 0, 0]

log = logging.getLogger("fedekd.site")


class IndivisibleError(DataError):
    """Completes the sentence "no rows can be held out of the training loader, since …"."""


@dataclass(frozen=True)
class HoldOut:
    train: LoaderSamples
    validation: LoaderSamples
    #: The validation samples' places in the data set.
    rows: list[int]


@dataclass(frozen=True)
class Dealer:
    """Deals at a site's first message and stores the outcome, so that every later message has the same rows."""

    file: Path
    seed: int
    #: For each row of the data set.
    patients: Sequence[Any] | None
    #: Whether each patient is dealt without regard to any other, as ε needs.
    one_by_one: bool

    def hold_out(self, samples: LoaderSamples) -> HoldOut:
        loader, rows = samples.loader, _rows_of(samples)
        held = self._stored(rows, lambda: self._deal(samples, rows))
        if len(held) == len(rows):
            raise DataError("every patient fell to validation, which leaves none to train on: pass validation=")
        if not (held or self.one_by_one):
            raise IndivisibleError("it has too few patients")
        batches: Any = loader.batch_sampler
        count = max(1, round(len(batches.sampler) * (1 - len(held) / len(rows))))
        rest = _Without(batches.sampler, frozenset(held), count)
        train = replace(
            samples, loader=_over(loader, rest, drop_last=batches.drop_last and count >= batches.batch_size)
        )
        if not held:  # under ε, to refuse would tell of the patients
            log.warning("no patient fell to validation, so the final model is chosen on its training samples")
        return HoldOut(train, replace(samples, loader=_over(loader, held or rows), split="validation"), held)

    def _stored(self, rows: list[int], deal: Callable[[], np.ndarray]) -> list[int]:
        among = digest([rows, self._ids(rows)])
        if not self.file.exists():
            tensorfile.save(self.file, {"rows": torch.tensor(rows)[deal()]}, {"among": among}, durable=True)
        tensors, note = tensorfile.load(self.file)
        if note["among"] != among:
            raise ForeignStateError(
                "the training loader's rows or patients= have changed since its validation rows were held out: "
                "keep them the same, or start again with both validation= and test="
            )
        return tensors["rows"].tolist()

    def _ids(self, rows: list[int]) -> list[str]:
        return list(map(str, rows if self.patients is None else np.asarray(self.patients)[rows].tolist()))

    def _deal(self, samples: LoaderSamples, rows: list[int]) -> np.ndarray:
        """Whether each row is held out."""
        ids = self._ids(rows)
        if self.one_by_one:
            return np.array([_ONE_IN_FIVE[derive(self.seed, id) % len(_ONE_IN_FIVE)] for id in ids], bool)
        dealt = assign_splits(_strata(samples, rows), np.array(ids), _ONE_IN_FIVE, np.random.default_rng(self.seed))
        return dealt.astype(bool)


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
