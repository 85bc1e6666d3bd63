"""Sources of batches: arrays that may exceed memory, and users' DataLoaders."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from fedekd_app.config.sections import Training
from fedekd_app.errors import DataError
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


def _teacher_outputs(teacher: Teacher | None, inputs: Tensor) -> Tensor:
    return teacher(inputs) if teacher else inputs.new_empty(len(inputs), 0)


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
        return math.ceil((size or len(self)) / training.batch_size)

    def epochs(self, training: Training, seeds: Iterable[int], teacher: Teacher | None) -> Iterator[Batch]:
        augmented = self.array.ndim == 4 and (training.flip or training.shift * max(self.array.shape[1:3]) >= 1)
        precomputed = outputs_on(self, teacher)[0] if teacher and not augmented else None
        for seed in seeds:
            generator = torch.Generator().manual_seed(seed)
            for chunk in torch.randperm(len(self), generator=generator).split(self._chunk(training.batch_size)):
                stored, targets = self._read(chunk)
                stored = augment(stored, training.shift, training.flip, generator) if augmented else stored
                inputs = self._inputs(chunk, stored)
                teacher_outputs = _teacher_outputs(teacher, inputs) if precomputed is None else precomputed[chunk]
                yield from map(Batch, *(part.split(training.batch_size) for part in (inputs, targets, teacher_outputs)))

    def in_order(self) -> Iterator[tuple[Tensor, Tensor]]:
        for chunk in torch.arange(len(self)).split(self._chunk(1)):
            stored, targets = self._read(chunk)
            yield self._inputs(chunk, stored), targets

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


_INPUT_KEYS = ("image", "img", "pixel_values", "features", "input", "inputs", "x")
_TARGET_KEYS = ("label", "labels", "target", "targets", "y")


@dataclass
class LoaderSamples:
    """A user's DataLoader, which decides its own batch size, order and augmentation."""

    loader: DataLoader[Any]
    device: torch.device
    keys: tuple[str, str] | None = None
    labelled: bool = True

    def __len__(self) -> int:
        # A sampler over part of a data set knows the site's size better than the data set does.
        sampler: Any = getattr(self.loader.batch_sampler, "sampler", None)
        sized: Any = sampler if hasattr(sampler, "__len__") else self.loader.dataset
        if not hasattr(sized, "__len__"):
            raise DataError("a DataLoader's data set needs a length")
        return len(sized)

    @cached_property
    def targets(self) -> Tensor:
        return torch.cat([targets for _, targets in self.in_order()])

    def steps(self, training: Training, size: float | None = None) -> int:
        return math.ceil(size / (self.loader.batch_size or len(self) / len(self.loader))) if size else len(self.loader)

    def epochs(self, training: Training, seeds: Iterable[int], teacher: Teacher | None) -> Iterator[Batch]:
        for seed in seeds:
            for generator in (self.loader.generator, getattr(self.loader.sampler, "generator", None)):
                if generator is not None:
                    generator.manual_seed(seed)
            for inputs, targets in self.in_order():
                yield Batch(inputs, targets, _teacher_outputs(teacher, inputs))

    def in_order(self) -> Iterator[tuple[Tensor, Tensor]]:
        for batch in self.loader:
            inputs = self._part(batch, 0)
            targets = self._part(batch, 1) if self.labelled else torch.zeros(len(inputs))
            yield inputs.to(self.device), targets.to(self.device)

    def _part(self, batch: Any, position: int) -> Tensor:
        if not isinstance(batch, Mapping):
            parts = [batch] if isinstance(batch, Tensor) else batch
            if position >= len(parts):
                raise DataError("a batch must hold inputs and then targets")
            return torch.as_tensor(parts[position])
        names = [self.keys[position]] if self.keys else (_INPUT_KEYS, _TARGET_KEYS)[position]
        found = [name for name in names if name in batch]
        if len(found) != 1:
            raise DataError(
                f"cannot tell inputs and targets from batch keys {list(batch)}: pass batch_keys=(inputs, targets)"
            )
        return torch.as_tensor(batch[found[0]])
