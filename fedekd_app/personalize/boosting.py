"""Gradient boosting on a task's own slope, tuned by cross-validation. Every fold is fitted in one batch.

The trees are oblivious, as CatBoost's are (Prokhorenkova et al., 2018), with Newton steps for leaves. The model is the
mean of the folds' models. How many trees count is a posterior mean, by the held-out loss.
"""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedekd_app.config.sections import SMALLEST_CELL
from fedekd_app.models.trees import Trees
from fedekd_app.tasks.task import EPSILON, Task
from fedekd_app.training.linear import FOLDS
from fedekd_app.training.vectors import Vectors

_DEPTH = 4
_RATE = 0.3  # of a Newton step
_SHRINKAGE = 25  # a leaf's value is shrunk as if by about this many more rows, with nothing to learn
_MOST_TREES = 300
_PATIENCE = 10
_QUANTILES = 31
_MOST_QUESTIONS = 128  # that one tree chooses among, so that its cost does not grow with the columns


class Boosted(NamedTuple):
    #: What they add to the start.
    trees: Trees
    #: Each row's start, plus what the fold that held it out adds.
    held_out: Tensor


class _Questions(NamedTuple):
    columns: np.ndarray
    thresholds: np.ndarray
    #: Questions × rows.
    answers: np.ndarray


class _Tree(NamedTuple):
    """One for each fold: its questions' numbers, and its leaves × outputs."""

    asked: np.ndarray
    leaves: np.ndarray
    held_out: np.ndarray


def boost(vectors: Vectors, task: Task, start: Tensor | None = None) -> Boosted:
    """From these outputs on each row, or else from the prior, which the trees then hold."""
    targets, prior = vectors.targets, task.prior(vectors.targets, task.outputs)
    used = (vectors.folds != torch.arange(FOLDS)[:, None])[:, None].float()

    def derivatives(outputs: Tensor) -> Tensor:
        return torch.cat([task.slope(outputs, targets, used), task.weight(outputs, targets, used)], 1)

    def evidence(outputs: np.ndarray) -> float:
        return float(task.evidence(task.loss(torch.from_numpy(outputs), targets).double().sum(), len(targets)))

    first = (prior.expand(len(targets), -1) if start is None else start).numpy().copy()
    questions, trees, evidences = _questions(vectors.inputs.numpy()), list[_Tree](), [evidence(first)]
    for tree in islice(_grown(questions, vectors.folds.numpy(), first, derivatives), _MOST_TREES):
        trees.append(tree)
        evidences.append(evidence(tree.held_out))
        if len(trees) >= _PATIENCE + 1.2 * np.argmax(evidences):
            break
    # A start that is a model already has even odds of needing no tree.
    odds = torch.tensor([1.0 if start is None else len(trees), *[1.0] * len(trees)])
    stops = (torch.tensor(evidences, dtype=torch.float64) + odds.log()).softmax(0).float().numpy()
    counted = stops[::-1].cumsum()[::-1][1:]
    kept = max(1, int((counted > 1e-4).sum()))
    asked = np.concatenate([tree.asked for tree in trees[:kept]])
    leaves = np.concatenate([share / FOLDS * tree.leaves for share, tree in zip(counted[:kept], trees, strict=False)])
    leaves[0] += prior.numpy() if start is None else 0
    held_out = sum((share * tree.held_out for share, tree in zip(stops[1:], trees, strict=True)), stops[0] * first)
    model = Trees(*map(torch.from_numpy, (questions.columns[asked], questions.thresholds[asked], leaves)))
    return Boosted(model, torch.from_numpy(held_out))


def _questions(inputs: np.ndarray) -> _Questions:
    """Whether an input is above one of its quantiles. The first splits nothing, and serves where no other can."""
    rows = len(inputs)
    quantiles = np.sort(inputs, 0)[np.arange(_QUANTILES + 1) * rows // (_QUANTILES + 1)]
    distinct = np.diff(quantiles, axis=0, prepend=-np.inf) > 0
    columns = np.append(0, distinct.nonzero()[1])
    thresholds = np.append(np.finfo(np.float32).max, quantiles[distinct])
    answers = np.stack([inputs[:, column] > threshold for column, threshold in zip(columns, thresholds, strict=True)])
    above = answers.sum(1)
    useful = np.append(True, np.minimum(above, rows - above)[1:] >= SMALLEST_CELL)
    return _Questions(columns[useful], thresholds[useful], answers[useful])


def _grown(
    questions: _Questions, folds: np.ndarray, start: np.ndarray, derivatives: Callable[[Tensor], Tensor]
) -> Iterator[_Tree]:
    rng, each, rows = np.random.default_rng(0), np.arange(FOLDS)[:, None], np.arange(len(folds))
    outputs = torch.from_numpy(np.tile(start.T, (FOLDS, 1, 1)))
    shrinkage = _SHRINKAGE * float(derivatives(outputs).chunk(2, 1)[1].mean()) + EPSILON
    while True:
        offered = rng.permutation(len(questions.columns))[: min(_MOST_QUESTIONS, len(questions.columns) // 2 + 1)]
        asked, leaves, leaf = _tree(questions.answers[offered], derivatives(outputs).numpy(), shrinkage)
        outputs += torch.from_numpy(leaves[each, leaf]).mT
        yield _Tree(offered[asked], leaves, outputs.numpy()[folds, :, rows])


def _tree(answers: np.ndarray, sums: np.ndarray, shrinkage: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each fold's questions, its leaves, and each row's leaf. `sums` is folds × (slopes, then curvatures) × rows."""
    folds, outputs, rows = len(sums), sums.shape[1] // 2, sums.shape[2]
    above, leaf, asked = answers.astype(np.float32).T, np.zeros((folds, rows), np.int64), []
    for depth in range(_DEPTH):
        by_leaf = (leaf[:, None] == np.arange(2**depth)[:, None])[:, :, None] * sums[:, None]
        right = (by_leaf.reshape(-1, rows) @ above).reshape(*by_leaf.shape[:3], -1)
        # Folds × leaves × sides × sums × questions.
        sides = np.stack([by_leaf.sum(-1, keepdims=True) - right, right], 2)
        slopes, curvatures = sides[..., :outputs, :], sides[..., outputs:, :]
        steps = -slopes / (curvatures + shrinkage)
        asked.append((slopes * steps).sum((1, 2, 3)).argmin(1))
        leaf = 2 * leaf + answers[asked[-1]]
    leaves = steps[np.arange(folds), ..., asked[-1]].reshape(folds, -1, outputs)
    # A softmax's outputs move against one another, which doubles a step.
    return np.stack(asked, 1), _RATE / min(outputs, 2) * leaves, leaf
