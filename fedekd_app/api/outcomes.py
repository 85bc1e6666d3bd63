"""What the Python functions return. In Jupyter each shows as its tables and figures."""

import base64
from dataclasses import dataclass
from functools import cached_property
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from fedekd_app.config.sections import suggest
from fedekd_app.errors import FedeKDError
from fedekd_app.evaluation.results import SiteResult, Summary
from fedekd_app.reporting.display import DIAGNOSTICS, Display, answer, headline, with_interval
from fedekd_app.reporting.folder import RunFolder
from fedekd_app.reporting.run_result import aligned, describe_privacy, describe_result, describe_stayed_out, typed
from fedekd_app.storage.records import Assessment, Diagnostics

if TYPE_CHECKING:
    from fedekd_app.inference.loaded_model import LoadedModel


@dataclass(frozen=True, repr=False)
class SvgFigure:
    svg: str

    def _repr_svg_(self) -> str:
        return self.svg

    def _repr_html_(self) -> str:
        return f'<img src="data:image/svg+xml;base64,{base64.b64encode(self.svg.encode()).decode()}">'


def plots_in(folder: Path) -> dict[str, SvgFigure]:
    return {path.stem: SvgFigure(path.read_text(encoding="utf-8")) for path in sorted(folder.glob("figures/*.svg"))}


def _html(*parts: str | pd.DataFrame | SvgFigure | None) -> str:
    return "".join(
        f"<p>{escape(part)}</p>"
        if isinstance(part, str)
        else part.to_html(na_rep="–", float_format="{:.4g}".format)
        if isinstance(part, pd.DataFrame)
        else part._repr_html_()
        for part in parts
        if part is not None and not (isinstance(part, pd.DataFrame) and part.empty)
    )


class RunResult:
    """A finished run, from its folder."""

    def __init__(self, folder: str | Path) -> None:
        self.path = Path(folder).absolute()
        if not RunFolder(self.path).completed:
            raise FedeKDError(f"{self.path} holds no completed run")
        self._stored = RunFolder(self.path).result()
        sites, summary = typed(self._stored)
        self.metric: str = self._stored["metric"]
        self.sites: dict[str, SiteResult] = sites
        self.summary: Summary = summary
        #: How many sites stayed out. Each one's own report says why.
        self.stayed_out: int = self._stored.get("stayed_out", 0)

    @property
    def verdicts(self) -> pd.DataFrame:
        """A row for each site: its score joined and alone, Δ with its 95% interval, and whether joining helped."""
        rows = [
            (
                one.n_train,
                one.n_test,
                one.score,
                one.local_score,
                one.delta,
                *(one.delta_interval or (None, None)),
                answer(one),
            )
            for one in self.sites.values()
        ]
        names = ["n_train", "n_test", "score", "local_score", "delta", "low", "high", "verdict"]
        return pd.DataFrame(rows, pd.Index(self.sites, name="site"), names)

    @cached_property
    def tables(self) -> dict[str, pd.DataFrame]:
        """The paper's, by their files' names. Only an empty cell is missing, since a category may be called None."""
        texts = dict.fromkeys(("site", "column", "level"), str)
        return {
            path.stem: pd.read_csv(path, dtype=texts, keep_default_na=False, na_values="", encoding="utf-8-sig")
            for path in sorted(self.path.glob("tables/*.csv"))
        }

    @cached_property
    def figures(self) -> dict[str, SvgFigure]:
        return plots_in(self.path)

    def model_dir(self, site: str | None = None) -> Path:
        """A site's own model, or with no name the one that all share."""
        if site is not None and site not in self.sites:
            raise FedeKDError(f"there is no site {site!r}; {suggest(site, self.sites)}")
        if site is None and not (self.path / "shared-model").is_dir():
            raise FedeKDError(
                f"this run has no shared model: name one of its sites, such as {next(iter(self.sites))!r}"
            )
        return self.path / "shared-model" if site is None else self.path / "sites" / site / "model"

    def model(self, site: str | None = None, **options: Any) -> "LoadedModel":
        """That model, loaded. The options are those of `load_model`."""
        from fedekd_app.inference.loaded_model import load_model

        return load_model(self.model_dir(site), **options)

    def __repr__(self) -> str:
        return describe_result(self._stored)

    def _repr_html_(self) -> str:
        show, summary = Display.of(self.metric), self.summary
        verdict = headline(answer(summary) if summary.verdict else None, "the sites on average")
        means = f"Their mean {show.label} is {show.score(summary.mean_score)}"
        means += "" if summary.avg_delta is None else f", against {show.score(summary.mean_local_score)} alone"
        where = f"Everything is in {self.path}, and the tables and figures are under .tables and .figures."
        parts = (self.verdicts, self.figures.get("deltas"), describe_privacy(self._stored), where)
        return _html(f"{verdict}. {means}.", describe_stayed_out(self.stayed_out) or None, *parts)


def _by_class(record: Assessment) -> dict[str, Diagnostics]:
    classes = record["scores"]["final"].get("per_class", {})
    return {name: classes[name] for name in record["sought"] or classes} if classes else {}


def _diagnostics(record: Assessment) -> pd.DataFrame:
    rows = [
        (name, key, own.get(key), *(own.get("intervals", {}).get(key) or (None, None)))
        for name, own in _by_class(record).items()
        for key in DIAGNOSTICS
    ]
    return pd.DataFrame(rows, columns=["class", "measure", "value", "low", "high"]).set_index(["class", "measure"])


def _diagnostics_in_words(record: Assessment) -> str:
    rows = [[name, *(with_interval(own, key) for key in DIAGNOSTICS)] for name, own in _by_class(record).items()]
    return aligned([["", "sensitivity", "specificity", "PPV", "NPV", "AUROC"], *rows]) if rows else ""


@dataclass(frozen=True, repr=False)
class Evaluation:
    """A model on some labelled data."""

    metric: str
    score: float | None
    n_test: int
    #: How many of them are unlike the model's training samples.
    n_outside: int
    warnings: list[str]
    figures: dict[str, SvgFigure]
    #: All of result.json.
    record: Assessment

    @property
    def scores(self) -> dict[str, float]:
        """Every figure that is one number."""
        return {key: value for key, value in self.record["scores"]["final"].items() if isinstance(value, int | float)}

    @property
    def diagnostics(self) -> pd.DataFrame:
        """By class: sensitivity, specificity, the predictive values and AUROC, with 95% intervals."""
        return _diagnostics(self.record)

    @property
    def _headline(self) -> str:
        show = Display.of(self.metric)
        return f"{show.label} {show.score(self.score)} on {self.n_test:,} samples"

    def __repr__(self) -> str:
        return "\n".join(filter(None, [self._headline, _diagnostics_in_words(self.record)]))

    def _repr_html_(self) -> str:
        return _html(self._headline, self.diagnostics, *self.figures.values())


@dataclass(frozen=True, repr=False)
class Threshold:
    """Where a model now calls a patient positive."""

    #: By class: the probability above which it is called.
    probabilities: dict[str, float]
    description: str
    warnings: list[str]
    #: The site's verdict.json, if the model still lies in its site's folder.
    record: Assessment

    @property
    def diagnostics(self) -> pd.DataFrame | None:
        """What it comes to on the site's test samples."""
        return _diagnostics(self.record) if self.record else None

    @property
    def _tested_on(self) -> str:
        return f"On {self.record['sizes']['test']:,} test samples, with 95% intervals:" if self.record else ""

    def __repr__(self) -> str:
        tested = [self._tested_on, _diagnostics_in_words(self.record)] if self.record else []
        return "\n".join([self.description, *tested])

    def _repr_html_(self) -> str:
        return _html(self.description, self._tested_on, self.diagnostics)
