"""At a deployed site: whether the plan is right about its columns. A secure sum counts each column's holders by it."""

import numpy as np

from fedekd_app.config.notation import toml_value
from fedekd_app.config.settings import Settings
from fedekd_app.config.site import Site
from fedekd_app.data.pool import Pool
from fedekd_app.errors import DataError, RefusedError
from fedekd_app.tasks.task import Task


def check_lacks(settings: Settings, name: str, site: Site) -> None:
    settings.check_columns(site, "site.toml")
    planned = settings.sites.get(name, Site()).lacks
    if more := [column for column in planned if column not in site.lacks]:
        raise RefusedError(
            "lacks", f"the plan says that this site lacks {', '.join(more)}, and site.toml does not: make them agree"
        )
    if settings.privacy.secure_sum and (more := [column for column in site.lacks if column not in planned]):
        raise RefusedError(
            "lacks",
            f"the plan's secure sum counts on this site for {', '.join(more)}. Ask the coordinator to write "
            f"lacks = {toml_value(list(site.lacks))} under [sites.{name}]",
        )


def check_filled(settings: Settings, site: Site, task: Task, pool: Pool) -> None:
    """`task` is the site's own."""
    counted = set(settings.task.columns) - {*site.lacks, *settings.at_home} if settings.peers and site.data else ()
    for place, name in enumerate(task.columns):
        if name in counted and np.isnan(pool.inputs[:, place]).all():
            raise DataError(
                f"column {name!r} is empty, and the plan's secure sum counts on this site for it: add it to lacks, "
                "in site.toml and in the coordinator's experiment"
            )
