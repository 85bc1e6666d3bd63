import numpy as np
import pytest
from support import table

from fedekd_app.config.loading import cache_dir, load_settings
from fedekd_app.config.sections import Task
from fedekd_app.config.site import Site
from fedekd_app.data import delimited
from fedekd_app.data.prepare import prepare
from fedekd_app.data.sources import read_labelled
from fedekd_app.errors import DataError

TASK = Task(classes=("well", "ill"), target="outcome", numeric=("age", "dose"), categorical={"ward": ("east", "west")})
CLEAN = "age,dose,ward,outcome\n61,1.5,east,ill\n40,,west,well\n1200,0.25,,well\n"
NOTED = "age,dose,ward,outcome,note\n61,1.5,east,ill,{}\n40,,west,well,{}\n1200,0.25,,well,{}\n"
INPUTS = [[61, 1.5, 0], [40, np.nan, 1], [1200, 0.25, np.nan]]


def read(tmp_path, text, task=TASK, encoding="utf-8", **site):
    (tmp_path / "t.csv").write_bytes(text.encode(encoding))
    return read_labelled(tmp_path / "t.csv", task, Site(**site), cache_dir())


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", "),
        CLEAN.upper(),
        CLEAN.replace("1200", '"1,200"'),
        CLEAN.replace(",,w", ",?,w"),
        CLEAN.replace(",,", ",NA,"),
        CLEAN.replace("\n", "\n,,,\n\n"),
        CLEAN.replace("\n", ",,\n"),
        "Ward census, 2025\n\n" + CLEAN,
        "sep=,\n" + CLEAN,
        NOTED.format('5" scar', '"pale" at first', '"cough,\n\nfever, rash"'),
        'note,Outcome,ward,dose,age\n"a, b\nc",ill,east,1.5,61\n,well,west,,40\nx,well,,.25,1.2e3\n',
    ],
)
def test_tables_as_people_save_them(text, tmp_path):
    pool = read(tmp_path, text)
    np.testing.assert_array_equal(pool.inputs, INPUTS)
    assert pool.targets.tolist() == [1, 0, 0]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("age;dose;ward;outcome\n61;1.234;east;ill\n", r"line 2, column 'dose': '1.234' could be 1.234 or 1234"),
        (CLEAN.replace("dose,", "weight,"), "has no column 'dose'"),
        (CLEAN.replace("west", "north"), "line 3, column 'ward': 'north' is not one of east, west"),
        (CLEAN.replace("61", "old"), "'old' is not a number"),
        (CLEAN.replace("61", "inf"), "'inf' is not a number"),
        (CLEAN.replace("ill", ""), "line 2, column 'outcome'.*missing"),
        (CLEAN.replace("1.5", "1,5"), "line 2 has 5 cells"),
        (CLEAN.replace("outcome", "outcome,AGE"), "could both be 'age'"),
        ("age\tdose\tward\toutcome\n61\t1.200\teast\till\n", "could be 1.2 or 1200"),
        (NOTED.format('"see below', "", ""), "line 2: .*quotation mark left open"),
        (NOTED.format("as before", '"', '"'), "line 3: a quoted cell runs on through the next row"),
        (NOTED.format('"tall', '"short, pale"', ""), "line 2: .*quotation mark left open"),
        ("age,dose,ward,outcome\n", "no rows"),
        ("\n", "is empty"),
        ("," * 20_000, "limit of 10,000 columns"),
        ("x" * 2_000_000, "line over the limit"),
    ],
    ids=lambda value: value[:24],
)
def test_an_unclear_table_gets_its_cause(text, cause, tmp_path):
    with pytest.raises(DataError, match=cause):
        read(tmp_path, text)


def test_the_site_settles_what_is_ambiguous(tmp_path):
    assert read(tmp_path, "age;dose;ward;outcome\n61;1.234;east;ill\n", decimal=",").inputs[0, 1] == 1234
    with pytest.raises(DataError, match='decimal is ",", but other cells use the other mark'):
        read(tmp_path, CLEAN.replace("0.25", "1.125"), decimal=",")
    with pytest.raises(DataError, match="set the site's encoding"):
        read(tmp_path, CLEAN, encoding="utf-16")
    np.testing.assert_array_equal(
        read_labelled(tmp_path / "t.csv", TASK, Site(encoding="utf-16"), cache_dir()).inputs, INPUTS
    )


def test_too_many_rows_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "MAX_ROWS", 2)
    with pytest.raises(DataError, match="limit of 2 rows"):
        read(tmp_path, CLEAN)


def site_data(path, task=TASK, **site):
    settings = load_settings(None, {"task": task.model_dump(), "sites": {"a": {"data": str(path), **site}}})
    return prepare(settings, "a", settings.sites["a"], cache_dir())


def test_encoding_is_shared_and_scaling_uses_training_rows_only(tmp_path):
    rows = [
        "west,well,2,10,train",
        "west,ill,2,30,train",
        "west,ill,2,,train",
        "west,ill,2,900,val",
        "west,ill,7,50,test",
    ]
    (tmp_path / "t.csv").write_text("\n".join(["ward,outcome,dose,age,split", *rows]))
    splits = site_data(tmp_path / "t.csv").splits
    assert splits["train"].array.tolist() == [[-1, 0, 0, 0, 0, 1, 0], [1, 0, 0, 0, 0, 1, 0], [0, 0, 1, 0, 0, 1, 0]]
    assert splits["test"].array[0, :2].tolist() == [3, 5]
    declared = site_data(tmp_path / "t.csv", TASK.model_copy(update={"scale": {"age": (0, 100)}}))
    assert declared.splits["test"].array[0, 0] == 0.5


def test_a_column_that_training_rows_lack_never_reaches_the_model_unscaled(tmp_path):
    rows = ["west,well,,10,train", "west,ill,,30,train", "west,ill,,20,val", "west,ill,250000,50,test"]
    (tmp_path / "t.csv").write_text("\n".join(["ward,outcome,dose,age,split", *rows]))
    assert site_data(tmp_path / "t.csv").splits["test"].array[0, :2].tolist() == [3, 0]


def test_a_patient_stays_in_one_split(tmp_path):
    header, *rows = table(tmp_path / "t.csv", 40).read_text().splitlines()
    (tmp_path / "t.csv").write_text(
        "\n".join([f"MRN,{header}", *(f"p{index // 2},{row}" for index, row in enumerate(rows))])
    )
    splits = site_data(tmp_path / "t.csv", patient="mrn").splits.values()
    assert sum(len({int(row) // 2 for row in split.ids}) for split in splits) == 20
    with pytest.raises(DataError, match="cannot also be an input"):
        site_data(tmp_path / "t.csv", patient="age")
    (tmp_path / "t.csv").write_text(
        "\n".join([f"Patient ID,split,{header}", f"P1,train,{rows[0]}", f"p1,test,{rows[1]}"])
    )
    with pytest.raises(DataError, match=r"1 patient\(s\) appear in more than one split"):
        site_data(tmp_path / "t.csv")


def test_a_site_too_small_to_split_is_refused_by_name(tmp_path):
    assert len(site_data(table(tmp_path / "t.csv", 5)).splits["train"]) == 3
    with pytest.raises(DataError, match="site a has 1 train, 0 validation, 0 test samples"):
        site_data(table(tmp_path / "t.csv", 1))
