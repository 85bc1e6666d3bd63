"""A federation's certificate authority, its server certificate, and the sites' node keys."""

import ipaddress
import os
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat

from fedekd_app.errors import SettingsError
from fedekd_app.files import replacing

_AUTHORITY_DAYS = 3650
_CLOCK_SKEW = timedelta(days=1)
_CURVES = (ec.SECP256R1, ec.SECP384R1, ec.SECP521R1)
_LONGEST_PUBLIC_KEY = 4096


def _write_secret(path: Path, key: ec.EllipticCurvePrivateKey, form: PrivateFormat) -> None:
    with replacing(path) as scratch, open(scratch, "xb", opener=lambda p, flags: os.open(p, flags, 0o600)) as file:
        file.write(key.private_bytes(Encoding.PEM, form, NoEncryption()))


def new_node_key(path: Path) -> bytes:
    """Write the private half, and return the public one."""
    key = ec.generate_private_key(ec.SECP384R1())
    _write_secret(path, key, PrivateFormat.OpenSSH)
    return key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH) + b"\n"


def read_public_key(path: Path) -> bytes:
    """In one spelling, so that two copies of a key compare equal."""
    with path.open("rb") as file:
        content = file.read(_LONGEST_PUBLIC_KEY).removeprefix(b"\xef\xbb\xbf").strip()
    if b"PRIVATE KEY" in content:
        raise SettingsError(f"{path} is a private key, which must stay at its site: hand over the .pub file")
    try:
        key = serialization.load_ssh_public_key(content)
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not (isinstance(key, ec.EllipticCurvePublicKey) and isinstance(key.curve, _CURVES)):
        raise SettingsError(f"{path} is not an ECDSA public key in OpenSSH format; `fedekd keygen` makes one")
    return key.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH) + b"\n"


def _builder(name: str, key: ec.EllipticCurvePrivateKey, days: float) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    return (
        x509.CertificateBuilder(
            subject_name=x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)]),
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
        )
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(now + timedelta(days))
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


@dataclass(frozen=True)
class Authority:
    folder: Path

    @property
    def certificate(self) -> Path:
        return self.folder / "ca.crt"

    def create(self) -> None:
        key = ec.generate_private_key(ec.SECP256R1())
        name = f"FedeKD authority {x509.random_serial_number() % 16**8:08x}"
        signs = x509.KeyUsage(*[False] * 5, key_cert_sign=True, crl_sign=True, encipher_only=False, decipher_only=False)  # type: ignore[misc]
        certificate = (
            _builder(name, key, _AUTHORITY_DAYS)
            .issuer_name(x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)]))
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(signs, critical=True)
        )
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        _write_secret(self.folder / "ca.key", key, PrivateFormat.PKCS8)
        self.certificate.write_bytes(certificate.sign(key, hashes.SHA256()).public_bytes(Encoding.PEM))

    def issue(self, folder: Path, hosts: Iterable[str], days: float) -> None:
        """Write server.crt and server.key."""
        if not (self.folder / "ca.key").exists():
            raise SettingsError(f"a new server certificate needs the authority's key: put it back in {self.folder}")
        signer = serialization.load_pem_private_key((self.folder / "ca.key").read_bytes(), None)
        assert isinstance(signer, ec.EllipticCurvePrivateKey)
        key = ec.generate_private_key(ec.SECP256R1())
        certificate = (
            _builder("FedeKD coordinator", key, days)
            .issuer_name(x509.load_pem_x509_certificate(self.certificate.read_bytes()).subject)
            .add_extension(x509.SubjectAlternativeName(map(_alternative_name, dict.fromkeys(hosts))), critical=False)
            .add_extension(x509.ExtendedKeyUsage([x509.oid.ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False)
        )
        _write_secret(folder / "server.key", key, PrivateFormat.PKCS8)
        (folder / "server.crt").write_bytes(certificate.sign(signer, hashes.SHA256()).public_bytes(Encoding.PEM))


def expiry(certificate: Path) -> datetime:
    return x509.load_pem_x509_certificate(certificate.read_bytes()).not_valid_after_utc
