"""Label files as they are published, and the patients in them."""

import re
import shutil
import tomllib

import numpy as np
import pytest
from PIL import Image

from fedekd_app.config.loading import cache_dir, load_settings
from fedekd_app.config.site import Site
from fedekd_app.data.questions import collected_warnings
from fedekd_app.data.sources import list_images, read_labelled
from fedekd_app.errors import DataError
from fedekd_app.site.configured.site_samples import read_samples
from fedekd_app.tasks.classification import Classification

TASK = Classification(classes=("a", "b"), image=(1, 8, 8))


def images(root, names):
    """Each is noise, with its number in its first pixel."""
    for number, name in enumerate(names):
        pixels = np.random.default_rng(number).integers(256, size=(8, 8), dtype=np.uint8)
        pixels[0, 0] = number
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(root / name, "PNG")


def read(root, lines, task=TASK, **site):
    (root / "labels.csv").write_text("\n".join(lines))
    return read_labelled(root / "labels.csv", task, Site(**site), cache_dir())


def numbers(pool):
    return pool.inputs[:, 0, 0, 0].tolist()


@pytest.mark.parametrize(
    ("column", "listed", "stored"),
    [
        ("id_code", "00{}e1", "train_images/00{}e1.png"),
        ("Image Index", "{}.png", "images_00{}/images/{}.png"),
        ("Path", "set-v1.0/train/p{}/view.png", "train/p{}/view.png"),
        ("file", r"D:\export\scans\{}.PNG", "scans/{}.png"),
        ("uid", "1.2.840.{}", "1.2.840.{}.png"),
        ("number", "1{}.0", "1{}.png"),
    ],
)
def test_ids_find_their_files(column, listed, stored, tmp_path):
    images(tmp_path, [stored.replace("{}", str(number)) for number in range(4)])
    pool = read(tmp_path, [f"label,{column}", *(f"{'ab'[n % 2]},{listed.format(n)}" for n in (3, 0, 1))])
    assert numbers(pool) == [3, 0, 1] and pool.targets.tolist() == [1, 0, 1]


def test_a_namesake_never_stands_in_for_a_file(tmp_path):
    images(tmp_path, ["scans/x.png", "scans/y.png", "masks/x.png", "masks/y.png", "y.png"])
    with pytest.raises(DataError, match=r"line 2, column 'id': 'x' could be .*image-dir or ignore"):
        read(tmp_path, ["id,label", "x,a", "y,b"])
    assert numbers(read(tmp_path, ["id,label", "x,a", "y,b"], image_dir=tmp_path / "scans")) == [0, 1]
    assert numbers(read(tmp_path, ["id,label", "x,a"], ignore="masks")) == [0]
    with pytest.raises(DataError, match=r"line 2, column 'image': 'x\.png' is not among the files"):
        read(tmp_path, ["image,label", "x.png,a", "y.png,b"])
    with pytest.raises(DataError, match="both lead to"):
        read(tmp_path, ["image,label", "p1/x.png,a", "p2/x.png,b"], image_dir=tmp_path / "scans")
    with pytest.raises(DataError, match="'one' and 'other' all name images; set the site's image-column"):
        read(tmp_path, ["one,other,label", "scans/x,masks/x,a"])
    assert numbers(read(tmp_path, ["one,other,label", "scans/x,masks/x,a"], image_column="other")) == [2]


def test_one_hot_columns(tmp_path):
    images(tmp_path, ["x.png", "y.png"])
    assert read(tmp_path, ["image,B,A", "x,1.0,0.0", "y,0.0,1.0"]).targets.tolist() == [1, 0]
    with pytest.raises(DataError, match=r"line 3 marks a and b.*multi-label"):
        read(tmp_path, ["image,a,b", "x,1,0", "y,1,1"])
    with pytest.raises(DataError, match=r"line 3 marks none.*skip-unlabelled"):
        read(tmp_path, ["image,a,b,c", "x,1,0,0", "y,0,0,1"])


def test_several_rows_for_an_image_are_one_sample(tmp_path):
    images(tmp_path, ["x.png", "y.png", "z.png"])
    rows = ["patientId,box,Target", "x,1,a", "y,1,b", "y,2,b", "z,1,a"]
    assert numbers(read(tmp_path, rows)) == [0, 1, 2]
    with pytest.raises(DataError, match=r"line 6, .*'x' has another label on line 2.*skip-unlabelled"):
        read(tmp_path, [*rows, "x,2,b"])
    assert numbers(read(tmp_path, [*rows, "x,2,b"], skip_unlabelled=True)) == [1, 2]
    with pytest.raises(DataError, match="is in another split on line 2"):
        read(tmp_path, ["image,label,split", "x,a,train", "x.png,a,test"])


def split(root, **site):
    """The images' numbers by split, and the warnings."""
    settings = load_settings(None, {"task": TASK.model_dump(), "sites": {"s": {"data": str(root), **site}}})
    with collected_warnings() as found:
        selections, _ = read_samples(settings, "s", settings.sites["s"], cache_dir(), strict=False)
    return [pool.inputs[rows, 0, 0, 0] for pool, rows, _ in selections.values()], "\n".join(
        text for text in found if "no interval" not in text
    )


def paired(root, name):
    images(root, [f"{'ab'[n // 2 % 2]}/{name.format(n // 2, n % 2, ('left', 'right')[n % 2])}" for n in range(20)])
    return root


def whole(splits):
    return sum(len(set(part // 2)) for part in splits) == 10


@pytest.mark.parametrize("name", ["patient0{}/study{}/v.png", "sub-{}_run-{}.png", "{0}_{2}.png", "XK{}/{}.png"])
def test_patients_are_found_in_paths(name, tmp_path):
    assert whole(split(paired(tmp_path, name))[0]) and not whole(split(tmp_path, patient=False)[0])


def test_a_path_that_may_show_the_patient_gets_its_pattern(tmp_path):
    splits, found = split(paired(tmp_path, "CNV-10{}-{}.png"))
    assert not whole(splits)
    splits, found = split(tmp_path, **tomllib.loads(re.search(r"patient-pattern = ('.*?'|\".*?\")", found)[0]))
    assert whole(splits) and not found
    with pytest.raises(DataError, match=r"finds no patient in 'a/CNV-100-0\.png'"):
        split(tmp_path, patient_pattern=r"DME-(\d+)")


@pytest.mark.parametrize("pattern", [r"^(\d+)_", r"ward/(\w+)/"])
def test_a_pattern_may_fit_the_id_or_the_path(pattern, tmp_path):
    images(tmp_path, [f"batch1/ward/{n // 2}/{n // 2}_{n}.png" for n in range(4)])
    pool = read(tmp_path, ["id,label", *(f"{n // 2}_{n},a" for n in range(4))], patient_pattern=pattern)
    assert pool.patients.tolist() == ["0", "0", "1", "1"]


def test_a_leak_in_the_sources_own_splits_is_named(tmp_path):
    paired(tmp_path / "train", "patient{}_{}.png")
    shutil.copytree(tmp_path / "train/a", tmp_path / "test/b", ignore=shutil.ignore_patterns("*[1-9]*"))
    again = np.array(Image.open(tmp_path / "train/a/patient2_0.png"))
    Image.fromarray(again ^ 1).save(tmp_path / "test/b/again.png")
    (tmp_path / "val/a").mkdir(parents=True)
    Image.fromarray(again.T).save(tmp_path / "val/a/other.png")
    found = split(tmp_path)[1]
    assert "1 possible patient(s), such as 'patient0'" in found
    assert "have a duplicate with another label: test/b/patient0_0.png = train/a/patient0_0.png" in found
    assert "test/b/again.png ≈ train/a/patient2_0.png" in found and "other.png" not in found


@pytest.mark.parametrize("mask", ["a/0_mask.png", "a/Segmentations/0.png", "a/outline.png"])
def test_masks_are_named_and_can_be_ignored(mask, tmp_path):
    images(tmp_path, [f"{'ab'[n % 2]}/{n}.png" for n in range(6)])
    (tmp_path / mask).parent.mkdir(exist_ok=True)
    Image.fromarray(np.tri(40, dtype=np.uint8) * 255).save(tmp_path / mask)
    found = split(tmp_path)[1]
    assert "1 of 7 images look like masks" in found
    splits, found = split(tmp_path, ignore=found.partition("ignore = ")[2].strip('[]"'))
    assert sum(map(len, splits)) == 6 and not found


def test_a_first_row_is_never_lost_as_a_header(tmp_path):
    images(tmp_path, [f"x{number}.png" for number in range(4)])
    with collected_warnings() as found:
        pool = read(tmp_path, ["x0,a", "x1,b", "x2,a"], columns={"column 2": "label"})
    assert numbers(pool) == [0, 1, 2] and pool.targets.tolist() == [0, 1, 0]
    assert "line 1 looks like data" in found[0]
    with pytest.raises(DataError, match=r"no column 'label'.* no header, so it has: column 1, column 2"):
        read(tmp_path, ["x0,a", "x1,b", "x2,a"])
    with pytest.raises(DataError, match="line 1 names the image 'x0' where a header should be"):
        read(tmp_path, ["x0,b", "x1,a", "x2,a"], columns={"b": "label"})
    (tmp_path / "new.csv").write_text("x2.png\nx3.png\n")
    assert list_images(tmp_path / "new.csv", Site())[0] == ["x2.png", "x3.png"]


def test_ids_that_lost_their_zeros_find_their_files_once_the_column_is_named(tmp_path):
    images(tmp_path, ["0000.png", "0007.png", "0010.png", "1000.png"])
    lines = ["id,label", "10,a", "0,b", "7,a", "1000,b"]
    with pytest.raises(DataError, match="set the site's image-column"):
        read(tmp_path, lines)
    assert numbers(read(tmp_path, lines, image_column="id")) == [2, 0, 1, 3]
