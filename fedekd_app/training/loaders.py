"""A user's DataLoader as a source of batches, which gives every arm the same ones."""

import copy
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, SequentialSampler

from fedekd_app.config.sections import Training
from fedekd_app.errors import DataError
from fedekd_app.invocation import Inputs, parts_of
from fedekd_app.seeds import derive
from fedekd_app.storage.tensorfile import checksum
from fedekd_app.training.batches import BatchReader, TargetRule
from fedekd_app.training.generators import Generator, drawing, generators_in
from fedekd_app.training.samples import Batch, Teacher, teacher_outputs

Labelled = tuple[Inputs, Tensor]
_MOST_BYTES_KEPT = 256 * 2**20


@dataclass
class LoaderSamples:
    """The loader decides its own batch size, order and augmentation."""

    loader: DataLoader[Any]
    split: str
    device: torch.device
    reader: BatchReader
    #: None where there are no targets.
    rule: TargetRule | None = None
    #: By seed and step: the batch while there is room, and after that its checksum.
    _kept: dict[tuple[int, int], Labelled] = field(default_factory=dict, init=False)
    _checksums: dict[tuple[int, int], str] = field(default_factory=dict, init=False)
    _bytes: int = field(default=0, init=False)
    #: By seed: how many batches its epoch turned out to have.
    _lengths: dict[int, int] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        if not isinstance(self.loader, DataLoader):
            raise DataError(f"{self.split} must be a DataLoader, not {type(self.loader).__name__}")
        if not hasattr(self.loader.dataset, "__len__") and not hasattr(self.loader.sampler, "__len__"):
            raise DataError(f"the {self.split} loader's data set needs a length")
        # Workers that outlive an epoch would keep their generators, and hasty ones would change the order.
        self.loader = copy.copy(self.loader)
        vars(self.loader).update(persistent_workers=False, in_order=True)

    def __len__(self) -> int:
        # A sampler over part of a data set knows the site's size better than the data set does.
        sampler: Any = getattr(self.loader.batch_sampler, "sampler", None)
        sized: Any = sampler if hasattr(sampler, "__len__") else self.loader.dataset
        return len(sized)

    @cached_property
    def targets(self) -> Tensor:
        return torch.cat([targets for _, targets in self.in_order()])

    @cached_property
    def generators(self) -> list[Generator]:
        return generators_in(self.loader)

    def steps(self, training: Training, size: float | None = None) -> int:
        return math.ceil(size / (self.loader.batch_size or len(self) / len(self.loader))) if size else len(self.loader)

    def epochs(self, training: Training, seeds: Iterable[int], teacher: Teacher | None) -> Iterator[Batch]:
        for seed in seeds:
            for inputs, targets in self._epoch(seed):
                yield Batch(inputs, targets, teacher_outputs(teacher, inputs, self.device))

    def in_order(self) -> Iterator[tuple[Tensor, Tensor]]:
        """In one order, though a loader that shuffles or augments still does."""
        return self._epoch(0)

    def ids(self, count: int) -> list[str]:
        """For `in_order`'s samples: their places in the data set, or blanks where a sampler hides those."""
        sampler = getattr(self.loader.batch_sampler, "sampler", None)
        ordered = isinstance(sampler, SequentialSampler) or isinstance(self.loader.dataset, IterableDataset)
        return [str(row) if ordered else "" for row in range(count)]

    def read(self, batch: Any) -> Labelled:
        inputs = self.reader.inputs(batch)
        if not self.rule:
            return inputs, torch.zeros(len(inputs))
        targets = self.rule.checked(self.reader.targets(batch), len(inputs))
        # A score needs one right answer.
        return inputs, targets.argmax(1) if self.rule.is_soft(targets) and self.split != "train" else targets

    def _epoch(self, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
        for inputs, targets in self._kept_or_drawn(seed):
            # Copied, since a model may change its inputs in place. Methods only count inputs, cut them and hand
            # them to a model, all of which `Several` allows.
            yield cast(Tensor, inputs.to(self.device, copy=True)), targets.to(self.device, copy=True)

    def _kept_or_drawn(self, seed: int) -> Iterator[Labelled]:
        first = 0
        while (seed, first) in self._kept:
            yield self._kept[seed, first]
            first += 1
        if first == self._lengths.get(seed):
            return
        for step, batch in itertools.islice(enumerate(self._drawn(seed)), first, None):
            self._remember((seed, step), batch)
            yield batch

    def _drawn(self, seed: int) -> Iterator[Labelled]:
        with drawing(seed, self.generators):
            batches = iter(self.loader)
        for step in itertools.count():
            with drawing(derive(seed, step), self.generators):
                if (batch := next(batches, None)) is None:
                    self._lengths[seed] = step
                    return
            yield self.read(batch)

    def _remember(self, place: tuple[int, int], batch: Labelled) -> None:
        parts = [*parts_of(batch[0]), batch[1]]
        self._bytes += sum(part.nbytes for part in parts)
        if self._bytes <= _MOST_BYTES_KEPT:
            cpu = torch.device("cpu")  # copied, since a loader may fill one buffer again and again
            self._kept[place] = batch[0].to(cpu, copy=True), batch[1].to(cpu, copy=True)
            return
        found = checksum({str(number): part.detach().cpu() for number, part in enumerate(parts)})
        if self._checksums.setdefault(place, found) != found:
            raise DataError(
                f"the {self.split} loader draws from a generator that cannot be seeded, such as a new `default_rng()` "
                "for each sample, and its batches are too large to keep for every arm: make the generator only once"
            )
