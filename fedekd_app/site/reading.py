"""A site's samples, with every warning about them. This needs no torch, so a command can show them at once."""

import logging
from pathlib import Path

from fedekd_app.config.settings import Settings
from fedekd_app.config.site import Site
from fedekd_app.data import prepare
from fedekd_app.data.pool import SPLITS, Selection
from fedekd_app.evaluation.intervals import FEWEST_FOR_INTERVAL

log = logging.getLogger("fedekd.site")


def read_samples(settings: Settings, name: str, site: Site, cache: Path) -> tuple[dict[str, Selection], int]:
    selections, moved = prepare.select(settings, name, site, cache)
    tested = (selections[split] for split in (SPLITS if settings.cross_validation else ["test"]))
    count = sum(len(rows) if pool.patients is None else len(set(pool.patients[rows])) for pool, rows, _ in tested)
    if count < FEWEST_FOR_INTERVAL:
        log.warning("with fewer than %d test samples or patients, this site's Δ gets no interval", FEWEST_FOR_INTERVAL)
    return selections, moved
