"""A site whose data and models come from settings, as in `fedekd run` and in deployment."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedekd_app.config.sections import Stress
from fedekd_app.config.settings import Settings, digest
from fedekd_app.config.site import Site
from fedekd_app.data.pool import SPLITS
from fedekd_app.data.scaling import target_scale
from fedekd_app.data.sitedata import SiteData
from fedekd_app.errors import ModelError, SettingsError
from fedekd_app.evaluation.metrics import Labels
from fedekd_app.methods.base import method_for
from fedekd_app.models.build import Architecture
from fedekd_app.seeds import derive
from fedekd_app.site.participant import Participant
from fedekd_app.site.setup import Outcome, SiteSetup
from fedekd_app.site.store import Store
from fedekd_app.training.engine import Engine
from fedekd_app.training.loop import Learner
from fedekd_app.training.samples import ArraySamples, Samples


def shared_architecture(settings: Settings) -> tuple[Architecture, int] | None:
    """The model whose weights travel, and the seed of its initial weights."""
    shares = method_for(settings).shares
    if shares == "model":
        return Architecture(settings.private_model(settings.site_names[0]), settings.code_dir), derive(
            settings.seed, "private"
        )
    return (
        (Architecture(settings.model.proxy, settings.code_dir), derive(settings.seed, "proxy"))
        if shares == "proxy"
        else None
    )


@dataclass
class ConfiguredSite:
    name: str
    experiment: str
    settings: Settings
    own: Site
    #: The site's folder for this experiment.
    home: Path
    cache: Path
    deployed: bool = False
    #: Where a study's cells share their local twins.
    twins: Path | None = None

    @cached_property
    def engine(self) -> Engine:
        return Engine.resolve(self.settings.runtime, images=bool(self.settings.task.image))

    @property
    def private(self) -> Architecture:
        return Architecture(
            self.own.model or self.settings.private_model(self.name), self.own.code_dir or self.settings.code_dir
        )

    @property
    def proxy(self) -> Architecture:
        return Architecture(self.settings.model.proxy, self.settings.code_dir)

    @cached_property
    def data(self) -> SiteData:
        return SiteData.load(self._snapshot(self.home))

    @staticmethod
    def _snapshot(home: Path) -> Path:
        return home / "state" / "data.safetensors"

    def read(self) -> SiteData:
        """Read the site's files, and check that its models suit the task."""
        from fedekd_app.data.prepare import prepare

        shared = shared_architecture(self.settings)
        if shared and method_for(self.settings).shares == "model" and shared[0].name != self.private.name:
            raise ModelError(
                f"{self.settings.method} needs {shared[0].name!r} at every site, not {self.private.name!r}"
            )
        if self.deployed and (self.settings.method == "pooled" or self.settings.stress != Stress()):
            raise SettingsError("pooled and [stress] are for simulation only")
        if self.deployed and self.private.own and not self.own.model:
            raise SettingsError(f"the run suggests the model {self.private.name!r}: to use it, name it in site.toml")
        if shared:
            shared[0].build(self.settings.task)
        self.data = prepare(self.settings, self.name, self.own, self.cache)
        return self.data

    def join(self, accepted: int) -> None:
        self.read()
        self.participant(lambda _: None).join(accepted)
        self.data.save(self._snapshot(self.home))

    def new_private(self, initial: bool) -> Learner:
        model = self.private.build(self.settings.task, derive(self.settings.seed, "private"), pretrained=initial)
        return Learner.fresh(self._place(self.private, model), self.settings.train, self.engine)

    def _place(self, architecture: Architecture, model: torch.nn.Module) -> torch.nn.Module:
        return self.engine.place(model, channels_last=not architecture.own)

    def samples(self, split: str, data: SiteData | None = None) -> ArraySamples:
        data = data or self.data
        part, task = data.splits[split], self.settings.task
        centre, scale = target_scale(task, data.scaling)
        targets = ((part.targets - centre) / scale).astype(np.float32) if task.regression else part.targets
        return ArraySamples(part.array, part.rows, torch.from_numpy(targets), self.engine.device)

    def participant(self, publish: Callable[[Outcome], None]) -> Participant:
        settings, task, splits = self.settings, self.settings.task, self.data.splits
        own = {"site": self.name, "private model": self.private.name, "data checksum": self.data.checksum}
        setup = SiteSetup(
            new_private=self.new_private,
            new_proxy=lambda: self._place(self.proxy, self.proxy.build(task)),
            samples={split: self.samples(split) for split in splits},
            publish=publish,
            units=target_scale(task, self.data.scaling) if task.regression else (0.0, 1.0),
            answers={
                name: Labels(task.regression, part.targets, part.weights, part.patients)
                for name, part in splits.items()
            },
            shared_twin=self.twins and self.twins / f"{self._twin_key(own)}.safetensors",
            pooled=None if self.deployed else self._pooled,
            sends_noise=self.name in settings.stress.noise_proxy,
            compares_proxy=self.twins is None,
        )
        stamp = {"experiment": self.experiment} | own | settings.identity()
        # A simulation skips the wait for the disk: the checksum still catches what a power cut tears.
        return Participant(self.name, settings, setup, Store(self.home / "state", stamp, durable=self.deployed))

    def _twin_key(self, own: dict[str, Any]) -> str:
        decisive = ("seed", "rounds", "task.", "train.", "runtime.", "federation.fraction")
        settings = {key: value for key, value in self.settings.identity().items() if key.startswith(decisive)}
        labelled = own | {"data checksum": self.data.checksum.split("-")[: len(SPLITS)]}
        return digest([labelled, settings, self.engine.precision, self.engine.device.type])

    def _pooled(self) -> tuple[Samples, bool]:
        names = self.settings.site_names
        parts = [self.samples("train", SiteData.load(self._snapshot(self.home.parent / name))) for name in names]
        targets = torch.cat([part.targets for part in parts])
        if self.settings.data.name and self.settings.task.image:
            array, rows = parts[0].array, np.concatenate([part.rows for part in parts])
        else:
            array, rows = np.concatenate([part.array[part.rows] for part in parts]), np.arange(len(targets))
        return ArraySamples(array, rows, targets, self.engine.device), self.name == names[0]
