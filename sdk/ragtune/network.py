"""Where a server listens, and who may be calling it."""

from __future__ import annotations

import functools
import ipaddress
import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass

from ragtune.errors import RagtuneError

_HOST = re.compile(r"(?:\[(?P<bracketed>[^]]+)\]|(?P<plain>[^:]+))(?::\d+)?")


@dataclass(frozen=True)
class Tls:
    certificate: str
    key: str | None
    """None if the certificate's file holds it."""


@functools.lru_cache(16)
def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def listen(host: str = "127.0.0.1", port: int = 0) -> socket.socket:
    """Callers can connect from now on, and are answered once the server has started. Port 0 is any free one."""
    # asyncio turns Nagle's algorithm off, and with it 40 ms a request, only if the protocol is named.
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
        listener.listen(1024)
    except OSError as error:
        listener.close()
        raise RagtuneError(
            f"cannot listen on {host}:{port}: {error.strerror}; choose another --port or --host"
        ) from None
    return listener


def drop_stalled_clients(listener: socket.socket, seconds: float) -> None:
    """Else the connection of a client that reads nothing, and what waits to be sent on it, would stay for good."""
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(seconds * 1000))  # Connections inherit it.


def url_of(listener: socket.socket, tls: Tls | None = None) -> str:
    host, port = listener.getsockname()[:2]
    return f"{'https' if tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"


def names_loopback(headers: Mapping[str, str]) -> bool:
    """Whether `Host` does. A foreign name that resolves to this machine would let its pages read the answers."""
    parts = _HOST.fullmatch(headers.get("host", ""))
    return parts is not None and is_loopback(parts["bracketed"] or parts["plain"])


def is_from_a_foreign_page(headers: Mapping[str, str]) -> bool:
    # Either scheme is our own, since a proxy may end TLS.
    own = (None, *(f"{scheme}://{headers.get('host')}" for scheme in ("http", "https")))
    is_foreign = headers.get("sec-fetch-site") in ("cross-site", "same-site")
    return headers.get("origin") not in own or (is_foreign and headers.get("sec-fetch-mode") != "navigate")


def bearer_of(headers: Mapping[str, str]) -> str:
    """Empty if there is none."""
    scheme, _, secret = headers.get("authorization", "").partition(" ")
    return secret.strip() if scheme.lower() == "bearer" else ""
