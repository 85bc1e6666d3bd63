"""From a script's choices to its run's plan, and from the plan to a result with the settings that were really used."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedekd_app.config.catalogue import BEST_METHOD
from fedekd_app.config.defaults import merge
from fedekd_app.config.identity import flatten
from fedekd_app.config.loading import expand, validate
from fedekd_app.config.plan import Plan, PluginPlan
from fedekd_app.config.settings import FOR_AN_AVERAGED_PROXY, Settings
from fedekd_app.config.site import Site
from fedekd_app.errors import DamagedStateError, SettingsError
from fedekd_app.federation.plugin.hyperparameters import training_in
from fedekd_app.federation.plugin.linear_proxy import is_one_layer
from fedekd_app.federation.server.group_totals import groups_of
from fedekd_app.federation.server.progress import Progress
from fedekd_app.federation.wire import Introduction
from fedekd_app.methods.registry import method_for
from fedekd_app.reporting.run_result import build_result
from fedekd_app.site.setup import OWN
from fedekd_app.storage import tensorfile
from fedekd_app.storage.files import round_files
from fedekd_app.storage.records import RoundRow, RunRecord, Tree
from fedekd_app.storage.tensorfile import Tensors

VERSION = "plugin-version"
_NEW: Tree = {VERSION: 3}
#: Flower's wrappers size their noise for one unweighted mean of this round's updates, and of nothing earlier.
UNDER_A_WRAPPER: Tree = {"federation": {"aggregation": "uniform"}, "plus": {"update-limit": 0}}

#: The first round only settles the scale. And a site holds its rows, and the products of their inputs, in memory.
_FEWEST_FOR_CONSENSUS, _WIDEST_FOR_CONSENSUS = 3, 2048

_LOADERS = ("batch-size", "shift", "flip")
_OPTIMIZERS = ("optimizer", "lr", "momentum", "weight-decay", "schedule")
#: Flower and the app decide the rest.
_RUNTIME = ("precision", "compile")


def plan_of(chosen: Tree, train_config: Mapping[str, Any]) -> PluginPlan:
    plan, asked = validate(PluginPlan, merge(_NEW, chosen)), training_in(train_config)
    own = plan.train.model_dump()
    if clashes := [name for name, value in asked.items() if name in chosen.get("train", {}) and own[name] != value]:
        name = clashes[0]
        raise SettingsError(
            f"train.{name} is {own[name]} in settings=, and {asked[name]} in train_config: give it once"
        )
    return validate(PluginPlan, merge(_NEW, chosen, {"train": asked}))


def with_consensus(chosen: Tree, weights: Tensors) -> Tree:
    """A proxy that is one linear layer is fitted by consensus, unless the script asks for what only averaging has."""
    plan = plan_of(chosen, {})
    if not (is_one_layer(weights) and plan.method == BEST_METHOD and plan.rounds >= _FEWEST_FOR_CONSENSUS):
        return chosen
    outputs, inputs = next(iter(weights.values())).shape
    averaged = plan.privacy.epsilon or any(key.startswith(FOR_AN_AVERAGED_PROXY) for key, _ in flatten(chosen))
    suits = inputs <= _WIDEST_FOR_CONSENSUS and (plan.task.has_classes or outputs == 1)
    return merge({"plus": {"consensus": True}}, chosen) if suits and not averaged else chosen


def began_with(out: Path) -> Tree:
    """The settings in a run's newest checkpoint. If there is no sound one, the resume will say so."""
    with suppress(DamagedStateError, IndexError, KeyError):
        return dict(tensorfile.load([*round_files(out / "checkpoints").values()][-1])[1]["settings"])
    return {}


def as_begun(chosen: Tree, stored: Mapping[str, Any]) -> PluginPlan:
    """What the script leaves open is as the run's checkpoint has it, whatever is now the default."""
    # The identity lists these two tables' columns, beside their entries.
    begun = {key: value for key, value in stored.items() if key not in ("task.categorical", "task.scale")}
    return validate(PluginPlan, merge({"gate": {"trust": "published"}, "plus": {"drift": 0}}, expand(begun), chosen))


def config_of(chosen: Tree, train_config: Mapping[str, Any]) -> dict[str, Any]:
    """With what the settings ask of the app's loaders, for each site to check."""
    flat = dict(flatten(merge(chosen, {"train": training_in(train_config)})))
    if augmenting := [key for key, value in flat.items() if key.endswith((".shift", ".flip")) and value]:
        raise SettingsError(f"{augmenting[0]}: FedeKD does not alter your batches, so augment them in your data set")
    sizes = {flat[key] for key in ("train.batch-size", "proxy.batch-size") if key in flat}
    if len(sizes) > 1:
        raise SettingsError("proxy.batch-size: the proxy learns from your training loader, as the private model does")
    return {"server-round": 0, **({"batch-size": sizes.pop()} if sizes else {}), **train_config}


def idle_in(chosen: Tree) -> list[str]:
    return [f"runtime.{key}" for key in chosen.get("runtime", {}) if key not in _RUNTIME]


def result_of(plan: Plan, progress: Progress, rounds: list[RoundRow], error: str | None = None) -> RunRecord:
    sites, closed = progress.introductions, progress.closed
    # Unchecked, since the app and not the plan has the data and the models.
    settings = Settings.model_construct(**dict(plan), sites=dict.fromkeys(sites, Site()))
    groups = groups_of(plan, progress.group_sums)
    result = build_result(settings, progress.experiment, progress.said, closed, rounds, error, groups=groups)
    for name, metrics in closed.items():
        if own := {key.removeprefix(OWN): value for key, value in metrics.items() if key.startswith(OWN)}:
            result["sites"][name]["own_metrics"] = own
    return result | {"config": _used(plan, sites), "absent": sorted(sites.keys() - closed.keys())}


def _used(plan: Plan, sites: Mapping[str, Introduction]) -> Tree:
    """The settings for a run's result. `sites` has what each said at the handshake."""
    tree, method = plan.model_dump(mode="json", exclude={"plugin_version"}), method_for(plan)
    own = sorted(name for name, site in sites.items() if site.optimizer == "own")
    planned = not own or len(own) < len(sites)
    for table in ("train", "proxy"):
        unused = _LOADERS if planned or table == "proxy" else _LOADERS + _OPTIMIZERS
        tree[table] = {key: value for key, value in tree[table].items() if key not in unused}
    for table in ("proxy", "gate", "plus", "baseline"):
        tree[table] = {key: value for key, value in tree[table].items() if method.Config.honours(f"{table}.{key}")}
    if sizes := {name: site.batch_size for name, site in sorted(sites.items()) if site.batch_size}:
        alike = len(sizes) == len(sites) and len(set(sizes.values())) == 1
        tree["train"]["batch-size"] = max(sizes.values()) if alike else sizes
    if own:
        tree["train"]["sites-with-own-optimizer"] = own
    return tree | {"runtime": {key: tree["runtime"][key] for key in _RUNTIME}, "data": {"name": None}}
