"""A sum of oblivious trees, as plain tensors. Such a tree asks one question at each depth, whatever came before."""

from typing import Self

import torch
from torch import Tensor

from fedekd_app.models.predictor import Description, Loading, Predictor
from fedekd_app.storage.tensorfile import Tensors

_ANSWERS_AT_ONCE = 2**21


class Trees(Predictor):
    kind = "trees"

    #: Trees × depth: a question is whether this input is above this threshold.
    columns: Tensor
    thresholds: Tensor
    #: Trees × leaves × outputs. The answers are the binary digits of a leaf's number, the first the highest.
    leaves: Tensor

    def __init__(self, columns: Tensor, thresholds: Tensor, leaves: Tensor) -> None:
        super().__init__()
        for name, tensor in (("columns", columns), ("thresholds", thresholds), ("leaves", leaves)):
            self.register_buffer(name, tensor)

    @classmethod
    def constant(cls, outputs: Tensor) -> Self:
        return cls(torch.zeros(1, 1, dtype=torch.long), torch.zeros(1, 1), outputs.float().repeat(1, 2, 1))

    def forward(self, inputs: Tensor) -> Tensor:
        if torch.compiler.is_compiling():  # ONNX leaves the batch's size open
            return self._summed(inputs)
        return torch.cat([self._summed(rows) for rows in inputs.split(1 + _ANSWERS_AT_ONCE // self.columns.numel())])

    def _summed(self, inputs: Tensor) -> Tensor:
        (trees, depth), device = self.columns.shape, inputs.device
        answers = inputs[:, self.columns.to(device)] > self.thresholds.to(device)
        digits = torch.tensor([2**place for place in reversed(range(depth))], device=device)
        leaf = (answers.long() * digits).sum(2) + 2**depth * torch.arange(trees, device=device)
        return self.leaves.to(device).flatten(0, 1)[leaf].sum(1)

    def summary(self) -> str:
        return "gradient-boosted trees"

    @classmethod
    def load(cls, description: Description, tensors: Tensors, loading: Loading) -> Self:
        return cls(tensors["columns"], tensors["thresholds"], tensors["leaves"])
