"""The daemon's ports. They are claimed before any model loads, so that a clash is reported at once."""

import ipaddress
import socket
import ssl
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from asyncflow.errors import Error

if sys.platform != "win32":
    import resource


@dataclass(frozen=True)
class Tls:
    certificate: Path
    key: Path

    def check(self) -> None:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(self.certificate, self.key, lambda: b"")
        except OSError as error:
            raise Error(
                f"{self.certificate} and {self.key} must be a PEM certificate and its plain key: {error}"
            ) from None


@dataclass(frozen=True)
class Ports:
    """Bound sockets that aren't listening yet. gRPC makes its own, so its socket only holds the place."""

    http: socket.socket | None
    grpc: socket.socket | None
    tls: Tls | None
    idle_timeout: float


def claim(host: str, port: int, option: str) -> socket.socket:
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError) as error:
        raise Error(f"can't listen on {host!r}: {error}. Check --host") from None
    bound = socket.socket(family, kind, protocol)
    if sys.platform != "win32":  # There it would let two servers have one port.
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        bound.bind(address)
    except OSError as error:
        bound.close()
        raise Error(
            f"can't listen on {host}:{port}: {error.strerror}. Choose another with {option}"
        ) from None
    return bound


def is_loopback(bound: socket.socket) -> bool:
    return ipaddress.ip_address(bound.getsockname()[0]).is_loopback


def descriptor_limit() -> int:
    return sys.maxsize if sys.platform == "win32" else resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def raise_descriptor_limit() -> None:
    """Each connection takes one, and the usual soft limit is 1,024."""
    if sys.platform == "win32":
        return
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    # macOS has no hard limit, yet refuses a soft one that is too high.
    for soft in (hard, 10240):
        with suppress(ValueError, OSError):
            if soft > descriptor_limit():
                return resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def address_of(bound: socket.socket) -> str:
    host, port = bound.getsockname()[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
