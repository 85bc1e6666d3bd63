"""The MONAI, text and table apps, before and after plugging in, through real Flower."""

import difflib
import re
import shutil

import pytest
from processes import bare_flwr_run
from support import ROOT, result_in

VERSIONS = ("before", "after")


def versions(*marks):
    """The plain one uses nothing of ours, so only the full checks run it."""
    return [pytest.param("after", marks=marks), pytest.param("before", marks=pytest.mark.drill)]


def ran(example, version, folder, *arguments):
    app = shutil.copytree(ROOT / "examples" / example / version, folder / "app")
    return bare_flwr_run(app, "--federation-config", "client-resources-num-cpus=1", *arguments)


def final_score(log):
    return float(re.search(r"final score: ([\d.]+)|$", log)[1] or 0)


@pytest.mark.parametrize("example", ["monai-app", "text-app", "table-app"])
def test_fewer_than_twenty_lines_change(example):
    changed = 0
    for name in {path.name for version in VERSIONS for path in (ROOT / "examples" / example / version).glob("*.*")}:
        files = (ROOT / "examples" / example / version / name for version in VERSIONS)
        edits = difflib.SequenceMatcher(None, *([*filter(None, file.read_text().splitlines())] for file in files))
        changed += sum(max(j - i, m - k) for kind, i, j, k, m in edits.get_opcodes() if kind != "equal")
    assert 0 < changed < 20


@pytest.mark.parametrize("version", versions(pytest.mark.flower))
def test_the_monai_app(version, tmp_path):
    pytest.importorskip("monai")
    log = ran("monai-app", version, tmp_path, "-c", "rounds=2")
    assert final_score(log) > 0.5, log


@pytest.mark.parametrize("version", versions(pytest.mark.flower, pytest.mark.hub))
def test_the_text_app(version, tmp_path):
    hub = pytest.importorskip("huggingface_hub")
    for name in ("distilbert/distilbert-base-uncased", "sentence-transformers/all-MiniLM-L6-v2"):
        try:
            hub.hf_hub_download(name, "model.safetensors")
        except Exception as error:  # whatever the network raises
            pytest.skip(f"{name} is not to be had here: {error}")
    log = ran("text-app", version, tmp_path)
    assert final_score(log) > 0.75, log


@pytest.mark.flower
def test_the_table_app(tmp_path):
    log = ran("table-app", "after", tmp_path)
    reports = list(tmp_path.glob("app/results/*/report.html"))
    assert reports, log
    sites = result_in(reports[0].parent)["sites"].values()
    assert len(sites) == 2 and all(site["own_metrics"]["auc"] == pytest.approx(site["auroc"]) for site in sites)
    assert all(site["auroc"] > 0.7 for site in sites)


@pytest.mark.drill
def test_the_table_app_as_a_numpy_client(tmp_path):
    log = ran("table-app", "before", tmp_path)
    losses = [float(loss) for loss in re.findall(r"round \d+: ([\d.]+)", log)]
    assert len(losses) == 5 and losses[-1] < losses[0], log
