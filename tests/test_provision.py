import pytest
import yaml
from processes import contents
from support import ROOT, cli

from fedekd_app.config.loading import load_site
from fedekd_app.deploy import coordinator
from fedekd_app.deploy.gateway import find_nginx
from fedekd_app.deploy.processes import free_port
from fedekd_app.errors import FedeKDError


def test_each_folder_holds_its_owners_secrets_alone(tmp_path):
    cli("provision", "hub.example.org", "north", "south", "--out", tmp_path)
    secrets = [name for name, content in contents(tmp_path).items() if b"PRIVATE KEY" in content]
    assert sorted(secrets) == [
        "authority/ca.key",
        "coordinator/server.key",
        "sites/north/node.key",
        "sites/south/node.key",
    ]
    assert {(tmp_path / name).stat().st_mode & 0o777 for name in secrets} == {0o600}
    site = load_site(tmp_path / "sites/north/site.toml")
    assert (site.name, site.coordinator) == ("north", "hub.example.org:8443")


def test_sites_are_added_and_removed_and_the_rest_is_kept(tmp_path):
    out = tmp_path / "federation"
    cli("provision", "10.0.0.1:9000", "north", "--out", out)
    before = contents(out)
    cli("keygen", tmp_path / "east")
    cli("provision", "10.0.0.1:9000", "north", "--key", f"east={tmp_path / 'east/node.pub'}", "--out", out)
    assert before.pop("sites/north/peers.txt") != (peers := contents(out)["sites/north/peers.txt"])
    assert b"east " + (tmp_path / "east/node.pub").read_bytes() in peers
    assert before.items() < contents(out).items() and not (out / "sites/east/node.key").exists()
    assert (out / "coordinator/keys/east.pub").read_bytes() == (tmp_path / "east/node.pub").read_bytes()
    cli("provision", "10.0.0.1:9000", "--remove", "north", "--days", 30, "--out", out)
    assert [path.name for path in (out / "coordinator/keys").iterdir()] == ["east.pub"]
    assert contents(out)["coordinator/server.crt"] != before["coordinator/server.crt"]
    assert contents(out)["coordinator/ca.crt"] == before["coordinator/ca.crt"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["other"], "was provisioned for hub:8443"),
        (['hub"; evil'], "is not HOST or HOST:PORT"),
        (["hub", "NORTH"], "twice"),
        (["hub", "../x"], "cannot name a site"),
        (["hub", "--remove", "west"], "no site 'west'"),
        (["hub", "--key", "west=sites/north/node.key"], "is a private key"),
        (["hub", "--key", "west=coordinator/keys/north.pub"], "cannot share one key"),
        (["hub", "--key", "west=coordinator/ca.crt"], "not an ECDSA public key"),
    ],
)
def test_a_mistake_changes_nothing(arguments, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cli("provision", "hub", "north", "--out", ".")
    before = contents(tmp_path)
    with pytest.raises(FedeKDError, match=cause):
        cli("provision", *arguments, "--out", ".")
    assert contents(tmp_path) == before


def test_an_old_nginx_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    (nginx := tmp_path / "nginx").write_text("#!/bin/sh\necho 'nginx version: nginx/1.18.0 (Ubuntu)' >&2")
    nginx.chmod(0o755)
    with pytest.raises(FedeKDError, match=r"needs nginx 1\.19\.5 or later, and .* is 1\.18\.0"):
        find_nginx()
    nginx.write_text(nginx.read_text().replace("1.18.0", "1.19.10"))
    assert find_nginx() == str(nginx)


@pytest.mark.parametrize(
    ("command", "file"),
    [
        (["site", "sites/north"], "sites/north/node.key"),
        (["site", "sites/north"], "sites/north/ca.crt"),
        (["coordinator", "coordinator"], "coordinator/server.crt"),
        (["coordinator", "coordinator"], "coordinator/state/gateway/nginx.conf"),
        (["provision", "127.0.0.1", "--days", 9, "--out", "."], "authority/ca.key"),
        (["provision", "127.0.0.1", "--days", 9, "--out", "."], "coordinator/server.key"),
    ],
)
def test_a_damaged_or_foreign_file_is_named_and_kept(command, file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(coordinator, "find_nginx", lambda: "nginx")
    cli("provision", "127.0.0.1", "north", "--control-port", free_port(), "--out", ".")
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text("something else")
    with pytest.raises(FedeKDError, match=file):
        cli(*command)
    assert (tmp_path / file).read_text() == "something else"


@pytest.mark.parametrize("file", ["demo.yaml", "coordinator.yaml", "site.yaml"])
def test_compose_builds_the_image_once(file):
    common, services = (
        yaml.safe_load((ROOT / "docker" / name).read_text())["services"] for name in ("common.yaml", file)
    )
    assert sum("build" in common[service["extends"]["service"]] for service in services.values()) == 1
