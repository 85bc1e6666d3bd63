"""The client half of the `FedeKD` strategy, for other people's Flower apps."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import platformdirs
import torch
from flwr.app import Context, Message
from torch import nn
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from fedekd_app.config.deployment import DeployedSite
from fedekd_app.config.loading import validate
from fedekd_app.config.plan import PluginPlan
from fedekd_app.errors import SettingsError
from fedekd_app.federation.allowlist import Scalar
from fedekd_app.federation.client import site_file
from fedekd_app.federation.client.dispatcher import dispatch
from fedekd_app.federation.client.egress import Outbox, Reply
from fedekd_app.federation.plugin.app import Given, Loss, OwnMetrics
from fedekd_app.federation.plugin.app_site import AppSite
from fedekd_app.federation.simulated import is_simulated, under_ray
from fedekd_app.federation.wire import Request
from fedekd_app.methods.registry import method_for
from fedekd_app.site.governance.consent import Consent
from fedekd_app.training.batches import BatchKeys
from fedekd_app.training.optimizers import Interval


def respond(
    message: Message,
    context: Context,
    *,
    private: nn.Module,
    proxy: nn.Module,
    train: DataLoader[Any],
    validation: DataLoader[Any] | None = None,
    test: DataLoader[Any] | None = None,
    unlabelled: DataLoader[Any] | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    step_scheduler: LRScheduler | None = None,
    epoch_scheduler: LRScheduler | None = None,
    loss: Loss | None = None,
    metrics: OwnMetrics | None = None,
    batch_keys: BatchKeys | None = None,
    patients: Sequence[Any] | Mapping[str, Sequence[Any]] | None = None,
    groups: Mapping[str, Sequence[Any]] | None = None,
    lacks: Collection[int] = (),
    allow: Collection[str] = (),
    name: str | None = None,
    state_dir: str | Path | None = None,
) -> Message:
    """Answer any message from the `FedeKD` strategy: the query, train and evaluate handlers all call this.

    The site's state is kept on its disk and loaded into `private`, `optimizer` and the schedulers, so pass newly
    made ones. After the last round, `state_dir/EXPERIMENT/NAME` holds the site's report, and in `model` its final
    model, for `load_model`. A failure is logged here, and the server learns only its kind.

    Parameters
    ----------
    private, proxy : torch.nn.Module
        The site's own model, on the device to train on, and the architecture that all sites share.
        Each returns a tensor, or an object with `logits`. A final sigmoid or softmax is allowed for.
    train, validation, test : DataLoader
        Batches are (inputs, targets) or dicts. `validation` is scored in every round, and `test` once, at the end.
        Unless both are given, a fifth of `train` is held out for validation, and a second loader is the test.
    unlabelled : DataLoader, optional
        More inputs for the private model to learn from the proxy on.
    optimizer : torch.optim.Optimizer, optional
        For `private`. By default, the one that the strategy's `train.*` settings describe.
    step_scheduler, epoch_scheduler : LRScheduler, optional
        Stepped after each batch, or after each epoch. A run has (rounds + 1) × `train.epochs` epochs.
    loss : callable, optional
        From outputs and targets to the loss on labels. By default, the task's.
    metrics : callable, optional
        From a split's outputs and targets to a dict of numbers, which are sent to the server.
    batch_keys : (inputs, targets), optional
        Their keys or positions in a batch, with a tuple for several inputs: `((0, 1), 2)`.
    patients : sequence, or dict of them by loader, optional
        The patient of each sample in a loader's data set: `{"train": ids, "test": ids}`, or the training set's alone.
        A patient's rows are held out together, and count as one in an interval. `privacy.epsilon` needs it.
    groups : dict of sequences, optional
        By column, a value for each sample in the data set that is tested, which under `folds` is the training set:
        `{"sex": sexes, "age": ages}`. The site's report gives each group's Δ, and `task.groups` combines the sites'.
    lacks : collection of int, optional
        Under consensus, the places among the linear proxy's inputs of those that this site does not record.
        Fill them with any constant. They take no part in its sums, and its proxy gives them no weight.
    allow : collection of str, optional
        Outside a simulation, the `module:name` references that the server may have this site import, and the
        methods, such as "fedavg", under which it may send the weights of `private`.
    name : str, optional
        By default the node config's `site-name`, else `site-` and its `partition-id`. A site.toml's name wins.
    state_dir : str or Path, optional
        By default the node config's `state-dir`, else any site.toml's `state`, else the user's state folder.
    """
    outbox = Outbox(message, console=True, sends_own_metrics=metrics is not None)
    loaders = {"train": train, "validation": validation, "test": test, "unlabelled": unlabelled}
    schedulers: dict[Interval, LRScheduler | None] = {"step": step_scheduler, "epoch": epoch_scheduler}
    ids = _present(patients if isinstance(patients, Mapping) else {"train": patients})
    given = Given(
        private,
        proxy,
        _present(loaders),
        optimizer,
        _present(schedulers),
        loss,
        metrics,
        batch_keys,
        ids,
        dict({} if groups is None else groups),
        [*map(int, lacks)],
    )
    allowed = [allow] if isinstance(allow, str) else [*allow]
    return outbox.reply(lambda: _serve(outbox, context, given, allowed, name, state_dir))


def _serve(
    outbox: Outbox, context: Context, given: Given, allowed: list[str], name: str | None, state_dir: str | Path | None
) -> Reply:
    node, file = context.node_config, site_file(context)
    file = file if file and file.suffix == ".toml" else None  # an app may have a key `site` of its own
    rules = {key.removeprefix("policy."): value for key, value in node.items() if key.startswith("policy.")}
    if file and rules:
        raise SettingsError(f"the node config has policy.{next(iter(rules))}: put this site's rules in {file} alone")
    consent = Consent.of(file) if file else None
    usual = consent.site.state if consent else platformdirs.user_state_dir("fedekd")
    root = Path(state_dir or str(node.get("state-dir") or usual)).absolute()
    if not consent:
        policy = {"require-approval": False, "imports": allowed} | rules
        own = validate(
            DeployedSite, {"name": (name := _name(node, name)), "state": root / "sites" / name, "policy": policy}
        )
        consent = Consent(own, own.state, provisioned=False)
    simulated = is_simulated(node) and not (file or rules)
    outbox.name, outbox.ledger = consent.site.name, None if simulated else consent.ledger
    request = Request.of(outbox.request)
    plan, home = validate(PluginPlan, request.plan), root / request.experiment / outbox.name

    def host() -> AppSite:
        if not simulated:
            _check_allowed(plan, allowed)
        # Only a simulation is sure to bring up as many nodes as its node config says.
        nodes = int(node["num-partitions"]) if under_ray(node) else 0
        policy = None if simulated else consent.policy
        return AppSite(
            outbox.name, home, plan, given, outbox.request, request, policy, consent.site.smallest_cell, nodes
        )

    keys = Path(str(node["keys-dir"])) if "keys-dir" in node else file and file.parent
    return dispatch(outbox, request, plan, home, host, consent=None if simulated else consent, keys=keys)


def _name(node: Mapping[str, Scalar], name: str | None) -> str:
    if called := name or node.get("site-name") or ("partition-id" in node and f"site-{node['partition-id']}"):
        return str(called)
    raise SettingsError("this site has no name: pass name=, or set site-name in the node config")


def _check_allowed(plan: PluginPlan, allowed: Collection[str]) -> None:
    """Whoever checked the app's code saw no plan, which a run's config can change."""
    for name in (plan.method, plan.gate.energy):
        if ":" in name and name not in allowed:
            raise SettingsError(f"the server would have this site import {name}: to agree, pass allow=[{name!r}]")
    # Only a built-in method is left to ask: the site's policy has yet to allow any import.
    if plan.method not in allowed and method_for(plan).payload().up == "model":
        raise SettingsError(f"{plan.method} sends the private model's weights: to agree, pass allow=[{plan.method!r}]")


def _present(options: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in options.items() if value is not None}
