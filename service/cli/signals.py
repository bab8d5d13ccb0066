"""Ctrl-C as a request to stop."""

from __future__ import annotations

import signal
import time
from types import FrameType

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_ECHO_SECONDS = 1.0
"""Make and `timeout` pass on a signal that the whole process group got, so one request may arrive twice."""


class StopRequest:
    """True after the first signal, so that the command ends in good order. A later one ends it at once."""

    def __init__(self) -> None:
        self._asked_at: float | None = None
        for number in _SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # Leave nohup its way.
                signal.signal(number, self._handle)

    def __bool__(self) -> bool:
        return self._asked_at is not None

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self._asked_at is None:
            self._asked_at = time.monotonic()
        elif time.monotonic() > self._asked_at + _ECHO_SECONDS:
            raise KeyboardInterrupt
