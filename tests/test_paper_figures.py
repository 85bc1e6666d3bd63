"""What a reader of the paper's tables finds: numbers that are right, and none that rests on a few patients."""

import pandas as pd

from fedekd_app.storage.files import write_csv


def test_a_number_is_never_escaped_and_a_formula_is(tmp_path):
    write_csv(tmp_path / "t.csv", [["x", "text"], ["-9.6e-05", "-E5"], ["-1E+20", "-1e5+A1"], ["-inf", "-info()"]])
    table = pd.read_csv(tmp_path / "t.csv")
    assert list(table.x) == [-9.6e-05, -1e20, -float("inf")] and table.text.str.startswith("'").all()
