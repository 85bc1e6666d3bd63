"""A federation's certificate authority, its server certificate, and the sites' node keys."""

import ipaddress
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from fedekd_app.errors import InTheWayError, SettingsError
from fedekd_app.privacy.peers import public_text
from fedekd_app.storage.files import replacing

_AUTHORITY_DAYS = 3650
_CLOCK_SKEW = timedelta(days=1)
_CURVES = (ec.SECP256R1, ec.SECP384R1, ec.SECP521R1)
_LONGEST_PUBLIC_KEY = 4096


def _write_pair(secret: Path, key: ec.EllipticCurvePrivateKey, form: PrivateFormat, path: Path, public: bytes) -> None:
    """Neither file appears until both are written, so that a full disk leaves no key without its other half."""
    with replacing(path, durable=True) as other_half, replacing(secret, durable=True) as scratch:
        other_half.write_bytes(public)
        scratch.touch(mode=0o600)
        scratch.write_bytes(key.private_bytes(Encoding.PEM, form, NoEncryption()))


def _refuse_existing(*paths: Path) -> None:
    if taken := [path for path in paths if path.exists() or path.is_symlink()]:
        raise SettingsError(f"{taken[0]} exists already, and a key is never replaced: move it, or use another folder")


def new_node_key(secret: Path, public: Path) -> None:
    _refuse_existing(secret, public)
    key = ec.generate_private_key(ec.SECP384R1())
    text = public_text(key.public_key())
    _write_pair(secret, key, PrivateFormat.OpenSSH, public, text)


def check_node_key(path: Path) -> None:
    try:
        serialization.load_ssh_private_key(path.read_bytes(), None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise SettingsError(
            f"{path} is damaged or has a passphrase: restore it, or have a new key provisioned"
        ) from None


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
    return public_text(key)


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
        _refuse_existing(self.folder / "ca.key", self.certificate)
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
        signed = certificate.sign(key, hashes.SHA256()).public_bytes(Encoding.PEM)
        _write_pair(self.folder / "ca.key", key, PrivateFormat.PKCS8, self.certificate, signed)

    def issue(self, folder: Path, hosts: Iterable[str], days: float) -> None:
        """Write server.crt, and server.key unless this renews a certificate of ours."""
        if not (self.folder / "ca.key").exists():
            raise SettingsError(f"a new server certificate needs the authority's key: put it back in {self.folder}")
        signer = _read_secret(self.folder / "ca.key")
        key = self.server_key(folder) or ec.generate_private_key(ec.SECP256R1())
        certificate = (
            _builder("FedeKD coordinator", key, days)
            .issuer_name(read_certificate(self.certificate).subject)
            .add_extension(x509.SubjectAlternativeName(map(_alternative_name, dict.fromkeys(hosts))), critical=False)
            .add_extension(x509.ExtendedKeyUsage([x509.oid.ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False)
        )
        signed = certificate.sign(signer, hashes.SHA256()).public_bytes(Encoding.PEM)
        _write_pair(folder / "server.key", key, PrivateFormat.PKCS8, folder / "server.crt", signed)

    def server_key(self, folder: Path) -> ec.EllipticCurvePrivateKey | None:
        """The key that this authority certified, or None if the folder has neither key nor certificate."""
        secret, public = folder / "server.key", folder / "server.crt"
        if not (present := [path for path in (secret, public) if path.exists()]):
            return None
        with suppress(SettingsError, ValueError, InvalidSignature):
            key, certificate = _read_secret(secret), read_certificate(public)
            certificate.verify_directly_issued_by(read_certificate(self.certificate))
            if certificate.public_key() == key.public_key():
                return key
        raise InTheWayError(*present)


def _read_secret(path: Path) -> ec.EllipticCurvePrivateKey:
    with suppress(FileNotFoundError, ValueError, TypeError, UnsupportedAlgorithm):
        if isinstance(key := serialization.load_pem_private_key(path.read_bytes(), None), ec.EllipticCurvePrivateKey):
            return key
    raise SettingsError(f"{path} is missing, damaged, or not a key that `fedekd provision` made: restore it")


def read_certificate(path: Path) -> x509.Certificate:
    try:
        return x509.load_pem_x509_certificate(path.read_bytes())
    except (FileNotFoundError, ValueError):
        raise SettingsError(f"{path} is missing or damaged: restore it from the provisioned folder") from None


def expiry(certificate: Path) -> datetime:
    return read_certificate(certificate).not_valid_after_utc
