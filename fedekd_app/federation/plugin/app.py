"""A user's models, loaders and training habits, checked and put in the form that a site works with."""

import copy
import logging
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.util import find_spec
from inspect import signature
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.loss import _Loss
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.utils.data import DataLoader

from fedekd_app import invocation
from fedekd_app.config.catalogue import METHODS
from fedekd_app.config.plan import PluginPlan
from fedekd_app.errors import DataError, ModelError, SettingsError
from fedekd_app.federation.allowlist import MOST_OWN_METRICS, OWN_NAME
from fedekd_app.federation.plugin import linear_proxy
from fedekd_app.federation.plugin.holdout import Dealer, Fit, IndivisibleError, row_by_row
from fedekd_app.invocation import SIGMOID, SOFTMAX, Ending, Inputs
from fedekd_app.methods.registry import method_for
from fedekd_app.models.build import check_outputs
from fedekd_app.models.frozen import copy_without, fingerprint, frozen_in
from fedekd_app.models.wrappers import Blend
from fedekd_app.storage import tensorfile
from fedekd_app.storage.tensorfile import Tensors
from fedekd_app.training.batches import BatchKeys, BatchReader, TargetRule
from fedekd_app.training.engine import Engine
from fedekd_app.training.loaders import LoaderSamples
from fedekd_app.training.loop import Learner
from fedekd_app.training.optimizers import Borrowed, Fused, Interval

Loss = Callable[[Tensor, Tensor], Tensor]
OwnMetrics = Callable[[Tensor, Tensor], Mapping[str, Any]]

log = logging.getLogger("fedekd.site")


@dataclass(frozen=True)
class Given:
    """The arguments of `respond`."""

    private: nn.Module
    proxy: nn.Module
    loaders: Mapping[str, DataLoader[Any]]
    optimizer: torch.optim.Optimizer | None
    schedulers: Mapping[Interval, LRScheduler]
    loss: Loss | None
    metrics: OwnMetrics | None
    batch_keys: BatchKeys | None
    #: By loader: the patient of each sample in its data set.
    patients: Mapping[str, Sequence[Any]]
    #: By column: a value for each sample in the data set that is tested.
    groups: Mapping[str, Sequence[Any]]
    lacks: Collection[int]


class App:
    """Making one tries both models on a batch, to learn the form of their outputs."""

    def __init__(self, given: Given, plan: PluginPlan, broadcast: Tensors) -> None:
        self.given, self.broadcast = given, broadcast
        private, proxy = given.private, given.proxy
        if {*map(id, private.parameters())} & {*map(id, proxy.parameters())}:
            raise ModelError(
                "the private model and the proxy share parameters, so private weights would leave the site"
            )
        device = next(private.parameters(), torch.zeros(0)).device
        self.engine = replace(Engine.resolve(plan.runtime, images=False), device=device)
        arguments = frozenset(name for model in (private, proxy) for name in signature(model.forward).parameters)
        reader = BatchReader(given.batch_keys, arguments)
        #: One batch's.
        self.inputs = _first_inputs(LoaderSamples(given.loaders["train"], "train", device, reader))
        with self.engine.seeded(plan.seed):  # lazy layers draw their weights now
            shared = check_outputs(proxy.to(device), "the proxy", self.inputs, None)
            self.outputs = check_outputs(private, "the private model", self.inputs, shared)
        self.ending, self.proxy_ending = (self._marked(m) if plan.task.has_classes else None for m in (private, proxy))
        self.rule = TargetRule(plan.task, self.outputs)
        samples = {
            split: LoaderSamples(loader, split, device, reader, None if split == "unlabelled" else self.rule)
            for split, loader in given.loaders.items()
        }
        #: The folds of a cross-validation, if any, and last the fit that is exported.
        self.fits = [Fit(samples)]
        #: Why no rows are held out, if some would be needed.
        self._indivisible = ""
        task = plan.task.for_outputs(self.outputs)
        if task.has_classes and not task.classes:
            task = task.model_copy(update={"classes": tuple(map(str, range(self.outputs)))})
        self.plan = plan.model_copy(update={"task": task})
        self.method = method_for(self.plan)
        shares_proxy = self.method.payload().down == "proxy"
        #: The proxy's frozen parameters that the server leaves out.
        self.kept = {key: value for key, value in frozen_in(proxy).items() if shares_proxy and key not in broadcast}

    @property
    def samples(self) -> dict[str, LoaderSamples]:
        """The exported fit's."""
        return self.fits[-1].samples

    def divide(self, dealer: Dealer) -> None:
        """A verdict needs test samples, and choices need others. A second loader is the test, whatever its name."""
        samples, ids, personalize = self.samples, self.given.patients, self.plan.personalize
        own = Fit({split: samples[split] for split in samples if split in ("train", "unlabelled")})
        own.patients.update({"train": np.asarray(ids["train"])} if "train" in ids else {})
        if count := self.plan.cross_validation:
            try:
                folds = dealer.folds(samples["train"], count, validated=self.method.trains_with_validation)
            except IndivisibleError as error:
                raise DataError(f"folds: no rows can be held out of the training loader, since {error}") from None
            self.fits = [own | fold for fold in folds]
            return
        roles = {split: split for split in samples if split in ("validation", "test")}
        try:
            if len(roles) < 2:
                own, roles = own | dealer.hold_out(samples["train"]), dict.fromkeys(roles, "test")
        except IndivisibleError as error:
            self._indivisible = f"no rows can be held out of the training loader, since {error}"
            if "validation" not in samples and personalize.blend is None:
                unblended = personalize.model_copy(update={"blend": False})
                self.plan = self.plan.model_copy(update={"personalize": unblended})
        for split, role in roles.items():
            scored = replace(samples[split], split=role)
            matched = split in ids or (role == "test" and self.given.groups)
            own |= row_by_row(scored, ids.get(split)) if matched else Fit({role: scored})
        self.fits = [own]

    @property
    def batch_size(self) -> int | None:
        """None where the app's own code makes the batches."""
        return getattr(self.samples["train"].loader.batch_sampler, "batch_size", None)

    def _marked(self, model: nn.Module) -> Ending | None:
        ending = invocation.ending_of(model, self.inputs[:2])
        one_of_two = ending is SOFTMAX and self.outputs == 1
        if one_of_two or (not ending and model is self.given.private and isinstance(self.given.loss, nn.BCELoss)):
            ending = SIGMOID
        if ending:
            invocation.mark(model, ending)
        return ending

    def private_learner(self, frozen_file: Path) -> Learner:
        given, training = self.given, self.plan.train
        if any(getattr(one, "last_epoch", 0) > 0 for one in given.schedulers.values()):
            raise SettingsError("the scheduler has stepped already: make it and its optimiser anew for each message")
        optimizer = given.optimizer and Borrowed(given.optimizer, training.clip, given.schedulers)
        apart = self._first_frozen(frozen_file) if self.method.keeps_private else frozenset()
        return Learner(given.private, training, self.engine, optimizer or Fused(given.private, training), apart)

    def _first_frozen(self, file: Path) -> frozenset[str]:
        """The private model's frozen parameters are stored once, since a new model may draw them afresh."""
        if not file.exists():
            tensorfile.save(file, frozen_in(self.given.private), {}, durable=True)
        stored = tensorfile.load(file)[0]
        self.given.private.load_state_dict(stored, strict=False)
        return frozenset(stored)

    def new_proxy(self) -> nn.Module:
        proxy = copy_without(self.given.proxy, self.kept)
        return linear_proxy.as_linear(proxy, proxy.state_dict()) if self.plan.has_vectors else proxy

    def first_broadcast(self) -> Tensors:
        """As far as the site can tell it from its own models: its keys, shapes and types."""
        down = self.method.payload().down
        shared = self.new_proxy() if down == "proxy" else self.given.private if down == "model" else nn.Module()
        return self.method.first_broadcast(dict(shared.state_dict()))

    def whole(self, predictor: Blend) -> Blend:
        """With a proxy whose `state_dict` the user's own module can load."""
        members, keys = dict(predictor.members), [key for key in self.given.proxy.state_dict() if key not in self.kept]
        for role in members.keys() & {"proxy", "linear"} if self.kept or self.plan.has_vectors else ():
            learnt = dict(zip(keys, members[role].model.state_dict().values(), strict=True))
            (proxy := copy.deepcopy(self.given.proxy)).load_state_dict(learnt | self.kept)
            members[role] = replace(members[role], model=proxy)
        return Blend(members)

    def label_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        loss, outputs = self.given.loss, self._as_given(outputs, targets)
        assert loss
        if self._trains_on_soft_labels and not self.rule.is_soft(targets):
            targets = nn.functional.one_hot(targets.flatten().long(), self.outputs).float()
        if isinstance(loss, _Loss) and type(loss).__module__.startswith("torch."):
            if self.rule.task.target_shape and not (targets >= 0).all():
                raise DataError(f"{type(loss).__name__} would learn from masked labels: leave loss= out, or mask in it")
            # A user's loop converts the targets for these; a loss of their own gets them as they are.
            targets = targets.float() if targets.shape == outputs.shape else targets.flatten().long()
        return loss(outputs, targets).mean()

    def own_metrics(self, outputs: Tensor, targets: Tensor) -> dict[str, float]:
        assert self.given.metrics
        found = self.given.metrics(self._as_given(outputs.float(), targets), targets)
        try:
            values = {name: float(value) for name, value in found.items()}
        except (AttributeError, TypeError, ValueError, RuntimeError):
            raise SettingsError("metrics= must return a dict with one number under each name") from None
        if len(values) > MOST_OWN_METRICS or not all(re.fullmatch(OWN_NAME, str(name)) for name in values):
            raise SettingsError(f"metrics= may return {MOST_OWN_METRICS} names that match {OWN_NAME}, not {[*values]}")
        if undefined := [name for name, value in values.items() if not math.isfinite(value)]:
            log.warning("these metrics are not finite, and are left out: %s", ", ".join(undefined))
        return {name: value for name, value in values.items() if name not in undefined}

    def _as_given(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """As the private model gives them. A single one takes the targets' shape, lest they broadcast to a square."""
        outputs = self.ending.apply(outputs) if self.ending else outputs
        return outputs.view_as(targets) if self.outputs == 1 else outputs

    @cached_property
    def _trains_on_soft_labels(self) -> bool:
        return self.rule.is_soft(next(self.samples["train"].in_order())[1])

    def check(self, frozen: str) -> None:
        """At the handshake. `frozen` is the fingerprint of the parameters that the server leaves out."""
        for split, samples in self.fits[0].samples.items():
            check_outputs(
                self.given.private, f"the private model, on the {split} loader,", _first_inputs(samples), self.outputs
            )
        self._tell_splits()
        self._check_goal()
        self._check_linear()
        self._check_shared(frozen)
        self._check_optimizer()

    def _tell_splits(self) -> None:
        if self.plan.cross_validation:
            if aside := [split for split in ("validation", "test") if split in self.given.loaders]:
                log.warning("folds divide the training loader alone, so %s= takes no part", "= or ".join(aside))
        elif held := self.fits[0].rows.get("validation"):
            log.info("%d of the training loader's samples are held out for validation", len(held))
        if "test" in self.samples and "test" not in self.given.loaders:
            log.info("the validation loader serves as the test, and is scored only at the end")
        if self._indivisible and "validation" in self.samples:
            log.warning("%s. Without test=, this site gets no verdict", self._indivisible)
        elif self._indivisible:
            log.warning("%s. Without validation=, the final model is neither blended nor calibrated", self._indivisible)
        if "unlabelled" in self.samples and self.plan.method in METHODS and not self.method.Config.honours("gate.beta"):
            log.warning("%s has no use for unlabelled=", self.plan.method)

    def _check_goal(self) -> None:
        goal, task = self.plan.goal, self.plan.task
        if goal and "validation" not in self.fits[0].samples:
            raise SettingsError("goal: a threshold is chosen on validation data: pass validation=")
        if goal and not find_spec("scipy"):
            raise SettingsError("goal: choosing a threshold needs scipy")
        try:
            task.sought(goal)
        except ValueError as error:
            raise SettingsError(str(error)) from None

    def _check_linear(self) -> None:
        lacks = self.given.lacks
        if self.plan.has_vectors:
            linear_proxy.check_linear(copy_without(self.given.proxy, self.kept), self.proxy_ending, self.inputs, lacks)
        elif lacks:
            raise SettingsError("lacks= needs a proxy that is fitted by consensus, and this run averages it")
        if lacks and self.plan.privacy.secure_sum:
            raise SettingsError("lacks=: under privacy.secure-sum, the others could not tell how few hold an input")

    def _check_shared(self, frozen: str) -> None:
        own, sent = ({key: value.shape for key, value in x.items()} for x in (self.first_broadcast(), self.broadcast))
        if self.method.payload().down != "nothing" and (odd := sorted({key for key, _ in own.items() ^ sent.items()})):
            raise ModelError(f"the server's arrays and this site's model differ in {odd[0]}, and {len(odd) - 1} more")
        if frozen and frozen != fingerprint(self.kept):
            raise ModelError(
                "the proxy's frozen parameters are not the server's: load them from one file, or seed them alike"
            )
        if self.kept and not frozen:
            log.warning("nothing checks that all sites froze the same values: give `start` the proxy itself")
        if self.method.payload().down == "proxy" and frozen_in(self.given.proxy).keys() - self.kept.keys():
            log.warning("the proxy's frozen parameters travel: give `start` the proxy itself, not its arrays")

    def _check_optimizer(self) -> None:
        optimizer, schedulers = self.given.optimizer, self.given.schedulers.values()
        if any(isinstance(one, ReduceLROnPlateau) for one in schedulers):
            raise SettingsError("ReduceLROnPlateau steps on a figure from your own loop: use another scheduler")
        if any(getattr(one, "optimizer", None) is not optimizer or not optimizer for one in schedulers):
            raise SettingsError("pass the scheduler's own optimiser as optimizer=")
        if not optimizer:
            return
        groups = optimizer.param_groups
        if not {id(one) for group in groups for one in group["params"]} <= {*map(id, self.given.private.parameters())}:
            raise ModelError("the optimiser holds parameters that are not the private model's")
        if not self.method.keeps_private:
            self._refuse(f"{self.plan.method} trains its shared model by the train.* settings: leave optimizer= out")
        if not schedulers and any("initial_lr" in group for group in groups):
            self._refuse("the optimiser has a scheduler, which steps only as step_scheduler= or epoch_scheduler=")

    def _refuse(self, text: str) -> None:
        """A run that began with only a warning goes on."""
        if self.plan.plugin_version:
            raise SettingsError(text)
        log.warning(text)


def _first_inputs(samples: LoaderSamples) -> Inputs:
    for inputs, _ in samples.in_order():
        return inputs
    raise DataError(f"the {samples.split} loader gives no batch")
