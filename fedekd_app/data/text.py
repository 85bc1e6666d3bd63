"""Names and numbers, as people type them."""

import re
import string
import unicodedata
from collections.abc import Iterable, Mapping
from decimal import Decimal
from functools import lru_cache

#: What spreadsheets, databases and statistics packages write for no value, as `folded` gives it.
_MARKS = (
    *("", "?", "na", "n/a", "n.a.", "<na>", "nan", "-nan", "<missing>", "<undefined>"),
    *("null", "(null)", "<null>", "[null]", "$null$", "\\n"),
    *("#n/a", "#null!", "#div/0!", "#value!", "#num!", "#ref!", "#name?", "#nv", "#n/d", "#wert!"),
    *(".", ",", "._", *(f".{letter}" for letter in string.ascii_lowercase)),
)
DASHES = frozenset({"-", "--", "–", "—"})
#: People write these for no value, but also for zero or for a negative result.
SIGNS = DASHES | {"none"}
MISSING = SIGNS.union(_MARKS)
#: What people type for no value. These are read so only once the site's `missing` lists them.
UNKNOWN = re.compile(
    r"unk(nown)?|missing|refused|pending|declined|error|n/?[akd]|dk|no data|don'?t know|"
    r"not? ?(known|done|available|applicable|recorded|measured|tested|asked|stated|answer(ed)?)"
)

_SPACES = re.compile(r"(?<=\d)[\s'’](?=\d{3}(?!\d))")
_WHOLE = re.compile(r"(-?\d+)[.,]0{1,2}")
_NUMBER = {
    mark: re.compile(
        rf"[+-]?(?:(?:\d+|[1-9]\d{{0,2}}(?:\{group}\d{{3}})+)(?:\{mark}\d*)?|\{mark}\d+)(?:e[+-]?\d{{1,4}})?", re.ASCII
    )
    for mark, group in (".,", ",.")
}


def folded(text: str) -> str:
    """Without what a reader would not see as a difference: case, spacing and the form of accents."""
    if text.isascii():
        return " ".join(text.lower().split())
    visible = unicodedata.normalize("NFKC", text).replace("\ufeff", "").replace("\u200b", "")
    return " ".join(visible.casefold().split()).replace("−", "-")


@lru_cache(maxsize=2**14)
def column_key(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", folded(name)).strip()


def words(name: str) -> str:
    """`PatientID`, `patient.id` and `Patient #` all become `patient id`."""
    parted = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).replace("#", " id")
    return re.sub(r"[\W_]+", " ", folded(parted)).strip()


def id_key(text: str) -> str:
    """For ids, where a spreadsheet may have turned 1 into 1.0."""
    return whole[1] if (whole := _WHOLE.fullmatch(key := folded(text))) else key


def readings(text: str) -> dict[str, Decimal]:
    """The number that a text means under each decimal mark that can explain it: 1.234 has two."""
    text = _SPACES.sub("", folded(text))
    return {
        mark: Decimal(text.replace(group, "").replace(mark, "."))
        for mark, group in (".,", ",.")
        if _NUMBER[mark].fullmatch(text)
    }


class Vocabulary:
    """Classes or categories, found by their own spelling or else by their value: SPSS writes class 0 as .00."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = tuple(names)
        self._by_spelling = {folded(name): index for index, name in enumerate(self.names)}
        self._by_value: dict[Decimal, list[int]] = {}
        for index, name in enumerate(self.names):
            if values := readings(name):
                self._by_value.setdefault(next(iter(values.values())), []).append(index)

    def matches(self, text: str) -> list[int]:
        if (index := self._by_spelling.get(folded(text))) is not None:
            return [index]
        return sorted({index for value in readings(text).values() for index in self._by_value.get(value, [])})

    def find(self, text: str) -> int | None:
        matches = self.matches(text)
        return matches[0] if len(matches) == 1 else None

    def objection(self, text: str) -> str:
        """Why `find` gives nothing."""
        if matches := self.matches(text):
            return f"could be {' or '.join(self.names[index] for index in matches)}"
        return f"is not one of {', '.join(self.names[:30])}"


class Recoding:
    """A site's `values` for one column: its own spelling of each of the task's."""

    def __init__(self, entries: Mapping[str, str]) -> None:
        self.entries, self._own = entries, Vocabulary(entries)

    def __bool__(self) -> bool:
        return bool(self.entries)

    def key(self, text: str) -> str | None:
        """The entry that applies to this text."""
        index = self._own.find(text) if self.entries else None
        return None if index is None else self._own.names[index]

    def __call__(self, text: str) -> str:
        return text if (key := self.key(text)) is None else self.entries[key]


def split_list(text: str) -> list[str]:
    """The items of `a|b`, `a; b` or `['a', 'b']`."""
    return [name for part in re.split(r"[|;,\n]", text) if (name := part.strip(" []{}'\""))]
