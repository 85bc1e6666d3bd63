"""A site's stored data as the tensors that training takes."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch

from fedekd_app.config.holdings import Holdings
from fedekd_app.config.settings import Settings
from fedekd_app.data.scaling import target_scale
from fedekd_app.data.site_data import SiteData
from fedekd_app.data.splits.cross_validation import inner_folds
from fedekd_app.seeds import derive
from fedekd_app.training.linear import FOLDS
from fedekd_app.training.samples import ArraySamples
from fedekd_app.training.vectors import Vectors


@dataclass(frozen=True)
class Feed:
    settings: Settings
    device: torch.device
    #: Whether every model starts from an encoder's features, so that none needs the images.
    features_only: bool

    def samples(self, data: SiteData, split: str) -> ArraySamples:
        part, task = data.splits[split], self.settings.task
        centre, scale = target_scale(task, data.scaling)
        targets = ((part.targets - centre) / scale).astype(np.float32) if task.scaled else part.targets
        labels = torch.from_numpy(targets)
        if part.features is None:
            return ArraySamples(part.array, part.rows, labels, self.device)
        if self.features_only:
            return ArraySamples(part.features, np.arange(len(part)), labels, self.device)
        return ArraySamples(part.array, part.rows, labels, self.device, torch.from_numpy(part.features))

    def vectors(self, data: SiteData, site: str) -> Vectors:
        task = self.settings.task.with_columns(data.own)
        names = [name for name in ("train", "validation") if name in data.splits]
        parts = [data.splits[name] for name in names]
        inputs = np.concatenate([part.array if part.features is None else part.features for part in parts])
        rng = np.random.default_rng(derive(self.settings.seed, site, "inner folds"))
        return Vectors(
            torch.from_numpy(inputs),
            torch.cat([self.samples(data, name).targets for name in names]),
            torch.from_numpy(
                inner_folds(
                    replace(parts[0], targets=task.coarsened(parts[0].targets)),
                    data.splits.get("validation"),
                    FOLDS,
                    rng,
                )
            ),
            torch.tensor([data.scaling[name] for name in task.numeric], dtype=torch.float64).reshape(-1, 2),
            target_scale(task, data.scaling)[1],
            tuple(len(categories) + 1 for categories in task.categorical.values()),
            self.holdings(data),
        )

    def holdings(self, data: SiteData) -> Holdings:
        inputs, peers = self.settings.task.with_columns(data.own).inputs, tuple(self.settings.peers.values())
        return Holdings(inputs, frozenset(data.own), frozenset(data.unused), peers)

    def pooled(self, sites: Iterable[SiteData], here: SiteData) -> ArraySamples:
        """As rows of the site that is `here`, though with only the federation's columns."""
        parts = [self.samples(self._as_at(data, here), "train") for data in sites]
        targets = torch.cat([part.targets for part in parts])
        if len({getattr(part.array, "filename", None) or id(part.array) for part in parts}) == 1:  # all read one file
            array, rows = parts[0].array, np.concatenate([part.rows for part in parts])
        else:
            array, rows = np.concatenate([part.array[part.rows] for part in parts]), np.arange(len(targets))
        features = [part.features for part in parts if part.features is not None]
        return ArraySamples(array, rows, targets, self.device, torch.cat(features) if features else None)

    def _as_at(self, data: SiteData, here: SiteData) -> SiteData:
        if not (data.own or here.own):
            return data
        train, ours = data.splits["train"], self.holdings(here)
        rows = np.zeros((len(train), len(ours.inputs)), np.float32)
        rows[:, ours.federation_places] = train.array[:, self.holdings(data).federation_places]
        return replace(data, splits={"train": replace(train, array=rows)})
