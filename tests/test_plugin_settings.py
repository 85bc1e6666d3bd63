"""What a script asks of the plug-in is done or refused, and what the run then says is true."""

import logging
import sys

import pytest
from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping
from support import python, result_in, same
from test_plugin_apps import linear, rows, sites
from test_plugin_runs import deployed, watched
from torch.optim import SGD, Adam, lr_scheduler
from torch.utils.data import DataLoader

from fedekd_app import FedeKD, FedeKDError
from fedekd_app.config.sections import Training
from fedekd_app.errors import SettingsError
from fedekd_app.federation import internals, notices
from fedekd_app.federation.plugin.hyperparameters import check_used

pytestmark = pytest.mark.usefixtures("no_pages")


def start(grid, config=None, strategy=None, rounds=1, **options):
    strategy = strategy or FedeKD()
    return strategy.start(grid, linear(), rounds, train_config=ConfigRecord(config or {}), **options)


def log_of(state):
    return next(state.glob("*/site-0/site.log")).read_text()


def reading(state, build, count=2):
    """Sites whose handler makes more arguments from the private model and the message's config."""
    configs = []
    answer = (grid := sites(state, own=lambda model: build(model, configs[-1]), count=count)).handler
    grid.handler = lambda message, context: configs.append(message.content["config"]) or answer(message, context)
    return grid


def test_the_default_method_is_the_best_one():
    assert FedeKD().plan.method == "fedekd-plus"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "setting", "value"),
    [
        ("lr", "lr", 0.01),
        ("learning_rate", "lr", 1e-4),
        ("local-epochs", "epochs", 3),
        ("momentum", "momentum", 0.5),
        ("weight_decay", "weight-decay", 5.0),
    ],
)
def test_a_training_key_does_what_its_setting_does(key, setting, value, tmp_path):
    def proxy(config, settings):
        return start(sites(tmp_path), config, FedeKD(settings=settings)).arrays.to_torch_state_dict()

    found = proxy({key: value}, {})
    assert same(found, proxy({}, {f"train.{setting}": value})) and not same(found, proxy({}, {}))


@pytest.mark.slow
def test_a_handler_may_read_the_config_in_every_message(tmp_path, caplog):
    def build(model, config):
        return {"optimizer": SGD(model.parameters(), lr=config["lr"], dampening=config["dampening"])}

    strategy = FedeKD(settings={"privacy.secure-sum": True})
    start(reading(tmp_path, build, 3), {"lr": 0.1, "dampening": 0, "batch-size": 8}, strategy)
    assert len(strategy.site_results) == 3 and "FedeKD does not read dampening, and" in caplog.text


class Halving(FedeKD):
    def configure_train(self, server_round, arrays, config, grid):
        config["lr"] = 0.01 / server_round
        return super().configure_train(server_round, arrays, config, grid)


@pytest.mark.slow
def test_a_rate_that_changes_by_round_needs_the_apps_own_optimiser(tmp_path):
    def build(model, config):
        rates.append(config["lr"])
        return {"optimizer": SGD(model.parameters(), lr=config["lr"])}

    rates = []
    start(reading(tmp_path / "own", build), {"lr": 0.01}, Halving(), 2)
    assert rates == [0.01] * 4 + [0.005] * 4
    with pytest.raises(FedeKDError):
        start(sites(tmp_path / "ours"), {"lr": 0.01}, Halving(), 2)
    assert "lr = 0.005, and the run began with 0.01" in log_of(tmp_path / "ours")


def sgd(**options):
    return SGD(linear().parameters(), **options)


@pytest.mark.parametrize(
    ("config", "optimizer", "said"),
    [
        ({"lr": 0.01}, None, None),
        ({"lr": 0.1}, None, "a rate for SGD"),
        ({"optimizer": "SGD"}, None, "would use adam"),
        ({"lr": 0.1, "momentum": 0.9}, lambda: sgd(lr=0.1, momentum=0.9), None),
        ({"momentum": 0.9}, lambda: Adam(linear().parameters()), None),
        ({"lr": 0.1}, lambda: lr_scheduler.OneCycleLR(sgd(lr=1), 0.1, 10).optimizer, None),
        ({"lr": 0.1}, lambda: sgd(lr=0.01), "lr = 0.1, which optimizer= does not use"),
        ({"weight-decay": 0.1}, sgd, "weight-decay = 0.1, which optimizer= does not use"),
        ({"batch_size": 32}, None, "batch size of 32, and the training loader's is 8"),
    ],
)
@pytest.mark.slow
def test_a_site_checks_what_it_trains_with(config, optimizer, said):
    arguments = config, Training(lr=config.get("lr", 1)), optimizer and optimizer(), 8
    if said:
        with pytest.raises(SettingsError, match=said):
            check_used(*arguments)
    else:
        assert check_used(*arguments) is None


@pytest.mark.parametrize(
    ("config", "settings", "closing", "said"),
    [
        ({"lr": -1}, {}, {}, "train_config: lr: should be greater than 0"),
        ({"lr": 0.01, "learning-rate": 0.001}, {}, {}, "lr twice"),
        ({"lr": 0.01}, {"train.lr": 0.001}, {}, "give it once"),
        ({}, {}, {"lr": 0.01}, "put lr in train_config"),
        ({}, {"train.flip": True}, {}, "augment them in your data set"),
        ({}, {"proxy.shift": 0.1}, {}, "augment them in your data set"),
        ({}, {"train.batch-size": 8, "proxy.batch-size": 4}, {}, "learns from your training loader"),
        ({"batch-size": 4}, {"proxy.batch-size": 8}, {}, "learns from your training loader"),
        ({}, {"train.batch-size": 32}, {}, "site-0 cannot work with these settings"),
        ({"lr": 1000}, {}, {}, "site-0 cannot work with these settings"),
    ],
)
def test_what_cannot_be_done_is_refused_before_round_one(config, settings, closing, said, tmp_path):
    with pytest.raises(FedeKDError, match=said):
        start(sites(tmp_path), config, FedeKD(settings=settings), evaluate_config=ConfigRecord(closing))
    assert not list(tmp_path.glob("*/*/state/round-*"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "optimizer", "said"),
    [
        ("fedavg", lambda one: one, "leave optimizer= out"),
        ("fedekd", lambda one: lr_scheduler.StepLR(one, 1).optimizer, "step_scheduler="),
    ],
)
def test_an_optimiser_or_scheduler_that_would_sit_idle_is_refused(method, optimizer, said, tmp_path):
    grid = sites(tmp_path, own=lambda model: {"optimizer": optimizer(SGD(model.parameters()))})
    with pytest.raises(FedeKDError):
        start(grid, strategy=FedeKD(method=method))
    assert said in log_of(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fedavg", "fedekd"])
def test_a_site_is_told_if_its_unlabelled_samples_go_unused(method, tmp_path):
    start(sites(tmp_path, own=lambda _: {"unlabelled": DataLoader(rows(7), 8)}), strategy=FedeKD(method=method))
    assert ("no use for unlabelled=" in log_of(tmp_path)) == (method == "fedavg")


@pytest.mark.slow
def test_a_wrapper_brings_the_config_and_gets_the_mean_that_its_noise_is_sized_for(tmp_path):
    def plan(**arguments):
        wrapper = DifferentialPrivacyServerSideFixedClipping(strategy := FedeKD(1, **arguments), 0.01, 1, 2)
        wrapper.start(sites(tmp_path), ArrayRecord(linear().state_dict()), 1, train_config=ConfigRecord({"lr": 0.01}))
        assert len(strategy.site_results) == 2
        return strategy.plan

    found = plan()
    assert (found.train.lr, found.federation.aggregation) == (0.01, "uniform")
    assert found.plus.blend and not found.plus.update_limit
    assert plan(aggregation="mean").federation.aggregation == "mean"


@pytest.mark.slow
def test_the_result_shows_only_what_was_used(tmp_path):
    def config(name, **options):
        start(sites(tmp_path / "state", **options), {"lr": 0.01}, out=tmp_path / name)
        return result_in(tmp_path / name)["config"]

    ours = config("ours")
    assert (ours["train"]["batch-size"], ours["train"]["lr"], ours["proxy"]["optimizer"]) == (8, 0.01, "sgd")
    assert not ({"shift", "flip"} & {*ours["train"], *ours["proxy"]} or ours["baseline"] or "device" in ours["runtime"])
    assert "train.batch-size" in (page := (tmp_path / "ours/report.html").read_text()) and "train.flip" not in page
    own = config("own", own=lambda model: {"optimizer": SGD(model.parameters(), lr=0.01)})
    assert own["train"] == {"epochs": 2, "clip": 0, "batch-size": 8, "sites-with-own-optimizer": ["site-0", "site-1"]}


def test_each_log_says_where_the_model_is_and_no_path_travels(tmp_path, caplog):
    replies = []
    grid = watched(deployed(sites(tmp_path)), lambda message, context, reply: replies.append(reply) or reply)
    start(grid, strategy=(strategy := FedeKD()))
    model = tmp_path / strategy.progress.experiment / "site-0/model"
    assert f"final model is in {model}," in log_of(tmp_path) and (model / "model.json").exists()
    server = "\n".join(record.getMessage() for record in caplog.records if record.name == "flwr")
    assert "are the shared proxy" in server and f"{strategy.progress.experiment}/NAME/model" in server
    assert "95% interval" in server and tmp_path.name not in server + repr([reply.content for reply in replies])


@pytest.mark.parametrize("arguments", [{"method": "planted:Method"}, {"settings": {"gate.energy": "planted:energy"}}])
def test_a_deployed_site_imports_only_what_its_code_allows(arguments, tmp_path, monkeypatch):
    """The server has the module too. Only the sites' imports are watched."""
    source = "from fedekd_app.methods.fedekd import FedeKDMethod as Method\n"
    (tmp_path / "planted.py").write_text(source + "from fedekd_app.distill.energies import disagreement as energy")
    monkeypatch.syspath_prepend(tmp_path)

    def run(state, allow):
        def forgetting(message, context):
            sys.modules.pop("planted", None)
            reply = answer(message, context)
            imported.append("planted" in sys.modules)
            return reply

        answer = (grid := deployed(sites(state, own=lambda _: {"allow": allow}))).handler
        grid.handler = forgetting
        start(grid, strategy=FedeKD(**arguments))

    imported = []
    with pytest.raises(FedeKDError, match="cannot work with these settings"):
        run(tmp_path / "unasked", ["planted:other"])
    assert not any(imported) and "pass allow=['planted:" in log_of(tmp_path / "unasked")
    run(tmp_path / "allowed", ["planted:Method", "planted:energy"])
    assert any(imported)


def test_a_deployed_site_sends_its_private_weights_only_if_its_code_allows(tmp_path):
    with pytest.raises(FedeKDError, match="cannot work with these settings"):
        start(deployed(sites(tmp_path)), strategy=FedeKD(method="fedavg"))
    assert "sends the private model's weights" in log_of(tmp_path)
    assert start(
        deployed(sites(tmp_path, own=lambda _: {"allow": ["fedavg"]})), strategy=FedeKD(method="fedavg")
    ).arrays


@pytest.mark.parametrize("error", [SettingsError("rounds: too few"), KeyError("lr")])
def test_flowers_log_ends_with_our_cause_and_keeps_any_other_traceback(error, caplog, monkeypatch):
    monkeypatch.setattr(internals._CAUSE_LAST, "told", False)
    FedeKD()
    logging.getLogger("flwr").error("%s raised an exception", "ServerApp", exc_info=error)
    logging.getLogger("flwr").error("Exit Code: 201\nAn unhandled exception occurred in the ServerApp.")
    if isinstance(error, FedeKDError):
        assert [(record.levelname, record.exc_info) for record in caplog.records] == [("ERROR", None)]
        assert [(event.kind, event) for event in notices.read(caplog.text)] == [("failed", "rounds: too few")]
    else:
        assert "KeyError" in caplog.text and "Exit Code: 201" in caplog.text


@pytest.mark.slow
def test_a_run_under_epsilon_leaves_the_root_logger_alone(tmp_path):
    code = f"""
import logging, pathlib, sys
sys.path[:0] = {sys.path!r}
from test_plugin_runs import NOISED, results, with_test
own = {{"patients": with_test(range(16))}}
site = results(pathlib.Path("state"), strategy={{"settings": NOISED}}, own=lambda _: own)
print(round(site["epsilon"]), logging.root.handlers, logging.root.level)
"""
    assert python(code, cwd=tmp_path).split() == ["8", "[]", str(logging.WARNING)]
