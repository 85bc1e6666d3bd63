"""Users' own classes are judged by log loss, and a run that began under another default keeps it."""

import pytest
from support import table_experiment

from fedekd_app.config.defaults import migrated
from fedekd_app.config.loading import load_settings, written
from fedekd_app.reporting.earlier_run import settings_to_run


def test_own_classes_go_by_log_loss_and_a_benchmark_by_accuracy(tmp_path):
    assert load_settings(table_experiment(tmp_path)).task.metric == "log-loss"
    assert load_settings().task.metric == "accuracy"


@pytest.mark.parametrize("recorded", [True, False], ids=["release 0.2", "release 0.1"])
def test_a_resume_keeps_accuracy(recorded, tmp_path):
    file = table_experiment(tmp_path)
    stored = load_settings(file, {"task": {"metric": "accuracy"}}).model_dump(mode="json")
    if not recorded:
        del stored["task"]["metric"]
    assert settings_to_run(written(file, {}), migrated(stored)).task.metric == "accuracy"
