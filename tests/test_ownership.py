"""We remove or replace only what we can prove we wrote, and only once its replacement is sure to be made."""

import os
import shutil
from pathlib import Path

import pytest
from processes import contents
from support import cli, result_in, round_of, run, table_experiment, weights_in

from fedekd_app.config.loading import load_settings
from fedekd_app.config.study import load_study
from fedekd_app.data.cache import cached
from fedekd_app.deploy import launch
from fedekd_app.errors import FedeKDError, FederationError, InTheWayError
from fedekd_app.federation.client import app
from fedekd_app.federation.direct import DirectGrid
from fedekd_app.federation.server import jobs
from fedekd_app.federation.server.checkpoints import Checkpoints
from fedekd_app.federation.server.progress import Progress
from fedekd_app.federation.study.runner import run_cells
from fedekd_app.reporting.folder import RunFolder
from fedekd_app.site.store import locked
from fedekd_app.storage.manifest import MANIFEST

pytestmark = pytest.mark.usefixtures("few_trees")
RELEASED = Path(__file__).with_name("released") / "folders-1.zip"
HEAD = 'rounds = 2\ntwin = false\nmodel = { private = "mlp-small", proxy = "linear" }'


def plant(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"my own {name}\n")
    return {name: (folder / name).read_bytes() for name in names}


@pytest.fixture
def released(tmp_path, monkeypatch):
    """The first release's run in finished/ and its study in study/, with every file that they wrote."""
    shutil.unpack_archive(RELEASED, tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(launch, "simulate", lambda *_: pytest.fail("Flower was started"))
    return tmp_path


@pytest.fixture
def settings(tmp_path, no_pages):
    return load_settings(table_experiment(tmp_path, head=HEAD))


def test_every_file_that_a_run_writes_is_recognised(tmp_path):
    file = table_experiment(tmp_path, ["north"], head="rounds = 1\nfolds = 2\nruntime.tensorboard = true")
    run(out := tmp_path / "out", load_settings(file))
    jobs._report(RunFolder(out))
    assert {str(path.relative_to(out)) for path in RunFolder(out).files()} == contents(out).keys() - {".lock"}


def test_every_file_that_the_first_release_wrote_is_recognised(released):
    out = released / "finished"
    found = {str(path.relative_to(out)) for path in RunFolder(out).files()}
    assert found == contents(out).keys() - {".lock", "flower.log"}
    for _ in range(2):
        assert "fedekd  1 of 1" in cli("report", "study")


def test_a_users_file_under_any_of_our_names_is_refused_by_name(released):
    names = [name for name in contents(released / "finished") if not name.startswith("tensorboard")]
    for number, name in enumerate([*names, "figures", "checkpoints", "sites/north"]):
        own = plant(out := released / f"mine-{number}", name)
        with pytest.raises(InTheWayError, match=name):
            cli("run", "experiment.toml", "--out", out, "--overwrite")
        assert contents(out) == own


def test_the_coordinator_refuses_too_where_no_command_has_looked(settings, tmp_path):
    own = plant(out := tmp_path / "out", "settings.json", "checkpoints/best.pt", "figures/mine.png")
    for switches in ({}, {"overwrite": True}, {"resume": True}):
        with pytest.raises(InTheWayError, match=r"settings\.json"):
            run(out, settings, **switches)
    assert contents(out) == own | {".lock": b""}


def test_a_users_files_inside_our_folders_survive_an_overwrite(released, settings):
    out = released / "finished"
    before = contents(out)
    folders = ("figures", "checkpoints", "tensorboard", "sites/north", "sites/north/model", "sites/north/state")
    plant(out, "figures/mine.svg", *(f"{folder}/{name}" for folder in folders for name in ("notes.txt", ".hidden")))
    for name in ("checkpoints/round-3.safetensors", "figures/gate.svg", "sites/north/model/weights.safetensors"):
        shutil.copy(out / name, (out / name).with_stem(f"{Path(name).stem} copy"))
    shutil.copytree(out / "sites/south", out / "sites/south-backup")
    own = {name: data for name, data in contents(out).items() if name not in before}
    run(out, settings, overwrite=True)
    assert len(own) > 20 and own.items() <= contents(out).items()
    assert len(result_in(out)["rounds"]) == 2
    assert not {"figures/gate.svg", "checkpoints/round-3.safetensors"} & contents(out).keys()
    assert not list(out.glob("overwrite*")) and not list(out.glob("tensorboard/events*"))


def test_a_failed_overwrite_loses_nothing_and_resumes(released, settings):
    before = contents(out := released / "finished")
    typo = load_settings("experiment.toml", {"model": {"private": "absent:build"}})
    with pytest.raises(FederationError, match="cannot build"):
        run(out, typo, overwrite=True)
    with pytest.raises(FederationError, match="round 2 has 0"):
        run(out, settings, lambda m, c: None if round_of(m) == 2 else app(m, c), overwrite=True)
    assert before.items() <= contents(out).items()
    with pytest.raises(FedeKDError, match="already holds a result"):
        run(out, settings)
    assert RunFolder(out).settings_to_resume()["rounds"] == 2
    run(out, settings, resume=True)
    run(released / "unbroken", settings)
    assert weights_in(out) == weights_in(released / "unbroken") and not list(out.glob("overwrite*"))


def test_an_overwrite_that_never_began_does_not_hide_an_interrupted_run(settings, tmp_path):
    with pytest.raises(FederationError):
        run(out := tmp_path / "out", settings, lambda m, c: None if round_of(m) == 2 else app(m, c))
    typo = load_settings(tmp_path / "experiment.toml", {"model": {"private": "absent:build"}})
    with pytest.raises(FederationError, match="cannot build"):
        run(out, typo, overwrite=True)
    assert run(out, settings, resume=True)["status"] == "completed" and not list(out.glob("overwrite*"))


def test_a_run_killed_before_its_first_checkpoint_starts_afresh(settings, tmp_path):
    with pytest.raises(FedeKDError, match="holds no experiment to resume"):
        run(tmp_path / "mistyped", settings, resume=True)
    with RunFolder(out := tmp_path / "out").claimed():
        RunFolder(out).start(settings, simulated=True, overwrite=False)
    assert run(out, settings, resume=True)["status"] == "completed"
    # The first release wrote this checkpoint before settings.json.
    early = RunFolder(tmp_path / "early")
    Checkpoints(early.path / "checkpoints", settings).save({}, Progress())
    assert early.start(settings, simulated=True, overwrite=False) == early and not early.has_checkpoint


@pytest.mark.parametrize(
    ("folder", "name"),
    [
        *(("study", name) for name in ("report.html", "table.md", "table.tex", "table.csv", "cells.csv")),
        *(("finished", name) for name in ("report.html", "figures/gate.svg", "sites/south/figures/learning.svg")),
        ("finished/sites/north", "report.html"),
    ],
)
def test_report_and_study_replace_no_file_of_the_users(folder, name, released):
    plant(released / folder, name)
    before = contents(released)
    with pytest.raises(InTheWayError, match=name):
        cli("report", folder)
    if folder == "study":
        with pytest.raises(InTheWayError, match=name):
            cli("study", "study.toml", "--out", folder)
    assert contents(released) == before


def test_a_run_and_a_study_keep_out_of_each_others_folders(released):
    with pytest.raises(FedeKDError, match="holds a study"):
        cli("run", "experiment.toml", "--out", "study", "--overwrite")
    with pytest.raises(FedeKDError, match="holds a single run"):
        cli("study", "study.toml", "--out", "finished")


def test_a_study_tidies_away_only_its_own_files(settings, tmp_path):
    (tmp_path / "study.toml").write_text('methods = ["fedekd"]\ndatasets.table.base = "experiment.toml"')
    (manifest := load_study(tmp_path / "study.toml", {}, tmp_path)).write(tmp_path)
    own = plant(cell := tmp_path / "cells" / manifest.cells[0].key, "checkpoints/best.pt", "sites/north/notes.txt")
    run_cells(DirectGrid.simulating(app, 2), tmp_path, 1, tmp_path / "cache")
    assert contents(cell).keys() == {*own, ".lock", MANIFEST, "result.json", "rounds.jsonl", "settings.json"}


@pytest.mark.parametrize(
    "name",
    [
        "authority/ca.key",
        *(f"coordinator/{name}" for name in ("ca.crt", "server.key", "server.crt", "start.sh", "run.sh")),
        *(f"sites/north/{name}" for name in ("ca.crt", "node.key", "start.sh")),
    ],
)
def test_provision_replaces_no_file_of_the_users(name, tmp_path):
    own = plant(tmp_path, name)
    with pytest.raises(FedeKDError, match=name):
        cli("provision", "hub", "north", "--out", tmp_path)
    assert contents(tmp_path) == own


def test_a_replaced_key_and_an_edited_script_are_kept(tmp_path):
    cli("provision", "hub", "north", "--out", tmp_path)
    own, key = plant(tmp_path, "sites/north/start.sh"), (tmp_path / "sites/north/node.key").read_bytes()
    assert "kept as node.key.kept-1" in cli("provision", "hub", "north", "--remove", "north", "--out", tmp_path)
    assert (own | {"sites/north/node.key.kept-1": key}).items() <= contents(tmp_path).items()
    assert (tmp_path / "sites/north/node.key").read_bytes() != key


@pytest.mark.parametrize("name", ["node.key", "node.pub"])
def test_keygen_replaces_neither_half(name, tmp_path):
    own = plant(tmp_path, name)
    with pytest.raises(FedeKDError, match=f"{name} exists already"):
        cli("keygen", tmp_path)
    assert contents(tmp_path) == own


def entry(cache, content):
    return cached(cache, "source", content, lambda folder: (folder / "pixels").write_text(content))


def test_a_cache_entry_stays_while_a_run_uses_it_and_a_users_file_for_good(tmp_path):
    with locked(state := tmp_path / "state"):
        used = entry(tmp_path, "first")
    unused = entry(tmp_path, "second")
    entry(tmp_path, "third")
    assert (used / "pixels").read_text() == "first" and not unused.exists()
    own = plant(used, "notes.txt")
    os.utime(state, (0, 0))
    entry(tmp_path, "third")
    assert contents(used) == own


def test_a_cache_entry_outlasts_a_failed_replacement_and_is_rebuilt_when_damaged(tmp_path):
    first = entry(tmp_path, "first")
    with pytest.raises(ZeroDivisionError):
        cached(tmp_path, "source", "second", lambda _: 1 / 0)
    assert (first / "pixels").read_text() == "first"
    (first / "pixels").write_text("fir")
    assert (entry(tmp_path, "first") / "pixels").read_text() == "first"
