import json
from collections import Counter

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import TABLE_TASK, cli, round_of, run, scores, table, table_experiment, tiny

from fedekd_app.config.loading import expand, load_settings
from fedekd_app.config.site import Site
from fedekd_app.datasets.selection import select
from fedekd_app.errors import FedeKDError, SettingsError
from fedekd_app.federation.client import app
from fedekd_app.federation.server.experiment import initial_weights
from fedekd_app.methods.dp_network import clipped_gradient
from fedekd_app.methods.interface import State
from fedekd_app.privacy import noise
from fedekd_app.privacy.accountant import cost_of
from fedekd_app.site.configured.configured_site import ConfiguredSite
from fedekd_app.training import patient_sums
from fedekd_app.training.patient_sums import Patients

pytestmark = pytest.mark.usefixtures("few_trees")
REGRESSION = '[task]\nkind = "regression"\ntarget = "days"\nnumeric = ["age", "dose"]\n'
HEAD = 'method = "fedekd-plus"\nrounds = 10\nprivacy = { epsilon = 8, secure-sum = true }'


@pytest.fixture
def seeded_noise(monkeypatch):
    monkeypatch.setattr(noise, "urandom", np.random.default_rng(0).bytes)


@pytest.mark.parametrize("at_once", [2, 4, 6, 100])
def test_a_patient_counts_once_however_many_rows_they_have(at_once, monkeypatch):
    monkeypatch.setattr(patient_sums, "_VALUES_AT_ONCE", at_once)
    vectors = torch.tensor([[0.2, 0], [30, 40], [0.4, 0], [0, torch.nan], [0.9, 0], [0, -0.1]])
    grouped = Patients(torch.tensor([1, 0, 1, 3, 1, 2]), vectors.__getitem__, torch.zeros(6))
    assert grouped.clipped_sum(grouped.inputs).tolist() == pytest.approx([0.6 + 0.5, 0.8 - 0.1])


def first_fold(settings, tmp_path, name):
    own = settings.sites.get(name, Site()).model_copy(update={"patient": "patient"})
    site = ConfiguredSite(name, "x", settings, own, tmp_path / "home", tmp_path, deployed=True)
    site.read()
    return site, site.participant(len)._folds(initial=True)


def test_a_networks_gradients_are_those_of_a_loop_over_the_samples(tmp_path):
    site, (fold,) = first_fold(tiny({"privacy.epsilon": 8, "model.proxy": "cnn-small"}), tmp_path, "site-0")
    turn, model = fold._site(1), fold.setup.new_proxy()
    rows, expected = turn.patients(), 0
    for row in torch.arange(len(rows.of_row)).split(1):
        loss = turn.task.loss(model(rows.inputs(row)), rows.targets[row]).sum()
        gradient = torch.cat([part.reshape(-1) for part in torch.autograd.grad(loss, list(model.parameters()))])
        expected += gradient / max(1, gradient.norm())
    found = torch.cat([part.reshape(-1) for part in clipped_gradient(model, turn).values()])
    assert len(rows.of_row) == len(site.data.splits["train"]) + len(site.data.splits["validation"])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("folds", [1, 3])
@pytest.mark.parametrize("task", [TABLE_TASK, REGRESSION], ids=["classes", "regression"])
def test_one_more_patient_moves_each_update_by_at_most_one(task, folds, tmp_path):
    """From the file to the update, with a patient who is wild in every way, and whatever the server broadcast."""
    file = table_experiment(
        tmp_path, ["north"], f"folds = {folds}\nrounds = 9\nprivacy.epsilon = 8\ntwin = false", task
    )
    header, *lines = (tmp_path / "north.csv").read_text().splitlines()
    rows = [f"patient,{header}", *(f"p{number // 2},{line}" for number, line in enumerate(lines))]
    settings, generator = load_settings(file), torch.Generator().manual_seed(0)
    first = {key: value for key, value in initial_weights(settings, tmp_path).items() if "/" not in key}
    weights = torch.randn(first["weights"].shape, generator=generator)
    agreed = {"centre": first["centre"] + 3, "stretch": first["stretch"] / 40, "weights": weights}

    def updates(rows):
        (tmp_path / "north.csv").write_text("\n".join(rows))
        return [
            torch.cat([value.flatten() for value in update.values()])
            for fold in first_fold(settings, tmp_path, "north")[1]
            for sums in range(3)
            for _, update in [
                fold.method.client_update(
                    State(fold.private), first | agreed | {"sums": torch.tensor(sums)}, fold._site(1)
                )
            ]
        ]

    without, moves = updates(rows), []
    for name in ("new", "other"):
        wild = [f"{name},{9e9 + number},-7e8,east,fine,ill,1e11" for number in range(9)]
        moves += [float((a - b).norm()) for a, b in zip(updates([rows[0], *wild, *rows[1:]]), without, strict=True)]
    assert 0.99 < max(moves) < 1.0001


@pytest.mark.slow
@pytest.mark.parametrize("task", [TABLE_TASK, REGRESSION], ids=["classes", "regression"])
def test_sites_learn_a_table_of_undeclared_scale_and_the_alone_arm_stays_exact(task, tmp_path, seeded_noise):
    file = table_experiment(tmp_path, ["a", "b", "c"], HEAD + "\ntrain = { epochs = 1, batch-size = 128 }", task)
    for seed, name in enumerate("abc"):
        table(tmp_path / f"{name}.csv", 300, seed)
    result = run(tmp_path / "out", load_settings(file))
    assert scores(result, "epsilon") == pytest.approx(dict.fromkeys("abc", 8))
    proxy = load_file(tmp_path / "out/proxy.safetensors")
    assert proxy["centre"][:2].tolist() == pytest.approx([55, 2.5], rel=0.1)
    assert proxy["scale"][:2].tolist() == pytest.approx([20, 1.45], rel=0.25)
    age, dose = proxy["1.weight"][-1, :2]
    assert age > 5 * abs(dose) and (task == TABLE_TASK or 120 < age < 280)
    other = run(tmp_path / "other", load_settings(file, expand({"privacy.epsilon": 0.05})))
    assert scores(other, "local_score") == scores(result, "local_score")
    assert "This is the gain under privacy" in (tmp_path / "out/sites/a/report.html").read_text()
    cli("report", tmp_path / "out")
    assert "only a simulation shows them" in (tmp_path / "out/report.html").read_text()


def test_a_repeated_round_sends_the_same_noise_and_spends_nothing(tmp_path, no_pages):
    settings, sent = tiny({"privacy.epsilon": 2, "twin": False}), []

    def handler(message, context):
        replies = [app(message, context) for _ in range(2)]
        sent.append([[array.data for array in reply.content.get("arrays", {}).values()] for reply in replies])
        if round_of(message) == 2:
            bias = message.content["arrays"]["1.bias"]
            message.content["arrays"]["1.bias"] = type(bias)(bias.numpy() + 1)
            assert app(message, context).error.reason.startswith("fedekd:given:")
            message.content["arrays"]["1.bias"] = bias
        return replies[0]

    assert set(scores(run(tmp_path / "out", settings, handler), "epsilon").values()) == {2}
    assert all(first == second for first, second in sent) and any(first for first, _ in sent)
    last = json.loads((tmp_path / "out/sites/site-0/ledger.jsonl").read_text().splitlines()[-1])
    assert last["spent"] == pytest.approx(cost_of(2, 1e-5))


def test_a_run_cannot_be_resumed_with_other_privacy(tmp_path, no_pages):
    masked = {"privacy.secure-sum": True}
    for number, (before, now) in enumerate([({}, {"privacy.epsilon": 2}), (masked, {"privacy.secure-sum": False})]):
        run(tmp_path / str(number), tiny({"rounds": 1, "twin": False} | before))
        with pytest.raises(FedeKDError, match=r"privacy\.\S+ was"):
            run(tmp_path / str(number), tiny({"rounds": 1, "twin": False} | now), resume=True)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model.proxy": "test_secure_sum:normalised"}, "has BatchNorm"),
        ({"method": "fedavg"}, "under fedavg nothing bounds"),
        ({"method": "fml"}, "under fml nothing bounds"),
        ({"data.name": "diabetes", "model.proxy": "mlp-small"}, "model.proxy"),
        ({"privacy.epsilon": 0}, "privacy.epsilon"),
        ({"privacy.delta": 0.5}, "privacy.delta"),
    ],
)
def test_what_epsilon_cannot_cover_is_refused_by_name_before_the_run(changes, named, tmp_path):
    with pytest.raises(SettingsError, match=named):
        run(tmp_path / "out", tiny({"privacy.epsilon": 8} | changes))
    assert not list(tmp_path.glob("out/sites"))


@pytest.mark.parametrize("column", ["mrn", "participant_id", "patient_id", "nothing", "equal rows"])
def test_one_patient_fewer_moves_no_other_to_another_split(column, tmp_path):
    file = table_experiment(tmp_path, ["north"], "privacy.epsilon = 1")
    header, *lines = table(tmp_path / "north.csv", 200).read_text().splitlines()
    if column == "equal rows":
        lines = [lines[number % 2] for number in range(200)]
    elif column != "nothing":
        header, lines = f"{column},{header}", [f"X{number},{line}" for number, line in enumerate(lines)]

    def splits(lines):
        (tmp_path / "north.csv").write_text("\n".join([header, *lines]))
        chosen, _ = select(settings := load_settings(file), "north", settings.sites["north"], tmp_path)
        return Counter((split, pool.inputs[row].tobytes()) for split, (pool, rows, _) in chosen.items() for row in rows)

    everyone, fewer = splits(lines), splits(lines[1:])
    assert (everyone - fewer).total() == 1 and {split for split, _ in fewer} == {"train", "validation", "test"}
