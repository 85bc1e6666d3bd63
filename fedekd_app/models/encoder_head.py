"""A linear model on a frozen encoder that is one site's own, and no part of its federation."""

import json
import math
from dataclasses import asdict
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from fedekd_app.models.encoders import Card, Frozen
from fedekd_app.models.predictor import Description, Loading, Predictor
from fedekd_app.storage.tensorfile import Tensors, group, nest


class EncoderHead(Predictor):
    kind = "encoder-head"

    weight: Tensor
    bias: Tensor

    def __init__(self, encoder: Frozen, card: Card, stored: Tensors, weight: Tensor, bias: Tensor) -> None:
        """`card` and `stored` are what rebuilds the encoder."""
        super().__init__()
        self.encoder, self.card, self.stored = encoder, card, stored
        self.register_buffer("weight", weight)
        self.register_buffer("bias", bias)

    def forward(self, inputs: Tensor) -> Tensor:
        # Any features of the federation's encoder come before the pixels.
        images = inputs.flatten(1)[:, -math.prod(self.card.image) :].reshape(-1, *self.card.image)
        features = self.encoder(images)
        return functional.linear(features, self.weight.to(features), self.bias.to(features))

    def summary(self) -> str:
        return f"linear, on the frozen encoder {self.card.name}"

    def tensors(self) -> Tensors:
        card = torch.frombuffer(bytearray(json.dumps(asdict(self.card)).encode()), dtype=torch.uint8)
        return {"card": card, "weight": self.weight, "bias": self.bias} | nest({"encoder": self.stored})

    @classmethod
    def load(cls, description: Description, tensors: Tensors, loading: Loading) -> Self:
        card, stored = Card(**json.loads(tensors["card"].numpy().tobytes())), group(tensors, "encoder")
        return cls(loading.encoder(card, stored), card, stored, tensors["weight"], tensors["bias"])
