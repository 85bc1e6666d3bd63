"""A site's process: a SuperNode that is checked before it starts, and started again when it ends."""

import os
import time
from pathlib import Path

from fedekd_app.cli import proxies
from fedekd_app.cli.deployment import keys
from fedekd_app.cli.deployment.reaching import MOST_SECONDS_FAST, RETRY_SECONDS, await_coordinator, clock_fault
from fedekd_app.cli.processes import Family, free_port, holding, quiet_environment
from fedekd_app.cli.terminal import Show
from fedekd_app.config.loading import load_site
from fedekd_app.errors import DataError, FederationError, SettingsError

# A node that lasted this long had been let in.
_ADMITTED_SECONDS = 20


def serve(folder: Path, patience: float, show: Show) -> None:
    """Runs until it is stopped, or until the coordinator has refused the node for `patience` seconds."""
    file = folder / "site.toml"
    site = load_site(file)
    if not site.coordinator:
        raise SettingsError(f'{file}: give the coordinator\'s address, as coordinator = "HOST:PORT"')
    for name in ("ca.crt", "node.key"):
        if not (folder / name).is_file():
            raise SettingsError(f"{folder / name} is missing")
    keys.check_node_key(folder / "node.key")
    if site.data:
        _check_data(site.data, file)
    proxies.check_usable()
    with holding(site.state):
        environment = quiet_environment() | {
            "FLWR_HOME": str(site.state / "flwr"),
            "FEDEKD_SITE": str(file),
            "FEDEKD_STATE_DIR": str(site.state),
        }
        refused_since = None
        while True:
            ahead = await_coordinator(site.coordinator, folder / "ca.crt", show)
            options = {
                "--superlink": site.coordinator,
                "--root-certificates": folder / "ca.crt",
                "--auth-supernode-private-key": folder / "node.key",
                "--host": "127.0.0.1",
                "--port": free_port(),
            }
            started = time.monotonic()
            with Family(grace=10) as family:
                command = ["flower-supernode", *(f"{key}={value}" for key, value in options.items())]
                family.start(command, environment, cwd=site.state).wait()
            now = time.monotonic()
            refused_since = now if now - started > _ADMITTED_SECONDS else refused_since or started
            if now - refused_since > patience:
                clock = f"{clock_fault(ahead)}. Failing that, " if ahead >= MOST_SECONDS_FAST else ""
                raise FederationError(
                    f"the coordinator does not admit {site.name}: {clock}"
                    f"either {folder / 'node.key'} is not registered there, or another node is using it"
                )
            show("the SuperNode ended; trying again, since a node that was killed is refused for up to a minute")
            time.sleep(RETRY_SECONDS)


def _check_data(data: Path, file: Path) -> None:
    try:
        os.scandir(data).close() if data.is_dir() else data.open("rb").close()
    except PermissionError:
        groups = ", ".join(map(str, sorted({os.getgid(), *os.getgroups()})))
        raise DataError(
            f"cannot read {data} as uid {os.getuid()} in the groups {groups}: "
            "join the group that owns it, which in Docker is FEDEKD_DATA_GROUP"
        ) from None
    except FileNotFoundError:
        raise DataError(f"{data} does not exist: say where this site's files are, as data in {file}") from None
