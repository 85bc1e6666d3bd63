"""Hospitals whose files differ come to agree, by the settings that `fedekd init` writes."""

import os
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from drafting import answer, cohort, drafted, drawn, pools_of, some, spelt, variations
from support import cli, needs_real_data, run, scores

from fedekd_app import FedeKDError
from fedekd_app.api.preflight import find_data
from fedekd_app.config.loading import cache_dir, load_settings, load_site
from fedekd_app.deploy.templates import POLICY, SITE
from fedekd_app.site.configured.site_samples import read_samples

pytestmark = pytest.mark.usefixtures("few_trees")


@variations(
    ("column", "north", "south", "asked"),
    [
        ("outcome", ("No", "Yes"), ("0", "1"), False),
        ("outcome", ("alive", "dead"), ("Survived", "Died"), False),
        ("outcome", ("good", "poor"), ("0", "1"), True),
        ("outcome", ("good", "poor"), ("2", "1"), True),
        ("outcome", ("good", "poor"), ("dobry", "zly"), True),
        ("outcome", ("0", "1"), ("1", "2"), True),
        ("outcome", ("0", "1"), ("1", "0"), True),
        ("sex", ("F", "M"), ("Female", "Male"), False),
        ("sex", ("F", "M"), ("w", "m"), False),
        ("sex", ("F", "M"), ("M", "H"), False),
        ("sex", ("F", "M"), ("2", "1"), True),
        ("sex", ("F", "M"), ("0", "1"), True),
    ],
)
def test_a_category_that_two_sites_spell_differently(column, north, south, asked, tmp_path):
    found = drafted(tmp_path, cohort(**{column: spelt(column, *north)}), cohort(1, **{column: spelt(column, *south)}))
    read = found.labels("south") if column == "outcome" else found.column(column, "south")
    assert read == spelt(column, *north)(cohort(1)).tolist()
    assert bool(found.questions) == asked


def answers(*values, p):
    return drawn(lambda rng, n: rng.choice(values, n, p=p))


@variations(
    ("north", "south"),
    [
        (("No", "Yes", "Unknown"), ("0", "1", "9")),
        (("0", "1", "9"), ("2", "1", "9")),
        (("N", "Y", "DK"), ("2", "1", "99")),
    ],
)
def test_answers_with_a_code_for_not_known(north, south, tmp_path):
    ours, theirs = (cohort(seed, dm=answers(*own, p=[0.7, 0.2, 0.1])) for seed, own in enumerate((north, south)))
    found = drafted(tmp_path, ours, theirs)
    assert found.column("dm", "south") == [north[south.index(cell)] for cell in theirs["dm"]]
    assert list(found.questions) == ["south, dm: values"]


def test_the_same_codes_the_other_way_round_show_in_what_they_go_with(tmp_path):
    north, south = (
        cohort(seed, sex=spelt("sex", 0, 1), height=lambda own: lognormal(163, 0.04)(own) + 14 * own["sex"])
        for seed in (0, 1)
    )
    assert not drafted(tmp_path, north, south).questions
    found = drafted(tmp_path, north, south.assign(sex=1 - south["sex"]))
    assert list(found.questions) == ["south, sex: reversed"]
    assert found.column("sex", "south") == list(map(str, south["sex"]))


def test_an_outcome_that_one_site_grades_is_questioned(tmp_path):
    graded = cohort(1, outcome=lambda own: own["outcome"] * (1 + np.arange(len(own)) % 4))
    assert "'0', '1', '2', '3', '4' here" in drafted(tmp_path, cohort(), graded).questions["south, outcome: values"]


def test_a_site_may_simply_have_other_categories(tmp_path):
    def site(seed, wards, kinds):
        ward, kind = (drawn(lambda rng, n, own=own: rng.choice(own, n), len(own)) for own in (wards, kinds))
        return cohort(seed, ward=ward, kind=kind)

    found = drafted(
        tmp_path, site(0, ["east", "top"], ["TACS", "PACS", "OTH"]), site(1, ["A", "B"], ["TACS", "PACS", "LACS"])
    )
    assert [len(found.task.categorical[name]) for name in ("ward", "kind")] == [4, 4] and not found.questions


def lognormal(median, spread):
    return drawn(lambda rng, n: rng.lognormal(np.log(median), spread, n).round(3))


@variations(
    ("name", "median", "spread", "convert"),
    [
        ("creatinine", 1, 0.4, lambda x: x * 88.42),
        ("glucose", 6, 0.3, lambda x: x * 18.016),
        ("Hb", 13, 0.13, lambda x: x * 10),
        ("hemoglobin", 13, 0.13, lambda x: x / 1.611),
        ("weight", 52, 0.2, lambda x: x / 0.45359237),
        ("weight", 78, 0.2, lambda x: x / 0.45359237),
        ("height", 170, 0.05, lambda x: x / 2.54),
        ("temp", 37, 0.02, lambda x: x * 1.8 + 32),
        ("Fieber", 37, 0.02, lambda x: x * 1.8 + 32),
        ("age", 60, 0.15, lambda x: x * 365.25),
        ("age", 60, 0.15, lambda x: x * 12),
        ("hba1c", 7, 0.15, lambda x: (x - 2.152) / 0.09148),
        ("troponin", 0.05, 1.5, lambda x: x * 1000),
        ("crp", 20, 1, lambda x: x / 10),
        ("delay", 12, 0.7, lambda x: x * 60),
    ],
)
def test_units_that_differ_between_sites(name, median, spread, convert, tmp_path):
    north, south = (cohort(seed, **{name: lognormal(median, spread)}) for seed in (0, 1))
    assert not drafted(tmp_path, north, south).questions
    found = drafted(tmp_path, north, south.assign(**{name: convert(south[name])}))
    assert list(found.questions) == [f"south, {name}: units"]
    assert found.column(name, "south") == pytest.approx(south[name], rel=1e-4)


def test_settings_written_by_hand_are_held_to_the_other_sites_too(tmp_path):
    for name, factor in (("north", 1), ("south", 88.42)):
        cohort(creatinine=lognormal(factor, 0.3)).to_csv(tmp_path / f"{name}.csv", index=False)
    task = {"classes": ["0", "1"], "target": "outcome", "numeric": ["age", "sbp", "creatinine"]}
    given = {"task": task, "sites": {name: {"data": str(tmp_path / f"{name}.csv")} for name in ("north", "south")}}
    with pytest.raises(FedeKDError, match=r"site south: .*\n.*Is it in µmol/L, not mg/dL"):
        find_data([load_settings(None, given)], cache_dir())


def test_a_site_in_another_unit_may_have_some_rows_in_the_first(tmp_path):
    north, south = (cohort(seed, temp=lognormal(37, 0.02)) for seed in (0, 1))
    mixed = south.assign(temp=south["temp"] * 1.8 + 32).assign(temp=some("temp", lambda own: (own - 32) / 1.8))
    assert drafted(tmp_path, north, mixed).column("temp", "south") == pytest.approx(south["temp"], rel=1e-5)


def test_headers_are_matched_by_name_or_by_values_and_strangers_are_not(tmp_path):
    north, south = (cohort(seed, urea=lognormal(6, 0.4)) for seed in (0, 1))
    plain = drafted(
        tmp_path, north, south.rename(columns={"age": "Age (years)", "sex": "Gender", "sbp": "systolic_bp"})
    )
    foreign = {"age": "ika", "sbp": "verenpaine", "sex": "sukupuoli", "outcome": "lopputulos", "urea": "virtsa"}
    matched = drafted(tmp_path, north, south.rename(columns=foreign).iloc[:, ::-1])
    assert (list(plain.questions), list(matched.questions)) == ([], ["south, rename"])
    assert matched.settings.sites["south"].rename == {own: shared for shared, own in foreign.items()}
    assert np.array_equal(plain.pools["south"].inputs, matched.pools["south"].inputs)
    strangers = drafted(tmp_path, north.assign(weight=lognormal(78, 0.2)), south.assign(pulse=lognormal(78, 0.2)))
    assert strangers.task.numeric == ("age", "sbp", "urea") and not strangers.questions


@pytest.fixture
def coordinators_task(tmp_path):
    found = drafted(tmp_path, cohort(outcome=spelt("outcome", "good", "poor"), creatinine=lognormal(1, 0.3)))
    return tmp_path / "e.toml", found


def test_the_dictionary_has_units_and_ranges_that_are_no_patients_values(coordinators_task, tmp_path):
    task = coordinators_task[1].task
    assert task.units == {"age": "years", "sbp": "mmHg", "creatinine": "mg/dL"} and task.range["age"] == (0, 120)
    found = drafted(tmp_path, frame := cohort(**{"x (IU)": lognormal(70, 0.1)}))
    assert found.task.units["x (IU)"] == "IU"
    least, most = found.task.range["x (IU)"]
    assert least < frame["x (IU)"].min() - 10 and most > frame["x (IU)"].max() + 10 and not least % 10 + most % 100


def test_a_site_maps_its_file_onto_the_task_in_its_provisioned_settings(coordinators_task, tmp_path):
    file, clean = coordinators_task[0], cohort(1, creatinine=lognormal(1, 0.3))
    own = clean.assign(creatinine=clean["creatinine"] * 88.42, sex=spelt("sex", "Donna", "Uomo"), note="x")
    own = own.rename(columns={"age": "eta", "sex": "sesso", "outcome": "esito", "sbp": "pressione"})
    (folder := tmp_path / "south").mkdir()
    own.to_csv(folder / "data.csv", index=False, sep=";", decimal=",")
    (site := folder / "site.toml").write_text(SITE.format(name="north", address="localhost:8443") + POLICY)
    cli("init", "--task", file, folder / "data.csv", "--out", site)
    assert list(tomllib.loads(site.read_text())["questions"]) == ["rename", "outcome: values", "creatinine: units"]
    with pytest.raises(FedeKDError, match="3 open question"):
        cli("check", file, "--site", site)
    answer(site)
    settings, mapped = load_settings(file), load_site(site)
    pool = read_samples(settings, "north", mapped, cache_dir())[0]["train"][0]
    assert pool.inputs[:, :3] == pytest.approx(clean[["age", "sbp", "creatinine"]].to_numpy())
    assert (pool.targets.tolist(), pool.inputs[:, 3].tolist()) == (clean.outcome.tolist(), (clean.sex == "M").tolist())
    assert (mapped.coordinator, POLICY in site.read_text()) == ("localhost:8443", True)
    with pytest.raises(FedeKDError, match=r"Is it in µmol/L, not mg/dL\?"):
        read_samples(settings, "north", mapped.model_copy(update={"units": {}}), cache_dir())


def test_the_task_alone_is_enough_to_check_a_site(tmp_path):
    (task := tmp_path / "task.toml").write_text(
        '[task]\nclasses = ["0", "1"]\ntarget = "outcome"\nnumeric = ["age"]\nunits.age = "years"\nrange.age = [0, 120]'
    )
    cohort(age=lambda own: own["age"] * 12).to_csv(tmp_path / "south.csv", index=False)
    cli("init", "--task", task, tmp_path / "south.csv", "--out", site := tmp_path / "site.toml", "--accept-guesses")
    assert "1 site(s) ready" in cli("check", task, "--site", site)
    site.write_text(site.read_text().replace("units.age", "# units.age"))
    with pytest.raises(FedeKDError, match="not ready: south"):
        cli("check", task, "--site", site)


def test_a_skewed_column_is_held_to_the_task_by_its_median(tmp_path):
    drafted(tmp_path, cohort(rows=2000, troponin=lognormal(0.03, 1.9)))
    for factor, asked in ((0.6, []), (1000, ["troponin: units"])):
        cohort(1, troponin=lognormal(0.03 * factor, 1.2)).to_csv(tmp_path / "south.csv", index=False)
        cli("init", "--task", tmp_path / "e.toml", tmp_path / "south.csv", "--out", site := tmp_path / "site.toml")
        assert list(tomllib.loads(site.read_text()).get("questions", [])) == asked


def test_a_site_that_lacks_a_column_of_the_task_is_told_so(coordinators_task, tmp_path):
    cohort(1).to_csv(tmp_path / "south.csv", index=False)
    said = cli("init", "--task", coordinators_task[0], tmp_path / "south.csv", "--out", site := tmp_path / "site.toml")
    assert "creatinine" in said and "creatinine" in tomllib.loads(site.read_text())["lacks"]


def invented_hospital(seed, rows=250):
    rng = np.random.default_rng(seed)
    frame = cohort(seed, rows).rename(columns={"age": "AGE", "sbp": "RSBP", "sex": "SEX"})
    frame.insert(2, "RDELAY", rng.gamma(3, 7, rows).clip(1, 48).round())
    frame.insert(3, "RCONSC", rng.choice(["F", "D", "U"], rows, p=[0.72, 0.24, 0.04]))
    frame.insert(5, "RATRIAL", rng.choice(["N", "Y", None], rows, p=[0.78, 0.17, 0.05]))
    frame.insert(6, "STYPE", rng.choice(["TACS", "PACS", "LACS", "POCS"], rows, p=[0.25, 0.4, 0.24, 0.11]))
    for number, share in enumerate([0.7, 0.85, 0.4], 1):
        frame.insert(6 + number, f"RDEF{number}", rng.choice(["Y", "N", "C"], rows, p=[share, 0.95 - share, 0.05]))
    return frame.assign(outcome=spelt("outcome", "good", "poor"))


def recoded(frame, **meanings):
    """The answers to every question, and the other columns as they are named."""
    answers = meanings.pop("answers", {})
    asked = {name: answers for name in frame if name.startswith(("RDEF", "RATRIAL", "RSLEEP", "RVISINF"))}
    return frame.assign(
        **{name: frame[name].map(lambda cell, own=own: own.get(cell, cell)) for name, own in (asked | meanings).items()}
    )


def italian(frame, file):
    frame = recoded(frame, answers={"Y": "Sì", "N": "No"}, outcome={"good": "buono", "poor": "scarso"})
    names = {
        "AGE": "età",
        "RSBP": "PAS",
        "RDELAY": "ritardo",
        "RCONSC": "coscienza",
        "SEX": "sesso",
        "outcome": "esito",
    }
    frame = frame.rename(columns=names | {f"RDEF{number}": f"deficit_{number}" for number in range(1, 9)})
    frame.to_csv(file := file.with_suffix(".csv"), index=False, sep=";")
    return file


def american(frame, file):
    alertness = {"F": "Fully alert", "D": "Drowsy", "U": "Unconscious"}
    frame = recoded(frame, SEX={"F": "Female", "M": "Male"}, RCONSC=alertness, outcome={"good": "No", "poor": "Yes"})
    frame.assign(AGE=frame["AGE"] * 12).rename(columns={"SEX": "Gender"}).to_excel(
        file := file.with_suffix(".xlsx"), index=False
    )
    return file


def statisticians(frame, file):
    frame = recoded(frame, SEX={"F": 2, "M": 1}, outcome={"good": 0, "poor": 1}, answers={"Y": "yes", "N": "no"})
    frame = frame.assign(RSBP=frame["RSBP"] / 7.50062, RDELAY=frame["RDELAY"] * 60).rename(columns=str.lower)
    frame.iloc[:, ::-1].to_csv(file := file.with_suffix(".tsv"), index=False, sep="\t", na_rep=".")
    return file


def warehouses(frame, file):
    frame = frame.assign(AGE=frame["AGE"] * 365.25, outcome=some("outcome", lambda own: own + ".", 80))
    frame.rename(columns={"AGE": "age_days", "RSBP": "Systolic BP"}).to_parquet(file := file.with_suffix(".parquet"))
    return file


def as_it_is(frame, file):
    frame.to_csv(file := file.with_suffix(".csv"), index=False)
    return file


def clean_and_own(folder, frames):
    """The settings for the clean files, and for each hospital's own way of writing its file."""
    ways, found = (as_it_is, italian, american, statisticians, warehouses, as_it_is), []
    for kind in ("clean", "own"):
        (folder / kind).mkdir()
        files = [
            (as_it_is if kind == "clean" else ways[at % len(ways)])(frame, folder / kind / f"h{at:02}")
            for at, frame in enumerate(frames)
        ]
        cli("init", *files, "--out", out := folder / kind / "e.toml")
        assert ("[questions]" in out.read_text()) == (kind == "own")
        answer(out)
        brief = {"folds": 1, "rounds": 2, "twin": False, "analyses": [], "model": {"private": "linear"}}
        found.append(load_settings(out, brief))
    return found


def assert_agree(clean, own):
    assert (own.task.classes, own.task.columns) == (clean.task.classes, clean.task.columns)
    assert (own.task.categorical, own.task.scale) == (clean.task.categorical, clean.task.scale)
    for ours, theirs in zip(pools_of(own).values(), pools_of(clean).values(), strict=True):
        assert ours.inputs == pytest.approx(theirs.inputs, rel=1e-9, nan_ok=True)
        assert ours.targets.tolist() == theirs.targets.tolist()


def stroke_hospitals():
    return [pd.read_csv(file) for file in sorted(Path(os.environ["FEDEKD_DATA_DIR"]).glob("stroke/*.csv"))]


def test_hospitals_with_their_own_formats_give_the_clean_files_values(tmp_path):
    assert_agree(*clean_and_own(tmp_path, [invented_hospital(seed) for seed in range(6)]))


@needs_real_data
@pytest.mark.slow
def test_the_stroke_hospitals_in_their_own_formats_reach_the_clean_files_scores(tmp_path, no_pages):
    clean, own = clean_and_own(tmp_path, stroke_hospitals())
    assert_agree(clean, own)
    assert scores(run(tmp_path / "own/out", own)) == pytest.approx(scores(run(tmp_path / "clean/out", clean)), abs=1e-6)
