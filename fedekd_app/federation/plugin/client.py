"""The client half of the `FedeKD` strategy, for other people's Flower apps."""

import copy
import json
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import platformdirs
import torch
from flwr.app import Context, Message, MessageType
from torch import nn
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from fedekd_app.config.deployment import DeployedSite
from fedekd_app.config.identity import digest
from fedekd_app.config.loading import validate
from fedekd_app.config.policy import Policy
from fedekd_app.errors import RefusedError, SettingsError
from fedekd_app.evaluation.scored import Scored
from fedekd_app.federation.allowlist import CONFIG
from fedekd_app.federation.client.egress import Outbox, Reply, log
from fedekd_app.federation.client.replies import Protected, update
from fedekd_app.federation.plugin.app import App, Given, Loss, OwnMetrics
from fedekd_app.federation.plugin.app_plan import PluginPlan
from fedekd_app.federation.plugin.holdout import Dealer
from fedekd_app.federation.plugin.hyperparameters import check_used
from fedekd_app.federation.plugin.patient_rows import by_patient, check_boundable, check_count
from fedekd_app.federation.plugin.recorder import if_drawable
from fedekd_app.federation.simulated import is_simulated, under_ray
from fedekd_app.federation.wire import Request
from fedekd_app.inference.export import Exported, Origin, export
from fedekd_app.methods.registry import method_for, protects_updates
from fedekd_app.privacy.peers import NAME, Keyring
from fedekd_app.privacy.release import Releases
from fedekd_app.seeds import derive
from fedekd_app.site.governance.consent import Consent
from fedekd_app.site.outcome import Outcome
from fedekd_app.site.participant import Participant
from fedekd_app.site.setup import OWN, FoldData, SiteSetup
from fedekd_app.site.store import Store, locked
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
    patients: Sequence[Any] | None = None,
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
    patients : sequence, optional
        The patient of each sample in the training set, whose rows are held out together. `privacy.epsilon` needs it.
    allow : collection of str, optional
        Outside a simulation, the `module:name` references that the server may have this site import, and the
        methods, such as "fedavg", under which it may send the weights of `private`.
    name : str, optional
        By default the node config's `site-name`, else `site-` and its `partition-id`.
    state_dir : str or Path, optional
        By default the node config's `state-dir`, else the user's state folder.
    """
    node, outbox = context.node_config, Outbox(message, console=True, sends_own_metrics=metrics is not None)
    loaders = {"train": train, "validation": validation, "test": test, "unlabelled": unlabelled}
    schedulers: dict[Interval, LRScheduler | None] = {"step": step_scheduler, "epoch": epoch_scheduler}
    given = Given(private, proxy, _present(loaders), optimizer, _present(schedulers), loss, metrics, batch_keys)

    def work() -> Reply:
        request = Request.of(message)
        root = Path(state_dir or str(node.get("state-dir") or platformdirs.user_state_dir("fedekd"))).absolute()
        called = name or node.get("site-name") or ("partition-id" in node and f"site-{node['partition-id']}")
        if not called:
            raise SettingsError("this site has no name: pass name=, or set site-name in the node config")
        own = validate(DeployedSite, {"name": called, "state": root})
        outbox.name, outbox.home = own.name, root / request.experiment / own.name
        site = _Site(own, outbox.home, node, request, validate(PluginPlan, json.loads(request.plan)), patients)
        if not site.simulated:
            _check_allowed(site.plan, {allow} if isinstance(allow, str) else allow)
        outbox.withholds = bool(site.plan.privacy.epsilon) and not site.simulated
        with outbox.logging(), locked(site.home / "state"):
            return site.answer(message, given)

    return outbox.reply(work)


def _check_allowed(plan: PluginPlan, allowed: Collection[str]) -> None:
    """Whoever checked the app's code saw no plan, which a run's config can change."""
    for name in (plan.method, plan.gate.energy):
        if ":" in name and name not in allowed:
            raise SettingsError(f"the server would have this site import {name}: to agree, pass allow=[{name!r}]")
    if plan.method not in allowed and method_for(plan).payload().up == "model":
        raise SettingsError(f"{plan.method} sends the private model's weights: to agree, pass allow=[{plan.method!r}]")


def _present(options: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in options.items() if value is not None}


@dataclass
class _Site:
    own: DeployedSite
    home: Path
    node: Mapping[str, Any]
    request: Request
    plan: PluginPlan
    patients: Sequence[Any] | None

    def answer(self, message: Message, given: Given) -> Reply:
        request, protected = self.request, self._protected
        if protected and request.cohort:
            return protected.masked(request)
        app = App(given, self.plan, request.weights(message))
        if protected and self.plan.privacy.epsilon:
            check_boundable(app, self.patients)
        kind = message.metadata.message_type.partition(".")[0]
        if self.plan.plugin_version:
            # The closing exchange's batch size may be meant for the test loader.
            batch_size = None if kind == MessageType.EVALUATE else app.batch_size
            check_used(message.content.config_records[CONFIG], self.plan.train, given.optimizer, batch_size)
            app.hold_out(self._dealer(app))
        participant = self._participant(app)
        if kind != MessageType.QUERY:
            return protected.update(participant, message) if protected else update(participant, message)
        app.check(request.encoder)
        if self.plan.goal and not find_spec("sklearn"):
            raise SettingsError("goal: a threshold needs scikit-learn, which this site lacks")
        if protected:
            protected.check(self.plan)
        # Under ε, weights that the server chose could make the alone arm fail on one patient alone.
        initial = app.first_broadcast() if self.plan.privacy.epsilon else app.broadcast
        participant.join(accepted := request.accepted_from(self.own.name), initial)
        if protected and not accepted:
            protected.releases.begin(app.first_broadcast())
        sizes = {"num-examples": len(app.samples["train"]), "num-validation": len(app.samples.get("validation", ()))}
        # Only a simulation is sure to bring up as many nodes as its node config says.
        nodes = int(self.node["num-partitions"]) if under_ray(self.node) else 0
        figures = sizes | {"num-nodes": nodes} | ({"batch-size": app.batch_size} if app.batch_size else {})
        words = {"optimizer": "own" if given.optimizer and app.method.keeps_private else "planned"}
        return Reply({**figures}, words=words, encoder=request.encoder)

    def _dealer(self, app: App) -> Dealer:
        if self.patients is not None:
            check_count(app, self.patients)
        noised = bool(self.plan.privacy.epsilon)
        # Ids may be row numbers, which one more patient shifts. Secret lots are alike whatever the ids are.
        secret = noised and not self.simulated
        seed = secrets.randbits(128) if secret else derive(self.plan.seed, self.own.name, "validation")
        return Dealer(self.home / "state/held-out.safetensors", seed, self.patients, one_by_one=noised)

    @property
    def simulated(self) -> bool:
        return is_simulated(self.node)

    @cached_property
    def _protected(self) -> Protected | None:
        if not protects_updates(self.plan):
            return None
        path, purpose = self.home / "state/release.safetensors", f"{self.request.experiment} {self._plan_digest}"
        releases = Releases(path, self.own.name, purpose, self.plan, Policy())
        return Protected(releases, self._keyring, None if self.simulated else Consent(self.own))

    @property
    def _plan_digest(self) -> str:
        return digest(self.plan.identity())

    def _keyring(self) -> Keyring:
        if self.simulated:
            return Keyring.simulated(self.own.name, [self.own.name, *json.loads(self.request.cohort or "{}")])
        if "keys-dir" not in self.node:
            raise RefusedError("peers", f"a secure sum needs the node config's keys-dir, with node.key and {NAME}")
        return Keyring.provisioned(Path(self.node["keys-dir"]))

    def _participant(self, app: App) -> Participant:
        data = FoldData(app.samples)
        if self.patients is not None:
            data = replace(data, patients=cache(partial(by_patient, app, self.patients)))
        # Copied before they train, since a module that holds on to its activations cannot be copied afterwards.
        closes = self.request.round > self.plan.rounds
        unspent = copy.deepcopy({"private": app.given.private, "proxy": app.given.proxy}) if closes else {}
        setup = SiteSetup(
            new_private=lambda _: app.private_learner(self.home / "state/frozen.safetensors"),
            new_proxy=app.new_proxy,
            folds=[data],
            publish=partial(self._publish, app, unspent),
            label_loss=app.label_loss if app.given.loss else None,
            own_metrics=app.own_metrics if app.given.metrics else None,
            discreet=not self.simulated,
        )
        shapes = [(key, tuple(value.shape)) for key, value in app.given.private.state_dict().items()]
        stamp = {
            "experiment": self.request.experiment,
            "site": self.own.name,
            "private model": digest(shapes),
            "training samples": len(app.samples["train"]),
            "held-out rows": digest(app.held),
        }
        return Participant(self.own.name, app.plan, setup, Store(self.home / "state", stamp | self.plan.identity()))

    def _publish(self, app: App, unspent: dict[str, nn.Module], outcome: Outcome) -> None:
        if self.plan.privacy.epsilon:
            outcome.metrics["epsilon"] = self._protected.releases.epsilon() if self._protected else 0.0
        for arm, prefix in (("final", OWN), ("alone", f"{OWN}local-")):
            if app.given.metrics and (test := outcome.test) and arm in test.outputs:
                found = app.own_metrics(torch.from_numpy(test.outputs[arm]), torch.from_numpy(test.labels.targets))
                outcome.metrics.update({prefix + name: value for name, value in found.items()})
        test, validation = (split and _plainly_labelled(split) for split in (outcome.test, outcome.validation))
        test = test and replace(test, ids=app.samples["test"].ids(len(test)))
        outcome = replace(outcome, predictor=app.whole(outcome.predictor), test=test, validation=validation)
        if not find_spec("sklearn"):
            log.warning("this site gets its model, but no card or report.html: they need scikit-learn and matplotlib")
            export(self.home / "model", self.own.name, app.plan, outcome.predictor, Origin())
        else:
            from fedekd_app.federation.publication import publish

            with if_drawable(self.home, log.warning):
                publish(self.home, self.own.name, app.plan, outcome, len(app.samples["train"]))
        # The run is complete only if `load_model` can open it with the app's own modules.
        Exported.open(self.home / "model").heads(unspent)
        log.info("%s's final model is in %s, for `load_model`", self.own.name, self.home / "model")
        if (report := self.home / "report.html").exists():
            log.info("%s's own report is %s", self.own.name, report)


def _plainly_labelled(split: Scored) -> Scored:
    """With targets of the shape and type that a site's own files give, whichever the user's loader chose."""
    return replace(split, labels=replace(split.labels, targets=split.labels.task.as_read(split.labels.targets)))
