"""The random generators that a user's loader may draw from."""

import gc
import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from fedekd_app.seeds import derive

Generator = torch.Generator | np.random.Generator | np.random.RandomState | random.Random

_LONGEST = 256  # a longer list holds samples, not transforms
_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy"} - {"__main__"}


def generators_in(root: Any) -> list[Generator]:
    """Those that it holds: in attributes, classes, containers and closures, or in globals that its code names."""
    seen: dict[int, Any] = {}
    waiting = [root]
    while waiting:
        if id(item := waiting.pop()) not in seen:
            seen[id(item)] = item
            waiting += () if isinstance(item, Generator) else _held_by(item)
    return [item for item in seen.values() if isinstance(item, Generator)]


def _held_by(item: Any) -> Sequence[Any]:
    if isinstance(item, list | tuple | dict):
        return () if len(item) > _LONGEST else list(item.values() if isinstance(item, dict) else item)
    if isinstance(item, partial):
        return item.func, item.args, item.keywords
    if isinstance(item, BuiltinMethodType):
        return (item.__self__,)
    if isinstance(item, MethodType):
        return item.__self__, item.__func__
    if isinstance(item, type | FunctionType) and str(item.__module__).partition(".")[0] in _LIBRARIES:
        return ()
    if isinstance(item, type):
        return *vars(item).values(), *item.__bases__
    if isinstance(item, FunctionType):
        named = (item.__globals__.get(name) for name in item.__code__.co_names)
        cells = gc.get_referents(*item.__closure__ or ())
        return *(value for value in named if not isinstance(value, type)), *cells, item.__defaults__
    return () if isinstance(item, ModuleType) else (type(item), *getattr(item, "__dict__", {}).values())


@contextmanager
def seeded_beyond_torch(seed: int) -> Iterator[None]:
    """Seed Python's and NumPy's global generators, and then put them back."""
    python, numpy = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextmanager
def drawing(seed: int, generators: Sequence[Generator]) -> Iterator[None]:
    """Seed these, and for the while the global ones, so that what a model draws never moves what a loader draws."""
    with torch.random.fork_rng(devices=[]), seeded_beyond_torch(seed):
        for place, generator in enumerate([torch.default_generator, *generators]):
            _seed(generator, derive(seed, place))
        yield


def _seed(generator: Generator, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed % 2**32)
