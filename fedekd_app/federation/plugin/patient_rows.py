"""A user's samples by patient, as ε and the intervals need them, and what must be refused because it breaks either."""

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
from fedekd_app.federation.plugin.holdout import Fit
from fedekd_app.training.generators import drawing
from fedekd_app.training.patient_sums import Patients


def check_ids(app: App) -> None:
    for split, ids in app.given.patients.items():
        if split not in app.given.loaders.keys() - {"unlabelled"}:
            raise SettingsError(f"patients= has ids for {split!r}, which is none of the labelled loaders passed")
        dataset = app.given.loaders[split].dataset
        if isinstance(dataset, Sized) and len(ids) != len(dataset):
            raise DataError(f"patients= has {len(ids)} ids for {len(dataset)} samples of the {split} loader")


def check_test_ids(app: App) -> None:
    """Counted as so many patients, one patient's test samples would make every interval too narrow."""
    fit, ids = app.fits[0], app.given.patients.get("train")
    if "test" in fit.patients:
        if (count := len(fit.patients["test"])) != len(fit.samples["test"].targets):
            raise DataError(
                f"the {count} test rows do not give one sample each, so patients= cannot be matched with them"
            )
    # Under ε, no refusal may tell whether a patient repeats.
    elif "test" in fit.samples and ids is not None and (app.plan.privacy.epsilon or len(np.unique(ids)) < len(ids)):
        loader = "test" if "test" in app.given.loaders else "validation"
        raise SettingsError(
            f'the intervals need to know whose the test samples are: pass patients={{"train": ..., "{loader}": ...}}'
        )


def check_boundable(app: App) -> None:
    """Before any rows are held out."""
    loader, proxy = app.samples["train"].loader, app.given.proxy
    if "train" not in app.given.patients:
        raise SettingsError("privacy.epsilon protects patients: pass patients=, with one id for each training sample")
    sampler = loader.batch_sampler.sampler if type(loader.batch_sampler) is BatchSampler else None
    dataset: Any = loader.dataset
    if type(sampler) not in (RandomSampler, SequentialSampler) or len(app.samples["train"]) != len(dataset):
        raise DataError("privacy.epsilon reads the whole training set, which a sampler may not mean: use a Subset")
    check_ids(app)
    if mixing := [name for name, layer in proxy.named_modules() if isinstance(layer, _BatchNorm)]:
        raise ModelError(f"privacy.epsilon: the proxy's BatchNorm ({mixing[0]}) mixes patients. Use GroupNorm")
    if not (isinstance(app.inputs, Tensor) and isinstance(proxy(app.inputs[:2]), Tensor)) or app.proxy_ending:
        raise ModelError("privacy.epsilon needs a proxy that takes one tensor and returns its logits as a tensor")


def by_patient(fit: Fit, ids: Sequence[Any]) -> Patients:
    samples = fit.samples["train"]
    loader, kept = samples.loader, np.array(fit.rows.get("train", range(len(ids))))

    def read(rows: list[int], part: int) -> Tensor:
        # Each sample is collated alone, and augmented by a secret seed, so that no patient's part depends on another's.
        with drawing(secrets.randbits(56), samples.generators):
            places = kept[rows].tolist()
            found: list[Any] = [samples.read(loader.collate_fn([loader.dataset[row]]))[part] for row in places]
        return torch.cat(found)

    of_row = torch.from_numpy(np.unique(np.asarray(ids)[kept], return_inverse=True)[1])
    return Patients(of_row, lambda rows: read(rows.tolist(), 0), read([*range(len(kept))], 1))
