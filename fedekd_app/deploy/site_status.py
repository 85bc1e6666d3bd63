"""What a site can tell of itself, from its own files and one call at the gateway."""

import json
import time
from collections.abc import Iterator
from datetime import datetime
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import cast

from fedekd_app.config.deployment import DeployedSite
from fedekd_app.config.loading import load_site
from fedekd_app.deploy.connectivity import try_coordinator
from fedekd_app.deploy.processes import is_serving
from fedekd_app.errors import FederationError
from fedekd_app.federation import notices
from fedekd_app.federation.allowlist import REFUSALS
from fedekd_app.site.governance.consent import Consent
from fedekd_app.site.governance.ledger import NAME as LEDGER
from fedekd_app.site.governance.ledger import Ledger, read_entries
from fedekd_app.site.standing import Standing
from fedekd_app.storage.files import is_locked, last_line
from fedekd_app.storage.records import Entry


def describe_site(file: Path) -> tuple[str, list[str]]:
    site = load_site(file)
    lines = [_describe_route(site, file.with_name("ca.crt"))] if site.coordinator else []
    lines += [
        f"plan {plan} waits for `fedekd approve`"
        for plan, stored in Consent(site).plans().items()
        if not stored.approved_by
    ]
    homes = [log.parent for log in sorted(site.state.glob(f"*/{LEDGER}"), key=lambda log: log.stat().st_mtime)]
    # An experiment has no line in the ledger while its data is first being read.
    busy = [lock.parents[1] for lock in site.state.glob("*/state/.lock") if is_locked(lock)]
    newest = [*homes, *busy][-1:]
    lines += _describe_experiment(newest[0], busy=bool(busy)) if newest else ["no experiment has reached this site"]
    last: Entry = json.loads(line) if (line := last_line(Ledger(site.state).path)) else {}
    if "refusal" in last:
        reason = REFUSALS.get(last["refusal"].split(":")[1], last["refusal"])
        lines.append(f"its last answer, {_ago(last)}, was a refusal: this site {reason}")
    return f"site {site.name}: {'running' if is_serving(site.state) else 'not running'}", lines


def _describe_route(site: DeployedSite, authority: Path) -> str:
    assert site.coordinator
    try:
        outcome = try_coordinator(site.coordinator, authority)
    except FederationError as error:
        return str(error)
    return outcome if isinstance(outcome, str) else f"the coordinator at {site.coordinator} answers"


def _describe_experiment(home: Path, *, busy: bool) -> Iterator[str]:
    entries = [entry for _, entry in read_entries(home / LEDGER)]
    answered = [entry for entry in entries if "refusal" not in entry]
    rounds = next((cast(int, entry["terms"].get("rounds")) for entry in entries if entry.get("terms")), None)
    yield f"experiment {home.name}, logged in {home / 'site.log'}"
    yield from (Standing.stored(home / "state") or Standing()).advice
    if answered and answered[-1]["type"] == "evaluate":
        yield f"completed {_ago(answered[-1])}: open {home / 'report.html'}"
        return
    trained = {entry["round"]: entry for entry in answered if entry["type"] == "train" and entry["round"] > 0}
    if trained:
        yield f"answered round {max(trained)}/{rounds or '?'} {_ago(trained[max(trained)])}"
    elif answered:
        yield f"joined {_ago(answered[-1])}"
    if busy:
        yield "at work on a message now"
    elif answered:
        yield "waiting for the coordinator, which knows whether the run goes on"
    if rounds and len(trained) > 1:
        pace = median((_when(b) - _when(a)) / (b["round"] - a["round"]) for a, b in pairwise(trained.values()))
        yield f"{notices.time_left(pace, rounds - max(trained), time.time() - _when(answered[-1]))} at its pace so far"


def _when(entry: Entry) -> float:
    return datetime.fromisoformat(entry["time"]).timestamp()


def _ago(entry: Entry) -> str:
    return f"{notices.duration(time.time() - _when(entry))} ago"
