"""A user's training set by patient, as ε needs it, and what must be refused because it would break the bound."""

import secrets
from collections.abc import Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler

from fedekd_app.errors import DataError, ModelError, SettingsError
from fedekd_app.federation.plugin.app import App
from fedekd_app.training.generators import drawing
from fedekd_app.training.patient_sums import Patients


def check_count(app: App, ids: Sequence[Any]) -> None:
    dataset = app.samples["train"].loader.dataset
    if isinstance(dataset, Sized) and len(ids) != len(dataset):
        raise DataError(f"patients= has {len(ids)} ids for {len(dataset)} training samples")


def check_boundable(app: App, ids: Sequence[Any] | None) -> None:
    """Before any rows are held out."""
    loader, proxy = app.samples["train"].loader, app.given.proxy
    if ids is None:
        raise SettingsError("privacy.epsilon protects patients: pass patients=, with one id for each training sample")
    sampler = loader.batch_sampler.sampler if type(loader.batch_sampler) is BatchSampler else None
    dataset: Any = loader.dataset
    if type(sampler) not in (RandomSampler, SequentialSampler) or len(app.samples["train"]) != len(dataset):
        raise DataError("privacy.epsilon reads the whole training set, which a sampler may not mean: use a Subset")
    check_count(app, ids)
    if mixing := [name for name, layer in proxy.named_modules() if isinstance(layer, _BatchNorm)]:
        raise ModelError(f"privacy.epsilon: the proxy's BatchNorm ({mixing[0]}) mixes patients. Use GroupNorm")
    if not (isinstance(app.inputs, Tensor) and isinstance(proxy(app.inputs[:2]), Tensor)) or app.proxy_ending:
        raise ModelError("privacy.epsilon needs a proxy that takes one tensor and returns its logits as a tensor")


def by_patient(app: App, ids: Sequence[Any]) -> Patients:
    samples = app.samples["train"]
    loader, kept = samples.loader, np.delete(np.arange(len(ids)), app.held)

    def read(rows: list[int], part: int) -> Tensor:
        # Each sample is collated alone, and augmented by a secret seed, so that no patient's part depends on another's.
        with drawing(secrets.randbits(56), samples.generators):
            places = kept[rows].tolist()
            found: list[Any] = [samples.read(loader.collate_fn([loader.dataset[row]]))[part] for row in places]
        return torch.cat(found)

    of_row = torch.from_numpy(np.unique(np.asarray(ids)[kept], return_inverse=True)[1])
    return Patients(of_row, lambda rows: read(rows.tolist(), 0), read([*range(len(kept))], 1))
