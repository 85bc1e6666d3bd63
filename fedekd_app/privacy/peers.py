"""The keys that say who is in a secure sum: a site's own, and its peers', pinned in a file."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from fedekd_app.errors import RefusedError
from fedekd_app.seeds import derive

NAME = "peers.txt"
HEADING = "# FedeKD peers, format version 1. A secure sum takes these sites' keys and no others.\n"


def listing(keys: Mapping[str, bytes]) -> str:
    """From each site's public key in OpenSSH format."""
    return HEADING + "".join(f"{name} {key.decode().strip()}\n" for name, key in sorted(keys.items()))


def public_text(key: ec.EllipticCurvePublicKey) -> bytes:
    return key.public_bytes(serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH) + b"\n"


@dataclass(frozen=True)
class Keyring:
    own: ec.EllipticCurvePrivateKey
    peers: Mapping[str, ec.EllipticCurvePublicKey]

    @classmethod
    def provisioned(cls, folder: Path) -> "Keyring":
        try:
            own = serialization.load_ssh_private_key((folder / "node.key").read_bytes(), None)
            lines = (line.split(None, 1) for line in (folder / NAME).read_text("utf-8-sig").splitlines())
            listed = [line for line in lines if line and not line[0].startswith("#")]
            peers = {name: serialization.load_ssh_public_key(key.encode()) for name, key in listed}
        except (OSError, ValueError, TypeError, UnsupportedAlgorithm) as error:
            raise RefusedError(
                "peers",
                f"a secure sum needs node.key and {NAME} in {folder}, as `fedekd provision` writes them: {error}",
            ) from None
        keys = {name: key for name, key in peers.items() if isinstance(key, ec.EllipticCurvePublicKey)}
        if not isinstance(own, ec.EllipticCurvePrivateKey) or len(set(map(public_text, keys.values()))) < len(listed):
            raise RefusedError("peers", f"{folder / NAME} must give each site once, with an ECDSA key of its own")
        return cls(own, keys)

    @classmethod
    def simulated(cls, name: str, names: list[str]) -> "Keyring":
        """Anyone can work these keys out. A simulation has nothing to hide from the machine that it runs on."""
        return cls(_simulated_key(name), {site: _simulated_key(site).public_key() for site in names})


@cache
def _simulated_key(name: str) -> ec.EllipticCurvePrivateKey:
    return ec.derive_private_key(derive(name), ec.SECP384R1())
