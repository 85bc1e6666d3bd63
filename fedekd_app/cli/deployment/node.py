"""A site's process: a SuperNode that is checked before it starts, and started again when it ends."""

import socket
import ssl
import time
from pathlib import Path

from fedekd_app.cli.processes import Family, free_port, holding, quiet_environment
from fedekd_app.cli.terminal import Show
from fedekd_app.config.deployment import split_address
from fedekd_app.config.loading import load_site
from fedekd_app.errors import DataError, FederationError, SettingsError

_RETRY_SECONDS = 3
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
    if site.data and not site.data.exists():
        raise DataError(f"{site.data} does not exist: say where this site's files are, as data in {file}")
    with holding(site.state):
        environment = quiet_environment() | {
            "FLWR_HOME": str(site.state / "flwr"),
            "FEDEKD_SITE": str(file),
            "FEDEKD_STATE_DIR": str(site.state),
        }
        refused_since = None
        while True:
            await_coordinator(site.coordinator, folder / "ca.crt", show)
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
                raise FederationError(
                    f"the coordinator does not admit {site.name}: "
                    f"either {folder / 'node.key'} is not registered there, or another node is using it"
                )
            show("the SuperNode ended; trying again, since a node that was killed is refused for up to a minute")
            time.sleep(_RETRY_SECONDS)


def await_coordinator(address: str, authority: Path, show: Show) -> None:
    """Flower retries a bad certificate for ever and in silence, so it is checked here first."""
    host, port = split_address(address)
    context, said = ssl.create_default_context(cafile=authority), False
    while True:
        try:
            with (
                socket.create_connection((host, port), timeout=10) as raw,
                context.wrap_socket(raw, server_hostname=host),
            ):
                return
        except ssl.SSLCertVerificationError as error:
            raise FederationError(
                f"the certificate of {address} is not trusted: {error.verify_message} (checked against {authority})"
            ) from None
        except OSError as error:
            if isinstance(error, ssl.SSLError) and not isinstance(error, ssl.SSLEOFError):
                raise FederationError(
                    f"{address} does not speak TLS ({error.reason}), and nothing else is used"
                ) from None
            if not said:
                show(f"waiting for the coordinator at {address}: {error.strerror or error}")
            said = True
            time.sleep(_RETRY_SECONDS)
