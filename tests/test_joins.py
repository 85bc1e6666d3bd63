"""An outcome or labels in a second file."""

import pandas as pd
import pytest
from PIL import Image
from tabular import TASK, read, saved

from fedekd_app.config.site import Site
from fedekd_app.data.sources import read_table
from fedekd_app.data.tables.cells import UnclearError
from fedekd_app.errors import DataError
from fedekd_app.tasks.classification import Classification
from fedekd_app.tasks.regression import Regression

VISITS = ["id,age,sex", "001,61,M", "002,40,F", "001,62,M", "003,55,F"]


def joined(folder, outcomes, visits=VISITS, task=TASK, **keys):
    return read(saved(folder, visits), task, join=saved(folder, outcomes, "o.csv"), **{"join_on": "id"} | keys)


@pytest.mark.parametrize(
    ("outcomes", "keys"),
    [
        (["dead,id", "no,003", "yes,001", "no,002"], {}),
        (["Follow-up", "", "pid;morto", "3;0", "1.0;1", "2;0"], {
            "rename": {"pid": "id", "morto": "dead"}, "values": {"dead": {"0": "no", "1": "yes"}}
        }),
    ],
)  # fmt: skip
def test_rows_are_joined_by_key_and_not_by_order(outcomes, keys, tmp_path):
    found = joined(tmp_path, outcomes, patient="id", **keys)
    assert (found.inputs[:, 0].tolist(), found.targets, found.warnings) == ([61, 40, 62, 55], [1, 0, 1, 0], "")


def test_a_key_may_have_several_columns_and_each_file_its_own_decimal_mark(tmp_path):
    task = Regression(target="stay", numeric=("dose",))
    visits, stays = ["id,visit,dose", "1,1,1.5", "1,2,1.125"], ["id;visit;stay", "1;2;0,5", "1;1;1,125"]
    found = joined(tmp_path, stays, visits, task, join_on=["id", "visit"])
    assert (found.inputs[:, 0].tolist(), found.targets) == ([1.5, 1.125], [1.125, 0.5])


def test_unmatched_keys_are_counted_and_named(tmp_path):
    outcomes = ["id,dead", "002,no", "003,yes", "008,no", ",yes"]
    with pytest.raises(UnclearError, match=r"2 of the 4 rows of .* have no partner in o.csv, first on line 2: '001'"):
        joined(tmp_path, outcomes)
    found = joined(tmp_path, outcomes, [*VISITS, ",70,M"], skip_unlabelled=True)
    assert (found.pool.ids, found.targets) == (["1", "3"], [0, 1])
    assert "2 of 4 rows have a key that t.csv lacks, and are not used: '008', ''" in found.warnings


def test_a_file_of_deaths_alone_leaves_the_others_alive_once_that_is_confirmed(tmp_path):
    found = joined(tmp_path, ["id,dead", "001,yes"], values={"dead": {"": "no"}})
    assert found.targets == [1, 0, 1, 0] and [question.key for question in found.questions] == ["rows with no partner"]


def test_repeated_keys_are_named_and_must_agree(tmp_path):
    outcomes = ["id,dead,seen", "001,,May", "001,yes,June", "002,no,May", "003,no,May"]
    found = joined(tmp_path, outcomes)
    assert found.targets == [1, 0, 1, 0] and "1 key(s) are on several rows: '001'" in found.warnings
    with pytest.raises(DataError, match=r"o.csv, line 4, column 'dead': 'no' differs .* 1 row\(s\) of the data: '002'"):
        joined(tmp_path, [*outcomes, "002,yes,June"])
    assert joined(tmp_path, [*outcomes, "002,yes,June"], skip_unlabelled=True).pool.ids == ["0", "2", "3"]


def test_keys_that_differ_only_by_zeros_stay_apart_where_one_file_has_both(tmp_path):
    found = joined(
        tmp_path, ["id,dead", "7,yes", "8,no"], ["id,age,sex", "007,61,M", "7,40,F", "08,5,F"], skip_unlabelled=True
    )
    assert found.inputs[:, 0].tolist() == [40]


def test_an_outcome_in_both_files_is_a_question_where_they_differ(tmp_path):
    visits, outcomes = ["id,age,sex,dead", "1,61,M,no", "2,40,F,no"], ["id,dead", "1,yes", "2,no"]
    (question,) = joined(tmp_path, outcomes, visits).questions
    found = joined(tmp_path, outcomes, visits, **question.guess)
    assert found.targets == [1, 0] and not found.questions


@pytest.mark.parametrize(
    ("outcomes", "keys", "cause"),
    [
        (["id,dead", "A1,no"], {}, "no row of .* has a partner .* like '001', '002', '003', and those there like 'a1'"),
        (["pid,dead", "001,no"], {}, "o.csv has no column 'id': correct the site's join-on"),
        (["id,dead", "001,no"], {"join_on": []}, "set the site's join-on .* such as 'id'"),
        (["id,dead", "1.2345E+11,no"], {}, "o.csv, line 2, column 'id': .* a spreadsheet has rounded"),
        (["id,dead", "1,no", "2,no", "3,ill"], {}, "o.csv, line 4, column 'dead': 'ill' is not one of no, yes"),
    ],
)
def test_a_join_that_cannot_be_made_gets_its_cause(outcomes, keys, cause, tmp_path):
    with pytest.raises(DataError, match=cause):
        joined(tmp_path, outcomes, **keys)


def test_inputs_never_need_the_second_file(tmp_path):
    site = Site(join=tmp_path / "gone.csv", join_on="id")
    assert len(read_table(saved(tmp_path, VISITS), TASK, site)[0]) == 4
    with pytest.raises(DataError, match=r"the input 'age' is only in .*o.csv"):
        joined(tmp_path, ["id,age,dead", "1,61,no"], ["id,sex", "1,M"])


def test_the_outcomes_may_be_another_sheet_of_the_workbook(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "t.xlsx") as book:
        pd.DataFrame({"id": [2, 1], "dead": ["no", "yes"]}).to_excel(book, sheet_name="Follow-up", index=False)
        pd.DataFrame({"id": [1, 2], "age": [61, 40], "sex": "F"}).to_excel(book, sheet_name="Baseline", index=False)
    assert read(path, join=path, join_on="id").targets == [1, 0]


def test_images_get_their_labels_and_patients_from_a_second_file(tmp_path):
    for shade in range(2):
        Image.new("L", (8, 8), 100 + shade).save(tmp_path / f"s{shade}.png")
    task, labels = Classification(classes=("a", "b"), image=(1, 8, 8)), ["image,label,MRN", "s1,a,X", "s0,b,Y"]
    found = joined(tmp_path, labels, ["image,view", "s0.png,PA", "s1.png,AP"], task, join_on="image", patient="MRN")
    assert (found.inputs[:, 0, 0, 0].tolist(), found.targets) == ([100, 101], [1, 0])
    assert found.pool.patients.tolist() == ["y", "x"]
