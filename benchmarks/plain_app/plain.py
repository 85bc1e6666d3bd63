"""FedeKD in the style of Flower's PyTorch quickstart: per-sample transforms, float32, and state in the context."""

import time

import numpy as np
import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from PIL import Image
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

server = ServerApp()
client = ClientApp()


def network(widths: tuple[int, ...], hidden: int) -> nn.Module:
    blocks = [
        layer
        for channels, out in zip((1, *widths), widths, strict=False)
        for layer in (nn.Conv2d(channels, out, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
    ]
    features = widths[-1] * (28 // 2 ** len(widths)) ** 2
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(features, hidden), nn.ReLU(), nn.Linear(hidden, 10))


class Pictures(Dataset):
    def __init__(self, file: str, site: int, split: str) -> None:
        with np.load(file) as arrays:
            self.images, self.labels = arrays[f"{site}-{split}-images"], arrays[f"{site}-{split}-labels"]
        self.transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.25)])

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(Image.fromarray(self.images[index])), int(self.labels[index])


def divergence(teacher: torch.Tensor, student: torch.Tensor) -> torch.Tensor:
    return functional.kl_div(student.log_softmax(1), teacher.log_softmax(1), reduction="none", log_target=True).sum(1)


def gate(private: torch.Tensor, proxy: torch.Tensor) -> torch.Tensor:
    entropies = sum(torch.distributions.Categorical(logits=logits).entropy() for logits in (private, proxy))
    energy = 0.5 * (divergence(private, proxy) + divergence(proxy, private)) / (entropies + 1e-8)
    return torch.sigmoid(-(energy - energy.mean()) / (energy.std(correction=0) + 1e-8))


@client.train()
def train(message: Message, context: Context) -> Message:
    file, site = context.run_config["images"], context.node_config["partition-id"]
    batches = DataLoader(Pictures(file, site, "train"), 64, shuffle=True)
    private, proxy = network((32, 64, 128), 128), network((16, 32), 32)
    proxy.load_state_dict(message.content["arrays"].to_torch_state_dict())
    if "private" in context.state:
        private.load_state_dict(context.state["private"].to_torch_state_dict())

    optimizer = torch.optim.Adam(private.parameters(), 3e-3)
    for images, labels in batches:
        outputs = private(images)
        with torch.no_grad():
            teacher_outputs = proxy(images)
        loss = (
            functional.cross_entropy(outputs, labels)
            + (gate(outputs.detach(), teacher_outputs) * divergence(teacher_outputs, outputs)).mean()
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    context.state["private"] = ArrayRecord(private.state_dict())

    validation = DataLoader(Pictures(file, site, "validation"), 64)
    with torch.no_grad():
        right = sum(int((private(images).argmax(1) == labels).sum()) for images, labels in validation)

    optimizer = torch.optim.Adam(proxy.parameters(), 1e-3)
    for images, _ in batches:
        with torch.no_grad():
            teacher_outputs = private(images)
        optimizer.zero_grad()
        divergence(teacher_outputs, proxy(images)).mean().backward()
        optimizer.step()
    metrics = MetricRecord({"num-examples": len(batches.dataset), "accuracy": right / len(validation.dataset)})
    return Message(RecordDict({"arrays": ArrayRecord(proxy.state_dict()), "metrics": metrics}), reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    strategy = FedAvg(fraction_evaluate=0, min_train_nodes=6, min_available_nodes=6)
    initial = ArrayRecord(network((16, 32), 32).state_dict())
    strategy.start(
        grid,
        initial,
        context.run_config["rounds"],
        evaluate_fn=lambda *_: print("round ended at", time.time(), flush=True),
    )
