"""A site whose data and models come from settings, as in `fedekd run` and in deployment."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from fedekd_app.config.defaults import ENCODER_VERSION
from fedekd_app.config.goal import Goal
from fedekd_app.config.identity import digest
from fedekd_app.config.policy import Policy, broken
from fedekd_app.config.sections import FROZEN, Stress
from fedekd_app.config.settings import Settings
from fedekd_app.config.site import Site
from fedekd_app.config.study import alone_arms
from fedekd_app.data.pool import SPLITS, TEST, Selection
from fedekd_app.data.scaling import target_scale
from fedekd_app.data.site_data import SiteData, Split
from fedekd_app.data.splits.cross_validation import every_test_row, into_folds
from fedekd_app.data.splits.splitters import splitter
from fedekd_app.errors import ModelError, SettingsError, StateError
from fedekd_app.evaluation.metrics import Labels
from fedekd_app.evaluation.suppression import FEWEST_SHOWN
from fedekd_app.inference.local_encoder import LocalEncoder
from fedekd_app.methods.registry import ignored_settings, method_for
from fedekd_app.methods.screening.ballot import Portrait
from fedekd_app.methods.statistics.analyses import Analyses
from fedekd_app.models.build import Architecture, View
from fedekd_app.personalize.pupil import OwnFeatures
from fedekd_app.privacy.release import Releases
from fedekd_app.seeds import derive
from fedekd_app.site.configured.by_patient import by_patient, check_named
from fedekd_app.site.configured.feed import Feed
from fedekd_app.site.configured.lacks import check_filled, check_lacks
from fedekd_app.site.configured.portraits import portrait_of_images, portrait_of_table
from fedekd_app.site.configured.site_cohort import load_cohort, save_cohort
from fedekd_app.site.fold_packs import unpack
from fedekd_app.site.outcome import Outcome
from fedekd_app.site.participant import Participant
from fedekd_app.site.setup import Alone, FoldData, SiteSetup
from fedekd_app.site.shared_model import check_shared, first_broadcast, shared_architecture
from fedekd_app.site.store import Store
from fedekd_app.storage.tensorfile import Tensors
from fedekd_app.tasks.task import Columns, Task
from fedekd_app.training.engine import Engine
from fedekd_app.training.loop import Learner

if TYPE_CHECKING:
    from fedekd_app.site.configured.warm_start import EarlierFit, EarlierSite

log = logging.getLogger("fedekd.site")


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
    policy: Policy = field(default_factory=Policy)
    #: The rows by split, once the files have been read.
    _selections: dict[str, Selection] = field(default_factory=dict, init=False)

    @cached_property
    def engine(self) -> Engine:
        runtime = self.settings.runtime.model_copy(update={"precision": self.precision} if self.precision else {})
        return Engine.resolve(runtime, images=bool(self.settings.task.image))

    @cached_property
    def encoder(self) -> LocalEncoder | None:
        return LocalEncoder.of(self.settings, self.cache, self.own.encoder_weights)

    @cached_property
    def own_encoder(self) -> LocalEncoder | None:
        if not (name := self.private.name).startswith(FROZEN):
            return None
        own = {"encoder": name.removeprefix(FROZEN), "encoder_version": ENCODER_VERSION, "encoder_weights": None}
        model = self.settings.model.model_copy(update=own | {"code_dir": self.private.folder})
        return LocalEncoder.of(self.settings.model_copy(update={"model": model}), self.cache)

    @cached_property
    def earlier(self) -> "EarlierSite | None":
        if not self.settings.earlier:
            return None
        from fedekd_app.site.configured.warm_start import EarlierSite

        return EarlierSite.find(self.settings, self.name, self.home.parent if self.deployed else None)

    @property
    def goal(self) -> Goal | None:
        """The run's, or else the one that the site's previous model had."""
        previous = self.earlier and self.earlier.fit(None).model
        return self.settings.goal or (previous.point.goal if previous else None)

    @property
    def width(self) -> int:
        """The encoder's, or 0."""
        features = self.data.splits["train"].features if self.settings.model.encoder else None
        return 0 if features is None else features.shape[1]

    @property
    def task(self) -> Task:
        """The federation's, with the site's own columns."""
        return self.settings.task.with_columns(self.data.own)

    @property
    def alone(self) -> Settings:
        """Of a federation of this one site."""
        return self.settings.unprotected().with_columns(self.data.own)

    @property
    def view(self) -> View | None:
        """What a network that is averaged may see of this site's rows, unless that is all of them."""
        own, hidden = tuple(self.data.own), tuple(self.settings.at_home)
        return View(own, hidden) if own or hidden else None

    @property
    def private(self) -> Architecture:
        name = self.own.model or self.settings.private_model(self.name)
        return Architecture(name, self.own.code_dir or self.settings.code_dir, self.width)

    @property
    def proxy(self) -> Architecture:
        return Architecture(self.settings.model.proxy, self.settings.code_dir, self.width, is_proxy=True)

    @property
    def linear(self) -> Architecture:
        return Architecture("linear", features=self.width)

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

    @property
    def _cohort(self) -> Path:
        return self.home / "state" / "cohort.safetensors"

    def read(self) -> SiteData:
        """Read the site's files, and check that its models suit the task. Returns the first fold."""
        settings, method, encoder = self.settings, method_for(self.settings), self.encoder
        shared = shared_architecture(settings, encoder.card.width if encoder else 0)
        private = Architecture(self.own.model or settings.private_model(self.name))
        if shared and method.payload().down == "model" and shared[0].name != private.name:
            raise ModelError(f"{settings.method} needs {shared[0].name!r} at every site, not {private.name!r}")
        if self.deployed and (method.payload().pools_data or settings.stress != Stress()):
            raise SettingsError("pooling the sites' data, and [stress], are for simulation only")
        if self.deployed and private.own and not self.own.model:
            raise SettingsError(f"the run suggests the model {private.name!r}: to use it, name it in site.toml")
        if ignored := ignored_settings(settings):
            log.warning("%s", ignored)
        begun = self._snapshots(self.home)[-1].exists()
        if self.deployed and not begun and (lacking := self.own.unset_keys(settings.sites.get(self.name, Site()))):
            raise SettingsError(
                f"the experiment sets {', '.join(lacking)} for this site, but only site.toml counts here: "
                "write each there too, empty if this site's files need none"
            )
        if self.deployed:
            check_lacks(settings, self.name, self.own)
        if shared:
            check_shared(settings, shared[0])
        split = cache(self.split)
        self.folds = [
            SiteData.resumed(path, partial(lambda index: split()[index], index))
            for index, path in enumerate(self._snapshots(self.home))
        ]
        self.check_patients()
        unnamed = self.data.splits["train"].patients is None and self.own.patient is not False
        if settings.privacy.epsilon and unnamed and not settings.data.name:
            log.warning(
                "no patients were found, so ε protects each sample: if a patient has several, set patient or "
                "patient-pattern, and if not, set patient = false"
            )
        if encoder:
            features = partial(encoder.features, engine=self.engine, threads=settings.runtime.threads)
            self.folds = [fold.encoded(encoder.card.fingerprint, features) for fold in self.folds]
        return self.folds[0]

    def split(self) -> list[SiteData]:
        """The site's files as folds, with the splits and the scaling of any earlier run."""
        from fedekd_app.site.configured.assembly import assemble
        from fedekd_app.site.configured.site_samples import own_columns_of, read_samples

        settings = self.settings
        # A stored run goes on as it began. Under ε no reply may depend on the data, so `approve` has asked instead.
        strict = not (self.deployed and settings.privacy.epsilon) and not self._snapshots(self.home)[-1].exists()
        own = own_columns_of(settings, self.own, self._fixed_columns())
        selections, moved = read_samples(settings, self.name, self.own, self.cache, strict=strict, own=own)
        if self.deployed and strict:
            check_filled(settings, self.own, settings.task.with_columns(own), selections["train"][0])
        if self.deployed and settings.privacy.epsilon and not settings.partitioned:
            check_named(self.own, selections["train"][0])
        if settings.earlier:
            from fedekd_app.site.configured.warm_start import check_not_anothers

            check_not_anothers(settings, selections, own, self.home.parent if self.deployed else None)
        if self.earlier:
            self.earlier.check(settings, self.own.model or settings.private_model(self.name), self.encoder, list(own))
        self._selections, parts = selections, [selections]
        if settings.cross_validation:
            assign, hold_out = splitter(settings, self.name, "folds"), method_for(settings).trains_with_validation
            parts = into_folds(selections, settings.cross_validation, assign, hold_out=hold_out)
        whole = settings.with_columns(own)
        return [
            replace(assemble(whole, self.name, self.own, part, moved, self._earlier_fit(index)), own=own)
            for index, part in enumerate(parts)
        ]

    def _fixed_columns(self) -> Columns:
        """The own columns that this run began with, or else the earlier run's."""
        with suppress(StateError):  # a snapshot that is missing or damaged is made anew
            if self.own.own_columns:
                return SiteData.load(self._snapshots(self.home)[-1]).own
        return self.earlier.fit(None).own if self.earlier else {}

    def _earlier_fit(self, index: int) -> "EarlierFit | None":
        fold = index if index < self.settings.cross_validation else None
        return self.earlier.fit(fold) if self.earlier else None

    def check_patients(self) -> None:
        if fewest := self.policy.min_patients:
            splits = [split for name, split in self.folds[0].splits.items() if name in SPLITS]
            count = sum(len(split) if split.patients is None else len(set(split.patients)) for split in splits)
            if count < fewest:
                raise broken("min-patients", f"this site has {count} for this task")

    def releases(self, plan: str = "") -> Releases:
        """`plan` is its hash."""
        path = self.home / "state" / "release.safetensors"
        return Releases(path, self.name, f"{self.experiment} {plan}", self.settings, self.policy, self.deployed)

    def join(self, accepted: int, initial: Tensors, encoder: str = "") -> None:
        """`encoder` is the fingerprint of the coordinator's."""
        if self.encoder:
            self.encoder.require(encoder)
        self.read()
        # Under ε, weights that the server chose could probe for a patient, at no cost.
        if self.settings.privacy.epsilon or self.data.own:
            initial = self._own_start()
        if not accepted:
            from fedekd_app.site.configured.export_trial import try_export

            try_export(self)
        self.participant(lambda _: None).join(accepted, initial)
        for fold, path in zip(self.folds, self._snapshots(self.home), strict=True):
            fold.save(path)
        screens = self.settings.screens and self.settings.task.columns
        if (screens or Analyses.of(self.settings)) and self._selections:
            save_cohort(self._cohort, self.settings, self.task, self._selections)

    def _own_start(self) -> Tensors:
        return unpack(first_broadcast(self.alone, self.width, pretrained=True), self.settings.cross_validation)[-1]

    def portrait(self) -> Portrait:
        if self.settings.task.columns:
            return portrait_of_table(self.settings, load_cohort(self._cohort, self.settings, self.name, self.own))
        return portrait_of_images(self.settings, self.data.splits, self.name, self.own.smallest_cell)

    def new_private(self, initial: bool, view: View | None = None) -> Learner:
        model = replace(self.private, view=view).build(
            self.task, derive(self.settings.seed, "private"), pretrained=initial
        )
        return Learner.fresh(self._place(self.private, model), self.settings.train, self.engine)

    def _place(self, architecture: Architecture, model: torch.nn.Module) -> torch.nn.Module:
        return self.engine.place(model, channels_last=not architecture.own)

    @cached_property
    def feed(self) -> Feed:
        return Feed(self.settings, self.engine.device, features_only=self.private.is_head and self.proxy.is_head)

    def participant(self, publish: Callable[[Outcome], None]) -> Participant:
        settings, has_peers = self.settings, len(self.settings.site_names) > 1
        task, view = self.task, self.view

        def new(architecture: Architecture) -> torch.nn.Module:
            return self._place(architecture, architecture.build(task))

        travels = method_for(settings).payload().down == "model"
        setup = SiteSetup(
            new_private=partial(self.new_private, view=view if travels else None),
            new_proxy=partial(new, replace(self.proxy, view=view)),
            new_linear=partial(new, self.linear),
            alone=view and Alone(task, self.new_private, partial(new, self.proxy)),
            folds=[self._fold(index, fold) for index, fold in enumerate(self.folds)],
            publish=publish,
            cohort=partial(load_cohort, self._cohort, settings, self.name, self.own),
            groups=lambda: self.splits["test"].groups,
            smallest_group=max(FEWEST_SHOWN, self.own.smallest_cell),
            portrait=self.portrait,
            confirmed=(settings.source or self.own).confirmed,
            own_start=self._own_start,
            sends_noise=self.name in settings.stress.noise_proxy,
            compares_proxy=self.twins is None,
            discreet=self.deployed,
            exposed=settings.exposes_updates and (self.deployed or has_peers),
        )
        own = {
            "experiment": self.experiment,
            "site": self.name,
            "private model": self.private.name,
            "data checksum": " ".join(fold.checksum for fold in self.folds),
            "encoder": self.data.encoder,
        }
        # A simulation skips the wait for the disk: the checksum still catches what a power cut tears.
        store = Store(self.home / "state", own | settings.identity(), durable=self.deployed)
        return Participant(self.name, settings, setup, store)

    def _fold(self, index: int, data: SiteData) -> FoldData:
        task, feed, first = self.settings.task, self.feed, self.name == self.settings.site_names[0]
        declared = replace(feed.holdings(data), lacks=frozenset(self.own.lacks))
        fold = FoldData(
            samples={split: feed.samples(data, split) for split in data.splits},
            units=target_scale(task, data.scaling),
            labels={
                name: Labels(task, part.targets, part.weights, part.patients) for name, part in data.splits.items()
            },
            shared_twin=self.twins and self.twins / f"{self._twin_key(data)}.safetensors",
            shared_alone=self._shared_alone(data),
            pooled=None
            if self.deployed
            else cache(lambda: (feed.pooled(self._everyones(index).values(), data), first)),
            vectors=cache(partial(feed.vectors, data, self.name)),
            patients=cache(lambda: by_patient(data, lambda split: feed.samples(data, split).targets, declared)),
            pooled_vectors=lambda: {name: feed.vectors(data, name) for name, data in self._everyones(index).items()},
        )
        if self.private.name.startswith(FROZEN):
            own = cache(partial(self._own_features, data))
            fold = replace(fold, own_features=own, vectors=fold.vectors if self.width else lambda: own().vectors)
        if not (earlier := self._earlier_fit(index)):
            return fold
        # A consensus has one optimum, and its totals hold each site's part, so it is reached afresh.
        inherit = partial(earlier.inherit, alones_proxy=not self.settings.plus.consensus)
        code_dir = self.own.code_dir or self.settings.code_dir
        previous = partial(earlier.previous, data, lambda: self.new_private(False).model, code_dir, self.engine.device)
        return replace(fold, inherit=inherit, previous=previous)

    def _own_features(self, data: SiteData) -> OwnFeatures:
        encoder = self.own_encoder
        assert encoder
        features = partial(encoder.features, engine=self.engine, threads=self.settings.runtime.threads)
        fitted_on = replace(data, splits={name: data.splits[name] for name in data.splits.keys() & SPLITS[:TEST]})
        vectors = self.feed.vectors(fitted_on.encoded(encoder.card.fingerprint, features), self.name)
        return OwnFeatures(vectors, partial(encoder.head, self.engine))

    def _shared_alone(self, data: SiteData) -> Path | None:
        folder = self.twins and alone_arms(self.twins, self.settings)
        name = f"{digest([self._twin_key(data), data.checksum])}.safetensors"
        return folder / name if folder and folder.is_dir() else None

    def _twin_key(self, data: SiteData) -> str:
        decisive = ("seed", "rounds", "goal.", "task.", "train.", "runtime.")
        settings: dict[str, Any] = {
            key: value for key, value in self.settings.identity().items() if key.startswith(decisive)
        }
        labelled = [*data.checksum.split("-")[: len(data.splits.keys() & set(SPLITS))], data.encoder]
        return digest(
            [self.name, self.private.name, labelled, settings, self.engine.precision, self.engine.device.type]
        )

    def _everyones(self, fold: int) -> dict[str, SiteData]:
        return {
            name: SiteData.load(self._snapshots(self.home.parent / name)[fold]) for name in self.settings.site_names
        }
