"""The proxy from scratch: its drift's correction, and its standardised weights."""

from dataclasses import replace

import pytest
import torch
from test_steps import REGRESSION, begin, close, weights
from torch import nn

from fedekd_app.config.defaults import migrated
from fedekd_app.config.loading import expand, load_settings
from fedekd_app.federation.plugin.app_plan import as_begun
from fedekd_app.methods.averaging import Payloads
from fedekd_app.methods.drift import Correction
from fedekd_app.methods.registry import ignored_settings
from fedekd_app.models.zoo import ZOO
from fedekd_app.reporting.earlier_run import settings_to_run

PLUS = REGRESSION | {"method": "fedekd-plus", "plus.prior": False, "plus.label-weight": 1, "plus.update-limit": 0}


@pytest.mark.parametrize(("round", "sent"), [(2, 4 + 2), (3, 4)])
def test_a_site_is_pulled_to_its_anchor_and_sends_its_drift_too_until_the_last_round(round, sent):
    # θ = 2 and d = 2 put the anchor at 0. Each of two steps goes half way there, and adds (8 − w) / 2: 2, 4, 4.
    settings = PLUS | {"plus.drift": 0.5, "proxy.lr": 0.25, "proxy.epochs": 2}
    method, state, site = begin(settings, [[0.0]], [8.0], round=round)
    state, update = method.client_update(
        replace(state, tensors={"drift/rows": torch.tensor([[2.0]])}), weights([[2.0]]), site
    )
    close(update, [[sent]])
    assert state.tensors["drift/rows"].item() == 0.5 * (2 + 4 - 2)


def settled(memory, away=()):
    """Three sites' losses c · (w − y)², whose sum is least at 7.5. By itself, each pulls its own way."""
    curvatures, sites, broadcast = {0.0: 0.5, 2.0: 1.0, 10.0: 3.7}, [], weights([[0.0]])
    for target, curvature in curvatures.items():
        settings = PLUS | {"plus.drift": memory, "proxy.lr": 0.03 * curvature, "proxy.epochs": 8}
        sites.append(list(begin(settings, [[0.0]], [target])))
    for round in range(1, 21):
        updates = []
        for one in sites[:2] if round in away else sites:
            one[1], update = one[0].client_update(one[1], broadcast, replace(one[2], round=round, rounds=20))
            updates.append(update)
        broadcast = sites[0][0].aggregate({}, Payloads(broadcast, updates, [1] * len(updates), 3, round == 20))[1]
    return broadcast["rows"].item()


def test_the_sites_come_to_the_least_of_their_summed_losses_even_if_one_misses_rounds():
    assert settled(0) < 6.5
    assert settled(0.999) == pytest.approx(7.5, abs=0.01)
    assert settled(0.999, away=(2, 3, 7)) == pytest.approx(7.5, abs=0.01)


def test_tied_weights_stay_tied_and_frozen_ones_and_buffers_stay_put():
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1).requires_grad_(False), nn.BatchNorm1d(1), nn.Linear(1, 1))
    model[3].weight = model[0].weight
    broadcast = {key: value.clone() for key, value in model.state_dict().items()}
    correction = Correction(model, broadcast, {}, 2)
    model[0].weight.data += 4
    model[2].running_var += 1
    correction.pull(1.0)
    correction.finish(0.5, last=False)
    moved = {key: float(value - broadcast[key]) for key, value in model.state_dict().items() if value != broadcast[key]}
    assert moved == pytest.approx({"0.weight": 3, "3.weight": 3, "2.running_var": 1})


@pytest.mark.parametrize("name", ["cnn-ws", "mlp-ws"])
def test_a_standardised_network_ignores_its_weights_scale_and_trains_as_it_predicts(name):
    model, images = ZOO[name]((1, 28, 28), 3), torch.randn(16, 1, 28, 28, generator=torch.Generator().manual_seed(0))
    before = model.eval()(images)
    next(model.parameters()).data *= 7
    torch.testing.assert_close(model(images), before)
    torch.testing.assert_close(model.train()(images), before)


@pytest.mark.parametrize("shape", [(1, 8, 8), (1, 28, 28), (3, 32, 32), (3, 64, 64), (3, 224, 224)])
def test_the_default_proxy_has_under_half_the_default_models_weights(shape):
    model = load_settings(None, {}).model
    proxy, private = (sum(w.numel() for w in ZOO[one](shape, 10).parameters()) for one in (model.proxy, *model.private))
    assert proxy < private / 2


@pytest.mark.parametrize("given", [{"method": "fedekd"}, {"method": "fml"}, {"privacy.epsilon": 8}])
def test_other_runs_keep_their_proxy(given):
    assert load_settings(None, expand(given)).model.proxy == "cnn-small"


@pytest.mark.parametrize(("name", "proxy"), [("digits", "cnn-small"), ("diabetes", "linear")])
def test_a_run_of_an_earlier_release_resumes_with_its_proxy_and_momentum_and_no_warning(name, proxy):
    stored = load_settings(None, expand({"data.name": name, "model.proxy": proxy})).model_dump(mode="json")
    stored["plus"]["server-momentum"] = 0.6
    del stored["plus"]["drift"]
    resumed = settings_to_run({"data": {"name": name}}, migrated(stored))
    assert (resumed.model.proxy, resumed.plus.drift, resumed.plus.server_momentum) == (proxy, 0, 0.6)
    assert not ignored_settings(resumed)


def test_a_plug_in_run_of_an_earlier_release_goes_on_with_momentum_and_no_correction():
    plus = as_begun({"method": "fedekd-plus"}, {"plus.server-momentum": 0.6}).plus
    assert (plus.drift, plus.server_momentum) == (0, 0.6)
