"""The example notebook, in a real kernel."""

import os
from pathlib import Path

import nbformat
import pytest
from support import ROOT, needs_real_data

NOTEBOOK = ROOT / "examples/stroke/study.ipynb"


def test_it_is_stored_without_outputs():
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in nbformat.read(NOTEBOOK, 4).cells)


@needs_real_data
@pytest.mark.flower
def test_it_does_the_whole_study(tmp_path):
    from nbclient import NotebookClient

    (tmp_path / "data").symlink_to(Path(os.environ["FEDEKD_DATA_DIR"], "stroke"))
    notebook = NotebookClient(nbformat.read(NOTEBOOK, 4), timeout=600).execute(cwd=tmp_path)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    shown = [[output.data for output in cell.outputs if "data" in output] for cell in code]
    assert all(shown), "every cell shows a table or a figure"
    assert "h134" in shown[1][0]["text/html"] and "<img" in shown[1][0]["text/html"]
    assert sum("image/png" in data for cell in shown for data in cell) == 3
    assert "RCONSC" in shown[-1][0]["text/plain"]
