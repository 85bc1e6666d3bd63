"""Which site a node is, where settings supply its data and models: a simulated one, or that of a site.toml."""

import hashlib
import logging
from collections.abc import Mapping
from pathlib import Path

import torch

from fedekd_app.config.loading import received, settings_at, validate
from fedekd_app.config.policy import broken
from fedekd_app.config.settings import Settings
from fedekd_app.config.site import Site
from fedekd_app.errors import OutsiderError, SettingsError
from fedekd_app.evaluation.suppression import FEWEST_SHOWN, is_small
from fedekd_app.federation.allowlist import CONFIG, Scalar
from fedekd_app.federation.client.bundle import foreign_code
from fedekd_app.federation.client.dispatcher import dispatch
from fedekd_app.federation.client.egress import Outbox, Reply
from fedekd_app.federation.simulated import is_simulated
from fedekd_app.federation.wire import CENSUS, Request
from fedekd_app.privacy.release import Releases
from fedekd_app.site.configured.configured_site import ConfiguredSite
from fedekd_app.site.governance.consent import Consent, hash_of
from fedekd_app.site.outcome import Outcome
from fedekd_app.site.shared_model import first_broadcast
from fedekd_app.storage.tensorfile import Tensors


def serve(outbox: Outbox, node: Mapping[str, Scalar], file: Path | None, bundle: bytes | None = None) -> Reply:
    """`file` is a deployed site's site.toml, and `bundle` the app that was submitted, where that is not what runs."""
    if not file and not is_simulated(node):
        raise SettingsError("this node has no site.toml: start it with `fedekd site`, or set FEDEKD_SITE")
    consent = _consent(outbox, file, bundle) if file else None
    if CENSUS in outbox.request.content.config_records.get(CONFIG, {}):
        return Reply({"num-nodes": int(node.get("num-partitions", 0))})
    request = Request.of(outbox.request)
    if file and consent:
        return _deployed(outbox, request, consent, file.parent)
    return _simulated(outbox, request, int(node["partition-id"]))


def _consent(outbox: Outbox, file: Path, bundle: bytes | None) -> Consent:
    consent = Consent.of(file)
    outbox.name, outbox.ledger = consent.site.name, consent.ledger
    if bundle is not None and (other := foreign_code(bundle)):
        outbox.about["submitted_code"] = {"sha256": hashlib.sha256(bundle).hexdigest(), "differs_in": other}
        raise broken("submitted-code", f"the submitted app is not the installed release, going by {other!r}")
    return consent


def _simulated(outbox: Outbox, request: Request, partition: int) -> Reply:
    settings, places = validate(Settings, request.plan), request.simulation
    if not places:
        raise SettingsError("this node is simulated, and the message is for a deployed site")
    if partition >= len(settings.site_names):
        raise OutsiderError
    name = outbox.name = settings.site_names[partition]
    # A benchmark is public, so its class counts are no secret.
    own, home = settings.sites.get(name, Site(share_class_counts=True)), places.sites / name
    if places.run:
        from fedekd_app.reporting.folder import RunFolder

        own = validate(Site, RunFolder(places.run).settings()["sites"][name])
    site = ConfiguredSite(
        name,
        request.experiment,
        settings,
        own,
        home,
        places.cache,
        twins=places.twins,
        precision=request.precisions.get(name),
    )
    return dispatch(outbox, request, settings, home, lambda: _Host(site, settings))


def _deployed(outbox: Outbox, request: Request, consent: Consent, keys: Path) -> Reply:
    own, proposed = consent.site, received(request.plan)
    home, cache, precision = own.state / request.experiment, own.state / "cache", request.precisions.get(own.name)

    def host() -> _Host:
        given = (own.name, request.experiment, settings_at(own, proposed), own, home, cache)
        return _Host(ConfiguredSite(*given, deployed=True, precision=precision, policy=consent.policy), proposed)

    return dispatch(outbox, request, proposed, home, host, consent=consent, keys=keys)


class _Host:
    def __init__(self, site: ConfiguredSite, proposed: Settings) -> None:
        self.site, self.plan, self._proposed = site, site.settings, proposed
        self.check_patients, self.participant = site.check_patients, site.participant
        torch.set_num_threads(self.plan.runtime.threads)

    def first_broadcast(self) -> Tensors:
        return first_broadcast(self.plan, self.site.width, pretrained=False)

    def join(self, accepted: int, initial: Tensors, encoder: str) -> Reply:
        self.site.join(accepted, initial, encoder)
        return _introduction(self.site)

    def releases(self) -> Releases:
        return self.site.releases(hash_of(self._proposed))

    def publish(self, outcome: Outcome) -> None:
        """A study's cells, which share twins, keep their scores only."""
        if self.site.twins is None:
            from fedekd_app.federation.publication import publish_configured

            publish_configured(self.site, outcome)


def _introduction(site: ConfiguredSite) -> Reply:
    task, splits = site.settings.task, site.data.splits
    sizes = {
        "num-examples": len(splits["train"]),
        "num-validation": len(site.folds[0].splits["validation"]),
        "num-moved": site.data.moved,
    }
    if site.deployed and site.settings.screens and site.settings.privacy.secure_sum:
        # Beside a total over the sites that take part, they would show who does not. They follow if all do.
        del sizes["num-examples"], sizes["num-validation"]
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
