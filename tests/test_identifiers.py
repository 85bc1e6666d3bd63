"""A prediction can be joined back to its patient, and says when its input is out of range."""

import pandas as pd
import pytest
from support import class_folders, cli, run, table, table_experiment

from fedekd_app import FedeKDError, predict
from fedekd_app.config.loading import load_settings
from fedekd_app.inference.external_validation import evaluate

pytestmark = pytest.mark.usefixtures("no_pages")


def read(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("patients")
    file = table_experiment(folder, ("north",), 'rounds = 1\nmethod = "local"\nfolds = 2\ntrain.epochs = 1')
    rows = read(folder / "north.csv").assign(Chart=[f"MRN-{row // 2:03}" for row in range(60)])
    rows.to_csv(folder / "north.csv", index=False)
    run(folder / "out", load_settings(file, {"sites": {"north": {"patient": "Chart"}}}))
    return folder


def test_test_csv_has_the_patient_and_the_fold_and_keeps_them(finished):
    home, charts = finished / "out/sites/north", read(finished / "north.csv").Chart
    for _ in range(2):
        tested = read(home / "test.csv")
        assert list(tested) == ["id", "label", "prediction", "weight", "patient", "fold", "p_well", "p_ill"]
        assert tested.patient.tolist() == charts[tested.id.astype(int)].tolist()
        assert set(tested.fold) == {"1", "2"} and (tested.groupby("patient").fold.nunique() == 1).all()
        cli("threshold", home / "model", "--balance")


def test_predict_names_the_patient_and_each_column_that_is_out_of_range(finished, tmp_path):
    rows, model = read(finished / "north.csv")[:4], finished / "out/sites/north/model"
    rows.loc[1, "age"], rows.loc[2, ["age", "ward"]], rows.loc[3, "Chart"] = "999", ("-500", ""), "=1+1"
    rows.to_csv(tmp_path / "new.csv", index=False)
    cli("predict", model, tmp_path / "new.csv", "--out", tmp_path / "p.csv")
    found = read(tmp_path / "p.csv")
    assert list(found) == ["id", "prediction", "p_well", "p_ill", "patient", "outside"]
    assert found.patient.tolist() == ["MRN-000", "MRN-000", "MRN-001", "'=1+1"]
    assert found.outside.tolist() == ["", "age", "age|ward", ""]

    rows.drop(columns="Chart").to_csv(tmp_path / "new.csv", index=False)
    cli("predict", model, tmp_path / "new.csv", "--out", tmp_path / "p.csv")
    assert "patient" not in read(tmp_path / "p.csv")
    assert predict(model, tmp_path / "new.csv").outside.tolist() == [False, True, True, False]
    (tmp_path / "p.csv").write_bytes((tmp_path / "p.csv").read_bytes().replace(b",\r\n", b",checked\r\n"))
    with pytest.raises(FedeKDError, match="was edited since"):
        cli("predict", model, tmp_path / "new.csv", "--out", tmp_path / "p.csv")


def test_the_sites_own_file_is_evaluated_on_the_rows_that_it_marks_as_test(finished, tmp_path):
    own, model = read(finished / "north.csv"), finished / "out/sites/north/model"
    later = read(table(tmp_path / "t.csv", 12, seed=5)).assign(Chart=[f"New {row}" for row in range(12)], split="test")
    pd.concat([own.assign(split="train"), later]).to_csv(tmp_path / "t.csv", index=False)
    assert evaluate(model, tmp_path / "t.csv", {}).scored.patient_ids == later.Chart.tolist()
    later.assign(split=["train", "test"] * 6).to_csv(tmp_path / "t.csv", index=False)
    assert len(evaluate(model, tmp_path / "t.csv", {}).scored) == 12


def test_images_patients_come_from_the_pattern_or_the_list(tmp_path):
    for image in list(class_folders(tmp_path / "north", "ab", 10).rglob("*.png")):
        image.rename(image.with_stem(f"P{image.stem.upper()}_left"))
    site = {"data": str(tmp_path / "north"), "patient-pattern": r"(P\w\d+)_"}
    settings = {"rounds": 1, "method": "local", "model": {"private": "linear"}, "sites": {"north": site}}
    run(tmp_path / "out", load_settings(None, settings | {"task": {"classes": ["a", "b"], "image": [1, 12, 12]}}))
    tested, model = read(tmp_path / "out/sites/north/test.csv"), tmp_path / "out/sites/north/model"
    assert tested.patient.tolist() == [name[2:5] for name in tested.id]
    assert predict(model, tmp_path / "north/b").patients[:2] == ["PB0", "PB1"]
    assert predict(model, class_folders(tmp_path / "south", "a", 1)).patients is None

    card = model / "model.json"
    card.write_text(card.read_text().replace(r'"patient-pattern": "(P\\w\\d+)_"', '"patient": "who"'))
    (tmp_path / "north/list.csv").write_text("who,image\nAnn,b/PB3_left.png\nBo,a/PA3_left.png\n")
    assert predict(model, tmp_path / "north/list.csv").patients == ["Ann", "Bo"]


@pytest.fixture(scope="module")
def foreign(tmp_path_factory):
    """A site with its own unit for age, whose word for the west ward is the task's word for the other."""
    folder = tmp_path_factory.mktemp("foreign")
    file = table_experiment(folder, ("north",), 'rounds = 1\nmethod = "local"\ntrain.epochs = 1')
    (usual := pd.read_csv(folder / "north.csv")).to_csv(folder / "usual.csv", index=False)
    wards = usual.ward.map({"east": "oost", "west": "east"})
    usual.assign(age=usual.age * 12, ward=wards).to_csv(folder / "north.csv", index=False)
    own = {"units": {"age": {"divide": 12}}, "values": {"ward": {"oost": "east", "east": "west"}}}
    run(folder / "out", load_settings(file, {"sites": {"north": own}}))
    return folder


def test_a_file_in_the_tasks_own_coding_is_not_recoded_in_silence(foreign):
    model = foreign / "out/sites/north/model"
    with pytest.raises(FedeKDError, match="'west' is not in the site's coding, where 'east' stands for 'west'"):
        predict(model, foreign / "usual.csv")
    assert "age" in predict(model, foreign / "usual.csv", site_keys={"values": {}}).outside_in
    cli("predict", model, foreign / "usual.csv", "--out", foreign / "p.csv", "--set", "values={}", "--set", "units={}")
    assert pd.read_csv(foreign / "p.csv").p_ill.tolist() == pytest.approx(
        predict(model, foreign / "north.csv").probabilities[:, 1]
    )
