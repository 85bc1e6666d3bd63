"""Who gains, in a user's own app."""

import json
import math

import pytest
import torch
from support import round_of, site_of
from test_plugin_apps import BY_LOSS, linear, refusal, rows, sites
from test_plugin_runs import SECURE, deployed, watched
from test_plugin_sites import samples_in
from torch.utils.data import DataLoader

from fedekd_app import FedeKD

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_pages")]
DECLARED = {"task.groups": {"sex": ["F", "M"], "age": [65]}}
TESTED = rows(20) + rows(21) + rows(22)
SEXES = ["F" if row % 3 else "M" for row in range(48)]
OWN = {
    "test": DataLoader(TESTED, 8, shuffle=True),
    "groups": {"Sex": [f" {sex.lower()}" for sex in SEXES], "age": torch.arange(41, 89)},
}


def combined(folder, settings, own=OWN, alter=lambda grid: grid, rounds=1, count=3):
    strategy = FedeKD(min_available_nodes=count, settings=settings | DECLARED)
    strategy.start(alter(sites(folder, own=lambda _: own, count=count)), linear(), rounds, out=folder / "out")
    groups = json.loads((folder / "out/result.json").read_text())["summary"]["groups"]
    return {group["level"]: group for group in groups}


@pytest.mark.parametrize(
    ("more", "own"),
    [({}, OWN), ({"folds": 2}, OWN | {"train": OWN["test"]}), ({}, OWN | {"validation": OWN["test"], "test": None})],
)
def test_a_groups_score_is_that_of_its_own_rows(more, own, tmp_path):
    groups = combined(tmp_path, BY_LOSS | more, own, count=2 if more else 3)
    counts = {level: group["patients"] / group["sites"] for level, group in groups.items()}
    assert counts == {"F": 32, "M": 16, "under 65": 24, "65 and over": 24}
    men = [row for row in samples_in(tmp_path) if SEXES[int(row["id"])] == "M"]
    loss = -sum(math.log(float(row[f"p_{TESTED[int(row['id'])][1]}"])) for row in men) / 16
    verdict = json.loads(next(tmp_path.glob("*/site-0/verdict.json")).read_text())
    assert verdict["groups"]["sex"]["M"]["score"] == pytest.approx(loss, abs=1e-3)


def test_a_secure_sum_gives_the_same_totals_from_masked_parts(tmp_path):
    def watch(message, context, reply):
        sent.extend(reply.content["metrics"].get("group-sums", ()))
        return reply

    sent, plain = [], combined(tmp_path / "plain", BY_LOSS)
    masked = combined(tmp_path / "masked", SECURE, alter=lambda grid: watched(grid, watch))
    assert sent and min(map(abs, sent)) > 2**32
    for key in ("patients", "delta"):
        assert [one[key] for one in masked.values()] == pytest.approx([one[key] for one in plain.values()], abs=1e-5)


def test_a_site_enters_totals_over_one_set_of_sites_only(tmp_path):
    """Two totals that differ by a site would give that site's sums away."""

    def without_one(message, context, reply):
        return None if site_of(context) == 3 and round_of(message) >= 2 else reply

    assert not combined(tmp_path, SECURE, alter=lambda grid: watched(grid, without_one), rounds=2, count=4)


def test_a_deployed_site_holds_a_small_group_back(tmp_path):
    own = OWN | {"groups": OWN["groups"] | {"Sex": ["M"] * 4 + ["F"] * 44}}
    assert combined(tmp_path / "simulated", BY_LOSS, own)["M"]["patients"] == 12
    groups = combined(tmp_path / "deployed", BY_LOSS, own, deployed)
    assert groups["M"]["delta"] is groups["F"]["delta"] is None and groups["under 65"]["patients"] == 72


@pytest.mark.parametrize(
    ("own", "said"),
    [
        ({"groups": {"sex": "FM"}}, "2 values of 'sex' for 16 samples of the test loader"),
        ({"groups": {"sex": ["female"] * 16}}, "'female' in 'sex' is not one of F, M, which the server's task.groups"),
        ({"groups": {"age": ["old"] * 16}}, "'age' is cut into bands, so it needs numbers"),
        ({"groups": {"sex": "F" * 16}, "test": None, "validation": None}, "this site has none: pass test="),
    ],
)
def test_groups_that_do_not_fit_are_refused_before_any_training(own, said, tmp_path):
    log = refusal(tmp_path, strategy={"settings": BY_LOSS | DECLARED}, own=lambda _: own)
    assert said in log and "round 1" not in log
