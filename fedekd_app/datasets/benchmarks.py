"""Reading the named benchmarks into pools, one for each official split."""

import gzip
import tarfile
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fedekd_app.config.catalogue import COLLECTIONS, MEDMNIST
from fedekd_app.config.site import Site
from fedekd_app.data.cache import cached, stamps
from fedekd_app.data.images.npz import read_npz
from fedekd_app.data.pool import SPLITS, Pool, mapped
from fedekd_app.datasets import downloads
from fedekd_app.errors import DataError
from fedekd_app.tasks.task import Task

Arrays = Iterator[tuple[str, np.ndarray, np.ndarray]]


def load_benchmark(name: str, task: Task, folder: Path, cache: Path) -> dict[str, Pool]:
    if name in COLLECTIONS:
        from fedekd_app.datasets.collections import read_collection

        return {"train": read_collection(name, folder, task, cache)}
    files = downloads.benchmark_files(name, folder, task.input_shape[-1])

    def fill(entry: Path) -> None:
        for split, inputs, targets in _read(name, files, task):
            if task.image:
                inputs = inputs.reshape(*inputs.shape[:3], -1)
                if inputs.dtype != np.uint8 or inputs.shape != (len(targets), *task.image[1:], task.image[0]):
                    raise DataError(f"{files[0]}: {name} has one {task.image} image a label, but found {inputs.shape}")
            if targets.ndim > 1:
                raise DataError(f"{files[0]}: {name} has one label an image, but found {targets.shape[1]}")
            if task.has_classes and not 0 <= targets.min() <= targets.max() < task.outputs:
                raise DataError(f"{files[0]}: {name} has {task.outputs} classes, but found label {targets.max()}")
            np.save(entry / f"{split}-inputs.npy", np.ascontiguousarray(inputs))
            np.save(entry / f"{split}-targets.npy", targets.astype(task.target_type))

    entry = cached(cache, [name, *map(str, files)], stamps(files), fill)
    return {
        split: Pool(mapped(entry / f"{split}-inputs.npy"), np.load(entry / f"{split}-targets.npy"))
        for split in SPLITS
        if (entry / f"{split}-inputs.npy").exists()
    }


def _read(name: str, files: list[Path], task: Task) -> Arrays:
    if name in MEDMNIST:
        yield from read_npz(files[0])
    elif name == "fashion-mnist":
        yield "train", _idx(files[0]), _idx(files[1])
        yield "test", _idx(files[2]), _idx(files[3])
    elif name == "cifar-10" and files[0].name not in (downloads.CIFAR_ARCHIVE, downloads.CIFAR_FOLDER):
        yield from _class_folders(files[0].parent.parent, task)
    elif name == "cifar-10":
        yield from _cifar(files[0])
    else:
        from sklearn.datasets import load_diabetes, load_digits

        if name == "digits":
            digits = load_digits()
            yield "train", np.rint(digits.images * (255 / 16)).astype(np.uint8), digits.target
        else:
            inputs, targets = load_diabetes(return_X_y=True, scaled=False)
            yield "train", inputs, targets


def _idx(path: Path) -> np.ndarray:
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)
    except (OSError, EOFError, ValueError, IndexError, zlib.error) as error:
        raise DataError(f"{path} is not a whole IDX file ({error}): delete it, or replace it") from error


def _class_folders(root: Path, task: Task) -> Arrays:
    from fedekd_app.data.sources import read_labelled

    with tempfile.TemporaryDirectory() as scratch:
        for split in ("train", "test"):
            pool = read_labelled(root / split, task, Site(patient=False), Path(scratch))
            yield split, np.array(pool.inputs), pool.targets


def _cifar(path: Path) -> Arrays:
    """These files are pickles, so torchvision opens them only if they match the official checksums."""
    from torchvision.datasets import CIFAR10

    with tempfile.TemporaryDirectory() as scratch:
        try:
            if path.is_file():
                with tarfile.open(path) as archive:
                    archive.extractall(scratch, filter="data")
            for split in ("train", "test"):
                dataset = CIFAR10(scratch if path.is_file() else path.parent, train=split == "train")
                yield split, dataset.data, np.array(dataset.targets)
        except (RuntimeError, tarfile.TarError, EOFError) as error:
            raise DataError(
                f"{path} does not match the official CIFAR-10 checksums: delete it, or replace it"
            ) from error
