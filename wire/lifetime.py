"""How a consumer process shows that it is well, and how it ends."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Callable
from pathlib import Path

LIFELINE = "RAGTUNE_LIFELINE"
"""Set by a parent that holds the other end of standard input. The pipe closes however the parent ends."""

_FAREWELL_SECONDS = 3.0


def health_file() -> str | None:
    return os.environ.get("RAGTUNE_HEALTH_FILE")


def note_healthy() -> None:
    """A process without a port touches a file whenever it is in working order, for a health check to look at."""
    if path := health_file():
        with contextlib.suppress(OSError):
            Path(path).touch()


def volunteer_for_oom_kill() -> None:
    """If memory runs out, Linux ends this child, and its parent stays to report it."""
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def exit_when_told(farewell: Callable[[], None] = lambda: None) -> None:
    """On a signal or a closed lifeline, run `farewell` and exit, whatever the main thread is busy with.

    Celery would wait out the running task. Nothing is lost by not waiting: SQL is the only truth.
    """

    def leave() -> None:
        thread = threading.Thread(target=farewell, daemon=True)
        thread.start()
        thread.join(_FAREWELL_SECONDS)
        os._exit(0)

    def watch_lifeline() -> None:
        while os.read(0, 1):
            pass
        leave()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: threading.Thread(target=leave, daemon=True).start())
    if os.environ.pop(LIFELINE, None):
        threading.Thread(target=watch_lifeline, daemon=True).start()
