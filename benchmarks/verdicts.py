"""How often a verdict is false, by simulation. At most 5% should be.

python benchmarks/verdicts.py [split | folds] [--trials N]

`split` tests two given models once. `folds` trains the models too, since it is training that ties folds together.
"""

import argparse
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import logit, ndtr

from fedekd_app.distill import CLASSIFICATION, MULTI_LABEL, REGRESSION
from fedekd_app.evaluation.clinical import RATES, diagnostics
from fedekd_app.evaluation.intervals import HELPED, UNCLEAR, compare, mean_difference, verdict
from fedekd_app.evaluation.metrics import METRICS, Labels, UndefinedError

SIZES = (10, 20, 40, 100, 400)
_POPULATION = 400_000
#: Where the inputs say nothing, the true Δ in these is zero. In a loss it is not, since pooling fits less noise.
CHANCE, LOSSES = ("balanced-accuracy", "auroc"), ("log-loss", "rmse", "mae")
_TARGET_NOISE = 0.5
_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(16)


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
    return Labels(MULTI_LABEL, masked, patients=patient), *(np.stack(arm, 1)[..., 1] for arm in arms)


def draw_label(world, metric, patient, rng, noise):
    patients = patient[-1] + 1
    positive = (rng.random(patients) < world.prevalence)[patient]
    common, first, second = rng.normal(size=(3, patients))[:, patient] + 0.3 * rng.normal(size=(3, len(patient)))
    boldness = 1.0
    if world.unlike:  # the first is the bolder, and is now and then badly wrong
        first, boldness = first * np.where(rng.random(patients) < 0.1, 2.5, 0.5)[patient], 1.5
    errors = (common + 0.6 * first, common + noise * second)
    if metric in ("rmse", "mae"):
        return Labels(REGRESSION, 2.0 * positive, patients=patient), *((2.0 * positive + e)[:, None] for e in errors)
    logits = (boldness * (2.0 * positive - 1 + errors[0]), 2.0 * positive - 1 + errors[1])
    return Labels(CLASSIFICATION, positive.astype(int), patients=patient), *(np.stack([0 * z, z], 1) for z in logits)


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


@dataclass(frozen=True)
class Study:
    """Sites that fit ridge models under cross-validation. Inputs are normal, and the classes differ in their mean."""

    #: The distance between the classes' means. At 0 the inputs say nothing, and at 1 the best AUROC is 0.76.
    signal: float = 0.0
    sites: int = 4
    patients: int = 200
    inputs: int = 10
    folds: int = 5
    penalty: float = 10
    prevalence: float = 0.5
    #: Whether each patient's fold is drawn by itself, as under ε. Otherwise folds are stratified.
    hashed: bool = False
    #: How far each site's signal lies from the common one.
    spread: float = 0.0
    #: Whether both arms pool the sites, each on its own half of the inputs, so that neither is the better.
    halves: bool = False


STUDIES = {
    "Noise": Study(),
    "Noise, hashed folds": Study(hashed=True),
    "Noise, hashed folds, heavy penalty": Study(hashed=True, penalty=500),
    "Noise, 2 sites, 2 folds": Study(sites=2, folds=2),
    "Noise, 2 sites, 10 hashed folds": Study(sites=2, folds=10, hashed=True),
    "Noise, 8 sites of 100": Study(sites=8, patients=100),
    "Noise, 20 sites of 40": Study(sites=20, patients=40),
    "Noise, 2 sites of 400, 50 inputs": Study(sites=2, patients=400, inputs=50),
    "Noise, 2 sites of 1,000, 1 input, 10 folds": Study(sites=2, patients=1000, inputs=1, folds=10),
    "Noise, 2 sites of 400, 5% positive, hashed": Study(sites=2, patients=400, prevalence=0.05, hashed=True),
    "Signal, equal arms, 2 sites": Study(1, sites=2, halves=True),
    "Gain": Study(1),
    "Gain, 4 sites of 100, 30 inputs": Study(1.5, patients=100, inputs=30),
    "Gain, 2 sites of 1,500": Study(1, sites=2, patients=1500),
    "Gain, 2 sites of 600, 5% positive": Study(1.5, sites=2, patients=600, prevalence=0.05),
    "Unlike sites, 2": Study(1, sites=2, spread=0.7),
}
COMPARED = (
    "Noise",
    "Noise, hashed folds",
    "Noise, hashed folds, heavy penalty",
    "Gain",
    "Gain, 4 sites of 100, 30 inputs",
    "Gain, 2 sites of 600, 5% positive",
)


class Rates(NamedTuple):
    missed: float
    decided: float
    helped: float


class Arm(NamedTuple):
    """A site's models, one a fold. The last axis is for the log odds, and for the regression on a noisy class."""

    #: Patients × 2, each by the model that did not see that patient.
    outputs: np.ndarray
    #: Folds × classes × 2: for new patients the outputs are normal, with these means and standard deviations.
    means: np.ndarray
    deviations: np.ndarray
    #: By fold, the log odds of the class among the training rows.
    prior: np.ndarray


def cross_validate(study, rng):
    """For each site: its classes, regression targets and folds, and its joined, alone and previous arms."""
    shape, count = (study.sites, study.patients), study.folds
    positive = rng.random(shape) < study.prevalence
    centres = (study.signal + study.spread * rng.normal(size=(study.sites, 1, study.inputs))) / study.inputs**0.5
    x = rng.normal(size=(*shape, study.inputs)) + positive[..., None] * centres
    y = np.stack([positive, positive + _TARGET_NOISE * rng.normal(size=shape)], -1)
    dealt = (positive + rng.random(shape)).argsort().argsort() % count
    fold = rng.integers(count, size=shape) if study.hashed else dealt
    training = fold[:, None] != np.arange(count)[:, None]

    def ridge(rows, columns=1.0, pooled=False):
        """Each site keeps its own intercept. Axes are sites, folds, and then rows or inputs."""
        mean_x, mean_y = (rows @ values / rows.sum(-1, keepdims=True) for values in (x, y))
        centred = (x[:, None] - mean_x[:, :, None]) * rows[..., None] * columns
        gram, moments = centred.mT @ centred, centred.mT @ y[:, None]
        if pooled:
            gram, moments = gram.sum(0, keepdims=True), moments.sum(0, keepdims=True)
        slopes = np.linalg.solve(gram + (study.penalty + study.inputs) * np.eye(study.inputs), moments)
        share = mean_y[..., 0].clip(0.005, 0.995)
        slopes = slopes / np.stack([share * (1 - share), np.ones_like(share)], -1)[:, :, None]
        offsets = np.stack([logit(share), mean_y[..., 1]], -1)[:, :, None] - mean_x[:, :, None] @ slopes
        outputs = ((x[:, None] @ slopes + offsets) * ~training[..., None]).sum(1)
        means = offsets + np.arange(2)[:, None] * (centres[:, None] @ slopes)
        return map(Arm, outputs, means, np.linalg.norm(slopes, axis=2, keepdims=True) + 1e-12, logit(share))

    even = np.arange(study.inputs) % 2
    joined = ridge(training, even if study.halves else 1.0, pooled=True)
    alone = ridge(training, 1 - even, pooled=True) if study.halves else ridge(training)
    previous = ridge(training & (np.arange(study.patients) < 0.7 * study.patients))
    return zip(positive.astype(int), y[..., 1], fold, joined, alone, previous, strict=True)


def true_scores(study, arm):
    """What the folds' models would score on endlessly many new patients."""
    mix, side = np.array([1 - study.prevalence, study.prevalence]), np.array([-1, 1])
    odds, spread = arm.means[..., 0], arm.deviations[..., 0]
    specificity, sensitivity = rates = ndtr(side * (odds - arm.prior[:, None]) / spread).mean(0)
    agreed, called = rates @ mix, mix @ [1 - specificity, sensitivity]
    by_chance = mix @ [1 - called, called]
    losses = np.logaddexp(0, -side[:, None] * (odds[..., None] + spread[..., None] * _NODES)) @ _WEIGHTS
    bias, error = arm.means[..., 1] - [0, 1], np.hypot(arm.deviations[..., 1], _TARGET_NOISE)
    absolute = error * np.exp(-((bias / error) ** 2) / 2) * (2 / np.pi) ** 0.5 + bias * (2 * ndtr(bias / error) - 1)
    return {
        "accuracy": ndtr(side * odds / spread).mean(0) @ mix,
        "balanced-accuracy": rates.mean(),
        "auroc": ndtr(odds @ side / spread[:, 0] / 2**0.5).mean(),
        "log-loss": losses.mean(0) @ mix / _WEIGHTS.sum(),
        "kappa": (agreed - by_chance) / (1 - by_chance),
        "rmse": ((bias**2 + error**2).mean(0) @ mix) ** 0.5,
        "mae": absolute.mean(0) @ mix,
        "sensitivity": sensitivity,
        "specificity": specificity,
        "ppv": mix[1] * sensitivity / called,
        "npv": mix[0] * specificity / (1 - called),
    }


def outputs_for(metric, arm, fold):
    """Balanced accuracy and κ, like the rates, call a class that is likelier than it is common."""
    if metric in ("rmse", "mae"):
        return arm.outputs[:, 1:]
    odds = arm.outputs[:, 0] - (arm.prior[fold] if metric in ("balanced-accuracy", "kappa") else 0)
    return np.stack([0 * odds, odds], 1)


def one_run(study, rng, metrics, told):
    """Each interval of one run, with the truth: as (whose, metric, interval, truth). `told` is of the folds."""
    sites = defaultdict(list)
    for index, (classes, targets, fold, *arms) in enumerate(cross_validate(study, rng)):
        truths = [true_scores(study, arm) for arm in arms[: 2 if index else 3]]
        classified = Labels(CLASSIFICATION, classes, folds=fold if told else None)
        regressed = replace(classified, task=REGRESSION, targets=targets)
        compared = {"site": (0, 1, slice(None))}
        if not index:
            compared |= {"group": (0, 1, slice(None, None, 2)), "previous": (1, 2, slice(None))}
            outputs = outputs_for("kappa", arms[0], fold)
            for name, interval in diagnostics(classified, outputs, outputs.argmax(1), 1)["intervals"].items():
                yield "clinical", name, interval, truths[0][name]
        for metric, (whose, (ours, theirs, rows)) in product(metrics, compared.items()):
            labels = (regressed if metric in ("rmse", "mae") else classified)[rows]
            with suppress(UndefinedError):
                pair = (outputs_for(metric, arms[arm], fold)[rows] for arm in (ours, theirs))
                found, truth = compare(METRICS[metric], labels, *pair), truths[ours][metric] - truths[theirs][metric]
                sites[whose, metric].append((found, truth))
                yield whose, metric, found.interval, truth
    for metric in metrics:
        if len(sites["site", metric]) == study.sites:
            found, truths = zip(*sites["site", metric], strict=True)
            yield "federation", metric, mean_difference(found).interval, np.mean(truths)


def simulate(study, trials, seed, metrics=tuple(METRICS), told=True):
    """By whose interval and its metric: the share that miss the truth, that give a verdict, and that say "helped"."""
    rng, outcomes = np.random.default_rng([seed, *repr(study).encode()]), defaultdict(list)
    for _ in range(trials):
        for whose, metric, (low, high), truth in one_run(study, rng, metrics, told):
            said = UNCLEAR if whose == "clinical" else verdict(METRICS[metric], (low, high))
            outcomes[whose, metric].append((not low - 1e-12 <= truth <= high + 1e-12, said != UNCLEAR, said == HELPED))
    return {key: Rates(*np.mean(rows, 0)) for key, rows in outcomes.items()}


def print_table(title, columns, rows):
    print(f"\n| {title} | " + " | ".join(columns) + " |\n|---" + "|--:" * len(columns) + "|")
    for name, cells in rows:
        print(f"| {name} | " + " | ".join(cells) + " |", flush=True)


def percent(rates, between=" / "):
    return between.join(f"{100 * rate:.1f}" for rate in rates)


def one_split(trials):
    def cells(world):
        suited = METRICS if world.labels == 1 else MULTI_LABEL.metrics
        return (percent(decided(world, name, size, trials) for size in SIZES if name in suited) for name in METRICS)

    title = f"Percent decided at {' / '.join(map(str, SIZES))} patients a site"
    print_table(title, METRICS, ((name, cells(world)) for name, world in WORLDS.items()))


def under_folds(trials, seed):
    """An arrow goes from the intervals that take no account of folds to the product's, on the same runs."""
    now = {name: simulate(study, trials, seed) for name, study in STUDIES.items()}
    naive = {name: simulate(STUDIES[name], trials, seed, told=False) for name in COMPARED}

    def table(title, whose, field, columns, names=STUDIES):
        def cell(name, column):
            return percent((getattr(own[name][whose, column], field) for own in (naive, now) if name in own), " → ")

        print_table(title, columns, ((name, [cell(name, column) for column in columns]) for name in names))

    gains = [name for name in COMPARED if STUDIES[name].signal and not STUDIES[name].halves]
    nulls = [name for name, study in STUDIES.items() if study.halves or not study.signal]
    table("Percent of the federation's verdicts decided, with no true gain", "federation", "decided", CHANCE, nulls)
    table("The same, on a loss", "federation", "decided", LOSSES, [name for name in nulls if STUDIES[name].halves])
    for whose in ("federation", "site", "group", "previous"):
        table(f"Percent of intervals that miss the true Δ: {whose}", whose, "missed", METRICS)
    table("Percent of a site's intervals that miss the true figure", "clinical", "missed", ("auroc", *RATES))
    for whose in ("federation", "site"):
        table(f"Percent helped, with a true gain: {whose}", whose, "helped", METRICS, gains)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("design", choices=("split", "folds"), nargs="?", default="split")
    parser.add_argument("--trials", type=int, help="1,000 for split, and 500 for folds")
    parser.add_argument("--seed", type=int, default=2026, help="for folds")
    options = parser.parse_args()
    if options.design == "split":
        one_split(options.trials or 1000)
    else:
        under_folds(options.trials or 500, options.seed)
