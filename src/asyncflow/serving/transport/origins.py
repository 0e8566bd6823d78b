"""Keeps web pages out. A browser sends any page's POST to a local port, and says whose it is in `Origin`.

A page can also point its own name at 127.0.0.1, and is then of the same origin. `Host` gives it away.
"""

import ipaddress
from collections.abc import Collection, Mapping
from urllib.parse import urlsplit

from asyncflow.serving.refusals import Code, Refusal


class Origins:
    def __init__(self, names: Collection[str], cors: bool, checks_host: bool) -> None:
        self._names = {_name_in(name.encode()) for name in names}
        self._cors, self._checks_host = cors, checks_host and "*" not in self._names
        # Nearly every request has the same one.
        self._last_good_host: bytes | None = None

    def require_own(self, headers: Mapping[bytes, bytes]) -> None:
        host, origin = headers.get(b"host"), headers.get(b"origin")
        if self._checks_host and host is not None and host != self._last_good_host:
            name = _name_in(host)
            if name not in self._names and not is_local(name):
                raise Refusal(
                    f"this server is on loopback, and doesn't answer to the name {name!r:.80}. "
                    "If that is a proxy's, give it to --allow-host",
                    Code.PERMISSION_DENIED,
                )
            self._last_good_host = host
        if origin is None or self._cors:
            return
        if (
            origin.lower().partition(b"://")[2] != (host or b"?").lower()
            and _name_in(origin) not in self._names
        ):
            raise Refusal(
                "a web page from another origin may not call this server. Give its name to --allow-host, or "
                "turn CORS on with --rest_api_enable_cors_support",
                Code.PERMISSION_DENIED,
            )


def is_local(name: str) -> bool:
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")
    return address.is_loopback or address.is_unspecified


def _name_in(address: bytes) -> str:
    text = address.decode("latin-1")
    try:
        return (urlsplit(text if "://" in text else f"//{text}").hostname or text).removesuffix(".")
    except ValueError:
        return text
