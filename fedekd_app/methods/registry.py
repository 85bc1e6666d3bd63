"""From a plan to its method, and to the settings that the method cannot honour."""

from functools import cache
from typing import Any

from pydantic import create_model

from fedekd_app.config.catalogue import METHODS
from fedekd_app.config.identity import flatten
from fedekd_app.config.loading import validate
from fedekd_app.config.plan import Plan
from fedekd_app.config.retired import RETIRED
from fedekd_app.config.sections import Section
from fedekd_app.config.settings import WITHOUT_A_SECURE_SUM, Settings
from fedekd_app.errors import SettingsError
from fedekd_app.methods.interface import Method
from fedekd_app.references import resolve

# Every other setting means the same under every method.
_UP_TO_THE_METHOD = (
    "proxy.", "gate.", "plus.", "baseline.", "options.", "model.proxy", "federation.aggregation", "federation.trim",
)  # fmt: skip


def method_for(plan: Plan) -> Method[Any]:
    found = resolve(METHODS.get(plan.method, plan.method), plan.code_dir)
    if isinstance(found, type) and issubclass(found, Method):
        return found.of(plan)
    raise SettingsError(f"method: {plan.method!r} is not a subclass of fedekd_app.methods.interface.Method")


def baseline_keys(method: str) -> dict[str, str]:
    """The keys of [baseline] that a built-in method declares, each with its field's name."""
    sources = resolve(METHODS[method]).Config.sources().items()
    return {key.removeprefix("baseline."): name for name, key in sources if key.startswith("baseline.")}


@cache
def _baseline_table() -> type[Section]:
    fields: dict[str, Any] = {}
    for method, reference in METHODS.items():
        for key, name in baseline_keys(method).items():
            field = resolve(reference).Config.model_fields[name]
            fields[key.replace("-", "_")] = field.rebuild_annotation(), field.default
    return create_model("Baseline", __base__=Section, **fields)


def baseline_settings(method: str, given: dict[str, Any]) -> dict[str, Any]:
    """Checked. It keeps the method's own keys, and any other that was changed. A user's method may read them all."""
    try:
        table = validate(_baseline_table(), given)
    except SettingsError as error:
        raise ValueError(f"baseline.{error}") from None
    values, changed = table.model_dump(), table.model_dump(exclude_defaults=True)
    return {key: values[key] for key in (baseline_keys(method) if method in METHODS else values)} | changed


def protects_updates(plan: Plan) -> bool:
    """Whether updates leave masked or noised. Refuses a method that cannot be protected as asked."""
    privacy = plan.privacy
    if not (privacy.secure_sum or privacy.epsilon):
        return False
    payload = method_for(plan).payload()
    if payload.pools_data:
        raise SettingsError(f"method: {plan.method} pools the sites' data, which [privacy] cannot protect")
    if payload.up == "nothing":
        return False
    if privacy.epsilon and not payload.bounded:
        raise SettingsError(
            f"method: under {plan.method} nothing bounds one patient's effect, as privacy.epsilon needs: "
            "use fedekd or fedekd-plus"
        )
    if privacy.secure_sum and not payload.mean:
        raise SettingsError(
            f"method: {plan.method} does not declare that a mean is all it needs, as privacy.secure-sum does"
            + WITHOUT_A_SECURE_SUM
        )
    return True


def as_rehearsed(settings: Settings) -> Settings:
    """Simulated sites with files of their own use the secure sum that they would across machines, where it can work."""
    settings = settings.with_usual_analyses(by_site=True)
    if settings.privacy.secure_sum is not None:
        return settings
    payload = method_for(settings).payload()
    summable = bool(payload.mean) and payload.up != "nothing" and not payload.pools_data
    return settings.with_secure_sum(summable and not (settings.partitioned or settings.obstacle_to_a_secure_sum()))


def ignored_settings(plan: Plan) -> str | None:
    """A sentence naming each setting that was changed from its default to no effect."""
    method = method_for(plan)
    tree = plan.model_dump(mode="json")
    own = {key: value for key, value in flatten(tree) if key.startswith(_UP_TO_THE_METHOD)}
    rest = {name: table for name, table in tree.items() if not f"{name}.".startswith(_UP_TO_THE_METHOD)}
    for name in rest.keys() & {"model", "federation"}:
        rest[name] = {key: value for key, value in rest[name].items() if f"{name}.{key}" not in own}
    defaults = dict(flatten(type(plan).model_validate(rest).model_dump(mode="json")))
    builds_proxy = method.payload().down == "proxy"
    # A stored run has these as its release left them.
    changed = (key for key, value in own.items() if key not in RETIRED and (key, value) != ("plus.drift", 0))
    ignored = [
        key
        for key in changed
        if own[key] != defaults.get(key) and not (builds_proxy if key == "model.proxy" else method.Config.honours(key))
    ]
    return (
        f"{plan.method} has no use for {', '.join(ignored)}, and ignores {'them' if ignored[1:] else 'it'}"
        if ignored
        else None
    )
