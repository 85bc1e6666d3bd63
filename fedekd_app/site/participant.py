"""A site's part in each exchange."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from fedekd_app.config.settings import Plan
from fedekd_app.distill.tasks import OBJECTIVES
from fedekd_app.errors import DivergedError
from fedekd_app.evaluation.metrics import Labels
from fedekd_app.methods.base import Method, Turn, method_for
from fedekd_app.models.wrappers import Blend, Member
from fedekd_app.seeds import derive
from fedekd_app.site.setup import Outcome, SiteSetup
from fedekd_app.site.store import Store
from fedekd_app.site.twin import Twin
from fedekd_app.tensorfile import Tensors, checksum, group, nest
from fedekd_app.training.engine import Engine
from fedekd_app.training.samples import outputs_on

Metrics = dict[str, float]


@dataclass(frozen=True)
class Participant:
    name: str
    plan: Plan
    setup: SiteSetup
    store: Store

    @property
    def _alone(self) -> bool:
        return method_for(self.plan).shares == "nothing"

    def join(self, accepted: int) -> None:
        """Write the round-0 state, or check the state that an interrupted experiment goes on from."""
        if accepted or self.store.rounds():
            self.store.load(accepted)
            return
        initial = self.setup.new_private(True).state()
        keeps = {"private": method_for(self.plan).keeps_private, "twin": self.plan.twin or self._alone}
        state = nest({role: initial for role, kept in keeps.items() if kept})
        self.store.save(0, state, {"twin": {}, "history": [], "request": ""}, accepted=0)

    def take_turn(self, round: int, accepted: int, received: Tensors, mean_samples: float) -> tuple[Tensors, Metrics]:
        """Train on from round `accepted`'s state, dropping any later work whose reply the server never counted."""
        request = f"{accepted}:{checksum(received)}"
        if earlier := self.store.answered(round, request):
            return group(earlier[0], "reply"), earlier[1]["history"][-1]["metrics"]
        state, note = self.store.load(accepted)
        method, twin = self._restore(round, received, mean_samples, state, note)
        turn = method.turn
        with _timed(turn.metrics, twin=not self._alone):
            if twin:
                twin.advance(turn, lambda model: self._validate(model, turn.private.engine))
        with _timed(turn.metrics):
            method.learn()
            local = twin.curve[-1] if twin else None
            score = local if self._alone else self._validate(Blend(method.predictor()), turn.private.engine)
            turn.metrics |= _defined({"val-score": score, "val-local-score": local})
            reply = method.share() if round <= self.plan.rounds else {}
        if round > self.plan.rounds:
            self._close(method, twin, note["history"])
            state = {}
        else:
            reply = _noise_like(reply, derive(self.plan.seed, self.name, round)) if self.setup.sends_noise else reply
            private = turn.private.state() if method.keeps_private else {}
            state = nest(
                {
                    "private": private,
                    "twin": twin.learner.state() if twin else {},
                    "memory": turn.memory,
                    "reply": reply,
                }
            )
        history = [*note["history"], {"round": round, "metrics": turn.metrics}]
        self.store.save(
            round,
            state,
            {"twin": twin.note() if twin else {}, "history": history, "request": request},
            accepted=accepted,
        )
        return reply, turn.metrics

    def _restore(
        self, round: int, received: Tensors, mean_samples: float, state: Tensors, note: dict[str, Any]
    ) -> tuple[Method, Twin | None]:
        setup, task, method = self.setup, OBJECTIVES[self.plan.task.kind], method_for(self.plan)
        private = setup.new_private(False)
        twin = None
        if self.plan.twin or self._alone:
            twin = Twin(private if self._alone else private.copy(), setup.shared_twin, **note["twin"])
            twin.learner.load(group(state, "twin"))
        if method.keeps_private:
            private.load(group(state, "private"))
        turn = Turn(
            plan=self.plan,
            site=self.name,
            round=round,
            first=not note["history"],
            private=private,
            new_proxy=setup.new_proxy,
            received=received,
            samples={split: samples for split, samples in setup.samples.items() if split != "test"},
            label_loss=setup.label_loss or (lambda outputs, targets: task.loss(outputs, targets).mean()),
            mean_samples=mean_samples,
            memory=group(state, "memory"),
            pooled=setup.pooled,
        )
        return method(turn), twin

    def _evaluate(self, split: str, models: list[nn.Module], engine: Engine) -> tuple[list[np.ndarray], Labels]:
        """Several models' outputs in one pass, since a user's loader may shuffle."""
        frozen = [engine.frozen(model) for model in models]
        outputs, targets = outputs_on(
            self.setup.samples[split], lambda x: torch.stack([model(x) for model in frozen], 1)
        )
        if not outputs.isfinite().all():
            raise DivergedError(f"a model's outputs on the {split} split are not finite")
        centre, scale = self.setup.units
        answers = self.setup.answers.get(split) or Labels(self.plan.task.regression, targets.cpu().numpy())
        return [part.cpu().double().numpy() * scale + centre for part in outputs.unbind(1)], answers

    def _validate(self, model: nn.Module, engine: Engine) -> float | None:
        if "validation" not in self.setup.samples:
            return None
        (outputs,), answers = self._evaluate("validation", [model], engine)
        return answers.score(outputs)

    def _close(self, method: Method, twin: Twin | None, history: list[dict[str, Any]]) -> None:
        """Choose the final predictor, score the test split once, and export."""
        metrics = method.turn.metrics
        with _timed(metrics):
            members = method.finish(twin.learner.model if twin else None)
        if len(members) > 1:
            metrics |= {f"blend-{role}": member.weight for role, member in members.items()}
        tested = self._test(members, method, twin) if "test" in self.setup.samples else {}
        rounds = [
            {"round": entry["round"], **entry["metrics"]}
            for entry in (*history, {"round": method.turn.round, "metrics": metrics})
        ]
        self.setup.publish(Outcome(Blend(members), metrics, rounds, **tested))

    def _test(self, members: dict[str, Member], method: Method, twin: Twin | None) -> dict[str, Any]:
        turn, classes = method.turn, self.plan.task.classes
        models: dict[str, nn.Module] = {
            role: Blend({role: Member(m.model, 1, m.offset)}) for role, m in members.items()
        }
        if twin and not self._alone:
            models["twin"] = twin.learner.model
        outputs = {}
        if twin and twin.test_outputs is not None and not self._alone:
            outputs["twin"] = twin.test_outputs.numpy()
            del models["twin"]
        if self.setup.compares_proxy and method.shares == "proxy":
            models.setdefault("proxy", turn.received_proxy().model)
        results, answers = self._evaluate("test", list(models.values()), turn.private.engine.exact())
        outputs |= dict(zip(models, results, strict=True))
        outputs["final"] = np.sum([member.weight * outputs[role] for role, member in members.items()], axis=0)

        scores = {"final": answers.scores(outputs["final"], classes)}
        turn.metrics |= {"num-test": len(answers.targets), "score": answers.score(outputs["final"])} | _others(
            scores["final"]
        )
        if len(members) > 1:
            turn.metrics["private-score"] = answers.score(outputs["private"])
        if twin:
            local = outputs["twin"] = outputs["private" if self._alone else "twin"]
            twin.lend(torch.from_numpy(local))
            scores["local"] = answers.scores(local, classes)
            turn.metrics |= {"local-score": answers.score(local)} | _others(scores["local"], "local-")
            if interval := answers.interval(outputs["final"], local, derive(self.plan.seed, self.name, "bootstrap")):
                turn.metrics |= {"delta-low": interval[0], "delta-high": interval[1]}
        return {"answers": answers, "outputs": outputs, "scores": scores}


def _defined(metrics: dict[str, float | None]) -> Metrics:
    return {name: value for name, value in metrics.items() if value is not None}


def _others(scores: dict[str, Any], prefix: str = "") -> Metrics:
    return _defined(
        {prefix + name.replace("_", "-"): scores.get(name) for name in ("balanced_accuracy", "auroc", "mae")}
    )


def _noise_like(weights: Tensors, seed: int) -> Tensors:
    generator = torch.Generator().manual_seed(seed)

    def noise(key: str, value: torch.Tensor) -> torch.Tensor:
        drawn = torch.randn(value.shape, generator=generator) * float(value.square().mean().sqrt())
        return drawn.abs() if key.endswith("running_var") else drawn

    return {key: noise(key, value) if value.is_floating_point() else value for key, value in weights.items()}


@contextmanager
def _timed(metrics: Metrics, *, twin: bool = False) -> Iterator[None]:
    clocks = (
        {"twin-seconds": time.perf_counter}
        if twin
        else {"seconds": time.perf_counter, "cpu-seconds": time.process_time}
    )
    started = {name: clock() for name, clock in clocks.items()}
    yield
    for name, clock in clocks.items():
        metrics[name] = metrics.get(name, 0.0) + clock() - started[name]
