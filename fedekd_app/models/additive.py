"""A table's line in every input, and a linear spline in every number."""

from typing import Self

import torch
from torch import Tensor, nn

from fedekd_app.models.predictor import Description, Loading, Predictor
from fedekd_app.storage.tensorfile import Tensors

_RANK_SPAN = 3.4  # a uniform number on this span has a deviation of about 1
_BUFFERS = ("stretch", "shift", "knots", "steepness")


class Terms(nn.Module):
    """A site's inputs on an agreed scale, and then each number's curve terms. What is missing or lacked is 0.

    A ramp rises from 0 at one knot to 1 at the next. A number's ramps add up to about its rank, the last term.
    """

    stretch: Tensor
    shift: Tensor
    #: Numbers × knots, on the agreed scale.
    knots: Tensor
    #: Numbers × ramps: 1 over each one's width, or 0 for one that is not used.
    steepness: Tensor

    def __init__(self, stretch: Tensor, shift: Tensor, knots: Tensor, steepness: Tensor) -> None:
        super().__init__()
        for name, value in zip(_BUFFERS, (stretch, shift, knots, steepness), strict=True):
            self.register_buffer(name, value.float())

    def forward(self, inputs: Tensor) -> Tensor:
        numbers, knots = self.knots.shape
        known = 1 - inputs[:, numbers : 2 * numbers]
        values = inputs[:, :numbers] * self.stretch[:numbers] + self.shift[:numbers] * known
        rest = inputs[:, numbers:] * self.stretch[numbers:] + self.shift[numbers:]
        if not knots:
            return torch.cat([values, rest], 1)
        return torch.cat([values, rest, (self.curves(values) * known[:, :, None]).flatten(1)], 1)

    def curves(self, values: Tensor) -> Tensor:
        """Rows × numbers × terms, each about centred."""
        knots = self.knots.shape[1]
        ramps = ((values[:, :, None] - self.knots[:, :-1]) * self.steepness).clamp(0, 1)
        ramps = (ramps - torch.arange(knots - 1, 0, -1, device=ramps.device) / knots) * (self.steepness > 0)
        return torch.cat([ramps, ramps.sum(2, True) * (_RANK_SPAN / knots)], 2)


class Additive(Predictor):
    kind = "additive"

    def __init__(self, terms: Terms, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.terms, self.linear = terms, nn.Linear(weight.shape[1], len(weight), device="meta")
        self.linear.load_state_dict({"weight": weight.contiguous(), "bias": bias.contiguous()}, assign=True)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self.linear(self.terms(inputs))
        return outputs

    def summary(self) -> str:
        return "a curve for each number" if self.terms.knots.numel() else "linear"

    @classmethod
    def load(cls, description: Description, tensors: Tensors, loading: Loading) -> Self:
        return cls(
            Terms(*(tensors[f"terms.{name}"] for name in _BUFFERS)), tensors["linear.weight"], tensors["linear.bias"]
        )
