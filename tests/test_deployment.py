"""A gateway, a SuperLink and SuperNodes over TLS, started by the provisioned scripts."""

import http.client
import re
import shutil
import ssl
import subprocess

import pytest
import yaml
from processes import HIDDEN_HOST, Service, federation, finished, until, web_proxy
from support import MARKER, ROOT, fedekd, result_in, run, scores, table_experiment, weights_in

from fedekd_app.config.loading import load_settings
from fedekd_app.deploy.processes import ProcessGroup, free_port, quiet_environment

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
        own = fed.make_fragile("north") / "site.toml"
        good = (tmp_path / "north.csv").rename(tmp_path / f"{MARKER}.csv").read_text()
        own.write_text(own.read_text().replace("north.csv", f"{MARKER}.csv"))
        (tmp_path / f"{MARKER}.csv").write_text(good.replace("east", MARKER, 1))
        coordinator = fed.coordinator()
        north, _ = (fed.site(name) for name in SITES)
        assert "site north cannot use its data" in finished(fed.submit(file, "--out", tmp_path / "refused"), 1)
        assert MARKER in (fed.home("north") / "site.log").read_text()
        (tmp_path / f"{MARKER}.csv").write_text(good)

        own.with_name("hold-2").touch()
        first = fed.submit(file, "--out", out, "--set", "federation.round-timeout=120")
        until(own.with_name("holding").exists)
        north.descendant("fedekd_app.federation.client").kill()
        own.with_name("hold-2").unlink()
        assert "replies that it needs: north was lost" in finished(first, 1)
        north.stop()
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


@pytest.mark.drill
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
        removed = fed.site("north")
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


@pytest.mark.drill
def test_only_a_site_uses_the_proxy_and_a_killed_command_stops_its_run(tmp_path, monkeypatch):
    file = table_experiment(tmp_path, sites=["north"], head="rounds = 1")
    with web_proxy() as (proxy, asked), federation(tmp_path, ["north"], host=HIDDEN_HOST) as fed:
        for name in ("http_proxy", "https_proxy"):
            monkeypatch.setenv(name, f"http://{proxy}")
        monkeypatch.setenv("no_proxy", "intranet.invalid")
        coordinator = fed.coordinator()
        killed = fed.submit(file, "--out", tmp_path / "killed")
        killed.says("waiting for 1 site(s)")
        killed.process.kill()
        until(lambda: not coordinator.descendant("flwr-serverapp"))
        fed.site("north")
        assert "round 1/1" in finished(fed.submit(file, "--out", tmp_path / "out"))
    assert set(asked) == {fed.address}


def compose(file):
    return yaml.safe_load((ROOT / "docker" / file).read_text())["services"]


@pytest.mark.drill
def test_the_commands_in_the_compose_files(tmp_path):
    demo, address = compose("demo.yaml"), f"127.0.0.1:{free_port()}"
    dockerfile = (ROOT / "docker/Dockerfile").read_text()
    assert 'ENTRYPOINT ["fedekd"]' in dockerfile
    # A container has the image's variables and no others.
    image = dict(re.findall(r"(\w+)=(\S+)", dockerfile.partition("\nENV ")[2])) | {"HOME": str(tmp_path)}
    image |= {"PATH": quiet_environment()["PATH"], "PYTHONPATH": str(ROOT)}
    for service, file, folder in (
        ("coordinator", "coordinator.yaml", "/coordinator"),
        ("site-0", "site.yaml", "/sites/site-0"),
    ):
        (alone,) = compose(file).values()
        assert [word.removesuffix(folder) for word in demo[service]["command"]] == alone["command"]

    with ProcessGroup() as family:

        def container(name, *extra):
            words = [
                word.replace("/federation", str(tmp_path / "federation")).replace("coordinator:8443", address)
                for word in demo[name]["command"]
            ]
            state = tmp_path / demo[name]["volumes"][-1].partition(":")[0]
            environment = {key: re.sub("^/state", str(state), value) for key, value in image.items()}
            return Service(family, ["fedekd", *words, *extra], tmp_path / f"{name}.log", environment)

        finished(container("provision", "--control-port", str(free_port())))
        provisioned = sorted((tmp_path / "federation").rglob("*"))
        for name in ("coordinator", "site-0", "site-1"):
            container(name)
        until(
            (tmp_path / "coordinator" / demo["coordinator"]["healthcheck"]["test"][-1].removeprefix("/state/")).exists
        )
        assert "round 1/1" in finished(container("experiment", "--set", "rounds=1"))
    assert sorted((tmp_path / "federation").rglob("*")) == provisioned, "that folder is mounted read-only"
    assert len(list(tmp_path.glob("site-*/*/model/model.json"))) == 2
    assert result_in(next(tmp_path.glob("coordinator/results/*")))["summary"]["mean_score"] > 0.7
