"""Rows that are held out teach nothing, and choose nothing that they then judge."""

import json
from dataclasses import replace

import pandas as pd
import pytest
import torch
from support import run, scores, table, table_experiment, weights_in
from test_consensus import features, federate

from fedekd_app.config.loading import load_settings
from fedekd_app.distill import CLASSIFICATION
from fedekd_app.methods import consensus
from fedekd_app.training.linear import PENALTIES

pytestmark = pytest.mark.usefixtures("no_pages", "few_trees")


def test_the_consensus_teacher_knows_nothing_of_the_validation_labels(monkeypatch):
    """The penalty is one choice among eight that all held-out rows share, so it is fixed here."""
    teachers = []
    monkeypatch.setattr(consensus, "blend_of_penalties", lambda *_: torch.eye(len(PENALTIES))[2])
    monkeypatch.setattr(consensus, "backward", lambda config, state, proxy, *_: teachers.append(proxy))
    own, other = features(60, 0, CLASSIFICATION), features(60, 1, CLASSIFICATION)
    last = []
    for flipped in (None, 0, 1):
        targets = own.targets if flipped is None else own.targets.where(own.folds != flipped, 1 - own.targets)
        federate([replace(own, targets=targets), other], CLASSIFICATION, 4)
        last.append(teachers[-1][1].weight)
    assert torch.allclose(last[0], last[1], atol=1e-6) and not torch.allclose(last[0], last[2], atol=0.01)


@pytest.mark.parametrize(
    "head",
    [
        'method = "fedekd-plus"',
        pytest.param('method = "fedekd"\npersonalize.fall-back = true', marks=pytest.mark.slow),
        pytest.param('method = "fedavg-ft"', marks=pytest.mark.slow),
    ],
)
def test_scrambling_the_test_labels_changes_no_model_and_no_threshold(head, tmp_path):
    head += '\nrounds = 2\ngoal.sensitivity = 0.8\nmodel.private = "mlp-small"\ntrain.epochs = 1'
    file, found = table_experiment(tmp_path, head=head), []
    for out in (tmp_path / "true", tmp_path / "scrambled"):
        for seed, name in enumerate(("north", "south")):
            rows = pd.read_csv(table(tmp_path / f"{name}.csv", 90, seed))
            rows["split"] = ["train", "validation", "test"] * 30
            if found:
                tested = rows["split"] == "test"
                rows.loc[tested, "outcome"] = rows["outcome"][tested].sample(frac=1, random_state=0).to_numpy()
            rows.to_csv(tmp_path / f"{name}.csv", index=False)
        result = run(out, load_settings(file))
        cards = sorted(out.glob("sites/*/model/model.json"))
        points = [json.loads(card.read_text())["operating_point"] for card in cards]
        found.append((weights_in(out), [point["thresholds"] for point in points], scores(result)))
    (weights, thresholds, true), (same_weights, same_thresholds, scrambled) = found
    assert weights == same_weights and thresholds == same_thresholds and len(thresholds) == 2 and all(thresholds)
    assert all(true[name] != scrambled[name] for name in true)
