"""Before any training: whether the model that a site will end with can be exported, and opened again."""

import logging
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from fedekd_app.config.catalogue import METHODS
from fedekd_app.errors import ModelError
from fedekd_app.inference.export import Origin, export, reopen, seed_of
from fedekd_app.methods.registry import method_for
from fedekd_app.models.build import Architecture, recipe_of, seeded
from fedekd_app.models.wrappers import Blend, Member
from fedekd_app.personalize.pupil import try_estimator
from fedekd_app.references import holds, resolve
from fedekd_app.site.fold import Fold
from fedekd_app.site.fold_packs import unpack
from fedekd_app.site.shared_model import first_broadcast

if TYPE_CHECKING:
    from fedekd_app.site.configured.configured_site import ConfiguredSite

log = logging.getLogger("fedekd.site")


def try_export(site: "ConfiguredSite") -> None:
    """Only users' own code is tried. A study exports nothing, so it may use what cannot be exported."""
    recipe = recipe_of(site.private.build(site.task)) if site.private.own else None
    if recipe and recipe.estimator is not None:
        try_estimator(recipe.estimator, site.task, site.width)
    if encoder := site.own_encoder:  # fetched and tried now, since the last exchange would be late to find a fault
        log.info("its own encoder %s has the hash %s", encoder.card.name, encoder.card.fingerprint)
    if site.twins:
        return
    method = site.settings.method
    own = {"private": site.private} | (
        {"proxy": site.proxy} if method_for(site.settings).payload().down == "proxy" else {}
    )
    for role, architecture in own.items():
        if architecture.own and not (recipe and role == "private"):
            _try(
                site, {role: _stand_in(site, role, architecture)}, f"the model {architecture.name!r} cannot be exported"
            )
    if method not in METHODS and (members := _rehearsed(site)):
        _try(
            site,
            members,
            f"method: {method} ends with models other than the site's private model and the proxy, so they cannot be "
            "exported. `fedekd study` exports nothing, and can score it",
        )


def _try(site: "ConfiguredSite", members: dict[str, Member], refusal: str) -> None:
    origin = Origin({"private": site.private, "proxy": site.proxy, "linear": site.linear}, encoder=site.encoder)
    with tempfile.TemporaryDirectory() as scratch:
        try:
            export(Path(scratch), site.name, site.alone, Blend(members), origin)
            with _imported_anew(origin.architectures.values()):
                reopen(Path(scratch), origin)
        except ModelError as error:
            raise ModelError(f"{refusal}: {str(error).replace(scratch, 'a trial export')}") from None


def _stand_in(site: "ConfiguredSite", role: str, architecture: Architecture) -> Member:
    """As training might leave it: a layer that starts at zero would hide all that comes before it."""
    model = architecture.build(site.task, seed_of(role, site.settings))
    with seeded(0), torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point() and not parameter.any():
                parameter.normal_(std=0.1)
    return Member(model)


@contextmanager
def _imported_anew(architectures: Iterable[Architecture]) -> Iterator[None]:
    """As `predict` will, in a process of its own: what a module draws as it is imported is then drawn again."""
    own = {
        one.name.partition(":")[0]: one
        for one in architectures
        if one.own and one.folder and holds(one.folder, one.name)
    }
    before = {name: sys.modules.pop(name) for name in own if name in sys.modules}
    try:
        for name, module in before.items():
            try:
                resolve(own[name].name, own[name].folder)
            except Exception as error:  # such as a library's refusal to register one name twice
                log.warning("%s cannot be imported twice, so it was not tried as a new process would: %s", name, error)
                sys.modules[name] = module
        yield
    finally:
        sys.modules.update(before)


def _rehearsed(site: "ConfiguredSite") -> dict[str, Member]:
    """The predictor after one short round in a federation of one. Nothing of it is kept or sent."""
    settings, setup = site.settings, site.participant(lambda _: None).setup
    short = {"rounds": 1, "patience": None, "twin": True, "train": settings.train.model_copy(update={"epochs": 1})}
    plan, data = site.alone.model_copy(update=short), setup.folds[0]
    data = replace(data, pooled_vectors=lambda: {site.name: setup.folds[0].vectors()})
    fold = Fold(site.name, plan, method_for(plan), setup, data, setup.new_private(False), setup.size)
    fold.arms = {"alone": fold.arms.get("alone") or fold.arms["twin"]}
    initial = unpack(first_broadcast(plan, site.width, pretrained=False), plan.cross_validation)[0]
    try:
        fold.begin(initial)
        fold.step(plan.rounds + 1, initial)
        return fold.predictors({}, {})["joined"].members
    except Exception as error:  # it may need other sites. If it is broken, the run itself says so
        log.warning("%s does not run at one site, so its export is tried only at the end: %s", settings.method, error)
        return {}
