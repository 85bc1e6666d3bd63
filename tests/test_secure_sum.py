import json

import numpy as np
import pytest
import torch
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from flwr.app import Array
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from support import result_in, round_of, run, site_of, table_experiment, tiny, weights_in

from fedekd_app.config.loading import expand, load_settings
from fedekd_app.config.policy import Policy
from fedekd_app.errors import DivergedError, FederationError, RefusedError, SettingsError
from fedekd_app.federation.client import app
from fedekd_app.methods.averaging import limit_own_update
from fedekd_app.privacy import fixedpoint
from fedekd_app.privacy.masks import Masking
from fedekd_app.privacy.peers import Keyring
from fedekd_app.privacy.release import WEIGHT, Releases

pytestmark = pytest.mark.usefixtures("no_pages")
SECURE = {"privacy.secure-sum": True, "twin": False}
NAMES = ["a", "b", "c", "d"]
UPDATE = {"w": torch.tensor([1.5, -2.0])}


def is_second(message):
    return "fedekd-cohort" in message.content.config_records["config"]


def normalised(shape, outputs):
    return torch.nn.Sequential(torch.nn.BatchNorm2d(1), torch.nn.Flatten(), torch.nn.Linear(64, outputs))


def tables(folder, changes=None):
    file = table_experiment(folder, NAMES, 'method = "fedekd-plus"\nrounds = 4')
    return load_settings(file, expand(SECURE | (changes or {})))


@given(st.lists(st.floats(-1e6, 1e6, width=32), min_size=3, max_size=9), st.integers(1, 100_000))
def test_fixed_point_words_add_up_as_the_numbers_do(values, weight):
    like = {"single": torch.zeros(()), "double": torch.zeros(1, dtype=torch.float64)}
    parts = [{"single": torch.tensor(x), "double": torch.tensor([x * 1e9], dtype=torch.float64)} for x in values]
    total = fixedpoint.decode(fixedpoint.total(fixedpoint.encode(part, weight) for part in parts), like)
    size = weight * sum(map(abs, values))
    assert abs(total["single"] - weight * sum(values)) <= 1e-15 * size + 1e-16
    assert abs(total["double"] - weight * sum(values) * 1e9) <= 1e-6 * size + 1e-30


@pytest.mark.parametrize("value", [float("nan"), float("inf"), 2.0**40])
def test_a_value_that_would_wrap_around_is_an_error(value):
    with pytest.raises(DivergedError, match="too large for a secure sum"):
        fixedpoint.encode({"w": torch.tensor([value])})


def cohort_of(names, purpose="round 1"):
    parts = {name: Masking(name, purpose, X25519PrivateKey.generate()) for name in names}
    return parts, {name: part.offer(Keyring.simulated(name, NAMES).own) for name, part in parts.items()}


def test_masks_cancel_only_over_the_whole_cohort_as_every_site_saw_it():
    (parts, offers), peers = cohort_of(NAMES), Keyring.simulated("a", NAMES).peers
    words = np.arange(4000, dtype=np.uint64)
    masked = [part.masked(words, part.keys_of(offers, peers)) for part in parts.values()]
    assert (fixedpoint.total(masked) == 4 * words).all()
    fewer = {name: offers[name] for name in "abc"}
    told_otherwise = [parts["a"].masked(words, parts["a"].keys_of(fewer, peers)), masked[0]]
    for vector in (*masked, fixedpoint.total(masked[1:]), told_otherwise[0] - told_otherwise[1]):
        assert np.unpackbits(vector.view(np.uint8)).mean() == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("trick", ["invented", "forged", "replayed", "renamed", "garbled", "without it"])
def test_a_coordinator_cannot_invent_peers(trick):
    (parts, offers), peers = cohort_of("abc"), Keyring.simulated("a", NAMES).peers
    own = ec.generate_private_key(ec.SECP384R1())
    offers |= {
        "invented": {"z": Masking("z", "round 1", X25519PrivateKey.generate()).offer(own)},
        "forged": {"b": Masking("b", "round 1", X25519PrivateKey.generate()).offer(own)},
        "replayed": cohort_of("b", "round 0")[1],
        "renamed": {"d": offers["b"]},
        "garbled": {"b": "?"},
        "without it": cohort_of("a")[1],
    }[trick]
    with pytest.raises(RefusedError, match=r"no pinned key|lacks this site's own"):
        parts["a"].keys_of(offers, peers)


def offered(folder, round=1, changes=None, policy=None, plan="plan"):
    settings = tiny(SECURE | (changes or {}))
    sites = {name: Releases(folder / name, name, plan, settings, policy or Policy(), False) for name in NAMES}
    for site in sites.values():
        site.begin(UPDATE)
    return sites, {
        name: site.offer(site.admit(round, 0, UPDATE, 1.0), UPDATE, 1, Keyring.simulated(name, NAMES))
        for name, site in sites.items()
    }


def test_a_site_gives_one_masked_vector_for_a_round_and_an_update_joins_one_set_of_peers(tmp_path):
    (sites, offers), keyring = offered(tmp_path), Keyring.simulated("a", NAMES)
    first = sites["a"].masked(1, offers, keyring)
    assert b"secret" not in sites["a"].path.read_bytes()
    restarted, again = offered(tmp_path)
    assert again == offers and (restarted["a"].masked(1, offers, keyring) == first).all()
    with pytest.raises(RefusedError, match="another cohort"):
        sites["a"].masked(1, {name: offers[name] for name in "abc"}, keyring)
    with pytest.raises(RefusedError, match="after making an update for round 1"):
        sites["a"].admit(1, 0, {"w": torch.zeros(2)}, 1.0)
    _, later = offered(tmp_path, 2)
    assert later["a"] != offers["a"]
    with pytest.raises(RefusedError, match="already in a sum with other sites"):
        sites["a"].masked(2, {name: later[name] for name in "abc"}, keyring)


def test_sites_that_were_sent_different_weights_do_not_sum(tmp_path):
    sites, offers = offered(tmp_path)
    asked = {name: site.admit(2, 0, {"w": torch.ones(2) * (name == "a")}, 1.0) for name, site in sites.items()}
    offers = {name: sites[name].offer(asked[name], UPDATE, 1, Keyring.simulated(name, NAMES)) for name in NAMES}
    with pytest.raises(RefusedError, match="no pinned key"):
        sites["a"].masked(2, offers, Keyring.simulated("a", NAMES))
    for other in (UPDATE | {"padding": torch.zeros(9)}, {"w": torch.zeros(3)}, {"w": UPDATE["w"].cfloat()}, {}):
        with pytest.raises(SettingsError, match="the plan's keys, shapes and types"):
            sites["a"].admit(3, 0, other, 1.0)


def test_too_small_a_cohort_is_refused(tmp_path):
    (sites, offers), keyring = offered(tmp_path, policy=Policy(min_peers=3)), Keyring.simulated("a", NAMES)
    for names, code in (("ab", "peers"), ("abc", "policy-min-peers")):
        with pytest.raises(RefusedError) as refused:
            sites["a"].masked(1, {name: offers[name] for name in names}, keyring)
        assert refused.value.code == code


def test_a_plan_that_changes_between_the_two_exchanges_gets_nothing(tmp_path):
    _, offers = offered(tmp_path, changes={"privacy.epsilon": 1})
    without_noise, _ = offered(tmp_path, plan="another plan")
    with pytest.raises(RefusedError, match="no pinned key"):
        without_noise["a"].masked(1, offers, Keyring.simulated("a", NAMES))


@pytest.mark.parametrize(("whole", "folds", "variance"), [(False, 1, 1), (True, 1, 4), (False, 2, 3)])
def test_a_sum_holds_the_noise_that_epsilon_needs(whole, folds, variance, tmp_path, monkeypatch):
    monkeypatch.setitem(UPDATE, "w", torch.zeros(20_000))
    sites, offers = offered(tmp_path, 1, {"privacy.epsilon": 1, "folds": folds}, Policy(whole_noise=whole))
    masked = [site.masked(1, offers, Keyring.simulated(name, NAMES)) for name, site in sites.items()]
    total = fixedpoint.decode(fixedpoint.total(masked), UPDATE | {WEIGHT: torch.ones(())})
    # One Gaussian at ε = 1 and δ = 1e-5 needs σ = 3.7306 (Balle and Wang, 2018), and the run has two rounds.
    assert float(total["w"].std()) == pytest.approx(3.7306 * (2 * variance) ** 0.5, rel=0.03)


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
        settings.rounds * len(settings.site_names)
    )


@pytest.mark.slow
@pytest.mark.parametrize("round", [1, 3])
@pytest.mark.parametrize("phase", ["training", "offering", "masking", "sending"])
def test_a_site_that_drops_out_for_good_costs_at_most_that_round(phase, round, tmp_path, monkeypatch):
    gone, words, encode = [], [], fixedpoint.encode
    monkeypatch.setattr(fixedpoint, "encode", lambda *given: words.append(encode(*given)) or words[-1])

    def handler(message, context):
        if site_of(context) != 3:
            return app(message, context)
        if not gone and round_of(message) == round and is_second(message) == (phase in ("masking", "sending")):
            gone.append(phase in ("offering", "sending") and app(message, context))
        return None if gone else app(message, context)

    result = run(tmp_path / "out", tables(tmp_path, {"federation.min-sites": 3}), handler)
    lost = [row["round"] for row in result["rounds"] if row.get("lost")]
    assert lost == ([round] if phase in ("masking", "sending") else [])
    assert result["absent"] == ["d"] and min(site["score"] for site in result["sites"].values()) > 0.7
    assert len({vector.tobytes() for vector in words}) == len(words)


def test_a_vector_that_was_tampered_with_never_gives_a_sum(tmp_path):
    def handler(message, context):
        reply = app(message, context)
        if is_second(message) and site_of(context) == 0:
            reply.content["arrays"]["masked"] = Array(reply.content["arrays"]["masked"].numpy() * np.uint64(3))
        return reply

    with pytest.raises(FederationError, match="round 3's masks did not cancel"):
        run(tmp_path / "out", tables(tmp_path), handler)
    assert not (tmp_path / "out/proxy.safetensors").exists()


@pytest.mark.slow
@pytest.mark.parametrize("rewind", [False, True])
def test_a_coordinator_that_dies_between_the_exchanges_resumes(rewind, tmp_path):
    settings = tiny(SECURE | {"rounds": 4})

    def handler(message, context):
        if round_of(message) == 3 and is_second(message) and site_of(context) == 2:
            app(message, context)
            raise KeyboardInterrupt
        return app(message, context)

    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "out", settings, handler)
    run(tmp_path / "out", settings, resume=True, rewind=rewind)
    lost = [row["round"] for row in result_in(tmp_path / "out")["rounds"] if row.get("lost")]
    if rewind:
        assert lost == [2, 3]
    else:
        run(tmp_path / "unbroken", settings)
        assert not lost and weights_in(tmp_path / "out") == weights_in(tmp_path / "unbroken")
    for ledger in tmp_path.glob("out/sites/*/ledger.jsonl"):
        lines = [entry for line in ledger.read_text().splitlines() if "masked" in (entry := json.loads(line))["fields"]]
        assert len({line["round"] for line in lines}) == len({line["sha256"] for line in lines}) > 0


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
