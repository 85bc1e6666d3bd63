"""The files that a coordinator and a site keep on their own machines."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from fedekd_app.config.policy import Policy
from fedekd_app.config.sections import Count, Device, Section, SiteName
from fedekd_app.config.site import Site

GATEWAY_PORT = 8443
_ADDRESS = re.compile(
    r"(?:(?P<host>[A-Za-z0-9][A-Za-z0-9.-]{0,252})|\[(?P<six>[0-9A-Fa-f:]+)\])(?::(?P<port>\d{1,5}))?"
)


def split_address(address: str) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(address)
    if not match or not 0 < (port := int(match["port"] or GATEWAY_PORT)) < 2**16:
        raise ValueError(f"{address!r} is not HOST or HOST:PORT")
    return match["host"] or match["six"], port


def _with_port(address: str) -> str:
    host, port = split_address(address)
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


Address = Annotated[str, AfterValidator(_with_port)]


class DeployedSite(Site):
    """site.toml"""

    format_version: Literal[1] = 1
    name: SiteName
    state: Path
    coordinator: Address | None = None
    device: Device | None = None
    threads: Count | None = None
    policy: Policy = Policy()

    def admit_targets(self, columns: Sequence[str]) -> None:
        self.policy.check_names("targets", columns)


class CoordinatorFile(Section):
    """coordinator.toml"""

    format_version: Literal[1] = 1
    address: Address
    listen: Address | None = None
    control_port: Annotated[Count, Field(lt=2**16)] = 8000

    @property
    def gateway(self) -> str:
        """By default a loopback address stays on loopback, and any other listens on every interface."""
        host, port = split_address(self.address)
        if host == "localhost" or host.startswith("127."):
            return self.listen or f"{host.replace('localhost', '127.0.0.1')}:{port}"
        return self.listen or (f"[::]:{port}" if ":" in host else f"0.0.0.0:{port}")
