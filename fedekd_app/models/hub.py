"""A published model's files: from the Hugging Face hub, or from a local copy."""

import importlib
import json
import os
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file

from fedekd_app.errors import ModelError
from fedekd_app.storage.tensorfile import Tensors

WEIGHTS = "model.safetensors"


def library(module: str, wanted_by: str) -> Any:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        return importlib.import_module(module)
    except ImportError:
        raise ModelError(f"{wanted_by!r} needs {module}: install fedekd[encoders]") from None


def local_files(local: Path) -> list[Path]:
    """The weights, and the settings that may lie beside them."""
    weights = local / WEIGHTS if local.is_dir() else local
    return [weights, *(weights.with_name(name) for name in ("config.json", "preprocessor_config.json"))]


def locate(repository: str, file: str, local: Path | None) -> Path:
    if local:
        weights = local_files(local)[0]
        if not (path := weights if file == WEIGHTS else weights.with_name(file)).is_file():
            raise ModelError(f"encoder-weights: {path if local.exists() else local} does not exist")
        return path
    client = library("huggingface_hub", repository)
    try:
        return Path(client.try_to_load_from_cache(repository, file) or client.hf_hub_download(repository, file))
    except Exception as error:  # the client's, and its transport's
        cause = " ".join(str(error.__cause__ or error).split())[:200]
        raise ModelError(
            f"could not fetch {file} of {repository} from the Hugging Face hub ({cause}). Download "
            f"https://huggingface.co/{repository} on another machine, and name that folder in encoder-weights"
        ) from error


def read_weights(repository: str, local: Path | None) -> Tensors:
    path = locate(repository, WEIGHTS, local)
    try:
        return load_file(path)
    except (SafetensorError, OSError) as error:
        raise ModelError(f"{path} is damaged, or is not a safetensors file ({error}): replace it") from None


def read_json(repository: str, file: str, local: Path | None) -> dict[str, Any]:
    path = locate(repository, file, local)
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError, OSError) as error:
        raise ModelError(f"{path} is damaged ({error}): replace it") from None
