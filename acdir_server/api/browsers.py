"""The Host and Origin checks, which keep other sites' pages from using the server through a visitor's browser."""

import ipaddress
import re

from starlette.datastructures import Headers

from acdir_server.api.errors import ApiError
from acdir_server.api.options import ServerOptions

# Sent by the playground and /docs. A cross-origin page can send this header only after a CORS preflight.
OWN_PAGE_HEADER = "x-acdir-page"
_READ_ONLY_METHODS = ("GET", "HEAD", "OPTIONS")
_LOCAL_NAMES = ("localhost", "host.docker.internal")  # These names cannot be registered in public DNS.


class BrowserChecks:
    def __init__(self, options: ServerOptions) -> None:
        self._origins = set(options.allowed_origins)
        self._checks_host = bool(options.allowed_hosts) or not (options.api_key or options.allow_unauthenticated)
        of_origins = (origin.partition("://")[2] for origin in self._origins - {"*"})
        self._names = {*_LOCAL_NAMES, *map(_host_name, (options.host, *options.allowed_hosts, *of_origins))}

    def host_refusal(self, headers: Headers) -> ApiError | None:
        """Return the error for a Host that may be another site's name, pointed at this machine by DNS rebinding."""
        host = headers.get("host")
        if not (self._checks_host and host):  # Browsers always send a Host header.
            return None
        name = _host_name(host)
        if name in self._names or name.endswith(".localhost") or _is_ip_address(name):
            return None
        return ApiError(
            403,
            f"This server does not answer to the Host {host[:100]!r}. If that name is yours, add it to "
            "--allowed_hosts.",
            code="host_not_allowed",
        )

    def origin_refusal(self, method: str, headers: Headers) -> ApiError | None:
        """Return the error for a POST from a page whose origin is neither the server's own nor an allowed one."""
        origin = headers.get("origin")
        if origin is None or method in _READ_ONLY_METHODS or self._origins & {"*", origin.lower()}:
            return None
        matches_host = origin.lower() in (
            f"{scheme}://{headers.get('host', '')}".lower() for scheme in ("http", "https")
        )
        # A proxy may have replaced the Host. Browsers send Sec-Fetch-Site only over HTTPS and to loopback.
        if matches_host or headers.get("sec-fetch-site") == "same-origin" or OWN_PAGE_HEADER in headers:
            return None
        return ApiError(
            403,
            f"Pages of the Origin {origin[:100]!r} may not call this server. If that page is yours, add its origin to "
            "--allowed_origins.",
            code="origin_not_allowed",
        )


def _host_name(host: str) -> str:
    """Return the name or address in lower case, without the port, an IPv6 address's brackets or a closing dot."""
    return re.sub(r":\d*$", "", host.lower()).strip("[]").removesuffix(".")


def _is_ip_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
