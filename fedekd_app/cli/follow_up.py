"""What comes after a run: `threshold`, `evaluate` and `adopt`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from fedekd_app.api.preflight import warnings_shown
from fedekd_app.config.loading import cache_dir, parse_overrides, site_keys_of, validate
from fedekd_app.config.site import Site
from fedekd_app.errors import DataError, FedeKDError
from fedekd_app.evaluation.results import SiteResult
from fedekd_app.reporting.display import Display, answer, headline
from fedekd_app.reporting.folder import RunFolder
from fedekd_app.storage.files import VERDICT_VERSION, read_versioned, replacing

ModelDir = Annotated[Path, typer.Argument(help="A site's model folder.")]
CodeDir = Annotated[Path | None, typer.Option(help="Your own folder with a module:factory model's code.")]
TrustCode = Annotated[bool, typer.Option("--trust-code", help="Import whatever code the folder names.")]
Labelled = Annotated[Path, typer.Argument(help="Labelled data, in any form that a site's may have.")]
SiteKeys = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="A site's key for this data, such as groups.")
]


def threshold(
    model_dir: ModelDir,
    sensitivity: Annotated[float | None, typer.Option(help="The share of positives to find, such as 0.9.")] = None,
    specificity: Annotated[float | None, typer.Option(help="The share of negatives to clear.")] = None,
    balance: Annotated[bool, typer.Option("--balance", help="The highest sum of the two.")] = False,
    positive: Annotated[str | None, typer.Option(help="The class to find. By default, the second of two.")] = None,
    data: Annotated[
        Path | None, typer.Option(help="Choose on this labelled data, not on the validation split.")
    ] = None,
    assignments: SiteKeys = None,
    code_dir: CodeDir = None,
    trust_code: TrustCode = False,
) -> None:
    """Choose where a model calls a patient positive. `predict` and ONNX then use that."""
    from fedekd_app.api import model_use

    goal: dict[str, Any] = {"sensitivity": sensitivity, "specificity": specificity, "balance": balance}
    reading: dict[str, Any] = {"code_dir": code_dir, "trust_code": trust_code, "site_keys": site_keys(assignments)}
    with keys_by_set():
        typer.echo(model_use.threshold(model_dir, data, positive=positive, **goal, **reading))
    typer.echo("An ONNX file that was exported before keeps its old threshold.")


def evaluate(
    model_dir: ModelDir,
    inputs: Labelled,
    out: Annotated[Path, typer.Option(help="The folder for report.html, result.json and test.csv.")],
    assignments: SiteKeys = None,
    code_dir: CodeDir = None,
    trust_code: TrustCode = False,
) -> None:
    """Score a site's exported model on other labelled data, such as another hospital's or a later month's."""
    from fedekd_app.api import model_use

    keys = site_keys(assignments)
    with keys_by_set():
        found = model_use.evaluate(model_dir, inputs, out, code_dir=code_dir, trust_code=trust_code, site_keys=keys)
    typer.echo(found)
    typer.echo(f"open {out / 'report.html'}")


def adopt(
    published: Annotated[Path, typer.Argument(help="A folder with a finished run's proxy.safetensors.")],
    data: Labelled,
    out: Annotated[Path, typer.Option(help="A new folder for this site's model and report.")],
    name: Annotated[str | None, typer.Option(help="This site's name. By default, its data's.")] = None,
    assignments: SiteKeys = None,
    trust_code: TrustCode = False,
) -> None:
    """Learn from a finished run's proxy, at a site that did not take part. Nothing is sent."""
    from fedekd_app.federation.publication import publish_configured
    from fedekd_app.inference.published_proxy import read_proxy, settings_in
    from fedekd_app.inference.trust import admit, named_by
    from fedekd_app.site.configured import adoption
    from fedekd_app.site.configured.configured_site import ConfiguredSite
    from fedekd_app.site.configured.record import VERDICT

    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise FedeKDError(f"{out} is not empty: choose another --out")
    folder, name = RunFolder(published), name or data.absolute().stem
    proxy = read_proxy(folder.proxy)
    if not (stored := folder.settings() if folder.has_settings else settings_in(folder.proxy)):
        raise FedeKDError(f"{published} lacks the run's settings.json, which says what its proxy is for")
    keys = site_keys(assignments)
    own = validate(Site, {"data": data.absolute(), "code-dir": Path.cwd()} | keys)
    settings = adoption.settings_to_adopt(stored, proxy, name, own)
    for reference in named_by(settings, name, own):
        admit(reference, published, own.code_dir if "code-dir" in keys else None, trust_code)
    with keys_by_set(), warnings_shown(), replacing(out.absolute()) as home:
        site = ConfiguredSite(name, "adopted", settings, own, home, cache_dir())
        adoption.adopt(site, proxy, lambda outcome: publish_configured(site, outcome))
    record, show = read_versioned(out / VERDICT, VERDICT_VERSION), Display.of(settings.task.metric)
    result = SiteResult.of(show.metric, {"num-examples": record["sizes"]["train"]} | record["metrics"])
    change = f"{show.change(result.local_score, result.score)} (Δ's interval: {show.interval(result.delta_interval)})"
    typer.echo(f"{headline(answer(result), name)}: {show.label} {change}\nopen {out / 'report.html'}")


@contextmanager
def keys_by_set() -> Iterator[None]:
    """The readers' remedies speak of a site's keys, and these commands have no file to write them in."""
    try:
        yield
    except DataError as error:
        if "the site's" not in str(error):
            raise
        examples = """--set lacks=COLUMN,COLUMN or --set 'rename={ "THAT NAME" = "COLUMN" }'"""
        raise DataError(f"{error}\nHere, give a site's key with --set, as in {examples}") from None


def site_keys(assignments: list[str] | None) -> dict[str, Any]:
    return site_keys_of(parse_overrides(assignments or []))
