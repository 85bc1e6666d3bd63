"""A comment in a Markdown file's second line, which shows whether the rest is still as we wrote it."""

import hashlib
import re

_SEAL = re.compile(r"<!-- checksum (\w+) -->\n")


def _checksum(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def sealed(text: str) -> str:
    return text.replace("\n", f"\n<!-- checksum {_checksum(text)} -->\n", 1)


def is_edited(text: str) -> bool:
    return bool((seal := _SEAL.search(text)) and seal[1] != _checksum(text.replace(seal[0], "", 1)))
