"""Pretrained text models, cut short so that a CPU will do, on made-up notes that are urgent or routine."""

import itertools
import random

import torch
from flwr.app import Context
from torch import nn
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding

DISTILBERT = "distilbert/distilbert-base-uncased"
#: These share one vocabulary, so either can read the same batch.
MODELS = [DISTILBERT, "sentence-transformers/all-MiniLM-L6-v2"]
OPENINGS = ["Presents with", "Phoned about", "The family reports", "Seen today for", "Came in this morning with"]
COMPLAINTS = [
    ["a mild cold", "an itchy mole", "a repeat prescription", "a sore thumb", "dry skin", "a yearly check-up"],
    ["crushing chest pain", "heavy bleeding", "a seizure", "sudden paralysis", "a collapse", "severe breathlessness"],
]


def network(name: str = DISTILBERT, layers: int = 2, *, head_only: bool = False) -> nn.Module:
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(name, num_labels=2, num_hidden_layers=layers)
    (model.base_model if head_only else model.base_model.embeddings).requires_grad_(False)
    return model


def loaders(context: Context) -> tuple[DataLoader, DataLoader]:
    """This node's training and test batches."""
    tokenizer = AutoTokenizer.from_pretrained(DISTILBERT)
    notes = [
        {**tokenizer(f"{opening} {complaint}."), "labels": urgent}
        for opening, urgent in itertools.product(OPENINGS, (0, 1))
        for complaint in COMPLAINTS[urgent]
    ]
    random.Random(context.node_config["partition-id"]).shuffle(notes)
    pad = DataCollatorWithPadding(tokenizer)
    return DataLoader(notes[:40], 8, shuffle=True, collate_fn=pad), DataLoader(notes[40:], 32, collate_fn=pad)


def adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], lr=3e-4, fused=True)


def fit(model: nn.Module, batches: DataLoader) -> dict[str, float]:
    optimizer = adamw(model.train())
    for batch in batches:
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()
    return {"num-examples": len(batches.dataset)}


@torch.no_grad()
def score(model: nn.Module, batches: DataLoader) -> dict[str, float]:
    right = sum(int((model.eval()(**batch).logits.argmax(1) == batch["labels"]).sum()) for batch in batches)
    return {"score": right / len(batches.dataset), "num-examples": len(batches.dataset)}
