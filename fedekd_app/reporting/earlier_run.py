"""The coordinator's check that a run can go on from an earlier one. Each site then checks its own data."""

from pathlib import Path
from typing import Any

from fedekd_app.config.defaults import as_begun, inherited, merge, migrated
from fedekd_app.config.identity import DICTIONARY, first_difference
from fedekd_app.config.loading import validate
from fedekd_app.config.settings import Settings
from fedekd_app.errors import SettingsError
from fedekd_app.reporting.folder import RunFolder
from fedekd_app.storage.records import Tree

#: What the earlier models and splits rest on.
_LASTING = ("method", "twin", "task.", "data.", "model.encoder", "model.proxy", "plus.consensus", "plus.share")


def settings_to_run(given: Tree, begun: Tree | None = None) -> Settings:
    """From what was written down. `begun` are the stored settings of a run that is resumed."""
    if begun:
        earlier = {"earlier": begun["earlier"]} if begun.get("earlier") else {}
        return validate(Settings, merge(as_begun(begun), earlier, given))
    source = given.get("earlier")
    if isinstance(source, dict) and (folder := RunFolder(Path(str(source.get("dir"))))).completed:
        given = merge(inherited(migrated(folder.result()["config"])), given)
    return validate(Settings, given).check_consensus()


def going_on_from_earlier(settings: Settings, out: Path | None) -> Settings:
    """The settings with the earlier run's name and sites filled in. That run is only read."""
    if not settings.earlier:
        return settings
    if not settings.earlier.dir:
        raise SettingsError("earlier.dir: name the earlier run's folder, as --from does")
    folder = RunFolder(settings.earlier.dir.absolute())
    if out and out.resolve().is_relative_to(folder.path.resolve()):
        raise SettingsError(f"--out: {folder.path} is left untouched, so choose a folder outside it")
    if not folder.completed:
        way_on = "finish it with --resume" if folder.has_checkpoint else "it has no result.json of a completed run"
        raise SettingsError(f"--from: {folder.path} is not a finished run: {way_on}")
    result = folder.result()
    before = validate(Settings, migrated(result["config"]))
    if difference := first_difference(_lasting(before, settings), _lasting(settings, before)):
        raise SettingsError(f"cannot go on from {folder.path}: {difference}")
    if settings.folds not in (1, before.folds):
        cause = f"folds was {before.folds}, and with {settings.folds} a model would be tested on patients that it knows"
        raise SettingsError(f"cannot go on from {folder.path}: {cause}")
    if settings.privacy.epsilon and not before.privacy.epsilon:
        raise SettingsError(f"cannot go on from {folder.path}: it had no privacy.epsilon, so no ε would cover its part")
    if settings.privacy.epsilon and (settings.seed, settings.folds) != (before.seed, before.folds):
        cause = f"under privacy.epsilon they alone decide who is tested, so keep seed = {before.seed} and folds"
        raise SettingsError(f"cannot go on from {folder.path} with another seed or folds: {cause} = {before.folds}")
    took_part = {*result["sites"], *(name for row in result["rounds"] for name in row["sites"])}
    sites = (before.earlier.sites if before.earlier else {}) | dict.fromkeys(sorted(took_part), result["experiment"])
    earlier = {"dir": folder.path, "experiment": result["experiment"], "sites": sites}
    return validate(Settings, settings.model_dump() | {"earlier": earlier})


def _lasting(settings: Settings, other: Settings) -> dict[str, Any]:
    """With a None for each key that only the other has."""
    own = settings.identity() | {"task.metric": "any"}
    keys = (key for key in own | other.identity() if key.startswith(_LASTING) and not key.startswith(DICTIONARY))
    return {key: own.get(key) for key in keys} | {"folds": 1}
