"""From a message and a node's own config to a site's answer."""

import json
import logging
import sys
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from flwr.app import Message, MessageType

from fedekd_app.config.loading import load_site, settings_at, validate
from fedekd_app.config.settings import Settings
from fedekd_app.config.site import Site
from fedekd_app.errors import OutsiderError, SettingsError
from fedekd_app.federation.client.outbound import Outbox, Reply
from fedekd_app.federation.vocabulary import CONFIG
from fedekd_app.federation.wire import CENSUS, Request
from fedekd_app.site.configured import ConfiguredSite
from fedekd_app.site.participant import Participant
from fedekd_app.site.setup import Outcome
from fedekd_app.site.store import locked

log = logging.getLogger("fedekd.site")


def serve(outbox: Outbox, node: Mapping[str, Any], file: str | None) -> Reply:
    """`file` is a deployed site's site.toml."""
    message = outbox.request
    if not file and ("ray" not in sys.modules or "partition-id" not in node) and not node.get("direct"):
        raise SettingsError("this node has no site.toml: start it with `fedekd site`, or set FEDEKD_SITE")
    if CENSUS in message.content.config_records[CONFIG]:
        return Reply({"num-nodes": int(node.get("num-partitions", 0))})
    site = _deployed(outbox, Path(file)) if file else _simulated(outbox, int(node["partition-id"]))
    torch.set_num_threads(site.settings.runtime.threads)
    with outbox.logging(), locked(site.home / "state"):
        if message.metadata.message_type == MessageType.QUERY:
            request = Request.of(message)
            site.join(request.accepted_from(site.name), request.weights(message), request.encoder)
            return _introduction(site)
        return update(site.participant(lambda outcome: _publish(site, outcome)), message)


def update(participant: Participant, message: Message) -> Reply:
    request = Request.of(message)
    accepted = request.accepted_from(participant.name)
    weights, metrics = participant.update(request.round, accepted, request.weights(message), request.mean_samples)
    exchange = f"round {request.round}" if request.round <= participant.plan.rounds else "closing"
    log.info("%s, from round %d: %s", exchange, accepted, ", ".join(f"{k} {v:.4g}" for k, v in metrics.items()))
    arrays = {key: value.detach().cpu().contiguous().numpy() for key, value in weights.items()}
    return Reply({**metrics, "num-examples": participant.setup.size}, arrays)


@lru_cache(maxsize=8)
def _settings(plan: str) -> Settings:
    return validate(Settings, json.loads(plan))


def _simulated(outbox: Outbox, partition: int) -> ConfiguredSite:
    request = Request.of(outbox.request)
    settings, places = _settings(request.plan), json.loads(request.simulation)
    if partition >= len(settings.site_names):
        raise OutsiderError
    name = outbox.name = settings.site_names[partition]
    home = outbox.home = Path(places["sites"]) / name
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


def _deployed(outbox: Outbox, file: Path) -> ConfiguredSite:
    own = load_site(file)
    outbox.name = own.name
    request = Request.of(outbox.request)
    home = outbox.home = own.state / request.experiment
    settings = settings_at(own, json.loads(request.plan))
    cache, precision = own.state / "cache", request.precision_at(own.name)
    return ConfiguredSite(own.name, request.experiment, settings, own, home, cache, deployed=True, precision=precision)


def _introduction(site: ConfiguredSite) -> Reply:
    task, splits = site.settings.task, site.data.splits
    sizes = {
        "num-examples": len(splits["train"]),
        "num-validation": len(site.folds[0].splits["validation"]),
        "num-moved": site.data.moved,
    }
    shares = site.own.share_class_counts and not task.regression
    return Reply(
        {**sizes, "threads": site.settings.runtime.threads},
        words={"precision": site.engine.precision, "device": site.engine.device.type},
        class_counts=splits["train"].class_counts(task) if shares else None,
        encoder=site.data.encoder,
    )


def _publish(site: ConfiguredSite, outcome: Outcome) -> None:
    """A study's cells, which share twins, keep their scores only."""
    if site.twins is None:
        from fedekd_app.reporting.site_report import write_site_report
        from fedekd_app.site.export import export
        from fedekd_app.site.record import write_record

        architectures = {"private": site.private, "proxy": site.proxy, "linear": site.linear}
        export(
            site.home / "model",
            site.name,
            site.settings,
            outcome,
            architectures,
            site.data.scaling,
            site.own,
            site.data.reader_version,
            site.encoder,
        )
        write_record(site.home, site.name, site.settings, site.splits, outcome)
        write_site_report(site.home)
