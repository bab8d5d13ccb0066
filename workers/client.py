"""A registered board's calls to the service. Each tells of its load and throttling, and is a heartbeat."""

from __future__ import annotations

import math
import threading
import time
from typing import Any

from measure.throttling import Throttling
from ragtune.connection import Connection
from wire import lifetime
from wire.messages import LOAD_HEADER, THROTTLING_HEADER

_LOAD_SECONDS = 60.0


class Load:
    """The share of recent time spent on rounds. The weight of a moment falls by e each minute."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._busy, self._at = False, time.monotonic()
        self._busy_weight = self._weight = 0.0

    def note(self, busy: bool | None = None) -> float:
        """The share until now, from when the board is `busy` or not, if that is given."""
        with self._lock:
            now = time.monotonic()
            kept = math.exp((self._at - now) / _LOAD_SECONDS)
            self._weight = self._weight * kept + (1 - kept)
            self._busy_weight = self._busy_weight * kept + (1 - kept) * self._busy
            self._at, self._busy = now, self._busy if busy is None else busy
            return self._busy_weight / self._weight if self._weight else 0.0


class BoardClient:
    def __init__(self, connection: Connection, device_id: int, throttling: Throttling | None = None) -> None:
        self._throttling = throttling
        self._connection, self._path = connection, f"/v1/boards/{device_id}"
        self.load = Load()
        self.heard_at = time.monotonic()

    def call(self, method: str, path: str, patience: float = 0.0, **options: Any) -> bytes:
        headers = {LOAD_HEADER: f"{self.load.note():.3f}"}
        if self._throttling and (reason := self._throttling.recent()):
            headers[THROTTLING_HEADER] = reason
        answer = self._connection.request(method, f"{self._path}/{path}", patience, headers=headers, **options)
        self.heard_at = time.monotonic()
        lifetime.note_healthy()
        return answer
