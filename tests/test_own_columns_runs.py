"""Different columns across machines, with an absent site, and in a resume, a later run and an adoption."""

import json

import pandas as pd
import pytest
from support import cli, round_of, run, site_of, weights_in
from test_consent import Consortium
from test_different_columns import patients, written

from fedekd_app.config.loading import load_settings
from fedekd_app.data.tables.own_columns import own_columns
from fedekd_app.errors import FederationError
from fedekd_app.federation.client import app

pytestmark = pytest.mark.usefixtures("no_pages")
QUICK = {"rounds": 2, "twin": False}


def overheard(said):
    def handler(message, context):
        reply = app(message, context)
        for one in (message, reply):
            said.append(repr(one.error) if one.has_error() else repr(one.content))
        return reply

    return handler


def deployed(folder, keys):
    sites = Consortium(folder, 'columns = ["age", "ward"]' * ("lacks" in keys))
    file = sites.north / "site.toml"
    file.write_text(file.read_text().replace("patient = false", f"patient = false\n{keys}"))
    pd.read_csv(folder / "north.csv").assign(troponin=patients(0, 60)["troponin"]).to_csv(folder / "north.csv")
    return sites


@pytest.mark.slow
def test_no_message_of_a_simulation_names_an_own_column(tmp_path):
    keys = {"sites": {"north": {"missing": {"troponin": ["999"]}}}}
    run(tmp_path / "out", load_settings(written(tmp_path), QUICK | keys), overheard(said := []))
    assert "dose" in "".join(said) and "troponin" not in "".join(said)
    assert "troponin" in (tmp_path / "out/sites/north/model/card.md").read_text()


@pytest.mark.slow
def test_a_deployed_site_keeps_its_own_columns_to_itself(tmp_path):
    sites = deployed(tmp_path, 'lacks = ["dose"]\nown-columns = ["troponin"]')
    sites.run({"sites.north.lacks": ["dose"], "sites.north.own-columns": ["troponin"]}, overheard(said := []))
    assert "dose" in "".join(said) and "troponin" not in "".join(said)
    assert not [file for file in sites.out.rglob("*.*") if b"troponin" in file.read_bytes()]
    (card,) = sites.north.glob("state/*/model/card.md")
    assert "from the columns age, troponin, ward." in card.read_text()


@pytest.mark.parametrize(("keys", "planned"), [('lacks = ["dose"]', []), ("", ["dose"])])
def test_a_deployed_site_refuses_a_plan_that_is_wrong_about_what_it_lacks(keys, planned, tmp_path):
    with pytest.raises(FederationError, match="north lacks other columns than the plan says"):
        deployed(tmp_path, keys).run({"sites.north.lacks": planned})


def test_a_deployed_site_refuses_a_secure_sum_that_counts_on_its_empty_column(tmp_path):
    sites = Consortium(tmp_path)
    pd.read_csv(tmp_path / "north.csv").assign(dose=None).to_csv(tmp_path / "north.csv", index=False)
    with pytest.raises(FederationError, match="north cannot use its data"):
        sites.run()
    assert "column 'dose' is empty" in next(sites.north.glob("state/*/*.log")).read_text()


@pytest.mark.slow
@pytest.mark.parametrize("heedless", [False, True])
def test_the_last_holders_of_a_column_stay_out_of_a_rounds_sum(heedless, tmp_path, monkeypatch):
    file, more = written(tmp_path), {"a": ["dose"], "b": ["dose"], "c": []}
    for seed, (name, lacks) in enumerate(more.items(), 3):
        patients(seed).drop(columns=lacks).to_csv(tmp_path / f"{name}.csv", index=False)
    sites = {name: {"data": str(tmp_path / f"{name}.csv"), "lacks": lacks} for name, lacks in more.items()}
    if heedless:  # the sites hold to it themselves
        monkeypatch.setattr("fedekd_app.federation.server.protected.exposed_sites", lambda *_: {})

    def without_c(message, context):
        return None if (round_of(message), site_of(context)) == (1, 2) else app(message, context)

    # After a screening, the first round's cohort is fixed before anyone is known to be away.
    settings = load_settings(file, QUICK | {"rounds": 2, "sites": sites, "plus": {"screen": False}})
    result = run(tmp_path / "out", settings, without_c)
    first, second = result["rounds"]
    assert len(second["sites"]) == 6
    assert sorted(first["sites"]) == ([] if heedless else ["a", "b", "north"])


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    file = written(folder := tmp_path_factory.mktemp("own"))
    run(folder / "out", load_settings(file, QUICK))
    return folder


def test_an_earlier_runs_kinds_and_categories_stand(tmp_path):
    settings, fixed = load_settings(written(tmp_path)), {"gait": ("steady", "limping", "poor", "none")}
    assert own_columns(settings.task, settings.sites["north"], fixed) == {"troponin": None} | fixed


@pytest.mark.slow
def test_a_resume_ends_alike_and_holds_to_what_the_sites_lacked(finished):
    def interrupted(message, context):
        if round_of(message) == 2:
            raise KeyboardInterrupt
        return app(message, context)

    settings, out = load_settings(finished / "e.toml", QUICK), finished / "resumed"
    with pytest.raises(KeyboardInterrupt):
        run(out, settings, interrupted)
    with pytest.raises(Exception, match=r"sites\.south\.lacks was null"):
        run(out, load_settings(finished / "e.toml", QUICK | {"sites": {"south": {"lacks": ["age"]}}}), resume=True)
    run(out, settings, resume=True)
    assert weights_in(out) == weights_in(finished / "out")


@pytest.mark.slow
def test_a_later_run_meets_the_previous_model_and_needs_the_same_own_columns(finished):
    north = pd.read_csv(finished / "north.csv", keep_default_na=False)
    pd.concat([north, patients(7, 30)[north.columns]]).to_csv(finished / "later.csv", index=False)
    keys, earlier = {"data": str(finished / "later.csv")}, QUICK | {"earlier": {"dir": finished / "out"}}
    result = run(finished / "next", load_settings(finished / "e.toml", earlier | {"sites": {"north": keys}}))
    assert result["sites"]["north"]["previous_score"] > 0.8
    with pytest.raises(FederationError, match="north cannot go on from the earlier run"):
        run(finished / "other", load_settings(finished / "e.toml", earlier | {"sites": {"north": {"own-columns": []}}}))


@pytest.mark.slow
def test_a_newcomer_adopts_the_proxy_with_the_columns_that_it_has(finished):
    patients(8).drop(columns="ward").to_csv(finished / "new.csv", index=False)
    keys = ("--set", "lacks=ward", "--set", "own-columns=troponin")
    cli("adopt", finished / "out", finished / "new.csv", "--out", finished / "adopted", *keys)
    model = json.loads((finished / "adopted/model/model.json").read_text())
    assert model["unused"] == ["ward"] and model["scores"]["final"]["auroc"] > 0.8
