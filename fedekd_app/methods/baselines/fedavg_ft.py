"""FedAvg, after which each site fine-tunes its own copy."""

from typing import Annotated

from fedekd_app.config.sections import Personalize
from fedekd_app.methods.fedavg import FedAvgConfig, FedAvgMethod
from fedekd_app.methods.method_config import Key


class FineTunedConfig(FedAvgConfig):
    ft_epochs: Annotated[int, Key("baseline.ft-epochs")] = 5
    ft_lr: Annotated[float, Key("baseline.ft-lr")] = 1e-3


class FineTunedFedAvgMethod(FedAvgMethod[FineTunedConfig]):
    Config = FineTunedConfig

    def personalization(self) -> Personalize:
        return Personalize(fine_tune_epochs=self.config.ft_epochs, fine_tune_lr=self.config.ft_lr)
