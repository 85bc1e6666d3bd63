"""A site whose two codes mean the opposite of the others', as when 1 is alive there and dead elsewhere."""

from collections.abc import Iterator, Sequence

import numpy as np

from fedekd_app.data.infer.source import Source
from fedekd_app.data.pool import Pool
from fedekd_app.data.questions import Question
from fedekd_app.data.text import Recoding, Vocabulary, readings
from fedekd_app.tasks.task import Task

_MOST_ROWS = 5000
#: z-scores: for an association that the other sites show; and against it, where the codes were a guess, and where not.
_CLEAR, _DOUBTFUL, _AGAINST = 2.5, 2.0, 4.5
#: How far a code's share must lie from every other site's, across one half, to add to a doubt, and to raise one.
_UNLIKE, _MIRRORED = 0.25, 0.4
_UNTOLD = "Is it coded the other way round? The other columns do not tell. If so, swap its codes in the site's values."


def reversed_codes(task: Task, sources: Sequence[Source], pools: Sequence[Pool]) -> Iterator[tuple[Source, Question]]:
    """The clearest one alone, since reversing it changes what every other column goes with."""
    names = dict(task.categorical) | ({task.target_name: task.classes} if task.exclusive else {})
    names = {name: own for name, own in names.items() if len(own) == 2}
    if not task.columns or not names:
        return
    scores = np.array([_associations(task, list(names), pool) for pool in pools])
    shares = np.array([[_share(task, name, pool) for name in names] for pool in pools])
    found, unsure = [], []
    for row, name in enumerate(names):
        guessed = [at for at, source in enumerate(sources) if f"{name}: values" in source.draft.questions]
        for at in range(len(sources)) if sources[2:] else guessed[-1:] or [1]:  # of two, each is against the other
            others = np.delete(scores[:, row], at, 0).sum(0) / (len(sources) - 1) ** 0.5
            others *= np.abs(others) > _CLEAR
            against = -scores[at, row] @ others / max(float(np.linalg.norm(others)), 1e-9)
            place = sources[at].place_of(name)
            coded = place is not None and all(map(readings, sources[at].texts(place)))
            own, rest = shares[at, row], np.delete(shares[:, row], at)
            gap = np.abs(rest - own).min() if coded and ((rest - 0.5) * (own - 0.5) < 0).all() and 0 < own < 1 else 0
            seen = f"{names[name][1]!r} in {own:.0%} of the rows here, and {rest.mean():.0%} elsewhere"
            doubt = Question(f"{name}: reversed", f"Column {name!r} is {seen}. {_UNTOLD}")
            if not sources[at].is_new(doubt):
                continue
            if ((at in guessed or gap > _UNLIKE) and against > _DOUBTFUL) or (coded and against > _AGAINST):
                found.append((against, name, at))
            elif gap > _MIRRORED and against > -1 and at not in guessed:  # and the other columns do not vouch for it
                unsure.append((sources[at], doubt))
    if found:
        _, name, at = max(found)
        yield sources[at], _question(sources[at], name, names[name])
    else:
        yield from unsure


def _share(task: Task, name: str, pool: Pool) -> float:
    """Of the rows that have a value, those with the second."""
    codes = pool.targets if name == task.target_name else pool.inputs[:, task.columns.index(name)]
    return int((codes == 1).sum()) / max(int((codes >= 0).sum()), 1)


def _question(source: Source, name: str, categories: Sequence[str]) -> Question:
    known, recoding, place = Vocabulary(categories), Recoding(source.site.values.get(name, {})), source.place_of(name)
    assert place is not None
    spelt = sorted({*recoding.entries, *source.texts(place)})
    flipped = {text: categories[1 - at] for text in spelt if (at := known.find(recoding(text))) is not None}
    source.draft.questions.pop(f"{name}: values", None)
    seen = f"What goes with {categories[1]!r} in column {name!r} at the other sites goes with {categories[0]!r} here."
    return Question(f"{name}: reversed", f"{seen} Is it coded the other way round?", {"values": {name: flipped}})


def _associations(task: Task, names: Sequence[str], pool: Pool) -> np.ndarray:
    """For each of these columns, a z-score for how it goes with every number, category and class."""
    step = len(pool) // _MOST_ROWS + 1
    columns = dict(zip(task.columns, pool.inputs[::step].T, strict=True))
    columns |= {} if task.target_shape else {task.target_name: pool.targets[::step].astype(float)}
    others = [(name, columns[name]) for name in columns if name not in task.categorical]
    for name, categories in task.categorical.items():
        others += [
            (name, np.where(np.isnan(columns[name]), np.nan, columns[name] == at)) for at in range(1, len(categories))
        ]
    ours, theirs = (
        np.array(list(map(_standard, own))) for own in ([columns[name] for name in names], [own for _, own in others])
    )
    itself = np.array([[name == other for other, _ in others] for name in names])
    return np.where(itself, 0, ours @ theirs.T / ours.shape[1] ** 0.5)


def _standard(column: np.ndarray) -> np.ndarray:
    """With 0 for no value."""
    if not len(known := column[~np.isnan(column)]) or not known.std():
        return np.zeros(len(column))
    return np.asarray(np.nan_to_num((column - known.mean()) / known.std()))
