"""A site whose data and models come from settings, as in `fedekd run` and in deployment."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedekd_app.config.sections import Stress
from fedekd_app.config.settings import Settings, digest
from fedekd_app.config.site import Site
from fedekd_app.data.folds import every_test_row, into_folds
from fedekd_app.data.pool import SPLITS
from fedekd_app.data.scaling import target_scale
from fedekd_app.data.sitedata import SiteData, Split
from fedekd_app.errors import ModelError, SettingsError
from fedekd_app.evaluation.metrics import Labels
from fedekd_app.methods.registry import ignored_settings, method_for
from fedekd_app.models.build import Architecture
from fedekd_app.seeds import derive
from fedekd_app.site.participant import Participant
from fedekd_app.site.setup import FoldData, Outcome, SiteSetup
from fedekd_app.site.store import Store
from fedekd_app.tensorfile import Tensors
from fedekd_app.training.engine import Engine
from fedekd_app.training.loop import Learner
from fedekd_app.training.samples import ArraySamples, Samples


def shared_architecture(settings: Settings) -> tuple[Architecture, int] | None:
    """The model whose weights travel, and the seed of its initial weights. Refuses what the payload rules out."""
    payload = method_for(settings).payload()
    if payload.pools_data and settings.federation.fraction < 1:
        raise SettingsError(f"federation.fraction: {settings.method} trains on every site's data in every round")
    if payload.down == "model":
        private = sorted({settings.private_model(name) for name in settings.site_names})
        if len(private) > 1:
            raise SettingsError(f"method: {settings.method} needs one architecture at every site, not {private}")
        return Architecture(private[0], settings.code_dir), derive(settings.seed, "private")
    proxy = Architecture(settings.model.proxy, settings.code_dir), derive(settings.seed, "proxy")
    return proxy if payload.down == "proxy" else None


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
    #: Where a study's cells share their twins.
    twins: Path | None = None
    #: What "auto" came to when the experiment began, perhaps on another machine.
    precision: str | None = None

    @cached_property
    def engine(self) -> Engine:
        runtime = self.settings.runtime.model_copy(update={"precision": self.precision} if self.precision else {})
        return Engine.resolve(runtime, images=bool(self.settings.task.image))

    @property
    def private(self) -> Architecture:
        return Architecture(
            self.own.model or self.settings.private_model(self.name), self.own.code_dir or self.settings.code_dir
        )

    @property
    def proxy(self) -> Architecture:
        return Architecture(self.settings.model.proxy, self.settings.code_dir)

    @cached_property
    def folds(self) -> list[SiteData]:
        """The folds of a cross-validation, if any, and last the data that the exported model is fitted on."""
        return [SiteData.load(path) for path in self._snapshots(self.home)]

    @property
    def data(self) -> SiteData:
        return self.folds[-1]

    @property
    def splits(self) -> dict[str, Split]:
        """The exported model's, with every row that was tested."""
        tests = [fold.splits["test"] for fold in self.folds if "test" in fold.splits]
        return self.data.splits | {"test": every_test_row(tests)}

    def _snapshots(self, home: Path) -> list[Path]:
        names = [*(f"data-fold-{number + 1}" for number in range(self.settings.cross_validation)), "data"]
        return [home / "state" / f"{name}.safetensors" for name in names]

    def read(self) -> SiteData:
        """Read the site's files, and check that its models suit the task. Returns the first fold."""
        from fedekd_app.site.reading import read_samples

        settings, method, shared = self.settings, method_for(self.settings), shared_architecture(self.settings)
        if shared and method.payload().down == "model" and shared[0].name != self.private.name:
            raise ModelError(f"{settings.method} needs {shared[0].name!r} at every site, not {self.private.name!r}")
        if self.deployed and (method.payload().pools_data or settings.stress != Stress()):
            raise SettingsError("pooling the sites' data, and [stress], are for simulation only")
        if self.deployed and self.private.own and not self.own.model:
            raise SettingsError(f"the run suggests the model {self.private.name!r}: to use it, name it in site.toml")
        if ignored := ignored_settings(settings):
            logging.getLogger("fedekd.site").warning("%s", ignored)
        if shared:
            shared[0].build(settings.task)
        read = partial(read_samples, settings, self.name, self.own, self.cache)
        if settings.cross_validation:
            selections, moved = read()
            rng = np.random.default_rng(derive(settings.seed, self.name, "folds"))
            folds = into_folds(selections, settings.cross_validation, rng, hold_out=method.trains_with_validation)
            self.folds = [SiteData.assemble(self.name, settings.task, fold, moved) for fold in folds]
        else:
            (snapshot,) = self._snapshots(self.home)
            self.folds = [SiteData.resumed(snapshot, lambda: SiteData.assemble(self.name, settings.task, *read()))]
        return self.folds[0]

    def join(self, accepted: int, initial: Tensors) -> None:
        self.read()
        self.participant(lambda _: None).join(accepted, initial)
        for fold, path in zip(self.folds, self._snapshots(self.home), strict=True):
            fold.save(path)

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
        settings = self.settings
        setup = SiteSetup(
            new_private=self.new_private,
            new_proxy=lambda: self._place(self.proxy, self.proxy.build(settings.task)),
            folds=[self._fold(index, fold) for index, fold in enumerate(self.folds)],
            publish=publish,
            sends_noise=self.name in settings.stress.noise_proxy,
            compares_proxy=self.twins is None,
        )
        own = {
            "experiment": self.experiment,
            "site": self.name,
            "private model": self.private.name,
            "data checksum": " ".join(fold.checksum for fold in self.folds),
        }
        # A simulation skips the wait for the disk: the checksum still catches what a power cut tears.
        store = Store(self.home / "state", own | settings.identity(), durable=self.deployed)
        return Participant(self.name, settings, setup, store)

    def _fold(self, index: int, data: SiteData) -> FoldData:
        task = self.settings.task
        return FoldData(
            samples={split: self.samples(split, data) for split in data.splits},
            units=target_scale(task, data.scaling) if task.regression else (0.0, 1.0),
            labels={
                name: Labels(task.kind, part.targets, part.weights, part.patients) for name, part in data.splits.items()
            },
            shared_twin=self.twins and self.twins / f"{self._twin_key(data)}.safetensors",
            pooled=None if self.deployed else cache(partial(self._pooled, index)),
        )

    def _twin_key(self, data: SiteData) -> str:
        decisive = ("seed", "rounds", "task.", "train.", "runtime.")
        settings: dict[str, Any] = {
            key: value for key, value in self.settings.identity().items() if key.startswith(decisive)
        }
        labelled = data.checksum.split("-")[: len(data.splits.keys() & set(SPLITS))]
        return digest(
            [self.name, self.private.name, labelled, settings, self.engine.precision, self.engine.device.type]
        )

    def _pooled(self, fold: int) -> tuple[Samples, bool]:
        names = self.settings.site_names
        parts = [self.samples("train", SiteData.load(self._snapshots(self.home.parent / name)[fold])) for name in names]
        targets = torch.cat([part.targets for part in parts])
        if self.settings.data.name and self.settings.task.image:
            array, rows = parts[0].array, np.concatenate([part.rows for part in parts])
        else:
            array, rows = np.concatenate([part.array[part.rows] for part in parts]), np.arange(len(targets))
        return ArraySamples(array, rows, targets, self.engine.device), self.name == names[0]
