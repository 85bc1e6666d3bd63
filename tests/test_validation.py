"""With settings written by hand, what would mislead is refused until it is answered, and clean look-alikes are not."""

import logging
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from support import class_folders, cli, run, tiny

from fedekd_app import FedeKDError
from fedekd_app.api import simulation
from fedekd_app.api.preflight import find_data
from fedekd_app.config.loading import cache_dir, expand, load_settings
from fedekd_app.data.questions import collected_warnings
from fedekd_app.data.validation.outliers import Distribution, odd_values
from fedekd_app.deploy import launch
from fedekd_app.errors import FederationError
from fedekd_app.federation.job import Job
from fedekd_app.federation.notices import Event
from fedekd_app.site.configured.configured_site import ConfiguredSite
from fedekd_app.site.configured.site_samples import read_samples

pytestmark = pytest.mark.usefixtures("few_trees")
ROWS = 200


def patients(rows=ROWS, seed=0, **changes):
    rng = np.random.default_rng(seed)
    age, sbp = rng.integers(30, 90, rows), rng.normal(140, 20, rows).round()
    columns = {"age": age, "sbp": sbp, "sex": rng.choice(["F", "M"], rows)}
    return pd.DataFrame(columns | {"outcome": (rng.normal(age, 25) > 65).astype(int)} | changes)


def settings_for(folder, frame, task=(), top=(), **site):
    frame.to_csv(folder / "north.csv", index=False)
    inputs = [name for name in frame if name not in ("outcome", "chart no")]
    numeric = [name for name in inputs if frame[name].dtype.kind in "if"]
    categorical = {name: sorted(frame[name].dropna().unique()) for name in inputs if name not in numeric}
    task = {"classes": ["0", "1"], "target": "outcome", "numeric": numeric, "categorical": categorical, **dict(task)}
    sites = {"north": {"data": str(folder / "north.csv"), **site}}
    return load_settings(None, {"rounds": 1, "task": task, "sites": sites, **dict(top)})


def read(settings):
    with collected_warnings() as warnings:
        selections, _ = read_samples(settings, "north", settings.sites["north"], cache_dir())
    return selections["train"][0], " ".join(warnings)


def test_repeated_ids_are_refused_until_they_are_named_or_denied(tmp_path):
    frame = patients(**{"chart no": 40_000 + np.arange(ROWS) // 4})
    with pytest.raises(FedeKDError, match=r"site north: .*\n.*50 possible patient.*patient = \"chart no\""):
        find_data([settings_for(tmp_path, frame)], cache_dir())
    assert len(set(read(settings_for(tmp_path, frame, patient="chart no"))[0].patients)) == 50
    assert read(settings_for(tmp_path, frame, patient=False))[0].patients is None


def coded():
    frame = patients()
    frame.loc[::12, "sbp"] = 999
    return frame


def test_a_code_is_refused_until_it_is_declared_missing_or_real(tmp_path):
    with pytest.raises(FedeKDError, match=r"'sbp' has 999 in 17 of 200 rows.*missing = \{ sbp = \[\"999\"\] \}"):
        read(settings_for(tmp_path, coded()))
    assert np.isnan(read(settings_for(tmp_path, coded(), missing={"sbp": [999]}))[0].inputs[:, 1]).sum() == 17
    assert (read(settings_for(tmp_path, coded(), confirmed="sbp: 999"))[0].inputs[:, 1] == 999).sum() == 17
    read(settings_for(tmp_path, coded(), {"range": {"sbp": [30, 350]}}, confirmed="sbp: 999"))
    with pytest.raises(FedeKDError, match="999"):
        read(settings_for(tmp_path, coded(), confirmed="age: 999"))


def test_a_site_refuses_at_the_handshake_and_keeps_the_cause(tmp_path):
    with pytest.raises(FedeKDError, match="north cannot use its data") as refusal:
        run(tmp_path / "out", settings_for(tmp_path, coded()))
    assert "999" not in str(refusal.value) and "999" in (tmp_path / "out/sites/north/site.log").read_text()


def test_a_run_that_has_begun_meets_no_new_refusal(tmp_path, capsys):
    find_data([settings_for(tmp_path, coded())], cache_dir(), begun=True)
    assert "warning: site north: Column 'sbp' has 999" in capsys.readouterr().err
    run(tmp_path / "out", settings_for(tmp_path, coded(), confirmed="sbp: 999"))
    settings = settings_for(tmp_path, coded())
    begun, new = (
        ConfiguredSite("north", "", settings, settings.sites["north"], tmp_path / home, cache_dir())
        for home in ("out/sites/north", "new")
    )
    assert begun.split()
    with pytest.raises(FedeKDError, match="999"):
        new.split()


def sample(draw, size=300, seed=0):
    return draw(np.random.default_rng(seed), size)


def ages(rng, size):
    return rng.integers(20, 91, size).astype(float)


def normal(mean, deviation, digits=0):
    return lambda rng, size: rng.normal(mean, deviation, size).round(digits)


def skewed(median, spread, digits=2):
    return lambda rng, size: rng.lognormal(np.log(median), spread, size).round(digits)


@pytest.mark.parametrize(
    ("name", "draw", "spoil", "guess"),
    [
        ("x", ages, lambda _: 99, {"missing": {"x": ["99"]}}),
        ("x", normal(27, 4, 1), lambda _: 99.9, {"missing": {"x": ["99.9"]}}),
        ("x", lambda rng, size: rng.poisson(1, size).clip(0, 4) * 1.0, lambda _: -9, {"missing": {"x": ["-9"]}}),
        ("x", lambda rng, size: rng.integers(0, 6, size) * 1.0, lambda _: 9, {"missing": {"x": ["9"]}}),
        ("x", skewed(400, 0.9, 0), lambda _: 999, {"missing": {"x": ["999"]}}),
        ("x", normal(240, 30), lambda _: 0, {"missing": {"x": ["0"]}}),
        ("Glucose", skewed(120, 0.35, 0), lambda _: 0, {"missing": {"Glucose": ["0"]}}),
        ("x", ages, lambda x: 300 + x % 2, {"missing": {"x": ["300", "301"]}}),
        ("Temp", normal(98.6, 1, 1), lambda x: (x - 32) / 1.8, {"multiply": 1.8, "add": 32, "below": 60}),
        ("temperature_c", normal(37, 0.6, 1), lambda x: x * 1.8 + 32, {"subtract": 32, "divide": 1.8, "above": 60}),
        ("height", normal(170, 9), lambda x: x / 100, {"multiply": 100, "below": 20}),
        ("Creatinine", skewed(1, 0.35), lambda x: x * 88.42, {"divide": 88.42, "above": 10}),
        ("age", ages, lambda x: x * 365.25, {"divide": 365.25, "above": 900}),
        ("x", skewed(40, 0.5), lambda x: x * 1000, {"divide": 1000, "above": 2000}),
    ],
)
def test_values_that_are_no_measurement_or_in_another_unit(name, draw, spoil, guess):
    values = sample(draw)
    assert not list(odd_values(name, Distribution.of(values)))
    values[::12] = spoil(values[::12])
    (question,) = odd_values(name, Distribution.of(values))
    assert question.guess == (guess if "missing" in guess else {"units": {name: guess}})


@pytest.mark.parametrize(
    "draw",
    [
        ages,
        lambda rng, size: rng.normal(78, 10, size).round().clip(40, 99),
        lambda rng, size: (100 - rng.poisson(3, size)).clip(0, 99) * 1.0,  # oxygen saturation
        lambda rng, size: rng.integers(-5, 5, size) * 1.0,  # a sedation scale
        lambda rng, size: rng.poisson(2, size) * 1.0,
        lambda rng, size: rng.exponential(20, size).round() * (rng.random(size) < 0.4),  # pack-years
        lambda rng, size: rng.uniform(0, 5, size).round(2),
        normal(0, 3, 1),
        normal(98.6, 1, 1),
        skewed(0.05, 2, 3),
        skewed(150, 1.2, 0),
    ],
)
def test_clean_columns_are_seldom_questioned(draw):
    columns = [sample(draw, size, seed) for size in (60, 300, 2000) for seed in range(20)]
    assert sum(bool(list(odd_values("x", Distribution.of(values)))) for values in columns) <= 1


def test_rows_that_agree_by_chance_get_no_word(tmp_path):
    frame = patients(600, **{"chart no": np.arange(600)})
    frame["age"], frame["sbp"] = frame["age"] // 5 * 5, (frame["age"] + frame["sbp"]) // 20 * 20
    assert frame.drop(columns="chart no").duplicated().sum() > 200
    assert "duplicate" not in read(settings_for(tmp_path, frame))[1]


def test_copied_rows_are_refused(tmp_path):
    frame = patients(crp=sample(skewed(10, 1), ROWS))
    copied = pd.concat([frame, frame[:20]])
    with pytest.raises(FedeKDError, match="20 of 220 rows are duplicates, more than chance explains: row 0 = row 200"):
        read(settings_for(tmp_path, copied))
    assert len(read(settings_for(tmp_path, copied, confirmed="duplicates"))[0]) == 220


@pytest.mark.parametrize(("shuffled", "rows"), [(False, 120), (False, 3000), (True, 120), (True, 600)])
def test_a_patients_visits_are_found_by_what_stays_constant(shuffled, rows, tmp_path):
    people = patients(rows // 3, height=sample(normal(170, 9), rows // 3, 1))
    visits = people.loc[people.index.repeat(3)].assign(sbp=sample(normal(140, 20), rows, 2))
    with pytest.raises(FedeKDError, match=r'patient = \["age", "height", "sex"\]'):
        read(settings_for(tmp_path, visits.sample(frac=1, random_state=0) if shuffled else visits))
    clean = patients(rows, height=sample(normal(170, 9), rows, 1)).sort_values(["age", "sex"])
    read(settings_for(tmp_path, clean.assign(born=2020 - clean["age"])))


def test_a_test_that_was_not_done_joins_no_patients(tmp_path):
    frame = patients(pulse=sample(normal(130, 20), ROWS, 1) // 5, slope=sample(normal(2, 0.6), ROWS, 2))
    frame.loc[:35, ["sbp", "pulse", "slope"]] = np.nan
    frame.loc[36:60, ["sbp", "pulse", "slope"]] = [140, 26, 2]  # as where blanks were given the median
    assert read(settings_for(tmp_path, frame))[0].patients is None


def test_nearly_identical_rows_are_refused(tmp_path):
    rng = np.random.default_rng(0)
    numbers = np.repeat(rng.normal(size=(100, 6)), 2, 0) + rng.normal(0, 0.05, (200, 6))
    with pytest.raises(FedeKDError, match="nearly the same as another"):
        read(settings_for(tmp_path, pd.DataFrame(numbers).add_prefix("x").assign(outcome=np.arange(200) // 2 % 2)))


def test_a_copied_image_is_refused_until_it_is_left_out(tmp_path):
    for split in ("train", "test"):
        class_folders(tmp_path / "d" / split, "ab", 6, seed=len(split))
    shutil.copy(tmp_path / "d/train/a/a0.png", tmp_path / "d/test/b/copy.png")
    Image.fromarray(np.array(Image.open(tmp_path / "d/train/a/a1.png")) ^ 1).save(tmp_path / "d/test/a/again.png")
    given = {"task.classes": ["a", "b"], "task.image": [1, 12, 12], "sites.north.data": str(tmp_path / "d")}
    with pytest.raises(FedeKDError) as refusal:
        read(load_settings(None, expand(given)))
    for words in ("test/b/copy.png = train/a/a0.png", "with another label", "test/a/again.png ≈ train/a/a1.png"):
        assert words in str(refusal.value)
    assert len(read(load_settings(None, expand(given | {"sites.north.ignore": ["copy.png", "again.png"]})))[0]) == 24


def test_a_site_is_held_to_the_tasks_units_and_ranges(tmp_path):
    task = {"units": {"glucose": "mg/dL"}, "range": {"glucose": [5, 3000], "age": [18, 110]}}
    glucose = sample(skewed(110, 0.25), ROWS)
    read(settings_for(tmp_path, patients(glucose=glucose), task))
    with pytest.raises(FedeKDError, match=r"Is it in mmol/L, not mg/dL\? .*units = \{ glucose = 18.016 \}"):
        read(settings_for(tmp_path, patients(glucose=glucose / 18), task))
    with pytest.raises(FedeKDError, match="'age' has 12 in 1 of 200 rows, and the task has it from 18 to 110"):
        read(settings_for(tmp_path, patients(glucose=glucose).replace({"age": {30: 31}}).pipe(with_a_child), task))


def with_a_child(frame):
    frame.loc[0, "age"] = 12
    return frame


def test_a_plan_without_a_dictionary_has_no_such_keys():
    assert not {"units", "range"} & tiny().task.model_dump().keys()


def test_too_many_sites_are_refused_before_any_node_starts(tmp_path, monkeypatch):
    monkeypatch.setattr(launch, "simulate", None)
    with pytest.raises(FedeKDError, match=r"1797 samples \(or patients\) cannot give 5000 sites 20 each"):
        cli("run", "digits", "--set", "data.sites=5000", "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("fatal", [False, True])
def test_a_simulation_shows_the_cause_that_a_site_withheld(fatal, tmp_path, monkeypatch, capsys):
    def simulate(job, runtime, nodes, log, hear):
        (tmp_path / "sites/north").mkdir(parents=True)
        entry = logging.Formatter("%(asctime)s ERROR %(message)s").format(logging.makeLogRecord({"msg": "two:\n- 999"}))
        (tmp_path / "sites/north/site.log").write_text(f"{entry}\n")
        refusal = "site north cannot use its data; its own log has the cause"
        if fatal:
            raise FederationError(refusal)
        hear(Event("warning", refusal))

    monkeypatch.setattr(launch, "simulate", simulate)
    try:
        simulation.simulate(Job(nodes=3), tiny().runtime, tmp_path, tmp_path, print)
        shown = capsys.readouterr().out
    except FederationError as error:
        shown = str(error)
    assert "cannot use its data\nnorth: two:\n- 999" in shown


def test_a_few_negative_numbers_are_codes_unless_the_column_is_a_change():
    values = Distribution.of(np.array([-3.0, -1, *range(40)]))
    assert list(odd_values("score", values)) and not list(odd_values("wt.loss", values))
