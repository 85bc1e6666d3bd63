import errno
import shutil

import pytest
from support import result_in, round_of, run, scores, site_of, table_experiment, tiny, weights_in

from fedekd_app.config.catalogue import METHODS
from fedekd_app.config.loading import load_settings
from fedekd_app.errors import DamagedStateError, FedeKDError, FederationError, SettingsError
from fedekd_app.federation.client import app
from fedekd_app.federation.direct import DirectGrid
from fedekd_app.federation.server.round_strategy import RoundStrategy
from fedekd_app.federation.simulated import InProcess
from fedekd_app.site.arms import Arm
from fedekd_app.storage import tensorfile

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_pages")]
FOUR = {"rounds": 4}


class Killed(BaseException):
    pass


def interrupted(out, settings, at=3):
    """The server dies after the sites have trained round `at`, before it aggregates."""
    aggregate = RoundStrategy.aggregate_train

    def dying(self, round, replies):
        if round == at:
            raise Killed
        return aggregate(self, round, replies)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        patch.setattr(RoundStrategy, "aggregate_train", dying)
        run(out, settings)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-20])


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    run(out := tmp_path_factory.mktemp("unbroken"), tiny(FOUR))
    return weights_in(out)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_resumes_to_the_same_weights(method, tmp_path):
    settings = tiny({"method": method, "rounds": 3, "data.sites": 2, "data.samples": 120})
    run(tmp_path / "whole", settings)
    interrupted(tmp_path / "broken", settings, at=2)
    result = run(tmp_path / "broken", settings, resume=True)
    assert weights_in(tmp_path / "broken") == weights_in(tmp_path / "whole")
    assert [row["round"] for row in result["rounds"]] == [1, 2, 3]
    assert result["summary"] == result_in(tmp_path / "whole")["summary"]


def test_a_resume_on_another_processor_keeps_the_precision_that_it_began_in(tmp_path, monkeypatch):
    settings = tiny({"rounds": 3, "runtime.precision": "auto"})
    monkeypatch.setattr("fedekd_app.training.engine._has_bfloat16", lambda _: False)
    run(tmp_path / "whole", settings)
    interrupted(tmp_path / "broken", settings, at=2)
    monkeypatch.setattr("fedekd_app.training.engine._has_bfloat16", lambda _: True)
    assert set(scores(run(tmp_path / "broken", settings, resume=True), "precision").values()) == {"float32"}
    assert weights_in(tmp_path / "broken") == weights_in(tmp_path / "whole")


def test_nobody_trains_a_round_twice(tmp_path, monkeypatch, unbroken):
    interrupted(tmp_path, tiny(FOUR))
    rounds, step = set(), Arm.step
    monkeypatch.setattr(Arm, "step", lambda arm, sent, site: (rounds.add(site.round), step(arm, sent, site))[1])
    run(tmp_path, tiny(FOUR), resume=True)
    assert rounds == {4, 5}
    assert weights_in(tmp_path) == unbroken


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model.private": "mlp"}, "model.private"),
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"folds": 2}, "folds was 1"),
    ],
)
def test_changed_settings_are_named(changes, named, tmp_path):
    interrupted(tmp_path, tiny(FOUR))
    with pytest.raises(SettingsError, match=named):
        run(tmp_path, tiny(FOUR | changes), resume=True)


def test_reordered_classes_and_changed_data_are_refused(tmp_path):
    file = table_experiment(tmp_path, head="rounds = 3")
    interrupted(tmp_path / "out", load_settings(file), at=2)
    with pytest.raises(SettingsError, match=r"task\.classes"):
        run(tmp_path / "out", load_settings(file, {"task": {"classes": ["ill", "well"]}}), resume=True)
    shutil.copy(tmp_path / "south.csv", tmp_path / "north.csv")
    with pytest.raises(FederationError, match="site north holds state from another experiment, or from other data"):
        run(tmp_path / "out", load_settings(file), resume=True)


def test_a_damaged_checkpoint_is_named_and_the_one_before_it_serves(tmp_path, unbroken):
    interrupted(tmp_path, tiny(FOUR))
    truncate(tmp_path / "checkpoints" / "round-2.safetensors")
    with pytest.raises(
        DamagedStateError, match=r"round-2\.safetensors is damaged; --resume --rewind goes on from round-1"
    ):
        run(tmp_path, tiny(FOUR), resume=True)
    run(tmp_path, tiny(FOUR), resume=True, rewind=True)
    assert weights_in(tmp_path) == unbroken


def test_a_sites_damaged_checkpoint_is_named_and_the_one_before_it_serves(tmp_path, unbroken):
    interrupted(tmp_path, tiny(FOUR))
    truncate(tmp_path / "sites/site-1/state/round-2.safetensors")
    with pytest.raises(FederationError, match="site-1 has a damaged checkpoint"):
        run(tmp_path, tiny(FOUR), resume=True)
    run(tmp_path, tiny(FOUR), resume=True, rewind=True)
    assert weights_in(tmp_path) == unbroken


def test_damage_found_in_mid_run_stops_it_while_a_rewind_still_mends_it(tmp_path, unbroken):
    def damaging(message, context):
        if (site_of(context), round_of(message)) == (1, 3):
            truncate(tmp_path / "sites/site-1/state/round-2.safetensors")
        return app(message, context)

    with pytest.raises(FederationError, match="site-1 has a damaged checkpoint"):
        run(tmp_path, tiny(FOUR), damaging)
    run(tmp_path, tiny(FOUR), resume=True, rewind=True)
    assert weights_in(tmp_path) == unbroken


def test_a_rewind_that_cannot_start_forgets_no_round(tmp_path):
    interrupted(tmp_path, settings := tiny(FOUR | {"federation.start-timeout": 0.2}))
    with pytest.raises(FederationError, match="absent"):
        run(tmp_path, settings, grid=DirectGrid(app, {}), resume=True, rewind=True)
    assert [row["round"] for row in run(tmp_path, tiny(FOUR), resume=True)["rounds"]] == [1, 2, 3, 4]


def test_min_sites_lets_a_run_go_on_without_a_site_that_refuses(tmp_path):
    interrupted(tmp_path, tiny(FOUR))
    shutil.rmtree(tmp_path / "sites/site-1/state")
    result = run(tmp_path, tiny(FOUR | {"federation.min-sites": 2}), resume=True)
    assert (result["status"], result["absent"]) == ("completed", ["site-1"])


def test_min_sites_may_not_change_how_many_are_sampled(tmp_path):
    sampling = FOUR | {"data.sites": 4, "federation.fraction": 0.5}
    interrupted(tmp_path, tiny(sampling))
    with pytest.raises(SettingsError, match=r"\(sites a round\) was 2 and is now 3"):
        run(tmp_path, tiny(sampling | {"federation.min-sites": 3}), resume=True)
    assert run(tmp_path, tiny(sampling | {"federation.min-sites": 1}), resume=True)["status"] == "completed"


def test_a_proxy_that_could_not_be_written_is_written_by_the_resume(tmp_path, monkeypatch, unbroken):
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr("fedekd_app.federation.server.round_strategy.save_file", None)
        run(tmp_path, tiny(FOUR))
    run(tmp_path, tiny(FOUR), resume=True)
    assert weights_in(tmp_path) == unbroken


def test_a_flipped_bit_is_damage(tmp_path):
    run(tmp_path, tiny())
    path = tmp_path / "checkpoints" / "round-2.safetensors"
    path.write_bytes((content := path.read_bytes())[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises(DamagedStateError):
        tensorfile.load(path)


@pytest.mark.parametrize(
    ("swap", "why"), [(False, "has lost its state"), (True, "holds state from another experiment")]
)
def test_missing_or_foreign_state_is_never_a_fresh_start(swap, why, tmp_path):
    interrupted(tmp_path, tiny(FOUR))
    shutil.rmtree(tmp_path / "sites/site-1/state")
    if swap:
        shutil.copytree(tmp_path / "sites/site-0/state", tmp_path / "sites/site-1/state")
    with pytest.raises(FederationError, match=f"site-1 {why}"):
        run(tmp_path, tiny(FOUR), resume=True)


def test_too_few_sites_stops_the_run_so_that_it_can_resume(tmp_path, unbroken):
    with pytest.raises(FederationError, match=r"round 2 has 1 of the 2.*site-1 did not answer.*site-2 did not answer"):
        run(tmp_path, tiny(FOUR), lambda m, c: None if site_of(c) and round_of(m) == 2 else app(m, c))
    assert result_in(tmp_path)["status"] == "failed"
    assert run(tmp_path, tiny(FOUR), resume=True)["status"] == "completed"
    assert weights_in(tmp_path) == unbroken


def test_a_site_that_missed_the_closing_exchange_collects_its_model_later(tmp_path, unbroken):
    settings = tiny(FOUR | {"federation.min-sites": 2})
    result = run(tmp_path, settings, lambda m, c: None if (site_of(c), round_of(m)) == (2, 5) else app(m, c))
    assert (result["status"], result["absent"]) == ("completed", ["site-2"])

    impatient = tiny(FOUR | {"federation.min-sites": 2, "federation.start-timeout": 0.2})
    with pytest.raises(FederationError, match="absent: site-2"):
        run(tmp_path, impatient, grid=DirectGrid(app, {}), resume=True)
    assert result_in(tmp_path) == result

    alone = DirectGrid(app, {7: InProcess({"partition-id": 2})})
    assert len(scores(run(tmp_path, settings, grid=alone, resume=True))) == 3
    assert weights_in(tmp_path) == unbroken


def test_a_full_disk_at_a_site_loses_nothing(tmp_path, monkeypatch, unbroken):
    save_file = tensorfile.save_file

    def filling(tensors, path, header):
        save_file(tensors, path, header)
        if "site-1" in str(path) and '"round": 3' in header["note"]:
            truncate(path)
            raise OSError(errno.ENOSPC, "No space left on device")

    settings = tiny(FOUR | {"federation.min-sites": 3})
    with monkeypatch.context() as patch, pytest.raises(FederationError, match="site-1 cannot write to its state"):
        patch.setattr(tensorfile, "save_file", filling)
        run(tmp_path, settings)
    assert "No space left" in (tmp_path / "sites/site-1/site.log").read_text()
    run(tmp_path, settings, resume=True)
    assert weights_in(tmp_path) == unbroken


def test_disk_use_does_not_grow_with_the_rounds(tmp_path):
    counts = []

    def counting(message, context):
        counts.append(len(list(tmp_path.rglob("round-*.safetensors"))))
        return app(message, context)

    run(tmp_path, tiny({"rounds": 10}), counting)
    assert max(counts[: len(counts) // 2]) == max(counts) <= 3 * 3 + 2


def test_a_second_run_leaves_the_first_alone_unless_told(tmp_path):
    run(tmp_path, tiny())
    before = weights_in(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FedeKDError, match="already holds a result"):
        run(tmp_path, tiny({"seed": 1}))
    assert weights_in(tmp_path) == before
    run(tmp_path, tiny({"seed": 1}), overwrite=True)
    assert weights_in(tmp_path) != before and (tmp_path / "notes.txt").exists()
