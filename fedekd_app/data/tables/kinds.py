"""What kind of thing a column's cells are: numbers, codes that look like numbers, categories, lists, pairs or dates."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, islice, pairwise
from typing import Literal

from fedekd_app.data.tables.compounds import MAX_ITEMS, PARTS
from fedekd_app.data.tables.quantities import LIMIT, Quantity, measurement, quantity
from fedekd_app.data.tables.sheets import Sheet
from fedekd_app.data.text import MISSING, UNKNOWN, folded, split_list, words

Kind = Literal["number", "code", "category", "list", "pair", "date", "empty"]

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE = re.compile(
    rf"(\d{{4}}([-/.])\d\d?\2\d\d?|\d\d?([-/.])\d\d?\3(\d\d){{1,2}}"
    rf"|\d\d?[- ]?{_MONTH}[- ]?\d{{2,4}}|{_MONTH} \d\d?,? \d{{4}})"
    r"([ t:]\d\d?:\d\d.*)?"
)
_CODE_HEADING = re.compile(r"\b(code|icd ?\d+\w*|zip|zipcode|postcode|drg|cpt|loinc|snomed|ndc|diag \d)\b")
_CHOICES = re.compile(r"\d\d?(,\d\d?)*")
_MARKED = re.compile(r"[|;]|^[\[{].*[\]}]$")
_PADDED = re.compile(r"0\d+([.,]\d+)?")
_LETTERED = re.compile(r"[a-z]\d{2,3}(\.\d{1,2})?")
_BELOW = re.compile(r"blq|bql|bdl|lod|lloq|n\.?d\.?|not detect(ed|able)|undetect(ed|able)|neg(ative)?|trace|nil")
ABOVE = re.compile(r"[>≥⩾]|(greater|more) than|over|above|alq|uloq")
_NO_VALUE = re.compile(rf"_|[^\w+<>]+|{UNKNOWN.pattern}")
_ACCOUNTED = re.compile(r"\((\d+[.,]?\d*)\)|(\d+[.,]\d+|\d{2,})-")  # 5- is a grade of muscle strength
_MOST_WORDS = 5  # that differ, in a column of numbers
_FEWEST_NUMBERS = 6  # that differ, beside many limits or words; fewer could be grades
MOST_JUDGED = 100  # of a column's distinct texts
_MOST_CHOICES = 30
_MOSTLY = 0.9


def kind_of(sheet: Sheet, column: int, counts: Counter[str]) -> Kind:
    """`counts` are of the cells that are values. The site's `units` for a column say that it holds numbers."""
    if not counts:
        return "empty"
    if len(counts) > 2 * MOST_JUDGED:  # a sample tells as much, and words among numbers are found with the numbers
        lettered = (item for item in counts.items() if _LETTERED.fullmatch(item[0].lower()))
        some = (counts.most_common(MOST_JUDGED), islice(counts.items(), MOST_JUDGED), islice(lettered, 2))
        counts = Counter(dict(chain(*some)))
    cells = {folded(text): measurement(text) for text in counts}

    def mostly(test: Callable[[str], object]) -> bool:
        return sum(count for text, count in counts.items() if test(folded(text))) >= _MOSTLY * counts.total()

    exact = {text: cell.under(None) for text, cell in cells.items() if cell and not cell.limit and not cell.unit}
    if sheet.conversions(column) and any(cells.values()):
        return "number"
    if sheet.value_labels(column):  # a scale may have labels for its ends, and a category a code that lacks one
        return "number" if 2 * sum(map(bool, map(quantity, cells))) >= max(len(cells), 3) else "category"
    if mostly(_DATE.fullmatch):
        return "date"
    if _are_choices(list(cells), sheet.source(column).delimiter):
        return "list"
    if exact and (_CODE_HEADING.search(words(sheet.header[column])) or _are_codes(exact, cells.keys() - exact.keys())):
        return "list" if any(re.search("[|;]", text) for text in cells) and are_lists(list(counts)) else "code"
    if len(exact) == len(cells) or _are_measured(cells, mostly(exact.__contains__)):
        return "number"
    if mostly(lambda text: len(parts := PARTS.split(text)) == 2 and all(map(quantity, parts))):
        return "pair" if len(cells) >= _FEWEST_NUMBERS else "category"
    return "list" if are_lists(list(counts)) else "category"


def sort_of(word: str) -> str:
    """What a cell that is no number may be, among numbers."""
    if LIMIT.match(word) or _BELOW.fullmatch(word) or ABOVE.fullmatch(word):
        return "limit"
    return "negative" if _ACCOUNTED.fullmatch(word) else "mark" if _NO_VALUE.fullmatch(word) else "word"


def _are_measured(cells: Mapping[str, Quantity | None], mostly_exact: bool) -> bool:
    """Whether these are numbers, though some are limits, have a unit, or give way to a word."""
    others = [text for text, cell in cells.items() if cell is None]
    if not MISSING.isdisjoint(others) or len({cell.unit for cell in cells.values() if cell}) > _MOST_WORDS:
        return False
    numbers = {cell.under(None) for cell in cells.values() if cell and not cell.limit}
    sorts = Counter(map(sort_of, others))
    if not sorts["word"] and len(numbers) > 1 and any(number % 1 for number in numbers):
        return True
    few = sorts["word"] <= _MOST_WORDS and len(others) - sorts["negative"] < len(numbers)
    return (few and len(numbers) >= _FEWEST_NUMBERS) or (mostly_exact and 2 * len(others) < len(cells))


def _are_codes(numbers: Mapping[str, float], others: set[str]) -> bool:
    """007; 250.0 beside 250.00; or 428.0 beside V45 and E880."""
    if any(map(_PADDED.fullmatch, numbers)):
        # A fixed-width export pads its measurements too, but these fill their range.
        dense = _MOST_CHOICES <= len(numbers) > (max(numbers.values()) - min(numbers.values())) / 3
        return not dense or len(set(numbers.values())) < len(numbers)
    lettered = [text for text in others if _LETTERED.fullmatch(text)]
    if len(lettered) > 1 or (lettered and all(re.fullmatch(r"\d{2,3}(\.\d\d?)?", text) for text in numbers)):
        return True
    decimals = Counter(text.rstrip("0") for text in numbers if re.fullmatch(r"\d{3}\.\d\d?", text))
    return decimals.total() > len(decimals) and all(re.fullmatch(r"\d{3}(\.\d\d?)?", text) for text in numbers)


def _are_choices(texts: Sequence[str], delimiter: str) -> bool:
    """A survey writes the boxes that were ticked as 1,3, in rising order, which looks like a decimal comma."""
    if not all(map(_CHOICES.fullmatch, texts)):
        return False
    several = [list(map(int, text.split(","))) for text in texts if "," in text]
    if not all(left < right for ticked in several for left, right in pairwise(ticked)):
        return False
    return any(len(ticked) > 2 for ticked in several) or (delimiter == "," and len({own[1] for own in several}) > 1)


def written_as_lists(texts: Sequence[str]) -> bool:
    """A comma may belong to one name, so it parts a list only of items that occur alone too."""
    lists = {text: list(map(folded, split_list(text))) for text in texts}
    alone = {items[0] for items in lists.values() if len(items) == 1}
    return any(len(items) > 1 and (_MARKED.search(text) or alone.issuperset(items)) for text, items in lists.items())


def are_lists(texts: Sequence[str]) -> bool:
    """Free text has commas and semicolons too, but its parts do not recur."""
    lists = [list(map(folded, split_list(text))) for text in texts]
    seen = Counter(item for items in lists for item in set(items))
    several = [items for items in lists if len(items) > 1]
    shared = sum(all(seen[item] > 1 for item in items) for items in several)
    most = _MOST_CHOICES if all(map(quantity, seen)) else MAX_ITEMS  # more numbers are repeated measurements
    return written_as_lists(texts) and 2 * shared >= len(several) and len(seen) <= most
