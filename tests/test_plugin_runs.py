"""What a plug-in run shares with `fedekd run`: early stopping, resuming, reports and privacy."""

import json

import pytest
import torch
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import ArrayRecord
from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping
from safetensors.torch import load_file
from support import cli, result_in, round_of, run, same, site_of, tiny
from test_plugin_apps import BY_LOSS, TwoInputs, linear, refusal, results, rows, sites
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler

from fedekd_app import FedeKD, FedeKDError
from fedekd_app.config.plan import Plan
from fedekd_app.privacy import peers, release
from fedekd_app.site.patience import stalled

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_pages")]
SECURE, NOISED = BY_LOSS | {"privacy.secure-sum": True}, BY_LOSS | {"privacy.epsilon": 8}


def with_test(patients):
    return {"train": patients, "test": range(16)}


def watched(grid, watch):
    answer = grid.handler
    grid.handler = lambda message, context: watch(message, context, answer(message, context))
    return grid


def deployed(grid, **config):
    grid.nodes = {node: {"partition-id": own["partition-id"]} | config for node, own in grid.nodes.items()}
    return grid


@pytest.mark.parametrize(
    ("metric", "scores", "stops"),
    [
        ("accuracy", [0.5, 0.5], False),
        ("accuracy", [0.5, 0.7, 0.6], False),
        ("accuracy", [0.5, 0.7, 0.6, 0.7], True),
        ("accuracy", [0.5, 0.7, 0.6, 0.8], False),
        ("log-loss", [0.5, 0.7, 0.8], True),
        ("log-loss", [0.8, 0.7, 0.5], False),
    ],
)
def test_the_rule_of_early_stopping(metric, scores, stops):
    assert stalled(Plan(patience=2, task={"metric": metric}), scores) == stops
    assert not stalled(Plan(), scores)


def misleading(_):
    """Validation labels are the wrong way round, so training only worsens their score."""
    return {"validation": DataLoader(rows(1, lambda x, y: (x, 1 - y)), 8)}


def test_a_run_stops_early_and_still_closes(tmp_path):
    evaluated, strategy = [], FedeKD(settings=BY_LOSS | {"patience": 2})
    grid = sites(tmp_path, own=misleading)
    result = strategy.start(grid, linear(), 9, evaluate_fn=lambda round, arrays: evaluated.append(round))
    assert list(result.train_metrics_clientapp) == evaluated[1:] == [1, 2, 3]
    assert result.evaluate_metrics_clientapp[9]["num-test"] == 32


@pytest.mark.parametrize(("misled", "rounds"), [({1, 2}, 2), ({0}, 4)])
def test_the_alone_arm_stops_neither_before_the_federation_nor_while_it_gains(misled, rounds, tmp_path):
    def started(settings):
        grid, asked = sites(tmp_path, own=lambda _: misleading(_) if asked[-1] in misled else {}, count=3), []
        answer = grid.handler
        grid.handler = lambda message, context: asked.append(site_of(context)) or answer(message, context)
        (strategy := FedeKD(min_available_nodes=3, settings=BY_LOSS | settings)).start(grid, linear(), 4)
        return strategy

    stopping, full = started({"patience": 1}), started({})
    assert stopping.progress.round == rounds
    assert stopping.site_results["site-0"]["local-score"] == full.site_results["site-0"]["local-score"]


def test_a_lone_site_that_stops_early_gains_exactly_nothing(tmp_path):
    strategy = FedeKD(min_train_nodes=1, min_available_nodes=1, method="feddyn", settings=BY_LOSS | {"patience": 1})
    strategy.start(sites(tmp_path, own=misleading, count=1), linear(), 5)
    assert strategy.progress.round == 2 and strategy.site_results["site-0"]["delta"] == 0


def test_early_stopping_under_a_wrapper(tmp_path):
    strategy = FedeKD(4, settings=BY_LOSS | {"patience": 1})
    wrapper = DifferentialPrivacyServerSideFixedClipping(strategy, 0.001, 1, 2)
    wrapper.start(sites(tmp_path, own=misleading), ArrayRecord(linear().state_dict()), 4)
    assert strategy.progress.round == 2 and len(strategy.site_results) == 2


@pytest.mark.parametrize("lost", [2, 4])
def test_a_resumed_run_ends_as_an_unbroken_one(lost, tmp_path):
    def start(name, watch=lambda message, context, reply: reply, rounds=3, **switches):
        strategy = FedeKD(method="fedekd-plus", settings=BY_LOSS)
        own = {"metrics": lambda outputs, targets: {"rows": len(targets)}}
        grid = watched(sites(tmp_path / "state", own=lambda _: own), watch)
        return strategy.start(grid, linear(), rounds, out=tmp_path / name, **switches).arrays.to_torch_state_dict()

    whole = start("whole")
    with pytest.raises(FedeKDError, match="did not answer"):
        start("broken", lambda message, context, reply: None if round_of(message) == lost else reply)
    assert result_in(tmp_path / "broken")["status"] == "failed"
    with pytest.raises(FedeKDError, match="already holds a run"):
        start("broken")
    with pytest.raises(FedeKDError, match="rounds was 3 and is now 4"):
        start("broken", rounds=4, resume=True)
    with pytest.raises(FedeKDError, match="holds no experiment"):
        start("mistyped", resume=True)
    assert same(start("broken", resume=True), whole) and same(load_file(tmp_path / "broken/proxy.safetensors"), whole)
    first, second = (result_in(tmp_path / name) for name in ("whole", "broken"))
    assert first["summary"] == second["summary"] and [row["round"] for row in second["rounds"]] == [1, 2, 3]
    assert second["sites"]["site-1"]["own_metrics"]["local-rows"] == 16
    page = (tmp_path / "broken/report.html").read_text()
    (tmp_path / "broken/report.html").unlink()
    cli("report", tmp_path / "broken")
    assert "site-1" in page and (tmp_path / "broken/report.html").exists()


def test_a_users_file_in_the_folder_is_kept(tmp_path):
    (tmp_path / "result.json").write_text("mine")
    with pytest.raises(FedeKDError, match=r"result\.json"):
        FedeKD().start(sites(tmp_path / "state"), linear(), 1, out=tmp_path)
    assert (tmp_path / "result.json").read_text() == "mine"


def test_a_secure_sum_gives_the_plain_mean_and_shows_no_update(tmp_path):
    def watch(message, context, reply):
        keys.update(reply.content.get("arrays", ()))
        return reply

    keys, plain = set(), FedeKD(settings=BY_LOSS).start(sites(tmp_path, count=3), linear(), 1).arrays
    summed = FedeKD(settings=SECURE).start(watched(sites(tmp_path, count=3), watch), linear(), 1).arrays
    assert keys == {"masked"}
    torch.testing.assert_close(summed.to_torch_state_dict(), plain.to_torch_state_dict())


def test_a_deployed_secure_sum_takes_pinned_keys_only(tmp_path):
    def start(config):
        grid = deployed(sites(tmp_path / "state", count=3))
        for own in grid.nodes.values():
            own |= config(f"site-{own['partition-id']}")
        (strategy := FedeKD(settings=SECURE)).start(grid, linear(), 1)
        return strategy

    keys = {f"site-{n}": ec.generate_private_key(ec.SECP384R1()) for n in range(3)}
    listing = peers.listing({name: peers.public_text(key.public_key()) for name, key in keys.items()})
    form = (serialization.Encoding.PEM, serialization.PrivateFormat.OpenSSH, serialization.NoEncryption())
    for name, key in keys.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "node.key").write_bytes(key.private_bytes(*form))
        (tmp_path / name / peers.NAME).write_text(listing)
    with pytest.raises(FedeKDError, match="cannot confirm the other sites"):
        start(lambda name: {})
    assert len(start(lambda name: {"keys-dir": str(tmp_path / name)}).site_results) == 3
    (tmp_path / "site-0" / peers.NAME).write_text(listing.replace("site-2", "site-9"))
    with pytest.raises(FedeKDError, match="site-0 cannot confirm the other sites"):
        start(lambda name: {"keys-dir": str(tmp_path / name)})


@pytest.mark.parametrize("outputs", [1, 2])
def test_under_epsilon_a_deployed_site_sends_noise_and_no_figure(outputs, tmp_path):
    def watch(message, context, reply):
        sent.update(reply.content["metrics"])
        return reply

    sent, strategy = set(), FedeKD(settings=NOISED)
    own = {
        "patients": with_test([row // 2 for row in range(16)]),
        "metrics": lambda outputs, targets: {"rows": len(targets)},
    }
    grid = sites(tmp_path, lambda: linear(outputs), own=lambda _: own)
    strategy.start(watched(deployed(grid), watch), linear(outputs), 2)
    assert sent == {"epsilon"} and strategy.site_results["site-0"]["epsilon"] == pytest.approx(8, rel=1e-3)
    card = json.loads(next(tmp_path.glob("*/site-0/model/model.json")).read_text())
    assert card["scores"]["final"]["log_loss"] > 0


def test_one_patient_moves_an_update_by_at_most_one(tmp_path, monkeypatch):
    def update(data, patients):
        own = {"train": DataLoader(data, 8, shuffle=True, collate_fn=mixing), "patients": with_test(patients)}
        results(tmp_path, strategy={"settings": NOISED}, own=lambda _: own)
        return torch.cat([value.flatten() for value in exact[-1].values()])

    def mixing(batch):
        inputs, targets = torch.utils.data.default_collate(batch)
        return inputs + inputs.mean(0), targets

    exact, noise = [], release.with_noise
    monkeypatch.setattr(release, "with_noise", lambda update, size: exact.append(update) or noise(update, size))
    outliers = [(torch.full((3,), sign * 1e3), torch.tensor(label)) for sign in (1, 2) for label in (0, 1)] * 2
    change = update(outliers + rows(0), [-1] * 8 + [*range(16)]) - update(rows(0), range(16))
    assert 0.99 < change.norm() < 1.0001


def test_under_epsilon_the_alone_arm_owes_nothing_to_the_servers_weights(tmp_path):
    def alone(scale):
        (initial := linear())[0].weight.data *= scale
        strategy = FedeKD(settings=NOISED)
        strategy.start(sites(tmp_path, own=lambda _: {"patients": with_test(range(16))}), initial, 1)
        return strategy.site_results["site-0"]["local-score"]

    assert alone(1) == alone(-5)


@pytest.mark.parametrize(
    ("model", "form", "own", "said"),
    [
        (linear, None, {"patients": None}, "pass patients="),
        (linear, None, {"patients": [1]}, "1 ids for 16"),
        (linear, None, {"train": DataLoader(rows(0), 8, sampler=SubsetRandomSampler(range(9)))}, "use a Subset"),
        (lambda: linear(2, nn.BatchNorm1d(2)), None, {}, "BatchNorm (1)"),
        (lambda: linear(1, nn.Sigmoid()), None, {}, "returns its logits"),
        (TwoInputs, lambda x, y: ((x[:1], x[1:]), y), {}, "takes one tensor"),
    ],
)
def test_what_epsilon_cannot_cover_is_refused_by_name(model, form, own, said, tmp_path):
    options = {"own": lambda _: {"patients": with_test(range(16))} | own} | ({"form": form} if form else {})
    assert said in refusal(tmp_path, model, {"settings": NOISED}, **options)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"settings": SECURE, "fraction_train": 0.5}, "fraction_train"),
        ({"settings": SECURE, "aggregation": "median"}, "a mean is all it needs"),
        ({"settings": NOISED, "method": "fedavg"}, "nothing bounds"),
    ],
)
def test_a_strategy_that_cannot_be_protected_is_refused(arguments, said):
    with pytest.raises(FedeKDError, match=said):
        FedeKD(**arguments)


def test_privacy_is_refused_under_a_wrapper(tmp_path):
    wrapper = DifferentialPrivacyServerSideFixedClipping(FedeKD(1, settings=SECURE), 0.01, 1, 3)
    with pytest.raises(FedeKDError, match="own start"):
        wrapper.start(sites(tmp_path, count=3), ArrayRecord(linear().state_dict()), 1)


def test_fedekd_run_stops_early_too(tmp_path):
    settings = tiny({"rounds": 30, "patience": 1})
    result = run(tmp_path, settings)
    means = [sum(site["val_score"] for site in row["sites"].values()) for row in result["rounds"]]
    assert len(means) < 30 and means[:-1] == sorted(set(means[:-1])) and means[-1] <= means[-2]
    assert result["status"] == "completed" and run(tmp_path, settings, resume=True)["rounds"] == result["rounds"]
