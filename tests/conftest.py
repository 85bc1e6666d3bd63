import gc
import os

import pytest
import torch
from hypothesis import settings

from fedekd_app.deploy.processes import QUIET

os.environ.update(QUIET)
torch.set_num_threads(1)
gc.set_threshold(100_000, 20, 20)  # passes over torch's many objects would take a tenth of the time
settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True, scope="session")
def own_cache(tmp_path_factory):
    os.environ["FEDEKD_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="module")
def no_pages():
    """Drawing each site's page takes longer than a tiny run's training."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fedekd_app.reporting.pages.site_report.write_site_report", lambda home: None)
        patch.setattr("fedekd_app.evaluation.clinical._curves", lambda test, index: {})
        yield


@pytest.fixture(scope="module")
def few_trees():
    """On a made-up table with no noise, boosting goes on to its limit, which takes most of a run."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fedekd_app.personalize.boosting._MOST_TREES", 5)
        yield
