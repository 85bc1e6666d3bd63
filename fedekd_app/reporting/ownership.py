from collections.abc import Iterable
from pathlib import Path

from fedekd_app.reporting import layout
from fedekd_app.storage import manifest

SETTINGS, MANIFEST, VERDICT, SAMPLES = (
    {name: 0} for name in ("settings.json", "study.json", "verdict.json", "test.csv")
)
MODEL, SITE_REPORT, EVALUATION = map(dict.fromkeys, (layout.MODEL, layout.SITE_REPORT, layout.EVALUATION))


def ours(folder: Path, names: Iterable[str], *, empty: bool) -> bool:
    return any(manifest.is_ours(folder / name) for name in names)


def refuse_obstacles(folder: Path, names: Iterable[str]) -> None:
    manifest.refuse_obstacles(folder, *names)
