"""What single cells mean: limits, marks for no value, signs, codes and lists."""

from functools import reduce

import numpy as np
import pytest
from tabular import NAN, as_categories, as_numbers, described, one_column, read, saved

from fedekd_app.config.defaults import merge
from fedekd_app.config.site import Site
from fedekd_app.data.sources import read_table
from fedekd_app.data.tables.cells import UnclearError
from fedekd_app.errors import DataError
from fedekd_app.tasks.classification import Classification

MEASURED = ["0.5", "1.25", "2", "3.5", "4.75", "6", "7.5", "8"]


def column(folder, cells):
    return described(one_column(folder, cells))["x"]


def guesses(found):
    return reduce(merge, (proposal.guess for proposal in found.proposals), {})


@pytest.mark.parametrize(
    ("text", "number"),
    [("<0.01", 0.01), ("> 60", 60), ("≤ 5", 5), (">=90", 90), ("＜.5", 0.5), ("90+", 90), ("&lt;2", 2), ("<-3", -3),
     ("less than 4", 4), (">1,000.5", 1000.5), ("89 or older", 89)],
)  # fmt: skip
def test_a_limit_is_read_as_its_number_and_told(text, number, tmp_path):
    found = as_numbers(tmp_path, ["1.5", text])
    assert found.numbers == [1.5, number] and "line 3, column 'x': 1 cell(s) with" in found.warnings


def test_a_limit_follows_the_files_decimal_mark_and_the_sites_values(tmp_path):
    assert as_numbers(tmp_path, ["1.500", "<0,01"]).numbers == [1500, 0.01]
    found = as_numbers(tmp_path, ["1,5", "<0,01", ">60"], values={"x": {"<0,01": 1.005}}, missing=">60")
    np.testing.assert_array_equal(found.numbers, [1.5, 1.005, NAN])
    assert not found.warnings


def test_a_limit_with_no_number_is_a_question(tmp_path):
    cells = [*MEASURED, "< LOD", ">ULOQ"]
    with pytest.raises(DataError, match=r"""line 10, column 'x': '< LOD' is a limit with no number.*values."x" ="""):
        as_numbers(tmp_path, cells)
    found = column(tmp_path, cells)
    assert found.kind == "number" and found.proposals[0].open
    assert as_numbers(tmp_path, cells, **guesses(found)).numbers[-2:] == [0.5, 8]


def test_every_packages_mark_is_no_value(tmp_path):
    marks = ["#NULL!", ".", ".a", ".Z", "._", "NA", "<NA>", "NaN", "NULL", "\\N", "#N/A", " ", "#DIV/0!", "(null)"]
    for cells in (["1.5", *marks], ["<1.5", *marks]):  # which pandas reads as numbers, and as text
        np.testing.assert_array_equal(as_numbers(tmp_path, cells).numbers, [1.5] + [NAN] * len(marks))
    found = as_categories(tmp_path, ["a", *marks], ("a", "b"))
    assert found.names == ["a"] + [None] * len(marks) and not found.warnings and not found.questions


def test_a_dash_among_numbers_is_never_dropped_in_silence(tmp_path):
    found = as_numbers(tmp_path, ["120.5", "-", "-"])
    assert "line 3, column 'x': 2 cell(s) with '-' are read as no value" in found.warnings and not found.questions
    assert not as_numbers(tmp_path, ["120.5", "-"], missing="-").warnings
    counts = ["5", "20", "None", "30", "10"]
    assert [question.key for question in as_numbers(tmp_path, counts).questions] == ["x: None"]
    assert as_numbers(tmp_path, counts, **guesses(column(tmp_path, counts))).numbers == [5, 20, 0, 30, 10]


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["-", "+", "++", ""], {"-", "+", "++"}),
        (["-", "1+", "2+", "trace"], {"-", "1+", "2+", "trace"}),
        (["–", "+1", "+2", "NA"], {"–", "+1", "+2"}),
        (["x", "-", "x"], {"x", "-"}),
        (["None", "Mask", "Nasal", "NA"], {"None", "Mask", "Nasal"}),
        (["EU", "NA", "AS", "AF"], {"EU", "NA", "AS", "AF"}),
        (["CR", "PR", "SD", "NA"], {"CR", "PR", "SD"}),
        (["present", "null"], {"present", "null"}),
        (["M", "F", "NA", "-", "NULL"], {"M", "F"}),
    ],
)
def test_a_sign_is_a_value_where_its_column_says_so(cells, values, tmp_path):
    found = column(tmp_path, cells)
    assert (found.kind, set(found.counts)) == ("category", values)


def test_a_result_that_the_task_lacks_is_a_question(tmp_path):
    assert as_categories(tmp_path, ["-", "+"], ("-", "+")).names == ["-", "+"]
    assert [question.key for question in as_categories(tmp_path, ["-", "+"], ("+", "++")).questions] == ["x: -"]
    task = Classification(classes=("Minor", "Major"), target="x", numeric=("y",))
    found = read(one_column(tmp_path, ["Minor", "None", "Major"]), task, skip_unlabelled=True)
    assert [question.key for question in found.questions] == ["x: None"]


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        (["007", "038", "410"], "code"),
        (["250.0", "250.00", "428"], "code"),
        (["428.0", "410.71", "V45", *map(str, range(500, 540))], "code"),
        (["0.5", "0.50", "120.5", "1e5"], "number"),
        (["<0.01"] * 20 + MEASURED, "number"),
        ([*MEASURED, "unknown", "haemolysed"], "number"),
        ([f"{text} kg" for text in MEASURED], "number"),
        ([*map(str, range(300, 550)), "V45", "E880"], "code"),
        (["<0.01"] * 50 + ["0.02", "0.4"], "number"),
        ([f"{pressure:03}" for pressure in range(85, 160, 2)], "number"),
        (["1", "1,3", "2,3,5", "2"], "list"),
        (["0,5", "1", "1,5", "2,5"], "number"),
        ([f"{step};{step + 1};{step + 2}" for step in range(100, 160)], "category"),
        (["<40", "40-60", ">60"], "category"),
        (["1", "2", "3a", "3b", "4"], "category"),
        (["0", "1", "2", ">2"], "category"),
        (["2024-01-31", "31.01.2024", "31JAN2024", "1/31/24 10:30"], "date"),
        (["DM;HTN", "DM", "HTN; CKD", "CKD"], "list"),
        (["DM, HTN", "DM", "HTN"], "list"),
        (["Yes, daily", "Yes, rarely", "No"], "category"),
        ([f"{120 + step}/{70 + step}" for step in range(8)], "pair"),
        (["", "NA"], "empty"),
    ],
)
def test_a_columns_kind(cells, kind, tmp_path):
    assert column(tmp_path, cells).kind == kind


def test_codes_that_are_the_same_number_are_kept_apart_or_asked_about(tmp_path):
    assert as_categories(tmp_path, ["038", "38", "1E5"], ("38", "038", "1E5")).names == ["038", "38", "1E5"]
    found = as_categories(tmp_path, ["250.0", "250.00"], ("250.0", "428"))
    assert "'250.00' and '250.0' are both read as '250.0'" in found.questions[0].text
    found = as_categories(tmp_path, ["250.0", "250.00"], ("DM",), values={"x": {"250.0": "DM"}})
    assert "are both made 'DM'" in found.questions[0].text
    assert not as_categories(tmp_path, ["1", "1.0", "2"], ("01", "02")).questions


def test_words_and_units_among_numbers_get_keys_that_read_them(tmp_path):
    cells = [*(f"{text} kg" for text in MEASURED), "unknown", "*"]
    with pytest.raises(DataError, match="'unknown' is not a number"):
        as_numbers(tmp_path, cells)
    with pytest.raises(DataError, match=r"""'0.5 kg' is not a number.* units."x" = { unit = "kg", """):
        as_numbers(tmp_path, cells[:-2])
    found = column(tmp_path, cells)
    assert not any(proposal.open for proposal in found.proposals) and found.missing == 2
    np.testing.assert_array_equal(
        as_numbers(tmp_path, cells, **guesses(found)).numbers, [*map(float, MEASURED), NAN, NAN]
    )
    assert column(tmp_path, [*cells[:-2], "154 lb"]).proposals[0].open


def test_a_heading_can_say_that_numbers_are_codes(tmp_path):
    found = described(saved(tmp_path, ["ICD9,zip_code,sbp", "410,90210,120", "428,10001,135"]))
    assert [own.kind for own in found.values()] == ["code", "code", "number"]


def test_a_mark_among_categories_is_told(tmp_path):
    found = column(tmp_path, ["M", "F", "NA", "-", ""])
    assert found.remarks == ["2 cell(s) with 'NA', '-' are read as no value"]
    assert as_categories(tmp_path, ["M", "-"], ("F", "M")).warnings
    assert not as_categories(tmp_path, ["M", "-"], ("F", "M"), **guesses(found)).warnings


def test_a_packages_inner_code_for_no_value_gets_its_key(tmp_path):
    cells = [*MEASURED, "-1.79769313486232E+308", "8.98846567431158e+307"]
    found = column(tmp_path, cells)
    assert found.missing == 2
    np.testing.assert_array_equal(as_numbers(tmp_path, cells, **guesses(found)).numbers[-3:], [8, NAN, NAN])


def test_negatives_as_accountants_write_them_are_a_question(tmp_path):
    cells = [*MEASURED, "(0.41)", "1.5-", *(f"({count})" for count in range(10))]
    found = column(tmp_path, cells)
    assert found.proposals[0].open and as_numbers(tmp_path, cells, **guesses(found)).numbers[8:10] == [-0.41, -1.5]


def test_an_unclear_decimal_mark_comes_with_the_likelier(tmp_path):
    with pytest.raises(UnclearError, match=r"could be 1\.234 or 1234") as caught:
        described(saved(tmp_path, ["x;y", "1.234;0", "980;1"]))
    assert caught.value.guess == {"decimal": ","}


def test_each_item_of_a_list_is_a_column_even_where_no_patient_has_it(tmp_path):
    cells = ["DM; htn", "HTN", "", "none", "NA", "Diabetes|Gout"]
    keys = {"lists": "x", "values": {"x": {"Diabetes": "DM"}}}
    task = Classification(classes=("0", "1"), target="y", numeric=("x: DM", "x: HTN", "x: CKD"))
    found = read(one_column(tmp_path, cells), task, **keys)
    np.testing.assert_array_equal(found.inputs, [[1, 1, 0], [0, 1, 0], [0, 0, 0], [0, 0, 0], [NAN] * 3, [1, 0, 0]])
    assert "also lists Gout" in found.warnings and "never lists 'x: CKD'" in found.warnings
    assert list(described(one_column(tmp_path, cells), **keys)) == ["x", "y", "z", "x: DM", "x: Gout", "x: htn"]


def test_a_pair_is_two_columns(tmp_path):
    task, site = (
        Classification(classes=("0", "1"), target="y", numeric=("SBP", "DBP")),
        Site(parts={"x": ("SBP", "DBP")}),
    )
    inputs = read_table(one_column(tmp_path, ["120/80", "N/A", "95 / "]), task, site)[1]
    np.testing.assert_array_equal(inputs, [[120, 80], [NAN, NAN], [95, NAN]])
    with pytest.raises(DataError, match="line 3, column 'x': '130' is not SBP/DBP"):
        read_table(one_column(tmp_path, ["120/80", "130"]), task, site)
