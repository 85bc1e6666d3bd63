"""Under consensus, a fit ends when it has converged, and a network when the blend has no use for it."""

import numpy as np
import pandas as pd
import pytest
from support import app, round_of, run, scores

from fedekd_app.config.loading import expand, load_settings
from fedekd_app.errors import SettingsError

ROUNDS = 14


def settings_in(folder, changes=None, sites=("plain", "crossed")):
    """Only a network can learn the second site's outcome."""
    for seed, name in enumerate(("plain", "crossed")):
        x = (rng := np.random.default_rng(seed)).normal(size=(300 if seed else 80, 2))
        odds = 8 * x[:, 0] * x[:, 1] if seed else x[:, 0]
        frame = pd.DataFrame(x.round(3), columns=["a", "b"]).assign(y=(odds + rng.logistic(size=len(x)) > 0) * 1)
        frame.to_csv(folder / f"{name}.csv", index=False)
    given = {"task.target": "y", "task.classes": ["0", "1"], "task.numeric": ["a", "b"], "analyses": []}
    given |= {"rounds": ROUNDS, "personalize.boosting": False, "train.epochs": 1, "train.lr": 0.003}
    files = {f"sites.{name}.data": str(folder / f"{name}.csv") for name in sites}
    return load_settings(None, expand(given | files | (changes or {})))


def turns(result, site):
    return sum("train_loss" in row["sites"][site] for row in result["rounds"])


@pytest.mark.slow
def test_only_needless_work_is_spared_and_a_resume_spares_the_same(tmp_path):
    said, settings = [], settings_in(tmp_path)
    early = run(tmp_path / "early", settings, twins=tmp_path / "twins", say=said.append)
    whole = run(tmp_path / "whole", settings_in(tmp_path, {"plus.early-stop": False}), twins=tmp_path / "twins")
    last = len(early["rounds"])
    assert last < ROUNDS - 1 and f"stopping after round {last}: the proxy has converged" in said
    assert turns(early, "plain") < last == turns(early, "crossed") and turns(whole, "plain") == ROUNDS
    for key in ("score", "local_score"):
        assert scores(early, key) == pytest.approx(scores(whole, key), abs=0.01)
    for key in ("private_score", "twin_score"):  # the network that is of use has had every turn
        assert scores(early, key)["crossed"] == pytest.approx(scores(whole, key)["crossed"], abs=1e-3)
    assert scores(early, "twin_score")["plain"] != scores(whole, "twin_score")["plain"]

    def interrupted(message, context):
        if round_of(message) > ROUNDS:
            raise KeyboardInterrupt
        return app(message, context)

    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "again", settings, interrupted, twins=tmp_path / "twins")
    again = run(tmp_path / "again", settings, twins=tmp_path / "twins", resume=True)
    assert len(again["rounds"]) == last and scores(again) == scores(early)


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{"folds": 2}, {"plus.solver": "admm", "rounds": 20}])
def test_the_alone_arm_stops_as_the_site_would_on_its_own(changes, tmp_path):
    both = run(tmp_path / "both", settings_in(tmp_path, changes), twins=tmp_path / "twins")
    lone = run(tmp_path / "lone", settings := settings_in(tmp_path, changes, ["plain"]), twins=tmp_path / "twins")
    assert len(lone["rounds"]) < settings.rounds
    assert scores(lone)["plain"] == scores(lone, "local_score")["plain"] == scores(both, "local_score")["plain"]


@pytest.mark.parametrize("other", [{"patience": 2}, {"plus.consensus": False}])
def test_it_is_off_where_it_cannot_apply(other, tmp_path):
    assert settings_in(tmp_path).plus.early_stop and not settings_in(tmp_path, other).plus.early_stop
    with pytest.raises(SettingsError, match=r"plus\.early-stop"):
        settings_in(tmp_path, other | {"plus.early-stop": True})
