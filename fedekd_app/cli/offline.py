"""The commands that need no Flower: `check`, `predict` and `export`, and those of `revisiting`."""

from pathlib import Path
from typing import Annotated

import typer

from fedekd_app.api.preflight import site_messages, warnings_shown
from fedekd_app.cli import follow_up
from fedekd_app.cli.audit import show_plan
from fedekd_app.cli.experiments import Overrides
from fedekd_app.cli.follow_up import CodeDir, ModelDir, TrustCode
from fedekd_app.cli.outputs import own_file
from fedekd_app.config.loading import cache_dir, load_at_site, load_settings, load_site, parse_overrides, settings_at
from fedekd_app.config.policy import Policy
from fedekd_app.config.sections import suggest
from fedekd_app.config.site import Site
from fedekd_app.errors import FedeKDError, SettingsError
from fedekd_app.federation.startup import quick_imports
from fedekd_app.reporting.run_result import aligned


def check(
    config: Annotated[str, typer.Argument(help="A settings file, or a preset's name.")],
    site: Annotated[str | None, typer.Option(help="One site's name, or a deployed site's site.toml.")] = None,
    assignments: Overrides = None,
    out: Annotated[Path, typer.Option(help="Where a simulation will keep the sites' state.")] = Path("results"),
) -> None:
    """Read all of each site's data, try a training step and test the state folder, before anyone federates."""
    overrides = parse_overrides(assignments or [])
    own = load_site(Path(site)) if site and site.endswith(".toml") else None
    settings = load_at_site(config, overrides, own.name) if own else load_settings(config, overrides)
    if own:
        settings, sites = settings_at(own, proposed := settings.across_machines()), {own.name: own}
        state, cache = own.state, own.state / "cache"
    elif site and site not in settings.site_names:
        raise SettingsError(f"--site: there is no site {site!r}; {suggest(site, settings.site_names)}")
    else:
        state, cache = out.absolute(), cache_dir()
        sites = {name: settings.sites.get(name, Site()) for name in ([site] if site else settings.site_names)}  # type: ignore[misc]

    with quick_imports():
        from fedekd_app.site.configured.check import check_site
        from fedekd_app.site.configured.configured_site import ConfiguredSite
        from fedekd_app.site.configured.site_samples import compare_sites

    policy = Policy()
    if own:
        show_plan(proposed, own)
        policy = own.policy
        policy.check(proposed, own.lacks)
    failed = []
    for name, entry in sites.items():
        typer.secho(f"site {name}", bold=True)
        try:
            with site_messages():
                findings = check_site(
                    ConfiguredSite(name, "check", settings, entry, state, cache, bool(own), policy=policy), state
                )
        except FedeKDError as error:
            failed.append(name)
            typer.echo(f"error: {error}\n", err=True)
            continue
        lines = [*(f"ok: {note}" for note in findings.notes), *(f"warning: {text}" for text in findings.warnings)]
        typer.echo("\n".join([aligned(findings.counts), *lines, ""]))
    if failed:
        raise FedeKDError(f"not ready: {', '.join(failed)}")
    if not site:
        compare_sites(settings, cache)
    typer.echo(f"{len(sites)} site(s) ready")


def predict(
    model_dir: ModelDir,
    inputs: Annotated[Path, typer.Argument(help="An image, a folder, a list of images, a table, or an .npy.")],
    out: Annotated[Path, typer.Option(help="The CSV file to write: id, prediction, p_CLASS, patient and outside.")],
    code_dir: CodeDir = None,
    trust_code: TrustCode = False,
    decimal: Annotated[str | None, typer.Option(help='A table\'s decimal mark, "." or ",".')] = None,
    encoding: Annotated[str | None, typer.Option(help="A table's encoding, if it is not the site's.")] = None,
    sheet: Annotated[str | None, typer.Option(help="The sheet, in a workbook that has several.")] = None,
    image_dir: Annotated[Path | None, typer.Option(help="Where listed images are, if not beside the list.")] = None,
    window: Annotated[tuple[float, float] | None, typer.Option(help="Black and white, if not the site's.")] = None,
    assignments: follow_up.SiteKeys = None,
) -> None:
    """Predict with a site's exported model."""
    from fedekd_app.inference import prediction

    if out.exists() and inputs.exists() and out.samefile(inputs):
        raise FedeKDError(f"{out} is the input: choose another --out")
    with own_file(out, "a file of earlier predictions"):
        with follow_up.keys_by_set(), warnings_shown():
            predictions = prediction.predict(
                model_dir,
                inputs,
                code_dir=code_dir,
                trust_code=trust_code,
                decimal=decimal,
                encoding=encoding,
                sheet=sheet,
                image_dir=image_dir,
                window=window,
                site_keys=follow_up.site_keys(assignments),
            )
        predictions.to_csv(out)
    typer.echo(f"{len(predictions.ids)} prediction(s) are in {out}")


def export(
    model_dir: ModelDir,
    out: Annotated[Path, typer.Option(help="The .onnx file to write.")],
    code_dir: CodeDir = None,
    trust_code: TrustCode = False,
) -> None:
    """Write a site's exported model as ONNX, checked against onnxruntime."""
    from fedekd_app.inference.export import Exported
    from fedekd_app.inference.onnx import write_onnx
    from fedekd_app.reporting.model_card import model_card

    if out.suffix.lower() != ".onnx":
        raise SettingsError(f"--out: {out} should end in .onnx")
    with own_file(out, "an earlier export"):
        model = Exported.open(model_dir)
        difference = write_onnx(model_dir, out, code_dir, model_card(model.card), trust_code)
    for caution in model.cautions:
        typer.echo(f"warning: {caution}", err=True)
    typer.echo(f"{out} gives PyTorch's outputs to within {difference:.1e}")
