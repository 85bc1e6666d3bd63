"""The rows that a site's portrait is drawn from. No test row is among them, unless folds make every row one."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch.nn import functional

from fedekd_app.config.settings import Settings
from fedekd_app.data.pool import SPLITS, TEST
from fedekd_app.data.site_data import Split
from fedekd_app.methods.screening.ballot import FEATURES, SIDE, Portrait
from fedekd_app.methods.statistics.cohort import Cohort

_MOST_ROWS, _MOST_IMAGES = 20_000, 2_000


def _one_each(patients: np.ndarray, most: int) -> np.ndarray:
    """At random, since a patient's first row is often unlike the later ones."""
    order = np.random.default_rng(0).permutation(len(patients))
    return np.sort(order[np.sort(np.unique(patients[order], return_index=True)[1])[:most]])


def portrait_of_table(settings: Settings, cohort: Cohort) -> Portrait:
    cohort = cohort.keep(cohort.splits < TEST)
    return Portrait(settings.task, cohort.keep(torch.from_numpy(_one_each(cohort.patients.numpy(), _MOST_ROWS))))


def portrait_of_images(settings: Settings, by_name: Mapping[str, Split], name: str, smallest_cell: int) -> Portrait:
    splits = [by_name[split] for split in SPLITS[:TEST] if split in by_name]
    thumbnails, features, targets, most = [], [], [], _MOST_IMAGES / sum(map(len, splits))
    for split in splits:  # no patient is in two
        patients = np.arange(len(split)) if split.patients is None else split.patients
        rows = _one_each(patients, int(np.ceil(most * len(split))))
        for some in np.array_split(rows, 1 + len(rows) * split.array[0].size // 4_000_000):
            images = torch.from_numpy(split.array[split.rows[some]]).float().mean(3) / 255
            thumbnails.append(functional.adaptive_avg_pool2d(images[:, None], SIDE).flatten(1))
        targets.append(torch.from_numpy(split.targets[rows]))
        if split.features is not None:
            features.append(functional.adaptive_avg_pool1d(torch.from_numpy(split.features[rows]), FEATURES))
    inputs = torch.cat(features or thumbnails).double()
    each = torch.arange(len(inputs))
    cohort = Cohort(name, inputs, inputs.shape[1], torch.cat(targets), 0 * each, each, smallest_cell=smallest_cell)
    return Portrait(settings.task, replace(cohort, exposed=settings.exposes_updates), torch.cat(thumbnails))
