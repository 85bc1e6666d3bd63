"""What a source of batches is, and the one for arrays that may exceed memory."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from fedekd_app.config.sections import Training
from fedekd_app.training.images import augment, to_inputs

Teacher = Callable[[Tensor], Tensor]

# Many batches are read, augmented and shown to the teacher at once, up to this many input values.
_CHUNK_VALUES = {"cpu": 500_000, "cuda": 16_000_000, "mps": 4_000_000}
_RESIDENT_SHARE = 0.1  # of a GPU's free memory, which other sites share


class Batch(NamedTuple):
    inputs: Tensor
    targets: Tensor
    #: The teacher's outputs for these inputs; no columns when there is no teacher.
    teacher_outputs: Tensor


class Samples(Protocol):
    def __len__(self) -> int: ...

    @property
    def targets(self) -> Tensor: ...

    def steps(self, training: Training, size: float | None = None) -> int:
        """The number of batches in an epoch, of these samples or of `size` like them."""

    def epochs(self, training: Training, seeds: Iterable[int], teacher: Teacher | None) -> Iterator[Batch]:
        """One shuffled epoch for each seed."""

    def in_order(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Every sample once, unaugmented, as inputs and targets."""


def outputs_on(samples: Samples, model: Teacher) -> tuple[Tensor, Tensor]:
    """A model's outputs and the targets, row for row."""
    outputs, targets = zip(*((model(inputs), targets) for inputs, targets in samples.in_order()), strict=True)
    return torch.cat(outputs), torch.cat(targets)


def teacher_outputs(teacher: Teacher | None, inputs: Tensor, device: torch.device) -> Tensor:
    return teacher(inputs) if teacher else torch.empty(len(inputs), 0, device=device)


@dataclass
class ArraySamples:
    """Some rows of an array, which is usually memory-mapped."""

    array: np.ndarray
    rows: np.ndarray
    targets: Tensor
    device: torch.device
    #: An encoder's, row for row. Each input is then these, followed by the image's pixels.
    features: Tensor | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def steps(self, training: Training, size: float | None = None) -> int:
        return math.ceil((size or len(self)) / self._batch_size(training))

    def epochs(self, training: Training, seeds: Iterable[int], teacher: Teacher | None) -> Iterator[Batch]:
        augmented = self.array.ndim == 4 and (training.flip or training.shift * max(self.array.shape[1:3]) >= 1)
        precomputed = outputs_on(self, teacher)[0] if teacher and not augmented else None
        size = self._batch_size(training)
        for seed in seeds:
            generator = torch.Generator().manual_seed(seed)
            for chunk in torch.randperm(len(self), generator=generator).split(self._chunk(size)):
                stored, targets = self._read(chunk)
                stored = augment(stored, training.shift, training.flip, generator) if augmented else stored
                inputs = self._inputs(chunk, stored)
                taught = teacher_outputs(teacher, inputs, self.device) if precomputed is None else precomputed[chunk]
                yield from map(Batch, *(part.split(size) for part in (inputs, targets, taught)))

    def in_order(self) -> Iterator[tuple[Tensor, Tensor]]:
        for chunk in torch.arange(len(self)).split(self._chunk(1)):
            stored, targets = self._read(chunk)
            yield self._inputs(chunk, stored), targets

    def _batch_size(self, training: Training) -> int:
        return max(training.batch_size, math.ceil(len(self) / training.batches) if training.batches else 0)

    def _inputs(self, chunk: Tensor, stored: Tensor) -> Tensor:
        if self.features is None:
            return to_inputs(stored)
        return torch.cat([self.features[chunk].to(self.device), to_inputs(stored).flatten(1)], 1)

    def _chunk(self, batch_size: int) -> int:
        return batch_size * max(1, _CHUNK_VALUES[self.device.type] // (batch_size * self.array[0].size))

    def _read(self, chunk: Tensor) -> tuple[Tensor, Tensor]:
        resident = self._resident
        stored = torch.from_numpy(self.array[self.rows[chunk.numpy()]]) if resident is None else resident[chunk]
        return stored.to(self.device, non_blocking=True), self.targets[chunk].to(self.device, non_blocking=True)

    @cached_property
    def _resident(self) -> Tensor | None:
        if (
            self.device.type != "cuda"
            or len(self) * self.array[0].nbytes > _RESIDENT_SHARE * torch.cuda.mem_get_info()[0]
        ):
            return None
        return torch.from_numpy(self.array[self.rows]).to(self.device)
