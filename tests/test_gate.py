import json
import math
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedekd_app.distill import CLASSIFICATION, REGRESSION, energies, gate_weights, gated_loss
from fedekd_app.distill.energies import View

CASES = json.loads(Path(__file__).with_name("gate_vectors.json").read_text())
ENERGIES = st.lists(st.integers(0, 4000).map(lambda n: n / 64), min_size=1, max_size=64).map(torch.tensor)
BETAS = st.floats(0, 4)


def close(actual, expected):
    torch.testing.assert_close(actual.double(), torch.as_tensor(expected, dtype=torch.float64), atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_worked_cases(case):
    task = CLASSIFICATION if case["task"] == "classification" else REGRESSION
    private, proxy = (torch.tensor(case[key], requires_grad=True) for key in ("private", "proxy"))
    knobs = {key: case[key] for key in ("beta", "lambda_kd", "temperature")}
    loss = gated_loss(private, proxy, torch.tensor(case["target"]), task=task, **knobs)
    loss.backward()
    close(task.energy(private, proxy), case["energy"])
    close(gate_weights(task.energy(private, proxy), case["beta"]), case["weight"])
    close(loss, case["loss"])
    close(private.grad, case["gradient"])
    assert proxy.grad is None


@given(ENERGIES, BETAS)
def test_weights_are_bounded_and_fall_as_energy_rises(energy, beta):
    weights, reach = gate_weights(energy, beta), torch.tensor(beta * math.sqrt(len(energy) - 1))
    assert (-reach).sigmoid() - 1e-6 <= weights.min() <= weights.max() <= reach.sigmoid() + 1e-6
    assert (weights[energy.argsort()].diff() <= 1e-7).all()


@given(ENERGIES, BETAS, st.integers(-50, 50), st.sampled_from([0.25, 3, 100]))
def test_shifting_and_scaling_energies_changes_nothing(energy, beta, shift, scale):
    torch.testing.assert_close(
        gate_weights(energy * scale + shift, beta), gate_weights(energy, beta), atol=1e-4, rtol=0
    )


@given(st.integers(0, 1000), st.integers(1, 16))
def test_the_gate_scales_each_samples_gradient_and_keeps_its_direction(seed, size):
    private, proxy = torch.randn(2, size, 4, generator=torch.Generator().manual_seed(seed)).mul(3).unbind()
    private.requires_grad_()
    targets = torch.zeros(size, dtype=torch.long)

    def gradient(value):
        return torch.autograd.grad(value, private)[0]

    gated = gradient(gated_loss(private, proxy, targets) - gated_loss(private, proxy, targets, lambda_kd=0))
    ungated = gradient(CLASSIFICATION.distance(proxy, private).mean())
    close(gated, gate_weights(CLASSIFICATION.energy(private, proxy))[:, None] * ungated)


def test_a_confident_contradiction_has_more_energy_than_a_diffuse_one():
    private = torch.tensor([[5.0, 0.0], [0.5, 0.0]])
    confident, diffuse = CLASSIFICATION.energy(private, private.flip(1))
    assert confident > 100 * diffuse


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_huge_logits_stay_finite(dtype):
    private = torch.tensor([[1e4, -1e4], [1e4, -1e4], [0, 1]], dtype=dtype, requires_grad=True)
    proxy = torch.tensor([[-1e4, 1e4], [1e4, -1e4], [1, 0]], dtype=dtype)
    loss = gated_loss(private, proxy, torch.tensor([1, 0, 0]), temperature=0.05)
    loss.backward()
    assert loss.dtype == torch.float32 and loss.isfinite() and private.grad.isfinite().all()


@pytest.mark.parametrize("copies", [1, 8])
def test_distillation_is_summed_over_classes(copies):
    teacher = torch.tensor([[0.75, 0.25]] * copies).log()
    assert CLASSIFICATION.distance(teacher, torch.zeros(copies, 2)).mean() == pytest.approx(0.1308, abs=1e-4)


def test_flat_regression_targets_do_not_broadcast():
    outputs, targets = torch.tensor([[1.0], [2], [3]]), torch.tensor([1.0, 2, 3])
    assert gated_loss(outputs, targets, targets, task=REGRESSION) == 0


def test_the_ablations_energies():
    proxy = View(torch.tensor([[0.5, 0.3, 0.2]]).log())
    assert energies.entropy(CLASSIFICATION, proxy, proxy) == pytest.approx(1.0297, abs=1e-4)
    assert energies.margin(CLASSIFICATION, proxy, proxy) == pytest.approx(-0.2)
    apart, alike = View(None, torch.eye(2)), View(None, torch.ones(2, 5))
    close(energies.feature_distance(CLASSIFICATION, apart, alike), [0.5, 0.5])
