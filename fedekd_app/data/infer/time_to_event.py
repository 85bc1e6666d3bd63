"""Whether a table's outcome is the time to an event: its two columns, the event's coding, and likely horizons."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from fedekd_app.config.notation import toml_value
from fedekd_app.data.infer.draft import Draft
from fedekd_app.data.infer.harmonization.lexicon import asks_if_well, plain
from fedekd_app.data.infer.profiles import Profile
from fedekd_app.data.infer.source import Source
from fedekd_app.data.infer.target import infer_classes, labels_of, named_target
from fedekd_app.data.text import words
from fedekd_app.data.validation.leakage import FOLLOW_UP
from fedekd_app.errors import DataError

_EVENT = re.compile(
    r"((os|pfs|dfs|rfs|efs|dss|vital|survival|overall survival|death|event|is) )?"
    r"(status|event|death|died|dead|deceased|relapse|recurrence|fstat|fustat|delta|cens|censor|censored|cnsr)"
    r"( (status|event|indicator|flag|observed))?|os|pfs|dfs"
)
_CENSORED = re.compile(r"(.* )?(censor|censored|cnsr)( .*)?")
_PLAINLY_TIME = re.compile(r"surv|follow|futime|censor")
_STAY = re.compile(r".*\b(age|los|length of stay)\b.*")
#: By unit: the longest follow-up that suggests it, where the column's name has none, and its round times.
_ROUND = {
    "year": (20, (0.5, 1, 2, 3, 5, 10)),
    "month": (150, (1, 3, 6, 12, 24, 36, 60, 120)),
    "day": (np.inf, (7, 14, 30, 90, 180, 365, 730, 1095, 1825, 3650)),
    "week": (0, (4, 12, 26, 52, 104)),
    "hour": (0, (6, 12, 24, 48, 72, 168)),
}
_STILL_FOLLOWED = 0.1


def follow_up(task: Draft, sources: Sequence[Source], target: str | None, time: str | None) -> str | None:
    """Gives the task its `time`, if the first table has one beside an event. Returns the event's column, if known."""
    if time == "none" or not (source := sources[0]).sheet:
        return None
    names = {place: source.columns[place].name for place in source.unused}
    if time:
        times = [source.columns[source.sheet.require(time, "correct --time")].name]
    else:
        times = [name for place, name in names.items() if _is_time(words(name), source.profile(place))]
    events = [name for name in names.values() if _EVENT.fullmatch(words(name)) and not target]
    if not events and (target or any(_PLAINLY_TIME.search(words(name)) for name in times)):
        events = [name for place, name in names.items() if place == named_target(source, target)]
    events = [name for name in events if time or _codes(name, sources) == 2]
    pairs = [(own, event) for event in events for own in times]
    if not (pairs or time):
        return None
    # As OS_MONTHS and OS_STATUS do, a pair may share a word.
    time, event = max(pairs, key=lambda pair: _share_a_word(*pair)) if pairs else (times[0], None)
    task.guess("kind", "survival", "there is a time of follow-up beside the event; --time none says that there is not")
    task.guess("time", time, "from the start until the event, or until the patient was last seen; --time names another")
    if event and (pairs[1:] or not _EVENT.fullmatch(words(event))):
        task.ask(
            "time",
            f"Is {time!r} the time until {event!r}, or until the patient was last seen without it? If another column "
            "is, run init again with --time NAME and --target NAME, and if none is, with --time none.",
        )
    return event


def _is_time(said: str, profile: Profile) -> bool:
    varies = profile.numbers is not None and len(profile.numbers.values) > 2
    return varies and bool(FOLLOW_UP.fullmatch(said)) and not _STAY.fullmatch(said)


def _codes(name: str, sources: Sequence[Source]) -> int:
    """A site with no events has only one."""
    return max(len(own.profile(place).counts) for own in sources if (place := own.place_of(name)) is not None)


def _share_a_word(first: str, second: str) -> bool:
    return not set(words(first).split()).isdisjoint(words(second).split())


def take_time(time: str | None, sources: Sequence[Source]) -> None:
    """So that it is no input."""
    for source in sources if time else ():
        assert source.sheet and time
        source.taken.append(source.sheet.require(time, f"name this site's column with --set rename.NAME={time!r}"))


def infer_survival(task: Draft, sources: Sequence[Source]) -> None:
    event = task.values["target"]
    counts = [labels_of(source, event)[0] for source in sources]
    infer_classes(task, event, sources, counts)
    del task.values["target"]
    task.guesses.pop("target", None)
    classes, unsure = task.values.pop("classes"), bool(task.questions.pop("classes", None))
    if len(classes) != 2:
        raise DataError(
            f"column {event!r} has {len(classes)} codes, and survival takes two: censored, and the event. Give the "
            f"others the meaning of one of those, with --set values.{event}.CODE=CODE"
        )
    if sorted(codes := list(map(plain, classes))) in (["0", "1"], ["1", "2"]):
        backwards = bool(_CENSORED.fullmatch(words(event)) or asks_if_well(event))
        classes = sorted(classes, key=plain, reverse=backwards)
        unsure = backwards or "2" in codes or words(event) == "cens"
    task.guess("event", event, "whether the event came at that time; --target names another")
    task.guess("classes", classes, "the code for a patient who was censored, and then that for the event")
    if unsure:
        total = sum(
            (own for own in counts if own.keys() <= set(classes)), Counter[str]()
        )  # others' codes mean otherwise
        task.ask(
            "classes",
            f"Column {event!r} has {' and '.join(f'{code!r} ({total[code]:,})' for code in classes)}, and tables "
            f"differ in what such codes mean. Is {classes[1]!r} the event, and {classes[0]!r} a patient who was last "
            f"seen without it? If not, write classes = {toml_value(classes[::-1])}.",
        )
    times = (own.columns[at].numbers for own in sources if (at := own.place_of(task.values["time"])) is not None)
    propose_horizons(task, [own for own in times if own is not None])
    task.guess("metric", "harrell-c", "how often, of two patients, the one with the earlier event has the higher risk")


def propose_horizons(task: Draft, by_site: Sequence[np.ndarray]) -> None:
    """Round times to which every site still follows some patients, unless that would leave out most follow-up."""
    time = task.values["time"]
    if not (times := [own[own > 0] for own in by_site if (own > 0).any()]):
        raise DataError(f"column {time!r} holds no time of follow-up, which is a number above 0: correct --time")
    pooled = np.concatenate(times)
    limit = max(min(np.quantile(own, 1 - _STILL_FOLLOWED) for own in times), np.median(pooled))
    units = [unit for unit in _ROUND if unit in words(time)] or [u for u in _ROUND if pooled.max() <= _ROUND[u][0]]
    task.values["horizons"] = [own for own in _ROUND[units[0]][1] if own <= limit][-2:] or [float(f"{limit / 2:.1g}")]
    task.guesses["horizons"] = "predict gives the chance of the event by each"
