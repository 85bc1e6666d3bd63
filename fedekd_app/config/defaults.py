"""Defaults that depend on the kind of input, the kind of task and the method."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedekd_app.config import catalogue
from fedekd_app.config.retired import retired_in
from fedekd_app.references import resolve
from fedekd_app.storage.records import Tree

ENCODER_VERSION = 3
_PROXY: Tree = {"proxy": {"lr": 1e-3, "schedule": "constant"}}
_VECTORS: Tree = {"model": {"private": "mlp", "proxy": "mlp-small"}, "train": {"lr": 1e-3}}
_FROM_SCRATCH: Tree = {"model": {"proxy": "cnn-ws"}}
_LINEAR: Tree = {"model": {"proxy": "linear"}}
_CONSENSUS: Tree = {**_LINEAR, "plus": {"consensus": True}}
_LARGEST_HESSIANS = 4_000_000
_OWN_CLASSES: Tree = {"task": {"metric": "log-loss"}}  # it tells a gain from chance with fewer patients
_NOISED: Tree = {"rounds": 30, "train": {"epochs": 1}}  # a round is then only one step of the proxy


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
    """Add what the benchmark's name and the kind of input bring. Where no other data is described, it is digits."""
    if not (given.get("sites") or given.get("source")) and _could_be_digits(_table(given, "task")):
        given = merge({"data": {"name": "digits"}}, given)
    name = _table(given, "data").get("name")
    if name in catalogue.BENCHMARKS:
        given = merge(catalogue.benchmark_settings(name), given)
    elif catalogue.kind_named(_table(given, "task").get("kind")).exclusive:
        given = merge(_OWN_CLASSES, given)
    if given.get("method", catalogue.BEST_METHOD) == catalogue.BEST_METHOD:
        given = merge({"plus": {"screen": True}}, given)
    task, model = _table(given, "task"), _table(given, "model")
    table, encoder = task.get("numeric") or task.get("categorical"), model.get("encoder")
    if isinstance(encoder, str) and not table and "image" not in task:
        weights = model.get("encoder-weights")
        image = resolve(catalogue.ENCODERS_IMAGE)(encoder, weights and Path(weights))
        given = merge({"task": {"image": image}}, given)
    plus = given.get("method", catalogue.BEST_METHOD) == catalogue.BEST_METHOD
    if not (table or encoder):
        return merge(_FROM_SCRATCH if plus and not _table(given, "privacy").get("epsilon") else {}, given)
    consensus = _table(given, "plus").get("consensus", plus)
    linear = _CONSENSUS if consensus is True else _LINEAR if _table(given, "privacy").get("epsilon") else {}
    boosting = {"personalize": {"boosting": True}} if table and consensus is True else {}
    stops = consensus is True and not (given.get("patience") or _table(given, "privacy").get("epsilon"))
    return merge(
        _VECTORS,
        linear,
        {"plus": {"early-stop": True}} if stops else {},
        _newton(given) if table and consensus is True else {},
        boosting,
        _encoder_version(given, ENCODER_VERSION),
        given,
    )


def _newton(given: Tree) -> Tree:
    """Newton's method needs few rounds, unless the table is too wide to send its Hessians."""
    try:
        task = catalogue.task_of(given["task"])
    except ValueError:  # validation names the fault
        return {}
    fits = task.outputs * (task.input_shape[0] + 5 * min(len(task.numeric), 100)) ** 2 <= _LARGEST_HESSIANS
    if _table(given, "plus").get("solver", "newton" if fits else "admm") != "newton":
        return {}
    rounds = {} if _table(given, "privacy").get("epsilon") else {"rounds": 8}
    return {"plus": {"solver": "newton"}, "train": {"batches": 16}, **rounds}


def _encoder_version(given: Tree, version: int) -> Tree:
    return {"model": {"encoder-version": version}} if _table(given, "model").get("encoder") else {}


def _could_be_digits(task: Tree) -> bool:
    digits = {"kind": "classification", **catalogue.benchmark_settings("digits")["task"]}
    return all(key == "metric" or not value or value == digits.get(key) for key, value in task.items())


def with_method(given: Tree) -> Tree:
    method = str(given.get("method", catalogue.BEST_METHOD))
    noised = _NOISED if _table(given, "privacy").get("epsilon") else {}
    of_kind = catalogue.kind_named(_table(given, "task").get("kind")).defaults
    brought = (catalogue.METHOD_SETTINGS.get(method, {}), of_kind.get("any", {}), of_kind.get(method, {}))
    return merge(_PROXY, noised, *brought, {"task": {}}, given)


def migrated(stored: Tree) -> Tree:
    """Stored settings, with each key that their release lacked set to what that release did."""
    then = {
        "task": {"metric": catalogue.kind_named(_table(stored, "task").get("kind")).metrics[0]},
        "plus": {"consensus": False, "solver": "admm", "early-stop": False, "screen": False, "drift": 0.0},
        "gate": {"trust": "published"},
        "privacy": {"secure-sum": False},
        "personalize": {"boosting": False},
    }
    return merge(then, _encoder_version(stored, 1), stored)


def inherited(stored: Tree) -> Tree:
    """The defaults of a run that goes on from these settings: its models rest on them, whatever is usual today."""
    return {
        "method": stored["method"],
        "task": {"metric": stored["task"]["metric"]},
        "plus": {key: stored["plus"][key] for key in ("consensus", "solver")},
        "model": {key: value for key, value in stored["model"].items() if key in ("proxy", "encoder-version")},
    }


def as_begun(stored: Tree) -> Tree:
    """The defaults of a run that is resumed: every setting whose default is not the same in all releases."""
    then = {
        "rounds": stored["rounds"],
        "gate": {"trust": stored["gate"]["trust"]},
        "plus": {key: stored["plus"][key] for key in ("early-stop", "screen", "drift")},
        "train": {"flip": stored["train"]["flip"], "batches": stored["train"].get("batches")},
        "proxy": {"flip": stored["proxy"]["flip"]},
        "personalize": {"boosting": stored["personalize"]["boosting"]},
        "privacy": {"secure-sum": stored["privacy"]["secure-sum"]},
    }
    return merge(inherited(stored), then, retired_in(stored))
