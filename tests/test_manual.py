"""The manual's links lead somewhere, and so do the code's mentions of its pages."""

import re

from support import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/*/*.md")]


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / path).resolve() if path else page, anchor


def test_every_relative_link_finds_its_file_and_heading():
    broken = [
        f"{page.relative_to(ROOT)}: {target.name}#{anchor}"
        for page in PAGES
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    pages = {*ROOT.glob("docs/*.md"), *ROOT.glob("docs/reference/*.md")}
    assert pages and pages - {target for target, _ in links(ROOT / "README.md")} == set()


def test_every_page_that_the_code_names_exists():
    patterns = ("Makefile", "fedekd_app/**/*.py", "benchmarks/*.py", "conf/**/*.toml", "examples/*/*.toml")
    texts = [file.read_text() for pattern in patterns for file in ROOT.glob(pattern)]
    named = {name for text in texts for name in re.findall(r"docs/[\w/-]+\.md", text)}
    assert named and [name for name in named if not (ROOT / name).exists()] == []
