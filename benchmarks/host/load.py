"""Clients that each send a request, wait for its answer, and send the next.

They share the server's cores, so they are bare sockets: an HTTP library would cost more than the server does.
"""

from __future__ import annotations

import json
import re
import selectors
import socket
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from urllib.parse import urlsplit

_LENGTH = re.compile(rb"content-length: (\d+)", re.IGNORECASE)


def request_for(text: str) -> bytes:
    """As OpenAI's client sends it."""
    body = json.dumps({"input": text, "model": "any", "encoding_format": "base64"}).encode()
    head = "POST /v1/embeddings HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


class Clients(ExitStack):
    def __init__(self, url: str, count: int) -> None:
        super().__init__()
        address = urlsplit(url)
        self._selector = self.enter_context(selectors.DefaultSelector())
        self._sockets = [
            self.enter_context(socket.create_connection((address.hostname, address.port))) for _ in range(count)
        ]
        for each in self._sockets:
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._selector.register(each, selectors.EVENT_READ)

    def send(self, requests: Iterable[bytes], take: Callable[[int, bytes], None] = lambda at, body: None) -> None:
        """`take` gets each request's place and the body of its answer. Any answer but a 200 is an error."""
        waiting, unsent = {}, enumerate(requests)

        def send_next(connection: socket.socket) -> None:
            if following := next(unsent, None):
                waiting[connection] = following[0], bytearray()
                connection.sendall(following[1])

        for connection in self._sockets:
            send_next(connection)
        while waiting:
            for key, _ in self._selector.select():
                at, answer = waiting[key.fileobj]
                if not (received := key.fileobj.recv(1 << 16)):
                    raise ConnectionError("the server closed a connection")
                answer += received
                head, found, body = answer.partition(b"\r\n\r\n")
                if found and len(body) == int(_LENGTH.search(head)[1]):
                    if not head.startswith(b"HTTP/1.1 200"):
                        raise RuntimeError(answer.decode())
                    take(at, bytes(body))
                    del waiting[key.fileobj]
                    send_next(key.fileobj)
