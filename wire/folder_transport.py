"""A Celery broker in a folder: a subfolder for each queue, and a file for each message.

Kombu's own `filesystem` transport lets a consumer read a half-written file, which ends the worker. Here a message is
renamed into its queue when whole, and belongs to the one consumer that succeeds in deleting it.
"""

from __future__ import annotations

import json
import time
import uuid
from pathlib import Path
from queue import Empty
from typing import Any

from kombu.transport import virtual


class Channel(virtual.Channel):
    do_restore = False  # The reaper sends again whatever was lost.

    def _folder(self, queue: str) -> Path:
        return Path(self.connection.client.transport_options["folder"], queue)

    def _messages(self, queue: str) -> list[Path]:
        return sorted(self._folder(queue).glob("*.json"))

    def _put(self, queue: str, message: dict[str, Any], **options: Any) -> None:
        self._folder(queue).mkdir(parents=True, exist_ok=True)
        scratch = self._folder(queue) / f"{time.time_ns():020}-{uuid.uuid4().hex}.part"
        try:
            scratch.write_text(json.dumps(message))
            scratch.rename(scratch.with_suffix(".json"))
        finally:
            scratch.unlink(missing_ok=True)

    def _get(self, queue: str, timeout: float | None = None) -> dict[str, Any]:
        for path in self._messages(queue):
            try:
                data = path.read_bytes()
                path.unlink()
                message = json.loads(data)
            except (FileNotFoundError, ValueError):
                continue
            if isinstance(message, dict) and "delivery_tag" in message.get("properties", ()):
                return message
        raise Empty

    def _size(self, queue: str) -> int:
        return len(self._messages(queue))

    def _purge(self, queue: str) -> int:
        paths = self._messages(queue)
        for path in paths:
            path.unlink(missing_ok=True)
        return len(paths)


class Transport(virtual.Transport):
    Channel = Channel
    driver_type = driver_name = "filesystem"
    polling_interval = 0.02
