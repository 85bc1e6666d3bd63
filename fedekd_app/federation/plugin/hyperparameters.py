"""The training keys that Flower's apps put in a message's config. The server plans by them, and each site checks."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from fedekd_app.config.loading import validate
from fedekd_app.config.sections import Training
from fedekd_app.errors import SettingsError

#: To their names under [train].
_NAMES = {
    **dict.fromkeys(("lr", "learning-rate", "local-lr", "client-lr"), "lr"),
    **dict.fromkeys(("epochs", "local-epochs", "num-epochs", "num-local-epochs"), "epochs"),
    **{name: name for name in ("batch-size", "momentum", "weight-decay")},
}
#: Flower's examples pass 0.1 for SGD, which is a hundred times Adam's usual rate.
_HIGHEST_FOR_ADAM = 0.01
_OTHER_MEANING = "If your handler uses it in another way, give the key another name"


def name_of(key: str) -> str | None:
    return _NAMES.get(key.lower().replace("_", "-"))


def training_in(config: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in config.items():
        if (name := name_of(key)) and found.setdefault(name, value) != value:
            raise SettingsError(f"train_config gives {name} twice, as {found[name]} and as {value}")
    try:
        checked = validate(Training, found).model_dump()
    except SettingsError as error:
        raise SettingsError(f"train_config: {error}") from None
    return {name: checked[name] for name in found}


def check_closing(train_config: Mapping[str, Any], evaluate_config: Mapping[str, Any]) -> None:
    training = training_in(train_config)
    for key, value in evaluate_config.items():
        if (name := name_of(key)) not in (None, "batch-size") and training.get(name or "") != value:
            raise SettingsError(
                f"evaluate_config: the closing exchange trains as the rounds do: put {key} in train_config"
            )


def check_used(
    config: Mapping[str, Any], planned: Training, optimizer: torch.optim.Optimizer | None, batch_size: int | None
) -> None:
    """Whether by the plan or by the app's handler, what the config asks for must be what the site trains with."""
    asked, plan = training_in(config), planned.model_dump()
    if batch_size and asked.get("batch-size", batch_size) != batch_size:
        raise SettingsError(
            f"the server asks for a batch size of {asked['batch-size']}, and the training loader's is {batch_size}: "
            "build the loader from the message's config"
        )
    for name, value in asked.items():
        if optimizer and name in ("lr", "momentum", "weight-decay"):
            if not any(math.isclose(value, own, rel_tol=1e-6) for own in _values(optimizer, name)):
                raise SettingsError(
                    f"train_config has {name} = {value}, which optimizer= does not use: build it from the message's "
                    f"config. {_OTHER_MEANING}"
                )
        elif name != "batch-size" and value != plan[name]:
            way = "" if name == "epochs" else ": build optimizer= from the message's config"
            raise SettingsError(f"this round's config has {name} = {value}, and the run began with {plan[name]}{way}")
    if optimizer:
        return
    if str(config.get("optimizer", planned.optimizer)).lower() != planned.optimizer:
        raise SettingsError(
            f"train_config has optimizer = {config['optimizer']}, and this site would use {planned.optimizer}: "
            "pass optimizer=, or set train.optimizer"
        )
    if planned.optimizer != "sgd" and asked.get("lr", 0) > _HIGHEST_FOR_ADAM:
        raise SettingsError(
            f"train_config has lr = {asked['lr']}, a rate for SGD, and this site would use {planned.optimizer}: "
            'pass your own optimizer=, or give FedeKD settings={"train.optimizer": "sgd"}'
        )


def _values(optimizer: torch.optim.Optimizer, name: str) -> list[float]:
    """A scheduler may already have moved the rate, and keeps the first under another key."""
    keys = ("lr", "initial_lr", "max_lr") if name == "lr" else (name.replace("-", "_"),)
    groups = [
        {"momentum": group.get("betas", [0])[0]} | group for group in (optimizer.defaults, *optimizer.param_groups)
    ]
    return [float(group[key]) for group in groups for key in keys if group.get(key) is not None]
