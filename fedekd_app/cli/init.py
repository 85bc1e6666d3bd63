"""`fedekd init`: from the sites' files to a commented settings file, with its open questions."""

import os
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedekd_app.cli.outputs import own_file
from fedekd_app.config.loading import cache_dir, load_task, normalise, parse_overrides, read_toml
from fedekd_app.config.notation import printable, toml_key
from fedekd_app.deploy.templates import POLICY, SITE, WITHOUT_APPROVAL
from fedekd_app.errors import DataError, SettingsError
from fedekd_app.federation.startup import quick_imports
from fedekd_app.storage.files import replacing, write_text

if TYPE_CHECKING:
    from fedekd_app.cli.settings_file import SettingsFile
    from fedekd_app.data.infer.trial import Trial

_SITE_FILE = "site.toml"
_POLICIES = (POLICY, WITHOUT_APPROVAL)
_PLAIN_NAMES = re.compile(r"(train|training|labels?|data|images?|metadata|table|export)[\W_]*(labels?)?", re.IGNORECASE)
_SMALL_SITE = 1000  # samples
_FOLDS, _FEWEST_FOR_FOLDS = 5, 25
_WIDTH = 118
_ENCODER, _ENCODERS_LIBRARY = "hf/facebook/dinov2-small", "transformers"


def init(
    data: Annotated[list[Path], typer.Argument(help="Each site's folder, label file, table or npz.")],
    out: Annotated[
        Path | None,
        typer.Option(help="The file to write: experiment.toml, or with --task a deployed site's site.toml."),
    ] = None,
    target: Annotated[str | None, typer.Option(help="The column to predict, if the guess is wrong.")] = None,
    time: Annotated[
        str | None, typer.Option(help="For survival, the column with the time of follow-up; or none, for no survival.")
    ] = None,
    task: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Map one site's data onto the task in the coordinator's file.")
    ] = None,
    accept_guesses: Annotated[
        bool, typer.Option("--accept-guesses", help="Answer each open question with the likelier reading.")
    ] = False,
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="A key for every site, or sites.NAME.KEY for one."),
    ] = None,
) -> None:
    """Look at one or several sites' data, and write the settings for an experiment on it."""
    with quick_imports():
        from fedekd_app.cli.settings_file import HEAD, SettingsFile
        from fedekd_app.data.infer.file_pairs import with_joins
        from fedekd_app.data.infer.schema import add_dictionary, infer_task, map_onto
        from fedekd_app.data.infer.survey import survey
        from fedekd_app.data.questions import collected_warnings

    file = SettingsFile(out := out or Path(_SITE_FILE if task else "experiment.toml"))
    if out.suffix.lower() != ".toml":
        raise SettingsError(f"--out: {out} should end in .toml")
    if task and (target or time or task.resolve() == out.resolve()):
        raise SettingsError("--task names the coordinator's file, which decides the target and is not written to")
    agreed, one_site = load_task(task) if task else None, bool(task) or out.name == _SITE_FILE
    given = _given_keys(names := _site_names(data), assignments or [])
    with own_file(out, "a file that `fedekd init` wrote", _as_provisioned), collected_warnings():
        sources = []
        for name, path in zip(names, data, strict=True):
            try:
                sources.append(survey(name, path.absolute(), given[name]))
            except DataError as error:  # there is no file yet in which to set a key
                how = f"\nTo set one of its keys, run init again with --set sites.{toml_key(name)}.KEY=VALUE"
                raise DataError(f"{error}{how * ('the site' in str(error))}") from None
        sources = with_joins(sources, agreed.coarse.target if agreed else target)
        if one_site and len(sources) > 1:
            raise SettingsError(f"{out} is one site's file, and {len(sources)} sites' data is given")
        if agreed:
            trial = map_onto(agreed, sources[0], cache_dir())
        else:
            trial = infer_task(sources, target, cache_dir(), time=time, encoded=bool(find_spec(_ENCODERS_LIBRARY)))
        failure = None
        try:
            trial.settle()
            if not agreed:
                add_dictionary(trial)
        except DataError as error:  # the file is still worth having, since a key in it is the remedy
            failure = error
        questions = _questions(trial, one_site)
        asked = list(file.questions(questions, accepted=accept_guesses))
        lines = (_site_file if one_site else _experiment)(trial, file, asked)
        write_text(out, "\n".join([HEAD, *lines]) + "\n", replacing)
    if failure:
        raise DataError(f"{failure}\nThe settings so far are in {out}")
    for line in _report(trial, file, questions, accept_guesses):
        typer.echo(printable(line))
    then = f"check {task or 'EXPERIMENT.toml'} --site {out}" if one_site else f"run {out}"
    first = f"Answer the {len(questions)} open question(s)" if questions and not accept_guesses else "Read the guesses"
    typer.echo(f"{first} in {out}, then: fedekd {then}")


def _given_keys(names: Sequence[str], assignments: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Each site's own, over those for every site."""
    shared = parse_overrides(list(assignments))
    own = shared.pop("sites", {})
    if not isinstance(own, dict) or not all(name in names and isinstance(own[name], dict) for name in own):
        raise SettingsError(f"--set: write sites.NAME.KEY=VALUE, where NAME is one of {', '.join(names)}")
    return dict(normalise({"sites": {name: shared | own.get(name, {}) for name in names}}, Path.cwd())["sites"])


def _questions(trial: "Trial", one_site: bool) -> dict[str, str]:
    found = dict(trial.task.questions)
    for source in trial.sources:
        found |= {f"{source.name}, " * (not one_site) + key: text for key, text in source.draft.questions.items()}
    return found


def _report(trial: "Trial", file: "SettingsFile", questions: Mapping[str, str], accepted: bool) -> Iterator[str]:
    from fedekd_app.data.infer.summary import summary

    for source in trial.sources:
        yield f"site {source.name}: {len(trial.readings[source.name].pool):,} {'images' if source.images else 'rows'}"
    yield from summary(trial)
    for where, draft in {"": trial.task, **{f"{own.name}: ": own.draft for own in trial.sources}}.items():
        for key in draft.guesses:
            if key not in ("numeric", "categorical"):
                yield "guess: " + textwrap.shorten(f"{where}{key} = {file.value(draft.values[key])}", _WIDTH)
        yield from (f"note: {where}{remark}" for remark in draft.remarks)
    yield from (f"note: {name}: {text}" for name, reading in trial.readings.items() for text in reading.warnings)
    yield from (f"{'accepted' if accepted else 'question'}: {key}: {text}" for key, text in questions.items())


def _as_provisioned(path: Path) -> bool:
    """Whether this is a site.toml just as `provision` left it."""
    pattern = re.sub(r"\\\{\w+\\\}", '[^"\n]*', re.escape(SITE)) + f"({'|'.join(map(re.escape, _POLICIES))})?"
    return path.name == _SITE_FILE and bool(re.fullmatch(pattern, path.read_text("utf-8", "replace")))


def _site_names(paths: Sequence[Path]) -> list[str]:
    """A file's own name, or its folder's where that tells more."""
    full = [Path(os.path.normpath(path.absolute())) for path in paths]
    stems = [path.name if path.is_dir() else path.stem for path in full]
    names: list[str] = []
    for path, stem in zip(full, stems, strict=True):
        telling = path.parent.name if stems.count(stem) > 1 or _PLAIN_NAMES.fullmatch(stem) else stem
        name = re.sub(r"[^\w-]+", "-", telling).strip("-_")[:56] or "site"
        names.append(f"{name}-{len(names) + 1}" if name.casefold() in map(str.casefold, names) else name)
    return names


def _experiment(trial: "Trial", file: "SettingsFile", questions: Sequence[str]) -> Iterator[str]:
    from fedekd_app.data.infer.draft import Draft
    from fedekd_app.data.infer.survey import LARGEST_SIDE

    top, model, task, sources = Draft({"method": "fedekd-plus"}), Draft(), trial.task, trial.sources
    small = min(map(len, sources)) < _SMALL_SITE
    if small and all(source.patients >= _FEWEST_FOR_FOLDS and not source.has_splits for source in sources):
        top.guess("folds", _FOLDS, "a small site needs every patient tested, at about six times the training")
    if "image" in task.values and task.values["image"][1] > LARGEST_SIDE:
        model.guess("encoder", _ENCODER, "pretrained and frozen; it is downloaded, unless encoder-weights names a copy")
    elif "image" in task.values:
        model.guess("private", "cnn", "each site's own model")
        if not find_spec(_ENCODERS_LIBRARY):
            model.remarks.append("For photographs and scans, install fedekd[encoders] and run init again.")
    else:
        model.guess("private", "mlp-small" if small else "mlp", "each site's own model")
    yield from (*file.table("", top), *questions, *file.table("task", task), *file.table("model", model))
    for source in sources:
        yield from file.table(f"sites.{toml_key(source.name)}", source.draft)


def _site_file(trial: "Trial", file: "SettingsFile", questions: Sequence[str]) -> Iterator[str]:
    (source,) = trial.sources
    earlier, text = (read_toml(file.path), file.path.read_text("utf-8")) if file.path.exists() else ({}, "")
    own = {"format-version": 1, "name": source.name, "state": "state"}
    own |= {key: earlier[key] for key in ("name", "coordinator", "state") if key in earlier}
    yield from (*file.table("", replace(source.draft, values=own | source.draft.values)), *questions)
    for policy in _POLICIES:  # as provisioned, since an edited file is never replaced
        yield from policy.splitlines() if policy in text else ()
    if not trial.fixed:
        yield from ("", "# The task is the coordinator's to set, in the experiment's file. This data suits:")
        yield from (f"# {line}".rstrip() for line in file.table("task", trial.task))
