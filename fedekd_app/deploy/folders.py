"""The folders that `fedekd provision` writes: the authority's, the coordinator's, and one for each site."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from fedekd_app.config.deployment import CoordinatorFile, DeployedSite, split_address
from fedekd_app.config.loading import read_toml, validate
from fedekd_app.config.sections import FEWEST_IN_A_SUM, refuse_repeats
from fedekd_app.deploy import COORDINATOR_FILE, SITE_FILE, keys, templates
from fedekd_app.deploy.systemd import unit
from fedekd_app.errors import InTheWayError, SettingsError
from fedekd_app.privacy import peers
from fedekd_app.storage.files import excerpt, replacing, set_aside, write_text

_CERTIFICATE_DAYS = 730


def provision(
    out: Path,
    address: str,
    names: Sequence[str],
    *,
    own_keys: Mapping[str, Path],
    remove: Sequence[str] = (),
    listen: str | None = None,
    control_port: int | None = None,
    days: int | None = None,
    require_approval: bool = True,
) -> Iterator[str]:
    """Create what is missing and keep what is there. Yields a line for each change."""
    hub, authority = out / "coordinator", keys.Authority(out / "authority")
    file = hub / COORDINATOR_FILE
    before = validate(CoordinatorFile, read_toml(file)) if file.exists() else None
    chosen = {"address": address, "listen": listen, "control-port": control_port}
    config = validate(CoordinatorFile, (before.model_dump() if before else {}) | {k: v for k, v in chosen.items() if v})
    if before and config.address != before.address:
        raise SettingsError(f"{out} was provisioned for {before.address}: give that address, or another --out")
    public = {name: keys.read_public_key(path) for name, path in own_keys.items()}
    names = [*names, *(name for name in public if name not in names)]
    known = {path.stem: keys.read_public_key(path) for path in hub.glob("keys/*.pub")}
    _check(out, names, remove, known, public)

    changed = [
        name for name in names if name not in known or name in remove or public.get(name, known[name]) != known[name]
    ]
    _refuse_obstacles(out, authority, changed, public, new=not before)
    listings = [out / "sites" / name / peers.NAME for name in sorted({*names, *known})]
    if foreign := [path for path in listings if path.exists() and not excerpt(path).startswith(peers.HEADING.encode())]:
        raise InTheWayError(*foreign)
    if days or not before:
        authority.server_key(hub)

    if not before:
        if not authority.certificate.exists():
            authority.create()
        hub.mkdir(mode=0o700, exist_ok=True)
        (hub / "keys").mkdir(exist_ok=True)
        _add(hub / "ca.crt", authority.certificate.read_text())
    _add_starters(hub, "coordinator")
    if days or not before:
        host = split_address(config.address)[0]
        authority.issue(hub, [host, "localhost", "127.0.0.1"], days or _CERTIFICATE_DAYS)
        yield f"{hub}: a certificate for {host}, valid until {keys.expiry(hub / 'server.crt'):%Y-%m-%d}"
    if config != before:
        text = templates.COORDINATOR.format(
            address=config.address, listen=config.gateway, control_port=config.control_port
        )
        write_text(file, text, replacing)

    for name in remove:
        (hub / "keys" / f"{name}.pub").unlink()
        yield f"{name}: removed"
    for name in names:
        if name not in changed:
            if (out / "sites" / name / SITE_FILE).exists():
                _add_starters(out / "sites" / name, "site")
            yield f"{name}: already provisioned"
            continue
        folder = _site_folder(out / "sites" / name, name, config.address, hub / "ca.crt", require_approval)
        secret, registered = folder / "node.key", hub / "keys" / f"{name}.pub"
        if name in public:
            write_text(registered, public[name].decode(), replacing)
        else:
            if secret.exists():
                yield f"{secret} is no longer the site's key; it is kept as {set_aside(secret).name}"
            keys.new_node_key(secret, registered)
        yield f"{folder}: " + ("the site adds its own node.key" if name in public else "holds the site's private key")
    yield from _pin_peers(out, hub)


def _pin_peers(out: Path, hub: Path) -> Iterator[str]:
    known = {path.stem: keys.read_public_key(path) for path in hub.glob("keys/*.pub")}
    listing = peers.listing(known)
    for name in sorted(known):
        file = out / "sites" / name / peers.NAME
        if not file.exists() or file.read_text(errors="replace") != listing:
            file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_text(file, listing, replacing)
    if len(known) >= FEWEST_IN_A_SUM:
        yield f"for a secure sum, each site needs its current {peers.NAME}"


def _refuse_obstacles(
    out: Path, authority: keys.Authority, sites: Sequence[str], own_keys: Collection[str], *, new: bool
) -> None:
    """A folder that lacks its settings file is not ours yet, so it may hold our files only as we would write them."""
    hub = out / "coordinator"
    source = authority.certificate if new else hub / "ca.crt"
    certificate = source.read_text(errors="replace") if source.exists() else None
    expected: dict[Path, str | None] = {}
    if new:
        expected |= {hub / "ca.crt": certificate, **_starters(hub, "coordinator")}
    for name in sites:
        folder = out / "sites" / name
        expected[folder / "ca.crt"] = certificate
        if not (folder / SITE_FILE).exists():
            expected |= _starters(folder, "site")
            if name not in own_keys:
                expected[folder / "node.key"] = None
        elif read_toml(folder / SITE_FILE).get("name") != name:
            expected[folder / SITE_FILE] = None
    if found := [path for path, text in expected.items() if path.exists() and path.read_text(errors="replace") != text]:
        raise InTheWayError(*found)


def _check(
    out: Path, names: Sequence[str], remove: Sequence[str], known: Mapping[str, bytes], public: Mapping[str, bytes]
) -> None:
    for name in names:
        validate(DeployedSite, {"name": name, "state": out})
    if not names and not known:
        raise SettingsError("name at least one site")
    if unknown := [name for name in remove if name not in known]:
        raise SettingsError(f"--remove: there is no site {unknown[0]!r} in {out}")
    staying = {name: key for name, key in known.items() if name not in remove} | dict(public)
    try:
        refuse_repeats([*names, *(name for name in staying if name not in names)], "the federation")
    except ValueError as error:
        raise SettingsError(str(error)) from None
    if len(set(staying.values())) < len(staying):
        raise SettingsError("--key: two sites cannot share one key")


def _site_folder(folder: Path, name: str, address: str, authority: Path, require_approval: bool) -> Path:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    _add(folder / "ca.crt", authority.read_text())
    _add_starters(folder, "site")
    if not (folder / SITE_FILE).exists():
        (folder / "data").mkdir(exist_ok=True)
        policy = templates.POLICY if require_approval else templates.WITHOUT_APPROVAL
        _add(folder / SITE_FILE, templates.SITE.format(name=name, address=address) + policy)
    return folder


def _starters(folder: Path, role: str) -> dict[Path, str]:
    files = {
        "start.sh": templates.START.format(role=role),
        **unit(role),
        **({"run.sh": templates.RUN} if role == "coordinator" else {}),
    }
    return {folder / name: text for name, text in files.items()}


def _add_starters(folder: Path, role: str) -> None:
    for path, text in _starters(folder, role).items():
        _add(path, text)


def _add(path: Path, text: str) -> None:
    """A file that is there already stays, with any changes of its owner's."""
    if not path.exists():
        with replacing(path) as scratch:
            scratch.write_text(text)
            if path.suffix == ".sh":
                scratch.chmod(0o755)
