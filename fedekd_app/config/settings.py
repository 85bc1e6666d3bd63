"""An experiment's settings as a whole."""

from collections.abc import Iterable
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import model_validator

from fedekd_app.config import catalogue, defaults
from fedekd_app.config.holdings import Holdings
from fedekd_app.config.plan import Plan, sample_size
from fedekd_app.config.sections import (
    FEWEST_IN_A_SUM,
    IF_SET,
    Data,
    Earlier,
    Models,
    Names,
    SiteName,
    Stress,
    refuse_repeats,
)
from fedekd_app.config.site import Site
from fedekd_app.errors import SettingsError

if TYPE_CHECKING:
    from fedekd_app.tasks.task import Columns

DEFAULT_SITES = 6
_DEFAULT_FEWEST_REPLIES = 2
WITHOUT_A_SECURE_SUM = ". To let the coordinator see each site's update, set privacy.secure-sum = false"
FOR_AN_AVERAGED_PROXY = (
    "proxy.", "federation.aggregation", "federation.trim",
    "plus.prior", "plus.label-weight", "plus.equal-steps", "plus.drift", "plus.update-limit",
)  # fmt: skip
_OR_AVERAGE = "and the sites fit this one by consensus. Remove the key, or set plus.consensus = false"
_RESIZABLE = (*catalogue.COLLECTIONS, *catalogue.MEDMNIST)


class Settings(Plan):
    """A plan, with the data and models to carry it out."""

    data: Data = Data()
    model: Models = Models()
    sites: dict[SiteName, Site] = {}
    #: One data set of the user's own, to be partitioned as a benchmark is.
    source: Annotated[Site | None, IF_SET] = None
    stress: Stress = Stress()
    earlier: Annotated[Earlier | None, IF_SET] = None
    #: [What is summed for the paper](../publishing-a-study.md#choose-the-analyses). Unless set, a table gets the usual
    #: ones.
    analyses: Annotated[Names | None, IF_SET] = None
    #: `"leave-one-site-out"` [judges the shared model at each site in
    #: turn](../publishing-a-study.md#validate-it-at-a-hospital-that-it-has-never-seen). It needs a table and three
    #: sites.
    validation: Annotated[Literal["leave-one-site-out"] | None, IF_SET] = None

    @model_validator(mode="before")
    @classmethod
    def _benchmark_defaults(cls, given: Any) -> Any:
        return defaults.with_benchmark(given) if isinstance(given, dict) else given

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if not self.task.image and not self.task.columns:
            raise ValueError(
                "task: give image = [channels, height, width], or a table's numeric or categorical columns"
            )
        self.task.check_complete()
        if self.partitioned:
            self._check_partition()
        else:
            self._check_own_data()
        return self

    def _check_partition(self) -> None:
        data, source = self.data, self.source
        if any(site.data for site in self.sites.values()) or (data.name and source):
            key = "data.name" if data.name else "source"
            raise ValueError(f"{key}: give one of a benchmark, a [source] and the sites' own data, not two")
        if self.sites and data.sites not in (None, len(self.sites)):
            raise ValueError(f"data.sites is {data.sites}, but {len(self.sites)} sites are named")
        if (data.partition == "column") != bool(data.column) or (data.column and not source):
            raise ValueError('data.column and data.partition = "column" go together, and need a [source]')
        if data.name:
            self._check_benchmark(data.name)
        elif source and not source.data:
            raise ValueError("source.data: say where the files are")
        for key in ("unlabelled", "model", "code_dir", "encoder_weights"):
            if source and getattr(source, key):
                raise ValueError(f"source.{key.replace('_', '-')}: [source] only says how its files are read")

    def _check_benchmark(self, name: str) -> None:
        brought = catalogue.task_of(catalogue.benchmark_settings(name)["task"])
        fixed = ("kind", "classes", "numeric", "categorical", "groups", *(() if name in _RESIZABLE else ("image",)))
        for key in fixed:
            if getattr(self.task, key) != getattr(brought, key):
                raise ValueError(f"task.{key}: the benchmark {name!r} decides this")
        if name in catalogue.MEDMNIST and brought.image:
            sizes = [[brought.image[0], side, side] for side in catalogue.MEDMNIST_SIDES]
            if list(self.task.image or ()) not in sizes:
                raise ValueError(f"task.image: {name} comes as {', '.join(map(str, sizes))}")

    def _check_own_data(self) -> None:
        if not self.sites:
            raise ValueError("sites: add a [sites.NAME] table for each site, a [source], or a benchmark's data.name")
        for key in ("sites", "partition", "column", "alpha", "samples", "min_samples", "unlabelled"):
            if getattr(self.data, key) != getattr(Data(), key):
                raise ValueError(
                    f"data.{key.replace('_', '-')} applies to a benchmark or a [source], not to sites' own data"
                )
        if self.data.test in ("official", "shared"):
            raise ValueError("data.test: only a benchmark or a [source] has an official or a shared test set")

    @model_validator(mode="after")
    def _workable(self) -> Self:
        refuse_repeats(self.sites, "sites")
        if self.analyses and not self.task.columns:
            raise ValueError("analyses: they need a table, and the task has images")
        if self.validation and not self.task.columns:
            raise ValueError("validation: it needs a table, and the task has images")
        if self.validation and 0 < len(self.site_names) < FEWEST_IN_A_SUM:
            raise ValueError(f"validation: leaving one site out needs at least {FEWEST_IN_A_SUM} sites")
        if self.validation and self.analyses is not None and "shared-model" not in self.analyses:
            raise ValueError('validation: it judges the shared model, so add "shared-model" to analyses')
        if {"table1", "table1-by-site"} <= set(self.analyses or ()):
            raise ValueError("analyses: table1-by-site takes the place of table1, so name only one")
        suggested = zip(self.site_names, cycle(self.model.private))
        private = {(name in self.sites and self.sites[name].model) or model for name, model in suggested}
        for name in (*private, self.model.proxy):
            if self.task.columns and (name in catalogue.IMAGE_MODELS or name.startswith(("timm/", "timm-"))):
                raise ValueError(f"model: {name!r} needs images, and the task is a table")
        if self.model.encoder and self.task.columns:
            raise ValueError("model.encoder: it needs images, and the task is a table")
        weights = [self.model.encoder_weights, *(site.encoder_weights for site in self.sites.values())]
        if any(weights) and not self.model.encoder:
            raise ValueError("encoder-weights: name the encoder that they belong to in model.encoder")
        if self.plus.consensus and self.model.proxy != "linear":
            raise ValueError(f"model.proxy: {self.model.proxy!r} can only be averaged, {_OR_AVERAGE}")
        if self.cross_validation and self.shared_test_set:
            what = "a benchmark" if self.data.name else "a source"
            raise ValueError(f'folds: each site is tested on its own rows, so {what} needs data.test = "split"')
        if (self.federation.min_sites or 0) > len(self.site_names) and self.sized:
            raise ValueError(f"federation.min-sites: there are only {len(self.site_names)} sites")
        return self

    @model_validator(mode="after")
    def _columns_fit(self) -> Self:
        for name, site in self.sites.items():
            self.check_columns(site, f"sites.{name}")
        self.check_columns(self.source or Site(), "source")
        return self

    def check_columns(self, site: Site, where: str) -> None:
        try:
            if self.partitioned and (site.lacks or site.own_columns):
                raise ValueError("lacks and own-columns are for a site that has its own data")
            self.task.check_site(site)
        except ValueError as error:
            raise SettingsError(f"{where}: {error}") from None

    @model_validator(mode="after")
    def _stressable(self) -> Self:
        stress = self.stress
        for name in (*stress.shuffled_labels, *stress.noise_proxy, *stress.noisy_labels, *stress.shifted_images):
            if name not in self.site_names:
                raise ValueError(f"stress: there is no site {name!r}")
        for key, sites in (("shuffled-labels", stress.shuffled_labels), ("noisy-labels", stress.noisy_labels)):
            if sites and self.cross_validation:
                raise ValueError(f"folds: every row is tested, so stress.{key} would leave no true label to test on")
        if stress.shifted_images and not self.task.image:
            raise ValueError("stress.shifted-images: the task is a table")
        return self

    @model_validator(mode="after")
    def _protectable(self) -> Self:
        task = self.task
        if self.privacy.secure_sum and (obstacle := self.obstacle_to_a_secure_sum()):
            raise ValueError(obstacle)
        if self.privacy.epsilon and self.has_vectors and self.model.proxy != "linear":
            raise ValueError("model.proxy: under privacy.epsilon, a table's or an encoder's proxy is \"linear\"")
        if self.privacy.epsilon and task.scaled and not self.has_vectors and task.target_name not in task.scale:
            raise ValueError(f"task.scale: under privacy.epsilon, declare the centre and scale of {task.target_name!r}")
        return self

    @property
    def code_dir(self) -> Path | None:
        return self.model.code_dir

    @property
    def has_vectors(self) -> bool:
        return bool(self.task.columns or self.model.encoder)

    @property
    def screens(self) -> bool:
        """Not under ε: one patient could tip a site's choice, and so move a sum by the whole site's part."""
        asked = self.method in catalogue.FEDEKD and self.plus.screen and self.plus.share
        return asked and not self.privacy.epsilon and len(self.site_names) >= FEWEST_IN_A_SUM

    @property
    def is_benchmark(self) -> bool:
        return bool(self.data.name)

    @property
    def partitioned(self) -> bool:
        """Whether one data set is shared out among the sites."""
        return bool(self.data.name or self.source)

    @property
    def exposes_updates(self) -> bool:
        """Whether the server reads each site's sums on their own, and they are of patients of the site's own."""
        return not (self.privacy.secure_sum or self.partitioned)

    @property
    def shared_test_set(self) -> bool:
        """Whether sites may be scored on the same samples, so that their errors are not independent."""
        return self.partitioned and self.data.test != "split"

    @property
    def sized(self) -> bool:
        return bool(self.sites or self.data.sites)

    @property
    def site_names(self) -> list[str]:
        if self.sites:
            return sorted(self.sites)
        count = self.data.sites or DEFAULT_SITES
        return [f"site-{index:0{len(str(count - 1))}}" for index in range(count)]

    @property
    def fewest_replies(self) -> int:
        usual = FEWEST_IN_A_SUM if self.privacy.secure_sum else _DEFAULT_FEWEST_REPLIES
        return self.federation.min_sites or min(usual, len(self.site_names))

    @property
    def peers(self) -> dict[str, frozenset[str]]:
        """Under a secure sum: the columns that each site lacks."""
        return {name: frozenset(site.lacks) for name, site in self.sites.items()} if self.privacy.secure_sum else {}

    @property
    def at_home(self) -> list[str]:
        """The task's columns that too few sites hold for a secure sum."""
        holdings = Holdings(peers=tuple(self.peers.values()))
        return [name for name in self.task.columns if not holdings.summable(name)]

    def with_columns(self, own: "Columns") -> Self:
        """As a site reads its files."""
        return self.model_copy(update={"task": self.task.with_columns(own)})

    def without_own_columns(self) -> Self:
        """Any of a site's keys could name one of them, so a site that has some is given `as_sent`."""
        sites = {name: site.as_sent() if site.own_columns else site for name, site in self.sites.items()}
        return self.model_copy(update={"sites": sites})

    def as_published(self) -> dict[str, Any]:
        """What a site that comes after the end needs. Of the other sites it has only the names, and it has no path."""
        paths: dict[str, Any] = {"model": {"code_dir", "encoder_weights"}, "earlier": {"dir"}}
        left_out = dict.fromkeys(("data", "source", "federation", "privacy", "stress", "validation"), True)
        return self.model_dump(mode="json", exclude=paths | left_out) | {"sites": {n: {} for n in self.site_names}}

    def unprotected(self) -> Self:
        """Nor does the alone arm start from an earlier federation's proxy."""
        return super().unprotected().model_copy(update={"earlier": None})

    def with_sites(self, count: int) -> "Settings":
        """Fix the number of sites, unless the settings already do."""
        if self.sized:
            return self
        return Settings.model_validate(defaults.merge(self.model_dump(), {"data": {"sites": count}}))

    def with_secure_sum(self, on: bool) -> "Settings":
        return self.model_copy(update={"privacy": self.privacy.model_copy(update={"secure_sum": on})})

    def with_analyses(self, names: Iterable[str]) -> "Settings":
        """Unless the settings name their own."""
        analyses = tuple(dict.fromkeys([*names, *["shared-model"] * bool(self.validation)]))
        return self.model_copy(update={"analyses": analyses}) if self.analyses is None else self

    def with_usual_analyses(self, *, by_site: bool) -> "Settings":
        usual = "flow", "table1-by-site" if by_site else "table1", "effects", "shared-model"
        return self.with_analyses(usual if self.task.columns else ())

    def across_machines(self) -> "Settings":
        """There the sum of three sites or more is secure, unless the settings say that it is not."""
        settings = self.with_usual_analyses(by_site=False)
        if self.privacy.secure_sum is not None:
            return settings
        settings = settings.with_secure_sum(len(self.site_names) >= FEWEST_IN_A_SUM)
        if settings.privacy.secure_sum and (obstacle := settings.obstacle_to_a_secure_sum()):
            raise SettingsError(obstacle + WITHOUT_A_SECURE_SUM)
        return settings

    def obstacle_to_a_secure_sum(self) -> str | None:
        federation = self.federation
        if federation.aggregation in ("median", "trimmed-mean"):
            return (
                f"federation.aggregation: a {federation.aggregation} needs each site's update, "
                "and privacy.secure-sum hides them"
            )
        if federation.fraction < 1:
            return "federation.fraction: under privacy.secure-sum, sums over changing sites reveal them"
        for key, count in (("sites", len(self.site_names)), ("federation.min-sites", federation.min_sites)):
            if count and count < FEWEST_IN_A_SUM:
                return f"{key}: privacy.secure-sum needs at least {FEWEST_IN_A_SUM} sites, not {count}"
        return None

    def check_consensus(self) -> Self:
        """For a new run. A stored one may hold such keys, which it ignored."""
        usual = Plan.model_validate({"method": self.method, "task": self.task.model_dump()}).identity()
        for key, value in (dict.fromkeys(usual) | self.identity()).items() if self.plus.consensus else ():
            mirrored_benchmark = key == "proxy.flip" and value == self.train.flip
            if key.startswith(FOR_AN_AVERAGED_PROXY) and value != usual[key] and not mirrored_benchmark:
                raise SettingsError(f"{key}: it is for an averaged proxy, {_OR_AVERAGE}")
        return self

    def private_model(self, name: str) -> str:
        if name in self.sites and (own := self.sites[name].model):
            return own
        return self.model.private[self.site_names.index(name) % len(self.model.private)]

    def identity(self) -> dict[str, Any]:
        models = {f"sites.{name}.model": site.model for name, site in self.sites.items()}
        lacks = {f"sites.{name}.lacks": sorted(site.lacks) for name, site in self.sites.items() if site.lacks}
        identity = super().identity() | {"sites": self.site_names} | models | lacks
        if not self.analyses:  # as in a run from before there were any
            identity.pop("analyses", None)
        if self.federation.fraction < 1:
            sampled = sample_size(len(self.site_names), self.federation.fraction, self.fewest_replies)
            identity["federation.fraction and min-sites (sites a round)"] = sampled
        return identity
