"""From a file, a preset and `--set` overrides to validated settings."""

import os
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import UnionType
from typing import TYPE_CHECKING, Any, TypeVar, get_args

import platformdirs
from pydantic import BaseModel, ValidationError

from fedekd_app.config.catalogue import kind_named
from fedekd_app.config.defaults import merge
from fedekd_app.config.deployment import DeployedSite
from fedekd_app.config.identity import flatten
from fedekd_app.config.notation import printable
from fedekd_app.config.retired import refuse_retired
from fedekd_app.config.sections import suggest
from fedekd_app.config.settings import Settings
from fedekd_app.config.site import Site
from fedekd_app.errors import OutsiderError, SettingsError
from fedekd_app.storage.records import Tree

if TYPE_CHECKING:
    from fedekd_app.tasks.task import Task

MAX_FILE_BYTES = 4_000_000
MAX_KEY_DEPTH = 8

_PACKAGE = Path(__file__).parents[1]
# A wheel carries conf/ inside the package; a checkout and a Flower bundle have it alongside.
PRESETS = _PACKAGE / "presets" if (_PACKAGE / "presets").is_dir() else _PACKAGE.parent / "conf"

Model = TypeVar("Model", bound=BaseModel)


def cache_dir() -> Path:
    return Path(os.environ.get("FEDEKD_CACHE_DIR") or platformdirs.user_cache_dir("fedekd")).absolute()


def data_dir() -> Path:
    return Path(os.environ.get("FEDEKD_DATA_DIR") or cache_dir() / "downloads").expanduser().absolute()


def state_dir() -> Path | None:
    """Where a container keeps its state, whatever the provisioned folder says."""
    return Path(folder).absolute() if (folder := os.environ.get("FEDEKD_STATE_DIR")) else None


def locate(source: str | Path, beside: Path = Path(), prefix: str = "") -> Path:
    """Find a settings file, or the preset of that name in conf/ under `prefix`."""
    name = str(source).removeprefix("conf/").removeprefix(prefix).removesuffix(".toml")
    presets = {path.stem: path for path in sorted((PRESETS / prefix).glob("*.toml"))}
    path = beside / Path(source).expanduser()
    if path.is_file():
        return path.absolute()
    if name in presets:
        return presets[name]
    raise SettingsError(f"{source} is neither a file nor a preset; {suggest(name, presets)}")


def read_toml(path: Path) -> Tree:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise SettingsError(f"{path} is over the limit of {MAX_FILE_BYTES:,} bytes for settings")
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise SettingsError(f"{path}: {error}") from None


def read_settled(path: Path) -> Tree:
    """Settings that `init` wrote count only once their open questions are answered."""
    tree = read_toml(path)
    if questions := tree.pop("questions", None):
        asked = flatten(questions) if isinstance(questions, dict) else [("questions", questions)]
        listed = [printable(f"- {key}: {' '.join(str(text).split())}") for key, text in asked]
        remedy = "For each, change the setting if the guess is wrong, and then delete the question from [questions]"
        raise SettingsError("\n".join([f"{path} has {len(listed)} open question(s). {remedy}:", *listed]))
    return tree


def expand(dotted: Mapping[str, Any]) -> Tree:
    """Turn `{"a.b": 1}` into `{"a": {"b": 1}}`."""
    layers = []
    for key, value in dotted.items():
        if key.count(".") >= MAX_KEY_DEPTH:
            raise SettingsError(f"{key[:60]}: no setting is nested that deeply")
        for part in reversed(key.split(".")):
            value = {part: value}
        layers.append(value)
    return merge(*layers)


def parse_overrides(assignments: Iterable[str]) -> Tree:
    dotted = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not key or not equals:
            raise SettingsError(f"--set {assignment}: write it as key=value")
        try:
            dotted[key] = tomllib.loads(f"value = {text}")["value"]
        except (tomllib.TOMLDecodeError, RecursionError):
            dotted[key] = text
    return expand(dotted)


def normalise(tree: Tree, folder: Path) -> Tree:
    """For all that users write: keys get hyphens, and paths are made absolute against the folder that they are in."""

    def table(entries: Any, *paths: str) -> Any:
        if not isinstance(entries, dict):
            return entries
        entries = {key.replace("_", "-"): value for key, value in entries.items()}
        return entries | {
            key: str(folder.absolute() / Path(entries[key]).expanduser())
            for key in paths
            if isinstance(entries.get(key), str)
        }

    own = ("data", "join", "unlabelled", "image-dir", "code-dir", "encoder-weights")
    paths = {"data": ("dir",), "earlier": ("dir",), "model": ("code-dir", "encoder-weights"), "source": own}
    result = {key: value if key == "sites" else table(value, *paths.get(key, ())) for key, value in tree.items()}
    if isinstance(sites := tree.get("sites"), dict):
        result["sites"] = {name: table(site, *own) for name, site in sites.items()}
    refuse_retired(result)
    return result


def site_keys_of(given: Mapping[str, Any] | None) -> Tree:
    keys: Tree = normalise({"sites": {"own": dict(given or {})}}, Path.cwd())["sites"]["own"]
    return keys


def validate(model: type[Model], tree: Mapping[str, Any]) -> Model:
    try:
        return model.model_validate(tree)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        location = [str(part) for part in error["loc"] if part != "[key]"]
        if error["type"] == "extra_forbidden":
            problem = f"no such setting; {suggest(location[-1], _keys_under(model, tree, location[:-1]))}"
        elif error["type"] in ("value_error", "missing"):
            problem = error["msg"].removeprefix("Value error, ")
        elif error["type"] in ("model_type", "dict_type"):
            problem = f"this is a table of settings, not the value {error['input']!r}"
        else:
            problem = f"{error['msg'].replace('Input s', 's')}, not {error['input']!r}"
        raise SettingsError(": ".join(filter(None, [".".join(location), problem]))) from None


def _keys_under(model: Any, tree: Mapping[str, Any], location: list[str]) -> list[str]:
    if location == ["task"]:
        model, location = kind_named(tree["task"].get("kind")), []
    for part in location:
        fields = getattr(model, "model_fields", None)
        model = fields[part.replace("-", "_")].annotation if fields else get_args(model)[-1]
        model = get_args(model)[0] if isinstance(model, UnionType) else model
    return [name.replace("_", "-") for name in model.model_fields]


def read_tree(source: str | Path | None, beside: Path = Path()) -> Tree:
    """A file's or preset's settings, before defaults and validation."""
    path = locate(source, beside) if source else None
    own_file = path is not None and not path.is_relative_to(PRESETS)
    where: Tree = {
        "data": {"dir": str(data_dir())},
        "model": {"code-dir": str(path.parent if path and own_file else Path.cwd())},
    }
    given = normalise(read_settled(path), path.parent) if path else {}
    if path and not given:
        raise SettingsError(f"{path} holds no settings")
    return merge(where, given)


def written(source: str | Path | None, overrides: Tree | None) -> Tree:
    """What a file and its overrides say, before any default."""
    return merge(read_tree(source), normalise(overrides or {}, Path.cwd()))


def load_settings(source: str | Path | None = None, overrides: Tree | None = None) -> Settings:
    return validate(Settings, written(source, overrides)).check_consensus()


def load_at_site(source: str, overrides: Tree, name: str) -> Settings:
    """A file with only the coordinator's task names no sites, and is tried as if this were the only one."""
    alone = read_toml(locate(source)).keys() == {"task"} and not overrides.keys() & {"sites", "source", "data"}
    return load_settings(source, merge({"sites": {name: {}}} if alone else {}, overrides))


def read_task(tree: Mapping[str, Any]) -> "Task":
    try:
        return validate(kind_named(tree.get("kind")), tree)
    except ValueError as error:
        raise SettingsError(f"task: {error}") from None


def load_task(path: Path) -> "Task":
    """From an experiment's file, or from one that holds nothing else."""
    if not isinstance(task := normalise(read_settled(path), path.parent).get("task"), dict):
        raise SettingsError(f"{path} has no [task] table")
    return read_task(task)


def load_site(path: Path) -> DeployedSite:
    given = {key.replace("_", "-"): value for key, value in read_settled(path).items()}
    site = validate(DeployedSite, {"code-dir": "."} | given)
    paths = {key: value for key, value in site if isinstance(value, Path)} | {"state": state_dir() or site.state}
    return site.model_copy(update={key: path.absolute().parent / value.expanduser() for key, value in paths.items()})


def to_submit(tree: Tree) -> Tree:
    """With each site's table `as_sent`, since a SuperLink stores what it is given. The plan's hash stays the same."""
    if not isinstance(sites := tree.get("sites"), dict):
        return tree
    sent = {}
    for name, table in sites.items():
        try:
            site = validate(Site, table)
        except SettingsError as error:
            raise SettingsError(f"sites.{name}: {error}") from None
        # An override may empty a key, and must leave alone those that it does not name.
        sent[name] = {
            key: value
            for key, value in site.as_sent()
            if key in ("model", "lacks", "withheld") and (value or key in site.model_fields_set)
        }
    return tree | {"sites": sent}


def received(plan: Tree) -> Settings:
    """A coordinator's settings. They are whole, so no default may have the site fetch or import anything."""
    if not isinstance(task := plan.get("task"), dict) or "image" not in task:
        raise SettingsError("the plan does not give its whole task")
    return validate(Settings, plan).with_analyses(()).across_machines()


def settings_at(own: DeployedSite, proposed: Settings) -> Settings:
    """A run's settings as a deployed site applies them: they choose no path, and no code outside the site's folder."""
    if proposed.source or ":" in proposed.data.partition:
        raise SettingsError("[source], and a partitioner of your own, are for simulation only")
    local = {
        "data": {"dir": own.data if proposed.data.name else None},
        "model": {"code-dir": own.code_dir, "encoder-weights": None},
        "runtime": {key: value for key in ("device", "threads") if (value := getattr(own, key))},
        "sites": {name: {"code-dir": None} for name in proposed.sites},
        **({"earlier": {"dir": None}} if proposed.earlier else {}),
    }
    if own.name not in proposed.site_names:
        raise OutsiderError(f"site {own.name} is not in this experiment")
    return validate(Settings, merge(proposed.model_dump(mode="json"), local))
