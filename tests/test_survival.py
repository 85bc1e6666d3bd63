"""The time to an event: its loss, its metrics, its files, and a federation from `init` to a prediction."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from drafting import drafted
from PIL import Image
from support import cli, run, weights_in
from tabular import read, saved
from test_resume import interrupted

from fedekd_app import predict
from fedekd_app.config.loading import expand, load_settings, read_task
from fedekd_app.errors import DataError, SettingsError
from fedekd_app.evaluation import hazards, prognosis
from fedekd_app.evaluation.intervals import compare
from fedekd_app.evaluation.metrics import METRICS, Labels

KEYS = {"kind": "survival", "time": "days", "event": "died", "horizons": [180, 365], "numeric": ["age", "marker"]}
TASK = read_task(KEYS)


def patients(seed=0, rows=150, hazard=1.0):
    """The log hazard rises by 0.8 a deviation of age, and falls by 0.5 with the marker."""
    rng = np.random.default_rng(seed)
    age, marker = rng.normal(65, 10, rows).round(), rng.normal(0, 1, rows).round(2)
    event = rng.exponential(500 / hazard * np.exp(0.5 * marker - 0.08 * (age - 65)))
    censoring = rng.uniform(50, 900, rows)
    outcome = {"days": np.ceil(np.minimum(event, censoring)), "died": (event <= censoring).astype(int)}
    return pd.DataFrame({"age": age, "marker": marker, **outcome})


def true_risk(frame):
    return (0.08 * (frame.age - 65) - 0.5 * frame.marker).to_numpy()


def labelled(frame, **more):
    return Labels(TASK, frame[["days", "died"]].to_numpy(float), **more)


def test_the_loss_is_coxs_and_its_slope_sees_only_the_rows_in_use():
    frame = patients(rows=30)
    targets, outputs = torch.tensor(labelled(frame).targets), torch.tensor(true_risk(frame)).float()
    untied = targets + torch.arange(30)[:, None] * torch.tensor([1e-3, 0])
    cox = hazards.partial_likelihood(outputs.double().numpy()[:, None], untied.numpy(), np.ones(1)).value
    assert float(TASK.loss((outputs - outputs.mean())[:, None], untied).sum()) == pytest.approx(-cox, rel=1e-5)

    targets[:, 0] = (targets[:, 0] / 100).ceil()
    used = torch.stack([torch.arange(30) % 3 > 0, targets[:, 0] < 5])
    slopes, weights = (
        of((outputs + 1).expand(2, 1, 30), targets, used[:, None].float()) for of in (TASK.slope, TASK.weight)
    )
    for rows, slope, weight in zip(used, slopes[:, 0], weights[:, 0], strict=True):
        total = lambda own: TASK.loss(own[rows, None], targets[rows]).sum()  # noqa: B023, E731
        assert slope == pytest.approx(torch.autograd.functional.jacobian(total, outputs + 1), abs=1e-5)
        assert float(weight.sum()) == pytest.approx(float(targets[rows, 1].sum()))


def test_under_epsilon_a_patients_slope_is_the_events_expected_less_those_had_in_each_piece():
    targets = torch.tensor([[0.0, 1], [365, 1], [547.5, 0], [9000, 1]], dtype=torch.float64)
    slopes = TASK.lone_slope(torch.full((1, 6, 4), np.log(4)), targets)[0].T
    year = [1 / 16, 3 / 16, 1 / 4, 1 / 2]
    expected = [[-1, 0, 0, 0, 0, 0], [*year[:3], -1 / 2, 0, 0], [*year, 1 / 2, 0], [*year, 1, 2]]
    assert slopes.numpy() == pytest.approx(np.array(expected), abs=1e-6)


def test_the_metrics_are_those_of_their_definitions():
    from lifelines import CoxPHFitter, KaplanMeierFitter
    from lifelines.utils import concordance_index

    frame = patients()
    labels, risk, (times, events) = labelled(frame), true_risk(frame).round(1), labelled(frame).targets.T
    assert METRICS["harrell-c"].of(labels, risk[:, None]) == pytest.approx(concordance_index(times, -risk, events))

    censoring = KaplanMeierFitter().fit(times + 0.1 * (1 - events), 1 - events)
    followed = lambda at: censoring.survival_function_at_times(at - 0.5).to_numpy()  # noqa: E731
    later = (times[:, None] < times) | ((times[:, None] == times) & (events == 0))
    weights = later * (events * (times <= 365) / followed(times) ** 2)[:, None]
    uno = np.average((np.sign(risk[:, None] - risk) + 1) / 2, weights=weights)
    assert METRICS["uno-c"].of(labels, risk[:, None]) == pytest.approx(uno)

    log_hazards, briers = risk[:, None] + np.log([0.4, 0.7]), []
    for column, horizon in zip(log_hazards.T, TASK.horizons, strict=True):
        free, had = np.exp(-np.exp(column)), events * (times <= horizon)
        briers.append(
            np.mean(
                had * free**2 / followed(times) + (1 - had) * (times >= horizon) * (1 - free) ** 2 / followed(horizon)
            )
        )
        found = prognosis.at_horizon(labels, column, horizon)
        cox = CoxPHFitter().fit(pd.DataFrame({"x": column, "time": times, "had": had}), "time", "had")
        observed = 1 - KaplanMeierFitter().fit(times, events).predict(horizon)
        assert (found.brier, found.calibration_ratio) == pytest.approx((briers[-1], observed / (1 - free.mean())))
        assert found[-2:] == pytest.approx((cox.params_["x"], cox.standard_errors_["x"]), abs=1e-4)
    assert METRICS["brier"].of(labels, log_hazards) == pytest.approx(np.mean(briers))


def test_a_patients_influence_on_c_is_what_their_weight_does_to_it_and_pairs_stay_within_folds():
    frame, folds = patients(rows=40), np.arange(40) % 2
    risk = true_risk(frame)[:, None]
    found = METRICS["harrell-c"].measure(labelled(frame, folds=folds), risk)
    heavier = [labelled(frame, folds=folds, weights=1 + 1e-5 * row) for row in np.eye(40)]
    moved = [(METRICS["harrell-c"].of(labels, risk) - found.value) / 1e-5 for labels in heavier]
    assert found.influence == pytest.approx(moved, abs=1e-6)
    assert METRICS["harrell-c"].of(labelled(frame, folds=folds), risk + 9 * folds[:, None]) == found.value


def test_curves_are_on_a_grid_whatever_the_times_of_the_events():
    frame = patients()
    risk = true_risk(frame)[:, None]
    groups = prognosis.risk_groups(labelled(frame), risk, risk + np.array([-1, 0]), TASK.horizons)
    assert groups["low"]["times"] == pytest.approx(sorted([180, *np.linspace(0, 365, 13)]))
    assert groups["low"]["observed"][6] < groups["middle"]["observed"][6] < groups["high"]["observed"][6]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("70,1,-3,1", "line 3.*'days'.*negative time"),
        ("70,1,30,2", "line 3.*'died'.*'0' for censored and '1' for the event"),
        ("70,1,,1", "line 3.*'days'.*skip-unlabelled"),
        ("70,1,30,", "line 3.*'died'.*skip-unlabelled"),
    ],
)
def test_a_bad_outcome_is_refused_with_its_line_and_column(row, cause, tmp_path):
    with pytest.raises(DataError, match=cause):
        read(saved(tmp_path, ["age,marker,days,died", "60,2,10,0", row]), TASK)


def test_codes_that_count_from_one_are_each_given_a_meaning_in_the_advice(tmp_path):
    with pytest.raises(DataError, match=r'values."died" = \{ "1" = "0", "2" = "1" \}'):
        read(saved(tmp_path, ["age,marker,days,died", "60,2,10,1", "70,1,30,2"]), TASK)


def test_a_sites_own_codes_and_unit_of_time_give_the_tasks(tmp_path):
    file = saved(tmp_path, ["age;marker;weeks;died", "60;2;1,5;1", "61;3;0;2", "62;1;;2"])
    keys = {"rename": {"weeks": "days"}, "units": {"days": 7}, "skip-unlabelled": True}
    assert read(file, read_task(KEYS | {"classes": [1, 2]}), **keys).targets == [[10.5, 0], [0, 1]]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [({"horizons": [-1]}, "horizons"), ({"classes": [0, 1, 2]}, "two codes"), ({"numeric": ["days"]}, "'days' twice")],
)
def test_a_task_that_cannot_be_is_refused(keys, cause):
    with pytest.raises(SettingsError, match=cause):
        read_task(KEYS | keys)


def test_init_finds_the_time_and_the_event_and_asks_only_about_codes_that_could_be_either(tmp_path):
    found = drafted(tmp_path, patients(0), patients(1).rename(columns={"days": "Days"}))
    assert (found.task.time, found.task.event, found.task.horizons) == ("days", "died", (180, 365))
    assert (found.task.columns, found.questions) == (("age", "marker"), {})

    found = drafted(tmp_path, patients().assign(died=lambda frame: frame.died + 1))
    assert (found.task.classes, list(found.questions)) == (("1", "2"), ["classes"])
    assert found.pools["north"].targets.tolist() == labelled(patients()).targets.tolist()
    in_months = patients(1).assign(days=lambda frame: (frame.days / 30.4).round(1))
    found = drafted(tmp_path, patients(0), in_months, patients(2))
    assert (found.task.horizons, list(found.questions)) == ((180, 365), ["south, days: units"])
    assert drafted(tmp_path, patients(0).assign(died=0), patients(1)).task.kind == "survival"
    assert drafted(tmp_path, patients(), arguments=["--time", "none"]).task.kind == "classification"


def federation(folder, frames, changes=None):
    given = {"method": "fedekd-plus", "rounds": 5, "model.private": "mlp-small", "train.batch-size": 128}
    for place, frame in enumerate(frames):
        frame.to_csv(file := folder / f"s{place}.csv", index=False)
        given[f"sites.s{place}.data"] = str(file)
    return load_settings(None, expand(given | {f"task.{key}": value for key, value in KEYS.items()} | (changes or {})))


@pytest.mark.slow
def test_sites_share_the_ranking_and_keep_their_own_baseline(tmp_path):
    import onnxruntime

    from fedekd_app.data.scaling import encode_rows

    short = patients(2, 40).assign(days=lambda frame: frame.days.clip(upper=200), died=0)
    settings = federation(tmp_path, [patients(0, 400, 0.4), patients(1, 400, 2.5), short], {"task.metric": "brier"})
    result = run(out := tmp_path / "out", settings)
    told = "".join(file.read_text() for file in out.glob("sites/s2/*.log"))
    assert "no events" in told and "the horizon 365 is past all follow-up" in told
    assert result["sites"]["s0"]["delta_interval"] and result["sites"]["s0"]["harrell_c"] > 0.65

    (new := patients(9, 300, 2.5)).to_csv(file := tmp_path / "new.csv", index=False)
    for place, hazard in enumerate((0.4, 2.5, None)):
        predict(out / f"sites/s{place}/model", file).to_csv(tmp_path / "p.csv")
        found = pd.read_csv(tmp_path / "p.csv")
        assert list(found)[:4] == ["id", "risk", "p_180", "p_365"]
        assert np.corrcoef(found.risk, true_risk(new))[0, 1] > 0.97
        if hazard:
            truth = 1 - np.exp(-365 / 500 * hazard * np.exp(true_risk(new)))
            assert np.abs(found.p_365 - truth).mean() < 0.05
        else:
            assert found.p_365.isna().all() and 0 < found.p_180.mean() < 0.03

    model = out / "sites/s1/model"
    cli("evaluate", model, file, "--out", tmp_path / "elsewhere")
    at_a_year = json.loads((tmp_path / "elsewhere/result.json").read_text())["horizons"][1]["final"]
    assert at_a_year["calibration_ratio"] == pytest.approx(1, abs=0.1)
    assert all("By risk group" in (page / "report.html").read_text() for page in (model.parent, tmp_path / "elsewhere"))

    cli("export", model, "--out", tmp_path / "m.onnx")
    inputs = encode_rows(
        TASK, json.loads((model / "model.json").read_text())["scaling"], new.to_numpy()[:, :2], np.arange(300)
    )
    (chances,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(["probabilities"], {"inputs": inputs})
    assert chances == pytest.approx(predict(model, file).probabilities, abs=1e-4)


def own_ranking(out, folder):
    (new := patients(9)).to_csv(folder / "new.csv", index=False)
    return np.corrcoef(predict(out / "sites/s2/model", folder / "new.csv").predictions, true_risk(new))[0, 1]


@pytest.mark.slow
@pytest.mark.usefixtures("no_pages")
def test_under_epsilon_a_site_with_no_events_learns_the_others_ranking(tmp_path):
    frames = [patients(0, 300), patients(1, 300, 3), patients(2, 40).assign(died=0)]
    run(tmp_path / "out", federation(tmp_path, frames, {"privacy.epsilon": 8, "rounds": 12, "twin": False}))
    assert own_ranking(tmp_path / "out", tmp_path) > 0.8


@pytest.mark.slow
@pytest.mark.usefixtures("no_pages")
def test_with_folds_and_a_secure_sum_a_stopped_run_resumes_as_if_it_had_not_stopped(tmp_path):
    changes = {"folds": 2, "rounds": 3, "twin": False, "privacy.secure-sum": True}
    settings = federation(tmp_path, [patients(seed, 100) for seed in range(3)], changes)
    whole = run(tmp_path / "whole", settings)
    interrupted(tmp_path / "parts", settings, at=2)
    assert run(tmp_path / "parts", settings, resume=True)["summary"] == whole["summary"]
    assert weights_in(tmp_path / "parts") == weights_in(tmp_path / "whole")
    assert len(pd.read_csv(tmp_path / "whole/sites/s2/test.csv").p_365.dropna()) == 100


@pytest.mark.slow
@pytest.mark.usefixtures("no_pages")
def test_an_encoders_features_predict_a_time(tmp_path):
    (tmp_path / "pooling.py").write_text("from torch import nn\ndef encoder(shape): return nn.Conv2d(1, 7, 3)")
    frames = [patients(seed, 60).assign(image=[f"{seed}-{row}.png" for row in range(60)]) for seed in range(2)]
    for frame in frames:
        for name, risk in zip(frame.image, true_risk(frame), strict=True):
            pixels = np.random.default_rng(list(name.encode())).normal(128 + 30 * risk, 10, (12, 12))
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(tmp_path / name)
    changes = {"task.numeric": [], "task.image": [1, 12, 12], "twin": False}
    changes |= {"model.encoder": "pooling:encoder", "model.code-dir": str(tmp_path)}
    run(tmp_path / "out", federation(tmp_path, frames, changes))
    found = predict(tmp_path / "out/sites/s0/model", tmp_path / "s1.csv", code_dir=tmp_path)
    assert np.corrcoef(found.predictions, true_risk(frames[1]))[0, 1] > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("metric", TASK.metrics)
def test_two_equally_good_models_seldom_get_a_verdict(metric):
    rng, found = np.random.default_rng(0), []
    for seed in range(120):
        risk = true_risk(frame := patients(seed, 80))[:, None] + rng.normal(0, 0.7, (2, 80, 1))
        found.append(
            compare(METRICS[metric], labelled(frame), *(risk + np.array([-1, -0.3]) if metric == "brier" else risk))
        )
    assert np.mean([one.interval[0] > 0 or one.interval[1] < 0 for one in found]) <= 0.05
    assert np.mean([one.standard_error for one in found]) == pytest.approx(
        np.std([one.delta for one in found]), rel=0.2
    )
