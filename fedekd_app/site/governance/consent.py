"""Whether a deployed site takes part in a plan: by its standing rules, and by a person's approval of the hash."""

import hashlib
import json
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pydantic import JsonValue

from fedekd_app.config.deployment import DeployedSite
from fedekd_app.config.loading import load_site, received, validate
from fedekd_app.config.plan import Plan, PluginPlan
from fedekd_app.config.policy import Policy, broken
from fedekd_app.config.sections import FEWEST_IN_A_SUM
from fedekd_app.config.settings import Settings
from fedekd_app.errors import RefusedError, SettingsError
from fedekd_app.privacy.accountant import cost_of, epsilon_of
from fedekd_app.site.governance.ledger import Ledger
from fedekd_app.storage.files import read_versioned, replacing, write_json
from fedekd_app.storage.records import Tree

FORMAT_VERSION = 1
_MOST_WAITING = 100
_ROUNDING = 1 + 1e-9
_HASH = re.compile(r"[0-9a-f]{32}")


def terms_of(settings: Plan) -> dict[str, JsonValue]:
    """What a site agrees to: every setting that decides the result, apart from how each machine computes it."""
    decisive = {key: value for key, value in settings.identity().items() if not key.startswith("runtime.")}
    return {key: value for key, value in decisive.items() if value is not None}


def hash_of(settings: Plan) -> str:
    return hashlib.sha256(json.dumps(terms_of(settings), sort_keys=True).encode()).hexdigest()[:32]


def is_hash(text: str) -> bool:
    return bool(_HASH.fullmatch(text))


def imports_of(plan: Plan, site: DeployedSite) -> list[str]:
    """The names that the plan, and not the site, would have it import or fetch code by."""
    named: list[str | None] = [plan.method, plan.gate.energy]
    if isinstance(plan, Settings):
        named += [plan.model.proxy, plan.model.encoder, None if site.model else plan.private_model(site.name)]
    return [name for name in named if name and ":" in name and name != site.model]


@dataclass(frozen=True)
class Proposal:
    """A plan that has reached this site."""

    settings: Tree
    approved_by: str | None

    @property
    def plan(self) -> Plan:
        return received(self.settings) if "model" in self.settings else validate(PluginPlan, self.settings)


@dataclass(frozen=True)
class Consent:
    site: DeployedSite
    #: Where its site.toml is, as `fedekd approve` is to be given it.
    folder: Path = Path()
    #: False where an app's node has no site.toml, and so only the rules of its node config.
    provisioned: bool = True

    @classmethod
    def of(cls, file: Path) -> Self:
        """site.toml is read for every message, so a changed rule holds from the next one."""
        return cls(load_site(file), file.absolute().parent if file.name == "site.toml" else file.absolute())

    @property
    def policy(self) -> Policy:
        return self.site.policy

    @property
    def ledger(self) -> Ledger:
        return Ledger(self.site.state, durable=True)

    def given(self, settings: Plan) -> str:
        """Who allowed this plan. An approval waives no rule, but does allow the names that the plan showed."""
        self.policy.check(settings, self.site.lacks)
        if self._file(plan := hash_of(settings)).exists() and (approver := self._stored(plan).approved_by):
            return approver
        too_few_to_sum = 0 < len(settings.site_names) < FEWEST_IN_A_SUM
        exposed = self.provisioned and not (too_few_to_sum or settings.privacy.secure_sum)
        from fedekd_app.methods.statistics.analyses import Analyses  # it needs torch, which no command should wait for

        by_site = any(one.by_site and one.needs_approval for one in Analyses.named_in(settings).statistics)
        if self.policy.require_approval or exposed or by_site:
            self.propose(settings)
            cause = "has no secure sum" if exposed else "shows this site's own figures"
            why = "" if self.policy.require_approval else f", since it {cause}"
            read = shlex.join(["fedekd", "approve", str(self.folder)])
            raise RefusedError(
                "unapproved", f"plan {plan} waits for approval{why}. `{read}` shows it. To approve it: {read} {plan}"
            )
        if names := [name for name in imports_of(settings, self.site) if name not in self.policy.imports]:
            raise broken("imports", f"the plan names {', '.join(map(repr, names))}")
        return "the site's policy"

    def afford(self, cost: float, pays_for: str = "") -> None:
        """`cost` is in μ², as the ledger's total is."""
        most, delta = self.policy.max_epsilon, self.policy.delta
        spent = self.ledger.spent(apart_from=pays_for) if most and cost else None
        if most and spent is not None and spent + cost > cost_of(most, delta) * _ROUNDING:
            before, after = (epsilon_of(total, delta) for total in (spent, spent + cost))
            raise broken("max-epsilon", f"it would take this site's ε from {before:.3g} to {after:.3g}, past {most:g}")

    def propose(self, settings: Plan) -> None:
        """Keep the plan for `approve` to show."""
        if not self._file(plan := hash_of(settings)).exists():
            if sum(not one.approved_by for one in self.plans().values()) >= _MOST_WAITING:
                raise RefusedError("unapproved", f"{_MOST_WAITING} plans wait in {self._file(plan).parent}: clear it")
            self._store(settings, None)

    def plans(self) -> dict[str, Proposal]:
        """By hash, oldest first."""
        files = sorted(self._file("").parent.glob("*.json"), key=lambda path: path.stat().st_mtime)
        return {path.stem: self._stored(path.stem) for path in files if is_hash(path.stem)}

    def approve(self, settings: Plan, by: str) -> None:
        self.policy.check(settings, self.site.lacks)
        self.ledger.append({"type": "approval", "plan": hash_of(settings), "by": by, "terms": terms_of(settings)})
        self._store(settings, by)

    def revoke(self, plan: str, by: str) -> None:
        """The file goes first: a full disk must not stop a site from withdrawing."""
        if not self._file(plan).exists():
            raise SettingsError(f"this site holds no plan {plan}")
        self._file(plan).unlink()
        self.ledger.append({"type": "revocation", "plan": plan, "by": by})

    def _file(self, plan: str) -> Path:
        return self.site.state / "plans" / f"{plan}.json"

    def _stored(self, plan: str) -> Proposal:
        stored = read_versioned(self._file(plan), FORMAT_VERSION)
        return Proposal(stored["settings"], stored["approved_by"])

    def _store(self, settings: Plan, approver: str | None) -> None:
        self.site.state.mkdir(mode=0o700, parents=True, exist_ok=True)
        stored = {"format_version": FORMAT_VERSION, "approved_by": approver}
        write_json(self._file(hash_of(settings)), stored | {"settings": settings.model_dump(mode="json")}, replacing)
