"""Print what late sites gain from a published proxy, for docs/reference/models.md. Takes examples/stroke/data."""

import json
import sys
import tempfile
import tomllib
from pathlib import Path
from statistics import fmean

import torch
from safetensors.torch import load_file, save_file

from fedekd_app.cli.follow_up import adopt
from fedekd_app.config.loading import validate
from fedekd_app.config.settings import Settings
from fedekd_app.federation.client import app
from fedekd_app.federation.direct import DirectGrid
from fedekd_app.federation.server.experiment import Experiment
from fedekd_app.reporting.folder import RunFolder

STROKE = tomllib.loads((Path(__file__).parents[1] / "examples/stroke/stroke.toml").read_text())


def late_sites(source: Path, run: Path, out: Path) -> str:
    """Every hospital that did not take part."""
    found = []
    for file in sorted(file for file in source.glob("h*.csv") if file.stem not in STROKE["sites"]):
        adopt(run, file, out / file.stem)
        found.append(json.loads((out / file.stem / "verdict.json").read_text())["metrics"])
    means = {key: fmean(site[key] for site in found) for key in ("local-score", "score", "local-auroc", "auroc")}
    better = sum(site["score"] < site["local-score"] for site in found)
    return (
        "log loss {:.3f} → {:.3f}, AUROC {:.3f} → {:.3f}".format(*means.values()) + f"; {better} of {len(found)} better"
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    source = Path(sys.argv[1])
    sites = {name: {"data": str(source / f"{name}.csv")} for name in STROKE["sites"]}
    settings = validate(Settings, STROKE | {"sites": sites, "rounds": 8})
    with tempfile.TemporaryDirectory() as scratch:
        folder = RunFolder(Path(scratch, "run"))
        quick = settings.model_copy(update={"folds": 1, "twin": False})
        Experiment(quick, folder, workers=1, say=len).run(DirectGrid.simulating(app, len(sites)))
        folder.write_settings(settings)  # so that each late site tests all its patients, beside an alone arm
        lines = [f"the published proxy: {late_sites(source, folder.path, Path(scratch, 'real'))}"]
        proxy = load_file(folder.proxy)
        order = torch.randperm(proxy["1.weight"].shape[1], generator=torch.Generator().manual_seed(0))
        save_file(proxy | {"1.weight": proxy["1.weight"][:, order]}, folder.proxy, {"format_version": "1"})
        lines.append(f"its weights shuffled: {late_sites(source, folder.path, Path(scratch, 'shuffled'))}")
    print(*lines, sep="\n")
