"""The commands of examples/stroke/walkthrough.md, as they stand, on the stroke hospitals or on made-up ones."""

import json
import os
import re
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from processes import Service
from support import ROOT, result_in

from fedekd_app.deploy.processes import ProcessGroup, free_port

pytestmark = pytest.mark.drill
HOSPITALS = {"h1": 293, "h134": 524, "h39": 305, "h4": 225}


def made_up(path, rows, task):
    rng = np.random.default_rng(rows)
    data = pd.DataFrame({name: rng.integers(40, 90, rows) for name in task["numeric"]})
    data = data.assign(**{name: rng.choice(values, rows) for name, values in task["categorical"].items()})
    data.assign(outcome=np.where(data.AGE + rng.normal(0, 15, rows) > 62, "poor", "good")).to_csv(path, index=False)


def test_two_months_at_the_stroke_hospitals(tmp_path):
    settings = Path(shutil.copy(ROOT / "examples/stroke/monthly.toml", tmp_path))
    (data := tmp_path / "data").mkdir()
    for name, rows in HOSPITALS.items():
        if (real := Path(os.environ.get("FEDEKD_DATA_DIR", tmp_path), "stroke", f"{name}.csv")).exists():
            shutil.copy(real, data)
        else:
            made_up(data / f"{name}.csv", rows, tomllib.loads(settings.read_text())["task"])
    script = "".join(re.findall(r"(?s)```sh\n(.*?)```", (ROOT / "examples/stroke/walkthrough.md").read_text()))
    script = script.replace("8443", str(free_port())).replace("8000", str(free_port()))
    with ProcessGroup() as family:
        shell = Service(family, ["bash", "-exc", f'cd "$0"\n{script}', str(tmp_path)], tmp_path / "shell.log")
        assert shell.process.wait(1500) == 0, shell.output
    assert all(text in shell.output for text in ("online: h1, h134", ": stopped", "Against the earlier run"))

    # The run that was refused left only a log.
    first, second = sorted(model.parent for model in (tmp_path / "federation/sites/h134/state").glob("2*/model"))
    tested = [set(pd.read_csv(home / "test.csv").id) for home in (first, second)]
    assert tested[0] == {row for row in tested[1] if row < 399} and len(tested[1]) == 105
    for home in (first, second):
        record = json.loads((home / "verdict.json").read_text())
        assert record["operating_point"]["goal"] == {"sensitivity": 0.9, "positive": "poor"}
        assert (
            record["scores"]["final"]["per_class"]["poor"]["sensitivity"] > 0.75 and len(record["groups"]["AGE"]) == 3
        )
    assert "New against previous" in (second / "report.html").read_text()

    calls, there = pd.read_csv(tmp_path / "calls.csv"), pd.read_csv(tmp_path / "at-h39/test.csv")
    assert calls.prediction.equals(there.prediction) and result_in(tmp_path / "at-h39")["score"] < 0.69
    sites = result_in(tmp_path / "february")["sites"]
    assert {name: site["previous_score"] is None for name, site in sites.items()} == {
        "h1": False,
        "h134": False,
        "h39": True,
    }
    assert (tmp_path / "at-h4/model/card.md").exists() and (tmp_path / "stroke.onnx").exists()
