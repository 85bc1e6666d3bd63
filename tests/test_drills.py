"""Faults in a real federation. Each ends, where it can, with the weights of an unbroken run."""

import os
import shutil
import signal
import subprocess
from contextlib import contextmanager

import psutil
import pytest
from processes import Service, federation, finished, until, web_proxy
from support import ROOT, needs_real_data, result_in, round_of, run, scores, site_of, table_experiment, weights_in

from fedekd_app.config.loading import load_settings
from fedekd_app.deploy import guard
from fedekd_app.deploy.keys import Authority
from fedekd_app.deploy.processes import ProcessGroup, quiet_environment
from fedekd_app.federation.client import app

pytestmark = pytest.mark.drill
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
SITES = ("north", "south")
#: A lone deployed site rounds its Hessian, and a lone simulated one does not. ADMM sends none.
AS_SIMULATED = 'rounds = 2\nplus.solver = "admm"\n'


def experiment(folder, rounds, sites=SITES, timeout=40):
    return table_experiment(folder, sites, head=f"rounds = {rounds}\nfederation.round-timeout = {timeout}")


def unbroken(file):
    run(file.parent / "unbroken", load_settings(file))
    return weights_in(file.parent / "unbroken")


def test_an_overwrite_behind_a_proxy_outlasts_a_hangup_under_nohup_and_dies_whole_when_killed(tmp_path, monkeypatch):
    file, out = experiment(tmp_path, 40), tmp_path / "out"
    run(out, load_settings(file, {"rounds": 1}))
    earlier = weights_in(out)
    with web_proxy() as (proxy, asked), ProcessGroup() as family:
        monkeypatch.setenv("http_proxy", f"http://{proxy}")
        monkeypatch.setenv("no_proxy", "intranet.invalid")
        command = ["fedekd", "run", file, "--out", out, "--set", "runtime.workers=1", "--set", "runtime.engine=ray"]
        first = Service(family, ["nohup", *command, "--overwrite"], tmp_path / "first.log")
        first.says("round 1/40")
        first.process.send_signal(signal.SIGHUP)
        first.says("round 4/40")
        started = psutil.Process(first.process.pid).children(recursive=True)
        scratch = first.descendant("flower-superlink").cwd()
        first.process.kill()
        until(lambda: not any(map(guard.alive, started)), 30)
        assert len(started) > 8 and not os.path.exists(scratch)  # noqa: PTH110
        assert weights_in(out) == earlier and len(result_in(out)["rounds"]) == 1
        output = finished(Service(family, [*command, "--resume"], tmp_path / "second.log"))
    assert "resuming after round" in output and not asked
    assert weights_in(out) == unbroken(file)


def test_a_site_killed_in_mid_round_and_while_writing_its_checkpoint(tmp_path):
    file, out = experiment(tmp_path, 3), tmp_path / "out"
    with federation(tmp_path, SITES) as fed:
        folder = fed.make_fragile("north")
        (folder / "hold-2").touch()
        (folder / "tear-3").touch()
        fed.coordinator()
        north, _ = map(fed.site, SITES)
        first = fed.submit(file, "--out", out)
        until((folder / "holding").exists)
        north.kill()
        (folder / "hold-2").unlink()
        fed.site("north")
        assert "round 2 has 1 of the 2 replies that it needs: north" in finished(first, 1)
        assert "round 3 has 1 of the 2 replies that it needs: north" in finished(
            fed.submit("--resume", "--out", out), 1
        )
        assert list((fed.home("north") / "state").glob(".*.partial"))
        finished(fed.submit("--resume", "--out", out))
        assert not list((fed.home("north") / "state").glob(".*.partial"))
        assert fed.final_weights(out, SITES) == unbroken(file)


def test_the_server_app_killed_before_it_aggregates_and_the_superlink_restarted(tmp_path):
    file, out = experiment(tmp_path, 3, timeout=200), tmp_path / "out"
    with federation(tmp_path, SITES) as fed:
        folder = fed.make_fragile("north")
        for round in (2, 3):
            (folder / f"hold-{round}").touch()
        coordinator = fed.coordinator()
        for name in SITES:
            fed.site(name)
        first = fed.submit(file, "--out", out)
        until(lambda: (folder / "holding").exists() and (fed.home("south") / "state/round-2.safetensors").exists())
        coordinator.descendant("flwr-serverapp").kill()
        (folder / "holding").unlink()
        (folder / "hold-2").unlink()
        assert "--resume" in finished(first, 1)

        second = fed.submit("--resume", "--out", out)
        until((folder / "holding").exists)
        coordinator.kill()
        (folder / "hold-3").unlink()
        fed.coordinator()
        assert "--resume" in finished(second, 1)
        assert "resuming after round 2" in finished(fed.submit("--resume", "--out", out))
        assert fed.final_weights(out, SITES) == unbroken(file)


def test_a_straggler_is_left_out_rejoins_and_collects_its_model_later(tmp_path):
    sites = ("east", *SITES)
    file, out = experiment(tmp_path, 2, sites), tmp_path / "out"
    file.write_text("privacy.secure-sum = false\n" + file.read_text())  # which would need all three in every round
    with federation(tmp_path, sites) as fed:
        for name in sites:
            fed.approve(name, file)
        folder = fed.make_fragile("east")
        for round in (1, 3):
            (folder / f"hold-{round}").touch()
        fed.coordinator()
        services = list(map(fed.site, sites))
        first = fed.submit(file, "--out", out)
        first.says("round 1/2")
        (folder / "hold-1").unlink()
        assert "not every site has its final model: east" in finished(first, 1)
        (folder / "hold-3").unlink()
        for service in services[1:]:
            service.stop()
        assert "waiting for east to collect" in finished(fed.submit("--resume", "--out", out))
        assert [list(row["sites"]) for row in result_in(out)["rounds"]] == [list(SITES), list(sites)]

        run(
            tmp_path / "lost",
            load_settings(file),
            lambda m, c: None if (site_of(c), round_of(m)) == (0, 1) else app(m, c),
        )
        assert fed.final_weights(out, sites) == weights_in(tmp_path / "lost")


def test_a_private_model_whose_state_is_over_150_mb(tmp_path):
    file = table_experiment(
        tmp_path, ["north"], head=f"{AS_SIMULATED}twin = false\ntrain = {{ epochs = 1, lr = 1e-4 }}"
    )
    file.write_text(file.read_text() + 'model = "big:build"\n')
    with federation(tmp_path, ["north"]) as fed:
        fed.configure("north", 'model = "big:build"\n')
        for folder in (tmp_path, fed.root / "sites/north"):
            (folder / "big.py").write_text(
                "from fedekd_app.models.zoo import mlp\ndef build(shape, n):\n    return mlp((3700, 3700), shape, n)"
            )
        fed.coordinator()
        fed.site("north")
        finished(fed.submit(file, "--out", tmp_path / "out"))
        assert (fed.home("north") / "state/round-2.safetensors").stat().st_size > 150e6
        assert fed.final_weights(tmp_path / "out", ["north"]) == unbroken(file)


def test_a_shared_model_of_many_chunks_passes_the_gateway(tmp_path):
    file = table_experiment(tmp_path, ["north"], head='rounds = 1\nplus.consensus = false\nmodel.proxy = "wide:build"')
    with federation(tmp_path, ["north"]) as fed:
        fed.approve("north", file)
        for folder in (tmp_path, fed.root / "sites/north", fed.hub / "state"):
            folder.mkdir(exist_ok=True)
            (folder / "wide.py").write_text(
                "from fedekd_app.models.zoo import mlp\ndef build(shape, n):\n    return mlp((2000, 2000), shape, n)"
            )
        fed.coordinator()
        fed.site("north")
        finished(fed.submit(file, "--out", tmp_path / "out"))
    assert result_in(tmp_path / "out")["rounds"][0]["bytes_up"] > 16e6


@contextmanager
def small_disk(folder):
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=20m,ro", "tmpfs", folder], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


@needs_root
def test_a_read_only_and_then_a_full_state_folder(tmp_path):
    file, out = table_experiment(tmp_path, ["north"], head=AS_SIMULATED), tmp_path / "out"
    with federation(tmp_path, ["north"]) as fed, small_disk(state := fed.root / "sites/north/state"):
        folder = fed.make_fragile("north")
        assert f"cannot write to {state} as uid 0" in finished(fed.site("north"), 1)
        subprocess.run(["mount", "-o", "remount,rw", state], check=True)
        (folder / "hold-2").touch()
        fed.coordinator()
        fed.site("north")
        first = fed.submit(file, "--out", out)
        until((folder / "holding").exists)
        (state / "filler").write_bytes(bytes(shutil.disk_usage(state).free - 8192))
        (folder / "hold-2").unlink()
        assert "north cannot write to its state folder" in finished(first, 1)
        (state / "filler").unlink()
        finished(fed.submit("--resume", "--out", out))
        assert fed.final_weights(out, ["north"]) == unbroken(file)


def test_a_wrong_authority_and_an_expired_certificate(tmp_path):
    experiment(tmp_path, 1)
    with federation(tmp_path, SITES) as fed:
        coordinator = fed.coordinator()
        (stranger := Authority(tmp_path / "stranger")).create()
        shutil.copy(stranger.certificate, fed.root / "sites/north")
        assert "is not trusted: unable to get local issuer" in finished(fed.site("north"), 1)
        coordinator.stop()
        Authority(fed.root / "authority").issue(fed.hub, ["127.0.0.1"], -0.5)
        assert "the server certificate expired" in finished(fed.start(fed.hub / "start.sh"), 1)
        fed.start("nginx", "-e", "stderr", "-p", fed.hub / "state/gateway", "-c", "nginx.conf")
        assert "certificate has expired" in finished(fed.site("south"), 1)


@needs_root
@needs_real_data
def test_the_heart_hospitals_in_network_namespaces(tmp_path):
    example = shutil.copytree(ROOT / "examples/heart", tmp_path / "heart")
    subprocess.run([example / "rehearse.sh", tmp_path / "work"], env=quiet_environment(), check=True, timeout=1200)
    undisturbed, simulated, disturbed = (
        result_in(tmp_path / "work" / name) for name in ("undisturbed", "simulated", "disturbed")
    )
    assert scores(undisturbed) == scores(simulated)
    assert "hungary" not in disturbed["rounds"][1]["sites"]
    assert (disturbed["status"], len(disturbed["sites"])) == ("completed", 4)
