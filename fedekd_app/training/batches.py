"""Telling inputs from targets in a user's batch, and checking the targets. What is not understood is an error."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fedekd_app.errors import DataError
from fedekd_app.invocation import Inputs, Several, parts_of, shapes_of
from fedekd_app.tasks.task import Task

Key = str | int
#: The key or position of the inputs, or those of several; and that of the targets.
BatchKeys = tuple[Key | Sequence[Key], Key]

_INPUT_KEYS = ("image", "img", "pixel_values", "features", "input", "inputs", "x")
_TARGET_KEYS = ("label", "labels", "target", "targets", "y")


@dataclass(frozen=True)
class BatchReader:
    keys: BatchKeys | None = None
    #: The names of the models' arguments.
    arguments: frozenset[str] = frozenset()

    def inputs(self, batch: Any) -> Inputs:
        if isinstance(batch, Tensor):
            return _tensor(batch)
        keys = self.keys[0] if self.keys else self._input_keys(batch)
        if isinstance(keys, Key):
            found = _item(batch, keys)
        elif self.arguments.issuperset(keys):
            found = {key: _item(batch, key) for key in keys}
        else:
            found = [_item(batch, key) for key in keys]
        inputs = as_inputs(found)
        if len(sizes := {part.shape[:1] for part in parts_of(inputs)}) != 1 or () in sizes:
            raise DataError(f"each input needs a row for each sample, and these have shapes {shapes_of(inputs)}")
        return inputs

    def targets(self, batch: Any) -> Tensor:
        if isinstance(batch, Tensor) or len(batch) < 2:
            raise DataError("a batch must hold inputs and then targets")
        found = [self.keys[1]] if self.keys else [key for key in _TARGET_KEYS if key in batch] if _keyed(batch) else [1]
        if len(found) != 1:
            raise _unclear(batch)
        return _tensor(_item(batch, found[0]))

    def _input_keys(self, batch: Any) -> Key | list[Key]:
        if not _keyed(batch):
            if len(batch) > 2:
                raise _unclear(batch)
            return 0
        taken = [key for key in batch if key in self.arguments and key not in _TARGET_KEYS]
        usual = [key for key in _INPUT_KEYS if key in batch]
        if len(usual) == 1 and taken in ([], usual):
            return usual[0]
        if not taken or not set(usual) <= set(taken):
            raise _unclear(batch)
        return taken


def _keyed(batch: Any) -> bool:
    if not isinstance(batch, Mapping | tuple | list):
        raise DataError(f"a batch must be a tuple, a list or a dict, not {type(batch).__name__}")
    return isinstance(batch, Mapping)


def _held(batch: Any) -> str:
    return f"batch keys {list(batch)}" if _keyed(batch) else f"a batch of {len(batch)} items"


def _unclear(batch: Any) -> DataError:
    return DataError(
        f"cannot tell inputs and targets from {_held(batch)}: pass batch_keys=(inputs, targets), "
        "each a key or a position, with a tuple of them for several inputs"
    )


def _item(batch: Any, key: Key) -> Any:
    try:
        return batch[key]
    except (LookupError, TypeError):
        raise DataError(f"there is no {key!r} in {_held(batch)}: see batch_keys") from None


def as_inputs(found: Any) -> Inputs:
    if isinstance(found, Mapping):
        return Several(named={name: _tensor(part) for name, part in found.items()})
    if isinstance(found, tuple | list) and all(isinstance(part, Tensor) for part in found):
        return Several(tuple(map(_tensor, found)))
    return _tensor(found)


def _tensor(value: Any) -> Tensor:
    """A plain one: a subclass, such as MONAI's, would spread to everything that is computed from it."""
    try:
        return torch.as_tensor(value).as_subclass(Tensor)
    except (TypeError, ValueError, RuntimeError):
        raise DataError(f"a batch holds a {type(value).__name__} where a tensor is needed") from None


@dataclass(frozen=True)
class TargetRule:
    """What the targets of a task must be, for models with this many outputs."""

    task: Task
    outputs: int

    def checked(self, targets: Tensor, rows: int) -> Tensor:
        targets = targets.long() if targets.dtype == torch.bool else targets
        if targets.shape[:1] != (rows,) or targets[0].numel() not in self.task.target_widths(self.outputs):
            raise DataError(
                f"{self.task.kind} targets of shape {tuple(targets.shape)} do not fit {rows} samples "
                f"and {self.outputs} output(s)"
            )
        if fault := self.task.target_fault(targets.double(), self.outputs):
            raise DataError(fault)
        return targets

    def is_soft(self, targets: Tensor) -> bool:
        return self.task.exclusive and targets[0].numel() > 1
