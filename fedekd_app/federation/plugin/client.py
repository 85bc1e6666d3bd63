"""The client half of the `FedeKD` strategy, for other people's Flower apps."""

import copy
import json
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import platformdirs
import torch
from flwr.app import Context, Message, MessageType
from torch import Tensor, nn
from torch.utils.data import DataLoader

from fedekd_app.config.deployment import DeployedSite
from fedekd_app.config.loading import validate
from fedekd_app.config.settings import Plan, digest
from fedekd_app.errors import DataError, ModelError, SettingsError
from fedekd_app.federation.client.outbound import Outbox, Reply
from fedekd_app.federation.client.updating import update
from fedekd_app.federation.wire import Request
from fedekd_app.models.build import check_outputs
from fedekd_app.site.export import export
from fedekd_app.site.participant import Participant
from fedekd_app.site.setup import FoldData, SiteSetup
from fedekd_app.site.store import Store, locked
from fedekd_app.training.engine import Engine
from fedekd_app.training.loop import Learner
from fedekd_app.training.optimizers import Borrowed
from fedekd_app.training.samples import LoaderSamples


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
    loss: Callable[[Tensor, Tensor], Tensor] | None = None,
    batch_keys: tuple[str, str] | None = None,
    name: str | None = None,
    state_dir: str | Path | None = None,
) -> Message:
    """Answer any message from the `FedeKD` strategy: the query, train and evaluate handlers all call this.

    The site's state is kept on its disk and loaded into `private` and `optimizer`, so pass newly made ones.
    After the last round, `state_dir/EXPERIMENT/NAME/model` holds the final model, for `load_model`.
    A failure is logged here, and the server learns only its kind.

    Parameters
    ----------
    private, proxy : torch.nn.Module
        The site's own model, on the device to train on, and the architecture that all sites share.
    train, validation, test : DataLoader
        Batches are (inputs, targets) or dicts. `validation` is scored in every round, and `test` once, at the end.
    unlabelled : DataLoader, optional
        More inputs for the private model to learn from the proxy on.
    optimizer : torch.optim.Optimizer, optional
        For `private`. By default, the one that the strategy's `train.*` settings describe.
    loss : callable, optional
        From outputs and targets to the loss on labels. By default, the task's.
    batch_keys : (str, str), optional
        The keys of inputs and targets, for dict batches that use unusual ones.
    name : str, optional
        By default the node config's `site-name`, else `site-` and its `partition-id`.
    state_dir : str or Path, optional
        By default the node config's `state-dir`, else the user's state folder.
    """
    node = context.node_config
    outbox = Outbox(message, console=True)

    def work() -> Reply:
        request = Request.of(message)
        root = Path(state_dir or str(node.get("state-dir") or platformdirs.user_state_dir("fedekd"))).absolute()
        called = name or node.get("site-name") or ("partition-id" in node and f"site-{node['partition-id']}")
        if not called:
            raise SettingsError("this site has no name: pass name=, or set site-name in the node config")
        site = outbox.name = validate(DeployedSite, {"name": called, "state": root}).name
        home = outbox.home = root / request.experiment / site
        plan = validate(Plan, json.loads(request.plan))

        device = next(private.parameters()).device
        engine = replace(Engine.resolve(plan.runtime, images=False), device=device)
        loaders = {"train": train, "validation": validation, "test": test, "unlabelled": unlabelled}
        samples = {
            key: LoaderSamples(it, device, batch_keys, key != "unlabelled")
            for key, it in loaders.items()
            if it is not None
        }
        setup = SiteSetup(
            new_private=lambda _: (
                Learner(private, plan.train, engine, Borrowed(optimizer))
                if optimizer
                else Learner.fresh(private, plan.train, engine)
            ),
            new_proxy=lambda: copy.deepcopy(proxy).to(device),
            folds=[FoldData(samples)],
            publish=lambda outcome: export(home / "model", site, plan, outcome),
            label_loss=loss and (lambda outputs, targets: _users_loss(loss, outputs, targets)),
        )
        shapes = digest([(key, tuple(value.shape)) for key, value in private.state_dict().items()])
        stamp = {
            "experiment": request.experiment,
            "site": site,
            "private model": shapes,
            "training samples": len(samples["train"]),
        }
        participant = Participant(site, plan, setup, Store(home / "state", stamp | plan.identity()))
        with outbox.logging(), locked(home / "state"):
            if message.metadata.message_type.partition(".")[0] != MessageType.QUERY:
                return update(participant, message)
            _check(plan, private, proxy.to(device), samples, optimizer)
            participant.join(request.accepted_from(site), request.weights(message))
        # Only a simulation is sure to bring up as many nodes as its node config says.
        simulated = set(node) == {"partition-id", "num-partitions"} and "ray" in sys.modules
        return Reply(
            {"num-examples": len(samples["train"]), "num-nodes": int(node["num-partitions"]) if simulated else 0}
        )

    return outbox.reply(work)


def _users_loss(loss: Callable[[Tensor, Tensor], Tensor], outputs: Tensor, targets: Tensor) -> Tensor:
    """A single output takes the targets' shape, or the two would broadcast to a square."""
    return loss(outputs.view_as(targets) if outputs.shape[1] == 1 else outputs, targets).mean()


def _check(
    plan: Plan,
    private: nn.Module,
    proxy: nn.Module,
    samples: dict[str, LoaderSamples],
    optimizer: torch.optim.Optimizer | None,
) -> None:
    for split, loader in samples.items():
        if not loader.steps(plan.train):
            raise DataError(f"the {split} loader gives no batch")
    if {*map(id, private.parameters())} & {*map(id, proxy.parameters())}:
        raise ModelError("the private model and the proxy share parameters, so private weights would leave the site")
    inputs, targets = next(samples["train"].in_order())
    outputs = check_outputs(private, "the private model", inputs, check_outputs(proxy, "the proxy", inputs, None))
    for split in samples.keys() - {"train"}:
        check_outputs(
            private, f"the private model, on the {split} loader,", next(samples[split].in_order())[0], outputs
        )
    if plan.task.multi_label and targets.numel() != len(inputs) * outputs:
        raise DataError(f"multi-label targets need a column for each of {outputs} outputs, not {tuple(targets.shape)}")
    one_class = plan.task.kind == "classification"
    if one_class and targets.shape[1:] == (outputs,) != (1,) and not (targets.float().sum(1) - 1).abs().max() < 0.01:
        raise DataError('the targets give a sample several labels, or none: pass the strategy task="multi-label"')
    if outputs < 2 and one_class:
        raise ModelError('classification needs an output for each class, even for two; or pass task="regression"')
    held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]} if optimizer else set()
    if not held <= set(map(id, private.parameters())):
        raise ModelError("the optimiser holds parameters that are not the private model's")
