"""The stored form of every checkpoint: safetensors with a JSON note, a version and a checksum."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from fedekd_app.errors import DamagedStateError, MissingStateError
from fedekd_app.storage.files import check_version, replacing, unwritable

FORMAT_VERSION = 2

Tensors = dict[str, Tensor]


def save(path: Path, tensors: Mapping[str, Tensor], note: Mapping[str, Any], *, durable: bool = False) -> None:
    # A copy, because safetensors refuses tensors that share memory, as tied weights do.
    packed = {
        key: value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for key, value in tensors.items()
    }
    text = json.dumps(note)
    header = {"format_version": str(FORMAT_VERSION), "note": text, "checksum": checksum(packed, text)}
    try:
        with replacing(path, durable=durable) as scratch:
            save_file(packed, scratch, header)
    except (OSError, SafetensorError) as error:
        raise unwritable(path.parent, error) from error


def load(path: Path) -> tuple[Tensors, dict[str, Any]]:
    if not path.exists():
        raise MissingStateError(f"{path} is missing")
    try:
        with safe_open(path, "pt") as file:
            header = file.metadata()
            check_version(path, int(header["format_version"]), FORMAT_VERSION)
            # Copied out of the mapping: over NFS, a mapped file that is replaced kills its reader.
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118 (not a dict)
        intact = checksum(tensors, header["note"]) == header["checksum"]
    except (SafetensorError, KeyError, TypeError, ValueError, RuntimeError):
        intact = False
    if not intact:
        raise DamagedStateError(f"{path} is damaged")
    return tensors, json.loads(header["note"])


def checksum(tensors: Mapping[str, Tensor], text: str = "") -> str:
    crc = zlib.crc32(text.encode())
    for key in sorted(tensors):
        crc = zlib.crc32(key.encode(), crc)
        crc = zlib.crc32(tensors[key].contiguous().flatten().view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"


def nest(groups: Mapping[str, Mapping[str, Tensor]]) -> Tensors:
    return {f"{group}/{key}": value for group, tensors in groups.items() for key, value in tensors.items()}


def group(tensors: Mapping[str, Tensor], name: str) -> Tensors:
    """The inverse of `nest`, for one group."""
    prefix = f"{name}/"
    return {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}
