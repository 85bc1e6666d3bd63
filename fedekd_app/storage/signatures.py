"""The migration of a folder from release 0.1 or 0.2, which has no manifest: its files are known by their content."""

import hashlib
import re
from pathlib import Path

_MOST_BYTES = 2**24

#: By a file's name, what its content holds. This list is closed.
_RELEASED = {
    "result.json": rb'\A(?=.*"format_version": \d).*"(versions|evaluated)": ',
    "verdict.json": rb'\A(?=.*"format_version": \d)(?=.*"site": ).*"method": ',
    "model.json": rb'\A(?=.*"format_version": \d).*"fedekd": ',
    "study.json": rb'\A(?=.*"format_version": \d)(?=.*"reference": ).*"cells": ',
    "report.html": rb"<footer>FedeKD 0\.[12]\.",
    "*.svg": rb"<title>FedeKD figure: |\A(?!.*<(title|dc:date|dc:creator)>).*</cc:Work>.*stroke: #e8ebef",
    "card.md": rb"\A# FedeKD model card: [^\n]*\n(<!-- checksum |.*\nFedeKD 0\.[12]\.)",
    # Our probabilities come last, so a column after them is a reviewer's.
    "test.csv": rb'\Aid,label,prediction,weight((?![^\r]*,"?p_)|[^\r]*,(p_[^,\r]*|"p_[^"]*")\r)',
    "table.md": rb"\A### [^\n]*\n\n\| method \| seeds \|",
    "table.tex": rb"\A\\begin\{table\}\n([^\n]*\n){4}method & seeds ",
    "table.csv": rb"\Adataset,alpha,method,metric,seeds,seeds_planned,",
    "cells.csv": rb"\Adataset,alpha,method,seed,status,",
}


def signed(path: Path, signatures: dict[str, bytes]) -> bool:
    for name, signature in signatures.items():
        if path.match(name) and path.is_file():
            with path.open("rb") as file:
                return bool(re.search(signature, file.read(_MOST_BYTES), re.DOTALL))
    return False


def is_released(path: Path) -> bool:
    return signed(path, _RELEASED) and not (path.name == "card.md" and _broken_seal(path.read_text("utf-8", "replace")))


def _broken_seal(card: str) -> bool:
    """Release 0.2 put a checksum of the rest in a model card's second line."""
    seal = re.search(r"<!-- checksum (\w+) -->\n", card)
    return bool(seal and not hashlib.sha256(card.replace(seal[0], "", 1).encode()).hexdigest().startswith(seal[1]))
