"""A site's SuperNode, checked before it starts and restarted when it ends."""

import os
import sys
import time
from pathlib import Path

from fedekd_app import __version__
from fedekd_app.config.deployment import DeployedSite
from fedekd_app.config.loading import load_site
from fedekd_app.deploy import SITE_FILE, Show, keys, proxies
from fedekd_app.deploy.connectivity import MOST_SECONDS_FAST, RETRY_SECONDS, await_coordinator, clock_fault
from fedekd_app.deploy.processes import ProcessGroup, free_port, holding, quiet_environment
from fedekd_app.errors import DataError, FederationError, SettingsError
from fedekd_app.federation.internals import check_launchable
from fedekd_app.site.governance.ledger import Ledger

# A node that lasted this long had been let in.
_ADMITTED_SECONDS = 20
# The coordinator refuses a node that was killed for up to a minute.
_REFUSED_SECONDS = 90


def serve(folder: Path, show: Show) -> None:
    """Runs until it is stopped, or until the coordinator has refused the node for too long."""
    file = folder / SITE_FILE
    site = load_site(file)
    if not site.coordinator:
        raise SettingsError(f'{file}: give the coordinator\'s address, as coordinator = "HOST:PORT"')
    for name in ("ca.crt", "node.key"):
        if not (folder / name).is_file():
            raise SettingsError(f"{folder / name} is missing")
    keys.check_node_key(folder / "node.key")
    if site.data:
        _check_data(site.data, file)
    check_launchable()
    proxies.check_usable()
    with holding(site.state):
        _open_ledger(site, show)
        environment = quiet_environment() | {
            "FLWR_HOME": str(site.state / "flwr"),
            "FEDEKD_SITE": str(file),
            "FEDEKD_STATE_DIR": str(site.state),
        }
        refused_since = None
        while True:
            ahead = await_coordinator(site.coordinator, folder / "ca.crt", show)
            started = time.monotonic()
            with ProcessGroup(grace=10) as family:
                family.start(_command(site, folder), environment, cwd=site.state).wait()
            now = time.monotonic()
            refused_since = now if now - started > _ADMITTED_SECONDS else refused_since or started
            if now - refused_since > _REFUSED_SECONDS:
                clock = f"{clock_fault(ahead)}. Failing that, " if ahead >= MOST_SECONDS_FAST else ""
                raise FederationError(
                    f"the coordinator does not admit {site.name}: {clock}"
                    f"either {folder / 'node.key'} is not registered there, or another node is using it"
                )
            show("the SuperNode ended; trying again, since a node that was killed is refused for up to a minute")
            time.sleep(RETRY_SECONDS)


def _open_ledger(site: DeployedSite, show: Show) -> None:
    ledger = Ledger(site.state, durable=True)
    ledger.verified()
    ledger.append({"type": "start", "release": __version__, "policy": site.policy.model_dump()})
    if site.policy.submitted_code:
        show("warning: policy.submitted-code lets the coordinator run any code here, with this account's access")


def _command(site: DeployedSite, folder: Path) -> list[str]:
    """Flower's own SuperNode runs what a coordinator submits, and ours does not."""
    if not site.policy.submitted_code:
        return [sys.executable, "-P", "-m", "fedekd_app.federation.supernode", str(site.coordinator), str(folder)]
    options = {
        "--superlink": site.coordinator,
        "--root-certificates": folder / "ca.crt",
        "--auth-supernode-private-key": folder / "node.key",
        "--host": "127.0.0.1",
        "--port": free_port(),
    }
    return ["flower-supernode", *(f"{key}={value}" for key, value in options.items())]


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
