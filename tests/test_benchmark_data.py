import gzip
import hashlib
import http.server
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import needs_real_data, run, tiny

from fedekd_app.config.catalogue import MEDMNIST, medmnist_info
from fedekd_app.config.loading import cache_dir, expand, load_settings
from fedekd_app.config.site import Site
from fedekd_app.data.splits import partition
from fedekd_app.datasets import downloads
from fedekd_app.datasets.benchmarks import load_benchmark
from fedekd_app.datasets.selection import prepare
from fedekd_app.errors import DataError

pytestmark = pytest.mark.usefixtures("no_pages")

RNG = np.random.default_rng(0)


def benchmark(name, folder):
    return load_benchmark(name, load_settings(None, {"data": {"name": name}}).task, folder, cache_dir())


def shares(changes):
    settings = load_settings(None, expand(changes))
    return [prepare(settings, name, Site(), cache_dir()).splits for name in settings.site_names]


def test_an_impossible_split_fails_at_once():
    with pytest.raises(DataError, match=r"100 samples.*20 sites 10 each: lower data\.sites"):
        partition.assign_sites(np.zeros(100), 20, 0.5, 10, RNG)


def test_an_extreme_split_is_repaired_and_says_so():
    owner, moved = partition.assign_sites(np.arange(2000) % 10, 50, 0.01, 10, RNG)
    assert np.bincount(owner, minlength=50).min() == 10 and moved > 0


@given(st.integers(1, 8), st.sampled_from([None, 0.01, 0.5, 100]), st.integers(0, 99))
def test_every_sample_goes_to_one_site(sites, alpha, seed):
    owner, _ = partition.assign_sites(np.arange(200) % 4, sites, alpha, 10, np.random.default_rng(seed))
    sizes = np.bincount(owner)
    assert (len(sizes), sizes.sum()) == (sites, 200) and sizes.min() >= 10


@pytest.mark.parametrize("kind", ["label", "covariate", "iid"])
def test_sites_and_splits_share_no_sample(kind):
    sites = shares({"data.partition": kind, "data.alpha": 0.1})
    rows = np.concatenate([split.rows for site in sites for split in site.values()])
    assert sorted(rows) == list(range(1797))
    commonest = np.mean([np.bincount(site["train"].targets).max() / len(site["train"]) for site in sites])
    assert (commonest < 0.2) == (kind == "iid")


def test_tuning_never_sees_the_test_samples():
    for tuning, final in zip(shares({"data.test": "validation"}), shares({}), strict=True):
        assert not set(final["test"].rows) & {row for split in tuning.values() for row in split.rows}


def write_idx(path, array):
    content = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.astype(np.uint8).tobytes()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_fashion_mnist_is_read_in_place_and_scored_on_the_sites_mix(suffix, tmp_path):
    images, labels = RNG.integers(256, size=(300, 28, 28)), np.arange(300) % 10
    for name, array in zip(downloads.IDX_FILES, (images, labels, images[:100], labels[:100]), strict=True):
        write_idx(tmp_path / f"{name}{suffix}", array)
    assert np.array_equal(benchmark("fashion-mnist", tmp_path)["train"].inputs[..., 0], images)
    assert len(list(tmp_path.iterdir())) == 4
    for site in shares({"data.name": "fashion-mnist", "data.dir": str(tmp_path), "data.test": "official"}):
        own = np.concatenate([site["train"].targets, site["validation"].targets])
        mix = np.bincount(site["test"].targets, site["test"].weights, minlength=10)
        np.testing.assert_allclose(mix, np.bincount(own, minlength=10) / len(own))


@pytest.mark.parametrize("name", MEDMNIST)
def test_medmnist_sets_by_name(name, tmp_path):
    info = medmnist_info()[name]
    images = RNG.integers(256, size=(12, 28, 28, *[3] * (info["n_channels"] == 3)), dtype=np.uint8)
    labels = (np.arange(12, dtype=np.uint8) % len(info["label"]))[:, None]
    np.savez(
        tmp_path / f"{name}.npz",
        **{f"{s}_{k}": v for s in ("train", "val", "test") for k, v in (("images", images), ("labels", labels))},
    )
    pool = benchmark(name, tmp_path)["test"]
    assert pool.inputs.shape == (12, 28, 28, info["n_channels"]) and np.array_equal(pool.targets, labels[:, 0])


@pytest.mark.parametrize("side", [64, 128, 224])
def test_medmnist_comes_in_larger_sizes(side, tmp_path):
    images, labels = RNG.integers(256, size=(2, side, side), dtype=np.uint8), np.array([[0], [1]])
    np.savez(tmp_path / f"breastmnist_{side}.npz", train_images=images, train_labels=labels)
    task = load_settings(None, expand({"data.name": "breastmnist", "task.image": [1, side, side]})).task
    assert np.array_equal(load_benchmark("breastmnist", task, tmp_path, cache_dir())["train"].inputs[..., 0], images)
    remote = downloads.official("breastmnist", f"breastmnist_{side}.npz")
    assert f"breastmnist_{side}.npz" in remote.url and remote.md5 == medmnist_info()["breastmnist"][f"MD5_{side}"]


def test_busi_leaves_its_masks_out_and_keeps_a_lesions_frames_together(tmp_path):
    images = RNG.integers(200, size=(3, 40, 40), dtype=np.uint8)
    files = {"benign (1)": images[0], "benign (2)": images[0] + 9, "benign (1)_mask": images[1] // 199}
    for name, pixels in (files | {"normal (1)": images[1], "malignant (1)": images[2]}).items():
        (folder := tmp_path / "archive" / "Dataset_BUSI_with_GT" / name.split()[0]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{name}.png")
    pool = benchmark("busi", tmp_path)["train"]
    assert (pool.targets.tolist(), pool.patients.tolist()) == ([1, 1, 2, 0], [0, 0, 1, 2])
    with pytest.raises(DataError, match=r"OCT\.csv"):
        benchmark("oct-dme", tmp_path)


def test_a_shared_test_set_has_no_patient_of_any_site(tmp_path):
    names = [f"{patient}_{eye}_o_1" for patient in range(1000, 1040) for eye in ("OD", "OI")]
    (tmp_path / "OCT" / "OCT1").mkdir(parents=True)
    (tmp_path / "OCT.csv").write_text("\n".join(["Name,DME", *(f"{name},{int(name[3]) % 2}" for name in names)]))
    for name in names:
        Image.fromarray(RNG.integers(256, size=(8, 8), dtype=np.uint8)).save(tmp_path / "OCT" / "OCT1" / f"{name}.jpg")
    data = {"name": "oct-dme", "dir": str(tmp_path), "test": "shared", "sites": 2, "partition": "iid", "min-samples": 5}
    settings = load_settings(None, {"data": data, "task": {"image": [1, 8, 8]}})
    sites = [prepare(settings, name, Site(), cache_dir()).splits for name in settings.site_names]
    tested = {name[:4] for site in sites for name in site["test"].ids}
    trained = {name[:4] for site in sites for split in ("train", "validation") for name in site[split].ids}
    assert (len(tested), len(trained), len(tested | trained)) == (12, 28, 40)


@pytest.mark.slow
def test_cifar_is_unpickled_only_with_the_right_checksums(tmp_path, monkeypatch):
    from torchvision.datasets import CIFAR10

    planes = RNG.integers(256, size=(4, 3, 32, 32), dtype=np.uint8)
    batch = {"data": planes.reshape(4, -1), "labels": [0, 3, 9, 1], "label_names": list("0123456789")}
    (tmp_path / downloads.CIFAR_FOLDER).mkdir()
    for name in ("data_batch_1", "test_batch", "batches.meta"):
        (tmp_path / downloads.CIFAR_FOLDER / name).write_bytes(pickle.dumps(batch))
    with pytest.raises(DataError, match="official CIFAR-10 checksums"):
        benchmark("cifar-10", tmp_path)
    md5 = hashlib.md5(pickle.dumps(batch)).hexdigest()
    monkeypatch.setattr(CIFAR10, "train_list", [["data_batch_1", md5]])
    monkeypatch.setattr(CIFAR10, "test_list", [["test_batch", md5]])
    monkeypatch.setitem(CIFAR10.meta, "md5", md5)
    assert np.array_equal(benchmark("cifar-10", tmp_path)["train"].inputs, planes.transpose(0, 2, 3, 1))


def test_cifar_as_image_files_keeps_its_official_splits_and_sees_a_new_image(tmp_path):
    names = load_settings(None, {"data": {"name": "cifar-10"}}).task.classes
    planes = RNG.integers(256, size=(21, 32, 32, 3), dtype=np.uint8)
    for index, plane in enumerate(planes):
        if index == 20:
            assert len(benchmark("cifar-10", tmp_path)["train"]) == 10
        folder = tmp_path / "cifar-10" / ("train", "test")[index // 10 % 2] / names[index % 10]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(plane).save(folder / f"{index}.png")
    pools = benchmark("cifar-10", tmp_path)
    assert np.array_equal(pools["test"].inputs, planes[10:20]) and pools["test"].targets.tolist() == [*range(10)]
    assert len(pools["train"]) == 11


def photograph(path, grade):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (20, 16), (50 * grade, 0, 0)).save(path)


def kaggle(root):
    eyes = [(f"{patient}_{eye}", patient % 5) for patient in range(20) for eye in ("left", "right")]
    for name, grade in eyes:
        photograph(root / "train" / f"{name}.jpeg", grade)
    (root / "trainLabels.csv").write_text("image,level\n" + "".join(f"{name},{grade}\n" for name, grade in eyes))


def aptos(root):
    for grade in range(5):
        photograph(root / "train_images" / f"00012345e67{grade}.png", grade)
    (root / "train.csv").write_text(
        "id_code,diagnosis\n" + "".join(f"00012345e67{grade},{grade}\n" for grade in range(5))
    )


def idrid(root):
    for grade in range(5):
        photograph(root / "1. Original Images" / "a. Training Set" / f"IDRiD_00{grade}.jpg", grade)
        photograph(root / "1. Original Images" / "b. Testing Set" / f"IDRiD_00{grade}.jpg", 0)
    rows = [
        "Image name,Retinopathy grade,Risk of macular edema ",
        *(f"IDRiD_00{grade},{grade},0" for grade in range(5)),
    ]
    (root / "2. Groundtruths").mkdir()
    (root / "2. Groundtruths" / "a. IDRiD_Disease Grading_Training Labels.csv").write_text(
        "".join(row + "," * 9 + "\r\n" for row in rows)
    )


def by_grade(root):
    for grade, name in enumerate(["No_DR", "Mild", "Moderate", "Severe", "Proliferate_DR"]):
        photograph(root / name / f"{grade}.png", grade)


def whole_idrid(root):
    idrid(root / "archive" / "B. Disease Grading" / "B. Disease Grading")
    for grade in range(5):
        photograph(root / "archive" / "C. Localization" / "a. Training Set" / f"IDRiD_00{grade}.jpg", 0)


def unzipped_kaggle(root):
    kaggle(root)
    (root / "trainLabels.csv").rename(root / "labels")
    (root / "trainLabels.csv").mkdir()
    (root / "labels").rename(root / "trainLabels.csv" / "trainLabels.csv")


def by_split(root):
    by_grade(root / "a" / "b" / "train")
    photograph(root / "a" / "b" / "test" / "No_DR" / "0.png", 4)


@pytest.mark.parametrize("layout", [kaggle, aptos, idrid, by_grade, whole_idrid, unzipped_kaggle, by_split])
def test_retinopathy_layouts(layout, tmp_path):
    layout(tmp_path)
    pool = benchmark("diabetic-retinopathy", tmp_path)["train"]
    assert set(pool.targets) == {0, 1, 2, 3, 4}
    np.testing.assert_allclose(pool.inputs[:, 0, 0, 0], 50 * pool.targets, atol=3)


def test_no_patient_spans_sites_or_splits(tmp_path):
    kaggle(tmp_path)
    sites = shares(
        {"data.name": "diabetic-retinopathy", "data.dir": str(tmp_path), "data.sites": 2, "data.min-samples": 5}
    )
    patients = [{name.partition("_")[0] for name in split.ids} for site in sites for split in site.values()]
    assert sum(map(len, patients)) == 20


def test_a_failed_download_says_what_to_put_where_and_caches_nothing(tmp_path, monkeypatch):
    content, answers = b"whole file" * 100, [503, "half"]

    class Mock(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(503 if answers[0] == 503 else 200)
            self.end_headers()
            self.wfile.write(content[: 500 if answers[0] == "half" else None])

        do_HEAD = do_GET  # noqa: N815

    md5, path = hashlib.md5(content).hexdigest(), tmp_path / "octmnist.npz"
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Mock) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(
            downloads, "official", lambda *_: downloads.Remote(f"http://127.0.0.1:{server.server_port}/f", md5)
        )
        for answers[0] in (503, "half"):
            with pytest.raises(DataError, match=f"{md5}.*{tmp_path} as octmnist.npz"):
                downloads.benchmark_files("octmnist", tmp_path)
            assert [file for file in tmp_path.iterdir() if file.suffix != ".lock"] == []
        answers[0] = 200
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(downloads.benchmark_files, ["octmnist"] * 4, [tmp_path] * 4)) == [[path]] * 4
        server.shutdown()
    assert path.read_bytes() == content
    assert downloads.benchmark_files("octmnist", tmp_path) == [path]


@needs_real_data
@pytest.mark.slow
def test_the_real_retinamnist(tmp_path):
    result = run(
        tmp_path, tiny({"data.name": "retinamnist", "data.samples": 1080, "data.test": "official", "train.lr": 3e-4})
    )
    assert sum(site["n_train"] + site["n_validation"] for site in result["sites"].values()) == 1080
    assert result["metric"] == "rmse" and 0.8 < result["summary"]["mean_score"] < 1.5
