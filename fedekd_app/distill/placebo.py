"""The control for any claim about the gate."""

from torch import Tensor

from fedekd_app.distill.energies import View, disagreement
from fedekd_app.tasks.task import Task


def misassigned(task: Task, private: View, proxy: View) -> Tensor:
    """Each sample gets its neighbour's energy. Batches are shuffled, so the gate's very weights fall at random."""
    return disagreement(task, private, proxy).roll(1)
