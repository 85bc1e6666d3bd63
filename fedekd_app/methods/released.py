"""Release 0.1's method classes, for users' subclasses of them. Each hook calls a step of today's method."""

from functools import cached_property

from torch import Tensor, nn

from fedekd_app.methods import averaging, fedavg, fedavg_ft, feddyn, fedekd, fedprox, fedtype, fml, local, pooled
from fedekd_app.methods.adapter import ReleasedMethod, Round, Turn
from fedekd_app.methods.interface import Candidates
from fedekd_app.models.wrappers import Member
from fedekd_app.tensorfile import Tensors
from fedekd_app.training import loop, samples


class Local(ReleasedMethod):
    shares, successor = "nothing", local.LocalMethod

    def learn(self) -> None:
        self.turn.fit_labels(self.turn.private, self.turn.spell())

    def share(self) -> Tensors:
        return {}


class FedAvg(ReleasedMethod):
    shares, keeps_private = "model", False

    def learn(self) -> None:
        self.turn.private.model.load_state_dict(self.turn.received)
        if self.turn.round == 1:
            self.train(0)

    def share(self) -> Tensors:
        self.train(self.turn.round)
        return self.turn.private.model.state_dict()

    def penalty(self) -> Tensor | float:
        return 0.0

    def train(self, spell: int) -> None:
        self.steps(self.plan).train(self.turn.state, self.turn.site_round, spell, self.penalty)


class FineTunedFedAvg(FedAvg):
    successor = fedavg_ft.FineTunedFedAvgMethod


class FedProx(FedAvg):
    @cached_property
    def anchor(self) -> Tensors:
        return fedprox.laid_out_like(self.turn.private.model, self.turn.received)

    def penalty(self) -> Tensor:
        return self.plan.baseline.mu / 2 * fedprox.squared_distance(self.turn.private.model, self.anchor)


class FedDyn(FedAvg):
    successor = feddyn.FedDynMethod

    @cached_property
    def anchor(self) -> Tensors:
        return feddyn.anchor(self.turn.state, self.turn.received)

    def penalty(self) -> Tensor:
        alpha = self.steps(self.plan).strength(self.turn.site_round)
        return fedprox.squared_distance(self.turn.private.model, self.anchor) * float(alpha / 2)

    def share(self) -> Tensors:
        trained = super().share()
        self.turn.memory |= feddyn.drift(self.turn.state, self.turn.received)
        return trained


class Pooled(FedAvg):
    keeps_private, successor = True, pooled.PooledMethod

    def train(self, spell: int) -> None:
        self.steps(self.plan).train(self.turn.state, self.turn.site_round, spell)

    def predictor(self) -> Candidates:
        return dict(self.steps(self.plan).predictor(self.turn.state, self.turn.site_round))


class MutualLearning(ReleasedMethod):
    successor = fml.FMLMethod

    def __init__(self, turn: Turn) -> None:
        super().__init__(turn)
        self.proxy = turn.received_proxy()

    def learn(self) -> None:
        self.turn.memory = self.steps(self.plan).train(self.turn.state, self.proxy, self.turn.site_round).tensors

    def share(self) -> Tensors:
        return self.proxy.model.state_dict()


class FedType(MutualLearning):
    successor = fedtype.FedTypeMethod  # type: ignore[assignment]


class FedeKD(ReleasedMethod):
    successor = fedekd.FedeKDMethod

    def __init__(self, turn: Turn) -> None:
        super().__init__(turn)
        self.proxy = self.steps(self.plan).proxy(turn.state, turn.received, turn.site_round)
        self.prior = fedekd.prior(turn.state, turn.site_round)

    def learn(self) -> None:
        self.steps(self.plan).backward(self.turn.state, self.proxy, self.turn.site_round)

    def share(self) -> Tensors:
        state, payload = self.steps(self.plan).forward(self.turn.state, self.proxy, self.turn.site_round)
        self.turn.memory = state.tensors
        return payload or self.turn.received

    def finish(self, twin: nn.Module | None) -> Candidates:
        return self.predictor() | {"proxy": Member(self.proxy.model, 0.0, self.prior)}


def with_momentum(round: Round, mean: Tensors, momentum: float) -> Tensors:
    velocity, weights = averaging.momentum_step(round.memory, round, mean, momentum)
    round.memory.update(velocity)
    return weights


def restore_names() -> None:
    """Put that release's names back where its users import them from."""
    homes: list[tuple[object, dict[str, object]]] = [
        (averaging, {"Round": Round, "with_momentum": with_momentum}),
        (local, {"Local": Local}),
        (fedavg, {"FedAvg": FedAvg}),
        (fedavg_ft, {"FineTunedFedAvg": FineTunedFedAvg}),
        (fedprox, {"FedProx": FedProx}),
        (feddyn, {"FedDyn": FedDyn}),
        (pooled, {"Pooled": Pooled}),
        (fml, {"MutualLearning": MutualLearning}),
        (fedtype, {"FedType": FedType}),
        (fedekd, {"FedeKD": FedeKD}),
        (loop, {"Spell": loop.LocalEpochs}),
        (loop.Learner, {"recipe": property(lambda learner: learner.training)}),
        (samples.Batch, {"taught": property(lambda batch: batch.teacher_outputs)}),
    ]
    for home, names in homes:
        for name, value in names.items():
            setattr(home, name, value)
