"""An app whose proxy is one linear layer gets a consensus, with no code of its own."""

import pytest
import torch
from flwr.app import ArrayRecord
from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping
from safetensors.torch import load_file
from support import round_of, same
from test_plugin_apps import linear, refusal, sites
from test_plugin_runs import watched
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fedekd_app import FedeKD, FedeKDError, load_model

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_pages")]
SLOPES = torch.tensor([1.5, -1.0, 0.5])
QUICK = {"train.epochs": 1, "twin": False, "task.metric": "log-loss"}


def samples(seed, count=120):
    """Far from the origin, so that the agreed centre matters."""
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, 3, generator=generator)
    return inputs + 3, torch.bernoulli((inputs @ SLOPES).sigmoid(), generator=generator).long()


def grid(state, model, own=lambda site: {}, change=lambda site, inputs, targets: (inputs, targets)):
    def given(_):
        site = asked[-1]
        loaders = {
            split: DataLoader(TensorDataset(*change(site, *samples(3 * site + number))), 60, shuffle=True)
            for number, split in enumerate(("train", "validation", "test"))
        }
        return loaders | own(site)

    asked, answer = [], (found := sites(state, model, own=given, count=3)).handler
    found.handler = lambda message, context: asked.append(context.node_id - 100) or answer(message, context)
    return found


def slopes_of(weight):
    return weight[-1] - (weight[0] if len(weight) > 1 else 0)


def frozen_first():
    (first := nn.Linear(3, 3).requires_grad_(False)).load_state_dict({"weight": torch.eye(3), "bias": torch.zeros(3)})
    return nn.Sequential(first, nn.Flatten(), nn.Linear(3, 2), nn.Softmax(1))


@pytest.mark.parametrize(
    ("model", "settings"),
    [(linear, {}), (lambda: linear(1, nn.Sigmoid()), {"privacy.secure-sum": True}), (frozen_first, {})],
)
def test_the_proxy_is_the_pooled_fit_in_the_apps_own_module(model, settings, tmp_path):
    from sklearn.linear_model import LogisticRegression

    strategy = FedeKD(min_available_nodes=3, settings=QUICK | settings)
    result = strategy.start(grid(tmp_path, model), model(), 8, out=tmp_path / "out")
    (proxy := model()).load_state_dict(agreed := result.arrays.to_torch_state_dict())
    inputs, targets = map(torch.cat, zip(*(samples(seed) for seed in range(9) if seed % 3 < 2), strict=True))
    pooled = LogisticRegression().fit(inputs, targets)
    *_, weight, bias = proxy.state_dict().values()
    assert slopes_of(weight).tolist() == pytest.approx(pooled.coef_[0], abs=0.12)
    assert float(slopes_of(bias[:, None])) == pytest.approx(pooled.intercept_[0], abs=0.5)
    assert all(torch.equal(agreed[key], value) for key, value in load_file(tmp_path / "out/proxy.safetensors").items())
    final = load_model(next(tmp_path.glob("*/site-0/model")), private=model(), proxy=model())
    outputs, truth = final(samples(2)[0]), samples(2)[1]
    loss = nn.functional.binary_cross_entropy_with_logits(slopes_of(outputs.T), truth.float())
    assert loss.item() == pytest.approx(strategy.site_results["site-0"]["score"], rel=1e-4)


def test_a_regression_under_folds_resumes(tmp_path):
    def start(name, lost=None, **switches):
        sites = grid(tmp_path / "state", lambda: linear(1), change=lambda _, inputs, __: (inputs, inputs @ SLOPES))
        watched(sites, lambda message, context, reply: None if round_of(message) == lost else reply)
        strategy = FedeKD(task="regression", settings={"train.epochs": 1, "twin": False, "folds": 2})
        return strategy.start(sites, linear(1), 6, out=tmp_path / name, **switches).arrays.to_torch_state_dict()

    with pytest.raises(FedeKDError, match="did not answer"):
        start("broken", lost=3)
    assert same(whole := start("whole"), start("broken", resume=True))
    assert whole["0.weight"][0].tolist() == pytest.approx(SLOPES.tolist(), abs=0.05)


def test_an_input_that_a_site_lacks_is_fitted_by_the_others(tmp_path):
    def slope(name, filler, lacks):
        def change(site, inputs, targets):
            return (inputs if site == 2 else inputs.index_fill(1, torch.tensor(0), filler)), targets

        sites = grid(tmp_path / name, linear, lambda site: {"lacks": lacks * (site < 2)}, change)
        result = FedeKD(settings=QUICK).start(sites, linear(), 8)
        return slopes_of(result.arrays.to_torch_state_dict()["0.weight"])

    said = slope("said", 0, [0])
    assert abs(said[0] - SLOPES[0]) < 0.4 and torch.allclose(said, slope("other filler", -99, [0]))
    weights = load_file(next(tmp_path.glob("said/*/site-0/model/weights.safetensors")))
    assert not any(weights[key][:, 0].any() for key in weights.keys() & {"proxy/0.weight", "linear/0.weight"})
    assert weights.keys() & {"proxy/0.weight", "linear/0.weight"}


@pytest.mark.parametrize(
    ("model", "settings", "own", "said"),
    [
        (lambda: linear(2, nn.Tanh()), {}, {}, "ends in its linear layer"),
        (linear, {}, {"lacks": [3]}, "numbered 0 to 2"),
        (linear, {"plus.consensus": False}, {"lacks": [0]}, "this run averages it"),
        (linear, {"privacy.secure-sum": True}, {"lacks": [0]}, "how few hold an input"),
    ],
)
def test_what_a_consensus_cannot_take_is_refused_by_name(model, settings, own, said, tmp_path):
    assert said in refusal(tmp_path, model, {"settings": settings}, 3, own=lambda _: own, count=3)


@pytest.mark.parametrize("arguments", [{"aggregation": "median"}, {"method": "fedekd"}, {"settings": {"proxy.lr": 1}}])
def test_a_script_that_asks_for_averaging_gets_it(arguments, tmp_path):
    (strategy := FedeKD(**arguments)).start(sites(tmp_path), linear(), 3)
    assert list(strategy.exchange.weights) == list(linear().state_dict())


def test_a_wrapper_cannot_carry_a_consensus(tmp_path):
    wrapper = DifferentialPrivacyServerSideFixedClipping(FedeKD(3, settings={"plus.consensus": True}), 0.01, 1, 2)
    with pytest.raises(FedeKDError, match="own start"):
        wrapper.start(sites(tmp_path), ArrayRecord(linear().state_dict()), 3)
