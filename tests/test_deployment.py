"""A gateway, a SuperLink and SuperNodes over TLS, started by the provisioned scripts."""

import http.client
import shutil
import ssl
import subprocess

import pytest
from processes import federation, finished, until
from support import MARKER, ROOT, fedekd, result_in, run, scores, table_experiment, weights_in

from fedekd_app.cli.processes import quiet_environment
from fedekd_app.config.loading import load_settings

pytestmark = pytest.mark.flower
SITES = ("north", "south")


def status_through_gateway(fed, path):
    host, port = fed.address.split(":")
    context = ssl.create_default_context(cafile=fed.hub / "ca.crt")
    connection = http.client.HTTPSConnection(host, int(port), context=context, timeout=20)
    connection.request("POST", path, b"")
    return connection.getresponse().status


def test_a_federation_survives_a_kill_equals_its_simulation_and_leaks_nothing(tmp_path):
    file = table_experiment(tmp_path, head='method = "fedekd-plus"\nrounds = 2', note=MARKER)
    simulated, out = run(tmp_path / "simulated", load_settings(file)), tmp_path / "deployed"
    with federation(tmp_path, SITES) as fed:
        # The coordinator's copy of the experiment never names north's real file.
        own = fed.root / "sites/north/site.toml"
        good = (tmp_path / "north.csv").rename(tmp_path / f"{MARKER}.csv").read_text()
        own.write_text(own.read_text().replace("north.csv", f"{MARKER}.csv"))
        (tmp_path / f"{MARKER}.csv").write_text(good.replace("east", MARKER, 1))
        coordinator = fed.coordinator()
        north, _ = (fed.site(name) for name in SITES)
        assert "site north cannot use its data" in finished(fed.submit(file, "--out", tmp_path / "refused"), 1)
        assert MARKER in (fed.home("north") / "site.log").read_text()
        (tmp_path / f"{MARKER}.csv").write_text(good)

        first = fed.submit(file, "--out", out, "--set", "federation.round-timeout=40")
        first.says("round 1/2")
        until(lambda: north.descendant("flwr-clientapp"))
        north.stop()
        assert "replies that it needs: north" in finished(first, 1)
        fed.site("north")
        assert "resuming after round 1" in finished(fed.submit("--resume", "--out", out))
        assert scores(result_in(out)) == scores(simulated)
        assert fed.final_weights(out, SITES) == weights_in(tmp_path / "simulated")
        assert (fed.home("north") / "report.html").exists() and not (out / "sites").exists()

        assert status_through_gateway(fed, "/v1/fleet/register-node") != 403
        for path in (
            "/v1/control/start-run",
            "/v1/fleet/../control/start-run",
            "/v1/fleet/%2e%2e/runtime/pull-messages",
            "/",
        ):
            assert status_through_gateway(fed, path) == 403
        (tmp_path / "outsider").mkdir()
        (tmp_path / "outsider/config.toml").write_text(
            f'[superlink.door]\naddress = "{fed.address}"\nroot-certificates = "{fed.hub}/ca.crt"\n'
        )
        for command in (["run", ROOT, "door"], ["supernode", "register", fed.hub / "keys/north.pub", "door"]):
            done = subprocess.run(
                ["flwr", *command],
                env=quiet_environment() | {"FLWR_HOME": str(tmp_path / "outsider")},
                capture_output=True,
                text=True,
                timeout=120,
            )
            assert done.returncode and "403" in done.stdout + done.stderr

    kept = [path for folder in (fed.hub, out, tmp_path / "refused") for path in folder.rglob("*") if path.is_file()]
    assert any(path.name == "superlink.db" for path in kept)
    assert [path for path in (*kept, coordinator.log, first.log) if MARKER.encode() in path.read_bytes()] == []


def test_sites_join_and_leave_a_running_federation_and_bare_flwr_run_works(tmp_path):
    file = table_experiment(tmp_path, sites=["east"], head="rounds = 1")
    with federation(tmp_path, ["north"]) as fed:
        coordinator = fed.coordinator()
        fedekd("keygen", tmp_path / "own")
        fed.provision("--key", f"east={tmp_path / 'own/node.pub'}", "--remove", "north")
        shutil.copy(tmp_path / "own/node.key", fed.root / "sites/east")
        fed.configure("east")
        coordinator.says("site north is unregistered")
        (tmp_path / "north.csv").touch()
        removed = fed.site("north", "--patience", 1)
        fed.site("east")
        assert "does not admit north" in finished(removed, 1)
        settings = f'config="{file}" out="{tmp_path / "out"}"'
        command = [
            "env",
            f"FLWR_HOME={fed.hub / 'state/flwr'}",
            "flwr",
            "run",
            ROOT,
            "fedekd",
            "--stream",
            "-c",
            settings,
        ]
        assert "FedeKD: completed" in finished(fed.start(*command))
    assert list(result_in(tmp_path / "out")["sites"]) == ["east"]
