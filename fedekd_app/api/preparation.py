"""From a user's settings to a simulation that is ready: checked, with its engine chosen and its folder started."""

import os
from dataclasses import replace
from pathlib import Path

from fedekd_app.api.engines import cells_at_once, choose_engine, seconds_of, sites_at_once
from fedekd_app.api.preflight import find_data, going_on
from fedekd_app.config.defaults import merge
from fedekd_app.config.identity import first_difference
from fedekd_app.config.loading import cache_dir, normalise, validate
from fedekd_app.config.settings import DEFAULT_SITES, Settings
from fedekd_app.deploy import launch
from fedekd_app.errors import FedeKDError, SettingsError
from fedekd_app.federation.job import Job
from fedekd_app.reporting.earlier_run import settings_to_run
from fedekd_app.reporting.folder import RunFolder
from fedekd_app.storage.manifest import refuse_obstacles
from fedekd_app.storage.records import Tree


def prepare_run(
    given: Tree | None, overrides: Tree, out: Path | None, *, resume: bool, rewind: bool, overwrite: bool
) -> Job:
    """`given` are the written settings with their overrides, or None to resume with the stored ones."""
    refuse_if_running(out)
    if resume and out:
        settings = _settings_to_resume(RunFolder(out), given, overrides)
    else:
        settings = _new_settings(given or {}, out)
    launch.resources(settings.runtime, 1)
    if out and out.exists():
        if not resume:
            RunFolder(out).check_free(settings, simulated=True, overwrite=overwrite)
        refuse_obstacles(out, launch.LOG)
    job = checked_job([settings], out, begun=resume)
    folder = RunFolder(out.absolute()) if out else RunFolder.new(settings)
    with folder.claimed():
        # Started here, so that a run that is killed while Flower starts can be resumed like any other.
        work = folder.to_resume() if resume else folder.start(settings, simulated=True, overwrite=overwrite)
        work.check_resumable(settings, simulated=True)
    whole = settings.model_dump(mode="json")
    return replace(job, settings=whole, out=str(folder.path), resume=resume, rewind=rewind, overwrite=overwrite)


def checked_job(experiments: list[Settings], out: Path | None, *, begun: bool = False) -> Job:
    """What a run's job and a study's have in common, once their data has been read."""
    samples = find_data(experiments, _cache(out), begun=begun)
    nodes = max(len(settings.site_names) for settings in experiments)
    runtime, seconds = experiments[0].runtime, list(map(seconds_of, experiments, samples))
    if (workers := cells_at_once(runtime, nodes, seconds)) > 1:
        return Job(cache=str(_cache(out)), nodes=nodes, engine="direct", workers=workers)
    if not experiments[1:] and (forks := sites_at_once(experiments[0], seconds[0])) > 1:
        return Job(cache=str(_cache(out)), nodes=nodes, engine="direct", forks=forks)
    return Job(cache=str(_cache(out)), nodes=nodes, engine=choose_engine(runtime, nodes, seconds))


def _new_settings(given: Tree, out: Path | None) -> Settings:
    return going_on(settings_to_run(given).with_sites(DEFAULT_SITES), out)


def _settings_to_resume(folder: RunFolder, given: Tree | None, overrides: Tree) -> Settings:
    folder.check_started()
    if given is not None and not folder.to_resume().has_settings:
        return _new_settings(given, folder.path)
    before = validate(Settings, stored := folder.settings_to_resume())
    if given is not None:
        settings = settings_to_run(given, stored).with_sites(len(before.site_names))
    else:
        settings = validate(Settings, merge(stored, normalise(overrides, Path.cwd())))
    if settings.earlier and not before.earlier:
        raise SettingsError(f"cannot resume with --from: the run in {folder.path} began without it")
    if difference := first_difference(before.identity(), settings.identity()):
        raise SettingsError(f"cannot resume with changed settings: {difference}")
    return settings


def _cache(out: Path | None) -> Path:
    """On a cluster, the one folder known to be shared is the results'."""
    clustered = "RAY_ADDRESS" in os.environ and "FEDEKD_CACHE_DIR" not in os.environ
    return (out or Path("results")).absolute() / "cache" if clustered else cache_dir()


def refuse_if_running(out: Path | None) -> None:
    """A simulation holds its folder's lock only once its engine has started."""
    if out and out.resolve() in launch.simulations():
        raise FedeKDError(f"another run is writing to {out}: `fedekd stop` ends it")
