import io

import numpy as np
import pandas as pd
import pytest
from support import table

from fedekd_app.config.loading import cache_dir, load_settings
from fedekd_app.config.site import Site
from fedekd_app.data.questions import collected_warnings
from fedekd_app.data.site_data import SiteData
from fedekd_app.data.sources import read_labelled, read_table
from fedekd_app.data.tables.formats import delimited
from fedekd_app.datasets.selection import prepare
from fedekd_app.errors import DataError
from fedekd_app.tasks.classification import Classification
from fedekd_app.tasks.regression import Regression

TASK = Classification(
    classes=("well", "ill"), target="outcome", numeric=("age", "dose"), categorical={"ward": ("east", "west")}
)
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
        CLEAN.rstrip(),
        CLEAN + "Total,,,\n",
        CLEAN + ',Sum,,\n"Mean (n = 3):",433,.9\n',
        '"age" "dose" "ward" "outcome"\n"1" 61 1.5 "east" "ill"\n"2" 40 NA "west" "well"\n"7" 1200 0.25 NA "well"\n',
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
        (CLEAN.replace("0.25", "-1e308"), "line 4, column 'dose': '-1e308' is not a number that a model can take"),
        (CLEAN.replace("61", "TRUE").replace("40", "TRUE").replace("1200", "FALSE"), "'TRUE' is not a number"),
        (CLEAN.replace("\n", "\n1,")[:-2], "line 2 has 5 cells where the header has 4.*row.names = FALSE"),
        (CLEAN.replace(",west,well", ""), "line 3 has 2 cells"),
        (NOTED.format('"a\nb"', "", "").replace("40", "\nold"), "line 5, column 'age'"),
        (CLEAN.replace("61", "6\x001"), "line 2 has a NUL"),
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


def warnings_of(path, task=TASK, **site):
    with collected_warnings() as found:
        site_data(path, task, **site)
    return "\n".join(found)


def frame(rows=40, **columns):
    index = np.arange(rows)
    usual = {"age": 30 + index, "dose": 1 + index / 16, "ward": "east", "outcome": np.where(index % 3, "well", "ill")}
    return pd.DataFrame(usual | columns)


def saved(tmp_path, rows):
    rows.to_csv(tmp_path / "t.csv", index=False)
    return tmp_path / "t.csv"


def test_a_decimal_mark_far_down_the_file_still_counts(tmp_path):
    rows = "age;dose;ward;outcome\n" + "61;1.234;east;ill\n" * 300
    assert read(tmp_path, rows + "40;1,5;east;well\n").inputs[[0, -1], 1].tolist() == [1234, 1.5]
    with pytest.raises(DataError, match=r"line 2, column 'dose': '1\.234' could be"):
        read(tmp_path, rows.replace("61", "61.5") + "40,5;2;east;well\n")


def test_numbers_are_read_to_the_last_bit(tmp_path):
    values = np.random.default_rng(0).normal(size=40) * 10.0 ** np.arange(-20, 20)
    assert read_labelled(saved(tmp_path, frame(dose=values)), TASK, Site(), cache_dir()).inputs[:, 1].tolist() == list(
        values
    )


def test_a_workbook_is_read_from_the_sheet_that_has_the_columns(tmp_path):
    rows, book = pd.read_csv(io.StringIO(NOTED.format('"a\nb"', "", ""))), tmp_path / "t.xlsx"
    with pd.ExcelWriter(book) as writer:
        pd.DataFrame({"Read me": ["Age is in years"]}).to_excel(writer, sheet_name="Notes", index=False)
        rows.to_excel(writer, sheet_name="2024", index=False, startrow=2)
    np.testing.assert_array_equal(read_labelled(book, TASK, Site(), cache_dir()).inputs, INPUTS)
    with pd.ExcelWriter(book, mode="a") as writer:
        rows.replace(40, "old").to_excel(writer, sheet_name="2025", index=False, startrow=2)
    with pytest.raises(DataError, match=r"\(2024, 2025\): set the site's sheet"):
        read_labelled(book, TASK, Site(), cache_dir())
    with pytest.raises(DataError, match="line 5, column 'age': 'old'"):
        read_labelled(book, TASK, Site(sheet="2025"), cache_dir())
    with pd.ExcelWriter(book) as writer:
        writer.book.create_sheet().cell(1, 1, "a").parent.cell(1_000_000, 16_000, "stray")
    with pytest.raises(DataError, match="over the limit of 50,000,000 cells"):
        read_labelled(book, TASK, Site(), cache_dir())


def test_classes_match_by_spelling_and_then_by_value(tmp_path):
    def targets(classes, cells):
        task = Classification(classes=classes, target="y", numeric=("x",))
        return read(tmp_path, "x;y\n" + "".join(f"1;{cell}\n" for cell in cells), task).targets.tolist()

    assert targets(("0", "1"), [".00", "1.00", ",00", "1.000000", "1e+00", "1.000"]) == [0, 1, 0, 1, 1, 1]
    assert targets(("250", "250.0"), ["250", "250.0"]) == [0, 1]
    with pytest.raises(DataError, match=r"'250\.00' could be 250 or 250\.0"):
        targets(("250", "250.0"), ["250.00"])


def test_a_site_has_its_own_names_labels_and_missing_values(tmp_path):
    text = "Alter,dose,ward,Befund\n61,1.5,east,1.0\n40,999.0,west,2\n7,7,east,\n1200,0.25,#NULL!,well\n"
    own = {"columns": {"Alter": "age", "Befund": "outcome"}, "labels": {"1": "ill", "2": "well"}}
    with pytest.raises(DataError, match=r"line 4, column 'Befund'.*skip-unlabelled = true to leave out the 1 "):
        read(tmp_path, text, **own)
    with collected_warnings() as found:
        pool = read(tmp_path, text, missing=[999, "#NULL!"], skip_unlabelled=True, **own)
    np.testing.assert_array_equal(pool.inputs, INPUTS)
    assert (pool.targets.tolist(), pool.ids) == ([1, 0, 0], ["0", "1", "3"]) and "1 of 4 rows have no label" in found[0]
    with pytest.raises(DataError, match="no column 'doze': correct the site's missing"):
        read(tmp_path, text, missing={"doze": 999}, **own)
    own["labels"][""] = "ill"
    pool = read(tmp_path, text, missing={"age": 7, "ward": "#NULL!"}, **own)
    np.testing.assert_array_equal(pool.inputs[1:3, :2], [[40, 999], [np.nan, 7]])
    assert pool.targets[2] == 1


def test_an_id_finds_its_row_past_empty_ones(tmp_path):
    (tmp_path / "t.csv").write_text(NOTED.format('"a\nb"', "\n", "").replace("1200", ",,,,\n1200"))
    assert read_table(tmp_path / "t.csv", TASK, Site())[0].ids == ["0", "1", "4"]


def test_a_totals_row_is_left_out_and_a_total_operation_is_not(tmp_path):
    task, rows = Regression(target="dose", numeric=("age",)), frame(10)[["age", "dose"]]
    with collected_warnings() as found:
        pool = read_labelled(saved(tmp_path, pd.concat([rows, rows.sum().to_frame().T])), task, Site(), cache_dir())
    assert len(pool) == 10 and "line 12 is left out: it holds the sums" in found[0]
    rows.insert(0, "operation", ["partial", "total"] * 5)
    assert len(read_labelled(saved(tmp_path, rows), task, Site(), cache_dir())) == 10


def patients_by_split(path, **site):
    return [{int(row) // 2 for row in split.ids} for split in site_data(path, **site).splits.values()]


@pytest.mark.parametrize("name", ["PatientID", "patient_nbr", "Pat. No.", "USUBJID", "MRN", "record_id", "lesion_id"])
def test_the_patient_column_is_found_in_any_usual_spelling(name, tmp_path):
    path = saved(tmp_path, frame(**{name: np.arange(40) // 2}))
    assert sum(map(len, patients_by_split(path))) == 20 < sum(map(len, patients_by_split(path, patient=False)))


def test_ids_that_never_repeat_leave_the_splits_as_they_were(tmp_path):
    plain = site_data(saved(tmp_path, frame())).checksum
    assert site_data(saved(tmp_path, frame(record_id=np.arange(40)))).checksum == plain


def test_what_could_leak_is_named_with_the_key_that_settles_it(tmp_path):
    rows = frame(admission_no=np.arange(40) // 2, cohort=["Train", "test"] * 20)
    found = warnings_of(saved(tmp_path, rows))
    assert 'split-column = "cohort"' in found
    assert not warnings_of(saved(tmp_path, rows.drop(columns="cohort")), patient="admission_no")
    rounded = frame(patient=[f"1.2345{row // 4}E+11" for row in range(40)])
    assert "line 2, column 'patient': '1.23450E+11' looks like an id" in warnings_of(saved(tmp_path, rounded))
    visits = saved(tmp_path, frame(visit=[f"P{row // 2}-V{row}" for row in range(40)]))
    assert sum(map(len, patients_by_split(visits, patient="visit", patient_pattern=r"P(\d+)"))) == 20


@pytest.mark.parametrize(
    ("name", "cells", "splits"),
    [
        ("set", ["Training", "validate", "hold-out", "train"], [0, 1, 2, 0]),
        ("fold", [1, 10, 9, 2], [0, 2, 1, 0]),
        ("is_valid", [False, True, True, False], [0, 1, 1, 0]),
    ],
)
def test_a_split_column_in_its_usual_forms(name, cells, splits, tmp_path):
    path = saved(tmp_path, frame(4, **{name: cells}))
    assert read_labelled(path, TASK, Site(split_column=name), cache_dir()).splits.tolist() == splits


@pytest.mark.parametrize("seed", range(3))
def test_uneven_patients_still_give_even_shares(seed, tmp_path):
    patients = np.random.default_rng(seed).permutation(20).repeat([30, 30, *[2] * 18])
    splits = site_data(saved(tmp_path, frame(96, patient=patients))).splits
    assert [len(split) / 96 for split in splits.values()] == pytest.approx([0.6, 0.2, 0.2], abs=0.07)


def test_groups_follow_their_rows_into_the_snapshot(tmp_path):
    site_data(saved(tmp_path, frame(sex=["F", "m", "f", "M"] * 9 + ["?"] * 4)), groups=["sex"]).save(tmp_path / "s")
    for split in SiteData.load(tmp_path / "s").splits.values():
        assert split.groups == {"sex": ["" if int(row) > 35 else "Fm"[int(row) % 2] for row in split.ids]}


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("63.0,1,?\n67.0,0,2\n41.5,1,3\n", [1, 2, 3]),
        ("Export\n\n842;M;17,9\n843;B;20,5\n844;M;11\n", [3, 4, 5]),
        ("2019,2020,outcome\n1,2,a\n3,4,b\n", [2, 3]),
        ("0,1,2\n1,1,2\n0,4,0\n", [2, 3]),
        ("id,0,1\na1,1,0\na2,0,1\n", [2, 3]),
        ("x1,x2\n1,2\n3,4\n", [2, 3]),
        ("sex,ward\nf,east\nsex,ward\nm,west\n", [2, 4]),
    ],
)
def test_a_header_is_told_from_a_first_row(text, lines, tmp_path):
    (tmp_path / "t.csv").write_text(text)
    layout = delimited.read_text(tmp_path / "t.csv", Site(), ())
    assert layout.lines.tolist() == lines and layout.numbers[0] == 0
