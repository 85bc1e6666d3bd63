"""A second file that holds a table's outcome, and the key that joins the two."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from fedekd_app.data import patients
from fedekd_app.data.infer.source import Source
from fedekd_app.data.infer.survey import survey
from fedekd_app.data.infer.target import named_target
from fedekd_app.data.tables.formats.delimited import SHEETS
from fedekd_app.data.text import column_key
from fedekd_app.errors import DataError

_OUTCOMES = re.compile(
    r"outcome|label|target|truth|follow|endpoint|event|result|mortality|death|(^|\W|_)y(\W|_|$)", re.I
)
_MOST_TRIED = 12
_MOSTLY = 0.8


def with_joins(sources: Sequence[Source], target: str | None) -> list[Source]:
    """The second file may be among those that were given, and is then no site, or lie beside the first."""
    kept = list(sources)
    for source in sources:
        if not any(source is own for own in kept) or not source.sheet or source.site.join:
            continue
        if named_target(source, target) is not None or (source.files and len(source.unused) > 1):
            continue
        others = [other for other in kept if other is not source and other.sheet]
        options = [
            (share, other, keys)
            for other in (*others, *_beside(source, sources))
            if named_target(other, target) is not None or (not target and len(other.columns) == 2)
            for share, keys in _shared_keys(source, other)
        ]
        if options:
            _, other, (own, theirs) = max(options, key=lambda option: (_kinship(source, option[1]), option[0]))
            kept = [site for site in kept if site is not other]
            path = other.draft.values["data"]
            keys = {"join": path, "join-on": own} | (
                {"rename": {theirs: own}} if column_key(own) != column_key(theirs) else {}
            )
            source.extend(keys, "the outcome is in this second file")
            if any(
                rival is not other and _kinship(source, rival) == _kinship(source, other) for _, rival, _ in options
            ):
                seen = f"Several files could hold the outcomes of {source.sheet.path.name}."
                source.draft.ask("join", f"{seen} Is it {path.name}? If not, correct the site's join.")
            source.reread()
    return kept


def _beside(source: Source, given: Sequence[Source]) -> Iterator[Source]:
    assert source.sheet
    taken = {own.draft.values["data"] for own in given}
    files = [path for path in sorted(source.sheet.path.parent.iterdir()) if path.suffix.lower() in SHEETS]
    for path in [path for path in files if _OUTCOMES.search(path.stem) and path not in taken][:_MOST_TRIED]:
        with suppress(DataError):  # it was only a file nearby
            yield survey(path.stem, path, {})


def _kinship(source: Source, other: Source) -> int:
    """The words that two files' names share, as north.csv and north_outcomes.csv do."""
    first, second = (set(re.split(r"[\W_]+", Path(own.draft.values["data"]).stem.lower())) for own in (source, other))
    return len(first & second)


def _shared_keys(source: Source, other: Source) -> Iterator[tuple[float, tuple[str, str]]]:
    """Two sites' files share most of their columns, where these two must share little but a key."""
    assert source.sheet and other.sheet
    names = [{column_key(column.name) for column in own.columns.values()} for own in (source, other)]
    if len(names[0] & names[1]) > 2 or len(names[1]) > max(len(names[0]), 6):
        return
    for ours in (place for place in source.columns if source.is_id(place) or place in source.taken or place == 0):
        for theirs in (place for place in other.columns if other.is_id(place) or place == 0):
            pair = source.columns[ours].name, other.columns[theirs].name
            if column_key(pair[0]) != column_key(pair[1]) and not (source.is_id(ours) and other.is_id(theirs)):
                continue
            keys = [
                {Path(key).stem.lstrip("0") for key in patients.ids_in(sheet, place)}
                for sheet, place in ((source.sheet, ours), (other.sheet, theirs))
            ]
            share = len(keys[0] & keys[1]) / min(map(len, keys))
            if share >= _MOSTLY and len(keys[1]) >= _MOSTLY * len(other.sheet):
                yield share + (column_key(pair[0]) == column_key(pair[1])), pair
