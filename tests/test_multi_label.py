"""Several labels a sample, some of them masked: from the label file to a prediction."""

import csv
import json
import math
import re

import numpy as np
import pandas as pd
import pytest
import torch
from flwr.app import ArrayRecord
from flwr.clientapp import ClientApp
from support import class_folders, cli, run
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fedekd_app import FedeKD, FedeKDError, predict, respond
from fedekd_app.config.catalogue import METHODS
from fedekd_app.config.loading import cache_dir, expand, load_settings
from fedekd_app.config.site import Site
from fedekd_app.data.questions import collected_warnings
from fedekd_app.data.sources import read_labelled
from fedekd_app.distill import CLASSIFICATION, MULTI_LABEL, energies
from fedekd_app.federation.direct import DirectGrid
from fedekd_app.tasks.multi_label import MultiLabel

NAN = math.nan
TASK = MultiLabel(classes=("Edema", "Mass"), image=(1, 8, 8))


def test_a_masked_label_adds_no_loss_and_no_gradient():
    outputs = torch.tensor([[math.log(3), 5.0, 0.0], [1e4, -1e4, 0.0]], requires_grad=True)
    losses = MULTI_LABEL.loss(outputs, torch.tensor([[1, NAN, 0], [-1, NAN, NAN]]))
    losses.sum().backward()
    assert losses.tolist() == pytest.approx([-math.log(0.75 * 0.5), 0])
    np.testing.assert_allclose(outputs.grad, [[-0.25, 0, 0.5], [0, 0, 0]], atol=1e-6)
    prior = MULTI_LABEL.prior(torch.tensor([[1, NAN], [1, 0], [0, -1]]), 2)
    assert prior.exp().tolist() == pytest.approx([3 / 2, 1 / 2])


def test_two_labels_are_distilled_and_gated_as_their_four_combinations():
    private, proxy = torch.randn(2, 5, 2, generator=torch.Generator().manual_seed(0))
    combinations = torch.tensor([[0.0, 0, 1, 1], [0, 1, 0, 1]])
    joint = private @ combinations, proxy @ combinations
    torch.testing.assert_close(MULTI_LABEL.distance(private, proxy, 2.0), CLASSIFICATION.distance(*joint, 2.0))
    torch.testing.assert_close(MULTI_LABEL.energy(private, proxy), CLASSIFICATION.energy(*joint))
    sure, unsure = (energies.View(torch.tensor([[odds, -odds]])) for odds in (1e4, 0.1))
    assert MULTI_LABEL.energy(sure.outputs, -sure.outputs).isfinite()
    for energy in (energies.entropy, energies.margin):
        assert energy(MULTI_LABEL, sure, sure) < energy(MULTI_LABEL, sure, unsure)


def targets(tmp_path, lines, **site):
    if not (tmp_path / "a").exists():
        class_folders(tmp_path, "a", 3)
    (tmp_path / "l.csv").write_text("\n".join(lines))
    return read_labelled(tmp_path / "l.csv", TASK, Site(**site), cache_dir()).targets


def test_blank_and_uncertain_labels_are_masked_unless_the_site_maps_them(tmp_path):
    rows = ["image,Mass,Edema", "a0,1.0,", "a1,-1.0,0.0", "a2,,"]
    np.testing.assert_array_equal(targets(tmp_path, rows), [[NAN, 1], [0, NAN], [NAN, NAN]])
    assert len(targets(tmp_path, rows, skip_unlabelled=True)) == 2
    assert targets(tmp_path, rows, labels={"": "0", "-1": "1"}).tolist() == [[0, 1], [0, 1], [0, 0]]
    np.testing.assert_array_equal(targets(tmp_path, ["image,Mass", "a0,yes"]), [[NAN, 1]])
    with pytest.raises(FedeKDError, match="line 2, column 'Mass': '2' is not 1, 0"):
        targets(tmp_path, ["image,Mass", "a0,2"])


def test_a_finding_that_the_task_lacks_is_named(tmp_path):
    with collected_warnings() as found:
        listed = targets(tmp_path, ["image,label", "a0,mass|Hernia", "a1,\"['Edema', 'Mass']\"", "a2,"])
    np.testing.assert_array_equal(listed, [[0, 1], [1, 1], [NAN, NAN]])
    assert "lists Hernia" in found[0]
    rows = ["image,label", "a0,Mass|Oedema"]
    with pytest.raises(FedeKDError, match="lists Oedema, which the task lacks, and never Edema"):
        targets(tmp_path, rows)
    assert targets(tmp_path, rows, labels={"Oedema": "Edema"}).tolist() == [[1, 1]]


def test_an_npz_with_several_labels(tmp_path):
    np.savez(tmp_path / "x.npz", train_images=np.full((2, 8, 8), 99, np.uint8), train_labels=[[1, 1], [-1, 0]])
    pool = read_labelled(tmp_path / "x.npz", TASK, Site(), cache_dir())
    np.testing.assert_array_equal(pool.targets, [[1, 1], [NAN, 0]])


def experiment(folder, changes):
    """Each label is the sign of one input."""
    for seed, name in enumerate(("north", "south")):
        rng = np.random.default_rng(seed)
        inputs = rng.normal(size=(60, 2))
        marks = np.where(rng.random((60, 2)) < 0.2, NAN, inputs > 0)
        rows = pd.DataFrame(np.hstack([inputs, marks]), columns=["x", "y", "a", "b"]).assign(sex=["F", "<M>"] * 30)
        rows.to_csv(folder / f"{name}.csv", index=False)
    usual = {
        "rounds": 1,
        "task": {"kind": "multi-label", "classes": ["a", "b"], "numeric": ["x", "y"]},
        "model": {"private": "linear", "proxy": "linear"},
        "train": {"lr": 0.5, "epochs": 4, "batch-size": 18},
        "sites": {name: {"data": str(folder / f"{name}.csv"), "groups": ["sex"]} for name in ("north", "south")},
    }
    return load_settings(None, expand(usual | changes))


@pytest.mark.parametrize("method", [name for name in METHODS if name != "fedproto"])
@pytest.mark.usefixtures("no_pages", "few_trees")
def test_every_method_learns_the_labels(method, tmp_path):
    settings = experiment(tmp_path, {"method": method})
    result = run(tmp_path / "out", settings, twins=tmp_path / "twins")
    assert result["metric"] == "auroc" and result["summary"]["mean_score"] > 0.8
    assert all(site["delta_interval"] for site in result["sites"].values())


@pytest.mark.slow
def test_from_folds_to_the_page_and_a_prediction(tmp_path):
    changes = {"method": "fedekd-plus", "folds": 2, "task.metric": "balanced-accuracy"}
    run(tmp_path / "out", experiment(tmp_path, changes))
    home, rows = tmp_path / "out/sites/north", pd.read_csv(tmp_path / "north.csv")
    with (home / "test.csv").open() as file:
        tested = {int(row["id"]): row for row in csv.DictReader(file)}
    assert [tested[row]["sex"] for row in range(60)] == rows["sex"].tolist()
    assert tested[rows.query("a == 1 and b != b").index[0]]["label"] == "a|b?"

    def balanced(label, group):
        calls = group.index.map(lambda row: label in tested[row]["prediction"])
        return np.mean([np.mean(calls[group[label] == truth] == truth) for truth in (0, 1)])

    group = json.loads((home / "verdict.json").read_text())["groups"]["sex"]["F"]
    assert group["score"] == pytest.approx(np.mean([balanced(label, rows[::2]) for label in "ab"]))
    assert "<td>&lt;M&gt;</td><td>30</td>" in (home / "report.html").read_text()
    (tmp_path / "new.csv").write_text("x,y\n3,3\n3,-3\n-3,-3\n")
    found = predict(home / "model", tmp_path / "new.csv")
    assert found.predictions == ["a|b", "a", ""] and found.probabilities[0].sum() > 1.5


def test_check_counts_the_masked_labels(tmp_path):
    experiment(tmp_path, {})
    (tmp_path / "e.toml").write_text(
        'task = { kind = "multi-label", classes = ["a"], numeric = ["x"] }\nsites.north.data = "north.csv"'
    )
    counts = next(line for line in cli("check", tmp_path / "e.toml").splitlines() if line.startswith("a "))
    figures, labels = list(map(int, re.findall(r"\d+", counts))), pd.read_csv(tmp_path / "north.csv")["a"]
    assert sum(figures) == labels.sum() + labels.isna().sum() and "masked" in counts


def test_your_own_app(tmp_path, capsys):
    app, inputs = ClientApp(), torch.randn(48, 2, generator=torch.Generator().manual_seed(0))
    loader = DataLoader(TensorDataset(inputs, (inputs > 0).float()), 16)

    @app.train()
    @app.query()
    @app.evaluate()
    def answer(message, context):
        models = {"private": nn.Linear(2, 2), "proxy": nn.Linear(2, 2)}
        return respond(message, context, **models, train=loader, test=loader, state_dir=tmp_path)

    def start(task):
        strategy = FedeKD(task=task, settings={"train.lr": 0.3})
        strategy.start(DirectGrid.simulating(app, 2), ArrayRecord(nn.Linear(2, 2).state_dict()), 1)
        return strategy.site_results

    assert start("multi-label")["site-0"]["score"] > 0.9
    with pytest.raises(FedeKDError, match="cannot use its data"):
        start("classification")
    assert 'task="multi-label"' in capsys.readouterr().err
