"""A MONAI network and MONAI's random transforms, on scikit-learn's digits."""

import torch
from flwr.app import Context
from monai import transforms
from monai.data import DataLoader, Dataset
from monai.networks.nets import Classifier
from sklearn.datasets import load_digits
from torch import nn

PREPARE = [transforms.EnsureChannelFirstd("image", channel_dim="no_channel"), transforms.ScaleIntensityd("image")]
AUGMENT = [transforms.RandRotated("image", range_x=0.2, prob=0.2), transforms.RandGaussianNoised("image", prob=0.5)]


def network(width: int = 32) -> nn.Module:
    torch.manual_seed(0)
    return Classifier((1, 8, 8), 10, channels=(width, 2 * width), strides=(2, 1), num_res_units=1)


def loaders(context: Context) -> tuple[DataLoader, DataLoader]:
    """This node's training and test batches."""
    digits = load_digits()
    own = slice(context.node_config["partition-id"], 400, context.node_config["num-partitions"])
    cases = [{"image": x, "label": y} for x, y in zip(digits.images[own], digits.target[own], strict=True)]
    cut = len(cases) * 2 // 3
    train = Dataset(cases[:cut], transforms.Compose(PREPARE + AUGMENT))
    test = Dataset(cases[cut:], transforms.Compose(PREPARE))
    return DataLoader(train, batch_size=16, shuffle=True), DataLoader(test, batch_size=256)


def fit(model: nn.Module, batches: DataLoader) -> dict[str, float]:
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for batch in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch["image"]), batch["label"]).backward()
        optimizer.step()
    return {"num-examples": len(batches.dataset)}


@torch.no_grad()
def score(model: nn.Module, batches: DataLoader) -> dict[str, float]:
    right = sum(int((model.eval()(batch["image"]).argmax(1) == batch["label"]).sum()) for batch in batches)
    return {"score": right / len(batches.dataset), "num-examples": len(batches.dataset)}
