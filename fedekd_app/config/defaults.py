"""Defaults that depend on the kind of input, the kind of task and the method."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedekd_app.config import catalogue
from fedekd_app.references import resolve

Tree = dict[str, Any]

_PROXY: Tree = {"proxy": {"lr": 1e-3, "schedule": "constant"}}
_VECTORS: Tree = {"model": {"private": "mlp", "proxy": "mlp-small"}, "train": {"lr": 1e-3}}
_LINEAR: Tree = {"model": {"proxy": "linear"}}
_CONSENSUS: Tree = {**_LINEAR, "plus": {"consensus": True}}
_NOISED: Tree = {"rounds": 30, "train": {"epochs": 1}}  # a round is then only one step of the proxy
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
    """Add what the benchmark's name and the kind of input bring. Where no data is described, it is digits."""
    consensus = _table(given, "plus").get("consensus", given.get("method") == "fedekd-plus" and not _averages(given))
    if _table(given, "task").keys() <= {"metric"} and not given.keys() & {"sites", "source"}:
        given = merge({"data": {"name": "digits"}}, given)
    name = _table(given, "data").get("name")
    if name in catalogue.BENCHMARKS:
        given = merge(catalogue.benchmark_settings(name), given)
    task, model = _table(given, "task"), _table(given, "model")
    table, encoder = task.get("numeric") or task.get("categorical"), model.get("encoder")
    if isinstance(encoder, str) and not table and "image" not in task:
        weights = model.get("encoder-weights")
        image = resolve(catalogue.ENCODERS_IMAGE)(encoder, weights and Path(weights))
        given = merge({"task": {"image": image}}, given)
    if not (table or encoder):
        return given
    linear = _CONSENSUS if consensus is True else _LINEAR if _table(given, "privacy").get("epsilon") else {}
    return merge(_VECTORS, linear, given)


def _averages(given: Tree) -> bool:
    """Whether these settings ask for anything that only an averaged proxy can honour."""
    return bool(
        "proxy" in given
        or "proxy" in _table(given, "model")
        or _table(given, "plus").keys() - {"share", "blend"}
        or _table(given, "federation").get("aggregation", "mean") != "mean"
    )


def with_method(given: Tree) -> Tree:
    kind = str(_table(given, "task").get("kind"))
    brought = catalogue.METHOD_SETTINGS.get(str(given.get("method")), {})
    noised = _NOISED if _table(given, "privacy").get("epsilon") else {}
    regression = _REGRESSION if kind == "regression" else {}
    return merge(_PROXY, regression, noised, brought.get("any", {}), brought.get(kind, {}), given)
