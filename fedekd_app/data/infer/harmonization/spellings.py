"""One category that is spelt in several ways, at one site or at several."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from itertools import pairwise

from fedekd_app.config.notation import toml_value
from fedekd_app.data.infer.harmonization.lexicon import (
    asks_in_reverse,
    concern,
    in_order,
    is_tick,
    meanings,
    plain,
    same_header,
    unknowns,
)
from fedekd_app.data.infer.source import Source
from fedekd_app.data.text import Vocabulary, folded, readings, words

_MOST_PAIRED = 12
_FEWEST_TO_LACK = 50  # rows, among which a class that is absent is not just rare
_LOPSIDED = 0.62
#: Each site has its own, so they are not one another's translations.
_LOCAL = re.compile(r".*\b(ward|unit|site|cent(er|re)|hospital|clinic|doctor|surgeon|scanner|region|city|zip|post).*")


@dataclass
class Recoded:
    """A site's `values` for one column."""

    sure: dict[str, str] = field(default_factory=dict)
    doubtful: dict[str, str] = field(default_factory=dict)
    #: What the doubtful ones rest on, where that is more than their spelling.
    reason: str = ""

    @property
    def entries(self) -> dict[str, str]:
        return self.sure | self.doubtful

    def then(self, later: "Recoded") -> "Recoded":
        def followed(entries: dict[str, str]) -> dict[str, str]:
            return {own: later.entries.get(shared, shared) for own, shared in entries.items()}

        def unmet(entries: dict[str, str]) -> dict[str, str]:
            return {own: shared for own, shared in entries.items() if own not in self.entries}

        sure, doubtful = followed(self.sure) | unmet(later.sure), followed(self.doubtful) | unmet(later.doubtful)
        return Recoded(sure, doubtful, self.reason or later.reason)

    def applied(self, counts: Counter[str]) -> Counter[str]:
        found, entries = Counter[str](), self.entries
        for text, count in counts.items():
            found[entries.get(text, text)] += count
        del found[""]
        return found


def agree(
    name: str, sources: Sequence[Source], counts: Sequence[Counter[str]], fixed: Sequence[str] = (), *, outcome: bool
) -> Counter[str]:
    """The categories that the sites share, once each has its `values`. A task's are `fixed`."""
    counts, recoded = [own.copy() for own in counts], [variants(own) for own in counts]
    answered = any(len(own) - len(unknowns(own)) == 2 or _answers(own) for own in (*counts, fixed))
    for at, source in enumerate(sources):
        if source.sheet and (place := source.place_of(name)) is not None:
            marks, blanks = recoded[at].applied(counts[at]), source.columns[place].missing
            if answered and len(marks) == 1 and all(map(is_tick, marks)) and blanks > len(source) / 20:
                counts[at][""] = blanks
                ticks = Recoded({}, dict.fromkeys(marks, "yes") | {"": "no"}, "It looks like a box to tick. ")
                recoded[at] = recoded[at].then(ticks)
            header = source.sheet.header[place]
            recoded[at] = recoded[at].then(_opposites(header, name, recoded[at].applied(counts[at])))
    tidy = [recoding.applied(own) for recoding, own in zip(recoded, counts, strict=True)]
    spelt = [set(map(plain, own)) for own in tidy]

    def precedence(at: int) -> tuple[bool, int, bool]:
        alike = sum(bool(other) and (other <= spelt[at] or other >= spelt[at]) for other in spelt) if spelt[at] else 0
        return bool(recoded[at].reason), -alike, all(map(readings, spelt[at]))  # words say more than codes

    shared = Counter(dict.fromkeys(fixed, 0))
    for at in sorted(range(len(sources)), key=precedence):
        found = translated(name, tidy[at], shared, closed=bool(fixed), outcome=outcome)
        recoded[at] = recoded[at].then(found)
        shared.update(found.applied(tidy[at]))
    sites = [recoding.applied(own) for recoding, own in zip(recoded, counts, strict=True) if own]
    # What one site writes as 9, the others leave blank.
    local = [text for text in unknowns(shared) if readings(text) and not all(text in own for own in sites)]
    strays = Recoded(doubtful=dict.fromkeys(() if fixed else _strays(shared) if outcome else local, ""))
    for text in strays.doubtful:
        del shared[text]
    for source, recoding, own in zip(sources, recoded, counts, strict=True):
        _write(source, name, recoding.then(strays), own, shared)
    if not fixed and (outcome or not _LOCAL.fullmatch(words(name))):
        final = [recoding.then(strays).applied(own) for recoding, own in zip(recoded, counts, strict=True)]
        _ask_of_strangers(name, sources, final, outcome=outcome)
    return shared


def _answers(texts: Collection[str]) -> dict[int, str]:
    """A column's no and its yes, as 0 and 1, if it has both."""
    found = {at: text for text, (family, at) in meanings(texts).items() if family == "answer"}
    return found if len(found) == 2 else {}


def _opposites(header: str, name: str, texts: Collection[str]) -> Recoded:
    """A yes to `survived` is a no to `died`."""
    if asks_in_reverse(header) == asks_in_reverse(name) or not (said := _answers(texts)):
        return Recoded()
    return Recoded({}, {said[0]: said[1], said[1]: said[0]}, f"This site's {header!r} seems to ask the opposite. ")


def _ask_of_strangers(name: str, sources: Sequence[Source], counts: Sequence[Counter[str]], *, outcome: bool) -> None:
    """A site whose values are none of another's, or that grades an outcome which is yes or no elsewhere."""
    filled = [(source, own) for source, own in zip(sources, counts, strict=True) if len(own) > 1]
    if len(filled) < 2:
        return
    first, usual = min(filled, key=lambda site: len(site[1]))
    for source, own in filled:
        graded = outcome and not source.images and len(usual) == 2 < len(own) and usual.total() >= _FEWEST_TO_LACK
        if graded or set(map(plain, own)).isdisjoint(map(plain, usual)):
            ours, theirs = (", ".join(map(repr, in_order(texts)[:_MOST_PAIRED])) for texts in (own, usual))
            source.draft.ask(
                f"{name}: values",
                f"Column {name!r} has {ours} here, and {theirs} at {first.name}. Are these all different things? The "
                "guess is yes. If not, give this site values for them, and take its own spellings out of the task.",
            )


def _write(source: Source, name: str, recoding: Recoded, own: Counter[str], shared: Counter[str]) -> None:
    known = Vocabulary(shared)
    entries = {
        text: meant
        for text, meant in recoding.entries.items()
        if text in own and (not meant or known.find(text) != known.find(meant))
    }
    if entries := {text: entries[text] for text in {folded(text): text for text in entries}.values()}:
        source.extend({"values": {name: entries}}, "this site's spellings, as the task's")
    if doubtful := {text: meant for text, meant in entries.items() if text in recoding.doubtful}:
        here = ", ".join(f"{text!r} in {count} row(s)" for text, count in own.most_common(_MOST_PAIRED))
        source.draft.ask(
            f"{name}: values",
            f"Column {name!r} has {here}, and the task has {', '.join(map(repr, in_order(shared)[:_MOST_PAIRED]))}. "
            f'{recoding.reason}Is this what they mean, where "" is no value: {toml_value(doubtful)}? '
            "If not, correct the site's values.",
        )


def variants(counts: Counter[str]) -> Recoded:
    """Within one column: `poor.` and `Poor` for `poor`, `Male` for `M`, and slips of the keyboard."""
    found, kept, meant = Recoded(), dict[object, str](), meanings(counts)
    codes = any(re.fullmatch(r"0\d.*|\d{3}\.\d*0", text) for text in counts)  # as 007, where zeros count
    for text, count in sorted(counts.items(), key=lambda entry: (-entry[1], len(entry[0]), entry[0])):
        key = meant.get(text) or (folded(text) if codes else plain(text))
        if key in kept:
            found.sure[text] = kept[key]
        elif text not in meant and (
            close := [other for other in kept.values() if 5 * count <= counts[other] and _is_slip(text, other)]
        ):
            found.doubtful[text] = close[0]
        else:
            kept[key] = text
    return found


def _is_slip(text: str, common: str) -> bool:
    text, common = plain(text), plain(common)
    if text.strip("?() ") == common:
        return True
    differing = set(text.split()) ^ set(common.split())
    if not all(word.isalpha() and len(word) > 2 for word in differing) or max(len(text), len(common)) < 4:
        return False
    opposite = text.endswith(common) or common.endswith(text) or {text[:4], common[:4]} == {"hypo", "hype"}
    return not opposite and (SequenceMatcher(None, text, common).ratio() >= 0.8 or sorted(text) == sorted(common))


def translated(
    name: str, own: Counter[str], shared: Counter[str], *, closed: bool, outcome: bool = False, anyhow: bool = False
) -> Recoded:
    """From a site's categories to those that are shared so far. Unless these are `closed`, it may have more.

    Where nothing says which is which, they stay apart, unless they are an outcome's or must be paired `anyhow`.
    """
    found = Recoded()
    if not own or not shared:
        return found
    ours, theirs, unknown, unsaid = meanings(own), meanings(shared), unknowns(own), unknowns(shared)
    by_meaning = {meaning: text for text, meaning in theirs.items()}
    by_spelling = {key(text): text for key in (plain, folded) for text in shared}
    if _renumbered(own, shared):
        known = ([text for text in texts if text not in other] for texts, other in ((own, unknown), (shared, unsaid)))
        found.doubtful = _paired(name, own, shared, *known)
    for text in (text for text in own if text not in found.doubtful):
        same = by_spelling.get(folded(text), by_spelling.get(plain(text)))
        if same and readings(text) and max(len(text), len(same)) > 4 and folded(text) != folded(same):
            same = None  # 250.0 and 250.00 are two diagnoses
        if (meant := by_meaning.get(ours.get(text, ("", 0)), same)) is not None:
            found.sure[text] = meant

    def left() -> tuple[list[str], list[str]]:
        entries = found.entries
        spare = [text for text in shared if text not in entries.values() and text not in unsaid]
        return [text for text in own if text not in entries and text not in unknown], spare

    for text in left()[0]:
        if len(close := [other for other in left()[1] if _abbreviates(text, other) or _is_slip(text, other)]) == 1:
            found.doubtful[text] = close[0]
    new, spare = left()
    respelt = any(plain(text) != plain(meant) for text, meant in found.entries.items())
    last_one = len(new) == len(spare) == 1 and (outcome or closed or respelt)
    foreign = not found.entries and (outcome or closed or not _LOCAL.fullmatch(words(name)))
    if all(map(readings, [*new, *spare])) and not 1 < len(new) == len(spare):  # more of one scale's numbers
        new = []
    pairs = new and len(new) <= len(spare) <= _MOST_PAIRED and (last_one if found.entries else foreign)
    if pairs and (outcome or anyhow or _can_be_paired(own, shared, new, spare)):
        found.doubtful |= _paired(name, own, shared, new, spare)
    for text in (text for text in own if text not in found.entries):
        if text in unknown and (closed or len(unsaid) == 1):
            (found.doubtful if readings(text) else found.sure)[text] = unsaid[0] if len(unsaid) == 1 else ""
        elif closed:
            found.doubtful[text] = ""
    return found


def _renumbered(own: Counter[str], shared: Counter[str]) -> bool:
    """One counts from 0 and the other from 1."""
    found = sorted(sorted(map(plain, texts.keys() - set(unknowns(texts)))) for texts in (own, shared))
    count = len(found[0])
    return count > 1 and found == [[str(number + start) for number in range(count)] for start in (0, 1)]


def _abbreviates(first: str, second: str) -> bool:
    short, long = sorted((plain(first), plain(second)), key=len)
    initials = "".join(word[0] for word in long.split())
    return short.isalpha() and len(long) > len(short) + 1 and (long.startswith(short) or short == initials)


def _can_be_paired(own: Counter[str], shared: Counter[str], new: list[str], spare: list[str]) -> bool:
    """Whether their order, or how common each is, is more than a toss of a coin."""

    def spaced(counts: Counter[str], texts: list[str]) -> bool:
        sizes = sorted(counts[text] for text in texts)
        return all(more > 1.5 * fewer and more - fewer > 2 * (more + fewer) ** 0.5 for fewer, more in pairwise(sizes))

    ordered = all(all(map(readings, texts)) or meanings(texts) or _has_meaning(texts) for texts in (new, spare))
    return (ordered and len(new) == len(spare)) or (spaced(own, new) and spaced(shared, spare))


def _paired(name: str, own: Counter[str], shared: Counter[str], new: list[str], spare: list[str]) -> dict[str, str]:
    """With nothing in the spelling to go by: by what the words mean, or by how common they are, or by custom."""
    ranked = [_by_meaning(name, texts) for texts in (new, spare)]
    if not shared.total() and not _has_meaning(spare):  # a task gives no counts, but has its own order
        ranked[1] = spare
    by_share = [sorted(texts, key=lambda text: -counts[text]) for texts, counts in ((new, own), (spare, shared))]
    if len(new) == len(spare) == 2:
        told = all(_has_meaning(texts) for texts in (new, spare))
        lopsided = all(
            max(counts[text] for text in texts) > _LOPSIDED * sum(counts[text] for text in texts)
            for texts, counts in ((new, own), (spare, shared))
        )
        worded = [texts for texts in (new, spare) if not all(map(readings, texts))]
        families = {family for texts in worded for family, _ in meanings(texts).values()}
        sexes = "sex" in families or same_header(name, "sex")
        if (sexes or "answer" in families) and {"1", "2"} in (set(map(plain, new)), set(map(plain, spare))):
            ranked[0] = ranked[0][::-1]  # by custom 1 is male or yes, and 2 female or no
        return dict(zip(*(by_share if lopsided and not (told and not sexes) else ranked), strict=True))
    ordered = len(new) == len(spare) and all(all(map(readings, texts)) or meanings(texts) for texts in (new, spare))
    return dict(zip(*(ranked if ordered or not shared.total() else by_share), strict=False))


def _has_meaning(texts: Sequence[str]) -> bool:
    if all(map(readings, texts)):
        return set(map(plain, texts)) == {"0", "1"}
    return len(meanings(texts)) == len(texts) or len({concern(text) or 0 for text in texts}) > 1


def _by_meaning(name: str, texts: Sequence[str]) -> list[str]:
    meant = meanings(texts)
    ranked = sorted(in_order(texts), key=lambda text: meant[text][1] if text in meant else concern(text) or 0)
    answers = {family for family, _ in meant.values()} == {"answer"}
    return ranked[::-1] if answers and asks_in_reverse(name) else ranked


def _strays(classes: Counter[str]) -> list[str]:
    """An outcome's words and codes for "not known", and a third class that is too rare beside two to be one."""
    found = [text for text in unknowns(classes) if plain(text) != "-1" or classes[text] < classes.total() / 5]
    rest = [(text, count) for text, count in classes.most_common() if text not in found]
    if 2 < len(rest) <= 5 and all(count <= max(1, classes.total() / 200) <= rest[1][1] / 8 for _, count in rest[2:]):
        found += [text for text, _ in rest[2:]]
    return found if len(classes) - len(found) > 1 else []
