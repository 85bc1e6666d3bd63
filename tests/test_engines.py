"""`runtime.engine`: the choice, and the direct engine as users meet it."""

import csv
import multiprocessing
import os
import signal
import sys

import pandas as pd
import pytest
import torch
from processes import FRAGILE, Service, until
from support import cli, fedekd, result_in, run, table_experiment, tiny, weights_in

from fedekd_app.api.engines import cells_at_once, choose_engine, seconds_of, sites_at_once
from fedekd_app.config.loading import load_settings
from fedekd_app.deploy.processes import ProcessGroup
from fedekd_app.errors import FederationError
from fedekd_app.storage import tensorfile


@pytest.mark.parametrize(
    ("changes", "samples", "cells", "engine"),
    [
        ({}, 1000, 1, "direct"),
        ({}, 1000, 200, "ray"),
        ({}, 1_000_000, 1, "ray"),
        ({"model.private": "cnn"}, 10_000, 1, "ray"),
        ({}, 10_000, 1, "direct"),
        ({"runtime.workers": 1}, 1_000_000, 1, "direct"),
        ({"runtime.engine": "direct"}, 1_000_000, 1, "direct"),
        ({"runtime.engine": "ray"}, 10, 1, "ray"),
    ],
)
def test_ray_takes_the_work_that_repays_its_start(changes, samples, cells, engine):
    settings = tiny({"runtime.workers": 2} | changes)
    assert choose_engine(settings.runtime, 3, [seconds_of(settings, samples)] * cells) == engine


@pytest.mark.parametrize(
    ("changes", "seconds", "workers"),
    [
        ({}, [60] * 9, 4),
        ({}, [60] * 3, 3),
        ({}, [1] * 9, 1),
        ({}, [60] * 2, 1),
        ({"runtime.engine": "ray"}, [60] * 9, 1),
    ],
)
def test_a_study_shares_out_its_cells_unless_ray_would_keep_more_workers_busy(changes, seconds, workers):
    assert cells_at_once(tiny({"runtime.workers": 4} | changes).runtime, 3, seconds) == workers


forks = pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="no fork is made here")


@forks
@pytest.mark.parametrize(
    ("changes", "seconds", "count"),
    [
        ({}, 9, 3),
        ({}, 1, 1),
        ({"runtime.threads": 2}, 9, 1),
        ({"runtime.engine": "ray"}, 9, 1),
        ({"model.private": "own:build"}, 9, 1),
        ({"method": "pooled"}, 9, 1),
    ],
)
def test_only_our_own_light_models_are_forked(changes, seconds, count):
    assert sites_at_once(tiny({"runtime.workers": 4} | changes), seconds) == count


@forks
@pytest.mark.slow
def test_forks_give_the_same_bits_and_one_that_dies_costs_no_round(tmp_path, monkeypatch, no_pages):
    file = table_experiment(tmp_path, sites=("north", "south", "west"))
    cli("run", file, "--out", tmp_path / "here")
    monkeypatch.setattr("fedekd_app.api.preparation.sites_at_once", lambda *_: 2)
    with monkeypatch.context() as patch, pytest.raises(FederationError, match="a worker died"):
        patch.setattr("fedekd_app.site.participant.close", lambda *_: os._exit(1))
        cli("run", file, "--out", tmp_path / "apart")
    assert not multiprocessing.active_children()
    output = cli("run", "--resume", "--out", tmp_path / "apart")
    assert "in 2 processes" in output and "resuming after round 2" in output
    assert weights_in(tmp_path / "apart") == weights_in(tmp_path / "here")


def test_a_cluster_that_is_named_is_used(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")
    assert choose_engine(tiny().runtime, 3, [0]) == "ray" and cells_at_once(tiny().runtime, 3, [60] * 9) == 1


@pytest.mark.slow
def test_a_small_run_stays_in_the_process_and_leaves_it_as_it_was(tmp_path, monkeypatch, no_pages):
    # Few steps, since on a busy machine two threads spin for each other at every one.
    head = 'method = "fedavg"\nrounds = 1\ntwin = false\nmodel.private = "linear"\nruntime.threads = 2'
    file, out = table_experiment(tmp_path, head=head), tmp_path / "out"
    monkeypatch.setenv("FEDEKD_SITE", "absent.toml")
    output = cli("run", file, "--out", out)
    assert "in this process" in output and "round 1/1" in output and (out / "report.html").exists()
    assert (torch.get_num_threads(), os.environ["FEDEKD_SITE"]) == (1, "absent.toml")
    assert cli("status", out).startswith(f"{out}: completed")


@pytest.mark.slow
def test_a_failed_run_names_the_sites_cause(tmp_path):
    file = table_experiment(tmp_path, head='model.private = "absent:build"')
    with pytest.raises(FederationError, match="north: cannot import 'absent:build'"):
        cli("run", file, "--out", tmp_path / "out")
    assert result_in(tmp_path / "out")["status"] == "failed" and ": failed" in cli("status", tmp_path / "out")


@pytest.mark.slow
def test_a_study_keeps_its_other_cells_when_one_fails(tmp_path):
    table_experiment(tmp_path, head="rounds = 1")
    (study := tmp_path / "study.toml").write_text(
        'methods = ["local"]\nvariants.lost.model.private = "absent:build"\ndatasets.own.base = "experiment.toml"'
    )
    with pytest.raises(FederationError, match="1 of 2 cells failed"):
        cli("study", study, "--out", tmp_path / "out")
    with (tmp_path / "out/cells.csv").open() as file:
        assert [row["status"] for row in csv.DictReader(file)] == ["completed", "failed"]
    assert "in this process" in (tmp_path / "out/flower.log").read_text()


@pytest.mark.slow
def test_workers_give_the_same_scores_and_one_that_dies_costs_no_cell(tmp_path, monkeypatch, no_pages):
    table_experiment(tmp_path, head='rounds = 2\nmodel.private = "fragile:build"\nruntime.workers = 2')
    (tmp_path / "fragile.py").write_text(FRAGILE)
    monkeypatch.setattr(tensorfile, "save_file", tensorfile.save_file)  # which that file replaces
    (study := tmp_path / "study.toml").write_text('methods = ["fedekd", "fml"]\ndatasets.own.base = "experiment.toml"')
    cli("study", study, "--out", tmp_path / "here")
    monkeypatch.setattr("fedekd_app.api.preparation.cells_at_once", lambda *_: 2)
    (tmp_path / "tear-2").touch()
    with pytest.raises(FederationError, match="a worker died"):
        cli("study", study, "--out", tmp_path / "apart")
    assert not multiprocessing.active_children()
    cli("study", study, "--out", tmp_path / "apart")
    here, apart = (pd.read_csv(tmp_path / out / "cells.csv").filter(regex="score|delta") for out in ("here", "apart"))
    assert here.equals(apart) and here.drop(columns="worst_group_delta").notna().all(axis=None)


@pytest.mark.flower
def test_a_run_that_is_stopped_or_killed_inside_a_site_goes_on_under_ray_to_the_same_bits(tmp_path):
    file, out = table_experiment(tmp_path, head="rounds = 4"), tmp_path / "out"
    run(tmp_path / "unbroken", load_settings(file))
    file.write_text(file.read_text() + 'model = "fragile:build"\n')
    (tmp_path / "fragile.py").write_text(FRAGILE)
    endings = {2: (lambda _: cli("stop", out), 130), 3: (lambda process: process.terminate(), 128 + signal.SIGTERM)}
    with ProcessGroup() as family:
        for round, (end, code) in endings.items():
            (hold := tmp_path / f"hold-{round}").touch()
            command = ["fedekd", "run", str(file), "--out", str(out), *["--resume"] * (round > 2)]
            going = Service(family, command, tmp_path / f"{round}.log")
            until((tmp_path / "holding").exists)
            assert ": running" in cli("status", out)
            end(going.process)
            assert going.process.wait(60) == code and "Traceback" not in going.output
            assert f"stopped\n  last: round {round - 1}/4" in cli("status", out)
            hold.unlink()
            (tmp_path / "holding").unlink()
    output = fedekd("run", "--resume", "--out", out, "--set", "runtime.engine=ray").stdout
    assert "Flower's simulation" in output and "resuming after round 2" in output
    assert weights_in(out) == weights_in(tmp_path / "unbroken")
