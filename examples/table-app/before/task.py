"""A model of numbers and a category, with one sigmoid output: will a patient's diabetes progress more than most?"""

import numpy as np
import torch
from flwr.app import Context
from sklearn.datasets import load_diabetes
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

LOSS = nn.BCELoss()


class Network(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.numbers, self.sex, self.head = nn.Linear(9, width), nn.Embedding(2, width), nn.Linear(width, 1)

    def forward(self, numbers: Tensor, sex: Tensor) -> Tensor:
        return self.head((self.numbers(numbers) + self.sex(sex)).relu()).sigmoid().squeeze(1)


def loaders(context: Context) -> tuple[DataLoader, DataLoader]:
    """This node's training and test batches, of numbers, sex and label."""
    table, progress = load_diabetes(return_X_y=True)
    numbers = torch.tensor(np.delete(table, 1, axis=1) / table.std(), dtype=torch.float32)
    columns = numbers, torch.tensor(table[:, 1] > 0).long(), torch.tensor(progress > 140).float()
    own = torch.arange(context.node_config["partition-id"], len(table), context.node_config["num-partitions"])
    train, test = (TensorDataset(*(column[rows] for column in columns)) for rows in own.tensor_split(2))
    return DataLoader(train, batch_size=8, shuffle=True), DataLoader(test, batch_size=256)


def auc(chances: Tensor, labels: Tensor) -> dict[str, float]:
    return {"auc": float(roc_auc_score(labels, chances))}


def weights_of(model: nn.Module) -> list[np.ndarray]:
    return [value.numpy() for value in model.state_dict().values()]


def with_weights(weights: list[np.ndarray]) -> nn.Module:
    model = Network()
    model.load_state_dict(dict(zip(model.state_dict(), map(torch.tensor, weights), strict=True)))
    return model


def fit(model: nn.Module, batches: DataLoader) -> tuple[list[np.ndarray], int, dict[str, float]]:
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for numbers, sex, labels in batches:
        optimizer.zero_grad()
        LOSS(model(numbers, sex), labels).backward()
        optimizer.step()
    return weights_of(model), len(batches.dataset), {}


@torch.no_grad()
def score(model: nn.Module, batches: DataLoader) -> tuple[float, int, dict[str, float]]:
    numbers, sex, labels = batches.dataset.tensors
    chances = model(numbers, sex)
    return float(LOSS(chances, labels)), len(labels), auc(chances, labels)
