"""A study: a grid of data sets, α, methods, settings and seeds."""

import hashlib
import itertools
import math
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from fedekd_app.config.catalogue import BEST_METHOD
from fedekd_app.config.defaults import merge, migrated
from fedekd_app.config.identity import digest, flatten
from fedekd_app.config.loading import expand, locate, normalise, read_toml, read_tree, validate
from fedekd_app.config.sections import Names, Positive, Section, Whole, suggest
from fedekd_app.config.settings import DEFAULT_SITES, Settings
from fedekd_app.errors import SettingsError
from fedekd_app.storage.files import read_versioned, write_json
from fedekd_app.storage.records import Tree

FORMAT_VERSION = 1
MANIFEST = "study.json"
MAX_CELLS = 20_000
_NOTHING_TO_A_LONE_SITE = ("privacy.", "federation.fraction", "federation.min-sites", "stress.", "analyses")


class Dataset(Section):
    #: A settings file or preset.
    base: str | None = None
    settings: Tree = {}
    #: These two replace the study's own. An empty list of α leaves it to `base`.
    seeds: tuple[Whole, ...] | None = None
    alphas: tuple[Positive, ...] | None = None
    #: By method or variant: settings for it on this data set, such as tuned ones.
    tuned: dict[str, Tree] = {}
    #: Labels, or a swept method's name.
    skip: Names = ()


class Study(Section):
    title: str = "FedeKD study"
    seeds: Annotated[tuple[Whole, ...], Field(min_length=1)] = (0,)
    alphas: tuple[Positive, ...] = ()
    methods: Names = ()
    #: By label: settings that differ from the data set's.
    variants: dict[str, Tree] = {}
    #: Each is a table of settings in which a list stands for each of its values in turn.
    sweeps: tuple[Tree, ...] = ()
    #: The method or variant that the paired differences are taken against.
    reference: str | None = None
    settings: Tree = {}
    datasets: Annotated[dict[str, Dataset], Field(min_length=1)]

    def narrowed(self, names: Collection[str]) -> "Study":
        for name in names:
            if name not in self.datasets:
                raise SettingsError(f"--only: {name!r} is not a data set of this study; {suggest(name, self.datasets)}")
        return self.model_copy(update={"datasets": {name: self.datasets[name] for name in names or self.datasets}})

    def contenders(self) -> dict[str, Tree]:
        contenders: dict[str, Tree] = {method: {"method": method} for method in self.methods} | self.variants
        for sweep in self.sweeps:
            flat = dict(flatten(sweep))
            varied = {key: values for key, values in flat.items() if isinstance(values, list)}
            if math.prod(map(len, varied.values())) > MAX_CELLS:
                raise SettingsError(f"sweeps: over the limit of {MAX_CELLS:,} cells")
            for values in itertools.product(*varied.values()):
                chosen = dict(zip(varied, values, strict=True))
                method = (flat | chosen).get("method", self.settings.get("method", BEST_METHOD))
                label = " ".join([str(method), *(f"{key}={value}" for key, value in chosen.items())])
                contenders[label] = expand(flat | chosen)
        return contenders


class Cell(Section):
    dataset: str
    alpha: float | None
    #: The label of its method or variant.
    arm: str
    settings: Settings
    #: The cell's folder. It depends on the settings alone, so no other cell's result can be mistaken for this one's.
    key: str

    @property
    def label(self) -> str:
        return ", ".join(
            [self.dataset, *([f"α {self.alpha:g}"] if self.alpha else []), self.arm, f"seed {self.settings.seed}"]
        )


class Manifest(Section):
    """A study, spelled out. It is stored as study.json in the study's folder."""

    format_version: int = Field(FORMAT_VERSION, alias="format_version")
    title: str
    reference: str | None
    folder: str = "cells"
    cells: tuple[Cell, ...]

    def cells_dir(self, study: Path) -> Path:
        return (study / self.folder).resolve()

    def write(self, study: Path) -> None:
        write_json(study / MANIFEST, self.model_dump(mode="json"))


def alone_arms(twins: Path, settings: Settings) -> Path | None:
    """Where cells with these settings share their alone arms. A user's own code can change, and so shares none."""
    if not settings.twin or settings.patience or ":" in settings.method + settings.gate.energy:
        return None
    decisive = {key: value for key, value in settings.identity().items() if not key.startswith(_NOTHING_TO_A_LONE_SITE)}
    return twins / f"alone-{digest(decisive)}"


def read_manifest(study: Path) -> Manifest:
    stored = read_versioned(study / MANIFEST, FORMAT_VERSION)
    cells = [cell | {"settings": migrated(cell["settings"])} for cell in stored["cells"]]
    return validate(Manifest, stored | {"cells": cells})


def load_study(
    source: str, overrides: Tree, out: Path, cells_dir: Path | None = None, only: Collection[str] = ()
) -> Manifest:
    """`overrides` apply to the study's own keys, such as `seeds` or `settings.rounds`. `only` names data sets."""
    path = locate(source, prefix="studies/")
    study = validate(Study, merge(read_toml(path), overrides)).narrowed(only)
    contenders = study.contenders()
    if not contenders:
        raise SettingsError("methods: list at least one method, variant or sweep")
    skipped = {label for data in study.datasets.values() for label in data.skip}
    for label in (
        *filter(None, [study.reference]),
        *sorted(skipped - {own.get("method") for own in contenders.values()}),
    ):
        if label not in contenders:
            raise SettingsError(f"{label!r} is not a method or variant of this study; {suggest(label, contenders)}")
    panels = sum(
        len(data.seeds or study.seeds) * (len(data.alphas or study.alphas) or 1) for data in study.datasets.values()
    )
    if len(contenders) * panels > MAX_CELLS:
        raise SettingsError(f"{source} is over the limit of {MAX_CELLS:,} cells")
    folder = os.path.relpath(cells_dir, out) if cells_dir else "cells"
    return Manifest(
        title=study.title, reference=study.reference, folder=folder, cells=tuple(_cells(study, contenders, path.parent))
    )


def _own_code(settings: Settings, folder: Path | None) -> list[Path]:
    """The files in this folder that hold the method, the energy and the partitioner."""
    named = (settings.method, settings.gate.energy, settings.data.partition)
    modules = [name.partition(":")[0] for name in named if ":" in name and not name.startswith("fedekd_app.")]
    return [file for name in modules if folder and (file := folder / f"{name.replace('.', '/')}.py").is_file()]


def _with_code_beside(settings: Settings, study: Path) -> Settings:
    """A base's code is sought beside the base, but a study may bring its own."""
    if _own_code(settings, settings.code_dir) or not _own_code(settings, study):
        return settings
    return settings.model_copy(update={"model": settings.model.model_copy(update={"code_dir": study})})


def _cells(study: Study, contenders: dict[str, Tree], beside: Path) -> Iterator[Cell]:
    """Seed by seed, so that an interrupted study already compares every method."""
    seeds = {name: dataset.seeds or study.seeds for name, dataset in study.datasets.items()}
    for seed, (name, dataset) in itertools.product(
        dict.fromkeys(itertools.chain(*seeds.values())), study.datasets.items()
    ):
        if seed not in seeds[name]:
            continue
        base = read_tree(dataset.base, beside)
        alphas: tuple[float | None, ...] = study.alphas if dataset.alphas is None else dataset.alphas
        for alpha, (label, own) in itertools.product(alphas or (None,), contenders.items()):
            method = merge({"method": BEST_METHOD}, base, dataset.settings, study.settings, own)["method"]
            if label in dataset.skip or (method in dataset.skip and method not in contenders):
                continue
            layers = (
                dataset.settings,
                study.settings,
                dataset.tuned.get(method, {}),
                own,
                dataset.tuned.get(label, {}),
            )
            fixed: dict[str, Any] = {"seed": seed, "method": method} | ({"data": {"alpha": alpha}} if alpha else {})
            tree = merge(base, *(normalise(expand(dict(flatten(layer))), beside) for layer in layers), fixed)
            try:
                settings = validate(Settings, tree).check_consensus().with_sites(DEFAULT_SITES)
            except SettingsError as error:
                raise SettingsError(f"{name}, {label}: {error}") from None
            settings = _with_code_beside(settings, beside)
            files = [site.model_dump(mode="json") for site in (*settings.sites.values(), settings.source) if site]
            code = [hashlib.sha256(file.read_bytes()).hexdigest() for file in _own_code(settings, settings.code_dir)]
            readable = f"{settings.data.name or 'own'}-{settings.method.rpartition(':')[2]}-{seed}"
            key = f"{readable}-{digest([settings.identity(), files, *code])[:10]}"
            yield Cell(dataset=name, alpha=alpha, arm=label, settings=settings, key=key)
