"""Inputs that give the outcome away, and so are not known when a prediction is needed."""

import re
from collections.abc import Iterator

import numpy as np
import pandas as pd

from fedekd_app.data.questions import Question
from fedekd_app.data.text import words
from fedekd_app.data.validation.analytes import quantity_named
from fedekd_app.tasks.task import Task

_MOST_ROWS = 2000
_BY_CHANCE = 1e-6
#: Of those that calling the commonest class would make: by a category, and by thresholds that are fitted to a number.
_MOST_ERRORS, _MOST_ERRORS_OF_A_NUMBER = 0.08, 0.03
_STATUS = re.compile(r".*\b(status|event|death|died|dead|censor\w*|relapse|recurrence|os|pfs|dfs)\b.*")
FOLLOW_UP = re.compile(
    r"(t|time|times|tempo|tiempo|temps|zeit|days|months|years|weeks|duration|tte|stop|last contact.*)( in)?"
    r"( days| months| years| weeks)?"
    r"|.*\b(fu|f u|follow ?up|futime|fup|surv|survival|survtime|stime|lenfol|los|length of stay|censor\w*)\b.*"
    r"|(os|pfs|dfs|rfs|efs|dss|obs|observation|event|death) ?(time|days|months|years).*"
    r"|(time|days|months|years|weeks) ?(to|until|till) ?(event|death|last|relapse|recurrence|progression|outcome).*"
)
_SPAN = re.compile(r".*\b(time|days?|months?|years?|weeks?|dias|giorni|tage|jours|mesi|meses|monate|mois)\b.*")
_EARLIER = re.compile(r".*\b(age|since|onset|from|before|prior|previous|pack|history|birth|symptoms?|old)\b.*")
_AFTERWARDS = re.compile(
    r".*\b(discharged?|disposition|destination|death|died|dead|deceased|mortality|expired?|outcome|autopsy)\b.*"
    r"|(os|pfs|dfs|rfs|efs|dss) (status|event)"
)


def copies_of_the_outcome(task: Task, inputs: np.ndarray, targets: np.ndarray) -> Iterator[Question]:
    """What no honest input does: be the outcome under another name, or be filled for one outcome alone."""
    for name, column, outcome in _columns(task, inputs, targets):
        known = ~np.isnan(column)
        if task.measures:
            if name in task.numeric and known.sum() >= 20 and _correlation(column[known], outcome[known]) > 0.9999:
                yield _question(name, "rises and falls exactly with the outcome")
        elif (only := _only_class(known, outcome)) is not None:
            yield _question(name, f"is filled only where the outcome is {task.classes[only]!r}")
        elif known.mean() < 1 and _tells(known, outcome):
            yield _question(name, "tells the outcome by whether it is filled")
        elif len(pd.unique(column)) <= max(20, task.outputs + 1) and _tells(column, outcome):
            yield _question(name, "tells the outcome in all or nearly all rows")


def consequences_of_the_outcome(task: Task, inputs: np.ndarray, targets: np.ndarray) -> Iterator[Question]:
    """What is suspect only where nobody has chosen the inputs yet."""
    for name, column, outcome in _columns(task, inputs, targets):
        known, said, numeric = ~np.isnan(column), words(name), name in task.numeric
        if known.sum() < 20:
            continue
        if task.measures:
            if numeric and _correlation(column[known], outcome[known]) > 0.98:
                yield _question(name, "rises and falls almost exactly with the outcome")
            continue
        if (
            numeric
            and task.outputs <= 3
            and _is_follow_up(said, words(task.target_name), column[known], outcome[known])
        ):
            yield _question(name, "looks like the time of follow-up, which init takes as --time NAME")
        elif _AFTERWARDS.fullmatch(said) and not _EARLIER.fullmatch(said) and "family" not in said:
            yield _question(name, "is named like an outcome, or like something recorded with one")
        elif numeric and _separates(column[known], outcome[known]):
            question = _question(name, "tells the outcome in all or nearly all rows")
            at_baseline = (quantity := quantity_named(name)) and "years" in quantity.units
            yield Question(question.key, question.text) if at_baseline else question
        elif (value := _telling_value(column, outcome)) is not None:
            shown = f"{value:g}" if numeric else repr(task.categorical[name][int(value)])
            yield _question(name, f"is {shown} for many patients with one outcome, and for no others")
        elif numeric and _marks_the_rarer(np.nan_to_num(column) != 0, outcome):
            yield _question(name, "is 0 for all patients but those with one outcome")
    if task.measures and (names := _formula(task, inputs, targets)):
        seen = f"The outcome can be worked out exactly from {', '.join(names)}, which then give it away."
        yield Question("formula", f"{seen} Take out of the task any of them that is known only afterwards.")


def _is_follow_up(said: str, target: str, column: np.ndarray, outcome: np.ndarray) -> bool:
    if FOLLOW_UP.fullmatch(said) and "age" not in said.split():
        return bool(_STATUS.fullmatch(target)) or _correlation(column, outcome) * len(column) ** 0.5 > 2
    if _SPAN.fullmatch(said) and not _EARLIER.fullmatch(said):
        return _correlation(column, outcome) > max(0.25 if _STATUS.fullmatch(target) else 0.4, 3 / len(column) ** 0.5)
    return False


def _columns(task: Task, inputs: np.ndarray, targets: np.ndarray) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    if task.target_shape:
        return
    rows = np.arange(len(targets))
    if len(rows) > _MOST_ROWS:  # every row of a rare class is kept
        rank = rows if task.measures else pd.Series(rows).groupby(targets).cumcount().to_numpy()
        sizes = len(rows) if task.measures else np.bincount(targets)[targets]
        rows = rows[rank % (sizes * task.outputs // _MOST_ROWS + 1) == 0]
    for name, column in zip(task.columns, inputs[rows].T, strict=True):
        yield name, column, targets[rows]


def _question(name: str, seen: str) -> Question:
    text = f"Column {name!r} {seen}. Does it give the outcome away, by being known only afterwards?"
    return Question(f"{name}: known beforehand", text, drop=name)


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Of ranks, whatever its sign."""
    if not np.ptp(first) or not np.ptp(second):
        return 0.0
    return float(abs(np.corrcoef(pd.Series(first).rank(), pd.Series(second).rank())[0, 1]))


def _only_class(chosen: np.ndarray, outcome: np.ndarray) -> int | None:
    """The one class that these rows have, if chance cannot explain that."""
    if len(classes := np.unique(outcome[chosen])) != 1:
        return None
    drawn = np.arange(chosen.sum())
    chance = (((outcome == classes[0]).sum() - drawn) / (len(outcome) - drawn)).prod()
    return int(classes[0]) if chance < _BY_CHANCE else None


def _few_errors(errors: int, outcome: np.ndarray, groups: int, most: float = _MOST_ERRORS) -> bool:
    blind = len(outcome) - np.bincount(outcome).max()
    return bool(blind >= max(8, 2 * groups) and errors <= most * blind)


def _tells(column: np.ndarray, outcome: np.ndarray) -> bool:
    codes = pd.factorize(column, use_na_sentinel=False)[0]
    table = np.zeros((codes.max() + 1, outcome.max() + 1), int)
    np.add.at(table, (codes, outcome), 1)
    return _few_errors(len(outcome) - table.max(1).sum(), outcome, len(table))


def _separates(column: np.ndarray, outcome: np.ndarray) -> bool:
    """Whether thresholds on one number give the class, as where the outcome is a score cut in parts."""
    labels = sorted(np.flatnonzero(np.bincount(outcome)), key=lambda label: float(np.median(column[outcome == label])))
    order = np.argsort(column)
    edges = np.flatnonzero(np.diff(column[order], append=np.inf))
    right = np.zeros(len(edges) + 1)  # the most rows called rightly, up to each edge
    for label in labels:
        found = np.append(0, np.cumsum(outcome[order] == label)[edges])
        right = found + np.maximum.accumulate(right - found)
    errors = len(outcome) - int(right[-1])
    return len(labels) > 1 and _few_errors(errors, outcome, len(labels), _MOST_ERRORS_OF_A_NUMBER)


def _marks_the_rarer(chosen: np.ndarray, outcome: np.ndarray) -> bool:
    """Whether these rows are a good part of the rarer of two classes, and nothing else."""
    sizes = np.bincount(outcome)
    only = _only_class(chosen, outcome) if np.count_nonzero(sizes) == 2 else None
    return only is not None and chosen.sum() > sizes[only] / 4 and sizes[only] < sizes.max()


def _telling_value(column: np.ndarray, outcome: np.ndarray) -> float | None:
    """As "Expired" is among places of discharge, for the deaths that come in hospital."""
    values, counts = np.unique(column[~np.isnan(column)], return_counts=True)
    tried = values[counts > max(np.unique(outcome, return_counts=True)[1].min() / 4, 4)][:20]
    return next((float(value) for value in tried if _marks_the_rarer(column == value, outcome)), None)


def _formula(task: Task, inputs: np.ndarray, targets: np.ndarray) -> list[str]:
    """The inputs of which the target is a sum, or a product, as a score's items or a body mass index."""
    table = np.column_stack([inputs[:_MOST_ROWS, : len(task.numeric)], targets[:_MOST_ROWS]])
    for form in (table, np.log(np.where(table > 0, table, np.nan))):
        places = np.flatnonzero((np.isnan(form).mean(0) < 0.2)[:-1])
        known = form[:, [*places, -1]]
        known = known[~np.isnan(known).any(1)]
        if len(known) < 20 + 2 * len(places) or not known[:, -1].std():
            continue
        known = (known - known.mean(0)) / np.maximum(known.std(0), 1e-12)
        weights = np.linalg.lstsq(known[:, :-1], known[:, -1], rcond=None)[0]
        if (known[:, :-1] @ weights - known[:, -1]).var() < 1e-4 and (np.abs(weights) > 0.02).sum() > 1:
            return [task.numeric[place] for place in places[np.abs(weights) > 0.02]]
    return []
