"""The web proxy that `https_proxy` and its like name. Flower obeys them even between processes on one machine."""

from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

from fedekd_app.errors import SettingsError

_LOOPBACK = ("127.0.0.1", "localhost")


def loopback_exempted() -> dict[str, str]:
    """The variables that add this machine to the user's own `no_proxy`."""
    if not (proxies := getproxies()):
        return {}
    hosts = [host.strip() for host in proxies.get("no", "").split(",") if host.strip()]
    return dict.fromkeys(
        ("no_proxy", "NO_PROXY"), "*" if "*" in hosts else ",".join(dict.fromkeys([*hosts, *_LOOPBACK]))
    )


def proxy_for(host: str, port: int) -> str | None:
    proxies = getproxies()
    proxy = proxies.get("https") or proxies.get("all")
    if not proxy or host in _LOOPBACK or proxy_bypass(f"{host}:{port}"):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def without_password(proxy: str) -> str:
    return urlsplit(proxy).netloc.rpartition("@")[2]


def check_usable() -> None:
    """Flower's processes fail as they start if any proxy variable is unusable, even one that they would bypass."""
    if not (proxies := getproxies()):
        return
    import httpx

    try:
        httpx.Client(verify=False).close()
    except (ImportError, ValueError, httpx.InvalidURL) as error:
        names = ", ".join(f"{key}_proxy" for key in ("http", "https", "all", "no") if key in proxies)
        way_on = "a SOCKS proxy needs `pip install httpx[socks]`" if isinstance(error, ImportError) else None
        raise SettingsError(
            f"Flower cannot use the proxy settings in {names}: "
            + (way_on or "a proxy is written as http://HOST:PORT, and no_proxy lists names and addresses")
        ) from None
