import socket
import ssl
import threading
from contextlib import contextmanager, nullcontext, suppress

import pytest
from support import cli

from fedekd_app.cli.deployment import keys
from fedekd_app.cli.deployment.node import await_coordinator
from fedekd_app.config.loading import load_site
from fedekd_app.errors import FedeKDError


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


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


@contextmanager
def server(folder):
    """Labels one connection: with the folder's certificate, or in plain text."""

    def answer():
        with listener.accept()[0] as connection, suppress(OSError):
            if folder is None:
                connection.recv(4096)
                connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")
            else:
                context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
                context.load_cert_chain(folder / "server.crt", folder / "server.key")
                context.wrap_socket(connection, server_side=True).close()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=answer, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (None, None),
        ("name", "mismatch"),
        ("authority", "unable to get local issuer"),
        ("expired", "has expired"),
        ("plain", "does not speak TLS"),
    ],
)
def test_only_the_right_certificate_connects(fault, cause, tmp_path):
    ours, other = keys.Authority(tmp_path / "ours"), keys.Authority(tmp_path / "other")
    ours.create()
    other.create()
    (other if fault == "authority" else ours).issue(
        tmp_path, ["elsewhere" if fault == "name" else "127.0.0.1"], -0.5 if fault == "expired" else 1
    )
    with (
        server(None if fault == "plain" else tmp_path) as address,
        pytest.raises(FedeKDError, match=cause) if fault else nullcontext(),
    ):
        await_coordinator(address, ours.certificate, pytest.fail)
