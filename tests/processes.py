"""Real Flower processes, for the tests that are marked `flower` or `drill`."""

import http.server
import os
import select
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
from support import fedekd

from fedekd_app.deploy.processes import ProcessGroup, free_port, quiet_environment, simulation_environment

HIDDEN_HOST = "coordinator.invalid"

# A site's own model, which misbehaves in a round when a file beside it says so.
FRAGILE = """
import json, os, pathlib, signal, time
from fedekd_app.storage import tensorfile
from fedekd_app.models.zoo import ZOO

HERE, save = pathlib.Path(__file__).parent, tensorfile.save_file

def saving(tensors, path, header):
    round = json.loads(header["note"]).get("round")
    if (HERE / f"hold-{round}").exists():
        (HERE / "holding").touch()
        while (HERE / f"hold-{round}").exists():
            time.sleep(0.1)
    save(tensors, path, header)
    if (HERE / f"tear-{round}").exists():
        (HERE / f"tear-{round}").unlink()
        os.truncate(path, 1000)
        os.kill(os.getpid(), signal.SIGKILL)

tensorfile.save_file = saving
build = ZOO["mlp"]
"""


def until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (outcome := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)
    return outcome


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def marked(mark):
    """The live processes whose environment has FEDEKD_TEST_MARK=mark, whoever their parent now is."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("FEDEKD_TEST_MARK") == mark:
                found.append(process)
    return found


@contextmanager
def serving(handler, wrap=None):
    """An HTTP server on loopback, for as long as the block lasts."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.socket = wrap(server.socket) if wrap else server.socket
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def web_proxy(status=200):
    """The only way to HIDDEN_HOST, which it takes for loopback. Yields its address, and what it was asked for."""
    asked = []

    class Proxy(http.server.BaseHTTPRequestHandler):
        def parse_request(self):
            if understood := super().parse_request():
                asked.append(self.path)
            return understood

        def do_CONNECT(self):
            host, _, port = self.path.partition(":")
            if status != 200 or host != HIDDEN_HOST:
                return self.send_error(status if host == HIDDEN_HOST else 403)
            with suppress(OSError), socket.create_connection(("127.0.0.1", int(port))) as far:
                self.send_response(200)
                self.end_headers()
                other = {far: self.connection, self.connection: far}
                while data := (end := select.select(list(other), [], [])[0][0]).recv(65536):
                    other[end].sendall(data)
            return None

        def log_message(self, *_):
            pass

    with serving(Proxy) as server:
        yield f"127.0.0.1:{server.server_port}", asked


def bare_flwr_run(app, *arguments):
    """`flwr run --stream` as a user types it, with a daemon of its own that ends afterwards. Returns the log."""
    with TemporaryDirectory(dir="/tmp") as home:
        environment = simulation_environment(Path(home))
        environment |= {"FLWR_LOCAL_SUPERLINK_HTTP_API_PORT": str(free_port()), "FEDEKD_TEST_MARK": home}
        try:
            command = ["flwr", "run", ".", "--stream", *arguments]
            done = subprocess.run(command, cwd=app, env=environment, capture_output=True, text=True, timeout=600)
        finally:
            for process in (left := marked(home)):
                with suppress(psutil.Error):
                    process.kill()
            psutil.wait_procs(left, 5)
    return done.stdout + done.stderr


class Service:
    """A long-running command, with its output in a file."""

    def __init__(self, family, command, log, base=None, **environment):
        self.log = log
        with log.open("w") as file:
            self.process = family.start(command, (base or quiet_environment()) | environment, stdout=file, stderr=file)

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def says(self, text):
        until(lambda: text in self.output or self.process.poll() is not None)
        assert text in self.output, self.output

    def descendant(self, name):
        for child in psutil.Process(self.process.pid).children(recursive=True):
            with suppress(psutil.Error):
                if any(os.path.basename(word) == name for word in child.cmdline()[:4]):  # noqa: PTH119
                    return child
        return None

    def stop(self):
        self.process.terminate()
        self.process.wait(60)

    def kill(self):
        """As a power cut would."""
        for process in [psutil.Process(self.process.pid), *psutil.Process(self.process.pid).children(recursive=True)]:
            with suppress(psutil.Error):
                process.kill()
        self.process.wait()


class Federation:
    """A provisioned federation on loopback, started by its own scripts."""

    def __init__(self, family, folder, sites, *, host="127.0.0.1", needs_approval=False):
        self.approval = [] if needs_approval else ["--no-require-approval"]
        self.family, self.folder, self.root, self.started = family, folder, folder / "federation", 0
        self.address, self.hub = f"{host}:{(port := free_port())}", self.root / "coordinator"
        self.provision(*sites, "--control-port", free_port(), "--listen", f"127.0.0.1:{port}")
        for name in sites:
            self.configure(name)

    def provision(self, *arguments):
        return fedekd("provision", self.address, *arguments, *self.approval, "--out", self.root)

    def configure(self, name, extra=""):
        file = self.root / "sites" / name / "site.toml"
        file.write_text(extra + file.read_text().replace('data = "data"', f'data = "{self.folder / name}.csv"'))

    def approve(self, name, *plan):
        shown = fedekd("approve", folder := self.root / "sites" / name, *plan).stdout
        fedekd("approve", folder, shown.split()[-1])

    def make_fragile(self, name):
        self.configure(name, 'model = "fragile:build"\n')
        (self.root / "sites" / name / "fragile.py").write_text(FRAGILE)
        return self.root / "sites" / name

    def start(self, *command):
        self.started += 1
        return Service(self.family, list(map(str, command)), self.folder / f"output-{self.started}.log")

    def coordinator(self):
        service = self.start(self.hub / "start.sh")
        service.says("ready: ")
        return service

    def site(self, name, *options):
        return self.start(self.root / "sites" / name / "start.sh", *options)

    def submit(self, *arguments):
        return self.start(self.hub / "run.sh", *arguments)

    def home(self, name):
        """The site's folder for its newest experiment."""
        return max((self.root / "sites" / name / "state").glob("2*"), default=self.folder / "none")

    def final_weights(self, out, sites):
        from safetensors.torch import load_file

        from fedekd_app.storage.tensorfile import checksum

        files = [out / "proxy.safetensors", *(self.home(name) / "model" / "weights.safetensors" for name in sites)]
        return [checksum(load_file(file)) for file in files]


@contextmanager
def federation(folder, sites, **options):
    with ProcessGroup() as family:
        yield Federation(family, folder, sites, **options)


def finished(service, status=0):
    assert service.process.wait(600) == status, service.output
    return service.output
