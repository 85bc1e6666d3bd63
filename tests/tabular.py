"""Small tables for the tests of reading."""

from types import SimpleNamespace

from fedekd_app.config.loading import cache_dir, validate
from fedekd_app.config.site import Site
from fedekd_app.data.questions import collected_questions, collected_warnings
from fedekd_app.data.sources import read_labelled
from fedekd_app.data.tables.columns import describe
from fedekd_app.data.tables.sheets import read_sheet
from fedekd_app.tasks.classification import Classification

NAN = float("nan")
TASK = Classification(classes=("no", "yes"), target="dead", numeric=("age",), categorical={"sex": ("F", "M")})


def saved(folder, lines, name="t.csv"):
    (folder / name).write_text("\n".join(lines) + "\n", encoding="utf-8")
    return folder / name


def read(path, task=TASK, **keys):
    with collected_warnings() as warnings, collected_questions() as questions:
        pool = read_labelled(path, task, validate(Site, keys), cache_dir())
    return SimpleNamespace(
        pool=pool, inputs=pool.inputs, targets=pool.targets.tolist(), warnings="\n".join(warnings), questions=questions
    )


def one_column(folder, cells):
    """As the column x of a table, beside an outcome y and an input z."""
    return saved(folder, ["x\ty\tz", *(f"{cell}\t{row % 2}\t5" for row, cell in enumerate(cells))])


def as_numbers(folder, cells, **keys):
    found = read(one_column(folder, cells), Classification(classes=("0", "1"), target="y", numeric=("x", "z")), **keys)
    found.numbers = found.inputs[:, 0].tolist()
    return found


def as_categories(folder, cells, names, **keys):
    found = read(
        one_column(folder, cells),
        Classification(classes=("0", "1"), target="y", numeric=("z",), categorical={"x": names}),
        **keys,
    )
    found.names = [None if code != code else names[int(code)] for code in found.inputs[:, 1]]
    return found


def described(path, **keys):
    return {column.name: column for column in describe(read_sheet(path, validate(Site, keys))).values()}
