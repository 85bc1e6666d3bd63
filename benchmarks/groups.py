"""How often a group is called harmed, by simulation: where none is, and where one is.

python benchmarks/groups.py [--trials N]

Four sites each test two given models on five groups: two sexes, and three bands of age.
"""

import argparse
from dataclasses import replace

import numpy as np
from verdicts import World, draw

from fedekd_app.config.catalogue import task_of
from fedekd_app.evaluation.intervals import HARMED
from fedekd_app.evaluation.metrics import METRICS, Labels
from fedekd_app.evaluation.subgroups import Subgroups, combined

SITES, COMPARED = 4, ("accuracy", "auroc", "log-loss", "rmse", "harrell-c")
GROUPS = {"sex": ["F", "M"], "age": ["young", "middle", "old"]}
SHARES = {"sex": [0.5, 0.5], "age": [0.45, 0.35, 0.2]}
#: Each case's world, its patients a site, and how much further the joined model errs among the old.
CASES = {
    "No harm, 40 patients a site": (World(), 40, 0),
    "No harm, 200": (World(), 200, 0),
    "No harm, 1,000": (World(), 1000, 0),
    "No harm, 200, one in eight positive": (World(prevalence=0.125), 200, 0),
    "No harm, 200, up to five samples a patient": (World(samples=5), 200, 0),
    "The old are harmed, 200": (World(), 200, 1.2),
    "The old are harmed, 1,000": (World(), 1000, 1.2),
}


def task_for(metric):
    kinds = {
        "rmse": {"kind": "regression"},
        "harrell-c": {"kind": "survival", "time": "days", "event": "died", "horizons": [1]},
    }
    return task_of(kinds.get(metric, {"classes": ["no", "yes"]}) | {"metric": metric, "groups": GROUPS})


def site(task, world, patients, harm, rng):
    """The two models are equally good, but for `harm`."""
    labels, joined, alone = draw(world, task.metric, patients, rng, 0.6)
    columns = {name: rng.choice(GROUPS[name], patients, p=SHARES[name])[labels.patients] for name in GROUPS}
    joined[:, -1] += harm * rng.normal(size=patients)[labels.patients] * (columns["age"] == "old")
    if task.kind == "survival":
        times = (rng.exponential(size=patients), rng.exponential(2, patients))
        event, censored = times[0][labels.patients] / (1 + 4 * labels.targets), times[1][labels.patients]
        labels = Labels(task, np.stack([np.minimum(event, censored), event <= censored], 1), patients=labels.patients)
        joined, alone = joined[:, 1:], alone[:, 1:]
    return Subgroups(task, replace(labels, task=task), {"final": joined, "alone": alone}, columns)


def rates(metric, world, patients, harm, trials):
    """The shares that call a group harmed: of sites, of sites with no allowance for many groups, and of runs."""
    task, rng, found = task_for(metric), np.random.default_rng(patients), []

    def alarm(results):
        return any(one.verdict == HARMED and (one.level == "old" or not harm) for one in results)

    def unadjusted(own):
        groups = [("age", "old")] if harm else [(name, level) for name in GROUPS for level in GROUPS[name]]
        differences = (own.measure(own.columns[name] == level).difference for name, level in groups)
        return any(
            one and one.interval and max(METRICS[metric].sign * end for end in one.interval) < 0 for one in differences
        )

    for _ in range(trials):
        sites = [site(task, world, patients, harm, rng) for _ in range(SITES)]
        alarms, totals = [alarm(own.results()) for own in sites], sum(own.sums(exposed=False) for own in sites)
        found.append([np.mean([*map(unadjusted, sites)]), np.mean(alarms), any(alarms), alarm(combined(task, totals))])
    return 100 * np.mean(found, 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=200)
    trials = parser.parse_args().trials
    found = {name: [rates(metric, *case, trials) for metric in COMPARED] for name, case in CASES.items()}
    cells = {"A site": "{0:.1f} → {1:.1f}", "Any of the four sites": "{2:.1f}", "The combined groups": "{3:.1f}"}
    for title, cell in cells.items():
        print(f"\n| {title}, in % | {' | '.join(f'`{name}`' for name in COMPARED)} |\n|---{'|--:' * len(COMPARED)}|")
        for name, row in found.items():
            print(f"| {name} | {' | '.join(cell.format(*own) for own in row)} |")
