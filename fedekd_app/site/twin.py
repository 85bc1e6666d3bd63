"""The local twin: the site's private model as it would have been without the federation."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from fedekd_app import tensorfile
from fedekd_app.methods.base import Turn
from fedekd_app.training.loop import Learner


@dataclass
class Twin:
    """It trains in the rounds in which its site does, on the same batches.

    A study's cells share finished twins through the file at `shared`. While this twin's rounds follow
    that one's, nothing is trained; if they part, it catches up from its own last state.
    """

    learner: Learner
    shared: Path | None
    rounds: list[int] = field(default_factory=list)
    curve: list[float | None] = field(default_factory=list)
    trained: int = 0
    test_outputs: Tensor | None = None

    def advance(self, turn: Turn, validate: Callable[[nn.Module], float | None]) -> None:
        self.rounds.append(turn.round)
        if not self._borrow(closing=turn.round > turn.plan.rounds):
            for round in self.rounds[self.trained :]:
                turn.fit_labels(self.learner, turn.spell(round - 1))
            self.trained = len(self.rounds)
            self.curve.append(validate(self.learner.model))

    def _borrow(self, *, closing: bool) -> bool:
        if not (self.shared and self.shared.exists()):
            return False
        tensors, note = tensorfile.load(self.shared)
        if note["rounds"][: len(self.rounds)] != self.rounds:
            return False
        self.curve = note["curve"][: len(self.rounds)]
        if closing:
            self.learner.model.load_state_dict(tensorfile.group(tensors, "model"))
            self.test_outputs = tensors["test/outputs"]
        return True

    def lend(self, test_outputs: Tensor) -> None:
        if self.shared and not self.shared.exists():
            groups = {"model": self.learner.model.state_dict(), "test": {"outputs": test_outputs}}
            tensorfile.save(self.shared, tensorfile.nest(groups), self.note())

    def note(self) -> dict[str, Any]:
        return {"rounds": self.rounds, "curve": self.curve, "trained": self.trained}
