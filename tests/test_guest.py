"""What FedeKD asks of the environment that it is installed into, and of Flower."""

import ast
import inspect
import re
import runpy
import shutil
import sys
import tomllib
from importlib import import_module
from importlib.metadata import packages_distributions
from importlib.util import find_spec
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from processes import bare_flwr_run
from support import ROOT, fedekd, python

from fedekd_app.config.catalogue import medmnist_info
from fedekd_app.federation import internals

PUBLIC = re.compile(r"flwr\.(app|clientapp(\.mod)?|serverapp(\.strategy|\.exception)?)")
newest_flower = pytest.mark.skipif(not internals.can_launch(), reason="this Flower serves only the plug-in")
older_flower = pytest.mark.skipif(internals.can_launch(), reason="for .ci/oldest")


def imports_in(file):
    """Each as a module and the names taken from it."""
    for node in ast.walk(ast.parse(Path(file).read_text())):
        if isinstance(node, ast.Import):
            yield from ((alias.name, []) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module, [alias.name for alias in node.names]


@pytest.fixture(scope="module")
def imported():
    return {(file.name, module) for file in (ROOT / "fedekd_app").rglob("*.py") for module, _ in imports_in(file)}


def test_one_module_knows_flowers_internals(imported):
    knowing = {file for file, module in imported if re.match(r"(flwr|ray)\b", module) and not PUBLIC.fullmatch(module)}
    assert knowing == {"internals.py"}


@pytest.mark.slow
@newest_flower
def test_flower_is_as_that_module_expects():
    from flwr.common.constant import ErrorCode
    from flwr.server.superlink.fleet.vce import vce_api
    from flwr.superlink import config_loader
    from flwr.superlink.grid.inmemory_grid import InMemoryGrid

    used = {}
    for module, names in imports_in(internals.__file__):
        if module.startswith("flwr"):
            used |= {name: getattr(import_module(module), name) for name in names}
    for call in ast.walk(ast.parse(inspect.getsource(internals))):
        if isinstance(call, ast.Call) and inspect.isfunction(function := used.get(ast.unparse(call.func))):
            inspect.signature(function).bind(*call.args, **{word.arg: None for word in call.keywords})
    assert callable(config_loader.load_control_authn_plugin)
    assert internals.is_simulation(grid := InMemoryGrid.__new__(InMemoryGrid)) and internals.is_flowers_own(grid)
    assert internals.RAY_CRASH.search(inspect.getsource(vce_api))
    assert internals.APP_FAILED == (
        ErrorCode.LOAD_CLIENT_APP_EXCEPTION,
        ErrorCode.CLIENT_APP_RAISED_EXCEPTION,
        ErrorCode.MOD_FAILED_PRECONDITION,
    )


@pytest.mark.slow
def test_what_is_declared_is_what_is_imported(imported):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    plain = {Requirement(text).name for text in project["dependencies"]}
    extras = {
        Requirement(text).name
        for name, listed in project["optional-dependencies"].items()
        if name != "dev"
        for text in listed
    }
    tops, homes = {module.partition(".")[0] for _, module in imported}, packages_distributions()
    used = {canonicalize_name(homes.get(top, [top])[0]) for top in tops - {"fedekd_app", *sys.stdlib_module_names}}
    assert plain <= used
    assert used - plain - extras <= {"huggingface-hub"}, "timm and transformers bring it"


def test_our_table_of_medmnist_is_the_official_one():
    theirs = find_spec("medmnist") or pytest.skip("medmnist is not installed")
    official = runpy.run_path(str(Path(theirs.origin).with_name("info.py")))["INFO"]
    assert all(ours.items() <= official[name].items() for name, ours in medmnist_info().items())


LEAN_APP = """
import sys
for name in "jinja2 matplotlib medmnist pandas PIL psutil ray scipy sklearn threadpoolctl torchvision".split():
    sys.modules[name] = None  # as if it were not installed

import torch
from flwr.app import ArrayRecord
from torch.utils.data import DataLoader, TensorDataset

from fedekd_app import FedeKD, respond
from fedekd_app.federation.direct import DirectGrid

def answer(message, context):
    torch.manual_seed(context.node_id)
    train, test = (DataLoader(TensorDataset(x, (x[:, 0] > 0).long()), 8) for x in torch.randn(2, 64, 2))
    return respond(message, context, private=torch.nn.Linear(2, 2), proxy=torch.nn.Linear(2, 2), train=train, test=test)

result = FedeKD().start(DirectGrid.simulating(answer, 2), ArrayRecord(torch.nn.Linear(2, 2).state_dict()), num_rounds=2)
print(*result.evaluate_metrics_clientapp[2])
"""


@pytest.mark.slow
def test_the_plug_in_needs_no_plotting_table_or_benchmark_library(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    assert {"score", "local-score"} <= set(python(LEAN_APP, cwd=tmp_path).split())


@pytest.mark.flower
@older_flower
def test_an_older_flower_runs_the_released_example_and_is_named_by_our_commands(tmp_path):
    app = shutil.copytree(ROOT / "examples/existing-app/after", tmp_path / "app")
    with (app / "pyproject.toml").open("a") as file:  # where such a Flower keeps its connections
        file.write('[tool.flwr.federations]\ndefault = "local"\nlocal.options.num-supernodes = 2\n')
        file.write("local.options.backend.client-resources.num-cpus = 1\n")
    log = bare_flwr_run(app)
    assert float(re.search(r"final accuracy: ([\d.]+)|$", log)[1] or 0) > 0.85 and "alone: " in log, log
    assert "serves only the plug-in" in fedekd("run", "--out", tmp_path / "out", check=False).stderr
