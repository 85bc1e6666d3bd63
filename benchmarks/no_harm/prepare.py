"""Six FashionMNIST sites that have nothing to teach one another, in two ways, under data/."""

from pathlib import Path

import numpy as np

from fedekd_app.config.loading import cache_dir, data_dir, load_settings
from fedekd_app.datasets.benchmarks import load_benchmark

DATA = Path(__file__).parent / "data"
SPLITS = {"train": slice(180), "val": slice(180, 240), "test": slice(240, None)}

if __name__ == "__main__":
    pool = load_benchmark("fashion-mnist", load_settings("fashion-mnist").task, data_dir(), cache_dir())["train"]
    rng = np.random.default_rng(0)
    DATA.mkdir(exist_ok=True)
    for site, rows in enumerate(rng.permutation(len(pool)).reshape(6, -1)):
        images, labels = pool.inputs[rows], pool.targets[rows]
        scrambled = images.reshape(len(rows), -1)[:, rng.permutation(28 * 28)].reshape(images.shape)
        for case, (inputs, targets) in {
            "pixels": (scrambled, labels),
            "labels": (images, rng.permutation(10)[labels]),
        }.items():
            arrays = {f"{split}_images": inputs[part] for split, part in SPLITS.items()}
            arrays |= {f"{split}_labels": targets[part] for split, part in SPLITS.items()}
            np.savez(DATA / f"{case}-{site}.npz", **arrays)
