"""A model that could not be opened again is refused before training, and never ends a run as complete."""

import pytest
from support import run, table_experiment

from fedekd_app import FedeKDError, predict
from fedekd_app.config.loading import cache_dir, load_settings
from fedekd_app.site.configured.configured_site import ConfiguredSite
from fedekd_app.site.configured.export_trial import try_export

pytestmark = pytest.mark.usefixtures("no_pages")

CODE = """
import itertools, random
from torch import nn
from fedekd_app.methods.local import LocalMethod
from fedekd_app.models.wrappers import Member

DRAWN, CALLS = random.SystemRandom().uniform, itertools.count(3)
AT_IMPORT = DRAWN(0, 1e6)

class Net(nn.Linear):
    def __init__(self, shape, outputs, shift=0.0):
        super().__init__(shape[0], outputs)
        self.shift = shift
        nn.init.zeros_(self.weight)
    def forward(self, x):
        return super().forward(x + self.shift)

class Drifting(Net):
    def forward(self, x):
        self.shift += 1000 * self.training
        return super().forward(x)

def loose(shape, outputs):
    return Net(shape, outputs, DRAWN(0, 1e6))
def imported(shape, outputs):
    return Net(shape, outputs, AT_IMPORT)
def growing(shape, outputs):
    width = next(CALLS)
    return nn.Sequential(nn.Linear(shape[0], width), nn.Linear(width, outputs))

class Plain(LocalMethod):
    pass
class Wrapped(LocalMethod):
    def finalize(self, state, broadcast, site):
        return {"private": Member(nn.Sequential(state.private.model, nn.Tanh()))}
class Renamed(LocalMethod):
    def finalize(self, state, broadcast, site):
        return {"student": Member(state.private.model)}
"""


def settings_with(folder, changes):
    (folder / "tried.py").write_text(CODE)
    head = "\n".join(f'{key} = "{value}"' for key, value in ({"method": "local"} | changes).items())
    return load_settings(table_experiment(folder, ("north",), f"{head}\nrounds = 1\ntrain.epochs = 1"))


def tried(folder, changes, **options):
    settings = settings_with(folder, changes)
    site = ConfiguredSite("north", "trial", settings, settings.sites["north"], folder, cache_dir(), **options)
    site.read()
    try_export(site)


@pytest.mark.parametrize(
    "changes, cause",
    [
        ({"model.private": "tried:loose"}, "random values outside its parameters"),
        ({"model.private": "tried:imported"}, "random values outside its parameters"),
        ({"model.private": "tried:growing"}, "no longer fits the weights"),
        ({"method": "fedekd", "model.proxy": "tried:loose"}, "random values outside its parameters"),
        ({"method": "tried:Wrapped"}, "ends with models other than"),
        ({"method": "tried:Renamed"}, "one is called 'student'"),
    ],
)
def test_what_could_not_be_opened_again_is_refused(changes, cause, tmp_path):
    with pytest.raises(FedeKDError, match="cannot be exported") as refusal:
        tried(tmp_path, changes)
    assert cause in str(refusal.value)
    tried(tmp_path, changes, twins=tmp_path)


def test_sound_code_of_ones_own_passes(tmp_path):
    run(tmp_path / "out", settings_with(tmp_path, {"method": "tried:Plain", "model.private": "tried:Net"}))
    assert len(predict(tmp_path / "out/sites/north/model", tmp_path / "north.csv", code_dir=tmp_path).ids) == 60


@pytest.mark.parametrize("name, trained", [("loose", False), ("Drifting", True)])
def test_a_run_does_not_complete_with_such_a_model(name, trained, tmp_path):
    with pytest.raises(FedeKDError):
        run(tmp_path / "out", settings_with(tmp_path, {"model.private": f"tried:{name}"}))
    home = tmp_path / "out/sites/north"
    assert "does not give the outputs of the one that was scored" in (home / "site.log").read_text()
    assert bool(list(home.glob("state/round-*"))) == trained and not (home / "verdict.json").exists()
