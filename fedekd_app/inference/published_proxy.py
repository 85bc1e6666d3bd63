"""Reading the proxy that a finished run published."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file

from fedekd_app.errors import DamagedStateError, MissingStateError
from fedekd_app.storage.files import check_version, tensor_metadata
from fedekd_app.storage.tensorfile import Tensors

_FORMAT_VERSION = 1


def read_proxy(path: Path) -> Tensors:
    if not path.exists():
        raise MissingStateError(f"{path} is missing: that run has not finished, or its method shares nothing")
    try:
        check_version(path, int(tensor_metadata(path)["format_version"]), _FORMAT_VERSION)
        return {key: value.clone() for key, value in load_file(path).items()}
    except (SafetensorError, KeyError, ValueError):
        raise DamagedStateError(f"{path} is damaged, or is not a proxy that FedeKD wrote") from None


def settings_in(path: Path) -> dict[str, Any] | None:
    """The run's settings, as published. Release 0.2 and the plug-in store none."""
    try:
        return dict(json.loads(text)) if (text := tensor_metadata(path).get("settings")) else None
    except (ValueError, TypeError):
        raise DamagedStateError(f"{path} is damaged") from None


def is_agreed_linear(proxy: Tensors) -> bool:
    """As a consensus publishes it, and a linear proxy under ε."""
    return proxy.keys() - {"knots", "curves"} == {"1.weight", "1.bias", "centre", "scale"}
