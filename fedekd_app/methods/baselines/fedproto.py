"""FedProto (Tan et al., 2022): no weights travel, only each class's mean features, which pull the sites' own."""

from typing import Annotated

import torch
from torch import Tensor
from torch.nn import functional

from fedekd_app.config.plan import TaskTable
from fedekd_app.config.sections import SMALLEST_CELL, NonNegative, Side
from fedekd_app.errors import SettingsError
from fedekd_app.methods.averaging import Payloads, average
from fedekd_app.methods.interface import Candidates, Method, PayloadSpec, SiteRound, State
from fedekd_app.methods.method_config import Key, MethodConfig
from fedekd_app.models.wrappers import Member, recording_features
from fedekd_app.storage.tensorfile import Tensors
from fedekd_app.training.loop import fit
from fedekd_app.training.samples import Batch


class FedProtoConfig(MethodConfig):
    task: Annotated[TaskTable, Key("task")]
    #: The prototypes' pull, λ.
    pull: Annotated[NonNegative, Key("baseline.proto-lambda")] = 1.0
    #: The prototypes' width.
    width: Annotated[Side, Key("baseline.proto-width")] = 128


class FedProtoMethod(Method[FedProtoConfig]):
    Config = FedProtoConfig

    def payload(self) -> PayloadSpec:
        in_words = f"which classes have {SMALLEST_CELL} samples or more, and the private model's mean features for each"
        return PayloadSpec(up="other", down="other", mean="uniform", in_words=in_words)

    def first_broadcast(self, weights: Tensors) -> Tensors:
        classes = self.config.task.outputs
        return {"prototypes": torch.zeros(classes, self.config.width), "known": torch.zeros(classes)}

    def update_like(self, broadcast: Tensors) -> Tensors:
        if "prototypes" not in broadcast:
            raise SettingsError("method: fedproto sends no proxy, so it cannot run under a wrapper of the strategy")
        return {"means": broadcast["prototypes"], "held": broadcast["known"]}

    def client_update(self, state: State, broadcast: Tensors, site: SiteRound) -> tuple[State, Tensors]:
        self._train(state, broadcast, site)
        sums, counts = (torch.zeros_like(like) for like in self.update_like(broadcast).values())
        frozen = state.private.frozen()
        with recording_features(state.private.model) as features:
            for inputs, targets in site.train.in_order():
                features.clear()
                frozen(inputs)
                members = functional.one_hot(targets.flatten().long().cpu(), len(counts)).float()
                sums += members.T @ self._pooled(torch.cat(features)).cpu()
                counts += members.sum(0)
        held = (counts >= SMALLEST_CELL).float()
        return state, {"means": sums * (held / counts.clamp(min=1))[:, None], "held": held}

    def aggregate(self, state: Tensors, payloads: Payloads) -> tuple[Tensors, Tensors]:
        """Each class's plain mean over the sites that hold it. A class that none sent keeps its prototype."""
        mean, sent = average(payloads, "uniform"), payloads.sent
        held = mean["held"][:, None]
        prototypes = torch.where(held > 0, mean["means"] / held, sent["prototypes"])
        return state, {"prototypes": prototypes, "known": sent["known"].maximum(mean["held"].sign())}

    def finalize(self, state: State, broadcast: Tensors, site: SiteRound) -> Candidates:
        self._train(state, broadcast, site)
        return {"private": Member(state.private.model)}

    def _train(self, state: State, broadcast: Tensors, site: SiteRound) -> None:
        """ℓ + λ · the mean squared difference between a sample's features and its class's prototype."""
        prototypes, known = (broadcast[key].to(site.engine.device) for key in ("prototypes", "known"))
        with recording_features(state.private.model) as features:

            def loss(batch: Batch) -> Tensor:
                outputs, classes = state.private(batch.inputs), batch.targets.flatten().long()
                distances = (self._pooled(features.pop()) - prototypes[classes]).square().mean(1)
                return site.label_loss(outputs, batch.targets) + self.config.pull * (known[classes] * distances).mean()

            site.metrics["train-loss"] = fit([state.private], site.train, loss, site.local_epochs())
        site.validate(state.private.model)

    def _pooled(self, features: Tensor) -> Tensor:
        """To one width for every architecture. Where that is a multiple of the model's, the loss is unchanged."""
        return functional.adaptive_avg_pool1d(features, self.config.width)
