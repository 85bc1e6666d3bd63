"""Finding a benchmark's official files, and fetching them where they are missing."""

from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

from fedekd_app.config.catalogue import MEDMNIST, medmnist_info
from fedekd_app.errors import DataError
from fedekd_app.storage.files import lock

IDX_FILES = ("train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte")
CIFAR_ARCHIVE, CIFAR_FOLDER, CIFAR_IMAGES = "cifar-10-python.tar.gz", "cifar-10-batches-py", "cifar-10"
DEBIAN_FASHION = Path("/usr/share/datasets/fashion-mnist")
_TIMEOUT_SECONDS = 30.0  # of silence, however long the whole takes


class Remote(NamedTuple):
    url: str
    md5: str


def benchmark_files(name: str, folder: Path, side: int = 28) -> list[Path]:
    """The files that a benchmark is read from. One that is already there is never fetched or written beside."""
    if name in MEDMNIST:
        file = f"{name}_{side}.npz".replace("_28.", ".")
        return [_find([folder, folder / "medmnist"], [file]) or _download(name, folder / file)]
    if name == "fashion-mnist":
        places = [folder, folder / "fashion-mnist", folder / "FashionMNIST" / "raw", DEBIAN_FASHION]
        return [_find(places, [file, f"{file}.gz"]) or _download(name, folder / f"{file}.gz") for file in IDX_FILES]
    if name == "cifar-10":
        if archive := _find([folder], [CIFAR_FOLDER, CIFAR_ARCHIVE]):
            return [archive]
        return sorted(folder.glob(f"{CIFAR_IMAGES}/t*/[!.]*/")) or [_download(name, folder / CIFAR_ARCHIVE)]
    return []


def _find(places: list[Path], names: list[str]) -> Path | None:
    return next((place / name for place in places for name in names if (place / name).exists()), None)


def official(name: str, file: str) -> Remote:
    if name in MEDMNIST:
        size = file.removeprefix(name).removesuffix(".npz")
        return Remote(medmnist_info()[name][f"url{size}"], medmnist_info()[name][f"MD5{size}"])
    from torchvision.datasets import CIFAR10, FashionMNIST

    if name == "cifar-10":
        return Remote(CIFAR10.url, CIFAR10.tgz_md5)
    return Remote(FashionMNIST.mirrors[0] + file, dict(FashionMNIST.resources)[file])


def _download(name: str, path: Path) -> Path:
    import pooch

    remote = official(name, path.name)
    downloader = pooch.HTTPDownloader(progressbar=True, timeout=_TIMEOUT_SECONDS)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with lock(path.with_name(f".{path.name}.lock")):
            pooch.retrieve(remote.url, f"md5:{remote.md5}", path.name, path.parent, downloader=downloader)
    except (OSError, ValueError) as error:
        address = urlsplit(remote.url)
        variable = f"{address.scheme}_proxy"
        proxied = address.scheme in getproxies() and not proxy_bypass(address.netloc)
        route = f"through the proxy in {variable}" if proxied else f"with no proxy, which {variable} would name"
        raise DataError(
            f"could not download {path.name} {route} ({error}). Fetch {remote.url}, whose MD5 is {remote.md5}, "
            f"and put it in {path.parent} as {path.name}"
        ) from error
    return path
