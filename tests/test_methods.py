import math
import re

import pytest
import torch
from support import ROOT, result_in, run, scores, tiny, weights_in

from fedekd_app.config.catalogue import ENERGIES, METHODS
from fedekd_app.config.identity import flatten
from fedekd_app.config.loading import expand, load_settings
from fedekd_app.config.retired import RETIRED
from fedekd_app.errors import SettingsError
from fedekd_app.methods.registry import ignored_settings
from fedekd_app.storage import tensorfile

pytestmark = pytest.mark.usefixtures("no_pages")
REGRESSION = {"data.name": "diabetes", "data.partition": "iid", "train.lr": 0.003, "rounds": 4}
EVERY_METHOD = [
    (name, data) for name in METHODS for data in ("digits", "diabetes") if (name, data) != ("fedproto", "diabetes")
]


def private_and_twin(out, site="site-0"):
    """As they stood after the last round."""
    state, _ = tensorfile.load(out / "sites" / site / "state" / "round-2.safetensors")
    return [tensorfile.checksum(tensorfile.group(state, role)) for role in ("joined/private", "twin/private")]


def test_feddyns_server_state_is_the_mean_drift_even_when_sites_miss_rounds(tmp_path):
    run(tmp_path, tiny({"method": "feddyn", "rounds": 3, "federation.fraction": 0.7}))
    server, note = tensorfile.load(tmp_path / "checkpoints" / "round-3.safetensors")
    states = [
        tmp_path / "sites" / name / "state" / f"round-{last}.safetensors"
        for name, last in note["progress"]["accepted"].items()
    ]
    drift = sum(tensorfile.load(path)[0]["joined/tensors/1.weight"] for path in states)
    assert drift.abs().max() > 1e-3
    torch.testing.assert_close(server["memory/1.weight"], drift / 3)


@pytest.mark.parametrize(
    ("method", "data"),
    [pytest.param(*case, marks=pytest.mark.slow if "diabetes" in case else ()) for case in EVERY_METHOD],
)
def test_every_method_learns_and_meets_the_same_twin(method, data, tmp_path, twins, untrained_rmse):
    task = REGRESSION | ({"plus.consensus": False} if method == "fedekd-plus" else {}) if data == "diabetes" else {}
    result = run(
        tmp_path, tiny({"method": method, "train.lr": 0.01, "train.epochs": 2} | task), twins=tmp_path / "twins"
    )
    assert scores(result, "twin_score") == twins[bool(task)]
    score = result["summary"]["mean_score"]
    assert score < 0.95 * untrained_rmse if task else score > 0.4


@pytest.fixture(scope="module")
def untrained_rmse(tmp_path_factory):
    settings = tiny(REGRESSION | {"method": "local", "train.lr": 1e-9, "rounds": 1})
    return run(tmp_path_factory.mktemp("untrained"), settings)["summary"]["mean_score"]


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    def local(task):
        out = tmp_path_factory.mktemp("local")
        return scores(
            run(out, tiny({"method": "local", "train.lr": 0.01, "train.epochs": 2} | task), twins=out / "twins")
        )

    return [local({}), local(REGRESSION)]


@pytest.mark.parametrize(
    "changes",
    [{"gate.lambda-kd": 0}, {"gate.lambda-kd": 0, "model.private": "cnn", "runtime.precision": "auto"},
     {"gate.constant": 0}, {"method": "fml", "baseline.fml-private": 1},
     {"method": "fedproto", "baseline.proto-lambda": 0}, {"method": "fedkd", "baseline.kd-lambda": 0}],
)  # fmt: skip
def test_with_distillation_off_a_site_equals_its_twin(changes, tmp_path):
    result = run(tmp_path, tiny(changes))
    assert set(scores(result, "delta").values()) == {0}
    assert len(set(private_and_twin(tmp_path))) == 1


@pytest.mark.slow
def test_each_gate_setting_changes_the_private_model_and_never_the_twin(tmp_path):
    variants = [{"gate.energy": name} for name in ENERGIES]
    variants += [{"gate.constant": 1}, {"gate.beta": 3}, {"gate.temperature": 3}, {"data.unlabelled": 30}]
    states = []
    for index, changes in enumerate(variants):
        run(tmp_path / str(index), tiny(changes | {"data.sites": 1, "data.samples": 60}))
        states.append(private_and_twin(tmp_path / str(index)))
    assert len({private for private, _ in states}) == len(variants)
    assert len({twin for _, twin in states}) == 1


@pytest.mark.parametrize(
    ("changes", "equal"),
    [({"method": "fedprox", "baseline.mu": 0}, True), ({"method": "fedprox", "baseline.mu": 1}, False),
     ({"method": "fedavg-ft", "personalize.fine-tune-epochs": 0}, True), ({"method": "fedavg-ft"}, False)],
)  # fmt: skip
def test_fedavgs_relatives_reduce_to_it(changes, equal, tmp_path, fedavgs_weights):
    run(tmp_path, tiny(changes | {"twin": False}))
    assert (weights_in(tmp_path) == fedavgs_weights) == equal


@pytest.fixture(scope="module")
def fedavgs_weights(tmp_path_factory):
    run(out := tmp_path_factory.mktemp("fedavg"), tiny({"method": "fedavg", "twin": False}))
    return weights_in(out)


def test_a_method_that_needs_one_architecture_says_so(tmp_path):
    with pytest.raises(SettingsError, match="fedavg needs one architecture"):
        run(tmp_path, tiny({"method": "fedavg", "model.private": "mlp,cnn"}))


@pytest.mark.parametrize(
    ("changes", "named"),
    [({"method": "feddyn", "federation.aggregation": "median"}, "federation.aggregation"),
     ({"method": "fml", "plus.share": False, "proxy.batch-size": 4, "proxy.lr": 0.1}, "proxy.batch-size, plus.share"),
     ({"method": "fedavg", "baseline.mu": 1, "model.proxy": "mlp", "baseline.lr": 0.1}, "baseline.mu, model.proxy"),
     ({"options.depth": 2}, "options.depth"),
     ({"federation.aggregation": "median", "plus.share": False, "gate.beta": 2, "model.proxy": "mlp"}, None),
     *(({"method": name, "data.name": data}, None) for name, data in EVERY_METHOD)],
)  # fmt: skip
def test_a_setting_that_the_method_cannot_honour_is_named(changes, named):
    warning = ignored_settings(load_settings(None, expand(changes)))
    assert f"has no use for {named}, and" in warning if named else warning is None


def test_such_a_setting_is_a_warning_and_changes_nothing(tmp_path):
    settings = {"method": "feddyn", "rounds": 1, "twin": False}
    run(tmp_path / "plain", tiny(settings))
    said = []
    run(tmp_path / "median", tiny(settings | {"federation.aggregation": "median"}), say=said.append)
    assert weights_in(tmp_path / "plain") == weights_in(tmp_path / "median")
    assert said[0].shown().startswith("warning: feddyn has no use for proxy.epochs, federation.aggregation")


@pytest.mark.slow
def test_each_addition_is_a_setting_and_with_none_plus_is_fedekd(tmp_path):
    small = {"proxy.batch-size": 8, "data.alpha": 0.5, "data.samples": 150, "twin": False}
    plain = tiny(small)
    off = small | {"method": "fedekd-plus", "personalize.blend": False, "gate.trust": "published"}
    off |= {"model.proxy": plain.model.proxy}
    off |= {key: value for key, value in flatten(plain.plus.model_dump(), "plus.") if key not in RETIRED}
    off |= {f"proxy.{key}": value for key, value in plain.proxy.model_dump().items()}
    run(tmp_path / "plain", plain)
    run(tmp_path / "off", tiny(off))
    seen = [weights_in(tmp_path / "plain")]
    assert weights_in(tmp_path / "off") == seen[0]
    additions = {"prior": True, "label-weight": 0.5, "equal-steps": True, "drift": 0.5, "update-limit": 0.5}
    for key, value in (additions | {"share": False}).items():
        run(tmp_path / key, tiny(small | {f"plus.{key}": value}))
        assert weights_in(tmp_path / key) not in seen, key
        seen.append(weights_in(tmp_path / key))
    for site in run(tmp_path / "blend", tiny(small | {"personalize.blend": True}))["sites"].values():
        assert site["predictor"].keys() == {"private", "proxy"}
        assert math.isclose(sum(site["predictor"].values()), 1, abs_tol=1e-5)
        assert site["private_score"] in scores(result_in(tmp_path / "plain")).values()


def test_a_users_own_energy(tmp_path):
    (tmp_path / "mine.py").write_text("def calm(task, private, proxy):\n    return private.outputs.sum(1) * 0\n")
    run(tmp_path / "calm", tiny({"gate.energy": "mine:calm", "model.code-dir": str(tmp_path)}))
    run(tmp_path / "half", tiny({"gate.constant": 0.5}))
    assert weights_in(tmp_path / "calm") == weights_in(tmp_path / "half")


def test_the_manuals_own_method_runs_with_its_own_setting(tmp_path, fedavgs_weights):
    code = re.findall(r"```python\n(.*?)```", (ROOT / "docs/reference/methods.md").read_text(), re.DOTALL)[-1]
    (tmp_path / "mine.py").write_text(code)
    mine = {"method": "mine:Sparse", "model.code-dir": str(tmp_path), "twin": False}
    for name, changes in {"off": {"options.pull": 0}, "on": {}}.items():
        run(tmp_path / name, tiny(mine | changes))
    assert fedavgs_weights == weights_in(tmp_path / "off") != weights_in(tmp_path / "on")
    with pytest.raises(SettingsError, match=r"options\.pull: should be a valid number"):
        run(tmp_path / "bad", tiny(mine | {"options.pull": "hard"}))
