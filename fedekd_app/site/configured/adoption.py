"""A site that comes after the end: it runs both its arms by itself, and the published proxy is every broadcast."""

from collections.abc import Callable

from fedekd_app.config.defaults import merge
from fedekd_app.config.loading import validate
from fedekd_app.config.settings import Settings
from fedekd_app.config.site import Site
from fedekd_app.errors import SettingsError
from fedekd_app.inference.published_proxy import is_agreed_linear
from fedekd_app.methods.consensus import ConsensusMethod
from fedekd_app.methods.registry import method_for
from fedekd_app.site.configured.configured_site import ConfiguredSite
from fedekd_app.site.fold_packs import pack, unpack
from fedekd_app.site.outcome import Outcome
from fedekd_app.site.shared_model import first_broadcast
from fedekd_app.storage.tensorfile import Tensors


def settings_to_adopt(stored: dict[str, object], proxy: Tensors, name: str, site: Site) -> Settings:
    """The finished run's, for this one site. Nothing leaves it, so there is nothing to protect."""
    before = validate(Settings, stored)
    if name in {*before.site_names, *(before.earlier.sites if before.earlier else ())}:
        raise SettingsError(f"{name} took part in that run, so the proxy has seen its patients: use `run --from`")
    kept = {key: value for key, value in before.as_published().items() if key not in ("sites", "earlier")}
    own: dict[str, object] = {
        "sites": {name: site.model_dump()},
        "plus": {"consensus": is_agreed_linear(proxy), "solver": "newton" if "knots" in proxy else "admm"},
        "model": {"private": before.model.private[0], "code-dir": site.code_dir, "encoder-weights": None},
    }
    if not is_agreed_linear(proxy):  # a network's pupil can be misled, and this one has not seen the site
        own |= {"personalize": {"fall-back": True}, "twin": True}
    elif not before.plus.consensus:
        own |= {"method": "fedekd-plus", "plus": {"consensus": True, "blend": True}}
    return validate(Settings, merge(kept, own))


def adopt(site: ConfiguredSite, proxy: Tensors, publish: Callable[[Outcome], None]) -> None:
    settings = site.settings
    encoder = site.encoder and site.encoder.card
    initial = first_broadcast(settings, encoder.width if encoder else 0, pretrained=True)
    initial = unpack(initial, settings.cross_validation)[-1]
    method = method_for(settings)
    broadcast = method.as_broadcast(proxy) if isinstance(method, ConsensusMethod) else proxy
    if {key: value.shape for key, value in broadcast.items()} != {key: value.shape for key, value in initial.items()}:
        raise SettingsError("proxy.safetensors does not fit the task and the proxy in its run's settings")
    site.join(0, initial, encoder.fingerprint if encoder else "")
    participant, everyone = site.participant(publish), pack([broadcast] * (settings.cross_validation + 1))
    for round in range(1, settings.rounds + 2):
        participant.update(round, round - 1, everyone, participant.setup.size)
