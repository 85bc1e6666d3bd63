"""How a column's groups of patients are declared: by its levels, or by the numbers at which it is cut into bands."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated, cast

from pydantic import AfterValidator, JsonValue, StrictFloat, StrictStr

from fedekd_app.config.sections import refuse_repeats

MAX_LEVELS = 16  # a site looks at every union of them, for one that would give a few patients away


def levels_of(given: Sequence[str | float]) -> tuple[str, ...]:
    if isinstance(given[0], str):
        return tuple(map(str, given))
    cuts = [f"{cut:.10g}" for cut in given]
    return f"under {cuts[0]}", *(f"{low} to under {high}" for low, high in pairwise(cuts)), f"{cuts[-1]} and over"


def _checked(given: tuple[str | float, ...]) -> tuple[str | float, ...]:
    if len({isinstance(one, str) for one in given}) != 1 or not all(str(one).strip() for one in given):
        raise ValueError('give its levels, as in ["F", "M"], or the numbers at which to cut it, as in [65, 80]')
    if not isinstance(given[0], str) and any(low >= high for low, high in pairwise(cast("Sequence[float]", given))):
        raise ValueError("each cut must be above the one before it")
    if len(levels_of(given)) > MAX_LEVELS:
        raise ValueError(f"a column can have at most {MAX_LEVELS} groups")
    refuse_repeats(levels_of(given), "it")
    return given


Levels = Annotated[tuple[StrictStr | StrictFloat, ...], AfterValidator(_checked)]


def spelled_out(groups: JsonValue, categorical: JsonValue) -> JsonValue:
    """A plain list of columns stands for their categories. One that has none is then asked for its levels."""
    if not isinstance(groups, str | list | tuple):
        return groups
    known = categorical if isinstance(categorical, dict) else {}
    names = groups.split(",") if isinstance(groups, str) else groups
    return {(name := str(one).strip()): known.get(name, []) for one in names}
