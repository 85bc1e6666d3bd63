"""The plug-in on the models, batches and training habits that real apps have."""

import itertools
import json
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord
from flwr.clientapp import ClientApp
from safetensors.torch import load_file
from support import same
from torch import nn
from torch.optim import SGD, lr_scheduler
from torch.utils.data import DataLoader

from fedekd_app import FedeKD, FedeKDError, export_onnx, load_model, respond
from fedekd_app.federation.direct import DirectGrid

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_pages")]
PAPER = {"method": "fedekd"}
BY_LOSS = {"task.metric": "log-loss", "train.epochs": 1, "proxy.epochs": 1}


def linear(outputs=2, *ending):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, outputs), *ending)


def rows(seed, form=lambda x, y: (x, y)):
    inputs = torch.randn(16, 3, generator=torch.Generator().manual_seed(seed))
    return [form(x, (x.sum() > 0).long()) for x in inputs]


#: No validation rows can come out of these batches, so the final model is not calibrated either.
UNDIVIDED = {"train": DataLoader(rows(0), batch_sampler=[range(8), range(8, 16)]), "validation": None}


def sites(state, model=linear, form=lambda x, y: (x, y), own=lambda private: {}, count=2):
    app = ClientApp()

    @app.query()
    @app.train()
    @app.evaluate()
    def answer(message, context):
        site, private = context.node_config["partition-id"], model()
        loaders = {
            split: DataLoader(rows(3 * site + number, form), 8, shuffle=split == "train")
            for number, split in enumerate(("train", "validation", "test"))
        }
        given = {"private": private, "proxy": model(), "state_dir": state} | loaders | own(private)
        return respond(message, context, **given)

    return DirectGrid.simulating(app, count)


def results(state, model=linear, strategy=None, rounds=1, **options):
    strategy = FedeKD(**{"settings": BY_LOSS} | (strategy or {}))
    strategy.start(sites(state, model, **options), model(), rounds)
    return strategy.site_results["site-0"]


def refusal(state, *arguments, **options):
    with pytest.raises(FedeKDError):
        results(state, *arguments, **options)
    return next(state.glob("*/site-0/site.log")).read_text()


@pytest.fixture(scope="module")
def plain(tmp_path_factory, no_pages):
    return results(tmp_path_factory.mktemp("plain"))["score"]


def test_augmentation_makes_no_difference_between_arms_or_runs(tmp_path):
    def augmented(_):
        def collate(batch):
            inputs, targets = torch.utils.data.default_collate(batch)
            return inputs * random.random() + np.random.rand() + generator.random(), targets

        generator = np.random.default_rng()
        return {"train": DataLoader(rows(0), 8, shuffle=True, collate_fn=collate)}

    first, second = (results(tmp_path, strategy=PAPER | {"lambda_kd": 0}, own=augmented) for _ in range(2))
    assert first["score"] == first["local-score"] == second["score"] and first["private-score"] == first["twin-score"]


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = linear()

    def forward(self, first, rest):
        return self.linear(torch.cat([first, rest], 1))


class Named(TwoInputs):
    def forward(self, rest=None, first=None, labels=None):
        assert labels is None
        return SimpleNamespace(logits=super().forward(first, rest))


class OneDict(TwoInputs):
    def forward(self, batch):
        return {"logits": super().forward(batch["first"], batch["rest"])}


@pytest.mark.parametrize(
    ("model", "form", "keys"),
    [
        (TwoInputs, lambda x, y: ((x[:1], x[1:]), y), None),
        (TwoInputs, lambda x, y: (x[1:], y, x[:1]), ((2, 0), 1)),
        (TwoInputs, lambda x, y: {"a": x[:1], "b": x[1:], "c": y}, (("a", "b"), "c")),
        (Named, lambda x, y: {"first": x[:1], "rest": x[1:], "labels": y, "id": "p1"}, None),
        (OneDict, lambda x, y: ({"first": x[:1], "rest": x[1:]}, y), None),
        (linear, lambda x, y: (x, 1 - y, y[None]), (0, 2)),
        (linear, lambda x, y: (x, nn.functional.one_hot(y, 2)), None),
    ],
)
def test_any_form_of_the_same_batches_gives_the_same_score(model, form, keys, plain, tmp_path):
    score = results(tmp_path, model, form=form, own=lambda _: {"batch_keys": keys})["score"]
    assert score == pytest.approx(plain, rel=1e-6)


def test_the_exported_blend_takes_the_models_own_arguments(tmp_path):
    form = lambda x, y: {"first": x[:1], "rest": x[1:], "labels": y}  # noqa: E731
    score = results(tmp_path, Named, {"method": "fedekd-plus"}, form=form)["score"]
    model = load_model(next(tmp_path.glob("*/site-0/model")), private=Named(), proxy=Named())
    batch = next(iter(DataLoader(rows(2, form), 16)))
    loss = nn.functional.cross_entropy(model(first=batch["first"], rest=batch["rest"]), batch["labels"])
    assert loss.item() == pytest.approx(score, rel=1e-5)


def test_monais_tensors_and_transforms(tmp_path):
    monai = pytest.importorskip("monai")

    def own(_):
        transforms = [monai.transforms.EnsureTyped("image"), monai.transforms.RandGaussianNoised("image", prob=1)]
        data = monai.data.Dataset(rows(0, lambda x, y: {"image": x, "label": y}), monai.transforms.Compose(transforms))
        return dict.fromkeys(("train", "test"), monai.data.DataLoader(data, batch_size=8, shuffle=True))

    assert isinstance(next(iter(own(None)["train"]))["image"], monai.data.MetaTensor)
    first, second = (results(tmp_path, strategy=PAPER | {"lambda_kd": 0}, own=own) for _ in range(2))
    assert first["delta"] == 0 and first["score"] == second["score"]


@pytest.mark.parametrize(
    ("outputs", "form", "said"),
    [
        (2, lambda x, y: (x, 1 - y, y), "a batch of 3 items: pass batch_keys"),
        (2, lambda x, y: {"x": x, "image": x, "y": y}, "batch keys ['x', 'image', 'y']"),
        (2, lambda x, y: ("a note", y), "where a tensor is needed"),
        (2, lambda x, y: (x, y + 1), "a class from 0 to 1"),
        (2, lambda x, y: (x, y / 2), "a class from 0 to 1"),
        (1, lambda x, y: (x, 2 * y - 1), "a class from 0 to 1"),
        (2, lambda x, y: (x, x), "targets of shape (8, 3)"),
        (2, lambda x, y: (x, torch.ones(2)), 'task="multi-label"'),
    ],
)
def test_a_batch_that_is_not_understood_is_an_error(outputs, form, said, tmp_path):
    assert said in refusal(tmp_path, lambda: linear(outputs), form=form)


def test_a_final_sigmoid_or_softmax_changes_nothing(plain, tmp_path):
    def score(name, outputs, ending, loss, method=None):
        own = {"loss": loss}
        return results(tmp_path / name, lambda: linear(outputs, *ending), {"method": method}, own=lambda _: own)[
            "score"
        ]

    assert score("log", 2, [nn.LogSoftmax(1)], nn.NLLLoss()) == pytest.approx(plain, rel=1e-4)
    assert score("softmax", 2, [nn.Softmax(1)], None) == pytest.approx(plain, rel=1e-4)
    logit = score("logit", 1, [], nn.BCEWithLogitsLoss(), "fedekd-plus")
    ending = [nn.Sigmoid(), nn.Flatten(0)]
    assert score("sigmoid", 1, ending, nn.BCELoss(), "fedekd-plus") == pytest.approx(logit, rel=1e-4)

    folder = next(tmp_path.glob("sigmoid/*/site-0/model"))
    model = load_model(folder, private=linear(1, *ending), proxy=linear(1, *ending))
    inputs, targets = next(iter(DataLoader(rows(2), 16)))
    assert nn.BCEWithLogitsLoss()(model(inputs)[:, 0], targets.float()).item() == pytest.approx(logit, rel=1e-4)


def test_one_column_of_a_softmax_is_a_chance(plain, tmp_path):
    class Second(nn.Module):
        def forward(self, chances):
            return chances[:, 1]

    assert results(tmp_path, lambda: linear(2, nn.Softmax(1), Second()))["score"] == pytest.approx(plain, rel=1e-3)


def test_multi_label_targets_close(tmp_path):
    strategy = {"task": "multi-label", "method": "fedekd-plus"}
    own = {"loss": nn.BCEWithLogitsLoss()}
    site = results(tmp_path, lambda: linear(3), strategy, form=lambda x, y: (x, x > 0), own=lambda _: own)
    model = load_model(next(tmp_path.glob("*/site-0/model")), private=linear(3), proxy=linear(3))
    inputs = next(iter(DataLoader(rows(2), 16)))[0]
    assert own["loss"](model(inputs), (inputs > 0).float()).item() == pytest.approx(site["score"], rel=1e-5)


def test_masked_labels_are_kept_from_a_loss_that_cannot_mask(tmp_path):
    options = {"form": lambda x, y: (x, torch.tensor([y, -1.0])), "own": lambda _: {"loss": nn.BCEWithLogitsLoss()}}
    assert "would learn from masked labels" in refusal(tmp_path, strategy={"task": "multi-label"}, **options)


@pytest.mark.parametrize("outputs", [1, 2])
def test_a_goal_weighs_rare_classes_in_training(outputs, tmp_path):
    def score(**goal):
        rare = {"form": lambda x, y: (x, (x.sum() > 1).long()[None])}
        return results(tmp_path, lambda: linear(outputs), {"settings": BY_LOSS | goal}, **rare)["twin-score"]

    assert score() == score() != score(**{"goal.balance": True})


@pytest.mark.parametrize("shuffle", [False, True])
def test_an_id_is_the_samples_place_or_blank(shuffle, tmp_path):
    results(tmp_path, own=lambda _: {"test": DataLoader(rows(2), 8, shuffle=shuffle)})
    lines = next(tmp_path.glob("*/site-0/test.csv")).read_text().splitlines()[1:]
    assert [line.partition(",")[0] for line in lines] == ["" if shuffle else str(row) for row in range(16)]


def test_soft_labels_are_learnt_as_they_are(plain, tmp_path):
    form = lambda x, y: (x, 0.4 + 0.2 * nn.functional.one_hot(y, 2))  # noqa: E731
    ours, users = (results(tmp_path, form=form, own=lambda _, f=f: {"loss": f}) for f in (None, nn.CrossEntropyLoss()))
    assert ours["score"] == pytest.approx(users["score"]) != pytest.approx(plain)


@pytest.mark.parametrize("interval", ["step", "epoch"])
def test_a_scheduler_steps_as_in_the_users_own_loop(interval, tmp_path):
    def made(model):
        optimizer = SGD(model.parameters(), lr=0.5, momentum=0.9)
        parts = [lr_scheduler.LambdaLR(optimizer, lambda n: n / 2), lr_scheduler.MultiStepLR(optimizer, [1, 3], 0.5)]
        return {"optimizer": optimizer, f"{interval}_scheduler": lr_scheduler.SequentialLR(optimizer, parts, [2])}

    batches = DataLoader(rows(0), 8)
    optimizer, scheduler = made(expected := linear()).values()
    for _ in range(3):
        for inputs, targets in batches:
            optimizer.zero_grad()
            nn.functional.cross_entropy(expected(inputs), targets).backward()
            optimizer.step()
            if interval == "step":
                scheduler.step()
        if interval == "epoch":
            scheduler.step()
    strategy = PAPER | {"lambda_kd": 0, "settings": {"train.epochs": 1}}
    site = results(tmp_path, strategy=strategy, rounds=2, own=lambda model: made(model) | UNDIVIDED)
    found = load_model(next(tmp_path.glob("*/site-0/model")), private=linear())
    assert torch.allclose(found(inputs), expected(inputs), atol=1e-6) and site["log-loss"] == site["local-log-loss"]


def test_a_warm_up_that_would_never_end_is_refused(tmp_path):
    def own(model):
        return {"optimizer": lr_scheduler.LambdaLR(SGD(model.parameters(), lr=0.1), lambda n: n / 10).optimizer}

    assert "step_scheduler=" in refusal(tmp_path, own=own)


def test_a_scheduler_that_is_not_new_is_refused(tmp_path):
    scheduler = lr_scheduler.StepLR(SGD((model := linear()).parameters(), lr=0.1), 1)
    own = {"private": model, "optimizer": scheduler.optimizer, "step_scheduler": scheduler}
    assert "has stepped already" in refusal(tmp_path, own=lambda _: own)


def with_backbone(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 3).requires_grad_(False), linear())


def test_frozen_parameters_do_not_travel_and_nothing_else_changes(tmp_path):
    def run(initial):
        grid, keys = sites(tmp_path, with_backbone), set()
        answer = grid.handler

        def watching(message, context):
            reply = answer(message, context)
            keys.update(key for sent in (message, reply) for key in sent.content.get("arrays", ()))
            return reply

        grid.handler, strategy = watching, FedeKD(method="fedekd-plus", settings=BY_LOSS)
        return strategy.start(grid, initial, 1).arrays.to_torch_state_dict(), strategy, keys

    whole, sending, sent = run(ArrayRecord(with_backbone().state_dict()))
    final, keeping, kept = run(with_backbone())
    assert kept == {"1.0.weight", "1.0.bias"} < sent and same(final, whole)
    assert keeping.site_results["site-0"]["score"] == pytest.approx(sending.site_results["site-0"]["score"])
    folders = [tmp_path / strategy.progress.experiment / "site-0/model" for strategy in (sending, keeping)]
    first, second = (load_model(folder, private=with_backbone(1), proxy=with_backbone(1)) for folder in folders)
    assert torch.allclose(first(inputs := torch.eye(3)), second(inputs))


def test_a_private_models_frozen_parameters_are_stored_once(tmp_path):
    seeds = itertools.count()

    def drawn_afresh(model):
        """Each site's first message is among the first two."""
        model[0].load_state_dict(with_backbone(next(seeds) // 2)[0].state_dict())
        return {}

    found = results(tmp_path / "drawn", with_backbone, own=drawn_afresh)
    assert found["score"] == results(tmp_path / "seeded", with_backbone)["score"]
    stored = load_file(next(tmp_path.glob("drawn/*/site-0/state/round-1.safetensors")))
    assert "joined/private/model/1.0.weight" in stored and not [key for key in stored if key.endswith("/0.weight")]


def test_a_frozen_parameter_may_thaw_but_not_freeze_again(tmp_path):
    def frozen_in(*frozen):
        """Two sites answer the handshake, a round and the close."""
        messages = itertools.count()

        def own(model):
            model[0].requires_grad_(not frozen[next(messages) // 2])
            return {"optimizer": SGD(model.parameters(), lr=0.1)}

        return own

    thawed = results(tmp_path / "thawed", with_backbone, own=frozen_in(True, False, False))
    assert thawed["score"] == results(tmp_path / "never", with_backbone, own=frozen_in(False, False, False))["score"]
    assert "cannot be frozen again" in refusal(tmp_path / "again", with_backbone, own=frozen_in(True, False, True))


@pytest.mark.parametrize(
    ("proxy", "said"), [(lambda: with_backbone(1), "frozen parameters are not the server's"), (linear, "differ in")]
)
def test_a_proxy_that_is_not_the_servers_is_refused(proxy, said, tmp_path):
    assert said in refusal(tmp_path, with_backbone, own=lambda _: {"proxy": proxy()})


def test_every_site_is_closed(tmp_path):
    strategy = FedeKD(fraction_evaluate=0.5, min_evaluate_nodes=1, settings=BY_LOSS)
    strategy.start(sites(tmp_path), linear(), 1)
    assert len(strategy.site_results) == len(list(tmp_path.glob("*/*/model/model.json"))) == 2


def test_own_metrics_reach_the_server_and_the_ledger(tmp_path):
    def metrics(outputs, targets):
        loss = nn.functional.cross_entropy(outputs, targets)
        return {"loss": loss, "score": -loss, "undefined": float("nan")}

    strategy = FedeKD(settings=BY_LOSS)
    result = strategy.start(sites(tmp_path, own=lambda _: {"metrics": metrics}), linear(), 1)
    for record, names in (
        (strategy.site_results["site-0"], ("", "local-")),
        (result.evaluate_metrics_clientapp[1], ("", "local-")),
        (result.train_metrics_clientapp[1], ("val-", "val-local-")),
    ):
        assert not [key for key in record if "undefined" in key]
        for name in names:
            assert record[f"{name}loss"] == pytest.approx(record[f"{name}score"]) == -record[f"own-{name}score"]
    last = next(tmp_path.glob("*/site-0/ledger.jsonl")).read_text().splitlines()[-1]
    assert "own-loss" in json.loads(last)["values"]


def test_own_metrics_are_single_numbers(tmp_path):
    assert "one number under each name" in refusal(tmp_path, own=lambda _: {"metrics": lambda x, y: {"all": y}})


@pytest.mark.parametrize(
    ("model", "form", "task"),
    [
        (lambda: linear(1, nn.Sigmoid()), lambda x, y: (x, y), "classification"),
        (Named, lambda x, y: ({"first": x[:1], "rest": x[1:]}, y), "classification"),
        (TwoInputs, lambda x, y: ((x[:1], x[1:]), x[:2]), "regression"),
    ],
)
def test_onnx_gives_the_final_models_outputs(model, form, task, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    settings = {"train.epochs": 1} | ({} if task == "regression" else {"goal.sensitivity": 0.8})
    results(tmp_path, model, {"method": "fedekd-plus", "task": task, "settings": settings}, form=form)
    folder, models = next(tmp_path.glob("*/site-0/model")), {"private": model(), "proxy": model()}
    example, inputs = (next(iter(DataLoader(rows(size, form), size)))[0] for size in (2, 7))
    export_onnx(folder, tmp_path / "model.onnx", example, **models)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    parts = inputs.values() if isinstance(inputs, dict) else inputs if isinstance(inputs, list) else [inputs]
    found = session.run(None, {one.name: part.numpy() for one, part in zip(session.get_inputs(), parts, strict=True)})
    assert found[0] == pytest.approx(load_model(folder, **models)(inputs).detach().numpy(), abs=1e-5)
    assert len(found) == (1 if task == "regression" else 3)


@pytest.mark.parametrize(
    ("outputs", "own", "said"), [(2, UNDIVIDED, "pass validation="), (3, {}, "which of the 3 classes")]
)
def test_a_goal_that_the_close_could_not_meet_is_refused_at_once(outputs, own, said, tmp_path):
    assert said in refusal(tmp_path, lambda: linear(outputs), {"settings": {"goal.balance": True}}, own=lambda _: own)
    assert not list(tmp_path.glob("*/*/state/round-*"))


@pytest.mark.parametrize("method", ["fedproto", "fedkd"])
def test_a_method_that_sends_something_else(method, tmp_path):
    def deep():
        return linear(4, nn.ReLU(), nn.Linear(4, 2))

    strategy = {"method": method, "settings": BY_LOSS | {"task.classes": "no,yes"}}
    assert results(tmp_path, deep, strategy, rounds=2)["delta"] != 0
