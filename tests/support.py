"""Small federations that run in this process, and the files that they read."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

from fedekd_app.cli.main import app as command_line
from fedekd_app.config.loading import expand, load_settings
from fedekd_app.deploy.processes import quiet_environment
from fedekd_app.federation.client import app
from fedekd_app.federation.direct import DirectGrid
from fedekd_app.federation.server.experiment import Experiment
from fedekd_app.reporting.folder import RunFolder
from fedekd_app.storage import tensorfile

ROOT = Path(__file__).parents[1]
MARKER = "FAKE-PATIENT-123"

TINY = {
    "method": "fedekd",
    "rounds": 2,
    "data.name": "digits",
    "data.sites": 3,
    "data.samples": 210,
    "data.alpha": 2,
    "model.private": "mlp-small",
    "model.proxy": "linear",
    "train.epochs": 1,
    "proxy.epochs": 1,
    "runtime.precision": "float32",
    "runtime.device": "cpu",
}

needs_real_data = pytest.mark.skipif("FEDEKD_DATA_DIR" not in os.environ, reason="FEDEKD_DATA_DIR is unset")


def tiny(changes=None):
    return load_settings(None, expand(TINY | (changes or {})))


def run(out, settings, handler=app, grid=None, twins=None, say=len, **switches):
    grid = grid or DirectGrid.simulating(handler, len(settings.site_names))
    return Experiment(settings, RunFolder(out), workers=1, twins=twins, say=say).run(grid, **switches)


def round_of(message):
    """0 for the handshake."""
    return message.content.config_records["config"].get("fedekd-round", 0)


def site_of(context):
    return context.node_config["partition-id"]


def weights_in(out):
    """A digest of the global proxy and of every site's final model."""
    from safetensors.torch import load_file

    files = [*out.glob("proxy.safetensors"), *sorted(out.glob("sites/*/model/weights.safetensors"))]
    assert files
    return [tensorfile.checksum(load_file(file)) for file in files]


def scores(result, key="score"):
    return {name: site[key] for name, site in result["sites"].items()}


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def cli(*arguments):
    """The command in this process. Its errors are raised."""
    result = CliRunner().invoke(command_line, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def fedekd(*arguments, check=True, **options):
    """The command as a user runs it."""
    options = {"env": quiet_environment(), "timeout": 900} | options
    done = subprocess.run(["fedekd", *map(str, arguments)], capture_output=True, text=True, **options)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def python(code, **options):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True, **options).stdout


def result_in(out):
    return json.loads((out / "result.json").read_text())


def class_folders(root, classes, count=15, seed=0):
    """Grey squares, each class a little brighter than the one before it in the alphabet."""
    rng = np.random.default_rng(seed)
    for name in classes:
        (root / name).mkdir(parents=True)
        for index in range(count):
            pixels = rng.normal(60 + 60 * (ord(name[0]) - ord("a")), 20, (12, 12)).clip(0, 255)
            Image.fromarray(pixels.astype(np.uint8)).save(root / name / f"{name}{index}.png")
    return root


def table(path, rows=60, seed=0, note="fine"):
    rng = np.random.default_rng(seed)
    lines = ["age,dose,ward,note,outcome,days"]
    for _ in range(rows):
        age, dose, ward = rng.integers(20, 90), rng.uniform(0, 5), rng.choice(["east", "west"])
        lines.append(f"{age},{dose:.2f},{ward},{note},{'ill' if age > 55 else 'well'},{1000 + 10 * age + dose:.1f}")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n")
    return path


TABLE_TASK = """
[task]
classes = ["well", "ill"]
target = "outcome"
numeric = ["age", "dose"]
categorical = { ward = ["east", "west"] }
"""


def table_experiment(folder, sites=("north", "south"), head="rounds = 2", task=TABLE_TASK, note="fine"):
    for seed, name in enumerate(sites):
        table(folder / f"{name}.csv", seed=seed, note=note)
    listed = "".join(f'\n[sites.{name}]\ndata = "{name}.csv"\n' for name in sites)
    head = head if "analyses" in head else f"analyses = []\n{head}"  # they would add exchanges to every short run
    (folder / "experiment.toml").write_text(head + "\n" + task + listed)
    return folder / "experiment.toml"
