"""What `fedekd init` and `fedekd check` make of sites that hold different columns."""

import tomllib

import pytest
from drafting import cohort, drafted, drawn
from support import cli

from fedekd_app.errors import DataError
from fedekd_app.site.configured.site_samples import read_samples

TROPONIN = drawn(lambda rng, n: rng.lognormal(2, 0.4, n).round(1))


def answers(seed):
    return drawn(lambda rng, n: rng.choice(["Y", "N"], n), seed)


def test_the_task_is_the_union_and_a_column_of_one_site_is_its_own(tmp_path):
    north = cohort(troponin=TROPONIN, smokes=answers(2), record=range(1, 201), stay=lambda own: 3 + 9 * own.outcome)
    found = drafted(tmp_path, north.drop(columns="sbp"), cohort(1, palsy=answers(3)), cohort(2, palsy=answers(4)))
    sites = found.settings.sites
    assert found.task.columns == ("age", "sbp", "sex", "palsy")
    assert (sites["north"].lacks, sites["north"].own_columns) == (("sbp", "palsy"), ("troponin", "smokes"))
    assert not (sites["north"].rename or sites["south"].lacks or sites["south"].own_columns)
    assert list(found.questions) == ["north, stay"] and "troponin" not in found.task.scale
    said = cli("check", tmp_path / "e.toml", "--out", tmp_path / "out")
    assert "it lacks sbp, palsy" in said and "it adds its own troponin (a number), smokes (N, Y)" in said
    assert said.count("it keeps sbp, palsy at home") == 2


def test_one_site_finds_both_against_a_given_task(tmp_path):
    drafted(tmp_path, cohort(palsy=answers(3)))
    west = cohort(1, sbp=None, troponin=TROPONIN, smokes=answers(2), discharged_to=answers(5))
    west.to_csv(tmp_path / "west.csv", index=False)
    cli("init", "--task", tmp_path / "e.toml", tmp_path / "west.csv", "--out", tmp_path / "site.toml")
    site = tomllib.loads((tmp_path / "site.toml").read_text())
    assert (site["lacks"], site["own-columns"]) == (["sbp", "palsy"], ["troponin", "smokes"])
    assert list(site["questions"]) == ["discharged_to"] and "rename" not in site


def test_thousands_of_categories_are_refused_before_the_file_is_read(tmp_path):
    settings = drafted(tmp_path, cohort()).settings.with_columns({"code": list(map(str, range(5000)))})
    with pytest.raises(DataError, match="column 'code' has 5,000 categories, over the limit of 500"):
        read_samples(settings, "north", settings.sites["north"], tmp_path)


def test_too_many_categories_in_all_are_refused_and_init_leaves_out_the_widest_column(tmp_path, monkeypatch):
    monkeypatch.setattr("fedekd_app.data.infer.inputs.MAX_ALL_CATEGORIES", 5)
    settings = drafted(
        tmp_path, cohort(ward=drawn(lambda rng, n: rng.choice(["east", "west", "low", "top"], n)))
    ).settings
    assert list(settings.task.categorical) == ["sex"]
    settings = settings.with_columns({f"code{place}": list(map(str, range(500))) for place in range(4)})
    with pytest.raises(DataError, match=r"2,002 categories in all, over the limit of 2,000, and 'code0' \(500\)"):
        read_samples(settings, "north", settings.sites["north"], tmp_path)
