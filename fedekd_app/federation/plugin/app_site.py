"""A site whose data and models come from a user's own app."""

import copy
import secrets
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from typing import cast

import numpy as np
import torch
from flwr.app import Message, MessageType
from torch import nn

from fedekd_app.config.identity import digest
from fedekd_app.config.plan import PluginPlan
from fedekd_app.config.policy import Policy, broken
from fedekd_app.errors import SettingsError
from fedekd_app.evaluation.metrics import Labels
from fedekd_app.evaluation.scored import Scored
from fedekd_app.evaluation.suppression import FEWEST_SHOWN
from fedekd_app.federation.allowlist import CONFIG
from fedekd_app.federation.client.egress import Reply, log
from fedekd_app.federation.plugin.app import App, Given
from fedekd_app.federation.plugin.group_columns import check_groups, levels_in_test
from fedekd_app.federation.plugin.holdout import Dealer, Fit
from fedekd_app.federation.plugin.hyperparameters import check_used
from fedekd_app.federation.plugin.linear_proxy import vectors_of
from fedekd_app.federation.plugin.patient_rows import by_patient, check_boundable, check_ids, check_test_ids
from fedekd_app.federation.wire import Request
from fedekd_app.inference.export import Exported, Origin, export
from fedekd_app.privacy.release import Releases
from fedekd_app.reporting.pages import if_drawable
from fedekd_app.seeds import derive
from fedekd_app.site.fold_packs import pack
from fedekd_app.site.outcome import Outcome
from fedekd_app.site.participant import Participant
from fedekd_app.site.setup import OWN, FoldData, SiteSetup
from fedekd_app.site.store import Store
from fedekd_app.storage.records import Tree
from fedekd_app.storage.tensorfile import Tensors


@dataclass
class AppSite:
    name: str
    home: Path
    plan: PluginPlan
    given: Given
    message: Message
    request: Request
    #: None in a simulation.
    policy: Policy | None
    smallest_cell: int
    #: How many nodes there will be, where that is sure.
    nodes: int = 0
    #: The user's modules, copied before they train: one that holds on to its activations cannot be copied afterwards.
    _unspent: dict[str, nn.Module] = field(default_factory=dict)

    @cached_property
    def app(self) -> App:
        plan, given, message = self.plan, self.given, self.message
        app = App(given, plan, self.request.weights(message))
        if plan.privacy.epsilon and app.method.payload().up != "nothing":
            check_boundable(app)
        if plan.plugin_version:
            # The closing exchange's batch size may be meant for the test loader.
            closes = message.metadata.message_type.partition(".")[0] == MessageType.EVALUATE
            config = message.content.config_records[CONFIG]
            check_used(config, plan.train, given.optimizer, None if closes else app.batch_size)
            check_ids(app)
            app.divide(self._dealer())
        return app

    def _dealer(self) -> Dealer:
        noised = bool(self.plan.privacy.epsilon)
        # Ids may be row numbers, which one more patient shifts. Secret lots are alike whatever the ids are.
        seed = secrets.randbits(128) if noised and self.policy else derive(self.plan.seed, self.name, "validation")
        return Dealer(self.home / "state/held-out.safetensors", seed, self.given.patients.get("train"), noised)

    def check_patients(self) -> None:
        if self.policy and (fewest := self.policy.min_patients):
            ids, samples = self.app.fits[0].patients, self.app.fits[0].samples
            splits = samples.keys() - {"unlabelled"}
            count = sum(len(np.unique(ids[split])) if split in ids else len(samples[split]) for split in splits)
            if count < fewest:
                raise broken("min-patients", f"this site has {count} for this task")

    def first_broadcast(self) -> Tensors:
        return pack([self.app.first_broadcast()] * len(self.app.fits))

    def join(self, accepted: int, initial: Tensors, encoder: str) -> Reply:
        app = self.app
        app.check(encoder)
        if self.plan.plugin_version:
            check_test_ids(app)
        check_groups(app)
        self.check_patients()
        if self.plan.goal and not find_spec("sklearn"):
            raise SettingsError("goal: a threshold needs scikit-learn, which this site lacks")
        # Under ε, weights that the server chose could make the alone arm fail on one patient alone.
        self.participant(self.publish).join(accepted, app.first_broadcast() if self.plan.privacy.epsilon else initial)
        figures = {
            "num-examples": len(app.samples["train"]),
            "num-validation": len(app.fits[0].samples.get("validation", ())),
            "num-nodes": self.nodes,
            **({"batch-size": app.batch_size} if app.batch_size else {}),
        }
        words = {"optimizer": "own" if self.given.optimizer and app.method.keeps_private else "planned"}
        return Reply({**figures}, words=words, encoder=encoder)

    def releases(self) -> Releases:
        purpose = f"{self.request.experiment} {digest(self.plan.identity())}"
        return Releases(self.home / "state/release.safetensors", self.name, purpose, self.plan, self.policy or Policy())

    def participant(self, publish: Callable[[Outcome], None]) -> Participant:
        app, given = self.app, self.given
        if self.request.round > self.plan.rounds:
            self._unspent = copy.deepcopy({"private": given.private, "proxy": given.proxy})
        setup = SiteSetup(
            new_private=lambda _: app.private_learner(self.home / "state/frozen.safetensors"),
            new_proxy=app.new_proxy,
            new_linear=app.new_proxy,
            folds=[self._fold(fit) for fit in app.fits],
            publish=publish,
            label_loss=app.label_loss if given.loss else None,
            own_metrics=app.own_metrics if given.metrics else None,
            groups=partial(levels_in_test, app),
            smallest_group=max(FEWEST_SHOWN, self.smallest_cell),
            discreet=bool(self.policy),
            exposed=bool(self.policy) and not self.plan.privacy.secure_sum,
        )
        stamp: Tree = {
            "experiment": self.request.experiment,
            "site": self.name,
            "private model": digest([(key, tuple(value.shape)) for key, value in given.private.state_dict().items()]),
            "training samples": len(app.samples["train"]),
            "held-out rows": digest(app.fits[0].rows.get("validation", [])),
            **({"lacks": sorted(given.lacks)} if self.plan.has_vectors else {}),
        }
        return Participant(self.name, app.plan, setup, Store(self.home / "state", stamp | self.plan.identity()))

    def _fold(self, fit: Fit) -> FoldData:
        app, seed = self.app, derive(self.plan.seed, self.name, "inner folds")
        data = FoldData(fit.samples, labels=_LabelsOf(fit, app))
        if self.plan.has_vectors:
            vectors = partial(
                vectors_of, fit, cast(nn.Sequential, app.new_proxy()), app.plan.task, self.given.lacks, seed
            )
            data = replace(data, vectors=cache(vectors))
        ids = self.given.patients.get("train")
        return data if ids is None else replace(data, patients=cache(partial(by_patient, fit, ids)))

    def publish(self, outcome: Outcome) -> None:
        app, model = self.app, self.home / "model"
        for arm, prefix in (("final", OWN), ("alone", f"{OWN}local-")):
            if self.given.metrics and (test := outcome.test) and arm in test.outputs:
                found = app.own_metrics(torch.from_numpy(test.outputs[arm]), torch.from_numpy(test.labels.targets))
                outcome.metrics.update({prefix + name: value for name, value in found.items()})
        test, validation = (split and _plainly_labelled(split) for split in (outcome.test, outcome.validation))
        test = test and self._named(test)
        outcome = replace(outcome, predictor=app.whole(outcome.predictor), test=test, validation=validation)
        if not find_spec("sklearn"):
            log.warning("this site gets its model, but no card or report.html: they need scikit-learn and matplotlib")
            export(model, self.name, app.plan, outcome.predictor, Origin())
        else:
            from fedekd_app.federation.publication import publish

            with if_drawable(self.home, log.warning):
                publish(self.home, self.name, app.plan, outcome, len(app.samples["train"]))
        # The run is complete only if `load_model` can open it with the app's own modules.
        Exported.open(model).heads(self._unspent)
        log.info("%s's final model is in %s, for `load_model`", self.name, model)
        if (report := self.home / "report.html").exists():
            log.info("%s's own report is %s", self.name, report)

    def _named(self, test: Scored) -> Scored:
        """With each sample's place in its data set, and its patient."""
        fits = [fit for fit in self.app.fits if "test" in fit.samples]
        rows = [str(row) for fit in fits for row in fit.rows.get("test", ())]
        patients = [str(id) for fit in fits for id in fit.patients.get("test", ())]
        ids = rows if len(rows) == len(test) else fits[0].samples["test"].ids(len(test))
        return replace(test, ids=ids, patient_ids=patients or None)


@dataclass(frozen=True)
class _LabelsOf(Mapping[str, Labels]):
    """Each is read only when it is asked for, since that takes a pass over a user's loader."""

    fit: Fit
    app: App

    def __getitem__(self, split: str) -> Labels:
        targets, ids = self.fit.samples[split].targets.cpu().numpy(), self.fit.patients.get(split)
        # A loader may cut several patches from each row.
        patients = np.unique(ids, return_inverse=True)[1] if ids is not None and len(ids) == len(targets) else None
        return Labels(self.app.plan.task, targets, patients=patients)

    def __iter__(self) -> Iterator[str]:
        return iter(self.fit.samples)

    def __len__(self) -> int:
        return len(self.fit.samples)


def _plainly_labelled(split: Scored) -> Scored:
    """With targets of the shape and type that a site's own files give, whichever the user's loader chose."""
    return replace(split, labels=replace(split.labels, targets=split.labels.task.as_read(split.labels.targets)))
