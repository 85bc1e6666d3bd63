"""Local: a site trains its private model on its own labels, and sends nothing. The twin is this method."""

from fedekd_app.methods.interface import Candidates, Method, PayloadSpec, SiteRound, State
from fedekd_app.methods.method_config import MethodConfig
from fedekd_app.models.wrappers import Member
from fedekd_app.storage.tensorfile import Tensors


class LocalMethod(Method[MethodConfig]):
    def payload(self) -> PayloadSpec:
        return PayloadSpec(up="nothing", down="nothing")

    def client_update(self, state: State, broadcast: Tensors, site: SiteRound) -> tuple[State, Tensors]:
        if state.trains_in(site.round):
            site.metrics["train-loss"] = site.fit_labels(state.private, site.local_epochs())
        site.validate(state.private.model)
        return state, {}

    def finalize(self, state: State, broadcast: Tensors, site: SiteRound) -> Candidates:
        self.client_update(state, broadcast, site)
        return {"private": Member(state.private.model)}
