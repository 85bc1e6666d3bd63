"""Which of a table's columns are inputs, and whether each is a number or a category."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from fedekd_app.data.infer.draft import Draft
from fedekd_app.data.infer.harmonization.lexicon import in_order, plain
from fedekd_app.data.infer.harmonization.spellings import agree
from fedekd_app.data.infer.profiles import Profile
from fedekd_app.data.infer.source import Source
from fedekd_app.data.tables.kinds import Kind
from fedekd_app.data.tables.quantities import quantity
from fedekd_app.data.text import column_key, readings, words
from fedekd_app.data.validation.analytes import quantity_named, stated_unit
from fedekd_app.data.validation.outliers import CODES, Distribution
from fedekd_app.errors import DataError
from fedekd_app.tasks.task import MAX_ALL_CATEGORIES, Task

MOST_CATEGORIES = 50
_MOST_LISTED = 200  # texts in a site's missing
_MOST_NUMBERED_CATEGORIES = 5
_CAUTION = "take out any that is not known at the time of prediction"
_TOO_MANY = f"they have too many categories (over {MOST_CATEGORIES})"
_TOO_WIDE = f"a task may have {MAX_ALL_CATEGORIES:,} categories in all, and these have the most"
_NUMBERED_CODES = "they look like codes (to use one, name its codes in the site's values)"
_CODE = re.compile(
    r"(.* )?(icd ?\d*( cm)?|drg|cpt|opcs|snomed|zip|zipcode|postcode|plz|fips|code|codice|kode|id)( \d+)?"
)
_NOMINAL = re.compile(
    r"(.* )?(ward|department|dept|clinic|hospital|site|cent(er|re)|region|county|district|country|race|ethnicity"
    r"|religion|occupation|marital|insurance|payer|specialty|type|category|diag|diagnosis|dx|procedure|surgeon|source)"
    r"( \d+| no| nr| number)?"
)
_DATE = re.compile(r"(.* )?(date|datetime|timestamp|dob|dod|datum|fecha)( .*)?|.*(?<!up)datum")
_COUNT = re.compile(r"(n|no|num|number|count|days?|hours|time|years|age) .*")


def infer_inputs(task: Draft, sources: Sequence[Source]) -> None:
    """The task takes each column that two sites or more have. One that a single site has is that site's own."""
    by_name: dict[str, list[tuple[Source, int]]] = {}
    for source in sources:
        for place in source.free:
            by_name.setdefault(column_key(source.columns[place].name), []).append((source, place))
    for source in {source for columns in by_name.values() for source in _spare_numbers(columns)}:
        source.reread()
    numeric, categorical, left_out = [], {}, dict[str, list[str]]()
    own: dict[Source, list[int]] = {source: [] for source in sources}
    for columns in by_name.values():
        first, place = columns[0]
        name = first.columns[place].name
        listing = [source for source in sources if _is_item(source, name)]
        if len(sources) > 1 and len(listing or columns) == 1:
            own[first].append(place)
        elif listing:
            categorical[name] = ["0", "1"]
        elif any(_is_taken_apart(*column) for column in columns):
            continue
        elif why := _unfit_at(columns):
            if not _ask_of_odd_site(task, name, columns):
                left_out.setdefault(why, []).append(name)
        elif _is_number(task, name, [source.profile(place) for source, place in columns]):
            numeric.append(name)
        elif _too_many(counts := [source.texts(place) for source, place in columns]):
            left_out.setdefault(_TOO_MANY, []).append(name)
        else:
            categorical[name] = in_order(agree(name, [source for source, _ in columns], counts, outcome=False))
    while sum(map(len, categorical.values())) > MAX_ALL_CATEGORIES:
        del categorical[name := max(reversed(categorical), key=lambda name: len(categorical[name]))]
        left_out.setdefault(_TOO_WIDE, []).append(name)
    if not numeric and not categorical:
        table = sources[0].draft.values["data"]
        raise DataError(f"{table} names no images, and has no column that the sites could share as an input")
    task.guess("numeric", numeric, _CAUTION)
    task.guess("categorical", categorical, _CAUTION)
    task.remarks += _left_out(left_out)
    for source in sources:
        infer_lacks(source, [*numeric, *categorical])
        infer_own_columns(source, own[source])


def map_inputs(task: Task, source: Source) -> None:
    """The site's spellings of a given task's categories."""
    for name, categories in task.categorical.items():
        if (place := source.place_of(name)) is not None:
            agree(name, [source], [source.texts(place)], categories, outcome=False)


def infer_lacks(source: Source, columns: Sequence[str]) -> None:
    def holds(name: str) -> bool:
        place = source.place_of(name)
        return _is_item(source, name) or (place is not None and source.columns[place].kind != "empty")

    if lacks := [name for name in columns if not holds(name)]:
        source.extend({"lacks": lacks}, "absent or empty here; if one is under another name, give that in rename")


def infer_own_columns(source: Source, places: Sequence[int]) -> None:
    """Of these columns, which are not the task's, those that could be inputs."""
    names, left_out = [], dict[str, list[str]]()
    for place in places if "own-columns" not in source.draft.values else ():
        name, kind = source.columns[place].name, source.columns[place].kind
        if _is_taken_apart(source, place):
            continue
        if why := _unfit_at([(source, place)]) or _unfit_as_own(source, place):
            left_out.setdefault(why, []).append(name)
            continue
        if kind != "number":
            agree(name, [source], [source.texts(place)], outcome=False)
        names.append(name)
    if names:
        source.draft.guess("own-columns", names, f"for this site's model alone; {_CAUTION}")
    source.draft.remarks += _left_out(left_out)


def _left_out(names_by_reason: Mapping[str, Sequence[str]]) -> list[str]:
    return [f"Left out, since {why}: {', '.join(names)}" for why, names in names_by_reason.items()]


def _is_item(source: Source, name: str) -> bool:
    """Whether this is an item of one of the site's lists, even one that no patient here has."""
    return ":" in name and column_key(name.partition(":")[0]) in map(column_key, source.site.lists)


def _is_taken_apart(source: Source, place: int) -> bool:
    column = source.columns[place]
    return column.kind == "pair" or column_key(column.name) in map(column_key, source.site.lists)


def _unfit_at(columns: Sequence[tuple[Source, int]]) -> str:
    first, place = columns[0]
    return _unfit(
        first.columns[place].name,
        [source.profile(place) for source, place in columns],
        {source.columns[place].kind for source, place in columns},
        is_id=first.is_id(place),
        ticked=any(source.is_ticked(place) for source, place in columns),
    )


def _unfit_as_own(source: Source, place: int) -> str:
    """No setting gives an own column its kind, so one that holds numbers is read as a measurement."""
    column, profile = source.columns[place], source.profile(place)
    if column.kind != "number":
        return _TOO_MANY if _too_many([source.texts(place)]) else ""
    few = 0 < len(profile.counts) <= _MOST_NUMBERED_CATEGORIES
    return "" if few or _is_number(Draft(), column.name, [profile]) else _NUMBERED_CODES


def _measured(source: Source, place: int) -> bool:
    """Whether a site's column would be a numeric input, if that site were alone."""
    column, profile = source.columns[place], source.profile(place)
    many = column.kind == "number" and not profile.counts
    return many and not _unfit(column.name, [profile], {column.kind}, is_id=source.is_id(place), ticked=False)


def _first_of(source: Source, place: int, texts: Collection[str]) -> str:
    """Where the first of these texts stands, and what it is."""
    assert source.sheet
    row, text = next((row, text) for row, text in enumerate(source.sheet.text(place)) if text.strip() in texts)
    return f"{source.sheet.cell(place, row)} has {text.strip()[:60]!r}"


def _spare_numbers(columns: Sequence[tuple[Source, int]]) -> Iterator[Source]:
    """Where most of a site's cells are numbers, the others go, and not the column. Yields each site that changes."""
    for source, place in columns:
        column = source.columns[place]
        if column.kind != "category" or source.is_id(place):
            continue
        others = [text for text in column.counts if not quantity(text)]
        count = sum(column.counts[text] for text in others)
        lost = _too_many([column.counts]) or any(_measured(*own) for own in columns)
        if lost and 0 < count < column.counts.total() / 2 and len(others) <= _MOST_LISTED:
            seen = f"{_first_of(source, place, others)}. {count} cell(s) like it are no numbers, and the rest are"
            source.propose(f"{column.name}: words", seen, {"missing": {column.name: others}}, open=True)
            yield source


def _ask_of_odd_site(task: Draft, name: str, columns: Sequence[tuple[Source, int]]) -> bool:
    """About a column that is left out, although some site has it as an input should be."""
    usable, odd = [], []
    for source, place in columns:
        column = source.columns[place]
        if _measured(source, place):
            usable.append(f"numbers at {source.name}")
        elif column.kind == "category" and len(column.counts) > 1 and not _too_many([column.counts]):
            usable += [] if source.is_id(place) or _DATE.fullmatch(words(name)) else [f"categories at {source.name}"]
    numbers = any(_measured(*own) for own in columns)
    for source, place in columns if usable else ():
        column = source.columns[place]
        texts = {text for text in column.counts if not quantity(text)} if column.kind != "number" else set()
        if texts and (numbers or column.kind == "date" or _too_many([column.counts])):
            odd.append(f"At site {source.name}, {_first_of(source, place, texts)}.")
    if odd:
        remedy = "To keep it, mend those cells, or give them with --set sites.NAME.values, and run init again."
        seen = f"Column {name!r} has {max(usable, key=lambda found: found[0])}. {' '.join(odd[:3])}"
        task.ask(name, f"{seen} Should it be left out for every site? The guess is yes. {remedy}")
    return bool(odd)


def _too_many(counts: Sequence[Counter[str]]) -> bool:
    distinct = {plain(text) for own in counts for text in list(own)[: 10 * MOST_CATEGORIES]}
    return len(distinct) > MOST_CATEGORIES or all(len(own) > max(own.total() / 2, 2) for own in counts if own)


def _unfit(name: str, profiles: Sequence[Profile], kinds: set[Kind], *, is_id: bool, ticked: bool) -> str:
    sizes = [len(own.numbers.values) if own.numbers and not own.counts else len(own.counts) for own in profiles]
    if max(sizes) < 2 and not ticked:
        return "they never vary" + " within a site" * (len(profiles) > 1)
    worded = [own.counts for own in profiles if own.counts and not own.numeric]
    numbered = [own.numbers for own in profiles if own.numbers and not own.counts]
    if (
        worded
        and numbered
        and not all(readings(text) for own in worded for text in own)
        and kinds != {"code", "number"}
    ):
        return "they are numbers at some sites and words at others (a site's values can give the numbers)"
    many = any(len(own.values) > min(MOST_CATEGORIES, len(own) / 2) for own in numbered)
    serial = many and (is_id or all(re.fullmatch(r"\d{7,}", text) for own in numbered for text in own[:50].texts))
    dated = "date" in kinds or _DATE.fullmatch(words(name)) or any(map(_are_days, numbered))
    if dated or serial or (worded and _too_many(worded)):
        return "they look like ids, dates or free text"
    return ""


def _are_days(numbers: Distribution) -> bool:
    """As 20240131."""
    return all(re.fullmatch(r"(19|20)\d\d[01]\d[0-3]\d", text) for text in numbers[:50].texts)


def _is_number(task: Draft, name: str, profiles: Sequence[Profile]) -> bool:
    parts = [own.numbers for own in profiles if own.numbers]
    if any(own.counts and not own.numeric for own in profiles):
        return False
    numbers = Distribution.pooled(parts)
    values, said = numbers.values, words(name)
    whole = bool((values == values.round()).all())
    digits = [value for value in values[:MOST_CATEGORIES] if abs(value) < 10 or value not in CODES]
    if whole and len(digits) <= _MOST_NUMBERED_CATEGORIES and (np.abs(digits) < 10).all():
        return False
    if quantity_named(name) or stated_unit(name) or _COUNT.fullmatch(said) or values[0] < 0:
        return True
    if _CODE.fullmatch(said):
        return False
    if (_NOMINAL.fullmatch(said) and (whole or 2 * len(values) < len(numbers))) or _are_scattered(numbers):
        task.ask(
            f"{name}: kind",
            f"Column {name!r} has {len(values)} distinct numbers, {numbers}. Are they codes, with no order or size? "
            "The guess is yes, so it is among the categorical columns, or left out if they are too many. If they are "
            "measurements, put it in numeric instead.",
        )
        return False
    return True


def _are_scattered(numbers: Distribution) -> bool:
    """A few large numbers, each many times, that are neither neighbours nor round, as doses are."""
    values = numbers.values
    if not 4 <= len(values) <= min(MOST_CATEGORIES, len(numbers) / 5) or values[0] < 100 or not (values % 5).any():
        return False
    common = values[numbers.counts > 2]
    return len(common) > 3 and bool(np.ptp(common) > 5 * len(common) * min(np.diff(common).min(), 1))
