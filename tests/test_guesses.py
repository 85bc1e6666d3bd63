"""A guess of `fedekd init` is right, or else does no more harm than leaving out the cells or the column."""

import tomllib

import numpy as np
import pytest
from drafting import ROWS, cohort, drafted, drawn, some, spelt, variations
from support import cli

from fedekd_app import FedeKDError


def lognormal(median, spread, seed=1):
    return drawn(lambda rng, n: rng.lognormal(np.log(median), spread, n).round(3), seed)


def choice(*values, p=None):
    return drawn(lambda rng, n: rng.choice(values, n, p=p))


def pair(**changes):
    return cohort(0, **changes), cohort(1, **changes)


@variations(
    ("name", "median", "change", "cause"),
    [
        ("age", 60, lambda x: 2026 - x.round(), "calendar years"),
        ("marker", 40, lambda x: x * 2.2, "No usual factor fits"),
        ("marker", 40, lambda x: x * 38.67, "No usual factor fits"),
        ("sodium", 140, lambda x: x * 2.3, "No usual factor fits"),
        ("age", 60, lambda x: x * 40, "leaves it unlike the rest"),
    ],
)
def test_a_column_that_no_factor_of_its_kind_mends_is_left_out(name, median, change, cause, tmp_path):
    north, south = pair(**{name: lognormal(median, 0.12)})
    found = drafted(tmp_path, north, south.assign(**{name: change(south[name])}))
    assert name not in found.task.columns and list(found.questions) == [name]
    assert "Site south" in found.questions[name] and cause in found.questions[name]
    assert not any(site.units or site.confirmed for site in found.settings.sites.values())


def test_a_doubt_that_no_guess_settles_outlasts_accepting_the_guesses(tmp_path):
    drafted(tmp_path, cohort())
    cohort(1, age=lambda own: 2026 - own["age"]).to_csv(data := tmp_path / "south.csv", index=False)
    cli("init", "--task", tmp_path / "e.toml", data, "--out", site := tmp_path / "site.toml", "--accept-guesses")
    assert tomllib.loads(site.read_text()).keys().isdisjoint({"units", "confirmed"})
    site.write_text(site.read_text().replace('name = "south"', 'name = "north"'))
    with pytest.raises(FedeKDError, match="not ready: north"):
        cli("check", tmp_path / "e.toml", "--site", site)


@variations(
    ("ours", "theirs", "median", "factor"),
    [
        ("crp (mg/L)", "crp (mg/dL)", 8, 0.1),
        ("crp_mg_l", "crp_mg_dl", 8, 0.1),
        ("troponin [ng/L]", "troponin [µg/L]", 30, 0.001),
        ("creatinine (µmol/L)", "creatinine (mg/L)", 90, 1 / 8.842),
        ("weight_kg", "weight_lb", 20, 1 / 0.45359237),
    ],
)
def test_the_headers_units_decide_although_the_patients_differ(ours, theirs, median, factor, tmp_path):
    north, south = cohort(0, **{ours: lognormal(median, 0.5)}), cohort(1, x=lognormal(1.4 * median, 0.5))
    found = drafted(tmp_path, north, south.assign(x=south["x"] * factor).rename(columns={"x": theirs}))
    assert found.column(ours, "south") == pytest.approx(south["x"], rel=1e-5)


def test_calcium_in_milliequivalents_is_halved(tmp_path):
    north, south = pair(calcium=lognormal(2.35, 0.05))
    found = drafted(tmp_path, north, south.assign(calcium=2 * south["calcium"]))
    assert found.column("calcium", "south") == pytest.approx(south["calcium"])


def test_two_columns_under_each_others_headers_are_swapped_back(tmp_path):
    north, south = pair(dbp=lognormal(80, 0.12))
    found = drafted(tmp_path, north, south.rename(columns={"sbp": "dbp", "dbp": "sbp"}))
    assert list(found.questions) == ["south, dbp: swapped"]
    assert [found.column(name, "south").tolist() for name in ("sbp", "dbp")] == south[["sbp", "dbp"]].T.values.tolist()


def test_a_score_that_one_site_counts_from_one(tmp_path):
    north, south = pair(rankin=choice(*range(6)))
    found = drafted(tmp_path, north, south.assign(rankin=south["rankin"] + 1))
    assert list(found.questions) == ["south, rankin: units"]
    assert found.column("rankin", "south").tolist() == south["rankin"].tolist()


@variations(
    ("ours", "theirs", "no", "yes"),
    [("died", "survived", "0", "1"), ("outcome", "alive", "No", "Yes"), ("died", "survived", "N", "Y")],
)
def test_an_outcome_whose_header_asks_the_opposite(ours, theirs, no, yes, tmp_path):
    north, south = pair()
    other = south.assign(outcome=spelt("outcome", yes, no)).rename(columns={"outcome": theirs})
    found = drafted(tmp_path, north.rename(columns={"outcome": ours}), other)
    assert found.labels("south") == list(map(str, south["outcome"]))
    assert "seems to ask the opposite" in found.questions[f"south, {ours}: values"]


def test_an_input_whose_header_asks_the_opposite(tmp_path):
    north, south = pair(sex=spelt("sex", 0, 1))
    other = south.assign(sex=1 - south["sex"]).rename(columns={"sex": "female"})
    found = drafted(tmp_path, north.rename(columns={"sex": "male"}), other)
    assert found.column("male", "south") == list(map(str, south["sex"]))


def test_mirrored_shares_are_asked_about_unless_the_inputs_vouch_for_them(tmp_path):
    north, south = (cohort(seed, outcome=choice(0, 1, p=[1 - p, p])) for seed, p in enumerate((0.2, 0.8)))
    assert "coded the other way round" in drafted(tmp_path, north, south).questions["south, outcome: reversed"]
    north, south = (
        cohort(seed, outcome=lambda own, at=at: (lognormal(1, 0.15)(own) * own["age"] > at) * 1)
        for seed, at in enumerate((80, 52))
    )
    assert not drafted(tmp_path, north, south).questions


@variations(("no", "yes", "mark"), [("N", "Y", "x"), ("absent", "present", "✓"), ("0", "1", "1")])
def test_a_box_that_one_site_ticks_or_leaves_blank(no, yes, mark, tmp_path):
    north, south = pair(af=choice(no, yes, p=[0.75, 0.25]))
    found = drafted(tmp_path, north, south.assign(af=spelt("af", "", mark)))
    assert found.column("af", "south") == south["af"].tolist() and list(found.questions) == ["south, af: values"]


def test_a_code_for_not_known_that_only_one_site_uses_is_no_category(tmp_path):
    north, south = pair(af=choice(0, 1))
    found = drafted(tmp_path, north, south.assign(af=some("af", 9)))
    assert found.task.categorical["af"] == ("0", "1") and list(found.questions) == ["south, af: values"]
    assert set(found.column("af", "south")[::12]) == {None}


def test_categories_are_paired_by_meaning_or_by_clear_shares_and_never_by_chance(tmp_path):
    north, south = pair(smoking=choice("current", "former", "never"))
    found = drafted(tmp_path, north, south.assign(smoking=spelt("smoking", "Smoker", "Ex-smoker", "Non-smoker")))
    assert found.column("smoking", "south") == south["smoking"].tolist()
    foreign = spelt("smoking", "tupakoi", "lopettanut", "ei koskaan")
    found = drafted(tmp_path, north, south.assign(smoking=foreign))
    assert found.column("smoking", "south") == foreign(south).tolist() and len(found.questions) == 1
    north, south = pair(smoking=choice("current", "former", "never", p=[0.08, 0.27, 0.65]))
    assert drafted(tmp_path, north, south.assign(smoking=foreign)).column("smoking", "south") == [*south["smoking"]]


def test_an_id_under_an_unknown_name_is_no_input(tmp_path):
    people = cohort(rows=70, IPP=np.random.default_rng(0).permutation(900)[:70] + 100)
    visits = people.loc[people.index.repeat(np.arange(70) % 4 + 1)].assign(sbp=lognormal(140, 0.15))
    found = drafted(tmp_path, visits.sample(frac=1, random_state=0))
    assert found.task.columns == ("age", "sbp", "sex") and len(set(found.pools["north"].patients)) == 70


def as_dates(numbers):
    return [f"2026-{at % 12 + 1:02}-{at // 12 + 1:02}" for at in range(len(numbers))]


def test_some_cells_that_are_no_numbers_do_not_cost_the_column(tmp_path):
    north, south = pair(potassium=lognormal(4.2, 0.1))
    found = drafted(tmp_path, north, south.assign(potassium=some("potassium", as_dates, 4)))
    expected = np.where(np.arange(ROWS) % 4, south["potassium"], np.nan)
    assert found.column("potassium", "south") == pytest.approx(expected, nan_ok=True)
    assert "line 2, column 'potassium' has '2026-01-01'" in found.questions["south, potassium: words"]


@variations(("cells", "first"), [(as_dates, "2026-01-01"), (lambda own: [f"{at}:30" for at in own.index], "0:30")])
def test_a_column_that_one_site_spoils_is_asked_about_by_site_line_and_value(cells, first, tmp_path):
    north, south = pair(delay=lognormal(90, 0.5))
    found = drafted(tmp_path, north, south.assign(delay=cells))
    assert "delay" not in found.task.columns
    assert f"south.csv, line 2, column 'delay' has '{first}'" in found.questions["delay"]


def test_one_site_can_be_given_a_key_of_its_own(tmp_path):
    north, south = pair(sex=spelt("sex", "weiblich", "männlich"))
    south.to_csv(file := tmp_path / "süd.csv", index=False, encoding="cp1252")
    with pytest.raises(FedeKDError, match=r"encoding.*\n.*--set sites\..?süd.?\.KEY=VALUE"):
        drafted(tmp_path, north, arguments=[file])
    found = drafted(tmp_path, north, arguments=[file, "--set", "sites.süd.encoding=cp1252"])
    assert found.column("sex", "süd") == south["sex"].tolist() and set(found.column("sex")) == set(north["sex"])
    with pytest.raises(FedeKDError, match="NAME is one of north"):
        drafted(tmp_path, north, arguments=["--set", "sites.nord.encoding=cp1252"])


def test_a_code_among_likely_measurements_shows_by_how_common_it_is(tmp_path):
    clean = cohort(weight=drawn(lambda rng, n: rng.normal(80, 16, n).round()))
    assert not drafted(tmp_path, clean).questions
    assert list(drafted(tmp_path, clean.assign(weight=some("weight", 99, 6))).questions) == ["north, weight: 99"]
