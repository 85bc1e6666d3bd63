"""A patient keeps their split from one run to the next."""

import numpy as np
import pytest

from fedekd_app.config.loading import load_settings
from fedekd_app.data.pool import SPLITS, Pool
from fedekd_app.data.splits.persistent import with_kept_splits
from fedekd_app.data.splits.register import Register, keys_of
from fedekd_app.data.splits.splitters import splitter
from fedekd_app.errors import EarlierError
from fedekd_app.tasks.classification import Classification

TASK, SCALING = Classification(classes=("a", "b"), target="y", numeric=("x",)), {"x": (0.0, 1.0)}


def pool_of(values, patients=None, splits=None):
    inputs = np.array(values, float)[:, None]
    return Pool(inputs, np.zeros(len(inputs), int), None, patients and np.array(patients, object), splits)


def register_of(pool):
    """Rows 0 to 5 were trained on, 6 and 7 validated on, and 8 and 9 tested."""
    rows = dict(zip(SPLITS, np.split(np.arange(10), [6, 8]), strict=True))
    return Register.of({name: keys_of(TASK, SCALING, pool, own) for name, own in rows.items()})


def kept(register, pool):
    selections = {name: (pool, np.arange(len(pool))[at::3], None) for at, name in enumerate(SPLITS)}
    found, there = with_kept_splits(selections, TASK, SCALING, register, splitter(load_settings(), "s", "splits"))
    now = Register.of({name: keys_of(TASK, SCALING, pool, found[name][1]) for name in SPLITS})
    return {name: set(pool.inputs[found[name][1], 0]) for name in SPLITS}, register.followed_by(now, there)


def test_rows_keep_their_split_in_any_order_and_new_ones_are_split():
    splits, _ = kept(register_of(pool_of(range(10))), pool_of(range(29, -1, -1)))
    assert [sorted(own & set(range(10))) for own in splits.values()] == [[0, 1, 2, 3, 4, 5], [6, 7], [8, 9]]
    assert list(map(len, splits.values())) == [18, 6, 6]


def test_a_patient_keeps_their_split_through_new_visits_corrections_and_absence():
    register = register_of(pool_of(range(10), list("abcdefghij")))
    splits, register = kept(register, pool_of([1.5, *range(2, 10), 20, 21], list("bcdefghijcj")))
    assert {1.5, 20} <= splits["train"] and splits["test"] == {8, 9, 21}
    back, _ = kept(register, pool_of([*range(2, 10), *range(30, 40)], [*"cdefghij", *"a" * 10]))
    assert back["test"] == {8, 9} and set(range(30, 40)) <= back["train"]
    only_new_visits, _ = kept(register, pool_of(range(50, 60), list("jihgfedcba")))
    assert only_new_visits["test"] == {50, 51} and only_new_visits["validation"] == {52, 53}


def test_renumbered_patients_are_never_tested_after_training():
    splits, _ = kept(register_of(pool_of(range(10), list("abcdefghij"))), pool_of(range(10), list("iabcdefgzj")))
    assert splits["test"] == {8, 9}


def test_an_edited_row_with_no_id_keeps_every_new_one_out_of_the_test_once(caplog):
    splits, register = kept(register_of(pool_of(range(10))), pool_of([0.5, *range(1, 30)]))
    assert splits["test"] == {8, 9} and "1 sample(s) that the earlier model learned from have changed" in caplog.text
    assert len(kept(register, pool_of([0.5, *range(1, 40)]))[0]["test"]) == 4


def test_with_the_patient_ids_gone_no_new_sample_is_tested(caplog):
    splits, _ = kept(register_of(pool_of(range(10), list("abcdefghij"))), pool_of(range(30)))
    assert splits["test"] == {8, 9} and "these have no patient id" in caplog.text


def test_a_second_copy_of_a_row_joins_the_first_unless_equal_rows_are_usual():
    assert kept(register_of(pool_of(range(10))), pool_of([*range(10), *range(6)]))[0]["test"] == {8, 9}
    usual = [0, 0, 0, 1, 1, 1, 6, 7, 8, 9]
    assert kept(register_of(pool_of(usual)), pool_of([*usual, *[0] * 10]))[0]["test"] == {0, 8, 9}


@pytest.mark.parametrize(
    "pool, cause",
    [
        (pool_of(range(50, 70)), "only 0 of the earlier run's 10 samples"),
        (pool_of(range(8)), "no sample is left for test"),
        (pool_of(range(10), splits=np.array([2, 0, 0, 0, 0, 0, 1, 1, 2, 2])), "own splits move 1 sample"),
    ],
)
def test_data_that_no_longer_fits_is_refused(pool, cause):
    with pytest.raises(EarlierError, match=cause):
        kept(register_of(pool_of(range(10))), pool)
