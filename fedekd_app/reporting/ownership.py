"""Which files in a results folder are ours. One must lie where we write it, and its content must show that we did.

So a user's file under one of our names is not ours, and nor is a user's copy of our file under another name.
"""

import csv
import json
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from fedekd_app.errors import InTheWayError
from fedekd_app.reporting.seal import is_edited
from fedekd_app.storage.files import excerpt, is_tensorfile, round_in, tensor_metadata

Proof = Callable[[Path], bool]
#: By glob pattern: the test that a file there must pass.
Layout = Mapping[str, Proof]


def _holds(pattern: bytes) -> Proof:
    return lambda path: bool(re.search(pattern, excerpt(path)))


def _document(*keys: str) -> Proof:
    def proof(path: Path) -> bool:
        try:
            return b'"format_version"' in excerpt(path) and set(keys) <= json.loads(path.read_bytes()).keys()
        except (ValueError, AttributeError):
            return False

    return proof


def _settings(path: Path) -> bool:
    return _document("config")(path) and _holds(rb'(?s)"method": .*"twin": ')(path)


def _page(path: Path) -> bool:
    return b"<footer>FedeKD " in excerpt(path, end=True)


def _card(path: Path) -> bool:
    """People fill model cards in, and one that they have is theirs."""
    return _holds(rb"\A# FedeKD model card: ")(path) and not is_edited(path.read_text("utf-8", "replace"))


def _samples(path: Path) -> bool:
    """People review the calls in a column of their own, and the file is then theirs. Our probabilities come last."""
    if not _holds(rb"\Aid,label,prediction,weight\b")(path):
        return False
    with path.open(encoding="utf-8", errors="replace", newline="") as file:
        probabilities = [name.startswith("p_") for name in next(csv.reader(file))]
    return probabilities[-1] or not any(probabilities)


def _round(path: Path) -> bool:
    return path.name == f"round-{round_in(path)}.safetensors"


def _proxy(path: Path) -> bool:
    return {"format_version", "method", "round"} <= tensor_metadata(path).keys()


def _flower_log(path: Path) -> bool:
    """It is only ever added to, and holds whatever Flower said."""
    return _holds(rb"FedeKD: |Starting Flower SuperLink")(path) or _beside_our_settings(path)


def _beside_our_settings(path: Path) -> bool:
    return bool(ours(path.parent, {**SETTINGS, **MANIFEST}, empty=False))


def _titled_figure(path: Path) -> bool:
    return f"<title>{figure_title(path)}</title>".encode() in excerpt(path)


def _figure(path: Path) -> bool:
    """Format 1 gave figures no title. They have our grid's colour, and neither of matplotlib's date and creator."""
    content = excerpt(path)
    untitled = b"</cc:Work>" in content and not re.search(rb"<title>|<dc:date>|<dc:creator>", content)
    return _titled_figure(path) or (untitled and b"stroke: #e8ebef" in path.read_bytes())


def figure_title(path: Path) -> str:
    return f"FedeKD figure: {path.stem}"


def _figures(*names: str) -> Layout:
    return {f"figures/{name}.svg": _figure for name in names}


RUN_REPORT: Layout = {"report.html": _page, **_figures("deltas", "gate", "bytes", "seconds", "learning")}
_CURVES = [f"{kind}-{place}" for kind in ("roc", "calibration") for place in "1234"]
SITE_REPORT: Layout = {"report.html": _page, **_figures("learning", "residuals", *_CURVES)}
SAMPLES: Layout = {"test.csv": _samples}
MODEL: Layout = {"model.json": _document("fedekd", "site"), "card.md": _card}
EVALUATED: Layout = {"result.json": _document("evaluated", "site")}
EVALUATION: Layout = {**EVALUATED, **SAMPLES, **SITE_REPORT}
STUDY_REPORT: Layout = {
    "report.html": _page,
    "table.md": _holds(rb"\A### .*\n\n\| method \| seeds \|"),
    "table.tex": _holds(rb"\A\\begin\{table\}\n(.*\n){4}method & seeds "),
    "table.csv": _holds(rb"\Adataset,alpha,method,metric,seeds,seeds_planned,"),
    "cells.csv": _holds(rb"\Adataset,alpha,method,seed,status,"),
    **_figures("alpha-*-average", "alpha-*-worst", "sweep-[0-9]", "sweep-[0-9][0-9]"),
}
MANIFEST: Layout = {"study.json": _document("title", "reference", "cells")}
STUDY: Layout = {**MANIFEST, **STUDY_REPORT}
VERDICT: Layout = {"verdict.json": _document("site", "method")}
RESULT: Layout = {"result.json": _document("status", "experiment", "versions")}
SETTINGS: Layout = {"settings.json": _settings}
FLOWER_LOG: Layout = {"flower.log": _flower_log}

#: What a resume goes on with. It adds to the logs, and has its own way with a damaged checkpoint.
_RUN_STATE: Layout = {"checkpoints/round-*.safetensors": _round}
_SITE_STATE: Layout = {
    "state/round-*.safetensors": _round,
    "state/release.safetensors": is_tensorfile,
    ".ledger.lock": lambda _: False,  # only an empty one is ours
    "site.log": _holds(rb"\A\d{4}-\d\d-\d\d [\d:]{8},\d{3} [A-Z]+ "),
    "ledger.jsonl": _holds(rb'\A\{"format_version": \d+, "time": '),
}
_SITE: Layout = {
    **{f"model/{name}": proof for name, proof in MODEL.items()},
    "model/weights.safetensors": is_tensorfile,
    "model/encoder.safetensors": is_tensorfile,
    **VERDICT,
    **SAMPLES,
    "state/outputs.safetensors": is_tensorfile,
    **{f"state/{folder}/model.json": MODEL["model.json"] for folder in ("fold-*", "alone")},
    **{f"state/{folder}/weights.safetensors": is_tensorfile for folder in ("fold-*", "alone")},
    "state/data.safetensors": is_tensorfile,
    "state/data-fold-*.safetensors": is_tensorfile,
    "state/.lock": lambda _: False,  # only an empty one is ours
    **SITE_REPORT,
}


def run_report_layout(sites: list[str]) -> Layout:
    return {**RUN_REPORT, **_figures(*(f"learning-{name}" for name in sites))}


def run_layout(sites: list[str], *, homes: bool = True, state: bool = True) -> Layout:
    """result.json is first and settings.json last, so a folder whose clearing was cut short still says what it is."""
    site = {**_SITE, **_SITE_STATE} if state else _SITE
    return {
        **RESULT,
        "proxy.safetensors": _proxy,
        **run_report_layout(sites),
        **(_RUN_STATE if state else {}),
        **{f"sites/{name}/{pattern}": proof for name in sites if homes for pattern, proof in site.items()},
        "rounds.jsonl": _holds(rb'\A\{"format_version": \d+, "round": '),
        **SETTINGS,
    }


def freely_named(sites: list[str]) -> Layout:
    """Where any name may be ours, so that a user's file is never in the way."""
    figures = {f"{home}figures/*.svg": _titled_figure for home in ("", *(f"sites/{name}/" for name in sites))}
    return {**figures, "tensorboard/events.out.tfevents.*": _holds(rb"round/bytes_down")}


def _judged(folder: Path, layout: Layout) -> Iterator[tuple[Path, bool]]:
    for pattern, proof in layout.items():
        for path in sorted(folder.glob(pattern)) if set("*[") & set(pattern) else [folder / pattern]:
            if path.is_symlink() or path.is_dir():
                yield path, False
            elif path.exists():
                yield path, proof(path)


def ours(folder: Path, layout: Layout, *, empty: bool = True) -> list[Path]:
    """An empty file, which a crash can leave, holds nothing to lose."""
    return [path for path, proven in _judged(folder, layout) if proven or (empty and _is_empty(path))]


def _is_empty(path: Path) -> bool:
    return path.is_file() and not path.is_symlink() and not path.stat().st_size


def refuse_obstacles(folder: Path, layout: Layout) -> None:
    """Raise if writing this layout would replace a file that we cannot prove we wrote."""
    found = [path for path, proven in _judged(folder, layout) if not (proven or _is_empty(path) or _is_spare(path))]
    parents = dict.fromkeys(folder / parent for pattern in layout for parent in Path(pattern).parents[:-1])
    found += [path for path in parents if (path.exists() or path.is_symlink()) and not path.is_dir()]
    if found:
        raise InTheWayError(*found)


def _is_spare(path: Path) -> bool:
    """A name such as `round-2 copy.safetensors` matches a pattern, but is never written."""
    return path.name.startswith("round-") and not re.fullmatch(r"round-(0|[1-9]\d*)\.safetensors", path.name)


def refuse_foreign_figure(path: Path) -> None:
    refuse_obstacles(path.parent, {path.name: _figure})
