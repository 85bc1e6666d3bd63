import csv
import html
import re

import pytest
from support import TINY, cli, run, table_experiment, tiny

from fedekd_app.config.loading import cache_dir, expand, load_settings
from fedekd_app.config.study import load_study
from fedekd_app.errors import FederationError
from fedekd_app.federation.client import app
from fedekd_app.federation.direct import DirectGrid
from fedekd_app.federation.study import runner
from fedekd_app.federation.study.runner import run_cells
from fedekd_app.methods.local import LocalMethod
from fedekd_app.reporting.comparison import Estimate
from fedekd_app.reporting.pages.figures import Charts, Line
from fedekd_app.storage.files import write_csv

HOSTILE = "=<script>$a_&{"


def text_of(path):
    return " ".join(
        html.unescape(re.sub(r"<style>.*?</style>|<[^>]+>", " ", path.read_text(), flags=re.DOTALL)).split()
    )


@pytest.mark.slow
def test_a_runs_report_opens_with_the_answer_and_needs_no_network(tmp_path):
    result = run(tmp_path, tiny({"method": "fedekd-plus", "runtime.tensorboard": True}))
    cli("report", tmp_path)
    text = text_of(tmp_path / "report.html")
    for name, site in result["sites"].items():
        assert f"{name} {site['n_train']} trained, {site['n_test']} tested {site['verdict']}" in text
    assert "All sites on average" in text and "not the luck of training" in text and "% proxy" in text
    assert all(
        source.startswith("data:")
        for source in re.findall(r'(?:src|href)="([^"]*)', (tmp_path / "report.html").read_text())
    )
    assert {"deltas.svg", "gate.svg", "learning-site-0.svg"} <= {path.name for path in (tmp_path / "figures").iterdir()}
    assert "most disagrees" in text_of(tmp_path / "sites/site-0/report.html") and "most disagrees" not in text

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    logged = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("val-score/site-0")
    assert [event.value for event in logged] == pytest.approx(
        [row["sites"]["site-0"]["val_score"] for row in result["rounds"]]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [{"twin": False}, {"data.name": "diabetes"}, {"method": "local"}, {"data.sites": 14, "data.samples": 400}],
)
def test_reports_of_other_runs(changes, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:  # `report` draws them
        patch.setattr("fedekd_app.reporting.pages.site_report.write_site_report", lambda home: None)
        twins = tmp_path / "twins" if "data.sites" in changes else None
        result = run(tmp_path, tiny(changes | {"rounds": 1}), twins=twins)
    for verdict in sorted(tmp_path.glob("sites/*/verdict.json"))[1:]:
        verdict.unlink()  # one site's page will do
    cli("report", tmp_path)
    assert all(name in text_of(tmp_path / "report.html") for name in result["sites"])


@pytest.mark.slow
def test_class_names_stay_text(tmp_path):
    file = table_experiment(tmp_path)
    for path in tmp_path.iterdir():
        path.write_text(path.read_text().replace("ill", HOSTILE))
    run(tmp_path / "out", load_settings(file, {"sites": {"north": {"share-class-counts": True}}}))
    cli("report", tmp_path / "out")
    for page in (tmp_path / "out/report.html", tmp_path / "out/sites/north/report.html"):
        assert "<script" not in page.read_text() and HOSTILE in text_of(page)
    assert f",'{HOSTILE}" in (tmp_path / "out/sites/north/test.csv").read_text()


def test_only_formulas_are_defused(tmp_path):
    write_csv(tmp_path / "t.csv", [["-1", -1.5, "-1+2", "@a", "a=b"]])
    assert (tmp_path / "t.csv").read_text() == "-1,-1.5,'-1+2,'@a,a=b\n"


def test_an_interval_over_seeds():
    assert Estimate.of([1, 2, 3, None]) == pytest.approx((2, 4.3027 / 3**0.5), abs=1e-4)
    assert Estimate.of([1]) == (1, None)


STUDY = f"""
seeds = [0, 1, 2]
alphas = [0.5, 5]
methods = ["local", "fedekd"]
reference = "fedekd"
sweeps = [{{ gate.beta = [0, 2] }}]
[datasets."{HOSTILE}"]
"""


@pytest.mark.slow
def test_a_study_shares_twins_survives_a_failed_cell_and_skips_finished_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "_CELLS_AT_ONCE", 1)  # sites in one process share torch's random state
    (tmp_path / "study.toml").write_text(STUDY)
    manifest = load_study(tmp_path / "study.toml", {"settings": expand(TINY)}, tmp_path)
    manifest.write(tmp_path)
    doomed = next(cell for cell in manifest.cells if (cell.alpha, cell.arm, cell.settings.seed) == (5, "fedekd", 1))
    visited, trained = set(), []

    def handler(message, context, failing=True):
        config = message.content.config_records["config"]
        visited.add(config["fedekd-simulation"])
        return (
            None
            if failing and doomed.key in config["fedekd-simulation"] and config["fedekd-round"]
            else app(message, context)
        )

    update = LocalMethod.client_update
    monkeypatch.setattr(LocalMethod, "client_update", lambda *a: (trained.append(a), update(*a))[1])
    with pytest.raises(FederationError, match="1 of 24 cells failed"):
        run_cells(DirectGrid.simulating(handler, 3), tmp_path, 1, cache_dir())
    assert len(trained) == 6 * 3 * 3  # Local's six cells, of three sites and three exchanges
    assert "2 of 3, 1 failed" in cli("report", tmp_path)
    assert "seed 1 failed: round 1 has 0 of the 2 replies" in text_of(tmp_path / "report.html")

    visited.clear()
    run_cells(DirectGrid.simulating(lambda m, c: handler(m, c, False), 3), tmp_path, 1, cache_dir())
    assert len(visited) == 1
    assert "failed" not in cli("report", tmp_path)
    assert {"alpha-1-average.svg", "sweep-3.svg"} <= {path.name for path in (tmp_path / "figures").iterdir()}
    with (tmp_path / "table.csv").open() as file:
        local, fedekd = list(csv.DictReader(file))[:2]
    assert (local["dataset"], float(local["avg_delta"])) == (f"'{HOSTILE}", 0)
    assert float(local["paired_avg_delta"]) == -float(fedekd["avg_delta"])
    assert local["mean_score"] == fedekd["mean_twin_score"]
    assert r"=\textless{}script\textgreater{}\$a\_\&\{" in (tmp_path / "table.tex").read_text()
    assert (
        r"\<script\>" in (tmp_path / "table.md").read_text() and "<script" not in (tmp_path / "report.html").read_text()
    )


def test_a_variant_keeps_its_method_and_a_cell_that_cannot_be_set_up_is_failed(tmp_path):
    (tmp_path / "base.toml").write_text('method = "fedavg"')
    (tmp_path / "study.toml").write_text('variants.odd.model.proxy = "absent:build"\ndatasets.d.base = "base.toml"')
    manifest = load_study(tmp_path / "study.toml", {"settings": expand(TINY)}, tmp_path)
    assert [cell.settings.method for cell in manifest.cells] == ["fedekd"]
    manifest.write(tmp_path)
    with pytest.raises(FederationError, match="1 of 1 cells failed"):
        run_cells(DirectGrid.simulating(app, 3), tmp_path, 1, cache_dir())
    assert "1 failed" in cli("report", tmp_path)
    assert "cannot import" in text_of(tmp_path / "report.html")
    assert "1 failed" in cli("report", tmp_path)  # tables with no figure in them are still ours to replace


def test_a_settings_axis_is_in_order_though_the_first_method_lacks_a_value(tmp_path):
    lines = {"failed once": Line([0.25, 16], [0, 1]), "whole": Line([0.125, 0.25, 16], [0, 1, 1])}
    Charts(tmp_path).comparing("sweep", "", ("β", "Δ"), lines)
    assert re.findall(r"<!-- (.*) -->", (tmp_path / "sweep.svg").read_text())[:4] == ["0.125", "0.25", "16", "β"]
