"""A user's DataLoader: the same batches for the same seed, and soft labels."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from fedekd_app.config.sections import Training
from fedekd_app.distill import CLASSIFICATION
from fedekd_app.errors import DataError
from fedekd_app.training.batches import BatchReader, TargetRule
from fedekd_app.training.loaders import LoaderSamples

MODULES_OWN = np.random.default_rng()


class Noisy(Dataset):
    def __init__(self, noise):
        self.noise = noise

    def __len__(self):
        return 8

    def __getitem__(self, row):
        return torch.tensor([row, self.noise()], dtype=torch.float32), row % 2


class Inherited:
    generator = np.random.RandomState()

    def __call__(self):
        return self.generator.rand()


def closure():
    generator = torch.Generator().manual_seed(random.SystemRandom().getrandbits(32))
    return lambda: float(torch.rand((), generator=generator))


NOISES = {
    "python": lambda: random.random,
    "numpy": lambda: lambda: np.random.rand(),
    "torch": lambda: lambda: float(torch.rand(())),
    "a method": lambda: random.Random().gauss,
    "a compiled method": lambda: np.random.default_rng().random,
    "a built-in method": lambda: random.Random().random,
    "a global": lambda: lambda: MODULES_OWN.random(),
    "a class attribute": lambda: type("Transform", (Inherited,), {})(),
    "a closure": closure,
}


def noisy(noise, **options):
    loader = DataLoader(Noisy(noise), 4, shuffle=True, **options)
    return LoaderSamples(loader, "train", torch.device("cpu"), BatchReader(), TargetRule(CLASSIFICATION, 2))


def drawn(samples, seed=1):
    """While a model draws from every global generator."""
    batches = samples.epochs(Training(), [seed], None)
    return torch.cat([batch.inputs for batch in batches if (torch.rand(1), np.random.rand(), random.random())])


@pytest.mark.parametrize("noise", NOISES.values(), ids=NOISES)
def test_a_seed_gives_the_same_batches_in_any_process_whatever_the_generator(noise):
    first = drawn(noisy(noise()))
    assert torch.equal(first, drawn(noisy(noise())))
    assert len({*first[:, 1].tolist(), *drawn(noisy(noise()), seed=2)[:, 1].tolist()}) == 16


@pytest.mark.slow
def test_lasting_workers_are_seeded_too():
    samples = noisy(np.random.rand, num_workers=1, persistent_workers=True)
    drawn(samples, seed=2)
    assert torch.equal(drawn(samples), drawn(noisy(np.random.rand, num_workers=1)))


def test_batches_that_no_seed_decides_are_stored_or_else_refused(monkeypatch):
    samples = noisy(lambda: np.random.default_rng().random())
    next(samples.epochs(Training(), [1], None)).inputs.zero_()
    assert torch.equal(first := drawn(samples), drawn(samples)) and first[:, 1].all()
    monkeypatch.setattr("fedekd_app.training.loaders._MOST_BYTES_KEPT", 0)
    drawn(samples, seed=2)
    with pytest.raises(DataError, match="cannot be seeded"):
        drawn(samples, seed=2)


def test_batches_beyond_those_kept_are_drawn_again_alike(monkeypatch):
    expected = drawn(noisy(random.random))
    monkeypatch.setattr("fedekd_app.training.loaders._MOST_BYTES_KEPT", 100)  # one batch of the two
    samples = noisy(random.random)
    assert torch.equal(drawn(samples), expected) and torch.equal(drawn(samples), expected)


@pytest.mark.parametrize("keys, arguments", [("image age", "x age"), ("embedding features", "embedding")])
def test_an_input_is_never_dropped_or_swapped_for_one_with_a_usual_name(keys, arguments):
    with pytest.raises(DataError, match="pass batch_keys"):
        BatchReader(None, frozenset(arguments.split())).inputs(dict.fromkeys([*keys.split(), "label"], torch.ones(2)))


def test_the_prior_of_soft_labels_is_their_mean():
    soft = torch.tensor([[0.9, 0.1], [0.6, 0.4]]).repeat(4, 1)
    assert CLASSIFICATION.prior(soft, 2).exp().tolist() == pytest.approx([(6 + 1) / 10, (2 + 1) / 10])
    loss = CLASSIFICATION.loss(torch.tensor([[0.8, 0.2]]).log(), soft[:1])
    assert loss.item() == pytest.approx(-0.9 * np.log(0.8) - 0.1 * np.log(0.2))
