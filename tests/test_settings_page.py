"""The reference page of settings is written from the models."""

import runpy

from support import ROOT


def test_the_page_of_settings_is_current():
    page = runpy.run_path(ROOT / "docs/settings_page.py")
    for path, text in page["current"]().items():
        assert text == path.read_text(encoding="utf-8"), "run python docs/settings_page.py"
