"""The network between a board and a server on loopback, as a TCP relay that can be made to fail."""

from __future__ import annotations

import socket
import threading
from contextlib import suppress
from typing import Self

from benchmarks.fleet.servers import free_port


class Relay:
    def __init__(self) -> None:
        self.port, self.to_port = free_port(), 0
        self.lose_answer_to: bytes | None = None
        """The next request that holds these bytes arrives, and its answer does not. This is then set to None."""
        self._is_cut = False
        self._listener = socket.create_server(("127.0.0.1", self.port))
        self._sockets: set[socket.socket] = set()
        self._unanswered: set[socket.socket] = set()

    def cut(self) -> None:
        """Bytes vanish in both directions, and neither side is told."""
        self._is_cut = True

    def mend(self) -> None:
        """The connections that lived through the cut are reset."""
        for one in list(self._sockets):
            _shut(one)
        self._is_cut = False

    def __enter__(self) -> Self:
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        _shut(self._listener)
        self._listener.close()
        self.mend()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=self._join, args=(self._listener.accept()[0],), daemon=True).start()

    def _join(self, board: socket.socket) -> None:
        with board, suppress(OSError), socket.create_connection(("127.0.0.1", self.to_port)) as server:
            self._sockets |= {board, server}
            answers = threading.Thread(target=self._carry, args=(server, board, False), daemon=True)
            answers.start()
            self._carry(board, server, True)
            answers.join()
            self._sockets -= {board, server}

    def _carry(self, source: socket.socket, sink: socket.socket, is_request: bool) -> None:
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                if source in self._unanswered:
                    break
                if is_request and (marker := self.lose_answer_to) and marker in data:
                    self.lose_answer_to = None
                    self._unanswered.add(sink)
                if not self._is_cut:
                    sink.sendall(data)
        if not self._is_cut:
            _shut(source)
            _shut(sink)


def _shut(one: socket.socket) -> None:
    with suppress(OSError):
        one.shutdown(socket.SHUT_RDWR)
