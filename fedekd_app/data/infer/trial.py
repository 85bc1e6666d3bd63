"""Reading each site as a run would, and taking up every question that a run would ask."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fedekd_app.config.loading import validate
from fedekd_app.config.notation import toml_key, toml_value
from fedekd_app.config.sections import Task
from fedekd_app.data.infer.conversions import composed
from fedekd_app.data.infer.draft import Draft
from fedekd_app.data.infer.reversal import reversed_codes
from fedekd_app.data.infer.source import Source
from fedekd_app.data.pool import Pool
from fedekd_app.data.questions import Question, collected_questions, collected_warnings, unanswered
from fedekd_app.data.sources import read_labelled
from fedekd_app.data.validation import distributions, validate_samples
from fedekd_app.data.validation.dictionary import between_sites, outside_the_task
from fedekd_app.data.validation.leakage import consequences_of_the_outcome
from fedekd_app.data.validation.outliers import Distribution
from fedekd_app.errors import DataError

_MOST_PASSES = 12


@dataclass(frozen=True)
class Reading:
    """A site's samples under its settings so far."""

    settings: str
    pool: Pool
    numbers: dict[str, Distribution]
    questions: list[Question]
    warnings: list[str]


@dataclass
class Trial:
    task: Draft
    sources: Sequence[Source]
    cache: Path
    #: Whether the task is the coordinator's, and so not ours to change.
    fixed: bool

    def __post_init__(self) -> None:
        self.readings: dict[str, Reading] = {}

    @property
    def agreed(self) -> Task:
        return validate(Task, self.task.values)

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
                    source.draft.take_up(replace(question, guess={}))

    def _open(self, found: Iterator[tuple[Source, Question]]) -> list[tuple[Source, Question]]:
        return [(source, question) for source, question in found if unanswered([question], source.site)]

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
                pool = source.despite_doubt(lambda: read_labelled(path, task, source.site, self.cache))
                questions += validate_samples(task, source.site, pool, np.arange(len(pool)))
        except DataError as error:
            raise DataError(f"site {source.name}: {error}") from None
        self.readings[source.name] = Reading(settings(), pool, distributions(task, pool), questions, warnings)

    def _take_up(self, source: Source, question: Question) -> None:
        if question.drop and not self.fixed and question.drop not in self.agreed.columns:
            return
        if question.drop and not self.fixed and len(self.agreed.columns) > 1:
            self._drop(question)
        elif question.drop and self.fixed:
            source.draft.take_up(replace(question, text=f"{question.text} If so, the coordinator must take it out."))
        elif question.key in source.draft.questions and self._was_tried(source, question):
            source.draft.take_up(replace(question, guess={}))
        else:
            for name, later in question.guess.get("units", {}).items():
                source.draft.guess("units", {}, "each brings this site's numbers to the task's unit")
                source.draft.values["units"][name] = composed(source, name, later)
            for name, entries in question.guess.get("values", {}).items():
                source.draft.values.get("values", {}).get(name, {}).update(entries)
            source.take_up(question)

    def _was_tried(self, source: Source, question: Question) -> bool:
        """Whether its guess is in the settings already, and has not settled it."""
        return "missing" not in question.guess or question.change in source.draft.questions[question.key]

    def _drop(self, question: Question) -> None:
        name, values = question.drop, self.task.values
        if name in values["numeric"]:
            values["numeric"].remove(name)
            back = f"add {toml_value(name)} to numeric"
        else:
            back = f"add {toml_key(name)} = {toml_value(values['categorical'].pop(name))} to [task.categorical]"
        guess = f"The guess is yes, so it is no input. If it is known at the time of prediction, {back}"
        self.task.ask(name, f"{question.text} {guess}, and {toml_value(question.key)} to each site's confirmed.")

    def _within_sites(self) -> Iterator[tuple[Source, Question]]:
        return ((source, question) for source in self.sources for question in self.readings[source.name].questions)

    def _leaks(self) -> Iterator[tuple[Source, Question]]:
        if (task := self.agreed).columns and not self.fixed:
            pools = [self.readings[source.name].pool for source in self.sources]
            inputs = np.concatenate([pool.inputs for pool in pools]) if pools[1:] else pools[0].inputs
            targets = np.concatenate([pool.targets for pool in pools])
            yield from ((self.sources[0], found) for found in consequences_of_the_outcome(task, inputs, targets))

    def _between_sites(self) -> Iterator[tuple[Source, Question]]:
        by_name = {source.name: source for source in self.sources}
        for name in self.readings[self.sources[0].name].numbers if self.sources[1:] else ():
            for site, question in between_sites(name, {site: self.readings[site].numbers[name] for site in by_name}):
                yield by_name[site], question

    def _reversed(self) -> Iterator[tuple[Source, Question]]:
        pools = [self.readings[source.name].pool for source in self.sources]
        yield from reversed_codes(self.agreed, self.sources, pools) if pools[1:] else ()
