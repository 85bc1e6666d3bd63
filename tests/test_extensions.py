"""A task, a predictor and an analysis from another package: the one that docs/reference/extending.md shows."""

import json
import re
import sys
import tomllib

import numpy as np
import pandas as pd
import pytest
from support import ROOT, cli, round_of, run, table_experiment

from fedekd_app import predict
from fedekd_app.config.loading import load_settings
from fedekd_app.errors import FederationError
from fedekd_app.federation.client import app

PAGE = (ROOT / "docs/reference/extending.md").read_text()
HEAD = """
rounds = 3
twin = false
analyses = ["above-the-mean"]
model.private = "toy:Bent"
train.epochs = 1
"""
TASK = """
[task]
kind = "robust"
knee = 0.5
target = "dose"
numeric = ["age", "days"]
"""


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


@pytest.fixture
def settings(tmp_path, monkeypatch):
    (about := tmp_path / "packages/toy-1.0.dist-info").mkdir(parents=True)
    (about / "METADATA").write_text("Metadata-Version: 2.1\nName: toy\nVersion: 1.0\n")
    groups = tomllib.loads(blocks("toml")[0])["project"]["entry-points"]
    lines = [f"[{group}]\n{name} = {value}\n" for group, own in groups.items() for name, value in own.items()]
    (about / "entry_points.txt").write_text("".join(lines))
    (about.parent / "toy.py").write_text("\n\n".join(blocks("python")))
    monkeypatch.syspath_prepend(about.parent)
    yield load_settings(table_experiment(tmp_path, ("east", "north", "south"), HEAD, TASK))
    del sys.modules["toy"]


@pytest.mark.slow
def test_they_go_through_a_run_a_resume_a_secure_sum_and_an_export(settings, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    out, asked = tmp_path / "out", set()

    def interrupted(message, context):
        if round_of(message) == 2:
            raise KeyboardInterrupt
        return app(message, context)

    def watched(message, context):
        asked.update((round_of(message), key) for key in message.content.array_records["arrays"] if "given" in key)
        reply = app(message, context)
        assert set(reply.content.array_records.get("arrays", {})) <= {"masked"}
        return reply

    with pytest.raises(KeyboardInterrupt):
        run(out, settings, interrupted)
    assert run(out, settings, watched, resume=True)["config"]["task"]["knee"] == 0.5
    assert asked == {(2, "analysis/above-the-mean/given/mean")}
    doses = pd.concat(map(pd.read_csv, tmp_path.glob("*.csv")))["dose"]
    found = pd.read_csv(out / "tables/above-the-mean.csv").iloc[0].tolist()
    assert found == pytest.approx([doses.mean(), (doses > doses.mean()).sum()])

    model, rows = out / "sites/east/model", pd.read_csv(tmp_path / "east.csv")
    described = json.loads((model / "model.json").read_text())
    assert '"kind": "bent"' in json.dumps(described)
    cli("export", model, "--out", tmp_path / "model.onnx")
    session = runtime.InferenceSession(tmp_path / "model.onnx")
    centre, scale = np.array([described["scaling"][name] for name in ("age", "days")]).T
    inputs = np.pad((rows[["age", "days"]] - centre) / scale, ((0, 0), (0, 2))).astype(np.float32)
    exported = session.run(None, {session.get_inputs()[0].name: inputs})[0][:, 0]
    assert exported == pytest.approx(predict(model, tmp_path / "east.csv").predictions, abs=1e-4)


@pytest.mark.slow
def test_a_statistic_of_the_wrong_shape_stays_at_its_site_and_a_resume_goes_on(settings, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("toy.total", lambda cohort, given: cohort.targets)
        with pytest.raises(FederationError, match="east cannot compute one of the plan's analyses"):
            run(tmp_path / "out", settings)
    assert "has the shape (60,), not (2,)" in (tmp_path / "out/sites/east/site.log").read_text()
    run(tmp_path / "out", settings, resume=True)
    assert (tmp_path / "out/tables/above-the-mean.csv").exists()


@pytest.mark.slow
def test_a_network_learns_a_target_that_is_far_from_zero(settings, tmp_path):
    changes = {"method": "local", "analyses": [], "model": {"private": "mlp-small"}, "train": {"epochs": 10}}
    task = {"target": "days", "numeric": ["age"]}  # 1,200 to 1,900
    result = run(tmp_path / "out", load_settings(tmp_path / "experiment.toml", changes | {"task": task}))
    assert result["sites"]["east"]["score"] < 200
