"""What is known of a column without its rows, at a site or in a task."""

from collections import Counter
from dataclasses import dataclass, field

from fedekd_app.data.tables.columns import Column
from fedekd_app.data.text import folded, split_list
from fedekd_app.data.validation.dictionary import Usual
from fedekd_app.data.validation.outliers import Distribution
from fedekd_app.tasks.task import Task

_MOST_COUNTED = 12


@dataclass(frozen=True)
class Profile:
    name: str
    #: How often each category, or each of a few numbers, occurs. A task does not say, and has 0 for each.
    counts: Counter[str] = field(default_factory=Counter)
    numbers: Distribution | None = None
    usual: Usual | None = None
    numeric: bool = False
    description: str = ""
    #: Where the cells are lists: all that they list, folded.
    items: frozenset[str] = frozenset()

    @classmethod
    def of(cls, column: Column) -> "Profile":
        if column.numbers is None or not len(numbers := Distribution.of(column.numbers)):
            items = (item for text in column.counts for item in split_list(text)) if column.kind == "list" else ()
            return cls(column.name, column.counts, description=column.description, items=frozenset(map(folded, items)))
        counts = Counter[str]()
        if len(numbers.values) <= _MOST_COUNTED:
            plain = not column.remarks and not column.proposals and not column.sheet.value_labels(column.place)
            counts = Counter(dict(zip(numbers.texts, numbers.counts.tolist(), strict=True))) if plain else column.counts
        return cls(column.name, counts, numbers, Usual.of(numbers), True, column.description)

    @classmethod
    def in_task(cls, task: Task, name: str) -> "Profile":
        if name not in (*task.columns, task.target_name, *task.measures):
            return cls(name, items=frozenset(map(folded, lists_in(task)[name])))
        if names := task.categorical.get(name, task.classes if name == task.target_name else ()):
            return cls(name, Counter(dict.fromkeys(names, 0)))
        usual = Usual.in_task(task, name)
        if not usual and name in task.range:
            least, most = task.range[name]
            usual = Usual(*(least + share * (most - least) for share in (0.2, 0.5, 0.8)))
        return cls(name, usual=usual, numeric=True)


def lists_in(task: Task) -> dict[str, list[str]]:
    """`history: DM` is an item of the lists in `history`."""
    found: dict[str, list[str]] = {}
    for name, categories in task.categorical.items():
        if ": " in name and categories == ("0", "1"):
            found.setdefault(name.partition(": ")[0], []).append(name.partition(": ")[2])
    return found
