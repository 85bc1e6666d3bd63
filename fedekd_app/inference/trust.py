"""Whose code a folder may have imported. Its files only name code, and whoever sent it chose the names."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from fedekd_app.config.settings import Settings
from fedekd_app.config.site import Site
from fedekd_app.errors import ModelError
from fedekd_app.references import holds

#: By these, a Hugging Face config.json has its library fetch or import more than that library's own models.
_LOADS_MORE = {"auto_map", "trust_remote_code", "quantization_config", "backbone", "backbone_kwargs", "model_args"}


def admit(name: str, sender: Path, code_dir: Path | None, trust_code: bool, places: Sequence[Path] = ()) -> Path | None:
    """The folder to import `name` from, or None for the installed packages.

    Naming `code_dir` vouches for the modules in it. Only `trust_code` opens `places`, and all that is installed.
    """
    for folder in filter(None, [code_dir, *(places if trust_code else ())]):
        if holds(folder := folder.absolute(), name):
            return folder
    if not trust_code:
        raise untrusted(sender, name)
    return None


def untrusted(sender: Path, name: str) -> ModelError:
    return ModelError(
        f"{sender} needs the code {name!r}, which could do anything that you can. If you trust whoever made it, pass "
        "--trust-code, or trust_code=True in Python. For a module of your own, give its folder as --code-dir"
    )


def named_by(settings: Settings, name: str, site: Site) -> list[str]:
    """The code that a finished run's settings would have a site import, beyond any model that the site chose."""
    model = settings.model
    named = (settings.method, settings.gate.energy, model.proxy, model.encoder, settings.private_model(name))
    return [reference for reference in named if reference and ":" in reference and reference != site.model]


def outside_code(config: Mapping[str, Any]) -> Iterator[str]:
    """The settings of a Hugging Face model that name code, or a repository to take some from."""
    for key, value in config.items():
        elsewhere = ("_implementation" in key or key == "architecture") and {"/", ":"} & set(str(value))
        if value and (key in _LOADS_MORE or elsewhere):
            yield f"{key} = {value}"[:200]
        elif isinstance(value, Mapping):
            yield from outside_code(value)
