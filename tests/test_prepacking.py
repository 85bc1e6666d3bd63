import copy

import pytest
import torch
from torch import nn

from fedekd_app.inference.prepacking import prepack
from fedekd_app.training.engine import Engine


class Doubled(nn.Linear):
    def forward(self, inputs):
        return 2 * super().forward(inputs)


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("bfloat16", 2e-2)])
@pytest.mark.parametrize("images", [1, 5])
def test_a_prepacked_network_gives_the_same_outputs(precision, tolerance, images):
    torch.manual_seed(0)
    engine = Engine(precision=precision)
    network = nn.Sequential(
        nn.Conv2d(3, 8, (3, 2), stride=(2, 1), padding=(1, 0), dilation=(1, 2)),
        nn.Conv2d(8, 8, 3, padding=1, groups=8, bias=False),
        nn.Conv2d(8, 4, 3, padding="same", groups=2),
        nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"),
        nn.Linear(9, 6),
        Doubled(6, 5),
        nn.Flatten(),
        nn.Linear(120, 7, bias=False),
    )
    packed, inputs = copy.deepcopy(engine.place(network).requires_grad_(False)), torch.randn(images, 3, 12, 11)
    prepack(packed, engine)
    found, expected = engine.frozen(packed)(inputs), engine.frozen(network)(inputs)
    assert (found - expected).norm() <= tolerance * expected.norm()
