"""A plan in plain words, for the person who approves it. The coordinator wrote its names, so they are quoted."""

import json
from collections.abc import Iterable, Iterator

from fedekd_app.config.catalogue import METHODS
from fedekd_app.config.deployment import DeployedSite
from fedekd_app.config.groups import levels_of
from fedekd_app.config.loading import validate
from fedekd_app.config.plan import Plan
from fedekd_app.config.settings import Settings
from fedekd_app.methods.registry import method_for
from fedekd_app.methods.screening.ballot import IN_WORDS
from fedekd_app.methods.statistics.analyses import Analyses, why_withheld
from fedekd_app.site.governance.consent import imports_of, terms_of
from fedekd_app.storage.records import Tree

_TOLD = ("analyses", "method", "rounds", "folds", "task.", "model.", "sites", "privacy.", "data.name")


def describe(settings: Plan, site: DeployedSite) -> Iterator[tuple[str, str]]:
    privacy = settings.privacy
    yield "Sites", _quoted(settings.site_names) or "any that the coordinator admits"
    folds = f", in {settings.folds}-fold cross-validation" * (settings.folds > 1)
    yield "Method", f"{settings.method!r}, for {settings.rounds} round(s){folds}"
    if isinstance(settings, Settings):
        yield from _data_and_models(settings, site)
    else:
        yield (
            "Data and models",
            "whatever the app's own code reads and builds here, with any metrics of its own: read it",
        )
    yield "Imports", _quoted(imports_of(settings, site)) or "the plan imports nothing"
    yield "Each round sends", _update(settings)
    if settings.screens:
        yield "Screening sends", f"{IN_WORDS}. This site stays out if it differs grossly from the others' sum of them"
    if isinstance(settings, Settings):
        yield from _analyses(settings)
    seen = "only the sum over three sites or more" if privacy.secure_sum else "this site's update on its own"
    yield "Coordinator sees", seen
    if privacy.epsilon:
        yield "Also leaves", "this site's name, threads, kind of device and ε. No count, loss or score"
        whole = not privacy.secure_sum or site.policy.whole_noise
        trust = (
            "This site adds the whole noise" if whole else "That holds if the other sites add their share of the noise"
        )
        yield "Privacy", f"ε = {privacy.epsilon:g} and δ = {privacy.delta:g} for each patient, over the run. {trust}"
    else:
        counts = "sample and class counts" if site.share_class_counts else "sample counts"
        yield "Also leaves", f"this site's name, {counts}, mean losses, and validation and test scores"
        if settings.task.groups or site.groups or not isinstance(settings, Settings):
            yield "By group", _by_group(settings)
        yield "Privacy", "no formal guarantee: what leaves may reveal something of a patient"
    yield "Other settings", _others(settings) or "the defaults"


def _data_and_models(settings: Settings, site: DeployedSite) -> Iterator[tuple[str, str]]:
    task, model = settings.task, settings.model
    yield "Predicts", f"{task.target_name!r}, as {task.in_words}"
    source = f" of the public benchmark {settings.data.name!r}" if settings.data.name else ""
    held = task.without(site.lacks).columns
    inputs = f"images at {task.image[2]}×{task.image[1]} pixels" if task.image else f"the columns {_quoted(held)}"
    yield "From", inputs + source + f", and this site's own {_quoted(site.own_columns)}" * bool(site.own_columns)
    if site.lacks:
        yield "Without", f"{_quoted(site.lacks)}, which this site lacks"
    if home := [*(name for name in settings.at_home if name in held), *site.own_columns]:
        yield "In no sum", f"{_quoted(home)}, which only this site's own models use"
    yield "Models", f"{site.model or settings.private_model(site.name)!r} at this site, and the proxy {model.proxy!r}"
    yield "Encoder", f"{model.encoder!r}, which is frozen and never travels" if model.encoder else "none"


def _quoted(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))


def _update(settings: Plan) -> str:
    if settings.method not in METHODS:  # to ask it, we would have to import it
        return "whatever that method computes from the patients"
    return method_for(settings).payload().in_words


def _by_group(plan: Plan) -> str:
    harmed = "how many of this site's groups joining harmed, but not which"
    if not plan.task.groups:
        return harmed
    groups = "; ".join(f"{name!r}: {_quoted(levels_of(given))}" for name, given in plan.task.groups.items())
    how = "masked in the secure sum" if plan.privacy.secure_sum else "of this site alone, with small groups withheld"
    return f"{harmed}. For each of these, its test patients, score, Δ and Δ's spread, {how}. {groups}"


def _analyses(settings: Settings) -> Iterator[tuple[str, str]]:
    if settings.analyses and (settings.privacy.epsilon or settings.method in METHODS) and why_withheld(settings):
        yield "Analyses", f"withheld: {why_withheld(settings)}"
        return
    for name, analysis in Analyses.named_in(settings).by_name.items():
        for by_site, how in ((False, "sums"), (True, "shows of this site alone")):
            if words := [one.in_words for one in analysis.statistics() if one.by_site == by_site]:
                yield f"{name!r} {how}", "; ".join(dict.fromkeys(words))


def _others(settings: Plan) -> str:
    tree = settings.model_dump(mode="json")
    bare: Tree = {key: tree[key] for key in ("method", "task", "sites", "privacy", "plugin-version") if key in tree}
    if isinstance(settings, Settings):
        bare["model"] = {key: value for key, value in tree["model"].items() if key != "proxy"}
        bare["data"] = {key: tree["data"][key] for key in ("name", "sites")}
    usual = terms_of(validate(type(settings), bare))
    changed = {key: value for key, value in terms_of(settings).items() if usual.get(key) != value}
    return ", ".join(f"{json.dumps(k)[1:-1]} = {json.dumps(v)}" for k, v in changed.items() if not k.startswith(_TOLD))
