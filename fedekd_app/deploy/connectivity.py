"""A site's way to the coordinator. Flower retries a bad one for ever and in silence, so it is tried here first."""

import ssl
import time
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from pathlib import Path

import httpx

from fedekd_app.config.deployment import split_address
from fedekd_app.deploy import Show, keys, proxies
from fedekd_app.errors import FederationError

RETRY_SECONDS = 3
# The SuperLink refuses a node whose clock is further than this from its own.
MOST_SECONDS_FAST, _MOST_SECONDS_SLOW = 5, 305
_TIMEOUT_SECONDS = 10
_OUT_OF_DATE = (9, 10)  # OpenSSL's codes for a certificate that is not yet valid, or no longer


def await_coordinator(address: str, authority: Path, show: Show) -> float:
    """Returns the most seconds by which this machine's clock may be ahead of the coordinator's."""
    said = None
    while isinstance(outcome := try_coordinator(address, authority), str):
        if said != (said := outcome):
            show(said)
        time.sleep(RETRY_SECONDS)
    return outcome


def try_coordinator(address: str, authority: Path) -> float | str:
    """As `await_coordinator`, but a fault that waiting may mend is returned as text."""
    keys.read_certificate(authority)
    proxy = proxies.proxy_for(*split_address(address))
    route = f"{address} through the proxy {proxies.without_password(proxy)}" if proxy else address
    context = ssl.create_default_context(cafile=authority)
    try:
        with httpx.Client(verify=context, proxy=proxy, trust_env=False, timeout=_TIMEOUT_SECONDS) as client:
            asked = time.time()
            answer = client.head(f"https://{address}/")
    except httpx.TransportError as error:
        if lasting := _lasting_fault(error, route, authority, proxied=bool(proxy)):
            raise FederationError(lasting) from None
        return f"waiting for the coordinator at {route}: {str(error) or 'no answer'}"
    return _check_clock(asked, time.time(), answer.headers.get("date"))


def _lasting_fault(error: Exception, route: str, authority: Path, *, proxied: bool) -> str | None:
    """What is wrong, unless waiting may mend it."""
    if isinstance(error, httpx.ProxyError) and str(error).startswith("4"):
        way_on = (
            "give it your account, as https_proxy=http://USER:PASSWORD@HOST:PORT"
            if str(error).startswith("407")
            else "have this address allowed there (many allow only port 443), or list it in no_proxy"
        )
        return f"cannot reach {route}, which answers {error}: {way_on}"
    cause: BaseException | None = error
    while cause and not isinstance(cause, ssl.SSLError):
        cause = cause.__cause__ or cause.__context__
    if isinstance(cause, ssl.SSLCertVerificationError):
        text = f"the certificate of {route} is not trusted: {cause.verify_message} (checked against {authority})"
        if cause.verify_code in _OUT_OF_DATE:
            return f"{text}; this machine's clock says {datetime.now(UTC):%Y-%m-%d %H:%M} UTC"
        return f"{text}; a proxy that inspects TLS must exempt this address" if proxied else text
    if isinstance(cause, ssl.SSLError) and not isinstance(cause, ssl.SSLEOFError | ssl.SSLZeroReturnError):
        return f"{route} does not speak TLS ({cause.reason}), and nothing else is used"
    return None


def _check_clock(asked: float, answered: float, date: str | None) -> float:
    """The coordinator wrote `date`, in whole seconds, at some time between the two of ours."""
    if not date:
        return 0
    theirs = parsedate_to_datetime(date).timestamp()
    least, most = asked - theirs - 1, answered - theirs
    if least >= MOST_SECONDS_FAST or most <= -_MOST_SECONDS_SLOW:
        raise FederationError(clock_fault((least + most) / 2))
    return most


def clock_fault(ahead: float) -> str:
    way, limit = ("ahead of", MOST_SECONDS_FAST) if ahead > 0 else ("behind", _MOST_SECONDS_SLOW)
    return (
        f"this machine's clock is about {abs(ahead):.0f} s {way} the coordinator's, and Flower allows {limit} s: "
        "set both by NTP, as with `timedatectl set-ntp true`"
    )
