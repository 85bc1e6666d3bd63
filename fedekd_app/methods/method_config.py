"""How a method says which settings are its own."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self

from fedekd_app.config.loading import validate
from fedekd_app.config.plan import Plan
from fedekd_app.config.sections import Section
from fedekd_app.errors import SettingsError


@dataclass(frozen=True)
class Key:
    """Marks a field as the setting, or the table of settings, at this dotted key."""

    dotted: str


class MethodConfig(Section):
    """All that a method sees of the settings. A field with no `Key` is read from [options]."""

    #: Keys within its tables that the method has no use for.
    unused: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def sources(cls) -> dict[str, str]:
        """Each field's dotted key."""
        return {
            name: next((mark.dotted for mark in field.metadata if isinstance(mark, Key)), f"options.{field.alias}")
            for name, field in cls.model_fields.items()
        }

    @classmethod
    def honours(cls, key: str) -> bool:
        return key not in cls.unused and any(f"{key}.".startswith(f"{source}.") for source in cls.sources().values())

    @classmethod
    def of(cls, plan: Plan) -> Self:
        tree, values = plan.model_dump(), dict[str, Any]()
        for name, source in cls.sources().items():
            table, _, key = source.rpartition(".")
            if key in (entries := tree.get(table, {}) if table else tree):
                values[name.replace("_", "-")] = entries[key]
        try:
            return validate(cls, values)
        except SettingsError as error:  # the plan has already checked every other key
            raise SettingsError(f"options.{error}") from None


class AveragingConfig(MethodConfig):
    """For a method whose server may follow any of the averaging rules."""

    aggregation: Annotated[str, Key("federation.aggregation")]
    trim: Annotated[float, Key("federation.trim")]

    @property
    def mean(self) -> Literal["weighted", "uniform"] | None:
        return "weighted" if self.aggregation == "mean" else "uniform" if self.aggregation == "uniform" else None
