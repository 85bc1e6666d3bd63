"""Which of a site's columns is which of the task's, where their headers differ."""

import re
from collections.abc import Collection, Sequence
from difflib import SequenceMatcher
from itertools import combinations, product

import numpy as np

from fedekd_app.config.notation import toml_value
from fedekd_app.data.infer.harmonization.lexicon import TARGETS, meanings, plain, same_header
from fedekd_app.data.infer.harmonization.spellings import translated, variants
from fedekd_app.data.infer.profiles import Profile
from fedekd_app.data.infer.source import Source
from fedekd_app.data.text import column_key, folded, readings, words
from fedekd_app.data.validation.analytes import bare_name, quantity_named
from fedekd_app.data.validation.dictionary import Usual, conversion_between

_SAME_NAME = 3.0
_LIKELY, _POSSIBLE = 1.5, -1.0
_NEVER = -100.0


def align(
    source: Source, wanted: Sequence[Profile], needed: Collection[str], tables: Sequence[Collection[str]] = ()
) -> None:
    """Give the site its `rename`. A column that is `needed` takes the best match that is possible at all.

    `tables` are the keys of each site's headers: two columns that one site has side by side are two things.
    """
    own = source.profiles()
    _mend_swaps(source, own, wanted)
    ours, theirs = ({column_key(profile.name) for profile in side} for side in (own, wanted))
    spare = [profile for profile in own if column_key(profile.name) not in theirs]
    lacking = [profile for profile in wanted if column_key(profile.name) not in ours]
    if not spare or not lacking:
        return
    from scipy.optimize import linear_sum_assignment

    names = np.array([[_alike_names(first, second) for second in lacking] for first in spare])
    values = np.array([[_alike_values(first, second) for second in lacking] for first in spare])
    # Sites hold different columns, and any two that say yes or no look alike.
    same_form = 2 * len(spare) <= len(own)
    for (row, first), (column, second) in product(enumerate(spare), enumerate(lacking)):
        keys = column_key(first.name), column_key(second.name)
        unrelated = same_form and names[row, column] <= 0 and _is_generic(first) and second.name not in needed
        if unrelated or any(keys[0] in table and keys[1] in table for table in tables):
            names[row, column] = _NEVER
    # Files that were made from one form keep its order.
    places = np.abs(np.linspace(0, 1, len(spare))[:, None] - np.linspace(0, 1, len(lacking)))
    scores = names + values + (0.6 * (places < 1e-9) + 0.3 * (1 - places)) * (len(lacking) > 1)
    foreign = not same_form and not tables  # and onto a given task, which the site was asked to supply
    least = np.array([_POSSIBLE if foreign or profile.name in needed else _LIKELY for profile in lacking])
    renamed, doubtful = {}, {}
    for row, column in zip(*linear_sum_assignment(np.maximum(scores - least, 0), maximize=True), strict=True):
        if scores[row, column] > least[column]:
            renamed[spare[row].name] = lacking[column].name
            rivals = (names[row] >= _SAME_NAME).sum() + (names[:, column] >= _SAME_NAME).sum() - 2
            if names[row, column] < _SAME_NAME or rivals:
                doubtful[spare[row].name] = lacking[column].name
    if renamed:
        source.extend({"rename": renamed}, "this site's headers, as the task's")
    if doubtful:
        source.draft.ask(
            "rename",
            f"These columns were matched by their values, names and order. Is each the same thing as the task's: "
            f"{toml_value(doubtful)}? If not, correct the site's rename.",
        )


def _is_generic(profile: Profile) -> bool:
    answers = any(family == "answer" for family, _ in meanings(profile.counts).values())
    return bool(profile.counts) and (answers or all(map(readings, profile.counts)))


def _mend_swaps(source: Source, own: Sequence[Profile], wanted: Sequence[Profile]) -> None:
    """Two columns that no unit explains, each of which has the numbers that the other should."""
    expected = {column_key(profile.name): (profile.name, profile.usual) for profile in wanted}
    odd = []
    for profile in own:
        name, usual = expected.get(column_key(profile.name), ("", None))
        found = profile.usual and usual and conversion_between(name, profile.usual, usual)
        if profile.usual and usual and found and found[0].times == 1:
            odd.append((name, profile.usual, usual))
    for (first, has, should), (second, other_has, other_should) in combinations(odd, 2):
        crossed = should.holds(other_has.median) and other_should.holds(has.median)
        if crossed and source.site.rename.keys().isdisjoint((first, second)):
            seen = f"Column {first!r} is mostly {has} here and {second!r} {other_has}, and elsewhere it is the reverse"
            source.propose(f"{first}: swapped", seen, {"rename": {first: second, second: first}}, open=True)


def _alike_names(own: Profile, other: Profile) -> float:
    first, second = (plain(bare_name(profile.name)) for profile in (own, other))
    quantities = quantity_named(own.name) or quantity_named(own.description), quantity_named(other.name)
    if words(own.name).replace(" ", "") == words(other.name).replace(" ", "") or same_header(own.name, other.name):
        return _SAME_NAME
    if all(quantities):
        return _SAME_NAME if quantities[0] is quantities[1] else _NEVER
    if first == second or words(other.name) == words(own.description):
        return _SAME_NAME - 0.5
    numbers = [re.findall(r"\d+", name) for name in (first, second)]
    if all(numbers) and numbers[0] != numbers[1] and re.sub(r"\d+", "", first) == re.sub(r"\d+", "", second):
        return _NEVER  # two items of one list
    numbered = (1.0 if numbers[0] == numbers[1] else -1.0) if all(numbers) else 0.0
    short, long = sorted((first, second), key=len)
    initials = "".join(word[0] for word in long.split())
    part = len(short) > 2 and (short in long or short == initials)
    ratio = max(SequenceMatcher(None, first, second).ratio(), 0.8 * part)
    outcomes = all(words(profile.name) in TARGETS for profile in (own, other))
    return min(numbered + max(2 * ratio * (ratio >= 0.6), 1.5 * outcomes), _SAME_NAME - 0.5)


def _alike_values(own: Profile, other: Profile) -> float:
    """From -1 to about 2, where they are of one kind."""
    if own.items or other.items:
        ours, theirs = (profile.items or set(map(folded, profile.counts)) for profile in (own, other))
        return _LIKELY + len(ours & theirs) / len(ours | theirs) if ours & theirs else _NEVER
    if own.counts and other.counts:
        return _alike_categories(own, other)
    if own.numeric and other.numeric:
        return _alike_numbers(other.name, own.usual, other.usual) if own.usual and other.usual else 0.0
    empty = any(not profile.numeric and not profile.counts for profile in (own, other))
    return 0.0 if empty else _NEVER


def _alike_numbers(name: str, own: Usual, other: Usual) -> float:
    def likeness(values: Sequence[float]) -> float:
        spread = max(other.high - other.low, abs(other.median) / 100, 1e-9)
        return max(2 - 4 * float(np.abs(np.subtract(values, other)).mean()) / spread, -1)

    found = conversion_between(name, own, other)
    return max(likeness(own), likeness([found[0](value) for value in own]) - 1 if found else -1)


def _alike_categories(own: Profile, other: Profile) -> float:
    counts = variants(own.counts).applied(own.counts)
    if len(counts) > 50 or len(counts) > 2 * len(other.counts) + 1:
        return _NEVER if not own.numeric else -1.0
    found = translated(other.name, counts, other.counts, closed=False, anyhow=True)
    # That two columns both say yes or no, or 1 and 2, tells little.
    telling = 0.4 if len(other.counts) <= 2 or all(map(readings, counts)) else 0.8
    known = telling * sum(counts[text] for text in found.sure) / counts.total()
    unmatched = sum(count for text, count in counts.items() if text not in found.entries) / counts.total()
    if not other.counts.total():
        return known + 0.6 - 2 * unmatched - 0.3 * abs(len(counts) - len(other.counts))
    meant = found.applied(counts)
    apart = sum(abs(meant[text] / counts.total() - other.counts[text] / other.counts.total()) for text in other.counts)
    return max(known + 1.2 - 1.5 * apart - 2 * unmatched, -1 + 1e-3)
