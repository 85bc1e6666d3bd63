"""A site's standing rules. `docs/reference/privacy.md` describes each."""

from collections.abc import Collection, Iterable
from typing import Self

from pydantic import model_validator

from fedekd_app.config.plan import Plan
from fedekd_app.config.sections import Count, Delta, Epsilon, Names, Privacy, Section
from fedekd_app.config.settings import Settings
from fedekd_app.errors import RefusedError


class Policy(Section):
    require_approval: bool = True
    methods: Names | None = None
    targets: Names | None = None
    columns: Names | None = None
    imports: Names = ()
    min_patients: Count | None = None
    min_peers: Count | None = None
    secure_sum: bool = False
    max_epsilon: Epsilon | None = None
    delta: Delta = Privacy().delta
    whole_noise: bool = False
    submitted_code: bool = False

    @model_validator(mode="after")
    def _binding(self) -> Self:
        others = self.model_dump(exclude_defaults=True, exclude={"submitted_code", "require_approval"})
        if self.submitted_code and others:
            raise ValueError("submitted-code: such code could ignore every other rule, so give no other")
        return self

    def check(self, plan: Plan, lacks: Collection[str] = ()) -> None:
        """The rules that a plan alone can break. It reads no column that the site `lacks`."""
        privacy = plan.privacy
        self.check_names("methods", [plan.method])
        self._check_settings(plan, lacks) if isinstance(plan, Settings) else self._check_app(plan)
        if self.secure_sum and not privacy.secure_sum:
            raise broken("secure-sum", "the plan lacks privacy.secure-sum")
        if self.max_epsilon and not privacy.epsilon:
            raise broken("max-epsilon", "the plan lacks privacy.epsilon")

    def _check_settings(self, settings: Settings, lacks: Collection[str]) -> None:
        task, peers = settings.task, len(settings.site_names) - 1
        self.check_names("columns", dict.fromkeys([*(held := task.without(lacks)).columns, *held.groups]))
        self.check_names("targets", task.measures)
        # Labels are in the target's column or else in one for each class, and the reader says which.
        if not task.has_classes or self._others("targets", task.classes):
            self.check_names("targets", [task.target_name])
        if peers < (self.min_peers or 0):
            raise broken("min-peers", f"the plan has {peers} other site(s)")

    def _check_app(self, plan: Plan) -> None:
        """A rule that cannot be checked is not kept."""
        for rule in ("columns", "targets"):
            if getattr(self, rule) is not None:
                raise broken(rule, "the app's own code reads the data, so its plan names no columns")
        if self.min_peers and not plan.privacy.secure_sum:
            raise broken("min-peers", "the app's plan names no sites, so only privacy.secure-sum can count them")

    def check_names(self, rule: str, asked: Iterable[str]) -> None:
        if others := self._others(rule, asked):
            raise broken(rule, f"the plan asks for {', '.join(map(repr, others))}")

    def _others(self, rule: str, asked: Iterable[str]) -> list[str]:
        if (allowed := getattr(self, rule)) is None:
            return []
        return [name for name in asked if name.strip().casefold() not in {own.strip().casefold() for own in allowed}]


def broken(rule: str, why: str) -> RefusedError:
    return RefusedError(f"policy-{rule}", f"policy.{rule} refuses this: {why}")
