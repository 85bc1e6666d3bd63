"""No count from 1 to 9 can be worked out from model.json, from which alone the card is made."""

import itertools
import json
import math
import re

import numpy as np
import pytest
from support import run, table, table_experiment

from fedekd_app.config.loading import load_settings
from fedekd_app.evaluation.findings import all_scores
from fedekd_app.evaluation.metrics import Labels
from fedekd_app.evaluation.operating_point import OperatingPoint
from fedekd_app.evaluation.suppression import public_groups, public_scores, withheld
from fedekd_app.reporting.model_card import model_card
from fedekd_app.tasks.classification import Classification
from fedekd_app.tasks.multi_label import MultiLabel

TWO = Classification(classes=("well", "ill"))


def published(task, targets, outputs, point=None):
    labels, point = Labels(task, np.array(targets)), point or OperatingPoint()
    calls = task.calls(outputs, point)
    return public_scores(task, all_scores(task, labels, outputs, calls), labels, outputs, calls, point)


def of_two(ill, missed, well, alarms, sure=2.0, unsure=0.5, threshold=0.0):
    """Right calls lie about `sure` from the threshold, and wrong ones about `unsure`."""
    targets = np.repeat([1, 1, 0, 0], sizes := [ill - missed, missed, alarms, well - alarms])
    odds = np.repeat([sure, -unsure, unsure, -sure], sizes) * np.random.default_rng(ill).uniform(0.5, 1, len(targets))
    point = OperatingPoint(thresholds={1: threshold} if threshold else {})
    return published(TWO, targets, np.stack([0 * odds, odds + threshold], 1), point)


def tables_that_fit(public, samples, threshold=0.0):
    """Every 2×2 table of so many samples that the figures allow, and in which something is small if any is withheld."""
    ill, missed, alarms = np.indices((samples + 1,) * 3).reshape(3, -1)
    ill, missed, alarms = (own[(missed <= ill) & (alarms <= samples - ill)] for own in (ill, missed, alarms))
    well = samples - ill
    found, cleared = ill - missed, well - alarms
    cells, fits = np.stack([found, missed, alarms, cleared]), (ill > 0) & (well > 0)
    small = (cells > 0) & (cells < 10)

    def must_be(shown, value, slack=1e-9):
        nonlocal fits
        fits = fits if shown is None else fits & (np.abs(value - shown) <= slack)

    with np.errstate(all="ignore"):
        for name, (tp, fn, fp, tn), own in (("ill", cells, small), ("well", cells[::-1], small[::-1])):
            entry = public["per_class"][name]
            must_be(entry["support"], tp + fn)
            must_be(entry["prevalence"], (tp + fn) / samples, 0.005001)
            for key, right, wrong in (
                ("sensitivity", tp, fn),
                ("specificity", tn, fp),
                ("ppv", tp, fp),
                ("npv", tn, fn),
            ):
                must_be(entry[key], right / (right + wrong))
                if words := entry["roughly"].get(key):
                    size, side = re.fullmatch(r"1 to 9 of (\d+) (right|wrong)", words).groups()
                    count = right if side == "right" else wrong
                    fits &= (right + wrong == int(size)) & (count > 0) & (count < 10)
            fits &= own[:2].any(0) | (entry["sensitivity"] is not None or entry["support"] is None)
            for area in filter(None, (entry["auroc"], public["auroc"])):
                fits &= (found / ill * cleared / well <= area + 0.005001) & (
                    area - 0.005001 <= 1 - missed / ill * alarms / well
                )
        if not threshold:
            must_be(public["accuracy"], (found + cleared) / samples)
            must_be(public["balanced_accuracy"], (found / ill + cleared / well) / 2)
            must_be(
                public["kappa"],
                2 * (found * cleared - missed * alarms) / (ill * (cleared + missed) + well * (found + alarms)),
            )
    if (loss := public["log_loss"]) is not None:
        least = missed * math.log1p(math.exp(-threshold)) + alarms * math.log1p(math.exp(threshold))
        fits &= least <= (loss + 0.005001) * samples
    return cells[:, fits]


ROWS = [(3, 1), (10, 1), (11, 10), (18, 9), (20, 0), (20, 1), (20, 10), (20, 11), (20, 19), (25, 9)]


@pytest.mark.parametrize("sure, unsure, threshold", [(2, 0.5, 0), (20, 0.01, 0), (0.1, 5, 0), (20, 0.01, -3)])
def test_brute_force_recovers_no_small_cell_of_two_classes(sure, unsure, threshold):
    for (ill, missed), (well, alarms) in itertools.product(ROWS, ROWS[1:]):
        truth = [ill - missed, missed, alarms, well - alarms]
        fits = tables_that_fit(of_two(ill, missed, well, alarms, sure, unsure, threshold), ill + well, threshold)
        assert truth in fits.T.tolist()
        counts = zip([*truth, ill, well], [*fits, fits[:2].sum(0), fits[2:].sum(0)], strict=True)
        assert all(len(set(open_to)) >= 3 for count, open_to in counts if 0 < count < 10), truth


def test_the_search_does_find_a_table_whose_figures_are_all_shown():
    assert tables_that_fit(of_two(22, 10, 25, 11), 47).T.tolist() == [[12, 10, 11, 14]]


def test_a_small_number_missed_is_told_roughly_and_the_rest_is_kept():
    public = of_two(50, 4, 80, 20)
    ill = public["per_class"]["ill"]
    assert ill["roughly"] == {"sensitivity": "1 to 9 of 50 wrong"} and ill["specificity"] == pytest.approx(0.75)
    assert ill["intervals"].keys() == {"specificity", "auroc"} and public["auroc"] == 0.98 and public["log_loss"]
    assert ill["sensitivity"] is ill["ppv"] is ill["npv"] is public["accuracy"] is public["kappa"] is None


def test_among_three_classes_the_others_false_alarms_do_not_give_a_miss_away():
    confusion = np.array([[37, 3, 0], [0, 30, 10], [10, 10, 20]])
    targets, calls = (np.repeat(own.ravel(), confusion.ravel()) for own in np.indices((3, 3)))
    public = published(Classification(classes=("a", "b", "c")), targets, np.eye(3)[calls])
    entries = public["per_class"].values()
    assert [entry["sensitivity"] for entry in entries] == pytest.approx([None, 0.75, 0.5])
    assert not any(entry[key] for entry in entries for key in ("specificity", "ppv", "npv")) and not public["accuracy"]


def test_each_of_several_labels_withholds_its_own():
    targets = np.arange(60)[:, None] < [4, 30]
    outputs = np.where(np.arange(60)[:, None] < [4, 20], 1.0, -1)
    public = published(MultiLabel(classes=("rare", "common")), targets.astype(float), outputs)
    rare, common = public["per_class"].values()
    assert not any(rare[key] for key in rare if key != "undefined") and common["sensitivity"] == pytest.approx(2 / 3)
    assert public["accuracy"] is public["auroc"] is None


def test_brute_force_recovers_no_small_group_even_from_the_total_the_names_and_the_rule():
    seen = {}
    for sizes in itertools.product(range(1, 32), repeat=3):
        hidden = withheld(named := dict(zip("abc", sizes, strict=True)))
        shown = (sum(sizes), *(None if name in hidden else size for name, size in named.items()))
        seen.setdefault(shown, []).append(sizes)
    for (total, *shown), options in seen.items():
        for place, own in enumerate(zip(*options, strict=True)):
            assert min(own) >= 10 or (shown[place] is None and (len(set(own)) > 1 or not 3 < total <= 31))


def test_a_group_shows_no_share_of_right_calls_and_the_groups_that_were_cut_count_as_one():
    sought = {"final": {"auroc": 0.8141, "counts": {"sensitivity": 12, "specificity": 18}}}
    groups = {name: {"samples": 30, "patients": 30, "score": 0.9, "sought": sought} for name in "ab"}
    scores = {"auroc": 0.8, "accuracy": 0.9}
    shown = {"samples": 30, "score": None, "auroc": 0.81, "harmed": False}
    assert public_groups(groups, 60, "accuracy", scores)["a"] == shown
    assert not public_groups(groups | {"a": groups["a"] | {"patients": 1}}, 60, "accuracy", scores)
    assert public_groups(groups, 63, "accuracy", scores).keys() == {"b"}


@pytest.mark.usefixtures("no_pages")
def test_a_real_card_leads_with_auroc_and_calibration_and_gives_no_small_cell_away(tmp_path):
    file = table_experiment(tmp_path, ("north",), 'rounds = 1\nmethod = "local"\ntrain.epochs = 1')
    table(tmp_path / "north.csv", 250)
    run(tmp_path / "out", load_settings(file, {"sites": {"north": {"groups": ["ward"]}}}))
    home = tmp_path / "out/sites/north"
    model, card = json.loads((home / "model/model.json").read_text()), (home / "model/card.md").read_text()
    (cleared, alarms), (missed, found) = json.loads((home / "verdict.json").read_text())["confusion"]
    fits = tables_that_fit(model["scores"]["final"], sum(truth := [found, missed, alarms, cleared]))
    open_to = [len(set(own)) for count, own in zip(truth, fits, strict=True) if 0 < count < 10]
    assert open_to and min(open_to) >= 3 and "offset" not in model["members"][0]
    assert card == model_card(model) and "| metric | value |\n|---|--:|\n| AUROC |" in card
    assert card.index("mean probability") < card.index("## Calls") and "accuracy" not in card

    rare = model_card(model | {"scores": {"final": of_two(4, 1, 50, 10)}})
    assert "A class has fewer than 10 test samples" in rare and "| ill |" not in rare and "A class has" not in card

    old = model | {"format_version": 2, "scores": {"final": {"accuracy": 0.9375, "auroc": 0.98765}}}
    assert "| AUROC | 0.99 |" in model_card(old) and "93.75" not in model_card(old)
