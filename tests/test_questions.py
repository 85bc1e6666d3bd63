"""Each kind of doubt about one site's file gives the right values, or a question whose guess does."""

import tomllib

import numpy as np
import pandas as pd
import pytest
from drafting import ROWS, answer, cohort, drafted, drawn, some, spelt, variations
from PIL import Image
from support import cli

from fedekd_app import FedeKDError
from fedekd_app.config.loading import load_settings


def test_a_clean_file_is_shown_and_raises_no_question(tmp_path):
    frame = cohort(crp=drawn(lambda rng, n: np.where(np.arange(n) < 50, np.nan, rng.lognormal(2, 1, n).round(1))))
    found = drafted(tmp_path, frame)
    assert not found.questions
    assert f"age: number, in years\n  north  {frame.age.min():g} to {frame.age.max():g}, median" in found.output
    assert f"sex: category\n  north  F ({(frame.sex == 'F').sum()}), M" in found.output
    assert "25% missing" in found.output and "the class to find is '1'" in found.output


def test_an_open_question_stops_check_and_run_until_it_is_deleted_or_accepted(tmp_path):
    cohort(outcome=spelt("outcome", "A", "B")).to_csv(tmp_path / "north.csv", index=False)
    cli("init", tmp_path / "north.csv", "--out", file := tmp_path / "e.toml")
    for command in ("check", "run"):
        with pytest.raises(FedeKDError, match=r"1 open question.*\n- classes: .* Is 'B' the one to find"):
            cli(command, file, "--out", tmp_path / "out")
    cli("init", tmp_path / "north.csv", "--out", tmp_path / "accepted.toml", "--accept-guesses")
    answer(file)
    assert load_settings(file) == load_settings(tmp_path / "accepted.toml")
    assert "1 site(s) ready" in cli("check", file, "--out", tmp_path / "out")


@variations(
    ("header", "other", "sought", "asked"),
    [
        ("outcome", "Survived", "Died", False),
        ("outcome", "good", "poor", False),
        ("diagnosis", "B", "M", False),
        ("outcome", "No cancer", "Cancer", False),
        ("outcome", "Recovered", "Not recovered", False),
        ("outcome", "favourable", "unfavourable", False),
        ("outcome", "normal", "glaucoma", False),
        ("status", "Living", "Deceased", False),
        ("esito", "vivo", "morto", False),
        ("result", "-", "+", False),
        ("died", "N", "Y", False),
        ("stroke", "0", "1", False),
        ("survived", "1", "0", True),
        ("alive_at_30_days", "Yes", "No", True),
        ("status", "1", "2", True),
        ("outcome", "2", "1", True),
        ("outcome", "theta", "alpha", True),
        ("outcome", "non-responder", "responder", True),
    ],
)
def test_the_class_to_find(header, other, sought, asked, tmp_path):
    found = drafted(tmp_path, cohort(outcome=spelt("outcome", other, sought)).rename(columns={"outcome": header}))
    assert (found.task.classes, list(found.questions)) == ((other, sought), ["classes"] * asked)


@variations(
    ("stray", "meant", "asked"),
    [("poor.", "poor", False), (" POOR", "poor", False), ("por", "poor", True), ("poor?", "poor", True)]
    + [(stray, None, True) for stray in ("unknown", "see notes", "lost to follow-up")],
)
def test_a_stray_label_is_no_third_class(stray, meant, asked, tmp_path):
    frame = cohort(outcome=spelt("outcome", "good", "poor"))
    frame.loc[0, "outcome"] = stray
    found = drafted(tmp_path, frame)
    assert (found.task.classes, bool(found.questions)) == (("good", "poor"), asked)
    assert found.labels() == [meant] * bool(meant) + frame["outcome"][1:].tolist()


@variations("code", [9, 99, -1, "unknown"])
def test_a_code_in_the_outcome_is_no_class(code, tmp_path):
    found = drafted(tmp_path, cohort(outcome=some("outcome", code, 20)))
    assert (found.task.classes, len(found.labels())) == (("0", "1"), ROWS - 10)


def test_a_box_that_is_ticked_or_blank_is_an_input_or_an_outcome(tmp_path):
    frame = cohort(dm=choice("x", ""))
    found = drafted(tmp_path, frame.assign(outcome=spelt("outcome", "", "1")))
    assert found.column("dm") == [cell or None for cell in frame["dm"]]
    assert (found.labels(), list(found.questions)) == (list(map(str, frame["outcome"])), ["north, outcome: blank"])


def test_a_few_ages_in_months_are_brought_to_years(tmp_path):
    assert drafted(tmp_path, cohort(age=some("age", "6 months", 40))).column("age")[::40].tolist() == [0.5] * 5


def test_one_column_may_spell_a_category_in_several_ways(tmp_path):
    smoker = drawn(lambda rng, n: rng.choice(["0", "1"], n))
    clean = cohort(smoker=smoker)
    found = drafted(
        tmp_path,
        clean.assign(
            sex=some("sex", lambda own: own.map({"F": "female", "M": "Male"})),
            smoker=some("smoker", lambda own: own.map({"0": "No", "1": "yes"})),
        ),
    )
    assert (found.column("sex"), found.column("smoker")) == (clean["sex"].tolist(), clean["smoker"].tolist())
    assert not found.questions


def choice(*values, p=None):
    return drawn(lambda rng, n: rng.choice(values, n, p=p))


@variations(
    ("name", "values"),
    [
        ("pain", ["typical", "atypical", "none"]),
        ("group", ["A+", "A-", "B+", "O-"]),
        ("stage", ["T1a", "T1b", "T2"]),
        ("grade", ["Grade I", "Grade II", "Grade III"]),
        ("state", ["hypothyroid", "hyperthyroid", "euthyroid"]),
    ],
)
def test_categories_that_are_only_spelt_alike_stay_apart(name, values, tmp_path):
    frame = cohort(**{name: choice(*values, p=[0.94, *[0.06 / (len(values) - 1)] * (len(values) - 1)])})
    found = drafted(tmp_path, frame)
    assert found.column(name) == frame[name].tolist() and not found.questions


@variations(
    ("name", "values", "asked"),
    [
        ("icd9", ["428.0", "250.01", "414.01", "401.9", "486", "584.9"], False),
        ("diag_1", ["428", "250.01", "V45", "401.9", "E880", "584.9"], False),
        ("primary", ["038.9", "428.0", "250.01", "414.01", "401.9", "486"], False),
        ("zip", ["10001", "94110", "60614", "73301", "33101", "98101"], False),
        ("main", ["I10", "E11", "J44", "I50", "N18", "C34", "K35", "F32", "G40", "M54"], False),
        ("post", [f"W{number}" for number in range(1, 13)], False),
        ("ward", ["11", "12", "14", "21", "22", "31", "45"], True),
        ("admission_type", ["1", "2", "3", "4", "5", "6", "7", "8"], True),
        ("reparto", ["2601", "801", "4902", "3201", "903", "3612"], True),
    ],
)
def test_codes_are_categories(name, values, asked, tmp_path):
    frame = cohort(**{name: choice(*values)})
    found = drafted(tmp_path, frame)
    assert sorted(map(str, set(found.column(name)))) == sorted(values) or found.task.categorical[name] == tuple(
        sorted((text.removesuffix(".0") for text in values), key=float)
    )
    assert list(found.questions) == [f"{name}: kind"] * asked


def test_measurements_that_look_like_codes_are_numbers(tmp_path):
    frame = cohort(
        dose=choice(250, 500, 750, 1000, 1500, 2000),
        year=choice(*range(2012, 2021)),
        na=drawn(lambda rng, n: rng.normal(139, 3, n).round(), 2),
        gcs=drawn(lambda rng, n: 15 - rng.poisson(2, n), 3),
        cost=drawn(lambda rng, n: rng.integers(10_000, 99_999, n), 4),
        years_smoked=drawn(lambda rng, n: rng.integers(0, 50, n), 5),
        hours_since_onset=drawn(lambda rng, n: rng.integers(1, 48, n), 6),
    )
    found = drafted(tmp_path, frame)
    assert set(found.task.categorical) == {"sex"} and len(found.task.numeric) == 9 and not found.questions


def test_a_list_in_one_cell_becomes_a_column_for_each_item(tmp_path):
    frame = cohort(history=choice("", "DM", "HTN", "DM; HTN", "AF;HTN", "HTN; DM; AF"))
    found = drafted(tmp_path, frame, cohort(1, history=choice("", "DM", "HTN")))
    assert found.column("history: AF") == ["1" if "AF" in cell else "0" for cell in frame["history"]]
    assert set(found.column("history: AF", "south")) == {"0"} and not found.questions
    cohort(2, anamnesi=choice("", "DM", "DM|HTN")).to_csv(tmp_path / "west.csv", index=False)
    cli("init", "--task", tmp_path / "e.toml", tmp_path / "west.csv", "--out", tmp_path / "site.toml")
    mapped = tomllib.loads((tmp_path / "site.toml").read_text())
    assert (mapped["rename"], mapped["lists"]) == ({"anamnesi": "history"}, ["history"])


def weights(frame):
    return drawn(lambda rng, n: rng.normal(78, 14, n).round(1))(frame)


def test_units_that_the_cells_state_are_converted(tmp_path):
    clean = cohort(weight=weights, glucose=drawn(lambda rng, n: rng.lognormal(4.7, 0.25, n).round(), 2))
    odd = np.arange(ROWS) % 4 == 0
    frame = clean.assign(
        weight=[
            f"{kg / 0.45359237:.3f} lb" if pounds else f"{kg} kg" for kg, pounds in zip(clean.weight, odd, strict=True)
        ],
        glucose=np.where(odd, clean.glucose / 18.016, clean.glucose),
        glucose_unit=np.where(odd, "mmol/L", "mg/dL"),
    )
    found = drafted(tmp_path, frame)
    assert found.task.columns == ("age", "sbp", "weight", "glucose", "sex")
    assert found.pools["north"].inputs[:, 2:4] == pytest.approx(clean[["weight", "glucose"]].to_numpy(), abs=1e-2)


def test_a_code_does_not_hide_a_second_unit(tmp_path):
    clean = cohort(temp=drawn(lambda rng, n: rng.normal(37, 0.7, n).round(1)))
    frame = clean.assign(temp=some("temp", lambda own: own * 1.8 + 32, 7)).assign(temp=some("temp", 999, 25))
    found = drafted(tmp_path, frame)
    expected = np.where(np.arange(ROWS) % 25, clean["temp"], np.nan)
    assert found.column("temp") == pytest.approx(expected, nan_ok=True)
    assert list(found.questions) == ["north, temp: 999", "north, temp: outliers"]


def by_outcome(other, sought):
    return lambda frame: np.where(frame["outcome"], *(drawn(own)(frame) for own in (sought, other)))


def follow_up(frame):
    return by_outcome(lambda rng, n: rng.integers(200, 1500, n), lambda rng, n: rng.integers(5, 900, n))(frame)


@variations(
    ("name", "make"),
    [
        ("flag", lambda frame: frame["outcome"]),
        ("flag", lambda frame: np.where(np.arange(ROWS) % 67, 1 - frame["outcome"], frame["outcome"])),
        ("to", by_outcome(lambda rng, n: rng.choice(["Home", "Rehab"], n), lambda rng, n: rng.choice(["X", "Y"], n))),
        (
            "to",
            by_outcome(lambda rng, n: rng.choice(["a", "b"], n), lambda rng, n: rng.choice(["a", "X", "X", "X"], n)),
        ),
        ("mrs", by_outcome(lambda rng, n: rng.integers(0, 3, n), lambda rng, n: rng.integers(3, 7, n))),
        ("score", by_outcome(lambda rng, n: rng.uniform(4, 6.4, n), lambda rng, n: rng.uniform(6.5, 12, n))),
        ("cause", by_outcome(lambda rng, n: [""] * n, lambda rng, n: rng.choice(["heart", "lung", "", ""], n))),
        ("walked", by_outcome(lambda rng, n: rng.integers(90, 600, n), lambda rng, n: np.full(n, np.nan))),
        ("seen", by_outcome(lambda rng, n: np.full(n, 365), lambda rng, n: rng.integers(1, 365, n))),
        ("icu", by_outcome(lambda rng, n: np.zeros(n), lambda rng, n: rng.integers(0, 30, n) * rng.integers(0, 2, n))),
        ("time", follow_up),
        ("OS_MONTHS", follow_up),
        ("futime", follow_up),
        ("days_to_last_contact", follow_up),
        ("giorni", follow_up),
    ],
)
def test_an_input_that_gives_the_outcome_away_is_left_out_with_a_question(name, make, tmp_path):
    frame = cohort(**{name: make}).rename(columns={"outcome": "status"})
    found = drafted(tmp_path, frame, arguments=["--time", "none"])
    assert (found.task.columns, list(found.questions)) == (("age", "sbp", "sex"), [name])


def test_a_strong_predictor_is_no_leak_and_a_regressions_copy_is(tmp_path):
    marker = by_outcome(lambda rng, n: rng.normal(10, 1, n), lambda rng, n: rng.normal(12.5, 1, n))
    tested = by_outcome(
        lambda rng, n: rng.choice([1, 2, np.nan], n), lambda rng, n: rng.choice([1, 2, 2, 1, np.nan], n)
    )
    assert not drafted(tmp_path, cohort(marker=marker, tested=tested)).questions
    stay = drawn(lambda rng, n: rng.lognormal(2, 0.6, n).round(1))
    assert list(drafted(tmp_path, cohort(outcome=stay, bill=lambda frame: frame["outcome"] * 950)).questions) == [
        "bill"
    ]


def test_a_target_that_is_a_formula_of_the_inputs_is_questioned(tmp_path):
    height = drawn(lambda rng, n: rng.normal(170, 9, n).round(), 2)
    frame = cohort(weight=weights, height=height, outcome=lambda own: (own.weight / own.height**2 * 1e4).round(2))
    assert "worked out exactly from weight, height" in drafted(tmp_path, frame).questions["north, formula"]


def test_both_eyes_are_kept_together_with_only_age_and_sex_to_go_by(tmp_path):
    people = cohort(rows=100).drop(columns="sbp")
    eyes = people.loc[people.index.repeat(2)].assign(
        eye=["OD", "OS"] * 100,
        iop=drawn(lambda rng, n: rng.normal(16, 4, n).round(1)),
    )
    found = drafted(tmp_path, eyes)
    assert list(found.questions) == ["north, patients"] and found.settings.sites["north"].patient == ("age", "sex")
    assert not drafted(tmp_path, cohort().sort_values(["sex", "age", "sbp"])).questions


def visits(**changes):
    people = cohort(rows=80, height=drawn(lambda rng, n: rng.normal(170, 9, n).round()), **changes)
    frame = people.loc[people.index.repeat(np.arange(80) % 3 + 1)]
    return frame.assign(sbp=drawn(lambda rng, n: rng.normal(145, 22, n).round(), 2)), frame.index


@variations(
    "key",
    [
        {"chart": lambda frame: 4_100_000 + 7919 * frame.index},
        {"Fallnummer": lambda frame: frame.index + 1},
        {"kod": lambda frame: frame.index + 1},
        {"who": lambda frame: [f"{chr(65 + at % 26)}. {['Oak', 'Elm', 'Ash', 'Yew'][at // 26]}" for at in frame.index]},
        {"ref": lambda frame: [f"ZK-{at:04}" for at in frame.index]},
        {},
    ],
    ids=lambda key: next(iter(key), "no key"),
)
def test_a_patients_rows_are_kept_together_with_a_question(key, tmp_path):
    frame, people = visits(**key)
    found = drafted(tmp_path, frame)
    assert len(found.questions) == 1 and found.task.columns == ("age", "sbp", "height", "sex")
    patients = pd.Series(found.pools["north"].patients)
    assert patients.groupby(people).nunique().max() == 1 and patients.nunique() > 70


@variations(
    "name",
    [
        "{0}{side}",
        "{side}_{0}",
        "scan_{0}_slice_{1}",
        "A{0}slice{1}",
        "vid{0}_frame{1:03}",
        "P_{0}_{side}_CC",
        "{0}-{1}",
    ],
)
def test_a_patients_images_are_kept_together(name, tmp_path):
    rng = np.random.default_rng(0)
    for number in range(24):
        file = (
            tmp_path
            / "d"
            / ("normal", "ill")[number // 2 % 2]
            / name.format(100 + number // 2, number % 2, side="LR"[number % 2])
        )
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 255, (8, 8), np.uint8)).save(file.with_suffix(".png"))
    found = drafted(tmp_path, arguments=[tmp_path / "d"])
    assert list(found.questions) == ["d, patient"]
    assert pd.Series(found.pools["d"].patients).value_counts().tolist() == [2] * 12


@variations(("given", "key"), [(False, "patient_id"), (True, "patient_id"), (False, "MRN")])
def test_an_outcome_in_a_second_file_is_joined(given, key, tmp_path):
    frame = cohort(patient_id=np.arange(ROWS) + 500)
    outcomes = frame[["patient_id", "outcome"]].sample(frac=1, random_state=0).rename(columns={"patient_id": key})
    outcomes.to_csv(second := tmp_path / "outcomes.csv", index=False)
    found = drafted(tmp_path, frame.drop(columns="outcome"), arguments=[second] * given)
    assert list(found.pools) == ["north"] and found.pools["north"].targets.tolist() == frame["outcome"].tolist()
    assert found.task.columns == ("age", "sbp", "sex") and not found.questions


def test_an_image_and_its_altered_copies_are_kept_together_and_a_plain_copy_is_left_out(tmp_path):
    rng = np.random.default_rng(0)
    for number in range(24):
        (folder := tmp_path / "d" / ("normal", "ill")[number // 12]).mkdir(parents=True, exist_ok=True)
        name = f"img{number // 2 % 6}{'_flip' * (number % 2)}.png"
        Image.fromarray(rng.integers(0, 255, (8, 8), np.uint8)).save(folder / name)
    (folder / "img[9].png").write_bytes((folder / "img0.png").read_bytes())
    found = drafted(tmp_path, arguments=[tmp_path / "d"])
    assert list(found.questions) == ["d, patient", "d, duplicates"]
    assert pd.Series(found.pools["d"].patients).value_counts().tolist() == [2] * 12


def test_a_users_text_stays_text(tmp_path):
    name, cell = "a\"'''\x1b[2J\u2028 # [b]", "x\n[model]\x07'''\\"
    frame = cohort(outcome=spelt("outcome", "theta", cell), **{name: some("age", 999), f"{name}2": 1})
    frame.to_csv(tmp_path / "north.csv", index=False)
    for switches in ([], ["--accept-guesses"]):
        output = cli("init", tmp_path / "north.csv", "--out", tmp_path / "e.toml", *switches)
        written = tomllib.loads(text := (tmp_path / "e.toml").read_text())
        assert all(letter.isprintable() or letter == "\n" for letter in output + text)
        assert written["task"]["classes"] == ["theta", cell] and name in written["task"]["numeric"]
        assert len(written.get("questions", "ab")) == 2
