import re
import tomllib

import pytest
from support import ROOT, cli, fedekd

from fedekd_app.config.catalogue import METHODS
from fedekd_app.config.deployment import DeployedSite
from fedekd_app.config.identity import flatten
from fedekd_app.config.loading import PRESETS, load_settings, parse_overrides
from fedekd_app.config.policy import Policy
from fedekd_app.config.retired import RETIRED
from fedekd_app.config.settings import Settings
from fedekd_app.config.study import load_study
from fedekd_app.errors import FedeKDError, SettingsError
from fedekd_app.methods.registry import baseline_keys


def setting(*assignments, source=None):
    return load_settings(source, parse_overrides(assignments))


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("gate.betta=1", "gate.betta: no such setting; did you mean 'beta'"),
        ("rounds=0", "rounds: should be greater than or equal to 1"),
        ("rounds=true", "rounds: expected a number"),
        ("train.lr=nan", "train.lr: should be a finite number"),
        ("data.name=fashionmnist", "data.name: 'fashionmnist' is unknown; did you mean 'fashion-mnist'"),
        ("method=FedAvg", "did you mean 'fedavg'"),
        ("model.private=cnn,nope", "model.private.1: 'nope' is not a zoo model"),
        ("task.metric=rmse", "metric 'rmse' is not one for classification"),
        ("train=3", "train: this is a table"),
        ("federation.min-sites", "write it as key=value"),
        ("stress.noise-proxy=nowhere", "no site 'nowhere'"),
        ("a.b.c.d.e.f.g.h.i=1", "nested that deeply"),
    ],
)
def test_a_wrong_setting_is_named(assignment, message):
    with pytest.raises(SettingsError, match=re.escape(message)):
        setting(assignment)


def test_the_command_gives_one_line_and_starts_nothing(tmp_path):
    done = fedekd("run", "--set", "gate.betta=1", check=False, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (1, "error: gate.betta: no such setting; did you mean 'beta'?\n")
    assert not list(tmp_path.iterdir())


def test_a_benchmarks_name_brings_its_task_and_models():
    retina, diabetes = setting("data.name=retinamnist"), setting("data.name=diabetes")
    assert (retina.task.kind, retina.task.image, retina.model.private) == ("regression", (3, 28, 28), ("cnn",))
    assert (diabetes.model.private, diabetes.model.proxy) == (("mlp",), "linear")


def test_a_comma_list_is_dealt_out_to_the_sites():
    settings = setting("model.private=cnn, mlp", "data.sites=3")
    assert list(map(settings.private_model, settings.site_names)) == ["cnn", "mlp", "cnn"]


def test_paths_are_relative_to_their_file(tmp_path):
    (tmp_path / "a.toml").write_text('[task]\nclasses=["a","b"]\nimage=[1,8,8]\n[sites.north]\ndata="n/"', "utf-8-sig")
    assert load_settings(tmp_path / "a.toml").sites["north"].data == tmp_path / "n"


def test_an_empty_file_is_not_the_default_job(tmp_path):
    (tmp_path / "a.toml").touch()
    with pytest.raises(SettingsError, match="holds no settings"):
        load_settings(tmp_path / "a.toml")


def test_a_site_name_cannot_be_a_path():
    with pytest.raises(SettingsError, match="cannot name a site"):
        load_settings(None, {"data": {"name": "digits"}, "sites": {"../up": {}}})


@pytest.mark.parametrize("path", sorted(PRESETS.glob("*.toml")), ids=lambda path: path.stem)
def test_presets_load_and_survive_the_wire(path):
    settings = load_settings(path.stem)
    assert Settings.model_validate_json(settings.model_dump_json()) == settings


@pytest.mark.parametrize("path", sorted(PRESETS.glob("studies/*.toml")), ids=lambda path: path.stem)
def test_study_presets_load(path, tmp_path):
    cells = load_study(path.stem, {}, tmp_path).cells
    assert len({(cell.dataset, cell.alpha, cell.arm, cell.settings.seed) for cell in cells}) == len(cells) > 1


def scalar_keys():
    keys = {key for key, _ in flatten(setting().model_dump()) if not key.startswith(("task.", "sites."))}
    keys |= {f"baseline.{key}" for method in METHODS for key in baseline_keys(method)}
    return (keys | {"task.metric", "patience", "data.column"}) - RETIRED.keys()


def test_flowers_run_config_declares_every_scalar_key():
    declared = dict(flatten(tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["flwr"]["app"]["config"]))
    assert declared.keys() - {"config", "out", "resume", "rewind", "overwrite", "job"} == scalar_keys()


def test_the_manual_lists_every_key_of_a_site():
    manual = "".join((ROOT / "docs/reference" / page).read_text() for page in ("deployment.md", "data.md"))
    assert [name for name in DeployedSite.model_fields if f"`{name.replace('_', '-')}`" not in manual] == []
    rules = (ROOT / "docs/reference/privacy.md").read_text()
    assert [name for name in Policy.model_fields if f"`{name.replace('_', '-')}" not in rules] == []


def test_a_result_is_never_overwritten_unasked(tmp_path):
    (tmp_path / "result.json").write_text("precious")
    with pytest.raises(FedeKDError, match="not written by FedeKD"):
        cli("run", "--out", tmp_path)
    assert (tmp_path / "result.json").read_text() == "precious"


def test_a_study_narrows_to_the_named_data_sets(tmp_path):
    whole = load_study("quick", {}, tmp_path).cells
    narrow = load_study("quick", {}, tmp_path, only=["diabetes"]).cells
    assert narrow == tuple(cell for cell in whole if cell.dataset == "diabetes") != ()
    with pytest.raises(SettingsError, match=r"'diabetis' is not a data set of this study.*diabetes"):
        load_study("quick", {}, tmp_path, only=["diabetis"])
