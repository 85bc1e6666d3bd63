"""The Python interface: `run`, DataFrames wherever a table goes, and a model among scikit-learn's tools."""

import shutil
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from support import TABLE_TASK, class_folders, table, table_experiment, weights_in

import fedekd_app
from fedekd_app import FedeKDError
from fedekd_app.config.loading import load_settings
from fedekd_app.data.tables.formats.frames import csv_of

SETTINGS = tomllib.loads(TABLE_TASK) | {"rounds": 2, "train.epochs": 1}


def awkward(frame):
    """The same table, in the types and with the index that an analysis leaves it with."""
    kinds = {"age": "Int64", "dose": "float32", "ward": "category", "outcome": "string"}
    return frame.astype(kinds).set_axis([7, 3] * (len(frame) // 2))


@pytest.fixture(scope="module")
def frames(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")
    frames = {name: pd.read_csv(table(folder / "one.csv", seed=seed)) for seed, name in enumerate(("north", "south"))}
    frames["north"].loc[3, "age"] = frames["north"].loc[4, "ward"] = np.nan
    return frames


@pytest.fixture(scope="module")
def result(frames, tmp_path_factory):
    sites = {name: awkward(frame) for name, frame in frames.items()}
    return fedekd_app.run(SETTINGS, tmp_path_factory.mktemp("run"), sites=sites, quiet=True)


def test_a_frame_of_any_types_has_the_cells_of_a_clean_file():
    frame = pd.DataFrame(
        {
            "id": pd.array([2**60 + 1, None], "Int64"),
            "heat": np.array([36.6, np.nan], np.float32),
            "ratio": pd.array([1.234, None], "Float64"),
            "smokes": pd.array([True, None], "boolean"),
            "grade": pd.Categorical([None, 2]),
            "seen": pd.to_datetime(["2020-03-01", None]),
            7: [["a", "b"], 'x,"y"'],
        },
        pd.MultiIndex.from_tuples([("p1", 5), ("p1", 5)], names=["patient", None]),
    )
    assert csv_of(frame).splitlines() == [
        "patient,id,heat,ratio,smokes,grade,seen,7",
        "p1,1152921504606846977,36.6,1.2340,True,,2020-03-01,a|b",
        'p1,,,,,2,,"x,""y"""',
    ]


@pytest.mark.slow
def test_a_run_on_frames_is_that_on_their_files(result, frames, tmp_path):
    file = table_experiment(tmp_path, head="rounds = 2\ntrain.epochs = 1")
    frames["north"].to_csv(tmp_path / "other.csv", index=False)
    same = fedekd_app.run(load_settings(file), tmp_path / "out", sites={"north": tmp_path / "other.csv"}, quiet=True)
    assert weights_in(same.path) == weights_in(result.path)
    assert result.verdicts.loc["south", "delta"] == same.sites["south"].score - same.sites["south"].local_score
    assert "<table" in result._repr_html_() and "<img" in result._repr_html_() and "site mean" in repr(result)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda frame: frame.drop(columns="dose"), "site north: the DataFrame has no column 'dose'"),
        (lambda frame: frame.assign(ward=["east", "roof"] * 30), "the DataFrame, row 2, column 'ward': 'roof'"),
        (lambda frame: frame[:0], "site north: the DataFrame has no rows"),
        (lambda frame: frame["age"], "sites.north.data: should be a DataFrame or a path, not Series"),
    ],
)
def test_a_bad_frame_is_named_and_leaves_nothing_behind(change, cause, frames, tmp_path):
    with pytest.raises(FedeKDError, match=cause):
        fedekd_app.run(SETTINGS, tmp_path / "out", sites=frames | {"north": change(frames["north"])})
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_model_takes_a_frame_as_it_takes_the_file(result, frames, tmp_path):
    model, frame = shutil.copytree(result.model_dir("south"), tmp_path / "model"), awkward(frames["north"])
    frames["north"].to_csv(file := tmp_path / "north.csv", index=False)
    found, expected = (fedekd_app.predict(model, inputs).to_frame() for inputs in (frame, file))
    assert found.index.equals(frame.index) and found.to_numpy().tolist() == expected.to_numpy().tolist()
    first, second = fedekd_app.evaluate(model, frame), fedekd_app.evaluate(model, file, tmp_path / "out")
    assert first.scores == second.scores and first.diagnostics.equals(second.diagnostics)
    assert first.figures.keys() == second.figures.keys() and "<img" in first._repr_html_()
    chosen = [fedekd_app.threshold(model, inputs, sensitivity=0.9).probabilities for inputs in (frame, file)]
    assert chosen[0] == chosen[1]
    called = fedekd_app.predict(model, frame).to_frame()
    assert (called["p_ill"] > chosen[0]["ill"]).equals(called["prediction"] == "ill")
    with pytest.raises(FedeKDError, match="a DataFrame, an array of images or a path, not list"):
        fedekd_app.predict(model, [1, 2])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_loaded_model_is_a_module_and_a_fitted_classifier(result, frames):
    from sklearn.calibration import CalibrationDisplay
    from sklearn.inspection import PartialDependenceDisplay, permutation_importance
    from sklearn.metrics import RocCurveDisplay, roc_auc_score

    model, frame = result.model("north"), frames["south"].astype({"age": float})
    inputs, truth = frame[["ward", "dose", "age"]], frame["outcome"]
    assert isinstance(model, torch.nn.Module) and model(torch.zeros(3, 7)).shape == (3, 2)
    ill = fedekd_app.predict(result.model_dir("north"), frame).to_frame()["p_ill"]
    assert model.classes_.tolist() == ["ill", "well"] and model.predict_proba(inputs)[:, 0].tolist() == ill.tolist()
    drawn = RocCurveDisplay.from_estimator(model, inputs, truth, pos_label="ill")
    assert drawn.roc_auc == pytest.approx(roc_auc_score(truth == "ill", ill)) and drawn.roc_auc > 0.9
    assert CalibrationDisplay.from_estimator(model, inputs, truth, pos_label="ill").y_prob.tolist() == ill.tolist()
    curves = PartialDependenceDisplay.from_estimator(
        model, inputs, ["age", "ward"], categorical_features=["ward"], grid_resolution=3
    )
    assert (np.diff(curves.pd_results[0].average[0]) < 0).all(), "the older, the less likely to be well"
    for scoring in (None, "roc_auc"):
        assert permutation_importance(model, inputs, truth, scoring=scoring, n_repeats=1).importances_mean.argmax() == 2
    assert len(model.predict(inputs.reindex([0, 999]))) == 2, "an empty row is a row"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("task", "outcome"),
    [
        ({"kind": "regression"}, lambda frame: frame["days"]),
        ({"classes": ["False", "True"]}, lambda frame: frame["age"] > 55),
        ({"classes": ["10", "9"]}, lambda frame: 9 + (frame["age"] > 55)),
    ],
)
def test_predictions_have_the_outcomes_own_type(task, outcome, frames, tmp_path, no_pages):
    frame = frames["south"].assign(y=outcome(frames["south"]), age=lambda frame: frame["age"] + frame["dose"] * 3)
    settings = {"task": task | {"target": "y", "numeric": ["age", "dose"]}, "rounds": 6, "twin": False}
    model = fedekd_app.run(settings, tmp_path, sites={"one": frame}, quiet=True).model("one")
    assert model.predict(frame).dtype.kind == frame["y"].dtype.kind and model.score(frame, frame["y"]) > 0.8


@pytest.mark.slow
def test_an_interrupted_run_resumes_without_its_frames(result, frames, tmp_path, monkeypatch, no_pages):
    def interrupt(notice):
        if notice.startswith("round 1/"):
            raise KeyboardInterrupt

    monkeypatch.setattr("fedekd_app.api.rehearsal._print_warnings", interrupt)
    with pytest.raises(KeyboardInterrupt):
        fedekd_app.run(SETTINGS, tmp_path, sites=frames, quiet=True)
    with pytest.raises(FedeKDError, match="already holds a result"):
        fedekd_app.run(SETTINGS, tmp_path, sites=frames | {"south": frames["south"][:50]})
    assert len(list(tmp_path.glob("frames/*.csv"))) == 2
    assert weights_in(fedekd_app.run(out=tmp_path, resume=True).path) == weights_in(result.path)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_other_kinds_of_model_give_their_own_outputs(frames, tmp_path, no_pages):
    frame = frames["south"].assign(
        old=lambda rows: rows["age"] > 55, high=lambda rows: rows["dose"] > 2, died=[1, 1, 0] * 20
    )
    frame["time"] = 100 - frame["age"]

    def model(**task):
        settings = {"task": task | {"numeric": ["age", "dose"]}, "rounds": 4, "twin": False, "analyses": []}
        return fedekd_app.run(settings, tmp_path / task["kind"], sites={"one": frame}, quiet=True).model("one")

    assert model(kind="multi-label", classes=["old", "high"]).score(frame, frame[["old", "high"]]) > 0.8
    survival = model(kind="survival", time="time", event="died", horizons=[20, 40, 50])
    assert np.corrcoef(survival.predict(frame), frame["age"])[0, 1] > 0.8
    assert survival.predict_proba(frame).shape == (60, 3)


@pytest.mark.slow
def test_a_frame_may_list_images(tmp_path, monkeypatch, no_pages):
    monkeypatch.chdir(tmp_path)
    files = sorted(class_folders(Path("scans"), "ab").glob("*/*"))
    frame = pd.DataFrame({"image": files, "label": [file.parent.name for file in files]})
    settings = {
        "task": {"classes": ["a", "b"], "image": [1, 12, 12]},
        "model.private": "linear",
        "model.proxy": "linear",
    }
    result = fedekd_app.run(settings | {"rounds": 1}, sites={"one": frame}, quiet=True)
    assert result.path.parent == tmp_path / "results"
    assert fedekd_app.predict(result.model_dir("one"), frame).ids == list(map(str, files))
    assert fedekd_app.evaluate(result.model_dir("one"), frame).n_test == 30
