"""Samples that belong together although no id says so. In different splits they would flatter the scores."""

import glob
import hashlib
import itertools
import logging
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from fedekd_app.config.site import Site
from fedekd_app.data.pool import Pool, in_chunks
from fedekd_app.data.questions import Question
from fedekd_app.data.splits.partition import divided_patients, unit_of
from fedekd_app.data.validation.analytes import quantity_named, stated_unit
from fedekd_app.tasks.task import Task

_SHOWN = 3
_GRID = 4
_ALIKE = 0.05  # of an image's own contrast: saving it again or resizing it changes less
_SHARE_THAT_MATTERS = 0.01  # of a table's rows
_DEPENDENCE = 3  # how much more often than independent columns would, real ones let two patients agree
_MOST_SEARCHED, _MOST_ROWS_OF_A_PATIENT, _FEWEST_ROWS = 12, 40, 30
_SAMPLE = 2000  # rows
_FLATTERS = "In different splits they would flatter the scores."

log = logging.getLogger("fedekd.site")


def repeated_ids(pool: Pool) -> Iterator[Question]:
    """What repeats like a patient's id, and is not kept in one split."""
    kept_apart = unit_of(len(pool), pool.patients) if pool.splits is None else pool.splits
    for advice, keys in pool.possible_patients.items():
        known = keys != ""
        if divided := divided_patients(keys[known], kept_apart[known]):
            seen = f"{len(divided)} possible patient(s), such as {divided[0]!r}, have several samples. {_FLATTERS}"
            remedy = f"{advice[0].upper()}{advice[1:]}; if there are none, set patient = false."
            yield Question("patients", f"{seen} {remedy}")


def repeated_rows(task: Task, site: Site, pool: Pool) -> Iterator[Question]:
    grouped = pool.patients is not None and len(pd.unique(pool.patients)) < len(pool)
    if question := _identical_rows(task, pool, grouped):
        yield question
    elif not grouped and site.patient is not False and len(pool) >= _FEWEST_ROWS:
        if len(constant := _constant_within_patients(pool.inputs)) > 1:
            names = [task.columns[place] for place in constant]
            count = len(pool) - len(pd.unique(_keys(pool.inputs[:, constant])))
            seen = f"{count} of {len(pool)} rows repeat another's {', '.join(names)}, far more than chance explains."
            ids = [
                name for name, place in zip(names, constant, strict=True) if _is_id(name, pool.inputs[:, place], count)
            ]
            if ids:
                doubt = f"Column {ids[0]!r} alone tells those sets apart. Is it a patient's id?"
                yield Question("patients", f"{seen} {_FLATTERS} {doubt}", {"patient": ids[:1]}, drop=ids[0])
            else:
                yield Question("patients", f"{seen} {_FLATTERS} Is each such set one patient's?", {"patient": names})
        elif (share := _share_with_a_twin(pool.inputs[:, : len(task.numeric)])) > 1 / 3:
            seen = f"{share:.0%} of the rows are nearly the same as another, as a patient's repeated visits are."
            yield Question("patients", f"{seen} {_FLATTERS} The site's patient must name a column that joins them.")


def _is_id(name: str, column: np.ndarray, repeats: int) -> bool:
    """Whole numbers that repeat only where the patient does. Different patients share a measurement now and then."""
    measured = quantity_named(name) or stated_unit(name) or (column % 1 != 0).any()
    return not measured and len(column) - len(pd.unique(column)) <= 1.02 * repeats


def _keys(columns: np.ndarray) -> np.ndarray:
    return np.asarray(pd.util.hash_pandas_object(pd.DataFrame(columns, copy=False), index=False))


def _pairs(keys: np.ndarray, largest: float = np.inf) -> float:
    """How many pairs of rows agree, in sets no larger than this."""
    sizes = np.bincount(pd.factorize(keys, use_na_sentinel=False)[0])
    return float((sizes * (sizes - 1))[sizes <= largest].sum() / 2)


def _agreement(column: np.ndarray) -> float:
    """The chance that two rows have the same value."""
    return _pairs(column) / max(len(column) * (len(column) - 1) / 2, 1)


def _identical_rows(task: Task, pool: Pool, grouped: bool) -> Question | None:
    keys = _keys(np.column_stack([_keys(pool.inputs).view(np.int64) >> 12, pool.targets]))
    copied = pd.DataFrame({"key": keys, "unit": unit_of(len(pool), pool.patients)})
    rows = np.flatnonzero(~copied.duplicated() & (np.isnan(pool.inputs).mean(1) <= 0.5))
    if not (count := len(rows) - len(pd.unique(keys[rows]))):
        return None
    from scipy.special import pdtrc

    inputs = np.column_stack([pool.inputs[rows], pool.targets[rows]])
    chances, pairs = np.array([_agreement(column) for column in inputs.T]), _pairs(keys[rows])
    # Patients who agree in all but the finest column show how often chance brings the others together.
    finest = int(chances.argmin())
    nearly = _pairs(_keys(np.delete(inputs, finest, 1))) - pairs
    independent = len(rows) * (len(rows) - 1) / 2 * chances.prod()
    expected = max(independent, nearly * chances[finest] / max(1 - chances[finest], 1e-9))
    if pdtrc(pairs - 1, _DEPENDENCE * expected) > 1e-4:
        return None
    sets = _sets(rows, keys[rows])
    shown = "; ".join(" = ".join(f"row {_name(pool, row)}" for row in own[:3]) for own in sets[:_SHOWN])
    seen = f"{count} of {len(pool)} rows are duplicates, more than chance explains: {shown}"
    if count < max(2, _SHARE_THAT_MATTERS * len(pool)):
        log.warning("%s. That is too few to move the scores", seen)
        return None
    if grouped:
        return Question("duplicates", f"{seen}. {_FLATTERS} Remove the copies, or give them one patient.")
    return Question("duplicates", f"{seen}. {_FLATTERS} Is each set one patient's?", {"patient": list(task.columns)})


def _sets(rows: np.ndarray, keys: np.ndarray) -> list[np.ndarray]:
    repeated = pd.Series(keys).duplicated(keep=False).to_numpy()
    return [own.to_numpy() for _, own in pd.Series(rows[repeated]).groupby(keys[repeated], sort=False)]


def _name(pool: Pool, row: int) -> str:
    return pool.ids[row] if pool.ids else str(row)


class _Agreements:
    """How often rows agree in some of a table's columns, beside how often chance would have them agree."""

    def __init__(self, inputs: np.ndarray, places: Sequence[int]) -> None:
        self.count = len(inputs)
        self.codes = {place: pd.factorize(inputs[:, place])[0] for place in places}
        self.chance = {place: _agreement(own[own >= 0]) for place, own in self.codes.items()}
        ranks = pd.DataFrame(inputs[:_SAMPLE, places], columns=places).rank().corr().abs()
        #: Where the second says little that the first does not: a year of birth beside an age, or a drug's class.
        self.related = {(one, two) for one in places for two in places if ranks.at[one, two] > 0.8}
        for one, two in itertools.permutations(places, 2):
            if self.chance[one] * self.count > _MOST_ROWS_OF_A_PATIENT / 4:
                own, both = self.codes[one][:_SAMPLE], (self.codes[one] * self.count + self.codes[two])[:_SAMPLE]
                self.related |= {(one, two)} if _pairs(both) > 0.99 * _pairs(own) else set()

    def unrelated(self, places: Sequence[int]) -> list[int]:
        finest = sorted(places, key=self.chance.__getitem__)
        return [own for at, own in enumerate(finest) if all((other, own) not in self.related for other in finest[:at])]

    def keys(self, places: Sequence[int]) -> np.ndarray:
        """Of the rows that have them all, since a test that was not done leaves several columns blank at once."""
        keys, complete = np.zeros(self.count, np.int64), np.ones(self.count, bool)
        for place in places:
            keys, complete = keys * (self.count + 1) + self.codes[place], complete & (self.codes[place] >= 0)
        return np.asarray(keys[complete])

    def pairs(self, places: Sequence[int]) -> tuple[float, float]:
        """Those beyond chance, and those by chance."""
        keys = self.keys(places)
        chance = float(np.prod([self.chance[place] for place in self.unrelated(places)]))
        expected = len(keys) * (len(keys) - 1) / 2 * chance
        return _pairs(keys, _MOST_ROWS_OF_A_PATIENT) - expected, expected


def _constant_within_patients(inputs: np.ndarray) -> list[int]:
    """Columns such as age, sex and height, in all of which the same few rows agree."""
    count, top = len(inputs), inputs[:_SAMPLE]
    chances = {place: _agreement(column) for place, column in enumerate(top.T)}
    neighbours = {place: float((top[1:, place] == top[:-1, place]).mean()) for place in chances}
    varied = (place for place in chances if 0 < chances[place] < 1)
    if len(searched := sorted(varied, key=lambda place: chances[place] - neighbours[place])[:_MOST_SEARCHED]) < 2:
        return []
    table = _Agreements(inputs, searched)
    fine = [place for place in searched if table.chance[place] < 0.1]
    adjacent = [place for place in searched if neighbours[place] - table.chance[place] > (1 - table.chance[place]) / 4]
    if len(table.unrelated(adjacent)) > 1 and any(_in_short_runs(top[:, place]) for place in {*adjacent} & {*fine}):
        return sorted(adjacent)
    seeds = [list(pair) for pair in itertools.combinations(fine, 2) if len(table.unrelated(pair)) == 2]
    scored = [(beyond / (expected + count) ** 0.5, seed) for seed in seeds for beyond, expected in [table.pairs(seed)]]
    for chosen in [seed for score, seed in sorted(scored, reverse=True)[:3] if score > 3]:
        for place in sorted(set(searched) - set(chosen), key=table.chance.__getitem__):
            beyond, expected = table.pairs(chosen)
            # The pairs that chance gives come in whole sets, so their number varies more than a Poisson count.
            least = beyond - min(3 * expected**0.5 + expected / 10, beyond / 4)
            if table.pairs([*chosen, place])[0] >= max(0.9, (1 + table.chance[place]) / 2) * least:
                chosen = [*chosen, place]
        beyond, expected = table.pairs(chosen)
        sets = (np.unique(table.keys(chosen), return_counts=True)[1] > 1).sum()
        if beyond > max(2 * _DEPENDENCE * expected, count / 8, 10) and sets >= max(8, count / _MOST_ROWS_OF_A_PATIENT):
            return sorted(chosen)
    return []


def _in_short_runs(column: np.ndarray) -> bool:
    """As a patient's age is over their rows, and not as in a file that is sorted by it."""
    steps = np.diff(column[~np.isnan(column)])
    changes = steps[steps != 0]
    enough = len(changes) >= max(12, len(steps) / _MOST_ROWS_OF_A_PATIENT) and len(changes) < 0.75 * len(steps)
    return bool(enough and 0.3 < (changes > 0).mean() < 0.7)


def _share_with_a_twin(numbers: np.ndarray) -> float:
    """Of the rows, those whose nearest neighbour is much nearer than their tenth."""
    fine = [place for place, column in enumerate(numbers[:200].T) if _agreement(column) < 0.1][:20]
    if len(fine) < 4:
        return 0.0
    numbers = numbers[:, fine]
    low, middle, high = np.nanquantile(numbers[:_SAMPLE], [0.1, 0.5, 0.9], axis=0)
    points = np.nan_to_num((numbers - middle) / np.maximum(high - low, 1e-12)).clip(-1.5, 1.5).astype(np.float32)
    variances = np.linalg.eigvalsh(np.cov(points[:_SAMPLE].T))
    if variances.sum() ** 2 < 3 * np.square(variances).sum():  # in few dimensions, chance gives close neighbours
        return 0.0
    tried, squares = points[:: len(points) // 100 + 1], np.square(points).sum(1)
    distances = np.square(tried).sum(1)[:, None] + squares - 2 * tried @ points.T
    nearest = np.sort(np.partition(distances, 10, axis=1)[:, :11], axis=1)
    return float((nearest[:, 1] < 0.25**2 * nearest[:, 10]).mean())


def copied_images(site: Site, pool: Pool, rows: np.ndarray) -> Iterator[Question]:
    units = unit_of(len(pool), pool.patients)
    kept_apart = units if pool.splits is None else pool.splits
    digests = b"".join(hashlib.sha256(image.data).digest()[:8] for image in _images(pool, rows))
    exact = _sets(rows, np.frombuffer(digests, np.uint64))
    disputed = [own for own in exact if pool.targets.ndim == 1 and np.ptp(pool.targets[own])]
    for key, sets, seen, sign in (
        ("duplicates", [own for own in exact if np.ptp(kept_apart[own])], "have a duplicate", " = "),
        ("disputed labels", disputed, "have a duplicate with another label", " = "),
        (
            "near copies",
            [own for own in _near_copies(pool, rows) if np.ptp(kept_apart[own])],
            "were saved twice",
            " ≈ ",
        ),
    ):
        if sets:
            shown = "; ".join(sign.join(_name(pool, row) for row in own[:3]) for own in sets[:_SHOWN])
            spare = [glob.escape(_name(pool, row)) for own in sets for row in own[sets is not disputed :]]
            can_ignore = site.data and site.data.suffix.lower() != ".npz" and len(spare) <= len(rows) / 4
            text = f"{len(sets)} image(s) {seen}: {shown}." + f" {_FLATTERS}" * (sets is not disputed)
            guess = {"ignore": spare} if can_ignore else {}
            yield Question(key, f"{text} {'Should the copies be left out?' if guess else 'Remove the copies.'}", guess)


def _images(pool: Pool, rows: np.ndarray) -> Iterator[np.ndarray]:
    return (image for chunk in in_chunks(pool.inputs, rows) for image in chunk)


def _near_copies(pool: Pool, rows: np.ndarray) -> Iterator[np.ndarray]:
    """A copy that was saved again. Thumbnails find each image's one candidate without trying every pair."""
    from scipy.spatial import KDTree

    height, width = (np.unique(np.arange(_GRID) * side // _GRID) for side in pool.inputs.shape[1:3])
    sums = (np.add.reduceat(image, height, 0, np.int32).sum(2) for image in _images(pool, rows))
    thumbnails = np.array([np.add.reduceat(strips, width, 1).ravel() for strips in sums])
    known, first = np.unique(thumbnails, axis=0, return_index=True)
    nearest = KDTree(known).query(known, k=2, distance_upper_bound=4 * pool.inputs[0].size / _GRID**2)[1][:, 1]
    found = nearest < len(known)
    for pair in np.unique(np.sort(np.column_stack([rows[first[found]], rows[first[nearest[found]]]])), axis=0):
        image = pool.inputs[pair[0]].astype(np.float32)
        if 0 < np.sqrt(np.square(image - pool.inputs[pair[1]]).mean()) < _ALIKE * image.std((0, 1)).mean():
            yield pair
