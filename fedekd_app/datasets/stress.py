"""A simulated site's data, spoiled as [stress] asks. Test labels stay true."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedekd_app.config.settings import Settings
from fedekd_app.data.cache import cached
from fedekd_app.data.pool import Selection, in_chunks, mapped

_BLUR = 0.05  # of the image's side
_DEGREES = 30
_NOISE = 50  # grey levels


def stressed(
    selections: dict[str, Selection], settings: Settings, site: str, cache: Path, rng: np.random.Generator
) -> dict[str, Selection]:
    stress, spoiled = settings.stress, dict(selections)
    for split in ("train", "validation"):
        pool, rows, weights = spoiled[split]
        if site in (*stress.shuffled_labels, *stress.noisy_labels):
            targets = pool.targets.copy()
            if site in stress.shuffled_labels:
                targets[rows] = rng.permutation(targets[rows])
            if share := stress.noisy_labels.get(site):
                wrong = rng.choice(rows, round(share * len(rows)), replace=False)
                targets[wrong] = settings.task.mistaken(targets[wrong], pool.targets[rows], rng)
            spoiled[split] = (replace(pool, targets=targets), rows, weights)
    if kind := stress.shifted_images.get(site):
        for split, (pool, rows, weights) in spoiled.items():
            spoiled[split] = (replace(pool, inputs=_shifted(pool.inputs, kind, cache)), rows, weights)
    return spoiled


def _shifted(images: np.ndarray, kind: str, cache: Path) -> np.ndarray:
    """The whole file is altered once, for every site and seed."""
    assert isinstance(images, np.memmap) and images.filename
    file = Path(images.filename)

    def fill(entry: Path) -> None:
        shift, done = _shift(kind), 0
        altered = np.lib.format.open_memmap(entry / "pixels.npy", "w+", np.uint8, images.shape)
        for chunk in in_chunks(images, np.arange(len(images))):
            altered[done : done + len(chunk)] = np.rint(shift(chunk.astype(np.float32))).clip(0, 255)
            done += len(chunk)
        altered.flush()

    # The decoded file lies in the cache too, under its source and then its content.
    return mapped(cached(cache, [kind, file.parents[1].name, file.name], file.parent.name, fill) / "pixels.npy")


def _shift(kind: str) -> Callable[[np.ndarray], np.ndarray]:
    from scipy import ndimage

    rng = np.random.default_rng(0)
    shifts: dict[str, Callable[[np.ndarray], np.ndarray]] = {
        "invert": lambda x: 255 - x,
        "fade": lambda x: 64 + x / 2,
        "blur": lambda x: ndimage.gaussian_filter(x, _BLUR * max(x.shape[1:3]), axes=(1, 2)),
        "rotate": lambda x: ndimage.rotate(x, _DEGREES, axes=(1, 2), reshape=False, order=1),
        "noise": lambda x: x + _NOISE * rng.standard_normal(x.shape, np.float32),
    }
    return shifts[kind]
