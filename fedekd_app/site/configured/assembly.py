"""One fold of a site's samples, with the splits and the scaling that any earlier run gave it."""

from dataclasses import replace

from fedekd_app.config.settings import Settings
from fedekd_app.config.site import Site
from fedekd_app.data.pool import Selection
from fedekd_app.data.site_data import SiteData
from fedekd_app.data.splits.persistent import with_kept_splits
from fedekd_app.data.splits.register import Register, keys_of
from fedekd_app.data.splits.splitters import splitter
from fedekd_app.site.configured.warm_start import EarlierFit


def assemble(
    settings: Settings, name: str, site: Site, part: dict[str, Selection], moved: int, earlier: EarlierFit | None
) -> SiteData:
    task, noised = settings.task, bool(settings.privacy.epsilon)
    own_files, scaling = bool(site.data) and not settings.data.name, earlier.scaling if earlier else None
    if earlier and own_files:
        assign = None if settings.cross_validation or noised else splitter(settings, name, "splits")
        part, found = with_kept_splits(part, task, earlier.scaling, earlier.register, assign, noised=noised)
    data = SiteData.assemble(name, task, part, moved, keep_numbers=noised, scaling=scaling)
    if not own_files:
        if earlier:
            earlier.check_unchanged(data)
        return data
    register = Register.of({split: keys_of(task, data.scaling, *own[:2]) for split, own in part.items()})
    return replace(data, register=earlier.register.followed_by(register, found) if earlier else register)
