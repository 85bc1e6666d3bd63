"""The commands as users run them, on Flower's Ray simulation."""

import csv
import difflib
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from processes import Service, bare_flwr_run, finished, marked
from support import ROOT, TINY, fedekd, needs_real_data, result_in, run, scores, tiny, weights_in

from fedekd_app.deploy.processes import ProcessGroup, free_port, quiet_environment, simulation_environment

pytestmark = pytest.mark.flower

# `ray start` refuses to add a node while Ray is kept on loopback.
TWO_RAY_NODES = """
import signal, sys
from ray.cluster_utils import Cluster

cluster = Cluster()
cluster.add_node(num_cpus=1, gcs_server_port=int(sys.argv[1]), include_dashboard=False)
cluster.add_node(num_cpus=1)
print("both are up")
signal.pause()
"""


def assignments(changes=None):
    return [
        word
        for key, value in (TINY | {"runtime.engine": "ray"} | (changes or {})).items()
        for word in ("--set", f"{key}={value}")
    ]


@pytest.mark.drill
def test_bare_flwr_run_uses_every_node_and_says_where_its_results_are(tmp_path):
    log = bare_flwr_run(
        ROOT, "-c", f'rounds=8 out="{tmp_path}"', "--federation-config", "num-supernodes=3 client-resources-num-cpus=1"
    )
    assert f"results are in {tmp_path}" in log, log
    result = result_in(tmp_path)
    assert (result["status"], len(result["sites"])) == ("completed", 3)
    assert result["summary"]["mean_score"] > 0.9


def test_the_default_job_from_a_wheel_in_an_empty_folder(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, ROOT], check=True)
    subprocess.run(
        [
            sys.executable,
            "-m",
            "pip",
            "install",
            "-q",
            "--no-deps",
            "--no-index",
            "--target",
            tmp_path / "site",
            *tmp_path.glob("*.whl"),
        ],
        check=True,
    )
    assert (tmp_path / "site/fedekd_app/py.typed").exists() and (
        tmp_path / "site/fedekd_app/presets/digits.toml"
    ).exists()
    (empty := tmp_path / "empty").mkdir()
    environment = quiet_environment() | {"PYTHONPATH": str(tmp_path / "site"), "FEDEKD_TEST_MARK": str(tmp_path)}
    output = fedekd("run", "digits", "--set", "runtime.engine=ray", cwd=empty, env=environment).stdout
    (out,) = (empty / "results").iterdir()
    result = result_in(out)
    assert len(result["sites"]) == 6 and result["summary"]["mean_score"] >= 0.9
    assert "round 15/15" in output and re.search(r"site-5 +\d+ +[\d.]+% +[\d.]+% +[+−][\d.]+", output)
    assert {"report.html", "rounds.jsonl", "proxy.safetensors"} <= {path.name for path in out.iterdir()}
    assert marked(str(tmp_path)) == []


@pytest.mark.drill
def test_two_runs_at_once_with_ctrl_c_a_resume_and_any_number_of_workers(tmp_path):
    long = {"rounds": 30}
    run(tmp_path / "direct", tiny(long))
    with ProcessGroup() as family:
        one, two = (
            Service(
                family,
                ["fedekd", "run", *assignments(long | {"runtime.workers": workers}), "--out", str(tmp_path / name)],
                tmp_path / f"{name}.log",
                FEDEKD_TEST_MARK=str(tmp_path / name),
            )
            for name, workers in (("one", 1), ("two", 3))
        )
        one.says("round 3/30")
        one.process.send_signal(signal.SIGINT)
        assert one.process.wait(60) != 0 and "Traceback" not in one.output
        assert marked(str(tmp_path / "one")) == []
        finished(two)
    assert "resuming after round" in fedekd("run", "--resume", "--out", tmp_path / "one").stdout
    assert weights_in(tmp_path / "one") == weights_in(tmp_path / "two") == weights_in(tmp_path / "direct")


@pytest.mark.drill
def test_a_study_with_a_failed_cell_exits_non_zero_and_keeps_the_rest(tmp_path):
    (tmp_path / "s.toml").write_text(
        'methods = ["local", "fedekd"]\nvariants.wild.train = { lr = 1e30, optimizer = "sgd" }\n[datasets.digits]'
    )
    done = fedekd(
        "study",
        "s.toml",
        *(f"settings.{word}" if "=" in word else word for word in assignments()),
        cwd=tmp_path,
        check=False,
    )
    assert done.returncode == 1 and "1 of 3 cells failed" in done.stderr and "min left" in done.stdout
    with (tmp_path / "results/s/cells.csv").open() as file:
        assert [row["status"] for row in csv.DictReader(file)] == ["completed", "completed", "failed"]


@pytest.mark.drill
def test_a_failed_run_exits_non_zero_with_the_sites_cause(tmp_path):
    done = fedekd("run", *assignments({"model.private": "absent:build"}), "--out", tmp_path, check=False)
    assert done.returncode == 1 and "cannot import 'absent:build'" in done.stderr and "Traceback" not in done.stderr
    assert result_in(tmp_path)["status"] == "failed"


@needs_real_data
@pytest.mark.drill
def test_the_heart_example_as_its_readme_has_it(tmp_path):
    example = shutil.copytree(
        ROOT / "examples/heart", tmp_path / "heart", ignore=shutil.ignore_patterns("data", "results")
    )
    commands = re.search(r"```sh\n(.*?)```", (example / "README.md").read_text(), re.DOTALL)[1]
    subprocess.run(["sh", "-ec", commands], cwd=example, env=quiet_environment(), check=True, timeout=600)
    result = result_in(example / "results/heart")
    assert len(scores(result)) == 4 and result["summary"]["mean_score"] > 0.75
    assert len((example / "results/predictions.csv").read_text().splitlines()) == 1 + 303


@needs_real_data
@pytest.mark.drill
def test_the_stroke_example_tests_every_patient_and_gives_the_federation_a_verdict(tmp_path):
    shutil.copy(ROOT / "examples/stroke/stroke.toml", tmp_path)
    (tmp_path / "data").symlink_to(Path(os.environ["FEDEKD_DATA_DIR"], "stroke"))
    output = fedekd("run", "stroke.toml", "--set", "rounds=3", "--out", "out", cwd=tmp_path).stdout
    result = result_in(tmp_path / "out")
    for name, site in result["sites"].items():
        assert site["n_test"] == site["n_train"] == len((tmp_path / f"data/{name}.csv").read_text().splitlines()) - 1
    low, high = result["summary"]["delta_interval"]
    assert len(result["sites"]) == 8 and low < result["summary"]["avg_delta"] < high
    assert "the sites on average" in output


@pytest.mark.parametrize("version", ["before", "after"])
@pytest.mark.drill  # .ci/oldest runs it too
def test_the_existing_app(version, tmp_path):
    log = bare_flwr_run(shutil.copytree(ROOT / "examples/existing-app" / version, tmp_path / "app"))
    assert float(re.search(r"final accuracy: ([\d.]+)|$", log)[1] or 0) > 0.85, log
    assert ("alone: " in log) == (version == "after")


def test_the_existing_app_changes_at_most_fifteen_lines():
    before, after = (
        [
            line
            for path in sorted((ROOT / "examples/existing-app" / version).glob("*.*"))
            for line in path.read_text().splitlines()
            if line
        ]
        for version in ("before", "after")
    )
    edits = [edit for edit in difflib.SequenceMatcher(None, before, after).get_opcodes() if edit[0] != "equal"]
    assert 0 < sum(max(old_end - old, new_end - new) for _, old, old_end, new, new_end in edits) <= 15


@pytest.mark.drill
def test_a_simulation_joins_a_ray_cluster_of_two_nodes(tmp_path):
    (tmp_path / "where.py").write_text(
        "import pathlib, sys\nfrom fedekd_app.models.zoo import ZOO\n"
        "def build(shape, outputs):\n"
        "    if 'ray' in sys.modules:\n"
        "        node = sys.modules['ray'].get_runtime_context().get_node_id()\n"
        "        pathlib.Path(__file__).with_name('node-' + node).touch()\n"
        "    return ZOO['mlp-small'](shape, outputs)\n"
    )
    with TemporaryDirectory(dir="/tmp") as scratch, ProcessGroup() as family:
        environment, port = simulation_environment(Path(scratch)), free_port()
        ray = Service(family, [sys.executable, "-c", TWO_RAY_NODES, str(port)], tmp_path / "ray.log", **environment)
        ray.says("both are up")
        cluster = {"RAY_ADDRESS": f"127.0.0.1:{port}", "FLWR_HOME": str(tmp_path / "flwr")}
        fedekd(
            "run",
            *assignments({"model.private": "where:build"}),
            "--out",
            "out",
            cwd=tmp_path,
            env=environment | cluster,
        )
    run(tmp_path / "direct", tiny())
    assert len(list(tmp_path.glob("node-*"))) == 2
    assert weights_in(tmp_path / "out") == weights_in(tmp_path / "direct")
