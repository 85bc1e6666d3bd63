"""FedProx (Li et al., 2020): FedAvg with the penalty (μ/2) ‖w − θ‖²."""

from typing import Annotated

import torch
from torch import Tensor, nn

from fedekd_app.config.sections import NonNegative
from fedekd_app.methods.drift import laid_out_like
from fedekd_app.methods.fedavg import FedAvgConfig, FedAvgMethod, Penalty
from fedekd_app.methods.interface import SiteRound, State
from fedekd_app.methods.method_config import Key
from fedekd_app.storage.tensorfile import Tensors


def squared_distance(model: nn.Module, anchor: Tensors) -> Tensor:
    parts = [nn.functional.mse_loss(w, anchor[name], reduction="sum") for name, w in model.named_parameters()]
    return torch.stack(parts).sum()


class FedProxConfig(FedAvgConfig):
    #: The weight of the proximal term.
    mu: Annotated[NonNegative, Key("baseline.mu")] = 0.01


class FedProxMethod(FedAvgMethod[FedProxConfig]):
    Config = FedProxConfig

    def penalty(self, state: State, broadcast: Tensors, site: SiteRound) -> Penalty:
        anchor = laid_out_like(state.private.model, broadcast)
        return lambda: self.config.mu / 2 * squared_distance(state.private.model, anchor)
