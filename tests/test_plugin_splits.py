"""An app with fewer than three loaders: which rows it trains on, chooses by and is tested on."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from flwr.app import ConfigRecord
from safetensors.torch import load_file
from support import result_in, round_of
from test_plugin_apps import BY_LOSS, linear, refusal, results, rows, sites
from test_plugin_runs import NOISED, deployed, watched
from torch.utils import data
from torch.utils.data import DataLoader, TensorDataset

from fedekd_app import FedeKD, FedeKDError
from fedekd_app.distill import CLASSIFICATION
from fedekd_app.errors import ForeignStateError
from fedekd_app.federation.plugin.holdout import Dealer, IndivisibleError
from fedekd_app.privacy import release
from fedekd_app.training.batches import BatchReader, TargetRule
from fedekd_app.training.loaders import LoaderSamples

pytestmark = pytest.mark.usefixtures("no_pages")
#: Each row's input is its number, and every tenth is positive.
NUMBERED = TensorDataset(torch.arange(100.0)[:, None], (torch.arange(100) % 10 == 0).long())
QUICK = {"train.epochs": 1, "proxy.epochs": 1}


class Stream(data.IterableDataset):
    def __len__(self):
        return 16

    def __iter__(self):
        return iter(rows(0))


class Backwards(data.Sampler):
    def __len__(self):
        return 50

    def __iter__(self):
        return iter(torch.arange(99, 0, -2))


class Half(Backwards):
    def __iter__(self):
        return iter(torch.randperm(100)[:50].tolist())


def held_out(folder, loader, seed=0, patients=None, one_by_one=False):
    samples = LoaderSamples(loader, "train", torch.device("cpu"), BatchReader(), TargetRule(CLASSIFICATION, 2))
    return Dealer(folder / "held.safetensors", seed, patients, one_by_one).hold_out(samples)


def numbers(samples):
    return [int(number) for inputs, _ in samples.in_order() for number in inputs]


@pytest.mark.parametrize(
    ("options", "own"),
    [
        ({}, range(100)),
        ({"shuffle": True}, range(100)),
        ({"sampler": data.SubsetRandomSampler(range(50, 100))}, range(50, 100)),
        ({"sampler": Backwards()}, range(1, 100, 2)),
        ({"sampler": data.DistributedSampler(NUMBERED, 2, 0, shuffle=False)}, range(0, 100, 2)),
    ],
)
def test_a_fifth_of_the_loaders_own_rows_is_held_out(options, own, tmp_path):
    loader = DataLoader(NUMBERED, 8, **options)
    found = held_out(tmp_path, loader)
    train, validation = numbers(found.samples["train"]), numbers(found.samples["validation"])
    assert sorted(train + validation) == list(own) and validation == found.rows["validation"]
    assert len(validation) == len(found.samples["validation"]) == len(own) / 5 and len(train) == len(
        found.samples["train"]
    )
    assert len(next(found.samples["train"].in_order())[0]) == 8 and len(loader.sampler) == len(own)


def test_a_weighted_sampler_goes_on_weighing_and_validation_has_the_true_mix(tmp_path):
    sampler = data.WeightedRandomSampler(1 + 8.0 * NUMBERED.tensors[1], 1000)
    found = held_out(tmp_path, DataLoader(NUMBERED, 100, sampler=sampler))
    assert len(train := numbers(found.samples["train"])) == 800 and not set(train) & set(found.rows["validation"])
    assert found.samples["train"].targets.float().mean() == pytest.approx(0.5, abs=0.06)
    assert found.samples["validation"].targets.tolist().count(1) == 2


def test_a_rare_class_has_its_share_and_the_seed_decides_the_rows(tmp_path):
    dealt = [held_out(tmp_path / str(run), DataLoader(NUMBERED, 50), run // 2).rows["validation"] for run in range(12)]
    assert dealt[::2] == dealt[1::2] and len({*map(tuple, dealt)}) == 6
    assert {sum(row % 10 == 0 for row in held) for held in dealt} == {2}


@pytest.mark.parametrize("one_by_one", [False, True])
def test_a_patient_is_never_divided(one_by_one, tmp_path):
    patients = torch.arange(100) % 25
    held = held_out(tmp_path, DataLoader(NUMBERED, 50), 0, patients, one_by_one).rows["validation"]
    assert held and len(held) == 4 * len(patients[held].unique())


def test_the_rows_stay_as_first_dealt(tmp_path):
    assert (
        held_out(tmp_path, DataLoader(NUMBERED, 50)).rows["validation"]
        == held_out(tmp_path, DataLoader(NUMBERED, 50), 1).rows["validation"]
    )
    with pytest.raises(ForeignStateError, match="have changed"):
        held_out(tmp_path, DataLoader(NUMBERED, 50), patients=[row // 2 for row in range(100)])


def test_under_epsilon_one_more_patient_moves_no_other(tmp_path):
    def held(absent):
        present = [row for row in range(100) if row // 2 != absent]
        loader, patients = DataLoader(data.Subset(NUMBERED, present), 50), [f"p{row // 2}" for row in present]
        return set(
            numbers(held_out(tmp_path / str(absent), loader, 0, patients, one_by_one=True).samples["validation"])
        )

    everyone = held(None)
    assert 8 <= len(everyone) <= 36
    for absent in range(0, 50, 3):
        assert held(absent) == everyone - {2 * absent, 2 * absent + 1}


@pytest.mark.parametrize(
    ("loader", "said"),
    [
        (DataLoader(Stream(), 8), "IterableDataset"),
        (DataLoader(NUMBERED, batch_sampler=[[0, 1], [2, 3]]), "made by your own code"),
        (DataLoader(NUMBERED, 8, sampler=Half()), "the same rows"),
        (DataLoader(NUMBERED, 8, sampler=[0, 1, 2, 3, 4, 4]), "once each"),
        (DataLoader(NUMBERED, 8, sampler=[0, 1]), "too few patients"),
    ],
)
def test_what_cannot_be_divided_is_named(loader, said, tmp_path):
    with pytest.raises(IndivisibleError, match=said):
        held_out(tmp_path, loader)


@pytest.mark.parametrize("absent", ["validation", "test"])
def test_two_loaders_give_the_verdict_of_the_same_rows_in_three(absent, tmp_path):
    second = DataLoader(rows(9), 8)
    two = {"train": DataLoader(rows(0), 8), "validation": second, "test": second, absent: None}
    found = results(tmp_path / "two", own=lambda _: two)
    assert (found["num-examples"], found["num-test"]) == (13, 16) and found["delta-low"] < found["delta-high"]

    asked, strategy = [], FedeKD(settings=BY_LOSS)

    def three(_):
        held = load_file(next(tmp_path.glob(f"two/*/site-{asked[-1]}/state/held-out.safetensors")))["rows"].tolist()
        train = [row for place, row in enumerate(rows(0)) if place not in held]
        validation = [rows(0)[place] for place in held]
        return {"train": DataLoader(train, 8), "validation": DataLoader(validation, 8), "test": second}

    answer = (grid := sites(tmp_path / "three", own=three)).handler
    grid.handler = lambda message, context: (
        asked.append(context.node_config["partition-id"]) or answer(message, context)
    )
    strategy.start(grid, linear(), 1)
    assert {key: strategy.site_results["site-0"][key] for key in ("score", "local-score", "blend-proxy")} == {
        key: found[key] for key in ("score", "local-score", "blend-proxy")
    }


@pytest.mark.slow
def test_one_loader_gets_a_model_and_is_told_why_it_has_no_verdict(tmp_path, caplog):
    grid = sites(tmp_path / "state", own=lambda _: {"validation": None, "test": None})
    FedeKD(settings=QUICK).start(grid, linear(), 1, out=tmp_path / "out")
    assert "no verdict at site-0, site-1: pass test=" in caplog.text and "95% interval" not in caplog.text
    assert "own report" not in (tmp_path / "out/report.html").read_text()
    assert "report" not in next(tmp_path.glob("state/*/site-0/site.log")).read_text()


@pytest.mark.slow
def test_a_stream_goes_unblended_unless_a_setting_needs_validation(tmp_path):
    options = {"own": lambda _: {"train": DataLoader(Stream(), 8), "validation": None}}
    site = results(tmp_path / "plain", strategy={"settings": QUICK}, **options)
    assert site["num-examples"] == 16 and "delta-low" in site and "blend-proxy" not in site
    assert "neither blended nor calibrated" in next(tmp_path.glob("plain/*/site-0/site.log")).read_text()
    said = refusal(tmp_path / "patient", strategy={"settings": {"patience": 1}}, **options)
    assert "IterableDataset has no rows" in said and "pass validation=" in said


@pytest.mark.slow
def test_under_epsilon_the_sum_moves_by_one_for_a_training_patient_and_not_for_another(tmp_path, monkeypatch):
    def update(samples, patients):
        own = {
            "train": DataLoader(samples, 8, shuffle=True),
            "validation": None,
            "patients": {"train": patients, "test": range(16)},
        }
        lone = {"settings": NOISED, "min_train_nodes": 1, "min_available_nodes": 1}
        results(tmp_path, strategy=lone, own=lambda _: own, count=1)
        return torch.cat([value.flatten() for value in exact[-1].values()])

    exact, noise = [], release.with_noise
    monkeypatch.setattr(release, "with_noise", lambda update, size: exact.append(update) or noise(update, size))
    outlier = [(torch.full((3,), 1e3), torch.tensor(label)) for label in (0, 1)]
    before = update(rows(0), range(16))
    moves = {round(float((update(outlier + rows(0), [id, id, *range(16)]) - before).norm()), 3) for id in (119, 120)}
    assert moves == {0, 1}


@pytest.mark.slow
def test_a_deployed_site_deals_by_secret_lots_and_none_for_validation_is_no_failure(tmp_path, monkeypatch):
    def held(name, patients):
        own = {
            "train": DataLoader(rows(0) * 4, 32),
            "validation": None,
            "patients": {"train": patients, "test": range(16)},
        }
        (strategy := FedeKD(settings=NOISED)).start(deployed(sites(tmp_path / name, own=lambda _: own)), linear(), 1)
        assert len(strategy.site_results) == len(list(tmp_path.glob(f"{name}/*/*/model"))) == 2
        return load_file(next(tmp_path.glob(f"{name}/*/site-0/state/held-out.safetensors")))["rows"].tolist()

    assert held("first", range(64)) != held("second", range(64))
    monkeypatch.setattr("secrets.randbits", lambda bits: 0)
    assert held("none", ["one"] * 64) == []


@pytest.mark.slow
def test_a_resumed_run_keeps_its_rows(tmp_path):
    def start(name, lost=None, **switches):
        grid = sites(tmp_path / "state", own=lambda _: {"validation": None})
        watched(grid, lambda message, context, reply: None if round_of(message) == lost else reply)
        config = ConfigRecord({"lr": 0.01})
        FedeKD(settings=BY_LOSS).start(grid, linear(), 2, train_config=config, out=tmp_path / name, **switches)
        return result_in(tmp_path / name)["summary"]

    with pytest.raises(FedeKDError, match="did not answer"):
        start("broken", lost=2)
    assert start("broken", resume=True) == start("whole")


@pytest.mark.slow
@pytest.mark.parametrize("absent", ["validation", "test"])
def test_a_run_of_release_0_2_resumes_as_it_began(absent, tmp_path):
    """That release ran this script to its end, and again until round 2. It ignored the rate."""
    shutil.unpack_archive(Path(__file__).with_name("released") / "plugin-2.zip", tmp_path)
    run = tmp_path / f"no-{absent}"
    grid, switches = sites(run / "state", own=lambda _: {absent: None}), {"out": run / "out", "resume": True}
    with pytest.raises(FedeKDError, match='method was "fedekd" and is now "fedekd-plus"'):
        FedeKD(method="fedekd-plus").start(grid, linear(), 3, **switches)
    FedeKD().start(grid, linear(), 3, train_config=ConfigRecord({"lr": 1000}), **switches)
    model = next(run.glob("state/*/site-0/model"))
    for found, expected in ((run / "out/proxy.safetensors", "proxy"), (model / "weights.safetensors", "site-0")):
        torch.testing.assert_close(load_file(found), load_file(run / f"unbroken-{expected}.safetensors"))
    assert json.loads((model / "model.json").read_text())["method"] == "fedekd"
