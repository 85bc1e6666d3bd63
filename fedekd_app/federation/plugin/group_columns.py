"""An app's `groups=`, read as the levels of its test samples."""

import logging
from collections.abc import Mapping, Sequence, Sized
from typing import Any

import numpy as np
from torch import Tensor

from fedekd_app.config.groups import levels_of
from fedekd_app.data.text import MISSING, Vocabulary, column_key, folded
from fedekd_app.errors import DataError, SettingsError
from fedekd_app.evaluation.subgroups import bands
from fedekd_app.federation.plugin.app import App

log = logging.getLogger("fedekd.site")


def levels_in_test(app: App) -> dict[str, list[str]]:
    """By column: each test sample's level, fold after fold. A column that the plan declares has the plan's name."""
    declared, rows = app.plan.task.groups, [row for fit in app.fits for row in fit.rows.get("test", ())]
    planned = {column_key(name): name for name in declared}
    found = {}
    for name, values in app.given.groups.items():
        column = planned.get(column_key(name), name)
        found[column] = _levels(column, _texts(values), declared.get(column, ()))[rows].tolist()
    return found


def check_groups(app: App) -> None:
    """At the handshake, so that no fault waits for the end of the run."""
    given, loaders = app.given.groups, app.given.loaders
    if given:
        if not any("test" in fit.rows for fit in app.fits):
            raise SettingsError("groups= divides the test samples, and this site has none: pass test=")
        tested = "train" if app.plan.cross_validation else "test" if "test" in loaders else "validation"
        _check_lengths(given, loaders[tested].dataset, tested)
        for fit in app.fits:
            if (count := len(fit.rows.get("test", ()))) and count != len(fit.samples["test"].targets):
                raise DataError(f"the {count} test rows do not give one sample each, so groups= cannot be matched")
    for name in sorted(app.plan.task.groups.keys() - levels_in_test(app).keys()):
        log.warning("groups= has no %r of the task's groups, so this site's patients are in none of them", name)


def _check_lengths(groups: Mapping[str, Sequence[Any]], dataset: object, loader: str) -> None:
    for name, values in groups.items():
        if isinstance(dataset, Sized) and len(values) != len(dataset):
            raise DataError(
                f"groups= has {len(values)} values of {name!r} for {len(dataset)} samples of the {loader} loader"
            )


def _texts(values: Sequence[Any]) -> list[str]:
    return [str(value.item() if isinstance(value, Tensor) else value).strip() for value in values]


def _levels(column: str, texts: list[str], declared: Sequence[str | float]) -> np.ndarray:
    if declared and not isinstance(declared[0], str):
        try:
            return bands(np.array([np.nan if folded(text) in MISSING else float(text) for text in texts]), declared)
        except ValueError as error:
            raise DataError(f"groups=: {column!r} is cut into bands, so it needs numbers: {error}") from None
    spellings = {folded(text): text for text in reversed(texts) if folded(text) not in MISSING}
    known = Vocabulary(levels_of(declared) if declared else spellings.values())

    def level(text: str) -> str:
        if (index := known.find(text)) is not None:
            return known.names[index]
        if folded(text) in MISSING:
            return ""
        raise DataError(
            f"groups=: {text!r} in {column!r} {known.objection(text)}, which the server's task.groups names"
        )

    levels = {text: level(text) for text in dict.fromkeys(texts)}
    return np.array([levels[text] for text in texts], object)
