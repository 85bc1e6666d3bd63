"""Reading each site as a run would, and taking up every question that a run would ask."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fedekd_app.config.loading import read_task
from fedekd_app.config.notation import toml_key, toml_value
from fedekd_app.data.infer.draft import Draft
from fedekd_app.data.infer.harmonization.conversions import composed
from fedekd_app.data.infer.harmonization.reversal import reversed_codes
from fedekd_app.data.infer.source import Source
from fedekd_app.data.pool import Pool
from fedekd_app.data.questions import Question, collected_questions, collected_warnings, unanswered
from fedekd_app.data.sources import read_labelled
from fedekd_app.data.tables.own_columns import own_columns
from fedekd_app.data.tables.rows import narrowed
from fedekd_app.data.validation import distributions, validate_samples
from fedekd_app.data.validation.dictionary import between_sites, outside_the_task
from fedekd_app.data.validation.leakage import consequences_of_the_outcome
from fedekd_app.data.validation.outliers import Distribution
from fedekd_app.errors import DataError
from fedekd_app.tasks.task import Task

_MOST_PASSES = 12


@dataclass(frozen=True)
class Reading:
    """A site's samples under its settings so far."""

    settings: str
    #: With the site's own columns.
    task: Task
    pool: Pool
    numbers: dict[str, Distribution]
    questions: list[Question]
    warnings: list[str]

    def under(self, task: Task) -> Pool:
        """With only this task's columns."""
        return replace(self.pool, inputs=narrowed(self.task, task, self.pool.inputs))


@dataclass
class Trial:
    task: Draft
    sources: Sequence[Source]
    cache: Path
    #: Whether the task is the coordinator's, and so not ours to change.
    fixed: bool

    def __post_init__(self) -> None:
        self.readings: dict[str, Reading] = {}
        self._dropped: set[str] = set()

    @property
    def agreed(self) -> Task:
        return read_task(self.task.values)

    @property
    def shared_numbers(self) -> list[str]:
        """The task's numeric columns, and a regression's target."""
        first = self.sources[0]
        return [name for name in self.readings[first.name].numbers if name not in first.site.own_columns]

    def settle(self) -> None:
        """One answer can uncover the next question, as a code for no value hides a second unit."""
        for _ in range(_MOST_PASSES):
            for source in self.sources:
                self._read(source)
            stages = (self._within_sites, self._leaks, self._between_sites, self._reversed)
            if not (found := next((own for stage in stages if (own := self._open(stage()))), [])):
                return
            for source, question in found:
                self._take_up(source, question)
        raise DataError(f"site {found[0][0].name}: {found[0][1]}")

    def hold_to_the_task(self) -> None:
        """Once it has its ranges. They come from these very numbers, so what is left to doubt is as it should be."""
        task = self.agreed
        for source in self.sources:
            for name, column in self.readings[source.name].numbers.items():
                for question in unanswered(outside_the_task(task, name, column), source.site):
                    if name in source.site.units:  # a doubt that our own guess may have caused
                        source.leave_open(question)
                    else:
                        source.draft.take_up(replace(question, guess={}))

    def _open(self, found: Iterator[tuple[Source, Question]]) -> list[tuple[Source, Question]]:
        return [(source, question) for source, question in found if source.is_new(question)]

    def _read(self, source: Source) -> None:
        task = self.agreed

        def settings() -> str:
            return repr((task, source.site.model_dump(exclude={"confirmed"})))

        if source.name in self.readings and self.readings[source.name].settings == settings():
            return
        source.skip_unlabelled(task)
        path = source.site.data
        assert path
        try:
            with collected_warnings() as warnings, collected_questions() as questions:
                own = task.with_columns(source.despite_doubt(lambda: own_columns(task, source.site)))
                pool = source.despite_doubt(lambda: read_labelled(path, own, source.site, self.cache))
                questions += validate_samples(own, source.site, pool, np.arange(len(pool)))
        except DataError as error:
            raise DataError(f"site {source.name}: {error}") from None
        self.readings[source.name] = Reading(settings(), own, pool, distributions(own, pool), questions, warnings)

    def _take_up(self, source: Source, question: Question) -> None:
        name, _, doubt = question.key.rpartition(": ")
        if name in self._dropped:
            return
        if self._was_tried(source, question):
            if doubt not in ("units", "outliers"):
                source.leave_open(question)
                return
            source.draft.values.get("units", {}).pop(name, None)
            first = source.draft.withdraw(question.key)
            failed = f"Even {first.change} leaves it unlike the rest. Is it another thing here?"
            question = Question(question.key, f"{first.text} {failed}", drop=name)
        if question.drop and question.drop not in self._dropped:
            if question.drop in source.site.own_columns:
                self._drop_own(source, question)
            elif not self.fixed and question.drop in self.agreed.columns and len(self.agreed.columns) > 1:
                self._drop(source, question)
            elif not question.guess:
                source.leave_open(question)
        for name, later in question.guess.get("units", {}).items():
            source.draft.guess("units", {}, "each brings this site's numbers to the task's unit")
            source.draft.values["units"][name] = composed(source, name, later)
        for name, entries in question.guess.get("values", {}).items():
            source.draft.values.get("values", {}).get(name, {}).update(entries)
        if question.guess or not question.drop:
            source.take_up(question)

    def _was_tried(self, source: Source, question: Question) -> bool:
        """Whether such a guess is in the settings already, and has not settled it."""
        if not (earlier := source.draft.tried.get(question.key)):
            return False
        return earlier.guess == question.guess or "missing" not in {*question.guess, *earlier.guess}

    def _drop(self, source: Source, question: Question) -> None:
        name, values = question.drop, self.task.values
        self._dropped.add(name)
        for other in (other for other in self.sources if name in other.site.lacks):
            other.draft.values["lacks"] = [own for own in other.site.lacks if own != name]
        if name in values["numeric"]:
            values["numeric"].remove(name)
            back = f"add {toml_value(name)} to numeric"
        else:
            back = f"add {toml_key(name)} = {toml_value(values['categorical'].pop(name))} to [task.categorical]"
        where = "" if question.key.endswith("known beforehand") else f"Site {source.name}: "
        confirm = "" if question.guess else f", and {toml_value(question.key)} to each site's confirmed"
        self.task.ask(name, f"{where}{question.text} The guess is yes, so it is no input. If not, {back}{confirm}.")

    def _drop_own(self, source: Source, question: Question) -> None:
        self._dropped.add(name := question.drop)
        source.draft.values["own-columns"] = [own for own in source.site.own_columns if own != name]
        confirm = "" if question.guess else f", and {toml_value(question.key)} to confirmed"
        back = f"add {toml_value(name)} to own-columns{confirm}"
        source.draft.ask(name, f"{question.text} The guess is yes, so it is no input. If not, {back}.")

    def _within_sites(self) -> Iterator[tuple[Source, Question]]:
        return ((source, question) for source in self.sources for question in self.readings[source.name].questions)

    def _leaks(self) -> Iterator[tuple[Source, Question]]:
        if (task := self.agreed).columns and not self.fixed:
            pools = [self.readings[source.name].under(task) for source in self.sources]
            inputs = np.concatenate([pool.inputs for pool in pools]) if pools[1:] else pools[0].inputs
            targets = np.concatenate([pool.targets for pool in pools])
            yield from (
                (self.sources[0], found)
                for found in consequences_of_the_outcome(task.coarse, inputs, task.coarsened(targets))
            )
        for source in (source for source in self.sources if source.site.own_columns):
            own = self.readings[source.name]
            found = consequences_of_the_outcome(own.task, own.pool.inputs, own.pool.targets)
            yield from ((source, question) for question in found if _is_about(question, source.site.own_columns))

    def _between_sites(self) -> Iterator[tuple[Source, Question]]:
        by_name = {source.name: source for source in self.sources}
        for name in self.shared_numbers if self.sources[1:] else ():
            for site, question in between_sites(name, {site: self.readings[site].numbers[name] for site in by_name}):
                yield by_name[site], question

    def _reversed(self) -> Iterator[tuple[Source, Question]]:
        task = self.agreed
        pools = [self.readings[source.name].under(task) for source in self.sources]
        pools = [replace(pool, targets=task.coarsened(pool.targets)) for pool in pools]
        yield from reversed_codes(task.coarse, self.sources, pools) if pools[1:] else ()


def _is_about(question: Question, columns: Sequence[str]) -> bool:
    name, _, _ = question.key.rpartition(": ")
    return name in columns if name else any(column in question.text for column in columns)
