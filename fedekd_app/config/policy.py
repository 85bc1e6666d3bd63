"""A site's standing rules. `docs/consent.md` describes each."""

from typing import Self

from pydantic import model_validator

from fedekd_app.config.sections import Count, Delta, Epsilon, Names, Privacy, Section
from fedekd_app.config.settings import Settings
from fedekd_app.errors import RefusedError


class Policy(Section):
    require_approval: bool = False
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
        if self.submitted_code and self.model_dump(exclude_defaults=True).keys() != {"submitted-code"}:
            raise ValueError("submitted-code: such code could ignore every other rule, so give no other")
        return self

    def check(self, settings: Settings) -> None:
        """The rules that a plan alone can break."""
        task, privacy, peers = settings.task, settings.privacy, len(settings.site_names) - 1
        for rule, allowed, asked in (
            ("methods", self.methods, [settings.method]),
            ("targets", self.targets, task.classes if task.multi_label else [task.target_name]),
            ("columns", self.columns, task.columns),
        ):
            spellings = {name.strip().casefold() for name in allowed or ()}
            if allowed is not None and (others := [name for name in asked if name.strip().casefold() not in spellings]):
                raise broken(rule, f"the plan asks for {', '.join(map(repr, others))}")
        if peers < (self.min_peers or 0):
            raise broken("min-peers", f"the plan has {peers} other site(s)")
        if self.secure_sum and not privacy.secure_sum:
            raise broken("secure-sum", "the plan lacks privacy.secure-sum")
        if self.max_epsilon and not privacy.epsilon:
            raise broken("max-epsilon", "the plan lacks privacy.epsilon")


def broken(rule: str, why: str) -> RefusedError:
    return RefusedError(f"policy-{rule}", f"policy.{rule} refuses this: {why}")
