"""Folds never touch the rows that the data marks for testing."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from support import table, table_experiment

from fedekd_app.config.loading import load_settings
from fedekd_app.site.configured.configured_site import ConfiguredSite


def site_with(folder, marks, head=""):
    settings = load_settings(table_experiment(folder, ["north"], f"folds = 3\n{head}"))
    rows = pd.read_csv(table(folder / "north.csv", 90))
    rows.assign(split=np.resize(marks, 90)).to_csv(folder / "north.csv", index=False)
    return ConfiguredSite("north", "x", settings, settings.sites["north"], folder / "home", folder)


@pytest.mark.parametrize("head", ["", "privacy.epsilon = 1"])
@pytest.mark.parametrize("marks", [["train", "test", "val"], ["train", "test", "train"], ["train", "val", "train"]])
def test_folds_divide_all_rows_but_those_marked_test(marks, head, tmp_path, caplog):
    site = site_with(tmp_path, marks, head)
    site.read()
    free = [row for row in range(90) if marks[row % 3] != "test"]
    offset = min(int(id) for split in site.data.splits.values() for id in split.ids)

    def rows(splits):
        return sorted(int(id) - offset for split in splits for id in split.ids)

    assert len(site.folds) == 4 and all(rows(fit.splits.values()) == free for fit in site.folds)
    assert rows([site.splits["test"]]) == free
    assert ("30 sample(s) are marked for testing" in caplog.text) == ("test" in marks)


def test_folds_that_release_0_2_made_are_resumed_as_they_were(tmp_path):
    site = site_with(tmp_path, ["train"])
    site.read()
    (site.home / "state").mkdir(parents=True)
    for fit, path in zip(site.folds, site._snapshots(site.home), strict=True):
        replace(fit, reader_version=2).save(path)
    resumed = site_with(tmp_path, ["train", "test"])
    resumed.read()
    assert [fit.checksum for fit in resumed.folds] == [fit.checksum for fit in site.folds]
