"""Learned trust: what held-out rows say of the proxy, and of the site's own labels.

A label is taken to come from a pool of the two models, or with some chance from nowhere:

    P(y) = (1 − noise) · softmax(sharpness · ((1 − share) · private + share · proxy))_y + noise / classes
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fedekd_app.tasks.task import Task

_SHARES = torch.linspace(0, 1, 7)
_SHARE_ODDS = torch.arange(7.0, 0, -1)  # before any row is seen, the level is then about 1
_SHARPNESSES = torch.tensor([0.35, 0.5, 0.7, 1.0, 1.4, 2.0, 2.8])
_NOISES = torch.arange(8) / 10
_NOISE_ODDS = torch.tensor([63.0] + [1.0] * 7)  # nine to one that the labels are sound
_MOST_ROWS = 2048  # ample for so few numbers


class Trust(NamedTuple):
    """The defaults are what no rows say, and leave the published gate as it is."""

    #: The factor on the gate's weights: 2 · √share, so from 0 to 2.
    level: float = 1.0
    #: The share of the labels that are random.
    noise: float = 0.0


def learn_trust(task: Task, private: Tensor, proxy: Tensor, targets: Tensor) -> Trust:
    """From outputs on rows that neither model learned: a posterior mean, and a median, so that the noise can be 0."""
    stride = math.ceil(len(targets) / _MOST_ROWS)
    private, proxy, targets = (part[::stride].cpu() for part in (private.float(), proxy.float(), targets))
    sharpnesses = _SHARPNESSES if task.has_classes else torch.ones(1)
    repeated = torch.cat([targets] * len(sharpnesses))
    pools = (sharpnesses[:, None, None] * private.lerp(proxy, share) for share in _SHARES)
    losses = torch.stack([task.loss(pool.flatten(0, 1), repeated).view(-1, len(targets)) for pool in pools])
    # Shares × sharpnesses × noises
    evidence = task.evidence(losses.sum(-1, keepdim=True), len(targets))
    if task.exclusive:
        noises, classes = _possible_noises(task, targets, private.shape[1])[:, None], private.shape[1]
        noisy = ((1 - noises) * (-losses[:, :, None]).exp() + noises / classes).log().sum(-1)
        evidence = torch.cat([evidence, noisy], -1)
    odds = _SHARE_ODDS[:, None, None] * _NOISE_ODDS[: evidence.shape[2]]
    posterior = (evidence + odds.log()).flatten().softmax(0).view_as(evidence)
    return Trust(
        level=float(posterior.sum((1, 2)) @ (2 * _SHARES.sqrt())),
        noise=float(_NOISES[(posterior.sum((0, 1)).cumsum(0) < 0.5).sum()]),
    )


def _possible_noises(task: Task, targets: Tensor, classes: int) -> Tensor:
    """Those that explain at most half of the second commonest class. A rare outcome must not pass for noise."""
    runner_up = task.prior(targets, classes).exp().topk(2).values[1]
    return _NOISES[1:][_NOISES[1:] / classes <= runner_up / 2]
