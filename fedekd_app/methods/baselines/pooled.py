"""A reference, not a federation: the first site trains one model on every site's data, and all score it."""

from fedekd_app.errors import SettingsError
from fedekd_app.methods.averaging import Payloads
from fedekd_app.methods.interface import Candidates, Method, PayloadSpec, SiteRound, State
from fedekd_app.methods.method_config import MethodConfig
from fedekd_app.models.wrappers import Blend, Member
from fedekd_app.storage.tensorfile import Tensors
from fedekd_app.training.samples import Samples


class PooledMethod(Method[MethodConfig]):
    def payload(self) -> PayloadSpec:
        return PayloadSpec(up="model", down="model", pools_data=True)

    def client_update(self, state: State, broadcast: Tensors, site: SiteRound) -> tuple[State, Tensors]:
        state.private.model.load_state_dict(broadcast)
        if site.round == 1:
            self.train(state, site, 0)
        site.validate(Blend(self.predictor(state, site)))
        self.train(state, site, site.round)
        return state, state.private.model.state_dict()

    def aggregate(self, state: Tensors, payloads: Payloads) -> tuple[Tensors, Tensors]:
        return state, payloads.updates[0]

    def finalize(self, state: State, broadcast: Tensors, site: SiteRound) -> Candidates:
        state.private.model.load_state_dict(broadcast)
        site.validate(Blend(candidates := self.predictor(state, site)))
        return candidates

    def train(self, state: State, site: SiteRound, index: int) -> None:
        everyone, first = _everyone(site)
        if first:
            site.metrics["train-loss"] = site.fit_labels(state.private, site.local_epochs(index), everyone)

    def predictor(self, state: State, site: SiteRound) -> Candidates:
        """For classes, the pooled prior is swapped for the site's own."""
        if not site.task.has_classes:
            return {"private": Member(state.private.model)}
        outputs = state.private.frozen()(next(site.train.in_order())[0][:2]).shape[1]
        own, pooled = (site.task.prior(samples.targets, outputs) for samples in (site.train, _everyone(site)[0]))
        return {"private": Member(state.private.model, offset=own - pooled)}


def _everyone(site: SiteRound) -> tuple[Samples, bool]:
    if site.pooled is None:
        raise SettingsError("pooled reads every site's data, so it runs in simulation only")
    return site.pooled()
