"""The servers' rules and the baselines' formulas, on worked numbers."""

import pytest
import torch
from torch import nn

from fedekd_app.distill import conformal
from fedekd_app.methods.averaging import Payloads, average, limit_updates, momentum_step
from fedekd_app.methods.baselines.fedprox import squared_distance
from fedekd_app.methods.baselines.fedtype import dynamic_penalty


def replies(*values, sent=0.0, sizes=None, sites=None, key="w"):
    updates = [{key: torch.tensor(float(value))} for value in values]
    return Payloads({key: torch.tensor(sent)}, updates, sizes or [1] * len(values), sites or len(values), False)


@pytest.mark.parametrize(("rule", "expected"), [("mean", 51.25), ("uniform", 22), ("median", 3), ("trimmed-mean", 3)])
def test_aggregation_rules(rule, expected):
    assert average(replies(1, 2, 3, 4, 100, sizes=[1, 1, 1, 1, 4]), rule)["w"] == pytest.approx(expected)


def test_a_long_update_is_shrunk_to_a_multiple_of_the_median():
    assert [float(update["w"]) for update in limit_updates(replies(1, -1, 100), 2).updates] == pytest.approx([1, -1, 2])


def test_server_momentum_spares_running_statistics():
    for key, expected in (("w", 3.2), ("norm.running_var", 2.0)):
        payloads = replies(2, key=key)
        velocity, _ = momentum_step({}, payloads, average(payloads), 0.6)
        assert momentum_step(velocity, payloads, average(payloads), 0.6)[1][key] == pytest.approx(expected)


def test_the_proximal_penalty_is_squared():
    model = nn.Linear(1, 1)
    assert squared_distance(
        model, {"weight": model.weight.detach() + 3, "bias": model.bias.detach() + 4}
    ).item() == pytest.approx(25)


def test_raps_scores_and_sets():
    found = conformal.raps_scores(torch.tensor([[0.15, 0.5, 0.05, 0.3]]), torch.ones(1), 2, 0.5)
    assert found[0].tolist() == pytest.approx([1.45, 0.5, 2.0, 0.8])
    assert conformal.prediction_sets(found, 0.9).tolist() == [[False, True, False, True]]
    assert conformal.prediction_sets(found, 0.1).tolist() == [[False, True, False, False]]
    assert dynamic_penalty(0.5, -0.2) == pytest.approx(0.6)
    assert conformal.conformal_quantile(torch.arange(8.0), 0.1) is None


@pytest.mark.parametrize(
    ("proxy", "private", "eta"), [("a", "ab", 1), ("ab", "a", 1 / 2), ("ab", "bc", 1 / 3), ("a", "b", 0)]
)
def test_fedtypes_consensus(proxy, private, eta):
    sizes = (len(set(proxy) & set(private)), len(proxy), len(private))
    assert conformal.consensus(*torch.tensor(sizes).float()) == pytest.approx(eta)


def test_fedtypes_backward_loss_has_a_gradient():
    logits, members = torch.tensor([[2.0, 1, 0, -1]], requires_grad=True), torch.tensor([[True, True, False, False]])
    loss = conformal.set_loss(logits, members, members)
    loss.backward()
    assert loss.item() == pytest.approx(1.8804, abs=1e-4)
    assert logits.grad.abs().sum() > 0.1


def test_prediction_sets_cover_fresh_data():
    generator = torch.Generator().manual_seed(0)
    chances = torch.randn(8000, 8, generator=generator).mul(2).softmax(-1)
    labels = torch.multinomial(chances, 1, generator=generator)
    found = conformal.raps_scores(chances, torch.rand(8000, generator=generator), 5, 0.5)
    threshold = conformal.conformal_quantile(found.gather(1, labels)[:4000, 0], 0.1)
    assert 0.89 < conformal.prediction_sets(found, threshold).gather(1, labels)[4000:].float().mean() < 0.95
