import copy
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import same
from torch import nn

from fedekd_app.config.catalogue import IMAGE_MODELS, TABLE_MODELS
from fedekd_app.config.sections import Runtime, Training
from fedekd_app.distill import CLASSIFICATION
from fedekd_app.errors import DeviceError, DivergedError, ModelError
from fedekd_app.models.build import Architecture
from fedekd_app.models.zoo import ZOO, Halve
from fedekd_app.tasks.classification import Classification
from fedekd_app.training.engine import Engine
from fedekd_app.training.images import augment
from fedekd_app.training.loop import Learner, LocalEpochs, fit
from fedekd_app.training.optimizers import Fused
from fedekd_app.training.samples import ArraySamples, outputs_on

IMAGES = Classification(classes=("a", "b", "c"), image=(1, 8, 8))


def rows(count):
    inputs = np.random.default_rng(0).normal(size=(count, 4)).astype(np.float32)
    return ArraySamples(inputs, np.arange(count), torch.arange(count) % 2, torch.device("cpu"))


def train(model, samples, epochs=1, scale=1.0, **options):
    learner = Learner.fresh(model, Training(batch_size=32), Engine())

    def loss(batch):
        return CLASSIFICATION.loss(learner(batch.inputs) * scale, batch.targets).mean()

    return fit([learner], samples, loss, LocalEpochs(0, 0, 1, epochs), **options)


@pytest.mark.parametrize(("count", "epochs"), [(33, 1), (33, 4), (64, 4)])
def test_the_loss_is_a_mean_over_samples(count, epochs):
    assert train(nn.Linear(4, 10), rows(count), epochs, scale=0.0) == pytest.approx(math.log(10))


@pytest.mark.parametrize("count", [5, 33])
def test_tiny_sites_and_a_last_batch_of_one_train_with_batch_norm(count):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
    before = copy.deepcopy(model.state_dict())
    train(model, rows(count))
    assert not torch.equal(model[0].weight, before["0.weight"])
    assert len(outputs_on(rows(count), Engine().frozen(model))[0]) == count


def test_a_frozen_teacher_stays_still_and_runs_once_without_augmentation():
    teacher, seen = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 2)), []
    before = copy.deepcopy(teacher.state_dict())
    teacher.register_forward_hook(lambda _, inputs, outputs: seen.append(len(outputs)))
    train(nn.Linear(4, 2), rows(40), epochs=3, teacher=Engine().frozen(teacher))
    assert sum(seen) == 40
    assert same(teacher.state_dict(), before)


def test_divergence_is_an_error():
    with pytest.raises(DivergedError):
        train(nn.Linear(4, 2), rows(8), scale=math.nan)


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("adam", torch.optim.Adam),
        ("adamw", torch.optim.AdamW),
        ("sgd", lambda *a, **k: torch.optim.SGD(*a, momentum=0.9, **k)),
    ],
)
def test_fused_optimisers_match_torchs_across_a_restart(name, reference):
    ours = nn.Linear(4, 2)
    theirs, training = copy.deepcopy(ours), Training(optimizer=name, lr=0.1, weight_decay=0.01)
    optimizer, state = reference(theirs.parameters(), lr=0.1, weight_decay=0.01), Fused(ours, training).state()
    for inputs in torch.randn(4, 3, 4):
        fused = Fused(ours, training)
        fused.load(state)
        optimizer.zero_grad()
        for model in (ours, theirs):
            model(inputs).square().mean().backward()
        fused.step(1.0)
        optimizer.step()
        state = fused.state()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_augmentation_shifts_and_mirrors_each_image_on_its_own():
    images = torch.zeros(400, 10, 10, 3, dtype=torch.uint8)
    images[:, 5, 2] = torch.tensor([1, 2, 3], dtype=torch.uint8)
    moved = augment(images, 0.1, True, torch.Generator().manual_seed(0))
    assert {tuple(place) for place in (moved[..., 2] == 3).nonzero()[:, 1:].tolist()} == {
        (row, column) for row in (4, 5, 6) for column in (1, 2, 3, 6, 7, 8)
    }


def test_pooling_is_the_same_with_and_without_gradients():
    images = torch.randn(2, 3, 7, 9)
    with torch.no_grad():
        assert torch.equal(Halve()(images), nn.MaxPool2d(2)(images))


def test_initial_weights_depend_on_the_seed_alone_even_across_threads():
    def initial(seed):
        return Architecture("mlp-large").build(IMAGES, seed).state_dict()

    with ThreadPoolExecutor(4) as pool:
        assert all(map(same, list(pool.map(initial, range(24))), map(initial, range(24))))


def test_the_catalogue_lists_the_zoo():
    assert {*IMAGE_MODELS, *TABLE_MODELS} == set(ZOO)


@pytest.mark.parametrize("name", [name for name in ZOO if name not in ("resnet34", "resnet50")] + ["timm/test_resnet"])
@pytest.mark.parametrize("image", [(1, 8, 8), (3, 70, 33)])
def test_models_fit_any_image(name, image):
    model = Architecture(name).build(Classification(classes=("a", "b", "c"), image=image))
    assert model(torch.zeros(2, *image)).shape == (2, 3)


@pytest.mark.parametrize(
    ("body", "cause"),
    [("nn.Sequential(nn.Flatten(), nn.Linear(64, 7))", r"\(2, 7\) where the task needs \(2, 3\)"),
     ("nn.Linear(5, 3)", "fails on inputs"), ("None", "not a torch.nn.Module"), ("1 / 0", "ZeroDivisionError")],
)  # fmt: skip
def test_a_users_faulty_model_is_named(body, cause, tmp_path):
    (tmp_path / "faulty.py").write_text(f"from torch import nn\ndef build(shape, outputs):\n    return {body}\n")
    with pytest.raises(ModelError, match=cause):
        Architecture("faulty:build", tmp_path).build(IMAGES)


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has CUDA")
def test_asking_for_absent_cuda_is_an_error():
    with pytest.raises(DeviceError, match="no CUDA device"):
        Engine.resolve(Runtime(device="cuda"), images=True)
