"""One data set shared out among simulated sites, and sites whose data is flawed."""

import csv

import numpy as np
import pandas as pd
import pytest
import torch
from support import TABLE_TASK, TINY, class_folders, cli, fedekd, run, tiny

from fedekd_app.config.catalogue import IMAGE_SHIFTS
from fedekd_app.config.deployment import DeployedSite
from fedekd_app.config.identity import first_difference
from fedekd_app.config.loading import cache_dir, expand, load_settings, settings_at
from fedekd_app.config.site import Site
from fedekd_app.config.study import load_study
from fedekd_app.datasets.selection import select
from fedekd_app.distill import CLASSIFICATION
from fedekd_app.distill.energies import View, disagreement
from fedekd_app.distill.placebo import misassigned
from fedekd_app.errors import DataError, SettingsError
from fedekd_app.reporting.comparison import compare
from fedekd_app.reporting.pages.study_report import write_study_report

HOSPITALS = ["North", "South", "West"]
PARTITIONERS = """
from flwr_datasets.partitioner import DirichletPartitioner, NaturalIdPartitioner

def skewed(sites, seed):
    return DirichletPartitioner(sites, "label", alpha=1, min_partition_size=20, seed=seed)

def unseeded(sites, seed):
    return skewed(sites, None)

def natural(sites, seed):
    return NaturalIdPartitioner("hospital")
"""


@pytest.fixture(scope="module")
def visits():
    """Two visits of each of 300 patients. Age decides the outcome, and the dose says nothing of it."""
    rng = np.random.default_rng(0)
    patients = pd.DataFrame({"patient": [f"P{number}" for number in range(300)], "age": rng.integers(20, 90, 300)})
    patients["dose"], patients["hospital"] = rng.uniform(0, 5, 300).round(2), rng.choice(HOSPITALS, 300)
    patients["ward"], patients["outcome"] = "east", np.where(patients.age > 55, "ill", "well")
    frame = pd.concat([patients, patients.assign(age=patients.age + 0.5)], ignore_index=True)
    frame.loc[7, "age"] = np.nan
    return frame


def own(folder, frame, changes=None):
    frame.to_csv(folder / "all.csv", index=False)
    (folder / "own.toml").write_text(f'rounds = 1\ndata.sites = 3\n{TABLE_TASK}\n[source]\ndata = "all.csv"\n')
    return load_settings(folder / "own.toml", expand(changes or {}))


def selections(settings):
    return [select(settings, name, Site(), cache_dir())[0] for name in settings.site_names]


def shares(settings, frame):
    return [frame.iloc[np.concatenate([rows for _, rows, _ in site.values()])] for site in selections(settings)]


def spread(sites, measure):
    return np.ptp([measure(site) for site in sites])


def ill(site):
    return (site.outcome == "ill").mean()


@pytest.mark.parametrize(
    ("kind", "differ"),
    [("iid", set()), ("label", {"labels", "size"}), ("quantity", {"size"}), ("inputs", {"dose"})],
)  # fmt: skip
def test_each_partition_skews_only_what_it_says_and_keeps_patients_whole(kind, differ, tmp_path, visits):
    sites = shares(own(tmp_path, visits, {"data.partition": kind, "data.alpha": 0.3, "data.min-samples": 30}), visits)
    assert sorted(np.concatenate([site.index for site in sites])) == list(range(600))
    assert sum(site.patient.nunique() for site in sites) == 300
    found = {
        "labels": spread(sites, ill) > 0.25,
        "size": spread(sites, len) > 2,
        "dose": spread(sites, lambda site: site.dose.mean()) > 1,
    }
    assert {name for name, differs in found.items() if differs} == differ


def test_clusters_are_found_in_a_table_with_missing_values(tmp_path, visits):
    sites = shares(own(tmp_path, visits, {"data.partition": "covariate", "data.alpha": 0.1}), visits)
    assert spread(sites, lambda site: site.dose.mean()) > 1


def test_a_large_alpha_removes_the_shift_in_inputs(tmp_path, visits):
    sites = shares(own(tmp_path, visits, {"data.partition": "inputs", "data.alpha": 100}), visits)
    assert spread(sites, lambda site: site.dose.mean()) < 0.6 and spread(sites, ill) < 0.02


def test_shared_test_samples_are_weighted_to_a_sites_own_inputs(tmp_path, visits):
    sites = selections(own(tmp_path, visits, {"data.partition": "inputs", "data.alpha": 0.1, "data.test": "shared"}))
    learned = np.concatenate([site[split][1] for site in sites for split in ("train", "validation")])
    for site in sites:
        _, rows, weights = site["test"]
        assert not set(visits.patient[rows]) & set(visits.patient[learned])
        assert abs(np.average(visits.dose[rows], weights=weights) - visits.dose[site["train"][1]].mean()) < 0.3


def test_a_column_gives_each_site_whole_values(tmp_path, visits, caplog):
    by_column = {"data.partition": "column", "data.column": "hospital", "data.sites": 2}
    sites = shares(own(tmp_path, visits, by_column), visits)
    assert sorted(value for site in sites for value in site.hospital.unique()) == HOSPITALS
    moved = visits.copy()
    moved.loc[300, "hospital"] = next(name for name in HOSPITALS if name != visits.hospital[0])
    named = own(tmp_path, moved, by_column | {"sites": {"north": {}, "west": {}}})
    assert [list(site.hospital.unique()) for site in shares(named, visits)] == [["North"], ["West"]]
    assert f"{(visits.hospital == 'South').sum()} sample(s) are left out" in caplog.text
    assert "1 patient(s) have more than one 'hospital'" in caplog.text
    assert not selections(named)[0]["train"][0].groups


@pytest.mark.parametrize("test", ["split", "official"])
def test_the_sources_own_test_samples_stay_test_samples(test, tmp_path, visits):
    frame = visits.assign(split=np.where(visits.index % 5, "train", "test"))
    for site in selections(own(tmp_path, frame, {"data.partition": "iid", "data.test": test})):
        kinds = {split: set(frame.split[rows]) for split, (_, rows, _) in site.items()}
        assert kinds == {"train": {"train"}, "validation": {"train"}, "test": {"test"}}
        assert (len(site["test"][1]) == 120) == (test == "official")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"data.partition": "column"}, "go together"), ({"data.name": "digits"}, "not two|either image"),
     ({"sites.a.data": "a.csv"}, "not two"), ({"source.model": "mlp"}, "only says how its files are read"),
     ({"data.partition": "lable"}, "did you mean 'label'"), ({"data.test": "official"}, "names no test samples"),
     ({"data.partition": "column", "data.column": "clinic"}, "clinic"),
     ({"data.partition": "column", "data.column": "hospital", "data.sites": 4}, "only 3 value.*'North', 'South'"),
     ({"data.partition": "column", "data.column": "hospital", "data.min-samples": 100}, "leaves site-. .* fewer than"),
     ({"data.partition": "column", "data.column": "hospital", "data.sites": 1, "sites.east": {}}, "sites.east"),
     ({"data.partition": "inputs", "task.numeric": ["dose"], "task.categorical": {}}, "cannot shift them"),
     ({"stress.shifted-images.site-0": "blur"}, "the task is a table"),
     ({"stress.noisy-labels.site-9": 0.1}, "no site 'site-9'"),
     ({"stress.noisy-labels.site-0": 0.1, "folds": 2}, "no true label")],
)  # fmt: skip
def test_what_cannot_be_shared_out_is_named(changes, cause, tmp_path, visits):
    with pytest.raises((SettingsError, DataError), match=cause):
        selections(own(tmp_path, visits, changes))


def test_a_coordinator_cannot_have_a_deployed_site_read_a_source_or_run_a_partitioner(tmp_path, visits):
    site = DeployedSite.model_construct(name="site-0")
    for plan in (own(tmp_path, visits), tiny({"data.partition": "mine:split"})):
        with pytest.raises(SettingsError, match="for simulation only"):
            settings_at(site, plan)


@pytest.mark.slow
def test_own_images_are_checked_shifted_and_run(tmp_path, no_pages):
    class_folders(tmp_path / "images", ["a", "b"], count=30)
    (file := tmp_path / "own.toml").write_text(
        'rounds = 1\ndata = { sites = 2, partition = "inputs" }\nstress.shifted-images.site-0 = "invert"\n'
        'task = { classes = ["a", "b"], image = [1, 12, 12] }\nsource.data = "images"\n'
    )
    assert "site site-1" in cli("check", file, "--out", tmp_path)
    result = run(tmp_path / "out", load_settings(file))
    assert [site["n_train"] for site in result["sites"].values()] == [18, 18]


@pytest.mark.slow
def test_a_flower_datasets_partitioner(tmp_path, visits):
    pytest.importorskip("flwr_datasets")
    (tmp_path / "mine.py").write_text(PARTITIONERS)

    def by(name, **changes):
        return shares(own(tmp_path, visits, {"data.partition": f"mine:{name}"} | changes), visits)

    sites = by("skewed")
    assert sum(site.patient.nunique() for site in sites) == 300 and spread(sites, ill) > 0.1
    assert [site.hospital.nunique() for site in by("natural", source={"groups": "hospital"})] == [1, 1, 1]
    with pytest.raises(DataError, match="two runs differ"):
        by("unseeded")
    with pytest.raises(DataError, match=r"mine:natural\(sites, seed\) failed.*hospital"):
        by("natural")
    with pytest.raises(DataError, match="3 partitions for 2 sites"):
        by("natural", source={"groups": "hospital"}, **{"data.sites": 2})


def test_noisy_labels_are_that_share_wrong_and_test_labels_stay_true():
    clean, noisy = (selections(tiny(changes)) for changes in ({}, {"stress.noisy-labels.site-0": 0.4}))
    for index, (before, after) in enumerate(zip(clean, noisy, strict=True)):
        for split, (pool, rows, _) in before.items():
            assert np.array_equal(rows, after[split][1])
            wrong = (pool.targets != after[split][0].targets)[rows].sum()
            assert wrong == (round(0.4 * len(rows)) if index == 0 and split != "test" else 0)


def test_shifted_images_are_one_sites_in_every_split():
    images = selections(tiny())[0]["train"][0].inputs
    seen = {}
    for kind in IMAGE_SHIFTS:
        shifted, other, _ = selections(tiny({"stress.shifted-images.site-0": kind}))
        seen[kind] = shifted["test"][0].inputs
        assert np.array_equal(shifted["train"][0].inputs, seen[kind])
        assert np.array_equal(other["train"][0].inputs, images)
    assert np.array_equal(seen["invert"], 255 - images) and (seen["fade"].min(), seen["fade"].max()) == (64, 192)
    assert len({array.tobytes() for array in (images, *seen.values())}) == 1 + len(IMAGE_SHIFTS)


def test_a_resume_notices_a_new_setting_that_was_unset():
    for key, value in {"stress.noisy-labels.site-0": 0.1, "baseline.kd-lambda": 2}.items():
        assert first_difference(tiny().identity(), tiny({key: value}).identity()).startswith(f"{key} was null")


def test_the_placebo_has_the_gates_energies_at_other_samples():
    private, proxy = View(torch.eye(3) * torch.tensor([1, 2, 3])), View(torch.zeros(3, 3))
    true, placebo = (energy(CLASSIFICATION, private, proxy) for energy in (disagreement, misassigned))
    assert torch.equal(true.sort().values, placebo.sort().values) and (true != placebo).all()


MINE = """
from fedekd_app.methods.fedavg import FedAvgConfig, FedAvgMethod

class Damped(FedAvgMethod):
    class Config(FedAvgConfig):
        step: float = 1.0

    def aggregate(self, state, payloads):
        state, mean = super().aggregate(state, payloads)
        return state, {key: sent.lerp(mean[key], self.config.step) for key, sent in payloads.sent.items()}
"""
STUDY = """
methods = ["fedavg"]
sweeps = [{ method = "damped:Damped", options.step = [0, 1] }]
settings = { rounds = 2, twin = false, train.lr = 0.01 }
datasets.own.base = "tables/own.toml"
"""


@pytest.fixture
def study(tmp_path, visits):
    (tmp_path / "tables").mkdir()
    own(tmp_path / "tables", visits)
    (tmp_path / "damped.py").write_text(MINE)
    (tmp_path / "study.toml").write_text(STUDY)
    return tmp_path / "study.toml"


@pytest.mark.parametrize("changes", [{"method": "fedavg"}, {"method": "fedekd"}, {"plus.consensus": False}])
def test_every_method_gets_the_same_shares_whatever_its_proxy(changes, visits, tmp_path):
    usual, other = (shares(own(tmp_path, visits, given), visits) for given in ({}, changes))
    assert [list(site.index) for site in usual] == [list(site.index) for site in other]


def test_editing_an_own_method_renews_its_cells_and_no_others(study):
    before = load_study(str(study), {}, study.parent).cells
    study.with_name("damped.py").write_text(MINE + "# edited")
    after = load_study(str(study), {}, study.parent).cells
    assert [old.key == new.key for old, new in zip(before, after, strict=True)] == [True, False, False]


@pytest.mark.flower
@pytest.mark.drill
def test_a_study_of_an_own_method_on_an_own_data_set_from_another_folder(study, tmp_path_factory):
    fedekd(
        "study",
        study,
        "--out",
        "out",
        "--set",
        "settings.runtime.engine=ray",
        cwd=(elsewhere := tmp_path_factory.mktemp("elsewhere")),
    )
    with (elsewhere / "out/cells.csv").open() as file:
        fedavg, still, whole = (float(row["mean_score"]) for row in csv.DictReader(file))
    assert fedavg == whole != still


PAPERS_DELTA = ("avg_private_delta", "worst_private_delta", "tail_private_delta")


@pytest.mark.slow
@pytest.mark.parametrize("data", ["digits", "diabetes"])
def test_without_twins_a_local_row_of_the_same_settings_gives_the_papers_delta(data, tmp_path, no_pages):
    (file := tmp_path / "study.toml").write_text(
        f'methods = ["local", "fedekd"]\nsettings.twin = false\ndatasets.d.settings.data.name = "{data}"\n'
        "variants = { twinned.twin = true, faster.train.lr = 0.1 }"
    )
    small = {key: value for key, value in TINY.items() if key != "data.name"}
    manifest = load_study(file, {"settings": expand(small)}, tmp_path)
    for cell in manifest.cells:
        run(tmp_path / "cells" / cell.key, cell.settings)
    (panel,) = compare(tmp_path, manifest)
    for key in PAPERS_DELTA:
        borrowed, own_twin, other = (panel.contenders[name].metrics[0][key] for name in ("fedekd", "twinned", "faster"))
        assert borrowed == pytest.approx(own_twin) and other is None
    assert panel.contenders["fedekd"].metrics[0]["avg_private_delta"]

    manifest.model_copy(update={"cells": manifest.cells[:2]}).write(tmp_path)
    _, header, _, line = write_study_report(tmp_path).splitlines()
    average, worst = (panel.show.delta(panel.contenders["fedekd"].metrics[0][key]) for key in PAPERS_DELTA[:2])
    assert header.endswith("own model − twin, worst") and line.split()[-2:] == [average, worst]
    assert f"<b>{average}</b><br><small>worst {worst}</small>" in (tmp_path / "report.html").read_text()
