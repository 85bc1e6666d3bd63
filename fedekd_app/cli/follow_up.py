"""What comes after a run: `threshold`, `evaluate` and `adopt`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from fedekd_app.api.preflight import site_messages
from fedekd_app.config.goal import Goal
from fedekd_app.config.loading import cache_dir, normalise, parse_overrides, validate
from fedekd_app.config.site import Site
from fedekd_app.errors import FedeKDError, SettingsError
from fedekd_app.evaluation.results import SiteResult
from fedekd_app.reporting import layout
from fedekd_app.reporting.display import DIAGNOSTICS, Display, answer, describe_point, headline, with_interval
from fedekd_app.reporting.folder import RunFolder
from fedekd_app.reporting.run_result import Json, aligned
from fedekd_app.storage.files import VERDICT_VERSION, read_versioned, replacing
from fedekd_app.storage.manifest import is_ours, refuse_obstacles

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
    given = {"sensitivity": sensitivity, "specificity": specificity, "balance": balance, "positive": positive}
    goal = validate(Goal, given)
    if assignments and not data:
        raise SettingsError("--set describes the file in --data")
    from fedekd_app.federation.publication import set_goal
    from fedekd_app.inference import external_validation
    from fedekd_app.inference.export import Exported

    with _warning():
        found = data and external_validation.evaluate(model_dir, data, site_keys(assignments), code_dir, trust_code)
    point, record = set_goal(model_dir, goal, ("other labelled data", found.scored) if found else None)
    task = Exported.open(model_dir).task
    for caution in point.cautions:
        typer.echo(f"warning: {caution}", err=True)
    typer.echo(describe_point(point.stored(task), task.exclusive))
    if record:
        typer.echo(f"On {record['sizes']['test']:,} test samples, with 95% intervals:\n{_diagnostics(record)}")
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
    from fedekd_app.cli.evaluation_files import write_evaluation
    from fedekd_app.inference import external_validation

    if any(is_ours(out / name) for name in ("settings.json", "study.json", "verdict.json")):
        raise FedeKDError(f"{out} holds a run's, a study's or a site's results: choose another --out")
    refuse_obstacles(out, *layout.EVALUATION)
    if inputs.resolve() == (out / "test.csv").resolve():
        raise FedeKDError(f"{inputs} is the input, and would be replaced: choose another --out")
    with _warning() as warnings:
        evaluated = external_validation.evaluate(model_dir, inputs, site_keys(assignments), code_dir, trust_code)
    result = write_evaluation(out, evaluated, warnings)
    show = Display.of(result["metric"])
    score = f"{show.label} {show.score(result['score'])} on {result['n_test']:,} samples"
    typer.echo("\n".join(filter(None, [score, _diagnostics(result), f"open {out / 'report.html'}"])))


def adopt(
    published: Annotated[
        Path, typer.Argument(help="A folder with a finished run's proxy.safetensors and settings.json.")
    ],
    data: Labelled,
    out: Annotated[Path, typer.Option(help="A new folder for this site's model and report.")],
    name: Annotated[str | None, typer.Option(help="This site's name. By default, its data's.")] = None,
    assignments: SiteKeys = None,
    trust_code: TrustCode = False,
) -> None:
    """Learn from a finished run's proxy, at a site that did not take part. Nothing is sent."""
    from fedekd_app.federation.publication import publish_configured
    from fedekd_app.inference.published_proxy import read_proxy
    from fedekd_app.inference.trust import admit, named_by
    from fedekd_app.site.configured import adoption
    from fedekd_app.site.configured.configured_site import ConfiguredSite
    from fedekd_app.site.configured.record import VERDICT

    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise FedeKDError(f"{out} is not empty: choose another --out")
    folder, name = RunFolder(published), name or data.absolute().stem
    proxy = read_proxy(folder.proxy)
    if not folder.has_settings:
        raise FedeKDError(f"{published} lacks the run's settings.json, which says what its proxy is for")
    keys = site_keys(assignments)
    own = validate(Site, {"data": data.absolute(), "code-dir": Path.cwd()} | keys)
    settings = adoption.settings_to_adopt(folder.settings(), proxy, name, own)
    for reference in named_by(settings, name, own):
        admit(reference, published, own.code_dir if "code-dir" in keys else None, trust_code)
    with _warning(), replacing(out.absolute()) as home:
        site = ConfiguredSite(name, "adopted", settings, own, home, cache_dir())
        adoption.adopt(site, proxy, lambda outcome: publish_configured(site, outcome))
    record, show = read_versioned(out / VERDICT, VERDICT_VERSION), Display.of(settings.task.metric)
    result = SiteResult.of(show.metric, {"num-examples": record["sizes"]["train"]} | record["metrics"])
    change = f"{show.change(result.local_score, result.score)} (Δ's interval: {show.interval(result.delta_interval)})"
    typer.echo(f"{headline(answer(result), name)}: {show.label} {change}\nopen {out / 'report.html'}")


def site_keys(assignments: list[str] | None) -> dict[str, Any]:
    keys: dict[str, Any] = normalise({"sites": {"own": parse_overrides(assignments or [])}}, Path.cwd())["sites"]["own"]
    return keys


@contextmanager
def _warning() -> Iterator[list[str]]:
    from fedekd_app.data.questions import collected_warnings

    with site_messages(), collected_warnings() as warnings:
        yield warnings
    for warning in warnings:
        typer.echo(f"warning: {warning}", err=True)


def _diagnostics(record: Json) -> str:
    classes = record["scores"]["final"].get("per_class", {})
    rows = [[name, *(with_interval(classes[name], key) for key in DIAGNOSTICS)] for name in record["sought"] or classes]
    return aligned([["", "sensitivity", "specificity", "PPV", "NPV", "AUROC"], *rows]) if rows else ""
