"""Proxies, clocks, certificates and silence, each from a server on loopback."""

import http.server
import os
import socket
import ssl
import time
from contextlib import contextmanager, nullcontext
from urllib.request import proxy_bypass

import pytest
from processes import HIDDEN_HOST, serving, web_proxy

from fedekd_app.datasets import downloads
from fedekd_app.deploy import keys, proxies
from fedekd_app.deploy.connectivity import await_coordinator
from fedekd_app.deploy.processes import quiet_environment
from fedekd_app.errors import DataError, FedeKDError


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def authority(tmp_path):
    (authority := keys.Authority(tmp_path / "authority")).create()
    return authority


@contextmanager
def gateway(folder, behind=0):
    """With the folder's certificate, or in plain text; and with a clock that is `behind` ours. Yields its port."""

    class Gateway(http.server.BaseHTTPRequestHandler):
        def handle(self):
            if folder:
                return super().handle()
            self.connection.recv(4096)
            return self.connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

        def do_HEAD(self):
            self.send_error(403)

        def date_time_string(self):
            return super().date_time_string(time.time() - behind)

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    if folder:
        context.load_cert_chain(folder / "server.crt", folder / "server.key")
    with serving(Gateway, folder and (lambda raw: context.wrap_socket(raw, server_side=True))) as server:
        yield server.server_port


def failing(cause):
    return pytest.raises(FedeKDError, match=cause) if cause else nullcontext()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (None, None),
        ("name", "mismatch"),
        ("authority", "unable to get local issuer"),
        ("expired", "has expired.*this machine's clock says"),
        ("plain", "does not speak TLS"),
    ],
)
def test_only_the_right_certificate_connects(fault, cause, authority, tmp_path):
    (other := keys.Authority(tmp_path / "other")).create()
    (other if fault == "authority" else authority).issue(
        tmp_path, ["elsewhere" if fault == "name" else "127.0.0.1"], -0.5 if fault == "expired" else 1
    )
    with gateway(None if fault == "plain" else tmp_path) as port, failing(cause):
        await_coordinator(f"127.0.0.1:{port}", authority.certificate, pytest.fail)


@pytest.mark.parametrize(
    ("ahead", "cause"),
    [(3, None), (-280, None), (30, r"clock is about \d\d s ahead of"), (-400, r"clock is about \d{3} s behind")],
)
def test_a_clock_that_flower_would_refuse_is_named(ahead, cause, authority, tmp_path):
    authority.issue(tmp_path, ["127.0.0.1"], 1)
    with gateway(tmp_path, behind=ahead) as port, failing(cause):
        assert await_coordinator(f"127.0.0.1:{port}", authority.certificate, pytest.fail) >= ahead


@pytest.mark.parametrize(
    ("status", "cause"), [(200, None), (403, "403 Forbidden.*port 443"), (407, "407.*USER:PASSWORD"), (503, "waiting")]
)
def test_a_site_goes_through_its_proxy_or_says_why_it_cannot(status, cause, authority, tmp_path, monkeypatch):
    def show(line):
        raise FedeKDError(line)

    authority.issue(tmp_path, [HIDDEN_HOST], 1)
    with gateway(tmp_path) as port, web_proxy(status) as (proxy, asked), failing(cause) as raised:
        monkeypatch.setenv("https_proxy", f"http://nurse:hunter2@{proxy}")
        await_coordinator(f"{HIDDEN_HOST}:{port}", authority.certificate, show)
    assert asked == [f"{HIDDEN_HOST}:{port}"]
    assert not cause or (f"through the proxy {proxy}" in str(raised.value) and "hunter2" not in str(raised.value))


@pytest.mark.parametrize("given", [{}, {"NO_PROXY": "intranet.invalid"}, {"no_proxy": "*"}])
def test_our_processes_reach_each_other_directly_and_the_users_exemptions_hold(given, monkeypatch):
    for name, value in ({"HTTP_PROXY": "http://127.0.0.1:9"} | given).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(os, "environ", quiet_environment())
    assert proxy_bypass("127.0.0.1:8000") and bool(proxy_bypass("intranet.invalid")) == bool(given)


def test_a_proxy_setting_that_flower_cannot_use_is_named(monkeypatch):
    monkeypatch.setenv("all_proxy", "gopher://127.0.0.1:9")
    with pytest.raises(FedeKDError, match="cannot use the proxy settings in all_proxy"):
        proxies.check_usable()


def test_a_download_gives_up_on_silence_and_names_its_proxy(tmp_path, monkeypatch):
    monkeypatch.setattr(downloads, "_TIMEOUT_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent, web_proxy() as (proxy, asked):
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/file"
        monkeypatch.setattr(downloads, "official", lambda *_: downloads.Remote(url, "0"))
        with pytest.raises(DataError, match=r"with no proxy.*timeout=0\.1"):
            downloads.benchmark_files("octmnist", tmp_path)
        monkeypatch.setattr(downloads, "_TIMEOUT_SECONDS", 30)
        monkeypatch.setenv("http_proxy", f"http://{proxy}")
        with pytest.raises(DataError, match="through the proxy in http_proxy"):
            downloads.benchmark_files("octmnist", tmp_path)
    assert asked == [url]
