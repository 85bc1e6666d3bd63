"""The commands of a site's security officer: `approve` and `ledger`."""

import getpass
import shlex
import sys
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from fedekd_app.api.preflight import site_messages
from fedekd_app.cli.experiments import Overrides
from fedekd_app.config.deployment import DeployedSite
from fedekd_app.config.loading import load_settings, load_site, parse_overrides, settings_at
from fedekd_app.config.plan import Plan
from fedekd_app.config.sections import Privacy
from fedekd_app.config.settings import Settings
from fedekd_app.errors import LedgerError, SettingsError
from fedekd_app.federation.startup import quick_imports
from fedekd_app.privacy.accountant import epsilon_of
from fedekd_app.site.governance.consent import Consent, hash_of, is_hash
from fedekd_app.site.governance.ledger import Ledger
from fedekd_app.storage.records import Entry

_HEADING = 16


def approve(
    folder: Annotated[Path, typer.Argument(help="The site's provisioned folder, or its site.toml.")],
    plan: Annotated[
        str | None, typer.Argument(help="A hash to approve, or a settings file to show. Without it, all are shown.")
    ] = None,
    assignments: Overrides = None,
    by: Annotated[str | None, typer.Option(help="Who decides, for the ledger. By default, this account.")] = None,
    revoke: Annotated[bool, typer.Option("--revoke", help="Withdraw an approval, even from a running plan.")] = False,
) -> None:
    """Show the plans that a site was asked to join, in plain words, and approve one by its hash."""
    consent, account = _consent_in(folder), getpass.getuser()
    who, plans = f"{by} (account {account})" if by else f"account {account}", consent.plans()
    if plan and is_hash(plan.lower()):
        plan = plan.lower()
        if plan not in plans:
            raise SettingsError(
                f"this site holds no plan {plan}: without a hash, this command shows those that it does"
            )
        if revoke:
            consent.revoke(plan, who)
            typer.echo(f"plan {plan} is withdrawn by {who}")
        else:
            show_plan(settings := plans[plan].plan, consent.site)
            _approve(consent, settings, who)
        return
    if revoke:
        raise SettingsError("--revoke needs the plan's whole hash")
    if plan:
        settings = load_settings(plan, parse_overrides(assignments or [])).across_machines()
        settings_at(consent.site, settings)
        consent.policy.check(settings, consent.site.lacks)
        consent.propose(settings)
        plans = {hash_of(settings): consent.plans()[hash_of(settings)]}
    for key, stored in plans.items():
        if stored.approved_by:
            typer.echo(f"plan {key} is approved by {stored.approved_by}\n")
        else:
            show_plan(settings := stored.plan, consent.site)
            if sys.stdin.isatty() and sys.stdout.isatty() and typer.confirm("Approve this plan?"):
                _approve(consent, settings, who)
            else:
                typer.echo(f"To approve it: fedekd approve {shlex.quote(str(folder))} {key}\n")
    if not plans:
        typer.echo("no plan waits at this site")


def _approve(consent: Consent, settings: Plan, who: str) -> None:
    if settings.privacy.epsilon and isinstance(settings, Settings):
        _check_data(settings, consent.site)
    consent.approve(settings, who)
    typer.echo(f"plan {hash_of(settings)} is approved by {who}")


def _check_data(settings: Settings, site: DeployedSite) -> None:
    """Under ε a refusal would tell the coordinator of a patient, so doubts about the data are settled here."""
    from fedekd_app.site.configured.by_patient import check_named
    from fedekd_app.site.configured.site_samples import read_samples

    site.policy.check(settings, site.lacks)
    with site_messages():
        selections, _ = read_samples(settings_at(site, settings), site.name, site, site.state / "cache")
    if not settings.partitioned:
        check_named(site, selections["train"][0])


def show_plan(settings: Plan, site: DeployedSite) -> None:
    with quick_imports():
        from fedekd_app.site.governance.plan_summary import describe

    typer.secho(f"plan {hash_of(settings)}", bold=True)
    for heading, text in describe(settings, site):
        gap = "\n" + " " * (_HEADING + 3) if len(heading) > _HEADING else " "
        typer.echo(f"  {heading:<{_HEADING}}{gap}{text}")


def ledger(
    folder: Annotated[Path, typer.Argument(help="The site's provisioned folder, or the folder of a ledger.jsonl.")],
    head: Annotated[
        str | None, typer.Option(help="A hash that an earlier check printed, which must still be in it.")
    ] = None,
) -> None:
    """Verify a site's ledger, and sum up what it approved, refused, sent and spent."""
    file = _site_file(folder)
    site = load_site(file) if file.suffix == ".toml" and file.exists() else None
    book = Ledger(site.state if site else folder.parent if folder.is_file() else folder)
    if not site:  # this may be one experiment's extract, which at an app's site lies a folder deeper
        own = book.folder.absolute()
        wholes = (own.parent, own.parent.parent / "sites" / own.name, own.parent.parent)
        book = next((whole for whole in map(Ledger, wholes) if whole.path.exists()), book)
    if not (entries := book.verified()):
        raise LedgerError(f"{book.path} is missing or empty")
    if head and not any(entry.get("hash") == head.strip().lower() for entry in entries):
        raise LedgerError(f"{book.path} holds no line with the hash {head}: it was rewritten or cut short since then")
    for entry in entries:
        if "by" in entry:
            typer.echo(f"{entry['time']}  {entry['type']} of plan {entry['plan']}, by {entry['by']}")
    sent = [entry for entry in entries if "sha256" in entry]
    for (experiment, plan, approver), lines in _by_run(sent).items():
        size = sum(entry["bytes"] for entry in lines)
        allowed = f", allowed by {approver}" if approver else ""
        typer.echo(
            f"{lines[0]['time']}  experiment {experiment}, plan {plan}{allowed}: {len(lines)} replies, {size:,} bytes"
        )
    for code, count in Counter(entry["refusal"].split(":")[1] for entry in entries if "refusal" in entry).items():
        typer.echo(f"refused {count} time(s): {code}")
    delta = site.policy.delta if site else Privacy().delta
    if spent := entries[-1].get("spent"):
        typer.echo(f"spent under privacy.epsilon, in all: ε = {epsilon_of(spent, delta):.3g} at δ = {delta:g}")
    if exact := {entry.get("experiment") for entry in sent if "num-examples" in entry["fields"]}:
        typer.echo(f"{len(exact)} experiment(s) sent figures that no ε covers")
    if released := book.unchained_extracts():
        typer.echo(f"{released} experiment(s) began under release 0.1, with no ε and ledgers of their own")
    if unchained := sum("hash" not in entry for entry in entries):
        typer.echo(f"the first {unchained} line(s) are of format version 1, which has no hash to verify")
    if "hash" in entries[-1]:
        typer.echo(
            f"{len(entries) - unchained} line(s) verified. Keep this hash elsewhere, for --head: {entries[-1]['hash']}"
        )


def _by_run(entries: list[Entry]) -> dict[tuple[str, ...], list[Entry]]:
    runs: dict[tuple[str, ...], list[Entry]] = {}
    for entry in entries:
        key = (entry.get("experiment", "–"), entry.get("plan", "–"), entry.get("approved_by", ""))
        runs.setdefault(key, []).append(entry)
    return runs


def _consent_in(folder: Path) -> Consent:
    """An app's node may have no site.toml. Its rules are then in its node config, and hold whatever is approved."""
    if _site_file(folder).exists() or not Ledger(folder).path.exists():
        return Consent.of(_site_file(folder))
    return Consent(DeployedSite(name=folder.resolve().name, state=folder), folder, provisioned=False)


def _site_file(folder: Path) -> Path:
    return folder / "site.toml" if folder.is_dir() else folder
