"""A run's analyses: what the server asks for in an exchange, what a site answers, and what comes of the totals.

Their tensors ride beside the method's, under one prefix. A sum is only ever taken over all the sites of the plan:
two sums over sites that differ by one would give that site away, and Newton's steps need the same rows each time.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from fedekd_app.config.plan import Plan
from fedekd_app.config.sections import suggest
from fedekd_app.config.settings import Settings
from fedekd_app.errors import RefusedError, SettingsError
from fedekd_app.evaluation.exhibits import SHARED_MODEL, Chapter
from fedekd_app.methods.registry import method_for
from fedekd_app.methods.statistics.cohort import Cohort
from fedekd_app.methods.statistics.statistic import Analysis, Ask, Statistic
from fedekd_app.references import installed, named
from fedekd_app.storage.tensorfile import Tensors, checksum, group, nest

ANALYSES = {
    "flow": "fedekd_app.methods.statistics.flow:Flow",
    "table1": "fedekd_app.methods.statistics.table1:Table1",
    "table1-by-site": "fedekd_app.methods.statistics.table1:Table1BySite",
    "effects": "fedekd_app.methods.statistics.regressions.effects:Effects",
    SHARED_MODEL: "fedekd_app.methods.statistics.regressions.pooled_model:SharedModel",
}
PREFIX = "analysis"
#: Where the rounds are too few, exchanges that carry only analyses follow them.
MOST_EXTRA_EXCHANGES = 8
_ENTRY_POINTS = "fedekd.statistics"
_LARGEST = 2.0**88  # that a secure sum can carry


def apart(tensors: Tensors) -> tuple[Tensors, Tensors]:
    """The method's, and the analyses'."""
    riding = {key: value for key, value in tensors.items() if key.startswith(f"{PREFIX}/")}
    return {key: value for key, value in tensors.items() if key not in riding}, riding


def extra_rounds(plan: Plan) -> range:
    """Those exchanges' numbers, which come after that of the closing one."""
    return range(plan.rounds + 2, plan.rounds + 2 + MOST_EXTRA_EXCHANGES)


def why_withheld(settings: Plan, stayed_out: int = 0) -> str | None:
    if settings.privacy.epsilon:
        return "under privacy.epsilon the whole budget goes to the proxy, and no exact count or sum may leave a site"
    if method_for(settings).payload().up == "nothing":
        return "with this method the sites share nothing"
    if stayed_out:
        return (
            f"{stayed_out} site(s) stayed out, and tables without them would give theirs away beside a later run's. "
            "Run again once they have mended or confirmed their data"
        )
    return None


@dataclass(frozen=True)
class Analyses:
    """The server and each site make their own from the plan."""

    by_name: dict[str, Analysis]
    sites: Sequence[str]

    @classmethod
    def of(cls, plan: Plan, stayed_out: int = 0) -> "Analyses":
        found = cls.named_in(plan)
        return found if found and not why_withheld(plan, stayed_out) else cls({}, ())

    @classmethod
    def named_in(cls, plan: Plan) -> "Analyses":
        """Withheld or not. Unlike `of`, this imports no method, so it is safe before a plan is approved."""
        if not isinstance(plan, Settings):
            return cls({}, ())
        return cls({name: _analysis(name)(plan) for name in plan.analyses or ()}, plan.site_names)

    def __bool__(self) -> bool:
        return bool(self.by_name)

    @property
    def statistics(self) -> list[Statistic[Cohort]]:
        return [one for analysis in self.by_name.values() for one in analysis.statistics()]

    def like(self, request: Tensors) -> Tensors:
        """Zeros with the keys and shapes of an answer."""
        return {
            key: torch.zeros((len(self.sites),) * one.by_site + one.shape, dtype=torch.float64)
            for key, one, _ in self._asked(request)
        }

    def answer(self, request: Tensors, cohort: Cohort) -> Tensors:
        """A site fills only its own place in a statistic by site, so that a sum over sites lays them side by side."""
        parts = self.like(request)
        for key, one, given in self._asked(request):
            place = self.sites.index(cohort.site) if one.by_site else ...
            try:
                parts[key][place] = one.at(cohort, given, exposed=cohort.exposed)
            except Exception as error:  # the code may be a user's, and the server must learn which part failed
                raise RefusedError("analysis", f"{key} failed: {type(error).__name__}: {error}") from error
            if not (parts[key].abs() < _LARGEST).all():
                raise RefusedError("analysis", f"{key} holds a value that is not finite, or too large to sum")
        return parts

    def _asked(self, request: Tensors) -> Iterator[tuple[str, Statistic[Cohort], Tensors]]:
        for name, analysis in self.by_name.items():
            if own := group(request, f"{PREFIX}/{name}"):
                for one, wanted in zip(analysis.statistics(), own["wanted"], strict=True):
                    if wanted:
                        yield f"{PREFIX}/{name}/{one.name}", one, group(own, "given")


def _analysis(name: str) -> type[Analysis]:
    if name not in ANALYSES and name not in (known := installed(_ENTRY_POINTS, ANALYSES)):
        raise SettingsError(f"analyses: {name!r} is neither built in nor installed; {suggest(name, known)}")
    if isinstance(found := named(_ENTRY_POINTS, name, ANALYSES), type) and issubclass(found, Analysis):
        return found
    raise SettingsError(f"analyses: {name!r} is not a subclass of fedekd_app.methods.statistics.statistic.Analysis")


class Inquiry:
    """The server's side. Its only state is `totals`, where each lies under a checksum of the stage that asked."""

    def __init__(self, analyses: Analyses, totals: Tensors) -> None:
        self.analyses, self.totals = analyses, totals
        self.finished: dict[str, list[Chapter]] = {}
        self._stages = {name: analysis.stages() for name, analysis in analyses.by_name.items()}
        self._waiting: dict[str, Tensors] = {}
        for name in self._stages:
            self._advance(name, None)

    @property
    def request(self) -> Tensors:
        """Empty once every analysis has finished."""
        return nest({f"{PREFIX}/{name}": stage for name, stage in self._waiting.items()})

    @property
    def unfinished(self) -> list[str]:
        return list(self._waiting)

    def take(self, totals: Tensors) -> None:
        """The sum of every site's answer to `request`."""
        for name, stage in list(self._waiting.items()):
            self.totals |= nest({f"{name}/{checksum(stage)}": (own := group(totals, f"{PREFIX}/{name}"))})
            self._advance(name, own)

    def chapters(self, why_unfinished: str) -> list[Chapter]:
        from fedekd_app.methods.statistics import flow  # it needs pandas, which a lean plug-in lacks

        counts = {step: n for own in self.finished.values() for chapter in own for step, n in chapter.counts.items()}
        return [
            flow.extended(chapter, counts) if chapter.title == flow.TITLE else chapter
            for name in self._stages
            for chapter in self.finished.get(name, [Chapter(name, [f"This analysis is unfinished: {why_unfinished}."])])
        ]

    def _advance(self, name: str, totals: Tensors | None) -> None:
        try:
            while True:
                copies = totals and {key: total.clone() for key, total in totals.items()}
                stage = self._waiting[name] = self._encoded(name, self._stages[name].send(copies))  # type: ignore[arg-type]
                if not (totals := group(self.totals, f"{name}/{checksum(stage)}")):
                    return
        except StopIteration as end:
            self._waiting.pop(name, None)
            self.finished[name] = end.value

    def _encoded(self, name: str, ask: Ask) -> Tensors:
        declared = [one.name for one in self.analyses.by_name[name].statistics()]
        if not ask.names or set(ask.names) - set(declared):
            raise SettingsError(f"analyses: {name!r} asks for {list(ask.names)}, and declares {declared}")
        stage = {"wanted": torch.tensor([one in ask.names for one in declared])} | nest({"given": ask.given})
        return {key: value.to(torch.float64, copy=True).contiguous() for key, value in stage.items()}


def rehearse(analysis: Analysis, cohorts: Sequence[Cohort]) -> list[Chapter]:
    """Every stage in this process, for a test. The cohorts' sites must be those of the analysis's settings."""
    inquiry = Inquiry(analyses := Analyses({"rehearsed": analysis}, analysis.settings.site_names), {})
    while request := inquiry.request:
        inquiry.take(added([analyses.answer(request, cohort) for cohort in cohorts]))
    return inquiry.finished["rehearsed"]


def added(answers: Sequence[Tensors]) -> Tensors:
    return {key: torch.stack([answer[key] for answer in answers]).sum(0) for key in answers[0]}
