"""Invented cohorts, and what `fedekd init` makes of them."""

import re
import tomllib
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from support import cli

from fedekd_app.config.loading import cache_dir, load_settings
from fedekd_app.data.questions import collected_warnings
from fedekd_app.site.configured.site_samples import compare_sites, read_samples

ROWS = 200


def cohort(seed=0, rows=ROWS, **changes):
    """A third of them have the outcome. A change may be a function of the frame."""
    rng = np.random.default_rng(seed)
    age, sbp = rng.normal(66, 12, rows).clip(20, 97).round(), rng.normal(145, 22, rows).round()
    frame = pd.DataFrame({"age": age, "sbp": sbp, "sex": rng.choice(["F", "M"], rows)})
    frame["outcome"] = (rng.normal(age + sbp / 4, 14) > 110).astype(int)
    return frame.assign(**changes)


def spelt(column, *names):
    """For a change: the column's values, in their order, under these names."""
    return lambda frame: frame[column].map(dict(zip(sorted(frame[column].dropna().unique()), names, strict=True)))


def drawn(draw, seed=1):
    return lambda frame: draw(np.random.default_rng([seed, int(frame["age"].sum())]), len(frame))


def some(column, change, every=12):
    """For a change: every so many rows get another value."""

    def changed(frame):
        values = frame[column].astype(object)
        values[::every] = change(frame[column][::every]) if callable(change) else change
        return values

    return changed


def variations(names, cases, **options):
    """As `parametrize`, but only the first and the last are among the quick tests."""
    slow = [
        pytest.param(*(case if isinstance(names, tuple) else [case]), marks=pytest.mark.slow) for case in cases[1:-1]
    ]
    return pytest.mark.parametrize(names, [cases[0], *slow, cases[-1]], **options)


def answer(file):
    """Confirm every guess, as a user does: by deleting the questions' lines."""
    file.write_text(re.sub(r"(?m)(?<=^\[questions\]\n)(.+\n)+", "", file.read_text()))


def pools_of(settings):
    with collected_warnings():
        return {
            name: read_samples(settings, name, site, cache_dir())[0]["train"][0]
            for name, site in settings.sites.items()
        }


@dataclass
class Drafted:
    output: str
    questions: dict
    settings: object
    pools: dict

    @property
    def task(self):
        return self.settings.task

    def column(self, name, site="north"):
        values = self.pools[site].inputs[:, self.task.columns.index(name)]
        names = self.task.categorical.get(name)
        return values if names is None else [None if np.isnan(at) else names[int(at)] for at in values]

    def labels(self, site="north"):
        return [self.task.classes[at] for at in self.pools[site].targets]


def drafted(folder, *frames, arguments=()):
    """The questions are answered with their guesses, after which the sites must be read with no refusal."""
    files = [folder / f"{name}.csv" for name in ("north", "south", "west")[: len(frames)]]
    for file, frame in zip(files, frames, strict=True):
        frame.to_csv(file, index=False)
    (out := folder / "e.toml").unlink(missing_ok=True)
    output = cli("init", *files, *arguments, "--out", out)
    questions = tomllib.loads(out.read_text()).get("questions", {})
    answer(out)
    settings = load_settings(out)
    compare_sites(settings, cache_dir())
    return Drafted(output, questions, settings, pools_of(settings))
