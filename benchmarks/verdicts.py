"""How often a verdict is decided when joined and alone are truly equal, by simulation. At most 5% should be.

python benchmarks/verdicts.py [--trials 1000]
"""

import argparse
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.optimize import brentq

from fedekd_app.config.catalogue import TASK_METRICS
from fedekd_app.evaluation.intervals import UNCLEAR, compare, mean_difference, verdict
from fedekd_app.evaluation.metrics import METRICS, Labels, UndefinedError

SIZES = (10, 20, 40, 100, 400)
_POPULATION = 400_000


@dataclass(frozen=True)
class World:
    """Patients, and two models whose errors are partly shared."""

    #: The share of the rarer class.
    prevalence: float = 0.5
    #: The most samples that a patient has. One patient's samples err alike.
    samples: int = 1
    #: Whether the two models err in different ways, and not just on different patients.
    unlike: bool = False
    sites: int = 1
    #: With more than one, the task is multi-label, and one label in five is masked.
    labels: int = 1


WORLDS = {
    "alike models": World(),
    "one patient in eight is positive": World(prevalence=0.125),
    "up to five samples a patient": World(samples=5),
    "unlike models": World(unlike=True),
    "the mean of four sites": World(sites=4),
    "the mean of four sites, unlike models": World(unlike=True, sites=4),
    "four labels, each in one patient in eight": World(prevalence=0.125, samples=2, labels=4),
}


def draw(world, metric, patients, rng, noise):
    """Labels and the two arms' outputs. `noise` is the size of the second model's own errors."""
    patient = np.repeat(np.arange(patients), rng.integers(1, world.samples + 1, patients))
    if world.labels == 1:
        return draw_label(world, metric, patient, rng, noise)
    labels, *arms = zip(*(draw_label(world, metric, patient, rng, noise) for _ in range(world.labels)), strict=True)
    targets = np.stack([one.targets for one in labels], 1)
    masked = np.where(rng.random(targets.shape) < 0.2, np.nan, targets)
    return Labels("multi-label", masked, patients=patient), *(np.stack(arm, 1)[..., 1] for arm in arms)


def draw_label(world, metric, patient, rng, noise):
    patients = patient[-1] + 1
    positive = (rng.random(patients) < world.prevalence)[patient]
    common, first, second = rng.normal(size=(3, patients))[:, patient] + 0.3 * rng.normal(size=(3, len(patient)))
    boldness = 1.0
    if world.unlike:  # the first is the bolder, and is now and then badly wrong
        first, boldness = first * np.where(rng.random(patients) < 0.1, 2.5, 0.5)[patient], 1.5
    errors = (common + 0.6 * first, common + noise * second)
    if metric in ("rmse", "mae"):
        return Labels("regression", 2.0 * positive, patients=patient), *((2.0 * positive + e)[:, None] for e in errors)
    logits = (boldness * (2.0 * positive - 1 + errors[0]), 2.0 * positive - 1 + errors[1])
    return Labels("classification", positive.astype(int), patients=patient), *(np.stack([0 * z, z], 1) for z in logits)


@cache
def equal_noise(world, metric):
    """The second model's noise at which the two are equally good."""

    def gap(noise):
        labels, joined, alone = draw(world, metric, _POPULATION, np.random.default_rng(0), noise)
        return METRICS[metric].of(labels, joined) - METRICS[metric].of(labels, alone)

    return brentq(gap, 0.05, 3, xtol=1e-3) if world.unlike else 0.6


def decided(world, metric, patients, trials, noise=None):
    """The share of verdicts that are "helped" or "harmed", among those whose metric is defined."""
    rng, noise, verdicts = np.random.default_rng(patients), noise or equal_noise(world, metric), []
    while len(verdicts) < trials:
        try:
            sites = [compare(METRICS[metric], *draw(world, metric, patients, rng, noise)) for _ in range(world.sites)]
        except UndefinedError:
            continue
        verdicts.append(verdict(METRICS[metric], mean_difference(sites).interval))
    return 1 - verdicts.count(UNCLEAR) / trials


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    trials = parser.parse_args().trials
    print(f"| Percent decided at {' / '.join(map(str, SIZES))} patients a site | " + " | ".join(METRICS) + " |")
    print("|---" + "|--:" * len(METRICS) + "|")
    for name, world in WORLDS.items():
        suited = METRICS if world.labels == 1 else TASK_METRICS["multi-label"]
        rates = (
            [decided(world, metric, size, trials) for size in SIZES] if metric in suited else [] for metric in METRICS
        )
        print(
            f"| {name} | " + " | ".join(" / ".join(f"{100 * x:.1f}" for x in row) for row in rates) + " |", flush=True
        )
