"""A plug-in site's own report for each form of targets, an install that cannot draw one, and the manual."""

import json
import re
from types import SimpleNamespace

import pytest
import torch
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from support import ROOT, python
from test_plugin_apps import linear, results, rows, sites
from torch.utils.data import DataLoader

from fedekd_app import FedeKD
from fedekd_app.federation.direct import DirectGrid

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("task", "outputs", "target"),
    [
        ("classification", 1, lambda x, y: y),
        ("classification", 2, lambda x, y: y[None].float()),
        ("classification", 2, lambda x, y: torch.stack([0.9 - 0.8 * y, 0.1 + 0.8 * y])),
        ("multi-label", 3, lambda x, y: x.sigmoid()),
        ("regression", 1, lambda x, y: x[:1]),
        ("regression", 2, lambda x, y: x[:2]),
    ],
)
def test_a_site_gets_its_report(task, outputs, target, tmp_path):
    strategy = {"task": task, "settings": {"train.epochs": 1}}
    site = results(tmp_path, lambda: linear(outputs), strategy, form=lambda x, y: (x, target(x, y)))
    home = next(tmp_path.glob("*/site-0"))
    assert json.loads((home / "verdict.json").read_text())["metrics"]["score"] == site["score"]
    assert len((home / "test.csv").read_text().splitlines()) == 17 and "site-0" in (home / "report.html").read_text()


def test_the_page_does_not_guess_how_many_classes_an_app_has(tmp_path):
    FedeKD().start(sites(tmp_path), linear(), 1, out=tmp_path / "out")
    assert "the second of two classes occurred" in (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize("also", [[], ["scipy", "sklearn"]])
def test_a_lean_install_loses_only_the_pages(also, tmp_path):
    code = f"""
import pathlib, sys, types
sys.modules.update(dict.fromkeys(["matplotlib", "jinja2", "PIL", "ray", *{also}]))
sys.path.append({str(ROOT / "tests")!r})
sys.modules["support"] = types.SimpleNamespace(same=None)  # it would import the command line
from test_plugin_apps import FedeKD, linear, sites
FedeKD().start(sites(pathlib.Path("state")), linear(), 1, out="out")
"""
    python(code, cwd=tmp_path)
    home = next(tmp_path.glob("state/*/site-0"))
    assert (home / "model/model.json").exists() and (tmp_path / "out/result.json").exists()
    assert "report.html" in (home / "site.log").read_text()


def test_every_snippet_in_the_manual_runs(tmp_path, monkeypatch):
    def loaders(context):
        return [DataLoader(rows(3 * context.node_config["partition-id"] + split), 8) for split in range(3)]

    def grid(handler):
        return DirectGrid(
            handler, {site: {"partition-id": site, "state-dir": str(tmp_path / "state")} for site in (1, 2)}
        )

    pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    pages = "".join((ROOT / "docs" / page).read_text() for page in ("your-flower-app.md", "reference/plugin.md"))
    snippets = re.findall(r"```python\n(.*?)```", pages, re.DOTALL)
    names = {"server": ServerApp(), "client": ClientApp(), "Net": linear, "Proxy": linear, "loaders": loaders}
    exec("\n".join(["import torch", *snippets[:3]]), names)
    names["main"](grid(names["client"]), SimpleNamespace(run_id=7))
    inputs, targets = next(iter(DataLoader(rows(0), 8)))
    names |= {"home": next(tmp_path.glob("state/2*/site-1")), "inputs": inputs, "targets": targets}
    exec("\n".join(snippets[3:]), names)
    assert (tmp_path / "results/7/report.html").exists() and (tmp_path / "model.onnx").exists()
    assert names["logits"].shape == (8, 2) and names["loss"] > 0
    result = names["FedeKD"]().start(grid(names["answer_with_own_training"]), linear(), 1)
    assert {"val-errors", "val-local-errors"} <= result.train_metrics_clientapp[1].keys()
