"""From a message and a node's own config to a site's answer."""

import hashlib
import json
import logging
from collections.abc import Mapping
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from flwr.app import MessageType

from fedekd_app.config.loading import load_site, received, settings_at, validate
from fedekd_app.config.policy import broken
from fedekd_app.config.settings import Settings
from fedekd_app.config.site import Site
from fedekd_app.errors import OutsiderError, SettingsError
from fedekd_app.evaluation.suppression import FEWEST_SHOWN, is_small
from fedekd_app.federation.allowlist import CONFIG
from fedekd_app.federation.client.bundle import foreign_code
from fedekd_app.federation.client.egress import Outbox, Reply
from fedekd_app.federation.client.replies import Protected, update
from fedekd_app.federation.simulated import is_simulated
from fedekd_app.federation.wire import CENSUS, Request
from fedekd_app.methods.registry import protects_updates
from fedekd_app.privacy.peers import Keyring
from fedekd_app.site.configured.configured_site import ConfiguredSite
from fedekd_app.site.governance.consent import Consent, hash_of, terms_of
from fedekd_app.site.outcome import Outcome
from fedekd_app.site.shared_model import first_broadcast
from fedekd_app.site.store import locked

_SITES_OWN_FOLDERS = ("cache", "flwr", "plans")


def serve(outbox: Outbox, node: Mapping[str, Any], file: str | None, bundle: bytes | None = None) -> Reply:
    """`file` is a deployed site's site.toml, and `bundle` the app that was submitted, where that is not what runs."""
    message = outbox.request
    if not file and not is_simulated(node):
        raise SettingsError("this node has no site.toml: start it with `fedekd site`, or set FEDEKD_SITE")
    consent = _consent(outbox, Path(file), bundle) if file else None
    if CENSUS in message.content.config_records.get(CONFIG, {}):
        return Reply({"num-nodes": int(node.get("num-partitions", 0))})
    request = Request.of(message)
    site = _deployed(outbox, request, consent) if consent else _simulated(outbox, request, int(node["partition-id"]))
    settings = site.settings
    torch.set_num_threads(settings.runtime.threads)
    with outbox.logging(), locked(site.home / "state"):
        protected = None
        if protects_updates(settings):
            simulated = partial(Keyring.simulated, site.name, settings.site_names)
            keyring = partial(Keyring.provisioned, Path(file).parent) if file else simulated
            protected = Protected(site.releases(outbox.about["plan"]), keyring, consent)
        if message.metadata.message_type == MessageType.QUERY:
            if consent:
                consent.ledger.verified()
            if protected:
                protected.check(settings)
            site.join(accepted := request.accepted_from(site.name), request.weights(message), request.encoder)
            if protected and not accepted:
                protected.releases.begin(first_broadcast(settings, site.width, pretrained=False))
            return _introduction(site)
        site.check_patients()
        if protected and request.cohort:
            return protected.masked(request)
        participant = site.participant(lambda outcome: _publish(site, outcome))
        return protected.update(participant, message) if protected else update(participant, message)


@lru_cache(maxsize=8)
def _settings(plan: str) -> Settings:
    return validate(Settings, json.loads(plan))


def _simulated(outbox: Outbox, request: Request, partition: int) -> ConfiguredSite:
    settings, places = _settings(request.plan), json.loads(request.simulation)
    if partition >= len(settings.site_names):
        raise OutsiderError
    name = outbox.name = settings.site_names[partition]
    home = outbox.home = Path(places["sites"]) / name
    _note_plan(outbox, request, settings)
    # A benchmark is public, so its class counts are no secret.
    own = settings.sites.get(name, Site(share_class_counts=True))
    twins = Path(places["twins"]) if places.get("twins") else None
    return ConfiguredSite(
        name,
        request.experiment,
        settings,
        own,
        home,
        Path(places["cache"]),
        twins=twins,
        precision=request.precision_at(name),
    )


def _consent(outbox: Outbox, file: Path, bundle: bytes | None) -> Consent:
    """site.toml is read for every message, so a changed rule holds from the next one."""
    consent = Consent(load_site(file), file.absolute().parent if file.name == "site.toml" else file.absolute())
    outbox.name, outbox.ledger = consent.site.name, consent.ledger
    if bundle is not None and (other := foreign_code(bundle)):
        outbox.about["submitted_code"] = {"sha256": hashlib.sha256(bundle).hexdigest(), "differs_in": other}
        raise broken("submitted-code", f"the submitted app is not the installed release, going by {other!r}")
    return consent


def _deployed(outbox: Outbox, request: Request, consent: Consent) -> ConfiguredSite:
    if request.experiment.lower() in _SITES_OWN_FOLDERS:
        raise SettingsError(f"an experiment cannot be called {request.experiment}")
    own, proposed = consent.site, received(json.loads(request.plan))
    home = outbox.home = own.state / request.experiment
    _note_plan(outbox, request, proposed)
    settings = settings_at(own, proposed)
    outbox.about["approved_by"] = consent.given(proposed)
    outbox.withholds = bool(settings.privacy.epsilon)
    cache, precision = own.state / "cache", request.precision_at(own.name)
    return ConfiguredSite(
        own.name, request.experiment, settings, own, home, cache, True, precision=precision, policy=consent.policy
    )


def _note_plan(outbox: Outbox, request: Request, settings: Settings) -> None:
    outbox.about |= {"experiment": request.experiment, "plan": hash_of(settings)}
    outbox.terms = terms_of(settings)


def _introduction(site: ConfiguredSite) -> Reply:
    task, splits = site.settings.task, site.data.splits
    sizes = {
        "num-examples": len(splits["train"]),
        "num-validation": len(site.folds[0].splits["validation"]),
        "num-moved": site.data.moved,
    }
    counts = (site.own.share_class_counts and task.counts(splits["train"].targets)) or None
    if counts and site.own.data and not site.settings.data.name and any(map(is_small, counts)):
        logging.getLogger("fedekd.site").warning("a class has under %d samples, so no class count leaves", FEWEST_SHOWN)
        counts = None
    return Reply(
        {**sizes, "threads": site.settings.runtime.threads},
        words={"precision": site.engine.precision, "device": site.engine.device.type},
        class_counts=counts,
        encoder=site.data.encoder,
    )


def _publish(site: ConfiguredSite, outcome: Outcome) -> None:
    """A study's cells, which share twins, keep their scores only."""
    if site.settings.privacy.epsilon:
        outcome.metrics["epsilon"] = site.releases().epsilon() if protects_updates(site.settings) else 0.0
    if site.twins is None:
        from fedekd_app.federation.publication import publish_configured

        publish_configured(site, outcome)
