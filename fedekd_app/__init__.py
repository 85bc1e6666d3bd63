"""FedeKD: energy-gated federated distillation on Flower.

The names in `__all__`, and those in `fedekd_app.distill`, are the public Python interface.
They load on first use, so that the command line starts without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedekd_app.api.model_use import evaluate, threshold
    from fedekd_app.api.outcomes import RunResult
    from fedekd_app.api.rehearsal import run
    from fedekd_app.errors import FedeKDError
    from fedekd_app.federation.plugin.client import respond
    from fedekd_app.federation.plugin.onnx_export import export_onnx
    from fedekd_app.federation.plugin.strategy import FedeKD
    from fedekd_app.inference.loaded_model import load_model
    from fedekd_app.inference.prediction import predict

__version__ = "0.3.0"
__all__ = [
    "FedeKD",
    "FedeKDError",
    "RunResult",
    "evaluate",
    "export_onnx",
    "load_model",
    "predict",
    "respond",
    "run",
    "threshold",
]

_HOMES = {
    "FedeKD": "federation.plugin.strategy",
    "FedeKDError": "errors",
    "RunResult": "api.outcomes",
    "evaluate": "api.model_use",
    "export_onnx": "federation.plugin.onnx_export",
    "load_model": "inference.loaded_model",
    "predict": "inference.prediction",
    "respond": "federation.plugin.client",
    "run": "api.rehearsal",
    "threshold": "api.model_use",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
