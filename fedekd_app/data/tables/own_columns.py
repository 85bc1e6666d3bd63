"""The columns that a site adds to the task. Its file says which are numbers, and gives the others' categories."""

from fedekd_app.config.site import Site
from fedekd_app.data.tables.columns import Column, describe
from fedekd_app.data.tables.sheets import read_sheet
from fedekd_app.data.text import folded
from fedekd_app.errors import DataError
from fedekd_app.tasks.task import MAX_CATEGORIES, Columns, Task

_NO_INPUT = {
    "empty": "is empty",
    "date": "holds dates",
    "list": "holds lists, whose items the site's lists can make columns of",
    "pair": "holds pairs of numbers, which the site's parts can make columns of",
}


def own_columns(task: Task, site: Site, fixed: Columns | None = None) -> Columns:
    """`fixed` are those of a run that has begun, or of an earlier one, whose models rest on them."""
    found = dict(fixed or {})
    if site.data and (new := [name for name in site.own_columns if name not in found]):
        sought = [[name] for name in (*task.without(site.lacks).columns, *site.own_columns)]
        sheet = read_sheet(site.data, site.model_copy(update={"join": None}), sought)
        places = {name: sheet.require(name, "correct the site's own-columns") for name in new}
        described = describe(sheet, places.values())
        found |= {name: _categories(described[place]) for name, place in places.items()}
    return {name: found[name] for name in site.own_columns if name in found}


def _categories(column: Column) -> tuple[str, ...] | None:
    if column.kind == "number":
        return None
    spellings = {folded(text): text for text, _ in reversed(column.counts.most_common())}
    problem = _NO_INPUT.get(column.kind)
    if len(spellings) > MAX_CATEGORIES or len(spellings) > max(column.counts.total() / 2, 2):
        problem = problem or f"has {len(spellings):,} different texts in {column.counts.total():,} cells, as ids do"
    if problem:
        raise DataError(f"{column.sheet.path}, column {column.name!r} {problem}: take it out of the site's own-columns")
    return tuple(spellings[key] for key in sorted(spellings))
