"""A kill, a full disk and a damaged file, at every point of a run in this process. None may lose anything."""

import itertools
import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress

import pytest
from processes import contents
from support import result_in, round_of, run, table_experiment, weights_in

from fedekd_app.config.loading import load_settings
from fedekd_app.errors import FedeKDError
from fedekd_app.federation.client import app
from fedekd_app.reporting.pages import site_report
from fedekd_app.storage.manifest import MANIFEST

pytestmark = pytest.mark.drill
HEAD = 'rounds = 3\ntwin = false\nmodel.private = "mlp-small"\nfederation.min-sites = 2'
OWN = {"notes.txt": b"mine", "checkpoints/best.pt": b"mine", "sites/north/model/notes.txt": b"mine"}


class Watcher:
    """Calls `act` before each change to any file. Python cannot remove an audit hook, so there is one for good."""

    act = None

    def __call__(self, event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (act := self.act) and (writes or event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir")):
            self.act = None
            act()
            self.act = act


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """The settings, an unbroken run's weights, and a folder with an earlier result and the user's own files."""
    root = tmp_path_factory.mktemp("world")
    file = table_experiment(root, head=HEAD)
    run(root / "unbroken", settings := load_settings(file))
    run(root / "earlier", load_settings(file, {"seed": 1, "rounds": 1}))
    for name, content in OWN.items():
        (root / "earlier" / name).write_bytes(content)
    return settings, weights_in(root / "unbroken"), root / "earlier"


def skip_site_pages(monkeypatch):
    """They are most of a tiny run's time."""
    monkeypatch.setattr(site_report, "write_site_report", lambda _: None)


def settings_files(out):
    return [*out.glob("settings.json"), *out.glob("overwrite*/settings.json")]


def assert_whole(out, weights, *, own):
    assert weights_in(out) == weights
    assert [row["round"] for row in result_in(out)["rounds"]] == [1, 2, 3]
    assert not list(out.glob("overwrite*")) and (not own or OWN.items() <= contents(out).items())
    assert not list(out.rglob("*.partial"))
    assert all(path.read_text().endswith("}\n") for path in out.rglob("*.jsonl"))


def assert_one_result_is_whole(out, earlier):
    """The earlier one, or else the new one, whose models may be on their way up from the folder that it ran in."""
    if not contents(earlier).items() <= contents(out).items():
        assert [result_in(path.parent)["config"]["seed"] for path in out.glob("**/result.json")].count(0) == 1


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_kill_at_every_point(overwrite, world, tmp_path, monkeypatch):
    settings, weights, earlier = world
    out, moments = tmp_path / "out", {}
    shutil.copytree(earlier, out) if overwrite else out.mkdir()

    def photograph():
        """What a kill at this moment would leave."""
        state = {name: data for name, data in contents(out).items() if ".partial" not in name or data}
        key = frozenset([*state.items(), *(path.name for path in out.glob("overwrite*"))])
        # Past its first round, a plain run does nothing that an --overwrite does not.
        if key not in moments and (overwrite or not any(name.endswith("round-2.safetensors") for name in state)):
            moments[key] = shutil.copytree(out, tmp_path / f"moment-{len(moments)}")

    sys.addaudithook(watcher := Watcher())
    watcher.act = photograph
    try:
        run(out, settings, overwrite=overwrite)
    finally:
        watcher.act = None
    skip_site_pages(monkeypatch)
    assert len(moments) > (100 if overwrite else 20)
    for moment in moments.values():
        if overwrite:
            assert_one_result_is_whole(moment, earlier)
        begun = any(json.loads(path.read_text())["config"]["seed"] == 0 for path in settings_files(moment))
        run(moment, settings, resume=begun, overwrite=overwrite and not begun)
        assert_whole(moment, weights, own=overwrite)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_a_disk_that_fills_at_every_point(world, tmp_path, monkeypatch, capfd):
    settings, weights, earlier = world
    (disk := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", disk], check=True)
    try:
        for pages in itertools.count(0, 7):  # a run takes some hundreds
            out = shutil.copytree(earlier, disk / "out")
            (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - 4096 * pages))
            try:
                run(out, settings, overwrite=True)
                break
            except FedeKDError as error:
                assert re.search("No space left|cannot write to its state folder", str(error))
            assert contents(earlier).items() <= contents(out).items()
            assert not any(b"Traceback" in log.read_bytes() for log in out.rglob("site.log"))
            assert all(path.read_bytes()[-1:] in (b"", b"\n") for path in out.rglob("*.jsonl"))
            (disk / "filler").unlink()
            with monkeypatch.context() as patch:
                skip_site_pages(patch)
                begun = len(settings_files(out)) > 1
                run(out, settings, resume=begun, overwrite=not begun)
            assert_whole(out, weights, own=True)
            shutil.rmtree(out)
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)
    assert pages > 30 and "Traceback" not in capfd.readouterr().err


DAMAGE = {
    "emptied": lambda content: b"",
    "cut": lambda content: content[: len(content) * 2 // 3],
    "zeroed": lambda content: bytes(len(content)),
    "garbled": lambda content: b"\xff{\n" + content[3:],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_to_every_file_is_mended_or_named_with_the_way_on(damage, world, tmp_path, monkeypatch):
    settings, weights, _ = world
    skip_site_pages(monkeypatch)
    with suppress(FedeKDError):
        run(tmp_path / "stopped", settings, lambda m, c: None if round_of(m) == 3 else app(m, c))
    files = {name: data for name, data in contents(tmp_path / "stopped").items() if data}
    assert len(files) > 12
    for number, (name, content) in enumerate(files.items()):
        out = shutil.copytree(tmp_path / "stopped", tmp_path / str(number))
        (out / name).write_bytes(DAMAGE[damage](content))
        try:
            run(out, settings, resume=True)
        except FedeKDError as error:
            logs = b"".join(log.read_bytes() for log in out.rglob("site.log")).decode(errors="replace")
            name = "result.json" if name == MANIFEST else name  # whose proof was in it
            assert name in str(error) + logs
            if "--rewind" not in str(error):
                assert "move it away" in str(error).lower() or "delete that line" in str(error)
                (out / name).unlink()
            run(out, settings, resume=True, rewind="--rewind" in str(error))
        assert weights_in(out) == weights, name
