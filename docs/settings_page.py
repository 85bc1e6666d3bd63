"""Write the reference's tables of settings from the pydantic models. Usage: python docs/settings_page.py

A key's meaning is the `#:` comment above its field, and its default is what loading gives in each of CASES.
"""

import inspect
import re
from pathlib import Path

from fedekd_app.config.catalogue import KINDS, METHODS, kind_named
from fedekd_app.config.goal import Goal
from fedekd_app.config.loading import expand
from fedekd_app.config.retired import RETIRED
from fedekd_app.config.sections import Section
from fedekd_app.config.settings import Settings
from fedekd_app.methods.registry import baseline_keys
from fedekd_app.references import resolve

PAGES = [Path(__file__).with_name("reference") / name for name in ("settings.md", "methods.md")]
TABLE = re.compile(r"(<!-- keys of (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)
FIELD = re.compile(r"((?:    #: .*\n)+)    (\w+): ")

IMAGES = {"task.classes": ["a", "b"], "task.image": [1, 8, 8], "sites.a.data": "a"}
COLUMNS = {"task.classes": ["a", "b"], "task.numeric": ["x"], "task.target": "y", "sites.a.data": "a"}
CASES = {
    "": IMAGES,
    " under `fedekd`": IMAGES | {"method": "fedekd"},
    " for a table": COLUMNS,
    " for regression": IMAGES | {"task.kind": "regression", "task.classes": []},
    " under ε": IMAGES | {"privacy.epsilon": 8},
}
#: Their keys have no default, or one that their meaning gives.
WITHOUT_DEFAULTS = {"task": [kind_named(kind) for kind in KINDS], "goal": [Goal]}


def tables() -> dict[str, list[type[Section]]]:
    """The models that hold each table's keys. A site's keys are in reference/data.md."""
    fields = Settings.model_fields.items()
    found = {field.alias or name: [type(field.default)] for name, field in fields if isinstance(field.default, Section)}
    return {"top": [Settings], **found, **WITHOUT_DEFAULTS}


def meaning(model: type[Section], name: str) -> str:
    source = "".join(inspect.getsource(base) for base in model.__mro__ if issubclass(base, Section))
    for comment, field in reversed(FIELD.findall(source)):  # a subclass's comment is for its own readers
        if field == name:
            return " ".join(comment.replace("#:", "").split()).removesuffix(".")
    raise ValueError(f"{model.__name__}.{name} needs a #: comment above it that tells users what it means")


def meanings(table: str) -> dict[str, str]:
    described_apart = (*tables(), "sites", "source", "earlier") if table == "top" else ()
    return {
        str(field.alias): meaning(model, name)
        for model in tables()[table]
        for name, field in model.model_fields.items()
        if field.alias not in described_apart and f"{table}.{field.alias}" not in RETIRED
    }


def shown(value: object) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(shown, value))
    if isinstance(value, str):
        return f"`{value}`"
    return "" if value in (None, {}) else str(value).lower().removesuffix(".0")


def default(table: str, key: str, loaded: dict[str, dict]) -> str:
    values = {
        case: shown((settings if table == "top" else settings[table]).get(key))
        for case, settings in loaded.items()
        if (key if table == "top" else f"{table}.{key}") not in CASES[case]
    }
    return "; ".join(value + case for case, value in values.items() if value and not (case and value == values[""]))


def baseline_rows() -> list[str]:
    readers: dict[str, list[str]] = {}
    for method, reference in METHODS.items():
        config = resolve(reference).Config
        for key, name in baseline_keys(method).items():
            if f"baseline.{key}" not in RETIRED:
                row = f"`baseline.{key}` | {shown(config.model_fields[name].default)} | {meaning(config, name)}"
                readers.setdefault(row, []).append(method)
    listed = (f"| {shown(methods)} | {row} |" for row, methods in readers.items())
    return ["| Method | Key | Default | Meaning |", "|---|---|---|---|", *listed]


def rows(name: str, loaded: dict[str, dict]) -> list[str]:
    """A name such as `train+proxy` is of tables that have the same keys."""
    if name == "baseline":
        return baseline_rows()
    alike = name.split("+")
    columns = [table for table in alike if table not in WITHOUT_DEFAULTS]
    heads = ["Key", *(f"Default in `[{table}]`" if alike[1:] else "Default" for table in columns), "Meaning"]
    keys = meanings(alike[0]).items()
    cells = [heads, *([f"`{key}`", *(default(table, key, loaded) for table in columns), text] for key, text in keys)]
    head, *body = (f"| {' | '.join(row)} |" for row in cells)
    return [head, "|---" * len(heads) + "|", *body]


def current() -> dict[Path, str]:
    loaded = {case: Settings.model_validate(expand(given)).model_dump(mode="json") for case, given in CASES.items()}
    texts = {page: page.read_text(encoding="utf-8") for page in PAGES}
    listed = {table for text in texts.values() for match in TABLE.finditer(text) for table in match[2].split("+")}
    if absent := tables().keys() - listed:
        raise ValueError(f"settings.md needs the lines <!-- keys of {min(absent)} --> and <!-- end -->")
    return {
        page: TABLE.sub(lambda match: "\n".join([match[1], *rows(match[2], loaded), "", match[3]]), text)
        for page, text in texts.items()
    }


if __name__ == "__main__":
    for page, text in current().items():
        page.write_text(text, encoding="utf-8")
