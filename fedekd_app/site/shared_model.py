"""The model whose weights travel, as the settings give it."""

from torch.nn.modules.batchnorm import _BatchNorm

from fedekd_app.config.settings import Settings
from fedekd_app.errors import SettingsError
from fedekd_app.methods.registry import method_for, protects_updates
from fedekd_app.models.build import Architecture
from fedekd_app.seeds import derive
from fedekd_app.site.fold_packs import pack
from fedekd_app.storage.tensorfile import Tensors


def shared_architecture(settings: Settings, features: int = 0) -> tuple[Architecture, int] | None:
    """The model whose weights travel, and the seed of its initial weights. Refuses what the payload rules out."""
    payload = method_for(settings).payload()
    protects_updates(settings)
    if payload.pools_data and settings.federation.fraction < 1:
        raise SettingsError(f"federation.fraction: {settings.method} trains on every site's data in every round")
    if payload.down == "model":
        private = sorted({settings.private_model(name) for name in settings.site_names})
        if len(private) > 1:
            raise SettingsError(f"method: {settings.method} needs one architecture at every site, not {private}")
        return Architecture(private[0], settings.code_dir, features), derive(settings.seed, "private")
    proxy = (
        Architecture(settings.model.proxy, settings.code_dir, features, is_proxy=True),
        derive(settings.seed, "proxy"),
    )
    return proxy if payload.down == "proxy" else None


def first_broadcast(settings: Settings, features: int, *, pretrained: bool) -> Tensors:
    """Every fold starts from the same."""
    weights = {}
    if shared := shared_architecture(settings, features):
        weights = dict(shared[0].build(settings.task, shared[1], pretrained=pretrained).state_dict())
    return pack([method_for(settings).first_broadcast(weights)] * (settings.cross_validation + 1))


def check_shared(settings: Settings, architecture: Architecture) -> None:
    model = architecture.build(settings.task)
    mixing = [name for name, layer in model.named_modules() if isinstance(layer, _BatchNorm)]
    if mixing and settings.privacy.epsilon and protects_updates(settings):
        raise SettingsError(
            f"model.proxy: {architecture.name!r} has BatchNorm ({mixing[0]}), which mixes patients, "
            "so privacy.epsilon could not bound one's effect. Use GroupNorm, or model.encoder"
        )
