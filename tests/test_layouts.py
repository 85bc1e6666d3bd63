"""Rows and cells that are layout, and no patient's."""

import datetime

import openpyxl
import pytest
from tabular import described, read, saved

from fedekd_app.config.site import Site
from fedekd_app.data.tables.cells import UnclearError
from fedekd_app.data.tables.sheets import read_sheet
from fedekd_app.errors import DataError

HEADER = "id,age,sex,dead"
ROWS = [f"P{row},{40 + row},{'FM'[row % 2]},{'yes' if row % 3 else 'no'}" for row in range(12)]
AGES = list(range(40, 52))


@pytest.mark.parametrize(
    ("lines", "left_out"),
    [
        ([HEADER, "Patient,Age in years,Sex at birth,Dead at 30 days", *ROWS], [2]),
        ([HEADER, ",years,,", *ROWS], [2]),
        ([HEADER, ",-,,", *ROWS], [2]),
        ([HEADER, "1,2,3,4", *ROWS], [2]),
        ([HEADER, "--,---,---,----", *ROWS], [2]),
        ([HEADER, "-,(years),F/M,yes/no", *ROWS], [2]),
        (
            [HEADER, "Who?,How old?,Sex?,Died?", ",".join(f'"{{""ImportId"":""Q{n}""}}"' for n in range(4)), *ROWS],
            [2, 3],
        ),
        (["Stroke unit,,,", "Exported by: the registry,,,", HEADER, *ROWS], []),
        ([HEADER, *ROWS[:6], "\ufeff" + HEADER, *ROWS[6:]], [8]),
        ([HEADER, *ROWS[:6], '"ID","AGE","SEX","DEAD"', *ROWS[6:]], [8]),
        (["Ward list", HEADER, ",years,,", *ROWS[:6], "Ward list", HEADER, ",years,,", *ROWS[6:]], [3, 10]),
        ([HEADER, *ROWS[:6], "Subtotal,255,,", *ROWS[6:], "Subtotal,291,,", "Grand total,546,,"], [8, 16]),
        ([HEADER, *ROWS, "Mean,45.5,,", "SD,3.6,,", "Total patients,12,,"], [14, 15, 16]),
        ([HEADER, *ROWS, "", "* Age at admission,,,", "Source: registry, 2025", "(12 rows affected)"], [15]),
        ([HEADER, *ROWS, "Note: F, female; M, male; NA, not asked, or not known"], [14]),
        ([HEADER, *ROWS[:6], "Second ward,,,", *ROWS[6:]], [8]),
        (["```csv", HEADER, *ROWS, "```"], [15]),
    ],
)
def test_layout_rows_are_left_out_and_named(lines, left_out, tmp_path):
    found = read(path := saved(tmp_path, lines))
    assert found.inputs[:, 0].tolist() == AGES == described(path)["age"].numbers.tolist()
    assert all(f"line {line} is left out" in found.warnings or f"(s) {line}" in found.warnings for line in left_out[:2])
    assert bool(found.warnings) == bool(left_out)


@pytest.mark.parametrize(
    "rows",
    [
        ["P99,unknown,F,no", *ROWS],
        ["P99,<1,,", *ROWS],
        ["P99,,,", *ROWS, "P98,,,"],
        [*(f"{'SD' if row % 2 else 'PR'},{row},F,no" for row in range(12))],
        [*(f"Ann Lee{'s' * row},{row},F,no" for row in range(12)), "Max Mean,,,"],
        [*ROWS, "#13,52,F,no"],
    ],
)
def test_a_patients_row_is_never_taken_for_layout(rows, tmp_path):
    assert len(read_sheet(saved(tmp_path, [HEADER, *rows]), Site())) == len(rows)


@pytest.mark.parametrize(
    ("lines", "header"),
    [
        (["Dose, mg;Weight, kg;dead", "1,5;70,5;no", "2,5;81,0;yes"], ["Dose, mg", "Weight, kg", "dead"]),
        (["Stroke unit, 2025", "name\tdose", "Lee, Ann\t1,5", "Roe, Jo\t2,5"], ["name", "dose"]),
        (["Stroke unit, 2025", "", "dose,age,note", "1.5,40,", "2.5,50,"], ["dose", "age", "note"]),
        (["id,history", "1,DM;HTN", "2,CKD;HTN"], ["id", "history"]),
        (["dose", "1.5", "2.5"], ["dose"]),
    ],
)
def test_the_separator_is_found_with_no_task_to_go_by(lines, header, tmp_path):
    assert read_sheet(saved(tmp_path, lines), Site()).header == header


def test_a_second_header_describes_its_column(tmp_path):
    assert described(saved(tmp_path, [HEADER, ",years,,", *ROWS]))["age"].description == "years"


def test_a_header_that_comes_again_in_another_order_is_refused(tmp_path):
    with pytest.raises(DataError, match="line 14 is the header again, in another order"):
        read(saved(tmp_path, [HEADER, *ROWS, "age,id,sex,dead", "52,P12,F,no"]))


@pytest.mark.parametrize("sought", [(), [["id"], ["dead"]], [["Left IOP"], ["age"], ["sex"]]])
def test_a_header_of_two_tiers_gives_each_column_one_name(sought, tmp_path):
    rows = [f"P{row},{40 + row},F,1{row},0.{row},2{row},1.{row},no" for row in range(9)]
    path = saved(tmp_path, ["id,Patient,,Left,,Right,,dead", ",age,sex,IOP,VA,IOP,VA,", *rows])
    sheet = read_sheet(path, Site(), sought)
    assert sheet.header == ["id", "age", "sex", "Left IOP", "Left VA", "Right IOP", "Right VA", "dead"]
    assert len(sheet) == 9


@pytest.mark.parametrize(
    ("header", "row", "reading"),
    [
        ('"age"\t"note"', '"{n}"\t{age}\t', "sure"),
        ('"age","sbp"', '"case {n}",{age},120', "sure"),
        ("age\tsbp", "{n}\t{age}\t120", "sure"),
        ("id,age", "{n},{age},", "sure"),
        ("age,sbp", "{age},120,", "sure"),
        ('"id","age"', '"{n}","{age}",', "sure"),
        ("age\tnote", "{n}\t{age}\t", True),
        ("age\tsbp", "GSM{n}\t{age}\t120", True),
    ],
)
def test_rows_with_a_cell_more_than_the_header(header, row, reading, tmp_path):
    path = saved(tmp_path, [header, *(row.format(n=age - 39, age=age) for age in AGES)])
    keys = {}
    if reading != "sure":
        with pytest.raises(UnclearError, match=r"line 2 has 3 cells .* 'age' could be .* or '40'.*row-names") as caught:
            described(path)
        assert (keys := caught.value.guess) == {"row-names": reading}
    assert described(path, **keys)["age"].numbers.tolist() == AGES


def test_a_site_can_say_that_the_extra_cell_is_the_last(tmp_path):
    path = saved(tmp_path, ["age,sbp", *(f"{age},120,x" for age in AGES)])
    assert described(path, row_names=False)["age"].numbers.tolist() == AGES


def test_a_merged_cell_holds_for_all_its_rows_and_a_title_for_none(tmp_path):
    book = openpyxl.Workbook()
    sheet = book.active
    for row in (["Eye clinic"], ["MRN", "age", "Pressure", None], [None, None, "left", "right"]):
        sheet.append(row)
    for patient in range(4):
        sheet.append([f"X{patient}", 40 + patient, 1.125, None if patient == 0 else 15])
        sheet.append([None, None, 20, 21])
    for cells in [
        "A1:D1",
        "A2:A3",
        "B2:B3",
        "C2:D2",
        "C4:D4",
        *(f"{c}{r}:{c}{r + 1}" for c in "AB" for r in (4, 6, 8, 10)),
    ]:
        sheet.merge_cells(cells)
    book.save(tmp_path / "t.xlsx")
    found = described(tmp_path / "t.xlsx", decimal=",")
    assert list(found) == ["MRN", "age", "left", "right"] and set(found["MRN"].counts.values()) == {2}
    assert found["age"].numbers.tolist() == [40, 40, 41, 41, 42, 42, 43, 43]
    assert found["right"].numbers[:3].tolist() == [1.125, 21, 15]


def test_a_workbooks_errors_are_no_value_and_its_dates_no_numbers(tmp_path):
    book = openpyxl.Workbook()
    for row in (["dose", "seen"], [1.5, datetime.datetime(2024, 1, 31)], ["#DIV/0!", datetime.date(2024, 2, 1)]):
        book.active.append(row)
    book.save(tmp_path / "t.xlsx")
    found = described(tmp_path / "t.xlsx")
    assert (found["dose"].missing, found["seen"].kind) == (1, "date")


def test_merged_cells_that_were_saved_as_text_are_a_question(tmp_path):
    path = saved(tmp_path, ["MRN,age,eye", "X1,40,left", ",,right", "X2,,left", ",,right", "X3,50,left"])
    (proposal,) = described(path)["MRN"].proposals
    assert proposal.open and proposal.guess == {"fill-down": ["MRN", "age"]}
    found = described(path, **proposal.guess)
    assert found["MRN"].counts == {"X1": 2, "X2": 2, "X3": 1}
    assert str(found["age"].numbers.tolist()) == "[40.0, 40.0, nan, nan, 50.0]"
