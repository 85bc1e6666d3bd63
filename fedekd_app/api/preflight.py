"""Reading a simulation's data before its engine starts, where progress and causes can be shown."""

import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from fedekd_app.config.catalogue import COLLECTIONS
from fedekd_app.config.loading import cache_dir, data_dir
from fedekd_app.config.sections import Privacy
from fedekd_app.config.settings import Settings
from fedekd_app.config.site import Site
from fedekd_app.datasets.downloads import benchmark_files
from fedekd_app.deploy.launch import cores
from fedekd_app.errors import DataError, FedeKDError, SettingsError
from fedekd_app.federation.startup import quick_imports
from fedekd_app.reporting.earlier_run import going_on_from_earlier


@contextmanager
def site_messages() -> Iterator[None]:
    """Show what a site would write to its own log, such as how far decoding has come."""
    log, handler = logging.getLogger("fedekd.site"), logging.StreamHandler()
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)


@contextmanager
def warnings_shown() -> Iterator[list[str]]:
    """A site's messages as they come, and its warnings at the end."""
    from fedekd_app.data.questions import collected_warnings

    with site_messages(), collected_warnings() as warnings:
        yield warnings
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)


def going_on(settings: Settings, out: Path | None) -> Settings:
    """Refuses, before anything is written, a simulation that cannot go on from its earlier run."""
    if not (settings := going_on_from_earlier(settings, out)).earlier:
        return settings
    with quick_imports():
        from fedekd_app.data.questions import collected_warnings
        from fedekd_app.site.configured.configured_site import ConfiguredSite
        from fedekd_app.site.configured.site_samples import read_samples

    for name in settings.site_names:
        site = ConfiguredSite(name, "", settings, settings.sites.get(name, Site()), Path(), cache_dir())
        try:
            with collected_warnings() as usual:  # `find_data` shows these
                read_samples(settings, name, site.own, site.cache)
            with collected_warnings() as warnings:
                site.split()
        except FedeKDError as error:
            raise type(error)(f"site {name}: {error}") from None
        for warning in [warning for warning in warnings if warning not in usual]:
            print(f"warning: site {name}: {warning}", file=sys.stderr)
    return settings


def find_data(experiments: Iterable[Settings], cache: Path, *, begun: bool = False) -> list[int]:
    """About how many samples each trains on. A run that has `begun` goes on, so its questions are only warnings."""
    from fedekd_app.datasets.shares import share_out

    experiments, samples = list(experiments), {}
    for settings in {repr((s.method, s.model, s.privacy)): s for s in experiments if s.privacy != Privacy()}.values():
        _check_privacy(settings)
    for settings in {_files_of(settings): settings for settings in experiments}.values():
        with site_messages():
            if settings.data.name in COLLECTIONS:
                from fedekd_app.datasets.collections import read_collection

                read_collection(settings.data.name, settings.data.dir or data_dir(), settings.task, cache)
            elif settings.data.name:
                benchmark_files(settings.data.name, settings.data.dir or data_dir(), settings.task.input_shape[-1])
            else:
                samples[_share_of(settings)] = _read_sites(settings, cache, strict=not begun)
    for settings in {_share_of(s): s for s in experiments if s.data.name}.values():
        # Also so that a partition which cannot be made starts no node.
        samples[_share_of(settings)] = int((share_out(settings, cache).owner >= 0).sum())
    encoded = [settings for settings in experiments if settings.model.encoder]
    for settings in {repr((_files_of(s), s.data, s.model.encoder, s.runtime, s.seed)): s for s in encoded}.values():
        _encode(settings, cache)
    return [samples[_share_of(settings)] for settings in experiments]


def _share_of(settings: Settings) -> str:
    return repr(settings.data.model_copy(update={"alpha": 1})) if settings.data.name else _files_of(settings)


def _files_of(settings: Settings) -> str:
    data, source = settings.data, settings.source
    return repr((data.name, data.dir, settings.sites, settings.task, source and (source, data)))


def _check_privacy(settings: Settings) -> None:
    with quick_imports():
        from fedekd_app.site.shared_model import check_shared, shared_architecture

    if (shared := shared_architecture(settings)) and not settings.has_vectors:
        check_shared(settings, shared[0])


def _encode(settings: Settings, cache: Path) -> None:
    """Here the encoder has every core and no time limit. The sites then find their features in the cache."""
    with quick_imports():
        import torch

        from fedekd_app.inference.local_encoder import encode_ahead

    torch.set_num_threads(1)
    with site_messages():
        encode_ahead(settings, cache, cores())


def _read_sites(settings: Settings, cache: Path, *, strict: bool) -> int:
    """Simulated sites are on this machine, so the warnings that go to their logs can be shown."""
    from fedekd_app.data.questions import collected_warnings
    from fedekd_app.site.configured.site_samples import compare_sites, read_samples

    samples = 0
    for name in settings.site_names:
        site = settings.sites.get(name, Site())
        if site.data is None and not settings.source:
            raise SettingsError(f"sites.{name}.data: say where this site's files are")
        try:
            with collected_warnings() as warnings:
                samples += len(read_samples(settings, name, site, cache, strict=strict)[0]["train"][1])
        except DataError as error:
            raise DataError(f"site {name}: {error}") from None
        for warning in warnings:
            print(f"warning: site {name}: {warning}", file=sys.stderr)
    if strict:
        compare_sites(settings, cache)
    return samples
