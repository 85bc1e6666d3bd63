"""Keys that have gone are refused with their upgrade step, and stored runs keep them and their digests."""

import json
import zipfile

import pytest
from support import ROOT

from fedekd_app.config.defaults import merge, migrated
from fedekd_app.config.identity import flatten
from fedekd_app.config.loading import expand, load_settings, validate, written
from fedekd_app.config.retired import RETIRED
from fedekd_app.config.settings import Settings
from fedekd_app.errors import SettingsError
from fedekd_app.methods.registry import method_for
from fedekd_app.reporting.earlier_run import settings_to_run
from fedekd_app.site.governance.consent import hash_of


def stored(version):
    with zipfile.ZipFile(ROOT / f"tests/stored/version-{version}.zip") as archive:
        return json.loads(archive.read("interrupted/settings.json"))["config"]


@pytest.mark.parametrize("key", RETIRED)
def test_a_retired_key_is_refused_with_a_step_that_the_changelog_gives(key):
    with pytest.raises(SettingsError) as refusal:
        load_settings(None, expand({key.replace("-", "_"): 1}))
    assert str(refusal.value).startswith(key) and RETIRED[key] in str(refusal.value)
    assert f"`{key}`" in (ROOT / "CHANGELOG.md").read_text()


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("then", "step", "personalized"),
    [
        ({"plus.blend": False}, {"personalize.blend": False}, {"blend": False}),
        ({"method": "fedavg-ft", "baseline.ft-epochs": 2}, {}, {"fine_tune_epochs": 2, "fine_tune_lr": 1e-3}),
    ],
)
def test_a_stored_run_resumes_with_a_retired_keys_value(version, then, step, personalized):
    begun = migrated(merge(stored(version), expand(then)))
    file = expand({key: value for key, value in flatten(begun) if key not in RETIRED})
    resumed = settings_to_run(written(None, merge(file, expand(step))), begun)
    assert method_for(resumed).personalization().model_dump(by_alias=False).items() >= personalized.items()
    assert hash_of(resumed) == hash_of(validate(Settings, begun))


def test_a_stored_plan_has_the_hash_that_its_release_gave_it():
    assert hash_of(validate(Settings, migrated(stored(2)))) == "69b8b1355dd80e0ff0871a9bda0b8dcb"


def test_a_plan_holds_its_own_baselines_keys_and_any_that_were_changed():
    given = {"method": "fedprox", "baseline.dyn-alpha": 1, "baseline.fml-proxy": 0.5}
    assert load_settings(None, expand(given)).baseline == {"lr": None, "mu": 0.01, "dyn-alpha": 1}


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"baseline.muu": 1}, "baseline.muu: no such setting; did you mean 'mu'"),
        ({"baseline.mu": -1}, "baseline.mu: should be greater than or equal to 0, not -1"),
        ({"baseline.lr": True}, "baseline.lr: expected a number"),
        ({"baseline": 1}, "baseline: this is a table of settings"),
    ],
)
def test_a_baselines_key_is_checked_under_any_method(given, cause):
    with pytest.raises(SettingsError, match=f"^{cause}"):
        load_settings(None, expand(given))
