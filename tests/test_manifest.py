"""A file is ours while the manifest of its folder lists its content under its name."""

import json
import shutil

import pytest

from fedekd_app.errors import InTheWayError
from fedekd_app.reporting.folder import RunFolder
from fedekd_app.storage.files import write_csv, write_json, write_text
from fedekd_app.storage.manifest import MANIFEST, is_ours, record, recorded


def test_a_file_is_replaced_until_someone_edits_it(tmp_path):
    for rows in ([[1]], [[2]]):
        write_csv(path := tmp_path / "effects.csv", rows)
    path.write_text("2,checked")
    with pytest.raises(InTheWayError, match=r"effects\.csv"):
        write_csv(path, [[3]])
    assert path.read_text() == "2,checked"


def test_the_proof_travels_with_the_folder_and_not_with_a_copy_of_the_file(tmp_path):
    write_text(page := tmp_path / "run/paper.html", "text")
    assert is_ours(shutil.copytree(page.parent, tmp_path / "moved") / page.name)
    assert not is_ours(shutil.copy(page, page.with_stem("draft")))


def test_a_crash_in_the_middle_of_a_write_leaves_the_old_file_ours(tmp_path):
    write_text(page := tmp_path / "paper.html", "old")
    (scratch := tmp_path / "scratch").write_text("new")
    record(page, scratch)
    with (tmp_path / MANIFEST).open("a") as manifest:
        manifest.write('\n{"format_version": 1, "na')
    write_text(page, "newer")
    assert page.read_text() == "newer" and is_ours(page)


def test_a_run_owns_whatever_it_recorded_in_its_folders_under_any_name(tmp_path):
    for name in ("figures/forest.svg", "tables/odds.csv", "elsewhere/forest.svg"):
        write_text(tmp_path / name, name)
    (tmp_path / "tables/mine.csv").write_text("mine")
    RunFolder(tmp_path).discard(RunFolder(tmp_path).files())
    left = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file()}
    assert left == {"tables/mine.csv", "elsewhere/forest.svg", f"elsewhere/{MANIFEST}"}


def test_an_earlier_releases_folder_gets_its_manifest_once(tmp_path):
    for name in ("gate.svg", "gate copy.svg"):
        (tmp_path / name).write_text(released := "<title>FedeKD figure: the gate</title>")
    write_text(tmp_path / "forest.svg", "new")
    (tmp_path / "deltas.svg").write_text(released)
    assert is_ours(tmp_path / "gate.svg") and not is_ours(tmp_path / "deltas.svg")
    assert [path.name for path in recorded(tmp_path)] == ["forest.svg", MANIFEST]
    (tmp_path / "gate.svg").write_text(released + "retouched")
    assert not is_ours(tmp_path / "gate.svg")


def test_an_edited_result_opens_and_is_not_replaced(tmp_path):
    write_json(file := tmp_path / "result.json", result := {"format_version": 2, "versions": {}})
    file.write_text(json.dumps(result | {"note": "mine"}))
    assert RunFolder(tmp_path).result()["note"] == "mine"
    with pytest.raises(InTheWayError, match=r"result\.json"):
        write_json(file, result)
