"""`fedekd init`: from the sites' files to a commented settings file."""

import json
import os
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedekd_app.cli.deployment.templates import POLICY, SITE
from fedekd_app.cli.outputs import own_file
from fedekd_app.config.loading import normalise, parse_overrides, read_toml
from fedekd_app.errors import SettingsError
from fedekd_app.files import write_text

if TYPE_CHECKING:
    from fedekd_app.data.guessing.draft import Draft
    from fedekd_app.data.guessing.layout import Source

_HEAD = "# Written by `fedekd init`. Check each line that is marked as a guess. Paths are relative to this file."
_SITE_FILE = "site.toml"
_PLAIN_NAMES = re.compile(r"(train|training|labels?|data|images?|metadata|table|export)[\W_]*(labels?)?", re.IGNORECASE)
_SMALL_SITE = 1000  # samples
_FOLDS, _FEWEST_FOR_FOLDS = 5, 25
_WIDTH = 118
_ENCODER, _ENCODERS_LIBRARY = "hf/facebook/dinov2-small", "transformers"


def init(
    data: Annotated[list[Path], typer.Argument(help="Each site's folder, label file, table or npz.")],
    out: Annotated[Path, typer.Option(help="The file to write. One called site.toml is a deployed site's.")] = Path(
        "experiment.toml"
    ),
    target: Annotated[str | None, typer.Option(help="The column to predict, if the guess is wrong.")] = None,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="A key for every site, such as encoding.")
    ] = None,
) -> None:
    """Look at one or several sites' data, and write the settings for an experiment on it."""
    from fedekd_app.data.doubts import collected_warnings
    from fedekd_app.data.guessing.layout import survey
    from fedekd_app.data.guessing.task import guess_task

    if out.suffix.lower() != ".toml":
        raise SettingsError(f"--out: {out} should end in .toml")
    if out.name == _SITE_FILE and len(data) > 1:
        raise SettingsError(f"{_SITE_FILE} is one site's file, and {len(data)} sites' data is given")
    given = normalise({"sites": {"": parse_overrides(assignments or [])}}, Path.cwd())["sites"][""]
    with own_file(out, "a file that `fedekd init` wrote", _as_provisioned), collected_warnings():
        sources = dict(zip(_site_names(data), (survey(path.absolute(), given) for path in data), strict=True))
        task = guess_task(list(sources.values()), target, encoded=bool(find_spec(_ENCODERS_LIBRARY)))
        lines = list((_site_file if out.name == _SITE_FILE else _experiment)(sources, task, out))
        write_text(out, "\n".join([_HEAD, *lines]) + "\n")
    for name, source in sources.items():
        typer.echo(f"site {name}: {len(source):,} {'images' if source.images else 'rows'}")
    for draft in (task, *(source.draft for source in sources.values())):
        for key in draft.guesses:
            typer.echo("guess: " + textwrap.shorten(f"{key} = {_value(draft.values[key], out)}", _WIDTH))
        for remark in draft.remarks:
            typer.echo(f"note: {_printable(remark)}")
    then = f"check EXPERIMENT.toml --site {out}" if out.name == _SITE_FILE else f"run {out}"
    typer.echo(f"Read the guesses in {out}, then: fedekd {then}")


def _as_provisioned(path: Path) -> bool:
    """Whether this is a site.toml just as `provision` left it."""
    pattern = re.sub(r"\\\{\w+\\\}", '[^"\n]*', re.escape(SITE)) + f"({re.escape(POLICY)})?"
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


def _experiment(sources: Mapping[str, "Source"], task: "Draft", out: Path) -> Iterator[str]:
    from fedekd_app.data.guessing.draft import Draft
    from fedekd_app.data.guessing.layout import LARGEST_SIDE

    top, model = Draft({"method": "fedekd-plus"}), Draft()
    small = min(map(len, sources.values())) < _SMALL_SITE
    if (
        small
        and min(source.patients for source in sources.values()) >= _FEWEST_FOR_FOLDS
        and not any(source.has_splits for source in sources.values())
    ):
        top.guess("folds", _FOLDS, "a small site needs every patient tested, at about six times the training")
    if "image" in task.values and task.values["image"][1] > LARGEST_SIDE:
        model.guess("encoder", _ENCODER, "pretrained and frozen; it is downloaded, unless encoder-weights names a copy")
    elif "image" in task.values:
        model.guess("private", "cnn", "each site's own model")
        if not find_spec(_ENCODERS_LIBRARY):
            model.remarks.append("For photographs and scans, install fedekd[encoders] and run init again.")
    else:
        model.guess("private", "mlp-small" if small else "mlp", "each site's own model")
    yield from _table("", top, out)
    yield from _table("task", task, out)
    yield from _table("model", model, out)
    for name, source in sources.items():
        yield from _table(f"sites.{_key(name)}", source.draft, out)


def _site_file(sources: Mapping[str, "Source"], task: "Draft", out: Path) -> Iterator[str]:
    ((name, source),) = sources.items()
    earlier = read_toml(out) if out.exists() else {}
    own = {"format-version": 1, "name": name, "state": "state"}
    own |= {key: earlier[key] for key in ("name", "coordinator", "state") if key in earlier}
    source.draft.values = own | source.draft.values
    yield from _table("", source.draft, out)
    if "policy" in earlier:
        yield from POLICY.splitlines()  # as provisioned, since an edited file is never replaced
    yield from ("", "# The task is the coordinator's to set, in the experiment's file. This data suits:")
    yield from (f"# {part}" for line in _table("task", task, out) for part in line.splitlines())


def _table(name: str, draft: "Draft", out: Path) -> Iterator[str]:
    yield from ("", f"[{name}]") if name else ()
    long = {key: draft.values.get(key) for key in ("categorical", "scale")}
    for key, value in draft.values.items():
        if key not in long:
            yield f"{key} = {_value(value, out)}{_mark(draft, key)}"
    for remark in draft.remarks:
        yield from textwrap.wrap(_printable(remark), _WIDTH, initial_indent="# ", subsequent_indent="# ")
    for key, entries in long.items():
        if entries:
            yield from ("", f"[{name}.{key}]{_mark(draft, key) or '  # centre and scale, which all sites must share'}")
            yield from (f"{_key(column)} = {_value(value, out)}" for column, value in entries.items())


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)


def _mark(draft: "Draft", key: str) -> str:
    return f"  # guess: {_printable(draft.guesses[key])}" if key in draft.guesses else ""


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _value(name, Path())


def _value(value: Any, out: Path) -> str:
    """One line of TOML, whose strings, numbers and lists are JSON's."""
    if isinstance(value, Path):
        path, here = value.parent.resolve() / value.name, out.parent.resolve()
        related = path.parts[:2] == here.parts[:2]
        value = (Path(os.path.relpath(path, here)) if related else path).as_posix()
    if isinstance(value, Mapping):
        return "{ " + ", ".join(f"{_key(key)} = {_value(entry, out)}" for key, entry in value.items()) + " }"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")
