"""A site's arms on one split of its data, from their first state to their final predictors."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedekd_app.config.plan import Plan
from fedekd_app.distill.opinion_pool import Trust
from fedekd_app.errors import DivergedError, SettingsError
from fedekd_app.evaluation.metrics import METRICS, Labels
from fedekd_app.methods.interface import Method, SiteRound, State
from fedekd_app.methods.local import LocalMethod
from fedekd_app.methods.method_config import MethodConfig
from fedekd_app.methods.registry import method_for
from fedekd_app.models.build import recipe_of
from fedekd_app.models.wrappers import Member, adjustment_of
from fedekd_app.personalize.evidence import Scorer
from fedekd_app.personalize.personalizer import Choices, Personalized, Personalizer, unseen_outputs
from fedekd_app.personalize.pupil import Pupil, check_teaches
from fedekd_app.site.arms import Arm, Note, SoloArm, Twin
from fedekd_app.site.patience import stalled
from fedekd_app.site.setup import OWN, FoldData, SiteSetup
from fedekd_app.storage.tensorfile import Tensors, group, nest
from fedekd_app.tasks.classes import ClassTask
from fedekd_app.training.engine import Engine
from fedekd_app.training.loop import Learner
from fedekd_app.training.samples import outputs_on
from fedekd_app.training.vectors import Vectors

Metrics = dict[str, float]
_TWINS_METHOD = LocalMethod(MethodConfig())


@dataclass
class Fold:
    """A site that sends nothing has no joined arm, and a method that is the twin's own has no alone arm beside it."""

    name: str
    plan: Plan
    method: Method[Any]
    setup: SiteSetup
    data: FoldData
    #: The joined arm trains this very one, since a plug-in's user may hold it. The others get copies.
    private: Learner
    mean_samples: float = 0.0
    #: By arm and round. A site's folds share it, so that the last, which has no validation rows, can go by the others.
    trusts: dict[tuple[str, int], list[Trust]] = field(default_factory=dict)
    #: Whether this site stays out, and how many of the federation's do so unnamed.
    stays_out: bool = False
    hidden: int = 0
    arms: dict[str, Arm] = field(default_factory=dict)

    def __post_init__(self) -> None:
        shares = self.method.payload().up != "nothing" and not self.stays_out
        is_twin = self.method == _TWINS_METHOD
        stops, early = partial(stalled, self.plan), self.plan.plus.early_stop
        shared = None if self.plan.patience or early else self.data.shared_twin  # when it stops depends on other arms
        whole = self.setup.alone
        private = whole.new_private(True) if whole else self.private
        if self.plan.twin or is_twin:
            self.arms["twin"] = Twin(_TWINS_METHOD, State(private.copy()), stops=stops, shared=shared)
        if (self.plan.twin or not shares) and not is_twin:
            exact = method_for(self.plan.unprotected().model_copy(update={"task": whole.task} if whole else {}))
            state = State(private.copy() if shares else private)
            self.arms["alone"] = SoloArm(exact, state, stops=stops, converges=early, lent=self.data.shared_alone)
        if shares:
            self.arms["joined"] = Arm(self.method, State(self.private))

    @property
    def twin(self) -> Twin | None:
        return arm if isinstance(arm := self.arms.get("twin"), Twin) else None

    @property
    def alone(self) -> Arm | None:
        return self.arms.get("alone") or self.twin

    @property
    def joined(self) -> Arm:
        return self.arms.get("joined") or self.arms.get("alone") or self.arms["twin"]

    @property
    def hides_failure(self) -> bool:
        """Whether work on exact data fails can depend on one patient, so under ε no reply may tell."""
        return bool(self.plan.privacy.epsilon) and self.setup.discreet

    def begin(self, initial: Tensors) -> None:
        """`initial` is the first broadcast of a run without [privacy], from which the alone arm starts."""
        if (
            self._personalizer().needs_validation
            and "validation" not in self.data.samples
            and not self.plan.cross_validation
        ):
            raise SettingsError("these settings choose the final predictor on validation data: pass validation=")
        if self.plan.patience and "validation" not in self.data.samples:
            raise SettingsError("patience: early stopping follows the validation score: pass validation=")
        if recipe_of(self.private.model):
            check_teaches(self.method, self.plan.method)
        for arm in self.arms.values():
            site = self._site_alone(0) if isinstance(arm, SoloArm) else self._site(0)
            arm.state = arm.method.init(arm.state.private, site)
        if isinstance(alone := self.arms.get("alone"), SoloArm):
            alone.broadcast = initial

    def stored(self) -> tuple[Tensors, Note]:
        parts = {role: arm.stored() for role, arm in self.arms.items()}
        return nest({role: part[0] for role, part in parts.items()}), {role: part[1] for role, part in parts.items()}

    def load(self, tensors: Tensors, note: Note) -> None:
        for role in note:
            self.arms[role].load(group(tensors, role), note[role])

    def step(self, round: int, broadcast: Tensors, done: int = 0) -> tuple[Tensors, Metrics]:
        """Take every arm on from round `done` through this one. Returns the weights to send, and the metrics."""
        metrics, payload = Metrics(), broadcast
        if self.plan.plus.early_stop:
            self._before_step(round, broadcast, done, metrics)
        for role, arm in self.arms.items():
            with timed(metrics, "" if arm is self.joined else f"{role}-"):
                if isinstance(arm, SoloArm):
                    own = self._caught_up(role, arm, round)
                else:
                    site = self._site(round)
                    payload, own = arm.step(broadcast, site), site.metrics
            if arm is self.alone:
                scores = (key for key in own if key.startswith(("val-score", f"{OWN}val-")))
                metrics |= {key.replace("val-", "val-local-", 1): own[key] for key in scores}
            if arm is self.joined:
                metrics |= own
        return payload, metrics

    def _before_step(self, round: int, broadcast: Tensors, done: int, metrics: Metrics) -> None:
        """The twin stops with the alone arm's network. The closing makes up the rounds that convergence spared."""
        if isinstance(alone := self.arms.get("alone"), SoloArm) and self.twin:
            with timed(metrics, "" if alone is self.joined else "alone-"):
                alone.catch_up(min(round, self.plan.rounds), self._site_alone)
            self.twin.stop_after(alone.state.last_turn)
        if round > self.plan.rounds and (joined := self.arms.get("joined")):
            with timed(metrics):
                for spared in range(done + 1, round):
                    joined.step_at_home(broadcast, self._site(spared))

    def follow(self, folds: Sequence["Fold"]) -> None:
        """With no validation rows of its own, it trains each network for as long as any of these folds does."""
        for role, arm in self.arms.items():
            turns = [turn for fold in folds if (turn := fold.arms[role].state.last_turn)]
            arm.stop_after(max(turns) if folds and len(turns) == len(folds) else None)

    def _caught_up(self, role: str, arm: SoloArm, round: int) -> Metrics:
        if not self.hides_failure or round > self.plan.rounds:
            return arm.catch_up(round, self._site_alone)
        before = deepcopy(arm.stored())
        try:
            return arm.catch_up(round, self._site_alone)
        except Exception as error:
            logging.getLogger("fedekd.site").warning("the %s arm failed, and tries again next round: %s", role, error)
            arm.load(*before)
            return {}

    def predictors(self, metrics: Metrics, given: Mapping[str, Choices]) -> dict[str, Personalized]:
        """After the closing exchange: the "joined" predictor, and the "alone" one where there is that arm."""
        personalizer = self._personalizer()
        if pupil := personalizer.pupil:
            for arm in self.arms.values():
                with timed(metrics, "" if arm is self.joined else "alone-"):
                    arm.candidates = pupil.in_place(arm.candidates, arm.method)

        def predictor(role: str, arm: Arm) -> Personalized:
            # Seeded, so that a user's shuffling loader shows both arms the validation samples in one order.
            with timed(metrics, "" if arm is self.joined else "alone-"), self.private.engine.seeded(self.plan.seed):
                chosen = personalizer.predictor(arm.candidates, given.get(role))
                return replace(chosen, members=self.with_baseline(chosen.members))

        joined = predictor("joined", self.joined)
        if self.alone is None or self.alone is self.joined:
            return {"joined": joined} | ({"alone": joined} if self.alone else {})
        alone = predictor("alone", self.alone)
        if personalizer.settings.fall_back and (
            joined.choices.fell_back if given else personalizer.prefers(alone, joined)
        ):
            joined = Personalized(alone.members, replace(joined.choices, fell_back=True))
        return {"joined": joined, "alone": alone}

    def with_baseline(self, members: Mapping[str, Member]) -> dict[str, Member]:
        """Where the task has one, it is fitted to this predictor on the training and validation samples."""
        if not self.plan.task.has_baseline:
            return dict(members)
        train, validation, engine = self.data.samples["train"], self.data.samples.get("validation"), self.private.engine
        # Trees fit their own rows too well to set a level by, so a member's held-out outputs serve where it has them.
        on_train = {
            role: one if one.held_out is None else replace(one, held_out=one.held_out[: len(train)])
            for role, one in members.items()
        }
        found = [unseen_outputs(train, engine, [on_train])]
        found += [unseen_outputs(validation, engine, [members])] if validation else []
        outputs, targets = (torch.cat(parts).double().numpy() for parts in zip(*found, strict=True))
        baseline = self.plan.task.baseline(outputs[:, 0], targets)
        return {role: replace(member, adjustment=baseline) for role, member in members.items()}

    def evaluate(self, split: str, models: list[nn.Module], engine: Engine) -> tuple[list[np.ndarray], Labels]:
        """Several models' outputs in one pass, since a user's loader may shuffle."""
        frozen = [engine.frozen(model) for model in models]
        outputs, targets = outputs_on(
            self.data.samples[split], lambda x: torch.stack([model(x) for model in frozen], 1)
        )
        if not outputs.isfinite().all():
            raise DivergedError(f"a model's outputs on the {split} split are not finite")
        centre, scale = self.data.units
        labels = self.data.labels.get(split) or Labels(self.plan.task, targets.cpu().numpy())
        return [part.cpu().double().numpy() * scale + centre for part in outputs.unbind(1)], labels

    def _score(self, metrics: Metrics, model: nn.Module) -> float | None:
        if "validation" not in self.data.samples:
            return None
        (outputs,), labels = self.evaluate("validation", [model], self.private.engine)
        if self.setup.own_metrics:
            found = self.setup.own_metrics(torch.from_numpy(outputs), torch.from_numpy(labels.targets))
            metrics |= {f"{OWN}val-{name}": value for name, value in found.items()}
        if (metric := METRICS[self.plan.task.metric]).with_baseline:
            outputs = outputs + np.array(adjustment_of(self.with_baseline({"only": Member(model)})))
        return metric.of(labels, outputs)

    @cached_property
    def _label_loss(self) -> Callable[[Tensor, Tensor], Tensor]:
        """Under a goal, rare classes count as much as common ones."""
        task = self.plan.task
        if not (self.plan.goal and isinstance(task, ClassTask)):
            return lambda outputs, targets: task.loss(outputs, targets).mean()
        labels, device = self.data.samples["train"].targets, self.private.engine.device
        prior = cache(lambda outputs: task.prior(labels, outputs).to(device))
        return lambda outputs, targets: task.balanced_loss(prior(outputs.shape[1]), outputs, targets)

    def _site(self, round: int, arm: str = "joined") -> SiteRound:
        task, samples, twin = self.plan.task, self.data.samples, self.twin
        metrics = Metrics()
        return SiteRound(
            name=self.name,
            round=round,
            rounds=self.plan.rounds,
            seed=self.plan.seed,
            task=task,
            training=self.plan.train,
            engine=self.private.engine,
            samples={split: part for split, part in samples.items() if split != "test"},
            label_loss=self.setup.label_loss or self._label_loss,
            new_proxy=self.setup.new_proxy,
            score=partial(self._score, metrics),
            trusts=self.trusts.setdefault((arm, round), []),
            metrics=metrics,
            # Every site's fold is the same part of its data. In fractions, a lone site gets exactly its own size.
            mean_samples=float(Fraction(self.mean_samples) * len(samples["train"]) / self.setup.size),
            pooled=self.data.pooled,
            vectors=self._vectors,
            new_linear=self.setup.new_linear,
            patients=self.data.patients,
            pooled_vectors=self.data.pooled_vectors,
            exposed=self.setup.exposed,
            twin=twin.state.private.model if twin and twin.candidates and twin is not self.joined else None,
        )

    def _vectors(self) -> Vectors:
        vectors = self.data.vectors()
        return replace(vectors, holdings=replace(vectors.holdings, hidden=self.hidden)) if self.hidden else vectors

    def _site_alone(self, round: int) -> SiteRound:
        site = replace(self._site(round, "alone"), vectors=self.data.vectors)
        if not (whole := self.setup.alone):
            return site
        return replace(site, task=whole.task, new_proxy=whole.new_proxy, vectors=lambda: site.vectors().alone())

    def _personalizer(self) -> Personalizer:
        asked = {key: value for key, value in self.plan.personalize if value is not None}
        site = self._site(self.plan.rounds + 1)
        scorer = Scorer(site.task, METRICS[self.plan.task.metric], site.train, self.data.units)
        settings, finds_rare = self.method.personalization(), not (self.plan.goal or self.plan.is_benchmark)
        curves = self.plan.plus.solver == "newton"
        pupil = Pupil(site, recipe, self.data.own_features) if (recipe := recipe_of(self.private.model)) else None
        return Personalizer(
            settings.model_copy(update=asked), scorer, site, self.setup.new_linear, finds_rare, curves, pupil
        )


@contextmanager
def timed(metrics: Metrics, prefix: str = "") -> Iterator[None]:
    clocks = {f"{prefix}seconds": time.perf_counter} | ({} if prefix else {"cpu-seconds": time.process_time})
    started = {name: clock() for name, clock in clocks.items()}
    yield
    for name, clock in clocks.items():
        metrics[name] = metrics.get(name, 0.0) + clock() - started[name]
