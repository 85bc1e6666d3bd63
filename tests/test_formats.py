"""The files of SPSS, Stata and SAS, and Parquet."""

import datetime
import decimal
import sys

import numpy as np
import pandas as pd
import pytest
from tabular import NAN, TASK, described, read

from fedekd_app.data.tables.formats import statistical_formats
from fedekd_app.errors import DataError
from fedekd_app.tasks.classification import Classification

pyreadstat, pyarrow = pytest.importorskip("pyreadstat"), pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")

WRITERS = {
    ".sav": pyreadstat.write_sav,
    ".zsav": lambda frame, path: pyreadstat.write_sav(frame, path, compress=True),
    ".por": pyreadstat.write_por,
    ".dta": pyreadstat.write_dta,
    ".xpt": pyreadstat.write_xport,
    ".parquet": pd.DataFrame.to_parquet,
}
CODED = pd.DataFrame({"age": [61, 999, -8, 0, 7], "sex": [1, 2, 9, 1, 2], "dead": [1, 0, 0, 1, 0]}, dtype=float)
LABELS = {"age": {0: "newborn", 999: "Unknown"}, "sex": {1: "M", 2: "F", 9: "Not asked"}, "dead": {0: "no", 1: "yes"}}
DECLARED = {"age": [{"lo": -9, "hi": -1}, 999], "sex": [9]}


def spss(folder, declared=DECLARED):
    about = {"column_labels": {"age": "Age in years"}, "variable_value_labels": LABELS, "missing_ranges": declared}
    pyreadstat.write_sav(CODED, folder / "t.sav", **about)
    return folder / "t.sav"


@pytest.mark.parametrize("suffix", WRITERS)
def test_each_format_gives_what_its_csv_would(suffix, tmp_path):
    seen = [datetime.date(2024, 1, 31), datetime.date(1959, 2, 1), None]
    frame = pd.DataFrame({"age": [61.125, NAN, 0], "sex": ["M", "F", ""], "dead": ["yes", "no", "no"], "seen": seen})
    WRITERS[suffix](frame, path := tmp_path / f"t{suffix}")
    found = read(path, decimal=",")
    np.testing.assert_array_equal(found.inputs, [[61.125, 1], [NAN, 0], [0, NAN]])
    assert (found.targets, found.pool.ids) == ([1, 0, 0], ["0", "1", "2"])
    dates = list(described(path).values())[-1]
    assert (dates.kind, list(dates.counts)) == ("date", ["2024-01-31", "1959-02-01"])


def test_value_labels_and_declared_codes(tmp_path):
    inputs = [[61, 1], [NAN, 0], [NAN, NAN], [0, 1], [7, 0]]
    by_code = Classification(classes=("0", "1"), target="dead", numeric=("age",), categorical={"sex": ("2", "1")})
    for task in (TASK, by_code):
        np.testing.assert_array_equal((found := read(spss(tmp_path), task)).inputs, inputs)
        assert found.targets == [1, 0, 0, 1, 0]
    columns = described(spss(tmp_path))
    assert (columns["age"].kind, columns["age"].missing, columns["age"].description) == ("number", 2, "Age in years")
    assert columns["sex"].counts == {"M": 2, "F": 2} and "declares 9 (Not asked)" in columns["sex"].remarks[0]


def test_values_may_name_a_label_or_a_code_and_keep_a_declared_one(tmp_path):
    task = TASK.model_copy(update={"categorical": {"sex": ("female", "male", "other")}})
    found = read(spss(tmp_path), task, values={"sex": {"M": "male", "2": "female", "Not asked": "other"}})
    assert found.inputs[:, 1].tolist() == [1, 0, 2, 1, 0]
    with pytest.raises(DataError, match=r"t.sav, row 1, column 'sex': 'M' is not one of female"):
        read(spss(tmp_path), task)


def test_a_code_that_is_labelled_unknown_but_not_declared_is_no_measurement(tmp_path):
    path = spss(tmp_path, {"age": [-8], "sex": [9]})
    assert [question.guess for question in read(path).questions] == [{"missing": {"age": ["999"]}}]
    (proposal,) = described(path)["age"].proposals
    found = read(path, **proposal.guess)
    np.testing.assert_array_equal(found.inputs[:, 0], [61, NAN, NAN, 0, 7])
    assert not found.questions


def test_statas_tagged_missing_values_and_encoded_numbers(tmp_path):
    frame = pd.DataFrame(
        {"age": [61.5, "a", 40.0], "sex": [1, 2, "b"], "dead": [2, 1, 1], "dose": [1, 2, 3]}, dtype=object
    )
    labels = {"sex": {1: "M", 2: "F", "b": "refused"}, "dead": {1: "0", 2: "1"}, "dose": {1: "10", 2: "2.5", 3: "40"}}
    tags = {"age": ["a"], "sex": ["b"]}
    pyreadstat.write_dta(frame, tmp_path / "t.dta", variable_value_labels=labels, missing_user_values=tags)
    found = read(tmp_path / "t.dta", TASK.model_copy(update={"classes": ("0", "1"), "numeric": ("age", "dose")}))
    np.testing.assert_array_equal(found.inputs, [[61.5, 10, 1], [NAN, 2.5, 0], [40, 40, NAN]])
    assert found.targets == [1, 0, 0]
    task = TASK.model_copy(update={"classes": ("0", "yes")})  # 1 is a label here, and the code of another
    assert read(tmp_path / "t.dta", task, values={"dead": {"1": "yes"}}).targets == [1, 0, 0]


@pytest.mark.parametrize(("name", "write"), [("t.dta", pd.DataFrame.to_stata), ("t.parquet", pd.DataFrame.to_parquet)])
def test_single_precision_gives_the_number_that_was_typed(name, write, tmp_path):
    write(pd.DataFrame({"age": np.float32([36.6, 99.9, 123456792]), "sex": "F", "dead": "no"}), tmp_path / name)
    np.testing.assert_array_equal(read(tmp_path / name, missing=99.9).inputs[:, 0], [36.6, NAN, 123456792])


def test_parquets_own_types(tmp_path):
    columns = {
        "id": [2**60 + 1, 2**60 + 2, None],
        "dose": [decimal.Decimal("1.125"), decimal.Decimal("2.500"), None],
        "smoker": [True, False, None],
        "history": [["DM", "HTN"], ["DM"], ["HTN"]],
        "ward": pyarrow.array(["east", None, "west"]).dictionary_encode(),
    }
    parquet.write_table(pyarrow.table(columns), tmp_path / "t.parquet")
    found = described(tmp_path / "t.parquet", decimal=",")
    assert len(found["id"].counts) == 2 and found["dose"].numbers[:2].tolist() == [1.125, 2.5]
    assert [list(found[name].counts) for name in ("smoker", "ward")] == [["True", "False"], ["east", "west"]]
    assert found["history"].kind == "list"


def test_a_file_that_cannot_be_read_gets_its_cause(tmp_path, monkeypatch):
    (tmp_path / "t.dta").write_text("age,sex,dead\n")
    with pytest.raises(DataError, match=r"cannot read .* as a \.dta file"):
        read(tmp_path / "t.dta")
    monkeypatch.setattr(statistical_formats, "MAX_ROWS", 3)
    with pytest.raises(DataError, match="over the limit of 3 rows"):
        read(spss(tmp_path))
    monkeypatch.setitem(sys.modules, "pyreadstat", None)
    with pytest.raises(DataError, match=r"needs pyreadstat: pip install 'fedekd\[formats\]'"):
        read(tmp_path / "t.sav")
