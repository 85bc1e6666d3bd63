"""A default is a value: it is the right one, and writing it down changes nothing."""

import pytest
from support import run, table_experiment

from fedekd_app.config.catalogue import FINE_TUNE_LR, METHODS
from fedekd_app.config.identity import flatten
from fedekd_app.config.loading import expand, load_settings, written
from fedekd_app.config.retired import RETIRED
from fedekd_app.config.study import load_study
from fedekd_app.methods.registry import as_rehearsed, baseline_settings, method_for
from fedekd_app.reporting.earlier_run import settings_to_run
from fedekd_app.site.governance.consent import hash_of

pytestmark = pytest.mark.usefixtures("no_pages", "few_trees")
SITES = {"sites.a.data": "a", "sites.b.data": "b", "sites.c.data": "c"}
TABLE = {"task.target": "y", "task.numeric": ["a"], "task.classes": ["no", "yes"], **SITES}
IMAGES = {"task.image": [1, 8, 8], "task.classes": ["left", "right"], **SITES}
EXPERIMENTS = {
    "nothing": {},
    "table": TABLE,
    "images": IMAGES,
    "encoder": IMAGES | {"model.encoder": "timm/resnet18"},
    "regression": {"data.name": "diabetes"},
    "noised": TABLE | {"privacy.epsilon": 8},
    "fine-tuned": TABLE | {"method": "fedavg-ft"},
}


def defaults_of(settings):
    """With the keys that the method decides."""
    decided = {"blend": False, "linear": False, "fine-tune-epochs": 0, "fine-tune-lr": FINE_TUNE_LR, "fall-back": False}
    decided |= method_for(settings).personalization().model_dump(exclude_none=True)
    decided["boosting"] = settings.personalize.boosting
    dumped = settings.model_dump(mode="json", exclude_none=True) | {"personalize": decided}
    dumped["baseline"] = baseline_settings("any:Method", {"lr": settings.train.lr})
    return {key: value for key, value in flatten(dumped) if key not in RETIRED}


@pytest.mark.parametrize("given", EXPERIMENTS.values(), ids=EXPERIMENTS)
def test_writing_any_default_down_gives_the_same_plan(given):
    settings = load_settings(None, expand(given))
    for key, value in defaults_of(settings).items():
        assert load_settings(None, expand(given | {key: value})).identity() == settings.identity(), key


@pytest.mark.parametrize("method", METHODS)
def test_writing_every_default_down_gives_the_same_method(method):
    settings = load_settings(None, expand(given := TABLE | {"method": method}))
    spelt = load_settings(None, expand(given | defaults_of(settings)))
    assert hash_of(spelt) == hash_of(settings) and type(method_for(spelt)) is type(method_for(settings))


def test_writing_every_default_down_gives_the_same_result(tmp_path):
    settings = load_settings(file := table_experiment(tmp_path, head="rounds = 2\ntwin = false"))
    spelt = load_settings(file, expand(defaults_of(settings)))
    assert run(tmp_path / "spelt", spelt)["summary"] == run(tmp_path / "plain", settings)["summary"]


def test_the_default_method_is_the_best_and_the_papers_presets_name_theirs(tmp_path):
    assert load_settings().method == "fedekd-plus" and load_settings(None, expand(TABLE)).plus.consensus
    assert {load_settings(name).method for name in ("cifar-10", "octmnist", "retinamnist")} == {"fedekd"}
    for study in ("ablations", "gate"):
        assert {cell.settings.method for cell in load_study(study, {}, tmp_path).cells} == {"local", "fedekd"}


@pytest.mark.parametrize(
    ("given", "flip"), [(IMAGES, False), ({"data.name": "organamnist"}, False), ({"data.name": "cifar-10"}, True)]
)
def test_images_are_mirrored_only_where_left_and_right_are_known_not_to_matter(given, flip):
    settings = load_settings(None, expand(given))
    assert settings.train.flip == settings.proxy.flip == flip


@pytest.mark.parametrize(
    ("given", "secure"),
    [
        (TABLE, True),
        (TABLE | {"privacy.secure-sum": False}, False),
        (TABLE | {"federation.min-sites": 2}, False),
        (TABLE | {"method": "pooled"}, False),
        ({}, False),
    ],
)
def test_a_simulation_rehearses_the_secure_sum_where_sites_have_their_own_files(given, secure):
    assert as_rehearsed(load_settings(None, expand(given))).privacy.secure_sum is secure


def test_a_run_resumes_with_the_defaults_that_it_began_with():
    then = {"method": "fedekd", "train.flip": True, "proxy.flip": True, "privacy.secure-sum": False}
    begun = load_settings(None, expand(TABLE | then))
    assert settings_to_run(written(None, expand(TABLE)), begun.model_dump(mode="json")) == begun
