"""Write the tables of reference/settings.md from the pydantic models. Usage: python docs/settings_page.py

A key's meaning is the `#:` comment above its field, and its default is what loading gives in each of CASES.
"""

import inspect
import re
from pathlib import Path

from fedekd_app.config.catalogue import KINDS, kind_named
from fedekd_app.config.goal import Goal
from fedekd_app.config.loading import expand
from fedekd_app.config.sections import Earlier, Section
from fedekd_app.config.settings import Settings

PAGE = Path(__file__).with_name("reference") / "settings.md"
TABLE = re.compile(r"(<!-- keys of (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)
FIELD = re.compile(r"((?:    #: .*\n)+)    (\w+): ")
#: A comment that begins so marks a key that only stored settings need.
RETIRED = "Retired"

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
WITHOUT_DEFAULTS = {"task": [kind_named(kind) for kind in KINDS], "goal": [Goal], "earlier": [Earlier]}


def tables() -> dict[str, list[type[Section]]]:
    """The models that hold each table's keys. A site's keys are in reference/data.md."""
    fields = Settings.model_fields.items()
    found = {field.alias or name: [type(field.default)] for name, field in fields if isinstance(field.default, Section)}
    return {"top": [Settings], **found, **WITHOUT_DEFAULTS}


def meanings(table: str) -> dict[str, str]:
    found = {}
    for model in tables()[table]:
        source = "".join(inspect.getsource(base) for base in model.__mro__ if issubclass(base, Section))
        comments = {name: " ".join(comment.replace("#:", "").split()) for comment, name in FIELD.findall(source)}
        for name, field in model.model_fields.items():
            if table == "top" and field.alias in (*tables(), "sites", "source"):
                continue
            if name not in comments:
                raise ValueError(f"{model.__name__}.{name} needs a #: comment above it that tells users what it means")
            found[str(field.alias)] = comments[name].removesuffix(".")
    return {key: meaning for key, meaning in found.items() if not meaning.startswith(RETIRED)}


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


def rows(table: str, loaded: dict[str, dict]) -> list[str]:
    if table in WITHOUT_DEFAULTS:
        return ["| Key | Meaning |", "|---|---|", *(f"| `{key}` | {text} |" for key, text in meanings(table).items())]
    keys = (f"| `{key}` | {default(table, key, loaded)} | {text} |" for key, text in meanings(table).items())
    return ["| Key | Default | Meaning |", "|---|---|---|", *keys]


def current() -> str:
    loaded = {case: Settings.model_validate(expand(given)).model_dump(mode="json") for case, given in CASES.items()}
    text = PAGE.read_text(encoding="utf-8")
    if absent := tables().keys() - {match[2] for match in TABLE.finditer(text)}:
        raise ValueError(f"{PAGE.name} needs the lines <!-- keys of {min(absent)} --> and <!-- end -->")
    return TABLE.sub(lambda match: "\n".join([match[1], *rows(match[2], loaded), "", match[3]]), text)


if __name__ == "__main__":
    PAGE.write_text(current(), encoding="utf-8")
