"""Which of a table's columns are inputs, and whether each is a number or a category."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from fedekd_app.data.infer.draft import Draft
from fedekd_app.data.infer.lexicon import in_order, plain
from fedekd_app.data.infer.profiles import Profile
from fedekd_app.data.infer.source import Source
from fedekd_app.data.infer.spellings import agree
from fedekd_app.data.tables.kinds import Kind
from fedekd_app.data.tables.quantities import quantity
from fedekd_app.data.text import column_key, readings, words
from fedekd_app.data.validation.analytes import quantity_named, stated_unit
from fedekd_app.data.validation.outliers import CODES, Distribution
from fedekd_app.errors import DataError
from fedekd_app.tasks.interface import Task

MOST_CATEGORIES = 50
_MOST_LISTED = 200  # texts in a site's missing
_MOST_NUMBERED_CATEGORIES = 5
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
    by_name: dict[str, dict[int, int]] = {}
    for at, source in enumerate(sources):
        for place in source.free:
            by_name.setdefault(column_key(source.columns[place].name), {})[at] = place
    shared = [list(zip(sources, own.values(), strict=True)) for own in by_name.values() if len(own) == len(sources)]
    for source in {source for columns in shared for source in _spare_numbers(columns)}:
        source.reread()
    numeric, categorical, left_out = [], {}, dict[str, list[str]]()
    lists = {column_key(name) for name in sources[0].site.lists if all(name in own.site.lists for own in sources)}
    for places in by_name.values():
        first, place = next(iter(places.items()))
        name, owners = sources[first].columns[place].name, [sources[at] for at in places]
        profiles = [sources[at].profile(place) for at, place in places.items()]
        kinds = {sources[at].columns[place].kind for at, place in places.items()}
        ticked = any(sources[at].is_ticked(place) for at, place in places.items())
        if column_key(name.partition(":")[0]) in lists and ":" in name:
            categorical[name] = ["0", "1"]
        elif column_key(name) in lists or "pair" in kinds:
            continue
        elif len(places) < len(sources):
            lacking = ", ".join(source.name for at, source in enumerate(sources) if at not in places)
            left_out.setdefault(f"they are not at {lacking} (a site's rename gives its own names)", []).append(name)
        elif why := _unfit(name, profiles, kinds, is_id=sources[first].is_id(place), ticked=ticked):
            if not _ask_of_odd_site(task, name, [(sources[at], place) for at, place in places.items()]):
                left_out.setdefault(why, []).append(name)
        elif _is_number(task, name, profiles):
            numeric.append(name)
        else:
            counts = [sources[at].texts(place) for at, place in places.items()]
            if _too_many(counts):
                left_out.setdefault(f"they have too many categories (over {MOST_CATEGORIES})", []).append(name)
            else:
                categorical[name] = in_order(agree(name, owners, counts, outcome=False))
    if not numeric and not categorical:
        table = sources[0].draft.values["data"]
        raise DataError(f"{table} names no images, and has no column that all sites could use as an input")
    caution = "take out any that is not known at the time of prediction"
    task.guess("numeric", numeric, caution)
    task.guess("categorical", categorical, caution)
    task.remarks += [f"Left out, since {why}: {', '.join(names)}" for why, names in left_out.items()]


def map_inputs(task: Task, source: Source) -> None:
    """The site's spellings of a given task's categories."""
    for name, categories in task.categorical.items():
        if (place := source.place_of(name)) is not None:
            agree(name, [source], [source.texts(place)], categories, outcome=False)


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
