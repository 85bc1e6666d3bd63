"""What a site's calls are to achieve. `docs/using-a-model.md` describes it."""

from collections.abc import Sequence
from typing import Annotated, Self

from pydantic import Field, model_validator

from fedekd_app.config.sections import Real, Section, suggest

Rate = Annotated[Real, Field(gt=0, lt=1)]


class Goal(Section):
    sensitivity: Rate | None = None
    specificity: Rate | None = None
    balance: bool = False
    #: The class to find.
    positive: str | None = None

    @model_validator(mode="after")
    def _one_aim(self) -> Self:
        if [self.sensitivity, self.specificity, self.balance or None].count(None) != 2:
            raise ValueError("give one of sensitivity, specificity and balance")
        return self

    def sought(self, kind: str, classes: Sequence[str]) -> list[int]:
        """The outputs that get a threshold: the positive class, by default the second of two, or else every label."""
        if kind == "regression":
            raise ValueError("goal: a regression has no threshold")
        if self.positive is not None:
            names = [name.strip().casefold() for name in classes]
            if self.positive.strip().casefold() not in names:
                raise ValueError(f"goal.positive: {self.positive!r} is not a class; {suggest(self.positive, classes)}")
            return [names.index(self.positive.strip().casefold())]
        if kind == "multi-label":
            return list(range(len(classes)))
        if len(classes) > 2:
            raise ValueError(f"goal.positive: say which of the {len(classes)} classes is to be found")
        return [1]

    def __str__(self) -> str:
        if self.balance:
            return "the best balance of sensitivity and specificity"
        name, rate = ("sensitivity", self.sensitivity) if self.sensitivity else ("specificity", self.specificity or 0)
        return f"a {name} of {100 * rate:g}%"
