"""The zoo's CNNs train on a CPU through pooling of their own, which must give what PyTorch's layers give."""

import pytest
import torch
from torch import nn

from fedekd_app.models import zoo
from fedekd_app.training.engine import Engine
from fedekd_app.training.images import to_inputs


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
@pytest.mark.parametrize("sides", [(4, 6), (7, 5)])
def test_values_and_gradients_are_pytorchs_even_in_ties(dtype, layout, sides):
    torch.manual_seed(0)
    maps = torch.randint(-4, 3, (5, 3, *sides)).to(dtype, memory_format=layout).requires_grad_()
    bias = torch.zeros(3, requires_grad=True)
    ours, theirs = zoo._PoolAndRectify.apply(maps, bias), torch.max_pool2d(maps, 2).relu()
    pull = torch.randint(-9, 9, ours.shape).to(dtype)
    (found, of_bias), (expected,) = (
        torch.autograd.grad(ours, (maps, bias), pull),
        torch.autograd.grad(theirs, maps, pull),
    )
    assert torch.equal(ours, theirs)
    assert torch.equal(found, expected)
    assert torch.equal(of_bias, expected.sum((0, 2, 3)).float())


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("bfloat16", 2e-2)])
def test_a_cnn_trains_as_its_plain_layers_do(precision, tolerance):
    torch.manual_seed(0)
    engine = Engine(precision=precision)
    model = engine.place(zoo.ZOO["cnn"]((3, 30, 29), 4))
    images, halved = to_inputs(torch.randint(256, (32, 30, 29, 3), dtype=torch.uint8)), []
    model[1].register_forward_hook(lambda *_: halved.append(True))
    ours = engine.run(model, images)
    assert not halved
    theirs = engine.run(nn.Sequential(*model), images)
    assert torch.equal(ours, theirs)
    gradients = (torch.autograd.grad(outputs.square().sum(), model.parameters()) for outputs in (ours, theirs))
    for found, expected in zip(*gradients, strict=True):
        assert (found - expected).norm() <= tolerance * expected.norm()


def test_a_trained_cnn_runs_its_plain_layers_so_that_hooks_see_them():
    model, seen = zoo.ZOO["cnn"]((1, 28, 28), 4).eval(), []
    model[0].register_forward_hook(lambda *_: seen.append(True))
    model(torch.zeros(32, 1, 28, 28))
    assert seen
