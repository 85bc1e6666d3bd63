"""The consensus proxy is the pooled solution, and the linear model alone is scikit-learn's."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV, Ridge
from sklearn.metrics import log_loss
from support import round_of, run, scores, site_of, table_experiment
from test_steps import begin

from fedekd_app import predict
from fedekd_app.config.loading import expand, load_settings
from fedekd_app.data.site_data import Split
from fedekd_app.data.splits.cross_validation import inner_folds
from fedekd_app.distill import CLASSIFICATION, MULTI_LABEL, REGRESSION
from fedekd_app.errors import SettingsError
from fedekd_app.federation.client import app
from fedekd_app.federation.wire import to_tensors
from fedekd_app.methods.averaging import Payloads
from fedekd_app.methods.consensus import ConsensusMethod, agreed_weights
from fedekd_app.methods.registry import ignored_settings, method_for
from fedekd_app.models.zoo import ZOO
from fedekd_app.training.linear import PENALTIES, LinearFits, blend_of_penalties
from fedekd_app.training.loop import Learner
from fedekd_app.training.vectors import Standard, Vectors

pytestmark = pytest.mark.usefixtures("no_pages", "few_trees")
TABLE = {"method": "fedekd-plus", "task.target": "y", "task.numeric": "a,b", "task.classes": "no,yes", "sites.x": {}}


def features(rows, seed, task, width=6):
    rng = np.random.default_rng(seed)
    inputs = rng.normal(seed / 2, 1, (rows, width))
    signal = inputs[:, :3] @ [1.0, -1.0, 0.5] + rng.logistic(size=rows)
    targets = torch.tensor(signal).float() if task is REGRESSION else torch.tensor(signal > 0).long()
    return Vectors(torch.tensor(inputs).float(), targets, torch.arange(rows) % 4, torch.zeros(0, 2))


def federate(sites, task, rounds, absent=lambda round, site: False):
    """The totals after the method's own steps. The server is handed nothing but their sum."""
    outputs, width = 1 if task is REGRESSION else 2, sites[0].inputs.shape[1]
    kind = {"task.kind": task.kind, "task.classes": [] if task is REGRESSION else ["no", "yes"], "plus.solver": "admm"}
    method = method_for(load_settings(None, expand(TABLE | kind | {"gate.lambda-kd": 0})))
    _, state, site = begin({"task.kind": task.kind}, [[0.0] * outputs], [0])
    site = replace(site, new_linear=lambda: ZOO["linear"]((width,), outputs))
    states = [replace(state, private=Learner.copy(state.private)) for _ in sites]
    totals = method.first_broadcast(site.new_linear().state_dict())
    for round in range(1, rounds + 1):
        sent = []
        for index in (index for index in range(len(sites)) if not absent(round, index)):
            own = replace(site, vectors=lambda index=index: sites[index])
            states[index], change = method.client_update(states[index], totals, own)
            sent.append(change)
        summed = {key: sum(change[key] for change in sent) for key in totals}
        totals = method.aggregate({}, Payloads(totals, [summed], [1], len(sites), round == rounds))[1]
    return totals


@pytest.mark.parametrize("task", [CLASSIFICATION, REGRESSION], ids=lambda task: task.kind)
@pytest.mark.parametrize(("rounds", "absent"), [(15, lambda *_: False), (30, lambda round, k: (round + k) % 3 == 0)])
def test_the_proxy_is_the_model_of_the_pooled_rows(task, rounds, absent):
    sites = [features(rows, seed, task) for seed, rows in enumerate((40, 150, 300))]
    found = agreed_weights(task, federate(sites, task, rounds, absent))[-1, 3, :, :-1]
    inputs = np.hstack([torch.cat([site.inputs for site in sites]), np.repeat(30 * np.eye(3), (40, 150, 300), 0)])
    targets, penalty = torch.cat([site.targets for site in sites]), float(PENALTIES[3])
    # Two logits share the one that scikit-learn has, and its ridge has no ½.
    model = Ridge(penalty / 2) if task is REGRESSION else LogisticRegression(C=2 / penalty, tol=1e-8, max_iter=999)
    expected = model.fit(inputs, targets).coef_.ravel()[:6]
    assert (found[0] if task is REGRESSION else found[1] - found[0]).numpy() == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("task", [CLASSIFICATION, REGRESSION, MULTI_LABEL], ids=lambda task: task.kind)
def test_the_slope_is_the_losss_gradient_and_the_curvature_bounds_its_change(task):
    targets = {"classification": [1, 0], "regression": [0.5, -2.0], "multi-label": [[1, np.nan], [0, 1]]}[task.kind]
    targets, outputs = torch.tensor(targets), torch.zeros(2, 1 if task is REGRESSION else 2)
    total = lambda outputs: task.loss(outputs, targets).sum()  # noqa: E731
    gradient = torch.autograd.functional.jacobian(total, outputs + 0.3)
    assert torch.allclose(task.slope(outputs.T + 0.3, targets).T, gradient)
    hessian = torch.autograd.functional.hessian(total, outputs).reshape(outputs.numel(), -1)
    assert float(torch.linalg.eigvalsh(hessian)[-1]) == pytest.approx(task.curvature)


@pytest.mark.parametrize(("rows", "width"), [(300, 10), (80, 150)])
def test_alone_is_no_worse_than_scikit_learns_cross_validated_model(rows, width):
    own, test = features(rows, 0, CLASSIFICATION, width), features(3000, 0, CLASSIFICATION, width)
    test = replace(test, inputs=test.inputs[rows:], targets=test.targets[rows:])
    tuned = LinearFits(own, Standard.of(own.moments()), CLASSIFICATION, 2).tuned_alone().state_dict
    ours = log_loss(test.targets, (test.inputs @ tuned["1.weight"].T + tuned["1.bias"]).double().softmax(1))
    theirs = LogisticRegressionCV(scoring="neg_log_loss", l1_ratios=(0,), use_legacy_attributes=False)
    assert ours < log_loss(test.targets, theirs.fit(own.inputs, own.targets).predict_proba(test.inputs)) + 0.005


def test_held_out_outputs_know_nothing_of_their_own_labels():
    own = features(80, 0, CLASSIFICATION, 150)
    flipped = replace(own, targets=torch.where(own.folds == 0, 1 - own.targets, own.targets))
    fits = [LinearFits(vectors, Standard.of(own.moments()), CLASSIFICATION, 2) for vectors in (own, flipped)]
    zero, blend = torch.zeros(5, 8, 2, 151), torch.eye(8)[2]
    weights = [fit.minimise(zero, zero, PENALTIES.reshape(-1, 1, 1), torch.zeros(1), 20) for fit in fits]
    tuned = [fit.tuned(w, fit.intercepts(w, None), blend) for fit, w in zip(fits, weights, strict=True)]
    assert torch.allclose(tuned[0].held_out[::4], tuned[1].held_out[::4], atol=1e-4)
    assert not torch.allclose(tuned[0].state_dict["1.weight"], tuned[1].state_dict["1.weight"], atol=1e-2)


def test_the_penalties_posterior():
    losses = torch.tensor([4.0, 4 + np.log(3)])
    assert blend_of_penalties(CLASSIFICATION, losses, 9).tolist() == pytest.approx([0.75, 0.25])
    assert blend_of_penalties(REGRESSION, torch.tensor([1.0, 2.0]).double(), 4).tolist() == pytest.approx([0.8, 0.2])


def test_sums_give_the_pooled_scale_and_a_column_of_few_values_stays_home():
    def site(values, centre, scale):
        values = torch.tensor(values)
        inputs = torch.stack([((values - centre) / scale).nan_to_num(), values.isnan()], 1)
        return Vectors(inputs, values, values, torch.tensor([[centre, scale]], dtype=torch.float64), 4.0)

    north, south = site([1.0, 2, 3, 4, 5, np.nan], 3, 2), site([11.0, 12, 13, 14, 15], 10, 0.5)
    standard = Standard.of(north.moments() + south.moments())
    assert (float(standard.centre[0]), float(standard.scale[0])) == pytest.approx((8, 27**0.5))
    assert north.on(standard, north.inputs)[[0, 5], 0].tolist() == pytest.approx([-7 / 27**0.5, 0])
    weight, bias = north.as_own(standard, torch.tensor([[2.0, 3.0]]), torch.tensor([1.0]))
    shared = north.on(standard, north.inputs) @ torch.tensor([2.0, 3.0]) + 1
    assert torch.allclose(4 * (north.inputs @ weight[0] + bias), shared, atol=1e-5)
    assert site([7.0, 8, *[np.nan] * 9], 7, 1).moments()[:, 0].tolist() == [0, 0, 0]


def test_inner_folds_keep_a_patient_whole_and_the_validation_rows_apart():
    train = Split(np.zeros(24), np.arange(24), np.arange(24) // 12, [], np.arange(24) // 2)
    folds = inner_folds(train, Split(np.zeros(5), np.arange(5), np.zeros(5), []), 4, np.random.default_rng(0))
    assert np.bincount(folds).tolist() == [5, 8, 8, 8] and not folds[24:].any()
    assert (folds[:24:2] == folds[1:24:2]).all()


def hospitals(folder, changes=(), *, sites=3, opposed=False):
    """Twenty weak columns in large units, a different range at each site, and no declared scale."""
    folder.mkdir(exist_ok=True)
    columns = [f"c{index}" for index in range(20)]
    for site in range(sites):
        rng = np.random.default_rng(site)
        values = rng.normal(0, 1 + site / 2, (150, 20))
        signal = values.sum(1) / 2 * (-1 if opposed and site == 0 else 1)
        table = pd.DataFrame(2e6 + 1e5 * (values + site), columns=columns).mask(rng.random((150, 20)) < 0.03)
        table["y"], table["days"] = np.where(signal + rng.logistic(size=150) > 0, "yes", "no"), 500 + 40 * signal
        table["days"] += rng.normal(0, 60, 150)
        table.to_csv(folder / f"{site}.csv", index=False)
    given = {"method": "fedekd-plus", "task.target": "y", "task.classes": "no,yes", "task.numeric": columns}
    given |= {"rounds": 5, "train.epochs": 1, "train.batch-size": 64, "model.private": "mlp-small"}
    given |= {"task.metric": "log-loss", **{f"sites.s{k}.data": str(folder / f"{k}.csv") for k in range(sites)}}
    return load_settings(None, expand(given | dict(changes)))


@pytest.fixture(scope="module")
def leading(tmp_path_factory):
    folder = tmp_path_factory.mktemp("leading")
    return folder / "out", run(folder / "out", hospitals(folder))


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes", [{}, {"task.kind": "regression", "task.classes": [], "task.target": "days", "task.metric": "rmse"}]
)
def test_the_proxy_leads_and_the_export_is_the_model_that_was_scored(changes, tmp_path, request):
    settings = hospitals(tmp_path, changes)
    out, result = (tmp_path / "out", run(tmp_path / "out", settings)) if changes else request.getfixturevalue("leading")
    assert min(p["proxy"] for p in scores(result, "predictor").values()) > 0.5
    tested, found = pd.read_csv(out / "sites/s1/test.csv"), predict(out / "sites/s1/model", tmp_path / "1.csv")
    exported = np.array(found.predictions)[tested["id"]].tolist()
    assert exported == (pytest.approx(tested["prediction"].tolist()) if changes else tested["prediction"].tolist())
    proxy = load_file(out / "proxy.safetensors")
    assert proxy["1.weight"].shape == (settings.task.outputs, 40)
    assert proxy["centre"][:20].numpy() == pytest.approx(2.1e6, rel=0.02)
    assert (proxy["1.weight"][-1, :20] > 0).float().mean() > 0.9


@pytest.mark.slow
def test_a_site_whose_labels_mean_the_opposite_keeps_its_own_model(tmp_path):
    site = run(tmp_path / "out", hospitals(tmp_path, {"plus.screen": False}, opposed=True))["sites"]["s0"]
    assert site["predictor"]["proxy"] < 0.05 and abs(site["delta"]) < 0.03


@pytest.mark.parametrize(("sites", "changes"), [(1, {}), (2, {"plus.share": False})])
def test_with_nobody_to_learn_from_delta_is_zero(sites, changes, tmp_path):
    settings = hospitals(tmp_path, changes | {"rounds": 3, "analyses": []}, sites=sites)
    assert set(scores(run(tmp_path / "out", settings), "delta").values()) == {0}


@pytest.mark.slow
def test_sampling_leaves_the_alone_scores_and_noise_breaks_nothing(tmp_path, leading):
    everyone = leading[1]
    some = run(tmp_path / "some", hospitals(tmp_path, {"federation.fraction": 0.67, "stress.noise-proxy": "s0"}))
    assert scores(some, "local_score") == scores(everyone, "local_score")
    assert some["summary"]["avg_delta"] < 0.03


@pytest.mark.parametrize("rival", ["Linear", "PooledLinear"])
@pytest.mark.slow
def test_a_yardstick_beats_chance(rival, tmp_path):
    changes = {"method": f"fedekd_app.methods.rivals:{rival}", "rounds": 1, "twin": False}
    result = run(tmp_path / "out", hospitals(tmp_path, changes, sites=2), twins=tmp_path / "twins")
    assert result["summary"]["mean_score"] < 0.6


@pytest.mark.parametrize(
    "given",
    [{"model.proxy": "mlp"}, {"proxy.lr": 0.1}, {"plus.drift": 0}, {"federation.aggregation": "median"}],
    ids=str,
)
def test_only_its_own_setting_turns_consensus_off(given):
    with pytest.raises(SettingsError, match=rf"^{next(iter(given))}: .* or set plus.consensus = false"):
        load_settings(None, expand(TABLE | given))
    averaged = load_settings(None, expand(TABLE | given | {"plus.consensus": False}))
    assert not isinstance(method_for(averaged), ConsensusMethod) and ignored_settings(averaged) is None


def sent_by_north(folder, sick, wards):
    """Its updates to a coordinator who reads them, as the north of two hospitals."""
    rng, updates = np.random.default_rng(0), []
    file = table_experiment(folder, head="rounds = 3\ntwin = false\ntrain.epochs = 1\nmodel.private = 'linear'")
    rows = {"age": rng.integers(20, 90, 80), "dose": rng.uniform(0, 5, 80), "split": ["train"] * 60 + ["test"] * 20}
    rows["split"][50:60] = ["validation"] * 10
    rows |= {"ward": np.where(np.arange(80) < wards, "west", "east")}
    rows |= {"outcome": np.where((np.arange(80) > 10) & (np.arange(80) <= 10 + sick), "ill", "well")}
    pd.DataFrame(rows).to_csv(folder / "north.csv", index=False)

    def handler(message, context):
        reply = app(message, context)
        if site_of(context) == 0 and round_of(message) in (1, 2, 3):
            updates.append(to_tensors(reply.content["arrays"]))
        return reply

    run(folder / "out", load_settings(file), handler)
    return updates


def test_an_update_that_is_read_on_its_own_tells_no_small_cell(tmp_path):
    def alike(first, second):
        """In the sums, and in the fit on all rows: the other fits' rows are drawn by class."""
        pairs = [(a["moments"], b["moments"]) for a, b in zip(first, second, strict=True)]
        pairs += [(a[key][-1], b[key][-1]) for a, b in zip(first, second, strict=True) for key in ("right", "hessian")]
        return all(torch.allclose(*pair, atol=1e-4) for pair in pairs)

    none = sent_by_north(tmp_path / "none", sick=0, wards=0)
    assert alike(none, sent_by_north(tmp_path / "few", sick=4, wards=2))
    many = sent_by_north(tmp_path / "many", sick=25, wards=5)
    assert many[0]["moments"][1, -3:].tolist() == [55, 5, 0] and not alike(none[1:], many[1:])
    assert not many[1]["losses"].any()  # at first they would be the entropy of the classes' shares


def test_few_missing_values_and_a_rare_number_take_the_commonest():
    rare, gaps = torch.tensor([0.0] * 8 + [1] * 2), torch.tensor([1.0, 2, 3, 4, 5, 6, 7, 0, 0, 0])
    few = torch.tensor([5.0, 6] + [0] * 8)
    inputs = torch.stack([rare, gaps, few, rare * 0, gaps == 0, few == 0], 1)
    merged = Vectors(inputs, rare.long(), rare.long(), torch.tensor([[0.0, 1.0]] * 3)).without_small_cells()
    assert merged.inputs.sum(0).tolist() == [0, 28 + 3 * 4, 0, 0, 0, 10] and not merged.targets.any()


def test_consensus_needs_vectors():
    with pytest.raises(SettingsError, match="needs a table, or model"):
        load_settings(None, expand({"plus.consensus": True}))
