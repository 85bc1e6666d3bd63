"""Common clinical measurements: their names, their units, and the values that a living patient can have."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fedekd_app.data.text import words


class Conversion(NamedTuple):
    times: float
    plus: float = 0.0

    def __call__(self, value: float) -> float:
        return value * self.times + self.plus

    @property
    def inverse(self) -> "Conversion":
        return Conversion(1 / self.times, -self.plus / self.times)

    def then(self, other: "Conversion") -> "Conversion":
        return Conversion(self.times * other.times, other(self.plus))

    @classmethod
    def of(cls, steps: Mapping[str, float]) -> "Conversion":
        times = steps.get("multiply", 1) / steps.get("divide", 1)
        return cls(times, steps.get("add", 0) - steps.get("subtract", 0) * times)

    @property
    def steps(self) -> dict[str, float]:
        """As an entry of a site's `units` has them."""
        if self.times > 1 - 1e-6:
            steps = {"multiply": self.times, "add": self.plus}
        else:
            steps = {"subtract": -self.plus / self.times, "divide": 1 / self.times}
        return {key: rounded for key, number in steps.items() if (rounded := float(f"{round(number, 6):.7g}"))}

    def setting(self, **rows: float) -> float | dict[str, float]:
        """`rows` is `below` or `above`."""
        table = self.steps | rows
        return table["multiply"] if table.keys() == {"multiply"} else table


@dataclass(frozen=True)
class Quantity:
    names: str
    #: Where a site's median may lie, and where any one value may, in the first unit.
    usual: tuple[float, float]
    plausible: tuple[float, float]
    #: What turns each unit into the first.
    units: Mapping[str, float | Conversion]

    def conversion(self, unit: str, to: str = "") -> Conversion:
        own = found if isinstance(found := self.units[unit], Conversion) else Conversion(found)
        return own.then(self.conversion(to).inverse) if to else own

    def unit_of(self, median: float) -> str | None:
        low, high = self.usual
        return next((unit for unit in self.units if low <= self.conversion(unit)(median) <= high), None)

    def limits(self, unit: str) -> tuple[float, float]:
        back = self.conversion(unit).inverse
        return back(self.plausible[0]), back(self.plausible[1])


_FROM_FAHRENHEIT = Conversion(5 / 9, -160 / 9)
_DAYS = 365.25
_PRESSURE = {"mmHg": 1, "kPa": 7.50062}
_LIPID = {"mg/dL": 1, "mmol/L": 38.67}
_COUNT = {"10^9/L": 1, "/µL": 0.001}
_SHARE = {"%": 1, "fraction": 100}
QUANTITIES = (
    Quantity("age|eta|alter|edad|idade|leeftijd|wiek", (1, 100), (0, 120),
             {"years": 1, "months": 1 / 12, "days": 1 / _DAYS}),
    Quantity("(body )?(weight|wt)|peso|gewicht|poids", (2, 125), (0.3, 400), {"kg": 1, "lb": 0.45359237, "g": 0.001}),
    Quantity("height|ht|altezza|altura|talla|größe|groesse|grösse|taille", (100, 200), (20, 250),
             {"cm": 1, "m": 100, "in": 2.54, "ft": 30.48}),
    Quantity("bmi|body mass index|imc", (14, 50), (7, 98), {"kg/m²": 1}),
    Quantity("(body )?temp(erature?|eratura)?", (33, 41), (20, 46), {"°C": 1, "°F": _FROM_FAHRENHEIT}),
    Quantity("r?sbp|sys ?bp|bp sys|systolic( bp| blood pressure| pressure)?|trestbps|pas", (70, 200), (30, 350),
             _PRESSURE),
    Quantity("dbp|dia ?bp|bp dia|diastolic( bp| blood pressure| pressure)?|blood pressure", (40, 170), (10, 300),
             _PRESSURE),
    Quantity("heart ?rate|hr|pulse", (45, 170), (10, 350), {"/min": 1}),
    Quantity("spo2|sao2|o2 sat|oxygen saturation", (70, 100), (10, 100), _SHARE),
    Quantity("ha?ematocrit|hct", (18, 60), (5, 85), _SHARE),
    Quantity("(lv)?ef|ejection fraction", (15, 75), (3, 95), _SHARE),
    Quantity("s?cr|[ck]rea|[ck]reat(inin[ae]?)?", (0.2, 12), (0.05, 40), {"mg/dL": 1, "µmol/L": 1 / 88.42}),
    Quantity("glu|gluc|glu[ck]os[aei]o?|glycemia|glicemia|sugar", (60, 500), (5, 3000), {"mg/dL": 1, "mmol/L": 18.016}),
    Quantity("chol|cholesterol|cholesterin|colesterolo?", (90, 350), (20, 1500), _LIPID),
    Quantity("[hl]dl( c| chol| cholesterol)?", (25, 220), (2, 1000), _LIPID),
    Quantity("tg|trig|triglycerides?", (40, 600), (5, 20000), {"mg/dL": 1, "mmol/L": 88.57}),
    Quantity("hb|hgb|ha?emoglobin[ae]?|emoglobina|hämoglobin", (6, 19), (1, 28),
             {"g/dL": 1, "g/L": 0.1, "mmol/L": 1.611}),
    Quantity("bun|urea nitrogen", (9, 80), (1, 400), {"mg/dL": 1, "mmol/L": 2.801}),
    Quantity("lactate|la[ck]tat", (0.5, 8), (0.05, 50), {"mmol/L": 1, "mg/dL": 1 / 9.008}),
    Quantity("uric acid|urate", (2, 12), (0.1, 50), {"mg/dL": 1, "µmol/L": 1 / 59.48}),
    Quantity("magnesium", (1.4, 3), (0.2, 15), {"mg/dL": 1, "mmol/L": 2.431, "mEq/L": 1.2155}),
    Quantity("phosphate|phosphorus", (2.4, 7), (0.2, 30), {"mg/dL": 1, "mmol/L": 3.097}),
    Quantity("fio2", (21, 100), (15, 100), _SHARE),
    Quantity("hba1c|a1c", (4, 13), (2, 25), {"%": 1, "mmol/mol": Conversion(0.09148, 2.152)}),
    Quantity("alb|albumin[ae]?", (1.5, 5.5), (0.3, 8), {"g/dL": 1, "g/L": 0.1}),
    Quantity("t?bili|bilirubin[ae]?", (0.2, 4), (0, 90), {"mg/dL": 1, "µmol/L": 1 / 17.1}),
    Quantity("calcium", (7, 13), (2, 25), {"mg/dL": 1, "mmol/L": 4.008, "mEq/L": 2.004}),
    Quantity("sodium|natrium", (120, 160), (90, 210), {"mmol/L": 1}),
    Quantity("potassium|kalium", (3, 6), (1, 15), {"mmol/L": 1}),
    Quantity("pa?co2", (20, 80), (5, 250), _PRESSURE),
    Quantity("pa?o2", (40, 300), (5, 800), _PRESSURE),
    Quantity("wbc|white (blood )?cells?|leu[ck]ocytes", (1, 60), (0, 1000), _COUNT),
    Quantity("plt|platelets?", (20, 800), (0, 5000), _COUNT),
)  # fmt: skip
_METRIC = (10, 100, 1000, 1e6)
_OF_TIME = (7, 12, 24, 60, 30.4375, _DAYS)
#: Factors that are tried only where a column's name has such a word.
_BY_KIND = {
    r"delay|time|duration|stay|onset|wait|interval|gestation|hour|day|week|month|year|\b(los|age|min)\b": _OF_TIME,
    r"weight|\bwt\b|mass": (2.20462,),
    r"height|length(?! of)|circumference|waist|diameter|size": (2.54,),
}
CALENDAR_YEARS = (1890, 2100)
_QUALIFIERS = (
    "serum|plasma|blood(?! pressure| cells?)|total|fasting|baseline|admission|initial|first|mean|avg|resting|patient"
    "|level|count|value|at|on|in|of|diagnosis|entry|enrol+ment"
)
_UNIT_WORDS = (
    "years?|yrs?|y|months?|weeks?|days?|kgs?|lbs?|g|cm|m|m2|inch(es)?|c|f|celsius|fahrenheit|mm ?hg|kpa|bpm|pct"
    "|(mg|g|[mμµu]mol|meq) ?(dl|l|mol)?"
)
_EXTRAS = re.compile(rf"\b({_QUALIFIERS}|{_UNIT_WORDS})\b")
_LAST_WORDS = re.compile(
    r" (?:(years|months|weeks|days|hours|minutes|kg|lbs?|cm|mm)|([mμunp]?(?:g|mol)|meq) ?([dm]?l))$"
)
_BRACKETS = re.compile(r"[(\[]([^()\[\]]{1,16})[)\]]\s*$")


def bare_name(name: str) -> str:
    """`Serum creatinine (mg/dL)` becomes `creatinine`."""
    return " ".join(_EXTRAS.sub(" ", whole := words(_BRACKETS.sub("", name))).split()) or whole


def quantity_named(name: str) -> Quantity | None:
    bare = bare_name(name)
    forms = {bare, bare.replace(" ", ""), bare.replace("à", "a")}
    return next(
        (quantity for quantity in QUANTITIES if any(re.fullmatch(quantity.names, form) for form in forms)), None
    )


def stated_unit(name: str) -> str:
    """The unit that a header gives in brackets, or in its last words."""
    if found := _BRACKETS.search(name):
        return found[1].strip()
    found = _LAST_WORDS.search(words(name))
    return "/".join(filter(None, found.groups())) if found else ""


def measured_in(name: str, median: float) -> tuple[Quantity, str] | None:
    """What a column measures and its unit, where its name and its values agree on that."""
    if not (quantity := quantity_named(name)):
        return None
    stated = stated_unit(name)
    if stated in ("months", "weeks", "days", "hours") and median < quantity.usual[1]:  # as among infants
        return None
    if "days" in quantity.units and stated != "days" and CALENDAR_YEARS[0] < median < CALENDAR_YEARS[1]:  # of birth
        return None
    return (quantity, unit) if (unit := quantity.unit_of(median)) else None


def nearest_factor(name: str, ratio: float, values: Sequence[float] = ()) -> tuple[float, float]:
    """The factor for this kind of column that is nearest to this ratio, and by how many times they differ.

    Populations differ too, so one that makes these `values` whole, as 60 does minutes that were hours, comes first.
    """
    known = quantity_named(name)
    named = [own for pattern, kind in _BY_KIND.items() if not known and re.search(pattern, words(name)) for own in kind]
    factors = np.array([*_METRIC, *named, *(1 / factor for factor in (*_METRIC, *named))])
    whole_only = [] if known else [1 / factor for factor in _OF_TIME if factor not in named]
    factors, tried = np.append(factors, whole_only), len(factors)
    misses = np.exp(np.abs(np.log(factors / ratio)))
    converted = np.outer(factors, values)
    whole = (np.abs(converted - converted.round()) < 0.01).all(1) & (converted.round() != 0).all(1)
    telling = ((factors < 1) | np.mod(values, 1).any()) & (np.log10(factors).round(9) % 1 != 0) & (len(set(values)) > 2)
    misses = np.where(
        whole & telling & (misses < 2), misses**0.01, np.where(np.arange(len(factors)) < tried, misses, np.inf)
    )
    return float(factors[misses.argmin()]), float(misses.min())
