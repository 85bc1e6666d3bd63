"""Finding a benchmark's official files, and fetching them where they are missing."""

from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from fedekd_app.config.catalogue import MEDMNIST, medmnist_info
from fedekd_app.errors import DataError
from fedekd_app.files import replacing

IDX_FILES = ("train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte")
CIFAR_ARCHIVE, CIFAR_FOLDER = "cifar-10-python.tar.gz", "cifar-10-batches-py"
DEBIAN_FASHION = Path("/usr/share/datasets/fashion-mnist")


class Remote(NamedTuple):
    url: str
    md5: str


def benchmark_files(name: str, folder: Path) -> list[Path]:
    """The files that a benchmark is read from. One that is already there is never fetched or written beside."""
    if name in MEDMNIST:
        return [_find([folder, folder / "medmnist"], [f"{name}.npz"]) or _download(name, folder / f"{name}.npz")]
    if name == "fashion-mnist":
        places = [folder, folder / "fashion-mnist", folder / "FashionMNIST" / "raw", DEBIAN_FASHION]
        return [_find(places, [file, f"{file}.gz"]) or _download(name, folder / f"{file}.gz") for file in IDX_FILES]
    if name == "cifar-10":
        return [_find([folder], [CIFAR_FOLDER, CIFAR_ARCHIVE]) or _download(name, folder / CIFAR_ARCHIVE)]
    return []


def _find(places: list[Path], names: list[str]) -> Path | None:
    return next((place / name for place in places for name in names if (place / name).exists()), None)


def official(name: str, file: str) -> Remote:
    if name in MEDMNIST:
        return Remote(medmnist_info()[name]["url"], medmnist_info()[name]["MD5"])
    from torchvision.datasets import CIFAR10, FashionMNIST

    if name == "cifar-10":
        return Remote(CIFAR10.url, CIFAR10.tgz_md5)
    return Remote(FashionMNIST.mirrors[0] + file, dict(FashionMNIST.resources)[file])


def _download(name: str, path: Path) -> Path:
    from torchvision.datasets.utils import download_url

    remote = official(name, path.name)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{path.name}.lock")):
            if not path.exists():
                with replacing(path) as scratch:
                    download_url(remote.url, scratch.parent, scratch.name, remote.md5)
    except Exception as error:
        raise DataError(
            f"could not download {path.name} ({error}). Fetch {remote.url}, whose MD5 is {remote.md5}, "
            f"and put it in {path.parent} as {path.name}"
        ) from error
    return path
