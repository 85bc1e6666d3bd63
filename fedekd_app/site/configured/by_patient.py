"""The rows that a proxy learns from under ε: all validation rows, and the training rows whose weight is not 0."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fedekd_app.config.holdings import Holdings
from fedekd_app.config.site import Site
from fedekd_app.data.pool import Pool
from fedekd_app.data.site_data import SiteData
from fedekd_app.errors import SettingsError
from fedekd_app.training.images import to_inputs
from fedekd_app.training.patient_sums import Patients


def check_named(site: Site, pool: Pool) -> None:
    """A guess at who the patients are depends on every row, so one patient could change it for all."""
    if site.patient is None and not site.patient_pattern and pool.patients_from != "DICOM's PatientID":
        raise SettingsError(
            "privacy.epsilon protects patients, so site.toml must say who they are: set patient to their column, or "
            "patient-pattern, or patient = false if each has one sample"
        )


def by_patient(data: SiteData, scaled_targets: Callable[[str], Tensor], holdings: Holdings | None = None) -> Patients:
    """`holdings` lack only what the settings say, since whether a column is blank depends on every patient."""
    names = [name for name in ("train", "validation") if name in data.splits]
    parts = [data.splits[name] for name in names]
    summed = np.ones(sum(map(len, parts)), bool)
    if parts[0].weights is not None:
        summed[: len(parts[0])] = parts[0].weights > 0

    def joined(column: str) -> Tensor:
        return torch.from_numpy(np.concatenate([getattr(part, column) for part in parts])[summed])

    # Each split numbers its own patients from 0.
    own = [np.arange(len(part)) if part.patients is None else part.patients for part in parts]
    of_row = torch.from_numpy(np.concatenate([2 * ids + place for place, ids in enumerate(own)])[summed])
    of_row = of_row.unique(return_inverse=True)[1]
    if parts[0].features is not None:
        return Patients(of_row, joined("features").__getitem__, joined("targets"))
    if parts[0].numbers is not None:
        inputs, numbers = joined("array"), joined("numbers")
        inputs[:, : numbers.shape[1]] = numbers
        if holdings:
            inputs[:, holdings.places(set(holdings.columns) - holdings.summed)] = torch.nan
            inputs = inputs[:, holdings.federation_places]
        return Patients(of_row, inputs.__getitem__, joined("targets"))
    rows = joined("rows")

    def images(some: Tensor) -> Tensor:
        return to_inputs(torch.from_numpy(parts[0].array[rows[some].numpy()]))

    return Patients(of_row, images, torch.cat([scaled_targets(name) for name in names])[summed])
