"""A column that a site never had is not used by its model, once it is filled."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from support import cli, run, table_experiment

from fedekd_app import load_model, predict
from fedekd_app.config.loading import load_settings
from fedekd_app.data.pool import Pool
from fedekd_app.data.questions import collected_warnings
from fedekd_app.data.site_data import SiteData
from fedekd_app.inference.external_validation import evaluate
from fedekd_app.site.configured.by_patient import by_patient
from fedekd_app.tasks.classification import Classification

pytestmark = pytest.mark.usefixtures("no_pages", "few_trees")

TASK = Classification(classes=("a", "b"), numeric=("age", "dose"), categorical={"ward": ("east", "west")})
#: age, dose, their flags, east, west, no ward.
FILLED, BLANK = torch.tensor([[0.3, 2, 0, 0, 1, 0, 0]]), torch.tensor([[0.3, 0, 0, 1, 0, 0, 1]])


def assembled(inputs, **options):
    pool = Pool(np.array(inputs, float), np.zeros(len(inputs), int))
    rows = {"train": range(2, len(inputs)), "validation": [0], "test": [1]}
    return SiteData.assemble(
        "north", TASK, {name: (pool, np.array(own), None) for name, own in rows.items()}, **options
    )


def test_held_out_rows_are_as_blank_as_the_training_rows():
    with collected_warnings() as found:
        data = assembled([[2, 7, 0], [2, 7, 1], [1, np.nan, np.nan], [3, np.nan, np.nan]])
    assert data.unused == ("dose", "ward") and len(found) == 2 and "'dose' is blank in all training rows" in found[0]
    for split in ("validation", "test"):
        assert data.splits[split].array.tolist() == [[0] * 7]


def test_under_epsilon_one_patients_cell_changes_no_other_patients_row():
    rows = [[2, 7, 0], [2, 7, 1], [1, np.nan, np.nan], [3, np.nan, np.nan]]
    without, with_one = (by_patient(assembled(own, keep_numbers=True), None) for own in (rows, [*rows, [1, 5, 1]]))
    validation = [patients.inputs(torch.tensor([-1])).tolist() for patients in (without, with_one)]
    assert validation[0] == validation[1] == [[2, 7, 0, 0, 1, 0, 0]]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("blank")
    file = table_experiment(folder, head='rounds = 2\nmethod = "fedekd-plus"\ntrain.epochs = 1')
    filled = pd.read_csv(folder / "north.csv").assign(patient=[f"p{n}" for n in range(60)])
    filled.to_csv(folder / "filled.csv", index=False)
    filled.assign(dose=None, ward=None).to_csv(folder / "north.csv", index=False)
    filled.drop(columns=["dose", "ward"]).to_csv(folder / "absent.csv", index=False)
    run(folder / "out", load_settings(file))
    return folder


def test_filled_blank_and_absent_give_one_prediction(finished):
    model, files = finished / "out/sites/north/model", [finished / f"{name}.csv" for name in ("north", "absent")]
    with collected_warnings() as said:
        filled = predict(model, finished / "filled.csv")
    assert [text for text in said if "ignored" in text] == [
        f"{finished / 'filled.csv'} has values in column {name!r}, but the model goes without it, so they are ignored"
        for name in ("dose", "ward")
    ]
    assert not filled.outside.any()
    outputs = evaluate(model, finished / "filled.csv", {}).scored.outputs["final"]
    for file in files:
        with collected_warnings() as said:
            assert np.array_equal(predict(model, file).probabilities, filled.probabilities) and not said
        assert np.array_equal(evaluate(model, file, {}).scored.outputs["final"], outputs)
    assert "from the columns age.\n\nIt ignores dose, ward" in (model / "card.md").read_text()


def test_the_module_ignores_them_at_that_site_only(finished):
    folder = finished / "out/sites/north/model"
    assert torch.equal((model := load_model(folder))(FILLED), model(BLANK))
    south = load_model(finished / "out/sites/south/model")
    assert not torch.equal(south(FILLED), south(BLANK))


def test_a_model_from_before_still_reads_such_a_column(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("stored") / "version-2.zip", tmp_path)
    card = json.loads((file := tmp_path / "finished/sites/north/model/model.json").read_text())
    file.write_text(json.dumps(card | {"scaling": card["scaling"] | {"dose": [0, 1e300]}}))  # as if it had been blank
    pd.read_csv(tmp_path / "north.csv").assign(dose=None).to_csv(tmp_path / "blank.csv", index=False)
    filled, blank = (predict(file.parent, tmp_path / name).probabilities for name in ("north.csv", "blank.csv"))
    assert not np.allclose(filled, blank)


@pytest.mark.slow
def test_onnx_ignores_them(finished, tmp_path):
    import onnxruntime

    cli("export", finished / "out/sites/north/model", "--out", tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    filled, blank = session.run(None, {"inputs": torch.cat([FILLED, BLANK]).numpy()})[0]
    assert np.array_equal(filled, blank)


@pytest.mark.slow
@pytest.mark.parametrize("keeps", [False, True])
def test_the_next_run_uses_a_column_that_is_now_filled_unless_it_keeps_the_old_model(keeps, finished, monkeypatch):
    def decide(fold, teams, outputs, labels):
        if keeps:
            teams["final"], outputs["final"] = teams["previous"], outputs["previous"]

    monkeypatch.setattr("fedekd_app.site.final_exchange._decide", decide)
    changes = {"earlier": {"dir": finished / "out"}, "sites": {"north": {"data": str(finished / "filled.csv")}}}
    run(out := finished / f"next-{keeps}", load_settings(finished / "experiment.toml", changes))
    assert json.loads((out / "sites/north/model/model.json").read_text())["unused"] == ["dose", "ward"] * keeps
