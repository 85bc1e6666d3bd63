import pytest
import torch
from flwr.app import ArrayRecord, MetricRecord
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import fixedclipping_mod, message_size_mod
from flwr.serverapp.strategy import (
    DifferentialPrivacyClientSideFixedClipping,
    DifferentialPrivacyServerSideFixedClipping,
    Result,
)
from support import python, same
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fedekd_app import FedeKD, FedeKDError, load_model, respond
from fedekd_app.federation.direct import DirectGrid
from fedekd_app.models.wrappers import Blend, Member

pytestmark = pytest.mark.usefixtures("no_pages")


def proxy(outputs=2):
    torch.manual_seed(0)
    return nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, outputs))


def private(outputs=2):
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, outputs))


def loader(seed, regression=False, keys=None):
    inputs = torch.randn(48, 3, generator=torch.Generator().manual_seed(seed))
    data = TensorDataset(inputs, inputs.sum(1) if regression else (inputs.sum(1) > 0).long())
    return DataLoader([dict(zip(keys, row, strict=True)) for row in data] if keys else data, 16, shuffle=True)


def grid(state, mods=(), train_mods=(), regression=False, keys=None, own=lambda model: {}):
    app = ClientApp(mods=list(mods))

    @app.train(mods=list(train_mods))
    @app.query()
    @app.evaluate()
    def answer(message, context):
        site, outputs = context.node_config["partition-id"], 1 if regression else 2
        loaders = {
            split: loader(3 * site + n, regression, keys) for n, split in enumerate(("train", "validation", "test"))
        }
        model = private(outputs)
        return respond(
            message, context, **{"private": model, "proxy": proxy(outputs), "state_dir": state} | loaders | own(model)
        )

    return DirectGrid.simulating(app, 3)


def initial(outputs=2):
    return ArrayRecord(proxy(outputs).state_dict())


@pytest.mark.parametrize("aggregation", ["mean", "median", "trimmed-mean"])
def test_it_is_a_normal_strategy(aggregation, tmp_path):
    def evaluate(round, arrays):
        proxy().load_state_dict(arrays.to_torch_state_dict())
        return MetricRecord({"round": round})

    strategy = FedeKD(aggregation=aggregation, settings={"train.lr": 0.02})
    result = strategy.start(grid(tmp_path, [message_size_mod]), initial(), num_rounds=3, evaluate_fn=evaluate)
    assert isinstance(result, Result)
    assert (list(result.evaluate_metrics_serverapp), list(result.train_metrics_clientapp)) == ([0, 1, 2, 3], [1, 2, 3])
    assert result.evaluate_metrics_clientapp[3]["score"] > 0.85
    assert result.arrays.to_torch_state_dict()["0.num_batches_tracked"] == 3 * 2 * 3
    assert list(strategy.site_results) == ["site-0", "site-1", "site-2"]


@pytest.mark.parametrize("method", ["fedekd", "fedekd-plus"])
@pytest.mark.parametrize("regression", [False, True])
@pytest.mark.slow
def test_the_exported_model_has_the_reported_score(method, regression, tmp_path):
    outputs = 1 if regression else 2
    strategy = FedeKD(method=method, task="regression" if regression else "classification")
    strategy.start(
        grid(tmp_path, regression=regression, own=lambda _: {"loss": nn.L1Loss()} if regression else {}),
        initial(outputs),
    )
    model = load_model(next(tmp_path.glob("*/site-1/model")), private=private(outputs), proxy=proxy(outputs))
    inputs, targets = loader(5, regression).dataset.tensors
    score = (
        (model(inputs)[:, 0] - targets).square().mean().sqrt()
        if regression
        else (model(inputs).argmax(1) == targets).float().mean()
    )
    assert score.item() == pytest.approx(strategy.site_results["site-1"]["score"], rel=1e-5)


@pytest.mark.slow
def test_dict_batches_equal_tuples(tmp_path):
    def final(**options):
        return FedeKD().start(grid(tmp_path, **options), initial(), 2).arrays.to_torch_state_dict()

    assert same(final(), final(keys=("image", "label")))
    assert same(final(), final(keys=("scan", "grade"), own=lambda _: {"batch_keys": ("scan", "grade")}))
    with pytest.raises(FedeKDError, match="cannot use its data"):
        final(keys=("scan", "grade"))


@pytest.mark.slow
def test_a_users_optimiser_keeps_its_state_and_the_twin_gets_its_like(tmp_path):
    optimisers = []

    def own(model):
        optimisers.append(torch.optim.RMSprop(model.parameters(), lr=0.01))
        return {"optimizer": optimisers[-1]}

    strategy = FedeKD(lambda_kd=0)
    strategy.start(grid(tmp_path, own=own), initial(), 2)
    assert {site["delta"] for site in strategy.site_results.values()} == {0}
    assert optimisers[-1].state_dict()["state"][0]["step"] == 3 * 2 * 3


@pytest.mark.parametrize(
    ("wrapper", "mods"),
    [
        (DifferentialPrivacyServerSideFixedClipping, []),
        (DifferentialPrivacyClientSideFixedClipping, [fixedclipping_mod]),
    ],
)
def test_under_flowers_clipping_wrappers(wrapper, mods, tmp_path):
    strategy = FedeKD(num_rounds=2, min_available_nodes=3)
    result = wrapper(strategy, 0.01, 0.001, 3).start(grid(tmp_path, train_mods=mods), initial(), 2)
    final, first = strategy.with_counters(result.arrays).to_torch_state_dict(), proxy().state_dict()
    proxy().load_state_dict(final)
    moved = torch.cat([(final[key] - first[key]).ravel() for key in result.arrays]).norm()
    assert 0.0005 < moved < 0.0021
    assert len(strategy.site_results) == 3
    with pytest.raises(FedeKDError, match="num_rounds"):
        wrapper(FedeKD(), 0.01, 0.001, 3).start(grid(tmp_path), initial(), 2)


def test_a_mod_that_breaks_the_handshake_fails_the_run_at_once(tmp_path):
    with pytest.raises(FedeKDError, match="failed outside FedeKD"):
        FedeKD().start(grid(tmp_path, [fixedclipping_mod]), initial(), 2)


def test_a_wrong_output_shape_is_caught_before_round_one(tmp_path):
    with pytest.raises(FedeKDError, match="site site-0 cannot build or run its model"):
        FedeKD().start(grid(tmp_path, own=lambda _: {"private": private(5)}), initial(), 2)
    assert "(16, 5) where the task needs (16, 2)" in next(tmp_path.glob("*/site-0/site.log")).read_text()


def test_one_module_cannot_be_both_the_private_model_and_the_proxy(tmp_path):
    with pytest.raises(FedeKDError, match="cannot build or run its model"):
        FedeKD().start(grid(tmp_path, own=lambda _: dict.fromkeys(("private", "proxy"), proxy())), initial(), 1)
    assert "private weights would leave" in next(tmp_path.glob("*/site-0/site.log")).read_text()


def test_a_lone_site_gains_exactly_nothing(tmp_path):
    lone = DirectGrid.simulating(grid(tmp_path).handler, 1)
    settings = {"task.metric": "log-loss"}
    strategy = FedeKD(
        method="fedekd-plus", min_train_nodes=1, min_evaluate_nodes=1, min_available_nodes=1, settings=settings
    )
    strategy.start(lone, initial(), 2)
    site = strategy.site_results["site-0"]
    assert site["delta"] == 0 and site["score"] != site["twin-score"]


def test_a_bad_test_loader_is_caught_before_round_one(tmp_path):
    wide = DataLoader(TensorDataset(torch.zeros(4, 7), torch.zeros(4).long()))
    with pytest.raises(FedeKDError, match="site site-0 cannot build or run its model"):
        FedeKD().start(grid(tmp_path, own=lambda _: {"test": wide}), initial(), 2)
    assert "on the test loader" in next(tmp_path.glob("*/site-0/site.log")).read_text()


def test_a_run_that_no_site_can_close_fails(tmp_path, monkeypatch):
    monkeypatch.setattr("fedekd_app.inference.export.export", None)
    with pytest.raises(FedeKDError, match="no site has its final model: site-0 hit an unexpected error"):
        FedeKD().start(grid(tmp_path), initial(), 1)


@pytest.mark.slow
def test_a_model_that_the_apps_modules_cannot_load_fails_the_run(tmp_path, monkeypatch):
    def swapped(app, predictor):
        return Blend(predictor.members | {"private": Member(nn.Linear(3, 2))})

    monkeypatch.setattr("fedekd_app.federation.plugin.app.App.whole", swapped)
    with pytest.raises(FedeKDError, match="no site has its final model: site-0 cannot build or run its model"):
        FedeKD().start(grid(tmp_path), initial(), 1)


@pytest.mark.parametrize(
    ("arguments", "settings"),
    [({"min_train_nodes": 5}, {}), ({"min_evaluate_nodes": 5}, {}), ({}, {"federation.min-sites": 5})],
)
def test_every_minimum_is_waited_for(arguments, settings, tmp_path):
    strategy = FedeKD(**arguments, settings=settings | {"federation.start-timeout": 0.3})
    with pytest.raises(FedeKDError, match="of the 5 sites needed"):
        strategy.start(grid(tmp_path), initial(), 1)


def test_the_round_timeout_setting_holds_unless_start_gives_one(tmp_path):
    strategy = FedeKD(settings={"federation.round-timeout": 50})
    for given, ttl in ((None, 50), (70, 70)):
        strategy.start(grid(tmp_path), initial(), 1, timeout=given)
        assert strategy.exchange.sent["site-0"].metadata.ttl == ttl


@pytest.mark.slow
def test_importing_loads_nothing_heavy():
    code = """
import sys
from fedekd_app.distill import gate_weights, gated_loss
print(sorted({"flwr"} & set(sys.modules)))
from fedekd_app import FedeKD, respond, predict, load_model
import fedekd_app.federation.client.handlers
print(sorted({"ray", "medmnist", "pandas", "matplotlib", "sklearn", "torchvision"} & set(sys.modules)))
"""
    assert python(code).split() == ["[]", "[]"]
