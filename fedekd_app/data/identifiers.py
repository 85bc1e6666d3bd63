"""Patients' ids as a site's files write them, so that a result can be joined back to its records."""

import re
from collections.abc import Sequence


def matched(pattern: str, *forms: Sequence[str]) -> list[str]:
    """What a `patient-pattern` finds, with "" for nothing, in the form of the samples' names that it fits best."""
    search = re.compile(pattern).search
    tried = [[search(text.replace("\\", "/")) for text in texts] for texts in forms]
    best = min(tried, key=lambda matches: matches.count(None))
    return [" ".join(match.groups("") or [match[0]]).strip() if match else "" for match in best]


def written(pattern: str | None, *columns: Sequence[str]) -> list[str]:
    """From the cells of the patient's column, or of the several that name one together."""
    cells = ["|".join(cell.strip() for cell in row) for row in zip(*columns, strict=True)]
    return matched(pattern, cells) if pattern else cells
