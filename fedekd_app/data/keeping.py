"""Next month's splits: a patient keeps theirs for good, and only new patients are split."""

import logging

import numpy as np

from fedekd_app.config.sections import Task
from fedekd_app.data.partition import unit_of
from fedekd_app.data.pool import SPLITS, TEST, TRAIN, VALIDATION, Selection
from fedekd_app.data.register import NEW, Register, keys_of
from fedekd_app.data.scaling import Scaling
from fedekd_app.data.splitting import Splitter
from fedekd_app.errors import EarlierError

_PATTERN = [TRAIN, TEST, TRAIN, VALIDATION, TRAIN]
_UNTESTED = [TRAIN, VALIDATION, TRAIN, TRAIN]

log = logging.getLogger("fedekd.site")


def with_kept_splits(
    selections: dict[str, Selection], task: Task, scaling: Scaling, register: Register, assign: Splitter
) -> tuple[dict[str, Selection], np.ndarray]:
    """Also returns which of the register's entries are still there."""
    pool, rows = selections["train"][0], np.concatenate([selections[name][1] for name in SPLITS])
    fresh = np.repeat(range(len(SPLITS)), [len(selections[name][1]) for name in SPLITS])[rows.argsort()]
    rows = np.sort(rows)
    keys = keys_of(task, scaling, pool, rows)
    matched, found = register.match(keys, images=bool(task.image))
    lost, before = register.untraceable(found, keys), (~register.gone).sum()
    if (matched == NEW).all() or 2 * lost > before:
        raise EarlierError(
            f"only {found.sum():,} of the earlier run's {before:,} samples are among these {len(rows):,}, by "
            "patient or by content: give the earlier samples too, as they were, with the new ones added"
        )
    patients = unit_of(len(rows), None if pool.patients is None else pool.patients[rows])
    patients = np.unique(patients, return_inverse=True)[1]
    by_patient = np.full(patients.max() + 1, NEW)
    np.minimum.at(by_patient, patients, matched)
    splits = by_patient[patients]
    new = splits == NEW
    if pool.splits is not None:
        declared = pool.splits[rows]
        # A split that the source lacks is taken from its training samples.
        if moved := int((~new & (declared != splits) & ((declared != TRAIN) | np.isin(splits, declared))).sum()):
            raise EarlierError(f"the data's own splits move {moved:,} sample(s) out of their split in the earlier run")
    if new.any():
        splits[new] = (
            fresh[new] if pool.splits is not None else assign(pool, rows[new], _UNTESTED if lost else _PATTERN)
        )
    if lost and new.any():
        splits[new & (splits == TEST)] = TRAIN
        log.warning(
            "%d sample(s) that the earlier model learned from have changed or gone, with no patient id to trace them "
            "by. Any of the %d new ones could be one of them, so none of those is tested on", lost, new.sum(),
        )  # fmt: skip
    if lacking := [name for split, name in enumerate(SPLITS) if split not in splits]:
        raise EarlierError(
            f"no sample is left for {' or '.join(lacking)}. A patient who was trained on is never tested on, and a run "
            "with folds trains on all: add new patients"
        )
    log.info("%d sample(s) keep their patient's split, and %d are of new patients", (~new).sum(), new.sum())
    return selections | {name: (pool, rows[splits == split], None) for split, name in enumerate(SPLITS)}, found
