"""Whole runs under a secure sum."""

import numpy as np
import pytest
import torch
from flwr.app import Array
from safetensors.torch import load_file
from support import result_in, round_of, run, site_of, table_experiment, tiny, weights_in

from fedekd_app.config.loading import expand, load_settings
from fedekd_app.errors import FederationError, SettingsError
from fedekd_app.federation.client import app
from fedekd_app.methods.averaging import limit_own_update
from fedekd_app.privacy import fixedpoint

pytestmark = pytest.mark.usefixtures("no_pages", "few_trees")
SECURE = {"privacy.secure-sum": True, "twin": False}
NAMES = ["a", "b", "c", "d"]


def is_second(message):
    return "fedekd-cohort" in message.content.config_records["config"]


def is_masked(reply):
    return reply.has_content() and "masked" in reply.content.array_records.get("arrays", {})


def normalised(shape, outputs):
    return torch.nn.Sequential(torch.nn.BatchNorm2d(1), torch.nn.Flatten(), torch.nn.Linear(64, outputs))


def tables(folder, changes=None):
    file = table_experiment(folder, NAMES, 'method = "fedekd-plus"\nrounds = 4\nplus.screen = false')
    return load_settings(file, expand(SECURE | (changes or {})))


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"method": "fedekd-plus", "model.proxy": "cnn-small"},
        {"method": "feddyn", "folds": 2},
        pytest.param({"method": "fedavg", "federation.aggregation": "uniform"}, marks=pytest.mark.slow),
        pytest.param({"method": "fml"}, marks=pytest.mark.slow),
        pytest.param({"model.proxy": "test_secure_sum:normalised"}, marks=pytest.mark.slow),
        pytest.param({"method": "fedekd-plus", "model.proxy": "cnn-small", "rounds": 10}, marks=pytest.mark.slow),
        pytest.param("consensus", marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_the_global_proxy_is_the_plain_one_and_no_update_is_in_the_clear(changes, tmp_path):
    settings, arrays = tables(tmp_path) if changes == "consensus" else tiny(SECURE | changes), []

    def handler(message, context):
        arrays.extend((reply := app(message, context)).content.get("arrays", {}).items())
        return reply

    run(tmp_path / "masked", settings, handler)
    run(tmp_path / "plain", settings.unprotected())
    masked, plain = (load_file(tmp_path / name / "proxy.safetensors") for name in ("masked", "plain"))
    torch.testing.assert_close(masked, plain, atol=1e-5, rtol=0)
    assert [(key, array.dtype) for key, array in arrays] == [("masked", "uint64")] * (
        (settings.rounds + 2 * settings.screens) * len(settings.site_names)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("phase", "round"),
    [("training", 1), ("offering", 1), ("masking", 1), ("sending", 1), ("training", 3), ("offering", 3)],
)
def test_a_site_that_drops_out_for_good_costs_at_most_that_round(phase, round, tmp_path, monkeypatch):
    gone, words, encode = [], [], fixedpoint.encode
    monkeypatch.setattr(fixedpoint, "encode", lambda own, *more: words.append(encode(own, 1)) or encode(own, *more))

    def handler(message, context):
        if site_of(context) != 3:
            return app(message, context)
        if not gone and round_of(message) == round and is_second(message) == (phase in ("masking", "sending")):
            gone.append(phase in ("offering", "sending") and app(message, context))
        return None if gone else app(message, context)

    result = run(tmp_path / "out", tables(tmp_path, {"federation.min-sites": 3}), handler)
    lost = [row["round"] for row in result["rounds"] if row.get("lost")]
    assert lost == ([round] if phase in ("masking", "sending") or round > 1 else [])
    assert result["absent"] == ["d"] and min(site["accuracy"] for site in result["sites"].values()) > 0.7
    assert len({vector.tobytes() for vector in words}) == len(words)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "late", "twice", "lost"),
    [
        ("tables", 0, [1], []),
        ("tables", 2, [1, 3, 4], [2]),
        ("images", 2, [1, 2, 3, 4], []),
        ("all needed", 0, [1], []),
    ],
)
def test_a_round_takes_one_exchange_where_a_dropout_costs_little(kind, late, twice, lost, tmp_path):
    seconds, images = set(), {"rounds": 4, "data.sites": 4, "federation.min-sites": 3 + (kind == "all needed")}

    def handler(message, context):
        seconds.add(is_second(message) and round_of(message))
        return None if late and (round_of(message), site_of(context)) == (late, 0) else app(message, context)

    result = run(tmp_path / "out", tables(tmp_path) if kind == "tables" else tiny(SECURE | images), handler)
    assert sorted(seconds - {False}) == twice and [row["round"] for row in result["rounds"] if row.get("lost")] == lost


def test_a_vector_that_was_tampered_with_never_gives_a_sum(tmp_path):
    def handler(message, context):
        reply = app(message, context)
        if is_masked(reply) and site_of(context) == 0:
            reply.content["arrays"]["masked"] = Array(reply.content["arrays"]["masked"].numpy() * np.uint64(3))
        return reply

    with pytest.raises(FederationError, match="round 3's masks did not cancel"):
        run(tmp_path / "out", tables(tmp_path), handler)
    assert not (tmp_path / "out/proxy.safetensors").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("sites", "rewind"), [(3, False), (3, True), (4, False)])
def test_a_coordinator_that_dies_amid_the_masked_updates_resumes(sites, rewind, tmp_path):
    settings = tiny(SECURE | {"rounds": 4, "data.sites": sites})
    given = {}

    def handler(message, context):
        if is_masked(reply := app(message, context)):
            given.setdefault(who := (round_of(message), site_of(context)), []).append(reply.content["arrays"]["masked"])
            if who == (3, 2) and len(given[who]) == 1:
                raise KeyboardInterrupt
        return reply

    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "out", settings, handler)
    run(tmp_path / "out", settings, handler, resume=True, rewind=rewind)
    lost = [row["round"] for row in result_in(tmp_path / "out")["rounds"] if row.get("lost")]
    if rewind:
        assert lost == [2, 3]
    else:
        run(tmp_path / "unbroken", settings)
        assert not lost and weights_in(tmp_path / "out") == weights_in(tmp_path / "unbroken")
    assert all(array.data == arrays[0].data for arrays in given.values() for array in arrays)


def test_a_site_limits_its_update_by_its_own_earlier_ones():
    sent = {"w": torch.zeros(2), "steps": torch.tensor(0)}
    update = {"w": torch.tensor([30.0, 40.0]), "steps": torch.tensor(7)}
    assert limit_own_update(sent, update, None, 2)[1].tolist() == [50]
    limited, lengths = limit_own_update(sent, update, torch.tensor([5.0, 1.0]), 2)
    assert limited["w"].tolist() == [6, 8] and limited["steps"] == 7 and lengths.tolist() == [5, 1, 10]


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"federation.aggregation": "median"}, "federation.aggregation: a median"),
        ({"federation.aggregation": "trimmed-mean"}, "federation.aggregation: a trimmed-mean"),
        ({"federation.fraction": 0.5}, "federation.fraction"),
        ({"data.sites": 2}, "at least 3 sites, not 2"),
        ({"federation.min-sites": 2}, "federation.min-sites"),
        ({"method": "pooled"}, "pools the sites' data"),
    ],
)
def test_what_a_sum_cannot_do_is_refused_by_name_before_the_run(changes, named, tmp_path):
    with pytest.raises(SettingsError, match=named):
        run(tmp_path / "out", tiny(SECURE | changes))
    assert not list(tmp_path.glob("out/sites"))
