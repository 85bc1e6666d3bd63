"""What learned trust adds to a round of fedekd-plus, beside the published gate.

python benchmarks/learned_trust.py [REPEATS]

A round's time is the CPU time of the sites' joined arms.
"""

import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from statistics import median

from ratios import Row, in_turns, ratio, show

import fedekd_app
from fedekd_app.reporting.folder import RunFolder

COMMON = {
    "twin": False,
    "rounds": 4,
    "data.sites": 2,
    "runtime": {"engine": "direct", "device": "cpu", "threads": 1, "workers": 1},
}
WORK = {
    "CNNs with wrong labels": {"data.name": "digits", "stress.noisy-labels": {"site-0": 0.4, "site-1": 0.4}},
    "a table": {"data.name": "diabetes", "plus.early-stop": False, "personalize.boosting": False, "analyses": []},
}


def a_round(work: dict[str, object], trust: str) -> float:
    with tempfile.TemporaryDirectory() as out:
        run = fedekd_app.run(COMMON | work | {"gate.trust": trust}, out=out, quiet=True)
        rounds = [row["sites"].values() for row in RunFolder(run.path).result()["rounds"]]
    return median(
        sum(site["cpu_seconds"] for site in own) for own in rounds if all("gate_mean" in site for site in own)
    )


def rows(repeats: int = 5) -> Iterator[Row]:
    for name, work in WORK.items():
        times = in_turns(repeats, **{trust: partial(a_round, work, trust) for trust in ("learned", "published")})
        measure = f"A round with learned trust / with the published gate, on {name}"
        yield ratio(measure, times["learned"], times["published"], target="1.1×")


if __name__ == "__main__":
    show(rows(*map(int, sys.argv[1:])))
