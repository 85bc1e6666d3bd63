"""Defaults that depend on the kind of input, the kind of task and the method."""

from collections.abc import Mapping
from typing import Any

from fedekd_app.config import catalogue

Tree = dict[str, Any]

_PROXY: Tree = {"proxy": {"lr": 1e-3, "schedule": "constant"}}
_TABLES: Tree = {"model": {"private": "mlp", "proxy": "mlp-small"}, "train": {"lr": 1e-3}}
_REGRESSION: Tree = {"train": {"lr": 1e-3}}


def merge(*layers: Mapping[str, Any]) -> Tree:
    """Lay nested tables over one another; later ones win."""
    merged: Tree = {}
    for layer in layers:
        for key, value in layer.items():
            below = merged.get(key)
            merged[key] = merge(below, value) if isinstance(below, Mapping) and isinstance(value, Mapping) else value
    return merged


def _table(tree: Tree, key: str) -> Tree:
    """A malformed table counts as empty here; validation then names it."""
    return tree[key] if isinstance(tree.get(key), dict) else {}


def with_benchmark(given: Tree) -> Tree:
    """Add what the benchmark's name brings. Where no data is described, the benchmark is digits."""
    if _table(given, "task").keys() <= {"metric"} and "sites" not in given:
        given = merge({"data": {"name": "digits"}}, given)
    name = _table(given, "data").get("name")
    if name in catalogue.BENCHMARKS:
        given = merge(catalogue.benchmark_settings(name), given)
    task = _table(given, "task")
    return merge(_TABLES, given) if task.get("numeric") or task.get("categorical") else given


def with_method(given: Tree) -> Tree:
    kind = str(_table(given, "task").get("kind"))
    brought = catalogue.METHOD_SETTINGS.get(str(given.get("method")), {})
    return merge(
        _PROXY, _REGRESSION if kind == "regression" else {}, brought.get("any", {}), brought.get(kind, {}), given
    )
