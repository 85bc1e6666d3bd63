"""The coordinator's processes: a SuperLink on loopback, and the gateway in front of it."""

import sys
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path

import tomli_w

from fedekd_app.config.deployment import CoordinatorFile
from fedekd_app.config.loading import read_toml, state_dir, validate
from fedekd_app.deploy import CONNECTION, COORDINATOR_FILE, Show, keys, proxies
from fedekd_app.deploy.gateway import find_nginx, nginx_configuration
from fedekd_app.deploy.launch import await_port, flwr_json
from fedekd_app.deploy.processes import ProcessGroup, holding, is_serving, listening, new_secret, quiet_environment
from fedekd_app.errors import FedeKDError, FederationError, InTheWayError, SettingsError
from fedekd_app.federation.internals import check_launchable
from fedekd_app.storage.files import read_versioned, replacing, write_json, write_text

_REGISTRY, _REGISTRY_VERSION = "registered.json", 1


def serve(folder: Path, show: Show) -> None:
    """Runs until it is stopped, or until one of its processes ends."""
    config = validate(CoordinatorFile, read_toml(folder / COORDINATOR_FILE))
    state, port = _state(folder), config.control_port
    nginx = find_nginx()
    check_launchable()
    proxies.check_usable()
    if (expiry := keys.expiry(folder / "server.crt")) < datetime.now(UTC):
        raise SettingsError(f"the server certificate expired on {expiry:%Y-%m-%d}: `fedekd provision --days` renews it")
    with holding(state), ProcessGroup(grace=5) as family, new_secret(family) as secret:
        if listening(port):
            raise SettingsError(f"port {port} is in use: change control-port in {folder / COORDINATOR_FILE}")
        _configure(folder, state, config)
        environment = control_environment(folder)
        options = {
            "--host": "127.0.0.1",
            "--port": str(port),
            "--database": str(state / "superlink.db"),
            "--ssl-ca-certfile": str(folder / "ca.crt"),
            "--ssl-certfile": str(folder / "server.crt"),
            "--ssl-keyfile": str(folder / "server.key"),
            "--isolation": "process",
            "--superexec-auth-secret-file": str(secret),
        }
        command = [sys.executable, "-P", "-m", "fedekd_app.federation.superlink", f"127.0.0.1:{port}"]
        command += ["--enable-supernode-auth", *(f"{key}={value}" for key, value in options.items())]
        superlink = family.start(command, environment, cwd=state)
        await_port(port, superlink, "its output is above")
        executor = family.start(
            [
                "flower-superexec",
                f"--runtime-api-address=127.0.0.1:{port}",
                f"--root-certificates={folder / 'ca.crt'}",
                f"--superexec-auth-secret-file={secret}",
            ],
            environment | {"FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "1"},  # it looks all day, for a run's one task
            cwd=state,
        )
        registry = Registry(folder / "keys", state, environment, show)
        registry.update()
        gateway = family.start([nginx, "-e", "stderr", "-p", state / "gateway", "-c", "nginx.conf"], environment)
        time.sleep(0.5)
        if gateway.poll() is None:
            show(f"ready: sites connect to {config.address}, and {folder / 'run.sh'} submits an experiment")
        parts = {"gateway": gateway, "SuperLink": superlink, "SuperExec": executor}
        while not (ended := [name for name, process in parts.items() if process.poll() is not None]):
            registry.update()
            time.sleep(1)
        raise FederationError(f"the {ended[0]} ended; its output is above")


def _state(folder: Path) -> Path:
    return state_dir() or folder.absolute() / "state"


def control_environment(folder: Path) -> dict[str, str]:
    """For Flower's commands to reach this coordinator."""
    if not is_serving(state := _state(folder)):
        raise FederationError(f"the coordinator is not running: {folder / 'start.sh'} starts it")
    return quiet_environment() | {"FLWR_HOME": str(state / "flwr")}


def describe_sites(folder: Path) -> list[str]:
    nodes = flwr_json(["supernode", "list", CONNECTION], control_environment(folder))["nodes"]
    online = {node["node-id"] for node in nodes if node["status"] == "online"}
    lists: dict[str, list[str]] = {"online": [], "offline": []}
    for name, site in sorted(_registered(_state(folder)).items()):
        lists["online" if site["node"] in online else "offline"].append(name)
    return [f"{label}: {', '.join(names)}" for label, names in lists.items() if names]


def _registered(state: Path) -> dict[str, dict[str, str]]:
    return read_versioned(state / _REGISTRY, _REGISTRY_VERSION)["sites"] if (state / _REGISTRY).exists() else {}


def _configure(folder: Path, state: Path, config: CoordinatorFile) -> None:
    """Point Flower and nginx at the SuperLink. Any other connections in Flower's file are the user's, and stay."""
    flower, gateway = state / "flwr/config.toml", state / "gateway/nginx.conf"
    if gateway.exists() and (text := gateway.read_bytes()) and b"proxy_pass https://superlink/v1/fleet/" not in text:
        raise InTheWayError(gateway)
    before = read_toml(flower) if flower.exists() else {}
    ours = {"address": f"127.0.0.1:{config.control_port}", "root-certificates": str(folder / "ca.crt")}
    connections = {"default": CONNECTION, **before.get("superlink", {}), CONNECTION: ours}
    if connections != before.get("superlink"):
        write_text(flower, tomli_w.dumps(before | {"superlink": connections}), replacing)
    write_text(gateway, nginx_configuration(folder, config), replacing)


class Registry:
    """Keeps the SuperLink's registrations equal to the files in keys/, each under its file's name."""

    def __init__(self, folder: Path, state: Path, environment: Mapping[str, str], show: Show) -> None:
        self.folder, self.file, self.environment, self.show = folder, state / _REGISTRY, environment, show
        self.seen: dict[Path, int] | None = None
        remembered = _registered(state)
        listed = flwr_json(["supernode", "list", CONNECTION], environment)["nodes"]
        live = {node["node-id"] for node in listed if node["status"] != "unregistered"}
        self.sites: dict[str, dict[str, str]] = {
            name: site for name, site in remembered.items() if site["node"] in live
        }

    def update(self) -> None:
        files = {path: path.stat().st_mtime_ns for path in sorted(self.folder.glob("*.pub"))}
        if files == self.seen:
            return
        self.seen = files
        for name in sorted({*self.sites, *(path.stem for path in files)}):
            try:
                self._settle(name, self.folder / f"{name}.pub")
            except FedeKDError as error:  # one site's bad key must not take the others offline
                self.show(f"warning: site {name} is not registered: {error}")
            write_json(self.file, {"format_version": _REGISTRY_VERSION, "sites": self.sites}, replacing)

    def _settle(self, name: str, path: Path) -> None:
        key = keys.read_public_key(path).decode() if path.exists() else None
        if name in self.sites and self.sites[name]["key"] != key:
            flwr_json(["supernode", "unregister", self.sites[name]["node"], CONNECTION], self.environment)
            del self.sites[name]
            self.show(f"site {name} is unregistered")
        if key and name not in self.sites:
            node = flwr_json(["supernode", "register", str(path), CONNECTION, "--name", name], self.environment)
            self.sites[name] = {"key": key, "node": str(node["node-id"])}
            self.show(f"site {name} is registered")
