"""What a site's calls are to achieve. `docs/using-a-model.md` describes it."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from fedekd_app.config.sections import Real, Section

Rate = Annotated[Real, Field(gt=0, lt=1)]


class Goal(Section):
    #: The share of positives to find, between 0 and 1.
    sensitivity: Rate | None = None
    #: The share of negatives to clear, between 0 and 1.
    specificity: Rate | None = None
    #: True asks for the highest sum of the two.
    balance: bool = False
    #: The class to find. Of two, it is the second unless set.
    positive: str | None = None

    @model_validator(mode="after")
    def _one_aim(self) -> Self:
        if [self.sensitivity, self.specificity, self.balance or None].count(None) != 2:
            raise ValueError("give one of sensitivity, specificity and balance")
        return self

    def __str__(self) -> str:
        if self.balance:
            return "the best balance of sensitivity and specificity"
        name, rate = ("sensitivity", self.sensitivity) if self.sensitivity else ("specificity", self.specificity or 0)
        return f"a {name} of {100 * rate:g}%"
