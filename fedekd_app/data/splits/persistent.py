"""Next month's splits: a patient keeps theirs for good, and only new patients are split."""

import logging

import numpy as np

from fedekd_app.data.pool import SPLITS, TEST, TRAIN, Selection
from fedekd_app.data.scaling import Scaling
from fedekd_app.data.splits.partition import unit_of
from fedekd_app.data.splits.register import NEW, Register, keys_of
from fedekd_app.data.splits.splitters import SIXTY_TWENTY_TWENTY, Splitter
from fedekd_app.errors import EarlierError
from fedekd_app.tasks.task import Task

log = logging.getLogger("fedekd.site")


def with_kept_splits(
    selections: dict[str, Selection],
    task: Task,
    scaling: Scaling,
    register: Register,
    assign: Splitter | None,
    *,
    noised: bool = False,
) -> tuple[dict[str, Selection], np.ndarray]:
    """Also returns which of the register's entries are still there.

    With no `assign`, a new patient stays where `selections` has them, and so is tested in one of several folds.
    Whom the register knows depends on other patients. So if the sum is `noised`, `selections` alone says who is in it.
    """
    names = {split: name for split, name in enumerate(SPLITS) if name in selections}
    pool, rows = selections["train"][0], np.concatenate([selections[name][1] for name in names.values()])
    fresh = np.repeat(list(names), [len(selections[name][1]) for name in names.values()])[rows.argsort()]
    rows = np.sort(rows)
    keys = keys_of(task, scaling, pool, rows)
    matched, found = register.match(keys, images=bool(task.image))
    lost, before = register.untraceable(found, keys), (~register.gone).sum()
    if not noised and ((matched == NEW).all() or 2 * lost > before):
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
    if assign and pool.splits is not None:
        declared = pool.splits[rows]
        # A split that the source lacks is taken from its training samples.
        if moved := int((~new & (declared != splits) & ((declared != TRAIN) | np.isin(splits, declared))).sum()):
            raise EarlierError(f"the data's own splits move {moved:,} sample(s) out of their split in the earlier run")
    splits[new] = (
        assign(pool, rows[new], SIXTY_TWENTY_TWENTY) if assign and pool.splits is None and new.any() else fresh[new]
    )
    if lost and new.any():
        splits[new & (splits == TEST)] = TRAIN
        log.warning(
            "%d sample(s) that the earlier model learned from have changed or gone, with no patient id to trace them "
            "by. Any of the %d new ones could be one of them, so none of those is tested on", lost, new.sum(),
        )  # fmt: skip
    elif new.any() and register.keys[~register.gone, Register.PATIENT].any() and not keys[:, Register.PATIENT].any():
        splits[new & (splits == TEST)] = TRAIN
        log.warning(
            "the earlier run knew each sample's patient, and these have no patient id. Any of the %d new samples could "
            "be a known patient's, so none of those is tested on", new.sum(),
        )  # fmt: skip
    weights = {}
    if noised:
        _, training, given = selections["train"]
        summed = (fresh != TEST) & ~np.isin(rows, [] if given is None else training[given == 0])
        splits[summed == (splits == TEST)] = TRAIN  # no test row is in the sum, and every validation row is
        weights[TRAIN] = summed[splits == TRAIN].astype(float)
        if barred := int(((fresh == TEST) & ~new & (splits != TEST)).sum()):
            log.warning(
                "%d test sample(s) may have been learned from in an earlier run, so they are not tested", barred
            )
    if lacking := [name for split, name in names.items() if split not in splits]:
        raise EarlierError(
            f"no sample is left for {' or '.join(lacking)}. A patient who was trained on is never tested on, and with "
            "folds the exported model is trained on all: add new patients, or keep the earlier run's folds"
        )
    kept = {name: (pool, rows[splits == split], weights.get(split)) for split, name in names.items()}
    return selections | kept, found
