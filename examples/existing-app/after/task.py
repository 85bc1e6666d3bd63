"""The model and the data: scikit-learn's digits, dealt evenly to the nodes."""

import torch
from flwr.app import Context
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def network(width: int = 128) -> nn.Module:
    return nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10))


def loaders(context: Context) -> tuple[DataLoader, DataLoader]:
    """This node's training and test batches."""
    inputs, labels = load_digits(return_X_y=True)
    own = slice(context.node_config["partition-id"], None, context.node_config["num-partitions"])
    inputs, labels = torch.tensor(inputs[own] / 16, dtype=torch.float32), torch.tensor(labels[own])
    cut = len(labels) * 4 // 5
    train, test = TensorDataset(inputs[:cut], labels[:cut]), TensorDataset(inputs[cut:], labels[cut:])
    return DataLoader(train, batch_size=16, shuffle=True), DataLoader(test, batch_size=256)


def fit(model: nn.Module, batches: DataLoader) -> dict[str, float]:
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for inputs, labels in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    return {"num-examples": len(batches.dataset)}


@torch.no_grad()
def score(model: nn.Module, batches: DataLoader) -> dict[str, float]:
    right = sum(int((model(inputs).argmax(1) == labels).sum()) for inputs, labels in batches)
    return {"score": right / len(batches.dataset), "num-examples": len(batches.dataset)}
