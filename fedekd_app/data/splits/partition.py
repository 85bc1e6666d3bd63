"""Sharing samples out among sites, and dividing a site's share into splits. A patient is never divided."""

import numpy as np

from fedekd_app.errors import DataError

_DRAWS = 200
_TARGET_BINS = 5
_SHARE_TOLERANCE = 0.05
_CLUSTERS = 10
_CLUSTERING_SAMPLE = 5000
_NEGLIGIBLE = 1e-8


def unit_of(count: int, patients: np.ndarray | None) -> np.ndarray:
    """Number the things that must stay whole: patients, or else samples."""
    return np.arange(count) if patients is None else np.unique(patients, return_inverse=True)[1]


def label_strata(targets: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Classes and grades as they are, and continuous targets by the quantiles of `reference`.

    Under multi-label, a sample goes by the rarest label that it has.
    """
    if targets.ndim == 2:
        rarity = np.where(targets == 1, (reference == 1).sum(0), np.inf)
        return np.asarray(np.where((targets == 1).any(1), rarity.argmin(1), targets.shape[1]))
    if np.issubdtype(targets.dtype, np.integer):
        return targets
    grades = np.unique(reference)
    edges = (
        grades[1:]
        if len(grades) <= 2 * _TARGET_BINS
        else np.quantile(reference, np.linspace(0, 1, _TARGET_BINS + 1)[1:-1])
    )
    return np.searchsorted(edges, targets, side="right")


def cluster_strata(arrays: list[np.ndarray], seed: int) -> list[np.ndarray]:
    """k-means clusters of the inputs, fitted on the first array, for covariate shift."""
    from sklearn.cluster import KMeans
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler
    from threadpoolctl import threadpool_limits

    def flat(part: np.ndarray) -> np.ndarray:
        return np.asarray(part, dtype=np.float32).reshape(len(part), -1)

    sample = flat(arrays[0][:: max(1, len(arrays[0]) // _CLUSTERING_SAMPLE)])
    clusters = KMeans(min(_CLUSTERS, len(sample)), n_init=1, random_state=seed % 2**32)
    model = make_pipeline(StandardScaler(with_std=arrays[0].ndim == 2), clusters)
    # Every site must find the same clusters, and sums over several threads are not reproducible.
    with threadpool_limits(1):
        model.fit(sample)
        step = _CLUSTERING_SAMPLE
        return [
            np.concatenate([model.predict(flat(a[at : at + step])) for at in range(0, len(a), step)]) for a in arrays
        ]


def style_scores(vectors: list[np.ndarray], labels: np.ndarray) -> list[np.ndarray]:
    """Each sample's place on the direction in which the first array varies most, of those that say least of its labels.

    That is the first principal component once the differences between the labels' means are projected out.
    """
    from threadpoolctl import threadpool_limits

    step = max(1, len(labels) // _CLUSTERING_SAMPLE)
    sample, labels = vectors[0][::step].astype(np.float64), labels[::step]
    sample -= sample.mean(0)
    means = np.array([sample[labels == label].mean(0) for label in np.unique(labels)])
    with threadpool_limits(1):
        rest = sample - sample @ np.linalg.pinv(means, _NEGLIGIBLE) @ means
        if rest.var(0).sum() <= _NEGLIGIBLE * sample.var(0).sum():
            raise DataError('data.partition: these inputs vary only as their labels do, so "inputs" cannot shift them')
        direction = np.linalg.eigh(rest.T @ rest).eigenvectors[:, -1]
        direction *= np.sign(direction[np.abs(direction).argmax()]) / (rest @ direction).std()
        return [np.einsum("ij,j->i", part, direction) for part in vectors]


def require_enough(units: int, sites: int, minimum: int) -> None:
    if units < sites * minimum:
        raise DataError(
            f"{units} samples (or patients) cannot give {sites} sites {minimum} each: "
            "lower data.sites or data.min-samples, or raise data.samples"
        )


def assign_by_rank(scores: np.ndarray, labels: np.ndarray, sites: int) -> np.ndarray:
    """Cut each label's units into equal parts by their scores, so that every site has the same label mix."""
    owner, dealt = np.empty(len(scores), dtype=np.int64), 0
    for label in np.unique(labels):
        units = np.flatnonzero(labels == label)
        owner[units[np.argsort(scores[units], kind="stable")]] = np.sort((dealt + np.arange(len(units))) % sites)
        dealt += len(units)
    return owner


def assign_sites(
    strata: np.ndarray, sites: int, alpha: float | None, minimum: int, rng: np.random.Generator
) -> tuple[np.ndarray, int]:
    """Give each unit a site: each stratum in Dirichlet(α) shares, or all evenly when α is None.

    If a bounded number of draws leaves some site short of `minimum`, units are moved to it from the
    largest. Returns each unit's site and the number moved.
    """
    require_enough(len(strata), sites, minimum)
    if alpha is None:
        return rng.permutation(len(strata)) % sites, 0
    members = [rng.permutation(np.flatnonzero(strata == stratum)) for stratum in np.unique(strata)]
    for _ in range(_DRAWS):
        counts = np.array([rng.multinomial(len(units), rng.dirichlet([alpha] * sites)) for units in members])
        if counts.sum(0).min() >= minimum:
            break
    moved = int(np.maximum(minimum - counts.sum(0), 0).sum())
    sizes = counts.sum(0)
    for _ in range(moved):
        poor, rich = sizes.argmin(), sizes.argmax()
        counts[counts[:, rich].argmax(), [rich, poor]] += [-1, 1]
        sizes[[rich, poor]] += [-1, 1]
    owner = np.empty(len(strata), dtype=np.int64)
    for units, shares in zip(members, counts, strict=True):
        owner[units] = np.repeat(np.arange(sites), shares)
    return owner, moved


def assign_splits(
    strata: np.ndarray, patients: np.ndarray | None, pattern: list[int], rng: np.random.Generator
) -> np.ndarray:
    """Give each sample a split by repeating `pattern` along the units, shuffled within each stratum.

    Where patients' sizes are too uneven for that to give the pattern's shares of the samples, they are packed instead.
    """
    _, first, unit, sizes = np.unique(unit_of(len(strata), patients), True, True, True)
    order = rng.permutation(len(first))
    order = order[np.argsort(strata[first][order], kind="stable")]
    splits = np.empty(len(first), dtype=np.int64)
    splits[order] = np.resize(pattern, len(first))
    shares = np.bincount(pattern) / len(pattern)

    def error(chosen: np.ndarray) -> float:
        return float(np.abs(np.bincount(chosen, sizes, len(shares)) / sizes.sum() - shares).max())

    if len(first) and np.ptp(sizes) and error(splits) > _SHARE_TOLERANCE:
        packed = _packed(strata[first], sizes, order, shares)
        if error(packed) < error(splits) and set(packed) >= set(splits):
            splits = packed
    return splits[unit]


def _packed(strata: np.ndarray, sizes: np.ndarray, order: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Largest first, each unit goes to the split that has the most room left, in its stratum and in all."""
    strata = np.unique(strata, return_inverse=True)[1]
    room = np.outer(np.bincount(strata, sizes), shares)
    splits = np.empty(len(sizes), dtype=np.int64)
    for unit in order[np.argsort(-sizes[order], kind="stable")]:
        splits[unit] = np.where(shares > 0, room[strata[unit]] + room.sum(0), -np.inf).argmax()
        room[strata[unit], splits[unit]] -= sizes[unit]
    return splits


def divided_patients(patients: np.ndarray | None, splits: np.ndarray) -> list[str]:
    first: dict[str, int] = {}
    pairs = () if patients is None else zip(patients, splits, strict=True)
    return sorted({str(patient) for patient, split in pairs if first.setdefault(patient, split) != split})
