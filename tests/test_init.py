"""`fedekd init` writes settings under which the same files are read rightly."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from support import class_folders, cli

from fedekd_app import FedeKDError
from fedekd_app.config.loading import cache_dir, load_settings, load_site
from fedekd_app.data.sources import read_labelled
from fedekd_app.deploy.templates import SITE, WITHOUT_APPROVAL


def init(tmp_path, *arguments):
    cli("init", *arguments, "--out", tmp_path / "e.toml", "--accept-guesses")
    settings = load_settings(tmp_path / "e.toml")
    return settings, [read_labelled(site.data, settings.task, site, cache_dir()) for site in settings.sites.values()]


def visits(path, target="outcome", **changes):
    row = np.arange(40)
    columns = {
        "row_id": row,
        "MRN": 500 + row // 2,
        "seen": [f"2024-{1 + n % 12}-{1 + n // 2}" for n in row],
        target: ["yes", "no", "no", "no"] * 9 + ["", "", "yes", "no"],
        'age "y" [x]': [999, *range(41, 80)],
        "smoker": ["None", "light", "heavy", "", "None"] * 8,
        "stage": [1.0, 2.0] * 20,
        "days": 10 + row * 1.5,
    }
    path.parent.mkdir(exist_ok=True)
    pd.DataFrame(columns | changes).to_csv(path, index=False)
    return path


def test_tables_from_two_sites(tmp_path):
    north = visits(tmp_path / "north" / "data.csv", only_here=range(40))
    south = visits(
        tmp_path / "St. Mary's" / "data.csv", "Diagnosis", stage=[2, 3] * 20, part=["train"] * 30 + ["test"] * 10
    )
    settings, pools = init(tmp_path, north, south)
    task, age = settings.task, 'age "y" [x]'
    assert (task.target, task.classes, task.numeric) == ("outcome", ("no", "yes"), (age, "days"))
    assert task.categorical == {"smoker": ("None", "heavy", "light"), "stage": ("1", "2", "3")}
    assert task.scale[age] == (59, 11) and list(settings.sites) == ["north", "St-Mary-s"]
    assert [(len(pool), len(set(pool.patients)), np.isnan(pool.inputs[0, 0])) for pool in pools] == [(38, 19, True)] * 2
    assert pools[0].splits is None and np.bincount(pools[1].splits).tolist() == [30, 0, 8]
    assert (settings.folds, task.metric) == (1, "log-loss")  # one site has its own splits
    assert 'patient = "MRN"  # guess' in (tmp_path / "e.toml").read_text()
    settings, _ = init(tmp_path, visits(north, MRN=range(40)), "--target", "days")
    assert (settings.folds, settings.task.metric, settings.task.scale["days"]) == (5, "rmse", (39, 17))


def test_a_folder_with_its_label_file(tmp_path):
    root = tmp_path / "skin"
    for folder in ("images", "masks", "meta"):
        (root / folder).mkdir(parents=True)
    for number in range(12):
        Image.new("RGB", (90, 70), (200, 10 * number, 0)).save(root / "images" / f"IMG_{number}.jpg")
        Image.new("1", (90, 70)).save(root / "masks" / f"IMG_{number}.png")
    rows = (f"L{number // 2},IMG_{number},{('nv', 'mel')[number // 2 % 2]},{number}" for number in range(13))
    (root / "meta" / "about.csv").write_text("\n".join(["lesion_id,image_id,dx,age", *rows]))
    settings, (pool,) = init(tmp_path, root)
    assert (settings.task.image, settings.task.classes) == ((3, 64, 64), ("nv", "mel"))
    assert (len(pool), len(set(pool.patients))) == (12, 6)


@pytest.mark.parametrize(
    "rows",
    [
        ["Image Index,Finding Labels", "a0,Mass|Edema", "a1,No Finding", "a2,Mass", "a3,Hernia"],
        ["Path,Sex,Mass,Edema,Hernia", "a0,F,1.0,1.0,", "a1,F,,,", "a2,M,1.0,,", "a3,M,,,1.0"],
        ["image_id,class_name", "a0,Mass", "a0,Edema", "a1,No finding", "a2,Mass", "a3,Hernia"],
    ],
)
def test_several_findings_make_it_multi_label(rows, tmp_path):
    (class_folders(tmp_path / "d", "a", 4) / "labels.csv").write_text("\n".join(rows))
    settings, (pool,) = init(tmp_path, tmp_path / "d")
    assert settings.task.classes == ("Edema", "Hernia", "Mass")
    assert pool.targets.tolist() == [[1, 0, 1], [0, 0, 0], [0, 0, 1], [0, 1, 0]]


def test_class_folders_of_twelve_bits(tmp_path):
    for name in ("ill", "normal"):
        (tmp_path / "d" / name).mkdir(parents=True)
        Image.fromarray(np.full((9, 12), 2048, np.uint16)).save(tmp_path / "d" / name / "x.png")
    settings, (pool,) = init(tmp_path, tmp_path / "d")
    assert (settings.task.image, settings.task.classes, pool.inputs.max()) == ((1, 9, 12), ("normal", "ill"), 128)


def test_only_our_own_unedited_file_is_replaced(tmp_path):
    data, file = class_folders(tmp_path / "d", "ab", 2), tmp_path / "e.toml"
    init(tmp_path, data)
    init(tmp_path, data, "--set", "skip-unreadable=true")
    file.write_text(edited := file.read_text() + "# mine\n")
    with pytest.raises(FedeKDError, match=r"e\.toml exists and is not"):
        init(tmp_path, data)
    assert file.read_text() == edited


@pytest.mark.parametrize("policy", ["", WITHOUT_APPROVAL], ids=["plain", "with a policy"])
def test_a_provisioned_site_file_keeps_its_name_coordinator_and_policy(tmp_path, policy):
    (tmp_path / "site.toml").write_text(SITE.format(name="north", address="localhost:8443") + policy)
    for _ in range(2):
        cli("init", visits(tmp_path / "t.csv"), "--out", tmp_path / "site.toml", "--accept-guesses")
    site = load_site(tmp_path / "site.toml")
    assert site.policy.require_approval == (not policy)
    assert (site.name, site.coordinator, site.data, site.patient) == (
        "north",
        "localhost:8443",
        tmp_path / "t.csv",
        "MRN",
    )


def release(root, names, **tables):
    for number, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), 50 + number).save(root / name)
    for name, lines in tables.items():
        (root / f"{name}.csv").write_text("\n".join(lines))
    return root


def test_a_label_file_with_no_header_keeps_its_first_row(tmp_path):
    root = release(tmp_path / "d", [f"c{n}.png" for n in range(6)], labels=[f"c{n},{n % 3}" for n in range(6)])
    settings, (pool,) = init(tmp_path, root)
    assert settings.task.target == "column 2" and pool.targets.tolist() == [0, 1, 2] * 2
    assert "no header" in (tmp_path / "e.toml").read_text()


@pytest.mark.parametrize("folders", [["set/"], ["set/v2/train/", "set/v2/test/"]])
def test_class_folders_inside_an_archives_own_folder(folders, tmp_path):
    names = [f"{folder}{label}/{n}.png" for folder in folders for label in "ab" for n in range(2)]
    settings, (pool,) = init(tmp_path, release(tmp_path / "d", names))
    assert settings.task.classes == ("a", "b") and len(pool) == len(names)


@pytest.mark.parametrize("listed", [False, True])
def test_patients_in_file_names_get_a_pattern_and_classes_do_not(listed, tmp_path):
    def patients(folder, stems):
        names = [f"{'' if listed else n // 5}/{stem}.png".lstrip("/") for n, stem in enumerate(stems)]
        tables = {"labels": ["name,label", *(f"{stem},{n // 5}" for n, stem in enumerate(stems))]} if listed else {}
        return init(tmp_path, release(tmp_path / folder, names, **tables))[1][0].patients

    assert patients("eyes", [f"{100 + n // 3}_OD_{n % 3}" for n in range(30)]).tolist() == [
        str(100 + n // 3) for n in range(30)
    ]
    assert patients("grades", [f"{n // 5}_{n}" for n in range(30)]) is None


def test_a_second_file_with_the_patients_is_joined(tmp_path):
    root = release(
        tmp_path / "d",
        [f"i{n}.png" for n in range(12)],
        labels=["image,label", *(f"i{n},{n % 2}" for n in range(12))],
        about=["file,lesion_id", *(f"i{n},L{n // 2}" for n in range(12))],
    )
    assert init(tmp_path, root)[1][0].patients.tolist() == [f"l{n // 2}" for n in range(12)]


@pytest.mark.parametrize(
    ("header", "cells", "kind", "classes"),
    [
        ("label", ["a", "b", '"a, b"'], "multi-label", ("a", "b")),
        ("label", ["['normal']", "['a']", "\"['a', 'b']\""], "multi-label", ("a", "b")),
        ("label", ["cyst", '"cyst, complex"', "mass"], "classification", ("cyst", "cyst, complex", "mass")),
        ("site_id,a,b,male", ["1,1,1,0", "1,0,1,1", "1,0,0,1"], "multi-label", ("a", "b")),
        ("months,male", ["10.5,True", "31,False", "170,True"], "regression", ()),
    ],
)
def test_the_labels_are_told_from_what_describes_an_image(header, cells, kind, classes, tmp_path):
    lines = [f"image,{header}", *(f"i{n},{cell}" for n, cell in enumerate(cells))]
    settings, _ = init(tmp_path, release(tmp_path / "d", [f"i{n}.png" for n in range(3)], labels=lines))
    assert (settings.task.kind, settings.task.classes) == (kind, classes)


def test_a_measurement_does_not_name_the_numbered_images_nearby(tmp_path):
    lines = ["age,outcome", *(f"{20 + n},{n % 2}" for n in range(10))]
    root = release(tmp_path / "d", [f"scans/{20 + n}.png" for n in range(10)], visits=lines)
    settings, _ = init(tmp_path, root / "visits.csv")
    assert settings.task.numeric == ("age",) and not settings.task.image
