"""Users' methods that were written for release 0.1."""

import pytest
from support import run, scores, tiny

pytestmark = pytest.mark.usefixtures("no_pages")

CLASSES = {
    "local": "local.Local", "fedavg": "fedavg.FedAvg", "fedavg-ft": "fedavg_ft.FineTunedFedAvg",
    "fedprox": "fedprox.FedProx", "feddyn": "feddyn.FedDyn", "pooled": "pooled.Pooled", "fml": "fml.MutualLearning",
    "fedtype": "fedtype.FedType", "fedekd": "fedekd.FedeKD",
}  # fmt: skip
OWN = """
from fedekd_app.methods.averaging import Round, average, with_momentum
from fedekd_app.methods.base import Method, Turn
from fedekd_app.methods.fedprox import FedProx
from fedekd_app.training.loop import Spell, fit


class Sparse(FedProx):
    def penalty(self):
        return 1e-2 * sum((w - self.anchor[name]).abs().sum() for name, w in self.turn.private.model.named_parameters())


class Hermit(Method):
    shares = "nothing"

    def learn(self):
        for _ in range(3):
            self.turn.fit_labels(self.turn.private, self.turn.spell())

    def share(self):
        return {}


class Imitator(Method):
    def learn(self):
        turn = self.turn
        assert turn.first == (turn.round == 1) and turn.memory.get("seen", 0) == turn.round - 1
        turn.memory["seen"] = turn.train.targets.new_tensor(turn.round)
        turn.metrics |= {"train-loss": turn.fit_labels(turn.private, turn.spell())}

    def share(self):
        turn, proxy = self.turn, self.turn.received_proxy()
        loss = lambda batch: turn.task.distance(batch.taught, proxy(batch.inputs)).mean()
        spell = Spell(seed=0, index=0, count=1, epochs=proxy.recipe.epochs)
        turn.metrics["proxy-loss"] = fit([proxy], turn.train, loss, spell, teacher=turn.private.frozen())
        return proxy.model.state_dict()

    @classmethod
    def combine(cls, plan, round):
        assert isinstance(round, Round) and bool(round.memory) == round.last
        return with_momentum(round, average(round), 0.5)
"""


def outcome(folder, method, code=OWN, **changes):
    (folder / "old.py").write_text(code)
    settings = {"method": method, "model.code-dir": str(folder), "data.sites": 2, "data.samples": 120, "twin": False}
    out = folder / method.replace(":", "-")
    return run(out, tiny(settings | {"task.metric": "log-loss"} | changes), twins=out / "twins")


@pytest.mark.parametrize("method", CLASSES)
@pytest.mark.slow
def test_a_subclass_of_a_built_in_class_gives_the_built_in_result(method, tmp_path):
    module, name = CLASSES[method].split(".")
    code = f"from fedekd_app.methods.{module} import {name}\nclass Mine({name}):\n    pass"
    plus = {"prior": True, "blend": True, "server-momentum": 0.5}
    assert scores(outcome(tmp_path, "old:Mine", code, plus=plus)) == scores(outcome(tmp_path, method, plus=plus))


def test_its_hooks_are_called(tmp_path):
    assert scores(outcome(tmp_path, "old:Sparse")) != scores(outcome(tmp_path, "fedprox"))
    assert {"train_loss", "proxy_loss"} <= outcome(tmp_path, "old:Imitator", twin=True)["rounds"][1]["sites"][
        "site-0"
    ].keys()


def test_one_that_shares_nothing_is_not_its_own_twin(tmp_path):
    for site in outcome(tmp_path, "old:Hermit", twin=True)["sites"].values():
        assert site["delta"] == 0 and site["private_delta"] < 0
